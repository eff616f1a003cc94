"""A corpus's documents and words: their labels, and the positions that triplets give them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from ppl_models.core.errors import DataError, plain, require_count
from ppl_models.tables import columns

MAX_SIDE = 100_000_000


def as_labels(index: pd.Index) -> pd.Index:
    """A pandas index labels its rows even when it is the default, while a range marks positions."""
    return (
        pd.Index(index.to_numpy(), name=index.name) if isinstance(index, pd.RangeIndex) else index
    )


def as_index(labels: Any) -> pd.Index:
    if isinstance(labels, Mapping):
        raise DataError("Give labels as a list in the matrix's order, not as a dict.")
    return labels if isinstance(labels, pd.Index) else pd.Index(list(labels), tupleize_cols=False)


def labels_for(name: str, given: Any, size: int) -> pd.Index:
    labels = pd.RangeIndex(size) if given is None else as_index(given)
    if len(labels) != size:
        raise DataError(f"There are {size:,} {name} but {len(labels):,} labels for them.")
    return labels


def distinct_words(words: pd.Index) -> pd.Index:
    words = words.to_flat_index()
    if words.hasnans:
        raise DataError(
            f"Word {int(words.isna().argmax())} is missing. Words like 'null' and 'NA' look like "
            "missing values: read the vocabulary with keep_default_na=False."
        )
    if not words.is_unique:
        raise DataError(f"The word {plain(words[words.duplicated()][0])!r} is listed twice.")
    return words


def three_columns(d: Any, v: Any, c: Any) -> list[pd.Series]:
    if v is None and c is None:
        table = pd.DataFrame(d)
        table = table[["d", "v", "c"]] if {"d", "v", "c"} <= set(table.columns) else table
        if table.shape[1] != 3:
            raise DataError(f"Triplets need three columns (d, v, c), not {table.shape[1]}.")
        d, v, c = (column for _, column in table.items())
    parts = [pd.Series(part).rename(name) for name, part in (("d", d), ("v", v), ("c", c))]
    if len({len(part) for part in parts}) > 1:
        raise DataError(f"d, v and c must be equally long, not {[len(part) for part in parts]}.")
    return parts


def whole_numbers(column: pd.Series, most: int) -> np.ndarray:
    values = columns.numbers(column)
    columns.refuse_rows(
        column,
        ~((values >= 0) & (values <= most) & (values == np.floor(values))),
        f"must hold whole numbers from 0 to {most:,}, but does not",
        "Counts are raw counts, and documents and words are numbered from 0.",
    )
    return values.astype(np.int64)


def coded(column: pd.Series, labels: Any) -> tuple[np.ndarray, pd.Index]:
    columns.refuse_rows(
        column,
        column.isna().to_numpy(),
        "has a missing label",
        "Words such as 'null' and 'NA' look missing: read the file with keep_default_na=False.",
    )
    codes, found = pd.factorize(column)
    if labels is None:
        labels = sorted(found, key=lambda label: (isinstance(label, str), label))
    labels = distinct_words(as_index(labels))
    codes = labels.get_indexer(found)[codes]
    columns.refuse_rows(
        column, codes < 0, "has a value outside the given labels", "Add it, or filter it out."
    )
    return codes, labels


def positions(column: pd.Series, labels: Any, size: int | None) -> tuple[np.ndarray, pd.Index]:
    kind = {"d": "documents", "v": "words"}[str(column.name)]
    if size is not None:
        require_count(f"n_{kind}", size)
    if columns.is_numeric(column):
        labels = None if labels is None else as_index(labels)
        size = size or (None if labels is None else len(labels))
        codes = whole_numbers(column, (size or MAX_SIDE) - 1)
        size = size or int(codes.max(initial=-1)) + 1
    else:
        codes, labels = coded(column, labels)
    return codes, labels_for(kind, labels, len(labels) if size is None else size)
