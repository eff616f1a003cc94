"""Multinomial logits for a table of covariates, with rows on the last axis so as to vectorise."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from ppl_models.core.arrays import IMPOSSIBLE
from ppl_models.core.layouts import fold, once, turned

type LogitCoefficients = Float[Array, "*origin term state"]
type ByRow = Float[Array, "*origin state row"]


def rows_last(table: Float[Array, "row *rest"]) -> Float[Array, "*rest row"]:
    return turned(table, (*range(1, table.ndim), 0))


def rows_first(table: Float[Array, "*rest row"]) -> Float[Array, "row *rest"]:
    return turned(table, (table.ndim - 1, *range(table.ndim - 1)))


class LogitInputs(NamedTuple):
    """All that a logit needs besides its coefficients. ``offsets`` are any subjects' effects."""

    design: Float[Array, "term row"]
    allowed: Bool[Any, "*origin state"]
    offsets: ByRow | None

    def log_probabilities(self, coefficients: LogitCoefficients) -> ByRow:
        flat = coefficients.mT.reshape(-1, len(self.design)) @ self.design
        logits = once(flat).reshape(*self.allowed.shape, -1)
        logits = logits if self.offsets is None else logits + self.offsets
        logits = jnp.where(self.allowed[..., None], logits, IMPOSSIBLE)
        shifted = logits - once(fold(jnp.maximum, lax.stop_gradient(logits), -2))[..., None, :]
        return shifted - once(jnp.log(fold(jnp.add, once(jnp.exp(shifted)), -2)))[..., None, :]


def _total(counts: ByRow, log_probabilities: ByRow) -> Array:
    terms = jnp.where(counts == 0, 0, counts * log_probabilities)
    return once(fold(jnp.add, terms, -2)).sum()


@jax.custom_jvp
def expected_log_likelihood(
    coefficients: LogitCoefficients, logit: LogitInputs, counts: ByRow
) -> Array:
    """The sum of ``counts`` times the log-probabilities.

    Its first two derivatives in ``coefficients`` are exact, and cost one pass over the rows
    together.
    """
    return _total(counts, logit.log_probabilities(coefficients))


@expected_log_likelihood.defjvp
def _through_its_quadratic(
    primals: tuple[LogitCoefficients, LogitInputs, ByRow], tangents: Any
) -> Any:
    """Differentiate the second-order Taylor expansion, whose terms are in closed form."""
    anchor, logit, counts = lax.stop_gradient(primals)
    log_probabilities, design = once(logit.log_probabilities(anchor)), logit.design
    probabilities = once(jnp.exp(log_probabilities))
    expected = once(once(fold(jnp.add, counts, -2))[..., None, :] * probabilities)
    n_states, n_rows = counts.shape[-2:]
    gradient = once(counts - expected).reshape(-1, n_rows) @ design.T
    gradient = gradient.reshape(*counts.shape[:-1], -1).mT

    def curvatures(origin: tuple[Array, Array]) -> tuple[Array, Array]:
        weighted, plain = (once((part * design[:, None]).reshape(-1, n_rows)) for part in origin)
        return weighted @ design.T, weighted @ plain.T

    # One origin at a time, because XLA's batched products are several times slower.
    by_origin = (part.reshape(-1, n_states, n_rows) for part in (expected, probabilities))
    own, shared = lax.map(curvatures, tuple(by_origin))
    own = own.reshape(*anchor.shape, -1)

    def quadratic(coefficients: LogitCoefficients) -> Array:
        move = coefficients - anchor
        flat = move.reshape(shared.shape[:-1])
        curvature = jnp.einsum("...ak,...akb,...bk->...", move, own, move).sum()
        curvature -= (flat[..., None] * shared * flat[..., None, :]).sum()
        return _total(counts, log_probabilities) + (gradient * move).sum() - curvature / 2

    return jax.jvp(quadratic, primals[:1], tangents[:1])
