"""The column of times: its unit, the gaps in it, and spans of time that users ask about."""

import datetime
from dataclasses import dataclass

import numpy as np
import pandas as pd
from jaxtyping import Float

from ppl_models.core.codec import storable
from ppl_models.core.errors import DataError
from ppl_models.execution.parts import Parts
from ppl_models.tables import columns
from ppl_models.tables.times import DAY, Intervals, Times, times_of

# The seconds in each unit that dates can be counted in.
UNITS = {
    "seconds": 1.0,
    "minutes": 60.0,
    "hours": 3600.0,
    "days": DAY,
    "weeks": 7 * DAY,
    "months": 365.25 * DAY / 12,
    "years": 365.25 * DAY,
}


def read_times(column: pd.Series) -> Times:
    """Read numbers, dates or durations. Unlike an order, times must have distances."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.astype(object).infer_objects()
    times = times_of(column)
    if times.kind == "ranks" or column.dtype.kind == "b":
        raise DataError(
            f"Column {column.name!r} must hold numbers, dates or durations to serve as time=."
        )
    return times


@storable("timescale")
@dataclass(frozen=True)
class Timescale:
    """How to measure times, as learnt from the training data.

    Attributes
    ----------
    unit
        One of `UNITS`, or None for plain numbers in a unit that was not named.
    is_dated
        Whether the times were dates or durations; None if there was no data.
    typical_gap
        The geometric mean of the gaps between rows, to which weak priors and starts are scaled.
    """

    unit: str | None = None
    is_dated: bool | None = None
    typical_gap: float = 1.0

    @classmethod
    def learn(cls, parts: Parts, unit: str | None) -> "Timescale":
        """Learn the unit and the typical gap from ``parts``, each of which is `Intervals`."""
        totals, counts, dated = np.array(parts.map(_log_gaps, cls(unit))).T
        typical = float(np.exp(totals.sum() / max(counts.sum(), 1)))
        return cls(unit or ("days" if dated.any() else None), bool(dated.any()), typical)

    @property
    def _seconds(self) -> float:
        return UNITS[self.unit or "days"]

    def gaps(self, intervals: Intervals) -> Float[np.ndarray, " interval"]:
        """The length of each interval, in the unit of the rates."""
        return intervals.lengths() / (self._seconds if intervals.times.kind == "times" else 1)

    def read(self, column: pd.Series) -> Times:
        """`read_times`, for times that must be comparable with those of the training data."""
        times = read_times(column)
        if self.is_dated not in (None, times.kind == "times"):
            kind = "dates or durations" if self.is_dated else "numbers"
            raise DataError(f"Column {column.name!r} held {kind} in training, and must do so now.")
        return times

    def as_numbers(self, given: object) -> Float[np.ndarray, "*time"]:
        """A user's span of time, or several, in the unit of the rates. Text is read by pandas."""
        values = np.asarray(given)
        if values.dtype.kind in "iuf":
            return values.astype(float)
        durations = datetime.timedelta | np.timedelta64 | str
        if not all(isinstance(value, durations) for value in values.flat):
            raise DataError(f"time must be a number or a duration, or a list, not {given!r}.")
        if self.unit is None and self.is_dated is not None:
            raise DataError(
                "The model's times are plain numbers, so time must be a number too, unless the "
                "model has time_unit=."
            )
        try:
            seconds = pd.to_timedelta(
                values.ravel().tolist() if values.dtype.kind == "U" else values.ravel()
            ).total_seconds()
        except ValueError:
            raise DataError(f"Cannot read time={given!r} as a duration, as '90 days' is.") from None
        return seconds.to_numpy().reshape(values.shape) / self._seconds

    def between(self, earlier: pd.Series, later: pd.Series) -> Float[np.ndarray, " row"]:
        """The span from each ``earlier`` time to the matching ``later`` one."""
        before, after = self.read(earlier), self.read(later)
        spans = after.values * after.tick - before.values * before.tick
        columns.refuse_rows(
            later, spans < 0, "is before the last row of its sequence", "Correct it."
        )
        return spans / (self._seconds if after.kind == "times" else 1)

    def later(self, column: pd.Series, spans: Float[np.ndarray, " row"]) -> pd.Series:
        """Each of the column's times plus a span, as numbers, dates or durations."""
        times = read_times(column)
        if times.kind == "numbers":
            return pd.Series(times.values + spans, column.index, name=column.name)
        if column.dtype.kind not in "Mm":
            kind = "timedelta64[us]" if times.days is None else "datetime64[us]"
            ticks = np.rint(times.values * (times.tick * 1e6)).astype(np.int64)
            column = pd.Series(ticks.view(kind), column.index, name=column.name)
        steps = np.rint(spans * self._seconds * 1e6).astype(np.int64).view("timedelta64[us]")
        return column.dt.as_unit("us") + steps


def _log_gaps(intervals: Intervals, timescale: Timescale) -> tuple[float, int, bool]:
    gaps = timescale.gaps(intervals)
    return np.log(gaps[gaps > 0]).sum(), int((gaps > 0).sum()), intervals.times.kind == "times"
