"""The weak prior that pools a layer's loadings towards their mean over the components.

With ``s`` a column's local sd, which is 1 in an inner layer,

    spread^2            ~ InverseGamma(1, 0.2^2)
    mean of loadings    ~ Normal(0, column sd)
    loadings - the mean ~ ZeroSumNormal(spread * s), over the components

and the spread is integrated out. The mode of that posterior is no good as an estimate: it either
makes the loadings equal, or shrinks them all while the layer below inflates the factors. So the
point engines maximise the prior of free loadings, plus

    likeness = -m / 2 * (log|total + n * between| - log|total|)

where ``n`` is ten times the rows in a component, and ``m`` counts each factor's differences between
components. ``total`` and ``between`` are the loadings' sums of squares and products, about zero and
about their mean, so no linear map of the factors changes it. Like BIC, it charges about
``log(n) / 2`` for each difference that is large; small ones it shrinks further. The deepest factors
are standard normal, and there the sums are averaged over the factors.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax
from jaxtyping import Bool, Float

from ppl_models.core.arrays import Numbers, static
from ppl_models.core.parameters import Elementwise
from ppl_models.core.parameters.sites import JointPrior

type Products = Float[Array, "factor factor"]

# The squared spread is InverseGamma(SPREAD_SHAPE, SPREAD_SCALE^2).
SPREAD_SHAPE, SPREAD_SCALE = 1.0, 0.2
# ``n`` over the rows in a component. Held-out density is much the same from 1 to 30, and clusters
# are more stable from 10 up.
STRENGTH = 10.0
# These keep the total invertible when the loadings of one factor, or of all, vanish.
_RIDGE, _TINY = 1e-10, 1e-30


class HierarchicalNormal(JointPrior):
    """Normals about their normal mean, with an inverse-gamma variance that is integrated out."""


def _log_determinant(matrix: Products) -> Array:
    return 2 * jnp.log(jnp.diagonal(jnp.linalg.cholesky(matrix))).sum()


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, kw_only=True)
class PooledLoadings(Elementwise):
    """Loadings ``[component, column, factor]``, ``pooled`` where no component's is fixed.

    ``prior`` is the normal prior of their mean, and of each one that is not pooled. ``strength``
    is ``n``.
    """

    pooled: Bool[np.ndarray, "column factor"]
    local: Float[np.ndarray, "column 1"]
    strength: Float[np.ndarray, ""]
    is_deepest: bool = static()

    @classmethod
    def about(
        cls, plain: Elementwise, local: np.ndarray, n_rows: float, *, is_deepest: bool
    ) -> Elementwise:
        """Replace the prior of ``plain``, unless there is nothing to pool."""
        count, pooled = len(plain.fixed), plain.varies.all(0)
        if count == 1 or not pooled.any():
            return plain
        return cls(
            **vars(plain),
            pooled=pooled,
            local=local[:, None],
            strength=np.asarray(STRENGTH * n_rows / count),
            is_deepest=is_deepest,
        )

    @property
    def n_differences(self) -> Numbers:
        return (self.shape[0] - 1) * self.pooled.sum()

    def _differences(self, value: Numbers) -> Array:
        """Return each pooled loading less its mean over the components, in local sds."""
        return jnp.where(self.pooled, value - value.mean(0), 0) / self.local

    def _sums(self, value: Numbers) -> tuple[Products, Products]:
        """Return ``total`` and ``total + n * between``."""
        identity = np.eye(self.shape[-1])
        total, between = (
            (part**2).sum() / len(identity) * identity
            if self.is_deepest
            else jnp.einsum("kja,kjb->ab", part, part)
            for part in (value / self.local, self._differences(value))
        )
        total += (_RIDGE * jnp.trace(total) + _TINY) * identity
        return total, total + self.strength * between

    def likeness(self, value: Numbers) -> Array:
        """Return the penalty on differences between components that the module describes."""
        total, widened = map(_log_determinant, self._sums(value))
        return self.n_differences / self.shape[-1] * (total - widened) / 2

    def curvatures(self, value: Numbers) -> tuple[Array, Array]:
        """Bound `likeness` from below near ``value``, by a quadratic with the same gradient.

        Returns two precisions ``[column, factor, factor]``: of each component's change, and of its
        change less the mean change.
        """
        weight = self.n_differences / self.shape[-1] / self.local[..., None] ** 2
        total, widened = (weight * jnp.linalg.inv(sums) for sums in self._sums(value))
        both_pooled = self.pooled[..., None] & self.pooled[..., None, :]
        return total + widened, self.strength * widened * both_pooled

    def log_prior(self, value: Numbers) -> Array:
        return super().log_prior(value) + self.likeness(value)

    def full_log_prior(self, value: Numbers) -> Array:
        assert self.prior is not None
        count, size = self.shape[0], self.n_differences
        volume = (count - 1) * jnp.log(np.sqrt(2 * np.pi) * self.local) + np.log(count) / 2
        of_mean = (self.prior.log_prob(value.mean(0)) - volume) / count
        each = jnp.where(self.pooled, of_mean, self.prior.log_prob(value))
        shape, rate = SPREAD_SHAPE + size / 2, SPREAD_SCALE**2
        return (
            jnp.where(self.varies, each, 0).sum()
            + (lax.lgamma(shape) - lax.lgamma(SPREAD_SHAPE) + SPREAD_SHAPE * np.log(rate))
            - shape * jnp.log(rate + (self._differences(value) ** 2).sum() / 2)
        )

    def site_log_jacobian(self, grid: Numbers) -> Numbers:
        return super().log_jacobian(grid)

    def log_jacobian(self, grid: Numbers) -> Numbers:
        value = self.from_grid(grid)
        return self.site_log_jacobian(grid) + self.full_log_prior(value) - self.log_prior(value)

    def distribution(self) -> dist.Distribution:
        return HierarchicalNormal(self)

    def sample(self, key: Array) -> Array:
        keys = jax.random.split(key, 3)
        spread = SPREAD_SCALE / jnp.sqrt(jax.random.gamma(keys[0], SPREAD_SHAPE))
        shocks, free = jax.random.normal(keys[1], self.shape), super().sample(keys[2])
        return jnp.where(
            self.pooled, free[0] + spread * self.local * (shocks - shocks.mean(0)), free
        )

    def describe(self) -> str:
        return f"{super().describe()} on the components' mean, with a learnt spread about it"
