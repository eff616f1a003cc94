"""How raw text is split into words, in training and afterwards."""

import copy
import functools
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from ppl_models.core.errors import DataError, plain

# The vectoriser's options that act on one text at a time, unlike its limits on the vocabulary.
_SPLITTING = (
    *("analyzer", "lowercase", "ngram_range", "preprocessor"),
    *("stop_words", "strip_accents", "token_pattern", "tokenizer"),
)


@functools.cache
def _token_pattern() -> str:
    # Python's \w leaves out combining marks, and so cuts Indic words at every vowel sign.
    marks = "".join(
        chr(point) for point in range(0x300, 0x1F000) if unicodedata.category(chr(point))[0] == "M"
    )
    return rf"[\w{marks}]{{2,}}|[\u3040-\u30ff\u3400-\u9fff\uac00-\ud7a3]"


def vectoriser(options: dict[str, Any]) -> Any:
    from sklearn.feature_extraction.text import CountVectorizer

    if "tokenizer" not in options and options.get("analyzer", "word") == "word":
        options = {"token_pattern": _token_pattern()} | options
    return CountVectorizer(**options)


def splitting(options: dict[str, Any]) -> dict[str, Any] | None:
    """The options with which to split other texts; None if one is code, which no file may hold."""
    kept = {name: options[name] for name in _SPLITTING if name in options}
    return None if any(map(callable, kept.values())) else copy.deepcopy(kept)


def normalised(texts: Sequence[Any], documents: pd.Index) -> Iterator[str]:
    for label, text in zip(documents, texts, strict=True):
        if not isinstance(text, str):
            raise DataError(
                f"Document {plain(label)!r} is not text ({text!r:.40}). Use '' for an empty "
                "document, or Corpus.from_tokens for lists of words."
            )
    return (unicodedata.normalize("NFC", text) for text in texts)


def are_texts(data: Any) -> bool:
    if isinstance(data, dict):
        data = list(data.values())
    is_vector = isinstance(data, list | tuple) or getattr(data, "ndim", 0) == 1
    return is_vector and isinstance(next(iter(data), None), str)
