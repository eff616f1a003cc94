"""What a fitted topic model says of documents: their proportions, their scores, and new ones."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
import scipy.sparse
from jaxtyping import Float
from scipy.special import betaincinv

from ppl_models.core.errors import (
    DataError,
    require_count,
    require_probability,
    require_room,
)
from ppl_models.core.limits import MAX_TOKENS
from ppl_models.core.parameters import Values
from ppl_models.execution.mapping import each_draw, one_draw, pooled
from ppl_models.execution.parts import require_in_memory
from ppl_models.inference.engines import random_state
from ppl_models.results import lazy
from ppl_models.topics.corpus import Corpus
from ppl_models.topics.corpus.reading import are_documents, halves, unpack
from ppl_models.topics.corpus.responses import Labelled
from ppl_models.topics.kernel import queries
from ppl_models.topics.problem import TopicProblem
from ppl_models.topics.results import summaries
from ppl_models.topics.results.base import DRAWS, PARTS, TopicFitBase

# The draws behind the intervals of proportions, each of which costs a pass over the words.
_PROPORTION_DRAWS = 20


def _no_proportions(fit: "DocumentQueries", _: object, options: dict[str, Any]) -> pd.DataFrame:
    table = pd.DataFrame(columns=fit._topics, dtype=float)
    return table if options["prob"] is None else pd.concat(dict.fromkeys(PARTS, table), axis=1)


def completion(
    bound: TopicProblem, values: Values, known: np.ndarray
) -> Float[np.ndarray, "2 document"]:
    """The log-probability of each document's odd tokens given its even ones, and their number."""
    shown, hidden = halves(bound.corpus.counts)
    if not hidden.nnz:
        return np.zeros((2, len(bound.corpus)))
    topics = values["topics"] * known
    draw = one_draw(values | {"topics": topics / topics.sum(1, keepdims=True)})
    weights = next(bound.ask(queries.topic_counts, draw, counts=shown)) + bound.concentrations(
        values
    )
    proportions = weights / weights.sum(1, keepdims=True)
    scores = next(queries.ask(queries.held_out, draw, hidden, bound.concentrations, proportions))
    return np.array([scores, hidden.sum(1, dtype=np.int64)])


