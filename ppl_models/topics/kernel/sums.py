"""Sums over a corpus's nonzeros, with each token's topic summed out.

A token of word w in document d has topic k with responsibility r_k = theta_dk phi_wk / p, where
p = sum_k theta_dk phi_wk is its probability. Nothing is stored per token: each function visits
one cache-sized block of tiles at a time, and keeps only sums by document and by word.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from ppl_models.core.layouts import fold, once, turned
from ppl_models.core.parameters.base import Numbers
from ppl_models.topics.kernel.tiles import Tiles


def _over_blocks[Total](step: Callable[..., Total], total: Total, tiles: Tiles) -> Total:
    words, counts, owners = map(jnp.asarray, tiles[:3])
    return lax.fori_loop(
        0, tiles.n_blocks, lambda i, total: step(total, words[i], counts[i], owners[i]), total
    )


def _rows(table: Array, index: Array) -> Array:
    return once(jnp.asarray(table).at[index].get(mode="promise_in_bounds"))


def _add_rows(table: Array, index: Array, rows: Array) -> Array:
    flat = rows.reshape(-1, *table.shape[1:])
    return table.at[index.ravel()].add(flat, mode="promise_in_bounds")


def _sum(values: Array, axis: int) -> Array:
    return fold(jnp.add, values, axis, most=16)


def _log_probability(counts: Array, probability: Array) -> Array:
    return counts * jnp.log(jnp.where(counts > 0, probability, 1))


class OwnTopics(NamedTuple):
    """How to take a token with responsibilities r out of its document's weights, n + alpha.

    It has added r itself. By raising a weight it has also drawn other tokens to that topic, which
    together multiply the weight by about 1 + r / (alpha + the sum of r^2). Whichever is more is
    taken out, or without that ``leverage`` just r, which is faster. ``unit`` is the weight of one
    token, and ``prior`` that of alpha.
    """

    unit: Float[Array, "document topic"]
    prior: Float[Array, "document topic"]
    leverage: Float[Array, "document topic"] | None

    def without(self, weights: Array, shares: Array, owners: Array) -> Array:
        lowered = weights - shares * _rows(self.unit, owners)[:, None]
        if self.leverage is not None:
            lowered = jnp.minimum(
                lowered, weights / (1 + shares * _rows(self.leverage, owners)[:, None])
            )
        return jnp.maximum(lowered, _rows(self.prior, owners)[:, None])


class OwnWords(NamedTuple):
    """What a token adds to its word's probability in each topic, and the least that priors add."""

    unit: Float[Array, " topic"]
    least: Float[Array, ""]

    def without(self, topics: Array, counts: Array) -> Array:
        floor = jnp.minimum(topics, self.least * self.unit)
        return jnp.maximum(topics - counts * self.unit, floor)


class DocumentWeights(NamedTuple):
    """Documents' weights of the topics. With ``own``, each token is to be left out of them."""

    weights: Float[Array, "document topic"]
    own: OwnTopics | None = None


def _normalised(joint: Array) -> tuple[Array, Array]:
    probability = once(joint @ jnp.ones(joint.shape[-1], joint.dtype))
    return joint * once(1 / jnp.where(probability > 0, probability, 1))[..., None], probability


def _responsibilities(
    weights: Array, topics: Array, words: Array, owners: Array
) -> tuple[Float[Array, "tile slot topic"], Float[Array, "tile slot"]]:
    """Return each token's responsibilities and probability."""
    return _normalised(_rows(topics, words) * _rows(weights, owners)[:, None])


def document_counts(
    weights: Float[Array, "document topic"], topics: Float[Array, "word topic"], tiles: Tiles
) -> Float[Array, "document topic"]:
    """The expected number of each document's tokens in each topic."""

    def step(total: Array, words: Array, counts: Array, owners: Array) -> Array:
        shares, _ = _responsibilities(weights, topics, words, owners)
        return _add_rows(total, owners, _sum(shares * counts[..., None], 1))

    return _over_blocks(step, jnp.zeros_like(weights), tiles)


class ExpectedCounts(NamedTuple):
    """Sums over tokens. By document there are two: of r, and of r^2."""

    by_document: tuple[Float[Array, "document topic"], ...]
    held_out: tuple[Float[Array, "document topic"], ...]
    by_word: Float[Array, "word topic"]
    log_likelihood: Float[Array, ""]


