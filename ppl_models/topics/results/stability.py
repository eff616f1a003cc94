"""Whether other starts find the same topics, with the same coefficients."""

from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd

from ppl_models.core.errors import listed
from ppl_models.core.parameters import Values
from ppl_models.inference import engines
from ppl_models.results.findings import Finding
from ppl_models.topics.bound import BoundTopics
from ppl_models.topics.parameters import DISTINCT
from ppl_models.topics.prevalence import COEF

REFITS = 4
# Two estimates with equal standard errors and overlapping 89% intervals are at most 3.2 apart. A
# few refits understate how far another might go, so the limit is lower.
_MOST_SHIFT = 2.0
# Refits whose topics are all this near have reached the fit's own mode.
_SAME = 0.01


def compare_refits(
    bound: BoundTopics, values: Values, seeds: list[int], draws: Callable[[], Values]
) -> pd.DataFrame:
    """The table of `TopicFit.stability`. ``draws`` is called only if some topic has moved."""
    labels, names = bound.labels, [name for name in ("coef", COEF) if name in values]
    refits = [engines.run(bound, "em", seed, False).values for seed in seeds]
    gaps = np.array([labels.gaps(refit, values) for refit in refits])
    matched = [labels.reorder(refit, labels.matching(refit, values)) for refit in refits]
    table = pd.DataFrame({"recurrence": (gaps < DISTINCT).mean(0), "distance": gaps.max(0)})
    is_stable = table["recurrence"] == 1
    if names:
        shifts = np.zeros(len(table))
        for name in names if gaps.max() > _SAME else ():
            sd = draws()[name].std((0, 1))
            moved = np.abs([refit[name] - values[name] for refit in matched]).max(0)
            shifts = np.maximum(shifts, (moved / np.where(sd > 0, sd, np.inf)).max(1))
        table["coef_shift"] = shifts
        is_stable &= shifts < _MOST_SHIFT
    return table.assign(stable=is_stable).rename_axis("topic")


def findings(bound: BoundTopics, table: pd.DataFrame) -> Iterator[Finding]:
    """Name the topics that do not recur, and their coefficients."""
    if table["stable"].all():
        return
    unstable = table.index[~table["stable"]].tolist()
    message = f"Topics {unstable} do not recur: fits from other starts find others in their place"
    entries = [
        f"{name}[{topic}]"
        for name in ("coef", COEF)
        if name in bound.layout.dims
        for topic in unstable
    ]
    if entries:
        message += (
            f", or give them other coefficients. The intervals of {listed(entries, len(entries))} "
            "hold only for these very topics"
        )
    yield Finding(
        "unstable",
        False,
        f"{message}.",
        "Interpret only the stable topics of stability(), or try fewer topics or more n_starts.",
    )
