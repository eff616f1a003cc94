"""The columns that a hidden Markov model reads, checked as they come in."""

from typing import Any

import numpy as np
import pandas as pd

from ppl_models.hmm.continuous.timescale import read_times
from ppl_models.hmm.data import gaps
from ppl_models.hmm.data.known import hashable_cells
from ppl_models.hmm.data.sequences import Sequences
from ppl_models.hmm.specification import MarkovSpecification
from ppl_models.observations.reading import refuse_suspects
from ppl_models.tables import columns, labels
from ppl_models.tables.keys import with_unified_keys
from ppl_models.tables.sequences import long_frame
from ppl_models.tables.times import Clock


def read_frame(model: MarkovSpecification, data: Any, *, training: bool) -> pd.DataFrame:
    """The columns that the model reads. New data may lack known states and weights."""
    frame = long_frame(data, model.response_columns)
    optional = [
        name
        for name in (model.known, model.weights)
        if name is not None and (training or columns.has(frame, name))
    ]
    frame = columns.select(frame, [*model.columns, *optional])
    keys = [*model.key_columns, *{model.subject} - {None}]
    refuse_suspects(model, frame, [*keys, model.sorted_by], training=training)
    if model.time is not None:
        read_times(frame[model.time])
    if model.known in optional:
        frame[model.known] = hashable_cells(frame[model.known]).array
    return with_unified_keys(frame, keys)


def sequences_of(model: MarkovSpecification, frame: pd.DataFrame) -> Sequences:
    """The frame's rows in order. Of the rows at one time, an exact death is the last."""
    rates = model.chain.rates
    sequences = Sequences.of(frame, model.sequence, model.sorted_by, ties=rates is not None)
    if not (rates and rates.is_final.any()) or sequences.intervals().lengths().all():
        return sequences
    deaths = [model.state_labels[state] for state in np.flatnonzero(rates.is_final)]
    symbolic = [c.columns[0] for c in model.channels if c.family.is_symbolic]
    is_death = np.zeros(len(frame), bool)
    for name in {model.known, *symbolic}.intersection(frame.columns):
        codes, found = pd.factorize(frame[name])
        is_death |= np.append(labels.positions_in(deaths, found) >= 0, False)[codes]
    return sequences.with_last_in_ties(is_death)


def with_steps(
    model: MarkovSpecification, frame: pd.DataFrame, sequences: Sequences, clock: Clock | None
) -> Sequences:
    """The sequences of a frame's rows, with any unobserved steps that ``gaps=`` asks for."""
    if model.gaps != "missing":
        return sequences
    return gaps.through_holes(sequences, clock, frame[model.order])
