"""Smooth a semi-Markov chain, and count its moves and its stays of each length."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from ppl_models.core.arrays import IMPOSSIBLE, safe_log
from ppl_models.core.layouts import once
from ppl_models.hmm.kernel.arithmetic import Arithmetic, Logarithmic, Scaled
from ppl_models.hmm.kernel.lanes import BLOCK, CONTINUES, shifted
from ppl_models.hmm.kernel.recursions import ChainFactors, origins
from ppl_models.hmm.kernel.stay_lengths import StayCounts
from ppl_models.hmm.kernel.stays.forward import Cells, FilteredStays
from ppl_models.hmm.kernel.stays.history import Chances, History, Laps, chances_of
from ppl_models.hmm.kernel.terms import row

# The chance that a stay goes on is a difference of two probabilities, and is noise below this.
_NOISE = 1e-13


class SmoothedStays(NamedTuple):
    """Given all the rows, the chance of each state, and that a stay in it begins or ends here.

    ``censored`` is for a sequence's last row, where no stay is seen to end.
    """

    probability: Cells
    begins: Cells
    ends: Cells
    censored: Cells


type _Sweep = tuple[Laps, Float[Array, "4 state lane"], History, Float[Array, "step 4 state lane"]]


def _backward(
    chain: ChainFactors, filtered: FilteredStays, chances: Chances, arithmetic: Arithmetic
) -> SmoothedStays:
    lanes, moves, zeros = chain.lanes, chain.moves(Logarithmic), chain.zeros()
    last, earlier = lanes.n_steps - 1, shifted(filtered.filtered, lanes)

    def step(state: tuple[Array, History], i: Array) -> tuple[tuple[Array, History], Array]:
        (carried, ending, censored, going_on), history = state
        t, history = last - i, history.written(i, carried, ending, censored)
        ahead = once(Logarithmic.plus(*history.log_sums(i, chances, filtered.window)))
        begins = jnp.exp(row(filtered.entered, t) + ahead)
        ends, censored = jnp.exp(ending + row(filtered.ending, t)), jnp.exp(censored)
        probability = going_on + ends + censored

        before, continues = row(earlier, t), chain.role(t) == CONTINUES
        onward = Logarithmic.predict(ahead - row(filtered.predicted, t), moves.at(t).swapaxes(0, 1))
        message = [
            row(filtered.carried, t),
            jnp.where(continues, before + onward, IMPOSSIBLE),
            jnp.where(continues, IMPOSSIBLE, before),
            jnp.where(continues & (probability - begins > _NOISE), probability - begins, 0),
        ]
        return (jnp.stack(message), history), jnp.stack([probability, begins, ends, censored])

    def advance(sweep: _Sweep) -> _Sweep:
        laps, message, history, cells = sweep
        first = laps.first_step(lanes)
        message = jnp.where(laps.begins_again(lanes), jnp.roll(message, -1, -1), message)
        (message, history), new = lax.scan(step, (message, history), first + jnp.arange(BLOCK))
        new, place = new[::-1], lanes.n_steps - first - BLOCK
        old, cells = once((lax.dynamic_slice_in_dim(cells, place, BLOCK), cells))
        cells = lax.dynamic_update_slice_in_dim(cells, new, place, 0)
        return laps.after(old, new, 1.0, lanes), message, history, cells

    never = zeros[0] + IMPOSSIBLE
    start = (
        Laps.start(),
        jnp.stack([never, never, row(filtered.filtered, last), zeros[0]]),
        History.empty(zeros[0], lanes, arithmetic, reverse=True),
        jnp.zeros((len(zeros), 4, *zeros.shape[1:]), zeros.dtype),
    )
    cells = lax.while_loop(lambda sweep: ~sweep[0].is_over(filtered.window, lanes), advance, start)
    smoothed = SmoothedStays(*jnp.unstack(cells[-1], axis=1))
    is_possible = filtered.filtered > IMPOSSIBLE / 2
    return smoothed._replace(probability=jnp.where(is_possible, smoothed.probability, 0))


def _count_stays(
    chain: ChainFactors,
    filtered: FilteredStays,
    smoothed: SmoothedStays,
    chances: Chances,
    arithmetic: Arithmetic,
) -> StayCounts:
    """Each row's chance of ending a stay, shared among the lengths that the stay may have."""
    ar, lanes, longest = arithmetic, chain.lanes, BLOCK * filtered.window
    ends, censored = (chain.counted_cells(part) for part in (smoothed.ends, smoothed.censored))
    sources = ar.from_log(jnp.stack([safe_log(ends) - filtered.ending, safe_log(censored)]))
    carried, sources = once((ar.from_log(filtered.carried), sources))

    def count(length: Array, state: tuple[Cells, Array]) -> tuple[Cells, Array]:
        so_old, counts = state
        terms = ar.times(ar.times(so_old, sources), chances[BLOCK + length][:, None, :, None])
        ended, cut_short = (terms if ar is Scaled else jnp.exp(terms)).sum(1).sum(-1)
        counts = counts.at[length].set(jnp.stack([ended + cut_short, cut_short]))
        older = ar.times(shifted(so_old, lanes), carried)
        return jnp.where((length < longest)[:, None], older, ar.zero), counts

    start = ar.from_log(filtered.entered), jnp.zeros_like(chances)
    return StayCounts(lax.fori_loop(1, longest.max() + 1, count, start)[1], longest.max())


def _count_moves(chain: ChainFactors, filtered: FilteredStays, smoothed: SmoothedStays) -> Array:
    moves, leaving = chain.moves(Logarithmic), filtered.leaving(chain.lanes)

    def count(t: Array, counts: Array) -> Array:
        arriving = jnp.where(chain.role(t) == CONTINUES, row(smoothed.begins, t), 0)
        pairs = origins(row(leaving, t)[:, None] + moves.at(t)) * chain.counted(t, arriving)
        return moves.tally(counts, t, pairs)

    empty = moves.empty(leaving.shape[-1])
    return moves.finish(lax.fori_loop(0, chain.lanes.n_steps, count, empty))


def _exactly[Out](
    chain: ChainFactors, filtered: FilteredStays, run: Callable[[Chances, Arithmetic], Out]
) -> Out:
    """Call ``run`` in the arithmetic that the forward pass could use."""

    def under(arithmetic: Arithmetic) -> Out:
        assert chain.stays is not None
        longest = BLOCK * filtered.window.max()
        chances = chances_of(chain.stays, longest, chain.lanes, arithmetic, strictly=False)
        return run(chances, arithmetic)

    return lax.cond(filtered.is_scalable, lambda: under(Scaled), lambda: under(Logarithmic))


def smooth(chain: ChainFactors, filtered: FilteredStays) -> Cells:
    """p(state | all rows)."""
    return _exactly(chain, filtered, functools.partial(_backward, chain, filtered)).probability


def smooth_and_count(
    chain: ChainFactors, filtered: FilteredStays
) -> tuple[Cells, Array, StayCounts]:
    """`smooth`, with the expected counts of ``chain.transition``'s moves and of the stays."""

    def run(chances: Chances, arithmetic: Arithmetic) -> tuple[SmoothedStays, StayCounts]:
        smoothed = _backward(chain, filtered, chances, arithmetic)
        return smoothed, _count_stays(chain, filtered, smoothed, chances, arithmetic)

    smoothed, stays = _exactly(chain, filtered, run)
    return smoothed.probability, _count_moves(chain, filtered, smoothed), stays
