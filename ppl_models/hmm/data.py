"""Validated rows as the padded arrays that the programs take."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from ppl_models.core.arrays import bucket, static
from ppl_models.core.parameters import Parameter
from ppl_models.hmm.channels import Channel, Table
from ppl_models.hmm.kernel import Grid, Lanes

# How many rows to give a table that needs so many. The coarser it is, the more data shares a shape.
type Room = Callable[[int], int]


def _distinct(
    matrix: Float[np.ndarray, "row column"],
) -> tuple[Int[np.ndarray, " distinct"], Int[np.ndarray, " row"]]:
    """One row of each kind, and each row's kind."""
    codes = np.zeros(len(matrix), np.int64)
    for column in matrix.T:
        column_codes, distinct = pd.factorize(column, use_na_sentinel=False)
        codes = pd.factorize(codes * len(distinct) + column_codes)[0]
    examples = np.zeros(codes.max(initial=-1) + 1, np.intp)
    examples[codes] = np.arange(len(codes))
    return examples, codes.astype(np.int32)


class Covariates(NamedTuple):
    """The distinct rows of a design matrix, and which one applies where.

    Probabilities are then computed once per distinct row, however many rows share it. With random
    intercepts, the table's last column is the subject's code.
    """

    table: Float[np.ndarray, "distinct term"]
    codes: Int[np.ndarray, "..."]

    @classmethod
    def of(cls, matrix: Float[np.ndarray, "row term"]) -> "Covariates":
        examples, codes = _distinct(matrix)
        return cls(matrix[examples], codes)

    def take(self, chosen: np.ndarray | slice) -> "Covariates":
        codes, used = pd.factorize(self.codes[chosen])
        return Covariates(self.table[used], codes.astype(np.int32))


class Rows(NamedTuple):
    """Sequences end to end. ``initial`` has a code per sequence, ``transition`` one per arrival.

    ``tables`` have a row per row. ``known`` is the number of states where the state is unknown.
    """

    lengths: Int[np.ndarray, " sequence"]
    y: Float[np.ndarray, "column row"]
    tables: tuple[Table | None, ...]
    initial: Covariates | None
    transition: Covariates | None
    known: Int[np.ndarray, " row"] | None
    weights: Float[np.ndarray, " row"] | None

    def take(self, chosen: Bool[np.ndarray, " sequence"]) -> "Rows":
        return self._at(chosen, *(np.repeat(chosen, self.lengths - less) for less in (0, 1)))

    def split(self, cuts: Iterable[int]) -> Iterator[tuple["Rows", slice, slice]]:
        """The runs of sequences between successive ``cuts``, with their sequences and rows."""
        edges = np.append(0, np.cumsum(self.lengths))
        for a, b in itertools.pairwise(cuts):
            places = slice(a, b), slice(edges[a], edges[b])
            yield self._at(*places, slice(edges[a] - a, edges[b] - b)), *places

    def _at(self, chosen: Any, rows: Any, arrivals: Any) -> "Rows":
        return Rows(
            self.lengths[chosen],
            self.y[:, rows],
            tuple(table and table.take(rows) for table in self.tables),
            self.initial and self.initial.take(chosen),
            self.transition and self.transition.take(arrivals),
            *(None if part is None else part[rows] for part in (self.known, self.weights)),
        )

    def hiding(self, hidden: Bool[np.ndarray, " row"], n_states: int) -> "Rows":
        return self._replace(
            y=np.where(hidden, np.nan, self.y),
            tables=tuple(
                table and table._replace(y=np.where(hidden[:, None], np.nan, table.y))
                for table in self.tables
            ),
            known=None if self.known is None else np.where(hidden, n_states, self.known),
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Prepared:
    """Everything that the programs need: the priors, and the rows laid out in lanes.

    ``codes`` are each cell's row of a channel's table, if it has one. ``starts`` is the row of the
    initial table that a cell uses, and one past the last for cells that start no sequence.
    ``weight`` scales the likelihood of a minibatch.
    """

    parameters: dict[str, Parameter]
    allowed: dict[str, Bool[np.ndarray, "..."]]
    lanes: Lanes
    y: Float[Any, "column step lane"]
    tables: tuple[Table | None, ...]
    codes: tuple[Int[Any, "step lane"], ...]
    starts: Int[Any, "step lane"]
    initial_design: Float[Any, "distinct term"] | None
    transition: Covariates | None
    known: Int[Any, "step lane"] | None
    weights: Float[Any, "step lane"] | None
    weight: Float[np.ndarray, ""]
    channels: tuple[Channel, ...] = static()
    scalable: bool | None = static()

    def cells(self, position: int) -> Any:
        """What `Channel.term` takes for the channel at this position."""
        codes = self.codes[position]
        return self.y[self.channels[position].offset] if codes is None else codes


def _padded(table: np.ndarray, at_least: int, fill: float = 0) -> np.ndarray:
    """Tables take few sizes, so that few compile; large ones grow by a sixteenth at a time."""
    needed = max(len(table), at_least)
    step = bucket(needed, 4) if needed <= 256 else bucket(needed // 16, 64)
    return np.concatenate(
        [
            table,
            np.full((-(-needed // step) * step - len(table), *table.shape[1:]), fill, table.dtype),
        ]
    )


def _compact(table: Table, grid: Grid, at_least: int, rounded: Room) -> tuple[Table, np.ndarray]:
    """The distinct rows, then at least one that is missing, which the padding cells use."""
    examples, codes = _distinct(
        np.column_stack([table.y, *table.given.values(), *table.designs.values(), table.subject])
    )
    at_least, distinct = rounded(max(at_least, len(examples) + 1)), table.take(examples)
    given, designs, subject = jax.tree.map(
        lambda part: _padded(np.nan_to_num(part), at_least), distinct[1:4]
    )
    padded = distinct._replace(
        y=_padded(distinct.y, at_least, np.nan), given=given, designs=designs, subject=subject
    )
    return padded, grid.spread(codes, len(examples))


def lay_out(
    rows: Rows, grid: Grid, n_states: int, like: Sequence[Rows] = (), rounded: Room = int
) -> dict[str, Any]:
    """The fields of `Prepared` that come from the rows, in shapes that all of ``like`` share."""

    def room(size_of: Callable[[Any], int]) -> int:
        return rounded(max(map(size_of, like or [rows])))

    initial_design = rows.initial and _padded(
        rows.initial.table, room(lambda part: len(part.initial.table))
    )
    no_start = 1 if initial_design is None else len(initial_design)
    firsts = np.cumsum(rows.lengths) - rows.lengths
    starts = np.full((grid.capacity, grid.n_lanes), no_start, np.int32)
    starts[grid.cells_of(firsts)] = 0 if rows.initial is None else rows.initial.codes
    transition = None
    if rows.transition is not None:
        codes = np.insert(rows.transition.codes, firsts - np.arange(len(firsts)), 0)
        transition = Covariates(
            _padded(rows.transition.table, room(lambda part: max(1, len(part.transition.table)))),
            grid.spread(codes, 0),
        )
    most_rows = max((part.y.shape[1] + 1 for part in like), default=0)
    tables = [
        (None, None) if table is None else _compact(table, grid, most_rows, rounded)
        for table in rows.tables
    ]
    return {
        "y": grid.spread(rows.y, np.nan),
        "tables": tuple(table for table, _ in tables),
        "codes": tuple(codes for _, codes in tables),
        "starts": starts,
        "initial_design": initial_design,
        "transition": transition,
        "known": None if rows.known is None else grid.spread(rows.known, n_states),
        "weights": None if rows.weights is None else grid.spread(rows.weights, 0),
    }
