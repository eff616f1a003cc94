"""The normal family's kernel term and M-step."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from ppl_models.core.parameters import Parameter, Values
from ppl_models.hmm.emissions.family import Family
from ppl_models.hmm.kernel import Density


def _quadratic(constant: Array, slope: Array, curvature: Array, origin: Array, y: Array) -> Array:
    offset = y - origin
    return constant + offset * (slope + offset * curvature)


class Normal(Family):
    is_fused = True

    def term(self, values: Values, anchor: Values, y: Array) -> Density:
        # Expanding about each state's own mean keeps the sums of squares free of cancellation.
        shift, precision = values["loc"] - anchor["loc"], values["scale"] ** -2
        constant = -jnp.log(values["scale"]) - (math.log(2 * math.pi) + precision * shift**2) / 2
        return Density(
            (constant, precision * shift, -precision / 2), (anchor["loc"],), y, _quadratic
        )

    def maximum(
        self, values: Values, statistics: Any, parameters: dict[str, Parameter]
    ) -> tuple[Values, bool]:
        count, total, squares = statistics
        seen = count > 1e-200
        count = jnp.where(seen, count, 1)
        shift = jnp.where(parameters["loc"].varies, total / count, 0)
        deviation = jnp.sqrt(jnp.maximum(squares / count - shift**2, 0))
        best = {"loc": values["loc"] + shift, "scale": jnp.where(seen, deviation, values["scale"])}
        return best, all(p.is_flat or not p.size for p in parameters.values())
