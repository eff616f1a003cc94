"""Plots of the transitions, of how covariates change them, and of where they lead."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from ppl_models.core.errors import DataError, require_known
from ppl_models.core.parameters import Values
from ppl_models.execution.mapping import one_draw
from ppl_models.hmm.data.bound import BoundSequences
from ppl_models.hmm.results.dynamics import CovariateRows, covariates_of
from ppl_models.hmm.results.occupancy import Course, course_of, read_spans, require_markov
from ppl_models.hmm.results.plots import graph
from ppl_models.results import canvas, curves
from ppl_models.results.fit import Fit

_DRAWS, _TIMES = 400, 60
# With more moves than this, their numbers are not written in.
_MOST_LABELLED = 12
# A chain has forgotten its first state once that changes no probability by more than this.
_FORGOTTEN = 0.01


def _typical(
    fit: Fit[BoundSequences], given: Mapping[str, Any] | None, *, with_initial: bool = False
) -> dict[str, Any]:
    """The ``given`` covariates, and the rest at their training median or commonest level."""
    names = covariates_of(fit.bound, with_initial=with_initial)
    return curves.typical_row(names, lambda: fit.bound.training_data, given, fit.model.subject)


def _estimated(
    fit: Fit[BoundSequences], quantity: Callable[[Values], np.ndarray], prob: float
) -> tuple[np.ndarray, np.ndarray | None]:
    """A quantity's estimate, and the two ends of its interval if it has one."""
    centre, draws = quantity(fit._sample(_DRAWS)).mean(0), fit._uncertain(_DRAWS)
    return centre, fit._limits(quantity(draws), prob, centre) if draws else None


def time_label(bound: BoundSequences) -> str:
    """What spans of time are counted in."""
    timescale = bound.encoding.timescale
    return "steps" if timescale is None else canvas.text(timescale.unit or bound.model.time, 70)


def _written(centre: np.ndarray, ends: np.ndarray | None, at: Any, is_probability: bool) -> str:
    """One entry of an estimate, over its interval."""
    if not np.isfinite(centre[at]):
        return ""

    def number(value: float) -> str:
        if is_probability and value > 0.1:
            return f"{value:.3f}" if 0.98 < value < 1 else f"{value:.2f}"
        if value == 0:
            return "0"
        return f"{value:.0f}" if 10 <= value < 1e4 else f"{value:#.2g}"

    if ends is None or ends[0][at] == ends[1][at]:
        return number(centre[at])
    return f"{number(centre[at])}\n{number(ends[0][at])} to {number(ends[1][at])}"


