"""Forecasts: exact state probabilities and means, and intervals by simulation."""

from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from ppl_models.core import circular
from ppl_models.core.arrays import Numbers, random_key
from ppl_models.core.errors import DataError, listed, plain, require_room
from ppl_models.core.limits import MAX_SIMULATED
from ppl_models.core.names import unused
from ppl_models.core.parameters import Values
from ppl_models.execution import hardware
from ppl_models.execution.mapping import count_draws, over_draws
from ppl_models.execution.workers import in_parallel
from ppl_models.hmm import simulation
from ppl_models.hmm.data.bound import BoundSequences
from ppl_models.hmm.data.prepared import PreparedSequences
from ppl_models.hmm.data.sequences import Sequences
from ppl_models.hmm.kernel import states
from ppl_models.hmm.results import queries
from ppl_models.hmm.results.occupancy import read_spans
from ppl_models.tables import columns
from ppl_models.tables.keys import key_text, with_unified_keys
from ppl_models.tables.sequences import SEQUENCE_LEVEL, long_frame

PATHS, MOST_PATHS = 4000, 64_000
# Steps ahead x sequences x columns whose paths are held together.
_AT_A_TIME = 256
_PARTS = ("mean", "lower", "upper")


class Future(NamedTuple):
    """The cells of each sequence's last row and steps ahead, and its ``recent`` observations."""

    step: Int[Numbers, "1+ahead sequence"]
    lane: Int[Numbers, "1+ahead sequence"]
    recent: Float[Numbers, "lag column sequence"]


