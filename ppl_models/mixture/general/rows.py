"""Checked rows as plain arrays, in the user's order, and the units that they make up."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from ppl_models.observations.channel import ChannelRows
from ppl_models.regression.predictor import DesignRows


class UnitRows(NamedTuple):
    """``tables`` has an entry for each channel. Without ``group``, each row is a unit.

    ``weights`` say how many times each row counts, and are zero where nothing is known of a row.
    ``known`` is each unit's known component, or ``n_components`` if it has none. ``membership`` has
    a row of covariates for each unit.
    """

    tables: tuple[ChannelRows, ...]
    weights: Float[np.ndarray, " row"]
    group: Int[np.ndarray, " row"] | None = None
    known: Int[np.ndarray, " unit"] | None = None
    membership: DesignRows | None = None

    @property
    def n_rows(self) -> int:
        return len(self.weights)

    @property
    def n_units(self) -> int:
        return self.n_rows if self.group is None else int(self.group.max()) + 1

    @property
    def unit(self) -> Int[np.ndarray, " row"]:
        """Each row's unit."""
        return np.arange(self.n_rows) if self.group is None else self.group

    @property
    def unit_weights(self) -> Float[np.ndarray, " unit"]:
        """How many times each unit counts. A group counts once, with its rows repeated in it."""
        if self.group is None:
            return self.weights
        return 1.0 * (np.bincount(self.group, self.weights) > 0)

    @property
    def y(self) -> Float[np.ndarray, "column row"]:
        return np.concatenate([table.y.T for table in self.tables])

    def take(self, rows: Int[np.ndarray, " taken"]) -> "UnitRows":
        """These rows, with the groups among them numbered afresh in the same order."""
        units, group = rows, None
        if self.group is not None:
            units, group = np.unique(self.group[rows], return_inverse=True)
        return UnitRows(
            tuple(table.take(rows) for table in self.tables),
            self.weights[rows],
            group,
            *jax.tree.map(lambda part: part[units], (self.known, self.membership)),
        )


def first_rows(unit: Int[np.ndarray, " row"]) -> Int[np.ndarray, " unit"]:
    """The position of each unit's first row."""
    return np.unique(unit, return_index=True)[1]
