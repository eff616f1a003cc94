"""What the recursions say about the hidden states, cell by cell."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from ppl_models.core.layouts import fold, once
from ppl_models.hmm.kernel import arithmetic as ar
from ppl_models.hmm.kernel.arithmetic import Arithmetic, Logarithmic, MaxSum, Scaled, Vector
from ppl_models.hmm.kernel.lanes import CONTINUES, settle
from ppl_models.hmm.kernel.recursions import ChainFactors, Filtered, backward, forward
from ppl_models.hmm.kernel.terms import put_row, row

type Cells = Float[Array, "step state lane"]
type Path = Int[Array, "step lane"]


class Beliefs(NamedTuple):
    """Something per cell, and log p(row | earlier rows), which is -inf for impossible data."""

    cells: Array
    evidence: Float[Array, "step lane"]


def evidence(chain: ChainFactors) -> Float[Array, "step lane"]:
    return chain.exactly(lambda arithmetic: forward(chain, arithmetic, by_row=True).log_likelihood)


def probabilities(chain: ChainFactors, *, smoothed: bool) -> Beliefs:
    """p(state | all rows), or p(state | rows so far)."""

    def run(arithmetic: Arithmetic) -> Beliefs:
        filtered = forward(chain, arithmetic, by_row=True)
        cells = (
            backward(chain, arithmetic, filtered)[0]
            if smoothed
            else jax.vmap(arithmetic.to_probability)(filtered.messages)
        )
        return Beliefs(cells, filtered.log_likelihood)

    return chain.exactly(run)


def best_path(chain: ChainFactors) -> tuple[Beliefs, Cells]:
    """Viterbi's path, and its trellis relative to the running sum of the evidence."""
    filtered = forward(chain, MaxSum, by_row=True)
    return Beliefs(
        _trace_back(chain, MaxSum, filtered, None), filtered.log_likelihood
    ), filtered.messages


def draw_path(chain: ChainFactors, key: Array) -> Beliefs:
    """A path from the posterior: filter forwards, sample backwards."""
    noise = jax.random.gumbel(key, chain.zeros().shape, chain.zeros().dtype)

    def run(arithmetic: Arithmetic) -> Beliefs:
        filtered = forward(chain, arithmetic, by_row=True)
        return Beliefs(_trace_back(chain, arithmetic, filtered, noise), filtered.log_likelihood)

    return chain.exactly(run)


def _largest(scores: Vector) -> Int[Array, " lane"]:
    """The first state with the highest score."""
    scores = once(scores)
    states = jnp.arange(len(scores), dtype=jnp.int32)[:, None]
    return -fold(
        jnp.maximum,
        jnp.where(scores == once(fold(jnp.maximum, scores)), -states, 1 - len(scores)),
    )


def _slice(matrix: ar.Matrix, state: Int[Array, " lane"]) -> Vector:
    """``matrix[state[lane], :, lane]``."""
    return jnp.take_along_axis(matrix, state[None, None], 0, mode="promise_in_bounds")[0]


def _trace_back(
    chain: ChainFactors, arithmetic: Arithmetic, filtered: Filtered, noise: Cells | None
) -> Path:
    """With Gumbel noise on the scores, taking the largest is drawing in proportion to them."""
    moves, last = chain.moves(Logarithmic), jnp.asarray(chain.lanes.n_steps) - 1

    def jitter(t: Array) -> Vector | float:
        # Step -1 of a lane is the last step of the lane before.
        if noise is None:
            return 0.0
        return jnp.where(t < 0, jnp.roll(row(noise, last), 1, -1), row(noise, jnp.maximum(t, 0)))

    def step(t: Array, state: Array, path: Path) -> tuple[Array, Path]:
        arriving = jnp.where(
            chain.role(t) == CONTINUES, _slice(moves.at(t).swapaxes(0, 1), state), 0
        )
        return _largest(arithmetic.to_log(filtered.before(t)) + arriving + jitter(t - 1)), put_row(
            path, t, state
        )

    ends = _largest(arithmetic.to_log(filtered.last(chain.lanes)) + jitter(last))
    return settle(
        step,
        chain.lanes,
        ends,
        jnp.zeros(chain.lanes.role.shape, jnp.int32),
        jnp.equal,
        reverse=True,
    )[1]


def pick(chances: Vector, uniform: Float[Array, " lane"]) -> Int[Array, " lane"]:
    """A state drawn in proportion to its chance."""
    cumulative = jnp.cumsum(chances, 0)
    return (cumulative[:-1] <= uniform * cumulative[-1]).sum(0, dtype=jnp.int32)


def prior_path(chain: ChainFactors, key: Array) -> Path:
    """A path from the chain alone. Its only emission must be the initial probabilities."""
    moves = chain.moves(Scaled)
    uniform = jax.random.uniform(key, chain.lanes.role.shape, moves.values.dtype)

    def step(t: Array, state: Array, path: Path) -> tuple[Array, Path]:
        chances = jnp.where(
            chain.role(t) == CONTINUES, _slice(moves.at(t), state), jnp.exp(chain.log_emission(t))
        )
        state = pick(chances, row(uniform, t))
        return state, put_row(path, t, state)

    path = jnp.zeros(uniform.shape, jnp.int32)
    return settle(step, chain.lanes, path[0], path, jnp.equal)[1]


def given_earlier_rows(chain: ChainFactors) -> Cells:
    """log p(state | the rows before). The first emission must be the initial probabilities."""

    def run(arithmetic: Arithmetic) -> Cells:
        past = functools.partial(_past, chain, arithmetic, forward(chain, arithmetic))
        return jax.vmap(past)(jnp.arange(len(chain.lanes.role)))

    return chain.exactly(run)


def _past(chain: ChainFactors, arithmetic: Arithmetic, filtered: Filtered, t: Array) -> Vector:
    predicted = arithmetic.predict(filtered.before(t), chain.moves(arithmetic).at(t))
    return jnp.where(
        chain.role(t) == CONTINUES, arithmetic.to_log(predicted), chain.emissions[0].at(t)
    )


def given_other_rows(chain: ChainFactors) -> Cells:
    """log p(state | every other row). The first emission must be the initial probabilities."""

    def run(arithmetic: Arithmetic) -> Cells:
        moves, filtered = chain.moves(arithmetic), forward(chain, arithmetic)

        def step(t: Array, future: Vector, cells: Cells) -> tuple[Vector, Cells]:
            continues, matrix = chain.role(t) == CONTINUES, moves.at(t)
            past = _past(chain, arithmetic, filtered, t)
            others, _ = Logarithmic.condition(past, arithmetic.to_log(future))
            onward, _ = arithmetic.condition(future, chain.log_emission(t))
            earlier = arithmetic.predict(onward, matrix.swapaxes(0, 1))
            return jnp.where(continues, earlier, arithmetic.one), put_row(cells, t, others)

        cells = chain.zeros()
        return settle(
            step,
            chain.lanes,
            jnp.full_like(cells[0], arithmetic.one),
            cells,
            arithmetic.agree,
            reverse=True,
        )[1]

    return chain.exactly(run)