def expected_counts(
    fitted: DocumentWeights,
    topics: Float[Array, "word topic"],
    tiles: Tiles,
    own_words: OwnWords | None = None,
    held_out: DocumentWeights | None = None,
) -> ExpectedCounts:
    """The E-step. The ``fitted`` weights are proportions, times any factor from responses.

    With ``held_out`` weights, documents are also read under topics that lack their own tokens.
    """

    def step(total: ExpectedCounts, words: Array, counts: Array, owners: Array) -> ExpectedCounts:
        def added(sums: tuple[Array, ...], shares: Array, expected: Array) -> tuple[Array, ...]:
            terms = zip(sums, (expected, expected * shares), strict=True)
            return tuple(_add_rows(table, owners, _sum(term, 1)) for table, term in terms)

        weights, rows = _rows(fitted.weights, owners)[:, None], _rows(topics, words)
        shares, probability = _normalised(rows * weights)
        if fitted.own is not None and own_words:
            others = fitted.own.without(weights, shares, owners)
            shares, probability = _normalised(others * own_words.without(rows, shares))
            if fitted.own.leverage is not None:
                ones = jnp.ones(shares.shape[-1], shares.dtype)
                probability *= (weights @ ones) / (others @ ones)
        expected, alone = once(shares * counts[..., None]), total.held_out
        if held_out and held_out.own is not None and own_words:
            weights, rows = (
                _rows(held_out.weights, owners)[:, None],
                once(own_words.without(rows, expected)),
            )
            first, _ = _normalised(rows * weights)
            unseen, _ = _normalised(once(rows * held_out.own.without(weights, first, owners)))
            alone = added(alone, unseen, unseen * counts[..., None])
        return ExpectedCounts(
            added(total.by_document, shares, expected),
            alone,
            _add_rows(total.by_word, words, expected),
            total.log_likelihood + _log_probability(counts, probability).sum(),
        )

    zeros = (jnp.zeros_like(fitted.weights),) * 2
    empty = ExpectedCounts(zeros, zeros if held_out else (), jnp.zeros_like(topics), jnp.zeros(()))
    return _over_blocks(step, empty, tiles)


def count_statistics(
    weights: Float[Array, "document topic"], topics: Float[Array, "word topic"], tiles: Tiles
) -> Float[Array, "3 document topic"]:
    """Return three statistics of the tokens that each document has in each topic.

    They are the variance of their number, the log-probability that there are none, and their
    expected log-probability under the topic.
    """

    def step(total: Array, words: Array, counts: Array, owners: Array) -> Array:
        shares, _ = _responsibilities(weights, topics, words, owners)
        terms = (
            shares * (1 - shares),
            jnp.log1p(-jnp.minimum(shares, 1 - 1e-15)),
            _log_probability(shares, _rows(topics, words)),
        )
        sums = [_sum(once(term * counts[..., None]), 1) for term in terms]
        return _add_rows(total, owners, jnp.stack(sums, 1))

    empty = jnp.zeros((len(weights), 3, weights.shape[1]), weights.dtype)
    return _over_blocks(step, empty, tiles).swapaxes(0, 1)


class DocumentMoments(NamedTuple):
    """Per document: log p(words), the expected topic counts, and the sum over tokens of u u'.

    u = basis' r, so the counts projected on the basis have covariance
    basis' diag(counts) basis - products. Without a basis, only the first field is filled.
    """

    log_likelihood: Float[Array, " document"]
    counts: Float[Array, "document topic"]
    products: Float[Array, "document basis basis"]


def _columns(table: Array, index: Array) -> Array:
    """Rows of ``table`` with the tiles on the last axis, which suits a sampler's few topics."""
    return turned(jnp.asarray(table).at[index].get(mode="promise_in_bounds"))


def _add_columns(table: Array, index: Array, columns: Array) -> Array:
    """Add to a table whose indexed axis is its last, entry by entry, which needs no transposing."""
    rows = jnp.arange(0, table.size, table.shape[-1], index.dtype)
    cells = (rows[:, None] + turned(index).ravel()).ravel()
    added = (
        table.ravel()
        .at[cells]
        .add(columns.ravel(), mode="promise_in_bounds", wrap_negative_indices=False)
    )
    return added.reshape(table.shape)


def _tile_moments(
    proportions: Float[Array, "topic tile"],
    topics: Float[Array, "topic slot tile"],
    basis: Float[Array, "topic basis"],
    counts: Float[Array, "slot tile"],
) -> DocumentMoments:
    joint = topics * proportions[:, None]
    probability = once(_sum(joint, 0))
    log_likelihood = _sum(once(_log_probability(counts, probability)), 0)
    if not basis.size:
        return DocumentMoments(log_likelihood, proportions[:0], proportions[:0, None][:, :0])
    shares = joint * once(1 / jnp.where(probability > 0, probability, 1))
    projected = once(_sum(basis[:, :, None, None] * shares[:, None], 0))
    products = _sum(projected[:, None] * (projected * counts), 2)
    return DocumentMoments(log_likelihood, _sum(shares * counts, 1), products)


