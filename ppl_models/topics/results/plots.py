"""Plots of a topic model. Each is a method of its fit, and returns its axes."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ppl_models.core.errors import DataError, require_known, require_probability
from ppl_models.results import canvas
from ppl_models.topics.corpus.reading import unpack
from ppl_models.topics.kernel import queries
from ppl_models.topics.results import shares
from ppl_models.topics.results.base import PARTS
from ppl_models.topics.results.predictions import ResponseQueries
from ppl_models.topics.results.queries import TopicQueries

_MOST_PANELS, _DRAWS, _NAME_WIDTH, _MOST_INTERVALS = 20, 100, 40, 300
_GRID_POINTS, _BINS = 40, 8
_LINKS = {"normal": "", "poisson": " (log)"}


def _topic_labels(fit: TopicQueries) -> list[str]:
    """Each topic's number, and the words that are most typical of it."""
    words = fit.top_words(3, "relevance")
    return [f"{topic}: {', '.join(map(str, row))}" for topic, row in words.iterrows()]


def _response_label(fit: ResponseQueries, column: Hashable) -> str:
    """The name of a response or column of coef, with the level that a Bernoulli one predicts."""
    levels = fit.levels.get(column, [])
    return f"{column} = {levels[1]}" if len(levels) == 2 and levels != [0, 1] else str(column)


def _shown_topics(fit: TopicQueries, topics: Sequence[int] | None) -> list[int]:
    """The topics that get a panel: by default the twenty largest."""
    count = fit.model.n_topics
    chosen = list(range(min(count, _MOST_PANELS)) if topics is None else topics)
    for topic in chosen:
        require_known("topic", topic, range(count))
    return chosen


def plot_top_words(
    fit: TopicQueries,
    n: int = 8,
    method: str = "probability",
    *,
    topics: Sequence[int] | None = None,
    prob: float = 0.89,
    ax: Any = None,
) -> Any:
    """The probabilities of each topic's `top_words`; by default for the twenty largest topics.

    A posterior adds intervals.

    Examples
    --------
    >>> import ppl_models as ppl
    >>> axes = ppl.datasets.simulate_corpus().truth.plot_top_words(5)
    """
    count, top, words = (
        fit.model.n_topics,
        fit._top_word_positions(n, method, None),
        fit.bound.words,
    )
    chosen = _shown_topics(fit, topics)
    shown = words[top[chosen].ravel()]
    width = 1.9 + min(max(len(str(word)) for word in shown), 26) / 13
    axes = canvas.panels(ax, len(chosen), width, 0.9 + canvas.inches(shown) / len(chosen))
    draws = fit.sampled.get("topics") if fit.draws is not None else None
    for panel, topic in zip(axes, chosen, strict=True):
        places = canvas.list_down(panel, words[top[topic]].tolist())
        panel.barh(
            places, fit.values["topics"][topic, top[topic]], color=canvas.colours(count)[topic]
        )
        if draws is not None:
            own = draws[:, :, topic, top[topic]].reshape(-1, len(places))
            panel.hlines(places, *canvas.limits(own, prob), color=canvas.MODEL, lw=1)
        panel.locator_params("x", nbins=3)
        panel.set_xlabel("probability")
        panel.set_title(
            f"topic {topic}" + f" of {count}" * (len(chosen) < count), fontsize="medium"
        )
    return axes


def plot_prevalence(
    fit: TopicQueries,
    data: Any = None,
    *,
    topics: Sequence[int] | None = None,
    prob: float = 0.89,
    ax: Any = None,
) -> Any:
    """Each topic's share of the tokens; or, if ``data`` names a covariate, its share against that.

    Against a covariate there is a panel for each of ``topics``, with intervals, and the shares are
    averaged over the training documents' other covariates. Shares of tokens have NUTS's intervals.
    """
    if isinstance(data, str):
        return _plot_against(fit, data, _shown_topics(fit, topics), prob, ax)
    answers = fit._on(data).ask(queries.topic_counts, fit._averaged(_DRAWS))
    chosen, every = _shown_topics(fit, topics or range(fit.model.n_topics)), _topic_labels(fit)
    shares = np.array([counts.sum(0)[chosen] / counts.sum() for counts in answers])
    names = [every[topic] for topic in chosen]
    ax = canvas.axes(ax, 8, 0.9 + canvas.inches(names, _NAME_WIDTH))
    places = canvas.list_down(ax, names, _NAME_WIDTH)
    ax.barh(places, shares.mean(0), color=[canvas.colours(len(every))[k] for k in chosen])
    if len(shares) > 1:
        ax.hlines(places, *canvas.limits(shares, prob), color=canvas.MODEL, lw=1)
    ax.set_xlabel("share of tokens")
    return ax


