"""Documents as a sparse matrix of word counts, with labels."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from ppl_models.core.codec import storable
from ppl_models.core.errors import DataError, plain
from ppl_models.core.frozen import Fields, Frozen
from ppl_models.execution.parts import require_in_memory
from ppl_models.tables import columns, containers, suspects
from ppl_models.tables.labels import representatives
from ppl_models.topics.corpus.axes import (
    MAX_SIDE,
    as_labels,
    coded,
    distinct_words,
    labels_for,
    per_document,
    positions,
    whole_numbers,
)
from ppl_models.topics.corpus.texts import normalised, splitting, vectoriser
from ppl_models.topics.corpus.triplets import HOW_TO_PASS, are_triplets, three_columns

_MAX_COUNT = 2**31 - 1


@storable("corpus")
@dataclass(frozen=True, eq=False, repr=False)
class Corpus(Frozen):
    """A documents x words matrix of counts, always held sparse.

    Parameters
    ----------
    counts : sparse matrix, array or DataFrame
        Whole numbers, none negative. A DataFrame supplies its own labels.
    words, documents : sequence, optional
        Labels of the columns and the rows; by default their positions. Words must be distinct.
    open_ended : bool
        Whether empty documents may follow the last row, as when triplets came without a number of
        documents. A longer ``y`` then adds them.
    splitting : dict, optional
        How `from_texts` split the texts, by which a fit splits new ones.
    covariates : frame, optional
        A row per document, in their order, for a model's ``prevalence``. Slices keep their rows.

    Examples
    --------
    >>> import ppl_models as ppl
    >>> ppl.Corpus([[2, 0, 1], [0, 0, 3]], words=["cat", "dog", "fish"])
    Corpus(2 documents, 3 words, 6 tokens)
    """

    counts: Any
    words: Any = None
    documents: Any = None
    open_ended: bool = False
    splitting: dict[str, Any] | None = None
    covariates: Any = None

    @classmethod
    def _converted(cls, given: Fields) -> Fields:
        table = with_labels(given["counts"])
        words, documents = given.get("words"), given.get("documents")
        if isinstance(table, pd.DataFrame):
            words = table.columns if words is None else words
            documents = _rows_of(table, given["counts"]) if documents is None else documents
        counts = _sparse(table)
        documents = labels_for("documents", documents, counts.shape[0])
        words = distinct_words(labels_for("words", words, counts.shape[1]))
        counts = _canonical(counts, documents, words)
        kept = {"counts": counts, "words": words, "documents": documents}
        if given.get("covariates") is not None:
            kept["covariates"] = per_document(given["covariates"], documents, "covariates")
        return kept

    @classmethod
    def from_texts(cls, texts: Iterable[str], *, documents: Any = None, **options: Any) -> "Corpus":
        """Count the words of raw texts with scikit-learn's ``CountVectorizer``.

        ``options`` (``stop_words``, ``min_df``, ``vocabulary``, ...) go to the vectoriser. By
        default a word is a lower-cased run of two or more letters, digits or combining marks, or a
        lone CJK character. A Series or a dict supplies the documents' labels.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> corpus = ppl.Corpus.from_texts(["The café is null", "the end"], stop_words=["the"])
        >>> corpus.words.tolist()
        ['café', 'end', 'is', 'null']
        """
        texts, documents = _documents_of(texts, documents)
        counter, ready = vectoriser(options), normalised(texts, documents, options)
        try:
            counts = counter.fit_transform(ready)
        except ValueError as error:
            raise DataError(f"Cannot count the words of these texts: {error}") from None
        return cls(counts, counter.get_feature_names_out(), documents, False, splitting(options))

    def read(self, texts: Iterable[str]) -> "Corpus":
        """Other texts, split into words as this corpus's were. New words follow its vocabulary."""
        if self.splitting is None:
            raise DataError(
                "The training corpus does not say how to split text. Pass a Corpus made the same "
                "way, but without min_df, max_df or max_features."
            )
        texts, documents = _documents_of(texts, None)
        ready = normalised(texts, documents, self.splitting)
        tokens = list(map(vectoriser(self.splitting).build_analyzer(), ready))
        if self.splitting.get("binary"):
            tokens = list(map(set, tokens))
        new = sorted(set().union(*tokens) - set(self.words))
        return Corpus.from_tokens(tokens, words=[*self.words, *new], documents=documents)

    def with_equal_words_merged(self) -> "Corpus":
        """The corpus with one column for words of equal text, such as two Unicode forms of one."""
        # Distinct words in ASCII cannot have equal text.
        is_ascii = self.words.inferred_type == "string" and "".join(self.words.tolist()).isascii()
        if is_ascii or self.words.dtype.kind != "O":
            return self
        forms = pd.Index(representatives(self.words.tolist()), tupleize_cols=False)
        if forms.is_unique:
            return self
        places, words = pd.factorize(forms)
        moves = scipy.sparse.csr_array((np.ones(len(forms), np.int32), (range(len(forms)), places)))
        return replace(self, counts=self.counts @ moves, words=words)

    @classmethod
    def from_tokens(
        cls, tokens: Iterable[Iterable[Hashable]], *, words: Any = None, documents: Any = None
    ) -> "Corpus":
        """Count one list of tokens per document. ``words`` fixes the vocabulary, otherwise sorted.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> ppl.Corpus.from_tokens([["b", "NA", "b"], []]).counts.toarray().tolist()
        [[1, 2], [0, 0]]
        """
        lists, documents = _documents_of(tokens, documents)
        flat: list[Hashable] = []
        ends = []
        for label, document in zip(documents, lists, strict=True):
            if isinstance(document, str | bytes | Mapping) or not isinstance(document, Iterable):
                raise DataError(
                    f"Document {plain(label)!r} is not a list of tokens ({document!r:.40}). Use [] "
                    "for an empty document, or Corpus.from_texts for raw text."
                )
            flat.extend(document)
            ends.append(len(flat))
        owners = np.repeat(np.arange(len(ends)), np.diff(ends, prepend=0))
        column = pd.Series(flat, documents.take(owners), object, name="tokens")
        codes, words = coded(column, words)
        entries = (np.ones(len(codes), np.int32), (owners, codes))
        return cls(scipy.sparse.coo_array(entries, (len(ends), len(words))), words, documents)

    @classmethod
    def from_triplets(
        cls,
        d: Any,
        v: Any = None,
        c: Any = None,
        *,
        words: Any = None,
        documents: Any = None,
        n_words: int | None = None,
        n_documents: int | None = None,
    ) -> "Corpus":
        """Read (document, word, count) triplets, in any order; repeated pairs add up.

        Give three columns, or one table. Its columns are found by names such as ``d``, ``doc``,
        ``word``, ``term``, ``count`` and ``n``, or else by position. Numbers in ``d`` and ``v`` are
        positions counted from 0, which ``documents`` and ``words`` may name; anything else is
        itself a label.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> ppl.Corpus.from_triplets([[2, 1, 4], [0, 0, 1], [2, 1, 1]]).counts.toarray().tolist()
        [[1, 0], [0, 0], [0, 5]]
        """
        d, v, c = three_columns(d, v, c)
        counts = whole_numbers(c, _MAX_COUNT)
        unnumbered = documents is None and n_documents is None
        rows, documents = positions(d, documents, n_documents)
        open_ended = unnumbered and isinstance(documents, pd.RangeIndex)
        cells, words = positions(v, words, n_words)
        matrix = scipy.sparse.coo_array((counts, (rows, cells)), (len(documents), len(words)))
        return cls(matrix, words, documents, open_ended)

    @property
    def shape(self) -> tuple[int, int]:
        return self.counts.shape

    @cached_property
    def lengths(self) -> np.ndarray:
        """The number of tokens in each document."""
        return self.counts @ np.ones(self.shape[1], np.int64)

    @cached_property
    def frequencies(self) -> np.ndarray:
        """The number of tokens of each word."""
        return np.ones(self.shape[0], np.int64) @ self.counts

    @property
    def nnz(self) -> int:
        """The number of distinct (document, word) pairs."""
        return self.counts.nnz

    @property
    def n_tokens(self) -> int:
        return int(self.lengths.sum())

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> "Corpus":
        """Some documents, chosen by position, slice or mask, with the whole vocabulary."""
        rows = np.atleast_1d(np.arange(len(self))[rows])
        documents = self.documents.take(rows)
        covariates = None if self.covariates is None else self.covariates.iloc[rows]
        return Corpus(self.counts[rows], self.words, documents, False, self.splitting, covariates)

    def __repr__(self) -> str:
        return f"Corpus({len(self):,} documents, {self.shape[1]:,} words, {self.n_tokens:,} tokens)"


