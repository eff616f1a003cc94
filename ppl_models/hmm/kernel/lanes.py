"""How rows are laid out for the recursions, and how messages cross from lane to lane.

All sequences are joined end to end and the stream is cut into equal lanes, so that one step of a
recursion advances every lane at once whatever the sequence lengths. Arrays are ``[step, ...,
lane]``.

A sequence that straddles a cut needs the message that leaves one lane before the next can start.
Hidden Markov chains forget their past, so `settle` guesses each message from a short run-up, sweeps
all lanes, and checks the guesses against what really left. It repeats until they agree, which takes
one sweep when the chain forgets within the run-up. For a chain that never does it would take one
per lane, so `joins` works the messages out instead.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Int, Shaped
from numpy.typing import DTypeLike, NDArray

from ppl_models.core.arrays import bucket, padded
from ppl_models.execution import hardware
from ppl_models.execution.stacks import aligned

CONTINUES, STARTS, PADDING = 0, 1, 2
_RUN_UP = 64
# A semi-Markov chain advances by this many steps at a time.
BLOCK = 16

# The step and the lane of some rows of each sequence.
type Places = tuple[Int[Array, "row sequence"], Int[Array, "row sequence"]]


@jax.tree_util.register_static
@dataclass(frozen=True)
class FixedLoops:
    """Loops run over the whole grid, with this many ``steps`` written out in each pass.

    An accelerator waits for the host at every test of a loop whose length is data.
    """

    steps: int = 8


class Lanes(NamedTuple):
    """The role of every cell of the grid. The counts are data, so new ones compile nothing.

    Where the grid is a stretch of a longer one, only its ``own`` lanes count towards any total.
    """

    role: Int[Array | np.ndarray, "step lane"]
    n_steps: Int[Array | np.ndarray, ""]
    run_up: Int[Array | np.ndarray, ""]
    unrolled: FixedLoops | None = None
    own: Bool[Array | np.ndarray, " lane"] | None = None

    def without_run_up(self) -> "Lanes":
        """For messages whose guesses need no improving."""
        return self._replace(run_up=np.asarray(0))


class Grid(NamedTuple):
    """Host-side map between the stream of rows and the ``[capacity, n_lanes]`` grid."""

    n_rows: int
    n_steps: int
    n_lanes: int
    capacity: int

    def cells_of(self, rows: NDArray[np.integer]) -> tuple[NDArray, NDArray]:
        """The step and the lane of each of these rows."""
        return rows % self.n_steps, rows // self.n_steps

    def empty(self, dtype: DTypeLike, *lead: int) -> NDArray:
        """Room for ``[*lead, step, lane]`` values, which JAX reads without making a copy."""
        return aligned((*lead, self.capacity, self.n_lanes), dtype)

    def to_cells(self, rows: NDArray, fill: float) -> NDArray:
        """Lay ``[..., row]`` values out as ``[..., step, lane]``."""
        lead, (whole, rest) = rows.shape[:-1], divmod(self.n_rows, self.n_steps)
        cells = self.empty(rows.dtype, *lead)
        cells[..., self.n_steps :, :] = cells[..., : self.n_steps, whole:] = fill
        cells[..., : self.n_steps, :whole] = (
            rows[..., : whole * self.n_steps].reshape(*lead, whole, self.n_steps).mT
        )
        if rest:
            cells[..., :rest, whole] = rows[..., -rest:]
        return cells

    def to_rows(self, cells: NDArray) -> NDArray:
        """Read ``[step, ..., lane]`` values back as ``[row, ...]``."""
        by_lane = np.moveaxis(np.asarray(cells)[: self.n_steps], -1, 0)
        return by_lane.reshape(len(by_lane) * self.n_steps, *by_lane.shape[2:])[: self.n_rows]

    def read_lanes(self, lanes: NDArray, rows: NDArray) -> None:
        """Copy ``[..., lane, step]`` values into ``[..., row]``, as far as those go."""
        whole, rest = divmod(rows.shape[-1], self.n_steps)
        by_lane = rows[..., : whole * self.n_steps].reshape(*rows.shape[:-1], whole, self.n_steps)
        by_lane[:] = lanes[..., :whole, : self.n_steps]
        if rest:
            rows[..., -rest:] = lanes[..., whole, :rest]


def plan(
    lengths: NDArray[np.integer],
    *,
    may_cut: bool = True,
    has_stays: bool = False,
    at_least: int = 0,
) -> tuple[Grid, Lanes]:
    """Choose the grid for sequences of these lengths, from a few shapes so that few compile.

    With ``may_cut=False`` no sequence spans more than a few lanes, which bounds the sweeps for
    chains that neither forget nor are joined. One that ``has_stays`` forgets slowly, and gets
    longer lanes of whole blocks. Plans with the same ``at_least`` rows, and no more, have the same
    shape.
    """
    n_rows, longest = int(lengths.sum()), int(lengths.max())
    if (n_steps := hardware.sizes().lane_steps) and may_cut and not has_stays:
        needed = -(-max(n_rows, at_least) // n_steps)
        grid = Grid(n_rows, n_steps, len(padded(np.empty((needed, 0)), 16)), n_steps)
        return grid, _laid_out(grid, lengths)[1]._replace(unrolled=FixedLoops())
    cells = bucket(max(n_rows, at_least), 1024)
    # A lane should be several run-ups long, once there are enough lanes to fill a vector.
    wanted = max(cells**0.5 / 2, cells / (4 * _RUN_UP))
    n_lanes = min(hardware.power_below(wanted / (4 if has_stays else 1)), hardware.sizes().lanes)
    if not may_cut and not at_least and longest * n_lanes > 4 * n_rows:
        n_lanes = 16 if longest * 4 <= n_rows else 1
    capacity = cells // n_lanes
    n_steps = -(-n_rows // n_lanes)
    whole = -(-n_steps // longest) * longest
    if has_stays:
        n_steps = -(-n_steps // BLOCK) * BLOCK
    elif whole <= min(capacity, n_steps + min(longest, _RUN_UP)):
        n_steps = whole
    return _laid_out(Grid(n_rows, n_steps, n_lanes, capacity), lengths)


def one_lane(lengths: NDArray[np.integer]) -> tuple[Grid, Lanes]:
    """A `plan` without cuts, for work that goes row by row."""
    n_rows = int(lengths.sum())
    return _laid_out(Grid(n_rows, n_rows, 1, bucket(n_rows, 8)), lengths)


def stretch(
    grid: Grid, lengths: NDArray[np.integer], own: slice, *, is_cut: bool
) -> tuple[Grid, Lanes]:
    """A `plan` for some lanes of a longer grid. If it ``is_cut``, its first row starts nothing."""
    lanes, is_own = _laid_out(grid, lengths)[1], np.zeros(grid.n_lanes, bool)
    is_own[own], role = True, np.asarray(lanes.role)
    role[0, 0] = CONTINUES if is_cut else STARTS
    return grid, lanes._replace(role=role, own=is_own)


def _laid_out(grid: Grid, lengths: NDArray[np.integer]) -> tuple[Grid, Lanes]:
    n_rows, n_steps = grid.n_rows, grid.n_steps
    role = grid.empty(np.int8)
    role[:] = CONTINUES
    whole_lanes, rest = divmod(n_rows, n_steps)
    role[n_steps:] = role[:, whole_lanes + 1 :] = role[rest:, whole_lanes : whole_lanes + 1] = (
        PADDING
    )
    role[grid.cells_of(np.cumsum(lengths) - lengths)] = STARTS
    cut = (role[0] == CONTINUES).any()
    run_up = min(int(lengths.max()), max(_RUN_UP, n_steps // 8), n_steps) if cut else 0
    return grid, Lanes(role, np.asarray(n_steps), np.asarray(run_up))


def shifted(cells: Shaped[Array, "step ... lane"], lanes: Lanes) -> Shaped[Array, "step ... lane"]:
    """Each cell's value at the row before it."""
    last = lax.dynamic_index_in_dim(cells, lanes.n_steps - 1, allow_negative_indices=False)
    return jnp.concatenate([jnp.roll(last, 1, -1), cells[:-1]])


