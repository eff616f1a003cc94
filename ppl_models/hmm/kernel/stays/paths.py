"""The best path of a semi-Markov chain, or one drawn from its posterior, traced backwards."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from ppl_models.core.arrays import IMPOSSIBLE
from ppl_models.hmm.kernel.arithmetic import Logarithmic, Matrix, Vector, largest
from ppl_models.hmm.kernel.lanes import BLOCK, CONTINUES, Places, settle, shifted
from ppl_models.hmm.kernel.recursions import ChainFactors
from ppl_models.hmm.kernel.stays.forward import Cells, FilteredStays
from ppl_models.hmm.kernel.stays.past import Chances, chances_of
from ppl_models.hmm.kernel.terms import put_row, row

# The best length of a stay is the one whose log share of the best is 0, to within this.
_TIE = 1e-7


class Stay(NamedTuple):
    """A stay that is being followed back from its last row.

    Attributes
    ----------
    length
        Its rows so far, the present one included.
    scale
        With ``entered`` and the chance of this length, the log chance that it began at this row.
    left
        A uniform number, less the chances of the rows passed. It is NaN for the best path.
    """

    state: Int[Array, " lane"]
    length: Int[Array, " lane"]
    is_censored: Int[Array, " lane"]
    scale: Float[Array, " lane"]
    left: Float[Array, " lane"]

    @classmethod
    def ending(cls, scores: Vector, ending: Vector, is_censored: Array, uniform: Array) -> "Stay":
        """A stay in the state with the highest score."""
        state = largest(scores)
        scale = jnp.where(is_censored, 0, -_own(ending, state))
        is_censored = jnp.broadcast_to(is_censored, state.shape).astype(state.dtype)
        return cls(state, jnp.ones_like(state), is_censored, scale, uniform)


class Row(NamedTuple):
    """What tracing back reads at one row. ``earlier`` and ``ending`` belong to the row before.

    ``earlier`` holds its filtered log-probabilities, with Gumbel noise if the path is drawn.
    """

    continues: Bool[Array, " lane"]
    entered: Vector
    carried: Vector
    moves: Matrix
    earlier: Vector
    ending: Vector


def _own(by_state: Vector, state: Int[Array, " lane"]) -> Float[Array, " lane"]:
    return jnp.take_along_axis(by_state, state[None], 0, mode="promise_in_bounds")[0]


def log_chances(chain: ChainFactors, filtered: FilteredStays) -> Chances:
    """Return the log probabilities of the lengths, up to the longest that filtering needed."""
    assert chain.stays is not None
    longest = BLOCK * filtered.window.max()
    return chances_of(chain.stays, longest, chain.lanes, Logarithmic, strictly=False)


def step_back(stay: Stay, at: Row, chances: Chances, uniform: Array) -> Stay:
    """The stay that holds the row before: this one, or another if this one began here."""
    state = stay.state
    chance = _own(at.entered, state) + stay.scale
    chance += chances[BLOCK + stay.length, stay.is_censored, state]
    left, carried = stay.left - jnp.exp(chance), _own(at.carried, state)
    begins = jnp.where(jnp.isnan(left), chance > -_TIE, left <= 0) | (carried < IMPOSSIBLE / 2)
    moves = jnp.take_along_axis(at.moves, state[None, None], 1, mode="promise_in_bounds")[:, 0]
    scores = at.earlier + jnp.where(at.continues, at.ending + moves, 0)
    other = Stay.ending(scores, at.ending, ~at.continues, uniform)
    same = stay._replace(length=stay.length + 1, scale=stay.scale + carried, left=left)
    return Stay(*(jnp.where(begins, *parts) for parts in zip(other, same, strict=True)))


def trace_back(
    chain: ChainFactors,
    filtered: FilteredStays,
    noise: tuple[Cells, Float[Array, "step lane"]] | None,
) -> Int[Array, "step lane"]:
    """With Gumbel and uniform ``noise`` the path is drawn; without, ``filtered`` is `MaxSum`'s."""
    lanes, moves, chances = chain.lanes, chain.moves(Logarithmic), log_chances(chain, filtered)
    gumbel, uniform = noise or (chain.zeros(), chain.zeros()[:, 0] + jnp.nan)
    scores = filtered.filtered + gumbel
    earlier, ending, drawn = (shifted(part, lanes) for part in (scores, filtered.ending, uniform))

    # Messages between lanes are single arrays.
    def packed(stay: Stay) -> Array:
        return jnp.stack([part.astype(uniform.dtype) for part in stay])

    def step(t: Array, message: Array, path: Array) -> tuple[Array, Array]:
        stay = Stay(*lax.convert_element_type(message[:3], jnp.int32), *message[3:])
        at = Row(
            chain.role(t) == CONTINUES,
            row(filtered.entered, t),
            row(filtered.carried, t),
            moves.at(t),
            row(earlier, t),
            row(ending, t),
        )
        before = step_back(stay, at, chances, row(drawn, t))
        return packed(before), put_row(path, t, stay.state)

    last = (row(part, lanes.n_steps - 1) for part in (scores, filtered.ending))
    guess = Stay.ending(*last, jnp.asarray(True), row(uniform, lanes.n_steps - 1))  # type: ignore[call-arg]
    path = jnp.zeros(lanes.role.shape, jnp.int32)
    return settle(
        step, lanes, packed(guess), path, lambda a, b: ~(jnp.abs(a - b) > 0), reverse=True
    )[1]


def draw_last_rows(
    chain: ChainFactors, filtered: FilteredStays, cells: Places, keys: Array
) -> Int[Array, "path row sequence"]:
    """For each key, states drawn from their posterior at the cells of some sequences' last rows."""
    (step, lane), chances, into = cells, log_chances(chain, filtered), chain.log_moves_into(cells)
    entered, carried, logs, ending = (
        part[step, :, lane].mT
        for part in (filtered.entered, filtered.carried, filtered.filtered, filtered.ending)
    )

    def back(stay: Stay, at: tuple[Row, Array]) -> tuple[Stay, Array]:
        before = step_back(stay, at[0], chances, at[1])
        return before, before.state

    def path(key: Array) -> Int[Array, "row sequence"]:
        gumbel_key, uniform_key = jax.random.split(key)
        scores = logs + jax.random.gumbel(gumbel_key, logs.shape, logs.dtype)
        uniform = jax.random.uniform(uniform_key, step.shape, logs.dtype)
        rows = Row(step[1:] >= 0, entered[1:], carried[1:], into[1:], scores[:-1], ending[:-1])
        last = Stay.ending(scores[-1], ending[-1], jnp.asarray(True), uniform[-1])
        earlier = lax.scan(back, last, (rows, uniform[:-1]), reverse=True)[1]
        return jnp.concatenate([earlier, last.state[None]])

    return jax.vmap(path)(keys)