def _plot_against(
    fit: TopicQueries, covariate: str, chosen: list[int], prob: float, ax: Any
) -> Any:
    levels, names = shares.levels_of(fit.bound, covariate), _topic_labels(fit)
    column = shares.training_covariates(fit.bound)[covariate]
    values = levels or np.linspace(column.min(), column.max(), _GRID_POINTS).tolist()
    table = fit._with_interval(
        lambda draws: shares.averaged_shares(fit.bound, draws, covariate, values), prob, 4 * _DRAWS
    )
    height = 1.2 + canvas.inches(levels) if levels else 2.4
    axes, colours = canvas.panels(ax, len(chosen), 3.2, height), canvas.colours(len(names))
    for panel, k in zip(axes, chosen, strict=True):
        estimate, *ends = (part[:, k] for part in table.values())
        if levels:
            places = canvas.list_down(panel, levels)
            panel.scatter(estimate, places, color=colours[k], zorder=3)
            if ends:
                panel.hlines(places, *ends, color=colours[k], lw=2)
            panel.locator_params("x", nbins=4)
            panel.set(xlabel="expected share", ylabel=canvas.text(covariate))
        else:
            panel.plot(values, estimate, color=colours[k])
            if ends:
                panel.fill_between(values, *ends, color=colours[k], alpha=0.25, lw=0)
            panel.locator_params(nbins=4)
            panel.set(xlabel=canvas.text(covariate), ylabel="expected share")
        panel.set_title(canvas.text(names[k], 32), fontsize="medium")
    return axes


def plot_effects(
    fit: TopicQueries,
    covariate: str | None = None,
    values: Any = None,
    *,
    prob: float = 0.89,
    ax: Any = None,
) -> Any:
    """The table of `prevalence_effects`, with a panel for each comparison."""
    table, names = fit.prevalence_effects(covariate, values, prob=prob), _topic_labels(fit)
    comparisons = [table.iloc[i : i + len(names)] for i in range(0, len(table), len(names))]
    height, colours = 1.2 + canvas.inches(names, _NAME_WIDTH), canvas.colours(len(names))
    axes = canvas.panels(ax, len(comparisons), 3.2, height, margin=3)
    for j, (panel, rows) in enumerate(zip(axes, comparisons, strict=True)):
        places, first = canvas.list_down(panel, names, _NAME_WIDTH), rows.iloc[0]
        panel.tick_params(labelleft=panel.get_subplotspec().is_first_col() or j == 0)
        panel.scatter(rows["estimate"], places, c=colours, zorder=3)
        if "lower" in rows:
            panel.hlines(places, rows["lower"], rows["upper"], colors=colours, lw=2)
        panel.axvline(0, color=canvas.DATA, zorder=0)
        panel.locator_params("x", nbins=4)
        panel.set_xlabel("change in expected share")
        value, baseline = (
            f"{own:g}" if isinstance(own, float) else own for own in first[["value", "baseline"]]
        )
        title = f"{first['covariate']}: {value} against {baseline}"
        panel.set_title(canvas.text(title, 32), fontsize="medium")
    return axes


def plot_coefficients(fit: ResponseQueries, *, prob: float = 0.89, ax: Any = None) -> Any:
    """The predictor of a document that is all one topic, with a panel per column of ``coef``.

    That is the expected response, or its logit or logarithm. The grey line is the training mean.
    """
    require_probability("prob", prob)
    responses, names, draws = fit._responses, _topic_labels(fit), fit._uncertain(None)
    columns = responses.columns
    height = 0.7 + canvas.inches(names, _NAME_WIDTH) + canvas.inches(columns) / len(columns)
    axes = canvas.panels(ax, len(columns), 2.9, height, margin=3)
    families = {j: group.family for group in responses.groups for j in np.ravel(group.columns)}
    colours = canvas.colours(len(names))
    for j, panel in enumerate(axes):
        places = canvas.list_down(panel, names, _NAME_WIDTH)
        panel.tick_params(labelleft=panel.get_subplotspec().is_first_col() or j == 0)
        panel.scatter(fit.values["coef"][:, j], places, c=colours, zorder=3)
        if draws:
            limits = fit._limits(draws["coef"][..., j], prob, fit.values["coef"][:, j])
            panel.hlines(places, *limits, colors=colours, lw=2)
        if fit.report:
            panel.axvline(responses.mean[j], color=canvas.DATA, zorder=0)
        panel.locator_params("x", nbins=4)
        label = canvas.text(_response_label(fit, columns[j]))
        panel.set_xlabel(label + _LINKS.get(families[j], " (logit)"))
    return axes


