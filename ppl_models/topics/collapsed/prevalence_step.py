"""The M-step for the coefficients of prevalence: Newton's, on each topic's quadratic model."""

from collections.abc import Mapping
from typing import Any

from jax import Array

from ppl_models.core.newton import Joined
from ppl_models.core.parameters import Values, conditioned
from ppl_models.execution.runtime import compiled
from ppl_models.topics.collapsed.sweeps import PrevalenceSums
from ppl_models.topics.prevalence import COEF


@compiled
def improved(
    _: None, parameters: Mapping[str, Any], values: Values, sums: PrevalenceSums
) -> tuple[Values, Array]:
    """The next values, and the size of the step as a gain in log-likelihood."""
    p = parameters[COEF]

    def bent(b: Array) -> Array:
        return (b[:, :, None] * sums.curvature * b[:, None]).sum() / 2

    def gain(new: Values) -> Array:
        b = p.standardised(new[COEF])
        return (sums.pull * b).sum() - bent(b)

    new = Joined({COEF: conditioned(parameters, values)[COEF]}).improve(gain, values, 1)[0]
    return values | new, bent(p.standardised(new[COEF]) - p.standardised(values[COEF]))
