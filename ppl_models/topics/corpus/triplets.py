"""Tables of (document, word, count) triplets: their columns, and telling them from counts."""

import itertools
import re
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ppl_models.core.errors import DataError, listed
from ppl_models.tables import columns, containers

_SUFFIX = r"s?([_ .]?(id|idx|index|no|num|number|name))?"
_ROLES = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"d|i|row|id|(doc|document|text){_SUFFIX}",
        rf"v|j|w|(word|term|token|feature|vocab|col|column){_SUFFIX}",
        r"c|n|x|tf|cnt|data|value|(word_?|term_?)?(count|freq|frequency)s?",
    )
]
# A table with more columns is a vocabulary, which may well have the words "document" and "count".
_MOST_COLUMNS = 6
# With so many rows, three columns of counts do not have the structure of triplets by chance.
_ENOUGH_ROWS = 50

HOW_TO_PASS = "Read them with Corpus.from_triplets(documents, words, counts)."


def _by_role(names: Iterable[Hashable]) -> list[Hashable | None]:
    """The first name that suggests documents, the first words, and the first counts."""
    names = [name for name in names if isinstance(name, str)]
    return [next(filter(role.fullmatch, names), None) for role in _ROLES]


def _named(frame: Any) -> list[Hashable] | None:
    """The three columns, if their names say which is which. They may be in the index."""
    index = frame.index.names if isinstance(frame, pd.DataFrame) else [frame.index.name]
    if {"d", "v", "c"} <= {*frame.columns, *index}:
        return ["d", "v", "c"]
    found = _by_role([*frame.columns, *index])
    return None if None in found else found


def triplet_names(frame: Any) -> list[Hashable]:
    """The columns of documents, words and counts in a pandas or Dask frame of triplets."""
    if names := _named(frame):
        return names
    if len(frame.columns) != 3:
        raise DataError(f"Triplets need three columns (d, v, c), not {len(frame.columns)}.")
    # Whatever the names do say is followed, and the rest goes by position.
    found = _by_role(frame.columns)
    others = (name for name in frame.columns if name not in found)
    return [next(others) if name is None else name for name in found]


def three_columns(d: Any, v: Any, c: Any) -> list[pd.Series]:
    """One table or three columns, as Series named d, v and c."""
    if v is None and c is None:
        table, _ = containers.read(d)
        table = columns.select(table, triplet_names(table), may_be_empty=True)
        d, v, c = (column for _, column in table.items())
    parts = [
        containers.without_arrow(pd.Series(containers.to_pandas(part))).rename(name)
        for name, part in zip("dvc", (d, v, c), strict=True)
    ]
    if len({len(part) for part in parts}) > 1:
        raise DataError(f"d, v and c must be equally long, not {[len(part) for part in parts]}.")
    return parts


def are_triplets(data: object) -> bool:
    """Whether ``data`` is a frame whose names say that it holds triplets, and nothing else."""
    if not isinstance(data, pd.DataFrame) or data.shape[1] > 3:
        return False
    names = _named(data)
    return names is not None and set(data.columns) <= set(names)


def refuse_long_form(counts: object) -> None:
    """Refuse what would pass for a matrix of a few words, but lists documents and their words."""
    if not isinstance(counts, pd.DataFrame | np.ndarray) or counts.ndim != 2:
        return
    if not 2 <= (width := counts.shape[1]) <= _MOST_COLUMNS:
        return
    frame = pd.DataFrame(counts)
    document, word, count = _by_role(frame.columns)
    by_name = [name for name in (document, word, count) if name is not None]
    # Single letters are also the words of small examples.
    is_named = len(by_name) == 3 or sum(len(str(name)) > 2 for name in by_name) == 2
    if (is_named and word is not None) or (width == 3 and _have_their_structure(frame)):
        raise DataError(
            f"The columns {listed(frame.columns)} look like (document, word, count) triplets, not "
            f"the counts of {width} words. {HOW_TO_PASS} If they are counts, pass "
            "Corpus(data.to_numpy(), words) or Corpus(array)."
        )


def _have_their_structure(frame: pd.DataFrame) -> bool:
    """Whether one column numbers documents, none has a word twice, and no count is zero."""
    if len(frame) < _ENOUGH_ROWS or any(dtype.kind not in "iuf" for dtype in frame.dtypes):
        return False

    def numbers_documents(column: NDArray) -> bool:
        size = column.max() - column.min() + 1
        return bool(column.min() <= 1 and len(column) >= 2 * size == 2 * len(np.unique(column)))

    return any(
        c.min() >= 1 and numbers_documents(d) and pd.MultiIndex.from_arrays([d, v]).is_unique
        for d, v, c in itertools.permutations(frame.to_numpy(float, na_value=np.nan).T)
    )
