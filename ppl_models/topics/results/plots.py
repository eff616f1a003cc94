"""Plots of a topic model. Each is a method of its fit, and returns its axes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ppl_models.core.errors import DataError, require_known
from ppl_models.results import canvas
from ppl_models.topics.corpus.reading import unpack
from ppl_models.topics.kernel import queries
from ppl_models.topics.results.predictions import ResponseQueries
from ppl_models.topics.results.queries import TopicQueries

_MOST_PANELS, _DRAWS, _NAME_WIDTH, _MOST_INTERVALS = 20, 100, 40, 300


def _names(fit: TopicQueries) -> list[str]:
    """Each topic's number, and the words that are most typical of it."""
    words = fit.top_words(3, "relevance")
    return [f"{topic}: {', '.join(map(str, row))}" for topic, row in words.iterrows()]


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
    count, top, words = fit.model.n_topics, fit._top(n, method, None), fit.bound.words
    chosen = list(range(min(count, _MOST_PANELS)) if topics is None else topics)
    for topic in chosen:
        require_known("topic", topic, range(count))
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
    fit: TopicQueries, data: Any = None, *, prob: float = 0.89, ax: Any = None
) -> Any:
    """Each topic's share of the tokens. NUTS adds intervals, for the doubt about the topics."""
    answers = fit._on(data).ask(queries.topic_counts, fit._averaged(_DRAWS))
    shares, names = np.array([counts.sum(0) / counts.sum() for counts in answers]), _names(fit)
    ax = canvas.axes(ax, 8, 0.9 + canvas.inches(names, _NAME_WIDTH))
    places = canvas.list_down(ax, names, _NAME_WIDTH)
    ax.barh(places, shares.mean(0), color=canvas.colours(len(names)))
    if len(shares) > 1:
        ax.hlines(places, *canvas.limits(shares, prob), color=canvas.MODEL, lw=1)
    ax.set_xlabel("share of tokens")
    return ax


def plot_coefficients(fit: ResponseQueries, *, prob: float = 0.89, ax: Any = None) -> Any:
    """The expected responses of a document that is all one topic, with a panel per response.

    The grey line is the response's training mean. Only NUTS's intervals include the doubt about the
    topics themselves.
    """
    responses, names, draws = fit._responses, _names(fit), fit._uncertain(None)
    height = (
        0.7
        + canvas.inches(names, _NAME_WIDTH)
        + canvas.inches(responses.names) / len(responses.names)
    )
    axes = canvas.panels(ax, len(responses.names), 2.9, height, margin=3)
    colours = canvas.colours(len(names))
    for j, panel in enumerate(axes):
        places = canvas.list_down(panel, names, _NAME_WIDTH)
        panel.tick_params(labelleft=panel.get_subplotspec().is_first_col() or j == 0)
        panel.scatter(fit.values["coef"][:, j], places, c=colours, zorder=3)
        if draws:
            panel.hlines(places, *canvas.limits(draws["coef"][..., j], prob), colors=colours, lw=2)
        if fit.report:
            panel.axvline(responses.mean[j], color=canvas.DATA, zorder=0)
        panel.locator_params("x", nbins=4)
        panel.set_xlabel(canvas.text(responses.names[j]))
    return axes


def plot_predictions(
    fit: ResponseQueries, data: Any = None, y: Any = None, *, prob: float = 0.89, ax: Any = None
) -> Any:
    """Predicted against observed responses, with a panel each; by default for the training data.

    Up to 300 documents show their intervals. Training documents flatter the fit, so pass others.
    """
    counts, y = unpack(fit._in_memory(data), y)
    if (counts is None) != (y is None):
        raise DataError("Give both the documents and their responses y, or neither.")
    bound = fit._on(None if counts is None else (counts, y))
    predicted, names = fit.predict(counts, prob), fit._responses.names
    axes = canvas.panels(ax, len(names), 3.7, 3.4 + canvas.inches(names) / len(names), 3)
    for j, (panel, name) in enumerate(zip(axes, names, strict=True)):
        seen = ~np.isnan(bound.y[:, j])
        observed = bound.y[seen, j]
        mean, lower, upper = (
            predicted[part].to_numpy()[seen, j] for part in ("mean", "lower", "upper")
        )
        if len(observed) <= _MOST_INTERVALS:
            panel.vlines(observed, lower, upper, color=canvas.DATA, lw=0.8, zorder=0)
        panel.plot(
            observed, mean, ".", color=canvas.MODEL, ms=3, alpha=0.7, rasterized=len(mean) > 2000
        )
        title = canvas.text(name, 34)
        if len(observed) > 1 and observed.var():
            panel.axline((observed.mean(),) * 2, slope=1, color="0.4", lw=0.8, ls="--")
            explained = 1 - ((observed - mean) ** 2).mean() / observed.var()
            covered = ((lower <= observed) & (observed <= upper)).mean()
            title += f"\nR² {explained:.2f}; {covered:.0%} in {prob:.0%} intervals"
        panel.set(xlabel="observed", ylabel="predicted")
        panel.set_title(title, fontsize="medium")
    return axes
