"""A corpus whose counts are on other machines, and the triplets that one of them holds."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import scipy.sparse

from ppl_models.core.codec import storable
from ppl_models.core.errors import DataError
from ppl_models.tables import columns
from ppl_models.tables.labels import plain_labels, unified
from ppl_models.topics.corpus.counts import Corpus
from ppl_models.topics.corpus.triplets import triplet_names

NO_COUNTS = "This fit was made on Dask, and holds no counts. Pass some documents."


@storable("corpus_outline")
@dataclass(frozen=True, eq=False)
class CorpusTotals:
    """The labels and marginal totals of a corpus whose counts stay on Dask's workers."""

    words: pd.Index
    documents: pd.Index
    lengths: np.ndarray
    frequencies: np.ndarray
    nnz: int
    covariates: pd.DataFrame | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.documents), len(self.words)

    @property
    def n_tokens(self) -> int:
        return int(self.lengths.sum())

    def __len__(self) -> int:
        return len(self.documents)

    @property
    def counts(self) -> scipy.sparse.csr_array:
        raise DataError(NO_COUNTS)


def corpus_of(frame: pd.DataFrame) -> Corpus:
    """The documents that occur among some triplets, labelled by their ``d``."""
    d, v, c = (column for _, column in columns.select(frame, triplet_names(frame)).items())
    columns.refuse_rows(d, d.isna().to_numpy(), "is missing", "Every row needs a document.")
    codes, documents = pd.factorize(plain_labels(unified(d)), sort=True)
    return Corpus.from_triplets(pd.Series(codes, d.index), v, c, documents=documents.rename(None))
