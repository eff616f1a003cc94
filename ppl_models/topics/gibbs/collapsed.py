"""NUTS within collapsed Gibbs: one chain's iterations.

The proportions and the topics are integrated out. An iteration sweeps the tokens several times, one
token after another, and then moves all the other parameters by one no-U-turn transition. Given the
other tokens, one of word w in document d has topic k with probability proportional to

    (n_dk + alpha_dk) (n_wk + beta) / (n_k + V beta) x p(responses_d | its topic is k).

A move that is reversible for the first factors is accepted by the ratio of the last.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.xla_metadata import xla_metadata_call
from jaxtyping import Float, UInt

from ppl_models.core.arrays import Numbers, random_key
from ppl_models.core.layouts import fold, once
from ppl_models.core.parameters import Values, n_free
from ppl_models.execution.runtime import compiled
from ppl_models.inference.nuts.chain import STATS
from ppl_models.inference.nuts.kernel import Position, Tuning, no_u_turn
from ppl_models.topics.gibbs.conditional import Conditional
from ppl_models.topics.responses import largest_log_ratio

CHUNK = 16
# XLA makes one machine loop of a short loop only. A longer one is twenty times slower per token.
BLOCK = 128


class TokenBlocks(NamedTuple):
    """Each token's document and word. The first ``n_blocks`` blocks hold all the real ones."""

    documents: UInt[Numbers, "block slot"]
    words: UInt[Numbers, "block slot"]
    n_blocks: Numbers


class TokenCounts(NamedTuple):
    """The numbers of tokens that have each topic."""

    by_document: Float[Numbers, "document topic"]
    by_word: Float[Numbers, "word topic"]


class SweepState(NamedTuple):
    """``position`` holds the sampler's coordinates of the parameters, and then beta's.

    In ``assignments``, a slot of padding has the topic after the last.
    """

    assignments: UInt[Numbers, "block slot"]
    counts: TokenCounts
    position: Float[Numbers, " coordinate"]
    tuning: Tuning
    iteration: Numbers


class SweepSettings(NamedTuple):
    """``factor`` is a root of the parameters' covariance, and ``thinning`` iterations make a draw.

    While ``tune`` is set, the step size moves towards ``target_accept``.
    """

    seed: Numbers
    factor: Float[Numbers, "coordinate coordinate"]
    sweeps: Numbers
    thinning: Numbers
    tune: Numbers
    target_accept: Numbers
    max_tree_depth: Numbers


class SweepDraws(NamedTuple):
    """The parameters' own coordinates and beta's, the words' counts, and NUTS's `STATS`."""

    position: Float[Numbers, "*draw coordinate"]
    beta: Float[Numbers, "*draw beta"]
    by_word: Float[Numbers, "*draw topic word"]
    stats: Float[Numbers, "*draw stat"]


class _GivenParameters(NamedTuple):
    """What the parameters contribute to a sweep. ``remainder`` is each topic's free share."""

    values: Values
    alpha: Float[Array, "#document topic"]
    smoothing: Float[Array, "#word #topic"]
    remainder: Float[Array, " #topic"]
    largest_log_ratio: Numbers


class _RunningCounts(NamedTuple):
    """What a sweep keeps up to date. ``totals`` is n_k + V beta, over the free entries."""

    by_document: Float[Array, "document topic"]
    by_word: Float[Array, "word topic"]
    totals: Float[Array, " topic"]


def _row(table: Numbers, index: Array) -> Array:
    """Row ``index``; a table of one row serves for all."""
    return lax.dynamic_index_in_dim(table, index, keepdims=False, allow_negative_indices=False)


def _with_row(table: Array, row: Array, index: Array) -> Array:
    return lax.dynamic_update_index_in_dim(table, row, index, 0, allow_negative_indices=False)


def _added(table: Array, index: tuple[Array, ...], amount: Array) -> Array:
    """Add to one entry in place. A scatter would end the machine loop."""
    entry = once(lax.dynamic_slice(table, index, (1,) * len(index), allow_negative_indices=False))
    return lax.dynamic_update_slice(table, entry + amount, index, allow_negative_indices=False)


