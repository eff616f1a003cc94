"""Find the best modes: try many starts briefly, and carry on with the promising, distinct ones.

`race` serves every family. `search` runs it on a problem's own `EMStep`, and then races the starts
that the problem proposes near the winner: its neighbours, and rescues of its worst-fitted rows.
"""

import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from ppl_models.core.arrays import ProgramData
from ppl_models.core.errors import DataError, require_count
from ppl_models.core.parameters import Values, collapsed
from ppl_models.execution import hardware
from ppl_models.execution.checkpoints import NOWHERE, Checkpoint
from ppl_models.execution.parts import Parts
from ppl_models.execution.progress import Bar, progress_bar
from ppl_models.execution.runtime import scope
from ppl_models.execution.workers import Pacer, in_parallel
from ppl_models.inference import abreast, em, quasi_newton, turns
from ppl_models.inference.climb import Climb, run_beside
from ppl_models.inference.effects import climb_with_random_terms
from ppl_models.inference.em.step import Divided
from ppl_models.inference.protocol import Mode, Problem
from ppl_models.inference.reduction import has_random_terms

TOL = 1e-10
MAX_ITER = 3000


class Reached(Protocol):
    """Where a climb has got to."""

    @property
    def objectives(self) -> np.ndarray:
        """The objective at each of its iterations."""


class Resumable[End: Reached](Protocol):
    """What a race needs of a climb."""

    def run_to(self, n_iter: int, bar: Bar) -> End:
        """Carry on until ``n_iter`` iterations are made in all, or the climb has converged."""


class Round(NamedTuple):
    """After ``n_iter`` iterations, only the best ``share`` of the starts go on."""

    n_iter: int
    share: float


_ROUNDS = (Round(9, 1 / 2), Round(27, 1 / 4), Round(81, 1 / 8))
# Rescues begin close to a mode, and each iteration reads much data, so they are judged sooner.
_SHORT_ROUNDS = (Round(5, 1), Round(12, 1 / 2), *_ROUNDS[1:])
_FINALISTS = 3
# The log density by which a mode from starts with random effects must beat the others.
_CLEAR_GAIN = 1.0
# The most times that the search moves on from its best mode by each kind of proposal.
_ESCAPES = 6
# A mode this far below the best, in log density, can hold no mass that matters.
_HOPELESS = 25.0
# Modes closer than this, by `Labels.distances`, are one.
SAME = 0.03


class Search(NamedTuple):
    """Distinct modes, best first, and the objective along every start that was tried."""

    modes: list[Mode]
    climbs: list[np.ndarray]


# A race is written as a generator, so that many can share compiled calls. It yields climbs with the
# number of iterations that they should reach, and is sent where they got to.
type Race[Runner, End, Out] = Generator[tuple[Iterable[Runner], int], list[End], Out]
type Steps[Out] = Race[Climb, Mode, Out]


def race[Runner, End: Reached](
    climbs: Iterable[Runner],
    rank: Callable[[list[End], int], list[End]],
    rounds: Sequence[Round],
    finalists: int,
    max_iter: int,
) -> Race[Runner, End, tuple[list[End], list[np.ndarray]]]:
    """Run `Resumable` climbs in rounds, dropping the worst after each but keeping ``finalists``.

    ``rank(ends, n_iter)`` lists the ends that are worth keeping, best first; ``n_iter`` is that of
    the round, or 0 at the finish. Returns the last ranking, and the objectives of every climb.
    """
    # The first round runs while the later starts are still being made.
    first, lazily, made = itertools.tee(climbs, 3)
    several = len(list(itertools.islice(first, 2))) > 1
    rounds = [each for each in rounds if several and each.n_iter < max_iter]
    goals = [*(each.n_iter for each in rounds), max_iter]
    ends = yield lazily, goals[0]
    entrants, going = list(made), list(range(len(ends)))
    for (n_iter, share), goal in zip(rounds, goals[1:], strict=True):
        entrant_of = {id(ends[i]): i for i in going}
        ranking = rank([ends[i] for i in going], n_iter)
        ahead = [entrant_of[id(end)] for end in ranking if id(end) in entrant_of]
        going = sorted(ahead[: max(finalists, int(share * len(entrants)))])
        for i, end in zip(going, (yield [entrants[i] for i in going], goal), strict=True):
            ends[i] = end
    return rank([ends[i] for i in going], 0), [end.objectives for end in ends]


