"""Find the best modes: try many starts briefly, and carry on with the promising, distinct ones."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ppl_models.core.errors import DataError, require_count
from ppl_models.core.parameters import Values
from ppl_models.core.progress import progress_bar
from ppl_models.core.workers import Pacer, in_parallel
from ppl_models.inference import em, quasi_newton
from ppl_models.inference.protocol import Mode, Problem

TOL = 1e-10
MAX_ITER = 3000

# Iterations after which the field is cut, and the share of it that may go on.
_ROUNDS = ((9, 1 / 2), (27, 1 / 4), (81, 1 / 8))
_FINALISTS = 3
_ESCAPES = 6
# A mode this far below the best, in log density, can hold no mass that matters.
_HOPELESS = 25.0


class Search(NamedTuple):
    """Distinct modes, best first, and the objective along every start that was tried."""

    modes: list[Mode]
    climbs: list[np.ndarray]


def search(
    problem: Problem,
    rng: np.random.Generator,
    *,
    n_starts: int | None,
    init: Any,
    controls: em.Controls,
    max_iter: int = MAX_ITER,
    progress: bool | None,
) -> Search:
    """Labels come back in canonical order, unless ``init`` chose them."""
    if n_starts is not None:
        require_count("n_starts", n_starts)
    starts = [] if init is None else [problem.read_values(init, rng)]
    if init is None or (n_starts or 1) > 1:
        starts += problem.starts(rng, n_starts and n_starts - len(starts))

    with progress_bar(progress, "Finding modes") as bar:
        modes, climbs = _race(problem, starts, [], controls, max_iter, bar)
        if not modes:
            raise DataError(
                "The data is impossible at every starting value. Check fixed= and init= for zeros "
                "that rule it out."
            )
        # Where nearly all of many different starts agree, there is nothing to escape from.
        agreed = np.mean([climb[-1] > modes[0].objective - 0.5 for climb in climbs]) > 0.7
        for _ in range(_ESCAPES if init is None and n_starts is None and not agreed else 0):
            best = modes[0]
            modes, more = _race(
                problem, problem.neighbours(best.values, rng), modes, controls, max_iter, bar
            )
            climbs += more
            if modes[0].objective < best.objective + 0.01:
                break

    labels = problem.labels
    if init is None:
        modes[0] = modes[0]._replace(values=labels.canonical(modes[0].values))
    return Search(
        [
            modes[0],
            *(
                mode._replace(values=like(problem, mode.values, modes[0].values))
                for mode in modes[1:]
            ),
        ],
        climbs,
    )


def like(problem: Problem, values: Values, pivot: Values) -> Values:
    """One point, with its labels matched to ``pivot``'s."""
    aligned, _ = problem.labels.align({name: value[None] for name, value in values.items()}, pivot)
    return {name: value[0] for name, value in aligned.items()}


def _race(
    problem: Problem,
    starts: list[Values],
    known: list[Mode],
    controls: em.Controls,
    max_iter: int,
    bar: Any,
) -> tuple[list[Mode], list[np.ndarray]]:
    """The distinct modes among ``known`` and those that ``starts`` lead to."""
    reached: dict[int, Mode] = {}
    if problem.em_step is None:
        climbed = in_parallel(
            lambda start: quasi_newton.explore(problem.target, start, min(max_iter, 1000), bar),
            starts,
        )
        reached = dict(enumerate(climbed))
        going = list(reached)
    else:
        pacer = Pacer(em.CHUNK)
        climbs = [
            em.Climb(problem.em_step, problem.target.data, start, controls, pacer)
            for start in starts
        ]
        going = list(range(len(starts)))
        rounds = [
            (n_iter, share) for n_iter, share in _ROUNDS if n_iter < max_iter and len(starts) > 1
        ]
        for n_iter, share in (*rounds, (max_iter, 1)):
            reached |= zip(
                going, in_parallel(lambda i: climbs[i].run_to(n_iter, bar), going), strict=True
            )
            if share < 1:
                ahead = _distinct(problem, [*known, *(reached[i] for i in going)], n_iter)
                places = [id(mode) for mode in ahead if not any(mode is other for other in known)]
                going = [
                    i
                    for i in going
                    if id(reached[i]) in places[: max(_FINALISTS, int(share * len(starts)))]
                ]
    modes = _distinct(problem, [*known, *(reached[i] for i in going)], 0)
    return modes, [mode.objectives for mode in reached.values()]


def _distinct(problem: Problem, modes: Iterable[Mode], patience: int) -> list[Mode]:
    """Best first, without repeats, and without those that ``patience`` more iterations
    cannot save.
    """

    def rank(mode: Mode) -> tuple[bool, float]:
        return any(
            p.collapsed(mode.values[name]) for name, p in problem.parameters.items()
        ), -mode.objective

    kept: list[Mode] = []
    for mode in sorted((mode for mode in modes if np.isfinite(mode.objective)), key=rank):
        if kept:
            pace = 0 if mode.converged else mode.objective - mode.objectives[-4:][0]
            early = 0 < patience <= _ROUNDS[0][0] and not mode.converged
            if rank(mode)[0] > rank(kept[0])[0] or not (
                early or mode.objective + 3 * patience * pace > kept[0].objective - _HOPELESS
            ):
                continue
        twins = [
            i
            for i, other in enumerate(kept)
            if other.objective - mode.objective < 0.1
            and problem.labels.distance(mode.values, other.values) < 0.03
        ]
        if not twins:
            kept.append(mode)
        elif (
            mode.converged
            and not kept[twins[0]].converged
            and kept[twins[0]].objective - mode.objective < 1e-6
        ):
            kept[twins[0]] = mode
    return kept
