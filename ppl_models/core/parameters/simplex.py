"""Rows of probabilities."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Float

from ppl_models.core.arrays import IMPOSSIBLE, Numbers, namespace
from ppl_models.core.errors import DataError
from ppl_models.core.parameters.base import Parameter, centre, mirror_for, reflect
from ppl_models.core.parameters.priors import Prior, describe, require_shape
from ppl_models.core.parameters.sites import ConditionalDirichlet

# Estimates stay this far inside the simplex, so that EM can revive them. Only under a flat prior
# does an exact zero stay one, as in textbook EM.
SMALLEST = 1e-30
_SUM_TOLERANCE = 1e-5
_log_gamma = np.vectorize(math.lgamma, otypes=[float])


def _above_underflow(log_shares: Numbers) -> Numbers:
    """Raise logarithms just enough that the shares and their reciprocals can be represented."""
    lowest = 0.9 * math.log(np.finfo(log_shares.dtype).tiny)
    return namespace(log_shares).maximum(log_shares, lowest)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Simplex(Parameter):
    """Each row's free entries share the ``remainder`` that its fixed ones leave.

    Coordinates are logits that sum to zero. The prior is a Dirichlet on the shares, which is the
    Dirichlet on the whole row given its fixed entries; ``concentration`` is None when it is flat.
    """

    remainder: Float[np.ndarray, "*row 1"]
    mirror: Float[np.ndarray, "*row entry"]
    concentration: Float[np.ndarray, "*row entry"] | None
    constant: Float[np.ndarray, ""]

    @classmethod
    def build(cls, name: str, prior: Prior, fixed: np.ndarray) -> "Simplex":
        """Build the parameter. An entry that its row's fixed ones determine is fixed too."""
        varies = np.isnan(fixed)
        remainder = 1 - np.nansum(fixed, -1, keepdims=True)
        n_free = varies.sum(-1, keepdims=True)
        if (
            (fixed < 0).any()
            or (remainder < -_SUM_TOLERANCE).any()
            or (remainder[n_free == 0] > _SUM_TOLERANCE).any()
        ):
            raise DataError(
                f"fixed[{name!r}] needs rows of probabilities that sum to 1, with NaN where free."
            )
        determined = varies & ((n_free == 1) | (remainder < 1e-12))
        fixed = np.where(determined, np.where(remainder < 1e-12, 0, remainder), fixed)
        varies = np.isnan(fixed)
        mirror, movable = mirror_for(varies)
        movable = movable.reshape(-1, fixed.shape[-1])
        remainder = np.where(varies.any(-1, keepdims=True), remainder, 1)

        if prior == "flat":
            return cls(
                fixed, movable, np.flatnonzero(movable), remainder, mirror, None, np.zeros(())
            )
        # The weak prior is worth one observation a row, shared evenly among the row's entries.
        concentration = np.broadcast_to(1 + 1 / n_free.clip(1), fixed.shape)
        if prior != "weak":
            concentration = _concentration(name, prior, fixed.shape)
        totals = (concentration * varies).sum(-1)
        constant = _log_gamma(totals[totals > 0]).sum() - _log_gamma(concentration[varies]).sum()
        return cls(
            fixed,
            movable,
            np.flatnonzero(movable),
            remainder,
            mirror,
            np.array(concentration),
            np.asarray(constant),
        )

    def normalise(self, weights: Numbers) -> Numbers:
        """The rows whose free entries are proportional to ``weights``."""
        xp = namespace(weights, self.fixed)
        weights = xp.where(self.varies, weights, 0)
        total = weights.sum(-1, keepdims=True)
        return xp.where(
            self.varies, self.remainder * weights / xp.where(total > 0, total, 1), self.fixed
        )

    def mode(self, counts: Numbers) -> Numbers:
        """The most probable value given expected counts: the M-step."""
        if self.concentration is not None:
            counts = counts + (self.concentration - 1)
        return self._inside(counts)

    def _inside(self, weights: Numbers) -> Numbers:
        """`normalise`, with each weight raised to at least `SMALLEST` times its row's largest."""
        xp = namespace(weights, self.fixed)
        largest = xp.where(self.varies, weights, 0).max(-1, keepdims=True)
        floored = xp.maximum(weights, SMALLEST * xp.maximum(largest, SMALLEST))
        return self.normalise(xp.where(self.is_flat & (weights == 0) & (largest > 0), 0, floored))

    def _log_shares(self, grid: Numbers) -> Numbers:
        xp = namespace(grid, self.fixed)
        logits = xp.where(self.varies, reflect(self._as_value(grid), self.mirror), IMPOSSIBLE)
        top = (
            logits.max(-1, keepdims=True)
            if xp is np
            else jax.lax.stop_gradient(logits).max(-1, keepdims=True)
        )
        return logits - top - xp.log(xp.exp(logits - top).sum(-1, keepdims=True))

    def from_grid(self, grid: Numbers) -> Numbers:
        xp = namespace(grid, self.fixed)
        shares = xp.exp(_above_underflow(self._log_shares(grid)))
        return xp.where(self.varies, self.remainder * shares, self.fixed)

    def to_grid(self, value: Numbers) -> Numbers:
        xp = namespace(value, self.fixed)
        logits = xp.log(xp.where(self.varies, xp.maximum(value, SMALLEST), 1))
        return self._as_grid(reflect(centre(logits, self.varies), self.mirror)) * self.movable

    def log_jacobian(self, grid: Numbers) -> Numbers:
        log_shares = jnp.where(self.varies, self._log_shares(grid), 0)
        if self.concentration is not None:
            # `log_prior` sees only the raised shares, so the rest of its density is added here.
            log_shares += (self.concentration - 1) * (log_shares - _above_underflow(log_shares))
        terms = self._as_grid(log_shares)
        return terms.sum((-2, -1)) + jnp.log(jnp.maximum(self.varies.sum(-1), 1)).sum() / 2

    def nearest(self, value: Numbers) -> Numbers:
        return self._inside(value)

    def pack(self, value: Numbers) -> Numbers:
        # Square roots are the scale on which sampling error is even, and any vector maps back.
        return namespace(value).sqrt(value)

    def unpack(self, packed: Numbers) -> Numbers:
        return self._inside(packed**2)

    @property
    def is_flat(self) -> bool:
        return self.concentration is None

    def log_prior(self, value: Numbers) -> Numbers:
        if self.concentration is None:
            return 0.0
        shares = jnp.where(self.varies & (self.concentration != 1), value / self.remainder, 1)
        return ((self.concentration - 1) * jnp.log(shares)).sum() + self.constant

    def distribution(self) -> dist.Distribution:
        if self.size < self.fixed.size - len(self.movable):
            return ConditionalDirichlet(self)
        assert self.concentration is not None
        concentration = namespace(self.concentration).broadcast_to(self.concentration, self.shape)
        return dist.Dirichlet(concentration, validate_args=False)

    def sample(self, key: jax.Array) -> jax.Array:
        concentration = jnp.ones(self.shape) if self.concentration is None else self.concentration
        # Gamma variates of a tiny shape underflow, but their logarithms do not.
        logits = jnp.where(
            self.varies, jax.random.loggamma(key, concentration, self.shape), -jnp.inf
        )
        log_shares = jax.nn.log_softmax(jnp.where(self.varies.any(-1, keepdims=True), logits, 0))
        return self.normalise(jnp.exp(_above_underflow(log_shares)))

    def describe(self) -> str:
        if self.concentration is None:
            return "flat"
        return describe("Dirichlet", concentration=self.concentration[self.varies])

    def flaw(self, value: np.ndarray) -> str | None:
        if (value < 0).any() or (np.abs(value.sum(-1) - 1) > _SUM_TOLERANCE).any():
            return f"needs rows of probabilities that sum to 1, but its rows sum to {value.sum(-1)}"
        return None

    def at_boundary(self, value: np.ndarray) -> np.ndarray:
        return self.varies & (value < 1e-8) & self.is_flat

    def inward(self, value: np.ndarray) -> np.ndarray:
        return self.normalise(np.where(value < 1e-12, 1e-3 / self.shape[-1], value))


def _concentration(name: str, prior: Prior, shape: tuple[int, ...]) -> np.ndarray:
    require_shape(name, prior, shape)
    while isinstance(prior, dist.ExpandedDistribution | dist.Independent):
        prior = prior.base_dist
    if not isinstance(prior, dist.Dirichlet) or prior.event_shape != shape[-1:]:
        raise DataError(f"The prior of {name!r} must be a Dirichlet over {shape[-1]} entries.")
    return np.broadcast_to(np.asarray(prior.concentration, np.float64), shape)
