"""What may be wrong with a topic model's fit, beyond the engine's own run."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ppl_models.core.errors import listed
from ppl_models.core.parameters import Values
from ppl_models.execution.mapping import one_draw
from ppl_models.inference import engines
from ppl_models.inference.convergence import mixing
from ppl_models.inference.protocol import Report
from ppl_models.results.diagnostics import unchecked
from ppl_models.results.findings import Finding
from ppl_models.results.protocol import ModelProblem
from ppl_models.topics.bound import BoundTopics
from ppl_models.topics.kernel import queries
from ppl_models.topics.parameters import DISTINCT
from ppl_models.topics.problem import TopicProblem
from ppl_models.topics.responses import LOGIT_FAMILIES
from ppl_models.topics.specification import TopicSpecification

# A topic with less than this share of an even split of the tokens is empty.
_EMPTY = 0.03
_MOST_REFITS = 5
# Topics whose log-odds differ by more than this, and by more than 1 a token, separate a response.
_SEPARATED = 20.0


def of_chains(bound: BoundTopics, draws: Values, report: Report) -> Iterator[Finding]:
    """Group the chains by their mean topics, wherever they started."""
    halves = np.array_split(draws["topics"], 2, 1)
    early, late = ([{"topics": mean} for mean in half.mean(1)] for half in halves)
    means = [{"topics": mean} for mean in draws["topics"].mean(1)]
    distance = bound.labels.distance
    # Short chains differ by chance as much as their own halves do.
    limit = max(DISTINCT / 2, 2 * float(np.median(list(map(distance, early, late)))))
    groups: list[list[int]] = []
    for chain, mean in enumerate(means):
        home = next((group for group in groups if distance(mean, means[group[0]]) < limit), None)
        if home is None:
            groups.append(home := [])
        home.append(chain)
    if len(groups) > 1:
        roots = np.sqrt([mean["topics"] for mean in means])
        moved = np.flatnonzero(1 - (roots * roots[0]).sum(-1).min(0) > limit**2).tolist()
        within = max(
            mixing({name: own[group] for name, own in draws.items()}).r_hat for group in groups
        )
        yield Finding(
            "modes",
            True,
            f"The chains lie in {len(groups)} distinct modes that are not relabellings "
            f"(chains {'; '.join(map(str, groups))}), which differ in topics {moved}. "
            f"Within a mode the worst R-hat is {within:.3f}. "
            "The chains do not tell the modes' masses, and params averages over them.",
            "Read topics and coefficients one mode at a time, as in summary(coords={'chain': "
            f"{groups[0]}}}), or sample one mode with n_starts=1 or init=. Predictions may be "
            "pooled.",
        )
    elif len(set(report.chain_modes)) > 1:
        yield Finding(
            "modes",
            False,
            f"The chains started in {len(set(report.chain_modes))} distinct modes found by EM, "
            "and came to the same topics.",
            "Nothing needs doing.",
        )


def of_other_parameters(draws: Values) -> Iterator[Finding]:
    """Report the mixing of all but the topics, whose contested words mix most slowly."""
    mixed = mixing({name: own for name, own in draws.items() if name != "topics"})
    if np.isfinite(mixed.r_hat):
        yield Finding(
            "other_parameters",
            False,
            f"Apart from the words' probabilities, the worst R-hat is {mixed.r_hat:.3f} and the "
            f"least effective sample size is {int(mixed.ess)}.",
            "See r_hat in summary() for the entries that you will quote.",
        )


def of_coefficients(bound: BoundTopics, values: Values) -> Iterator[Finding]:
    """Name the logits that single tokens decide, where a point estimate of their size fails."""
    if not bound.responses or bound.source is None:
        return
    groups = [group for group in bound.groups if group.family in LOGIT_FAMILIES]
    ranges, least = np.ptp(values["coef"], axis=0), max(_SEPARATED, np.median(bound.corpus.lengths))
    columns = [j for group in groups for j in np.ravel(group.columns) if ranges[j] > least]
    if columns and bound.parameters["coef"].size:
        yield Finding(
            "separation",
            True,
            f"The topics nearly separate {listed([bound.responses.columns[j] for j in columns])}: "
            f"coefficients differ by {ranges[columns].max():.0f} in log-odds, so single tokens "
            "decide it, and the largest estimates may be far too large.",
            "Use method='nuts', or give 'coef' a Normal prior in priors=.",
        )


def of_estimate(
    bound: BoundTopics, problem: ModelProblem, values: Values, report: Report
) -> Iterator[Finding]:
    """Look for empty topics and unused responses. On Dask only ``problem`` can read the counts."""
    if unused := int((~np.isnan(bound.y) & ~bound.observed).any(1).sum()):
        yield Finding(
            "empty_documents",
            False,
            f"{unused:,} documents have responses but no words, so those responses inform nothing.",
            "Check that the vocabulary was not cut too far.",
        )
    if not problem.has_rows:
        yield unchecked(problem)
        return
    sizes = problem.occupancy(values)
    empty = sizes < max(_EMPTY * sizes.mean(), 0.5)
    for topic in np.flatnonzero(empty):
        yield Finding(
            "empty",
            False,
            f"Topic {topic} is empty: it has {sizes[topic]:.1f} of {sizes.sum():,.0f} tokens.",
            "Fit fewer topics.",
        )
    if not bound.labels.classes.any() and not empty.any() and bound.has_rows:
        yield from _surplus_topics(bound, values, sizes)


def _surplus_topics(bound: BoundTopics, values: Values, sizes: np.ndarray) -> Iterator[Finding]:
    """Name the topics that a fit with fewer does as well without.

    Surplus topics seldom empty themselves: they split real ones. Each topic must earn a unit of
    log-likelihood for each word that the smallest one uses.
    """
    from scipy.optimize import linear_sum_assignment

    def score(model: BoundTopics, values: Values) -> float:
        answers = model.ask(queries.evidence, one_draw(values))
        return float(next(answers)[:, 0].sum())

    n_topics, smallest = len(sizes), sizes.argmin()
    price = (values["topics"][smallest] * sizes[smallest] > 1).sum()
    fixed = {
        name: values[name].flat[0] for name in bound.model.all_fixed.keys() & {"alpha", "beta"}
    }
    full, enough = score(bound, values), None
    for n_kept in range(n_topics - 1, max(0, n_topics - 1 - _MOST_REFITS), -1):
        model: TopicSpecification[Any] = TopicSpecification(
            n_kept, **fixed, prevalence=bound.model.prevalence
        )
        smaller = TopicProblem.learn(model, bound.corpus, None, {})
        refit = engines.run(smaller, "em", 0, False).values
        change = score(smaller, refit) - full
        if change < -price * (n_topics - n_kept):
            break
        enough = refit["topics"], change
    if enough:
        topics, change = enough
        matched = linear_sum_assignment(-np.sqrt(topics) @ np.sqrt(values["topics"]).T)[1]
        for topic in np.setdiff1d(np.arange(n_topics), matched):
            yield Finding(
                "empty",
                False,
                f"Topic {topic} could be left empty: it has no counterpart in a fit of "
                f"{len(topics)} topics, where the words' log-likelihood differs by {change:+.1f}.",
                "Fit fewer topics, or compare sizes by held-out perplexity.",
            )
