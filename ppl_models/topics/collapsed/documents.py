"""The documents' half of a sweep: one collapsed update of every token in a part of the corpus.

With the topics and proportions integrated out, the zero-order variational update of a token is

    r_k  proportional to  (n_dk + alpha_dk) (n_wk + beta) / (n_k + V beta)  exp(tilt_dk),

where the n are expected counts and the tilt is the pull of the document's responses. Nothing
is stored per token, so its own share of the n either stays in them or is estimated afresh.

A supervised sweep also updates each document as if it were held out: from its words alone, under
topics that lack its own tokens. The responses are regressed on those counts, which they have not
shaped, so that noise cannot explain itself.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from ppl_models.core.parameters.base import Numbers
from ppl_models.execution.runtime import compiled
from ppl_models.topics.collapsed import prevalence_step, response_sums
from ppl_models.topics.collapsed.arithmetic import column_sums, expected_tables, extrapolate
from ppl_models.topics.collapsed.prevalence_step import PrevalenceSums
from ppl_models.topics.collapsed.response_sums import GroupSums, ResponseInputs
from ppl_models.topics.kernel import sums
from ppl_models.topics.kernel.tiles import Tiles
from ppl_models.topics.prevalence import alpha_at
from ppl_models.topics.responses import Groups

_SETTLING_MOMENTUM = 0.7
# Passes that bring documents from the prior's proportions to those that suit the topics. Where a
# sweep is more than a plain pass, fewer plain ones are followed by some whole ones.
_PLAIN_PASSES, _FIRST_PASSES, _WHOLE_PASSES = 25, 10, 10


class CorpusPart(NamedTuple):
    """Some documents. Responses are zero where not observed, and ``terms`` are standardised."""

    tiles: Tiles
    y: Float[Numbers, "document response"]
    observed: Float[Numbers, "document response"]
    terms: Float[Numbers, "document term"]


class TopicCounts(NamedTuple):
    """Documents' expected counts from the last two sweeps, and the last one's sums of r^2."""

    counts: Float[Numbers, "document topic"]
    before: Float[Numbers, "document topic"]
    squares: Float[Numbers, "document topic"]


class DocumentState(NamedTuple):
    """The documents' counts, as fitted and as if each were held out.

    ``pulls`` are the slopes of the responses' log-likelihood in their predictors.
    """

    fitted: TopicCounts
    held_out: TopicCounts | None
    pulls: Float[Numbers, "document column"] | None

    @classmethod
    def of(cls, fitted: tuple, held_out: tuple | None, pulls: Numbers) -> "DocumentState":
        """From the plain tuples that a checkpoint gives back."""
        return cls(TopicCounts(*fitted), TopicCounts(*held_out) if held_out else None, pulls)


class SweepInputs(NamedTuple):
    """What a sweep reads besides the topics.

    ``prior`` is alpha, or with covariates its standardised coefficients. ``least`` is the smallest
    concentration in the topics' prior.
    """

    prior: Float[Numbers, "topic *term"]
    responses: ResponseInputs | None
    leaves_out: np.bool_
    momentum: np.float64
    least: np.float64


class SweepOptions(NamedTuple):
    """The choices that change what `document_step` compiles.

    A sweep that ``settles`` first fits its documents' proportions from the prior's. A corpus
    ``is_thin`` if it has few tokens per document and topic, and its sweeps always leave out at
    least a token's own share.
    """

    settles: bool
    exact_moment: bool
    may_leave_out: bool
    is_thin: bool
    groups: Groups


class DocumentSums(NamedTuple):
    """Sums over documents. ``fit`` is the tokens' expected log-probability plus their entropy.

    ``gain`` is the product of the counts' step with the slope that they followed. It is negative
    when an extrapolation has overshot, and falls to zero at a fixed point.
    """

    fit: Float[Numbers, ""]
    gain: Float[Numbers, ""]
    sizes: Float[Numbers, " topic"]
    log_proportions: Float[Numbers, " topic"]
    tables: Float[Numbers, " topic"]
    responses: tuple[GroupSums, ...]
    prevalence: PrevalenceSums | None


def _variance_share(own: TopicCounts, lengths: Array) -> Float[Array, "document topic"]:
    """Each count's variance, as a share of what it would be if words said nothing of topics."""
    blind = own.counts * (1 - own.counts / lengths)
    return jnp.clip((own.counts - own.squares) / jnp.maximum(blind, 1e-6), 0, 1)


