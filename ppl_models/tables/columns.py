"""Columns found by name, and turned into numbers or refused by name."""

import re
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.extensions import ExtensionArray

from ppl_models.core.errors import DataError, listed, plain, require_known
from ppl_models.tables import containers

_NUMBER_KINDS = {"integer", "floating", "mixed-integer-float", "boolean", "decimal", "empty"}
_OPENINGS = "-+\N{MINUS SIGN}($€£"
_SPELT_NUMBER = rf"\s*[{_OPENINGS}]?\s*[\d.,][\d.,'\s]*([eE][-+]?\d+)?\s*[%)€]?\s*"
# A file's real header is looked for in so many of the first rows.
_TOP_ROWS = 6


def has(frame: pd.DataFrame, name: Hashable) -> bool:
    """Whether `select` would find this column."""
    return name is not None and (name in frame.columns or name in frame.index.names)


def select(data: Any, names: Sequence[Hashable], *, may_be_empty: bool = False) -> pd.DataFrame:
    """The named columns of any frame, which may also be levels of its index, with that index."""
    frame = containers.named_columns(data)
    if frame is None:
        raise DataError(
            f"The data must be a frame with the columns {listed(names)}, not a "
            f"{type(data).__name__}."
        )
    require_rows(len(frame) or may_be_empty)
    wanted = list(dict.fromkeys(names))
    if (
        frame.columns.is_unique
        and frame.columns.nlevels == 1
        and all(name in frame.columns for name in wanted)
    ):
        # pandas shares the memory until either side is changed.
        places = [frame.columns.get_loc(name) for name in wanted]
        is_whole = places == list(range(frame.shape[1]))
        frame = frame.copy(deep=False) if is_whole else frame.take(places, axis=1)
    else:
        frame = pd.DataFrame({name: _column(frame, name) for name in wanted}, index=frame.index)
    for position, dtype in enumerate(frame.dtypes):
        if isinstance(dtype, pd.ArrowDtype):
            frame.isetitem(position, containers.without_arrow(frame.iloc[:, position]).array)
    return frame


def _column(frame: pd.DataFrame, name: Hashable) -> ExtensionArray:
    """One column or level of the index. A name that is unknown or repeated is refused."""
    if not has(frame, name):
        refuse_misread_file(frame, name)
        require_known("column", name, [*frame.columns, *set(frame.index.names) - {None}])
    column = frame[name] if name in frame.columns else frame.index.get_level_values(name)
    if column.ndim > 1:
        raise DataError(f"Several columns are named {name!r}. Keep one of them.")
    return column.array


def by_name_or_position(data: Any, names: tuple[Hashable, ...]) -> pd.DataFrame:
    """The data as a frame in which to `select` these ``names``. An array gets them by position.

    A dict or Series may be one row.
    """
    data = containers.to_pandas(data)
    one_row = isinstance(data, dict) or (
        isinstance(data, pd.Series) and 1 < len(names) <= len(data) and data.index.dtype.kind == "O"
    )
    if one_row and all(name in data and np.ndim(data[name]) == 0 for name in names):
        label = data.name if isinstance(data, pd.Series) else None
        data = pd.DataFrame([dict(data)], [0 if label is None else label])
    frame, container = containers.read(data)
    numbered = names == tuple(range(len(names)))
    if container != "frame" or (numbered and not set(names) <= set(frame.columns)):
        if frame.shape[1] != len(names):
            raise DataError(
                f"The data has {frame.shape[1]} columns, but the fit has {len(names)} "
                f"({listed(names)}). Give one row per observation, with those columns."
            )
        frame = frame.set_axis(pd.Index(names, tupleize_cols=False), axis=1)
    return frame


def is_name(given: object) -> bool:
    """Whether ``given`` is a column's name, rather than its values."""
    return given is not None and pd.api.types.is_scalar(given)


def per_row(frame: pd.DataFrame, given: Any, role: str) -> pd.Series:
    """A column by name, a pandas Series matched by its index, or one value per row in order."""
    if is_name(given):
        return select(frame, [given])[given]
    table, _ = containers.read(given)
    if table.shape != (len(frame), 1):
        raise DataError(
            f"{role} must name a column or have one value for each of the {len(frame)} rows, "
            f"but has shape {table.shape}."
        )
    column = containers.without_arrow(table.iloc[:, 0]).rename(role)
    if not isinstance(given, pd.Series | pd.DataFrame) or column.index.equals(frame.index):
        return column.set_axis(frame.index)
    if not (
        column.index.is_unique and frame.index.is_unique and frame.index.isin(column.index).all()
    ):
        raise DataError(
            f"The index of {role} does not match the data's. Pass {role}.to_numpy() to match "
            "them by position."
        )
    return column.reindex(frame.index)


