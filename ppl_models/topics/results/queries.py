"""What users ask of a fitted topic model."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ppl_models.core.errors import DataError, require_count, require_known, require_room
from ppl_models.core.limits import MAX_TOKENS
from ppl_models.core.parameters import Values
from ppl_models.execution.mapping import one_draw
from ppl_models.execution.parts import require_in_memory
from ppl_models.inference import laplace
from ppl_models.inference.engines import random_state
from ppl_models.inference.protocol import Report
from ppl_models.results import diagnostics, lazy
from ppl_models.results.findings import Diagnosis, Finding
from ppl_models.results.fit import Fit
from ppl_models.results.partitioned import Partitioned
from ppl_models.topics.collapsed import svi
from ppl_models.topics.corpus import Corpus
from ppl_models.topics.corpus.reading import are_documents, halves, in_vocabulary, unpack
from ppl_models.topics.corpus.responses import Labelled
from ppl_models.topics.kernel import queries
from ppl_models.topics.problem import TopicProblem
from ppl_models.topics.results import findings, summaries
from ppl_models.topics.simulation import draw_documents

DRAWS = 100


class TopicQueries(Fit[TopicProblem]):
    """The methods of `TopicFit` other than its plots, which are built on them."""

    def __init__(
        self,
        problem: TopicProblem | Partitioned[TopicProblem],
        values: Values,
        draws: Values | None = None,
        report: Report | None = None,
    ) -> None:
        # Beta has no axes, and arithmetic would leave it a plain number.
        arrays = {name: np.asarray(value) for name, value in values.items()}
        super().__init__(problem, arrays, draws, report)

    @property
    def _topics(self) -> pd.Index:
        return pd.RangeIndex(self.model.n_topics, name="topic")

    def _averaged(self, draws: int) -> Values:
        """Return the draws to average over: ``draws`` of NUTS's, or else the one estimate."""
        require_count("draws", draws)
        return self._sample(draws) if self.method == "nuts" else one_draw(self.values)

    @lazy.per_group(lambda fit, *_: pd.DataFrame(columns=fit._topics, dtype=float))
    def transform(self, data: Any = None, *, draws: int = DRAWS) -> pd.DataFrame:
        """Each document's expected topic proportions, given its words alone.

        An empty document gets the prior's mean. A NUTS fit averages over ``draws`` draws.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> known = ppl.LDA(2, alpha=1).with_params(topics=[[0.5, 0.5, 0], [0, 0, 1]])
        >>> known.transform([[4, 3, 1], [0, 0, 0]]).to_numpy().round(2).tolist()
        [[0.8, 0.2], [0.5, 0.5]]
        """
        bound, sample = self._on(data), self._averaged(draws)
        total = np.zeros((len(bound.corpus), self.model.n_topics))
        answers = bound.ask(queries.topic_counts, sample)
        for counts, alpha in zip(answers, sample["alpha"], strict=True):
            total += (counts + alpha) / (counts + alpha).sum(1, keepdims=True)
        return pd.DataFrame(total / len(sample["alpha"]), bound.corpus.documents, self._topics)

    def perplexity(self, data: Any = None) -> float:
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
        total, n_tokens = self._completed(data)
        if not n_tokens:
            raise DataError("Perplexity needs a document with at least two known tokens.")
        return float(np.exp(-total / n_tokens))

    @lazy.summed
    def _completed(self, data: Any = None) -> tuple[float, int]:
        """The log-probability of the hidden tokens, and their number."""
        shown, hidden = halves(self._on(data).corpus.counts)
        if not hidden.nnz:
            return 0.0, 0
        topics = self.values["topics"] * self.bound.known
        values = one_draw(self.values | {"topics": topics / topics.sum(1, keepdims=True)})
        weights = next(queries.ask(queries.topic_counts, values, shown)) + self.values["alpha"]
        proportions = weights / weights.sum(1, keepdims=True)
        total = next(queries.ask(queries.held_out, values, hidden, proportions)).sum()
        return float(total), int(hidden.data.sum(dtype=np.int64))

    def score(self, data: Any = None, y: Any = None) -> float:
        """The total log-likelihood at `params`, with each document's proportions integrated out.

        The integral is approximated from below. New responses count only if they are given.
        """
        if y is not None:
            require_in_memory(data)
            counts, y = unpack(self.bound.corpus if data is None else data, y)
            data = self._on(counts).corpus, y
        return super().score(data)

    def _top(self, n: int, method: str, weight: float | None) -> np.ndarray:
        require_count("n", n)
        require_known("method", method, summaries.RANKINGS)
        weight = summaries.RANKINGS[method] if weight is None else weight
        if not 0 <= weight <= 1:
            raise DataError(f"weight must lie between 0 and 1, not {weight!r}.")
        bound, topics = self.bound, self.values["topics"]
        known = np.flatnonzero(bound.known)
        expected = self.values["alpha"] @ topics
        seen = expected if bound.source is None else bound.corpus.frequencies
        marginal = np.where(seen > 0, seen / seen.sum(), expected / expected.sum())
        scores = summaries.word_scores(topics[:, known], marginal[known], method, weight)
        return known[summaries.largest(scores, n)]

    def _ranked(self, labels: pd.Index, top: np.ndarray) -> pd.DataFrame:
        ranks = pd.RangeIndex(1, top.shape[1] + 1, name="rank")
        return pd.DataFrame(labels.to_numpy()[top], self._topics, ranks)

    def top_words(
        self, n: int = 10, method: str = "probability", *, weight: float | None = None
    ) -> pd.DataFrame:
        """The best ``n`` words of each topic: a row per topic, and a column per rank from 1.

        Parameters
        ----------
        method : {"probability", "relevance", "frex"}
            Relevance is ``log p(w | k) - (1 - weight) log p(w)``. FREX is the weighted harmonic
            mean of a word's rank by probability and its rank by exclusivity to the topic.
        weight : float, optional
            The weight of probability: 0.6 for relevance and 0.5 for FREX.

        Examples
        --------
        >>> import pandas as pd, ppl_models as ppl
        >>> topics = pd.DataFrame([[0.5, 0.4, 0.1], [0.5, 0.1, 0.4]], columns=["the", "cat", "tax"])
        >>> ppl.LDA(2).with_params(topics=topics).top_words(1, "relevance", weight=0.3)[1].tolist()
        ['cat', 'tax']
        """
        return self._ranked(self.bound.words, self._top(n, method, weight))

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

    def coherence(self, data: Any = None, n: int = 10) -> pd.Series:
        """Each topic's NPMI, from -1 to 1, by how its top ``n`` words share ``data``'s documents.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> known = ppl.LDA(2).with_params(topics=[[0.5, 0.4, 0.1], [0.1, 0.4, 0.5]])
        >>> known.coherence([[1, 2, 0], [0, 0, 1]], n=2).tolist()
        [1.0, -1.0]
        """
        require_count("n", n, 2)
        bound, top = self.bound, self._top(n, "probability", None)
        if top.shape[1] < 2:
            raise DataError("Coherence needs a vocabulary of at least two words.")
        corpus = bound.corpus if data is None else bound.counted_words(unpack(data)[0])
        counts = in_vocabulary(corpus, bound.words, bound.known, lambda _: None).counts
        return pd.Series(summaries.npmi(counts, top), self._topics, name="npmi")

    def to_ldavis(self, data: Any = None) -> dict[str, Any]:
        """The arguments of ``pyLDAvis.prepare``, set so that it keeps these topics' order.

        Its viewer counts from 1 and takes 0 for "no topic", so topic ``k`` is shown as ``k + 1``.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> known = ppl.LDA(2).with_params(topics=[[0.9, 0.1], [0.1, 0.9]])
        >>> known.to_ldavis([[0, 5], [4, 1]])["doc_lengths"].tolist()
        [5, 5]
        """
        corpus, known = self._on(data).corpus, self.bound.known
        topics = self.values["topics"][:, known]
        return {
            "topic_term_dists": topics / topics.sum(1, keepdims=True),
            "doc_topic_dists": self.transform(corpus).to_numpy(),
            "doc_lengths": corpus.lengths.copy(),
            "vocab": [str(word) for word in corpus.words[known]],
            "term_frequency": corpus.frequencies[known],
            "sort_topics": False,
            "start_index": 1,
        }

    def simulate(self, lengths: Any = None, *, seed: int | None = 0) -> Any:
        """A new `Corpus` drawn at `params`; for a supervised fit, the pair ``(corpus, y)``.

        ``lengths`` gives each document's number of tokens, or is a corpus whose lengths and labels
        are copied. By default that is the training corpus, whose missing responses stay missing.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> ppl.LDA(2).with_params(topics=[[0.9, 0.1], [0.1, 0.9]]).simulate([3, 5])
        Corpus(2 documents, 2 words, 8 tokens)
        """
        bound, documents, missing = self.bound, None, np.zeros((), bool)
        counts = unpack(lengths)[0]
        if counts is None or are_documents(counts) or np.ndim(counts) == 2:
            template = self._on(lengths)
            lengths, documents = template.corpus.lengths, template.corpus.documents
            missing = np.isnan(template.y) & (template.table is not None)
        lengths = np.asarray(lengths)
        if lengths.ndim != 1 or lengths.dtype.kind not in "iu" or (lengths < 0).any():
            raise DataError("lengths must list a whole number of tokens for each document.")
        require_room(
            "The number of tokens", lengths.sum(dtype=float), MAX_TOKENS, "Simulate in parts."
        )
        drawn = draw_documents(self.values, lengths, random_state(seed))
        corpus = Corpus(drawn.counts, bound.words, documents)
        if not bound.responses:
            return corpus
        y = np.where(missing, np.nan, drawn.y)
        return Labelled(corpus, pd.DataFrame(y, corpus.documents, list(bound.responses.names)))

    @property
    def _has_uncertainty(self) -> bool:
        return self.report is not None and (self.draws is not None or self.bound.has_rows)

    @cached_property
    def _approximation(self) -> laplace.Approximation:
        """A point fit's curvature is taken with the tokens' expected topics held as they are."""
        draws = self.draws or svi.conditional_draws(
            self.bound, self.values, random_state(self._run.options["seed"] or 0)
        )
        # A file gives topics that were too large to draw back as one array repeated.
        repeated = "topics" in draws and self.bound.parameters["topics"].size
        if repeated and self.method == "svi" and not draws["topics"].strides[1]:
            draws = {name: value for name, value in draws.items() if name != "topics"}
        return laplace.Approximation(draws)

    @cached_property
    def _run_findings(self) -> list[Finding]:
        if not self.report:
            return []
        found = list(diagnostics.of_run(self.problem, self.values, self.draws, self.report))
        if self.method == "nuts" and self.draws:
            found = [*findings.of_chains(self.bound, self.draws, self.report), *found]
        return found

    def diagnose(self) -> Diagnosis:
        """What may be wrong with the fit, each finding in one sentence with a remedy."""
        notes = (
            findings.of_estimate(self.bound, self.problem, self.values, self.report)
            if self.report
            else ()
        )
        return Diagnosis(sorted([*self._run_findings, *notes], key=lambda f: not f.serious))
