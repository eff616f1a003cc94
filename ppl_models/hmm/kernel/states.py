"""What the recursions say about the hidden states, cell by cell."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from ppl_models.core.arrays import safe_log
from ppl_models.hmm.kernel import arithmetic as ar
from ppl_models.hmm.kernel import stays
from ppl_models.hmm.kernel.arithmetic import Arithmetic, Logarithmic, MaxSum, Scaled, Vector
from ppl_models.hmm.kernel.lanes import CONTINUES, Places, follow, settle
from ppl_models.hmm.kernel.memory import Memory
from ppl_models.hmm.kernel.recursions import (
    ChainFactors,
    Filtered,
    LaneEnds,
    backward,
    forward,
    lane_ends,
)
from ppl_models.hmm.kernel.terms import put_row, row

type Cells = Float[Array, "step state lane"]
type Path = Int[Array, "step lane"]


class Beliefs(NamedTuple):
    """A query's answer in each of the ``cells``, and the ``evidence`` log p(row | earlier rows).

    The evidence is -inf for impossible data. A stretch also has its `lane_ends`.
    """

    cells: Array
    evidence: Float[Array, "step lane"]
    ends: LaneEnds | None = None


def evidence(chain: ChainFactors) -> Float[Array, "step lane"]:
    """Return log p(row | earlier rows) for each cell."""
    if chain.stays is not None:
        return stays.filter_stays(chain).evidence
    return log_likelihoods(chain, by_row=True).evidence


def log_likelihoods(chain: ChainFactors, *, by_row: bool) -> Beliefs:
    """A Markov chain's `evidence` as `Beliefs`. Unless ``by_row``, it is summed along each lane."""

    def run(arithmetic: Arithmetic) -> Beliefs:
        filtered = forward(chain, arithmetic, by_row=by_row)
        found = filtered.log_likelihood
        return Beliefs(found, found, lane_ends(chain, arithmetic, filtered))

    return chain.exactly(run)


def probabilities(chain: ChainFactors, kind: str) -> Beliefs:
    """Each state's probability: ``"predicted"``, ``"filtered"`` or ``"smoothed"``."""
    beliefs = _of_histories(chain, kind)
    return beliefs._replace(cells=chain.memory.gathered(beliefs.cells, chain.memory.n_states))


def given_earlier_rows(chain: ChainFactors) -> Cells:
    """log p(history | the rows before). The first emission must be the initial probabilities."""
    return safe_log(_of_histories(chain, "predicted").cells)


def _of_histories(chain: ChainFactors, kind: str) -> Beliefs:
    steps = jnp.arange(len(chain.lanes.role))
    if chain.stays is not None:
        passed = stays.filter_stays(chain)
        if kind == "smoothed":
            return Beliefs(stays.smooth(chain, passed), passed.evidence)
        starts = jax.vmap(chain.emissions[0].at)(steps)
        logs = passed.filtered if kind == "filtered" else passed.predicted + starts
        return Beliefs(jnp.exp(logs), passed.evidence)

    def run(arithmetic: Arithmetic) -> Beliefs:
        filtered = forward(chain, arithmetic, by_row=True)
        if kind == "smoothed":
            cells = backward(chain, arithmetic, filtered)[0]
        elif kind == "filtered":
            cells = jax.vmap(arithmetic.to_probability)(filtered.messages)
        else:
            cells = jnp.exp(jax.vmap(functools.partial(_past, chain, arithmetic, filtered))(steps))
        ends = lane_ends(chain, arithmetic, filtered, cells if kind == "smoothed" else None)
        return Beliefs(cells, filtered.log_likelihood, ends)

    return chain.exactly(run)


def best_path(chain: ChainFactors) -> tuple[Beliefs, Cells]:
    """Viterbi's path, and its trellis relative to the running sum of the evidence."""
    if chain.stays is not None:
        passed = stays.forward(chain, MaxSum)
        return Beliefs(stays.trace_back(chain, passed, None), passed.evidence), passed.filtered
    filtered = forward(chain, MaxSum, by_row=True)
    histories = _trace_back(chain, MaxSum, filtered, None)
    # Two stretches must agree on the whole history at a seam, since it decides the earlier rows.
    ends, path = lane_ends(chain, MaxSum, filtered, histories), histories // chain.memory.n_pasts
    return Beliefs(path, filtered.log_likelihood, ends), filtered.messages


