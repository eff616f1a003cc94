"""Normals with whole covariance matrices, given the columns that a block of rows has observed.

Blocks have rows on the last axis, so that the work is matrix products. Everything here takes NumPy
arrays as well as JAX's.
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from ppl_models.core.arrays import Numbers, namespace
from ppl_models.core.parameters.covariances import whitener
from ppl_models.observations.multivariate_normal.moments import WeightedMoments

type Block = Float[Numbers, "column row"]
type ByLabel = Float[Numbers, "label row"]
# Which columns the rows of a block have observed; None for all of them.
type Seen = Bool[Numbers, " column"] | None
type Sums = tuple[Numbers, Numbers, Numbers]

LOG_TWO_PI = math.log(2 * math.pi)


class Residuals(NamedTuple):
    """The rows minus each label's mean, zero where missing, and the same after whitening."""

    plain: Float[Numbers, "label column row"]
    white: Float[Numbers, "label column row"]


def residuals_of(
    block: Block, mean: Float[Numbers, "label column"], seen: Seen
) -> Float[Numbers, "label column row"]:
    """Return the rows minus each mean, with zeros in the missing columns."""
    residuals = block - mean[..., None]
    return residuals if seen is None else namespace(residuals).where(seen[:, None], residuals, 0)


class FullNormals:
    """One normal per label, factorised for rows that have observed the columns ``seen``.

    The other columns are integrated out exactly. ``log_weight`` is added to each log density.
    """

    def __init__(
        self,
        mean: Float[Numbers, "label column"],
        covariance: Float[Numbers, "label column column"],
        seen: Seen = None,
        log_weight: Float[Numbers, " label"] | float = 0.0,
    ) -> None:
        self.mean, self.covariance, self.seen = mean, covariance, seen
        size = mean.shape[1]
        if seen is not None:
            # Missing columns become independent, with variance 1 and residual 0: no shape changes.
            identity = np.eye(size, dtype=covariance.dtype)
            both = seen & seen[:, None]
            covariance = namespace(mean, covariance, seen).where(both, covariance, identity)
            size = seen.sum()
        self.whiten, log_determinant = whitener(covariance)
        self.constant = log_weight - (log_determinant + size * LOG_TWO_PI) / 2

    def score(self, block: Block) -> tuple[ByLabel, Residuals]:
        """Return the log densities, and the residuals that the other methods reuse."""
        residuals = residuals_of(block, self.mean, self.seen)
        white = self.whiten @ residuals
        return self.constant[:, None] - (white**2).sum(1) / 2, Residuals(residuals, white)

    def _explained(self, seen: Bool[Numbers, " column"]) -> Float[Numbers, "label column column"]:
        """Return the covariance of the missing columns with the whitened observed ones."""
        return (self.covariance * (~seen[:, None] & seen)) @ self.whiten.mT

    def completed(self, residuals: Residuals) -> Float[Numbers, "label column row"]:
        """Return the residuals, with the missing ones at their conditional means."""
        if self.seen is None:
            return residuals.plain
        return residuals.plain + self._explained(self.seen) @ residuals.white

    def sums(self, residuals: Residuals, weights: ByLabel) -> Sums:
        """Return the weighted sums of 1, the completed residuals and their outer products."""
        completed = self.completed(residuals)
        weighted = completed * weights[:, None]
        return weights.sum(1), weighted.sum(2), weighted @ completed.mT

    def moments(self, sums: Sums) -> WeightedMoments:
        """Turn a total of `sums` into moments, adding the missing cells' conditional covariance."""
        count, first, square = sums
        count = count[:, None, None]
        if self.seen is not None:
            explained, unseen = self._explained(self.seen), ~self.seen & ~self.seen[:, None]
            square += count * (self.covariance * unseen - explained @ explained.mT)
        return WeightedMoments(count, first[..., None], square)
