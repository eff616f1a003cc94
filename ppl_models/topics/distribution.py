"""The topic kernel as a NumPyro distribution."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import scipy.sparse
from jax import Array
from jax.scipy.special import gammaln
from jaxtyping import Float
from numpyro.distributions import constraints

from ppl_models.core.errors import DataError
from ppl_models.results.replicates import SizedByValue, draw_counts, total_of
from ppl_models.topics.corpus import Corpus
from ppl_models.topics.corpus.reading import as_corpus
from ppl_models.topics.kernel.sums import moments
from ppl_models.topics.kernel.tiles import Tiler


class TopicMixture(SizedByValue):
    """Documents' word counts, with the topic of each token summed out.

    This is ``Multinomial(total_count, proportions @ topics)``, but given sparse counts `log_prob`
    and its gradient cost nonzeros x topics, and form no documents x words array.

    Parameters
    ----------
    proportions : array ``(..., topic)``
    topics : array ``(topic, word)``
    total_count : int or array
        The length of sampled documents. `log_prob` takes each document's own length.

    Notes
    -----
    `log_prob` takes a dense array ``(..., word)``, or a sparse matrix or `Corpus` with a row per
    row of ``proportions``. NumPyro's ``obs=`` takes only arrays, so observe sparse counts with
    ``numpyro.factor("words", mixture.log_prob(counts))``. A dense document that holds a NaN is
    missing, and scores 0.

    Examples
    --------
    >>> import jax.numpy as jnp, scipy.sparse
    >>> from ppl_models.distributions import TopicMixture
    >>> mixture = TopicMixture(jnp.array([[0.5, 0.5]]), jnp.array([[0.8, 0.2, 0], [0, 0.2, 0.8]]))
    >>> print(f"{jnp.exp(mixture.log_prob(scipy.sparse.csr_array([[1, 1, 0]])))[0]:.3f}")
    0.160
    """

    arg_constraints = {  # noqa: RUF012
        "proportions": constraints.simplex,
        "topics": constraints.independent(constraints.simplex, 1),
        "total_count": constraints.nonnegative_integer,
    }
    support = constraints.independent(constraints.nonnegative_integer, 1)

    def __init__(
        self,
        proportions: Any,
        topics: Any,
        total_count: Any = 1,
        *,
        validate_args: bool | None = None,
    ) -> None:
        proportions, topics, total_count = (
            jnp.asarray(part) if isinstance(part, list | tuple) else part
            for part in (proportions, topics, total_count)
        )
        if np.ndim(topics) != 2 or np.shape(proportions)[-1:] != np.shape(topics)[:1]:
            raise DataError(
                "proportions must be (..., topic) and topics (topic, word), but they are "
                f"{np.shape(proportions)} and {np.shape(topics)}."
            )
        self.proportions, self.topics, self.total_count = proportions, topics, total_count
        batch_shape = np.broadcast_shapes(np.shape(proportions)[:-1], np.shape(total_count))
        super().__init__(batch_shape, np.shape(topics)[1:], validate_args=validate_args)

    def like(self, value: Any) -> "TopicMixture":
        """This distribution, over documents as long as those of ``value``."""
        return TopicMixture(self.proportions, self.topics, total_of(value), validate_args=False)

    def _word_probabilities(self) -> Float[Array, "*batch word"]:
        probs = jnp.matmul(self.proportions, self.topics, precision="highest")
        return probs.astype(jnp.result_type(float, probs))

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        probs, shape = self._word_probabilities(), (*sample_shape, *self.batch_shape)
        if isinstance(self.total_count, jax.core.Tracer):
            return draw_counts(key, self.total_count, probs, shape)
        # Drawing token by token is faster for short documents, but needs the longest length.
        lengths = np.asarray(self.total_count).astype(int)
        dense = dist.MultinomialProbs(
            probs, lengths, total_count_max=int(lengths.max()), validate_args=False
        )
        return dense.sample(key, tuple(sample_shape)).astype(int)

    @property
    def mean(self) -> Array:
        return jnp.asarray(self.total_count)[..., None] * self._word_probabilities()

    @property
    def variance(self) -> Array:
        return self.mean * (1 - self._word_probabilities())

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        if isinstance(value, Corpus) or scipy.sparse.issparse(value):
            return self._sparse_log_prob(value)
        counts = jnp.asarray(value, float)
        self._require_words(counts.shape[-1] if counts.ndim else 0)
        missing = jnp.isnan(counts).any(-1)
        counts = jnp.where(missing[..., None], 0, counts)
        probs = self._word_probabilities()
        # A probability of zero stays out of the logarithm, where it would make the gradient NaN.
        words = (counts * jnp.log(jnp.where(probs == 0, 1, probs))).sum(-1)
        scores = words + gammaln(counts.sum(-1) + 1) - gammaln(counts + 1).sum(-1)
        possible = self.support(counts) if self._validate_args else (counts >= 0).all(-1)
        possible &= ~((counts > 0) & (probs == 0)).any(-1)
        scores = jnp.where(missing, 0, jnp.where(possible, scores, -jnp.inf))
        return jnp.broadcast_to(scores, jnp.broadcast_shapes(scores.shape, self.batch_shape))

    def _require_words(self, n_words: int) -> None:
        if n_words != self.event_shape[0]:
            raise DataError(
                f"The counts have {n_words} words, and the topics {self.event_shape[0]}."
            )

    def _sparse_log_prob(self, value: Corpus | scipy.sparse.sparray) -> Array:
        corpus, n_topics = as_corpus(value), len(self.topics)
        self._require_words(corpus.shape[1])
        tiles = Tiler(corpus.counts, n_topics, jnp.result_type(float)).tiles()
        orderings = gammaln(tiles.lengths + 1.0) - jax.ops.segment_sum(
            gammaln(tiles.counts + 1.0).sum(-1).ravel(), tiles.owners.ravel(), len(corpus)
        )
        topics = jnp.asarray(self.topics, float).T

        def words(proportions: Array) -> Array:
            return moments(proportions, topics, np.zeros((n_topics, 0)), tiles).log_likelihood

        shape = np.broadcast_shapes(self.batch_shape, (len(corpus),))
        proportions = jnp.broadcast_to(jnp.asarray(self.proportions, float), (*shape, n_topics))
        return orderings + jax.lax.map(
            words, proportions.reshape(-1, len(corpus), n_topics)
        ).reshape(shape)
