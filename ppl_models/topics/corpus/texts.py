"""How raw text is split into words, in training and afterwards."""

import copy
import functools
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray

from ppl_models.core.errors import DataError, plain, require_known
from ppl_models.tables import containers
from ppl_models.tables.labels import text_of

# The vectoriser's options that act on one text at a time, unlike its limits on the vocabulary.
_SPLITTING = (
    *("analyzer", "binary", "lowercase", "ngram_range", "preprocessor"),
    *("stop_words", "strip_accents", "token_pattern", "tokenizer"),
)

# Chinese and Japanese; then Thai, Lao, Burmese and Khmer. With each, the length that a typical word
# stays under, and a typical run of unspaced text exceeds.
_UNSPACED = {r"\u3005\u3040-\u30ff\u3400-\u9fff": 6, r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff": 14}
_KATAKANA = re.compile(r"[\u30a0-\u30ff]+")
# So many texts are looked at, and this share of a corpus may be unspaced without spoiling it.
_GLANCE, _FEW_TEXTS = 2000, 0.05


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
    # The texts are put in one Unicode form, so the words that are to match them must be too.
    for name in options.keys() & {"stop_words", "vocabulary"}:
        words = containers.to_pandas(options[name])
        if isinstance(words, Mapping):
            options = options | {name: {text_of(word): place for word, place in words.items()}}
        elif not isinstance(words, str | None):
            listing = sorted(words) if isinstance(words, Set) else words
            options = options | {name: list(map(text_of, listing))}
    for name in options:
        require_known("option of CountVectorizer:", name, CountVectorizer().get_params())
    return CountVectorizer(**options)


def splitting(options: dict[str, Any]) -> dict[str, Any] | None:
    """The options with which to split other texts; None if one runs code or reads files."""
    kept = {name: options[name] for name in _SPLITTING if name in options}
    if any(map(callable, kept.values())) or options.get("input", "content") != "content":
        return None
    if not isinstance(kept.get("stop_words"), str | None):
        kept["stop_words"] = sorted(containers.to_pandas(kept["stop_words"]))
    return copy.deepcopy(kept)


def _refuse_unspaced(texts: Sequence[str]) -> None:
    """Refuse texts in a script that puts no spaces between words, unless someone has added them."""
    texts = texts[:: len(texts) // _GLANCE + 1]
    foreign = [text for text in texts if not text.isascii()]
    for letters, longest_word in _UNSPACED.items():
        run = re.compile(f"[{letters}]+")
        own = [text for text in foreign if 2 * sum(map(len, run.findall(text))) > len(text)]
        if len(own) <= _FEW_TEXTS * len(texts):
            continue
        runs = [found for text in own for found in run.findall(text)]
        # A long run of katakana alone is one borrowed word.
        lengths = np.array([2 if _KATAKANA.fullmatch(found) else len(found) for found in runs])
        has_spaces = any(re.search(f"[{letters}] [{letters}]", text) for text in own)
        if (lengths**2).sum() / lengths.sum() > longest_word / (1 if has_spaces else 2):
            raise DataError(
                f"These texts have no spaces between their words, so {max(runs, key=len)[:20]!r} "
                "would count as one. Give a tokeniser for the language as tokenizer=, use "
                "Corpus.from_tokens, or count pairs of characters with analyzer='char', "
                "ngram_range=(2, 2)."
            )


def normalised(texts: Sequence[Any], documents: pd.Index, options: dict[str, Any]) -> Iterator[str]:
    """The texts in one Unicode form, once they are known to be texts that ``options`` can split."""
    for label, text in zip(documents, texts, strict=True):
        if not isinstance(text, str):
            raise DataError(
                f"Document {plain(label)!r} is not text ({text!r:.40}). Use '' for an empty "
                "document, or Corpus.from_tokens for lists of words."
            )
    chosen = any(options.get(name) for name in ("tokenizer", "token_pattern", "preprocessor"))
    if not chosen and options.get("analyzer", "word") == "word":
        _refuse_unspaced(texts)
    return (unicodedata.normalize("NFC", text) for text in texts)


def are_texts(data: object) -> bool:
    data = containers.to_pandas(data)
    if isinstance(data, dict):
        data = list(data.values())
    is_vector = isinstance(data, list | tuple | pd.Series | pd.Index | ExtensionArray) or (
        isinstance(data, np.ndarray) and data.ndim == 1
    )
    return is_vector and isinstance(next(iter(data), None), str)
