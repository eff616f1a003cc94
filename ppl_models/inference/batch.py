"""EM for many small problems at once: each searches as it would alone, in shared compiled calls."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import Int

from ppl_models.core.arrays import ProgramData, Tree, bucket
from ppl_models.core.errors import DataError
from ppl_models.execution import hardware
from ppl_models.execution.mapping import as_draws, over_draws, take_draws
from ppl_models.execution.parts import concatenated
from ppl_models.execution.progress import Bar
from ppl_models.execution.runtime import compiled
from ppl_models.execution.stacks import form_of
from ppl_models.execution.workers import in_parallel
from ppl_models.inference import em
from ppl_models.inference.climb import Climb, Passes, advance_together
from ppl_models.inference.em.step import Divided, EMStep
from ppl_models.inference.protocol import Outcome, Problem
from ppl_models.inference.search import Steps

# Fewer problems of one form would leave most lanes of a call empty.
FEWEST_SIDE_BY_SIDE = 16
# Above this many numbers, a problem fills a call by itself.
_SMALL = 2**17
_LANES, _WAVE = 64, 2048
# Climbs side by side wait for the slowest, so they are regrouped after this many passes.
_PASSES_PER_CALL = 28


def _run(
    run: tuple[em.State, ProgramData, Array], step: EMStep, controls: em.Controls
) -> tuple[Array, em.State, Array]:
    state, data, count = run
    return em.iterate(step, state, data, controls, count)


@compiled
def _run_side_by_side(
    step: EMStep, runs: Tree, controls: em.Controls
) -> tuple[Array, em.State, Array]:
    done, states, scores = jax.vmap(lambda run: _run(run, step, controls))(runs)
    return done, states, scores[:, :_PASSES_PER_CALL]


class Batch(NamedTuple):
    """The data of problems of one form, stacked on a first axis.

    Their climbs run ``side_by_side`` under `jax.vmap`, or else one after another in a call.
    """

    step: EMStep
    data: ProgramData
    side_by_side: bool

    def advance(
        self,
        owners: Int[np.ndarray, " climb"],
        states: em.State,
        counts: Int[np.ndarray, " climb"],
        controls: em.Controls,
    ) -> Passes:
        """Make at most ``counts`` passes from each state, each on the data of its owner."""
        if not self.side_by_side:
            runs = states, take_draws(self.data, owners), counts.clip(max=em.CHUNK)
            return over_draws(_run, runs, controls, static=(self.step,))
        width = min(_LANES * hardware.sizes().widening, bucket(len(owners), _LANES))

        def call(first: int) -> Passes:
            lanes = np.arange(first, first + width)
            chosen = lanes.clip(max=len(owners) - 1)
            wanted = counts[chosen].clip(max=_PASSES_PER_CALL) * (lanes == chosen)
            runs = take_draws(states, chosen), take_draws(self.data, owners[chosen]), wanted
            return _run_side_by_side(self.step, runs, controls)

        every = concatenated(in_parallel(call, range(0, len(owners), width)))
        return take_draws(every, slice(len(owners)))


class Placed(NamedTuple):
    """What a problem's climbs read, and its position in a `Batch`, unless it is too large."""

    data: ProgramData | Divided
    batch: Batch | None = None
    position: int = 0


def _in_batches[Key](
    stepped: Mapping[Key, tuple[EMStep, ProgramData]], *, side_by_side: bool
) -> dict[Key, Placed]:
    """Stack the data of problems that have one form, where they are small and many enough."""
    forms: dict[Hashable, list[Key]] = defaultdict(list)
    for key, (_, data) in stepped.items():
        if not isinstance(data, Divided):
            leaves, form = form_of(data)
            if sum(map(np.size, leaves)) <= _SMALL:
                forms[form].append(key)
    placed: dict[Key, Placed] = {}
    for keys in forms.values():
        if len(keys) >= FEWEST_SIDE_BY_SIDE or not side_by_side:
            steps, each = zip(*map(stepped.__getitem__, keys), strict=True)
            batch = Batch(steps[0], as_draws(each), side_by_side)
            placed |= {key: Placed(each[i], batch, i) for i, key in enumerate(keys)}
    return placed


def place[Key](problems: Mapping[Key, Problem]) -> dict[Key, Placed]:
    """Lay out the problems' data: side by side where enough of them can run so."""
    several = problems if len(problems) >= FEWEST_SIDE_BY_SIDE else {}
    offered = {key: own for key, problem in several.items() if (own := problem.side_by_side())}
    placed = _in_batches(offered, side_by_side=True)
    rest: dict[Key, Any] = {
        key: (problem.em_step, problem.unplaced_em_data())
        for key, problem in problems.items()
        if key not in placed
    }
    alone = {key: Placed(data) for key, (_, data) in rest.items()}
    return alone | _in_batches(rest, side_by_side=False) | placed


class _Request(NamedTuple):
    """A climb, the number of iterations that it should reach, and where its data is."""

    climb: Climb
    n_iter: int
    placed: Placed


def _advance(batch: Batch, requests: list[_Request], bar: Bar) -> None:
    """`advance_together`, for climbs whose data is all in one ``batch``."""
    owners = np.array([request.placed.position for request in requests])
    climbs, goals = [each.climb for each in requests], [each.n_iter for each in requests]

    def make_passes(chosen: list[int], states: em.State, counts: np.ndarray) -> Passes:
        return batch.advance(owners[chosen], states, counts, climbs[chosen[0]].controls)

    advance_together(climbs, goals, make_passes, _WAVE, bar)


def _finish(request: _Request, bar: Bar) -> None:
    request.climb.run_to(request.n_iter, bar)


def _serve(requests: list[_Request], bar: Bar) -> None:
    """Carry each climb on to its number of iterations."""
    by_batch: dict[int, list[_Request]] = defaultdict(list)
    for request in requests:
        request.climb.aim_at(request.n_iter)
        by_batch[id(request.placed.batch)].append(request)
    for members in by_batch.values():
        if batch := members[0].placed.batch:
            _advance(batch, members, bar)
    unfinished = [each for each in requests if not each.climb.has_reached(each.n_iter)]
    in_parallel(functools.partial(_finish, bar=bar), unfinished)


def run_together[Key](
    searches: Mapping[Key, Steps[Outcome]], places: Mapping[Key, Placed], bar: Bar
) -> dict[Key, Outcome | DataError]:
    """Drive every search to its end. One that refuses its data gives the error as its result."""
    results: dict[Key, Outcome | DataError] = {}
    replies: dict[Key, Any] = dict.fromkeys(searches)
    while replies:
        requests: dict[Key, list[_Request]] = {}
        for key, reply in replies.items():
            try:
                climbs, n_iter = searches[key].send(reply)
                requests[key] = [_Request(climb, n_iter, places[key]) for climb in climbs]
            except StopIteration as finished:
                results[key] = finished.value
            except DataError as error:
                results[key] = error
        _serve([request for own in requests.values() for request in own], bar)
        replies = {key: [each.climb.mode for each in own] for key, own in requests.items()}
    return {key: results[key] for key in searches}
