"""Numbers that would pass for measurements but are not: row numbers, and codes for "missing"."""

import re
from collections.abc import Hashable

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ppl_models.core.errors import DataError, plain, warn
from ppl_models.tables import columns

# The names that pandas, polars, Arrow and R give to an index when it becomes a column.
_SAVED_INDEX = re.compile(r"Unnamed: \d+|__index_level_\d+__|\.\.\.1")
_IDENTIFIER = re.compile(
    r"|index|idx|level_\d+|row[_ .]?(names?|nr|no|num|number|id|index)?|obs|id|.*[_ .]id", re.I
)
# With fewer rows than these, a column can be all different, or count from 1, by chance.
_FEW_TO_DIFFER, _FEW_TO_COUNT = 5, 20

_NINES = [10.0**digits - last for digits in range(2, 11) for last in (1, 0.1, 0.01)]
_OTHER_CODES = [998.0, 9998.0, 888.0, 8888.0, 999.25, 32767.0, 32768.0, 65535.0, 2.0**31]
_CODES = np.array([-9.0, *_NINES, *_OTHER_CODES, *-np.array(_NINES + _OTHER_CODES), -88.0, -77.0])
# Files of gridded data fill their holes with 1e20 or more.
_FILL_VALUE = 1e20
# A code can stand out only from at least so many other values.
_FEW_OTHERS = 8


def refuse_row_numbers(column: pd.Series, remedy: str) -> None:
    """Refuse a column that numbers or identifies the rows, by its name or by its values."""
    name, count = str(column.name), len(column)
    found = bool(_SAVED_INDEX.fullmatch(name)) or (name == "rownames" and column.is_unique)
    is_named = bool(_IDENTIFIER.fullmatch(name)) and count >= _FEW_TO_DIFFER
    if not found and column.dtype.kind in "iuf" and (is_named or count >= _FEW_TO_COUNT):
        head = column.iloc[:_FEW_TO_COUNT].to_numpy(float, na_value=np.nan)
        if (head == np.floor(head)).all() and len(np.unique(head)) == len(head):
            counts_up = column.min() in (0, 1) and column.max() - column.min() == count - 1
            found = (
                (is_named or counts_up) and (column == column.round()).all() and column.is_unique
            )
    if found:
        shown = ", ".join(repr(plain(value)) for value in column.iloc[:3])
        raise DataError(
            f"Column {plain(column.name)!r} looks like row numbers or ids ({shown}, ...). Drop it, "
            f"or read the file with index_col=0. {remedy}"
        )


def are_codes(values: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Which of these values are ones that often stand for "missing"."""
    is_fill = (np.abs(values) > _FILL_VALUE * 0.999) & np.isfinite(values)
    # The tolerance is for codes that were once float32.
    return is_fill | (np.abs(values[..., None] / _CODES - 1) < 1e-7).any(-1)


def _stands_out(code: float, values: NDArray[np.float64]) -> bool:
    """Whether ``code`` is far from all other values, or is the only negative one among them."""
    others = values[(values != code) & ~np.isnan(values)]
    if len(others) < _FEW_OTHERS:
        return False
    low, high = others.min(), others.max()
    if code < 0 <= low:
        return True
    # The values beside it may be other codes, as 998 is beside 999.
    others = others[~np.isin(others, _CODES)]
    if len(others) < _FEW_OTHERS:
        return False
    low, high = others.min(), others.max()
    return bool(max(low - code, code - high) > max(high - low, abs(code) / 4))


def _check_missing_codes(name: Hashable, values: NDArray[np.float64], *, training: bool) -> None:
    """Look for a code such as -999 at either end of a column.

    One that recurs in training data is refused. Otherwise it earns a warning, unless it is a lone
    positive value, which may as well be an outlier.
    """
    for code in (np.fmin.reduce(values, initial=np.inf), np.fmax.reduce(values, initial=-np.inf)):
        if not (are_codes(code) and _stands_out(float(code), values)):
            continue
        count = int((values == code).sum())
        shown = f"{code:.0f}" if code % 1 == 0 and abs(code) < 1e11 else f"{code:.7g}"
        message = (
            f"Column {plain(name)!r} has {shown} in {count:,} of {len(values):,} rows, apart "
            "from its other values, as a code for 'missing' would be. Replace it with NaN, or read "
            f"the file with na_values={shown}. If it is real, change the column's units."
        )
        if training and count > 1:
            raise DataError(message)
        if count > 1 or code < 0:
            warn(message)


def measurements(column: pd.Series, if_labels: str, *, training: bool) -> NDArray[np.float64]:
    """Return `columns.numbers`, after checking the column for codes that mean "missing"."""
    columns.require_numeric(column, if_labels)
    values = columns.numbers(column)
    _check_missing_codes(column.name, values, training=training)
    return values
