"""The point engines, ``em`` and ``map``. Both maximise likelihood times prior."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from ppl_models.core.errors import DataError, require_count
from ppl_models.core.parameters import Values
from ppl_models.execution.checkpoints import NOWHERE, Checkpoint
from ppl_models.execution.progress import Bar, progress_bar
from ppl_models.inference import quasi_newton, turns
from ppl_models.inference.em import Controls
from ppl_models.inference.protocol import Mode, Outcome, Problem, Report
from ppl_models.inference.reduction import has_random_terms, reduced
from ppl_models.inference.search import (
    MAX_ITER,
    SAME,
    TOL,
    Search,
    Steps,
    drive,
    search,
    search_steps,
)
from ppl_models.inference.target import ProgramData

# EM hands a basin to the quasi-Newton climb at this tolerance.
_BASIN_TOL = 1e-6
# The smooths' sds come from differences of gradients, which cannot resolve a smaller gain.
_SMOOTHNESS_GAIN = 1e-6


def em_controls(
    max_iter: int, tol: float, accelerate: bool | None, newton_steps: int, param_tol: float
) -> Controls:
    """Check EM's options. With ``tol=0`` the iterates are by default those of textbook EM."""
    check_limits(max_iter, min(tol, param_tol))
    require_count("newton_steps", newton_steps)
    return Controls(tol, tol > 0 if accelerate is None else accelerate, newton_steps, param_tol)


def em_steps(
    problem: Problem,
    data: ProgramData,
    rng: np.random.Generator,
    bar: Bar,
    *,
    n_starts: int | None = None,
    max_iter: int = MAX_ITER,
    tol: float = TOL,
    init: object = None,
    accelerate: bool | None = None,
    newton_steps: int = 3,
    param_tol: float = 0.0,
    checkpoint: Checkpoint = NOWHERE,
) -> Steps[Outcome]:
    """Run the search by EM, as a generator whose climbs `drive` or `run_together` advance."""
    controls = em_controls(max_iter, tol, accelerate, newton_steps, param_tol)
    found = yield from search_steps(
        problem,
        data,
        rng,
        bar,
        n_starts=n_starts,
        init=init,
        controls=controls,
        max_iter=max_iter,
        checkpoint=checkpoint,
    )
    return point_outcome(problem, "em", found, max_iter, tol)


@functools.wraps(em_steps, assigned=())
def fit_em(
    problem: Problem, rng: np.random.Generator, progress: bool | None, **options: Any
) -> Outcome:
    """Run the search by EM. The options are those of `em_steps`."""
    if problem.em_step is None:
        raise DataError(
            "EM needs one of the library's models. Use method='map' for your own program."
        )
    if has_random_terms(problem):
        # EM finds the basins with the sds held, and has no step for the integrated density.
        names = options.keys() & {"n_starts", "max_iter", "tol", "init", "checkpoint"}
        shared = {name: options[name] for name in names}
        outcome = fit_map(problem, rng, progress, **shared)
        return outcome._replace(report=replace(outcome.report, method="em"))
    with progress_bar(progress, "Finding modes") as bar:
        return drive(em_steps(problem, problem.em_data, rng, bar, **options), bar)


def fit_map(
    problem: Problem,
    rng: np.random.Generator,
    progress: bool | None,
    *,
    n_starts: int | None = None,
    max_iter: int = MAX_ITER,
    tol: float = TOL,
    init: object = None,
    checkpoint: Checkpoint = NOWHERE,
) -> Outcome:
    """Search by EM, then finish each good mode by L-BFGS, to which ``max_iter`` applies."""
    check_limits(max_iter, tol)
    if init is None or (n_starts or 1) > 1:
        found = search(
            problem,
            rng,
            n_starts=n_starts,
            init=init,
            controls=Controls(_BASIN_TOL),
            progress=progress,
            checkpoint=checkpoint,
        )
        starts = [
            mode.values for mode in found.modes if mode.objective > found.modes[0].objective - 3
        ]
    else:
        found, starts = Search([], []), [problem.read_values(init, rng)]

    with progress_bar(progress, "MAP") as bar:
        modes = [_finished(problem, start, tol, max_iter, bar, checkpoint) for start in starts]
    modes.sort(key=lambda mode: -mode.objective)
    modes = [
        mode
        for i, mode in enumerate(modes)
        if not i
        or problem.labels.distances([m.values for m in modes[:i]], mode.values).min() > SAME
    ]
    if init is None:
        modes[0] = modes[0]._replace(values=problem.labels.canonical(modes[0].values))
    return point_outcome(problem, "map", Search(modes, found.climbs), max_iter, tol)


def _finished(
    problem: Problem, start: Values, tol: float, max_iter: int, bar: Bar, checkpoint: Checkpoint
) -> Mode:
    """Climb by L-BFGS from ``start`` to its mode."""
    value = problem.target.evaluate(problem.target.unconstrain(start), jacobian=False).value
    if not np.isfinite(value):
        raise DataError("The data is impossible at the starting values. Check init= and fixed=.")
    gain = tol * max(1, abs(value))
    near = reduced(problem, start, jacobian=False, gain=max(gain, _SMOOTHNESS_GAIN), bar=bar)
    end = quasi_newton.climb(
        near.target,
        near.target.unconstrain(near.values),
        jacobian=False,
        gain=gain,
        max_iter=max_iter,
        bar=bar,
        checkpoint=checkpoint,
    )
    return near.scored(end.as_mode(near.target))


def check_limits(max_iter: int, tol: float | None) -> None:
    """Refuse an invalid ``max_iter`` or ``tol``."""
    require_count("max_iter", max_iter)
    if not (tol is None or tol >= 0):
        raise DataError(f"tol must be zero or more, not {tol!r}.")


def point_outcome(
    problem: Problem, method: str, found: Search, max_iter: int, tol: float
) -> Outcome:
    """The best of the modes that were ``found``, with the report of the run."""
    best = found.modes[0]
    history = best.objectives[1:] if len(best.objectives) > 1 else best.objectives
    report = Report(
        method,
        best.converged,
        len(history),
        history,
        options={"max_iter": max_iter, "tol": tol},
        log_likelihoods=best.log_likelihoods,
        climbs=found.climbs,
        mode_scores=tuple(mode.objective for mode in found.modes),
    )
    return Outcome(turns.reported(problem, best.values), None, report)
