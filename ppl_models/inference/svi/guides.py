"""Gaussian guides, with parameters measured in posterior sds so that one step size suits all."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ppl_models.core.arrays import Numbers, namespace
from ppl_models.core.errors import DataError, require_known
from ppl_models.inference.curvature import DENSE_LIMIT, Gaussian

GUIDES = ("mean_field", "low_rank", "full_rank")


class Weights(NamedTuple):
    """What SVI learns. ``shape`` has no columns for mean field, and is square for full rank."""

    shift: Float[Array | np.ndarray, " size"]
    log_scale: Float[Array | np.ndarray, " size"]
    shape: Float[Array | np.ndarray, "size rank"]


class Guide(NamedTuple):
    """A family of Gaussians about Laplace's mean and factor, of which `Weights` pick one.

    Mean field and low rank:  z = mean + unit (exp(log_scale) e + shape n)
    Full rank (no ``unit``):  z = mean + factor (diag(exp(log_scale)) + tril(shape, -1)) e
    """

    center: Numbers
    factor: Numbers
    unit: Numbers

    def _widen(self, w: Numbers) -> Numbers:
        return w @ self.factor.T if self.factor.ndim == 2 else w * self.factor

    @staticmethod
    def _triangle(weights: Weights) -> Numbers:
        xp = namespace(weights.shape)
        return (
            xp.diag(xp.exp(weights.log_scale))
            + xp.tril(weights.shape, -1) / len(weights.shift) ** 0.5
        )

    def noise_size(self, weights: Weights) -> int:
        return len(weights.shift) + (0 if self.unit is None else weights.shape.shape[1])

    def deviation(self, weights: Weights, noise: Numbers) -> Numbers:
        """A draw's offset from the mean, before it is scaled by ``factor`` or ``unit``."""
        if self.unit is None:
            return noise @ self._triangle(weights).T
        size = len(weights.shift)
        return (
            noise[..., :size] * namespace(noise).exp(weights.log_scale)
            + noise[..., size:] @ weights.shape.T
        )

    def position(self, weights: Weights, deviation: Numbers) -> Numbers:
        offset = self._widen(deviation) if self.unit is None else self.unit * deviation
        return self.center + self._widen(weights.shift) + offset

    def log_prob(self, weights: Weights, deviation: Float[Array, " size"]) -> Array:
        """The log density of a deviation, up to a constant that no weight changes."""
        if self.unit is None:
            noise = jax.scipy.linalg.solve_triangular(
                self._triangle(weights), deviation, lower=True
            )
            return -(noise**2).sum() / 2 - weights.log_scale.sum()
        inverse_scale = jnp.exp(-weights.log_scale)
        scaled, loadings = deviation * inverse_scale, weights.shape * inverse_scale[:, None]
        value = -(scaled**2).sum() / 2 - weights.log_scale.sum()
        if not loadings.size:
            return value
        root = jnp.linalg.cholesky(jnp.eye(loadings.shape[1]) + loadings.T @ loadings)
        explained = jax.scipy.linalg.solve_triangular(root, scaled @ loadings, lower=True)
        return value + (explained**2).sum() / 2 - jnp.log(jnp.diag(root)).sum()


def start_guide(
    kind: str | None, rank: int, laplace: Gaussian, rng: np.random.Generator
) -> tuple[str, Guide, Weights]:
    """Return the guide's kind, its family, and the weights nearest the Laplace approximation."""
    size = len(laplace.center)
    kind = (
        kind.replace("-", "_")
        if isinstance(kind, str)
        else kind or ("full_rank" if size <= 400 else "low_rank")
    )
    require_known("guide", kind, GUIDES)
    zeros = np.zeros(size)
    if kind == "full_rank":
        if not laplace.is_dense:
            raise DataError(
                f"A full-rank guide is limited to {DENSE_LIMIT} parameters, not {size}. Use "
                "'low_rank'."
            )
        return (
            kind,
            Guide(laplace.center, laplace.factor, None),
            Weights(zeros, zeros, np.zeros((size, size))),
        )

    rank = min(rank, size) if kind == "low_rank" else 0
    unit, shape = laplace.factor, 0.01 * rng.standard_normal((size, rank))
    if laplace.is_dense:
        # Mean field's optimum for a Gaussian is the conditional sds; what they miss goes in
        # ``shape``.
        unit = 1 / np.linalg.norm(np.linalg.inv(laplace.factor), axis=0)
        axes, sds, _ = np.linalg.svd(laplace.factor / unit[:, None])
        shape = axes[:, :rank] * np.sqrt(np.maximum(sds[:rank] ** 2 - 1, 0.01))
    return kind, Guide(laplace.center, laplace.factor, unit), Weights(zeros, zeros, shape)
