"""Sequences as users hold them, in frames, arrays and lists, as one long frame; and back."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ppl_models.core.errors import DataError, listed
from ppl_models.tables import containers

# Arrays and lists of sequences become frames indexed by these two levels.
SEQUENCE_LEVEL = "sequence number"
LEVELS = [SEQUENCE_LEVEL, "step number"]


def long_frame(data: Any, channels: Sequence[Hashable]) -> pd.DataFrame:
    """Any frame as it is; a Series, array or list as one sequence or several.

    With one channel a 2-D array is ``[sequence, step]``, unless it is a single column. With several
    it is ``[step, channel]``, and a 3-D array is ``[sequence, step, channel]``.
    """
    data = containers.to_pandas(data)
    if (frame := containers.named_columns(data)) is not None:
        return frame
    if isinstance(data, pd.Series) and len(channels) == 1:
        return data.to_frame(channels[0])
    if isinstance(data, pd.Series) or (hasattr(data, "shape") and not isinstance(data, pd.Index)):
        data = containers.as_array(data)
    is_scalar = isinstance(data, np.ndarray) and not data.ndim
    if isinstance(data, str | set) or not hasattr(data, "__len__") or is_scalar:
        raise DataError(
            "The data must be a frame, an array or a list of sequences, not a "
            f"{type(data).__name__}."
        )
    if len(data) == 0 or not _holds_sequences(data, len(channels)):
        return _one_sequence(data, channels)
    if isinstance(data, np.ndarray) and data.ndim > 1:
        lengths = np.full(len(data), data.shape[1])
        frame = _one_sequence(data.reshape(-1, *data.shape[2:]), channels)
    else:
        frame, lengths = _joined(data, channels)
    if not lengths.all():
        raise DataError(f"Sequence {lengths.argmin()} has no rows. Remove it from the list.")
    codes = [
        np.repeat(np.arange(len(lengths)), lengths),
        np.arange(len(frame)) - np.repeat(np.cumsum(lengths) - lengths, lengths),
    ]
    return frame.set_axis(
        pd.MultiIndex([range(len(lengths)), range(lengths.max())], codes, names=LEVELS)
    )


def _holds_sequences(data: Any, n_channels: int) -> bool:
    """Whether an array or a list holds several sequences, rather than the rows of one."""
    first = containers.to_pandas(data[0])
    depth = np.ndim(first) if containers.named_columns(first) is None else 2
    single_column = isinstance(data, np.ndarray) and data.shape[1:] == (1,)
    return depth > 1 or (depth == 1 and n_channels == 1 and not single_column)


def _joined(parts: Sequence[Any], channels: Sequence[Hashable]) -> tuple[pd.DataFrame, np.ndarray]:
    """A list of sequences end to end, and their lengths."""
    parts = [containers.to_pandas(part) for part in parts]
    frames = [frame for part in parts if (frame := containers.named_columns(part)) is not None]
    if not frames:
        arrays = [_rows(part, channels) for part in parts]
        return _one_sequence(np.concatenate(arrays), channels), np.array(list(map(len, arrays)))
    if len(frames) < len(parts):
        raise DataError("Either every sequence of a list is a frame, or none is.")
    # A frame without some column would otherwise pass for one in which it is missing.
    for i, frame in enumerate(frames):
        if lacking := [name for name in channels if name not in frame.columns]:
            if any(name in other.columns for other in frames for name in lacking):
                raise DataError(f"Sequence {i} has no column {listed(lacking)}, as others have.")
            break
    return pd.concat(frames, ignore_index=True), np.array(list(map(len, frames)))


def _rows(values: Any, channels: Sequence[Hashable]) -> np.ndarray:
    rows = containers.as_array(values)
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
    """The inverse of `long_frame`: ``frame`` in the container that ``data`` came in."""
    data = containers.to_pandas(data)
    if len(frame.columns) > len(channels) or containers.named_columns(data) is not None:
        return frame
    if isinstance(data, pd.Series):
        return frame[channels[0]].rename(data.name)
    rows = frame.to_numpy()
    if hasattr(data, "shape") and data.size == rows.size:
        return rows.reshape(data.shape)
    rows = rows[:, 0] if len(channels) == 1 else rows
    if frame.index.names != LEVELS:
        return rows
    return np.split(rows, np.cumsum(np.bincount(frame.index.codes[0]))[:-1])
