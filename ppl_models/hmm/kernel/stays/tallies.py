"""The expected number of a semi-Markov chain's moves, and of its stays of each length."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from ppl_models.core.arrays import safe_log
from ppl_models.core.layouts import turned
from ppl_models.hmm.kernel.arithmetic import Arithmetic, Logarithmic, Scaled
from ppl_models.hmm.kernel.lanes import BLOCK, CONTINUES, Lanes, shifted
from ppl_models.hmm.kernel.recursions import ChainFactors, origins
from ppl_models.hmm.kernel.stay_lengths import StayCounts
from ppl_models.hmm.kernel.stays.backward import SmoothedStays, backward, exactly
from ppl_models.hmm.kernel.stays.forward import Cells, FilteredStays
from ppl_models.hmm.kernel.stays.past import (
    Chances,
    Window,
    carried_to_the_end,
    lengths_between,
)
from ppl_models.hmm.kernel.terms import row

# The chance of a stay is the product of a factor for its first row, one for each later row, one for
# its last row, and the chance of its length. Steps are split by their place within a block.
type ByPlace = Float[Array, "place state blocks lane"]
type Lasts = Float[Array, "place 2 state blocks lane"]
# By length, the stays that end and those that are censored.
type Tally = Float[Array, "length 2 state"]


def _summed(ar: Arithmetic, firsts: Array, lasts: Array, chances: Array) -> Array:
    """The chances of stays, added up over blocks and lanes."""
    if ar is Scaled:
        return jnp.einsum("fkbl,...kbl->...fk", firsts, lasts) * chances
    terms = firsts + lasts[..., None, :, :, :] + chances[..., None, None]
    return jnp.exp(terms).sum((-2, -1))


def _within_blocks(
    ar: Arithmetic, entered: ByPlace, carried: ByPlace, lasts: Lasts, chances: Chances
) -> Tally:
    """The stays that begin and end in one block."""

    def step(firsts: ByPlace, at: tuple[Array, ...]) -> tuple[ByPlace, Array]:
        is_new, own_entered, own_carried, own_lasts, lengths = at
        firsts = jnp.where(is_new[:, None, None, None], own_entered, ar.times(firsts, own_carried))
        return firsts, _summed(ar, firsts, own_lasts, chances[BLOCK + lengths].swapaxes(0, 1))

    lengths = lengths_between(0)
    by_place = jnp.eye(BLOCK, dtype=bool), entered, carried, lasts, lengths
    stays = lax.scan(step, jnp.full_like(entered, ar.zero), by_place)[1]
    return jnp.zeros_like(chances).at[jnp.maximum(lengths, 0)].add(stays.swapaxes(1, 2))


def _across_blocks(
    ar: Arithmetic,
    factors: tuple[ByPlace, ByPlace, Lasts],
    chances: Chances,
    window: Window,
    lanes: Lanes,
    tally: Tally,
) -> Tally:
    """Add the other stays, whose factors split into those of their first and last blocks."""
    (entered, carried, lasts), blocks = factors, lanes._replace(n_steps=lanes.n_steps // BLOCK)
    whole, firsts = carried_to_the_end(ar, carried, entered)
    lasts = carried_to_the_end(ar, carried[::-1], ar.times(lasts, carried[:, None])[::-1])[1][::-1]

    def further(back: Array, state: tuple[ByPlace, Tally]) -> tuple[ByPlace, Tally]:
        firsts = jnp.moveaxis(shifted(jnp.moveaxis(state[0], 2, 0), blocks), 0, 2)
        firsts = jnp.where((back < window)[:, None, None], firsts, ar.zero)
        lengths = lengths_between(back)
        own = chances[BLOCK + lengths].swapaxes(1, 2)
        if ar is Scaled:
            stays = _summed(ar, firsts, lasts, own)
        else:
            stays = lax.map(lambda place: _summed(ar, firsts, *place), (lasts, own))
        return ar.times(firsts, whole), state[1].at[lengths].add(stays.swapaxes(1, 2))

    return lax.fori_loop(1, window.max(), further, (firsts, tally))[1]


def _count_stays(
    chain: ChainFactors,
    filtered: FilteredStays,
    smoothed: SmoothedStays,
    chances: Chances,
    ar: Arithmetic,
) -> StayCounts:
    """Each row's chance of ending a stay, shared among the lengths that the stay may have."""

    def by_place(logs: Cells) -> ByPlace:
        return turned(ar.from_log(logs).reshape(-1, BLOCK, *logs.shape[1:]), (1, 2, 0, 3))

    ends, censored = (chain.counted_cells(part) for part in (smoothed.ends, smoothed.censored))
    lasts = jnp.stack([by_place(safe_log(ends) - filtered.ending), by_place(safe_log(censored))], 1)
    factors = by_place(filtered.entered), by_place(filtered.carried), lasts
    tally = _within_blocks(ar, *factors, chances)
    tally = _across_blocks(ar, factors, chances, filtered.window, chain.lanes, tally)
    return StayCounts(tally.at[:, 0].add(tally[:, 1]), BLOCK * filtered.window.max())


def _count_moves(chain: ChainFactors, filtered: FilteredStays, smoothed: SmoothedStays) -> Array:
    moves, leaving = chain.moves(Logarithmic), filtered.leaving(chain.lanes)

    def count(t: Array, counts: Array) -> Array:
        arriving = jnp.where(chain.role(t) == CONTINUES, row(smoothed.begins, t), 0)
        pairs = origins(row(leaving, t)[:, None] + moves.at(t)) * chain.counted(t, arriving)
        return moves.tally(counts, t, pairs)

    empty = moves.empty(leaving.shape[-1])
    return moves.finish(lax.fori_loop(0, chain.lanes.n_steps, count, empty))


def smooth_and_count(
    chain: ChainFactors, filtered: FilteredStays
) -> tuple[Cells, Array, StayCounts]:
    """p(state | all rows), and the expected counts of the transition's moves and of the stays."""

    def run(chances: Chances, arithmetic: Arithmetic) -> tuple[SmoothedStays, StayCounts]:
        smoothed = backward(chain, filtered, chances, arithmetic)
        return smoothed, _count_stays(chain, filtered, smoothed, chances, arithmetic)

    smoothed, stays = exactly(chain, filtered, run)
    return smoothed.probability, _count_moves(chain, filtered, smoothed), stays
