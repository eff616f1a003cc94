"""Pareto-smoothed importance sampling (Vehtari et al., 2024), for many sets of weights at once.

It gives ArviZ's numbers, whose loop over the sets would be most of a large cross-validation.
"""

import numpy as np
from jaxtyping import Float

from ppl_models.core.errors import DataError

type Tails = Float[np.ndarray, "set tail"]


def _fit(excesses: Tails) -> tuple[Float[np.ndarray, "set 1"], Float[np.ndarray, "set 1"]]:
    """The shape and scale of sorted excesses, by Zhang and Stephens's (2009) posterior mean."""
    size = excesses.shape[1]
    points = 30 + int(size**0.5)
    quartile = excesses[:, int(size / 4 - 0.5), None]
    grid = 1 / excesses[:, -1:] + (1 - np.sqrt(points / (np.arange(points) + 0.5))) / (3 * quartile)
    shapes = np.log1p(-grid[..., None] * excesses[:, None]).mean(-1)
    heights = size * (np.log(-grid / shapes) - shapes)
    heights = np.exp(heights - heights.max(1, keepdims=True))
    rate = (grid * heights).sum(1, keepdims=True) / heights.sum(1, keepdims=True)
    shape = np.log1p(-rate * excesses).mean(1, keepdims=True)
    # A prior worth ten draws pulls the shape towards a half.
    shrunk = (size * shape + 5) / (size + 10)
    shrunk[np.isnan(shrunk)] = np.inf
    return np.where(quartile > excesses[:, :1], shrunk, np.nan), -shape / rate


def smooth(
    log_weights: Float[np.ndarray, "set draw"], r_eff: float = 1.0
) -> tuple[Float[np.ndarray, " set"], Float[np.ndarray, " set"]]:
    """Per set: the log of the smoothed estimate of the mean reciprocal weight, and Pareto k.

    With the weights 1 / p(unit | draw), the first is the unit's leave-one-out log density. k is NaN
    where the largest weights are too much alike to fit.
    """
    n_draws = log_weights.shape[1]
    size = int(3 * (n_draws / r_eff) ** 0.5) if n_draws * r_eff > 225 else n_draws // 5
    if size < 5:
        raise DataError(f"Importance sampling needs at least 25 draws, not {n_draws}.")
    with np.errstate(all="ignore"):
        top = log_weights.max(1, keepdims=True)
        weights = np.exp(log_weights - top)
        weights.partition(n_draws - size - 1, 1)
        body, tail = weights[:, :-size], np.sort(weights[:, -size:], 1)
        k, scale = _fit(tail - body[:, -1:])
        levels = -np.log1p(-(np.arange(size) + 0.5) / size)
        fitted = np.minimum(body[:, -1:] + scale * np.expm1(k * levels) / k, 1)
        fitted = np.where(np.isfinite(fitted), fitted, tail)
        count = body.shape[1] + np.where(tail > 0, fitted / tail, 1).sum(1)
        estimate = np.log(count / (body.sum(1) + fitted.sum(1))) - top[:, 0]
    return np.where(top[:, 0] == np.inf, -np.inf, estimate), k[:, 0]
