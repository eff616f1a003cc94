"""What users pass as data, matched to a fit's vocabulary."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from ppl_models.core.errors import DataError, listed, warn
from ppl_models.tables import containers
from ppl_models.topics.corpus.axes import is_positional, positions_among
from ppl_models.topics.corpus.counts import Corpus, with_labels
from ppl_models.topics.corpus.texts import are_texts
from ppl_models.topics.corpus.totals import NO_COUNTS, CorpusTotals
from ppl_models.topics.corpus.triplets import are_triplets, refuse_long_form


def are_documents(data: object) -> bool:
    """Whether ``data`` is a corpus, a matrix or frame of counts, or raw texts."""
    data = containers.to_pandas(data)
    if isinstance(data, Corpus | CorpusTotals) or are_texts(data):
        return True
    return not isinstance(data, list | tuple) and np.ndim(data) == 2


def unpack(data: Any, y: Any = None) -> tuple[Any, Any]:
    """The counts and the responses, whether they came apart or as a pair."""
    if not (isinstance(data, tuple) and len(data) == 2):
        return data, y
    if not are_documents(data[0]):
        return data, y
    if y is not None:
        raise DataError("The data already holds responses. Give them once.")
    return data


def as_corpus(counts: Any) -> Corpus:
    """A `Corpus` from a matrix, any library's frame of counts, or one that names its triplets."""
    if isinstance(counts, Corpus):
        return counts
    if isinstance(counts, CorpusTotals):
        raise DataError(NO_COUNTS)
    table = with_labels(counts)
    if are_triplets(table):
        return Corpus.from_triplets(table)
    refuse_long_form(table)
    if table is counts:
        return Corpus(counts)
    return Corpus(table, documents=table.index)


def in_vocabulary(
    given: Any, words: pd.Index, known: np.ndarray, report: Callable[[str], object] = warn
) -> Corpus:
    """``given`` with ``words`` as its columns, and without the words that are not ``known``."""
    corpus = as_corpus(given)
    target = positions_among(words, corpus.words)
    unlabelled = is_positional(corpus.words) and not (
        isinstance(given, Corpus) or isinstance(with_labels(given), pd.DataFrame)
    )
    if unlabelled or (is_positional(corpus.words) and words.inferred_type != "integer"):
        width = corpus.shape[1]
        if (width < len(words) and unlabelled) or (width > len(words) and not is_positional(words)):
            raise DataError(
                f"The matrix has {width:,} columns, but the fit has {len(words):,} words. Use "
                "the training vocabulary, or pass a Corpus so that words are matched by name."
            )
        target = np.where(np.arange(width) < len(words), np.arange(width), -1)
    elif (target < 0).all() and is_positional(words):
        raise DataError(
            "The fit knows its words only by position, so named words cannot be matched. Fit on a "
            "Corpus with words=, or pass a matrix with the training columns."
        )
    kept = (target >= 0) & known[target]
    lost = ~kept & (corpus.frequencies > 0)
    if lost.any():
        report(
            f"Ignored {corpus.frequencies[lost].sum():,} of {corpus.n_tokens:,} tokens, of "
            f"{lost.sum():,} words unseen in fitting: {listed(corpus.words[lost], 5)}."
        )
    if corpus.words.equals(words) and not lost.any():
        return corpus
    moves = (np.ones(kept.sum(), np.int32), (np.flatnonzero(kept), target[kept]))
    counts = corpus.counts @ scipy.sparse.csr_array(moves, (len(kept), len(words)))
    return replace(corpus, counts=counts, words=words)


def halves(counts: scipy.sparse.csr_array) -> tuple[scipy.sparse.csr_array, ...]:
    """Each document's even and odd tokens, when they are listed in the vocabulary's order."""
    before = np.concatenate([[0], np.cumsum(counts.data, dtype=np.int64)])
    position = before[:-1] - np.repeat(before[counts.indptr[:-1]], np.diff(counts.indptr))
    even = (counts.data + 1 - position % 2) // 2
    parts = tuple(
        scipy.sparse.csr_array((data, counts.indices, counts.indptr), counts.shape, copy=True)
        for data in (even, counts.data - even)
    )
    for part in parts:
        part.eliminate_zeros()
    return parts