def plot_transitions(
    fit: Fit[BoundSequences],
    at: Mapping[str, Any] | None = None,
    *,
    least: float = 0.01,
    prob: float = 0.89,
    ax: Any = None,
) -> Any:
    """The chain as a graph. Each node holds its chance of staying; arrows are as wide as theirs.

    With ``dwell`` or in continuous time, nodes hold mean stays; in the latter, arrows hold rates.
    Moves whose probability or rate is below ``least`` times the highest are left out. Up to twelve
    moves among six states have their numbers and intervals written in. Covariates that ``at`` does
    not give are at their median or commonest level.

    Examples
    --------
    >>> import ppl_models as ppl
    >>> ax = ppl.datasets.simulate_casino().truth.plot_transitions()
    """
    from matplotlib.lines import Line2D

    row, names = _typical(fit, at), fit.model.state_labels
    setting, title = CovariateRows(fit.bound, pd.DataFrame([row])), curves.held(row)
    if setting.is_continuous:
        moves, ends = _estimated(fit, lambda draws: setting.generators(draws)[:, 0], prob)
        title = f"rates, and mean stays in {time_label(fit.bound)} {title}"
    else:
        moves, ends = _estimated(fit, lambda draws: setting.matrices(draws)[:, 0], prob)
        title = (
            f"moves when a stay ends, and mean stays in steps {title}"
            if fit.model.dwell
            else f"probabilities of moving and of staying {title}"
        )
    if has_mean_stays := setting.is_continuous or bool(fit.model.dwell):
        stays = _estimated(fit, lambda draws: setting.mean_stays(draws)[:, 0], prob)
    else:
        stays = moves.diagonal(), ends if ends is None else ends.diagonal(0, 1, 2)
    leaving = np.where(np.eye(len(names)), 0, moves)
    is_shown = (leaving > 0) & (leaving >= least * leaving.max())
    shown = [(i, j) for i, j in np.argwhere(is_shown).tolist()]
    is_labelled = len(shown) <= _MOST_LABELLED and len(names) <= 6
    widest = max((moves[move] for move in shown), default=1)
    width, height = graph.figure_size(names)
    ax = canvas.axes(ax, width + 1.8 * (not is_labelled), height)
    graph.draw(
        ax,
        names,
        [
            _written(stays[0], stays[1] if is_labelled else None, i, not has_mean_stays)
            for i in range(len(names))
        ],
        {move: moves[move] / widest for move in shown},
        {
            move: _written(moves, ends, move, not setting.is_continuous)
            for move in shown
            if is_labelled
        },
    )
    # The title goes underneath, and below any name that is there.
    lowest = canvas.inches(names[len(names) // 2 + 1 :], 20) / max(len(names) // 2 - 1, 1)
    ax.set_xlabel(canvas.text(title, 80), labelpad=72 * min(lowest, 0.8) * (len(names) > 2))
    if not is_labelled:
        listed = names if len(names) > graph.MOST_NAMED else ()
        keys = canvas.swatches(len(listed))
        widths = [Line2D([], [], color="0.4", lw=graph.width_of(share)) for share in (1, 0.25)]
        sizes = (f"move of {share * widest:.2g}" for share in (1, 0.25))
        canvas.key(ax, [*listed, *sizes], [*keys, *widths])
    return ax


def plot_effects(
    fit: Fit[BoundSequences],
    covariate: str | None = None,
    kind: str | None = None,
    *,
    values: Any = None,
    at: Mapping[str, Any] | None = None,
    time: Any = None,
    prob: float = 0.89,
    ax: Any = None,
) -> Any:
    """How a covariate changes the chain: by default the first, over its training ``values``.

    ``"transition"`` has a panel for each state left, with the probabilities after one step or after
    a ``time``. In continuous time the default is ``"rate"``, and ``"stationary"`` shows the
    long-run shares. Covariates that ``at`` does not give are at their median or commonest level.

    Examples
    --------
    >>> import ppl_models as ppl
    >>> ax = ppl.datasets.simulate_panel().truth.plot_effects("reward", values=[0, 0.5, 1])
    """
    bound, labels, rates = fit.bound, fit.model.state_labels, fit.model.chain.rates
    kind = kind or ("rate" if rates and time is None else "transition")
    require_known("kind", kind, ("transition", "stationary", *["rate"] * bool(rates)))
    if not covariates_of(bound):
        raise DataError("The transitions have no covariates. See plot_transitions().")

    def leaving() -> pd.DataFrame:
        return bound.training_data.iloc[bound.sequences.leaving]

    design = bound.encoding.designs[fit.model.chain.moves.name]
    along = curves.along(design, leaving, covariate, values, at, fit.model.subject)
    setting, span = (
        CovariateRows(bound, along.rows),
        np.ones(()) if time is None else read_spans(bound, time),
    )
    if time is not None:
        require_markov(bound)
    if span.ndim:
        raise DataError(f"time must be one span, not {time!r}.")
    origins = np.flatnonzero(rates.allowed.any(1)) if rates else np.arange(len(labels))

    def quantity(draws: Values) -> np.ndarray:
        if kind == "stationary":
            return setting.long_run_shares(draws)[:, :, None]
        if kind == "rate":
            return np.where(rates.allowed, setting.generators(draws), np.nan)[:, :, origins]
        if rates or time is not None:
            return Course(setting, span).matrices(draws)[:, :, 0, origins]
        return setting.matrices(draws)

    titles = ["in the long run"] if kind == "stationary" else [f"from {labels[i]}" for i in origins]
    centre, ends = _estimated(fit, quantity, prob)
    axes = curves.draw(along, centre, ends, titles, ax)
    if kind == "rate":
        # An interval may run off to zero, and must not take the axis with it.
        highest = np.nanmax(centre)
        limits = max(np.nanmin(centre), 1e-4 * highest) / 5, 5 * highest
        for panel in axes:
            panel.set(ylim=limits, yscale="log")
            canvas.plain_numbers(panel.yaxis)
    later = (
        f"after {span:g} {time_label(bound)}" if rates or time is not None else "of the next state"
    )
    meanings = {"stationary": "share of time", "rate": "rate", "transition": f"probability {later}"}
    axes[0].set_ylabel(meanings[kind])
    noun = "state" if kind == "stationary" else "to state"
    canvas.key(axes, labels, title=curves.key_title(noun, along.held))
    return axes if len(axes) > 1 else axes[0]


def _longest(bound: BoundSequences) -> float:
    """The length of the longest training sequence, in steps or in time."""
    sequences, timescale = bound.sequences, bound.encoding.timescale
    if timescale is None:
        return max(int(sequences.lengths.max()) - 1, 1)
    gaps = timescale.gaps(sequences.intervals())
    return float(np.bincount(sequences.owner[sequences.continues], gaps, 1).max()) or 1


def _horizon(setting: CovariateRows, values: Values) -> float:
    """The length of the longest sequence, or a time by which the chain has forgotten its start."""
    longest = _longest(setting.bound)
    for span in longest / 2.0 ** np.arange(20, 0, -1):
        # At several times, because curves that oscillate also agree wherever they cross.
        spans = np.linspace(span / 2, span, 5)
        spans = spans if setting.is_continuous else np.ceil(spans)
        matrices = course_of(setting, spans).matrices(one_draw(values))
        if np.ptp(matrices, axis=-2).max() < _FORGOTTEN:
            return float(spans[-1])
    return longest


def plot_occupancy(
    fit: Fit[BoundSequences],
    time: Any = None,
    *,
    start: Hashable = None,
    at: Mapping[str, Any] | None = None,
    prob: float = 0.89,
    ax: Any = None,
) -> Any:
    """The curves of `occupancy` up to a ``time``.

    By default that is the length of the longest sequence, or less if the curves have levelled off.
    Covariates that ``at`` does not give are at their median or commonest level.

    Examples
    --------
    >>> import ppl_models as ppl
    >>> ax = ppl.datasets.simulate_casino().truth.plot_occupancy(30, start="loaded")
    """
    bound, labels, row = fit.bound, fit.model.state_labels, _typical(fit, at, with_initial=True)
    if time is None and not bound.has_rows:
        raise DataError("This fit has no training data in memory. Say how far to plot, with time=.")
    setting = CovariateRows(bound, pd.DataFrame([row]), with_initial=True)
    end = _horizon(setting, fit.values) if time is None else read_spans(bound, time).max()
    spans = np.linspace(0, end, _TIMES)
    spans = spans if setting.is_continuous else np.unique(spans.round())
    course = course_of(setting, spans)
    centre, ends = _estimated(
        fit, lambda draws: course.from_start(course.matrices(draws), draws, start)[:, 0], prob
    )
    ax = canvas.axes(ax, 8, 3.8)
    for state, colour in enumerate(canvas.colours(len(labels))):
        ax.plot(spans, centre[:, state], color=colour, lw=2)
        if ends is not None:
            ax.fill_between(spans, *ends[..., state], color=colour, alpha=0.2, lw=0)
    ax.set(
        xlabel=time_label(bound), ylabel="probability of the state", xmargin=0, ylim=(-0.02, 1.02)
    )
    if not setting.is_continuous:
        canvas.whole_numbers(ax.xaxis)
    origin = "" if start is None else f"from {start} "
    ax.set_title(canvas.text(origin + curves.held(row), 60), loc="left", fontsize="medium")
    canvas.key(ax, labels, title="state")
    return ax
