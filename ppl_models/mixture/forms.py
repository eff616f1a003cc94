"""Three ways to score a block of rows under every path, and to sum what EM needs of them.

Blocks have rows on the last axis. A form is built for one pattern of observed columns, ``seen``
(None for all), and integrates the other columns out exactly.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from ppl_models.core.arrays import namespace
from ppl_models.core.parameters.covariances import whitener
from ppl_models.mixture.layers import Gaussians, Matrix

type Block = Float[Matrix, "column row"]
type ByPath = Float[Matrix, "path row"]

_LOG_TWO_PI = math.log(2 * math.pi)


class Moments(NamedTuple):
    """Expected sums over each path's rows: of ``g g'``, ``e g'`` and ``e e'``.

    ``e`` is the row minus the path's mean, and ``g`` is a 1 and then its standard normal factors.
    ``square`` has the shape of the paths' noise: whole matrices, or their diagonals.
    """

    gram: Float[Matrix, "path term term"]
    cross: Float[Matrix, "path column term"]
    square: Float[Matrix, "path column ..."]

    @property
    def count(self) -> Float[Matrix, " path"]:
        return self.gram[:, 0, 0]

    def less(self, slopes: Float[Matrix, "path column term"]) -> "Moments":
        """The moments of ``e - slopes @ g``."""
        cross = self.cross - slopes @ self.gram
        if self.square.ndim == 2:
            return Moments(self.gram, cross, self.square - (slopes * (self.cross + cross)).sum(-1))
        return Moments(self.gram, cross, self.square - slopes @ self.cross.mT - cross @ slopes.mT)


def bordered(matrices: Matrix, corner: float) -> Matrix:
    """Square matrices with a new first row and column, zero except for their ``corner``."""
    size = matrices.shape[-1] + 1
    return jnp.pad(matrices, ((0, 0), (1, 0), (1, 0))) + corner * np.diag(np.arange(size) == 0)


def slopes_of(paths: Gaussians) -> Float[Matrix, "path column term"]:
    """The expected ``e`` as a linear function of ``g``."""
    return jnp.pad(paths.loadings, ((0, 0), (0, 0), (1, 0)))


class Dense:
    """Whole covariance matrices, by whitening each path's residuals."""

    def __init__(self, paths: Gaussians, seen: Bool[Matrix, " column"] | None = None) -> None:
        self.paths, self.seen, self.xp = paths, seen, namespace(*paths, seen)
        covariance, size = paths.noise, paths.mean.shape[1]
        if seen is not None:
            identity = np.eye(size, dtype=covariance.dtype)
            covariance, size = self.xp.where(seen & seen[:, None], covariance, identity), seen.sum()
        self.whiten, log_determinant = whitener(covariance)
        self.constant = paths.log_weight - (log_determinant + size * _LOG_TWO_PI) / 2

    def read(self, block: Block) -> tuple[ByPath, Any]:
        """The log joint density of each path and row, and the work that other methods reuse."""
        residuals = _residuals(self.paths, block, self.seen)
        white = self.whiten @ residuals
        return self.constant[:, None] - (white**2).sum(1) / 2, (residuals, white)

    def _explained(self) -> Float[Matrix, "path column column"]:
        """The covariance of the missing columns with the whitened observed ones."""
        assert self.seen is not None
        return (self.paths.noise * (~self.seen[:, None] & self.seen)) @ self.whiten.mT

    def completed(self, work: Any) -> Float[Matrix, "path column row"]:
        """The residuals, with the missing ones at their conditional means."""
        residuals, white = work
        return residuals if self.seen is None else residuals + self._explained() @ white

    def sums(self, work: Any, responsibilities: ByPath) -> Any:
        residuals = self.completed(work)
        weighted = residuals * responsibilities[:, None]
        return responsibilities.sum(1), weighted.sum(2), weighted @ residuals.mT

    def moments(self, sums: Any) -> Moments:
        count, first, square = sums
        count = count[:, None, None]
        if self.seen is not None:
            explained, unseen = self._explained(), ~self.seen & ~self.seen[:, None]
            square += count * (self.paths.noise * unseen - explained @ explained.mT)
        return Moments(count, first[..., None], square)


