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
from ppl_models.hmm.results import endings, exact_entries, queries
from ppl_models.hmm.specification import MarkovSpecification
from ppl_models.results import subjects
from ppl_models.tables import columns
from ppl_models.tables.containers import to_pandas
from ppl_models.tables.sequences import like_input, long_frame


def _blank(model: MarkovSpecification, n_sequences: int, length: int) -> pd.DataFrame:
    """Return a frame of ``n_sequences`` sequences of this ``length``, with nothing observed."""
    require_count("n_sequences", n_sequences)
    require_count("length", length)
    size = int(n_sequences) * int(length) * len(model.columns)
    require_room("Sequences x length x columns", size, MAX_SIMULATED, "Simulate in parts.")
    blank = np.full((n_sequences, length, len(model.response_columns)), np.nan)
    frame = long_frame(
        blank
        if model.sequence is None and n_sequences > 1
        else blank.reshape(n_sequences * length, -1),
        model.response_columns,
    )
    for name, values in (
        (model.sorted_by, np.arange(len(frame)) % length),
        *((name, np.arange(len(frame)) // length) for name in reversed(model.key_columns)),
    ):
        if name is not None:
            frame.insert(0, name, values)
    return frame


def _unknown(model: MarkovSpecification, frame: pd.DataFrame) -> pd.DataFrame:
    """``frame`` without its known states, which would contradict a new path."""
    unknown = frame.drop(columns=[model.known], errors="ignore")
    if not model.channels:
        unknown[model.known] = np.nan
    return unknown


def _write_known(
    model: MarkovSpecification, frame: pd.DataFrame, hidden: pd.Series, path: np.ndarray
) -> None:
    """States are known where the frame's were, and wherever the model sees them."""
    rates, has_column = model.chain.rates, model.known in frame
    is_known = frame[model.known].notna().to_numpy() if has_column else np.zeros(len(frame), bool)
    if not model.channels and not is_known.any():
        is_known = ~is_known
    if rates and rates.exact:
        is_known = is_known | rates.is_exact[path]
        # Nothing is measured at a death.
        measured = (c for c in model.channels if not c.family.is_symbolic)
        for name in (name for channel in measured for name in channel.columns):
            frame[name] = frame[name].mask(rates.is_final[path])
    if model.known is not None and (has_column or is_known.any()):
        frame[model.known] = hidden.where(is_known).array


def _ending_alike(
    bound: BoundSequences, frame: pd.DataFrame, draw: Values, seeds: np.ndarray
) -> endings.Simulated | None:
    """A simulation that ends as the frame's own observations do, if it has any that can be read."""
    try:
        return endings.ending_alike(bound.on_partition(frame), draw, seeds)
    except DataError:
        return None


def simulate_like(
    problem: BoundSequences,
    sample: Values,
    data: Any,
    n_sequences: int,
    length: int | None,
    rng: np.random.Generator,
    states: bool,
    *,
    is_fitted: bool,
) -> Any:
    """Simulate data in the form of ``data``, as `HMMFit.simulate` describes.

    Sequences end as the data's do, except by default for known parameters (not ``is_fitted``),
    which did not come from the training data.
    """
    model, observed = problem.model, problem.model.response_columns
    if (data is not None and length is not None) or (n_sequences != 1 and length is None):
        raise DataError("Pass either data, or length= with n_sequences=.")
    is_like_data = length is None and (is_fitted or data is not None)
    if data is None:
        data = problem.training_data if length is None else _blank(model, n_sequences, length)
    data = to_pandas(data)
    given = long_frame(data, observed)
    frame = given.copy()
    for channel in model.channels:
        if len(model.given(channel)) == len(channel.family.given):
            frame[list(channel.columns)] = np.nan
        else:
            columns.select(frame, channel.columns)
    draw = take_draws(sample, rng.integers(count_draws(sample), size=1))
    bound, values = subjects.with_new_subjects(
        problem, _unknown(model, frame), draw, rng.standard_normal
    )
    seeds = rng.integers(2**31, size=1)
    alike = _ending_alike(bound, given, values, seeds) if is_like_data else None
    path, y = (part[:, 0] for part in alike or queries.simulate(bound, values, seeds))
    is_rescheduled = model.chain.has_exact and not alike
    if is_rescheduled:
        frame, path = exact_entries.with_entries(
            bound, frame, values, path[bound.sequences.starts], rng
        )
        bound = bound.on_partition(_unknown(model, frame))
        path = bound.sequences.sort(path)
        y, is_over = (
            queries.observations_along(bound, values, path, seeds),
            np.zeros(len(path), bool),
        )
    elif alike:
        is_over = np.isnan(y).all(1)
    else:
        is_over = endings.after_the_end(endings.endings_in(problem, draw), bound, path, y)
    path, y, is_over = map(bound.sequences.unsort, (path, y, is_over))
    for channel, profile in zip(model.channels, bound.encoding.profiles, strict=True):
        for name, drawn in zip(channel.columns, y[:, channel.span].T, strict=True):
            frame[name] = channel.family.write(np.where(is_over, 0, drawn), profile)
    hidden = pd.Series(pd.Index(model.state_labels, tupleize_cols=False).array[path], frame.index)
    _write_known(model, frame, hidden, path)
    if states:
        frame[unused("hidden_state", frame.columns)] = hidden
    if is_rescheduled:
        return frame
    if is_over.any() and not alike and isinstance(data, pd.DataFrame):
        return frame[~is_over]
    for name in observed if is_over.any() else ():
        frame[name] = frame[name].mask(is_over)
    return like_input(frame, data, observed)
