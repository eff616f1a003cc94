"""Plant one problem, fit it with defaults, and record what happened."""

import time
import warnings
from typing import NamedTuple

import numpy as np

import ppl_models as ppl
from ppl_models.execution.mapping import one_draw
from ppl_models.inference import turns
from tests.benchmarks.trust.factors import SIZES, Factors
from tests.benchmarks.trust.models import MODELS

# What is compiled: a model at a size. Problems take these in turn.
SHAPES = [(model, size) for size in SIZES for model in MODELS]


class Problem(NamedTuple):
    seed: int
    number: int

    @property
    def shape(self):
        return SHAPES[self.number % len(SHAPES)]

    def plant(self):
        return plant(np.random.default_rng(self), *self.shape)


def plant(rng, model, size):
    """The factors, the planted problem, and a uniform number that decides whether NUTS runs."""
    lot, factors = rng.random(), Factors.draw(rng, size, MODELS[model].applicable)
    return factors, MODELS[model].plant(rng, factors), lot


def coverage(fit, planted):
    """For each scored parameter, how many of its 89% intervals hold the truth, and of how many.

    An estimated entry that is given no interval counts as a miss.
    """
    matched, _ = fit.problem.labels.align(one_draw(fit.values | planted.truth), fit.values)
    truth = turns.near(fit.problem, {name: each[0] for name, each in matched.items()}, fit.values)
    names = planted.identified or planted.truth
    varies = {name: fit.problem.parameters[name].varies for name in names}
    names = [name for name in names if varies[name].any()]
    table, counts = fit.summary(names, effects=True, kind="stats", ci_prob=0.89, fmt="xarray"), {}
    for name in names:
        lower, upper = table[name].sel(summary=["eti89_lb", "eti89_ub"]).values
        inside = (lower <= truth[name]) & (truth[name] <= upper)
        counts[name] = [int(inside[varies[name]].sum()), int(varies[name].sum())]
    return counts


def _verdict(fit, planted, factors):
    findings = fit.diagnose()
    return {
        "serious": [finding.code for finding in findings if finding.serious],
        "notes": [finding.code for finding in findings if not finding.serious],
        "covered": coverage(fit, planted) if factors.is_exact else None,
    }


def measure(planted, factors, *, nuts=False, **options):
    """The numbers that the report judges. ``options`` spoil the fit, to test the scoring."""
    model, data = planted.model, planted.data
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ppl.FitWarning)
        fit = model.fit(data, progress=False, **options)
        reference = model.fit(data, init=planted.truth, progress=False)
        # A topic model's climb records no log-likelihoods.
        climbed = reference.report.log_likelihoods
        at_truth = (
            model.with_params(data, **planted.truth).score() if climbed is None else climbed[0]
        )
        record = {
            "n_parameters": fit.n_parameters,
            "above_optimum": float(fit.history[-1] - reference.history[-1]),
            "above_truth": float(fit.log_likelihood - at_truth),
            "em": _verdict(fit, planted, factors),
        }
        if nuts:
            record["nuts"] = _verdict(model.fit(data, "nuts", progress=False), planted, factors)
    return record


def solve(problem, nuts_share):
    """One problem's line. An error is recorded, and counts as a miss."""
    start, (factors, planted, lot) = time.perf_counter(), problem.plant()
    line = problem._asdict() | {"model": problem.shape[0], "factors": factors._asdict()}
    try:
        line |= measure(planted, factors, nuts=factors.is_exact and lot < nuts_share)
    except Exception as error:
        line["error"] = f"{type(error).__name__}: {error}"
    return line | {"seconds": round(time.perf_counter() - start, 2)}
