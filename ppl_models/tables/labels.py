"""Columns of labels: symbols, levels, classes, words and keys.

Values with equal text, such as 1 and "1" or two Unicode forms of a word, are one label. Values that
differ only in spaces, case or the spelling of a number may or may not be, and so are refused.
"""

import datetime
import re
import unicodedata
from collections.abc import Hashable, Iterable, Sequence
from decimal import Decimal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ppl_models.core.errors import listed, plain
from ppl_models.tables.columns import refuse_rows

_NUMBER = re.compile(r"[-+]?\d+(\.0*)?")
_DATE = re.compile(r"\d{4}-\d\d-\d\d([ t]\d\d:\d\d(:\d\d(\.\d+)?)?(z|[-+]\d\d:\d\d)?)?")


def tidy(label: object) -> Hashable:
    """A label as a Python value, with 3.0 as 3: one missing value turns integers into floats."""
    label = plain(label) if isinstance(label, np.number | np.bool_ | np.str_) else label
    return int(label) if isinstance(label, float) and label.is_integer() else label


def text_of(label: object) -> str:
    """The text by which two labels are equal. A date reads the same in any unit or type."""
    if isinstance(label, str):
        return label if label.isascii() else unicodedata.normalize("NFC", label)
    if isinstance(label, datetime.date | np.datetime64):
        time = pd.Timestamp(label)
        return str(time.tz_convert("UTC") if time.tz else time).removesuffix(" 00:00:00")
    return str(tidy(label))


def _loose_text(label: object) -> str:
    """What labels that may be misspellings of each other have in common.

    A lone letter keeps its case, as it must where text is a sequence of letters.
    """
    text = text_of(label)
    text = " ".join(text.split()) or text
    if _NUMBER.fullmatch(text):
        return f"{Decimal(text):f}".partition(".")[0]
    text = text.casefold() if len(text) > 1 else text
    if _DATE.fullmatch(text):
        return text_of(pd.to_datetime(text.upper(), errors="coerce"))
    return text


def sort_key(label: Hashable) -> tuple[bool, str, Hashable]:
    """Numbers come first and text last, and any other kinds of value each stay together."""
    is_number = isinstance(label, int | float | Decimal)
    return isinstance(label, str), "" if is_number else type(label).__name__, label


def representatives(labels: Sequence[Hashable]) -> list[Hashable]:
    """Replace labels that have equal text by one form, preferring 1 to "1"."""
    values = [label for label in labels if not isinstance(label, str)]
    chosen: dict[str, Hashable] = {}
    for value in values:
        chosen.setdefault(text_of(value), value)
    # Where two files were joined, the whole numbers of one may all have been read as text.
    numbered = bool(values) and all(isinstance(value, int) for value in values)
    forms = []
    for text in map(text_of, labels):
        is_number = numbered and re.fullmatch(r"0|-?[1-9][0-9]{0,30}", text)
        forms.append(chosen.setdefault(text, int(text) if is_number else text))
    return forms


