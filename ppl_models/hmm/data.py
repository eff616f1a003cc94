"""Validated rows as the padded arrays that the programs take."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from ppl_models.core import columns
from ppl_models.core.codec import storable
from ppl_models.core.errors import plain
from ppl_models.core.formulas import Design, variables
from ppl_models.core.parameters import Parameter, Values
from ppl_models.core.runtime import bucket, static
from ppl_models.hmm.emissions import Emission, Profile
from ppl_models.hmm.kernel import Grid, Lanes
from ppl_models.hmm.sequences import Sequences


class Channel(NamedTuple):
    """An observed column and its emission family."""

    column: Hashable
    emission: Emission

    def name(self, argument: str) -> str:
        return f"{self.column}_{argument}"

    def pick(self, everything: Any) -> dict[str, Any]:
        """This channel's entries of a mapping keyed by parameter, keyed by argument instead."""
        return {argument: everything[self.name(argument)] for argument in self.emission.arguments}

    def named(self, values: Values) -> Values:
        """The inverse of `pick`."""
        return {self.name(argument): value for argument, value in values.items()}


@storable("hmm_encoding")
@dataclass(frozen=True, eq=False)
class Encoding:
    """What was learnt from the training data in order to read any other data the same way."""

    profiles: tuple[Profile, ...]
    initial: Design | None
    transition: Design | None


class Covariates(NamedTuple):
    """The distinct rows of a design matrix, and which one applies where.

    Probabilities are then computed once per distinct row, however many rows share it.
    """

    table: Float[np.ndarray, "distinct term"]
    codes: Int[np.ndarray, "..."]

    @classmethod
    def of(cls, matrix: Float[np.ndarray, "row term"]) -> "Covariates":
        codes = np.zeros(len(matrix), np.int64)
        for column in matrix.T:
            column_codes, distinct = pd.factorize(column)
            codes = pd.factorize(codes * len(distinct) + column_codes)[0]
        table = np.zeros((codes.max(initial=0) + 1, matrix.shape[1]))
        table[codes] = matrix
        return cls(table, codes.astype(np.int32))

    def take(self, chosen: np.ndarray) -> "Covariates":
        used, codes = np.unique(self.codes[chosen], return_inverse=True)
        return Covariates(self.table[used], codes.astype(np.int32))


class Rows(NamedTuple):
    """Sequences end to end. ``initial`` has a code per sequence, ``transition`` one per arrival."""

    lengths: Int[np.ndarray, " sequence"]
    y: Float[np.ndarray, "channel row"]
    initial: Covariates | None
    transition: Covariates | None

    def take(self, chosen: Bool[np.ndarray, " sequence"]) -> "Rows":
        return Rows(
            self.lengths[chosen],
            self.y[:, np.repeat(chosen, self.lengths)],
            self.initial and self.initial.take(chosen),
            self.transition and self.transition.take(np.repeat(chosen, self.lengths - 1)),
        )


def first_rows(frame: pd.DataFrame, sequences: Sequences, formula: str) -> pd.DataFrame:
    """The row of each sequence that gives its initial covariates, which must not vary within it."""
    firsts = sequences.rows[sequences.starts]
    own_first = sequences.unsort(firsts[sequences.owner])
    for name in variables(formula):
        codes = pd.factorize(frame[name])[0]
        columns.refuse_rows(
            frame[name],
            (codes < 0) & (codes[own_first] < 0),
            "is missing",
            "Covariates cannot be missing: fill it in.",
        )
        differs = codes != codes[own_first]
        # Like every covariate, it may be missing in a last row, which drives no transition.
        lasts = sequences.rows[sequences.starts + sequences.lengths - 1]
        differs[lasts] &= codes[lasts] >= 0
        if differs.any():
            sequence = plain(sequences.ids[sequences.unsort(sequences.owner)[differs.argmax()]])
            remedy = "An initial covariate needs the same value in every row of a sequence."
            columns.refuse_rows(
                frame[name], differs, f"changes within sequence {sequence!r}", remedy
            )
    return frame.iloc[firsts]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Prepared:
    """Everything that the programs need: the priors, and the rows laid out in lanes.

    ``starts`` is the row of the initial table that a cell uses, and one past the last for cells
    that start no sequence. ``weight`` scales the likelihood of a minibatch.
    """

    parameters: dict[str, Parameter]
    lanes: Lanes
    y: Float[np.ndarray, "channel step lane"]
    starts: Int[np.ndarray, "step lane"]
    initial_design: Float[np.ndarray, "distinct term"] | None
    transition: Covariates | None
    allowed: dict[str, Bool[np.ndarray, "..."]]
    weight: Float[np.ndarray, ""]
    channels: tuple[Channel, ...] = static()
    scalable: bool | None = static()


def lay_out(rows: Rows, grid: Grid, table_sizes: tuple[int, int] = (0, 0)) -> dict[str, Any]:
    """The fields of `Prepared` that come from the rows. Tables are padded to few sizes."""

    def padded(table: np.ndarray, at_least: int) -> np.ndarray:
        needed = max(len(table), at_least)
        size = (
            bucket(needed, 4)
            if needed <= 256
            else -(-needed // (step := bucket(needed // 16, 64))) * step
        )
        return np.pad(table, [(0, size - len(table)), (0, 0)])

    firsts = np.cumsum(rows.lengths) - rows.lengths
    initial_design = None if rows.initial is None else padded(rows.initial.table, table_sizes[0])
    no_start = 1 if initial_design is None else len(initial_design)
    starts = np.full(grid.n_rows, no_start, np.int32)
    starts[firsts] = 0 if rows.initial is None else rows.initial.codes
    transition = None
    if rows.transition is not None:
        codes = np.zeros(grid.n_rows, np.int32)
        codes[starts == no_start] = rows.transition.codes
        transition = Covariates(
            padded(rows.transition.table, table_sizes[1]), grid.spread(codes, 0)
        )
    return {
        "y": np.stack([grid.spread(channel, np.nan) for channel in rows.y]),
        "starts": grid.spread(starts, no_start),
        "initial_design": initial_design,
        "transition": transition,
    }
