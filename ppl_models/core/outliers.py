"""Keep a few extreme values from deciding where a search starts."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from ppl_models.core.kmeans import k_means

type Points = Float[np.ndarray, "row column"]

# Values beyond so many sds of a column's bulk are outliers.
_FAR = 6.0
# A normal's first and last deciles are so many sds apart.
_DECILE_RANGE = 2.563


class Bulk(NamedTuple):
    """Each column's mean and sd without its outliers, and the rows that have one."""

    center: Float[np.ndarray, " column"]
    sd: Float[np.ndarray, " column"]
    outlying: Bool[np.ndarray, " row"]


def bulk_of(points: Points) -> Bulk:
    """Return the mean and sd of each column without its outliers, and the rows that have one.

    Outliers are judged by their distance from the deciles, so up to a tenth of the values on each
    side may be outliers. Missing values are NaN. A column whose deciles coincide has no outliers.
    An sd may be 0.
    """
    seen = np.isfinite(points)
    ranks = (np.array([[0.1], [0.9]]) * np.maximum(seen.sum(0) - 1, 0)).round().astype(int)
    points = np.where(seen, points, np.nan)
    low, high = np.take_along_axis(np.sort(points, 0), ranks, 0)
    far = (np.abs(points - (low + high) / 2) > _FAR * (high - low) / _DECILE_RANGE) & (high > low)
    kept = seen & ~far
    count = np.maximum(kept.sum(0), 1)
    center = np.where(kept, points, 0).sum(0) / count
    variance = (np.where(kept, points - center, 0) ** 2).sum(0) / count
    return Bulk(center, np.sqrt(variance), far.any(1))


def drawn_in(standardised: np.ndarray) -> np.ndarray:
    """Pull outliers in: beyond six sds, a value grows only as the logarithm of its distance."""
    near = standardised.clip(-_FAR, _FAR)
    return near + np.sign(near) * np.log1p(np.abs(standardised - near))


def cluster_apart(
    cluster: Callable[[Points, int], Int[np.ndarray, " row"]],
    points: Points,
    outlying: Bool[np.ndarray, " row"],
    count: int,
    rng: np.random.Generator,
) -> Int[np.ndarray, " row"]:
    """Give the outlying rows one cluster or a few of their own, and ``cluster`` the others."""
    if count == 1 or not 0 < outlying.sum() < len(points):
        return cluster(points, count)
    n_apart = min(rng.geometric(0.6), count - 1, outlying.sum())
    codes = np.zeros(len(points), int)
    codes[~outlying] = cluster(points[~outlying], count - n_apart)
    codes[outlying] = count - 1 - k_means(points[outlying], n_apart, rng, 3)
    return codes
