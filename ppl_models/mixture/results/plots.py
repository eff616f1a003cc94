"""Plots of a mixture. Each is a method of its fit, and returns its axes."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ppl_models.core.errors import DataError, require_count, require_known, require_probability
from ppl_models.execution.mapping import each_draw
from ppl_models.mixture.deep.layers import layers_of, paths_of
from ppl_models.mixture.results import queries
from ppl_models.mixture.results.components import ComponentPredictions
from ppl_models.mixture.results.predictions import MixturePredictions
from ppl_models.results import canvas

_MOST_ROWS, _OUTLINES, _DRAWS = 20_000, 20, 200
_MARKERS = "os^Dv<>ph*"


def _view(
    fit: MixturePredictions, rows: np.ndarray, columns: Any
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Return the origin and the one or two directions to project rows on, with their names."""
    encoding = fit.bound.encoding
    names, size = list(encoding.columns), len(encoding.columns)
    if columns is None and size > 2:
        standardised = (rows - encoding.center) / encoding.sd
        directions = np.linalg.eigh(standardised.T @ standardised)[1][:, :-3:-1]
        titles = [f"{which} principal component" for which in ("first", "second")]
        return encoding.center, directions / encoding.sd[:, None], titles
    chosen = names if columns is None else list(columns) if np.ndim(columns) else [columns]
    if len(chosen) not in (1, 2):
        raise DataError(f"columns must name one or two columns, not {len(chosen)}.")
    for name in chosen:
        require_known("column", name, names)
    return np.zeros(size), np.eye(size)[:, list(map(names.index, chosen))], list(map(str, chosen))


