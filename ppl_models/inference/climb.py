"""EM from one start, carried on in stages.

A climb that is still going after many iterations is on a curved ridge, which any long extrapolation
leaves. It then moves in strides: repeat the last stride's move, iterate back onto the ridge, and
only then judge the result.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int

from ppl_models.core.arrays import ProgramData, Tree
from ppl_models.core.parameters import Parameter, Values
from ppl_models.execution.checkpoints import NOWHERE, Checkpoint
from ppl_models.execution.mapping import as_draws
from ppl_models.execution.parts import Parts
from ppl_models.execution.progress import Bar, progress_bar
from ppl_models.execution.runtime import compiled
from ppl_models.execution.workers import Pacer
from ppl_models.inference import em
from ppl_models.inference.em.step import Divided, EMStep, Update
from ppl_models.inference.protocol import Mode

_PATIENCE, _STRIDE = 120, 12

# All that a climb needs in order to carry on: its state, its scores and its last stride.
type Progress = tuple[tuple[Any, ...], np.ndarray, Values | None, float]
# For each climb: how many passes it made, its state, and the two scores of each pass.
type Passes = tuple[Int[np.ndarray, " climb"], em.State, Float[np.ndarray, "climb pass 2"]]

_iterate = compiled(em.iterate)


# These two are compiled apart. Together they would be the memory peak of a large deep mixture's
# fit, since the compiler holds about 0.6 MB for each fused loop of a program.
@compiled
def _maximise(
    step: EMStep, values: Values, statistics: Tree, head: ProgramData, controls: em.Controls
) -> Update:
    return step.maximise(values, statistics, head, controls.newton_steps)


@compiled
def _advance(
    _: None,
    state: em.State,
    update: Update,
    parameters: Mapping[str, Parameter],
    controls: em.Controls,
) -> em.State:
    return em.advance(state, update, parameters, controls)


def plain_limit(n_iter: int, controls: em.Controls) -> int:
    """Return how many passes towards ``n_iter`` updates are made before strides begin."""
    return min(n_iter + 1, _PATIENCE) if controls.accelerate else n_iter + 1


class Climb:
    """The EM iterations from one start, which a race can resume.

    ``controls`` must have been made by `Controls.typed`.
    """

    def __init__(
        self,
        em_step: EMStep,
        data: ProgramData,
        start: Values,
        controls: em.Controls,
        pacer: Pacer,
        checkpoint: Checkpoint = NOWHERE,
    ) -> None:
        self.em_step, self.data, self.controls, self._pacer = em_step, data, controls, pacer
        self.state = em.init(start)
        self._scores = np.zeros((0, 2))
        self._previous: Values | None = None
        self._momentum = 1.0
        self._stages, self._stage = checkpoint.within(start, controls), NOWHERE

    @property
    def mode(self) -> Mode:
        return Mode(
            self.state.best, self._scores[:, 0], self._scores[:, 1], bool(self.state.converged)
        )

    @property
    def progress(self) -> Progress:
        return tuple(self.state), self._scores, self._previous, self._momentum

    def resume(self, progress: Progress) -> None:
        """Take over the `progress` of this climb from another run or another process."""
        state, self._scores, self._previous, self._momentum = progress
        self.state = em.State(*state)

    def has_reached(self, n_iter: int) -> bool:
        """Whether ``n_iter`` updates have been made and scored, or the climb is over."""
        return bool(len(self._scores) > n_iter or self.state.converged or self.state.failed)

    def plain_passes(self, n_iter: int) -> int:
        """How many passes towards ``n_iter`` updates come before any stride."""
        end = plain_limit(n_iter, self.controls)
        return 0 if self.has_reached(n_iter) else max(0, end - len(self._scores))

    def aim_at(self, n_iter: int) -> None:
        """Begin the stage that ends at ``n_iter``, resuming it from any checkpoint."""
        stage = self._stages.within(n_iter)
        if stage != self._stage and (saved := stage.get()):
            self.resume(saved)
        self._stage = stage

    def record(self, state: em.State, scores: np.ndarray) -> None:
        """Move to ``state``, adding the objectives and log-likelihoods of the passes to it."""
        self.state, self._scores = state, np.concatenate([self._scores, scores])
        self._stage.put(self.progress)

    def run_to(self, n_iter: int, bar: Bar) -> Mode:
        self.aim_at(n_iter)
        while not self.has_reached(n_iter):
            if count := self.plain_passes(n_iter):
                self.record(*self._some_passes(self.state, count, bar))
            else:
                scores = self._stride(min(n_iter + 1 - len(self._scores), _STRIDE), bar)
                self.record(self.state, scores)
        return self.mode

    def _some_passes(self, state: em.State, most: int, bar: Bar) -> tuple[em.State, np.ndarray]:
        step, data, controls = self.em_step, self.data, self.controls
        if isinstance(data, Divided):
            statistics, changed = data.expect(step, state.upcoming, controls.newton_steps)
            update = _maximise(step, state.upcoming, statistics, data.head, controls)
            update.values.update(changed)
            state = _advance(None, state, update, data.parameters, controls)
            scores = np.array([[state.objective, state.log_likelihood]])
        else:
            chunk = functools.partial(_iterate, step, state, data, controls)
            _, (done, state, scores) = self._pacer.run(chunk, most)
            scores = scores[:done]
        bar.update(len(scores))
        return state, scores

    def _passes(self, state: em.State, count: int, bar: Bar) -> tuple[em.State, np.ndarray]:
        scores = np.zeros((0, 2))
        while len(scores) < count and not (state.converged or state.failed):
            state, more = self._some_passes(state, count - len(scores), bar)
            scores = np.concatenate([scores, more])
        return state, scores

    @functools.cached_property
    def _parameters(self) -> Mapping[str, Parameter]:
        return jax.tree.map(np.asarray, dict(self.data.parameters))

    def _stride(self, count: int, bar: Bar) -> np.ndarray:
        """Repeat the last stride's move, make ``count`` passes, and keep the result if better."""
        here, previous = self.state, self._previous
        if previous is None:
            self._previous, self._momentum = here.best, 1.0
            self.state, scores = self._passes(here, count, bar)
            return scores
        ahead = {
            name: p.unpack(
                (1 + self._momentum) * p.pack(here.best[name])
                - self._momentum * p.pack(previous[name])
            )
            for name, p in self._parameters.items()
        }
        fresh = em.init(ahead)._replace(slowness=here.slowness)
        trial, scores = self._passes(fresh, count, bar)
        if trial.objective > here.objective and not trial.failed:
            self.state, self._previous = trial, here.best
            self._momentum = min(1.3 * self._momentum, 1.2)
            return np.where(scores[:, :1] > here.objective, scores, self._scores[-1])
        self._momentum /= 3
        if self._momentum < 0.2:
            self._previous = None
        return np.tile(self._scores[-1], (len(scores), 1))


