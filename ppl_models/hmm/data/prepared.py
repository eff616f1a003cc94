"""Sorted rows laid out in the kernel's lanes: the one argument of the programs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from ppl_models.core.arrays import padded, static
from ppl_models.core.parameters import Parameter
from ppl_models.core.parameters.base import Numbers
from ppl_models.hmm.continuous.spans import Spans
from ppl_models.hmm.data.panel import Panel
from ppl_models.hmm.data.rows import Covariates, SortedRows
from ppl_models.hmm.data.zeros import KindOfStep, steps_for
from ppl_models.hmm.kernel import Grid, Lanes, MovePattern
from ppl_models.hmm.kernel.joins import Joins
from ppl_models.hmm.specification import MarkovSpecification
from ppl_models.hmm.transitions import MoveRows, Transition
from ppl_models.observations.channel import Channel, ChannelRows
from ppl_models.observations.distinct import Room, distinct_table
from ppl_models.regression.predictor import DesignRows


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
    known, known_table
        The codes and the table of `KnownStates`.
    weight
        Scales the likelihood of a minibatch.
    scalable, pattern, known_joins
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
    moves: Covariates[MoveRows] | None
    known: Int[Numbers, "step lane"] | None
    weights: Float[Numbers, "step lane"] | None
    weight: Float[np.ndarray, ""]
    n_states: int = static()
    transition: Transition = static()
    channels: tuple[Channel, ...] = static()
    scalable: bool | None = static(default=None)
    pattern: MovePattern | None = static(default=None)
    known_joins: Joins | None = None
    known_table: Bool[Numbers, "code state"] | None = None
    panel: Panel | None = None

    def taking(self, steps: KindOfStep) -> "PreparedSequences":
        """Return a copy whose recursions take this kind of step."""
        return replace(self, scalable=steps.scalable, pattern=steps.pattern)

    @property
    def order(self) -> int:
        """How many earlier states the emissions read."""
        return max((channel.variant.ar for channel in self.channels), default=0)

    def history_for(self, channel: Channel, history: Int[Numbers, "..."]) -> Int[Numbers, "..."]:
        """As much of a history of states as the channel reads, which for most is the present."""
        return history // self.n_states ** (self.order - channel.variant.ar)


def _compact(
    table: ChannelRows, grid: Grid, at_least: int, room: Room
) -> tuple[ChannelRows, Int[np.ndarray, "step lane"]]:
    """The distinct rows, and each cell's place among them. Padding cells take a missing row."""
    distinct, codes, missing = distinct_table(table, at_least, room)
    return distinct, grid.to_cells(codes, missing)


def _padded_design[Rows: MoveRows](
    own: Covariates[Rows], others: list[Covariates[Rows] | None], room: Room
) -> Rows:
    """The distinct covariate rows, padded to a size that the ``others`` share."""
    size = room(max(1, *(other.n_distinct for other in others if other)))
    if isinstance(own.distinct, Spans):
        # Exponentials are slow to compile, so their tables take only two sizes to a doubling.
        doubled = 2 ** (max(size, 64) - 1).bit_length()
        size = doubled if size > 0.75 * doubled else doubled * 3 // 4
        # A span of no length has zeros in its matrix, which would call for slower arithmetic.
        if own.n_distinct:
            return cast(Rows, own.distinct.take(padded(np.arange(own.n_distinct), size)))
    return jax.tree.map(lambda part: padded(part, size), own.distinct)


def lay_out(
    model: MarkovSpecification,
    parameters: dict[str, Parameter],
    rows: SortedRows,
    plan: tuple[Grid, Lanes],
    like: Sequence[SortedRows] = (),
    room: Room = int,
) -> PreparedSequences:
    """Lay ``rows`` out on the planned grid, in shapes that all the rows in ``like`` share."""
    (grid, lanes), peers = plan, like or [rows]

    initial_design = rows.initial and _padded_design(
        rows.initial, [peer.initial for peer in peers], room
    )
    no_start = 1 if initial_design is None else len(initial_design.terms)
    starts = grid.empty(np.int8 if initial_design is None else np.int32)
    starts[:] = no_start
    starts[grid.cells_of(rows.firsts)] = 0 if rows.initial is None else rows.initial.codes
    moves = rows.moves and Covariates(
        _padded_design(rows.moves, [peer.moves for peer in peers], room),
        grid.to_cells(rows.arriving(rows.moves), 0),
    )
    most_rows = max((peer.n_rows + 1 for peer in like), default=0)
    tables = [
        (None, None) if table is None else _compact(table, grid, most_rows, room)
        for table in rows.tables
    ]
    span = max(peer.lengths.max() for peer in peers) * grid.n_lanes / max(p.n_rows for p in peers)
    steps = steps_for(model, parameters, span, is_unrolled=bool(lanes.unrolled))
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
        n_states=model.n_states,
        transition=model.chain,
        channels=model.channels,
        scalable=steps.scalable,
        pattern=steps.pattern,
        known_table=rows.known_states and rows.known_states.table,
    )
