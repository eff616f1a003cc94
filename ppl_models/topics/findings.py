"""What may be wrong with a topic model's fit, beyond the engine's own run."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from ppl_models.core.mapping import one_draw
from ppl_models.core.parameters import Values
from ppl_models.core.progress import progress_bar
from ppl_models.inference.protocol import Report
from ppl_models.results.findings import Finding
from ppl_models.topics import em
from ppl_models.topics.collapsed import Collapsed

if TYPE_CHECKING:
    from ppl_models.topics.bound import BoundTopics

# A topic with less than this share of an even split of the tokens is empty.
_EMPTY = 0.03
_MOST_SPARE, _REFIT = 5, 40


def of_chains(problem: "BoundTopics", draws: Values, report: Report) -> Iterator[Finding]:
    """Group the chains by their mean topics, wherever they started."""
    halves = np.array_split(draws["topics"], 2, 1)
    early, late = ([{"topics": mean} for mean in half.mean(1)] for half in halves)
    means, distance = (
        [{"topics": mean} for mean in draws["topics"].mean(1)],
        problem.labels.distance,
    )
    # Short chains differ by chance as much as their own halves do.
    limit = max(em.DISTINCT / 2, 2 * float(np.median(list(map(distance, early, late)))))
    groups: list[list[int]] = []
    for chain, mean in enumerate(means):
        home = next((group for group in groups if distance(mean, means[group[0]]) < limit), None)
        if home is None:
            groups.append(home := [])
        home.append(chain)
    if len(groups) > 1:
        roots = np.sqrt([mean["topics"] for mean in means])
        moved = np.flatnonzero(1 - (roots * roots[0]).sum(-1).min(0) > limit**2).tolist()
        yield Finding(
            "modes",
            True,
            f"The chains lie in {len(groups)} distinct modes that are not relabellings of each other "
            f"(chains {'; '.join(map(str, groups))}), which differ in topics {moved}. The chains do "
            "not tell the modes' masses, and params averages over them.",
            "Read topics and coefficients one mode at a time, as in summary(coords={'chain': "
            f"{groups[0]}}}), or sample one mode with init=. Predictions may be pooled.",
        )
    elif len(set(report.chain_modes)) > 1:
        yield Finding(
            "modes",
            False,
            f"The chains started in {len(set(report.chain_modes))} distinct modes of EM's objective, "
            "and came to the same topics.",
            "Nothing needs doing.",
        )


def of_estimate(problem: "BoundTopics", values: Values, report: Report) -> Iterator[Finding]:
    if report.method == "svi":
        yield Finding(
            "mean_field",
            False,
            "The guide takes the tokens' expected topics as given, so its intervals are too narrow.",
            "Use method='nuts' for intervals that include the uncertainty in the topics.",
        )
    if unused := int((~np.isnan(problem.y) & ~problem.observed).any(1).sum()):
        yield Finding(
            "empty_documents",
            False,
            f"{unused:,} documents have responses but no words, so those responses inform nothing.",
            "Check that the vocabulary was not cut too far.",
        )
    sizes = problem.occupancy(values)
    empty = sizes < max(_EMPTY * sizes.mean(), 0.5)
    for topic in np.flatnonzero(empty):
        yield Finding(
            "empty",
            False,
            f"Topic {topic} is empty: it has {sizes[topic]:.1f} of {sizes.sum():,.0f} tokens.",
            "Fit fewer topics.",
        )
    if problem.parameters["topics"].varies.all():
        yield from _spare(problem, values, sizes, empty)


def _without(problem: "BoundTopics", values: Values, dropped: np.ndarray) -> Values:
    """The fit after some topics lose their tokens, and the prior weight to win any back."""
    alpha = np.where(dropped, 1e-9, problem.parameters["alpha"].fixed)
    held = problem.holding({"alpha": alpha}, ["alpha"])
    start = values | {
        "topics": np.where(dropped[:, None], 1e-20, values["topics"]),
        "alpha": np.where(dropped, alpha, values["alpha"]),
    }
    climb = em.Climb(em.Sharded(Collapsed(held), 1), start, fresh=False, max_iter=_REFIT)
    climb.run_to(_REFIT, 1e-6, progress_bar(False, ""))
    return climb.values()


def _spare(
    problem: "BoundTopics", values: Values, sizes: np.ndarray, dropped: np.ndarray
) -> Iterator[Finding]:
    """Surplus topics seldom empty themselves: they split real ones. So try the fit without each.

    The suspects are the smallest topic and the smaller of the two most alike. A topic must earn one
    unit of log-likelihood for each word that it uses.
    """
    full, current = problem.log_likelihoods(one_draw(values))[0], values
    for _ in range(min(_MOST_SPARE, (~dropped).sum() - 1)):
        kept = np.flatnonzero(~dropped)
        roots = np.sqrt(current["topics"][kept])
        pair = kept[list(divmod(np.triu(roots @ roots.T + 1, 1).argmax(), len(kept)))]
        for topic in dict.fromkeys(group[sizes[group].argmin()] for group in (kept, pair)):
            fewer = dropped | (np.arange(len(sizes)) == topic)
            refit = _without(problem, current, fewer)
            score = problem.log_likelihoods(one_draw(refit))[0]
            if full - score < (values["topics"][topic] * sizes[topic] > 1).sum():
                break
        else:
            return
        yield Finding(
            "empty",
            False,
            f"Topic {topic} could be left empty: fitting without it changes the log-likelihood by "
            f"{score - full:+.1f}.",
            "Fit fewer topics, or compare sizes by held-out perplexity.",
        )
        full, current, dropped = score, refit, fewer
