"""Carry a search on to the modes of a model with random effects or smooths.

EM holds the effects still, so its modes are those of a model without them. From there the shared
parameters climb with the effects integrated out. A group's own effects can have several modes, as
when its rows could be in either of two states, so the climb alternates with a search among those.
"""

import numpy as np
from jaxtyping import Float

from ppl_models.core.parameters import Values
from ppl_models.core.parameters.smoothness import smoothnesses
from ppl_models.execution.progress import Bar
from ppl_models.execution.workers import Pacer
from ppl_models.inference import quasi_newton
from ppl_models.inference.climb import Climb
from ppl_models.inference.curvature import gaussian_at
from ppl_models.inference.em import CHUNK, Controls
from ppl_models.inference.marginal import Marginal
from ppl_models.inference.protocol import Mode, Problem
from ppl_models.inference.reduction import reduced, smooths_of
from ppl_models.inference.target import Objective

type Effects = Float[np.ndarray, "group effect"]

_ALTERNATIONS = 8
# A rough climb is enough here, because the engines finish it.
_GAIN, _MAX_ITER = 1e-2, 30
# The starts of a search for the effects' modes. Each is the best of a few draws from the prior.
_FEWEST_STARTS, _MOST_STARTS, _DRAWS = 3, 10, 4
# Effects further apart than _SAME_MODE prior sds are different modes. A group moves to another
# only if its log density is higher by _BETTER.
_SAME_MODE, _BETTER = 0.02, 0.01


class _EffectSearch(Marginal):
    """A `Marginal` that can move groups between their modes."""

    _tol = 1e-6

    def __init__(self, problem: Problem) -> None:
        assert problem.effect_positions is not None
        super().__init__(problem.target, problem.effect_positions)
        self._problem = problem
        # The same start leads to the same mode, whatever the seed of the fit.
        self._rng = np.random.default_rng(0)

    def _heights(self, shared: np.ndarray, effects: np.ndarray) -> Float[np.ndarray, "draw group"]:
        """Each group's log density at some draws of the effects."""
        z = np.zeros((len(effects), self._joint.size))
        z[:, self.shared], z[:, self._local] = shared, effects
        log_likelihoods = self._problem.group_log_likelihoods(self._joint.constrain(z))
        return log_likelihoods - (effects**2).sum(-1) / 2

    def improved(self, values: Values) -> Values | None:
        """``values`` with groups moved to higher modes of their effects, or None if none is found.

        Groups are independent, so every start serves them all, and each keeps the best of its ends.
        """
        shared, groups = self.unconstrain(values), np.arange(len(self._local))

        def random_start() -> Effects:
            draws = self._rng.standard_normal((_DRAWS, *self._local.shape))
            return draws[self._heights(shared, draws).argmax(0), groups]

        best, moved, is_unimodal = self._effects, False, True
        top = self._heights(shared, best[None])[0]
        for attempt in range(_MOST_STARTS):
            if is_unimodal and attempt == _FEWEST_STARTS:
                break
            end = self._newton(shared, random_start(), False, 1e-2)
            effects = end.z[self._local]
            height = self._heights(shared, effects[None])[0]
            is_other = np.abs(effects - best).max(1) > _SAME_MODE
            better = is_other & (height > top + _BETTER)
            best, top = np.where(better[:, None], effects, best), np.where(better, height, top)
            moved, is_unimodal = moved or better.any(), is_unimodal and not is_other.any()
        self._effects = best
        return self.constrain(shared) if moved else None


def _settled(problem: Problem, values: Values, bar: Bar) -> Values:
    """Converge, order and round EM's mode, since tiny differences could lead to other effects."""
    assert problem.em_step is not None
    climb = Climb(problem.em_step, problem.em_data, values, Controls(1e-13).typed(), Pacer(CHUNK))
    z = problem.target.unconstrain(problem.labels.canonical(climb.run_to(CHUNK, bar).values))
    return problem.target.constrain(z.round(3))


def climb_with_effects(problem: Problem, values: Values, bar: Bar) -> Mode:
    """Climb the marginal density from ``values``, with each group in its best mode.

    The sds of any smooths stay as they are.
    """
    marginal, values = _EffectSearch(problem), _settled(problem, values, bar)
    smooths = smooths_of(problem, marginal)
    target: Objective = smooths.held(smooths.coordinates(values)) if smooths else marginal

    preconditioner = gaussian_at(target, target.unconstrain(values), jacobian=False)
    for _ in range(_ALTERNATIONS):
        here = preconditioner._replace(center=target.unconstrain(values))
        end = quasi_newton.climb_preconditioned(
            target, here, gain=_GAIN, max_iter=_MAX_ITER, bar=bar
        )
        mode = end.as_mode(target)
        if (better := marginal.improved(mode.values)) is None:
            break
        values = better
    return mode


def _with_smoothness(problem: Problem, values: Values, bar: Bar) -> Mode:
    near = reduced(problem, values, jacobian=False, gain=_GAIN, bar=bar)
    point = near.target.evaluate(near.target.unconstrain(near.values), jacobian=False)
    objectives, log_likelihoods = np.array([point[:2]]).T
    return near.scored(Mode(near.values, objectives, log_likelihoods, True))


def climb_with_random_terms(problem: Problem, values: Values, bar: Bar) -> Mode:
    """Climb from a mode of EM's to that with effects and smooths integrated out."""
    if problem.effect_positions is None:
        return _with_smoothness(problem, values, bar)
    mode = climb_with_effects(problem, values, bar)
    return _with_smoothness(problem, mode.values, bar) if smoothnesses(problem.parameters) else mode
