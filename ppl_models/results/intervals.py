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
    """Which entries move further from the first of an `Approximation`'s probes than draws do."""
    with np.errstate(invalid="ignore", over="ignore"):
        moved = np.abs(1.0 * probes - probes[0]).max(0)
        return moved > np.maximum(draws.std(0), 1e-9 * (1 + np.abs(probes[0])))
