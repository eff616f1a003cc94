"""What users pass as data, matched to a fit's vocabulary and responses."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse

from ppl_models.core.codec import storable
from ppl_models.core.errors import DataError, listed, plain, warn
from ppl_models.tables import columns, containers, suspects
from ppl_models.topics.axes import positions_among
from ppl_models.topics.corpus import Corpus, with_labels
from ppl_models.topics.outline import Outline
from ppl_models.topics.texts import are_texts
from ppl_models.topics.triplets import are_triplets, refuse_long_form


class Labelled(NamedTuple):
    """Documents and their responses. A supervised model takes this pair wherever it takes data."""

    corpus: Corpus
    y: pd.DataFrame


def unpack(data: Any, y: Any = None) -> tuple[Any, Any]:
    """The counts and the responses, whether they came apart or as a pair."""
    if not (isinstance(data, tuple) and len(data) == 2):
        return data, y
    first = containers.to_pandas(data[0])
    if not (isinstance(first, Corpus) or getattr(first, "ndim", 0) == 2 or are_texts(first)):
        return data, y
        return data, y
    if y is not None:
        raise DataError("The data already holds responses. Give them once.")
    return data


def as_corpus(counts: Any) -> Any:
    """A `Corpus` from a matrix, any library's frame of counts, or one that names its triplets."""
    if isinstance(counts, Corpus | Outline):
        return counts
    table = with_labels(counts)
    if are_triplets(table):
        return Corpus.from_triplets(table)
    refuse_long_form(table)
    if table is counts:
        return Corpus(counts)
    return Corpus(table, documents=table.index)


def _is_positional(labels: pd.Index) -> bool:
    return labels.equals(pd.RangeIndex(len(labels)))


def in_vocabulary(
    given: Any, words: pd.Index, known: np.ndarray, report: Callable[[str], Any] = warn
) -> Corpus:
    """``given`` with ``words`` as its columns, and without the words that are not ``known``."""
    corpus = as_corpus(given)
    target = positions_among(words, corpus.words)
    unlabelled = _is_positional(corpus.words) and not (
        isinstance(given, Corpus) or isinstance(with_labels(given), pd.DataFrame)
    )
    if unlabelled or (_is_positional(corpus.words) and words.inferred_type != "integer"):
        width = corpus.shape[1]
        if (width < len(words) and unlabelled) or (
            width > len(words) and not _is_positional(words)
        ):
            raise DataError(
                f"The matrix has {width:,} columns, but the fit has {len(words):,} words. Use "
                "the training vocabulary, or pass a Corpus so that words are matched by name."
            )
        target = np.where(np.arange(width) < len(words), np.arange(width), -1)
    elif (target < 0).all() and _is_positional(words):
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
    return Corpus(counts, words, corpus.documents, corpus.open_ended, corpus.splitting)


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


def read_responses(corpus: Corpus, y: Any, names: tuple[Hashable, ...] | None = None) -> Labelled:
    """``y`` as floats with a row per document. New data has the training ``names`` as columns."""
    if columns.is_name(y):
        raise DataError(f"y must be a vector or a table of the responses themselves, not {y!r}.")
    frame, container = containers.read(y)
    if container in ("series", "vector") and frame.columns[0] == 0:
        frame = frame.set_axis(["y"], axis=1)
    if not frame.shape[1]:
        raise DataError("y must be a vector, or a table with a column per response.")
    if corpus.open_ended and len(frame) > len(corpus):
        counts = corpus.counts.copy()
        counts.resize(len(frame), corpus.shape[1])
        corpus = Corpus(counts, corpus.words)
    if len(frame) != len(corpus):
        raise DataError(
            f"y has {len(frame):,} rows, but there are {len(corpus):,} documents. Give one row per "
            "document, with NaN where a response is missing."
        )
    if isinstance(y, pd.Series | pd.DataFrame):
        frame = _by_document(frame, corpus.documents)
    named = container == "frame" and not _is_positional(frame.columns)
    if names is not None and not named:
        if frame.shape[1] != len(names):
            raise DataError(f"y has {frame.shape[1]} columns, but the fit has {listed(names)}.")
        frame = frame.set_axis(list(names), axis=1)
    frame = columns.select(frame, names or list(frame.columns))
    for _, column in frame.items() if names is None and frame.shape[1] > 1 else ():
        suspects.refuse_row_numbers(column, "If it is a response, give it another name or unit.")
    numbers = {
        name: suspects.measurements(column, "Code it as numbers.", training=names is None)
        for name, column in frame.items()
    }
    return Labelled(corpus, pd.DataFrame(numbers, corpus.documents))


def _by_document(frame: pd.DataFrame, documents: pd.Index) -> pd.DataFrame:
    """Match rows by label, unless the documents have none."""
    unlabelled = isinstance(documents, pd.RangeIndex) and _is_positional(documents)
    if frame.index.equals(documents):
        return frame
    if unlabelled:
        if frame.index.inferred_type == "integer" and frame.index.sort_values().equals(documents):
            raise DataError(
                "The index of y numbers the documents in another order. Pass y.sort_index() to "
                "go by those numbers, or y.to_numpy() to go by position."
            )
        return frame
    rows = positions_among(frame.index, documents) if frame.index.is_unique else np.array([-1])
    if (rows >= 0).all() and documents.is_unique:
        return frame.iloc[rows]
    if _is_positional(frame.index):
        return frame
    raise DataError(
        f"The index of y does not match the documents' labels one to one (see "
        f"{plain(documents[rows.argmin()])!r}). Reindex y, or pass y.to_numpy() to go by position."
    )


@storable("topic_responses")
@dataclass(frozen=True, eq=False)
class Responses:
    """The responses' names, and each one's mean, sd and smallest difference in training."""

    names: tuple[Hashable, ...]
    mean: np.ndarray
    sd: np.ndarray
    step: np.ndarray

    @classmethod
    def learn(cls, y: pd.DataFrame) -> "Responses":
        for name, column in y.items():
            if column.isna().all():
                raise DataError(
                    f"Response {name!r} is missing for every document that has words. Leave it out."
                )
        sd = y.std().to_numpy()
        # Only repeated values show a scale's resolution: a few distinct ones may lie far apart.
        levels = [np.unique(column.dropna()) for _, column in y.items()]
        step = [
            np.diff(values).min() if 1 < len(values) <= count / 5 else 0.0
            for values, count in zip(levels, y.count(), strict=True)
        ]
        return cls(tuple(y.columns), y.mean().to_numpy(), np.where(sd > 0, sd, 1.0), np.array(step))
