"""The order of a frame's rows within sequences."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ppl_models.core.errors import plain
from ppl_models.hmm.containers import LEVELS
from ppl_models.tables import columns
from ppl_models.tables.statistics import evenly

_RUN = 500
_EMPTY = "Remove empty rows with dropna(how='all')."


@dataclass(frozen=True, eq=False)
class Sequences:
    """``frame.iloc[rows]`` is sorted by sequence and then by step."""

    rows: NDArray[np.intp]
    lengths: NDArray[np.intp]
    ids: pd.Index

    @classmethod
    def of(
        cls,
        frame: pd.DataFrame,
        sequence: Hashable,
        order: Hashable,
        within: NDArray[np.intp] | None = None,
    ) -> "Sequences":
        """Rows with different ``within`` codes are never one sequence; ``ids`` are then numbers."""
        keys = None if sequence is None else frame[sequence]
        if keys is None and frame.index.names == LEVELS:
            keys = frame.index.get_level_values(0).to_series()
        times = None if order is None else _times(frame[order])
        rows = np.arange(len(frame))
        if within is None and (
            keys is None or (keys.dtype.kind in "iu" and isinstance(keys.dtype, np.dtype))
        ):
            # Rows that are already sorted, as most are, need no hashing.
            numbers = np.zeros(len(frame), np.int8) if keys is None else keys.to_numpy()
            firsts = np.append(0, np.flatnonzero(numbers[1:] != numbers[:-1]) + 1)
            backwards = () if times is None else np.flatnonzero(times[1:] <= times[:-1]) + 1
            if (numbers[firsts[1:]] > numbers[firsts[:-1]]).all() and (
                not len(backwards) or np.isin(backwards, firsts).all()
            ):
                return cls(
                    rows,
                    np.diff(firsts, append=len(frame)),
                    pd.Index(numbers[firsts], np.int64 if keys is None else None),
                )

        codes, ids = (
            (np.zeros(len(frame), np.intp), pd.RangeIndex(1))
            if keys is None
            else pd.factorize(keys, sort=True)
        )
        if keys is not None:
            columns.refuse_rows(
                keys, codes < 0, "is missing", f"Every row needs a sequence. {_EMPTY}"
            )
            columns.refuse_padded(keys, ids if ids.dtype.kind == "O" else ())
        if within is not None:
            codes, ids = pd.factorize(pd.Index(within * len(ids) + codes), sort=True)
        rows = np.argsort(codes, kind="stable") if times is None else np.lexsort((times, codes))
        if times is not None:
            repeated = np.zeros(len(frame), bool)
            repeated[rows[1:]] = (np.diff(codes[rows]) == 0) & (times[rows[1:]] == times[rows[:-1]])
            where = (
                f" within sequence {plain(ids[codes[repeated.argmax()]])!r}" if len(ids) > 1 else ""
            )
            remedy = "Remove the duplicate row" + (
                ", or name the sequence= column." if sequence is None else "."
            )
            columns.refuse_rows(frame[order], repeated, f"repeats a value{where}", remedy)
        return cls(rows, np.bincount(codes), ids)

    @property
    def starts(self) -> NDArray[np.intp]:
        """The sorted position of each sequence's first row."""
        return np.cumsum(self.lengths) - self.lengths

    @property
    def owner(self) -> NDArray[np.intp]:
        """The sequence of each sorted position."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    @property
    def continues(self) -> NDArray[np.bool_]:
        """Which sorted positions follow an earlier row of their sequence."""
        continues = np.ones(len(self.rows), bool)
        continues[self.starts] = False
        return continues

    @property
    def leaving(self) -> NDArray[np.intp]:
        """The frame's rows from which a transition starts, in sorted order."""
        return self.rows[:-1][self.continues[1:]]

    @property
    def steps(self) -> NDArray[np.intp]:
        """How far each sorted position is into its sequence."""
        return np.arange(len(self.rows)) - np.repeat(self.starts, self.lengths)

    def n_skips(self, times: pd.Series) -> int:
        """How many steps are about twice the median step or more, if ``times`` can say."""
        if times.dtype.kind not in "iufM" or not self.continues.any():
            return 0
        numbers = self.sort(
            (times if times.dtype.kind == "f" else times.astype("int64")).to_numpy(float)
        )
        steps = np.diff(numbers)[self.continues[1:]]
        return int((steps > 1.9 * np.median(steps)).sum())

    def sample(self, size: int) -> NDArray[np.intp]:
        """About ``size`` of the frame's rows: whole short sequences, and runs from long ones."""
        if len(self.rows) <= size:
            return self.rows
        pieces = -(-self.lengths // _RUN)
        run = np.arange(pieces.sum()) - np.repeat(np.cumsum(pieces) - pieces, pieces)
        firsts = np.repeat(self.starts, pieces) + _RUN * run
        lengths = np.diff(firsts, append=len(self.rows))
        return self.rows[np.repeat(evenly(len(firsts), size / len(self.rows)), lengths)]

    @cached_property
    def _in_order(self) -> bool:
        return bool((self.rows[1:] > self.rows[:-1]).all())

    def positions(self, span: slice) -> slice | NDArray[np.intp]:
        """Where the frame has these sorted rows."""
        return span if self._in_order else self.rows[span]

    def sort(self, values: NDArray) -> NDArray:
        """The frame's ``[row, ...]`` values in sorted order."""
        return values if self._in_order else values[self.rows]

    def unsort(self, values: NDArray) -> NDArray:
        """``[sorted position, ...]`` values in the frame's own row order."""
        if self._in_order:
            return values
        result = np.empty_like(values)
        result[self.rows] = values
        return result


def _times(column: pd.Series) -> NDArray:
    """Numbers that sort as the column should."""
    columns.refuse_rows(
        column,
        column.isna().to_numpy(),
        "is missing",
        f"Every row needs a place in its sequence. {_EMPTY}",
    )
    if isinstance(column.dtype, pd.CategoricalDtype):
        if column.cat.ordered:
            return column.cat.codes.to_numpy()
        column = column.astype(column.cat.categories.dtype)
    if pd.api.types.is_integer_dtype(column):
        return column.to_numpy()
    if columns.is_numeric(column):
        return columns.numbers(column)
    if pd.api.types.infer_dtype(column) in ("string", "mixed", "mixed-integer", "bytes"):
        as_numbers = pd.to_numeric(column, errors="coerce")
        as_dates = (
            as_numbers
            if as_numbers.notna().all()
            else pd.to_datetime(column, format="ISO8601", errors="coerce", utc=True)
        )
        unreadable = (
            as_numbers.isna() if as_numbers.count() >= as_dates.count() else as_dates.isna()
        )
        remedy = "Convert it to numbers, dates (pd.to_datetime) or an ordered Categorical."
        columns.refuse_rows(column, unreadable.to_numpy(), "is text with no clear order", remedy)
        column = as_dates
    return pd.factorize(column, sort=True)[0]
