"""Sorted rows laid out in the kernel's lanes: the one argument of the programs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jaxtyping import Float, Int

from ppl_models.core.arrays import bucket, static
from ppl_models.core.parameters import Parameter
from ppl_models.core.parameters.base import Numbers
from ppl_models.hmm.data.panel import Panel
from ppl_models.hmm.data.rows import Covariates, SortedRows
from ppl_models.hmm.kernel import Grid, Lanes
from ppl_models.hmm.specification import MarkovSpecification
from ppl_models.hmm.transitions import Transition
from ppl_models.observations.channel import Channel, ChannelRows
from ppl_models.regression.predictor import DesignRows
from ppl_models.tables.distinct import distinct_rows

# How many rows to give a table that needs so many. The coarser it is, the more data shares a shape.
type Room = Callable[[int], int]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class PreparedSequences:
    """The priors and the data.

    Attributes
    ----------
    tables, codes
        For each channel that is not fused, its distinct rows, and each cell's place among them.
    starts
        Each cell's row of ``initial_design``, and one past the last if it starts no sequence.
    weight
        Scales the likelihood of a minibatch.
    scalable
        As in `ChainFactors`.
    panel
        The same data in plain arrays, which only `Model.prepare` adds.
    """

    parameters: dict[str, Parameter]
    lanes: Lanes
    y: Float[Numbers, "column step lane"]
    tables: tuple[ChannelRows | None, ...]
    codes: tuple[Int[Numbers, "step lane"], ...]
    starts: Int[Numbers, "step lane"]
    initial_design: DesignRows | None
    moves: Covariates | None
    known: Int[Numbers, "step lane"] | None
    weights: Float[Numbers, "step lane"] | None
    weight: Float[np.ndarray, ""]
    transition: Transition = static()
    channels: tuple[Channel, ...] = static()
    scalable: bool | None = static(default=None)
    panel: Panel | None = None


def _padded(table: np.ndarray, at_least: int, fill: float = 0) -> np.ndarray:
    """Tables take few sizes, so that few compile; large ones grow by a sixteenth at a time."""
    needed = max(len(table), at_least)
    step = bucket(needed, 4) if needed <= 256 else bucket(needed // 16, 64)
    n_spare = -(-needed // step) * step - len(table)
    return np.concatenate([table, np.full((n_spare, *table.shape[1:]), fill, table.dtype)])


def _compact(
    table: ChannelRows, grid: Grid, at_least: int, room: Room
) -> tuple[ChannelRows, Int[np.ndarray, "step lane"]]:
    """The distinct rows, then at least one that is missing, which the padding cells use."""
    examples, codes = distinct_rows(jax.tree.leaves(table[:4]))
    at_least, distinct = room(max(at_least, len(examples) + 1)), table.take(examples)
    given, designs, subject = jax.tree.map(
        lambda part: _padded(np.nan_to_num(part), at_least), distinct[1:4]
    )
    y = _padded(distinct.y, at_least, np.nan)
    padded = distinct._replace(y=y, given=given, designs=designs, subject=subject)
    return padded, grid.to_cells(codes, len(examples))


def lay_out(
    model: MarkovSpecification,
    parameters: dict[str, Parameter],
    rows: SortedRows,
    plan: tuple[Grid, Lanes],
    like: Sequence[SortedRows] = (),
    room: Room = int,
) -> PreparedSequences:
    """``rows`` on the planned grid, in shapes that all of ``like`` share."""
    (grid, lanes), peers = plan, like or [rows]

    def padded(own: Covariates, others: list[Covariates | None]) -> DesignRows:
        size = room(max(1, *(other.n_distinct for other in others if other)))
        return jax.tree.map(lambda part: _padded(part, size), own.distinct)

    initial_design = rows.initial and padded(rows.initial, [peer.initial for peer in peers])
    no_start = 1 if initial_design is None else len(initial_design.terms)
    starts = np.full((grid.capacity, grid.n_lanes), no_start, np.int32)
    starts[grid.cells_of(rows.firsts)] = 0 if rows.initial is None else rows.initial.codes
    moves = rows.moves and Covariates(
        padded(rows.moves, [peer.moves for peer in peers]),
        grid.to_cells(rows.arriving(rows.moves), 0),
    )
    most_rows = max((peer.n_rows + 1 for peer in like), default=0)
    tables = [
        (None, None) if table is None else _compact(table, grid, most_rows, room)
        for table in rows.tables
    ]
    return PreparedSequences(
        parameters,
        lanes,
        y=grid.to_cells(rows.y, np.nan),
        tables=tuple(table for table, _ in tables),
        codes=tuple(codes for _, codes in tables),
        starts=starts,
        initial_design=initial_design,
        moves=moves,
        known=None if rows.known is None else grid.to_cells(rows.known, model.n_states),
        weights=None if rows.weights is None else grid.to_cells(rows.weights, 0),
        weight=np.ones(()),
        transition=model.chain,
        channels=model.channels,
        scalable=None if model.chain.moves.possible(parameters).all() else False,
    )
