"""The topic kernel as a NumPyro distribution."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import scipy.sparse
from jax import Array
from jax.scipy.special import gammaln
from numpyro.distributions import constraints

from ppl_models.topics import kernel
from ppl_models.topics.corpus import Corpus
from ppl_models.topics.data import as_corpus
from ppl_models.topics.tiles import Tiler


class TopicMixture(dist.Distribution):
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
    ``numpyro.factor("words", mixture.log_prob(counts))``.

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
        if np.ndim(topics) != 2 or np.shape(proportions)[-1:] != np.shape(topics)[:1]:
            raise ValueError(
                "proportions must be (..., topic) and topics (topic, word), but they are "
                f"{np.shape(proportions)} and {np.shape(topics)}."
            )
        self.proportions, self.topics, self.total_count = proportions, topics, total_count
        batch_shape = np.broadcast_shapes(np.shape(proportions)[:-1], np.shape(total_count))
        super().__init__(batch_shape, np.shape(topics)[1:], validate_args=validate_args)

    def _dense(self, total_count: Any) -> dist.Distribution:
        probs = jnp.asarray(self.proportions) @ self.topics
        return dist.MultinomialProbs(probs, total_count, validate_args=False)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        return self._dense(self.total_count).sample(key, sample_shape)

    @property
    def mean(self) -> Array:
        return self._dense(self.total_count).mean

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        if not (isinstance(value, Corpus) or scipy.sparse.issparse(value)):
            return self._dense(jnp.sum(value, -1)).log_prob(value)
        corpus, (n_topics, n_words) = as_corpus(value), np.shape(self.topics)
        if corpus.shape[1] != n_words:
            raise ValueError(f"The counts have {corpus.shape[1]} words, and the topics {n_words}.")
        tiles = Tiler(corpus.counts, n_topics, jnp.result_type(float)).tiles()
        orderings = gammaln(tiles.lengths + 1.0) - jax.ops.segment_sum(
            gammaln(tiles.counts + 1.0).sum(-1).ravel(), tiles.owners.ravel(), len(corpus)
        )
        topics = jnp.asarray(self.topics, float).T

        def words(proportions: Array) -> Array:
            return kernel.moments(
                proportions, topics, np.zeros((n_topics, 0)), tiles
            ).log_likelihood

        shape = np.broadcast_shapes(self.batch_shape, (len(corpus),))
        proportions = jnp.broadcast_to(jnp.asarray(self.proportions, float), (*shape, n_topics))
        return orderings + jax.lax.map(
            words, proportions.reshape(-1, len(corpus), n_topics)
        ).reshape(shape)
