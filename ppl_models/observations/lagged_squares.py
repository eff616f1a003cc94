"""The M-step of a normal autoregression, from sums of squares.

Given a history of states, a row's mean is linear in the terms of ``loc`` at that row and at each
lag, and in the earlier observations. So each history is a least-squares problem, whose
coefficients are products of the parameters, and Newton's method need not read the rows again.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ppl_models.core.newton import Joined
from ppl_models.core.parameters import Parameter, Values
from ppl_models.core.parameters.smoothness import unpenalised
from ppl_models.observations.autoregressive import PAST, PAST_TERMS, histories
from ppl_models.observations.normal import LeastSquares
from ppl_models.regression.coefficients import RegressionCoefficients


def _slopes(values: Values, parameters: Mapping[str, Parameter]) -> Float[Array, "state term"]:
    """The coefficients of ``loc``'s design matrix. Without a formula, that is a column of ones."""
    loc = unpenalised(parameters["loc"])
    if isinstance(loc, RegressionCoefficients):
        return jnp.asarray(loc.standardised(values["loc"]))
    return values["loc"][:, None]


class LaggedSquares(NamedTuple):
    """Each history's `LeastSquares`, which are the autoregression's sufficient statistics.

    The terms are ``loc``'s at the row, ``loc``'s at each lag, and each earlier observation less
    the first state's mean there. Taking that mean off keeps the sums free of cancellation.
    """

    sums: LeastSquares

    @classmethod
    def of(
        cls,
        values: Values,
        parameters: Mapping[str, Parameter],
        design: Float[Array, "row term"] | None,
        given: Values,
        residuals: Float[Array, "row history"],
        weights: Float[Array, "row history"],
    ) -> "LaggedSquares":
        """Add up the weighted rows. A row that lacks some of its past must have NaN residuals."""
        past = given[PAST]
        if design is None:
            design, earlier = jnp.ones_like(past[:, :1]), jnp.ones_like(past)
        else:
            earlier = given[PAST_TERMS]
        deviations = past - earlier.reshape(*past.shape, -1) @ _slopes(values, parameters)[0]
        terms = jnp.hstack([design, earlier, jnp.nan_to_num(deviations)])
        return cls(LeastSquares.of(terms, residuals, weights))

    def maximum(
        self, values: Values, parameters: Mapping[str, Parameter], newton_steps: Array
    ) -> Values:
        """The M-step from ``values``, at which the sums were taken."""
        states, origin = histories(*values["ar"].shape), _slopes(values, parameters)[0]
        now, before = states[0], states[1:].T

        def coefficients(new: Values) -> Float[Array, "history term"]:
            slopes, ar = _slopes(new, parameters) - origin, new["ar"][now]
            earlier = -ar[..., None] * slopes[before]
            return jnp.hstack([slopes[now], earlier.reshape(len(now), -1), ar])

        def gain(new: Values) -> Array:
            squares = self.sums.squares_after(coefficients(new) - coefficients(values))
            scale = new["scale"][now]
            return -(self.sums.weight * jnp.log(scale) + squares / scale**2 / 2).sum()

        return Joined(parameters).improve(gain, values, newton_steps)[0]
