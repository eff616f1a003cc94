"""Judge and improve a chain's metric from its warm-up draws."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from ppl_models.inference.curvature import Gaussian
from ppl_models.inference.nuts.chain import Segment


def _pooled(parts: Sequence[np.ndarray]) -> Float[np.ndarray, "draw size"]:
    """Draws about their own chain's mean, so that chains far apart do not widen the metric."""
    return np.concatenate([part - part.mean(0) for part in parts])


def disagrees(segments: Sequence[Segment]) -> bool:
    """Whether the later draws are clearly not the standard normal that the metric expects."""
    late = [Segment(*(part[len(part) // 3 :] for part in segment)) for segment in segments]
    w, gradient = _pooled([s.w for s in late]), _pooled([s.gradient for s in late])
    slack = 2 * np.exp(6 / np.sqrt(len(w)))
    too_wide = max(w.var(0).max(), gradient.var(0).max()) > slack
    # While the step size is still being tuned, an occasional divergence means nothing.
    return bool(too_wide or np.mean([s.stat("diverging").mean() for s in late]) > 0.03)


def refined(metric: Gaussian, segments: Sequence[Segment]) -> Gaussian:
    """Estimate a better metric from the draws and their gradients.

    It is the geometric mean of the draws' covariance and the inverse covariance of the gradients.
    Both equal the covariance of a Gaussian, and their errors cancel. Where the posterior has a long
    tail on one side and a wall on the other, the gradients keep the metric short of the wall.
    """
    w, gradient = _pooled([s.w for s in segments]), _pooled([s.gradient for s in segments])
    n, size = w.shape
    center = metric.position(np.concatenate([s.w for s in segments]).mean(0))
    scale = ((w.var(0) + 1e-6) / (gradient.var(0) + 1e-6)) ** 0.25
    if not metric.is_dense:
        return Gaussian(center, metric.factor * scale, metric.flat[:0])

    def covariance(rows: np.ndarray) -> np.ndarray:
        matrix, shrink = rows.T @ rows / n, size / (size + n)
        return (1 - shrink) * matrix + np.diag(shrink * np.diag(matrix) + 1e-6)

    width, steepness = covariance(w / scale), covariance(gradient * scale)
    root, inverse_root = _power(steepness, 0.5), _power(steepness, -0.5)
    mean = inverse_root @ _power(root @ width @ root, 0.5) @ inverse_root
    return Gaussian(center, metric.factor * scale @ _power(mean, 0.5), metric.flat[:0])


def _power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    sizes, axes = np.linalg.eigh(matrix)
    return axes * np.maximum(sizes, 1e-14 * sizes.max()) ** exponent @ axes.T
