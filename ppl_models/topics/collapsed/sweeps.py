"""The compiled halves of a collapsed update: one over a part's documents, one over the words.

With the topics and proportions integrated out, the zero-order variational update of a token is

    r_k  proportional to  (n_dk + alpha_k) (n_wk + beta) / (n_k + V beta)  exp(tilt_dk),

where the n are expected counts and the tilt is the pull of the document's responses. Nothing
is stored per token, so its own share of the n either stays in them or is estimated afresh.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from ppl_models.core.parameters.base import Numbers
from ppl_models.execution.runtime import compiled
from ppl_models.topics.kernel.sums import OwnShare, document_counts, expected_counts
from ppl_models.topics.kernel.tiles import Tiles

_SETTLING_MOMENTUM = 0.7


class CorpusPart(NamedTuple):
    """Some documents, with their standardised responses, which are zero where not observed."""

    tiles: Tiles
    y: Float[Numbers, "document response"]
    observed: Float[Numbers, "document response"]
    masks: Float[Numbers, "document mask"]


class DocumentState(NamedTuple):
    """Expected counts from the last two sweeps, and each response's residual over its variance."""

    counts: Float[Numbers, "document topic"]
    before: Float[Numbers, "document topic"]
    pulls: Float[Numbers, "document response"]


class SweepInputs(NamedTuple):
    """What a sweep reads besides the topics. ``settling`` counts passes over documents alone."""

    alpha: Float[Numbers, " topic"]
    coef: Float[Numbers, "topic response"]
    variance: Float[Numbers, " response"]
    momentum: np.float64
    settling: np.int64
    beta: np.float64


class SweepOptions(NamedTuple):
    """The choices that change what `document_step` compiles."""

    settles: bool
    exact_moment: bool
    leave_one_out: bool


class DocumentSums(NamedTuple):
    """Sums over documents. ``fit`` is the tokens' expected log-probability plus their entropy."""

    fit: Float[Numbers, ""]
    sizes: Float[Numbers, " topic"]
    log_proportions: Float[Numbers, " topic"]
    tables: Float[Numbers, " topic"]
    cross: Float[Numbers, "topic response"]
    second: Float[Numbers, "mask topic topic"]


def _extrapolated(counts: Array, before: Array, prior: Array, momentum: Array) -> Array:
    """Extend the last step by ``momentum``, on the log scale so that counts stay positive."""
    return counts * jnp.exp(momentum * jnp.log((counts + prior) / (before + prior)))


def _digamma_gap(low: Array, high: Array) -> Array:
    """digamma(high + 1) - digamma(low + 1), by a series that is far cheaper than the function."""
    low, high = low + 0.5, high + 0.5
    return jnp.log(high / low) + (1 / (high**2 + 0.11) - 1 / (low**2 + 0.11)) / 24


def _tables(counts: Array, squares: Array, alpha: Array) -> Array:
    """alpha E[digamma(alpha + n) - digamma(alpha)], from the sums of r and of r^2 that make up n.

    A topic's weight in a document is close to a Gamma of mean alpha + counts and shape alpha +
    squares. That is exact both when every token is sure of its topic and when none has any idea.
    """
    shape = alpha + squares
    logs = jnp.log((alpha + counts) / shape) + _digamma_gap(alpha, shape)
    return alpha * logs + squares / shape


def _total(values: Array) -> Array:
    """The sum down the first axis, as a product, which XLA does far faster."""
    return (jnp.ones(len(values), values.dtype) @ values).astype(float)


def _pulled(
    documents: DocumentState, part: CorpusPart, inputs: SweepInputs, proportions: Array
) -> tuple[Array, Array]:
    """Return the next pulls, and the log factor by which they favour each topic.

    All of a document's tokens respond to its residual at once and would overshoot, so the step
    is divided by a bound on how far they can move the prediction.
    """
    coef, precision = inputs.coef, part.observed / inputs.variance
    lengths = jnp.maximum(part.tiles.lengths, 1)[:, None]
    reach = (proportions @ coef**2 - (proportions @ coef) ** 2) * precision / lengths
    wanted = (part.y - documents.counts @ coef / lengths) * precision
    pulls = documents.pulls + (wanted - documents.pulls) / (
        1 + jnp.abs(reach.sum(1, keepdims=True))
    )
    # A token's own share of the prediction, which makes the tilt exact in a one-token document.
    fitted = part.y - pulls * inputs.variance
    own = (fitted * precision) @ coef.T - precision @ coef.T**2 / 2
    tilt = (pulls @ coef.T + own / lengths) / lengths
    return pulls, jnp.maximum(tilt - tilt.max(1, keepdims=True), -15)


