"""The engines by name."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ppl_models.core.errors import DataError, require_count, require_known
from ppl_models.core.progress import progress_bar
from ppl_models.core.runtime import scope
from ppl_models.core.workers import in_parallel
from ppl_models.inference.batch import run_together
from ppl_models.inference.marginal import marginal_of
from ppl_models.inference.nuts import fit_nuts
from ppl_models.inference.point import em_steps, fit_em, fit_map
from ppl_models.inference.protocol import Outcome, Problem
from ppl_models.inference.search import Steps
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


def check_options(problem: Problem, method: str, options: Mapping[str, Any]) -> None:
    known = options_of(method, getattr(problem, "engines", ENGINES))
    for name in options:
        require_known(f"option of method={method!r}:", name, known)
    if not (any(p.size for p in problem.parameters.values()) or problem.target.size):
        raise DataError("Nothing is left to estimate. Use with_params() for known parameters.")


def _seeded(outcome: Outcome, seed: int | None) -> Outcome:
    return outcome._replace(
        report=replace(outcome.report, options=outcome.report.options | {"seed": seed})
    )


@scope()
def run(
    problem: Problem, method: str, seed: int | None, progress: bool | None, **options: Any
) -> Outcome:
    """A problem with local variables may bring ``engines`` of its own, under the same names."""
    check_options(problem, method, options)
    return _seeded(
        getattr(problem, "engines", ENGINES)[method](
            problem, random_state(seed), progress, **options
        ),
        seed,
    )


@scope()
def run_each(
    jobs: Mapping[Any, tuple[Any, dict[str, Any]]],
    method: str,
    seed: int | None,
    progress: bool | None,
) -> dict[Any, Outcome | DataError]:
    """What `run` gives for each problem with its options, or the error with which it refuses."""
    first, options = next(iter(jobs.values()))
    check_options(first, method, options)
    if method == "em" and not hasattr(first, "engines") and not marginal_of(first):
        with progress_bar(progress, "Finding modes") as bar:

            def steps(problem: Any, options: dict[str, Any]) -> Steps[Outcome]:
                outcome = yield from em_steps(
                    problem, problem.engine_data(), random_state(seed), bar, **options
                )
                return _seeded(outcome, seed)

            return run_together({key: steps(*job) for key, job in jobs.items()}, bar)

    def alone(job: tuple[Any, dict[str, Any]]) -> Outcome | DataError:
        try:
            return run(job[0], method, seed, False, **job[1])
        except DataError as error:
            return error
        finally:
            bar.update()

    with progress_bar(progress, "Fitting", len(jobs)) as bar:
        return dict(zip(jobs, in_parallel(alone, jobs.values()), strict=True))
