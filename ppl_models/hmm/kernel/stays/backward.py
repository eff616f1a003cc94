"""Smooth a semi-Markov chain."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from ppl_models.core.arrays import IMPOSSIBLE
from ppl_models.core.layouts import once
from ppl_models.hmm.kernel.arithmetic import Arithmetic, Logarithmic, Scaled
from ppl_models.hmm.kernel.lanes import BLOCK, CONTINUES, shifted
from ppl_models.hmm.kernel.recursions import ChainFactors
from ppl_models.hmm.kernel.stays.forward import Cells, FilteredStays
from ppl_models.hmm.kernel.stays.past import Chances, Laps, PastBlocks, Pending, chances_of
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


type _Sweep = tuple[Laps, Float[Array, "4 state lane"], PastBlocks, SmoothedStays]


def backward(
    chain: ChainFactors, filtered: FilteredStays, chances: Chances, arithmetic: Arithmetic
) -> SmoothedStays:
    """Run the backward pass, a block of steps at a time, from the results of the forward one."""
    lanes, moves, zeros = chain.lanes, chain.moves(Logarithmic), chain.zeros()
    last, earlier = lanes.n_steps - 1, shifted(filtered.filtered, lanes)

    def step(first: Array, state: tuple[Array, Pending], i: Array) -> tuple[Any, Any]:
        ((carried, ending, censored, going_on), pending), t = state, last - first - i
        factors = arithmetic.from_log(carried), arithmetic.from_log(jnp.stack([ending, censored]))
        pending = pending.after(i, *once(factors), chances, arithmetic)
        ahead = once(arithmetic.to_finite_log(arithmetic.plus(*row(pending.sums, i))))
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
        smoothed = SmoothedStays(probability, begins, ends, censored)
        return (jnp.stack(message), pending), (smoothed, factors)

    def advance(sweep: _Sweep) -> _Sweep:
        laps, message, past, cells = sweep
        first = laps.first_step(lanes)
        message = jnp.where(laps.begins_again(lanes), jnp.roll(message, -1, -1), message)
        pending = past.before(first // BLOCK, chances, filtered.window)[0]
        steps = functools.partial(step, first)
        (message, _), (new, factors) = lax.scan(steps, (message, pending), jnp.arange(BLOCK))
        new = SmoothedStays(*(part[::-1] for part in new))
        laps, cells = laps.storing(new, cells, lanes.n_steps - first - BLOCK, lanes)
        return laps, message, past.with_block(first // BLOCK, *factors), cells

    never = zeros[0] + IMPOSSIBLE
    start = (
        Laps.start(),
        jnp.stack([never, never, row(filtered.filtered, last), zeros[0]]),
        PastBlocks.empty(zeros[0], lanes, arithmetic, reverse=True),
        SmoothedStays(*[zeros] * 4),
    )
    *_, smoothed = lax.while_loop(lambda at: ~at[0].is_over(filtered.window, lanes), advance, start)
    is_possible = filtered.filtered > IMPOSSIBLE / 2
    return smoothed._replace(probability=jnp.where(is_possible, smoothed.probability, 0))


def exactly[Out](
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
    return exactly(chain, filtered, functools.partial(backward, chain, filtered)).probability
