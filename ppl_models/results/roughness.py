"""The note that a point fit's intervals are not to be relied on.

The thresholds are where the coverage of 89% intervals on simulated data falls below 85%.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ppl_models.inference.curvature import DENSE_LIMIT
from ppl_models.results.findings import Finding
from ppl_models.results.partitioned import Partitioned
from ppl_models.results.protocol import ModelProblem
from ppl_models.results.queries import FitQueries

_FEWEST_OBSERVATIONS = 15
_MOST_ERROR = 0.15
# Observations x parameters. With more, measuring the shape takes long and seldom finds anything.
_MOST_WORK = 2e6


def _reason(fit: FitQueries[Any]) -> str | None:
    problem = fit.problem
    if isinstance(problem, ModelProblem):
        counts = problem.occupancy(fit.values)
        if counts.min() < _FEWEST_OBSERVATIONS:
            label = problem.labels.names[counts.argmin()]
            return f"{problem.label_noun} {label!r} rests on only {counts.min():.1f} observations"
    if isinstance(problem, Partitioned) or fit.n_observations * fit.n_parameters > _MOST_WORK:
        return None
    if problem.target.size > DENSE_LIMIT:
        return None
    if fit._uncertainty.approximation_error(np.random.default_rng(0)) > _MOST_ERROR:
        return "the likelihood is far from Gaussian about the estimate"
    return None


def rough_intervals(fit: FitQueries[Any]) -> Iterator[Finding]:
    """A note for a converged point fit. The estimate itself is not in doubt."""
    if fit.draws is None and fit.converged and fit._has_uncertainty and (reason := _reason(fit)):
        yield Finding(
            "rough_intervals",
            False,
            f"Standard errors and intervals may be too narrow, because {reason}.",
            "For intervals use method='nuts', which needs priors that are not flat.",
        )
