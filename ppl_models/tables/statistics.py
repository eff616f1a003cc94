"""Summaries of columns that come out the same however their rows are divided into parts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from ppl_models.execution.parts import Parts

# Some columns of equal length, with NaN where a value is missing, and any weights of their rows.
type Columns = tuple[Float[np.ndarray, "column row"], Float[np.ndarray, " row"] | None]

# So many values of a continuous column nearly always include two that are very close.
_GLANCE = 4096
_PROBES = 64


class Moments(NamedTuple):
    """One entry per column. ``count`` is the total weight of its values."""

    count: Any
    mean: Any
    variance: Any
    low: Any
    high: Any


def evenly(count: int, share: float) -> np.ndarray:
    """A mask of about this share of the places, the first included, that follows no period."""
    return np.arange(count) * (5**0.5 - 1) / 2 % 1 < share


def _present(column: np.ndarray, weights: np.ndarray | None) -> tuple[np.ndarray, Any]:
    kept = np.isfinite(column) if weights is None else np.isfinite(column) & (weights > 0)
    if kept.all():
        return column, weights
    return column[kept], None if weights is None else weights[kept]


def _moments(part: Columns) -> Float[np.ndarray, "5 column"]:
    def of(values: np.ndarray, weights: np.ndarray | None) -> tuple[float, ...]:
        if not len(values):
            return 0, 0, 0, np.inf, -np.inf
        count = len(values) if weights is None else weights.sum()
        mean = (values if weights is None else weights * values).sum() / count
        squares = (values - mean) ** 2
        variance = (squares if weights is None else weights * squares).sum() / count
        return count, mean, variance, values.min(), values.max()

    return np.array([of(*_present(column, part[1])) for column in part[0]], float).T


def moments(parts: Parts) -> Moments:
    """Of parts that are `Columns`."""
    each = parts.map(_moments)
    if len(each) == 1:
        return Moments(*each[0])
    count, mean, variance, low, high = np.stack(each, 1)
    share = count / np.maximum(count.sum(0), 1e-300)
    pooled = (share * mean).sum(0)
    spread = (share * (variance + (mean - pooled) ** 2)).sum(0)
    return Moments(count.sum(0), pooled, spread, low.min(0), high.max(0))


def _levels(part: Columns, least: float) -> np.ndarray | None:
    """The first column's distinct values, or None if two are closer than ``least``."""
    values = _present(part[0][0], None)[0]
    for some in (values[:_GLANCE], values)[len(values) <= _GLANCE :]:
        ordered = np.sort(some)
        gaps = ordered[1:] - ordered[:-1]
        if ((gaps < least) & (gaps > 0)).any():
            return None
    return ordered if gaps.all() else ordered[np.append(True, gaps > 0)]


def resolution(parts: Parts, count: float, least: float) -> float:
    """The step to which a column of ``count`` values was rounded, or 0 if it is under ``least``."""
    each = parts.map(_levels, least)
    if any(levels is None for levels in each):
        return 0.0
    levels = each[0] if len(each) == 1 else np.unique(np.concatenate(each))
    # Without ties there is no sign that the values were rounded.
    step = float(np.diff(levels).min()) if 1 < len(levels) < count else 0.0
    return step if step >= least else 0.0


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
    """The smallest value of each column up to which it has each share of its weight.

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
