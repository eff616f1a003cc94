"""What a fitted topic model says of its topics' words."""

from typing import Any

import numpy as np
import pandas as pd

from ppl_models.core.errors import (
    DataError,
    require_count,
    require_known,
)
from ppl_models.topics.corpus.reading import in_vocabulary, unpack
from ppl_models.topics.results import summaries
from ppl_models.topics.results.documents import DocumentQueries


class WordQueries(DocumentQueries):
    """The methods of `TopicFit` that rank and describe words."""

    def _top_word_positions(self, n: int, method: str, weight: float | None) -> np.ndarray:
        """The places in the vocabulary of each topic's ``n`` best words."""
        require_count("n", n)
        require_known("method", method, summaries.RANKINGS)
        weight = summaries.RANKINGS[method] if weight is None else weight
        if not 0 <= weight <= 1:
            raise DataError(f"weight must lie between 0 and 1, not {weight!r}.")
        bound, topics = self.bound, self.values["topics"]
        known = np.flatnonzero(bound.known)
        lacks_covariates = bound.prevalence and bound.source is None
        expected = (
            np.ones(len(topics)) if lacks_covariates else bound.typical_alpha(self.values)
        ) @ topics
        seen = expected if bound.source is None else bound.corpus.frequencies
        marginal = np.where(seen > 0, seen / seen.sum(), expected / expected.sum())
        scores = summaries.word_scores(topics[:, known], marginal[known], method, weight)
        return known[summaries.largest(scores, n)]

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
        return self._ranked(self.bound.words, self._top_word_positions(n, method, weight))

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
        bound, top = self.bound, self._top_word_positions(n, "probability", None)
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
