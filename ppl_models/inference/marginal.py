"""Integrate random effects out of a target by Laplace's method.

Maximising over effects and their sd together drives the sd to a boundary. The marginal density has
no such fault. Groups are independent given the shared parameters, so one gradient, moved the same
way in every group, gives a column of every group's Hessian; the higher derivatives that the
marginal's own gradient needs come from differences in the same way.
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
# Below this curvature a mode is about to merge with another, and Laplace's volume grows without
# bound, which would draw the climb there. So the log of the curvature levels off.
_FLAT = 0.5


def _log_curvature(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The logarithm, levelling off smoothly from `_FLAT` to zero; and its derivative."""
    low, high = np.minimum(sizes / _FLAT, 1), np.maximum(sizes, _FLAT)
    return np.log(high) + (low**2 - 1) / 2, low / high


class _Curvature(NamedTuple):
    """The eigenvalues and eigenvectors of each group's curvature."""

    sizes: Float[np.ndarray, "group effect"]
    axes: Float[np.ndarray, "group effect effect"]

    def _scaled(self, lengths: np.ndarray) -> Float[np.ndarray, "group effect effect"]:
        return self.axes * lengths[:, None] @ self.axes.mT

    @property
    def roots(self) -> Float[np.ndarray, "group effect effect"]:
        """``roots @ roots.T`` is each group's inverse curvature."""
        return self._scaled(np.maximum(self.sizes, _LEAST_CURVATURE) ** -0.5)

    @property
    def volume_roots(self) -> Float[np.ndarray, "group effect effect"]:
        """`roots`, shortened along the axes on which `log_volumes` levels off."""
        return self._scaled(np.sqrt(_log_curvature(self.sizes)[1]))

    @property
    def log_volumes(self) -> Float[np.ndarray, " group"]:
        return (np.log(2 * np.pi) - _log_curvature(self.sizes)[0]).sum(1) / 2


class _Inner(NamedTuple):
    """The effects at their mode."""

    z: Float[np.ndarray, " size"]
    point: Point
    curvature: _Curvature

    @property
    def log_volume(self) -> float:
        return float(self.curvature.log_volumes.sum())


