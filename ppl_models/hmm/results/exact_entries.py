"""Simulate a chain move by move, so that each entry into an exact state has its very time."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from ppl_models.core.errors import require_room
from ppl_models.core.parameters import Values
from ppl_models.hmm.continuous.spans import Spans
from ppl_models.hmm.data.bound import BoundSequences
from ppl_models.hmm.results.dynamics import CovariateRows
from ppl_models.tables.sequences import LEVELS

MAX_MOVES = 200_000


class Records(NamedTuple):
    """The states that are seen, each at a time ``elapsed`` since a scheduled row's ``position``."""

    position: Int[np.ndarray, " record"]
    elapsed: Float[np.ndarray, " record"]
    state: Int[np.ndarray, " record"]


def _records(
    bound: BoundSequences,
    draw: Values,
    first: Int[np.ndarray, " sequence"],
    rng: np.random.Generator,
) -> Records:
    """Gillespie's algorithm, for all the sequences at once."""
    sequences, moves, rates = bound.sequences, bound.rows.moves, bound.model.chain.rates
    assert rates and moves and isinstance(moves.distinct, Spans)
    goes_on = np.append(sequences.continues[1:], False)
    span_of = np.cumsum(goes_on) - 1
    lengths = moves.distinct.length[moves.codes]
    leaving = bound.training_data.iloc[sequences.leaving]
    generators = CovariateRows(bound, leaving).generators(draw)[0] if len(leaving) else None
    found = [now := Records(sequences.starts, np.zeros(len(first)), first)]
    while (is_active := goes_on[now.position] & ~rates.is_final[now.state]).any():
        n_moves = len(found) - int(sequences.lengths.max())
        require_room("The number of moves in a sequence", n_moves, MAX_MOVES, "Use shorter gaps.")
        position, elapsed, state = (part[is_active] for part in now)
        assert generators is not None
        with np.errstate(divide="ignore"):
            own = generators[span_of[position], state].clip(0)
            waits = rng.standard_exponential(own.shape) / np.abs(own)
        elapsed = elapsed + waits.min(1)
        has_moved = elapsed < lengths[span_of[position]]
        now = Records(
            position + ~has_moved,
            np.where(has_moved, elapsed, 0),
            np.where(has_moved, waits.argmin(1), state),
        )
        found.append(Records(*(part[~has_moved | rates.is_exact[now.state]] for part in now)))
    every = Records(*map(np.concatenate, zip(*found, strict=True)))
    return Records(*(part[np.argsort(every.position, kind="stable")] for part in every))


def with_entries(
    bound: BoundSequences,
    frame: pd.DataFrame,
    draw: Values,
    first: Int[np.ndarray, " sequence"],
    rng: np.random.Generator,
) -> tuple[pd.DataFrame, Int[np.ndarray, " row"]]:
    """The rows of a study whose visits are scheduled as in ``frame``, and the state at each.

    ``bound`` is bound to that frame, and the sequences begin in the states ``first``. Each entry
    into an exact state adds a row, with the covariates of the row before. None follows a death.
    """
    records, timescale, time = (
        _records(bound, draw, first, rng),
        bound.encoding.timescale,
        bound.model.time,
    )
    assert timescale is not None
    rows = bound.sequences.rows[records.position]
    times = timescale.later(bound.training_data[time].iloc[rows], records.elapsed)
    result = frame.iloc[rows]
    if frame.index.names != LEVELS:
        in_index = [
            name
            for name in bound.model.columns
            if name in frame.index.names and name not in frame.columns
        ]
        result = (result.reset_index(in_index) if in_index else result).reset_index(drop=True)
    result[time] = times.array
    return result, records.state
