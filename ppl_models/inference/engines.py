"""The engines by name."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from ppl_models.core.errors import DataError, listed, require_count, require_known, require_room
from ppl_models.core.limits import MAX_OPTIONS
from ppl_models.execution import checkpoints, hardware
from ppl_models.execution.checkpoints import Checkpoint
from ppl_models.execution.progress import progress_bar
from ppl_models.execution.runtime import scope
from ppl_models.execution.workers import in_parallel
from ppl_models.inference.batch import place, run_together
from ppl_models.inference.nuts import fit_nuts
from ppl_models.inference.options import keywords, require_keyword, require_types
from ppl_models.inference.point import em_steps, fit_em, fit_map
from ppl_models.inference.protocol import Engine, Outcome, Problem
from ppl_models.inference.reduction import effective_count, has_random_terms
from ppl_models.inference.search import Steps
from ppl_models.inference.svi import fit_svi

ENGINES: dict[str, Engine] = {
    "em": fit_em,
    "map": fit_map,
    "svi": fit_svi,
    "nuts": fit_nuts,
}


def require_method(method: object) -> None:
    """Refuse anything but the name of an engine."""
    if not isinstance(method, str):
        raise DataError(f"method must be one of {listed(ENGINES)}, not {method!r}.")
    require_known("method", method, ENGINES)


def options_of(method: str, engines: Mapping[str, Engine] = ENGINES) -> list[str]:
    """The keywords that `run` takes for this method."""
    require_method(method)
    return [*keywords(engines[method]), "device"]


def random_state(seed: int | None) -> np.random.Generator:
    """A generator from a user's ``seed``, which is checked."""
    if seed is not None:
        require_count("seed", seed, 0)
    return np.random.default_rng(seed)


def check_options(problem: Problem, method: str, options: Mapping[str, Any]) -> None:
    """Refuse options that the engine lacks or cannot use, and a problem with nothing free."""
    engines = problem.engines or ENGINES
    known = options_of(method, engines)
    for name in options:
        require_keyword(f"option of method={method!r}:", name, known)
    require_types(options, keywords(engines[method]))
    for name, limit in MAX_OPTIONS.items():
        require_room(f"{name}=", options.get(name) or 0, limit, "Ask for fewer.")
    if not (any(p.size for p in problem.parameters.values()) or problem.target.size):
        raise DataError("Nothing is left to estimate. Use with_params() for known parameters.")


def seeded(outcome: Outcome, seed: int | None) -> Outcome:
    """The outcome, with the ``seed`` in its report."""
    return outcome._replace(
        report=replace(outcome.report, options=outcome.report.options | {"seed": seed})
    )


@contextmanager
def _resuming(
    problems: Iterable[Problem], seed: int | None, path: object
) -> Iterator[tuple[int | None, Checkpoint | None]]:
    """Yield the seed and any open checkpoint, which also stores an unseeded fit's seed."""
    if path is None or isinstance(path, Checkpoint):
        yield seed, path
        return
    if not isinstance(path, str | os.PathLike):
        raise DataError(f"checkpoint must be the path of a file, not {path!r}.")
    random_state(seed)
    identity = checkpoints.signature([problem.identity for problem in problems], str(seed))
    with checkpoints.opened(path, identity) as checkpoint:
        if seed is None:
            seed = checkpoint.within("seed").recall(lambda: int(random_state(None).integers(2**31)))
        yield seed, checkpoint


def _saving_to(
    checkpoint: Checkpoint | None, options: dict[str, Any], *place: int
) -> dict[str, Any]:
    others = {name: value for name, value in options.items() if name != "checkpoint"}
    return others | ({"checkpoint": checkpoint.within(*place)} if checkpoint else {})


@contextmanager
def _running(problems: Iterable[Problem], device: jax.Device | None) -> Iterator[None]:
    """Work on ``device``, and afterwards forget what the problems laid out for an accelerator.

    Whatever a fit is asked later then runs on the CPU, in the CPU's own layout.
    """
    with scope(device):
        accelerated = hardware.is_accelerator(hardware.THREAD.device)
        before = [(vars(problem), set(vars(problem))) for problem in problems if accelerated]
        try:
            yield
        finally:
            for members, names in before:
                for name in members.keys() - names:
                    del members[name]


def run(
    problem: Problem,
    method: str,
    seed: int | None,
    progress: bool | None,
    *,
    device: hardware.DeviceChoice = None,
    **options: Any,
) -> Outcome:
    """Run one engine, on ``device`` or else on that of the enclosing `scope`.

    A problem may bring `Problem.engines` of its own, under the same names.
    """
    with _running([problem], None if device is None else hardware.choose(device)):
        check_options(problem, method, options)
        engine = (problem.engines or ENGINES)[method]
        with _resuming([problem], seed, options.get("checkpoint")) as (seed, checkpoint):
            options = _saving_to(checkpoint, options)
            outcome = seeded(engine(problem, random_state(seed), progress, **options), seed)
        if problem.engines is not None:
            return outcome
        count = effective_count(problem, outcome.values)
        return outcome._replace(report=replace(outcome.report, smooth_parameters=count))


def run_each[Key](
    jobs: Mapping[Key, tuple[Problem, dict[str, Any]]],
    method: str,
    seed: int | None,
    progress: bool | None,
) -> dict[Key, Outcome | DataError]:
    """What `run` gives for each problem with its options, or the error with which it refuses."""
    first, options = next(iter(jobs.values()))
    with scope():
        check_options(first, method, options)

    def steps(key: Key) -> Steps[Outcome]:
        (problem, options), rng = jobs[key], random_state(seed)
        outcome = yield from em_steps(problem, places[key].data, rng, bar, **options)
        return seeded(outcome, seed)

    def alone(job: tuple[Problem, dict[str, Any]]) -> Outcome | DataError:
        try:
            return run(job[0], method, seed, False, **job[1])
        except DataError as error:
            return error
        finally:
            bar.update()

    problems = [problem for problem, _ in jobs.values()]
    with (
        _running(problems, None),
        _resuming(problems, seed, options.get("checkpoint")) as (seed, checkpoint),
    ):
        jobs = {
            key: (problem, _saving_to(checkpoint, own, i))
            for i, (key, (problem, own)) in enumerate(jobs.items())
        }
        if method == "em" and first.engines is None and not has_random_terms(first):
            places = place(dict(zip(jobs, problems, strict=True)))
            with progress_bar(progress, "Finding modes") as bar:
                return run_together({key: steps(key) for key in jobs}, places, bar)
        with progress_bar(progress, "Fitting", len(jobs)) as bar:
            return dict(zip(jobs, in_parallel(alone, jobs.values()), strict=True))
