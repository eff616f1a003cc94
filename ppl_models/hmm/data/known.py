"""The column of known states, in which a cell may name several: a censored state."""

import re
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from ppl_models.core.errors import listed
from ppl_models.tables import columns, labels
from ppl_models.tables.distinct import distinct_rows

_COLLECTIONS = list | set | frozenset | np.ndarray
# A file holds several states as text: "mild|severe", "2, 3", or a list as Python prints it.
_SEPARATORS = re.compile(r"[|,;/]|\sor\s")


class KnownStates(NamedTuple):
    """What is known of each row's state, as its row of `table`.

    A code below the number of states is that state, and that number is any state. Higher codes are
    the ``censored`` sets of states.
    """

    codes: Int[np.ndarray, " row"]
    censored: Bool[np.ndarray, "set state"]

    @classmethod
    def of(cls, possible: Bool[np.ndarray, "row state"]) -> "KnownStates":
        n_states = possible.shape[1]
        examples, kinds = distinct_rows([possible])
        sets, sizes = possible[examples], possible[examples].sum(1)
        is_censored = (sizes != 1) & (sizes != n_states)
        codes = np.where(sizes == 1, sets.argmax(1), n_states + is_censored * is_censored.cumsum())
        return cls(codes.astype(np.int32)[kinds], sets[is_censored])

    @classmethod
    def nothing(cls, n_rows: int, n_states: int) -> "KnownStates":
        return cls(np.full(n_rows, n_states, np.int32), np.zeros((0, n_states), bool))

    @classmethod
    def read(
        cls, column: pd.Series, states: Sequence[Hashable], n_clusters: int = 1
    ) -> "KnownStates":
        """Read a column of `hashable_cells`, which name states of the chain or of every cluster."""
        kinds, cells = pd.factorize(column)
        possible = np.ones((len(cells) + 1, len(states)), bool)
        for i, cell in enumerate(cells):
            chosen = _states_in(cell, states, n_clusters)
            if chosen is None:
                columns.refuse_rows(
                    column,
                    kinds == i,
                    "has a value that the fit has not seen",
                    f"The states are {listed(states)}. Correct the value; for a censored state "
                    "give a list of them, and for an unknown one a missing value.",
                )
            possible[i] = chosen
        known = cls.of(possible)
        return known._replace(codes=np.where(kinds < 0, len(states), known.codes[kinds]))

    @property
    def table(self) -> Bool[np.ndarray, "code state"]:
        """The states that each code leaves possible."""
        n_states = self.censored.shape[1]
        return np.vstack([np.eye(n_states, dtype=bool), np.ones(n_states, bool), self.censored])

    @property
    def pinned(self) -> tuple[int, ...]:
        """The states that some row is known to be in."""
        return tuple(np.unique(self.codes[self.codes < self.censored.shape[1]]).tolist())

    @property
    def sets(self) -> tuple[tuple[int, ...], ...]:
        """The states of each censored set."""
        return tuple(sorted(tuple(np.flatnonzero(each).tolist()) for each in self.censored))


def hashable_cells(column: pd.Series) -> pd.Series:
    """``column`` with tuples for any lists, sets and arrays, so that cells can be hashed."""
    if column.dtype != object or not any(
        issubclass(t, _COLLECTIONS) for t in set(map(type, column))
    ):
        return column

    def hashable(cell: object) -> object:
        if not isinstance(cell, _COLLECTIONS):
            return cell
        return tuple(sorted(map(labels.tidy, cell), key=labels.sort_key)) or None

    return pd.Series(map(hashable, column), column.index, object, column.name)


def named(
    name: Hashable, states: Sequence[Hashable], n_clusters: int
) -> Bool[np.ndarray, " state"]:
    """The state of this name. In a mixture, a name without a cluster stands for every cluster's."""
    chosen = np.arange(len(states)) == labels.positions_in(states, [name])[0]
    if n_clusters > 1 and not chosen.any():
        return np.array([str(state).partition(":")[2] == labels.text_of(name) for state in states])
    return chosen


def _states_in(
    cell: Hashable, states: Sequence[Hashable], n_clusters: int
) -> Bool[np.ndarray, " state"] | None:
    """The states that a cell leaves possible, or None if it names something else."""
    if (whole := named(cell, states, n_clusters)).any():
        return whole
    if isinstance(cell, str) and _SEPARATORS.search(cell := cell.strip()):
        cell = tuple(
            filter(None, (part.strip(" '\"") for part in _SEPARATORS.split(cell.strip("[](){}"))))
        )
    elif isinstance(cell, str) and re.fullmatch(r"[\[{].+[\]}]", cell):
        cell = (cell[1:-1].strip("'\""),)
    if not isinstance(cell, tuple):
        return None
    each = np.array([named(part, states, n_clusters) for part in cell] or [~whole])
    return each.any(0) if each.any(1).all() else None
