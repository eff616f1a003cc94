"""How rows are laid out for the recursions, and how messages cross from lane to lane.

All sequences are joined end to end and the stream is cut into equal lanes, so that one step of a
recursion advances every lane at once whatever the sequence lengths. Arrays are ``[step, ...,
lane]``.

A sequence that straddles a cut needs the message that leaves one lane before the next can start.
Hidden Markov chains forget their past, so `settle` guesses each message from a short run-up, sweeps
all lanes, and checks the guesses against what really left. It repeats until they agree, which takes
one sweep when the chain forgets within the run-up and at most one per lane when it never does.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Int, Shaped
from numpy.typing import NDArray

from ppl_models.core.arrays import bucket
from ppl_models.execution import hardware

CONTINUES, STARTS, PADDING = 0, 1, 2
_RUN_UP = 64
# A semi-Markov chain advances by so many steps at a time.
BLOCK = 16

# The step and the lane of some rows of each sequence.
type Places = tuple[Int[Array, "row sequence"], Int[Array, "row sequence"]]


class Lanes(NamedTuple):
    """The role of every cell of the grid. The counts are data, so new ones compile nothing."""

    role: Int[Array | np.ndarray, "step lane"]
    n_steps: Int[Array | np.ndarray, ""]
    run_up: Int[Array | np.ndarray, ""]


class Grid(NamedTuple):
    """Host-side map between the stream of rows and the ``[capacity, n_lanes]`` grid."""

    n_rows: int
    n_steps: int
    n_lanes: int
    capacity: int

    def cells_of(self, rows: NDArray[np.integer]) -> tuple[NDArray, NDArray]:
        """The step and the lane of each of these rows."""
        return rows % self.n_steps, rows // self.n_steps

    def to_cells(self, rows: NDArray, fill: float) -> NDArray:
        """Lay ``[..., row]`` values out as ``[..., step, lane]``."""
        lead, (whole, rest) = rows.shape[:-1], divmod(self.n_rows, self.n_steps)
        cells = np.empty((*lead, self.capacity, self.n_lanes), rows.dtype)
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


def plan(
    lengths: NDArray[np.integer],
    *,
    forgets: bool = True,
    has_stays: bool = False,
    at_least: int = 0,
) -> tuple[Grid, Lanes]:
    """Choose the grid for sequences of these lengths, from a few shapes so that few compile.

    With ``forgets=False`` no sequence spans more than a few lanes, which bounds the sweeps for
    chains whose structural zeros keep the past alive. One that ``has_stays`` forgets slowly, and
    gets longer lanes of whole blocks. Plans with the same ``at_least`` rows, and no more, have the
    same shape.
    """
    n_rows, longest = int(lengths.sum()), int(lengths.max())
    cells = bucket(max(n_rows, at_least), 1024)
    # A lane should be several run-ups long, once there are enough lanes to fill a vector.
    wanted = max(cells**0.5 / 2, cells / (4 * _RUN_UP))
    n_lanes = min(hardware.power_below(wanted / (4 if has_stays else 1)), hardware.sizes().lanes)
    if not forgets and not at_least and longest * n_lanes > 4 * n_rows:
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


def _laid_out(grid: Grid, lengths: NDArray[np.integer]) -> tuple[Grid, Lanes]:
    n_rows, n_steps, n_lanes, capacity = grid
    role = np.full((capacity, n_lanes), CONTINUES, np.int32)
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


def settle[Out](
    step: Callable[[Array, Shaped[Array, "... lane"], Out], tuple[Shaped[Array, "... lane"], Out]],
    lanes: Lanes,
    guess: Shaped[Array, "... lane"],
    out: Out,
    agree: Callable[[Array, Array], Bool[Array, "... lane"]],
    *,
    restart: Callable[[Out], Out] = lambda out: out,
    reverse: bool = False,
) -> tuple[Shaped[Array, "... lane"], Out]:
    """Run ``step(t, message, out)`` along all lanes until the messages between them are consistent.

    ``restart`` clears whatever ``out`` accumulates before each sweep. Returns the message that
    entered each lane, and ``out``.
    """
    n_steps, n_lanes = lanes.n_steps, lanes.role.shape[1]
    joined = jnp.asarray(lanes.role)[0] == CONTINUES
    if reverse:
        joined = jnp.roll(joined, -1)

    def advance(i: Array, state: tuple[Array, Out]) -> tuple[Array, Out]:
        return step(n_steps - 1 - i if reverse else i, *state)

    def sweep(state: tuple[Array, Array, Out, Array]) -> tuple[Array, Array, Out, Array]:
        count, entering, out, _ = state
        first = jnp.where(count == 0, n_steps - lanes.run_up, 0)
        leaving, out = lax.fori_loop(first, n_steps, advance, (entering, restart(out)))
        handed = jnp.where(joined, jnp.roll(leaving, -1 if reverse else 1, axis=-1), entering)
        done = (count > 0) & (jnp.all(agree(handed, entering)) | (count >= n_lanes))
        return count + 1, jnp.where(done, entering, handed), out, done

    start = (jnp.asarray(lanes.run_up == 0, jnp.int32), guess, out, jnp.asarray(False))
    _, entering, out, _ = lax.while_loop(lambda state: ~state[3], sweep, start)
    return entering, out