def draw_path(chain: ChainFactors, key: Array) -> Beliefs:
    """A path from the posterior: filter forwards, sample backwards."""
    noise = jax.random.gumbel(key, chain.zeros().shape, chain.zeros().dtype)
    if chain.stays is not None:
        uniform = jax.random.uniform(jax.random.fold_in(key, 1), noise[:, 0].shape, noise.dtype)
        passed = stays.filter_stays(chain)
        return Beliefs(stays.trace_back(chain, passed, (noise, uniform)), passed.evidence)

    def run(arithmetic: Arithmetic) -> Beliefs:
        filtered = forward(chain, arithmetic, by_row=True)
        path = _trace_back(chain, arithmetic, filtered, noise) // chain.memory.n_pasts
        return Beliefs(path, filtered.log_likelihood)

    return chain.exactly(run)


def _trace_back(
    chain: ChainFactors, arithmetic: Arithmetic, filtered: Filtered, noise: Cells | None
) -> Path:
    """Return each cell's history on the best path, or with Gumbel ``noise`` on a random one.

    With that noise on the scores, taking the largest is drawing in proportion to them.
    """
    moves, last = chain.moves(Logarithmic), jnp.asarray(chain.lanes.n_steps) - 1

    def jitter(t: Array) -> Vector | float:
        # Step -1 of a lane is the last step of the lane before.
        if noise is None:
            return 0.0
        return jnp.where(t < 0, jnp.roll(row(noise, last), 1, -1), row(noise, jnp.maximum(t, 0)))

    def back(t: Array, history: Array) -> Array:
        before = arithmetic.to_log(filtered.before(t)) + jitter(t - 1)
        return _step_back(chain.memory, history, chain.role(t) == CONTINUES, before, moves.at(t))

    def step(t: Array, history: Array, path: Path) -> tuple[Array, Path]:
        return back(t, history), put_row(path, t, history)

    scores, lanes = arithmetic.to_log(filtered.last(chain.lanes)) + jitter(last), chain.lanes
    if filtered.future is None:
        ends = ar.largest(scores)
    elif noise is None:
        # Where paths tie, two lanes may choose different ones, which `settle` puts right.
        ends, lanes = ar.largest(scores + filtered.future), lanes.without_run_up()
    else:
        ends = follow(back, lanes, ar.largest(scores), len(scores), reverse=True)
        lanes = lanes.without_run_up()
    path = jnp.zeros(lanes.role.shape, jnp.int32)
    return settle(step, lanes, ends, path, jnp.equal, reverse=True)[1]


def _step_back(
    memory: Memory, history: Array, continues: Array, scores: Vector, log_matrix: ar.Matrix
) -> Int[Array, " lane"]:
    """The history at the row before with the highest score, the move from it included."""
    before, moves = memory.origins_of(history, scores, log_matrix)
    if not memory.order:
        return ar.largest(before + jnp.where(continues, moves, 0))
    origin = memory.origin(ar.largest(before + moves), history)
    return jnp.where(continues, origin, ar.largest(scores))


