"""What fixed parameters say about documents. Each answer depends on its document alone."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array, lax
from jax.scipy.special import gammaln
from jaxtyping import Float

from ppl_models.core.parameters import Values
from ppl_models.execution.mapping import take_draws
from ppl_models.execution.runtime import compiled, on_device
from ppl_models.execution.workers import check_stop, in_parallel, n_cores
from ppl_models.topics.kernel import sums
from ppl_models.topics.kernel.tiles import Tiler, Tiles, padded
from ppl_models.topics.responses import Groups, given_moments

# Updates of a document's proportions. The likelihood is flat in their last digits, and takes fewer.
PASSES, LIKELIHOOD_PASSES = 100, 30
# Nonzeros x topics in one compiled call, and the entries of its per-document covariances.
_PART_WORK, _PART_ENTRIES = 4e6, 2**22


class TiledDocuments(NamedTuple):
    """Some documents with their responses, which are zero where not observed."""

    tiles: Tiles
    y: Float[np.ndarray | Array, "document response"]
    observed: Float[np.ndarray | Array, "document response"]
    groups: Groups


# Its values hold the topics as [word, topic], and alpha as [document or 1, topic].
type Query = Callable[[Values, TiledDocuments], Array]


def _fold_in(values: Values, tiles: Tiles, passes: int) -> tuple[Array, Array]:
    """Fit each document's proportions. Returns the weights n + alpha, and the counts n."""
    alpha, topics = values["alpha"], values["topics"]

    def update(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        weights = state[1] + alpha
        return weights, sums.document_counts(weights, topics, tiles)

    even = jnp.ones((len(tiles.lengths), alpha.shape[1]))
    return lax.fori_loop(0, passes, update, (even, even - alpha))


def topic_counts(values: Values, documents: TiledDocuments) -> Float[Array, "document topic"]:
    """The expected number of each document's tokens in each topic."""
    return _fold_in(values, documents.tiles, PASSES)[1]


def rough_counts(values: Values, documents: TiledDocuments) -> Float[Array, "document topic"]:
    """`topic_counts` after fewer passes, which is good enough to start a sampler from."""
    return _fold_in(values, documents.tiles, LIKELIHOOD_PASSES)[1]


def _zbar(values: Values, tiles: Tiles, weights: Array) -> tuple[Array, Array]:
    """The mean and covariance of zbar given the words, with the proportions integrated out.

    With C the counts' covariance at fixed proportions, the uncertainty in the proportions widens it
    to (I - C diag(1 / (n + alpha)))^-1 C. An empty document stands for one unseen token.
    """
    alpha, eye = values["alpha"], jnp.eye(weights.shape[1])
    _, counts, products = sums.moments(weights, values["topics"], eye, tiles)
    covariance = counts[..., None] * eye - products
    covariance = jnp.linalg.solve(eye - covariance / (counts + alpha)[:, None], covariance)
    prior, lengths = alpha / alpha.sum(1, keepdims=True), tiles.lengths[:, None]
    mean = jnp.where(lengths > 0, counts / lengths, prior)
    single = prior[..., None] * (eye - prior[:, None])
    return mean, jnp.where(lengths[..., None] > 0, covariance / lengths[..., None] ** 2, single)


def count_moments(values: Values, documents: TiledDocuments) -> Float[Array, "document 2 topic"]:
    """The mean and variance of each topic's count."""
    weights, counts = _fold_in(values, documents.tiles, PASSES)
    variance = jnp.einsum("dkk->dk", _zbar(values, documents.tiles, weights)[1])
    return jnp.stack([counts, jnp.maximum(variance, 0) * documents.tiles.lengths[:, None] ** 2], 1)


def prediction(values: Values, documents: TiledDocuments) -> Float[Array, "document 2 response"]:
    """The mean and variance of coef . zbar."""
    tiles, shift = documents.tiles, values["coef"].mean(0)
    mean, covariance = _zbar(values, tiles, _fold_in(values, tiles, PASSES)[0])
    coef = values["coef"] - shift
    return jnp.stack([shift + mean @ coef, jnp.maximum((covariance @ coef * coef).sum(1), 0)], 1)


def evidence(values: Values, documents: TiledDocuments) -> Float[Array, "document 2"]:
    """log p(words, responses) with the proportions integrated out, and the tokens' entropy.

    The words' part is the collapsed variational bound. In it E[log Gamma(alpha + n)] is exact at
    n = 0, where it bends most, and of second order given n > 0.
    """
    alpha, topics, tiles = values["alpha"], values["topics"], documents.tiles
    weights, counts = _fold_in(values, tiles, LIKELIHOOD_PASSES)
    variance, log_unused, log_topics = sums.count_statistics(weights, topics, tiles)
    used = jnp.maximum(-jnp.expm1(log_unused), 1e-100)
    mean = jnp.maximum(counts / used, 1)
    used_variance = jnp.maximum((variance + counts**2) / used - mean**2, 0)
    # The trigamma function, to within 2% from 1 upwards.
    trigamma = 1 / (alpha + mean - 0.5 + 1 / (12 * (alpha + mean) - 3))
    gained = used * (gammaln(alpha + mean) + used_variance * trigamma / 2 - gammaln(alpha))
    assignments = gained.sum(1) + gammaln(alpha.sum(1)) - gammaln(alpha.sum(1) + tiles.lengths)
    words = sums.moments(weights, topics, jnp.zeros((alpha.shape[1], 0)), tiles).log_likelihood
    words -= (counts * jnp.log(weights)).sum(1)
    total = words + assignments
    if documents.groups:
        shift, moments = values["coef"].mean(0), _zbar(values, tiles, weights)
        total += given_moments(
            documents.groups, values, moments, values["coef"] - shift, shift, *documents[1:3]
        )
    return jnp.stack([total, words - log_topics.sum(1)], 1)


def held_out(values: Values, documents: TiledDocuments) -> Float[Array, " document"]:
    """The words' log-probability under the proportions in ``y``."""
    basis = jnp.zeros((documents.y.shape[1], 0))
    return sums.moments(documents.y, values["topics"], basis, documents.tiles).log_likelihood


@compiled
def _ask(query: Query, values: Values, documents: TiledDocuments) -> Array:
    return query(values, documents)


def ask(
    query: Query,
    draws: Values,
    counts: scipy.sparse.csr_array,
    alpha_of: Callable[[Values], np.ndarray],
    y: np.ndarray | None = None,
    groups: Groups = (),
) -> Iterator[np.ndarray]:
    """Yield ``query`` of every document for each draw in turn. NaN in ``y`` is missing."""
    n_draws, n_topics = draws["topics"].shape[:2]
    y = np.zeros((counts.shape[0], 0)) if y is None else y
    tiler, work = Tiler(counts, n_topics, np.float64), counts.nnz * n_topics
    cores = n_cores() if work > _PART_WORK / 8 else 1
    most = (
        max(256, _PART_ENTRIES // n_topics**2)
        if "coef" in draws or query is count_moments
        else None
    )
    parts = tiler.split(cores * int(work // (cores * _PART_WORK) + 1), most)
    shape = tiler.shape_for(parts)

    def lay_out(rows: np.ndarray) -> TiledDocuments:
        columns = np.nan_to_num(y[rows]), ~np.isnan(y[rows]) * 1.0
        tiles = tiler.tiles(rows, shape)
        y_part, observed = (padded(each, shape[1]) for each in columns)
        return on_device(TiledDocuments(tiles, y_part, observed, groups))

    kept = [lay_out(rows) for rows in parts] if n_draws > 1 else None

    def of_draw(i: int) -> np.ndarray:
        values = take_draws(draws, i)
        alpha = alpha_of(values)
        values = on_device(values | {"topics": np.ascontiguousarray(values["topics"].T)})

        def of_part(j: int) -> np.ndarray:
            check_stop()
            own = alpha if len(alpha) == 1 else padded(alpha[parts[j]], shape[1], 1.0)
            documents = kept[j] if kept else lay_out(parts[j])
            return _ask(query, values | {"alpha": own}, documents)[: len(parts[j])]

        return np.concatenate(in_parallel(of_part, range(len(parts))))

    wave = n_cores() * max(1, min(16, int(_PART_WORK // (work + 1))))
    for first in range(0, n_draws, wave):
        yield from in_parallel(of_draw, range(first, min(first + wave, n_draws)))
