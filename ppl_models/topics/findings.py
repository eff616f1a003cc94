"""What may be wrong with a topic model's fit, beyond the engine's own run."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from ppl_models.core.mapping import one_draw
from ppl_models.core.parameters import Values
from ppl_models.inference.protocol import Report
from ppl_models.results.findings import Finding
from ppl_models.topics import em, queries

if TYPE_CHECKING:
    from ppl_models.topics.bound import BoundTopics

# A topic with less than this share of an even split of the tokens is empty.
_EMPTY = 0.03
_MERGERS = 5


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
    sizes = next(problem.ask(queries.topic_counts, one_draw(values))).sum(0)
    empty = sizes < max(_EMPTY * sizes.mean(), 0.5)
    for topic in np.flatnonzero(empty):
        yield Finding(
            "empty",
            False,
            f"Topic {topic} is empty: it accounts for {sizes[topic]:.1f} of {sizes.sum():,.0f} tokens.",
            "Fit fewer topics.",
        )
    yield from _duplicates(problem, values, sizes, np.flatnonzero(~empty))


def _duplicates(
    problem: "BoundTopics", values: Values, sizes: np.ndarray, used: np.ndarray
) -> Iterator[Finding]:
    """Merge the closest pairs, and charge each topic one unit of log-likelihood per word it uses."""
    roots = np.sqrt(values["topics"][used])
    overlap = roots @ roots.T - 2 * np.eye(len(used))
    nearest = {(min(i, j), max(i, j)) for i, j in enumerate(overlap.argmax(1)) if i != j}
    closest = sorted(nearest, key=lambda pair: (-overlap[pair], pair))[:_MERGERS]
    full = problem.log_likelihoods(one_draw(values))[0] if closest else 0
    for i, j in (used[list(pair)] for pair in closest):
        merged = {name: np.array(value) for name, value in values.items()}
        for name in merged.keys() & {"topics", "coef"}:
            merged[name][[i, j]] = np.average(values[name][[i, j]], 0, sizes[[i, j]])
        merged["alpha"][[i, j]] = values["alpha"][[i, j]].sum(), 1e-9
        loss = full - problem.log_likelihoods(one_draw(merged))[0]
        if loss < (merged["topics"][i] * sizes[[i, j]].sum() > 1).sum():
            yield Finding(
                "duplicate",
                False,
                f"Topics {i} and {j} are near duplicates, so one could be left empty: merging them "
                f"costs only {max(loss, 0):.1f} in log-likelihood.",
                "Fit fewer topics, or compare sizes by held-out perplexity.",
            )
