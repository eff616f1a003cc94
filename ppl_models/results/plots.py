"""Plots of how any fit was made. Each is a method of `Fit`, and returns its axes."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ppl_models.core.circular import wrap
from ppl_models.core.errors import DataError, require_known
from ppl_models.core.parameters import Values
from ppl_models.inference import turns
from ppl_models.results import canvas
from ppl_models.results.queries import FitQueries

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_ENTRIES = 12
# Colours belong to states, so engines are told apart by their lines.
_STROKES = ("-", "--", ":", "-.")


def plot_climbs(fit: FitQueries[Any], *, ax: "Axes | None" = None) -> "Axes":
    """Each start's objective by iteration, as its distance below the best one's end.

    A line that levels off above zero has found a poorer mode, and one that stops short was dropped.

    Examples
    --------
    >>> import ppl_models as ppl
    >>> ax = ppl.GaussianMixture(2).fit([5.1, 0.2, 4.8, -0.1, 5.0, 0.0]).plot_climbs()
    """
    climbs = [climb for climb in fit._run.climbs if len(climb) and np.isfinite(climb[-1])]
    climbs = sorted(climbs or [fit.history], key=lambda climb: (round(climb[-1], 2), len(climb)))
    ax = canvas.axes(ax)
    top = max(climb[-1] for climb in climbs)
    lines = []
    for climb in climbs:
        style: dict[str, Any] = (
            {"color": canvas.MODEL, "lw": 2} if climb is climbs[-1] else {"color": "0.6", "lw": 1}
        )
        steps = np.arange(1, len(climb) + 1)
        lines += ax.plot(steps, top - climb, marker=".", markevery=[-1], **style)
    ax.set(xscale="log", xlabel="iteration", ylabel="objective below the best")
    ax.set_yscale("symlog", linthresh=1)
    canvas.plain_numbers(ax.xaxis, ax.yaxis)
    highest = max(np.max(climb) for climb in climbs)  # a topic model's can overshoot its end
    ax.set_ylim(bottom=top - highest - 0.1)
    names = ["best start", f"{len(lines) - 1} others"][: len(lines)]
    canvas.key(ax, names, [lines[-1], lines[0]][: len(lines)])
    return ax


def _entries(fit: FitQueries[Any], names: Sequence[str], first: FitQueries[Any]) -> pd.DataFrame:
    """A column of draws for each estimated entry, with angles on the turns of the ``first`` fit."""
    draws, columns = fit._uncertain(None), dict[str, Any]()
    if draws is None:
        raise DataError("This fit has no draws or standard errors to plot.")
    draws = turns.centred(fit.problem, draws, _pivot(fit, first))
    for name in names:
        require_known("parameter", name, draws)
        columns |= _by_entry(fit, name, draws[name], np.ptp(draws[name], axis=0) > 0)
    return pd.DataFrame(columns)


def _by_entry(
    fit: FitQueries[Any], name: str, value: np.ndarray, chosen: np.ndarray
) -> dict[str, np.ndarray]:
    """The ``chosen`` entries of a parameter's value or draws, named as in the summary."""
    shared = None
    if parameter := fit.problem.parameters.get(name):
        chosen, shared = parameter.without_copies(chosen), parameter.shared_entries
    names = fit.problem.layout.entries(name, chosen, shared)
    return dict(zip(names, np.asarray(value)[..., chosen].T, strict=True))


def _pivot(fit: FitQueries[Any], first: FitQueries[Any]) -> Values:
    """The estimate of the ``first`` fit, wherever it has the same parameter as ``fit``."""
    return {
        name: first.values[name] if np.shape(first.values.get(name, ())) == value.shape else value
        for name, value in fit.values.items()
    }


def _parameter_of(entry: str, names: Collection[str]) -> str:
    """The parameter that an entry belongs to. A column's own name may hold brackets."""
    owners = (name for name in names if entry == name or entry.startswith(f"{name}["))
    return max(owners, key=len, default=entry)


