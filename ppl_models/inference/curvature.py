"""The Gaussian that matches a log density's curvature at a point."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ppl_models.execution.workers import check_stop, in_parallel
from ppl_models.inference.target import Objective

# Above this many parameters no dense matrix is formed.
DENSE_LIMIT = 1500


class Gaussian(NamedTuple):
    """``center + factor @ w`` for standard normal ``w``; a 1-D factor is a diagonal.

    ``flat`` holds the directions in which the density has no usable curvature. The factor is given
    a modest width along them, so that it can still precondition a search.
    """

    center: Float[np.ndarray, " size"]
    factor: Float[np.ndarray, "size ..."]
    flat: Float[np.ndarray, "direction size"]

    @classmethod
    def unit(cls, center: np.ndarray) -> "Gaussian":
        """A stand-in of the right form, where the curvature is unknown."""
        size = len(center)
        return cls(
            center, np.eye(size) if size <= DENSE_LIMIT else np.ones(size), np.zeros((0, size))
        )

    @property
    def is_dense(self) -> bool:
        return self.factor.ndim == 2

    @property
    def usable(self) -> bool:
        return self.is_dense and not len(self.flat)

    @property
    def log_volume(self) -> float:
        return float(
            np.linalg.slogdet(self.factor)[1] if self.is_dense else np.log(self.factor).sum()
        )

    def position(self, w: Float[np.ndarray, "*draw size"]) -> Float[np.ndarray, "*draw size"]:
        return self.center + (w @ self.factor.T if self.is_dense else w * self.factor)

    def whiten(self, z: Float[np.ndarray, " size"]) -> Float[np.ndarray, " size"]:
        return (
            np.linalg.solve(self.factor, z - self.center)
            if self.is_dense
            else (z - self.center) / self.factor
        )

    def pull_back(
        self, gradient: Float[np.ndarray, "*draw size"]
    ) -> Float[np.ndarray, "*draw size"]:
        """A gradient with respect to the position, as one with respect to ``w``."""
        return gradient @ self.factor if self.is_dense else gradient * self.factor


def information(
    target: Objective, z: np.ndarray, *, jacobian: float
) -> Float[np.ndarray, "size size"]:
    """Minus the Hessian, by central differences of the exact gradient.

    That reuses the compiled gradient, where a second derivative would double the compile time. Each
    step is adjusted to about a hundredth of its coordinate's sd, whatever its units.
    """

    def column(i: int) -> np.ndarray:
        check_stop()
        step = 1e-4
        for _ in range(4):
            up, down = z.copy(), z.copy()
            up[i], down[i] = max(z[i] + step, np.nextafter(z[i], np.inf)), z[i] - step
            above, below = (target.evaluate(point, jacobian=jacobian) for point in (up, down))
            result = (below.gradient - above.gradient) / (up[i] - down[i])
            in_sds = (
                step * np.sqrt(np.abs(result[i])) if np.isfinite(above.value + below.value) else 100
            )
            if in_sds < 0.3 and (in_sds > 1e-6 or step * 100 > target.widest / 100):
                break
            step *= min(0.01 / max(in_sds, 1e-300), 100)
        return result

    each = map if target.is_serial else in_parallel
    matrix = np.stack(list(each(column, range(len(z)))))
    return (matrix + matrix.T) / 2


def gaussian_at(target: Objective, z: np.ndarray, *, jacobian: float) -> Gaussian:
    """The Gaussian centred at ``z`` with the target's curvature there."""
    if target.scales is not None:
        return Gaussian(z, target.scales(z), np.zeros((0, len(z))))
    if len(z) > DENSE_LIMIT:
        return Gaussian.unit(z)
    return gaussian_of(information(target, z, jacobian=jacobian), z, target.widest)


def gaussian_of(matrix: Float[np.ndarray, "size size"], z: np.ndarray, widest: float) -> Gaussian:
    """The Gaussian centred at ``z`` with this `information`. ``widest`` is as in `Target`."""
    diagonal = np.abs(np.diag(matrix))
    scale = 1 / np.sqrt(np.where(diagonal > 0, np.maximum(diagonal, widest**-2.0), 1))
    sizes, axes = np.linalg.eigh(matrix * scale * scale[:, None])
    directions = scale[:, None] * axes
    reach = np.linalg.norm(directions, axis=0)
    flat = (sizes < 1e-9) | (sizes * widest**2 < reach**2 if np.isfinite(widest) else False)
    modest = np.maximum(np.abs(sizes), (reach / 3) ** 2 if np.isfinite(widest) else 1e-2)
    # The symmetric root keeps each whitened coordinate close to one parameter.
    factor = directions / np.sqrt(np.where(flat, modest, sizes)) @ axes.T
    return Gaussian(z, factor, (directions / reach).T[flat])