def sweep[State](
    step: Callable[[Array, State], State],
    lanes: Lanes,
    state: State,
    *,
    skip: Array | int = 0,
    reverse: bool = False,
) -> State:
    """Run ``step(t, state)`` along the lanes, leaving out the first ``skip`` steps."""
    n_steps = len(lanes.role) if lanes.unrolled else lanes.n_steps

    def advance(i: Array, state: State) -> State:
        return step(n_steps - 1 - i if reverse else i, state)

    if lanes.unrolled:
        return lax.fori_loop(0, n_steps, advance, state, unroll=lanes.unrolled.steps)
    return lax.fori_loop(skip, n_steps, advance, state)


def _is_cut(lanes: Lanes, reverse: bool) -> Bool[Array, " lane"]:
    """Which lanes take their message from their neighbour."""
    continues = (jnp.asarray(lanes.role)[0] == CONTINUES) & (np.arange(lanes.role.shape[1]) > 0)
    return jnp.roll(continues, -1) if reverse else continues


def follow(
    step: Callable[[Array, Int[Array, " lane"]], Int[Array, " lane"]],
    lanes: Lanes,
    own: Int[Array, " lane"],
    n_states: int,
    *,
    reverse: bool = False,
) -> Int[Array, " lane"]:
    """The state in which a path enters each lane; its ``own`` if no sequence is cut there.

    ``step(t, state)`` moves the path on. Every lane is walked from every state, and the walks are
    then put end to end.
    """
    every = jnp.broadcast_to(jnp.arange(n_states, dtype=own.dtype)[:, None], (n_states, len(own)))
    ends = sweep(jax.vmap(step, (None, 0)), lanes, every, reverse=reverse)
    handed = jnp.where(_is_cut(lanes, reverse), jnp.roll(ends, -1 if reverse else 1, -1), own)

    def cross(state: Array, given: Array) -> tuple[Array, Array]:
        return given[state], given[state]

    return lax.scan(cross, own[0], handed.T, reverse=reverse)[1]


