"""Plots of the transitions, and of how covariates change them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from ppl_models.core.errors import DataError, require_known
from ppl_models.hmm.data.bound import BoundSequences
from ppl_models.hmm.results.dynamics import CovariateRows, stationary
from ppl_models.regression.formulas import variables
from ppl_models.results import canvas, curves
from ppl_models.results.fit import Fit

_DRAWS = 400


def _typical(fit: Fit[BoundSequences], given: Mapping[str, Any] | None) -> dict[str, Any]:
    """The ``given`` covariates, and the rest at their training median or commonest level."""
    design = fit.bound.encoding.designs.get("transition")
    names = variables(design.formula) if design else ()
    return curves.typical_row(names, lambda: fit.bound.training_data, given, fit.model.subject)


def _matrices(fit: Fit[BoundSequences], rows: pd.DataFrame) -> tuple[Any, Any]:
    """``[draw, row, from, to]`` for the estimate, and for its interval if it has one."""
    setting, draws = CovariateRows(fit.bound, rows), fit._uncertain(_DRAWS)
    return setting.matrices(fit._sample(_DRAWS)), draws and setting.matrices(draws)


def plot_transitions(
    fit: Fit[BoundSequences],
    at: Mapping[str, Any] | None = None,
    *,
    least: float = 0.01,
    prob: float = 0.89,
    ax: Any = None,
) -> Any:
    """The chain as a graph. Each node holds its chance of staying; arrows are as wide as theirs.

    Moves rarer than ``least`` are left out, and up to four states have their numbers and intervals
    written in. Covariates that ``at`` does not give are at their median or commonest level.

    Examples
    --------
    >>> import ppl_models as ppl
    >>> ax = ppl.datasets.simulate_casino().truth.plot_transitions()
    """
    from matplotlib.lines import Line2D
    from matplotlib.patches import Circle, FancyArrowPatch, Patch

    row, labels = _typical(fit, at), fit.model.state_labels
    own, draws = _matrices(fit, pd.DataFrame([row]))
    matrix = own.mean(0)[0]
    ends = None if draws is None else fit._limits(draws[:, 0], prob, matrix)
    count, colours = len(labels), canvas.colours(len(labels))
    few, moves = count <= 4, np.argwhere((matrix >= least) & ~np.eye(count, dtype=bool)).tolist()
    ax = canvas.axes(ax, 8, 3 if count < 3 else 5.5)
    places = -np.exp(-2j * np.pi * np.arange(count) / count)
    radius = min(0.27, 0.6 * np.sin(np.pi / max(count, 2)))

    def write(place: complex, i: int, j: int, **style: Any) -> None:
        interval = f"\n{ends[0, i, j]:.2f}-{ends[1, i, j]:.2f}" if few and ends is not None else ""
        ax.text(
            place.real,
            place.imag,
            f"{matrix[i, j]:.2f}{interval}",
            ha="center",
            va="center",
            size="small",
            **style,
        )

    nodes = []
    for i, place in enumerate(places):
        node = Circle(
            (place.real, place.imag), radius, fc=(*colours[i][:3], 0.35), ec=colours[i], lw=2.5
        )
        nodes.append(ax.add_patch(node))
        write(place, i, i)
    widest = max((matrix[i, j] for i, j in moves), default=1)
    for i, j in moves:
        a, b, bend = places[i], places[j], 0.2 if few else 0.1
        line = {
            "patchA": nodes[i],
            "patchB": nodes[j],
            "connectionstyle": f"arc3,rad={bend}",
            "color": colours[i],
        }
        arrow = {
            "arrowstyle": "-|>",
            "mutation_scale": 13,
            "lw": 0.3 + 4 * matrix[i, j] / widest,
            "shrinkB": 5,
        }
        ax.add_patch(FancyArrowPatch((a.real, a.imag), (b.real, b.imag), **line, **arrow))
        if few:
            t = 0.5 if abs(a - b) < 1.9 or count == 2 else 0.3
            control = (a + b) / 2 - 1j * bend * (b - a)
            middle = (1 - t) ** 2 * a + 2 * t * (1 - t) * control + t**2 * b
            write(middle, i, j, bbox={"fc": "white", "ec": "none", "pad": 1})
    reach = np.abs(places.imag).max() + radius + 0.1
    ax.set(xlim=(-1.1 - radius, 1.1 + radius), ylim=(-reach, reach), aspect="equal")
    ax.set_axis_off()
    ax.set_title(canvas.text(curves.held(row), 60), loc="left", fontsize="medium")
    shown = [] if few else [widest, widest / 4]
    widths = [Line2D([], [], color="0.4", lw=0.3 + 4 * chance / widest) for chance in shown]
    names = [*labels, *(f"move of {chance:.2g}" for chance in shown)]
    canvas.key(ax, names, [*(Patch(color=c) for c in colours), *widths])
    return ax


def plot_effects(
    fit: Fit[BoundSequences],
    covariate: str | None = None,
    kind: str = "transition",
    *,
    values: Any = None,
    at: Mapping[str, Any] | None = None,
    prob: float = 0.89,
    ax: Any = None,
) -> Any:
    """How a covariate changes the chain: by default the first, over its training ``values``.

    ``"transition"`` has a panel for each state left, and ``"stationary"`` shows the long-run
    shares. Covariates that ``at`` does not give are at their median or commonest level.

    Examples
    --------
    >>> import ppl_models as ppl
    >>> ax = ppl.datasets.simulate_panel().truth.plot_effects("reward", values=[0, 0.5, 1])
    """
    require_known("kind", kind, ("transition", "stationary"))
    design, labels = fit.bound.encoding.designs.get("transition"), fit.model.state_labels
    if design is None or not variables(design.formula):
        raise DataError("The transitions have no covariates. See plot_transitions().")

    def leaving() -> pd.DataFrame:
        return fit.bound.training_data.iloc[fit.bound.sequences.leaving]

    along = curves.along(design, leaving, covariate, values, at, fit.model.subject)
    own, draws = _matrices(fit, along.rows)
    if kind == "stationary":
        own, draws = (
            m if m is None else stationary(m, fit.model.n_clusters)[:, :, None]
            for m in (own, draws)
        )
    centre = own.mean(0)
    ends = None if draws is None else fit._limits(draws, prob, centre)
    titles = ["in the long run"] if kind == "stationary" else [f"from {label}" for label in labels]
    axes = curves.draw(along, centre, ends, titles, ax)
    axes[0].set_ylabel("share of time" if kind == "stationary" else "probability of the next state")
    canvas.key(axes, labels, title=curves.held(along.held) or "state")
    return axes if len(axes) > 1 else axes[0]
