"""Plots of the hidden states along sequences."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from ppl_models.core.errors import plain, require_count, require_known
from ppl_models.execution.mapping import one_draw, take_draws
from ppl_models.hmm.data.bound import BoundSequences
from ppl_models.hmm.results import queries, subjects
from ppl_models.hmm.results.plots.observations import column_of, name_symbols, symbols_at
from ppl_models.results import canvas
from ppl_models.results.fit import Fit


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
    labels, (position, name) = fit.model.state_labels, column_of(fit, column)
    bound, sample, _ = subjects.adapt(fit, frame, fit._sample(None))
    colours, y = canvas.colours(len(labels)), bound.sequences.unsort(bound.rows.y[position])
    x = pd.Series(dtype=object) if fit.model.order is None else frame[fit.model.order]
    timed = x.dtype.kind in "iufM"
    x = x.to_numpy() if timed else np.arange(len(y))
    ax = canvas.axes(ax, 9.5, max(2.8, 0.9 + canvas.inches(symbols_at(fit, position))))
    shares = queries.probabilities(bound, sample, "smoothed").T
    codes = queries.viterbi(bound, sample)
    bands = {"alpha": 0.3, "step": "mid", "lw": 0, "transform": ax.get_xaxis_transform()}
    ax.stackplot(x, shares, colors=colours, **bands)
    ax.plot(x, y, color="0.45", lw=0.5)
    size = float(np.clip(3000 / len(y), 1, 18))
    ax.scatter(x, y, size, np.array(colours)[codes], zorder=3, rasterized=len(y) > 2000)
    if truth is not None:
        wrong = pd.Index(labels, tupleize_cols=False).to_numpy()[codes] != np.asarray(truth)[rows]
        ax.scatter(x[wrong], y[wrong], 5 * size, "none", edgecolors=canvas.MODEL, lw=0.7, zorder=4)
    low, high = (np.nanmin(y), np.nanmax(y)) if np.isfinite(y).any() else (0, 1)
    margin = 0.08 * (high - low) or 0.5
    along = "step" if not timed else canvas.text(fit.model.order, 70)
    ax.set(
        xlabel=along, ylabel=canvas.text(name), xmargin=0.005, ylim=(low - margin, high + margin)
    )
    if x.dtype.kind in "iu":
        canvas.whole_numbers(ax.xaxis)
    elif x.dtype.kind != "f":
        from matplotlib.dates import ConciseDateFormatter

        ax.xaxis.set_major_formatter(ConciseDateFormatter(ax.xaxis.get_major_locator()))
    name_symbols(fit, position, ax.yaxis)
    ax.set_title(title, loc="left", fontsize="medium")
    if legend:
        canvas.key(ax, labels, title="state")
    return ax


def plot_sequences(
    fit: Fit[BoundSequences],
    data: Any = None,
    *,
    most: int = 300,
    draws: int | None = 200,
    ax: Any = None,
) -> Any:
    """A panel's Viterbi paths, a row each, sorted by their states from the start.

    Of more than ``most`` sequences, evenly spaced ones in that order are shown.
    """
    from matplotlib.colors import ListedColormap

    require_count("most", most)
    bound, sample, _ = subjects.adapt(fit, fit._in_memory(data), fit._sample(draws))
    sequences, labels = bound.sequences, fit.model.state_labels
    codes = sequences.sort(queries.viterbi(bound, sample))
    paths = np.split(codes.astype(np.uint8), sequences.starts[1:])
    order = sorted(range(len(paths)), key=lambda i: paths[i].tobytes())
    shown = np.array(order)[np.linspace(0, len(order) - 1, min(most, len(order))).astype(int)]
    image = np.full((len(shown), sequences.lengths[shown].max()), np.nan, np.float32)
    for row, i in zip(image, shown, strict=True):
        row[: len(paths[i])] = paths[i]
    named = sequences.ids[shown].tolist() if len(shown) <= 20 else []
    ax = canvas.axes(ax, 8.5, max(4, 0.7 + canvas.inches(named)))
    palette = ListedColormap(canvas.colours(len(labels)))
    ax.imshow(
        image, palette, aspect="auto", interpolation="nearest", vmin=-0.5, vmax=len(labels) - 0.5
    )
    ax.set_yticks(range(len(named)), [canvas.text(name) for name in named])
    count = f"{len(shown):,} of " * (len(shown) < len(paths)) + f"{len(paths):,} sequences"
    ax.set(xlabel="step", ylabel=count)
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
    name = fit.model.observed_columns[0]
    seen = [
        f"{v:.3g}" if isinstance(v, float) else canvas.text(v) for v in frame[name].iloc[:steps]
    ]
    ax.set_xticks(range(len(best)), seen, rotation=90 * (max(map(len, seen)) > 3))
    ax.set(xlim=(-0.6, len(best) - 0.4), xlabel=canvas.text(f"{name} at each step", 70))
    ax.set_title(title, loc="left", fontsize="medium")
    return ax