def _refuse_near_matches(column: pd.Series, labels: Iterable[Hashable]) -> None:
    """Refuse labels that differ only in spaces, case or spelling, unless in a Categorical."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return
    first: dict[str, Hashable] = {}
    for label in labels:
        twin = first.setdefault(_loose_text(label), label)
        if twin is not label:
            pair = sorted((twin, label), key=lambda one: len(text_of(one)))
            a, b = (text_of(one).split() for one in pair)
            how, cure = (
                ("with stray spaces", ".str.strip()")
                if a == b
                else ("in another case", ".str.lower()")
                if " ".join(a).casefold() == " ".join(b).casefold()
                else ("in another spelling", "pd.to_numeric or pd.to_datetime")
            )
            refuse_rows(
                column,
                (column.map(text_of) == text_of(pair[1])).to_numpy(),
                f"repeats a label {how}",
                f"If it means {pair[0]!r}, use one spelling, as {cure} gives. If the two do "
                "differ, say so with astype('category').",
            )


def _may_hold_text(column: pd.Series) -> bool:
    declared = isinstance(column.dtype, pd.CategoricalDtype)
    return (column.cat.categories if declared else column).dtype.kind in "OU"


def unified(column: pd.Series) -> pd.Series:
    """``column`` with each label in one form, and near matches refused."""
    if not _may_hold_text(column):
        return column
    declared = isinstance(column.dtype, pd.CategoricalDtype)
    found = list(map(tidy, (column.cat.categories if declared else column.unique()).tolist()))
    found = [label for label in found if isinstance(label, str) or not _is_missing(label)]
    forms = representatives(found)
    distinct = list(dict.fromkeys(forms))
    _refuse_near_matches(column, distinct)
    if forms == found:
        return column
    merged = pd.Categorical.from_codes(
        codes_of(column, distinct, exactly=False),
        pd.Index(distinct, tupleize_cols=False),
        declared and column.cat.ordered,
    )
    return pd.Series(merged if declared else np.asarray(merged), column.index, name=column.name)


def _is_missing(label: object) -> bool:
    return pd.api.types.is_scalar(label) and bool(pd.isna(label))


def labels_of(column: pd.Series) -> tuple[Hashable, ...]:
    """The distinct or declared values, sorted unless the column declares an order."""
    column = unified(column)
    declared = isinstance(column.dtype, pd.CategoricalDtype)
    labels = map(tidy, column.cat.categories if declared else column.dropna().unique())
    return tuple(labels if declared and column.cat.ordered else sorted(labels, key=sort_key))


def positions_in(
    labels: Sequence[Hashable], found: Iterable[Hashable], *, exactly: bool = True
) -> NDArray[np.int32]:
    """The position in ``labels`` of each of ``found``, matched by value or else by text, or -1.

    Without ``exactly``, only the text is compared.
    """
    found = list(found)
    by_value = {label: position for position, label in enumerate(labels)} if exactly else {}
    positions = np.array([by_value.get(tidy(label), -1) for label in found], np.int32)
    if len(missed := np.flatnonzero(positions < 0)):
        by_text = {text_of(label): position for position, label in enumerate(labels)}
        positions[missed] = [by_text.get(text_of(found[i]), -1) for i in missed]
    return positions


def codes_of(
    column: pd.Series, labels: Sequence[Hashable], *, exactly: bool = True
) -> NDArray[np.int32]:
    """Each value's position in ``labels``, or -1 where it is missing. Other values are refused."""
    codes, found = pd.factorize(column)
    positions = positions_in(labels, found, exactly=exactly)
    recoded = np.append(positions, np.int32(-1))[codes]
    if (positions < 0).any():
        refuse_rows(
            column,
            (recoded < 0) & (codes >= 0),
            "has a value that the fit has not seen",
            f"It knows {listed(labels)}. Correct the value, or fit again with it included.",
        )
    return recoded


def declared_as(column: pd.Series, labels: Sequence[Hashable]) -> pd.Categorical:
    """The column with exactly these labels, in this order. Other values are refused."""
    return pd.Categorical.from_codes(codes_of(column, labels), list(labels), ordered=True)


def plain_labels[Labels: (pd.Series, pd.Index)](labels: Labels) -> Labels:
    """A Categorical's values in their own type, since each partition has its own categories."""
    declared = isinstance(labels.dtype, pd.CategoricalDtype)
    return labels.astype(labels.dtype.categories.dtype) if declared else labels


def hashes_of(column: pd.Series) -> NDArray[np.uint64]:
    """Hashes that agree for equal labels and for near matches, whatever their dtypes."""
    if column.dtype.kind in "iuf":
        return pd.util.hash_array(column.to_numpy(float, na_value=np.nan) + 0.0)
    codes, found = pd.factorize(column, use_na_sentinel=False)
    texts = pd.Series(["nan" if _is_missing(label) else _loose_text(label) for label in found])
    numbers = pd.to_numeric(texts, errors="coerce").to_numpy(float)
    hashes = np.where(
        np.isnan(numbers) & (texts != "nan"),
        pd.util.hash_array(texts.to_numpy(object)),
        pd.util.hash_array(numbers + 0.0),
    )
    return hashes[codes]
