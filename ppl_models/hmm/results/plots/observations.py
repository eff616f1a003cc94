"""Plots of how well the emissions fit the observations."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from scipy.special import betaincinv, ndtri

from ppl_models.core.errors import DataError, require_known, require_probability
from ppl_models.execution.mapping import count_draws, take_draws
from ppl_models.hmm.data.bound import BoundSequences
from ppl_models.hmm.results import endings
from ppl_models.hmm.results.residuals import pseudo_residuals, require_emissions
from ppl_models.results import canvas, subjects
from ppl_models.results.fit import Fit

_REPLICATES, _ROWS, _BINS, _LAGS = 200, 10_000, 40, 20


def column_of(fit: Fit[BoundSequences], column: Hashable) -> tuple[int, Hashable]:
    """The position and name of an observed column; by default the first."""
    require_emissions(fit.bound)
    names = fit.model.observed_columns
    require_known("observed column", column := names[0] if column is None else column, names)
    return names.index(column), column


def _channel_at(fit: Fit[BoundSequences], position: int) -> tuple[Any, Any]:
    pairs = zip(fit.model.channels, fit.bound.encoding.profiles, strict=True)
    return next((c.family, profile) for c, profile in pairs if position < c.span.stop)


def symbols_at(fit: Fit[BoundSequences], position: int) -> tuple[Hashable, ...]:
    """A categorical column's symbols, if there is room to name them."""
    family, profile = _channel_at(fit, position)
    return profile.symbols if family.is_symbolic and len(profile.symbols) <= _BINS else ()


def name_symbols(fit: Fit[BoundSequences], position: int, axis: Any) -> None:
    """Label an axis with a categorical column's symbols, or a count's whole numbers."""
    if symbols := symbols_at(fit, position):
        axis.set_ticks(range(len(symbols)), [canvas.text(symbol) for symbol in symbols])
    elif _channel_at(fit, position)[0].is_discrete:
        canvas.whole_numbers(axis)


def plot_emissions(
    fit: Fit[BoundSequences],
    data: Any = None,
    column: Hashable = None,
    *,
    prob: float = 0.89,
    ax: Any = None,
) -> Any:
    """A column's histogram, beside the share of the rows that the model expects from each state.

    The expectations are from 200 simulations of up to 10,000 of the rows, with their covariates.
    The interval is for the histogram itself, and on a posterior includes parameter uncertainty.
    A continuous column's mass at zero has a bar of its own, on the left.
    """
    position, name = column_of(fit, column)
    whole, sample, _ = subjects.adapt(fit, data, fit._sample(_REPLICATES))
    bound, labels = whole.sample(_ROWS), fit.model.state_labels
    y, (family, profile) = bound.rows.y[position], _channel_at(fit, position)
    if not (seen := ~np.isnan(y)).any():
        raise DataError(f"Column {name!r} has no observations to plot.")
    repeated = take_draws(sample, np.arange(_REPLICATES) % count_draws(sample))
    paths, replicas = endings.replicate(bound, repeated, np.arange(_REPLICATES))
    paths, replicas, y = paths[seen], replicas[seen, :, position], y[seen]
    has_zero_bin = family.has_zero_mass and not family.is_discrete
    if family.is_discrete:
        low, high = (0, len(profile.symbols) - 1) if family.is_symbolic else (y.min(), y.max())
        width = 1 if family.is_symbolic else np.ceil((high - low + 1) / _BINS)
        edges = np.arange(low - 0.5, high + width, width)
    else:
        span = None
        if family.is_circular:
            y, replicas = family.write(y, profile), family.write(replicas, profile)
            span = profile.middle - np.pi, profile.middle + np.pi
        if has_zero_bin:
            span = np.finfo(float).tiny, y.max() or 1
        edges = np.histogram_bin_edges(y, int(np.clip(len(y) ** 0.5, 5, _BINS)), span)
        if has_zero_bin:
            edges = np.append(-edges[1], edges)

    def shares(values: np.ndarray) -> np.ndarray:
        return np.histogram(values, edges)[0] / len(y)

    by_state = np.array([shares(replicas[paths == k]) for k in range(len(labels))]) / _REPLICATES
    band = canvas.limits(np.array([shares(r) for r in replicas.T]), prob)
    middles = (edges[1:] + edges[:-1]) / 2
    names, colours = [*labels, "all states, with interval", "observed"], canvas.colours(len(labels))
    rows = symbols_at(fit, position)
    ax = canvas.axes(ax, 8.5, max(3.6, 0.8 + canvas.inches(rows)))
    if rows:
        starts, places = by_state.cumsum(0) - by_state, canvas.list_down(ax, rows)
        states = [
            ax.barh(places - 0.2, w, 0.38, left, color=c)
            for w, left, c in zip(by_state, starts, colours, strict=True)
        ]
        total = ax.hlines(places - 0.2, *band, color=canvas.MODEL)
        observed = ax.barh(places + 0.2, shares(y), 0.38, color=canvas.DATA)
        ax.set(xlabel="share of rows", ylabel=canvas.text(name))
    else:
        observed = ax.stairs(shares(y), edges, fill=True, color=canvas.DATA)
        curve = slice(has_zero_bin, None)
        states = [
            ax.plot(middles[curve], own[curve], color=c, lw=2)[0]
            for own, c in zip(by_state, colours, strict=True)
        ]
        if has_zero_bin:
            ax.scatter(np.full(len(labels), middles[0]), by_state[:, 0], 20, colours, zorder=2)
            top = middles[0], max(band[1][0], shares(y)[0])
            ax.annotate("zeros", top, (0, 4), textcoords="offset points", ha="center")
            ax.margins(y=0.1)
        ax.vlines(middles, *band, color=canvas.MODEL, lw=0.8)
        (total,) = ax.plot(middles, by_state.sum(0), ".", color=canvas.MODEL, ms=4)
        ax.set(xlabel=canvas.text(name, 70), ylabel="share of rows")
        name_symbols(fit, position, ax.xaxis)
    canvas.key(ax, names, [*states, total, observed])
    return ax


