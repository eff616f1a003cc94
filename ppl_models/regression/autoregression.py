"""The weak prior of coefficients on a series' own past, which favours series that are stable."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ppl_models.core.arrays import Numbers
from ppl_models.core.parameters import priors
from ppl_models.core.parameters.sites import JointPrior
from ppl_models.regression.coefficients import WEAK_SCALE
from ppl_models.regression.slopes import Slopes

# Prior sds for the nearest lag and for further ones. With wider ones, switching series explode.
NEAREST_SCALE, FURTHER_SCALE = 1.0, 0.5
# Growth is measured over so many steps. It is not penalised up to a little above a unit root's.
_HORIZON, _FREE_GROWTH = 512, 2.0
_FREQUENCIES = np.pi * np.arange(1, _HORIZON, 2) / _HORIZON
_METROPOLIS_STEPS = 300


class StableAutoregression(JointPrior):
    """Normals on standardised coefficients, with little weight on those of explosive series."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, kw_only=True)
class LagSlopes(Slopes):
    """`Slopes` of which some multiply earlier values of the columns that they predict.

    ``steps`` says how far back each term looks, and ``reads`` marks the column that it reads. The
    prior is a normal times a factor, which is 1 for a stable series and falls as a power of an
    explosive one's growth. So it excludes nothing, and data that does explode can overrule it.
    """

    steps: Float[np.ndarray, " term"]
    reads: Float[np.ndarray, "term column"]

    @classmethod
    def of(
        cls,
        plain: Slopes,
        terms: Sequence[str],
        lags: Mapping[str, tuple[str, int]],
        columns: Sequence[Hashable],
    ) -> Slopes:
        """Replace the weak prior of ``plain``, if any of its terms are ``lags`` of ``columns``."""
        sources, steps = zip(*(lags.get(term, (None, 0)) for term in terms), strict=True)
        reads = np.array([[source == column for column in columns] for source in sources], float)
        if not (plain.weak and reads.any()):
            return plain
        is_lag = reads.any(1)
        scale = np.where(
            np.equal(steps, min(np.compress(is_lag, steps))), NEAREST_SCALE, FURTHER_SCALE
        )
        scale = np.where(is_lag, scale, WEAK_SCALE).reshape(-1, *[1] * (len(plain.shape) - 2))
        narrower = replace(plain, prior=priors.in_order(priors.normal(0.0, scale)))
        return cls(**vars(narrower), steps=np.array(steps, float), reads=reads)

    def _log_stability(self, value: Numbers) -> Float[Array, " label"]:
        """The log of the prior's factor.

        The product of det(I - sum of A[j] z^j) over the N roots z of -1 is that of 1 + r^N over the
        recursion's own roots r. Its logarithm is thus the series' growth over N steps, if any.
        """
        phases = _FREQUENCIES[:, None] * self.steps
        waves = jnp.stack([jnp.cos(phases), jnp.sin(phases)])
        parts = jnp.einsum("wft,ktc,td->wkfcd", waves, self._with_columns(value), self.reads)
        matrices = np.eye(self.reads.shape[1]) - jax.lax.complex(*parts)
        roots = matrices[..., 0, 0] if self.reads.shape[1] == 1 else jnp.linalg.det(matrices)
        growth = jnp.log(roots.real**2 + roots.imag**2).sum(1)
        power = 2 + self.reads.sum() * self.reads.shape[1]
        return -power / 2 * jnp.log1p(jnp.maximum(growth - _FREE_GROWTH, 0) ** 2)

    def log_prior(self, value: Numbers) -> Numbers:
        return super().log_prior(value) + self._log_stability(value).sum()

    def distribution(self) -> StableAutoregression:
        return StableAutoregression(self)

    def sample(self, key: Array) -> Array:
        return self.sample_sharing(key, np.zeros(self.shape, bool))

    def sample_sharing(self, key: Array, is_shared: Numbers) -> Array:
        """A draw in which all labels have the first one's coordinates where ``is_shared``.

        Rejection would almost never find many stable lags, so they take Metropolis steps.
        """
        assert self.prior is not None
        normal = self.prior.expand(self.shape)
        is_lag = self._as_reported(self.reads.any(1, keepdims=True))

        def stability(coordinates: Array) -> Array:
            found = self._log_stability(self.from_grid(self._as_grid(coordinates)))
            # Labels that share a term move together.
            found = jnp.where(is_shared.any(), found.sum(), found)
            return found.reshape(-1, *[1] * (len(self.shape) - 1))

        def step(state: tuple[Array, Array], key: Array) -> tuple[tuple[Array, Array], None]:
            # A Crank-Nicolson proposal preserves the normal, so only the factor is compared.
            (now, score), keys = state, jax.random.split(key, 3)
            angle = jnp.where(is_lag, 0.03 ** jax.random.uniform(keys[0]), np.pi / 2)
            fresh = normal.sample(keys[1])
            proposal = jnp.cos(angle) * now + jnp.sin(angle) * jnp.where(is_shared, fresh[0], fresh)
            new = stability(proposal)
            slack = jax.random.exponential(keys[2], score.shape)
            accepted = jnp.where(is_shared.any(), slack[0], slack) > score - new
            return (jnp.where(accepted, proposal, now), jnp.where(accepted, new, score)), None

        start = jnp.zeros(self.shape)
        keys = jax.random.split(key, _METROPOLIS_STEPS)
        (coordinates, _), _ = jax.lax.scan(step, (start, stability(start)), keys)
        return self.from_grid(self._as_grid(coordinates))

    def describe(self) -> str:
        lags = f"scale {NEAREST_SCALE:g} on the nearest lag and {FURTHER_SCALE:g} on others"
        return f"{super().describe()}; {lags}, favouring a stable series"
