"""Documents as a sparse matrix of word counts, with labels."""

import functools
import unicodedata
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from ppl_models.core import columns
from ppl_models.core.codec import storable
from ppl_models.core.errors import DataError, plain, require_count
from ppl_models.core.parts import require_in_memory

MAX_SIDE = 100_000_000
_MAX_COUNT = 2**31 - 1


@storable("corpus")
@dataclass(frozen=True, eq=False, repr=False)
class Corpus:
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

    def __post_init__(self) -> None:
        words, documents = self.words, self.documents
        if isinstance(self.counts, pd.DataFrame):
            words = self.counts.columns if words is None else words
            documents = self.counts.index if documents is None else documents
        counts = _sparse(self.counts)
        documents = _labels("documents", documents, counts.shape[0])
        words = _distinct_words(_labels("words", words, counts.shape[1]))
        for name, value in (
            ("counts", _canonical(counts, documents, words)),
            ("words", words),
            ("documents", documents),
        ):
            object.__setattr__(self, name, value)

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
        from sklearn.feature_extraction.text import CountVectorizer

        texts, documents = _documents_of(texts, documents)
        for label, text in zip(documents, texts, strict=True):
            if not isinstance(text, str):
                raise DataError(
                    f"Document {plain(label)!r} is not text ({text!r:.40}). Use '' for an empty "
                    "document, or Corpus.from_tokens for lists of words."
                )
        if "tokenizer" not in options and options.get("analyzer", "word") == "word":
            options = {"token_pattern": _token_pattern()} | options
        vectoriser = CountVectorizer(**options)
        try:
            counts = vectoriser.fit_transform(unicodedata.normalize("NFC", text) for text in texts)
        except ValueError as error:
            raise DataError(f"Cannot count the words of these texts: {error}") from None
        return cls(counts, vectoriser.get_feature_names_out(), documents)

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
        codes, words = _coded(column, words)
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

        Give three columns, or one table of three. Numbers in ``d`` and ``v`` are positions counted
        from 0, which ``documents`` and ``words`` may name; anything else is itself a label.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> ppl.Corpus.from_triplets([[2, 1, 4], [0, 0, 1], [2, 1, 1]]).counts.toarray().tolist()
        [[1, 0], [0, 0], [0, 5]]
        """
        d, v, c = _three_columns(d, v, c)
        counts = _whole_numbers(c, _MAX_COUNT)
        open_ended = documents is None and n_documents is None and columns.is_numeric(d)
        rows, documents = _positions(d, documents, n_documents)
        cells, words = _positions(v, words, n_words)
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
        return Corpus(self.counts[rows], self.words, self.documents.take(rows))

    def __repr__(self) -> str:
        return f"Corpus({len(self):,} documents, {self.shape[1]:,} words, {self.n_tokens:,} tokens)"


@functools.cache
def _token_pattern() -> str:
    # Python's \w leaves out combining marks, and so cuts Indic words at every vowel sign.
    marks = "".join(
        chr(point) for point in range(0x300, 0x1F000) if unicodedata.category(chr(point))[0] == "M"
    )
    return rf"[\w{marks}]{{2,}}|[\u3040-\u30ff\u3400-\u9fff\uac00-\ud7a3]"


def _documents_of(given: Any, documents: Any) -> tuple[list[Any], pd.Index]:
    if isinstance(given, str | pd.DataFrame) or not isinstance(given, Iterable):
        raise DataError("Give one item per document, as a list, a Series or a dict.")
    if isinstance(given, Mapping):
        given = pd.Series(list(given.values()), list(given), object)
    if documents is None and isinstance(given, pd.Series):
        documents = given.index
    items = list(given)
    _require_shape((len(items), 1))
    return items, _labels("documents", documents, len(items))


def _as_index(labels: Any) -> pd.Index:
    if isinstance(labels, Mapping):
        raise DataError("Give labels as a list in the matrix's order, not as a dict.")
    return labels if isinstance(labels, pd.Index) else pd.Index(list(labels), tupleize_cols=False)


def _labels(name: str, given: Any, size: int) -> pd.Index:
    labels = pd.RangeIndex(size) if given is None else _as_index(given)
    if len(labels) != size:
        raise DataError(f"There are {size:,} {name} but {len(labels):,} labels for them.")
    return labels


def _distinct_words(words: pd.Index) -> pd.Index:
    words = words.to_flat_index()
    if words.hasnans:
        raise DataError(
            f"Word {int(words.isna().argmax())} is missing. Words like 'null' and 'NA' look like "
            "missing values: read the vocabulary with keep_default_na=False."
        )
    if not words.is_unique:
        raise DataError(f"The word {plain(words[words.duplicated()][0])!r} is listed twice.")
    return words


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
        if list(counts.columns) == ["d", "v", "c"]:
            raise DataError("These are (d, v, c) triplets. Read them with Corpus.from_triplets.")
        _require_shape(counts.shape)
        cells = (columns.numbers(column)[:, None] for _, column in counts.items())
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


def _canonical(counts: Any, documents: pd.Index, words: pd.Index) -> scipy.sparse.csr_array:
    """A checked copy with sorted words, no repeats and no stored zeros."""
    if getattr(counts, "format", None) != "csr":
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


def _three_columns(d: Any, v: Any, c: Any) -> list[pd.Series]:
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


def _whole_numbers(column: pd.Series, most: int) -> np.ndarray:
    values = columns.numbers(column)
    columns.refuse_rows(
        column,
        ~((values >= 0) & (values <= most) & (values == np.floor(values))),
        f"must hold whole numbers from 0 to {most:,}, but does not",
        "Counts are raw counts, and documents and words are numbered from 0.",
    )
    return values.astype(np.int64)


def _coded(column: pd.Series, labels: Any) -> tuple[np.ndarray, pd.Index]:
    columns.refuse_rows(
        column,
        column.isna().to_numpy(),
        "has a missing label",
        "Words such as 'null' and 'NA' look missing: read the file with keep_default_na=False.",
    )
    codes, found = pd.factorize(column)
    if labels is None:
        labels = sorted(found, key=lambda label: (isinstance(label, str), label))
    labels = _distinct_words(_as_index(labels))
    codes = labels.get_indexer(found)[codes]
    columns.refuse_rows(
        column, codes < 0, "has a value outside the given labels", "Add it, or filter it out."
    )
    return codes, labels


def _positions(column: pd.Series, labels: Any, size: int | None) -> tuple[np.ndarray, pd.Index]:
    kind = {"d": "documents", "v": "words"}[str(column.name)]
    if size is not None:
        require_count(f"n_{kind}", size)
    if columns.is_numeric(column):
        labels = None if labels is None else _as_index(labels)
        size = size or (None if labels is None else len(labels))
        codes = _whole_numbers(column, (size or MAX_SIDE) - 1)
        size = size or int(codes.max(initial=-1)) + 1
    else:
        codes, labels = _coded(column, labels)
    return codes, _labels(kind, labels, len(labels) if size is None else size)
