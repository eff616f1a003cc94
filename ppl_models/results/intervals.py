"""Intervals of any quantity, from its draws."""

import numpy as np
from jaxtyping import Bool, Float

from ppl_models.core.errors import require_probability


def limits(
    draws: Float[np.ndarray, "draw *shape"],
    prob: float,
    estimate: Float[np.ndarray, "*shape"] | None = None,
) -> Float[np.ndarray, "2 *shape"]:
    """The equal-tailed interval, stretched to reach a point fit's ``estimate``.

    An estimate on a boundary, such as a probability of zero, has all its draws on one side.
    """
    require_probability("prob", prob)
    lower, upper = np.quantile(draws, [(1 - prob) / 2, (1 + prob) / 2], 0, method="inverted_cdf")
    if estimate is not None:
        lower, upper = np.minimum(lower, estimate), np.maximum(upper, estimate)
    return np.array([lower, upper])


def undetermined(
    probes: Float[np.ndarray, "probe *shape"], draws: Float[np.ndarray, "draw *shape"]
) -> Bool[np.ndarray, "*shape"]:
    """Mark the entries of a quantity that the data and the priors do not determine.

    ``probes`` is the quantity at the estimate, and then some way along each direction that has no
    curvature (see `Approximation`). An entry is undetermined if that moves it by more than the sd
    of its ``draws``.
    """
    with np.errstate(invalid="ignore", over="ignore"):
        moved = np.abs(1.0 * probes - probes[0]).max(0)
        return moved > np.maximum(draws.std(0), 1e-9 * (1 + np.abs(probes[0])))
