"""The responses of a supervised model: matched to the documents, and summarised for the priors."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ppl_models.core.codec import storable
from ppl_models.core.errors import DataError, listed, plain
from ppl_models.tables import columns, containers, suspects
from ppl_models.topics.corpus.axes import is_positional, positions_among
from ppl_models.topics.corpus.counts import Corpus
from ppl_models.topics.corpus.totals import CorpusTotals

_SHAPE = "y must be a vector, or a table with a column per response."


class Labelled(NamedTuple):
    """Documents and their responses. A supervised model takes this pair wherever it takes data."""

    corpus: Corpus
    y: pd.DataFrame


def read_responses(
    corpus: Corpus | CorpusTotals, y: Any, names: tuple[Hashable, ...] | None = None
) -> tuple[Corpus | CorpusTotals, pd.DataFrame]:
    """Return the corpus, and ``y`` as floats with a row per document.

    New data has the training ``names`` as columns. An open-ended corpus grows to match ``y``.
    """
    if isinstance(y, str):
        raise DataError(f"y must hold the responses themselves, as data[{y!r}] would.")
    if pd.api.types.is_scalar(y):
        raise DataError(_SHAPE)
    frame, container = containers.read(y)
    if container in ("series", "vector") and frame.columns[0] == 0:
        frame = frame.set_axis(["y"], axis=1)
    if not frame.shape[1]:
        raise DataError(_SHAPE)
    if isinstance(corpus, Corpus) and corpus.open_ended and len(frame) > len(corpus):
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
    named = container == "frame" and not is_positional(frame.columns)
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
    return corpus, pd.DataFrame(numbers, corpus.documents)


def _by_document(frame: pd.DataFrame, documents: pd.Index) -> pd.DataFrame:
    """Match rows by label, unless the documents have none."""
    unlabelled = isinstance(documents, pd.RangeIndex) and is_positional(documents)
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
    if is_positional(frame.index):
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