class DocumentQueries(TopicFitBase):
    """The methods of `TopicFit` that read or make documents."""

    def _portable(self, options: dict[str, Any]) -> Self:
        fit = super()._portable(options)
        if options.get("prob") and self.draws is None and self._has_uncertainty:
            few = pooled(self.sampled, _PROPORTION_DRAWS)
            return replace(fit, draws=one_draw(few))
        return fit

    def _proportions(self, bound: TopicProblem, sample: Values) -> Iterator[np.ndarray]:
        answers = bound.ask(queries.topic_counts, sample)
        for counts, values in zip(answers, each_draw(sample), strict=True):
            weights = counts + bound.concentrations(values)
            yield weights / weights.sum(1, keepdims=True)

    def _proportion_variances(self, bound: TopicProblem) -> np.ndarray:
        """Add the variances of the Dirichlet given the counts, of the counts, and of the topics."""
        moments = next(bound.ask(queries.count_moments, one_draw(self.values)))
        counts, count_variances = moments.swapaxes(0, 1)
        weights = counts + bound.concentrations(self.values)
        total = weights.sum(1, keepdims=True)
        variances = (weights * (1 - weights / total) + count_variances) / (total * (total + 1))
        sample = self._uncertain(_PROPORTION_DRAWS) or {}
        if "topics" in sample:
            variances += np.var(list(self._proportions(bound, sample)), 0, ddof=1)
        return variances

    @lazy.per_group(_no_proportions)
    def transform(
        self,
        data: Any = None,
        *,
        covariates: Any = None,
        prob: float | None = None,
        draws: int = DRAWS,
    ) -> pd.DataFrame:
        """Each document's expected topic proportions, given its words and never its responses.

        An empty document gets the prior's mean.

        Parameters
        ----------
        covariates : frame, optional
            Those of ``prevalence``. New documents without them get an average document's prior.
        prob : float, optional
            The probability of a central interval for each proportion. The columns then have
            ``"mean"``, ``"lower"`` and ``"upper"`` as their outer level.
        draws : int
            How many of a NUTS fit's draws to average over.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> known = ppl.LDA(2, alpha=1).with_params(topics=[[0.5, 0.5, 0], [0, 0, 1]])
        >>> known.transform([[4, 3, 1], [0, 0, 0]]).to_numpy().round(2).tolist()
        [[0.8, 0.2], [0.5, 0.5]]
        """
        bound, sample = self._documents(data, covariates), self._averaged(draws)
        mean = sum(self._proportions(bound, sample), np.zeros(())) / len(sample["topics"])

        def table(values: np.ndarray) -> pd.DataFrame:
            return pd.DataFrame(values, bound.corpus.documents, self._topics)

        if prob is None:
            return table(mean)
        require_probability("prob", prob)
        # The limits are those of the Beta distribution with the same mean and variance.
        inside = mean.clip(1e-12, 1 - 1e-12)
        size = inside * (1 - inside) / self._proportion_variances(bound).clip(1e-24) - 1
        shapes = inside * size.clip(1e-3), (1 - inside) * size.clip(1e-3)
        lower, upper = (betaincinv(*shapes, (1 + side * prob) / 2) for side in (-1, 1))
        parts = mean, np.minimum(lower, mean), np.maximum(upper, mean)
        return pd.concat(map(table, parts), axis=1, keys=PARTS)

    def top_documents(self, n: int = 5, data: Any = None) -> pd.DataFrame:
        """The labels of the ``n`` documents with most of each topic, laid out as `top_words` is.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> known = ppl.LDA(2).with_params(topics=[[0.9, 0.1], [0.1, 0.9]])
        >>> known.top_documents(1, ppl.Corpus([[0, 5], [4, 1]], documents=["a", "b"]))[1].tolist()
        ['b', 'a']
        """
        require_count("n", n)
        proportions = self.transform(self._in_memory(data))
        return self._ranked(proportions.index, summaries.largest(proportions.to_numpy().T, n))

    def perplexity(self, data: Any = None, *, covariates: Any = None) -> float:
        """Perplexity at `params` by document completion; lower is better.

        With a document's tokens listed in the vocabulary's order, the first, third, ... give its
        proportions, and the second, fourth, ... are scored. Give it documents that were held out.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> known = ppl.LDA(1).with_params(topics=[[0.25, 0.25, 0.25, 0.25]])
        >>> round(known.perplexity([[3, 1, 0, 2]]), 6)
        4.0
        """
        total, n_tokens = self._completed(data, covariates)
        if not n_tokens:
            raise DataError("Perplexity needs a document with at least two known tokens.")
        return float(np.exp(-total / n_tokens))

    @lazy.summed
    def _completed(self, data: Any = None, covariates: Any = None) -> tuple[float, int]:
        """The log-probability of the hidden tokens, and their number."""
        scores, counts = completion(
            self._documents(data, covariates), self.values, self.bound.known
        )
        return float(scores.sum()), int(counts.sum())

    def score(self, data: Any = None, y: Any = None, *, covariates: Any = None) -> float:
        """The total log-likelihood at `params`, with each document's proportions integrated out.

        The integral is approximated from below. New responses count only if they are given.
        """
        if y is not None:
            require_in_memory(data)
            counts, y = unpack(self.bound.corpus if data is None else data, y)
            data = self._on(counts).corpus, y
        return self._scored(data, covariates)

    @lazy.summed
    def _scored(self, data: Any = None, covariates: Any = None) -> float:
        return float(self._documents(data, covariates).log_likelihoods(one_draw(self.values))[0])

    def simulate(self, lengths: Any = None, *, covariates: Any = None, seed: int | None = 0) -> Any:
        """A new `Corpus` drawn at `params`; for a supervised fit, the pair ``(corpus, y)``.

        ``lengths`` gives each document's number of tokens, or is a corpus whose lengths and labels
        are copied. By default that is the training corpus, whose missing responses stay missing.
        The new corpus holds any ``covariates``, which are by default those of the one copied.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> ppl.LDA(2).with_params(topics=[[0.9, 0.1], [0.1, 0.9]]).simulate([3, 5])
        Corpus(2 documents, 2 words, 8 tokens)
        """
        bound, documents, missing = self.bound, None, np.zeros((), bool)
        counts = unpack(lengths)[0]
        if counts is None or are_documents(counts) or np.ndim(counts) == 2:
            copied = self._documents(lengths, covariates)
            covariates = copied.corpus.covariates
            lengths, documents = copied.corpus.lengths, copied.corpus.documents
            missing = np.isnan(copied.y) & (copied.table is not None)
        lengths = np.asarray(lengths)
        if lengths.ndim != 1 or lengths.dtype.kind not in "iu" or (lengths < 0).any():
            raise DataError("lengths must list a whole number of tokens for each document.")
        require_room(
            "The number of tokens", lengths.sum(dtype=float), MAX_TOKENS, "Simulate in parts."
        )
        empty = Corpus(
            scipy.sparse.csr_array((len(lengths), len(bound.words))), bound.words, documents
        )
        setting = bound.on(empty, covariates)
        drawn = setting.draw(self.values, lengths, random_state(seed))
        corpus = replace(empty, counts=drawn.counts, covariates=setting.corpus.covariates)
        if not bound.responses:
            return corpus
        y = np.where(missing, np.nan, drawn.y)
        return Labelled(corpus, bound.responses.write(y, corpus.documents))