@compiled
def document_step(
    options: SweepOptions,
    topics: Array,
    unit: Array,
    documents: DocumentState,
    part: CorpusPart,
    inputs: SweepInputs,
) -> tuple[DocumentState, Float[Array, "word topic"], DocumentSums]:
    """One update of every token in a part: the documents' new state, word counts and sums."""
    (settles, exact_moment, leave_one_out), tiles, dtype = options, part.tiles, topics.dtype
    alpha, lengths = inputs.alpha.astype(dtype), jnp.maximum(tiles.lengths, 1)[:, None]

    def prepare(documents: DocumentState, momentum: float) -> tuple[Array, Array, Array]:
        guess = _extrapolated(
            documents.counts, documents.before, alpha, jnp.asarray(momentum, dtype)
        )
        guess *= tiles.lengths[:, None] / jnp.maximum(guess.sum(1, keepdims=True), 1e-20)
        proportions = (guess + alpha) / (tiles.lengths[:, None] + alpha.sum())
        if not part.y.shape[1]:
            return proportions, jnp.zeros((), dtype), documents.pulls
        pulls, tilt = _pulled(documents, part, inputs, proportions)
        return proportions, tilt.astype(dtype), pulls

    def settle(_: Array, documents: DocumentState) -> DocumentState:
        proportions, tilt, pulls = prepare(documents, _SETTLING_MOMENTUM)
        counts = document_counts(proportions * jnp.exp(tilt), topics, tiles)
        return DocumentState(counts, documents.counts, pulls)

    if settles:
        documents = lax.fori_loop(0, inputs.settling, settle, documents)
    proportions, tilt, pulls = prepare(documents, inputs.momentum)
    masks = (part.masks / lengths**2).astype(dtype) if exact_moment else part.masks[:, :0]
    weights, own = proportions * jnp.exp(tilt), None
    if leave_one_out:
        others = lengths - 1 + alpha.sum()
        weights *= (others + 1) / others
        own = OwnShare(jnp.exp(tilt) / others, unit, alpha, inputs.beta.astype(dtype))
    counts, squares, by_word, fit, products = expected_counts(weights, topics, tiles, masks, own)
    n_topics, present = len(alpha), tiles.lengths[:, None] > 0
    cross, second = jnp.zeros((n_topics, 0)), jnp.zeros((0, n_topics, n_topics))
    if part.y.shape[1]:
        zbar = counts.astype(float) / lengths
        fit, cross = fit - (counts * tilt).sum(dtype=float), zbar.T @ part.y
        second = jnp.einsum("dmk,dl->mkl", part.masks[..., None] * zbar[:, None], zbar)
        if exact_moment:
            second += (part.masks.T @ (zbar / lengths))[..., None] * jnp.eye(n_topics) - products
    by_topic = counts, jnp.where(present, jnp.log(proportions), 0), _tables(counts, squares, alpha)
    sums = DocumentSums(fit, *map(_total, by_topic), cross, second)  # type: ignore[call-arg]
    return DocumentState(counts, documents.counts, pulls), by_word, sums


class WordState(NamedTuple):
    """Expected counts, the next sweep's topics, two sums for beta, and 1 / (n_k + V beta)."""

    counts: Float[Numbers, "word topic"]
    topics: Float[Numbers, "word topic"]
    log_topics: Float[Numbers, ""]
    tables: Float[Numbers, ""]
    unit: Float[Numbers, " topic"]


class WordPrior(NamedTuple):
    """The topics' prior is Dirichlet(beta x weights). ``fixed`` is None if every entry is free."""

    weights: Float[Numbers, "#word #topic"]
    fixed: Float[Numbers, "word topic"] | None


@compiled
def word_step(
    _: None,
    parts: list[Array],
    shares: Array,
    before: Array,
    prior: WordPrior,
    beta: Array,
    momentum: Array,
) -> WordState:
    """Add up ``shares`` of the ``parts``, and turn these counts into topics."""
    dtype = before.dtype
    counts = sum(share * part for share, part in zip(shares.astype(dtype), parts, strict=True))
    assert isinstance(counts, Array)
    free = True if prior.fixed is None else jnp.isnan(prior.fixed)
    concentration = beta.astype(dtype) * jnp.where(free, prior.weights, 1)
    guess = jnp.where(
        free,
        _extrapolated(counts, before, concentration, momentum.astype(dtype)) + concentration,
        0,
    )
    unit = 1 / jnp.maximum(_total(guess), 1e-30).astype(dtype)
    topics = guess * unit
    log_topics = _total(prior.weights * jnp.log(jnp.where(free, topics, 1))).sum()
    if prior.fixed is not None:
        topics = jnp.where(free, topics * (1 - jnp.nansum(prior.fixed, 0)), prior.fixed)
    # Summing r^2 by word would double a sweep's cost. This is exact for a word that occurs once.
    squares = counts**2 / jnp.maximum(counts @ jnp.ones(counts.shape[1], dtype), 1e-9)[:, None]
    tables = _total(jnp.where(free, _tables(counts, squares, concentration), 0)).sum()
    return WordState(counts, topics, log_topics, tables, unit)
