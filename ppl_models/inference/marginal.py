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


class _Inner(NamedTuple):
    """The effects at their mode; ``roots @ roots.T`` is each group's inverse curvature."""

    z: Float[np.ndarray, " size"]
    point: Point
    roots: Float[np.ndarray, "group effect effect"]

    @property
    def log_volume(self) -> float:
        return float(
            np.linalg.slogdet(self.roots)[1].sum() + self.roots[..., 0].size * np.log(2 * np.pi) / 2
        )


class Marginal:
    """A target over the shared coordinates. ``local`` holds standard normal effects' positions.

    Each evaluation starts from the last one's effects, so it must not be called concurrently.
    """

    scales = None
    is_serial: ClassVar[bool] = True

    def __init__(self, joint: Target, local: Int[np.ndarray, "group effect"]) -> None:
        self._joint, self._local, self.widest = joint, local, joint.widest
        self._shared = np.setdiff1d(np.arange(joint.size), local)
        self._effects = np.zeros(local.shape)
        self._roots = np.tile(np.eye(local.shape[1]), (len(local), 1, 1))

    def unconstrain(self, values: Values) -> Float[np.ndarray, " shared"]:
        z = self._joint.unconstrain(values)
        self._effects = z[self._local]
        return z[self._shared]

    def constrain(self, shared: Float[np.ndarray, " shared"]) -> Values:
        return self._joint.constrain(self._solve(shared, False).z)

    def _at(self, z: np.ndarray, move: np.ndarray | float, jacobian: float) -> Point:
        check_stop()
        moved = z.copy()
        moved[self._local] += move
        return self._joint.evaluate(moved, jacobian=jacobian)

    def _measure(self, z: np.ndarray, jacobian: float) -> np.ndarray:
        def column(move: np.ndarray) -> np.ndarray:
            return (self._at(z, -move, jacobian).gradient - self._at(z, move, jacobian).gradient)[
                self._local
            ] / 2e-4

        curvature = np.stack([column(1e-4 * unit) for unit in np.eye(self._local.shape[1])], 1)
        sizes, axes = np.linalg.eigh((curvature + curvature.mT) / 2)
        return axes / np.sqrt(np.maximum(np.abs(sizes), _LEAST_CURVATURE))[:, None] @ axes.mT

    def _solve(self, shared: np.ndarray, jacobian: float) -> _Inner:
        """Newton's method, measuring the curvature again only when the old one converges slowly."""
        z = np.zeros(self._joint.size)
        z[self._shared], z[self._local] = shared, self._effects
        point, roots, before = self._at(z, 0, jacobian), self._roots, np.inf
        for _ in range(_NEWTON_STEPS):
            whitened = np.einsum("gij,gi->gj", roots, point.gradient[self._local])
            length = np.abs(whitened).max()
            if length < 1e-9:
                break
            if length > 0.3 * before:
                roots, before = self._measure(z, jacobian), np.inf
                continue
            move, before = np.einsum("gij,gj->gi", roots, whitened), length
            move /= np.maximum(1, np.abs(move).max(1, keepdims=True))
            while (trial := self._at(z, move, jacobian)).value < point.value - 1e-11 * abs(
                point.value
            ):
                move /= 2
            z[self._local] += move
            point = trial
        if np.isfinite(point.value):
            self._effects, self._roots = z[self._local], self._measure(z, jacobian)
        return _Inner(z, point, self._roots)

    def _integrated(self, inner: _Inner) -> float:
        effects = inner.z[self._local]
        return (
            inner.point.log_likelihood
            - ((effects**2).sum() + effects.size * np.log(2 * np.pi)) / 2
            + inner.log_volume
        )

    def log_likelihood(self, shared: Float[np.ndarray, " shared"]) -> float:
        return self._integrated(self._solve(shared, False))

    def evaluate(self, shared: Float[np.ndarray, " shared"], *, jacobian: float) -> Point:
        inner = self._solve(shared, jacobian)
        z, point, roots = inner
        if not np.isfinite(point.value):
            return point._replace(gradient=np.zeros_like(shared))

        def pair(move: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return self._at(z, move, jacobian).gradient, self._at(z, -move, jacobian).gradient

        # The gradient of the log volume is half the gradient's second derivative along each root.
        step = 0.01
        pairs = np.array([pair(step * root) for root in np.moveaxis(roots, -1, 0)])
        volume = (pairs - point.gradient).sum((0, 1)) / (2 * step**2)
        # The mode moves with the shared parameters, and the volume with it.
        ahead, behind = pair(step * (roots @ roots.mT @ volume[self._local][..., None])[..., 0])
        gradient = point.gradient + volume + (ahead - behind) / (2 * step)
        return Point(
            point.value + inner.log_volume, self._integrated(inner), gradient[self._shared]
        )

    def joined(self, shared: Gaussian) -> Gaussian:
        """The Gaussian over everything: ``shared``, and the effects about their moving modes."""
        z, _, roots = self._solve(shared.center, True)
        size, local = len(z), self._local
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