def drive[End: Reached, Out](steps: Race[Resumable[End], End, Out], bar: Bar) -> Out:
    """Run one race or search to its end, with its climbs in parallel."""

    def run_all(climbs: Iterable[Resumable[End]], n_iter: int) -> list[End]:
        if hardware.is_accelerator(hardware.THREAD.device):
            climbs = list(climbs)
            by_em: list[Any] = [climb for climb in climbs if isinstance(climb, Climb)]
            abreast.advance(by_em, n_iter, bar)
        return in_parallel(lambda climb: climb.run_to(n_iter, bar), climbs)

    return _drive_with(run_all, steps)


def _drive_with[Runner, End, Out](
    run_all: Callable[[Iterable[Runner], int], list[End]], steps: Race[Runner, End, Out]
) -> Out:
    try:
        climbs, n_iter = next(steps)
        while True:
            climbs, n_iter = steps.send(run_all(climbs, n_iter))
    except StopIteration as finished:
        return finished.value


def starting_values(
    problem: Problem, rng: np.random.Generator, n_starts: int | None, init: object
) -> Iterable[Values]:
    """Return any ``init``, followed by as many of the problem's own starts as make ``n_starts``."""
    if n_starts is not None:
        require_count("n_starts", n_starts)
    if init is None:
        return problem.starts(rng, n_starts)
    given = [problem.read_values(init, rng)]
    if n_starts is None or n_starts == 1:
        return given
    return itertools.chain(given, problem.starts(rng, n_starts - 1))