def with_labels(counts: Any) -> Any:
    """Convert any library's frame to pandas, and return any other matrix as it is."""
    if containers.is_xarray(counts, "DataArray") and counts.ndim == 2 and counts.indexes:
        return counts.to_pandas()
    frame = containers.named_columns(counts)
    return counts if frame is None else frame


def _rows_of(frame: pd.DataFrame | pd.Series, given: object) -> pd.Index:
    """Only pandas labels rows by default: other libraries' rows just have positions."""
    return as_labels(frame.index) if isinstance(given, pd.DataFrame | pd.Series) else frame.index


def _documents_of(original: Any, documents: Any) -> tuple[list[Any], pd.Index]:
    given = containers.to_pandas(original)
    if isinstance(given, str | pd.DataFrame) or not isinstance(given, Iterable):
        raise DataError("Give one item per document, as a list, a Series or a dict.")
    if isinstance(given, Mapping):
        given = pd.Series(list(given.values()), list(given), object)
    if documents is None and isinstance(given, pd.Series):
        documents = _rows_of(given, given if isinstance(original, Mapping) else original)
    items = list(given)
    _require_shape((len(items), 1))
    return items, labels_for("documents", documents, len(items))


def _require_shape(shape: tuple[int, ...]) -> None:
    if len(shape) != 2:
        raise DataError(f"Counts must be a documents x words matrix, not of shape {shape}.")
    if not min(shape):
        raise DataError(f"The corpus has no {'words' if shape[0] else 'documents'}.")
    if max(shape) > MAX_SIDE:
        raise DataError(f"A corpus is limited to {MAX_SIDE:,} documents or words, not {shape}.")


