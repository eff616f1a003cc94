"""Sequences side by side in plain ``[step, sequence]`` arrays, for the enumerated program."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Int

from ppl_models.hmm.continuous.spans import Spans
from ppl_models.hmm.data.rows import SortedRows
from ppl_models.hmm.transitions import MoveRows
from ppl_models.observations.channel import Channel, ChannelRows
from ppl_models.regression.predictor import DesignRows

# Sequences are padded to the longest, which very uneven ones would make too costly.
MAX_CELLS = 2_000_000


class Steps(NamedTuple):
    """Arrays with the axes ``[step, sequence, ...]``; inside the program's loop, one step of them.

    ``covariates`` drive the move into a step. After a sequence's end everything is missing, and
    ``known`` has the codes of `KnownStates`.
    """

    is_first: Bool[np.ndarray, " step"]
    covariates: MoveRows | None
    channels: tuple[ChannelRows, ...]
    known: Int[np.ndarray, "step sequence"]


class Panel(NamedTuple):
    """The whole data set: the ``steps``, and a row of initial covariates for each sequence."""

    initial_covariates: DesignRows | None
    steps: Steps

    @property
    def n_sequences(self) -> int:
        return self.steps.known.shape[1]


def panel_of(rows: SortedRows, channels: Sequence[Channel], n_states: int) -> Panel | None:
    """Lay the rows out as a `Panel`. Returns None if it is too large or weights are fractional."""
    repeats = np.ones(len(rows.lengths)) if rows.weights is None else rows.weights[rows.firsts]
    if (repeats % 1).any() or not 0 < repeats.sum() * rows.lengths.max() <= MAX_CELLS:
        return None
    sequence = np.repeat(np.arange(len(repeats)), repeats.astype(int))
    step = np.arange(rows.lengths.max())[:, None]
    ended = step >= rows.lengths[sequence]
    row = rows.firsts[sequence] + np.where(ended, 0, step)

    def by_step(channel: Channel, table: ChannelRows | None) -> ChannelRows:
        y = np.where(ended[..., None], np.nan, rows.y[channel.span].T[row])
        if table is None:
            return ChannelRows(y, {}, {}, np.zeros_like(row), {}, None)
        given, designs, subject = jax.tree.map(np.nan_to_num, table.take(row)[1:4])
        least_sd = None if table.least_sd is None else np.full(row.shape, table.least_sd)
        return ChannelRows(y, given, designs, subject, {}, None, least_sd)

    moves, known = rows.moves, np.full(rows.n_rows, n_states) if rows.known is None else rows.known
    if moves is not None and not moves.n_distinct:
        moves = moves._replace(
            distinct=jax.tree.map(
                lambda part: np.resize(part, (1, *part.shape[1:])), moves.distinct
            )
        )
    arriving = moves and moves.distinct.take(rows.arriving(moves)[row])
    if isinstance(arriving, Spans):
        is_span = ~ended & (step > 0)
        arriving = arriving._replace(
            is_watched=arriving.is_watched & is_span, ends_in_exact=arriving.ends_in_exact & is_span
        )
    steps = Steps(
        step[:, 0] == 0,
        arriving,
        tuple(map(by_step, channels, rows.tables)),
        np.where(ended, n_states, known[row]),
    )
    return Panel(rows.initial and rows.initial.distinct.take(rows.initial.codes[sequence]), steps)
