"""The normal family's M-step."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ppl_models.core.parameters import Parameter, Values
from ppl_models.observations.family import Family


class Normal(Family):
    has_closed_form = True

    def typical(self, center: np.ndarray, sd: np.ndarray, variance: np.ndarray) -> Values:
        return {"loc": center, "scale": sd}

    def maximum(
        self,
        values: Values,
        statistics: tuple[Float[Array, " label"], ...],
        parameters: Mapping[str, Parameter],
        newton_steps: Array,
    ) -> tuple[Values, bool]:
        """The statistics are weighted counts, sums and squares about each label's current mean."""
        count, total, squares = statistics
        seen = count > 1e-200
        count = jnp.where(seen, count, 1)
        shift = jnp.where(parameters["loc"].varies, total / count, 0)
        deviation = jnp.sqrt(jnp.maximum(squares / count - shift**2, 0))
        best = {"loc": values["loc"] + shift, "scale": jnp.where(seen, deviation, values["scale"])}
        return best, all(p.is_flat or not p.size for p in parameters.values())