def _sparse(counts: Any) -> Any:
    require_in_memory(counts)
    if isinstance(counts, pd.DataFrame):
        if are_triplets(counts):
            raise DataError(f"These are (document, word, count) triplets. {HOW_TO_PASS}")
        _require_shape(counts.shape)
        columns.refuse_misread_file(counts)
        cells = (_counts_in(column)[:, None] for _, column in counts.items())
        return scipy.sparse.hstack([scipy.sparse.csc_array(column) for column in cells])
    if not scipy.sparse.issparse(counts):
        try:
            counts = np.asarray(counts)
        except ValueError:
            counts = np.array(None)
    if counts.dtype.kind not in "biuf":
        raise DataError(
            "A topic model takes a matrix of counts or a Corpus. For text use Corpus.from_texts, "
            "and for lists of words Corpus.from_tokens."
        )
    _require_shape(counts.shape)
    return counts


def _counts_in(column: pd.Series) -> np.ndarray:
    column = containers.without_arrow(column)
    suspects.refuse_row_numbers(column, "If it is a word, pass Corpus(data.to_numpy(), words).")
    columns.require_numeric(
        column,
        "Make a column of labels the index; read texts with Corpus.from_texts, and a row for each "
        "document and word with Corpus.from_triplets.",
    )
    return columns.numbers(column)


def _canonical(counts: Any, documents: pd.Index, words: pd.Index) -> scipy.sparse.csr_array:
    """A checked copy with sorted words, no repeats and no stored zeros."""
    if not scipy.sparse.issparse(counts):
        # SciPy's own search for the nonzeros takes several times as long.
        cells = np.divmod(np.flatnonzero(counts != 0), counts.shape[1])
        counts = scipy.sparse.coo_array((counts[cells].astype(np.float64), cells), counts.shape)
    elif counts.format != "csr":
        counts = scipy.sparse.coo_array(counts.astype(np.float64))
    data = counts.data
    bad = ~((data >= 0) & (data <= np.int64(_MAX_COUNT)))
    if data.dtype.kind == "f":
        bad |= data != np.floor(data)
    if bad.any():
        first, cells = bad.argmax(), counts.tocoo()
        raise DataError(
            f"Counts must be whole numbers from 0 to {_MAX_COUNT:,}, but document "
            f"{plain(documents[cells.row[first]])!r} has {data[first]} of word "
            f"{plain(words[cells.col[first]])!r}. Use raw counts, not weights such as tf-idf."
        )
    if counts.format != "csr":
        return _canonical(counts.tocsr(), documents, words)
    index = np.int32 if counts.nnz <= _MAX_COUNT else np.int64
    parts = data.astype(np.int32), counts.indices.astype(index), counts.indptr.astype(index)
    counts = scipy.sparse.csr_array(parts, counts.shape)
    counts.sum_duplicates()
    counts.eliminate_zeros()
    return counts