def settle[Out](
    step: Callable[[Array, Shaped[Array, "... lane"], Out], tuple[Shaped[Array, "... lane"], Out]],
    lanes: Lanes,
    guess: Shaped[Array, "... lane"],
    out: Out,
    agree: Callable[[Array, Array], Bool[Array, "... lane"]] | None,
    *,
    restart: Callable[[Out], Out] = lambda out: out,
    reverse: bool = False,
) -> tuple[Shaped[Array, "... lane"], Out]:
    """Run ``step(t, message, out)`` along all lanes until the messages between them are consistent.

    ``restart`` clears whatever ``out`` accumulates before each sweep. Returns the message that
    entered each lane, and ``out``. With no test of whether two messages ``agree``, the ``guess``
    is known to be right.
    """
    n_steps, n_lanes = lanes.n_steps, lanes.role.shape[1]

    def advance(t: Array, state: tuple[Array, Out]) -> tuple[Array, Out]:
        return step(t, *state)

    if agree is None:
        return guess, sweep(advance, lanes, (guess, restart(out)), reverse=reverse)[1]
    is_cut = _is_cut(lanes, reverse)

    def attempt(state: tuple[Array, Array, Out, Array]) -> tuple[Array, Array, Out, Array]:
        count, entering, out, _ = state
        skip = jnp.where(count == 0, n_steps - lanes.run_up, 0)
        leaving, out = sweep(advance, lanes, (entering, restart(out)), skip=skip, reverse=reverse)
        handed = jnp.where(is_cut, jnp.roll(leaving, -1 if reverse else 1, axis=-1), entering)
        done = (count > 0) & (jnp.all(agree(handed, entering)) | (count >= n_lanes))
        return count + 1, jnp.where(done, entering, handed), out, done

    start = (jnp.asarray(lanes.run_up == 0, jnp.int32), guess, out, jnp.asarray(False))
    _, entering, out, _ = lax.while_loop(lambda state: ~state[3], attempt, start)
    return entering, out
