"""Users' data as one long frame, and the order of its rows within sequences."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ppl_models.core import columns
from ppl_models.core.errors import DataError, listed, plain
from ppl_models.core.parts import require_in_memory

# Arrays and lists of sequences become frames indexed by these two levels.
SEQUENCE_LEVEL = "sequence number"
_LEVELS = [SEQUENCE_LEVEL, "step number"]
_RUN = 500


def as_frame(data: Any, channels: Sequence[Hashable]) -> pd.DataFrame:
    """A DataFrame as it is; a Series, array or list as one sequence or several.

    With one channel a 2-D array is ``[sequence, step]``, unless it is a single column. With several
    it is ``[step, channel]``, and a 3-D array is ``[sequence, step, channel]``.
    """
    if isinstance(data, pd.DataFrame):
        return data
    require_in_memory(data)
    if isinstance(data, pd.Series) and len(channels) == 1:
        return data.to_frame(channels[0])
    if isinstance(data, dict):
        return pd.DataFrame(data)
    if isinstance(data, str) or not hasattr(data, "__len__"):
        raise DataError(
            "The data must be a DataFrame, an array or a list of sequences, not a "
            f"{type(data).__name__}."
        )
    if len(data) == 0 or not _holds_sequences(data, len(channels)):
        return _one_sequence(data, channels)
    lengths = np.array([len(part) for part in data])
    if isinstance(data[0], pd.DataFrame):
        frame = pd.concat(data, ignore_index=True)
    elif isinstance(data, np.ndarray) and data.ndim > 1:
        frame = _one_sequence(data.reshape(-1, *data.shape[2:]), channels)
    else:
        frame = _one_sequence(np.concatenate([_rows(part, channels) for part in data]), channels)
    if not lengths.all():
        raise DataError(f"Sequence {lengths.argmin()} has no rows. Remove it from the list.")
    codes = [
        np.repeat(np.arange(len(lengths)), lengths),
        np.arange(len(frame)) - np.repeat(np.cumsum(lengths) - lengths, lengths),
    ]
    return frame.set_axis(
        pd.MultiIndex([range(len(lengths)), range(lengths.max())], codes, names=_LEVELS)
    )


def _holds_sequences(data: Any, n_channels: int) -> bool:
    depth = np.ndim(data[0])
    single_column = hasattr(data, "shape") and data.shape[1:] == (1,)
    return depth > 1 or (depth == 1 and n_channels == 1 and not single_column)


def _rows(values: Any, channels: Sequence[Hashable]) -> np.ndarray:
    rows = np.asarray(values)
    if np.ma.is_masked(values):
        rows = values.astype(object).filled(np.nan)
    elif rows.dtype.kind in "US" and not hasattr(values, "dtype"):
        # NumPy would turn the numbers and NaNs of a list that has any text into text.
        rows = np.array(values, object)
    rows = rows[:, None] if rows.ndim == 1 else rows
    if rows.shape[1:] != (len(channels),):
        raise DataError(
            f"A sequence of shape {rows.shape} needs one column for each of {listed(channels)}."
        )
    return rows


def _one_sequence(values: Any, channels: Sequence[Hashable]) -> pd.DataFrame:
    return pd.DataFrame(
        _rows(values, channels) if len(values) else [], columns=list(channels)
    ).infer_objects()


def like_input(frame: pd.DataFrame, data: Any, channels: Sequence[Hashable]) -> Any:
    """The inverse of `as_frame`: ``frame`` in the container that ``data`` came in."""
    if isinstance(data, pd.DataFrame | dict) or len(frame.columns) > len(channels):
        return frame
    if isinstance(data, pd.Series):
        return frame[channels[0]].rename(data.name)
    rows = frame.to_numpy()
    if hasattr(data, "shape") and data.size == rows.size:
        return rows.reshape(data.shape)
    rows = rows[:, 0] if len(channels) == 1 else rows
    return (
        np.split(rows, np.cumsum([len(part) for part in data])[:-1])
        if frame.index.names == _LEVELS
        else rows
    )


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
        if keys is None and frame.index.names == _LEVELS:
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
            columns.refuse_rows(keys, codes < 0, "is missing", "Every row needs a sequence.")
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

    def sample(self, size: int) -> NDArray[np.intp]:
        """About ``size`` of the frame's rows: whole short sequences, and runs from long ones."""
        if len(self.rows) <= size:
            return self.rows
        pieces = -(-self.lengths // _RUN)
        run = np.arange(pieces.sum()) - np.repeat(np.cumsum(pieces) - pieces, pieces)
        firsts = np.repeat(self.starts, pieces) + _RUN * run
        lengths = np.diff(firsts, append=len(self.rows))
        # Multiples of the golden ratio are evenly spread, and follow no period in the data.
        turns = np.arange(len(firsts)) * (5**0.5 - 1) / 2 % 1
        return self.rows[np.repeat(turns < size / len(self.rows), lengths)]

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
        column, column.isna().to_numpy(), "is missing", "Every row needs a place in its sequence."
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
