"""Bind a hidden Markov model to a Dask DataFrame, learning to read it over all the partitions."""

import functools
from typing import Any

import pandas as pd

from ppl_models.core.errors import DataError
from ppl_models.execution.parts import Parts
from ppl_models.hmm.continuous.entries import markers_of
from ppl_models.hmm.continuous.timescale import Timescale
from ppl_models.hmm.data.encoding import Reader, SequenceEncoding
from ppl_models.hmm.data.reading import read_frame, sequences_of, with_steps
from ppl_models.hmm.problem import SEARCH_ROWS, BoundHMM
from ppl_models.hmm.specification import MarkovSpecification
from ppl_models.observations.partitioned import design_of, profiles_of
from ppl_models.regression.formulas import Design, variables
from ppl_models.results.partitioned import Partitioned, Rows, kept_frames
from ppl_models.tables.partitions import Partitions, as_dask_frame, joined
from ppl_models.tables.times import Clock, Intervals


def partitions(model: MarkovSpecification, data: Any, fitted: BoundHMM | None) -> Partitions:
    """Describe the data's partitions, which must keep each sequence or subject together."""
    frame = as_dask_frame(data, model.response_columns[0])
    roles = (name for name in (model.known, model.weights) if name is not None)
    optional = [name for name in roles if not fitted or name in (*frame.columns, frame.index.name)]
    # A new subject's effects are estimated from all of that subject's sequences.
    keys = [model.subject] if model.key_columns and model.subject else model.key_columns
    return Partitions(frame, list(dict.fromkeys([*model.columns, *optional])), keys)


def _reader(frame: pd.DataFrame, model: MarkovSpecification, clock: Clock | None) -> Reader:
    frame = read_frame(model, frame, training=True)
    return Reader(model, frame, with_steps(model, frame, sequences_of(model, frame), clock))


def _intervals(frame: pd.DataFrame, model: MarkovSpecification) -> Intervals:
    frame = read_frame(model, frame, training=True)
    return sequences_of(model, frame).intervals()


def _formula_rows(reader: Reader, prefix: str) -> pd.DataFrame:
    formula = reader.model.formulas[prefix]
    return reader.rows_for(prefix, formula)[list(variables(formula.plain))]


def _design(readers: Parts, prefix: str, model: MarkovSpecification, n_rows: int) -> Design:
    rows = readers.derive(_formula_rows, prefix)
    if not rows.total(len):
        raise DataError(
            f"No row is left for the formula of {prefix!r}: the sequences are too short."
        )
    return design_of(model.formulas[prefix].plain, rows, n_rows, SEARCH_ROWS)


def _sample(
    reader: Reader, share: float
) -> tuple[pd.DataFrame, tuple[int, ...], tuple[tuple[int, ...], ...]]:
    """Return some of a partition's rows, with its known states and its censored sets of states."""
    positions = reader.sequences.sample(int(share * len(reader.frame)) + 1)
    known = reader.known
    return reader.by_step(positions), known.pinned if known else (), known.sets if known else ()


def bind(model: MarkovSpecification, source: Partitions) -> Partitioned[BoundHMM]:
    """Learn the encoding from all the partitions, and take a sample of rows for the starts."""
    if model.subject is not None:
        raise DataError(
            "Random intercepts cannot be fitted on a Dask DataFrame. Fit a sample of the subjects "
            f"in memory, or one model each with by={model.subject!r} and no (1 | ...) term."
        )
    frames, n_rows = kept_frames(source)
    profiles = profiles_of(model, frames, functools.partial(read_frame, model, training=True))
    clock = timescale = None
    if model.time is not None:
        timescale = Timescale.learn(frames.derive(_intervals, model), model.time_unit)
    if model.order is not None and model.gaps != "ignore":
        clock = Clock.learn(frames.derive(_intervals, model))
    readers = frames.derive(_reader, model, clock)
    designs = {prefix: _design(readers, prefix, model, n_rows) for prefix in model.formulas}
    samples, pinned, sets = zip(*readers.map(_sample, SEARCH_ROWS / n_rows), strict=True)
    encoding = SequenceEncoding(
        profiles,
        designs,
        (),
        tuple(sorted(set().union(*pinned))),
        clock,
        censored=tuple(sorted(set().union(*sets))),
        timescale=timescale,
        markers=markers_of(model, profiles, model.fixed),
    )
    template = BoundHMM(model, encoding, None)
    return Partitioned.of(
        template,
        Rows(source, template.on_partition),
        frames,
        template.on_steps(joined(samples)),
    )