def plot_engines(
    fit: FitQueries[Any],
    *others: FitQueries[Any],
    var_names: str | Sequence[str] | None = None,
    ax: Any = None,
) -> np.ndarray:
    """The marginal densities of several fits of one model, overlaid, with a panel per entry.

    A point fit shows its Laplace density and a mark at its estimate. ``var_names`` lists parameters
    or entries such as ``"transition[0, 1]"``. By default it is the twelve that differ most.

    Examples
    --------
    >>> import ppl_models as ppl
    >>> model, y = ppl.GaussianMixture(2), [5.1, 0.2, 4.8, -0.1, 5.0, 0.0]
    >>> axes = model.fit(y).plot_engines(model.fit(y, "map"), var_names="loc")
    """
    from scipy.stats import gaussian_kde

    fits, wanted = (fit, *others), [var_names] if isinstance(var_names, str) else var_names
    shared = [name for name in fit.values if all(name in each.sampled for each in fits)]
    names = list(dict.fromkeys(_parameter_of(name, shared) for name in wanted or shared))
    tables = [_entries(each, names, fit) for each in fits]
    if not all(table.columns.equals(tables[0].columns) for table in tables):
        raise DataError("The fits have different parameters. Overlay fits of one model.")
    if wanted:
        for name in wanted:
            require_known("entry", name, [*names, *tables[0].columns])
        entries = [entry for entry in tables[0] if {entry, _parameter_of(entry, names)} & {*wanted}]
    else:
        ends = np.array([table.quantile([0.05, 0.95]) for table in tables])
        apart = np.ptp(ends, axis=0).max(0) / tables[0].std()
        entries = [entry for entry in tables[0] if entry in apart.nlargest(_MOST_ENTRIES)]
    height = 1.7 + canvas.inches(entries, 22) / len(entries)
    axes = canvas.panels(ax, len(entries), 2.5, height, margin=1.6)
    for panel, entry in zip(axes, entries, strict=True):
        low, high = canvas.limits(np.concatenate([table[entry] for table in tables]), 0.995)
        grid, lines, triangles = np.linspace(low, high, 120), [], []
        for i, (each, table) in enumerate(zip(fits, tables, strict=True)):
            density = gaussian_kde(table[entry])(grid)
            lines += panel.plot(
                grid, density, _STROKES[i % 4], color=str(0.55 * (i // 4 % 2)), lw=1.4
            )
            if each.method == "nuts":
                lines[-1] = panel.fill_between(grid, density, color=canvas.DATA, lw=0), lines[-1]
            if each.draws is None:
                name = _parameter_of(entry, names)
                estimate = turns.near(each.problem, each.values, _pivot(each, fit))[name]
                marks = _by_entry(each, name, estimate, np.ones(estimate.shape, bool))
                triangles = panel.plot(marks[entry], 0, "k^", clip_on=False)
        panel.set(yticks=[], ylim=(0, None))
        panel.spines["left"].set_visible(False)
        panel.locator_params("x", nbins=3)
        panel.set_title(canvas.text(entry, 22), fontsize="medium")
    engines = [str(each.method).upper() + " (Laplace)" * (each.draws is None) for each in fits]
    canvas.key(axes, engines + ["point estimate"] * len(triangles), lines + triangles)
    return axes


def plot_alignment(
    fit: FitQueries[Any], var_name: str | None = None, *, ax: Any = None
) -> np.ndarray:
    """One parameter's trace for each label, as it was sampled and after alignment.

    The chains follow one another. Of a parameter's entries for a label, the one that best tells the
    labels apart is shown; by default, so is the parameter.
    """
    orders, labels = fit._run.orders, fit.problem.labels
    if orders is None or not orders.size or fit.draws is None:
        raise DataError("This fit has no aligned draws. Fit one of the models with method='nuts'.")
    by_label: Any = labels
    aligned = fit._sample(None)

    def traces(name: str, draws: dict[str, np.ndarray]) -> np.ndarray:
        first, *others = (axis + 1 for axis in by_label.axes[name])
        values = (
            np.moveaxis(np.diagonal(draws[name], 0, first, *others), -1, 1)
            if others
            else np.moveaxis(draws[name], first, 1)
        )
        return values.reshape(len(values), by_label.n_labels, -1)

    def contrast(name: str) -> np.ndarray:
        values = traces(name, aligned)
        means = values.mean(0)
        if angles := turns.angles_of(fit.problem).get(name):
            means = np.where(angles.entries.reshape(means.shape), wrap(means, means[0]), means)
        return means.var(0) / (values.var(0).mean(0) + 1e-300) * (np.ptp(values, axis=0).max(0) > 0)

    name = var_name or max(by_label.axes, key=lambda name: contrast(name).max())
    require_known("parameter with a value per label:", name, by_label.axes)
    former = orders.reshape(-1, orders.shape[-1])[:, : by_label.n_labels]
    sampled = by_label.permute({name: aligned[name]}, former.argsort(1))
    entry = contrast(name).argmax()
    axes = canvas.panels(ax, 2, 7, 2.2, 1, margin=2)
    n_chains, length = orders.shape[:2]
    for panel, title, draws in zip(
        axes, ("As sampled", "Aligned"), (sampled, aligned), strict=True
    ):
        for trace, colour in zip(
            traces(name, draws)[..., entry].T, canvas.colours(by_label.n_labels), strict=True
        ):
            panel.plot(trace, ".", color=colour, ms=1.5, rasterized=True)
        for chain in range(1, n_chains):
            panel.axvline(chain * length, color="0.5", lw=0.8)
        panel.set_xticks(
            (np.arange(n_chains) + 0.5) * length, [f"chain {i}" for i in range(n_chains)]
        )
        panel.set(ylabel=canvas.text(name, 22), xmargin=0)
        panel.set_title(title, loc="left", fontsize="medium")
    canvas.key(axes, by_label.names, title=fit.bound.label_noun)
    return axes


def plot_selection(table: pd.DataFrame, ax: "Axes | None" = None) -> "Axes":
    """Each model's distance from the best in a table of `compare`; ELPDs with a standard error."""
    column = next(name for name in table if name.endswith("_diff"))
    ax = canvas.axes(ax, 8, 1 + canvas.inches(table.index, 44))
    places, gaps = canvas.list_down(ax, table.index.tolist(), 44), table[column].abs().to_numpy()
    if "dse" in table:
        ax.errorbar(gaps, places, xerr=table["dse"], fmt="none", color="0.5")
    trusted = table["trustworthy"].to_numpy(bool)
    ax.scatter(
        gaps, places, c=np.where(trusted, canvas.MODEL, "white"), edgecolors=canvas.MODEL, zorder=3
    )
    ax.axvline(0, color=canvas.DATA, zorder=0)
    # One poor model can crowd the others together, so the distances are also written out.
    written = ax.secondary_yaxis("right")
    written.set_ticks(places, [f"{gap:,.1f}" for gap in gaps])
    written.tick_params(length=0)
    written.spines["right"].set_visible(False)
    ax.set_ylabel("model")
    criterion = "Perplexity" if "perplexity" in table else column.removesuffix("_diff").upper()
    doubt = "" if trusted.all() else "; hollow fits should not be trusted"
    ax.set_xlabel(f"{criterion} {'below' if criterion == 'ELPD' else 'above'} the best{doubt}")
    return ax
