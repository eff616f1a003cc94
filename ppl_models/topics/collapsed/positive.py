"""Updates of positive parameters (alpha, beta, sigma) under any prior that a user may give them."""

from typing import NamedTuple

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


class PositiveMode(NamedTuple):
    """The best value of each entry, the sd of its coordinate there, and its log prior."""

    value: np.ndarray
    sd: np.ndarray
    log_prior: float


class PositiveUpdate:
    """Maximises ``power log x - rate x^exponent + log prior(x)``, entry by entry.

    The prior is tabulated once along the parameter's own coordinate, and a parabola through the
    best three points finishes the search.
    """

    def __init__(self, parameter: Elementwise, exponent: int) -> None:
        self._parameter = parameter
        values = parameter.from_grid(np.multiply.outer(_GRID, np.ones(parameter.movable.shape)))
        log_prior = np.zeros_like(values)
        if parameter.size and not parameter.is_flat:
            log_prior = np.where(parameter.varies, _log_prior(None, parameter, values), 0)
        self._logs, self._powers, self._log_prior = (
            part.reshape(len(_GRID), -1) for part in (np.log(values), values**exponent, log_prior)
        )

    def best(self, power: np.ndarray | float, rate: np.ndarray | float) -> PositiveMode:
        p = self._parameter
        if not p.size:
            return PositiveMode(p.fixed, np.zeros(p.shape), 0.0)
        scores = power * self._logs - rate * self._powers + self._log_prior
        middle = scores.argmax(0).clip(1, len(_GRID) - 2)
        around = middle + np.arange(-1, 2)[:, None]
        below, at, above = np.take_along_axis(scores, around, 0)
        bend = np.maximum(2 * at - below - above, _STEP**2 / 9)
        offset = ((above - below) / (2 * bend)).clip(-1, 1)
        below, at, above = np.take_along_axis(self._log_prior, around, 0)
        log_prior = at + offset * (above - below + offset * (above + below - 2 * at)) / 2
        return PositiveMode(
            p.from_grid((_GRID[middle] + offset * _STEP).reshape(p.movable.shape)),
            (_STEP / np.sqrt(bend)).reshape(p.shape),
            float(log_prior.sum()),
        )

    def sample(
        self, mode: PositiveMode, lead: tuple[int, ...], rng: np.random.Generator
    ) -> np.ndarray:
        p = self._parameter
        noise = rng.standard_normal(lead + p.movable.shape) * mode.sd.reshape(p.movable.shape)
        return p.from_grid(p.to_grid(mode.value) + noise)
