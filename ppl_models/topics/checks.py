"""Documents as the units of cross-validation, and replicates of a corpus."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import scipy.sparse

from ppl_models.core.errors import DataError
from ppl_models.core.parameters import Values
from ppl_models.execution.mapping import each_draw
from ppl_models.results.checks import Checks, Variable, row_labels
from ppl_models.topics.bound import BoundTopics
from ppl_models.topics.kernel import queries

_NAME = "distinct_words"


def _with_topics(draws: Values) -> Values:
    if "topics" not in draws:
        raise DataError(
            "This fit has too many topics x words to hold draws of its topics, which this check "
            "needs. Hold some documents out instead, and compare fits by perplexity() or score()."
        )
    return draws


class DocumentChecks(Checks[BoundTopics]):
    """Each document that has words, scored with its own proportions integrated out.

    A corpus is described by each document's number of distinct words, which shows burstiness that
    the model lacks; by each word's number of documents; and by the responses.
    """

    unit = "document"

    def __init__(self, bound: BoundTopics) -> None:
        self.bound, self._kept = bound, bound.corpus.lengths > 0

    def _describe(self, counts: scipy.sparse.csr_array, y: np.ndarray) -> Values:
        described = {
            _NAME: np.diff(counts.indptr),
            "document_frequency": np.bincount(counts.indices, minlength=counts.shape[1]),
        }
        return described | ({"y": np.where(np.isnan(self.bound.y), np.nan, y)} if y.size else {})

    @cached_property
    def rows(self) -> dict[str, Variable]:
        corpus, responses = self.bound.corpus, self.bound.responses
        documents = {"document": row_labels(corpus.documents)}
        axes = {
            _NAME: documents,
            "document_frequency": {"word": row_labels(corpus.words)},
            "y": documents | {"response": np.array(responses.names if responses else ())},
        }
        described = self._describe(corpus.counts, self.bound.y)
        return {name: Variable(axes[name], values) for name, values in described.items()}

    @cached_property
    def units(self) -> dict[str, Variable]:
        coords, values = self.rows[_NAME]
        return {_NAME: Variable({"document": coords["document"][self._kept]}, values[self._kept])}

    def pointwise(self, draws: Values) -> Iterator[Values]:
        for scores in self.bound.ask(queries.evidence, _with_topics(draws), responses=True):
            yield {_NAME: scores[None, self._kept, 0]}

    def replicate_rows(self, draws: Values, seeds: np.ndarray) -> Values:
        replicates = []
        for values, seed in zip(each_draw(_with_topics(draws)), seeds, strict=True):
            drawn = self.bound.draw(values, self.bound.corpus.lengths, np.random.default_rng(seed))
            replicates.append(self._describe(drawn.counts, drawn.y))
        return {name: np.stack([one[name] for one in replicates]) for name in self.rows}

    def replicate_units(self, draws: Values, seeds: np.ndarray) -> Values:
        return {_NAME: self.replicate_rows(draws, seeds)[_NAME][:, self._kept]}

    def without(self, units: np.ndarray) -> BoundTopics:
        return self.bound.subset(np.delete(np.flatnonzero(self._kept), units))