def steps_ahead(bound: BoundSequences, horizon: int, time: Any) -> Float[np.ndarray, " ahead"]:
    """How far past a sequence's last row each row of its forecast is."""
    if time is None:
        require_room("The horizon", horizon, MAX_SIMULATED // PATHS, "Forecast in parts.")
        return np.arange(1, horizon + 1)
    if bound.model.time is None or horizon != 1:
        raise DataError("time= takes the place of horizon, in a model of continuous time.")
    spans = np.atleast_1d(read_spans(bound, time))
    if (np.diff(spans) < 0).any():
        raise DataError(f"The times of a forecast must be in ascending order, but are {time!r}.")
    return spans


def _future_covariates(
    bound: BoundSequences, future: pd.DataFrame, wanted: list[Hashable], horizon: int
) -> pd.DataFrame:
    """Those of the ``wanted`` columns that ``future`` has, with a row per sequence and step."""
    model, ids = bound.model, bound.sequences.ids
    keys = [name for name in model.key_columns if columns.has(future, name)]
    order = [name for name in (model.sorted_by,) if columns.has(future, name)]
    supplied = [name for name in wanted if columns.has(future, name)]
    # Once any key is given all are needed, and `select` names the one that is not.
    keys = keys and model.key_columns
    future = with_unified_keys(columns.select(future, [*keys, *order, *supplied]), keys)
    own = Sequences.of(
        future,
        model.sequence if keys else None,
        model.sorted_by if order else None,
        ties=model.time is not None,
    )
    places = {key_text(key): i for i, key in enumerate(own.ids)}
    chosen = [places.get(key_text(key), -1) for key in ids] if keys or len(places) > 1 else [0]
    if (own.lengths != horizon).any() or sorted(chosen) != list(range(len(places))):
        raise DataError(
            f"future needs {horizon} rows for each sequence of the data, or {horizon} rows for all."
        )
    rows = own.rows.reshape(-1, horizon)[np.broadcast_to(chosen, len(ids))]
    return future[supplied].iloc[rows.ravel()]


def _with_future(
    bound: BoundSequences, spans: Float[np.ndarray, " ahead"], future: Any
) -> tuple[BoundSequences, pd.Index]:
    """The data with unobserved rows these ``spans`` after each sequence, and labels for them."""
    model, sequences, horizon = bound.model, bound.sequences, len(spans)
    timescale, spans = bound.encoding.timescale, np.tile(spans, len(sequences.ids))
    past = bound.reader.by_step().reset_index(drop=True)
    lasts = sequences.starts + sequences.lengths - 1
    ahead = past.iloc[np.repeat(lasts, horizon)].reset_index(drop=True)
    ahead[[name for name in (*model.observed_columns, model.known) if name in ahead]] = np.nan
    keys = {*model.key_columns, model.sorted_by, model.subject, *model.response_columns}
    needed = [name for name in model.columns if name not in keys]
    if future is not None:
        wanted = needed if timescale is None else [*needed, model.time]
        supplied = _future_covariates(bound, long_frame(future, needed), wanted, horizon)
        if timescale and model.time in supplied:
            spans = timescale.between(ahead[model.time], supplied.pop(model.time))
        ahead[supplied.columns] = supplied.reset_index(drop=True)
        needed = [name for name in needed if name not in supplied]
    if timescale:
        ahead[model.time] = timescale.later(ahead[model.time], spans)
        past[model.time] = timescale.later(past[model.time], np.zeros(len(past)))
    # A covariate that never changed within a sequence is carried on.
    changing = [
        name for name in needed if (past[name].groupby(sequences.owner).nunique() > 1).any()
    ]
    if changing and (
        horizon > 1
        or any(
            name in formula.columns
            for prefix, formula in model.formulas.items()
            if prefix != model.chain.moves.name
            for name in changing
        )
    ):
        raise DataError(
            f"The forecast needs future values of {listed(changing)}. Pass them as future=."
        )

    owner = np.concatenate([sequences.owner, np.repeat(np.arange(len(lasts)), horizon)])
    frame = pd.concat([past, ahead], ignore_index=True)
    extended = Sequences(
        np.argsort(owner, kind="stable"), sequences.lengths + horizon, sequences.ids
    )
    ids, names = sequences.ids.repeat(horizon), model.key_columns or [SEQUENCE_LEVEL]
    ids = ids.set_names([None] * ids.nlevels)
    levels = map(ids.get_level_values, range(ids.nlevels))
    index = pd.MultiIndex.from_arrays(
        [*levels, spans],
        names=[*names, unused("ahead", names)],
    )
    return bound.on_rows(frame, extended), index


def _future_cells(bound: BoundSequences, horizon: int) -> Future:
    sequences, model = bound.sequences, bound.model
    last = sequences.starts + sequences.lengths - horizon - 1
    step, lane = bound.grid.cells_of(last + np.arange(horizon + 1)[:, None])
    recent = np.zeros((model.longest_lag, len(model.observed_columns), len(last)))
    for source, steps in model.lags:
        if source in model.observed_columns:
            positions = last - np.arange(steps)[:, None]
            y = np.where(
                positions < sequences.starts,
                np.nan,
                sequences.sort(columns.numbers(bound.training_data[source]))[positions],
            )
            if np.isnan(y).any():
                raise DataError(
                    f"Sequence {plain(sequences.ids[np.isnan(y).any(0).argmax()])!r} must end in "
                    f"{steps} observed values of {source!r} to be forecast."
                )
            recent[:steps, model.observed_columns.index(source)] = y
    return Future(step, lane, recent)


def _one_draw(
    draw: tuple[Values, Array], n_paths: int, data: PreparedSequences, future: Future
) -> Any:
    """State probabilities, exact means where they exist, and simulated observations."""
    values, keys = draw[0], jax.random.split(random_key(draw[1]), (2, n_paths))
    chain = queries.unweighted(values, data)
    beliefs, histories = states.draw_last_rows(chain, (future.step, future.lane), keys[0])
    filtered = beliefs.cells
    codes = jax.tree.map(lambda cells: cells[future.step[1:], future.lane[1:]], data.codes)

    def advance(recent: Array, inputs: Any) -> tuple[Array, Array]:
        history, own, key = inputs
        y = simulation.draw(values, data, history, own, key, recent)
        return simulation.remember(recent, y) if len(recent) else recent, y

    def observations(path: Array, key: Array) -> Float[Array, "ahead column sequence"]:
        steps = path[1:], codes, jax.random.split(key, len(path) - 1)
        return lax.scan(advance, future.recent, steps)[1]

    means = []
    for channel, table, own in zip(data.channels, data.tables, codes, strict=True):
        try:
            mean = channel.family.mean(
                channel.arguments(values, data.parameters, table and table.take(own.ravel()))
            )
            exact = not (table and table.feedback) and not channel.variant.ar
        except NotImplementedError:
            exact = False
        weights = filtered[1:].reshape(-1, filtered.shape[-1], 1)
        weights *= data.transition.shows(channel, filtered.shape[-1])[:, None]
        means.append((weights * mean).sum(1).reshape(*future.step[1:].shape, -1) if exact else None)
    return (
        beliefs.evidence.sum(),
        filtered[1:],
        means,
        jax.vmap(observations)(histories, keys[1]),
        histories[:, 1:] if data.transition.has_exact else None,
    )


def forecast(
    bound: BoundSequences,
    draws: Values,
    spans: Float[np.ndarray, " ahead"],
    future: Any,
    prob: float,
    rng: np.random.Generator,
) -> pd.DataFrame:
    """Return the table of `HMMFit.forecast`, at these ``spans`` past each sequence's end."""
    horizon, count = len(spans), len(bound.sequences.ids)
    width = horizon * len(bound.model.response_columns)
    if count * width * PATHS > MAX_SIMULATED:
        raise DataError(
            f"Steps ahead x sequences x columns is {count * width:,}, and the limit is "
            f"{MAX_SIMULATED // PATHS:,}. Forecast in parts."
        )
    n_paths = (MOST_PATHS if count * width <= 100 else PATHS) if bound.channels else 1
    extended, index = _with_future(bound, spans, future)
    together = min(count, hardware.power_below(_AT_A_TIME / width))
    groups = extended.split([*range(0, count, together), count]) if together < count else [extended]
    seeds = rng.integers(2**31, size=(len(groups), count_draws(draws)))

    def of(i: int) -> pd.DataFrame:
        cells = _future_cells(groups[i], horizon)
        # The last group is filled up to the others' shape, which is already compiled.
        filled = np.arange(together) % len(groups[i].sequences.ids)
        cells = Future(*(part[..., filled] for part in cells))
        each = (-(-n_paths // seeds.shape[1]),)
        evidence, *found = over_draws(
            _one_draw, (draws, seeds[i]), groups[i].prepared_for(draws), cells, static=each
        )
        if not np.isfinite(evidence).all():
            queries.probabilities(bound, draws, "filtered")
        return _tabulated(bound, prob, *found)

    result = pd.concat(in_parallel(of, range(len(groups)))).iloc[: len(index)].set_axis(index)
    return result.droplevel(0) if bound.model.sequence is None and count == 1 else result


def _on_the_circle(
    angles: Float[np.ndarray, "path ahead sequence"],
    resultants: Float[np.ndarray, "draw ahead sequence 2"] | None,
    prob: float,
    middle: float,
) -> list[np.ndarray]:
    """The mean direction, within half a turn of ``middle``, and the ends of an arc about it."""
    if resultants is None:
        mean = circular.mean(angles)
    else:
        cosine, sine = np.moveaxis(resultants.mean(0), -1, 0)
        mean = np.arctan2(sine, cosine)
    mean = circular.wrap(mean, middle)
    return [part.T.ravel() for part in (mean, *circular.interval(angles, prob, middle=mean))]


def _of_the_living(
    paths: Float[np.ndarray, "path ahead sequence column"],
    is_alive: Bool[np.ndarray, "path ahead sequence"],
) -> Float[np.ndarray, "path ahead sequence column"]:
    """Replace each dead path by a copy of a living one; NaN where none is alive."""
    n_alive, living_first = is_alive.sum(0), np.argsort(~is_alive, 0, kind="stable")
    chosen = np.take_along_axis(
        living_first, np.arange(len(paths))[:, None, None] % n_alive.clip(1), 0
    )
    return np.where(n_alive[..., None] > 0, np.take_along_axis(paths, chosen[..., None], 0), np.nan)


def _tabulated(
    bound: BoundSequences, prob: float, filtered: Any, means: Any, drawn: Any, hidden: Any
) -> pd.DataFrame:
    """The results of `_one_draw` for all draws, with a row per sequence and step ahead."""

    def by_sequence(array: Float[np.ndarray, "ahead sequence entry"]) -> np.ndarray:
        return array.swapaxes(0, 1).reshape(-1, array.shape[-1]).T

    drawn = np.concatenate(drawn).swapaxes(-1, -2)
    table: dict[Hashable, np.ndarray] = {}

    def add(prefix: Hashable, suffixes: Iterable[Hashable], values: Iterable[np.ndarray]) -> None:
        for suffix, value in zip(suffixes, values, strict=True):
            table[unused(f"{prefix}_{suffix}", table)] = value

    add("state", bound.model.state_labels, by_sequence(filtered.mean(0)))
    for channel, profile, exact in zip(bound.channels, bound.encoding.profiles, means, strict=True):
        paths, shows = drawn, bound.model.chain.shows(channel, filtered.shape[-1])
        if not shows.all():
            paths = _of_the_living(drawn, shows[np.concatenate(hidden)])
            alive = (filtered.mean(0) @ shows)[..., None]
            exact = exact if exact is None else exact / np.where(alive > 0, alive, np.nan)
        if channel.family.is_circular:
            add(
                channel.columns[0],
                _PARTS,
                _on_the_circle(paths[..., channel.offset], exact, prob, profile.middle),
            )
            continue
        mean = by_sequence(paths[..., channel.span].mean(0) if exact is None else exact.mean(0))
        if channel.family.is_symbolic:
            add(channel.columns[0], profile.symbols, mean)
            continue
        lower, upper = map(
            by_sequence,
            np.quantile(
                paths[..., channel.span], [(1 - prob) / 2, (1 + prob) / 2], 0, method="inverted_cdf"
            ),
        )
        for i, column in enumerate(channel.columns):
            add(column, _PARTS, (mean[i], lower[i], upper[i]))
    return pd.DataFrame(table)