class Factored:
    """Diagonal noise plus a few factors, by Woodbury's identity: linear in the columns."""

    def __init__(self, paths: Gaussians, seen: Bool[Matrix, " column"] | None = None) -> None:
        xp = namespace(*paths, seen)
        self.paths, self.seen, used = paths, seen, 1 if seen is None else seen
        self.precision = used / paths.noise
        weighted = paths.loadings.mT * self.precision[:, None]
        identity = np.eye(weighted.shape[1], dtype=weighted.dtype)
        self.whiten, log_determinant = whitener(identity + weighted @ paths.loadings)
        self.project = self.whiten @ weighted
        volume = (used * (xp.log(paths.noise) + _LOG_TWO_PI)).sum(1) + log_determinant
        self.constant = paths.log_weight - volume / 2

    def read(self, block: Block) -> tuple[ByPath, Any]:
        residuals = _residuals(self.paths, block, self.seen)
        white = self.project @ residuals
        squares = residuals**2
        distance = (self.precision[:, None] @ squares)[:, 0] - (white**2).sum(1)
        return self.constant[:, None] - distance / 2, (residuals, squares, white)

    def factors(self, work: Any) -> Float[Matrix, "path factor row"]:
        """The conditional means of the standard normal factors."""
        return self.whiten.mT @ work[2]

    def completed(self, work: Any) -> Float[Matrix, "path column row"]:
        if self.seen is None:
            return work[0]
        return work[0] + (self.paths.loadings * ~self.seen[:, None]) @ self.factors(work)

    def sums(self, work: Any, responsibilities: ByPath) -> Any:
        residuals, squares, white = work
        terms = jnp.pad(white, ((0, 0), (1, 0), (0, 0)), constant_values=1)
        weighted = (terms * responsibilities[:, None]).mT
        return terms @ weighted, residuals @ weighted, (squares @ weighted[..., :1])[..., 0]

    def moments(self, sums: Any) -> Moments:
        gram, cross, square = sums
        count, unwhiten = gram[:, :1, :1], bordered(self.whiten, 1)
        uncertainty = count * np.diag(np.arange(gram.shape[1]) > 0)
        gram, cross = unwhiten.mT @ (gram + uncertainty) @ unwhiten, cross @ unwhiten
        if self.seen is not None:
            slopes = slopes_of(self.paths)
            cross = jnp.where(self.seen[:, None], cross, slopes @ gram)
            unseen = (cross * slopes).sum(-1) + count[:, 0] * self.paths.noise
            square = jnp.where(self.seen, square, unseen)
        return Moments(gram, cross, square)


class Quadratic:
    """Complete rows as their quadratic features, so that scores and sums are one product each.

    It loses twice as many digits as a path's mean is sds from zero, so rows must be centred and
    their clusters not too far apart. The paths have no factors.
    """

    def __init__(self, paths: Gaussians) -> None:
        self.paths, size = paths, paths.mean.shape[1]
        if paths.is_dense:
            form = Dense(paths)
            precision = form.whiten.mT @ form.whiten
            self.pairs = i, j = np.triu_indices(size)
            linear = (precision * paths.mean[:, None]).sum(-1)
            quadratic, constant = precision[:, i, j] * np.where(i == j, -0.5, -1), form.constant
        else:
            linear, quadratic = paths.mean / paths.noise, -0.5 / paths.noise
            constant = Factored(paths).constant
        constant -= (linear * paths.mean).sum(1) / 2
        self.coefficients = jnp.concatenate([constant[:, None], linear, quadratic], 1)

    def read(self, block: Block) -> tuple[ByPath, Any]:
        products = block**2
        if self.paths.is_dense:
            products = block[self.pairs[0]] * block[self.pairs[1]]
        features = jnp.concatenate([jnp.ones_like(block[:1]), block, products])
        return self.coefficients @ features, features

    def sums(self, work: Any, responsibilities: ByPath) -> Any:
        return responsibilities @ work.T

    def moments(self, sums: Any) -> Moments:
        size = self.paths.mean.shape[1]
        count, first, square = jnp.split(sums, [1, 1 + size], 1)
        if self.paths.is_dense:
            position = np.zeros((size, size), int)
            position[self.pairs] = position[self.pairs[::-1]] = np.arange(square.shape[1])
            square = square[:, position]
        return Moments(count[..., None], first[..., None], square).less(self.paths.mean[..., None])


def exact_form(paths: Gaussians, seen: Bool[Matrix, " column"] | None = None) -> Dense | Factored:
    """The form that suits the paths, and is accurate wherever the rows lie."""
    return Dense(paths, seen) if paths.is_dense else Factored(paths, seen)


def with_factors(paths: Gaussians, moments: Moments) -> Moments:
    """Moments taken under ``paths.dense()``, as `Factored` would have found them."""
    form, first = Factored(paths), moments.cross
    white, cross = form.project @ first, moments.square @ form.project.mT
    gram = jnp.block([[moments.gram, white.mT], [white, form.project @ cross]])
    return form.moments(
        (gram, jnp.concatenate([first, cross], 2), jnp.diagonal(moments.square, 0, 1, 2))
    )


def _residuals(
    paths: Gaussians, block: Block, seen: Bool[Matrix, " column"] | None
) -> Float[Matrix, "path column row"]:
    residuals = block - paths.mean[..., None]
    return residuals if seen is None else namespace(residuals).where(seen[:, None], residuals, 0)
