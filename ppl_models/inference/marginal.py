"""Integrate random effects out of a target by Laplace's method.

Maximising over effects and their sd together drives the sd to a boundary. The marginal density has
no such fault. Groups are independent given the shared parameters, so moving one effect in every
group at once, and differencing the gradient, gives a column of every group's Hessian. The higher
derivatives that the marginal's own gradient needs come from differences in the same way.

Where a group's mode is about to merge with another, its curvature tends to zero and Laplace's
volume grows without bound, which would draw a climb to that very place. So once a group's mode is
that skewed, its volume may rise no further. It may still fall, as it must when the sds grow.
"""

from typing import ClassVar, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from ppl_models.core.parameters import Values
from ppl_models.execution.workers import check_stop
from ppl_models.inference.curvature import DENSE_LIMIT, Gaussian
from ppl_models.inference.protocol import Problem
from ppl_models.inference.target import Point, Target

_NEWTON_STEPS = 50
# The effects have a standard normal prior, so a curvature far below 1 is not at a mode.
_LEAST_CURVATURE = 0.05
# Laplace's method has failed for a group whose log volume changes by this much per sd.
_MOST_SKEW = 1.0
# A log volume counts as its cap until it is _SLACK lower, and so clear of where the method fails.
# It then begins to fall, smoothly over about _BEND more.
_SLACK, _BEND = 0.5, 0.3


class _Inner(NamedTuple):
    """The effects at their mode; ``roots @ roots.T`` is each group's inverse curvature."""

    z: Float[np.ndarray, " size"]
    point: Point
    roots: Float[np.ndarray, "group effect effect"]

    @property
    def log_volumes(self) -> Float[np.ndarray, " group"]:
        return np.linalg.slogdet(self.roots)[1] + self.roots.shape[1] * np.log(2 * np.pi) / 2


