"""The Bernoulli family's M-step."""

from collections.abc import Mapping

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import xlog1py, xlogy
from jaxtyping import Float

from ppl_models.core.newton import Joined
from ppl_models.core.parameters import Elementwise, Parameter, Values, nearest
from ppl_models.core.parameters.shared import pooled, unshared
from ppl_models.observations.family import Family

_TINY = 1e-200

# Each label's expected number of ones, and of zeros.
type Outcomes = tuple[Float[Array, " label"], Float[Array, " label"]]


class Bernoulli(Family):
    """Zeros and ones, with an M-step in closed form."""

    has_closed_form = True

    def statistics(
        self,
        values: Values,
        y: Float[Array, "row 1"],
        weights: Float[Array, "row label"],
        *,
        partly_missing: bool,
    ) -> Outcomes:
        return jnp.where(y == 1, weights, 0).sum(0), jnp.where(y == 0, weights, 0).sum(0)

    def maximum(
        self,
        values: Values,
        statistics: Outcomes,
        parameters: Mapping[str, Parameter],
        newton_steps: Array,
    ) -> Values:
        """The M-step: in closed form under a flat or a Beta prior, and else by Newton steps."""
        probs = unshared(parameters["probs"])
        assert isinstance(probs, Elementwise)
        ones, zeros = (pooled(parameters["probs"], count) for count in statistics)
        if is_beta := isinstance(probs.prior, dist.Beta):
            ones = jnp.maximum(ones + probs.prior.concentration1 - 1, 0)
            zeros = jnp.maximum(zeros + probs.prior.concentration0 - 1, 0)
        share = jnp.where(ones + zeros > _TINY, ones / (ones + zeros + _TINY), values["probs"])
        best = nearest(parameters, {"probs": share})
        if is_beta or probs.is_flat:
            return best

        def gain(new: Values) -> Array:
            return (
                xlogy(statistics[0], new["probs"]) + xlog1py(statistics[1], -new["probs"])
            ).sum()

        return Joined(parameters).improve(gain, values, newton_steps, best)[0]
