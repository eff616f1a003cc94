"""Plots of a mixture of any emissions. Each is a method of its fit, and returns its axes."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ppl_models.core.errors import DataError, require_known, require_room
from ppl_models.core.parameters import Values
from ppl_models.mixture.general import covariates, queries, reports
from ppl_models.mixture.general.identification import is_binary
from ppl_models.mixture.general.predictions import UnitPredictions
from ppl_models.mixture.general.specification import MEMBERSHIP
from ppl_models.observations.reading import observations
from ppl_models.regression.formulas import variables
from ppl_models.results import canvas, curves
from ppl_models.tables.columns import is_numeric, numbers
from ppl_models.tables.labels import codes_of, labels_of

_MOST_ROWS, _DRAWS, _MOST_ENTRIES = 20_000, 400, 400
_PROBABILITY = "probability"


def _chosen(columns: Any, names: Sequence[Hashable]) -> list[Hashable]:
    chosen = list(columns) if np.ndim(columns) else [columns]
    for name in chosen:
        require_known("column", name, names)
    return chosen


def _profile_panels(fit: UnitPredictions, names: list[Hashable]) -> dict[Hashable, list[int]]:
    """The entries of the profiles that each panel shows.

    Probabilities share a panel, and an item with two answers shows the second alone. Every other
    column has a panel, since it has its own units.
    """
    entries = reports.profile_entries(fit.bound)
    channel_of = {name: channel for channel in fit.model.channels for name in channel.columns}
    panels: dict[Hashable, list[int]] = {}
    for name in names:
        own, family = (
            [i for i, entry in enumerate(entries) if entry[0] == name],
            channel_of[name].family,
        )
        is_probability = family.is_symbolic or family.given or is_binary(family)
        panels.setdefault(_PROBABILITY if is_probability else (name,), []).extend(
            own[len(own) == 2 :]
        )
    return panels


def plot_profiles(
    fit: UnitPredictions,
    columns: Sequence[Hashable] | None = None,
    *,
    data: Any = None,
    prob: float = 0.89,
    ax: Any = None,
) -> Any:
    """Each component's `profiles` of all or some ``columns``, with their intervals.

    Examples
    --------
    >>> import ppl_models as ppl
    >>> ax = ppl.datasets.simulate_classes().truth.plot_profiles()
    """
    names, labels = fit.model.observed_columns, fit._components(1).tolist()
    panels = _profile_panels(fit, names if columns is None else _chosen(columns, names))
    size = sum(map(len, panels.values()))
    require_room("The number of answers", size, _MOST_ENTRIES, "Choose some with columns=.")
    table, entries = fit.profiles(data, prob=prob), reports.profile_entries(fit.bound)
    values = table.to_numpy().reshape(len(entries), len(labels), -1)
    texts = [
        str(name) if level in ("mean", "share") else f"{name}: {level}" for name, level in entries
    ]
    longest = max(panels.values(), key=len)
    height = max(canvas.inches([texts[i] for i in longest], 40), 0.07 * len(labels) * len(longest))
    heights = [0.3 + height * len(own) / len(longest) for own in panels.values()]
    axes = canvas.stacked(ax, 8, [own + 0.55 for own in heights])
    for panel, (title, own) in zip(axes, panels.items(), strict=True):
        places = canvas.list_down(panel, [texts[i] for i in own], 40)
        # A line joins the answers of one item, or else the items that show one answer each.
        items = [entries[i][0] for i in own]
        stretch = np.cumsum(
            [items.count(name) > 1 and name not in items[:i] for i, name in enumerate(items)]
        )
        for k, colour in enumerate(canvas.colours(len(labels))):
            y, (estimate, *ends) = places + 0.6 * ((k + 0.5) / len(labels) - 0.5), values[own, k].T
            for part in (stretch == which for which in np.unique(stretch)):
                panel.plot(estimate[part], y[part], color=colour, lw=0.8, alpha=0.4)
            panel.plot(estimate, y, "o", color=colour, ms=4.5)
            if ends:
                panel.hlines(y, *ends, color=colour, lw=1.5)
        if title == _PROBABILITY:
            panel.set_xlim(-0.02, 1.02)
        panel.set_xlabel(_PROBABILITY if title == _PROBABILITY else "mean")
    canvas.key(axes, labels, title="component")
    return axes if len(axes) > 1 else axes[0]


def plot_membership(
    fit: UnitPredictions,
    covariate: str | None = None,
    *,
    values: Any = None,
    at: Mapping[str, Any] | None = None,
    prob: float = 0.89,
    ax: Any = None,
) -> Any:
    """The components' probabilities along a covariate: by default the first, over its ``values``.

    Covariates that ``at`` does not give are at their median or commonest level.

    Examples
    --------
    >>> import ppl_models as ppl
    >>> model = ppl.Mixture(2, "poisson", membership="x")
    >>> known = model.with_params(membership_coef=[[0, 0], [-1, 1]], y_rate=[1, 20])
    >>> ax = known.plot_membership(values=[-2, -1, 0, 1, 2])
    """
    design = fit.bound.encoding.designs.get(MEMBERSHIP)
    if design is None or not variables(design.formula):
        raise DataError("The membership has no covariates. See shares() and plot_profiles().")

    def training() -> pd.DataFrame:
        return fit._training(_MOST_ROWS).training_data.frame

    along = curves.along(design, training, covariate, values, at, fit.model.subject)
    rows = covariates.membership_rows(fit.bound, along.rows)[1]
    found = fit._with_interval(lambda own: reports.memberships(fit.bound, rows, own), prob, _DRAWS)
    centre, *ends = (part[:, None] for part in found.values())
    panel = curves.draw(along, centre, np.array(ends) if ends else None, [""], ax)[0]
    panel.set_ylabel("probability of membership")
    canvas.key(panel, fit._components(1).tolist(), title=curves.key_title("component", along.held))
    return panel


def _default_view(fit: UnitPredictions) -> list[Hashable]:
    """A regression's first covariate and its response, or else the first two observed columns."""
    model = fit.model
    for channel in model.channels:
        for argument in channel.regressed:
            if names := variables(fit.bound.encoding.designs[channel.name(argument)].formula):
                return [names[0], channel.columns[0]]
    return sorted(model.observed_columns, key=lambda name: _is_symbolic(fit, name))[:2]


