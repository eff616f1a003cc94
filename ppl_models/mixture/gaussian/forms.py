"""Three ways to score a block of rows under every path, and to sum what EM needs of them.

Blocks have rows on the last axis. A form is built for one pattern of observed columns, ``seen``
(None for all), and integrates the other columns out exactly.
"""

from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ppl_models.core.arrays import namespace
from ppl_models.core.layouts import once
from ppl_models.core.parameters.base import Numbers
from ppl_models.core.parameters.covariances import whitener
from ppl_models.mixture.gaussian.paths import Gaussians
from ppl_models.observations.multivariate_normal import WeightedMoments
from ppl_models.observations.multivariate_normal.conditioning import (
    LOG_TWO_PI,
    Block,
    FullNormals,
    Seen,
    Sums,
    residuals_of,
)

type ByPath = Float[Numbers, "path row"]


class Form[Work](Protocol):
    """What the kernel asks of a form. `FullNormals`, `Factored` and `Quadratic` are the three."""

    def score(self, block: Block) -> tuple[ByPath, Work]:
        """Return the log joint density of each path and row, and the work that `sums` reuses."""

    def sums(self, work: Work, responsibilities: ByPath, /) -> Numbers:
        """Return a block's weighted sums, which add up over blocks."""

    def moments(self, sums: Numbers) -> WeightedMoments:
        """Turn a total of `sums` into moments."""


class ExactForm[Work](Form[Work], Protocol):
    """A form that is accurate wherever the rows lie, and can fill in missing cells."""

    mean: Float[Numbers, "path column"]

    def completed(self, work: Work, /) -> Float[Numbers, "path column row"]:
        """Return the rows minus each mean, with missing cells at their conditional means."""


class Projections(NamedTuple):
    """A block's residuals, their squares, and their whitened projections on the factors."""

    residuals: Float[Numbers, "path column row"]
    squares: Float[Numbers, "path column row"]
    white: Float[Numbers, "path factor row"]


def bordered(matrices: Numbers, corner: float) -> Numbers:
    """Return square matrices with a new first row and column, zero except for their ``corner``."""
    size = matrices.shape[-1] + 1
    return jnp.pad(matrices, ((0, 0), (1, 0), (1, 0))) + corner * np.diag(np.arange(size) == 0)


def slopes_of(paths: Gaussians) -> Float[Numbers, "path column term"]:
    """Return the loadings after a zero intercept: `WeightedMoments`' ``e`` regressed on ``g``."""
    return jnp.pad(paths.loadings, ((0, 0), (0, 0), (1, 0)))


class Factored:
    """Diagonal noise plus a few factors, by Woodbury's identity: linear in the columns."""

    def __init__(self, paths: Gaussians, seen: Seen = None) -> None:
        xp = namespace(*paths, seen)
        self.paths, self.seen, used = paths, seen, 1 if seen is None else seen
        self.mean = paths.mean
        self.precision = used / paths.noise
        weighted = paths.loadings.mT * self.precision[:, None]
        identity = np.eye(weighted.shape[1], dtype=weighted.dtype)
        self.whiten, log_determinant = whitener(identity + weighted @ paths.loadings)
        self.project = self.whiten @ weighted
        volume = (used * (xp.log(paths.noise) + LOG_TWO_PI)).sum(1) + log_determinant
        self.constant = paths.log_weight - volume / 2

    def score(self, block: Block) -> tuple[ByPath, Projections]:
        residuals = residuals_of(block, self.paths.mean, self.seen)
        white = self.project @ residuals
        squares = residuals**2
        distance = (self.precision[:, None] @ squares)[:, 0] - (white**2).sum(1)
        return self.constant[:, None] - distance / 2, Projections(residuals, squares, white)

    def factors(self, work: Projections) -> Float[Numbers, "path factor row"]:
        """Return the conditional means of the standard normal factors."""
        return self.whiten.mT @ work.white

    def completed(self, work: Projections) -> Float[Numbers, "path column row"]:
        if self.seen is None:
            return work.residuals
        return work.residuals + (self.paths.loadings * ~self.seen[:, None]) @ self.factors(work)

    def sums(self, work: Projections, responsibilities: ByPath) -> Sums:
        residuals, squares, white = work
        terms = jnp.pad(white, ((0, 0), (1, 0), (0, 0)), constant_values=1)
        weighted = (terms * responsibilities[:, None]).mT
        return terms @ weighted, residuals @ weighted, (squares @ weighted[..., :1])[..., 0]

    def moments(self, sums: Sums) -> WeightedMoments:
        gram, cross, square = sums
        count, unwhiten = gram[:, :1, :1], bordered(self.whiten, 1)
        uncertainty = count * np.diag(np.arange(gram.shape[1]) > 0)
        gram, cross = unwhiten.mT @ (gram + uncertainty) @ unwhiten, cross @ unwhiten
        if self.seen is not None:
            slopes = slopes_of(self.paths)
            cross = jnp.where(self.seen[:, None], cross, slopes @ gram)
            unseen = (cross * slopes).sum(-1) + count[:, 0] * self.paths.noise
            square = jnp.where(self.seen, square, unseen)
        return WeightedMoments(gram, cross, square)


