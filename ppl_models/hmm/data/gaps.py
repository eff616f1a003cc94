"""What ``gaps=`` does about holes in the column that orders a sequence."""

from collections.abc import Hashable

import numpy as np
import pandas as pd

from ppl_models.core.errors import DataError, require_room
from ppl_models.execution.parts import Parts
from ppl_models.hmm.data.sequences import Sequences
from ppl_models.results.findings import Finding
from ppl_models.tables import columns
from ppl_models.tables.times import TOLERANCE, Clock

MAX_UNOBSERVED = 20_000_000

_IRREGULAR = "For irregular times, name the column in time= instead of order=."


def clock_of(sequences: Sequences, gaps: str | None) -> Clock | None:
    """The usual step of these sequences, unless there is no order or its holes are ignored."""
    if sequences.times is None or gaps == "ignore":
        return None
    if sequences.counts_by_one:
        return Clock(n_intervals=sequences.n_steps - len(sequences.lengths))
    return Clock.learn(Parts([sequences.intervals()]))


def through_holes(sequences: Sequences, clock: Clock | None, order: pd.Series) -> Sequences:
    """``sequences`` with an unobserved step for each one that ``order`` passes over.

    A ``clock`` that has seen no interval is learnt from these sequences instead.
    """
    if clock is None or not clock.n_intervals:
        clock = clock_of(sequences, "missing")
    assert clock is not None
    intervals = sequences.intervals()
    if clock.is_timed != (intervals.times.kind == "times"):
        kind = "dates or durations" if clock.is_timed else "numbers"
        raise DataError(f"Column {order.name!r} held {kind} in training, and must do so now.")
    steps = clock.steps(intervals)
    whole, uneven = np.maximum(np.rint(steps), 1), np.zeros(len(order), bool)
    uneven[intervals.after] = np.abs(steps - whole) > TOLERANCE
    columns.refuse_rows(
        order,
        uneven,
        f"is not a whole number of steps ({clock.describe_step()}) after the value before it",
        f"gaps='missing' needs a regular grid: round the column to one, or use gaps='ignore'. "
        f"{_IRREGULAR}",
    )
    n_unobserved = int(whole.sum()) - len(whole)
    require_room(
        f"The number of steps that the holes in {order.name!r} pass over",
        n_unobserved,
        MAX_UNOBSERVED,
        "Round the column to a coarser grid, or begin a new sequence after a long hole.",
    )
    return sequences.with_unobserved(whole.astype(np.intp)) if n_unobserved else sequences


def findings(clock: Clock | None, order: Hashable) -> list[Finding]:
    """What to say of holes when the model does not say what they mean."""
    if clock is None or not clock.n_holes:
        return []
    message = (
        f"{clock.n_holes:,} steps of {order!r}, out of {clock.n_intervals:,}, are not of the usual "
        f"length ({clock.describe_step()}), and were each taken as a single step."
    )
    remedy = (
        "Give the model gaps='missing' if time passed unobserved, or gaps='ignore' if each row "
        "does follow the one before."
    )
    if clock.has_only_holidays:
        return [Finding("gaps", False, f"{message} They look like holidays.", remedy)]
    return [Finding("gaps", True, message, f"{remedy} {_IRREGULAR}")]
