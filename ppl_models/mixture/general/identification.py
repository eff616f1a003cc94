"""Whether the items can tell so many latent classes apart, however many rows there are.

A model is locally identified if the probabilities of the answer patterns have a Jacobian of full
rank in the parameters. Counting patterns is not enough: four binary items have 15 free
probabilities, and yet determine only 13 of the 14 parameters of three classes.
"""

import math

import numpy as np

from ppl_models.mixture.general import queries
from ppl_models.mixture.general.arranged import ArrangedUnits
from ppl_models.observations.arguments import Profile
from ppl_models.observations.channel import Channel, ChannelRows
from ppl_models.observations.family import Family
from ppl_models.results.findings import Finding

# The Jacobian's number of random answer patterns per parameter, and its largest size.
_PATTERNS_PER_PARAMETER, _MOST_ENTRIES = 20, 20_000_000
# Central differences with this step are accurate to a hundredth of the least singular value.
_STEP, _LEAST = 1e-5, 1e-8


def is_binary(family: Family) -> bool:
    """Whether 0 and 1 are the family's only values."""
    if not family.is_discrete or family.given or family.possible is None:
        return False
    return not family.possible(np.array([[2.0]])).any()


def _n_answers(channel: Channel, profile: Profile, table: ChannelRows) -> float:
    """How many values a row of the channel can take, which for most families is infinite."""
    family = channel.family
    if family.is_symbolic:
        return len(profile.symbols)
    if "total_count" in table.given and not family.is_vector:
        return table.given["total_count"].max() + 1
    return 2 if is_binary(family) else math.inf


def _meets_kruskal(sizes: list[int], n_components: int) -> bool:
    """Whether items with so many answers each form three sets whose ranks sum to 2 K + 2.

    That is enough for almost all values of the parameters to be identified.
    """
    ranks = [1, 1, 1]
    for size in sorted(sizes, reverse=True):
        ranks[ranks.index(min(ranks))] = min(min(ranks) * size, n_components)
    return sum(ranks) >= 2 * n_components + 2


def n_unidentified(bound: ArrangedUnits) -> int:
    """The number of directions in which the parameters can move without changing the likelihood.

    It is 0 for a model with a column of unlimited values, whose family tells components apart.
    """
    model, rows, rng = bound.model, bound.rows, np.random.default_rng(0)
    answers = list(map(_n_answers, model.channels, bound.encoding.profiles, rows.tables))
    if model.n_components == 1 or math.inf in answers or bound.effect_names:
        return 0
    # A binomial is as informative as its trials, and the rows of a group repeat the items.
    sizes = []
    for channel, table, count in zip(model.channels, rows.tables, answers, strict=True):
        own = [int(count)] if channel.family.is_symbolic else [2] * min(int(count) - 1, 30)
        sizes += [] if channel.shared or np.isnan(table.y).all() else own
    repeats = 1 if rows.group is None else min(int(np.bincount(rows.group).max()), 30)
    target = bound.target
    n_patterns = _PATTERNS_PER_PARAMETER * target.size + 500
    is_affordable = 0 < target.size * n_patterns <= _MOST_ENTRIES
    if _meets_kruskal(sizes * repeats, model.n_components) or not is_affordable:
        return 0

    # Random answers, at the data's own covariates, groups, labels and missing cells.
    sample = bound.subsample(n_patterns)
    copies, rows = -(-n_patterns // sample.rows.n_units), sample.rows
    many = rows.take(np.tile(np.arange(rows.n_rows), copies))
    if rows.group is not None:
        units = np.tile(np.arange(rows.n_units), copies)
        many = many._replace(
            group=(rows.group + rows.n_units * np.arange(copies)[:, None]).ravel(),
            known=None if rows.known is None else rows.known[units],
            membership=rows.membership and rows.membership.take(units),
        )
    tables = []
    for table, count in zip(many.tables, answers, strict=True):
        count = table.given["total_count"][:, None] + 1 if table.given else count
        tables.append(table._replace(y=0 * table.y + np.floor(count * rng.random(table.y.shape))))
    probe = sample.with_source(sample.training_data, many._replace(tables=tuple(tables)))

    point, steps = rng.standard_normal(target.size), _STEP * np.eye(target.size)
    points = target.constrain(np.vstack([point + steps, point - steps]))
    up, down = np.split(np.vstack([*queries.unit_log_densities(probe, points)]), 2)
    is_possible = np.isfinite(up + down).all(0)
    singular = np.linalg.svd(up[:, is_possible] - down[:, is_possible], compute_uv=False)
    rank = int((singular > _LEAST * singular.max(initial=0)).sum())
    return max(bound.n_parameters - rank, 0)


def findings(count: int, n_components: int) -> list[Finding]:
    """Return a warning if ``count``, the number of unidentified directions, is not zero."""
    message = (
        f"The model is unidentified: these items cannot tell {n_components} components apart, "
        f"however many rows there are. The data leaves {count} of its parameters undetermined, so "
        "other estimates fit it equally well."
    )
    remedy = "Fit fewer components, add items, or constrain it with fixed= or shared=."
    return [Finding("unidentified", True, message, remedy)] if count else []
