"""Find the best modes: try many starts briefly, and carry on with the promising, distinct ones."""

import functools
import itertools
from collections.abc import Generator, Iterable
from typing import Any, NamedTuple

import numpy as np

from ppl_models.core.errors import DataError, require_count
from ppl_models.core.parameters import Values
from ppl_models.execution import hardware
from ppl_models.execution.checkpoints import NOWHERE, Checkpoint
from ppl_models.execution.progress import progress_bar
from ppl_models.execution.runtime import scope
from ppl_models.execution.workers import Pacer, in_parallel
from ppl_models.inference import em, quasi_newton, turns
from ppl_models.inference.climb import Climb
from ppl_models.inference.protocol import Mode, Problem

TOL = 1e-10
MAX_ITER = 3000

# Iterations after which the field is cut, and the share of it that may go on.
_ROUNDS = ((9, 1 / 2), (27, 1 / 4), (81, 1 / 8))
_FINALISTS = 3
_ESCAPES = 6
# A mode this far below the best, in log density, can hold no mass that matters.
_HOPELESS = 25.0
# Modes closer than this, by `Labels.distances`, are one.
SAME = 0.03


class Search(NamedTuple):
    """Distinct modes, best first, and the objective along every start that was tried."""

    modes: list[Mode]
    climbs: list[np.ndarray]


# A search is written as a generator, so that many can share compiled calls. It yields climbs with
# the number of iterations that they should reach, and is sent where they got to.
type Request = tuple[Iterable[Climb], int]
type Steps[Out] = Generator[Request, list[Mode], Out]


def drive[Out](steps: Steps[Out], bar: Any) -> Out:
    """Run one search by itself."""
    modes: Any = None
    while True:
        try:
            climbs, n_iter = steps.send(modes)
        except StopIteration as finished:
            return finished.value
        modes = in_parallel(lambda climb: climb.run_to(n_iter, bar), climbs)


def search(
    problem: Problem, rng: np.random.Generator, *, progress: bool | None, **options: Any
) -> Search:
    with progress_bar(progress, "Finding modes") as bar:
        return drive(search_steps(problem, problem.em_data, rng, bar, **options), bar)


def piloted(sample: Problem, rng: np.random.Generator) -> list[Values]:
    """Starts for large data: the best modes of a ``sample`` of it.

    They are moved off the edges, where whatever the sample lacks would be impossible.
    """
    with scope(hardware.cpu()):
        found = search(
            sample, rng, n_starts=None, init=None, controls=em.Controls(1e-7), progress=False
        )
    return [
        {name: p.inward(mode.values[name]) for name, p in sample.parameters.items()}
        for mode in found.modes[:2]
    ]


def search_steps(
    problem: Problem,
    data: Any,
    rng: np.random.Generator,
    bar: Any,
    *,
    n_starts: int | None,
    init: Any,
    controls: em.Controls,
    max_iter: int = MAX_ITER,
    checkpoint: Checkpoint = NOWHERE,
) -> Steps[Search]:
    """Labels come back in canonical order, unless ``init`` chose them."""
    if n_starts is not None:
        require_count("n_starts", n_starts)
    starts: Iterable[Values] = [] if init is None else [problem.read_values(init, rng)]
    if init is None or (n_starts or 1) > 1:
        starts = itertools.chain(
            starts, problem.starts(rng, n_starts and n_starts - (init is not None))
        )

    race = functools.partial(_race, problem, data, controls.typed(), max_iter, checkpoint, bar)
    modes, climbs = yield from race(starts, [])
    if not modes:
        raise DataError(
            "The data is impossible at every starting value. Check fixed= and init= for zeros "
            "that rule it out."
        )
    # Where nearly all of many different starts agree, there is nothing to escape from.
    agreed = sum(climb[-1] > modes[0].objective - 0.5 for climb in climbs) > 0.7 * len(climbs)
    for _ in range(_ESCAPES if init is None and n_starts is None and not agreed else 0):
        best = modes[0]
        modes, more = yield from race(problem.neighbours(best.values, rng), modes)
        climbs += more
        if modes[0].objective < best.objective + 0.01:
            break

    best = (
        modes[0]
        if init is not None
        else modes[0]._replace(values=problem.labels.canonical(modes[0].values))
    )
    others = (mode._replace(values=like(problem, mode.values, best.values)) for mode in modes[1:])
    return Search([best, *others], climbs)