@jax.custom_vjp
def moments(
    proportions: Float[Array, "document topic"],
    topics: Float[Array, "word topic"],
    basis: Float[Array, "topic basis"],
    tiles: Tiles,
) -> DocumentMoments:
    """What the likelihood needs of each document, differentiable in the first three arguments."""

    def step(total: DocumentMoments, words: Array, counts: Array, owners: Array) -> DocumentMoments:
        inputs = _columns(proportions, owners), _columns(topics, words), basis, turned(counts)
        return jax.tree.map(
            lambda table, part: _add_columns(table, owners, part),
            total,
            once(_tile_moments(*inputs)),
        )

    (n_documents, n_topics), width = proportions.shape, basis.shape[1]
    shapes = (), (n_topics if width else 0,), (width, width)
    empty = DocumentMoments(*(jnp.zeros((*shape, n_documents)) for shape in shapes))
    return jax.tree.map(jnp.transpose, _over_blocks(step, empty, tiles))


def _moments_backward(
    inputs: tuple[Array, Array, Array, Tiles], cotangent: DocumentMoments
) -> tuple[Array, Array, Array, None]:
    # Differentiating the loop itself would keep every block's temporaries and a copy of the topics.
    proportions, topics, basis, tiles = inputs

    def step(
        total: tuple[Array, ...], words: Array, counts: Array, owners: Array
    ) -> tuple[Array, ...]:
        theta, phi, counts = _columns(proportions, owners), _columns(topics, words), turned(counts)
        wanted = jax.tree.map(lambda part: _columns(part, owners), cotangent)
        probability = _sum(phi * theta[:, None], 0)
        inverse = once(1 / jnp.where(probability > 0, probability, 1))
        ratio, by_basis = once(counts * inverse), total[2]
        # The derivative with respect to each token's theta_k phi_wk.
        by_joint = (ratio * wanted.log_likelihood)[None]
        if basis.size:
            shares, lift = phi * theta[:, None] * inverse, basis[:, :, None, None]
            projected = once(_sum(lift * shares[:, None], 0))
            symmetric = wanted.products + wanted.products.swapaxes(0, 1)
            by_projected = once(_sum(symmetric[:, :, None] * projected, 1))
            by_shares = wanted.counts[:, None] + _sum(lift * by_projected, 1)
            by_joint = once(by_joint + ratio * (by_shares - once(_sum(by_shares * shares, 0))))
            by_basis += _sum(shares[:, None] * (by_projected * counts), 2)
        return (
            _add_columns(total[0], owners, once(_sum(by_joint * phi, 1))),
            _add_columns(total[1], words, once(by_joint * theta[:, None])),
            by_basis,
        )

    shapes = proportions.T.shape, topics.T.shape, (*basis.shape, tiles.owners.shape[1])
    by_proportions, by_topics, by_basis = _over_blocks(step, tuple(map(jnp.zeros, shapes)), tiles)
    return by_proportions.T, by_topics.T, by_basis.sum(-1), None


moments.defvjp(lambda *inputs: (moments(*inputs), inputs), _moments_backward)


def response_log_likelihood(
    mean: Float[Array, "document basis"],
    covariance: Float[Array, "document basis basis"],
    loadings: Float[Array, "basis response"],
    variance: Float[Array, " response"],
    y: Float[Numbers, "document response"],
    observed: Float[Numbers, "document response"],
) -> Float[Array, " document"]:
    """log p(y) when y = loadings' x + noise and x is Gaussian, one observed response at a time."""

    def condition(
        state: tuple[Array, Array], response: tuple[Numbers, ...]
    ) -> tuple[tuple[Array, Array], Array]:
        (mean, covariance), (loading, noise, value, seen) = state, response
        cross = _sum(covariance * loading[:, None], 1)
        total_variance = noise + _sum(cross * loading[:, None], 0)
        error = value - _sum(mean * loading[:, None], 0)
        gain = seen * cross / total_variance
        log_density = -seen * (error**2 / total_variance + jnp.log(2 * jnp.pi * total_variance)) / 2
        return (mean + gain * error, covariance - gain[:, None] * cross), log_density

    responses = loadings.T, variance, y.T, observed.T
    return _sum(lax.scan(condition, (mean.T, covariance.T), responses)[1], 0)