def require_rows(count: int | None) -> None:
    """Refuse data with no rows."""
    if not count:
        raise DataError("The data has no rows. Check the filter or file that produced it.")


def refuse_rows(column: pd.Series, bad: NDArray[np.bool_], problem: str, remedy: str) -> None:
    """Raise a `DataError` that names the column and its first bad row, if there is one."""
    if bad.any():
        first = int(np.argmax(bad))
        raise DataError(
            f"Column {plain(column.name)!r} {problem} at row {plain(column.index[first])!r} "
            f"({plain(column.iloc[first])!r}). {remedy}"
        )


def refuse_misread_file(frame: pd.DataFrame, sought: Hashable = None) -> None:
    """Refuse a frame that was read with the wrong separator, or with a title as its header.

    ``sought`` is a column that the frame lacks, and that may turn up in its first rows.
    """
    names = [str(name) for name in frame.columns]
    if len(names) == 1 and (separator := re.search(r"[;\t|]", names[0])):
        raise DataError(
            f"The data has the one column {names[0]!r}. Read the file with sep={separator[0]!r}."
        )
    # Under a title of one cell, pandas takes all but the last column for the index.
    titled = any(re.fullmatch(r"Unnamed: [1-9]\d*|_duplicated_\d+", name) for name in names)
    titled |= len(names) == 1 and frame.index.dtype.kind == "O"
    top = frame.head(_TOP_ROWS if titled or sought is not None else 0)
    for label, row in zip(top.index, top.to_numpy(object), strict=True):
        texts = [cell for cell in row if isinstance(cell, str)]
        words = [text for text in texts if not re.fullmatch(_SPELT_NUMBER, text)]
        labels = label if isinstance(label, tuple) else (label,)
        if sought is None:
            is_header = titled and len(words) == len(row) and _ends_in_numbers(frame)
        else:
            is_header = isinstance(sought, str) and any(
                isinstance(cell, str) and cell == sought for cell in (*labels, *row)
            )
        if is_header:
            raise DataError(
                f"The header seems to be among the rows ({listed(texts, 4)}), and the column names "
                f"({listed(names, 3)}) to be a title. Skip the title with skiprows= or header=."
            )


def _ends_in_numbers(frame: pd.DataFrame) -> bool:
    return any(re.fullmatch(_SPELT_NUMBER, str(cell)) for cell in frame.iloc[-1])


def is_numeric(column: pd.Series) -> bool:
    """Whether the values are numbers or booleans, whatever dtype holds them."""
    if column.dtype.kind in "biuf":
        return True
    values = column.cat.categories if isinstance(column.dtype, pd.CategoricalDtype) else column
    kind = pd.api.types.infer_dtype(values, skipna=True)
    return kind in _NUMBER_KINDS | {"integer-na"} or bool(column.isna().all())


def require_numeric(column: pd.Series, if_labels: str = "Code its values as numbers.") -> None:
    """Refuse anything but numbers. ``if_labels`` is the remedy where the column holds none."""
    if is_numeric(column):
        return
    present, texts = column.notna().to_numpy(), column.astype(str)
    unreadable = present & pd.to_numeric(texts, errors="coerce").isna().to_numpy()
    if column.dtype.kind in "Mm":
        remedy = "Count it in days or another unit, as in (dates - dates.min()).dt.days."
    elif texts[present].str.fullmatch(_SPELT_NUMBER).mean() < 0.5:
        remedy = if_labels
    elif unreadable[0] and not unreadable[_TOP_ROWS:].any() and len(column) > 2 * _TOP_ROWS:
        remedy = "Skip a row of headings or units with skiprows=, or name a marker in na_values=."
    else:
        remedy = (
            "Convert it with pd.to_numeric, or read the file with the right sep=, decimal=, "
            "thousands= and na_values=."
        )
    bad = unreadable if unreadable.any() else present
    refuse_rows(column, bad, "must hold numbers, but has something else", remedy)


def numbers(column: pd.Series) -> NDArray[np.float64]:
    """The column as float64, with NaN for missing values. Text and infinities are refused."""
    require_numeric(column)
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.astype(object)
    if column.dtype == np.float64:
        # A column of a matrix lies scattered in memory, where every check of it would be slow.
        values = np.ascontiguousarray(column.to_numpy())
    elif column.dtype.kind in "biufO":
        values = column.to_numpy(np.float64, na_value=np.nan)
    else:
        values = np.full(len(column), np.nan)
    refuse_rows(column, np.isinf(values), "is infinite", "Correct it, or mark it missing with NaN.")
    return values


def distinct(frame: pd.DataFrame, name: Hashable, most: int) -> pd.DataFrame:
    """The first ``most`` different values of a column, as a frame of that column."""
    return select(frame, [name]).drop_duplicates().head(most)
