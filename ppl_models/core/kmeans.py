"""Quick partitions of a sample of rows, for starting values."""

import warnings

import numpy as np
from jaxtyping import Float, Int


def k_means(
    points: Float[np.ndarray, "row feature"],
    n_clusters: int,
    rng: np.random.Generator,
    iterations: int,
) -> Int[np.ndarray, " row"]:
    """Cluster labels from k-means++ seeds. Empty clusters are fine: EM starts them at the prior."""
    from scipy.cluster.vq import kmeans2

    # Jitter lets tied rows be split when there are more clusters than distinct rows.
    points = points + 1e-6 * rng.standard_normal(points.shape)
    seeds, nearest = [], np.ones(len(points))
    for _ in range(n_clusters):
        seeds.append(points[np.searchsorted(np.cumsum(nearest), rng.random() * nearest.sum())])
        distances = ((points - seeds[-1]) ** 2).sum(1)
        nearest = distances if len(seeds) == 1 else np.minimum(nearest, distances)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "One of the clusters is empty")
        return kmeans2(points, np.array(seeds), iterations, minit="matrix", check_finite=False)[1]
