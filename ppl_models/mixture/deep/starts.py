"""A start for one layer: the loadings, noise and factor scores of rows that are in clusters."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ppl_models.core.parameters import Parameter, Values
from ppl_models.execution.mapping import one_draw
from ppl_models.mixture.clusterings import Codes, Points, by_k_means, cluster_means, leading_axes
from ppl_models.mixture.deep.labels import factor_moments
from ppl_models.mixture.deep.pooling import PooledLoadings


class FactorAnalyses(NamedTuple):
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
) -> FactorAnalyses:
    """Analyse each cluster, or all ``together``. ``shape`` counts the clusters and the factors."""
    (count, n_factors), (n_rows, size) = shape, residuals.shape
    within = (residuals**2).mean(0) + least
    loadings, noise = np.zeros((count, size, n_factors)), np.zeros((count, size))
    scores = np.zeros((n_rows, n_factors))
    groups = [(slice(None), codes >= 0)] if together else [(i, codes == i) for i in range(count)]
    for i, rows in groups:
        part = residuals[rows]
        variance = ((part**2).sum(0) + within) / (len(part) + 1)
        loadings[i], noise[i], scores[rows] = _factor_analysis(part, n_factors, variance, rng)
    return FactorAnalyses(loadings, noise, scores)


def _factor_analysis(
    residuals: Points, n_factors: int, variance: np.ndarray, rng: np.random.Generator
) -> tuple[Points, np.ndarray, Points]:
    """Loadings, noise and scores, from a few rounds of the likelihood's fixed-point equations."""
    noise = variance / 2
    for _ in range(3):
        white = residuals / np.sqrt(noise)
        sizes, axes = leading_axes(white, n_factors, rng)
        sizes = np.maximum(sizes / (len(residuals) + 1), 1.1)
        loadings = np.sqrt(noise)[:, None] * axes * np.sqrt(sizes - 1)
        noise = np.maximum(variance - (loadings**2).sum(1), variance / 20)
    return loadings, noise, white @ axes * (np.sqrt(sizes - 1) / sizes)


def regrouped(
    points: Points, path: Codes, sizes: tuple[int, ...], count: int, rng: np.random.Generator
) -> list[Codes]:
    """Return up to ``count`` other ways to gather the rows' paths into the first layer's clusters.

    A mode may have the right paths under the wrong clusters. The first way gathers paths that lie
    close together, and each of the others exchanges two paths.
    """
    n_paths = math.prod(sizes)
    if not 1 < sizes[0] < min(n_paths, len(points)):
        return []
    owner = np.arange(n_paths) * sizes[0] // n_paths
    ways = [by_k_means(cluster_means(points, path, n_paths)[path], sizes[0], rng)]
    pairs = np.argwhere(owner[:, None] < owner)
    for pair in pairs[rng.choice(len(pairs), min(count - 1, len(pairs)), replace=False)]:
        exchanged = owner.copy()
        exchanged[pair] = owner[pair[::-1]]
        ways.append(exchanged[path])
    return ways


def reflected(values: Values, count: int, rng: np.random.Generator) -> list[Values]:
    """Return up to ``count`` starts with one factor of one cluster reflected about its mean.

    Where the layer below is nearly symmetric that leads to a second mode, which EM cannot reach.
    """
    loc, loadings = values["loc_1"], values["loadings_1"]
    if "loc_2" not in values or loadings.ndim == 2:
        return []
    mean, (n_clusters, _, n_factors) = factor_moments(one_draw(values), 1)[0][0], loadings.shape
    # Reflecting a factor in every cluster changes nothing, so of two clusters one is enough.
    choices = np.argwhere(np.ones((n_clusters - (n_clusters <= 2), n_factors)))
    starts = []
    for cluster, factor in rng.permutation(choices)[:count]:
        change = np.zeros(loadings.shape)
        change[cluster, :, factor] = -2 * loadings[cluster, :, factor]
        starts.append(values | {"loc_1": loc - change @ mean, "loadings_1": loadings + change})
    return starts
