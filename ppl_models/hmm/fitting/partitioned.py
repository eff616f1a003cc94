"""Bind a hidden Markov model to a Dask DataFrame, learning to read it over all the partitions."""

from typing import Any

import numpy as np
import pandas as pd

from ppl_models.core.errors import DataError
from ppl_models.execution.parts import Parts
from ppl_models.hmm.data.encoding import Reader, SequenceEncoding, observations, symbols_of
from ppl_models.hmm.data.reading import read_frame, with_steps
from ppl_models.hmm.data.sequences import Sequences
from ppl_models.hmm.problem import PILOT, BoundHMM
from ppl_models.hmm.specification import MarkovSpecification
from ppl_models.observations.categorical import MAX_SYMBOLS
from ppl_models.observations.channel import Channel
from ppl_models.regression.formulas import MAX_TERMS, Design, variables
from ppl_models.results.partitioned import Partitioned, Rows, kept_frames
from ppl_models.tables import columns, statistics
from ppl_models.tables.partitions import Partitions, as_dask_frame, joined
from ppl_models.tables.times import Clock, Intervals

# Transforms that learn from the data, such as a spline's knots, see up to so many of its rows.
_SPLINE_ROWS = 1_000_000


def partitions(model: MarkovSpecification, data: Any, fitted: Any) -> Partitions:
    frame = as_dask_frame(data, model.observed_columns[0])
    roles = (name for name in (model.known, model.weights) if name is not None)
    optional = [name for name in roles if not fitted or name in (*frame.columns, frame.index.name)]
    # A new subject's effects are estimated from all of that subject's sequences.
    keys = [model.subject] if model.key_columns and model.subject else model.key_columns
    return Partitions(frame, [*model.columns, *optional], keys)


def _reader(frame: pd.DataFrame, model: MarkovSpecification, clock: Clock | None) -> Reader:
    frame = read_frame(model, frame, training=True)
    sequences = Sequences.of(frame, model.sequence, model.order)
    return Reader(model, frame, with_steps(model, frame, sequences, clock))


def _intervals(frame: pd.DataFrame, model: MarkovSpecification) -> Intervals:
    frame = read_frame(model, frame, training=True)
    return Sequences.of(frame, model.sequence, model.order).intervals()


def _observations(
    frame: pd.DataFrame, model: MarkovSpecification, channel: Channel, symbols: Any
) -> Any:
    return observations(model, read_frame(model, frame, training=True), channel, symbols)


def _formula_rows(reader: Reader, stem: str) -> pd.DataFrame:
    formula = reader.model.formulas[stem]
    return reader.rows_for(stem, formula)[list(variables(formula.plain))]


def _witnesses(rows: pd.DataFrame, share: float) -> pd.DataFrame:
    """Rows that show every level and both ends of every column, and a ``share`` of the rest."""
    chosen = statistics.evenly(len(rows), share)
    for _, column in rows.items():
        chosen[np.flatnonzero(~column.duplicated())[: MAX_TERMS + 1]] = True
        if column.dtype.kind in "iuf" and column.notna().any():
            chosen[[column.argmin(), column.argmax()]] = True
    return rows[chosen]


def _design(readers: Parts, stem: str, model: MarkovSpecification, n_rows: int) -> Design:
    formula, rows = model.formulas[stem].plain, readers.derive(_formula_rows, stem)
    shown = joined(rows.map(_witnesses, PILOT / n_rows))
    if not len(shown):
        raise DataError(f"No row is left for the formula of {stem!r}: the sequences are too short.")
    design = Design.learn(formula, shown)
    if design.transform_state and n_rows > PILOT:
        design = Design.learn(formula, joined(rows.map(_witnesses, _SPLINE_ROWS / n_rows)))
    return design.scaled_to(rows.derive(design.raw_columns))


def _sample(reader: Reader, share: float) -> tuple[pd.DataFrame, tuple[int, ...]]:
    positions = reader.sequences.sample(int(share * len(reader.frame)) + 1)
    return reader.by_step(positions), reader.pinned()


def bind(model: MarkovSpecification, source: Partitions) -> Partitioned:
    if model.subject is not None:
        raise DataError(
            "Random intercepts cannot be fitted on a Dask DataFrame. Fit a sample of the subjects "
            f"in memory, or one model each with by={model.subject!r} and no (1 | ...) term."
        )
    frames, n_rows = kept_frames(source)
    profiles = []
    for channel in model.channels:
        shown = (
            joined(frames.map(columns.distinct, channel.columns[0], MAX_SYMBOLS + 2))
            if channel.family.is_symbolic
            else None
        )
        symbols = symbols_of(channel, shown, model.fixed)
        profiles.append(
            channel.family.profile(frames.derive(_observations, model, channel, symbols), symbols)
        )
    clock = None
    if model.order is not None and model.gaps != "ignore":
        clock = Clock.learn(frames.derive(_intervals, model))
    readers = frames.derive(_reader, model, clock)
    designs = {stem: _design(readers, stem, model, n_rows) for stem in model.formulas}
    samples, pinned = zip(*readers.map(_sample, PILOT / n_rows), strict=True)
    encoding = SequenceEncoding(
        tuple(profiles), designs, (), tuple(sorted(set().union(*pinned))), clock
    )
    template = BoundHMM(model, encoding, None)
    return Partitioned.of(
        template,
        Rows(source, template.on_partition),
        frames,
        template.on_steps(joined(samples)),
    )
