"""Filter a semi-Markov chain."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from ppl_models.core.arrays import IMPOSSIBLE
from ppl_models.core.layouts import once
from ppl_models.hmm.kernel.arithmetic import Arithmetic, Logarithmic, MaxSum, Scaled
from ppl_models.hmm.kernel.lanes import BLOCK, CONTINUES, Lanes, shifted
from ppl_models.hmm.kernel.recursions import ChainFactors
from ppl_models.hmm.kernel.stays.past import (
    Chances,
    Laps,
    PastBlocks,
    Pending,
    Window,
    chances_of,
    table_size,
)

type Cells = Float[Array, "step state lane"]

# Scaled sums lose at most 1e-308 over the square of the least likely length in a window.
_LEAST_SCALABLE = math.log(1e-140)
_FIRST_LENGTHS = 16 * BLOCK


class FilteredStays(NamedTuple):
    """The forward pass, in logarithms.

    Attributes
    ----------
    predicted, filtered
        Each state's probability given the earlier rows, and given the present one too.
    ending
        The chance that a state's stay ends with this row, given that the chain is in it.
    entered, carried
        The factors of a stay's probability, defined in this package's docstring.
    window
        For each state, the most blocks that any of its sums had to look back over.
    """

    predicted: Cells
    filtered: Cells
    ending: Cells
    entered: Cells
    carried: Cells
    evidence: Float[Array, "step lane"]
    window: Window
    is_scalable: Bool[Array, ""]

    def leaving(self, lanes: Lanes) -> Cells:
        """The probability of each state at the row before, and of its stay ending there."""
        return shifted(self.filtered + self.ending, lanes)


class _Sweep(NamedTuple):
    """``message`` is the latest row's filtered probabilities, and their chances to end or go on.

    ``cells`` are the first six fields of `FilteredStays`.
    """

    laps: Laps
    message: Float[Array, "3 state lane"]
    past: PastBlocks
    cells: tuple[Array, ...]
    window: Window
    widest: Window
    is_scalable: Bool[Array, ""]


def _advance(chain: ChainFactors, chances: Chances, sweep: _Sweep) -> _Sweep:
    """One block of steps."""
    arithmetic, lanes, window = sweep.past.arithmetic, chain.lanes, sweep.window
    logs = MaxSum if arithmetic is MaxSum else Logarithmic
    moves, first = chain.moves(Logarithmic), sweep.laps.first_step(lanes)

    def step(state: tuple[Array, Pending], i: Array) -> tuple[tuple[Array, Pending], Any]:
        ((before, ending, going_on), pending), t = state, first + i
        entering = once(logs.predict(before + ending, moves.at(t)))
        predicted = once(logs.plus(entering, before + going_on))
        continues = chain.role(t) == CONTINUES
        is_reached = continues & (predicted > IMPOSSIBLE / 2)
        entered = jnp.where(is_reached, entering - predicted, 0)
        carried = jnp.where(is_reached, before - predicted, IMPOSSIBLE)
        predicted = jnp.where(continues, predicted, 0)
        filtered, evidence = logs.condition(predicted, chain.log_emission(t))
        factors = once((arithmetic.from_log(carried), arithmetic.from_log(entered)[None]))
        pending = pending.after(i, *factors, chances, arithmetic)
        message = jnp.concatenate([filtered[None], pending.log_sums(i, arithmetic)])
        stored = predicted, filtered, message[1], entered, carried, evidence[None]
        return (message, pending), (tuple(map(Logarithmic.from_log, stored)), factors)

    message = jnp.where(
        sweep.laps.begins_again(lanes), jnp.roll(sweep.message, 1, -1), sweep.message
    )
    pending, needed = sweep.past.before(first // BLOCK, chances, window)
    (message, _), (new, factors) = lax.scan(step, (message, pending), jnp.arange(BLOCK))
    laps, cells = sweep.laps.storing(new, sweep.cells, first, lanes)
    return _Sweep(
        laps,
        message,
        sweep.past.with_block(first // BLOCK, *factors),
        cells,
        jnp.minimum(needed, table_size(lanes) // BLOCK - 3),
        jnp.maximum(sweep.widest, window),
        sweep.is_scalable & _scalable(chances, window, arithmetic),
    )


def _scalable(chances: Chances, window: Window, arithmetic: Arithmetic) -> Bool[Array, ""]:
    """Whether scaled sums are exact. Lengths are unimodal, so the window's ends decide."""
    ends = chances[BLOCK + 1, 0], chances[BLOCK + BLOCK * window, 0, jnp.arange(len(window))]
    return arithmetic.to_log(jnp.stack(ends)).min() > _LEAST_SCALABLE


def forward(chain: ChainFactors, arithmetic: Arithmetic) -> FilteredStays:
    """Filter every lane. A `Scaled` pass gives up as soon as it is not ``is_scalable``."""
    lanes, lengths, zeros = chain.lanes, chain.stays, chain.zeros()
    assert lengths is not None

    def goes_on(sweep: _Sweep) -> Bool[Array, ""]:
        is_exact = sweep.is_scalable | (arithmetic is not Scaled)
        return is_exact & ~sweep.laps.is_over(sweep.window, lanes)

    def while_lengths_last(sweep: _Sweep) -> _Sweep:
        longest = jnp.maximum(4 * BLOCK * sweep.window.max(), _FIRST_LENGTHS)
        longest = jnp.minimum(longest, table_size(lanes) - 2 * BLOCK)
        chances = chances_of(lengths, longest, lanes, arithmetic, strictly=True)
        return lax.while_loop(
            lambda sweep: goes_on(sweep) & (BLOCK * sweep.window.max() <= longest),
            lambda sweep: _advance(chain, chances, sweep),
            sweep,
        )

    window = jnp.ones(zeros.shape[1], int)
    start = _Sweep(
        Laps.start(),
        jnp.stack([zeros[0], zeros[0], zeros[0] + IMPOSSIBLE]),
        PastBlocks.empty(zeros[0], lanes, arithmetic, reverse=False),
        (*[zeros] * 5, zeros[:, :1]),
        window,
        window,
        jnp.asarray(True),
    )
    end = lax.while_loop(goes_on, while_lengths_last, start)
    *cells, evidence = end.cells
    evidence = chain.counted_cells(evidence[:, 0])
    evidence = jnp.where(evidence < IMPOSSIBLE * 1e-10, -jnp.inf, evidence)
    return FilteredStays(*cells, evidence, end.widest, end.is_scalable)  # type: ignore[call-arg]


def filter_stays(chain: ChainFactors) -> FilteredStays:
    """`forward`, in the fastest arithmetic that is exact for this chain."""
    scaled = forward(chain, Scaled)
    return lax.cond(
        scaled.is_scalable,
        lambda: scaled,
        lambda: forward(chain, Logarithmic)._replace(is_scalable=scaled.is_scalable),
    )