def opposite_topic(
    weights: Float[Array, " topic"], old: Array, uniform: Array, shift: Array
) -> Array:
    """Move to another topic as often as the ``weights`` allow, and leave their distribution as is.

    The weights are laid round a circle, and a ``uniform`` point in the ``old`` topic's arc is
    turned by ``shift`` of the circle (Suwa's shifted tower). That is reversible if the shift is
    symmetric about a half, and mixes about twice as fast as an independent draw.
    """
    # `jnp.cumsum` would take time in the square of the number of topics.
    ends = once(
        lax.scan(
            lambda end, own: (end + own,) * 2, jnp.zeros((), weights.dtype), weights, unroll=8
        )[1]
    )
    point = _row(ends, old) - uniform * _row(weights, old) + shift * ends[-1]
    point = once(point - (point > ends[-1]) * ends[-1])
    return jnp.minimum(fold(jnp.add, (ends < point).astype(old.dtype)), len(ends) - 1).astype(
        old.dtype
    )


def _move(
    data: Conditional, given: _GivenParameters, tallies: _RunningCounts, token: tuple[Array, ...]
) -> tuple[_RunningCounts, Array]:
    """Update one token. Returns the tallies, and its new topic."""
    document, word, old, uniform, shift, log_uniform = token
    n_topics, has_fixed = len(tallies.totals), data.fixed.size > 1
    smoothing = _row(given.smoothing, word)

    def with_token(tallies: _RunningCounts, topic: Array, sign: int) -> _RunningCounts:
        count = sign * (old < n_topics).astype(float)
        free_count = count * (_row(smoothing, topic) > 0) if has_fixed else count
        return _RunningCounts(
            _added(tallies.by_document, (document, topic), count),
            _added(tallies.by_word, (word, topic), count),
            _added(tallies.totals, (topic,), free_count),
        )

    # Without the barrier XLA reads the tables' old values later on, and so must copy them.
    others = once(with_token(tallies, old, -1))
    in_document = _row(others.by_document, document)
    probability = (_row(others.by_word, word) + smoothing) / others.totals
    if has_fixed:
        probability = jnp.where(
            smoothing > 0, given.remainder * probability, _row(data.fixed, word)
        )
    weights = once((in_document + _row(given.alpha, document)) * probability)
    new = once(jnp.where(old < n_topics, opposite_topic(weights, old, uniform, shift), old))

    if data.groups:
        length, coef = _row(data.lengths, document), given.values["coef"]

        def accepted_or_old() -> Array:
            rest = fold(jnp.add, in_document[:, None] * coef, most=n_topics)
            means = once((rest + jnp.stack([_row(coef, new), _row(coef, old)])) / length)
            y, observed = _row(data.y, document)[None], _row(data.observed, document)[None]
            log_ratio = sum(
                group.log_ratio(means, group.auxiliary(given.values), y, observed)
                for group in data.groups
            )
            return jnp.where(log_uniform < log_ratio, new, old)

        # One token moves a long document's predictors so little that most moves need no check.
        is_in_doubt = (new != old) & (-log_uniform * length <= given.largest_log_ratio)
        new = lax.cond(is_in_doubt, accepted_or_old, lambda: new)

    return with_token(others, new, 1), new


# This asks for one machine loop, which XLA makes unasked only of a very small body.
@xla_metadata_call(xla_cpu_small_call=True, inlineable=False)
def _sweep_block(
    data: Conditional, given: _GivenParameters, tallies: _RunningCounts, block: tuple[Array, ...]
) -> tuple[_RunningCounts, Array]:
    return lax.scan(lambda tallies, token: _move(data, given, tallies, token), tallies, block)


def _uniforms(key: Array, shape: tuple[int, ...]) -> tuple[Array, Array, Array]:
    """For each token: a uniform, a shift between 0.35 and 0.65, and the log of a uniform."""
    bits = once(jax.random.bits(key, shape, jnp.uint64))

    def field(lowest: int, width: int, dtype: type) -> Array:
        return (((bits >> lowest) & (2**width - 1)).astype(np.int32).astype(dtype) + 0.5) / 2**width

    return (
        field(0, 31, float),
        0.35 + 0.3 * field(31, 10, float),
        jnp.log(field(41, 23, np.float32)),
    )


def _parts(data: Conditional, position: Array) -> tuple[Array, Array]:
    return position[: n_free(data.parameters)], position[n_free(data.parameters) :]


