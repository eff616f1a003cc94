"""The log-likelihood, with forward-backward as its derivative rule."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from ppl_models.hmm.kernel.arithmetic import Logarithmic
from ppl_models.hmm.kernel.counts import gradient
from ppl_models.hmm.kernel.lanes import CONTINUES, PADDING
from ppl_models.hmm.kernel.recursions import ChainFactors, lane_log_likelihoods
from ppl_models.hmm.kernel.stays import filter_stays

type TermValues = tuple[Any, ...]


def log_likelihood(chain: ChainFactors, *, by_lane: bool = False) -> Float[Array, "*lane"]:
    """The log-likelihood, differentiable to any order in ``chain.values``.

    With stays, only the first derivative can be taken in reverse mode.

    ``by_lane`` needs one sequence per lane and `DenseTerm` terms, whose gradients keep lanes apart.
    """
    return _log_likelihood(by_lane, chain.values, lax.stop_gradient(chain))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _log_likelihood(by_lane: bool, values: TermValues, chain: ChainFactors) -> Array:
    chain = chain.with_values(values)
    if chain.stays is None:
        lanes = lane_log_likelihoods(chain)
    else:
        lanes = filter_stays(chain).evidence.sum(0)
    return lanes if by_lane else lanes.sum()


@_log_likelihood.defjvp
def _first_derivative(
    by_lane: bool, primals: tuple[TermValues, ChainFactors], tangents: Any
) -> tuple[Array, Array]:
    lanes, counts = _counts(*primals)
    products = jax.tree.leaves(jax.tree.map(jnp.multiply, counts, tangents[0]))
    value = lanes if by_lane else lanes.sum()
    return value, functools.reduce(
        jnp.add, (part.reshape(-1, *value.shape).sum(0) for part in products)
    )


@jax.custom_jvp
def _counts(values: TermValues, chain: ChainFactors) -> tuple[Float[Array, " lane"], TermValues]:
    return gradient(chain.with_values(values))


@_counts.defjvp
def _higher_derivatives(primals: tuple[TermValues, ChainFactors], tangents: Any) -> Any:
    """The sweeps stop on a condition, which reverse mode cannot follow; a plain scan it can."""
    values, chain = primals
    if chain.stays is not None:
        return jax.jvp(lambda values: gradient(chain.with_values(values)), (values,), tangents[:1])

    def counts(values: TermValues) -> tuple[Array, TermValues]:
        lanes, pull_back = jax.vjp(lambda values: _row_by_row(chain.with_values(values)), values)
        return lanes, pull_back(jnp.ones_like(lanes))[0]

    return jax.jvp(counts, (values,), (tangents[0],))


def _row_by_row(chain: ChainFactors) -> Float[Array, " lane"]:
    n_steps, n_lanes = chain.lanes.role.shape
    steps, moves = jnp.arange(n_steps), chain.moves(Logarithmic)

    def stream(cells: Array) -> Array:
        cells = jnp.broadcast_to(cells, (*cells.shape[:-1], n_lanes))
        return jnp.moveaxis(cells, -1, 0).reshape(n_lanes * n_steps, *cells.shape[1:-1])

    def step(message: Array, row: tuple[Array, ...]) -> tuple[Array, Array]:
        role, log_emission, log_transition = row
        arrivals = chain.memory.arrivals(message[:, None], log_transition[..., None])[..., 0]
        predicted = jax.nn.logsumexp(arrivals, 0)
        joint = jnp.where(role == CONTINUES, predicted, chain.memory.log_start) + log_emission
        evidence = jax.nn.logsumexp(joint)
        return jnp.where(role == PADDING, message, joint - evidence), evidence

    rows = (
        jnp.asarray(chain.lanes.role),
        jax.vmap(chain.log_emission)(steps),
        jax.vmap(moves.at)(steps),
    )
    _, evidence = lax.scan(step, chain.zeros()[0, :, 0], tuple(map(stream, rows)))
    return chain.counted_cells(evidence.reshape(n_lanes, n_steps).T).sum(0)
