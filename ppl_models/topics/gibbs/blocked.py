"""One sweep of the blocked Gibbs sampler.

1. All tokens draw their topics at once, given the proportions and the topics. A document with
   responses accepts its draw by their likelihood ratio, which makes the step exact for any family.
2. With the proportions and the topics integrated out, beta takes a Metropolis step, and the other
   parameters one of Hamiltonian Monte Carlo.
3. The proportions and the topics are drawn from their Dirichlets.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int

from ppl_models.core.arrays import Numbers, random_key
from ppl_models.core.layouts import fold, once
from ppl_models.execution.runtime import compiled
from ppl_models.topics.gibbs.conditional import Conditional
from ppl_models.topics.gibbs.variates import log_gamma_variates, normal_variates, shares
from ppl_models.topics.kernel.tiles import Tiles

CHUNK = 64
# The target acceptance rates of the Hamiltonian step and of beta's, and the former's longest step.
_ACCEPTANCE, _LONGEST_STEP = np.array([0.8, 0.45]), 0.8


class GibbsState(NamedTuple):
    """``position`` holds the coordinates of the data's ``parameters``, and ``beta`` its own.

    ``decoupled`` is the same position in the sampler's coordinates.
    """

    assignments: Int[Numbers, "block tile slot"]
    counts: Float[Numbers, "document topic"]
    proportions: Float[Numbers, "document topic"]
    topics: Float[Numbers, "word topic"]
    position: Float[Numbers, " coordinate"]
    decoupled: Float[Numbers, " coordinate"]
    beta: Float[Numbers, " coordinate"]
    log_steps: Float[Numbers, " 2"]
    iteration: Int[Numbers, ""]


class GibbsSettings(NamedTuple):
    """``factor`` is a root of the parameters' covariance. Steps are tuned during ``warmup``."""

    seed: Int[Numbers, ""]
    factor: Float[Numbers, "coordinate coordinate"]
    warmup: Int[Numbers, ""]


def _assignments(uniform: Array, state: GibbsState, tokens: Tiles) -> Int[Array, "block tile slot"]:
    n_topics = state.topics.shape[1]
    running = np.triu(np.ones((n_topics, n_topics), np.float32))

    def block(i: Array, drawn: Array) -> Array:
        topics = state.topics.at[tokens.words[i]].get(mode="promise_in_bounds")
        weights = state.proportions.at[tokens.owners[i]].get(mode="promise_in_bounds")
        totals = once(once(topics * weights[:, None]) @ running)
        passed = totals <= (uniform[i] * totals[..., -1])[..., None]
        topic = fold(jnp.add, passed.astype(jnp.int32), -1)
        return drawn.at[i].set(jnp.minimum(topic, n_topics - 1).astype(drawn.dtype))

    return lax.fori_loop(0, tokens.n_blocks, block, state.assignments)


def _tally(rows: Numbers, assignments: Array, tokens: Tiles, shape: tuple[int, ...]) -> Array:
    cells = (rows * shape[1] + assignments).ravel()
    counts = jnp.zeros(math.prod(shape), jnp.float32)
    counts = counts.at[cells].add(
        tokens.counts.ravel(), mode="promise_in_bounds", wrap_negative_indices=False
    )
    return counts.reshape(shape).astype(float)


def _hamiltonian(
    uniform: Array, data: Conditional, counts: Array, position: Array, factor: Array, step: Array
) -> tuple[Array, Array]:
    """Return the next position, and the probability of acceptance."""
    start = normal_variates(uniform[1:].astype(float))
    n_steps = math.ceil(max(len(position), 2) ** 0.25)

    def leap(state: tuple[Array, Array], sizes: Array) -> tuple[tuple[Array, Array], Array]:
        z = state[0] + sizes[0] * factor @ state[1]
        value, gradient = jax.value_and_grad(lambda z: data.of_documents(counts, z))(z)
        return (z, state[1] + sizes[1] * gradient @ factor), value

    sizes = np.array([(0, 0.5), *[(1, 1)] * (n_steps - 1), (1, 0.5)])
    (end, momentum), values = lax.scan(leap, (position, start), step * sizes)
    change = values[-1] - values[0] + (start @ start - momentum @ momentum) / 2
    chance = jnp.where(jnp.isfinite(change) & (jnp.abs(end) < 1e3).all(), jnp.exp(change), 0)
    return jnp.where(uniform[0] < chance, end, position), jnp.minimum(chance, 1)