def like(problem: Problem, values: Values, pivot: Values) -> Values:
    """One point, with its labels and the turns of its angles matched to ``pivot``'s."""
    aligned, _ = problem.labels.align({name: value[None] for name, value in values.items()}, pivot)
    return turns.near(problem, {name: value[0] for name, value in aligned.items()}, pivot)


def _race(
    problem: Problem,
    data: Any,
    controls: em.Controls,
    max_iter: int,
    checkpoint: Checkpoint,
    bar: Any,
    starts: Iterable[Values],
    known: list[Mode],
) -> Steps[tuple[list[Mode], list[np.ndarray]]]:
    """The distinct modes among ``known`` and those that ``starts`` lead to."""
    if problem.em_step is None:
        explore = functools.partial(
            quasi_newton.explore, problem.target, max_iter=min(max_iter, 1000), bar=bar
        )
        ends = in_parallel(explore, starts)
        return _distinct(problem, [*known, *ends], 0), [mode.objectives for mode in ends]
    pacer, step = Pacer(em.CHUNK), problem.em_step
    # The first round runs while the later starts are still being made.
    each = (Climb(step, data, start, controls, pacer, checkpoint) for start in starts)
    first, lazily, made = itertools.tee(each, 3)
    several = len(list(itertools.islice(first, 2))) > 1
    rounds = [(n_iter, share) for n_iter, share in _ROUNDS if several and n_iter < max_iter]
    stages = [*(n_iter for n_iter, _ in rounds), max_iter]
    reached = dict(enumerate((yield lazily, stages[0])))
    climbs, going = list(made), list(reached)
    for (n_iter, share), goal in zip(rounds, stages[1:], strict=True):
        ahead = _distinct(problem, [*known, *(reached[i] for i in going)], n_iter)
        places = [id(mode) for mode in ahead if not any(mode is other for other in known)]
        places = places[: max(_FINALISTS, int(share * len(climbs)))]
        going = [i for i in going if id(reached[i]) in places]
        reached |= zip(going, (yield [climbs[i] for i in going], goal), strict=True)
    modes = _distinct(problem, [*known, *(reached[i] for i in going)], 0)
    return modes, [mode.objectives for mode in reached.values()]


def _distinct(problem: Problem, modes: Iterable[Mode], patience: int) -> list[Mode]:
    """Best first, without repeats or those that ``patience`` more iterations cannot save."""
    left = sorted((m for m in modes if np.isfinite(m.objective)), key=lambda m: -m.objective)
    if len(left) < 2:
        return left

    def is_sound(mode: Mode) -> bool:
        return not any(p.collapsed(mode.values[name]) for name, p in problem.parameters.items())

    def has_hope(mode: Mode) -> bool:
        pace = 0 if mode.converged else mode.objective - mode.objectives[-4:][0]
        early = 0 < patience <= _ROUNDS[0][0] and not mode.converged
        return early or mode.objective + 3 * patience * pace > left[0].objective - _HOPELESS

    left = list(filter(is_sound, left)) or left
    left, kept = [left[0], *filter(has_hope, left[1:])], []
    while left:
        best, *left = left
        close = [mode for mode in left if best.objective - mode.objective < 0.1]
        gaps = (
            problem.labels.distances([mode.values for mode in close], best.values) if close else ()
        )
        twins = [mode for mode, gap in zip(close, gaps, strict=True) if gap < SAME]
        settled = (m for m in (best, *twins) if m.converged and best.objective - m.objective < 1e-6)
        kept.append(next(settled, best))
        left = [mode for mode in left if not any(mode is twin for twin in twins)]
    return kept
