"""Summaries of columns that come out the same however their rows are divided into parts."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from ppl_models.execution.parts import Parts

# Some columns of equal length, with NaN where a value is missing, and any weights of their rows.
type Columns = tuple[Float[np.ndarray, "column row"], Float[np.ndarray, " row"] | None]

# Long columns are read so many rows at a time. In a continuous column, the first block nearly
# always has two values that are very close, which shows that it is not rounded.
_BLOCK_ROWS = 4096
# How many values a part offers from a quantile's bracket in one round.
_PROBES = 64


class Moments(NamedTuple):
    """One entry per column. ``count`` is the total weight of its values."""

    count: Any
    mean: Any
    variance: Any
    low: Any
    high: Any

    @property
    def reach(self) -> Any:
        """The furthest that a value lies from the mean."""
        return np.maximum(np.maximum(self.high - self.mean, self.mean - self.low), 0)


def evenly(count: int, share: float) -> np.ndarray:
    """Choose about this share of ``count`` places, evenly but with no period, from the first on."""
    return np.arange(count) * (5**0.5 - 1) / 2 % 1 < share


def _present(column: np.ndarray, weights: np.ndarray | None) -> tuple[np.ndarray, Any]:
    kept = np.isfinite(column) if weights is None else np.isfinite(column) & (weights > 0)
    if kept.all():
        return column, weights
    return column[kept], None if weights is None else weights[kept]


def _in_groups(
    part: Columns, chosen: np.ndarray
) -> Iterator[tuple[np.ndarray, Float[np.ndarray, "column value"], Any]]:
    """The ``chosen`` columns in groups: their positions, the values present, and any weights.

    Short columns with equally many values come together, and long ones singly.
    """
    values, weights = part
    if weights is not None or len(chosen) < 2 or values.shape[1] > _BLOCK_ROWS:
        for i, j in enumerate(chosen):
            present, own = _present(values[j], weights)
            yield chosen[i : i + 1], present[None], own
        return
    kept = np.isfinite(values)
    counts = kept.sum(1)[chosen]
    for count in np.unique(counts):
        group = chosen[counts == count]
        yield group, values[group][kept[group]].reshape(len(group), count), None


def _sum_of_squares(
    values: Float[np.ndarray, "column value"], mean: np.ndarray, weights: np.ndarray | None
) -> Float[np.ndarray, " column"]:
    """About the ``mean``. In blocks, since a long temporary costs more than its arithmetic."""
    total, size = np.zeros(len(values)), 8 * _BLOCK_ROWS
    for first in range(0, values.shape[1], size):
        squares = (values[:, first : first + size] - mean[:, None]) ** 2
        total += (squares if weights is None else weights[first : first + size] * squares).sum(1)
    return total


def _moments(part: Columns) -> Float[np.ndarray, "5 column"]:
    found = np.tile([[0], [0], [0], [np.inf], [-np.inf]], len(part[0]))
    for group, values, weights in _in_groups(part, np.arange(len(part[0]))):
        if values.size:
            found[0, group] = count = values.shape[1] if weights is None else weights.sum()
            mean = (values if weights is None else weights * values).sum(1) / count
            variance = _sum_of_squares(values, mean, weights) / count
            found[1:, group] = mean, variance, values.min(1), values.max(1)
    return found


def moments(parts: Parts) -> Moments:
    """The count, mean, variance and range of each column, over parts that are `Columns`."""
    each = parts.map(_moments)
    if len(each) == 1:
        return Moments(*each[0])
    count, mean, variance, low, high = np.stack(each, 1)
    share = count / np.maximum(count.sum(0), 1e-300)
    pooled = (share * mean).sum(0)
    spread = (share * (variance + (mean - pooled) ** 2)).sum(0)
    return Moments(count.sum(0), pooled, spread, low.min(0), high.max(0))


def _levels(part: Columns, least: np.ndarray) -> list[np.ndarray | None]:
    """Each column's distinct values, or None if two are closer than its ``least``."""
    (values, weights), found = part, dict.fromkeys(range(len(least)), np.zeros(0))
    for rows in (slice(_BLOCK_ROWS), slice(None))[values.shape[1] <= _BLOCK_ROWS :]:
        some = values[:, rows], None if weights is None else weights[rows]
        for group, present, _ in _in_groups(some, np.fromiter(found, int)):
            ordered = np.sort(present)
            gaps = ordered[:, 1:] - ordered[:, :-1]
            are_close = ((gaps < least[group, None]) & (gaps > 0)).any(1)
            for i, (j, all_differ) in enumerate(zip(group.tolist(), gaps.all(1), strict=True)):
                found[j] = ordered[i] if all_differ else ordered[i, np.append(True, gaps[i] > 0)]
                if are_close[i]:
                    del found[j]
    return list(map(found.get, range(len(least))))


