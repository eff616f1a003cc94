"""Choose the smooths' sds by their marginal likelihood.

A joint mode would put every sd at zero. So the other parameters climb with the sds held, and the
sds then maximise the `Evidence` that the curvature there gives, until the two agree. This is known
as performance iteration, here on the observed information.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from ppl_models.core.errors import require_room
from ppl_models.core.parameters import Values
from ppl_models.core.parameters.smoothness import smoothnesses
from ppl_models.execution.blas import one_blas_thread
from ppl_models.execution.progress import Bar
from ppl_models.inference import quasi_newton
from ppl_models.inference.curvature import DENSE_LIMIT, gaussian_of, information
from ppl_models.inference.protocol import Problem
from ppl_models.inference.smoothing.evidence import Criterion, Evidence, Penalties
from ppl_models.inference.target import Objective, Point

_MOST_ROUNDS, _CLIMB = 60, 50
# How far the logarithm of an sd may rise in one round, beyond the size of the data.
_STRIDE = 1.5

type Positions = Int[np.ndarray, " coordinate"]


class Held:
    """``inner`` over its other coordinates, with those at ``sds`` held at ``t``."""

    scales = None

    def __init__(self, inner: Objective, size: int, sds: Positions, t: np.ndarray) -> None:
        self.inner, self.t, self.sds = inner, t, sds
        self.is_serial, self.widest = inner.is_serial, inner.widest
        self.free = np.setdiff1d(np.arange(size), sds)

    def whole(self, x: Float[np.ndarray, " free"]) -> Float[np.ndarray, " size"]:
        z = np.zeros(len(x) + len(self.t))
        z[self.free], z[self.sds] = x, self.t
        return z

    def constrain(self, x: np.ndarray) -> Values:
        return self.inner.constrain(self.whole(x))

    def unconstrain(self, values: Values) -> np.ndarray:
        return self.inner.unconstrain(values)[self.free]

    def evaluate(self, x: np.ndarray, /, *, jacobian: float) -> Point:
        point = self.inner.evaluate(self.whole(x), jacobian=jacobian)
        return point._replace(gradient=point.gradient[self.free])


class Expansion(NamedTuple):
    """The log density about a point, to second order and without the smooths' priors.

    ``curvature`` is over the free coordinates. When the penalised ones move by ``d``, the others'
    best place moves by ``follow @ d``.
    """

    curvature: Float[np.ndarray, "free free"]
    evidence: Evidence
    follow: Float[np.ndarray, "other basis"]


class Smooths:
    """A problem's smooths, as parts of an objective ``inner`` over its coordinates ``among``.

    ``sds``, ``basis`` and ``others`` are positions in the problem's own vector.
    """

    def __init__(self, problem: Problem, inner: Objective, among: Positions) -> None:
        require_room(
            "The parameters of a model with smooths", len(among), DENSE_LIMIT, "Use fewer."
        )
        places = problem.target.density.split(np.arange(problem.target.size))
        self.named = smoothnesses(problem.parameters)
        self.penalties, self._inner, self._among = Penalties.of(self.named), inner, among
        self.sds = np.concatenate([places.get(name, among[:0]) for name in self.named])
        self.basis = np.concatenate([places[p.coef][p.positions] for p in self.named.values()])
        self.free = np.setdiff1d(among, self.sds)
        self.others = np.setdiff1d(self.free, self.basis)
        self._basis, self._others = map(self.free.searchsorted, (self.basis, self.others))

    def coordinates(self, values: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return the unconstrained coordinates of the sds."""
        return np.concatenate([p.unconstrain(values[name]) for name, p in self.named.items()])

    def held(self, t: np.ndarray) -> Held:
        """Return the objective with the sds' coordinates held at ``t``."""
        return Held(self._inner, len(self._among), self._among.searchsorted(self.sds), t)

    @one_blas_thread()
    def expand(self, values: Values, jacobian: bool) -> Expansion:
        """Return the quadratic expansion of the log density about ``values``.

        Tiny sds are widened first, since the prior's curvature would swamp the finite differences.
        """
        wide = self.held(np.maximum(self.coordinates(values), -2))
        x, basis, others = wide.unconstrain(values), self._basis, self._others
        gradient, penalty = wide.evaluate(x, jacobian=jacobian).gradient, self._penalty(wide.t)
        curvature = information(wide, x, jacobian=jacobian) - np.diag(penalty)
        gradient = gradient + penalty * x
        root = gaussian_of(curvature[np.ix_(others, others)], x[others], wide.widest).factor
        cross = curvature[np.ix_(others, basis)]
        follow = -root @ (root.T @ cross)
        sizes, axes = np.linalg.eigh(curvature[np.ix_(basis, basis)] + cross.T @ follow)
        # Where the log-likelihood is convex, it is taken to say nothing.
        known = axes * np.maximum(sizes, 0) @ axes.T
        score = gradient[basis] + gradient[others] @ follow + known @ x[basis]
        return Expansion(curvature, Evidence(known, score), follow)

    def _penalty(self, t: np.ndarray) -> Float[np.ndarray, " free"]:
        penalty = np.zeros(len(self.free))
        penalty[self._basis] = self.penalties.widths(t) ** -2
        return penalty

    def _climbed(
        self,
        values: Values,
        t: np.ndarray,
        about: Expansion,
        jacobian: bool,
        gain: float,
        bar: Bar | None,
    ) -> Values:
        """Climb with the sds at ``t``, from the better of ``values`` and the predicted mode."""
        target = self.held(t)
        here = target.unconstrain(values)
        there, move = here.copy(), about.evidence.mean(self.penalties.widths(t)) - here[self._basis]
        there[self._basis] += move
        there[self._others] += about.follow @ move
        start = max(here, there, key=lambda x: target.evaluate(x, jacobian=jacobian).value)
        preconditioner = gaussian_of(
            about.curvature + np.diag(self._penalty(t)), start, target.widest
        )
        end = quasi_newton.climb_preconditioned(
            target, preconditioner, gain=gain / 100, max_iter=_CLIMB, bar=bar, jacobian=jacobian
        )
        return target.constrain(end.gaussian.center)

    @one_blas_thread()
    def learn(
        self, values: Values, *, jacobian: bool, gain: float, bar: Bar | None
    ) -> tuple[Values, Expansion, bool]:
        """Alternate between the sds and the rest, until the sds promise less than ``gain``.

        Returns the values, the last expansion, and whether it converged.
        """
        criterion, t = Criterion(self.penalties, jacobian=jacobian), self.coordinates(values)
        reach, last_move = np.full(len(t), np.inf), np.zeros(len(t))
        for done in range(_MOST_ROUNDS):
            about = self.expand(values, jacobian)
            highest = np.minimum(t + reach, np.maximum(t + _STRIDE, 0))
            best, promised = criterion.maximise(about.evidence, t, t - reach, highest)
            move, t = best - t, best
            # The curvature changes with the sds, which can make one swing back and forth.
            swings = (move * last_move < 0) & (done > 1)
            reach, last_move = np.where(swings, np.abs(move) / 2, 1.2 * reach), move
            values = self._climbed(values, t, about, jacobian, gain, bar)
            if promised < gain:
                return values, about, True
        return values, about, False
