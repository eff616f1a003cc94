"""Independent variances as parameters, under the weak prior of `core.parameters.covariances`."""

from dataclasses import KW_ONLY, dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import lax
from jaxtyping import Float

from ppl_models.core.arrays import Numbers
from ppl_models.core.parameters import Elementwise, priors


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class WeakVariances(Elementwise):
    """Variances whose prior is worth ``count`` observations with the sum of squares ``scatter``.

    That is an inverse gamma. The engines take its density over the precision.
    """

    _: KW_ONLY
    count: Float[np.ndarray, ""]
    scatter: Float[np.ndarray, "*shape"]

    @property
    def is_flat(self) -> bool:
        return False

    def log_prior(self, value: Numbers) -> Numbers:
        rate, power = self.scatter / 2, self.count / 2
        terms = power * jnp.log(rate / value) + jnp.log(rate) - rate / value - lax.lgamma(power + 1)
        return jnp.where(self.varies, terms, 0).sum()

    def log_jacobian(self, grid: Numbers) -> Numbers:
        logarithms = jnp.where(self.varies, jnp.log(self.from_grid(grid)), 0)
        return super().log_jacobian(grid) - 2 * logarithms.sum()

    def prior_scatter(self, value: Numbers) -> Numbers:
        """What the prior adds to the sum of squares in an M-step from ``value``."""
        return self.scatter

    def at_boundary(self, value: np.ndarray) -> np.ndarray:
        return self._at_floor(value)

    def collapsed(self, value: np.ndarray) -> bool:
        return bool((self._at_floor(value) & (value < self.unit / 100**2)).any())

    def distribution(self) -> dist.Distribution:
        prior = dist.InverseGamma(self.count / 2 + 1, self.scatter / 2, validate_args=False)
        return self.on_free_entries(prior)

    def site_log_jacobian(self, grid: Numbers) -> Numbers:
        return super().log_jacobian(grid)

    def sample(self, key: jax.Array) -> jax.Array:
        def draw(key: jax.Array) -> jax.Array:
            return self.scatter / 2 / jax.random.gamma(key, self.count / 2 + 1, self.shape)

        drawn = priors.draw_until(draw, lambda value: value < self.origin, key, self.shape)
        return self.nearest(drawn)

    def describe(self) -> str:
        gamma = priors.describe("Gamma", concentration=self.count / 2 + 1, rate=self.scatter / 2)
        return f"{gamma} on the precision"


def variances(
    name: str,
    prior: priors.Prior,
    fixed: np.ndarray,
    *,
    unit: Numbers,
    typical: Numbers,
    count: float,
    floor: Numbers,
) -> Elementwise:
    """Build a parameter of variances. Free entries stay above ``floor``."""
    weak = prior == "weak"
    plain = Elementwise.build(
        name,
        "flat" if weak else prior,
        fixed,
        None,
        spread=unit,
        domain=(0, np.inf),
        floor=floor,
    )
    if not weak:
        return plain
    scatter = np.full(fixed.shape, count * typical)
    return WeakVariances(**vars(plain), count=np.asarray(float(count)), scatter=scatter)