def _is_symbolic(fit: UnitPredictions, name: Hashable) -> bool:
    """Whether a column's values are answers, such as labels or 0 and 1, and not amounts."""
    families = (channel.family for channel in fit.model.channels if name in channel.columns)
    return any(family.is_symbolic or is_binary(family) for family in families)


def _coordinates(
    column: pd.Series, is_labels: bool, axis: Any, rng: np.random.Generator
) -> np.ndarray:
    """Where a column's values go along an axis. Labels are named there, and are jittered."""
    if not is_labels:
        return numbers(column)
    levels = labels_of(column)
    codes = codes_of(column, levels)
    if len(levels) <= 40:
        axis.set_ticks(range(len(levels)), [canvas.text(level, 16) for level in levels])
    return np.where(codes < 0, np.nan, codes + rng.uniform(-0.3, 0.3, len(codes)))


def plot_clusters(
    fit: UnitPredictions,
    data: Any = None,
    columns: Sequence[Hashable] | None = None,
    *,
    prob: float = 0.89,
    ax: Any = None,
) -> Any:
    """The rows in their likeliest component's colour, along one or two ``columns``.

    Against a covariate, each component's mean is drawn with its interval, the other covariates
    being at their medians. One column gives a stacked histogram. Rows with a missing coordinate
    are not shown.

    Examples
    --------
    >>> import ppl_models as ppl
    >>> simulated = ppl.datasets.simulate_regressions()
    >>> ax = simulated.truth.plot_clusters(simulated.data)
    """
    names = _default_view(fit) if columns is None else _chosen(columns, fit.model.columns)
    if len(names) not in (1, 2):
        raise DataError(f"columns must name one or two columns, not {len(names)}.")
    data, labels = fit._in_memory(data), fit._components(1).tolist()
    codes = fit.predict_proba(data, draws=_DRAWS).to_numpy().argmax(1)
    frame, step = fit._on(data).training_data.frame, len(codes) // _MOST_ROWS + 1
    frame, codes, colours = frame.iloc[::step], codes[::step], np.array(canvas.colours(len(labels)))
    ax, rng = canvas.axes(ax, 7.5, 4.4), np.random.default_rng(0)
    is_labels = [_is_symbolic(fit, name) or not is_numeric(frame[name]) for name in names]
    points = [
        _coordinates(frame[name], own, axis, rng)
        for name, own, axis in zip(names, is_labels, (ax.xaxis, ax.yaxis), strict=False)
    ]
    if len(names) == 1:
        seen = ~np.isnan(points[0])
        x, codes = points[0][seen], codes[seen]
        is_whole = is_labels[0] or (not (x % 1).any() and np.ptp(x) < 60)
        bins = (
            np.arange(np.round(x.min()) - 0.5, x.max() + 1)
            if is_whole
            else int(np.clip(len(x) ** 0.5, 5, 60))
        )
        ax.hist([x[codes == k] for k in range(len(labels))], bins, stacked=True, color=colours)
    else:
        size = float(np.clip(4000 / len(codes), 1, 14))
        ax.scatter(*points, size, colours[codes], alpha=0.7, lw=0, rasterized=len(codes) > 2000)
        if not any(is_labels):
            _draw_regressions(fit, frame, names[0], names[1], prob, ax)
    ax.set(xlabel=canvas.text(names[0], 60), ylabel=canvas.text([*names, "rows"][1], 40))
    canvas.key(ax, labels, title="component")
    return ax


def _draw_regressions(
    fit: UnitPredictions, frame: pd.DataFrame, x: Hashable, y: Hashable, prob: float, ax: Any
) -> None:
    """Each component's mean of ``y`` along ``x``, if that is one of its covariates."""
    model = fit.model
    channel = next((c for c in model.channels if y in c.columns), None)
    read = (
        [model.formulas[channel.name(name)].columns for name in channel.regressed]
        if channel
        else []
    )
    if channel is None or channel.family.is_circular or not any(x in own for own in read):
        return
    given = observations(model, frame, channel, ())[1]
    totals = {name: np.nanmedian(own) for name, own in given.items()}
    values = np.unique(frame[x].dropna().to_numpy(float))
    grid = values if len(values) <= 60 else np.linspace(values[0], values[-1], 60)
    others = covariates.read_by(fit.bound, model.emission_formulas)
    rows = pd.DataFrame({name: curves.typical(frame[name]) for name in others} | {x: grid})
    table = covariates.emission_rows(fit.bound, rows).tables[model.channels.index(channel)]
    table = table._replace(
        given={name: np.full(len(grid), total) for name, total in totals.items()}
    )

    def means(draws: Values) -> np.ndarray:
        found = queries.component_means(fit.bound, channel, table, draws)
        return found[..., channel.columns.index(y)]

    found = fit._with_interval(means, prob, _DRAWS)
    centre, *ends = found.values()
    for k, colour in enumerate(canvas.colours(model.n_components)):
        ax.plot(grid, centre[:, k], color=colour, lw=1.8)
        if ends:
            ax.fill_between(grid, ends[0][:, k], ends[1][:, k], color=colour, alpha=0.2, lw=0)
