"""Learn the channels' profiles and the formulas' designs over all of a Dask DataFrame."""

from collections.abc import Callable, Hashable

import numpy as np
import pandas as pd

from ppl_models.execution.parts import Parts
from ppl_models.observations.arguments import Profile
from ppl_models.observations.categorical import MAX_SYMBOLS
from ppl_models.observations.channel import Channel
from ppl_models.observations.family import Observed
from ppl_models.observations.reading import observations, symbols_of
from ppl_models.observations.specification import ChannelSpecification
from ppl_models.regression.formulas import MAX_TERMS, Design
from ppl_models.tables import columns, statistics
from ppl_models.tables.partitions import joined

# Transforms that learn from the data, such as a spline's knots, see up to so many of its rows.
_SPLINE_ROWS = 1_000_000

# Selects and checks the columns that a model reads.
type Check = Callable[[pd.DataFrame], pd.DataFrame]


def _observations(
    frame: pd.DataFrame,
    check: Check,
    model: ChannelSpecification,
    channel: Channel,
    symbols: tuple[Hashable, ...],
) -> Observed:
    return observations(model, check(frame), channel, symbols)


def profiles_of(model: ChannelSpecification, frames: Parts, check: Check) -> tuple[Profile, ...]:
    """Each channel's `Profile`, over all the frames."""
    profiles = []
    for channel in model.channels:
        shown = (
            joined(frames.map(columns.distinct, channel.columns[0], MAX_SYMBOLS + 2))
            if channel.family.is_symbolic
            else None
        )
        symbols = symbols_of(channel, shown, model.fixed)
        observed = frames.derive(_observations, check, model, channel, symbols)
        profiles.append(channel.family.profile(observed, symbols))
    return tuple(profiles)


def _sample_with_extremes(rows: pd.DataFrame, share: float) -> pd.DataFrame:
    """Rows that show every level and both ends of every column, and a ``share`` of the rest."""
    chosen = statistics.evenly(len(rows), share)
    for _, column in rows.items():
        chosen[np.flatnonzero(~column.duplicated())[: MAX_TERMS + 1]] = True
        if column.dtype.kind in "iuf" and column.notna().any():
            chosen[[column.argmin(), column.argmax()]] = True
    return rows[chosen]


def design_of(formula: str, rows: Parts, n_rows: int, n_sampled: int) -> Design:
    """Learn a formula's `Design`: its levels from a sample, and its scales from all the rows.

    ``rows`` are frames of the formula's variables, with ``n_rows`` in all.
    """
    design = Design.learn(formula, joined(rows.map(_sample_with_extremes, n_sampled / n_rows)))
    if design.transform_state and n_rows > n_sampled:
        design = Design.learn(
            formula, joined(rows.map(_sample_with_extremes, _SPLINE_ROWS / n_rows))
        )
    return design.scaled_to(rows.derive(design.raw_columns))
