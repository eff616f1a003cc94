"""EM from one given start for each of many problems, with no Python work for any one of them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from ppl_models.core.parameters import Parameter, Values, nearest
from ppl_models.execution.mapping import count_draws, take_draws
from ppl_models.execution.progress import Bar
from ppl_models.inference import em
from ppl_models.inference.batch import Batch
from ppl_models.inference.climb import plain_limit
from ppl_models.inference.point import em_controls, em_steps, point_outcome
from ppl_models.inference.protocol import Mode, Outcome, Problem
from ppl_models.inference.search import Search


class ProblemStack(NamedTuple):
    """Problems of one form, held in arrays.

    The ``parameters`` are scaled to each problem's data, and their methods that run on the host
    take ``[problem, ...]`` values.
    """

    batch: Batch
    parameters: Mapping[str, Parameter]


class StackedClimbs(NamedTuple):
    """One climb for each problem of a stack. It has made ``lengths`` passes, with these ``scores``.

    One that is not ``finished`` has failed or needs strides, and is left to its own search.
    """

    states: em.State
    scores: Float[np.ndarray, "problem pass 2"]
    lengths: Int[np.ndarray, " problem"]
    finished: Bool[np.ndarray, " problem"]
    max_iter: int
    tol: float

    def outcome(self, position: int, problem: Problem) -> Outcome:
        """What the engine gives for the ``problem`` at this position."""
        objectives, log_likelihoods = self.scores[position, : self.lengths[position]].T.copy()
        values = {name: value[position].copy() for name, value in self.states.best.items()}
        mode = Mode(values, objectives, log_likelihoods, bool(self.states.converged[position]))
        return point_outcome(problem, "em", Search([mode], [objectives]), self.max_iter, self.tol)


def climb_stack(
    stack: ProblemStack, starts: Values, bar: Bar, options: Mapping[str, Any]
) -> StackedClimbs:
    """Climb from the ``[problem, ...]`` starts, under the ``options`` of `em_steps`."""
    settings, size = {**(em_steps.__kwdefaults__ or {}), **options}, count_draws(starts)
    max_iter, tol = settings["max_iter"], settings["tol"]
    controls = em_controls(
        max_iter, tol, settings["accelerate"], settings["newton_steps"], settings["param_tol"]
    ).typed()
    states = jax.tree.map(
        lambda part: np.full(part.shape or size, part), em.init(nearest(stack.parameters, starts))
    )
    scores, lengths = np.zeros((size, 0, 2)), np.zeros(size, int)
    limit, going = plain_limit(max_iter, controls), np.arange(size)
    while len(going):
        done, moved, more = stack.batch.advance(
            going, take_draws(states, going), limit - lengths[going], controls
        )
        for whole, part in zip(*map(jax.tree.leaves, (states, moved)), strict=True):
            whole[going] = part
        if (needed := (lengths[going] + more.shape[1]).max()) > scores.shape[1]:
            scores = np.pad(scores, ((0, 0), (0, needed), (0, 0)))
        scores[going[:, None], lengths[going, None] + np.arange(more.shape[1])] = more
        lengths[going] += done
        bar.update(int(done.sum()))
        going = np.flatnonzero((lengths < limit) & ~states.converged & ~states.failed)
    finished = ~states.failed & (states.converged | (lengths > max_iter))
    return StackedClimbs(states, scores, lengths, finished, max_iter, tol)
