"""Independent variances as parameters, under the weak prior of `core.parameters.covariances`."""

from dataclasses import KW_ONLY, dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import lax
from jaxtyping import Float

from ppl_models.core.parameters import Elementwise, priors
from ppl_models.core.parameters.base import Numbers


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
        return -super().log_jacobian(grid)

    def distribution(self) -> dist.Distribution:
        prior = dist.InverseGamma(self.count / 2 + 1, self.scatter / 2, validate_args=False)
        return self.on_free_entries(prior)

    def site_log_jacobian(self, grid: Numbers) -> Numbers:
        return super().log_jacobian(grid)

    def sample(self, key: jax.Array) -> jax.Array:
        draw = self.scatter / 2 / jax.random.gamma(key, self.count / 2 + 1, self.shape)
        return jnp.where(self.varies, draw, self.fixed)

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
    """Build a parameter of variances. Only priors other than the weak one need the ``floor``."""
    weak = prior == "weak"
    plain = Elementwise.build(
        name,
        "flat" if weak else prior,
        fixed,
        None,
        spread=unit,
        domain=(0, np.inf),
        floor=0 if weak else floor,
    )
    if not weak:
        return plain
    scatter = np.full(fixed.shape, count * typical)
    return WeakVariances(**vars(plain), count=np.asarray(float(count)), scatter=scatter)
