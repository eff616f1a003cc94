"""The uncertainty of a point estimate, from the shape of the objective that it maximises.

Standard errors are those of the curvature there, by the delta method: with flat priors, of the
observed information. Intervals come from draws of that Gaussian, bent by `inference.skew`.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float
from scipy.linalg import solve_triangular

from ppl_models.core.errors import DataError
from ppl_models.core.parameters import Values
from ppl_models.inference import quasi_newton, skew, turns
from ppl_models.inference.curvature import DENSE_LIMIT
from ppl_models.inference.laplace import CHAINS, DRAWS, Approximation
from ppl_models.inference.protocol import Problem
from ppl_models.inference.reduction import Reduced, reduced
from ppl_models.inference.target import Objective, Point

# The step of the delta method, in standard errors.
_SMALL = 1e-4
# A profile's skew is at most this many times its standard error: the most that a smooth
# likelihood of a positive quantity gives its logarithm. More is the noise of a kink.
_MOST_SKEW = 3.0
# Quantities with a smaller standard error then have no skew worth measuring.
_NEGLIGIBLE = 0.02
# A skew of q is that of 1 / q² events, so a quantity with more than this is at a boundary.
_BOUNDARY_SKEW = 5.0
# A scale-free logarithm or logit beyond this is within 2e-8 of its bound.
_AT_BOUND = 18.0
_CHECKED_DRAWS = 32


class _OffBoundaries:
    """A target with a pull away from the boundaries, worth about a hundredth of an observation.

    A boundary is infinitely far away in the coordinates, and has no curvature to measure. The pull
    is a Gaussian so wide that a flat direction still counts as flat. A user's program has no scale
    for that, and is pulled by a small share of its Jacobian.
    """

    def __init__(self, target: Objective) -> None:
        self._target, self.is_serial = target, target.is_serial
        self.widest, self.scales = target.widest, target.scales
        self.constrain, self.unconstrain = target.constrain, target.unconstrain

    def evaluate(self, z: np.ndarray, /, *, jacobian: float) -> Point:
        point = self._target.evaluate(z, jacobian=jacobian + 0.01 * np.isinf(self.widest))
        pull = z / (1.5 * self.widest) ** 2
        return Point(point.value - pull @ z / 2, point.log_likelihood, point.gradient - pull)


def _normal_scores(rng: np.random.Generator, size: int) -> Float[np.ndarray, "draw size"]:
    """Standard normal draws whose own mean and covariance are exact."""
    scores = rng.standard_normal((CHAINS * DRAWS, size))
    scores -= scores.mean(0)
    root = np.linalg.cholesky(scores.T @ scores / len(scores))
    return solve_triangular(root, scores.T, lower=True).T


@dataclass(frozen=True, eq=False)
class Uncertainty:
    """The shape of the objective about an estimate. Directions without curvature do not vary.

    ``target`` is the objective over the ``shared`` coordinates: all but subjects' effects and the
    sds of smooths.
    The Gaussian is ``center + scores @ axes`` over every coordinate, and ``flat`` is orthonormal.
    """

    problem: Problem
    estimate: Values
    near: Reduced
    center: Float[np.ndarray, " size"]
    axes: Float[np.ndarray, "score size"]
    flat: Float[np.ndarray, "direction size"]

    @classmethod
    def at(cls, problem: Problem, estimate: Values) -> "Uncertainty":
        """Measure the curvature of the objective at ``estimate``."""
        if (size := problem.target.size) > DENSE_LIMIT:
            raise DataError(
                f"Laplace intervals are limited to {DENSE_LIMIT} parameters, and this model has "
                f"{size}. Use method='svi' or 'nuts'; .params still holds the estimate."
            )
        inward = {name: p.inward(estimate[name]) for name, p in problem.parameters.items()}
        near = reduced(problem, estimate | inward, jacobian=False, gain=None)
        # Unless the estimate is at a boundary, this climb ends where it begins.
        start = near.target.unconstrain(near.values)
        gaussian = near.joined(
            quasi_newton.climb(
                _OffBoundaries(near.target), start, jacobian=False, gain=1e-5, max_iter=200
            ).gaussian
        )
        axes, flat = gaussian.factor.T, np.linalg.qr(gaussian.flat.T).Q.T
        return cls(problem, estimate, near, gaussian.center, axes - axes @ flat.T @ flat, flat)

    @property
    def target(self) -> Objective:
        return self.near.target

    @cached_property
    def shared(self) -> Bool[np.ndarray, " size"]:
        return np.isin(np.arange(len(self.center)), self.near.free)

    @cached_property
    def _chart(self) -> skew.Chart:
        return skew.Chart(self.problem)

    @cached_property
    def _slopes(self) -> Float[np.ndarray, "score quantity"]:
        """How each score moves each of the chart's quantities."""
        up, down = (
            self._chart.quantities(self.center + step * self.axes) for step in (_SMALL, -_SMALL)
        )
        return (up - down) / (2 * _SMALL)

    @cached_property
    def _sds(self) -> Float[np.ndarray, " quantity"]:
        return np.maximum(np.linalg.norm(self._slopes, axis=0), np.finfo(float).tiny)

    @cached_property
    def _skews(self) -> Float[np.ndarray, " quantity"]:
        """Measured along the line on which the other coordinates best follow each quantity."""
        wanted, skews = self._sds > _NEGLIGIBLE, np.zeros(len(self._sds))
        wanted[: len(self._chart.others)] &= self.shared[self._chart.others]
        steps = (self._slopes / self._sds).T[wanted] @ self.axes[:, self.shared]
        skews[wanted] = skew.skews_along(self.target, self.center[self.shared], steps)
        skews = skews.clip(-_MOST_SKEW * self._sds, _MOST_SKEW * self._sds)
        # So close to a bound the derivative is rounding error, and any likelihood is linear.
        middle = self._chart.quantities(self.center)
        is_at_bound = (np.abs(middle) > _AT_BOUND) & (self._sds > _BOUNDARY_SKEW)
        is_at_bound &= np.isfinite(self.target.widest)
        return np.where(is_at_bound, -np.sign(middle) * self._sds, skews)

    def _moved(self, offsets: skew.Quantities) -> skew.Positions:
        return self._chart.positions(self._chart.quantities(self.center) + offsets)

    def _positions(self, scores: Float[np.ndarray, "draw score"]) -> skew.Positions:
        return self._moved(self._sds * skew.bend(scores @ self._slopes / self._sds, self._skews))

    def _values(self, z: Float[np.ndarray, "draw size"]) -> Values:
        """The values at ``z``, with factors and angles turned to match the estimate's.

        Labels are left as they are: a draw far towards a boundary may only seem to have switched.
        """
        values = self.problem.target.constrain(z)
        aligned, orders = self.problem.labels.align(values, self.estimate)
        kept = (orders == np.arange(orders.shape[1])).all(1)
        values = {name: np.where(kept, aligned[name].T, own.T).T for name, own in values.items()}
        return turns.near(self.problem, values, self.estimate)

    def _delta_method(self, slopes: Float[np.ndarray, "score quantity"]) -> Values:
        ends = self._values(self._moved(_SMALL * np.vstack([slopes, -slopes])))
        return {
            name: np.linalg.norm(np.subtract(*np.split(1.0 * value, 2)), axis=0) / (2 * _SMALL)
            for name, value in ends.items()
        }

    def _standard_errors(self, draws: Values) -> Values:
        """Return the delta method's errors, or at a boundary the sds of the draws.

        The curvature says nothing there. An estimate that is running off to infinity gets NaN.
        """
        errors, is_inside = self._delta_method(self._slopes), np.abs(self._skews) < _BOUNDARY_SKEW
        inside = errors if is_inside.all() else self._delta_method(self._slopes * is_inside)
        for name, error in errors.items():
            own, estimate = 1.0 * draws[name], self.estimate[name]
            # A program's site may be a step function of its parameters, and have no slope.
            use_draws = (inside[name] < error / 2) | (error == 0)
            if use_draws.any():
                low, middle, high = np.quantile(own, [0, 0.5, 1], 0)
                runs_off = (error > 0) & ((estimate - middle) * (low + high - 2 * middle) > 0)
                spread = np.where(runs_off, np.nan, np.where(runs_off, 0, own).std(0, ddof=1))
                errors[name] = np.where(use_draws, spread, error)
        return errors

    def approximation(self, rng: np.random.Generator) -> Approximation:
        """Return the draws, the probes of flat directions, and the standard errors."""
        z = self._positions(_normal_scores(rng, len(self.center)))
        draws = self._values(self.near.with_held_varying(z, rng))
        reach = self.target.widest**0.5 if np.isfinite(self.target.widest) else 1
        probes = self.problem.target.constrain(
            self.center + np.vstack([0 * self.center, reach * self.flat])
        )
        by_chain = {
            name: value.reshape(CHAINS, DRAWS, *value.shape[1:]) for name, value in draws.items()
        }
        return Approximation(by_chain, probes, self._standard_errors(draws))

    def approximation_error(self, rng: np.random.Generator) -> float:
        """Return the median error of the approximate objective at some of its draws.

        It is divided by the root of the number of parameters, since their errors add up.
        """
        scores = rng.standard_normal((_CHECKED_DRAWS, len(self.center)))
        top, *others = (
            self.target.evaluate(z[self.shared], jacobian=False).value
            for z in (self.center, *self._positions(scores))
        )
        errors = top - np.array(others) - (scores[:, self.shared] ** 2).sum(1) / 2
        return float(np.median(np.abs(errors)) / np.sqrt(self.shared.sum()))
