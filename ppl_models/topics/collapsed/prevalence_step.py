"""The M-step for the coefficients of prevalence: Newton's, on each topic's quadratic model."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import digamma
from jaxtyping import Float

from ppl_models.core.arrays import Numbers
from ppl_models.core.newton import Joined
from ppl_models.core.parameters import Values, conditioned
from ppl_models.execution.runtime import compiled
from ppl_models.topics.collapsed.arithmetic import column_sums
from ppl_models.topics.prevalence import COEF


class PrevalenceSums(NamedTuple):
    """Per topic, a quadratic model pull . b - b' curvature b / 2 in its coefficients b.

    The curvature is that of complete data, and so gives safe steps. ``information`` is what the
    documents really tell. ``alpha`` is the sum of their concentrations.
    """

    pull: Float[Numbers, "topic term"]
    curvature: Float[Numbers, "topic term term"]
    information: Float[Numbers, "topic term term"]
    alpha: Float[Numbers, " topic"]


def sums_of(
    standardised: Float[Array, "topic term"],
    terms: Float[Numbers, "document term"],
    n_tokens: Float[Numbers, " document"],
    alpha: Float[Array, "document topic"],
    tables: Float[Array, "document topic"],
) -> PrevalenceSums:
    """Sum the slope and curvature of some documents' evidence in the coefficients.

    Its slope in log alpha is the number of tables less their expected number.
    """
    lengths = n_tokens[:, None].astype(float)
    alpha, tables = jnp.where(lengths > 0, alpha, 0).astype(float), tables.astype(float)
    total = jnp.where(lengths > 0, alpha.sum(1, keepdims=True), 1)
    expected = alpha * (digamma(lengths + total) - digamma(total))

    def gram(weights: Array) -> Array:
        return lax.map(lambda column: (terms.T * column) @ terms, weights.T)

    curvature = gram((tables + expected) / 2)
    pull = (tables - expected).T @ terms + (curvature * standardised[:, None]).sum(2)
    return PrevalenceSums(pull, curvature, gram((tables - expected) ** 2), column_sums(alpha))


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