def sweep_tokens(
    data: Conditional, tokens: TokenBlocks, state: SweepState, n: Numbers, key: Array
) -> SweepState:
    """Update every token ``n`` times, at the state's parameters."""
    decoupled, beta = _parts(data, state.position)
    values, smoothing = data.values(data.coupled(decoupled)[0]), data.smoothing(beta)
    bound = largest_log_ratio(data.groups, values["coef"]) if data.groups else 0.0
    given = _GivenParameters(values, data.alpha(values), smoothing, 1 - data.fixed.sum(0), bound)
    by_document, by_word = state.counts
    totals = jnp.where(smoothing > 0, by_word + smoothing, 0).sum(0)

    def sweep(i: Array, loop: tuple[_RunningCounts, Array]) -> tuple[_RunningCounts, Array]:
        uniforms = once(_uniforms(jax.random.fold_in(key, i), tokens.words.shape))

        def block(j: Array, loop: tuple[_RunningCounts, Array]) -> tuple[_RunningCounts, Array]:
            tallies, assignments = loop
            rows = tuple(_row(table, j) for table in (*tokens[:2], assignments, *uniforms))
            tallies, new = _sweep_block(data, given, tallies, rows)
            return tallies, _with_row(assignments, new, j)

        return lax.fori_loop(0, tokens.n_blocks, block, loop)

    tallies = _RunningCounts(by_document, by_word, totals)
    tallies, assignments = lax.fori_loop(0, n, sweep, (tallies, state.assignments))
    counts = TokenCounts(tallies.by_document, tallies.by_word)
    return state._replace(assignments=assignments, counts=counts)


def log_density(data: Conditional, counts: TokenCounts, position: Array) -> Array:
    """The joint log density of the parameters, the tokens' topics and the data."""
    decoupled, beta = _parts(data, position)
    return data.of_documents(counts.by_document, decoupled) + data.of_words(counts.by_word, beta)


def _move_parameters(
    data: Conditional, settings: SweepSettings, state: SweepState, key: Array
) -> tuple[SweepState, Float[Array, " stat"]]:
    """Take one no-U-turn transition given the counts. Returns the state and its `STATS`."""

    def potential(w: Array) -> Array:
        return -log_density(data, state.counts, state.position + settings.factor @ w)

    origin, tuning = jnp.zeros(len(state.position)), state.tuning
    start = Position(origin, *jax.value_and_grad(potential)(origin))
    if not len(origin):
        return state, jnp.array([-start.potential, start.potential, 1, 0, 0, 0, 0], float)
    step_size = jnp.exp(jnp.where(settings.tune, tuning.latest, tuning.average))
    end, energy, acceptance, *tree = no_u_turn(
        potential, start, step_size, settings.max_tree_depth, np.False_, key
    )
    tuned = tuning.updated(settings.target_accept - acceptance)
    tuning = jax.tree.map(lambda new, old: jnp.where(settings.tune, new, old), tuned, tuning)
    stats = jnp.array([-end.potential, energy, acceptance, step_size, *tree], float)
    return state._replace(position=state.position + settings.factor @ end.w, tuning=tuning), stats


@compiled
def draws(
    _: None,
    data: Conditional,
    tokens: TokenBlocks,
    settings: SweepSettings,
    state: SweepState,
    n: Array,
) -> tuple[SweepState, SweepDraws]:
    """Make up to `CHUNK` draws. One is divergent if any of its iterations was."""
    is_flag = np.array(STATS) == "diverging"

    def iteration(_: Array, loop: tuple[SweepState, Array]) -> tuple[SweepState, Array]:
        state, earlier = loop
        key = jax.random.fold_in(random_key(settings.seed, simple=True), state.iteration)
        for_tokens, for_parameters = jax.random.split(key)
        state = sweep_tokens(data, tokens, state, settings.sweeps, for_tokens)
        state, stats = _move_parameters(data, settings, state, for_parameters)
        stats = jnp.where(is_flag, jnp.maximum(stats, earlier), stats)
        return state._replace(iteration=state.iteration + 1), stats

    def draw(i: Array, loop: tuple[SweepState, SweepDraws]) -> tuple[SweepState, SweepDraws]:
        start = loop[0], jnp.zeros(len(STATS))
        state, stats = lax.fori_loop(0, settings.thinning, iteration, start)
        decoupled, beta = _parts(data, state.position)
        row = SweepDraws(data.coupled(decoupled)[0], beta, state.counts.by_word.T, stats)
        return state, jax.tree.map(lambda rows, own: rows.at[i].set(own), loop[1], row)

    shapes = *_parts(data, state.position), state.counts.by_word.T, is_flag
    empty = SweepDraws(*(jnp.zeros((CHUNK, *part.shape)) for part in shapes))
    return lax.fori_loop(0, n, draw, (state, empty))