def _certain_counts(
    own: TopicCounts, alpha: Array, totals: Array
) -> Float[Array, "document topic"]:
    """The sums of r^2, corrected for the uncertainty in the other topics' weight."""
    shared = own.counts - own.squares
    others = jnp.maximum(totals - alpha - own.counts - shared, 1e-6)
    return jnp.maximum(own.squares - shared**2 / others, 0)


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
    settles, exact_moment, may_leave_out, is_thin, groups = options
    tiles, dtype = part.tiles, topics.dtype
    has_covariates = inputs.prior.ndim == 2
    alpha = (alpha_at(inputs.prior, part.terms) if has_covariates else inputs.prior).astype(dtype)
    lengths = jnp.maximum(tiles.lengths, 1)[:, None]
    totals = tiles.lengths[:, None] + alpha.sum(-1, keepdims=True)
    own_words = sums.OwnWords(unit, inputs.least.astype(dtype))

    def extrapolated(own: TopicCounts, momentum: Numbers) -> Array:
        guess = extrapolate(own.counts, own.before, alpha, jnp.asarray(momentum, dtype))
        return guess * (tiles.lengths[:, None] / jnp.maximum(guess.sum(1, keepdims=True), 1e-20))

    def weighted(
        own: TopicCounts, guess: Array, tilt: Array, leaves_out: bool
    ) -> sums.DocumentWeights:
        if not (leaves_out or is_thin):
            return sums.DocumentWeights((guess + alpha) / totals * jnp.exp(tilt))
        unit = jnp.exp(tilt) / (
            totals if leaves_out else lengths - 1 + alpha.sum(-1, keepdims=True)
        )
        left_out = sums.OwnTopics(
            unit, alpha * unit, 1 / (alpha + own.squares) if leaves_out else None
        )
        return sums.DocumentWeights((guess + alpha) * unit, left_out)

    def update(
        documents: DocumentState, momentum: Numbers
    ) -> tuple[DocumentState, sums.ExpectedCounts, Array, Array]:
        """Returns the new state, the tokens' sums, the guess that it began from, and the tilt."""
        fitted, held_out, pulls = documents
        guess, tilt, held_out_weights = extrapolated(fitted, momentum), jnp.zeros((), dtype), None
        proportions = (guess + alpha) / totals
        if held_out and inputs.responses and pulls is not None:
            zbar = fitted.counts / lengths
            pulls, tilt = response_sums.pulls_and_tilt(
                groups, inputs.responses, part.y, part.observed, pulls, zbar, proportions, lengths
            )
            tilt = tilt.astype(dtype)
            held_out_weights = weighted(
                held_out, extrapolated(held_out, momentum), jnp.zeros((), dtype), True
            )

        def counted(leaves_out: bool) -> sums.ExpectedCounts:
            weights = weighted(fitted, guess, tilt, leaves_out)
            return sums.expected_counts(weights, topics, tiles, own_words, held_out_weights)

        # One program serves both stages of a climb, since compiling takes longer than a small fit.
        found = (
            lax.cond(inputs.leaves_out, lambda: counted(True), lambda: counted(False))
            if may_leave_out and not settles
            else counted(may_leave_out)
        )
        counts, squares = found.by_document
        if inputs.responses:
            step = response_sums.step_sizes(groups, inputs.responses, part.observed, lengths)
            counts += (1 - step.astype(dtype)) * (guess - counts)
        fitted = TopicCounts(counts, fitted.counts, squares)
        held_out = held_out and TopicCounts(found.held_out[0], held_out.counts, found.held_out[1])
        return DocumentState(fitted, held_out, pulls), found, guess, tilt

    def plain_pass(_: Array, own: TopicCounts) -> TopicCounts:
        weights = (extrapolated(own, _SETTLING_MOMENTUM) + alpha) / totals
        counts = sums.document_counts(weights, topics, tiles)
        return TopicCounts(counts, own.counts, counts)

    if settles:
        is_plain = not (groups or may_leave_out)
        passes = _PLAIN_PASSES if is_plain else _FIRST_PASSES
        fitted = lax.fori_loop(0, passes, plain_pass, documents.fitted)
        documents = DocumentState(fitted, documents.held_out and fitted, documents.pulls)
        if not is_plain:
            documents = lax.fori_loop(
                0, _WHOLE_PASSES, lambda _, old: update(old, _SETTLING_MOMENTUM)[0], documents
            )
    documents, found, guess, tilt = update(documents, inputs.momentum)
    (counts, squares), before = found.by_document, documents.fitted.before
    held_out = documents.held_out

    fit, by_term = found.log_likelihood, None
    by_group: tuple[GroupSums, ...] = ()
    if held_out and inputs.responses:
        fit -= (counts * tilt).sum(dtype=float)
        # Uncertain proportions multiply the variance of the tokens' topics.
        variances = held_out.counts * _variance_share(held_out, lengths)
        variances *= (held_out.counts + alpha) / jnp.maximum(
            held_out.counts + alpha - variances, alpha
        )
        zbar = response_sums.Zbar(held_out.counts / lengths, variances / lengths**2)
        by_group = response_sums.of_groups(
            groups, inputs.responses, part.y, part.observed, zbar, exact_moment
        )
    certain = squares
    if may_leave_out:
        certain = jnp.where(
            inputs.leaves_out,
            _certain_counts(TopicCounts(counts, before, squares), alpha, totals),
            squares,
        )
    tables = expected_tables(counts, certain, alpha)
    logs = jnp.where(tiles.lengths[:, None] > 0, jnp.log((guess + alpha) / totals), 0)
    if has_covariates:
        by_term = prevalence_step.sums_of(inputs.prior, part.terms, tiles.lengths, alpha, tables)
        expected = jnp.log(alpha / alpha.sum(1, keepdims=True))
        logs = jnp.where(tiles.lengths[:, None] > 0, alpha * (logs - expected), 0)
    gain = jnp.zeros(())
    if may_leave_out or groups or has_covariates:
        taken = documents.fitted.counts - before
        gain = column_sums((counts - guess) * taken / (counts + alpha)).sum()
    by_topic = column_sums(counts), column_sums(logs), column_sums(tables)
    return documents, found.by_word, DocumentSums(fit, gain, *by_topic, by_group, by_term)