class Quadratic:
    """Complete rows as their quadratic features, so that scores and sums are one product each.

    It loses twice as many digits as a path's mean is sds from zero, so rows must be centred and
    their clusters not too far apart. The paths have no factors.
    """

    def __init__(self, paths: Gaussians) -> None:
        self.paths, size = paths, paths.mean.shape[1]
        if paths.is_dense:
            form = FullNormals(paths.mean, paths.noise, None, paths.log_weight)
            precision = form.whiten.mT @ form.whiten
            self.pairs = i, j = np.triu_indices(size)
            linear = (precision * paths.mean[:, None]).sum(-1)
            quadratic, constant = precision[:, i, j] * np.where(i == j, -0.5, -1), form.constant
        else:
            linear, quadratic = paths.mean / paths.noise, -0.5 / paths.noise
            constant = Factored(paths).constant
        constant -= (linear * paths.mean).sum(1) / 2
        self.coefficients = jnp.concatenate([constant[:, None], linear, quadratic], 1)

    def score(self, block: Block) -> tuple[ByPath, Array]:
        products = block**2
        if self.paths.is_dense:
            products = block[self.pairs[0]] * block[self.pairs[1]]
        features = jnp.concatenate([jnp.ones_like(block[:1]), block, products])
        return self.coefficients @ features, features

    def sums(self, features: Array, responsibilities: ByPath) -> Array:
        # A product first copies its right factor, so that is the smaller one.
        if len(responsibilities) < len(features):
            return once(features @ responsibilities.T).T
        return responsibilities @ features.T

    def moments(self, sums: Array) -> WeightedMoments:
        size = self.paths.mean.shape[1]
        count, first, square = jnp.split(sums, [1, 1 + size], 1)
        if self.paths.is_dense:
            position = np.zeros((size, size), int)
            position[self.pairs] = position[self.pairs[::-1]] = np.arange(square.shape[1])
            square = square[:, position]
        return WeightedMoments(count[..., None], first[..., None], square).minus(
            self.paths.mean[..., None]
        )


def exact_form(paths: Gaussians, seen: Seen = None) -> ExactForm[Any]:
    """Return the exact form that suits the paths' covariances."""
    if paths.is_dense:
        return FullNormals(paths.mean, paths.noise, seen, paths.log_weight)
    return Factored(paths, seen)


def with_factors(paths: Gaussians, moments: WeightedMoments) -> WeightedMoments:
    """Turn moments taken under ``paths.dense()`` into those that `Factored` would have found."""
    form, first = Factored(paths), moments.cross
    white, cross = form.project @ first, moments.square @ form.project.mT
    gram = jnp.block([[moments.gram, white.mT], [white, form.project @ cross]])
    return form.moments(
        (gram, jnp.concatenate([first, cross], 2), jnp.diagonal(moments.square, 0, 1, 2))
    )