def advance_together(
    climbs: Sequence[Climb],
    goals: Sequence[int],
    make_passes: Callable[[list[int], em.State, Int[np.ndarray, " climb"]], Passes],
    most: int,
    bar: Bar,
) -> None:
    """Make each climb's `plain_passes` towards its goal, up to ``most`` climbs in one call.

    ``make_passes`` takes the positions of some climbs, their stacked states, and the most passes
    that each may make. It may make fewer.
    """
    going = list(range(len(climbs)))
    while going := [i for i in going if climbs[i].plain_passes(goals[i])]:
        chosen = going[:most]
        counts = np.array([climbs[i].plain_passes(goals[i]) for i in chosen])
        done, states, scores = make_passes(
            chosen, as_draws([climbs[i].state for i in chosen]), counts
        )
        leaves, structure = jax.tree.flatten(states)
        for i, count, rows, *own in zip(chosen, done, scores, *leaves, strict=True):
            climbs[i].record(jax.tree.unflatten(structure, own), rows[:count])
        bar.update(int(done.sum()))


def _carried_on(
    progress: Progress, data: ProgramData, step: EMStep, controls: em.Controls, n_iter: int
) -> Progress:
    climb = Climb(step, data, {}, controls, Pacer(em.CHUNK))
    climb.resume(progress)
    climb.run_to(n_iter, progress_bar(False, ""))
    return climb.progress


def run_beside(parts: Parts, climbs: Iterable[Climb], n_iter: int) -> list[Mode]:
    """Carry climbs on the same data to ``n_iter``, on the workers that hold these ``parts``."""
    climbs = list(climbs)
    if going := [climb for climb in climbs if not climb.has_reached(n_iter)]:
        first, each = going[0], [climb.progress for climb in going]
        ends = parts.share_out(_carried_on, each, first.data, first.em_step, first.controls, n_iter)
        for climb, progress in zip(going, ends, strict=True):
            climb.resume(progress)
    return [climb.mode for climb in climbs]
