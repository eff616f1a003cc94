"""Plots of the hidden states along sequences."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from ppl_models.core.errors import plain, require_count, require_known
from ppl_models.execution.mapping import one_draw, take_draws
from ppl_models.hmm.continuous.timescale import UNITS
from ppl_models.hmm.data.bound import BoundSequences
from ppl_models.hmm.results import queries
from ppl_models.hmm.results.plots.dynamics import time_label
from ppl_models.hmm.results.plots.observations import column_of, name_symbols, symbols_at
from ppl_models.hmm.specification import MarkovSpecification
from ppl_models.results import canvas, subjects
from ppl_models.results.fit import Fit
from ppl_models.tables.times import times_of

# Continuous time is drawn in this many slices.
_MOMENTS = 600


def _one_sequence(
    fit: Fit[BoundSequences], data: Any, sequence: Hashable
) -> tuple[pd.DataFrame, np.ndarray, str]:
    """A sequence's rows in order, their positions in the data, and a title."""
    bound = fit._on(data)
    sequences, i = bound.sequences, 0
    if sequence is not None:
        require_known("sequence", sequence, sequences.ids)
        i = sequences.ids.get_loc(sequence)
    rows = sequences.rows[sequences.starts[i] :][: sequences.lengths[i]]
    rows = rows[np.diff(rows, prepend=-1) != 0]
    noun = ", ".join(map(str, fit.model.key_columns)) or "sequence"
    name = f"{noun} {plain(sequences.ids[i])}" * (len(sequences.ids) > 1)
    return bound.training_data.iloc[rows], rows, canvas.text(name, 70)


def _along(model: MarkovSpecification, frame: pd.DataFrame) -> tuple[np.ndarray, Hashable]:
    """Where to draw a sequence's rows, and what that is: its times, an index of dates, or steps."""
    index = frame.index.get_level_values(-1)
    column = None if model.sorted_by is None else frame[model.sorted_by]
    is_dated = index.inferred_type in ("datetime64", "datetime", "date", "period")
    if column is None and is_dated and index.is_monotonic_increasing:
        column = pd.Series(index.array, name="date" if index.name is None else index.name)
    if column is None or isinstance(column.dtype, pd.CategoricalDtype):
        return np.arange(len(frame)), "step"
    times = times_of(column)
    if times.kind == "ranks":
        return np.arange(len(frame)), "step"
    if times.kind == "numbers":
        return times.values, column.name
    if times.days is None:
        unit = model.time_unit or "days"
        return times.values * times.tick / UNITS[unit], f"{column.name} ({unit})"
    if isinstance(column.dtype, pd.DatetimeTZDtype):
        times = times_of(column.dt.tz_localize(None))
    return (times.values * (times.tick * 1e6)).astype("datetime64[us]"), column.name


def plot_states(
    fit: Fit[BoundSequences],
    data: Any = None,
    column: Hashable = None,
    sequence: Hashable = None,
    *,
    truth: Any = None,
    legend: bool = True,
    ax: Any = None,
) -> Any:
    """One sequence's observations over its state probabilities, coloured by the Viterbi path.

    ``column`` and ``sequence`` are by default the first. Where ``truth`` gives each row's true
    state, the rows that were decoded wrongly are circled.

    Examples
    --------
    >>> import ppl_models as ppl
    >>> rolls, known, dice = ppl.datasets.simulate_casino()
    >>> ax = known.plot_states(rolls, truth=dice)
    """
    frame, rows, title = _one_sequence(fit, data, sequence)
    labels, has_emissions = fit.model.state_labels, bool(fit.model.channels)
    is_of_states = not has_emissions and column in (None, fit.model.known)
    position, name = (0, fit.model.known) if is_of_states else column_of(fit, column)
    bound, sample, _ = subjects.adapt(fit, frame, fit._sample(None))
    colours, y = canvas.colours(len(labels)), bound.sequences.unsort(bound.responses[position])
    x, along = _along(fit.model, frame)
    ticks = symbols_at(fit, position) if has_emissions else labels
    ax = canvas.axes(ax, 9.5, max(2.8, 0.9 + canvas.inches(ticks)))
    shares = queries.probabilities(bound, sample, "smoothed").T
    codes = queries.viterbi(bound, sample)
    # In continuous time a row's state lasts until the next, so that a death is not drawn early.
    step = "mid" if fit.model.time is None else "post"
    bands = {"alpha": 0.3, "step": step, "lw": 0, "transform": ax.get_xaxis_transform()}
    ax.stackplot(x, shares, colors=colours, **bands)
    ax.plot(x, y, color="0.45", lw=0.5)
    size = float(np.clip(3000 / len(y), 1, 18))
    ax.scatter(x, y, size, np.array(colours)[codes], zorder=3, rasterized=len(y) > 2000)
    marks = {}
    if truth is not None:
        wrong = pd.Index(labels, tupleize_cols=False).to_numpy()[codes] != np.asarray(truth)[rows]
        marks["decoded wrongly"] = ax.scatter(
            x[wrong], y[wrong], 5 * size, "none", edgecolors=canvas.MODEL, lw=0.7, zorder=4
        )
    low, high = (np.nanmin(y), np.nanmax(y)) if np.isfinite(y).any() else (0, 1)
    margin = 0.08 * (high - low) or 0.5
    ax.set(
        xlabel=canvas.text(along, 70),
        ylabel=canvas.text(name),
        xmargin=0.005,
        ylim=(low - margin, high + margin),
    )
    if x.dtype.kind in "iu":
        canvas.whole_numbers(ax.xaxis)
    elif x.dtype.kind != "f":
        from matplotlib.dates import ConciseDateFormatter

        ax.xaxis.set_major_formatter(ConciseDateFormatter(ax.xaxis.get_major_locator()))
    if has_emissions:
        name_symbols(fit, position, ax.yaxis)
    else:
        ax.set_yticks(range(len(labels)), [canvas.text(label) for label in labels])
        ax.set_ylim(-0.3, len(labels) - 0.7)
    ax.set_title(title, loc="left", fontsize="medium")
    if legend:
        handles = [*canvas.swatches(len(labels)), *marks.values()]
        canvas.key(ax, [*labels, *marks], handles, "state, shaded by its probability")
    return ax


