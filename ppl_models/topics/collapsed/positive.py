"""Updates of positive parameters (alpha, beta, sigma) under any prior that a user may give them."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_models.core.parameters import Elementwise
from ppl_models.execution.runtime import compiled

_GRID = np.linspace(-12, 8, 1001)
_STEP = _GRID[1] - _GRID[0]


@compiled
def _log_prior(_: None, parameter: Elementwise, values: Array) -> Array:
    assert parameter.prior is not None
    return jnp.broadcast_to(parameter.prior.log_prob(values), values.shape)


def _log_priors(parameter: Elementwise, values: np.ndarray) -> np.ndarray:
    if parameter.is_flat or not parameter.size:
        return np.zeros_like(values)
    return np.where(parameter.varies, _log_prior(None, parameter, values), 0)


def prior_slopes(parameter: Elementwise, value: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The slope of each entry's log prior, and its curvature where that is downwards."""
    step = 1e-4 * value
    below, at, above = _log_priors(parameter, value + np.outer([-1, 0, 1], step))
    slopes = np.array([(above - below) / (2 * step), (2 * at - below - above).clip(0) / step**2])
    slope, curvature = np.where(np.isfinite(slopes), slopes, 0)
    return slope, curvature


class PositiveUpdate:
    """Maximises ``power log x - rate x^exponent + log prior(x)``, entry by entry.

    The prior is tabulated once along the parameter's own coordinate, and a parabola through the
    best three points finishes the search.
    """

    def __init__(self, parameter: Elementwise, exponent: int) -> None:
        self._parameter = parameter
        values = parameter.from_grid(np.multiply.outer(_GRID, np.ones(parameter.movable.shape)))
        self._logs, self._powers, self._log_prior = (
            part.reshape(len(_GRID), -1)
            for part in (np.log(values), values**exponent, _log_priors(parameter, values))
        )

    def best(self, power: np.ndarray | float, rate: np.ndarray | float) -> np.ndarray:
        p = self._parameter
        if not p.size:
            return p.fixed
        scores = power * self._logs - rate * self._powers + self._log_prior
        middle = scores.argmax(0).clip(1, len(_GRID) - 2)
        below, at, above = np.take_along_axis(scores, middle + np.arange(-1, 2)[:, None], 0)
        curvature = np.maximum(2 * at - below - above, _STEP**2 / 9)
        offset = ((above - below) / (2 * curvature)).clip(-1, 1)
        return p.from_grid((_GRID[middle] + offset * _STEP).reshape(p.movable.shape))