class Marginal:
    """A target over the shared coordinates. ``local`` holds standard normal effects' positions.

    A group's effects may have several modes. Each evaluation starts from the effects at the highest
    point so far, so that a rejected step leaves no trace, and calls must not overlap.
    """

    scales = None
    is_serial: ClassVar[bool] = True
    # How close to their modes the effects are brought, in sds.
    _tol: ClassVar[float] = 1e-9

    def __init__(self, joint: Target, local: Int[np.ndarray, "group effect"]) -> None:
        self._joint, self._local, self.widest = joint, local, joint.widest
        self._shared = np.setdiff1d(np.arange(joint.size), local)
        self._effects = np.zeros(local.shape)
        self._roots = np.tile(np.eye(local.shape[1]), (len(local), 1, 1))
        self._highest = {False: -np.inf, True: -np.inf}

    def unconstrain(self, values: Values) -> Float[np.ndarray, " shared"]:
        z = self._joint.unconstrain(values)
        self._effects, self._highest = z[self._local], dict.fromkeys(self._highest, -np.inf)
        return z[self._shared]

    def constrain(self, shared: Float[np.ndarray, " shared"]) -> Values:
        return self._joint.constrain(self._solve(shared, False).z)

    def _at(self, z: np.ndarray, move: np.ndarray | float, jacobian: bool) -> Point:
        check_stop()
        moved = z.copy()
        moved[self._local] += move
        return self._joint.evaluate(moved, jacobian=jacobian)

    def _measure(self, z: np.ndarray, jacobian: bool) -> _Curvature:
        def column(move: np.ndarray) -> np.ndarray:
            return (self._at(z, -move, jacobian).gradient - self._at(z, move, jacobian).gradient)[
                self._local
            ] / 2e-4

        curvature = np.stack([column(1e-4 * unit) for unit in np.eye(self._local.shape[1])], 1)
        sizes, axes = np.linalg.eigh((curvature + curvature.mT) / 2)
        return _Curvature(np.abs(sizes), axes)

    def _solve(self, shared: np.ndarray, jacobian: bool) -> _Inner:
        inner = self._newton(shared, self._effects, jacobian, self._tol)
        if (value := inner.point.value + inner.log_volume) > self._highest[jacobian]:
            self._effects, self._roots = inner.z[self._local], inner.curvature.roots
            self._highest[jacobian] = value
        return inner

    def _newton(self, shared: np.ndarray, start: np.ndarray, jacobian: bool, tol: float) -> _Inner:
        """Newton's method, measuring the curvature again only when the old one converges slowly."""
        z = np.zeros(self._joint.size)
        z[self._shared], z[self._local] = shared, start
        point, roots, before = self._at(z, 0, jacobian), self._roots, np.inf
        for _ in range(_NEWTON_STEPS):
            whitened = np.einsum("gij,gi->gj", roots, point.gradient[self._local])
            length = np.abs(whitened).max()
            if length < tol:
                break
            if length > 0.3 * before:
                roots, before = self._measure(z, jacobian).roots, np.inf
                continue
            move, before = np.einsum("gij,gj->gi", roots, whitened), length
            move /= np.maximum(1, np.abs(move).max(1, keepdims=True))
            while (trial := self._at(z, move, jacobian)).value < point.value - 1e-11 * abs(
                point.value
            ):
                move /= 2
            z[self._local] += move
            point = trial
        return _Inner(z, point, self._measure(z, jacobian))

    def _integrated(self, inner: _Inner) -> float:
        effects = inner.z[self._local]
        return (
            inner.point.log_likelihood
            - ((effects**2).sum() + effects.size * np.log(2 * np.pi)) / 2
            + inner.log_volume
        )

    def log_likelihood(self, shared: Float[np.ndarray, " shared"]) -> float:
        return self._integrated(self._solve(shared, False))

    def evaluate(self, shared: Float[np.ndarray, " shared"], *, jacobian: bool) -> Point:
        return self._evaluate(self._solve(shared, jacobian), jacobian)[0]

    def _evaluate(self, inner: _Inner, jacobian: bool) -> tuple[Point, np.ndarray]:
        """The point, and the gradient of each group's log volume per sd of its effects."""
        z, point, roots = inner.z, inner.point, inner.curvature.roots
        if not np.isfinite(point.value):
            return point._replace(gradient=np.zeros(len(self._shared))), np.zeros(self._local.shape)

        def pair(move: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return self._at(z, move, jacobian).gradient, self._at(z, -move, jacobian).gradient

        # The gradient of the log volume is half the gradient's second derivative along each root.
        step, axes = 0.01, np.moveaxis(inner.curvature.volume_roots, -1, 0)
        pairs = np.array([pair(step * root) for root in axes])
        volume = (pairs - point.gradient).sum((0, 1)) / (2 * step**2)
        # The mode moves with the shared parameters, and the volume with it.
        skew = np.einsum("gij,gi->gj", roots, volume[self._local])
        ahead, behind = pair(step * np.einsum("gij,gj->gi", roots, skew))
        gradient = point.gradient + volume + (ahead - behind) / (2 * step)
        value = point.value + inner.log_volume
        return Point(value, self._integrated(inner), gradient[self._shared]), skew

    def joined(self, shared: Gaussian) -> Gaussian:
        """The Gaussian over everything: ``shared``, and the effects about their moving modes."""
        z, _, curvature = self._solve(shared.center, True)
        size, local, roots = len(z), self._local, curvature.roots
        columns = np.zeros((size, len(self._shared)))
        columns[self._shared] = shared.factor
        for column in columns.T:
            up, down = (
                self._joint.evaluate(z + sign * 0.01 * column, jacobian=True).gradient[local]
                for sign in (1, -1)
            )
            column[local] = (roots @ roots.mT @ (up - down)[..., None])[..., 0] / 0.02
        flat = np.zeros((len(shared.flat), size))
        flat[:, self._shared] = shared.flat
        if size > DENSE_LIMIT:
            variances = (columns**2).sum(1)
            variances[local] += (roots**2).sum(-1)
            return Gaussian(z, np.sqrt(variances), flat)
        factor = np.zeros((size, size))
        factor[:, self._shared], factor[local[:, :, None], local[:, None]] = columns, roots
        return Gaussian(z, factor, flat)


def marginal_of(problem: Problem) -> Marginal | None:
    """The problem's `Marginal`, or None if it has no random effects."""
    positions = problem.effect_positions
    return None if positions is None else Marginal(problem.target, positions)
