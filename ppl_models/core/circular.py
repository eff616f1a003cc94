"""Statistics of angles in radians, for which values a whole turn apart are the same."""

from typing import NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

from ppl_models.core.arrays import namespace

TURN = 2 * np.pi


def whole_turns[Radians: (np.ndarray, Array)](angle: Radians, middle: ArrayLike = 0.0) -> Radians:
    """The multiple of a turn by which `wrap` lowers ``angle``."""
    xp = namespace(angle, middle)
    return TURN * xp.floor(xp.subtract(angle, middle) / TURN + 0.5)


def wrap[Radians: (np.ndarray, Array)](angle: Radians, middle: ArrayLike = 0.0) -> Radians:
    """The same direction, within half a turn of ``middle``: by default in [-pi, pi)."""
    return angle - whole_turns(angle, middle)


def mean(
    angles: ArrayLike, axis: int | tuple[int, ...] = 0, weights: ArrayLike | None = None
) -> np.ndarray:
    """The direction of the sum of the unit vectors, between -pi and pi.

    ``weights`` broadcast against ``angles``, and need not sum to 1.
    """
    angles, weights = np.asarray(angles), np.asarray(1.0 if weights is None else weights)
    return np.arctan2((weights * np.sin(angles)).sum(axis), (weights * np.cos(angles)).sum(axis))


def interval(
    draws: ArrayLike, prob: float, axis: int = 0, middle: ArrayLike | None = None
) -> Float[np.ndarray, "2 ..."]:
    """The lower and upper ends of the arc that holds the central ``prob`` of the draws.

    The tails are measured from the direction opposite ``middle``, which by default is the draws'
    `mean`. The ends are within half a turn of ``middle`` and in order, so one may lie beyond pi.
    """
    draws = np.moveaxis(np.asarray(draws), axis, 0)
    unwrapped = wrap(draws, mean(draws) if middle is None else middle)
    return np.quantile(unwrapped, [(1 - prob) / 2, (1 + prob) / 2], 0)


class Angles(NamedTuple):
    """The ``entries`` of a parameter that are angles. Methods leave its other entries alone.

    Estimates are reported within half a turn of ``middle``. ``periodic`` holds the positions, among
    the parameter's free coordinates, of those in which the posterior repeats every turn.

    Coefficients ``[..., term]`` have ``covariate_means``. Their first term is then summarised where
    the covariates are at those means, since far from the data its direction may be unknown.
    """

    entries: Bool[np.ndarray, "*shape"]
    periodic: np.ndarray
    middle: Float[np.ndarray, "..."] | float = 0.0
    covariate_means: Float[np.ndarray, " term"] | None = None

    def directions(self, value: np.ndarray) -> np.ndarray:
        """``value``, with any intercept taken at the covariates' means."""
        if self.covariate_means is None:
            return value
        is_first = np.arange(len(self.covariate_means)) == 0
        return value + is_first * (value @ self.covariate_means)[..., None]

    def reported(self, value: np.ndarray) -> np.ndarray:
        """``value`` on the turn on which estimates are reported."""
        return value - self.entries * whole_turns(value, self.middle)

    def near(self, value: np.ndarray, pivot: np.ndarray) -> np.ndarray:
        """``value``, moved by whole turns to be as close to ``pivot`` as it can."""
        return value - self.entries * whole_turns(self.directions(value), self.directions(pivot))

    def mean(self, draws: Float[np.ndarray, "draw *shape"]) -> Float[np.ndarray, "*shape"]:
        """The circular mean of the angles, on the turn nearest their plain mean."""
        directions = self.directions(draws)
        correction = wrap(mean(directions) - directions.mean(0))
        return draws[0] + (draws - draws[0]).mean(0) + self.entries * correction