def _plot_calibration(panel: Any, observed: np.ndarray, probs: np.ndarray) -> str:
    """How often each level occurs among documents of like probability. Returns a summary."""
    from scipy.stats import rankdata

    is_binary = probs.shape[1] == 1
    probs = np.hstack([1 - probs, probs]) if is_binary else probs
    occurs = observed[:, None] == np.arange(probs.shape[1])
    colours = [canvas.MODEL] * 2 if is_binary else canvas.colours(probs.shape[1])
    for level in range(is_binary, probs.shape[1]):
        bins = np.array_split(probs[:, level].argsort(), max(1, min(_BINS, len(probs) // 10)))
        points = np.array(
            [(probs[rows, level].mean(), occurs[rows, level].mean()) for rows in bins]
        )
        panel.plot(*points.T, "o-", color=colours[level], ms=4, lw=1)
    panel.axline((0, 0), slope=1, color="0.4", lw=0.8, ls="--")
    panel.set(xlabel="predicted probability", ylabel="observed share", xlim=(0, 1), ylim=(0, 1))
    summary = f"{(probs.argmax(1) == observed).mean():.0%} right"
    if is_binary and 0 < (ones := occurs[:, 1].sum()) < len(probs):
        wins = rankdata(probs[:, 1])[occurs[:, 1]].sum() - ones * (ones + 1) / 2
        summary += f"; AUC {wins / (ones * (len(probs) - ones)):.2f}"
    return summary


def plot_predictions(
    fit: ResponseQueries,
    data: Any = None,
    y: Any = None,
    *,
    covariates: Any = None,
    prob: float = 0.89,
    ax: Any = None,
) -> Any:
    """Predicted against observed responses, with a panel each; by default for the training data.

    Up to 300 documents show their intervals. For labels, the plot is of how often each occurs at
    each predicted probability. Training documents flatter the fit, so pass others.
    """
    counts, y = unpack(fit._in_memory(data), y)
    if (counts is None) != (y is None):
        raise DataError("Give both the documents and their responses y, or neither.")
    bound = fit._documents(None if counts is None else (counts, y), covariates)
    predicted, names = fit.predict(bound.corpus, prob), fit._responses.names
    ends = np.cumsum([0, *map(len, fit._responses.outcomes)])
    axes = canvas.panels(ax, len(names), 3.7, 3.4 + canvas.inches(names) / len(names), 3)
    for j, (panel, name) in enumerate(zip(axes, names, strict=True)):
        seen = ~np.isnan(bound.y[:, j])
        observed, title = bound.y[seen, j], canvas.text(_response_label(fit, name), 34)
        parts = [predicted[part].to_numpy()[seen, ends[j] : ends[j + 1]] for part in PARTS]
        if fit._responses.each[j][2] and seen.any():
            summary = _plot_calibration(panel, observed, parts[0])
            panel.set_title(f"{title}\n{summary}", fontsize="medium")
            continue
        mean, lower, upper = (part[:, 0] for part in parts)
        if len(observed) <= _MOST_INTERVALS:
            panel.vlines(observed, lower, upper, color=canvas.DATA, lw=0.8, zorder=0)
        panel.plot(
            observed, mean, ".", color=canvas.MODEL, ms=3, alpha=0.7, rasterized=len(mean) > 2000
        )
        if len(observed) > 1 and observed.var():
            panel.axline((observed.mean(),) * 2, slope=1, color="0.4", lw=0.8, ls="--")
            explained = 1 - ((observed - mean) ** 2).mean() / observed.var()
            covered = ((lower <= observed) & (observed <= upper)).mean()
            title += f"\nR² {explained:.2f}; {covered:.0%} in {prob:.0%} intervals"
        panel.set(xlabel="observed", ylabel="predicted")
        panel.set_title(title, fontsize="medium")
    return axes
