"""The order of a frame's rows within sequences, and the unobserved steps between them."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ppl_models.core.errors import plain
from ppl_models.tables import columns
from ppl_models.tables.keys import Key, factorised, key_names
from ppl_models.tables.sequences import LEVELS, SEQUENCE_LEVEL
from ppl_models.tables.statistics import evenly
from ppl_models.tables.times import Intervals, Times, times_of

_RUN = 500


@dataclass(frozen=True, eq=False)
class Sequences:
    """Steps sorted by sequence and then by time. Step ``i`` reads the frame's row ``rows[i]``.

    A step inside a hole has no row of its own, and reads the covariates of the row before the hole.
    ``has_row`` marks the other steps, and is None if there are no such steps. ``times`` has an
    entry for each of the frame's rows. ``sorting`` is `rows`, or None if the frame is in order.
    """

    sorting: NDArray[np.intp] | None
    lengths: NDArray[np.intp]
    ids: pd.Index
    times: Times | None = None
    has_row: NDArray[np.bool_] | None = None

    @classmethod
    def of(
        cls,
        frame: pd.DataFrame,
        sequence: Key,
        order: Hashable,
        within: NDArray[np.intp] | None = None,
        *,
        ties: bool = False,
    ) -> "Sequences":
        """Sort a frame's rows by ``sequence``, and then by ``order``.

        Rows with different ``within`` codes are never one sequence; ``ids`` are then numbers. With
        ``ties``, a sequence may have several rows at one time, which keep their order.
        """
        keys, times = frame, None if order is None else times_of(frame[order])
        if sequence is None and frame.index.names == LEVELS:
            keys, sequence = frame.index.to_frame(), SEQUENCE_LEVEL
        if within is None and (found := cls._already_sorted(keys, sequence, times)):
            return found
        codes, ids = np.zeros(len(frame), np.intp), pd.RangeIndex(1)
        if sequence is not None:
            remedy = "Every row needs a sequence. Remove empty rows with dropna(how='all')."
            codes, ids = factorised(keys, sequence, remedy)
        if within is not None:
            codes, ids = pd.factorize(pd.Index(within * len(ids) + codes), sort=True)
        if times is None:
            return cls(np.argsort(codes, kind="stable"), np.bincount(codes), ids)
        rows, repeated = np.lexsort((times.values, codes)), np.zeros(len(frame), bool)
        repeated[rows[1:]] = (np.diff(codes[rows]) == 0) & (np.diff(times.values[rows]) == 0)
        where = f" within sequence {plain(ids[codes[repeated.argmax()]])!r}" * (len(ids) > 1)
        remedy = "Remove the duplicate row, or name all that tells sequences apart in sequence=."
        columns.refuse_rows(frame[order], repeated & (not ties), f"repeats a value{where}", remedy)
        return cls(rows, np.bincount(codes), ids, times)

    @classmethod
    def _already_sorted(
        cls, frame: pd.DataFrame, sequence: Key, times: Times | None
    ) -> "Sequences | None":
        """Rows that are in order under whole-number ids, as most are, need no hashing."""
        numbers = np.zeros(len(frame), np.int8)
        if sequence is not None:
            if [sequence] != key_names(sequence):
                return None
            column = frame[sequence]
            if not (isinstance(column.dtype, np.dtype) and column.dtype.kind in "iu"):
                return None
            numbers = column.to_numpy()
        begins = numbers[1:] != numbers[:-1]
        firsts = np.append(0, np.flatnonzero(begins) + 1)
        if not (numbers[firsts[1:]] > numbers[firsts[:-1]]).all():
            return None
        if times is not None and not (begins | (times.values[1:] > times.values[:-1])).all():
            return None
        ids = pd.Index(numbers[firsts], np.int64 if sequence is None else None)
        return cls(None, np.diff(firsts, append=len(frame)), ids, times)

    @cached_property
    def rows(self) -> NDArray[np.intp]:
        return np.arange(self.n_steps) if self.sorting is None else self.sorting

    @property
    def n_steps(self) -> int:
        return int(self.lengths.sum())

    @property
    def starts(self) -> NDArray[np.intp]:
        """The sorted position of each sequence's first step."""
        return np.cumsum(self.lengths) - self.lengths

    @property
    def owner(self) -> NDArray[np.intp]:
        """The sequence of each sorted position."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    @property
    def continues(self) -> NDArray[np.bool_]:
        """Which sorted positions follow an earlier step of their sequence."""
        continues = np.ones(len(self.rows), bool)
        continues[self.starts] = False
        return continues

    @property
    def leaving(self) -> NDArray[np.intp]:
        """The frame's row that drives each transition, in sorted order."""
        return self.rows[:-1][self.continues[1:]]

    @property
    def steps(self) -> NDArray[np.intp]:
        """How far each sorted position is into its sequence."""
        return np.arange(len(self.rows)) - np.repeat(self.starts, self.lengths)

    def intervals(self) -> Intervals:
        """From each step to the next of its sequence. It needs `times`."""
        assert self.times is not None
        return Intervals(self.times, self.leaving, self.rows[self.continues])

    @property
    def counts_by_one(self) -> bool:
        """Whether the times are whole numbers without a hole, which each sequence's ends show."""
        if self.times is None or self.times.kind != "numbers":
            return False
        values, ends = self.times.values, np.stack([self.starts, self.starts + self.lengths - 1])
        first, last = values[ends if self.sorting is None else self.sorting[ends]]
        spans = last - first
        return values.dtype.kind != "f" and bool((spans == self.lengths - 1).all())

    def with_last_in_ties(self, is_last: NDArray[np.bool_]) -> "Sequences":
        """The same sequences, with these of the frame's rows after any others at their time."""
        assert self.times is not None
        order = np.lexsort((is_last[self.rows], self.times.values[self.rows], self.owner))
        return replace(self, sorting=self.rows[order])

    def with_unobserved(self, n_steps: NDArray[np.intp]) -> "Sequences":
        """Insert unobserved steps, so that each of the `intervals` is ``n_steps`` long."""
        repeats = np.ones(len(self.rows), np.intp)
        repeats[:-1][self.continues[1:]] = n_steps
        has_row = np.zeros(repeats.sum(), bool)
        has_row[np.cumsum(repeats) - repeats] = True
        rows, lengths = np.repeat(self.rows, repeats), np.add.reduceat(repeats, self.starts)
        return replace(self, sorting=rows, lengths=lengths, has_row=has_row)

    def sample(self, size: int) -> NDArray[np.intp]:
        """About ``size`` sorted positions: whole short sequences, and runs from long ones."""
        if len(self.rows) <= size:
            return np.arange(len(self.rows))
        pieces = -(-self.lengths // _RUN)
        run = np.arange(pieces.sum()) - np.repeat(np.cumsum(pieces) - pieces, pieces)
        firsts = np.repeat(self.starts, pieces) + _RUN * run
        lengths = np.diff(firsts, append=len(self.rows))
        return np.flatnonzero(np.repeat(evenly(len(firsts), size / len(self.rows)), lengths))

    @cached_property
    def _in_order(self) -> bool:
        return self.sorting is None or bool((self.rows[1:] > self.rows[:-1]).all())

    def positions(self, span: slice) -> slice | NDArray[np.intp]:
        """The frame's rows that these sorted positions read."""
        return span if self._in_order else self.rows[span]

    def sort(self, values: NDArray) -> NDArray:
        """The frame's ``[row, ...]`` values for each sorted position."""
        return values if self._in_order else values[self.rows]

    def sort_observed(self, values: NDArray, missing: float = np.nan) -> NDArray:
        """As `sort`, for observations, which are ``missing`` inside holes."""
        values = self.sort(values)
        if self.has_row is not None:
            values[~self.has_row] = missing
        return values

    def with_rows(self, values: NDArray) -> NDArray:
        """``[sorted position, ...]`` values without those inside holes."""
        return values if self.has_row is None else values[self.has_row]

    def unsort(self, values: NDArray) -> NDArray:
        """``[sorted position, ...]`` values for the frame's rows, in its own order."""
        if self._in_order:
            return values
        values = self.with_rows(values)
        result = np.empty_like(values)
        result[self.with_rows(self.rows)] = values
        return result
