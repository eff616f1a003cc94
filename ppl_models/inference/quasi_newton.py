"""L-BFGS on a program's log density, preconditioned and checked by its curvature."""

from typing import NamedTuple

import numpy as np

from ppl_models.core.parameters import Values
from ppl_models.execution.blas import one_blas_thread
from ppl_models.execution.checkpoints import NOWHERE, Checkpoint
from ppl_models.execution.progress import Bar
from ppl_models.execution.workers import check_stop
from ppl_models.inference.curvature import Gaussian, gaussian_at
from ppl_models.inference.protocol import Mode
from ppl_models.inference.target import Objective, Point

# Iterations after which the curvature is measured again.
_RESTART = 200


class Endpoint(NamedTuple):
    """``gaussian`` is centred where the climb ended; ``path`` starts before its first iteration."""

    gaussian: Gaussian
    path: list[Point]
    converged: bool

    def as_mode(self, target: Objective) -> Mode:
        objectives, log_likelihoods = np.array([point[:2] for point in self.path]).T
        return Mode(
            target.constrain(self.gaussian.center), objectives, log_likelihoods, self.converged
        )


def _lbfgs(
    target: Objective,
    preconditioner: Gaussian,
    path: list[Point],
    jacobian: float,
    max_iter: int,
    gain: float,
    bar: Bar | None,
) -> np.ndarray:
    """Run L-BFGS from the preconditioner's centre. Appends to ``path``, and returns the end."""
    from scipy.optimize import minimize

    first, end, length = path[-1].value, preconditioner.center, len(path)
    latest = (end, path[-1])

    def loss(w: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal latest
        check_stop()
        z = preconditioner.position(w)
        point = target.evaluate(z, jacobian=jacobian)
        latest = z, point
        # The line search can step back from a large number, but not from infinity.
        return min(first - point.value, 1e3 + 10 * abs(first)), -preconditioner.pull_back(
            point.gradient
        )

    def record(_: np.ndarray) -> None:
        nonlocal end
        if latest[1].value >= path[-1].value:
            end = latest[0]
        path.append(max(latest[1], path[-1], key=lambda point: point.value))
        if bar is not None:
            bar.update()

    options = {"maxiter": max_iter, "maxcor": 30, "ftol": 0, "gtol": np.sqrt(gain / len(end))}
    with one_blas_thread():
        minimize(
            loss, np.zeros(len(end)), jac=True, method="L-BFGS-B", callback=record, options=options
        )
    if len(path) == length:
        path.append(path[-1])
    return end


def climb(
    target: Objective,
    z: np.ndarray,
    *,
    jacobian: float,
    gain: float,
    max_iter: int,
    bar: Bar | None = None,
    checkpoint: Checkpoint = NOWHERE,
) -> Endpoint:
    """Climb until a Newton step promises less than ``gain``; with 0, for ``max_iter`` steps."""
    place, stalled = checkpoint.within(z, jacobian, gain, max_iter), False
    if saved := place.get():
        gaussian, path, stalled = (
            Gaussian(*saved[0]),
            [Point(*point) for point in saved[1]],
            saved[2],
        )
    else:
        path = [target.evaluate(z, jacobian=jacobian)]
        gaussian = gaussian_at(target, z, jacobian=jacobian)
    while True:
        place.put((gaussian, list(path), stalled))
        value, _, gradient = path[-1]
        # Where a probability has run to 0, its slope and its curvature are both rounding error.
        is_real = np.abs(gradient) * np.maximum(np.abs(gaussian.center), 1) > 1e-14 * abs(value)
        promised = (gaussian.pull_back(gradient * is_real) ** 2).sum() / 2
        # A climb that rounding error stops is converged if little was left to gain.
        converged = gain > 0 and bool(promised < gain or (stalled and promised < 1e-3))
        if converged or len(path) > max_iter or (stalled and gain > 0):
            return Endpoint(gaussian, path, converged)
        before, most = path[-1].value, min(_RESTART, max_iter + 1 - len(path))
        z = _lbfgs(target, gaussian, path, jacobian, most, gain / 10, bar)
        stalled = path[-1].value <= before
        gaussian = (
            gaussian._replace(center=z) if stalled else gaussian_at(target, z, jacobian=jacobian)
        )


def climb_preconditioned(
    target: Objective,
    preconditioner: Gaussian,
    *,
    gain: float,
    max_iter: int,
    bar: Bar | None,
    jacobian: bool = False,
) -> Endpoint:
    """Climb from the centre of a given Gaussian, without measuring any curvature."""
    path = [target.evaluate(preconditioner.center, jacobian=jacobian)]
    z = _lbfgs(target, preconditioner, path, jacobian, max_iter, gain, bar)
    return Endpoint(preconditioner._replace(center=z), path, len(path) <= max_iter)


def approach(
    target: Objective, z: np.ndarray, max_iter: int, bar: Bar | None = None
) -> tuple[np.ndarray, list[Point]]:
    """Climb without preconditioning, as suits a point far from a mode. Returns its end and path."""
    path = [target.evaluate(z, jacobian=True)]
    if np.isfinite(path[0].value):
        z = _lbfgs(target, Gaussian.unit(z), path, True, max_iter, 1e-6, bar)
    return z, path


def explore(target: Objective, start: Values, max_iter: int, bar: Bar | None) -> Mode:
    """Climb from a start that may be far from any mode."""
    z, path = approach(target, target.unconstrain(start), min(_RESTART, max_iter), bar)
    if not np.isfinite(path[0].value):
        return Endpoint(Gaussian.unit(z), path, False).as_mode(target)
    end = climb(target, z, jacobian=True, gain=1e-6, max_iter=max_iter, bar=bar)
    return end._replace(path=path + end.path[1:]).as_mode(target)