def plot_clusters(
    fit: MixturePredictions,
    data: Any = None,
    columns: Sequence[Hashable] | None = None,
    *,
    prob: float = 0.89,
    ax: Any = None,
) -> Any:
    """The rows in their likeliest component's colour, and an ellipse holding ``prob`` of each path.

    By default, wide data is shown along its two principal components; one column gives a histogram
    with densities. Missing cells are imputed, and a posterior adds faint outlines from its draws.

    Examples
    --------
    >>> import ppl_models as ppl
    >>> simulated = ppl.datasets.simulate_clusters()
    >>> ax = simulated.truth.plot_clusters(simulated.data)
    """
    require_probability("prob", prob)
    bound, labels, sample = fit._on(data), fit._components(1).tolist(), fit._sample(_OUTLINES)
    table, colours = bound.training_data, np.array(canvas.colours(len(labels)))
    bound = bound.with_table(table.take(np.arange(0, len(table), len(table) // _MOST_ROWS + 1)))
    rows, codes = queries.imputed(bound, sample), queries.probabilities(bound, sample, 1).argmax(1)
    origin, directions, names = _view(fit, rows, columns)
    points = (rows - origin) @ directions
    ax = canvas.axes(ax, 7.5, 4.4)
    if len(names) == 1:
        edges = ax.hist(
            points, int(np.clip(len(points) ** 0.5, 5, 60)), density=True, color=canvas.DATA
        )[1]
        grid = np.linspace(edges[0], edges[-1], 300)
    else:
        size = float(np.clip(4000 / len(points), 1, 14))
        ax.scatter(*points.T, size, colours[codes], alpha=0.7, lw=0, rasterized=len(points) > 2000)
        turn = np.linspace(0, 2 * np.pi, 100)
        ring = np.sqrt(-2 * np.log1p(-prob)) * np.array([np.cos(turn), np.sin(turn)])
    # A deep mixture's parameters are not identified, so their mean may fit badly. Show only draws.
    bold = [] if fit.draws is not None and fit.model.structure == "deep" else [fit.values]
    for values in (*(each_draw(sample) if fit.draws is not None else ()), *bold):
        paths = paths_of(layers_of(values, fit.model.structure))
        style = {"lw": 1.8} if values is fit.values else {"lw": 0.6, "alpha": 0.35}
        for i, (weight, mean, covariance) in enumerate(
            zip(np.exp(paths.log_weight), paths.mean, paths.covariance, strict=True)
        ):
            centre = (mean - origin) @ directions
            root = np.linalg.cholesky(directions.T @ covariance @ directions)
            if len(names) == 1:
                line = (
                    grid,
                    weight
                    * np.exp(-(((grid - centre) / root[0]) ** 2) / 2)
                    / (root[0] * np.sqrt(2 * np.pi)),
                )
            else:
                line = centre[:, None] + root @ ring
            ax.plot(*line, color=colours[i * len(labels) // len(paths.mean)], **style)
    ax.set(xlabel=canvas.text(names[0], 60), ylabel=canvas.text([*names, "density"][1], 40))
    canvas.key(ax, labels, title="component")
    return ax


def plot_uncertainty(
    fit: ComponentPredictions[Any], data: Any = None, n: int = 20, *, layer: int = 1, ax: Any = None
) -> Any:
    """The ``n`` rows whose component is most in doubt, each with its components' probabilities."""
    require_count("n", n)
    table = fit.predict_proba(fit._in_memory(data), layer=layer, draws=_DRAWS)
    table = table.iloc[np.argsort(table.to_numpy().max(1), kind="stable")[:n]]
    ax = canvas.axes(ax, 8, 0.9 + canvas.inches(table.index))
    places, shares = canvas.list_down(ax, table.index.tolist()), table.to_numpy().T
    for own, left, colour in zip(
        shares, shares.cumsum(0) - shares, canvas.colours(len(shares)), strict=True
    ):
        ax.barh(places, own, left=left, color=colour)
    ax.set(xlabel="probability", ylabel="row", xlim=(0, 1))
    canvas.key(ax, table.columns.tolist(), title="component")
    return ax


def plot_loadings(
    fit: MixturePredictions, layer: int = 1, *, prob: float = 0.89, ax: Any = None
) -> Any:
    """Each component's loadings, the first layer's in sds of their columns.

    A posterior adds intervals. A point fit has none, because the factors can be rotated.
    """
    from matplotlib.lines import Line2D

    labels = fit._components(layer).tolist()
    name = f"loadings_{layer}"
    encoding = fit.bound.encoding
    unit = encoding.sd[:, None] if layer == 1 else 1
    loadings = fit.values[name] / unit
    ends = None if fit.draws is None else canvas.limits(fit._sample(None)[name] / unit, prob)
    titles = [f"component {label}" for label in labels]
    if loadings.ndim == 2:
        titles, labels, loadings = ["all components"], labels[:1], loadings[None]
        ends = None if ends is None else ends[:, None]
    rows = encoding.columns if layer == 1 else [f"factor {i}" for i in range(loadings.shape[1])]
    n_factors, per_row = loadings.shape[2], 5
    height = (
        0.9
        + canvas.inches(labels, 20) / len(labels)
        + max(canvas.inches(rows), 0.09 * n_factors * len(rows))
    )
    axes = canvas.panels(ax, len(labels), 2.1, height, per_row, margin=3)
    reach = 1.1 * np.abs(loadings if ends is None else ends).max()
    for k, (panel, colour) in enumerate(zip(axes, canvas.colours(len(labels)), strict=True)):
        places = canvas.list_down(panel, rows)
        panel.tick_params(labelleft=panel.get_subplotspec().is_first_col() or k == 0)
        panel.axvline(0, color=canvas.DATA, zorder=0)
        for j in range(n_factors):
            y = places + 0.7 * ((j + 0.5) / n_factors - 0.5)
            panel.plot(
                loadings[k, :, j],
                y,
                _MARKERS[j % 10],
                color=colour,
                ms=4.5,
                mfc="white" if j % 2 else colour,
                zorder=3,
            )
            if ends is not None:
                panel.hlines(y, *ends[:, k, :, j], color=colour, lw=1)
        panel.set(xlabel="loading" + ", in sds" * (layer == 1), xlim=(-reach, reach))
        panel.set_title(canvas.text(titles[k], 20), fontsize="medium")
    marks = [
        Line2D([], [], ls="", marker=_MARKERS[j % 10], color="0.3", mfc="white" if j % 2 else "0.3")
        for j in range(n_factors)
    ]
    canvas.key(axes, range(n_factors), marks, "factor")
    return axes


def plot_flow(fit: MixturePredictions, data: Any = None, *, ax: Any = None) -> Any:
    """How the rows, by their likeliest components, pass from each layer to the next.

    Ribbons keep the colour of the rows' first-layer component.
    """
    sizes, labels = fit.model.sizes, fit._components(1).tolist()
    if len(sizes) == 1:
        raise DataError("A flow needs two or more layers. See plot_clusters().")
    data, colours = fit._in_memory(data), canvas.colours(sizes[0])
    codes = [
        fit.predict_proba(data, layer=i + 1, draws=_DRAWS).to_numpy().argmax(1)
        for i in range(len(sizes))
    ]
    shares = pd.DataFrame(np.column_stack(codes)).value_counts(normalize=True).sort_index()
    routes, share = np.array(shares.index.tolist()), shares.to_numpy()
    ax = canvas.axes(ax, 3 + 2.3 * len(sizes), 4)
    tops = np.zeros(routes.shape)
    for i, size in enumerate(sizes):
        order, gap = np.argsort(routes[:, i], kind="stable"), 0.3 / size
        tops[order, i] = np.cumsum(share[order]) - share[order] + gap * (routes[order, i] + 0.5)
        for k in np.unique(routes[:, i]):
            top, height = tops[routes[:, i] == k, i].min(), share[routes[:, i] == k].sum()
            ax.bar(i, height, 0.12, top, color=colours[k] if i == 0 else "0.85", zorder=2)
            if i:
                ax.text(i, top + height / 2, str(k), ha="center", va="center", size="small")
    x = np.linspace(0, len(sizes) - 1, 40 * len(sizes))
    eased = np.floor(x) + (1 - np.cos(np.pi * np.clip((x % 1 - 0.06) / 0.88, 0, 1))) / 2
    for route, top, height in zip(routes, tops, share, strict=True):
        edge = np.interp(eased, np.arange(len(sizes)), top)
        ax.fill_between(x, edge, edge + height, color=colours[route[0]], alpha=0.5, lw=0)
    ax.set_xticks(range(len(sizes)), [f"layer {i + 1}" for i in range(len(sizes))])
    ax.set(yticks=[], ylim=(1.3, 0))
    ax.spines[:].set_visible(False)
    canvas.key(ax, labels, title="component of layer 1")
    return ax
