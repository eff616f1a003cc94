"""Quick ways to cluster standardised rows, from which starts are made."""

import warnings
from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int

from ppl_models.core.kmeans import k_means

type Points = Float[np.ndarray, "row column"]
type Codes = Int[np.ndarray, " row"]
# Takes the rows and the number of clusters, and returns each row's cluster.
type Clustering = Callable[[Points, int, np.random.Generator], Codes]

# The most rows on which the slower clusterings run.
_FEW_ROWS = 600


def cluster_means(points: Points, codes: Codes, count: int) -> Points:
    """Return the mean of each of ``count`` clusters, which is zero for an empty one."""
    members = codes == np.arange(count)[:, None]
    return members @ points / np.maximum(members.sum(1), 1)[:, None]


def nearest_centre(points: Points, centres: Points) -> Codes:
    return (points @ centres.T - (centres**2).sum(1) / 2).argmax(1)


def by_k_means(points: Points, count: int, rng: np.random.Generator) -> Codes:
    return k_means(points, count, rng, 10)


def _at_random(points: Points, count: int, rng: np.random.Generator) -> Codes:
    return rng.permutation(len(points)) % count


def _by_ward(points: Points, count: int, rng: np.random.Generator) -> Codes:
    """Cluster a random subset of the rows hierarchically, so that two starts differ."""
    from scipy.cluster.hierarchy import fcluster, linkage

    some = rng.permutation(points)[: min(_FEW_ROWS, max(count + 1, int(0.8 * len(points))))]
    codes = fcluster(linkage(some, "ward"), count, "maxclust") - 1
    return nearest_centre(points, cluster_means(some, codes, codes.max() + 1))


def _by_mixture(points: Points, count: int, rng: np.random.Generator) -> Codes:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.mixture import GaussianMixture

    kind = "full" if len(points) > 3 * count * points.shape[1] else "diag"
    seed = int(rng.integers(2**31))
    mixture = GaussianMixture(count, covariance_type=kind, reg_covar=1e-3, random_state=seed)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return mixture.set_params(max_iter=30).fit_predict(points)


def _by_sphered_k_means(points: Points, count: int, rng: np.random.Generator) -> Codes:
    """k-means on leading principal components of equal variance, which finds thin clusters."""
    axes = leading_axes(points, min(points.shape[1], 2 * count), rng)[1]
    scores = points @ axes
    return k_means(scores / (scores.std(0) + 1e-6), count, rng, 5)


def by_few_columns(points: Points, count: int, rng: np.random.Generator) -> Codes:
    """k-means on a random subset of the columns, since many may show no clusters."""
    chosen = rng.permutation(points.shape[1])[: rng.integers(1, points.shape[1] // 2 + 2)]
    return k_means(points[:, chosen], count, rng, 2)


def _sphering(residuals: Points) -> Float[np.ndarray, "column direction"]:
    """The map that gives the rows unit covariance, in the directions in which they vary."""
    sizes, axes = np.linalg.eigh(residuals.T @ residuals / len(residuals))
    return axes * (sizes > 1e-14 * sizes[-1]) / np.sqrt(np.maximum(sizes, 1e-300))


def _by_projection_pursuit(points: Points, count: int, rng: np.random.Generator) -> Codes:
    """k-means along the least normal directions, and then in the clusters' own metric.

    No linear map of the columns changes what it does, so it finds thin clusters at any angle. The
    directions come from FastICA's iteration (Hyvarinen, 1999).
    """
    sphered = (points - points.mean(0)) @ _sphering(points - points.mean(0))
    some = rng.permutation(sphered)[:_FEW_ROWS]
    directions = rng.standard_normal((points.shape[1], 8))
    for _ in range(15):
        scores = some @ directions
        bells = np.exp(-(scores**2) / 2)
        directions = some.T @ (scores * bells) - directions * ((1 - scores**2) * bells).sum(0)
        directions /= np.linalg.norm(directions, axis=0) + 1e-300
    non_normality = (np.exp(-((some @ directions) ** 2) / 2).mean(0) - 0.5**0.5) ** 2
    codes = k_means(
        some @ directions * non_normality / (non_normality.max() + 1e-300), count, rng, 5
    )
    for rows in (some, some, sphered):
        centres = cluster_means(some, codes, count)
        metric = _sphering(some - centres[codes])
        codes = nearest_centre(rows @ metric, centres @ metric)
    return codes


# What ``init=`` can name, and what the default starts take in turn.
CLUSTERINGS: dict[str, Clustering] = {
    "kmeans": by_k_means,
    "random": _at_random,
    "ward": _by_ward,
    "mixture": _by_mixture,
}
DEFAULT_CLUSTERINGS = (
    by_k_means,
    _by_ward,
    _by_sphered_k_means,
    by_few_columns,
    by_k_means,
    _at_random,
    _by_sphered_k_means,
    by_few_columns,
)
# Covariance matrices can follow clusters that lie at any angle.
CLUSTERINGS_FOR_MATRICES = (
    by_k_means,
    _by_ward,
    _by_projection_pursuit,
    by_few_columns,
    _by_projection_pursuit,
    _at_random,
    _by_sphered_k_means,
    by_k_means,
)


def leading_axes(points: Points, count: int, rng: np.random.Generator) -> tuple[Points, Points]:
    """Return the top ``count`` eigenvalues and vectors of ``points.T @ points``."""
    # Randomised subspace iteration, whose time is linear in the columns.
    basis = rng.standard_normal((points.shape[1], min(count + 4, points.shape[1])))
    for _ in range(2):
        basis = np.linalg.qr(points.T @ (points @ basis)).Q
    scores = points @ basis
    sizes, axes = np.linalg.eigh(scores.T @ scores)
    return sizes[::-1][:count], basis @ axes[:, ::-1][:, :count]