class Marginal:
    """A target over the shared coordinates. ``local`` holds standard normal effects' positions.

    A group's effects may have several modes. Each evaluation starts from the effects at the highest
    point since `unconstrain`, so that a rejected step leaves no trace. Calls must not overlap.
    """

    scales = None
    is_serial: ClassVar[bool] = True
    # How close to their modes the effects are brought, in sds.
    _tol: ClassVar[float] = 1e-9

    def __init__(self, joint: Target, local: Int[np.ndarray, "group effect"]) -> None:
        self._joint, self._local, self.widest = joint, local, joint.widest
        self.shared = np.setdiff1d(np.arange(joint.size), local)
        self._roots = np.tile(np.eye(local.shape[1]), (len(local), 1, 1))
        self._begin_at(np.zeros(local.shape))

    def _begin_at(self, effects: Float[np.ndarray, "group effect"]) -> None:
        self._effects, self._highest = effects, -np.inf
        # The caps on the groups' log volumes, and NaN where there is none.
        self._caps = np.full(len(effects), np.nan)

    def unconstrain(self, values: Values) -> Float[np.ndarray, " shared"]:
        z = self._joint.unconstrain(values)
        self._begin_at(z[self._local])
        return z[self.shared]

    def constrain(self, shared: Float[np.ndarray, " shared"]) -> Values:
        return self._joint.constrain(self._solve(shared, False).z)

    def _at(self, z: np.ndarray, move: np.ndarray | float, jacobian: float) -> Point:
        check_stop()
        moved = z.copy()
        moved[self._local] += move
        return self._joint.evaluate(moved, jacobian=jacobian)

    def _covariance_roots(self, z: np.ndarray, jacobian: float) -> np.ndarray:
        """Return a square root of each group's inverse curvature at ``z``."""

        def column(move: np.ndarray) -> np.ndarray:
            return (self._at(z, -move, jacobian).gradient - self._at(z, move, jacobian).gradient)[
                self._local
            ] / 2e-4

        curvature = np.stack([column(1e-4 * unit) for unit in np.eye(self._local.shape[1])], 1)
        sizes, axes = np.linalg.eigh((curvature + curvature.mT) / 2)
        return axes / np.sqrt(np.maximum(np.abs(sizes), _LEAST_CURVATURE))[:, None] @ axes.mT

    def _solve(self, shared: np.ndarray, jacobian: float) -> _Inner:
        return self._newton(shared, self._effects, jacobian, self._tol)

    def _newton(self, shared: np.ndarray, start: np.ndarray, jacobian: float, tol: float) -> _Inner:
        """Newton's method, measuring the curvature again only when the old one converges slowly."""
        z = np.zeros(self._joint.size)
        z[self.shared], z[self._local] = shared, start
        point, roots, before = self._at(z, 0, jacobian), self._roots, np.inf
        for _ in range(_NEWTON_STEPS):
            whitened = np.einsum("gij,gi->gj", roots, point.gradient[self._local])
            length = np.abs(whitened).max()
            if length < tol:
                break
            if length > 0.3 * before:
                roots, before = self._covariance_roots(z, jacobian), np.inf
                continue
            move, before = np.einsum("gij,gj->gi", roots, whitened), length
            move /= np.maximum(1, np.abs(move).max(1, keepdims=True))
            while (trial := self._at(z, move, jacobian)).value < point.value - 1e-11 * abs(
                point.value
            ):
                move /= 2
            z[self._local] += move
            point = trial
        return _Inner(
            z, point, self._covariance_roots(z, jacobian) if np.isfinite(point.value) else roots
        )

    def _integrated(self, inner: _Inner) -> float:
        effects = inner.z[self._local]
        return (
            inner.point.log_likelihood
            - ((effects**2).sum() + effects.size * np.log(2 * np.pi)) / 2
            + inner.log_volumes.sum()
        )

    def log_likelihood(self, shared: Float[np.ndarray, " shared"]) -> float:
        return self._integrated(self._solve(shared, False))

    def _capped(self, log_volumes: Float[np.ndarray, " group"]) -> tuple[np.ndarray, np.ndarray]:
        """Return the log volumes under their caps, and the slopes of that map."""
        is_free, fall = np.isnan(self._caps), np.maximum(self._caps - log_volumes - _SLACK, 0)
        bend = np.tanh(fall / _BEND)
        capped = np.where(is_free, log_volumes, self._caps - fall + _BEND * bend)
        return capped, np.where(is_free, 1, bend**2)

    def evaluate(self, shared: Float[np.ndarray, " shared"], *, jacobian: float) -> Point:
        inner = self._solve(shared, jacobian)
        z, point, roots = inner
        if not np.isfinite(point.value):
            return point._replace(gradient=np.zeros_like(shared))

        def pair(move: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return self._at(z, move, jacobian).gradient, self._at(z, -move, jacobian).gradient

        def volume_gradient() -> np.ndarray:
            """Half the gradient's second derivative along each root, as far as the caps allow."""
            free = roots * np.sqrt(self._capped(inner.log_volumes)[1])[:, None, None]
            pairs = np.array([pair(step * root) for root in np.moveaxis(free, -1, 0)])
            return (pairs - point.gradient).sum((0, 1)) / (2 * step**2)

        step = 0.01
        volume = volume_gradient()
        value = point.value + self._capped(inner.log_volumes)[0].sum()
        if value > self._highest:
            self._effects, self._roots, self._highest = z[self._local], roots, value
            skew = np.linalg.norm(np.einsum("gij,gi->gj", roots, volume[self._local]), axis=1)
            if (is_skewed := (skew > _MOST_SKEW) & np.isnan(self._caps)).any():
                self._caps = np.where(is_skewed, inner.log_volumes, self._caps)
                volume = volume_gradient()
        # The mode moves with the shared parameters, and the volume with it.
        ahead, behind = pair(step * (roots @ roots.mT @ volume[self._local][..., None])[..., 0])
        gradient = point.gradient + volume + (ahead - behind) / (2 * step)
        return Point(value, self._integrated(inner), gradient[self.shared])

    def joined(self, shared: Gaussian) -> Gaussian:
        """Extend a Gaussian over the shared coordinates to the effects, whose modes follow them."""
        z, _, roots = self._solve(shared.center, True)
        size, local = len(z), self._local
        columns = np.zeros((size, len(self.shared)))
        columns[self.shared] = shared.factor
        for column in columns.T:
            up, down = (
                self._joint.evaluate(z + sign * 0.01 * column, jacobian=True).gradient[local]
                for sign in (1, -1)
            )
            column[local] = (roots @ roots.mT @ (up - down)[..., None])[..., 0] / 0.02
        flat = np.zeros((len(shared.flat), size))
        flat[:, self.shared] = shared.flat
        if size > DENSE_LIMIT:
            variances = (columns**2).sum(1)
            variances[local] += (roots**2).sum(-1)
            return Gaussian(z, np.sqrt(variances), flat)
        factor = np.zeros((size, size))
        factor[:, self.shared], factor[local[:, :, None], local[:, None]] = columns, roots
        return Gaussian(z, factor, flat)


def marginal_of(problem: Problem) -> Marginal | None:
    """The problem's `Marginal`, or None if it has no random effects."""
    positions = problem.effect_positions
    return None if positions is None else Marginal(problem.target, positions)
