"""A start for one layer: the loadings, noise and factor scores of rows that are in clusters."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ppl_models.core.parameters import Parameter
from ppl_models.mixture.clusterings import Codes, Points, leading_axes
from ppl_models.mixture.deep.pooling import PooledLoadings


class Factors(NamedTuple):
    """The factor analyses of a layer's clusters."""

    loadings: Float[np.ndarray, "component column factor"]
    noise: Float[np.ndarray, "component column"]
    scores: Float[np.ndarray, "row factor"]


def starts_together(loadings: Parameter, rng: np.random.Generator) -> bool:
    """Whether a start gives all components the same loadings. Pooled ones may be alike or not."""
    if isinstance(loadings, PooledLoadings):
        return rng.random() < 0.5
    return len(loadings.shape) == 2


def factor_analyses(
    residuals: Points,
    codes: Codes,
    shape: tuple[int, int],
    least: np.ndarray | float,
    rng: np.random.Generator,
    *,
    together: bool,
) -> Factors:
    """Analyse each cluster, or all ``together``. ``shape`` counts the clusters and the factors."""
    (count, depth), (n_rows, size) = shape, residuals.shape
    within = (residuals**2).mean(0) + least
    loadings, noise = np.zeros((count, size, depth)), np.zeros((count, size))
    scores = np.zeros((n_rows, depth))
    groups = [(slice(None), codes >= 0)] if together else [(i, codes == i) for i in range(count)]
    for i, rows in groups:
        part = residuals[rows]
        variance = ((part**2).sum(0) + within) / (len(part) + 1)
        loadings[i], noise[i], scores[rows] = _factor_analysis(part, depth, variance, rng)
    return Factors(loadings, noise, scores)


def _factor_analysis(
    residuals: Points, depth: int, variance: np.ndarray, rng: np.random.Generator
) -> tuple[Points, np.ndarray, Points]:
    """Loadings, noise and scores, from a few rounds of the likelihood's fixed-point equations."""
    noise = variance / 2
    for _ in range(3):
        white = residuals / np.sqrt(noise)
        sizes, axes = leading_axes(white, depth, rng)
        sizes = np.maximum(sizes / (len(residuals) + 1), 1.1)
        loadings = np.sqrt(noise)[:, None] * axes * np.sqrt(sizes - 1)
        noise = np.maximum(variance - (loadings**2).sum(1), variance / 20)
    return loadings, noise, white @ axes * (np.sqrt(sizes - 1) / sizes)