def tied_levels(parts: Parts, of: Moments) -> list[np.ndarray]:
    """The distinct values of each column that shows rounding, and none of any other.

    A rounded column has ties, and no gap under a millionth of its sd.
    """

    def joined(each: tuple[np.ndarray | None, ...], count: float, least: float) -> np.ndarray:
        found = [levels for levels in each if levels is not None]
        if len(found) < len(each):
            return np.zeros(0)
        levels = found[0] if len(found) == 1 else np.unique(np.concatenate(found))
        is_rounded = len(levels) < count and (np.diff(levels) >= least).all()
        return levels if is_rounded else np.zeros(0)

    least = 1e-6 * np.sqrt(of.variance)
    return list(map(joined, zip(*parts.map(_levels, least), strict=True), of.count, least))


def _scatter(part: Columns, mean: np.ndarray) -> Float[np.ndarray, "column column"]:
    values, weights = part
    total = np.zeros((len(mean), len(mean)))
    for start in range(0, values.shape[1], _BLOCK_ROWS):
        offsets = values[:, start : start + _BLOCK_ROWS] - mean[:, None]
        offsets[np.isnan(offsets)] = 0
        weighted = offsets if weights is None else offsets * weights[start : start + _BLOCK_ROWS]
        total += weighted @ offsets.T
    return total


def correlations(parts: Parts, of: Moments) -> Float[np.ndarray, "column column"]:
    """The correlation matrix, with missing cells at their means, and 0 for a constant column."""
    scatter = parts.total(_scatter, of.mean)
    lengths = np.where(of.high > of.low, np.sqrt(scatter.diagonal()), np.inf)
    return scatter / lengths / lengths[:, None]


def _least_positive(part: Columns) -> float:
    return part[0].min(where=part[0] > 0, initial=np.inf)


def least_positive(parts: Parts) -> float:
    """The smallest value above zero in any column; infinity if there is none."""
    return float(min(parts.map(_least_positive)))


def _ordered(part: Columns, j: int) -> tuple[np.ndarray, np.ndarray]:
    """A column's values in order, and the weight up to each, led by a zero."""
    values, weights = _present(part[0][j], part[1])
    if weights is None:
        return np.sort(values), np.arange(len(values) + 1)
    order = np.argsort(values)
    return values[order], np.append(0, np.cumsum(weights[order]))


def _probes(part: Columns, low: np.ndarray, high: np.ndarray) -> list[np.ndarray]:
    """For each column, evenly spaced values from strictly inside each of its brackets."""
    probes = []
    for j in range(len(low)):
        values = _ordered(part, j)[0]
        brackets = zip(
            values.searchsorted(low[j], "right"), values.searchsorted(high[j]), strict=True
        )
        probes.append(
            np.concatenate([values[a : b : (b - a) // _PROBES + 1 or 1] for a, b in brackets])
        )
    return probes


def _weights_up_to(part: Columns, probes: Sequence[np.ndarray]) -> list[np.ndarray]:
    ordered = (_ordered(part, j) for j in range(len(probes)))
    return [
        totals[values.searchsorted(some, "right")]
        for (values, totals), some in zip(ordered, probes, strict=True)
    ]


def _quantiles(part: Columns, targets: np.ndarray) -> np.ndarray:
    ordered = (_ordered(part, j) for j in range(len(targets)))
    return np.array(
        [
            values[totals.searchsorted(wanted) - 1]
            for (values, totals), wanted in zip(ordered, targets, strict=True)
        ]
    )


def quantiles(parts: Parts, of: Moments, levels: np.ndarray) -> Float[np.ndarray, "column level"]:
    """Weighted quantiles: each column's least value whose cumulative share reaches each level.

    Across parts, a bracket around each is narrowed until it holds no other value.
    """
    targets = of.count[:, None] * levels
    if type(parts) is Parts and len(whole := parts.collect()) == 1:
        return _quantiles(whole[0], targets)
    low, high = np.full(targets.shape, -np.inf), of.high[:, None] + 0 * targets
    while True:
        found = zip(*parts.map(_probes, low, high), strict=True)
        probes = [np.unique(np.concatenate(some)) for some in found]
        if not any(map(len, probes)):
            return high
        probes = [some[:: len(some) // (len(levels) * _PROBES**2) + 1] for some in probes]
        for j, totals in enumerate(parts.total(_weights_up_to, probes)):
            padded, place = np.r_[-np.inf, probes[j], np.inf], totals.searchsorted(targets[j])
            low[j], high[j] = (
                np.maximum(low[j], padded[place]),
                np.minimum(high[j], padded[place + 1]),
            )
