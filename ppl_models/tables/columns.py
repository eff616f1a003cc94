"""Columns as users have them, turned into numbers and codes or refused by name."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ppl_models.core.errors import DataError, listed, plain, require_known

_NUMBER_KINDS = {"integer", "floating", "mixed-integer-float", "boolean", "decimal", "empty"}


def select(
    frame: pd.DataFrame, names: Sequence[Hashable], *, may_be_empty: bool = False
) -> pd.DataFrame:
    """The named columns, which may also be levels of the index, with the frame's own index."""
    require_rows(len(frame) or may_be_empty)
    wanted = list(dict.fromkeys(names))
    if (
        frame.columns.is_unique
        and frame.columns.nlevels == 1
        and all(name in frame.columns for name in wanted)
    ):
        # pandas shares the memory until either side is changed.
        return frame.copy(deep=False) if wanted == list(frame.columns) else frame[wanted]
    levels = [name for name in frame.index.names if name is not None]
    columns = {}
    for name in wanted:
        require_known("column", name, [*frame.columns, *levels])
        column = frame[name] if name in frame.columns else frame.index.get_level_values(name)
        if column.ndim > 1:
            raise DataError(f"Several columns are named {name!r}. Keep one of them.")
        columns[name] = column.array
    return pd.DataFrame(columns, index=frame.index)


def refuse_rows(column: pd.Series, bad: NDArray[np.bool_], problem: str, remedy: str) -> None:
    """Raise a `DataError` that names the column and its first bad row, if there is one."""
    if bad.any():
        first = int(np.argmax(bad))
        raise DataError(
            f"Column {column.name!r} {problem} at row {plain(column.index[first])!r} "
            f"({plain(column.iloc[first])!r}). {remedy}"
        )


def is_numeric(column: pd.Series) -> bool:
    """Whether the values are numbers or booleans, whatever dtype holds them."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return pd.api.types.infer_dtype(column.cat.categories) in _NUMBER_KINDS
    return pd.api.types.infer_dtype(column, skipna=True) in _NUMBER_KINDS or column.isna().all()


def numbers(column: pd.Series) -> NDArray[np.float64]:
    """The column as float64, with NaN for missing values. Text and infinities are refused."""
    if not is_numeric(column):
        present = column.notna().to_numpy()
        unreadable = present & pd.to_numeric(column.astype(str), errors="coerce").isna().to_numpy()
        remedy = (
            "If it holds labels, leave it out with columns=, or give it a 'categorical' emission."
            if not column.astype(str).str.contains(r"\d").any()
            else "Convert it with pd.to_numeric, or read the file with the right sep=, decimal=, "
            "thousands= and na_values=."
        )
        bad = unreadable if unreadable.any() else present
        refuse_rows(column, bad, "must hold numbers, but has something else", remedy)
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.astype(object)
    values = (
        column.to_numpy()
        if column.dtype == np.float64
        else column.to_numpy(np.float64, na_value=np.nan)
    )
    refuse_rows(column, np.isinf(values), "is infinite", "Correct it, or mark it missing with NaN.")
    return values


def _tidy(label: object) -> Hashable:
    """A missing value turns a column of whole numbers into floats; 3.0 is still the label 3."""
    label = plain(label) if isinstance(label, np.number | np.bool_ | np.str_) else label
    return int(label) if isinstance(label, float) and label.is_integer() else label


def plain_labels[Labels: (pd.Series, pd.Index)](labels: Labels) -> Labels:
    """A Categorical's values in their own type, since each partition has its own categories."""
    declared = isinstance(labels.dtype, pd.CategoricalDtype)
    return labels.astype(labels.dtype.categories.dtype) if declared else labels


def distinct(frame: pd.DataFrame, name: Hashable, most: int) -> pd.DataFrame:
    """The first ``most`` different values of a column, as a frame of that column."""
    return select(frame, [name]).drop_duplicates().head(most)


def require_rows(count: int | None) -> None:
    if not count:
        raise DataError("The data has no rows. Check the filter or file that produced it.")


def refuse_padded(column: pd.Series, labels: Iterable[Hashable]) -> None:
    """Refuse a label that is another with spaces around it, unless a Categorical declares it."""
    texts = [label for label in labels if isinstance(label, str)]
    padded = [text for text in texts if text.strip() not in (text, "")]
    if padded and not isinstance(column.dtype, pd.CategoricalDtype):
        spellings = Counter(text.strip().casefold() for text in texts)
        twins = [text for text in padded if spellings[text.strip().casefold()] > 1]
        remedy = "Remove them with .str.strip(); if the labels do differ, use astype('category')."
        refuse_rows(
            column, column.isin(twins).to_numpy(), "repeats a label with stray spaces", remedy
        )


def refuse_saved_index(names: Iterable[Hashable], remedy: str) -> None:
    """Refuse the column in which a file's row numbers come back, as it would pass for data."""
    for name in names:
        if re.fullmatch(r"Unnamed: \d+|rownames", str(name)):
            raise DataError(f"Column {name!r} looks like saved row numbers. Drop it, {remedy}.")


def labels_of(column: pd.Series) -> tuple[Hashable, ...]:
    """The distinct or declared values, sorted unless the column declares an order."""
    declared = isinstance(column.dtype, pd.CategoricalDtype)
    labels = [
        _tidy(label) for label in (column.cat.categories if declared else column.dropna().unique())
    ]
    refuse_padded(column, labels)
    if declared and column.cat.ordered:
        return tuple(labels)
    return tuple(sorted(labels, key=lambda label: (isinstance(label, str), label)))


def codes_of(column: pd.Series, labels: Sequence[Hashable]) -> NDArray[np.int32]:
    """Each value's position in ``labels``, or -1 where it is missing. Other values are refused."""
    codes, found = pd.factorize(column)
    positions = {label: position for position, label in enumerate(labels)}
    recoded = np.array([*(positions.get(_tidy(label), -2) for label in found), -1], np.int32)[codes]
    refuse_rows(
        column,
        recoded == -2,
        "has a value that the fit has not seen",
        f"It knows {listed(labels)}. Correct the value, or fit again with it included.",
    )
    return recoded