def _beta_step(
    uniform: Array, data: Conditional, by_word: Array, position: Array, step: Array
) -> tuple[Array, Array]:
    proposal = position + step * normal_variates(uniform[1:])
    new, old = lax.map(lambda beta: data.of_words(by_word, beta), jnp.stack([proposal, position]))
    chance = jnp.nan_to_num(jnp.exp(new - old))
    return jnp.where(uniform[0] < chance, proposal, position), jnp.minimum(chance, 1)


def _uniforms(key: Array, *shapes: tuple[int, ...]) -> list[Array]:
    """Arrays of uniforms inside (0, 1), from one call of the generator, which compiles slowly."""
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    bits = jax.random.bits(key, (-(-int(ends[-1]) // 2),), jnp.uint64)
    bits = once(lax.bitcast_convert_type(once(bits), jnp.uint32).ravel())
    parts = zip(jnp.split(bits, ends)[:-1], shapes, strict=True)
    return [
        (((part >> 9).astype(jnp.float32) + 0.5) / 2**23).reshape(shape) for part, shape in parts
    ]


def _sweep(
    data: Conditional, tokens: Tiles, settings: GibbsSettings, state: GibbsState
) -> GibbsState:
    position, decoupled, beta = state.position, state.decoupled, state.beta
    (n_documents, n_topics), n_words = state.counts.shape, len(state.topics)
    for_tokens, for_documents, for_position, for_beta, for_gammas = _uniforms(
        jax.random.fold_in(random_key(settings.seed, simple=True), state.iteration),
        tokens.words.shape,
        (n_documents,),
        (1 + len(position),),
        (2,),
        (5, n_documents + n_words, n_topics),
    )
    assignments = _assignments(for_tokens, state, tokens)
    counts = _tally(tokens.owners[..., None], assignments, tokens, state.counts.shape)
    if data.groups:
        values = data.values(position)
        new, old = lax.map(
            lambda n: data.of_responses(values, n), jnp.stack([counts, state.counts])
        )
        accepted = (jnp.log(for_documents) < new - old) | (state.iteration == 0)
        counts = jnp.where(accepted[:, None], counts, state.counts)
        assignments = jnp.where(accepted[tokens.owners][..., None], assignments, state.assignments)
    by_word = _tally(tokens.words, assignments, tokens, state.topics.shape)

    steps, chances = jnp.exp(state.log_steps), jnp.asarray(_ACCEPTANCE)
    if len(position):
        decoupled, chance = _hamiltonian(
            for_position, data, counts, decoupled, settings.factor, steps[0]
        )
        position, chances = data.coupled(decoupled)[0], chances.at[0].set(chance)
    if len(beta):
        beta, chance = _beta_step(for_beta, data, by_word, beta, steps[1])
        chances = chances.at[1].set(chance)
    log_steps = state.log_steps + (state.iteration < settings.warmup) * (chances - _ACCEPTANCE) / 4
    log_steps = jnp.minimum(log_steps, np.log([_LONGEST_STEP, 3]))

    alpha, smoothing = data.alpha(data.values(position)), data.smoothing(beta)
    shapes = jnp.concatenate([counts + alpha, jnp.where(data.weights > 0, by_word + smoothing, 0)])
    logs = log_gamma_variates(for_gammas, shapes)
    proportions = shares(logs[:n_documents], 1)
    fixed = data.fixed.astype(np.float32)
    topics = fixed + (1 - fixed.sum(0)) * shares(logs[n_documents:], 0)
    return GibbsState(
        assignments,
        counts,
        proportions,
        topics,
        position,
        decoupled,
        beta,
        log_steps,
        state.iteration + 1,
    )


@compiled
def sweeps(
    keeps_topics: bool,
    data: Conditional,
    tokens: Tiles,
    settings: GibbsSettings,
    state: GibbsState,
    n: Array,
) -> tuple[GibbsState, tuple[Array, ...]]:
    """Up to `CHUNK` sweeps. ``tokens`` has a slot for each token.

    Returns the last state, and each one's position, beta and topics.
    """

    def kept(state: GibbsState) -> tuple[Array, ...]:
        return state.position, state.beta, state.topics.T if keeps_topics else state.topics[:0]

    def step(i: Array, loop: tuple[GibbsState, Any]) -> tuple[GibbsState, Any]:
        state = _sweep(data, tokens, settings, loop[0])
        return state, jax.tree.map(lambda rows, row: rows.at[i].set(row), loop[1], kept(state))

    empty = tuple(jnp.zeros((CHUNK, *row.shape), row.dtype) for row in kept(state))
    return lax.fori_loop(0, n, step, (state, empty))
