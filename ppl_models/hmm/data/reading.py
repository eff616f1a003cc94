"""The columns that a hidden Markov model reads, checked as they come in."""

from typing import Any

import pandas as pd

from ppl_models.hmm.data import gaps
from ppl_models.hmm.data.sequences import Sequences
from ppl_models.hmm.specification import MarkovSpecification
from ppl_models.observations.reading import refuse_suspects
from ppl_models.tables import columns
from ppl_models.tables.keys import with_unified_keys
from ppl_models.tables.sequences import long_frame
from ppl_models.tables.times import Clock


def read_frame(model: MarkovSpecification, data: Any, *, training: bool) -> pd.DataFrame:
    """The columns that the model reads. New data may lack known states and weights."""
    frame = long_frame(data, model.observed_columns)
    optional = [
        name
        for name in (model.known, model.weights)
        if name is not None and (training or columns.has(frame, name))
    ]
    frame = columns.select(frame, [*model.columns, *optional])
    keys = [*model.key_columns, *{model.subject} - {None}]
    refuse_suspects(model, frame, [*keys, model.order], training=training)
    return with_unified_keys(frame, keys)


def with_steps(
    model: MarkovSpecification, frame: pd.DataFrame, sequences: Sequences, clock: Clock | None
) -> Sequences:
    """The sequences of a frame's rows, with any unobserved steps that ``gaps=`` asks for."""
    if model.gaps != "missing":
        return sequences
    return gaps.through_holes(sequences, clock, frame[model.order])
