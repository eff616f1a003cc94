"""EM for many small problems at once: each searches as it would alone, in shared compiled calls."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ppl_models.core.errors import DataError
from ppl_models.execution.mapping import over_draws
from ppl_models.execution.progress import Bar
from ppl_models.execution.stacks import form_of
from ppl_models.execution.workers import in_parallel
from ppl_models.inference import em
from ppl_models.inference.climb import Climb
from ppl_models.inference.em.step import Divided, EMStep
from ppl_models.inference.protocol import Outcome
from ppl_models.inference.search import Steps

# Above this many numbers, a problem fills a call by itself.
_SMALL = 2**17
_WAVE = 2048


def _run(run: tuple[em.State, Any, Any], em_step: EMStep, controls: em.Controls) -> Any:
    state, data, count = run
    return em.iterate(em_step, state, data, controls, count)


def _advance(climbs: Sequence[tuple[Climb, int]], bar: Bar) -> None:
    """Make, in stacked calls, as many of these passes as need no decision by the host."""
    kinds: dict[Any, list[tuple[Climb, int]]] = defaultdict(list)
    flattened = {}
    for climb, n_iter in climbs:
        climb.aim_at(n_iter)
        if isinstance(climb.data, Divided):
            continue
        if id(climb.data) not in flattened:
            leaves, form = form_of(climb.data)
            flattened[id(climb.data)] = (
                leaves,
                form if sum(map(np.size, leaves)) <= _SMALL else None,
            )
        if kind := flattened[id(climb.data)][1]:
            kinds[kind].append((climb, n_iter))
    for (structure, _), members in kinds.items():
        while members := [
            (climb, n_iter) for climb, n_iter in members if climb.plain_passes(n_iter)
        ]:
            wave = [climb for climb, _ in members[:_WAVE]]
            counts = np.array(
                [min(climb.plain_passes(n_iter), em.CHUNK) for climb, n_iter in members[:_WAVE]]
            )
            data = jax.tree.unflatten(
                structure,
                map(np.array, zip(*(flattened[id(climb.data)][0] for climb in wave), strict=True)),
            )
            shape = jax.tree.structure(wave[0].state)
            states = jax.tree.unflatten(
                shape,
                map(np.array, zip(*(jax.tree.leaves(climb.state) for climb in wave), strict=True)),
            )
            done, states, scores = over_draws(
                _run, (states, data, counts), wave[0].controls, static=(wave[0].em_step,)
            )
            for climb, count, rows, *leaves in zip(
                wave, done, scores, *jax.tree.leaves(states), strict=True
            ):
                climb.record(jax.tree.unflatten(shape, leaves), rows[:count])
            bar.update(int(done.sum()))


def run_together(
    searches: Mapping[Any, Steps[Outcome]], bar: Bar
) -> dict[Any, Outcome | DataError]:
    """Drive every search to its end. One that refuses its data gives the error as its result."""
    results: dict[Any, Outcome | DataError] = {}
    replies: dict[Any, Any] = dict.fromkeys(searches)
    while replies:
        requests: dict[Any, tuple[list[Climb], int]] = {}
        for key, reply in replies.items():
            try:
                climbs, n_iter = searches[key].send(reply)
                requests[key] = list(climbs), n_iter
            except StopIteration as finished:
                results[key] = finished.value
            except DataError as error:
                results[key] = error
        wanted = [(climb, n_iter) for climbs, n_iter in requests.values() for climb in climbs]
        _advance(wanted, bar)
        in_parallel(
            lambda job: job[0].run_to(job[1], bar),
            [job for job in wanted if not job[0].has_reached(job[1])],
        )
        replies = {key: [climb.mode for climb in climbs] for key, (climbs, _) in requests.items()}
    return {key: results[key] for key in searches}
