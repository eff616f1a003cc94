"""Figures of a fitted hidden Markov model."""

from collections.abc import Hashable

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from ppl_models.hmm.fit import HMMFit

# Okabe and Ito's colours, which stay distinct under the common kinds of colour blindness.
_COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#000000")


def _as_typed(label: object) -> str:
    return str(label).replace("$", r"\$")


def plot_decoded(
    fit: HMMFit, column: Hashable, *, n_sequences: int = 4, truth: pd.Series | None = None
) -> Figure:
    """The first training sequences over their state probabilities, with points coloured by Viterbi.

    Where ``truth`` gives each row's true state, the rows that were decoded wrongly are circled.
    """
    sequences, frame = fit.problem.sequences, fit.problem.training_data
    decoded, probabilities = fit.decode(), fit.state_probabilities().to_numpy()
    labels = fit.model.state_labels
    colours = {label: _COLOURS[i % len(_COLOURS)] for i, label in enumerate(labels)}
    n_sequences = min(n_sequences, len(sequences.ids))
    figure = Figure(figsize=(9, 0.8 + 1.4 * n_sequences), layout="constrained")
    axes = figure.subplots(n_sequences, sharex=True, sharey=True, squeeze=False)[:, 0]
    for ax, name, start, length in zip(
        axes, sequences.ids, sequences.starts, sequences.lengths, strict=False
    ):
        rows, steps = sequences.rows[start : start + length], np.arange(length)
        y = frame[column].to_numpy()[rows]
        ax.stackplot(
            steps,
            probabilities[rows].T,
            colors=list(colours.values()),
            alpha=0.2,
            step="mid",
            lw=0,
            transform=ax.get_xaxis_transform(),
        )
        ax.plot(steps, y, color="0.5", lw=0.7)
        ax.scatter(steps, y, s=16, c=decoded.iloc[rows].map(colours), zorder=3)
        if truth is not None:
            wrong = decoded.to_numpy()[rows] != truth.to_numpy()[rows]
            ax.scatter(
                steps[wrong], y[wrong], s=90, facecolors="none", edgecolors="black", zorder=4
            )
        ax.set(ylabel=_as_typed(column), xmargin=0.01)
        ax.set_title(
            _as_typed(f"{fit.model.sequence or 'sequence'} {name}"), loc="left", fontsize="medium"
        )
    shown = frame[column].iloc[sequences.rows[: sequences.lengths[:n_sequences].sum()]]
    margin = 0.1 * (shown.max() - shown.min())
    axes[-1].set(xlabel="step", ylim=(shown.min() - margin, shown.max() + margin))
    handles = [Patch(color=colour) for colour in colours.values()]
    title = "Shading: state probabilities. Points: Viterbi path" + (
        "." if truth is None else ", circled where wrong."
    )
    figure.legend(
        handles,
        [_as_typed(label) for label in labels],
        loc="outside upper center",
        ncols=min(len(labels), 5),
        title=title,
        frameon=False,
    )
    return figure
