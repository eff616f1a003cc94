"""Bind a topic model to a Dask DataFrame of (document, word, count) triplets."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ppl_models.core.errors import DataError
from ppl_models.execution.parts import is_dask
from ppl_models.results.partitioned import Partitioned, Rows, kept_frames
from ppl_models.tables import containers
from ppl_models.tables.labels import representatives
from ppl_models.tables.partitions import Partitions, as_dask_frame
from ppl_models.topics.corpus.axes import MAX_SIDE, require_positions
from ppl_models.topics.corpus.totals import CorpusTotals, corpus_of
from ppl_models.topics.corpus.triplets import triplet_names
from ppl_models.topics.problem import TopicProblem
from ppl_models.topics.specification import TopicSpecification


def partitions(
    model: TopicSpecification[Any], data: Any, fitted: TopicProblem | None, **inputs: Any
) -> Partitions:
    frame = as_dask_frame(data, "c")
    names = triplet_names(frame)
    return Partitions(frame, names, names[:1])


def _totals(frame: pd.DataFrame) -> tuple[pd.Series, pd.Series, int]:
    corpus = corpus_of(frame)
    frequencies = pd.Series(corpus.frequencies, corpus.words)
    return pd.Series(corpus.lengths, corpus.documents), frequencies, corpus.nnz


def _merged(kind: str, totals: Sequence[pd.Series], at_least: int = 0) -> pd.Series:
    """As in `Corpus.from_triplets`, numbers are positions from 0, and other labels are sorted."""
    merged = pd.concat(totals)
    if merged.index.dtype.kind == "O":
        merged.index = pd.Index(representatives(merged.index.tolist()), tupleize_cols=False)
    merged = merged.groupby(level=0).sum()
    labels = merged.index
    if labels.dtype.kind not in "iuf":
        return merged
    require_positions(kind, int(labels[-1]) + 1, labels.to_numpy())
    if labels[0] < 0 or labels[-1] >= MAX_SIDE or (labels % 1).any():
        raise DataError(f"Documents must be numbered from 0 to {MAX_SIDE - 1:,}, or named by text.")
    return merged.reindex(pd.RangeIndex(max(int(labels[-1]) + 1, at_least)), fill_value=0)


def bind(
    model: TopicSpecification[Any], source: Partitions, y: Any = None, covariates: Any = None
) -> Partitioned[TopicProblem]:
    frames, _ = kept_frames(source)
    by_document, by_word, nonzeros = zip(*frames.map(_totals), strict=True)
    tables = y, covariates = [each.compute() if is_dask(each) else each for each in (y, covariates)]
    n_rows = [len(containers.read(each)[0]) for each in tables if each is not None]
    lengths = _merged("documents", by_document, max(n_rows, default=0))
    frequencies = _merged("words", by_word)
    totals = CorpusTotals(
        frequencies.index, lengths.index, np.array(lengths), np.array(frequencies), sum(nonzeros)
    )
    template = TopicProblem.learn(model, totals, y, {}, covariates)
    inputs = {"y": template.table, "covariates": template.corpus.covariates}
    read = functools.partial(template.without_data().on_partition, **inputs)
    return Partitioned.of(template, Rows(source, read), frames, template)