def search(
    problem: Problem,
    rng: np.random.Generator,
    *,
    progress: bool | None,
    n_starts: int | None,
    init: object,
    controls: em.Controls,
    max_iter: int = MAX_ITER,
    checkpoint: Checkpoint = NOWHERE,
) -> Search:
    """Find the distinct modes of one problem."""
    with progress_bar(progress, "Finding modes") as bar:
        data = problem.em_data
        steps = search_steps(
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
        found = drive(steps, bar)
        if init is not None or not has_random_terms(problem):
            return found
        # Without effects, EM may spend the labels on how the groups differ.
        starts = problem.starts_with_effects(rng)[:n_starts]
        again = _modes_from(
            problem, data, controls.typed(), max_iter, checkpoint, bar, starts, [], _ROUNDS
        )
        from_effects = drive(again, bar)[0][:1] if starts else []
        modes = _with_random_terms(problem, found.modes[:_FINALISTS], from_effects, checkpoint, bar)
        return Search(modes, found.climbs)


def _with_random_terms(
    problem: Problem, modes: list[Mode], from_effects: list[Mode], checkpoint: Checkpoint, bar: Bar
) -> list[Mode]:
    """The distinct modes with the random terms integrated out, from those of EM, which held them.

    ``from_effects`` has at most one mode, found with each group's effects held at its own level.
    """

    def carried_on(mode: Mode) -> Mode:
        place = checkpoint.within("effects", mode.values)
        parts: Any = place.recall(lambda: tuple(climb_with_random_terms(problem, mode.values, bar)))
        return Mode(*parts)

    ends = in_parallel(carried_on, [*modes, *from_effects])
    # A near tie differs only in that some group's labels have changed places.
    if from_effects and ends[-1].objective < max(end.objective for end in ends[:-1]) + _CLEAR_GAIN:
        ends.pop()
    return _aligned(problem, _distinct(problem, ends, 0), sort=True)


def starts_from_sample(
    sample: Problem, rng: np.random.Generator, beside: Parts | None = None
) -> list[Values]:
    """Starts for large data: the best modes of a ``sample`` of it.

    They are moved off the edges, where whatever the sample lacks would be impossible. The climbs
    run ``beside`` the parts of the whole data, if those are given, with the same result.
    """
    bar, controls = progress_bar(False, ""), em.Controls(1e-7)
    with scope(hardware.cpu()):
        data = sample.em_data if beside is None else _on_host(sample.unplaced_em_data())
        steps = search_steps(sample, data, rng, bar, n_starts=None, init=None, controls=controls)
        if beside is None:
            found = drive(steps, bar)
        else:
            found = _drive_with(functools.partial(run_beside, beside), steps)
    return [
        {name: p.inward(mode.values[name]) for name, p in sample.parameters.items()}
        for mode in found.modes[:2]
    ]


def _on_host(data: ProgramData | Divided) -> ProgramData | Divided:
    """The data in NumPy. JAX's arrays would arrive in another process as float32."""
    if not isinstance(data, Divided):
        return data
    return data._replace(parts=Parts(jax.tree.map(np.asarray, data.parts.collect())))


def search_steps(
    problem: Problem,
    data: ProgramData,
    rng: np.random.Generator,
    bar: Bar,
    *,
    n_starts: int | None,
    init: object,
    controls: em.Controls,
    max_iter: int = MAX_ITER,
    checkpoint: Checkpoint = NOWHERE,
) -> Steps[Search]:
    """Race the starts, and then moves from the winner for as long as they find a better mode.

    Labels come back in canonical order, unless ``init`` chose them.
    """
    modes_from = functools.partial(
        _modes_from, problem, data, controls.typed(), max_iter, checkpoint, bar
    )
    modes, climbs = yield from modes_from(
        starting_values(problem, rng, n_starts, init), [], _ROUNDS
    )
    if not modes:
        problem.refuse_impossible(next(iter(starting_values(problem, rng, 1, init))))
        raise DataError(
            "The data is impossible at every starting value. Check fixed= and init= for zeros "
            "that rule it out."
        )
    # Where nearly all of many different starts agree, there is nothing to escape from.
    agreed = sum(climb[-1] > modes[0].objective - 0.5 for climb in climbs) > 0.7 * len(climbs)
    moves = [(problem.neighbours, _ROUNDS)] * (not agreed) + [(problem.rescues, _SHORT_ROUNDS)]
    for propose, rounds in moves if init is None and n_starts is None else ():
        for _ in range(_ESCAPES):
            best = modes[0]
            modes, more = yield from modes_from(propose(best.values, rng), modes, rounds)
            climbs += more
            if modes[0].objective < best.objective + 0.01:
                break

    return Search(_aligned(problem, modes, sort=init is None), climbs)


def _aligned(problem: Problem, modes: list[Mode], *, sort: bool) -> list[Mode]:
    """The modes with their labels matched to the first one's, which ``sort`` puts in order."""
    best = modes[0]._replace(values=problem.labels.canonical(modes[0].values)) if sort else modes[0]
    others = (
        mode._replace(values=matched_to(problem, mode.values, best.values)) for mode in modes[1:]
    )
    return [best, *others]


def matched_to(problem: Problem, values: Values, pivot: Values) -> Values:
    """Return ``values`` with its labels and the turns of its angles matched to ``pivot``'s."""
    aligned, _ = problem.labels.align({name: value[None] for name, value in values.items()}, pivot)
    return turns.near(problem, {name: value[0] for name, value in aligned.items()}, pivot)


def _modes_from(
    problem: Problem,
    data: ProgramData,
    controls: em.Controls,
    max_iter: int,
    checkpoint: Checkpoint,
    bar: Bar,
    starts: Iterable[Values],
    earlier: list[Mode],
    rounds: Sequence[Round],
) -> Steps[tuple[list[Mode], list[np.ndarray]]]:
    """Return the distinct modes among ``earlier`` ones and those that ``starts`` lead to."""
    if problem.em_step is None:
        explore = functools.partial(
            quasi_newton.explore, problem.target, max_iter=min(max_iter, 1000), bar=bar
        )
        ends = in_parallel(explore, starts)
        return _distinct(problem, [*earlier, *ends], 0), [mode.objectives for mode in ends]
    pacer, step = Pacer(em.CHUNK), problem.em_step
    climbs = (Climb(step, data, start, controls, pacer, checkpoint) for start in starts)

    def rank(modes: list[Mode], patience: int) -> list[Mode]:
        return _distinct(problem, [*earlier, *modes], patience)

    return (yield from race(climbs, rank, rounds, _FINALISTS, max_iter))


def _distinct(problem: Problem, modes: Iterable[Mode], patience: int) -> list[Mode]:
    """Rank modes, dropping repeats and those that ``patience`` more iterations cannot save."""
    left = sorted((m for m in modes if np.isfinite(m.objective)), key=lambda m: -m.objective)
    if len(left) < 2:
        return left

    def has_hope(mode: Mode) -> bool:
        pace = 0 if mode.converged else mode.objective - mode.objectives[-4:][0]
        early = patience == _ROUNDS[0].n_iter and not mode.converged
        return early or mode.objective + 3 * patience * pace > left[0].objective - _HOPELESS

    left = [mode for mode in left if not collapsed(problem.parameters, mode.values)] or left
    left, kept = [left[0], *filter(has_hope, left[1:])], []
    while left:
        best, *left = left
        close = [mode for mode in left if best.objective - mode.objective < 0.1]
        gaps = (
            problem.labels.distances([mode.values for mode in close], best.values) if close else ()
        )
        repeats = [mode for mode, gap in zip(close, gaps, strict=True) if gap < SAME]
        settled = (
            m for m in (best, *repeats) if m.converged and best.objective - m.objective < 1e-6
        )
        kept.append(next(settled, best))
        left = [mode for mode in left if not any(mode is repeat for repeat in repeats)]
    return kept
