"""Simulated data in the shape of the user's own."""

from typing import Any

import numpy as np
import pandas as pd

from ppl_models.core.errors import DataError, require_count, require_room
from ppl_models.core.limits import MAX_SIMULATED
from ppl_models.core.names import unused
from ppl_models.core.parameters import Values
from ppl_models.execution.mapping import count_draws, take_draws
from ppl_models.hmm.data.bound import BoundSequences
from ppl_models.hmm.results import queries, subjects
from ppl_models.hmm.specification import MarkovSpecification
from ppl_models.tables import columns
from ppl_models.tables.containers import to_pandas
from ppl_models.tables.sequences import like_input, long_frame


def _blank(model: MarkovSpecification, n_sequences: int, length: int) -> pd.DataFrame:
    require_count("n_sequences", n_sequences)
    require_count("length", length)
    size = int(n_sequences) * int(length) * len(model.columns)
    require_room("Sequences x length x columns", size, MAX_SIMULATED, "Simulate in parts.")
    blank = np.full((n_sequences, length, len(model.observed_columns)), np.nan)
    frame = long_frame(
        blank
        if model.sequence is None and n_sequences > 1
        else blank.reshape(n_sequences * length, -1),
        model.observed_columns,
    )
    for name, values in (
        (model.order, np.arange(len(frame)) % length),
        *((name, np.arange(len(frame)) // length) for name in reversed(model.key_columns)),
    ):
        if name is not None:
            frame.insert(0, name, values)
    return frame


def simulate_like(
    problem: BoundSequences,
    sample: Values,
    data: Any,
    n_sequences: int,
    length: int | None,
    rng: np.random.Generator,
    states: bool,
) -> Any:
    model, observed = problem.model, problem.model.observed_columns
    if (data is not None and length is not None) or (n_sequences != 1 and length is None):
        raise DataError("Pass either data, or length= with n_sequences=.")
    if data is None:
        data = problem.training_data if length is None else _blank(model, n_sequences, length)
    data = to_pandas(data)
    frame = long_frame(data, observed).copy()
    for channel in model.channels:
        if len(model.given(channel)) == len(channel.family.given):
            frame[list(channel.columns)] = np.nan
        else:
            columns.select(frame, channel.columns)
    chosen = take_draws(sample, rng.integers(count_draws(sample), size=1))
    # Stale known states would contradict the new path.
    unknown = frame.drop(columns=[model.known], errors="ignore")
    bound, values = subjects.with_new(problem, unknown, chosen, rng.standard_normal)
    path, y = (
        bound.sequences.unsort(part[:, 0])
        for part in queries.simulate(bound, values, rng.integers(2**31, size=1))
    )
    for channel, profile in zip(model.channels, bound.encoding.profiles, strict=True):
        for name, drawn in zip(channel.columns, y[:, channel.span].T, strict=True):
            frame[name] = channel.family.write(drawn, profile)
    hidden = pd.Series(pd.Index(model.state_labels, tupleize_cols=False).array[path], frame.index)
    if model.known is not None and model.known in frame:
        frame[model.known] = hidden.where(frame[model.known].notna().to_numpy())
    if states:
        frame[unused("hidden_state", frame.columns)] = hidden
    return like_input(frame, data, observed)
