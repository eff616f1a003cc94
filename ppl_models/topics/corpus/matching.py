"""Match a table of responses or covariates to the documents that its rows describe."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from ppl_models.core.errors import DataError
from ppl_models.tables import columns, containers
from ppl_models.topics.corpus.axes import per_document
from ppl_models.topics.corpus.counts import Corpus
from ppl_models.topics.corpus.totals import CorpusTotals


def grown_to(corpus: Corpus | CorpusTotals, n_rows: int) -> Corpus | CorpusTotals:
    """An open-ended corpus with empty documents added, to match a table of ``n_rows``."""
    if not (isinstance(corpus, Corpus) and corpus.open_ended and n_rows > len(corpus)):
        return corpus
    counts = corpus.counts.copy()
    counts.resize(n_rows, corpus.shape[1])
    return Corpus(counts, corpus.words)


def with_covariates(
    corpus: Corpus | CorpusTotals, covariates: Any, names: Sequence[Hashable]
) -> Corpus | CorpusTotals:
    """The corpus with these columns of ``covariates``, or else of those that it already has."""
    given = corpus.covariates if covariates is None else covariates
    if given is None:
        return corpus
    if isinstance(given, str):
        raise DataError(f"covariates must be a frame, as data[[{given!r}]] would be.")
    corpus = grown_to(corpus, len(containers.read(given)[0]))
    frame = per_document(given, corpus.documents, "covariates")
    return replace(corpus, covariates=columns.select(frame, names))
