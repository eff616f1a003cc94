"""The basis of ``s(x)``: cubic splines on which the penalty for curvature is a plain ridge.

Penalising the integral of f''(x)^2 is a Gaussian prior on the curve, with the generalised
covariance |x - x'|^3. The basis is that prior's leading principal components over the data, once a
straight line is taken out. This is known as a thin-plate regression spline.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ppl_models.core.errors import DataError
from ppl_models.execution.blas import one_blas_thread

DEFAULT_SIZE, MAX_SIZE = 20, 100
_KNOTS_PER_FUNCTION = 4
# The range is divided into so many ticks, and the values at one tick are one knot.
_TICKS = 10**7
# A component with less than this share of the first one's variance is rounding error.
_NEGLIGIBLE = 1e-11


class Basis(NamedTuple):
    """Cubic splines through ``heights`` at the ``knots``, in the coordinate (x - origin) / span.

    With standard normal coefficients, the curve has a variance of 1 on average over the data.
    """

    origin: float
    span: float
    knots: Float[np.ndarray, " knot"]
    heights: Float[np.ndarray, "knot function"]

    @classmethod
    @one_blas_thread()
    def learn(cls, x: Float[np.ndarray, " row"], size: int, period: float | None) -> "Basis":
        """Up to ``size`` functions. Values that allow no curve get one function, which is zero."""
        origin, span = (0.0, period) if period else (float(x.min()), float(np.ptp(x)) or 1.0)
        # Whole ticks wrap round exactly, so one time of day is one knot on whichever day it is.
        ticks = np.round((x - origin) / span * _TICKS)
        places = (ticks % _TICKS if period else ticks) / _TICKS
        knots, shares = _knots(places, _KNOTS_PER_FUNCTION * size)
        gaps, roots = np.abs(knots[:, None] - knots), np.sqrt(shares)[:, None]
        # On a circle the covariance is minus the fourth Bernoulli polynomial.
        covariance = -((gaps * (1 - gaps)) ** 2) if period else gaps**3
        line = np.linalg.qr(roots * np.vander(knots, 1 if period else 2)).Q
        if len(knots) <= line.shape[1]:
            return cls(origin, span, np.array([0.0, 0.5]), np.zeros((2, 1)))
        without_line = np.eye(len(knots)) - line @ line.T
        variances, axes = np.linalg.eigh(
            without_line @ (roots * covariance * roots.T) @ without_line
        )
        kept = np.flatnonzero(variances > _NEGLIGIBLE * variances[-1])[::-1]
        kept = kept[: min(size, len(knots) - line.shape[1])]
        heights = axes[:, kept] / roots * np.sqrt(variances[kept] / variances[kept].sum())
        return cls(origin, span, knots, heights * np.where(heights[0] < 0, -1, 1))

    def at(self, x: Float[np.ndarray, " row"], cyclic: bool) -> Float[np.ndarray, "row function"]:
        """Beyond the knots, a function that is not ``cyclic`` goes on in a straight line."""
        from scipy.interpolate import CubicSpline

        places, knots, heights = (x - self.origin) / self.span, self.knots, self.heights
        if cyclic:
            closed = np.append(knots, knots[0] + 1), np.vstack([heights, heights[:1]])
            return CubicSpline(*closed, bc_type="periodic")(places)
        spline, inside = (
            CubicSpline(knots, heights, bc_type="natural"),
            places.clip(*knots[[0, -1]]),
        )
        return spline(inside) + (places - inside)[:, None] * spline(inside, 1)


def _knots(places: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Up to ``most`` of the values, and the share of the rows that are nearest to each.

    They are spaced mostly by rank and partly by value, so that thin tails have some too.
    """
    values, counts = np.unique(places, return_counts=True)
    knots = values
    if len(values) > most:
        progress = 0.75 * np.linspace(0, 1, len(values)) + 0.25 * (values - values[0])
        wanted = np.linspace(0, progress[-1], most)
        knots = np.unique(values[np.searchsorted(progress, wanted).clip(0, len(values) - 1)])
    nearest = np.searchsorted((knots[1:] + knots[:-1]) / 2, values)
    return knots, np.bincount(nearest, counts) / counts.sum()


def smooth(
    x: object, *, k: int = DEFAULT_SIZE, period: float | None = None, _state: dict[str, object]
) -> dict[int, Float[np.ndarray, " row"]]:
    """The columns of ``s(x, k=, period=)``. An empty ``_state`` is filled with the `Basis`."""
    if type(k) is not int or not 1 <= k <= MAX_SIZE:
        raise DataError(f"k in s() must be a whole number from 1 to {MAX_SIZE}, not {k!r}.")
    if not (period is None or (isinstance(period, int | float) and 0 < period < np.inf)):
        raise DataError(f"period in s() must be a positive number, not {period!r}.")
    values = np.asarray(x)
    if values.ndim != 1 or values.dtype.kind not in "biuf":
        raise DataError(
            "s() needs one numeric column. For a curve in each group, write s(x):group."
        )
    values = values.astype(float)
    if not _state:
        _state |= Basis.learn(np.nan_to_num(values, posinf=0, neginf=0), k, period)._asdict()
    columns = Basis(**_state).at(values, period is not None)  # type: ignore[arg-type]
    return dict(enumerate(columns.T, 1))
