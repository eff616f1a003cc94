"""The objective that the engines climb, where some parameters have sds that are learnt.

Subjects' effects are integrated out, and the smooths' sds are held where their marginal likelihood
is highest. A problem with neither keeps its own target.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int
from scipy.special import ndtr

from ppl_models.core.parameters import Values
from ppl_models.core.parameters.smoothness import smoothnesses
from ppl_models.execution.progress import Bar
from ppl_models.inference.curvature import Gaussian
from ppl_models.inference.marginal import Marginal, marginal_of
from ppl_models.inference.protocol import Mode, Problem
from ppl_models.inference.smoothing.decoupling import Decoupling
from ppl_models.inference.smoothing.evidence import Criterion
from ppl_models.inference.smoothing.learning import Expansion, Smooths
from ppl_models.inference.target import Objective


def has_random_terms(problem: Problem) -> bool:
    """Whether there are subjects' effects or smooths, whose sds EM does not estimate."""
    return bool(smoothnesses(problem.parameters)) or problem.effect_positions is not None


def smooths_of(problem: Problem, marginal: Marginal | None) -> Smooths | None:
    """The problem's smooths in its ``marginal``, or else in its target; None if it has none."""
    if not smoothnesses(problem.parameters):
        return None
    among = marginal.shared if marginal else np.arange(problem.target.size)
    return Smooths(problem, marginal or problem.target, among)


@dataclass(frozen=True, eq=False)
class Reduced:
    """The objective that is left to climb once random effects and smooths' sds are dealt with.

    ``target`` is over the problem's coordinates ``free``, and ``values`` is where to start.
    """

    target: Objective
    free: Int[np.ndarray, " free"]
    values: Values
    marginal: Marginal | None

    @property
    def decoupling(self) -> Decoupling | None:
        """The coordinates of `joined` and `with_held_varying`; None for the problem's own."""
        return None

    def scored(self, mode: Mode) -> Mode:
        """A mode of ``target``, with objectives that can be compared with any other's."""
        return mode

    def joined(self, gaussian: Gaussian) -> Gaussian:
        """A Gaussian over the ``free`` coordinates, extended to all."""
        return self.marginal.joined(gaussian) if self.marginal else gaussian

    def log_volume(self, gaussian: Gaussian) -> float:
        """Return the log volume of `joined`, less what ``target`` has integrated already."""
        return gaussian.log_volume

    def with_held_varying(
        self, z: Float[np.ndarray, "draw size"], rng: np.random.Generator
    ) -> Float[np.ndarray, "draw size"]:
        """Add the uncertainty of the held coordinates to draws in which they are constant."""
        return z


@dataclass(frozen=True, eq=False)
class _Smoothed(Reduced):
    """A `Reduced` with the smooths' sds held. With ``jacobian``, `joined` lets them vary."""

    smooths: Smooths
    about: Expansion
    converged: bool
    jacobian: bool

    @property
    def _t(self) -> np.ndarray:
        return self.smooths.coordinates(self.values)

    @property
    def decoupling(self) -> Decoupling:
        return Decoupling.at(self.smooths, self.about, self._t)

    def scored(self, mode: Mode) -> Mode:
        volume = self.about.evidence.log_volume(self.smooths.penalties.widths(self._t))
        converged = mode.converged and self.converged
        return mode._replace(objectives=mode.objectives + volume, converged=converged)

    def _quantiles(self, shares: Float[np.ndarray, "draw sd"]) -> Float[np.ndarray, "draw sd"]:
        criterion = Criterion(self.smooths.penalties, jacobian=True)
        return criterion.quantiles(self.about.evidence, self._t, shares)

    def _standard_errors(self) -> Float[np.ndarray, " sd"]:
        lower, upper = self._quantiles(np.tile(ndtr([[-1], [1]]), len(self._t)))
        return (upper - lower) / 2

    def joined(self, gaussian: Gaussian) -> Gaussian:
        held = self.smooths.held(self._t)
        center, free, sds = held.whole(gaussian.center), held.free, held.sds
        factor, flat = np.zeros((len(center),) * 2), np.zeros((len(gaussian.flat), len(center)))
        factor[np.ix_(free, free)], flat[:, free] = gaussian.factor, gaussian.flat
        factor[sds, sds] = self._standard_errors() if self.jacobian else 0
        return super().joined(Gaussian(center, factor, flat))

    def log_volume(self, gaussian: Gaussian) -> float:
        return gaussian.log_volume + float(np.log(self._standard_errors()).sum())

    def with_held_varying(self, z: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        z = z.copy()
        z[:, self.smooths.sds] = self._quantiles(rng.random((len(z), len(self._t))))
        return self.decoupling.positions(z)


def reduced(
    problem: Problem, values: Values, *, jacobian: bool, gain: float | None, bar: Bar | None = None
) -> Reduced:
    """What to climb from ``values``. The smooths' sds are learnt to ``gain``, or kept if None."""
    marginal = marginal_of(problem)
    if (smooths := smooths_of(problem, marginal)) is None:
        free = marginal.shared if marginal else np.arange(problem.target.size)
        return Reduced(marginal or problem.target, free, values, marginal)
    if gain is None:
        about, converged = smooths.expand(values, jacobian), True
    else:
        values, about, converged = smooths.learn(values, jacobian=jacobian, gain=gain, bar=bar)
    held = smooths.held(smooths.coordinates(values))
    return _Smoothed(held, smooths.free, values, marginal, smooths, about, converged, jacobian)


def degrees_of_freedom(problem: Problem, values: Values) -> Values:
    """For each sd of a smooth, the effective number of the coefficients that it penalises."""
    if not smoothnesses(problem.parameters):
        return {}
    smooths = smooths_of(problem, marginal_of(problem))
    assert smooths is not None
    evidence = smooths.expand(values, False).evidence
    shares = evidence.degrees_of_freedom(smooths.penalties.widths(smooths.coordinates(values)))
    ends = np.cumsum([len(p.owners) for p in smooths.named.values()])
    return {
        name: np.bincount(p.owners, own, p.fixed.size).reshape(p.shape)
        for (name, p), own in zip(smooths.named.items(), np.split(shares, ends[:-1]), strict=True)
    }


def effective_count(problem: Problem, values: Values) -> float | None:
    """The number of parameters that AIC and BIC charge for the smooths, if there are any.

    It is their `degrees_of_freedom`, and up to 1 more for each sd that has let a curve bend.
    """
    each = degrees_of_freedom(problem, values)
    learnt = (df.ravel()[problem.parameters[name].index] for name, df in each.items())
    total = sum(df.sum() for df in each.values()) + sum(np.minimum(df, 1).sum() for df in learnt)
    return float(total) if each else None
