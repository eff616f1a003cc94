"""Keys of one column or several, as ``by=`` and ``sequence=`` name them, and the rows of each."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ppl_models.core.errors import DataError, plain
from ppl_models.tables import columns, containers, labels

type Key = Hashable | list[Hashable]


def key_names(key: Key) -> list[Hashable]:
    """The columns of a key: none, one, or a list's."""
    return [] if key is None else list(key) if isinstance(key, list | tuple) else [key]


def with_unified_keys(frame: pd.DataFrame, names: list[Hashable]) -> pd.DataFrame:
    """``frame``, with the labels of these of its columns each in one form."""
    for name in names:
        column = frame[name]
        if (merged := labels.unified(column)) is not column:
            frame = frame.copy(deep=False)
            frame[name] = merged.array
    return frame


def factorised(frame: pd.DataFrame, key: Key, remedy: str) -> tuple[NDArray[np.intp], pd.Index]:
    """Each row's position among the sorted values of a key, and those values."""
    codes, levels = [], []
    for name in key_names(key):
        own, level = pd.factorize(containers.without_arrow(frame[name]))
        columns.refuse_rows(frame[name], own < 0, "is missing", remedy)
        order = _sorting(level)
        codes.append(np.argsort(order)[own])
        levels.append(level.take(order))
    if not isinstance(key, list | tuple):
        return codes[0], levels[0]
    joint = np.zeros(len(frame), np.intp)
    for own, level in zip(codes, levels, strict=True):
        joint = pd.factorize(joint * len(level) + own, sort=True)[0]
    examples = np.zeros(joint.max() + 1, np.intp)
    examples[joint] = np.arange(len(joint))
    levels = [labels.plain_labels(level) for level in levels]
    return joint, pd.MultiIndex(levels, [own[examples] for own in codes], names=list(key))


def _sorting(values: pd.Index) -> NDArray[np.intp]:
    """The positions that sort ``values``, which may be of several types."""
    if values.dtype != object:
        return values.argsort()
    keys = [labels.sort_key(labels.tidy(value)) for value in values]
    return np.array(sorted(range(len(keys)), key=keys.__getitem__), np.intp)


def key_codes(data: Any, by: Key) -> tuple[NDArray[np.intp], list[Hashable]]:
    """Each row's position among the sorted keys, and those keys."""
    frame, names = containers.named_columns(data), key_names(by)
    if frame is None or not names:
        raise DataError("by= needs the data as a frame, and the name of at least one key column.")
    frame = with_unified_keys(columns.select(frame, names), names)
    codes, keys = factorised(frame, by, "Every row needs a key.")
    return codes, [plain(key) for key in keys]


def in_key_order[Value](values: dict[Hashable, Value], by: Key) -> dict[Hashable, Value]:
    """A mapping with its keys in the forms and the order that `key_codes` gives them."""
    rows = list(values) if isinstance(by, list | tuple) else [(key,) for key in values]
    codes, keys = key_codes(pd.DataFrame(rows, columns=key_names(by)), by)
    listing = list(values.values())
    return {keys[codes[i]]: listing[i] for i in np.argsort(codes)}


def has_key(frame: pd.DataFrame, by: Key, key: Hashable) -> NDArray[np.bool_]:
    """Which rows have this key, in any of its forms."""
    codes, keys = key_codes(frame, by)
    return np.isin(codes, [i for i, own in enumerate(keys) if key_text(own) == key_text(key)])


def key_text(key: Hashable) -> tuple[str, ...]:
    """A key's labels as text, which is the same for all its forms, such as 1 and "1"."""
    return tuple(map(labels.text_of, key if isinstance(key, tuple) else (key,)))


def key_rows(data: Any, by: Key) -> dict[Hashable, NDArray[np.intp]]:
    """The positions of each key's rows, with the keys in order."""
    codes, keys = key_codes(data, by)
    rows = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    return dict(zip(keys, rows, strict=True))


class Share(NamedTuple):
    """The positions of one key's ``rows``, the data in them, and its inputs, such as weights."""

    rows: NDArray[np.intp]
    data: Any
    inputs: dict[str, Any]


def shares_of(data: Any, by: Key, inputs: Mapping[str, Any]) -> dict[Hashable, Share]:
    """Each key's share of a frame, and of ``inputs`` that name a column or have a value a row."""
    groups, frame = key_rows(data, by), containers.read(data)[0]
    by_row = {
        role: columns.per_row(frame, given, role)
        for role, given in inputs.items()
        if not columns.is_name(given)
    }
    return {
        key: Share(
            rows,
            frame.iloc[rows],
            {**inputs, **{role: column.iloc[rows] for role, column in by_row.items()}},
        )
        for key, rows in groups.items()
    }
