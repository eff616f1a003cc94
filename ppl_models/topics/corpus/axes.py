"""A corpus's documents and words: their labels, and the positions that triplets give them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from ppl_models.core.errors import DataError, plain, require_count, require_room
from ppl_models.tables import columns, containers
from ppl_models.tables.labels import positions_in, representatives, sort_key, tidy, unified

MAX_SIDE = 100_000_000
# Numbers that leave more positions than this unused, and over twenty for each one used, are ids.
_MOST_UNUSED = 1_000_000


def as_labels(index: pd.Index) -> pd.Index:
    """A pandas index labels its rows even when it is the default, while a range marks positions."""
    return (
        pd.Index(index.to_numpy(), name=index.name) if isinstance(index, pd.RangeIndex) else index
    )


def is_positional(labels: pd.Index) -> bool:
    return labels.equals(pd.RangeIndex(len(labels)))


def as_index(labels: Any) -> pd.Index:
    if isinstance(labels, Mapping):
        raise DataError("Give labels as a list in the matrix's order, not as a dict.")
    labels = containers.to_pandas(labels)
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


def whole_numbers(column: pd.Series, most: int) -> np.ndarray:
    values = columns.numbers(column)
    columns.refuse_rows(
        column,
        ~((values >= 0) & (values <= most) & (values == np.floor(values))),
        f"must hold whole numbers from 0 to {most:,}, but does not",
        "Counts are raw counts, and documents and words are numbered from 0. Pass ids as text, "
        "with astype(str).",
    )
    return values.astype(np.int64)


def positions_among(labels: pd.Index, found: pd.Index) -> np.ndarray:
    """Where ``labels`` has each of ``found``, or else one with equal text; -1 where neither."""
    positions = labels.get_indexer(found)
    if (missed := positions < 0).any() and not isinstance(labels, pd.RangeIndex):
        positions[missed] = positions_in(labels, found[missed], exactly=False)
    return positions


def require_positions(kind: str, size: int, used: np.ndarray) -> None:
    """Refuse ids that were given as positions, as they would imply a vast, empty corpus."""
    if size > _MOST_UNUSED and size - (n_used := len(pd.unique(used))) > max(
        _MOST_UNUSED, 20 * n_used
    ):
        raise DataError(
            f"Numbers are positions from 0, so these triplets imply {size:,} {kind}, of which "
            f"only {n_used:,} occur. If the numbers are ids, pass them as text, with astype(str). "
            f"If they are positions, say how many there are with Corpus.from_triplets(n_{kind}=)."
        )


def coded(column: pd.Series, labels: Any) -> tuple[np.ndarray, pd.Index]:
    columns.refuse_rows(
        column,
        column.isna().to_numpy(),
        "has a missing label",
        "Words such as 'null' and 'NA' look missing: read the file with keep_default_na=False.",
    )
    codes, found = pd.factorize(column)
    if labels is None:
        labels = sorted(set(representatives(list(map(tidy, found)))), key=sort_key)
    labels = distinct_words(as_index(labels))
    codes = positions_among(labels, pd.Index(found))[codes]
    columns.refuse_rows(
        column, codes < 0, "has a value outside the given labels", "Add it, or filter it out."
    )
    return codes, labels


def _with_one_type(column: pd.Series) -> pd.Series:
    """Numbers of which some were read as text, as numbers; any other column as it is."""
    codes, found = pd.factorize(column, use_na_sentinel=False)
    forms = representatives(list(map(tidy, found)))
    if not all(isinstance(form, int) for form in forms):
        return column
    return pd.Series(np.array(forms)[codes], column.index, name=column.name)


def positions(column: pd.Series, labels: Any, size: int | None) -> tuple[np.ndarray, pd.Index]:
    kind = {"d": "documents", "v": "words"}[str(column.name)]
    if size is not None:
        require_count(f"n_{kind}", size)
        require_room(f"The number of {kind}", size, MAX_SIDE, "Number them more densely.")
    if column.dtype == object:
        column = _with_one_type(column)
    if columns.is_numeric(column):
        labels = None if labels is None else as_index(labels)
        size = size or (None if labels is None else len(labels))
        codes = whole_numbers(column, (size or MAX_SIDE) - 1)
        if size is None:
            require_positions(kind, size := int(codes.max(initial=-1)) + 1, codes)
    else:
        codes, labels = coded(unified(column) if kind == "documents" else column, labels)
    return codes, labels_for(kind, labels, len(labels) if size is None else size)


def by_document(frame: pd.DataFrame, documents: pd.Index, name: str) -> pd.DataFrame:
    """Match a pandas table's rows by label, unless the documents have none."""
    if frame.index.equals(documents):
        return frame
    if _are_unlabelled(documents):
        if frame.index.inferred_type == "integer" and frame.index.sort_values().equals(documents):
            raise DataError(
                f"The index of {name} numbers the documents in another order. Pass "
                f"{name}.sort_index() to go by those numbers, or {name}.reset_index(drop=True) to "
                "go by position."
            )
        return frame
    rows = _rows_of(documents, frame)
    if (rows >= 0).all() and documents.is_unique:
        return frame.iloc[rows]
    if is_positional(frame.index):
        return frame
    raise DataError(
        f"The index of {name} does not match the documents' labels one to one (see "
        f"{plain(documents[rows.argmin()])!r}). Reindex {name}, or pass "
        f"{name}.reset_index(drop=True) to go by position."
    )


def _are_unlabelled(documents: pd.Index) -> bool:
    return isinstance(documents, pd.RangeIndex) and is_positional(documents)


def _rows_of(documents: pd.Index, frame: pd.DataFrame) -> np.ndarray:
    return positions_among(frame.index, documents) if frame.index.is_unique else np.array([-1])


def per_document(given: Any, documents: pd.Index, name: str) -> pd.DataFrame:
    """Any table, with a row per document. In pandas it may have other labelled rows too."""
    frame, is_pandas = containers.read(given)[0], isinstance(given, pd.DataFrame | pd.Series)
    if is_pandas and len(frame) != len(documents) and not _are_unlabelled(documents):
        rows = _rows_of(documents, frame)
        frame = frame.iloc[rows].set_axis(documents) if (rows >= 0).all() else frame
    if len(frame) != len(documents):
        raise DataError(
            f"{name} has {len(frame):,} rows, but there are {len(documents):,} documents. Give "
            "one row per document."
        )
    return (by_document(frame, documents, name) if is_pandas else frame).set_axis(documents)