def draw_last_rows(
    chain: ChainFactors, cells: Places, keys: Array
) -> tuple[Beliefs, Int[Array, "path row sequence"]]:
    """At the ``cells`` of some sequences' last rows: the filtered states, and histories drawn.

    Unlike `draw_path`, a further path costs nothing for the earlier rows.
    """
    (step, lane), memory = cells, chain.memory
    if chain.stays is not None:
        passed = stays.filter_stays(chain)
        filtered, log_likelihood = jnp.exp(passed.filtered[step, :, lane].mT), passed.evidence
        paths = stays.draw_last_rows(chain, passed, cells, keys)
    else:
        every, log_likelihood, _ = _of_histories(chain, "filtered")
        filtered, into = every[step, :, lane].mT, chain.log_moves_into(cells)

        def back(history: Array, at: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            before, moves = memory.origins_of(history, safe_log(at[0]), at[1])
            earlier = memory.origin(pick(jax.nn.softmax(before + moves, 0), at[2]), history)
            return earlier, earlier

        def path(key: Array) -> Array:
            uniform = jax.random.uniform(key, step.shape, filtered.dtype)
            last, rows = pick(filtered[-1], uniform[-1]), (filtered[:-1], into[1:], uniform[:-1])
            return jnp.concatenate([lax.scan(back, last, rows, reverse=True)[1], last[None]])

        paths = jax.vmap(path)(keys)
    return Beliefs(memory.gathered(filtered, memory.n_states).mT, log_likelihood), paths


def pick(chances: Vector, uniform: Float[Array, " lane"]) -> Int[Array, " lane"]:
    """A state drawn in proportion to its chance."""
    cumulative = jnp.cumsum(chances, 0)
    return (cumulative[:-1] <= uniform * cumulative[-1]).sum(0, dtype=jnp.int32)


def prior_path(chain: ChainFactors, key: Array) -> Path:
    """A path from the chain alone. Its only emission must be the initial probabilities."""
    if chain.stays is not None:
        return draw_path(chain, key).cells
    moves = chain.moves(Scaled)
    uniform = jax.random.uniform(key, chain.lanes.role.shape, moves.values.dtype)

    def onward(t: Array, state: Array) -> Array:
        chances = jnp.where(
            chain.role(t) == CONTINUES,
            ar.chosen(moves.at(t), state),
            jnp.exp(chain.log_emission(t)),
        )
        return pick(chances, row(uniform, t))

    def step(t: Array, state: Array, path: Path) -> tuple[Array, Path]:
        state = onward(t, state)
        return state, put_row(path, t, state)

    path = jnp.zeros(uniform.shape, jnp.int32)
    if chain.is_joined:
        entering = follow(onward, chain.lanes, path[0], chain.memory.size)
        return settle(step, chain.lanes, entering, path, None)[1]
    return settle(step, chain.lanes, path[0], path, jnp.equal)[1]


def _past(chain: ChainFactors, arithmetic: Arithmetic, filtered: Filtered, t: Array) -> Vector:
    predicted = chain.predict(arithmetic, filtered.before(t), chain.moves(arithmetic).at(t))
    start = chain.memory.repeated(chain.emissions[0].at(t)) + chain.memory.log_start
    return jnp.where(chain.role(t) == CONTINUES, arithmetic.to_log(predicted), start)


def given_other_rows(chain: ChainFactors) -> Cells:
    """log p(state | every other row), for a Markov chain with no memory.

    The first emission must be the initial probabilities.
    """
    assert chain.stays is None and not chain.order

    def run(arithmetic: Arithmetic) -> Cells:
        moves, filtered = chain.moves(arithmetic), forward(chain, arithmetic)

        def step(t: Array, future: Vector, cells: Cells) -> tuple[Vector, Cells]:
            continues, matrix = chain.role(t) == CONTINUES, moves.at(t)
            past = _past(chain, arithmetic, filtered, t)
            others, _ = Logarithmic.condition(past, arithmetic.to_log(future))
            onward, _ = arithmetic.condition(future, chain.log_emission(t))
            earlier = arithmetic.predict(onward, matrix.swapaxes(0, 1))
            return jnp.where(continues, earlier, arithmetic.one), put_row(cells, t, others)

        def agree(a: Vector, b: Vector, within: float) -> Array:
            # Only the ratios within a message matter.
            flat = jnp.zeros_like(a)
            a, b = (arithmetic.condition(message, flat)[0] for message in (a, b))
            return arithmetic.agree(a, b, within)

        cells = chain.zeros()
        future = jnp.zeros_like(cells[0]) if filtered.future is None else filtered.future
        guess = arithmetic.from_log(future)
        return chain.settle(step, guess, cells, agree, reverse=True)[1]

    return chain.exactly(run)
