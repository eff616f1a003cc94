"""Bend Gaussian draws to follow a log density that falls faster on one side than on the other.

Each quantity's profile is taken to be that of the logarithm of a Poisson mean,

    (1 + q t - exp(q t)) / q²,

where ``t`` counts standard errors from the mode and the skew ``q`` matches the third derivative.
That is exact for a rate, a variance and a rare event, and Gaussian for ``q = 0``. A normal score
``r`` goes to the point where the profile has fallen by ``r² / 2``. So the median is the mode, and
central intervals are likelihood-ratio intervals, which still make sense at a boundary.
"""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float
from scipy.special import expit

from ppl_models.core.parameters import Simplex
from ppl_models.execution.workers import check_stop, in_parallel
from ppl_models.inference.protocol import Problem
from ppl_models.inference.target import Objective

type Positions = Float[np.ndarray, "*draw size"]
type Quantities = Float[np.ndarray, "*draw quantity"]

# The step of the finite differences, in standard errors.
_STEP = 0.01
# A profile is linear on its long side. Draws go at most this many times as far as the Gaussian's.
_LONGEST = 3.0


class Chart:
    """The map from coordinates to the quantities that are bent: logits for probabilities.

    Other coordinates stay as they are. Those of a row of probabilities would not do, because each
    mixes all the row's entries.
    """

    def __init__(self, problem: Problem) -> None:
        places = problem.target.density.split(np.arange(problem.target.size))
        self._size = problem.target.size
        self._rows = [
            (p, places[name])
            for name, p in problem.parameters.items()
            if p.size and isinstance(p, Simplex)
        ]
        taken = [place for _, own in self._rows for place in own]
        self.others = np.setdiff1d(np.arange(self._size), taken).astype(int)

    def _logits(self, z: Positions) -> Iterator[Quantities]:
        for p, own in self._rows:
            shares = (p.constrain(z[..., own]) / p.remainder)[..., p.varies]
            yield np.log(shares / np.maximum(1 - shares, np.finfo(float).eps))

    def quantities(self, z: Positions) -> Quantities:
        return np.concatenate([z[..., self.others], *self._logits(z)], -1)

    def positions(self, quantities: Quantities) -> Positions:
        """The inverse of `quantities`. Probabilities are scaled to sum to 1."""
        lead, start = quantities.shape[:-1], len(self.others)
        z = np.zeros((*lead, self._size))
        z[..., self.others] = quantities[..., :start]
        for p, own in self._rows:
            shares, end = np.zeros(lead + p.shape), start + p.varies.sum()
            shares[..., p.varies], start = expit(quantities[..., start:end]), end
            z[..., own] = p.unconstrain(p.normalise(shares))
        return z


def skews_along(
    target: Objective, z: Float[np.ndarray, " size"], steps: Float[np.ndarray, "direction size"]
) -> Float[np.ndarray, " direction"]:
    """The log density's third derivative over its second, along ``steps`` of about one sd."""

    def gradient(offset: np.ndarray | float) -> np.ndarray:
        check_stop()
        point = target.evaluate(z + offset, jacobian=False)
        return point.gradient if np.isfinite(point.value) else np.full(len(z), np.nan)

    def skew(step: np.ndarray) -> float:
        ahead, behind = ((gradient(h * step) - middle) @ step for h in (_STEP, -_STEP))
        second, third = (ahead - behind) / (2 * _STEP), (ahead + behind) / _STEP**2
        return third / second if second < 0 else 0.0

    middle, each = gradient(0.0), map if target.is_serial else in_parallel
    return np.array(list(each(skew, steps)))


def bend(scores: Quantities, skews: Float[np.ndarray, " quantity"]) -> Quantities:
    """The ``t`` at which each profile has fallen by ``scores² / 2``, on the side of the score."""
    x = scores * skews
    # Newton's method for exp(y) - 1 - y = x² / 2, from a start beyond the root.
    y = np.where(x > 0, np.log1p(np.abs(x) + x**2 / 2), x - x**2 / 2)
    is_bent = np.abs(x) > 1e-5
    for _ in range(4):
        slope = np.expm1(y)
        y -= (slope - y - x**2 / 2) / np.where(is_bent, slope, np.inf)
    return scores * np.minimum(np.where(is_bent, y, 1) / np.where(is_bent, x, 1), _LONGEST)