def plot_residuals(
    fit: Fit[BoundSequences],
    data: Any = None,
    column: Hashable = None,
    *,
    prob: float = 0.89,
    draws: int | None = 200,
    ax: Any = None,
) -> Any:
    """A column's forecast pseudo-residuals: against normal quantiles, and their autocorrelation.

    If the model is right, each point lies in the grey band with probability ``prob``.
    """
    require_probability("prob", prob)
    bound, sample, _ = subjects.adapt(fit, data, fit._sample(draws))
    (position, name), sequences = column_of(fit, column), bound.sequences
    residuals = pseudo_residuals(bound, sample, np.random.default_rng(0), ordinary=False)
    values = sequences.sort_observed(residuals[:, position])
    ordered, tails = np.sort(values[np.isfinite(values)]), np.array([[1 - prob], [1 + prob]]) / 2
    if len(ordered) < 3:
        raise DataError(f"Column {name!r} has too few observations to plot.")
    axes = left, right = canvas.panels(ax, 2, 4.2, 3.6)
    # Of many residuals, those in the tails are all drawn, and the middle is thinned.
    ranks = np.arange(1, len(ordered) + 1)
    ranks = ranks[(np.minimum(ranks, ranks[::-1]) <= 200) | (ranks % (len(ranks) // 1000 + 1) == 0)]
    wanted = ndtri((ranks - 0.5) / len(ordered))
    band = ndtri(betaincinv(ranks, len(ordered) + 1 - ranks, tails))
    left.fill_between(wanted, *band, color=canvas.DATA, lw=0)
    left.plot(wanted, ordered[ranks - 1], ".", color=canvas.MODEL, ms=3)
    left.set(xlabel="normal quantile", ylabel=canvas.text(f"residual of {name}", 32))

    values, steps = (values - ordered.mean()) / ordered.std(), sequences.steps
    lags = np.arange(1, min(_LAGS, int(sequences.lengths.max()) - 1) + 1)
    products = [(values[lag:] * values[:-lag])[steps[lag:] >= lag] for lag in lags]
    counts = np.array([max(np.isfinite(pairs).sum(), 1) for pairs in products])
    right.bar(
        lags, 2 * ndtri(tails[1]) / counts**0.5, 1, ndtri(tails[0]) / counts**0.5, color=canvas.DATA
    )
    right.plot(
        lags,
        np.array([np.nansum(pairs) for pairs in products]) / counts,
        "o",
        color=canvas.MODEL,
        ms=4,
    )
    right.axhline(0, color="0.5", lw=0.8)
    right.set(xlabel="lag within a sequence", ylabel="autocorrelation")
    right.use_sticky_edges = False
    canvas.whole_numbers(right.xaxis)
    return axes
