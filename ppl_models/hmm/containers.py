"""Users' arrays, lists and Series as one long frame, and back."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ppl_models.core.errors import DataError, listed
from ppl_models.execution.parts import require_in_memory

# Arrays and lists of sequences become frames indexed by these two levels.
SEQUENCE_LEVEL = "sequence number"
LEVELS = [SEQUENCE_LEVEL, "step number"]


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
        pd.MultiIndex([range(len(lengths)), range(lengths.max())], codes, names=LEVELS)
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
        if frame.index.names == LEVELS
        else rows
    )