def _on_a_grid(paths: list[np.ndarray], gaps: np.ndarray) -> tuple[list[np.ndarray], float]:
    """Paths whose rows are these ``gaps`` apart, at even moments instead; and the longest time."""
    ends = np.cumsum([len(path) - 1 for path in paths])
    elapsed = [np.append(0, np.cumsum(own)) for own in np.split(gaps, ends[:-1])]
    reach = max(own[-1] for own in elapsed) or 1.0
    edges = (np.rint(own / reach * _MOMENTS).astype(int) for own in elapsed)
    counts = (np.diff(own, append=own[-1] + _MOMENTS // 100) for own in edges)
    return list(map(np.repeat, paths, counts)), reach


def plot_sequences(
    fit: Fit[BoundSequences],
    data: Any = None,
    *,
    most: int = 300,
    draws: int | None = 200,
    ax: Any = None,
) -> Any:
    """A panel's Viterbi paths, a row each, sorted by their states from the start.

    Of more than ``most`` sequences, evenly spaced ones in that order are shown. In continuous time,
    each row's state is drawn until the next row, and the last one's for a moment.
    """
    from matplotlib.colors import ListedColormap

    require_count("most", most)
    bound, sample, _ = subjects.adapt(fit, fit._in_memory(data), fit._sample(draws))
    sequences, labels = bound.sequences, fit.model.state_labels
    codes = sequences.sort(queries.viterbi(bound, sample))
    paths = np.split(codes.astype(np.uint8), sequences.starts[1:])
    reach = None
    if timescale := bound.encoding.timescale:
        paths, reach = _on_a_grid(paths, timescale.gaps(sequences.intervals()))
    order = sorted(range(len(paths)), key=lambda i: paths[i].tobytes())
    shown = np.array(order)[np.linspace(0, len(order) - 1, min(most, len(order))).astype(int)]
    image = np.full((len(shown), max(len(paths[i]) for i in shown)), np.nan, np.float32)
    for row, i in zip(image, shown, strict=True):
        row[: len(paths[i])] = paths[i]
    named = sequences.ids[shown].tolist() if len(shown) <= 20 else []
    ax = canvas.axes(ax, 8.5, max(4, 0.7 + canvas.inches(named)))
    palette = ListedColormap(canvas.colours(len(labels)))
    extent = reach and (0, image.shape[1] * reach / _MOMENTS, len(image) - 0.5, -0.5)
    scale = {"vmin": -0.5, "vmax": len(labels) - 0.5}
    ax.imshow(image, palette, aspect="auto", interpolation="nearest", extent=extent, **scale)
    ax.set_yticks(range(len(named)), [canvas.text(name) for name in named])
    count = f"{len(shown):,} of " * (len(shown) < len(paths)) + f"{len(paths):,} sequences"
    ax.set(xlabel=f"{time_label(bound)} since the first row" if timescale else "step", ylabel=count)
    if not timescale:
        canvas.whole_numbers(ax.xaxis)
    canvas.key(ax, labels, title="state")
    return ax


def plot_trellis(
    fit: Fit[BoundSequences],
    data: Any = None,
    sequence: Hashable = None,
    *,
    steps: int = 20,
    ax: Any = None,
) -> Any:
    """Viterbi's working at `params`, over the first ``steps`` of a sequence.

    A node's area is the probability of the best path into it, relative to the best of its step, and
    a thin line leads back to where that path came from. The thick one is the whole sequence's best.
    """
    from matplotlib.collections import LineCollection

    require_count("steps", steps)
    frame, _, title = _one_sequence(fit, data, sequence)
    bound, values, _ = subjects.adapt(fit, frame, one_draw(fit.values))
    frame = bound.reader.by_step()
    bound = bound.on_steps(frame)
    labels, best = fit.model.state_labels, queries.viterbi(bound, values)[:steps]
    scores, origins = (table[:steps] for table in queries.trellis(bound, take_draws(values, 0)))
    ax = canvas.axes(
        ax, 2.5 + 0.36 * len(best), 1.2 + max(0.45 * len(labels), canvas.inches(labels))
    )
    step, state = np.nonzero(np.isfinite(scores))
    back = [[(t - 1, origins[t, k]), (t, k)] for t, k in zip(step, state, strict=True) if t]
    ax.add_collection(LineCollection(back, colors="0.65", linewidths=0.8))
    ax.plot(best, color=canvas.MODEL, lw=2.5)
    areas = 12 + 170 * np.exp(scores - scores.max(1, keepdims=True))[step, state]
    ax.scatter(step, state, areas, np.array(canvas.colours(len(labels)))[state], zorder=3)
    canvas.list_down(ax, labels)
    name = fit.model.response_columns[0]
    seen = [
        f"{v:.3g}" if isinstance(v, float) else canvas.text(v) for v in frame[name].iloc[:steps]
    ]
    ax.set_xticks(range(len(best)), seen, rotation=90 * (max(map(len, seen)) > 3))
    ax.set(xlim=(-0.6, len(best) - 0.4), xlabel=canvas.text(f"{name} at each step", 70))
    ax.set_title(title, loc="left", fontsize="medium")
    return ax
