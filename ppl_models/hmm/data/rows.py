"""Checked rows, sorted by sequence and step."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple, cast

import jax
import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from ppl_models.hmm.data.known import KnownStates
from ppl_models.hmm.transitions import MoveRows
from ppl_models.observations.channel import ChannelRows
from ppl_models.regression.predictor import DesignRows
from ppl_models.tables.distinct import distinct_rows

type Selection = np.ndarray | slice


def from_here_on(flags: Bool[np.ndarray, " row"], lengths: np.ndarray) -> Bool[np.ndarray, " row"]:
    """Whether each sorted row, or a later one of its sequence, has the flag."""
    total = np.cumsum(flags)
    return np.repeat(total[np.cumsum(lengths) - 1], lengths) > total - flags


class Covariates[Rows: MoveRows](NamedTuple):
    """The distinct rows of a design, or the distinct spans, and which one applies where.

    Probabilities are then computed once per distinct row, however many rows share it.
    """

    distinct: Rows
    codes: Int[np.ndarray, "..."]

    @classmethod
    def of(cls, rows: Rows) -> "Covariates[Rows]":
        examples, codes = distinct_rows(jax.tree.leaves(rows))
        return cls(cast(Rows, rows.take(examples)), codes)

    @property
    def n_distinct(self) -> int:
        return len(self.distinct[0])

    def take(self, chosen: Selection) -> "Covariates[Rows]":
        codes, used = pd.factorize(self.codes[chosen])
        return Covariates(cast(Rows, self.distinct.take(used)), codes.astype(np.int32))


class SortedRows(NamedTuple):
    """Sequences end to end.

    ``initial`` has a code for each sequence, and ``moves`` one for each step after a first.
    ``tables`` has an entry for each channel, which is None if it `is_fused`. ``known`` and
    ``censored`` make up the `known_states`. If the rows' first sequence ``is_cut``, it began before
    them, so it has no code in ``initial`` and its first row here has one in ``moves``.
    """

    lengths: Int[np.ndarray, " sequence"]
    y: Float[np.ndarray, "column row"]
    tables: tuple[ChannelRows | None, ...]
    initial: Covariates[DesignRows] | None = None
    moves: Covariates[MoveRows] | None = None
    known: Int[np.ndarray, " row"] | None = None
    weights: Float[np.ndarray, " row"] | None = None
    censored: Bool[np.ndarray, "set state"] | None = None
    is_cut: bool = False

    @property
    def known_states(self) -> KnownStates | None:
        if self.known is None or self.censored is None:
            return None
        return KnownStates(self.known, self.censored)

    @property
    def n_rows(self) -> int:
        return self.y.shape[1]

    @property
    def firsts(self) -> Int[np.ndarray, " sequence"]:
        """The position of each sequence's first row."""
        return (np.cumsum(self.lengths) - self.lengths)[int(self.is_cut) :]

    def arriving(self, moves: Covariates) -> Int[np.ndarray, " row"]:
        """The code of the move into each row, and 0 for a sequence's first."""
        firsts = self.firsts
        return np.insert(moves.codes, firsts - np.arange(len(firsts)), 0)

    def take(self, chosen: Bool[np.ndarray, " sequence"]) -> "SortedRows":
        return self._at(chosen, *(np.repeat(chosen, self.lengths - less) for less in (0, 1)))

    def split(self, cuts: Iterable[int]) -> Iterator[tuple["SortedRows", slice, slice]]:
        """The sequences between successive ``cuts``, with their places among sequences and rows."""
        edges = np.append(0, np.cumsum(self.lengths))
        for a, b in itertools.pairwise(cuts):
            places = slice(a, b), slice(edges[a], edges[b])
            yield self._at(*places, slice(edges[a] - a, edges[b] - b)), *places

    def between(self, start: int, stop: int) -> "SortedRows":
        """The rows at these positions, wherever in their sequences they begin and end."""
        firsts = self.firsts
        a, b = firsts.searchsorted([start, stop])
        is_cut = bool(a == b or firsts[a] > start)
        rows = self._at(slice(a, b), slice(start, stop), slice(start - a, stop - b))
        edges = np.concatenate([np.full(int(is_cut), start), firsts[a:b], [stop]])
        return rows._replace(lengths=np.diff(edges), is_cut=is_cut)

    def _at(self, sequences: Selection, rows: Selection, moves: Selection) -> "SortedRows":
        return SortedRows(
            self.lengths[sequences],
            self.y[:, rows],
            tuple(table and table.take(rows) for table in self.tables),
            self.initial and self.initial.take(sequences),
            self.moves and self.moves.take(moves),
            None if self.known is None else self.known[rows],
            None if self.weights is None else self.weights[rows],
            censored=self.censored,
        )

    def hiding(self, hidden: Bool[np.ndarray, " row"], n_states: int) -> "SortedRows":
        """The same rows, with nothing observed in the ``hidden`` ones."""
        return self._replace(
            y=np.where(hidden, np.nan, self.y),
            tables=tuple(
                table and table._replace(y=np.where(hidden[:, None], np.nan, table.y))
                for table in self.tables
            ),
            known=None if self.known is None else np.where(hidden, n_states, self.known),
        )
