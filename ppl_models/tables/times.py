"""The column that puts a sequence's rows in order, and the holes in it."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ppl_models.core.codec import storable
from ppl_models.execution.parts import Parts
from ppl_models.tables import columns, containers

DAY = 86_400.0
_MONTH = 365.2425 * DAY / 12
_SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
# An interval this close to a whole number of steps has that many. Months, changes to summer time
# and the jitter of a logger all stay within it.
TOLERANCE = 0.2
# The most distinct lengths of interval that one part reports.
_MOST_LENGTHS = 4096
# Fractional times are irregular if the median interval is more than so many times the shortest.
_SPARSEST = 20
# Working weeks from Monday, with the number of intervals that it takes to tell each from chance.
_WORKING_WEEKS = {"1111100": 1, "1111001": 20, "1111110": 20}
# Holidays close a market for at most so many days in a row, and this share of the year.
_LONGEST_HOLIDAY, _HOLIDAY_SHARE = 2, 0.07

type Kind = Literal["numbers", "times", "ranks"]


class Times(NamedTuple):
    """Values that sort as a column should.

    Dates and durations are ``"times"``, counted in ticks of so many seconds. ``days`` holds the
    dates on the local calendar. ``"ranks"`` have an order but no distance.
    """

    values: NDArray
    kind: Kind
    tick: float = 1.0
    days: NDArray[np.datetime64] | None = None


def times_of(column: pd.Series) -> Times:
    """Read numbers, dates, durations, periods, an ordered Categorical, or their usual text."""
    column = containers.without_arrow(column)
    remedy = "Every row needs a place in its sequence. Remove empty rows with dropna(how='all')."
    columns.refuse_rows(column, column.isna().to_numpy(), "is missing", remedy)
    if isinstance(column.dtype, pd.CategoricalDtype):
        if column.cat.ordered:
            return Times(column.cat.codes.to_numpy(np.int64), "numbers")
        column = column.astype(column.cat.categories.dtype)
    if column.dtype.kind in "iu":
        return Times(
            column.to_numpy(np.int64 if column.dtype.kind == "i" else np.uint64), "numbers"
        )
    if columns.is_numeric(column):
        return Times(columns.numbers(column), "numbers")
    found = pd.api.types.infer_dtype(column)
    if found in ("string", "mixed", "mixed-integer", "bytes"):
        return times_of(_parsed(column))
    if found == "period":
        column = pd.Series(pd.PeriodIndex(column).to_timestamp())
    elif column.dtype.kind == "O" and found in ("date", "datetime", "datetime64"):
        column = pd.to_datetime(column, utc=True)
    elif column.dtype.kind == "O" and found in ("timedelta", "timedelta64", "time"):
        column = pd.to_timedelta(column.astype(str) if found == "time" else column)
    if column.dtype.kind not in "Mm":
        return Times(pd.factorize(column, sort=True)[0], "ranks")
    index = pd.Index(column)
    days = index.tz_localize(None).to_numpy("datetime64[D]") if column.dtype.kind == "M" else None
    return Times(index.asi8, "times", _SECONDS[index.unit], days)


def _parsed(column: pd.Series) -> pd.Series:
    """A column of text as numbers or as ISO dates. Any other text is refused."""
    as_numbers = pd.to_numeric(column, errors="coerce")
    if as_numbers.notna().all():
        return as_numbers
    as_dates = pd.to_datetime(column, format="ISO8601", errors="coerce", utc=True)
    unreadable = (as_numbers if as_numbers.count() >= as_dates.count() else as_dates).isna()
    remedy = "Convert it to numbers, dates (pd.to_datetime) or an ordered Categorical."
    columns.refuse_rows(column, unreadable.to_numpy(), "is text with no clear order", remedy)
    return as_dates


class Intervals(NamedTuple):
    """The spans between successive rows of sequences: from rows ``before`` to rows ``after``."""

    times: Times
    before: NDArray[np.intp]
    after: NDArray[np.intp]

    def lengths(self) -> NDArray[np.float64]:
        values = self.times.values
        return (values[self.after] - values[self.before]) * self.times.tick


@storable("clock")
@dataclass(frozen=True)
class Clock:
    """The length of one step between rows, and how regular the training data was.

    Attributes
    ----------
    step
        In the column's own units, or in seconds if it ``is_timed``.
    working_week
        NumPy's mask of weekdays, if a step is one business day.
    n_intervals, n_holes, n_skipped, longest
        How many intervals there were, how many of them were not one step long, how many steps
        those passed over, and the most steps in one.
    """

    step: float = 1.0
    is_timed: bool = False
    working_week: str | None = None
    n_intervals: int = 0
    n_holes: int = 0
    n_skipped: int = 0
    longest: int = 1

    @classmethod
    def learn(cls, parts: Parts) -> "Clock":
        """Find the step, any working week and the holes, from parts that are `Intervals`."""
        tallies, weekdays, kinds = zip(*parts.map(_tally), strict=True)
        counts = pd.concat(tallies).groupby(level=0).sum() if len(tallies) > 1 else tallies[0]
        if not len(counts) or "ranks" in kinds:
            return cls(is_timed="times" in kinds)
        lengths, total = counts.index.to_numpy(), int(counts.sum())
        step = _usual_step(lengths, counts.to_numpy(), is_timed="times" in kinds)
        clock = cls(step, "times" in kinds, n_intervals=total)
        if len(lengths) == 1:
            return clock
        seen = np.any(weekdays, 0)
        for week, least in _WORKING_WEEKS.items():
            days_off = np.array(list(week)) == "0"
            is_daily = abs(step / DAY - 1) < TOLERANCE and lengths[-1] > 1.5 * DAY
            if seen.any() and is_daily and total >= least and not seen[days_off].any():
                clock = replace(clock, working_week=week)
                break
        holes, skipped, longest = np.array(parts.map(_holes, clock)).T
        return replace(
            clock,
            n_holes=int(holes.sum()),
            n_skipped=int(skipped.sum()),
            longest=int(longest.max()),
        )

    def steps(self, intervals: Intervals) -> NDArray[np.float64]:
        """The length of each interval, in steps."""
        times, before, after = intervals
        if times.kind == "ranks":
            return np.ones(len(before))
        if self.working_week and times.days is not None:
            return np.busday_count(times.days[before], times.days[after], self.working_week) * 1.0
        return intervals.lengths() / self.step

    @property
    def has_only_holidays(self) -> bool:
        """Whether the holes are as few and as short as holidays among business days."""
        rare = self.n_skipped <= max(_HOLIDAY_SHARE * self.n_intervals, _LONGEST_HOLIDAY)
        return bool(self.working_week) and rare and self.longest <= 1 + _LONGEST_HOLIDAY

    def describe_step(self) -> str:
        """The length of a step, in words."""
        if self.working_week:
            return "one business day"
        if not self.is_timed:
            return f"{self.step:.6g}"
        return f"{self.step / DAY:.4g} days" if self.step > 1.5 * DAY else f"{self.step:.6g} s"


def _tally(intervals: Intervals) -> tuple[pd.Series, NDArray[np.bool_], Kind]:
    """How often each length occurs, which weekdays do, and the kind of times."""
    lengths, days = intervals.lengths(), intervals.times.days
    if len(lengths) and (lengths == lengths[0]).all():
        distinct, counts = lengths[:1], np.array([len(lengths)])
    else:
        distinct, counts = np.unique(lengths, return_counts=True)
    if len(distinct) > _MOST_LENGTHS:
        kept = np.linspace(0, len(distinct) - 1, _MOST_LENGTHS).astype(int)
        distinct, counts = distinct[kept], np.add.reduceat(counts, kept)
    # Day 0 was a Thursday.
    weekdays = np.zeros(0, int) if days is None else (days.view(np.int64) + 3) % 7
    return pd.Series(counts, distinct), np.bincount(weekdays, minlength=7) > 0, intervals.times.kind


def _usual_step(lengths: NDArray, counts: NDArray, *, is_timed: bool) -> float:
    """A step of which all these sorted lengths are multiples; failing that, the median length."""

    def misfit(step: float) -> float:
        return float(np.abs(lengths / step - np.maximum(np.rint(lengths / step), 1)).max())

    shortest = float(lengths[0])
    median = float(lengths[np.searchsorted(np.cumsum(counts), counts.sum() / 2)])
    # Irregular times are multiples of whatever fraction they were rounded to, which is no grid.
    if shortest % 1 and median > _SPARSEST * shortest:
        return median
    if misfit(shortest) < 1e-6:
        return shortest
    singles = lengths < 1.5 * shortest
    candidates = [float(np.average(lengths[singles], weights=counts[singles]))]
    if is_timed:
        candidates[:0] = [unit * round(shortest / unit) for unit in (_MONTH, DAY)]
    for step in candidates:
        if step and misfit(step) <= TOLERANCE:
            return step
    # Every interval may span a hole, as when they are all of two or three weeks.
    for divisor in (2, 3, 4):
        if misfit(shortest / divisor) < 1e-6:
            return shortest / divisor
    return median


def _holes(intervals: Intervals, clock: Clock) -> tuple[int, float, float]:
    """How many intervals are not one step, the steps that they skip, and the longest in steps."""
    steps = np.rint(clock.steps(intervals))
    return int((steps != 1).sum()), np.maximum(steps - 1, 0).sum(), steps.max(initial=1)
