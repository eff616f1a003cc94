"""The engines by name."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from ppl_models.core.errors import DataError, require_count, require_known
from ppl_models.execution import checkpoints
from ppl_models.execution.checkpoints import Checkpoint
from ppl_models.execution.progress import progress_bar
from ppl_models.execution.runtime import scope
from ppl_models.execution.workers import in_parallel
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


@contextmanager
def _resuming(
    problems: Iterable[Problem], seed: int | None, path: Any
) -> Iterator[tuple[int | None, Checkpoint | None]]:
    """The open checkpoint, if one is wanted, and the seed; an unseeded fit must keep the same."""
    if path is None or isinstance(path, Checkpoint):
        yield seed, path
        return
    random_state(seed)
    identity = checkpoints.signature([problem.identity for problem in problems], str(seed))
    with checkpoints.opened(path, identity) as checkpoint:
        if seed is None:
            seed = checkpoint.within("seed").recall(lambda: int(random_state(None).integers(2**31)))
        yield seed, checkpoint


def _saving_to(
    checkpoint: Checkpoint | None, options: dict[str, Any], *place: Any
) -> dict[str, Any]:
    others = {name: value for name, value in options.items() if name != "checkpoint"}
    return others | ({"checkpoint": checkpoint.within(*place)} if checkpoint else {})


@scope()
def run(
    problem: Problem, method: str, seed: int | None, progress: bool | None, **options: Any
) -> Outcome:
    """A problem with local variables may bring ``engines`` of its own, under the same names."""
    check_options(problem, method, options)
    engine = getattr(problem, "engines", ENGINES)[method]
    with _resuming([problem], seed, options.get("checkpoint")) as (seed, checkpoint):
        options = _saving_to(checkpoint, options)
        return _seeded(engine(problem, random_state(seed), progress, **options), seed)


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

    def steps(problem: Any, options: dict[str, Any]) -> Steps[Outcome]:
        rng = random_state(seed)
        outcome = yield from em_steps(problem, problem.unplaced_em_data(), rng, bar, **options)
        return _seeded(outcome, seed)

    def alone(job: tuple[Any, dict[str, Any]]) -> Outcome | DataError:
        try:
            return run(job[0], method, seed, False, **job[1])
        except DataError as error:
            return error
        finally:
            bar.update()

    problems = (problem for problem, _ in jobs.values())
    with _resuming(problems, seed, options.get("checkpoint")) as (seed, checkpoint):
        jobs = {
            key: (problem, _saving_to(checkpoint, own, i))
            for i, (key, (problem, own)) in enumerate(jobs.items())
        }
        if method == "em" and not hasattr(first, "engines") and not marginal_of(first):
            with progress_bar(progress, "Finding modes") as bar:
                return run_together({key: steps(*job) for key, job in jobs.items()}, bar)
        with progress_bar(progress, "Fitting", len(jobs)) as bar:
            return dict(zip(jobs, in_parallel(alone, jobs.values()), strict=True))
