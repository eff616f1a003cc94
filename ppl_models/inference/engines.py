"""The engines by name."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ppl_models.core.errors import DataError, require_count, require_known
from ppl_models.core.runtime import scope
from ppl_models.inference.nuts import fit_nuts
from ppl_models.inference.point import fit_em, fit_map
from ppl_models.inference.protocol import Outcome, Problem
from ppl_models.inference.svi import fit_svi

ENGINES: dict[str, Callable[..., Outcome]] = {
    "em": fit_em,
    "map": fit_map,
    "svi": fit_svi,
    "nuts": fit_nuts,
}


def options_of(method: str, engines: Mapping[str, Callable[..., Outcome]] = ENGINES) -> list[str]:
    require_known("method", method, engines)
    arguments = inspect.signature(engines[method]).parameters.values()
    return [argument.name for argument in arguments if argument.kind is argument.KEYWORD_ONLY]


def random_state(seed: int | None) -> np.random.Generator:
    if seed is not None:
        require_count("seed", seed, 0)
    return np.random.default_rng(seed)


@scope()
def run(
    problem: Problem, method: str, seed: int | None, progress: bool | None, **options: Any
) -> Outcome:
    """A problem with local variables may bring ``engines`` of its own, under the same names."""
    engines = getattr(problem, "engines", ENGINES)
    known = options_of(method, engines)
    for name in options:
        require_known(f"option of method={method!r}:", name, known)
    if not (sum(p.size for p in problem.parameters.values()) or problem.target.size):
        raise DataError("Nothing is left to estimate. Use with_params() for known parameters.")
    outcome = engines[method](problem, random_state(seed), progress, **options)
    return outcome._replace(
        report=replace(outcome.report, options=outcome.report.options | {"seed": seed})
    )
