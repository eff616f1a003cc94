"""Parameter values as the log-factors that the kernel takes."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from ppl_models.core.arrays import IMPOSSIBLE, safe_log
from ppl_models.core.parameters import Values
from ppl_models.hmm.data.prepared import PreparedSequences
from ppl_models.hmm.kernel import ChainFactors, DensityTerm, LookupTerm, SharedTerm, Term


def log_initial(values: Values, data: PreparedSequences) -> Float[Array, "distinct state"]:
    """A row for each distinct row of covariates, then zeros for the cells that start nothing."""
    table = data.transition.log_initial(values, data.parameters, data.initial_design)
    return jnp.concatenate([table, jnp.zeros_like(table[:1])])


def log_transition(values: Values, data: PreparedSequences) -> Float[Array, "distinct state state"]:
    """Return the log transition matrix of each distinct row of covariates, or the one for all."""
    return data.transition.log_matrices(values, data.parameters, data.moves and data.moves.distinct)


def log_known(data: PreparedSequences) -> Float[Array, "code state"]:
    """Return 0 for the states that each code of ``data.known`` allows, and log 0 for the rest."""
    assert data.known_table is not None
    return jnp.where(data.known_table, 0.0, IMPOSSIBLE)


def _quadratic(constant: Array, slope: Array, curvature: Array, origin: Array, y: Array) -> Array:
    offset = y - origin
    return constant + offset * (slope + offset * curvature)


def _normal_term(values: Values, anchor: Values, y: Float[Array, "step lane"]) -> DensityTerm:
    # Expanding about each state's own mean keeps the sums of squares free of cancellation.
    shift, precision = values["loc"] - anchor["loc"], values["scale"] ** -2
    constant = -jnp.log(values["scale"]) - (math.log(2 * math.pi) + precision * shift**2) / 2
    return DensityTerm(
        (constant, precision * shift, -precision / 2), (anchor["loc"],), y, _quadratic
    )


def emission_term(position: int, values: Values, anchor: Values, data: PreparedSequences) -> Term:
    """The log density of the channel at this position, as a term of the kernel.

    With ``anchor`` constant, the density is linear in the term's values. Their gradient is then a
    sufficient statistic, and its product with them is EM's objective.
    """
    channel, table = data.channels[position], data.tables[position]
    if table is not None:
        densities = channel.log_density(values, data.parameters, table)
        return LookupTerm(jnp.maximum(densities, IMPOSSIBLE), data.codes[position])
    y = data.y[channel.offset]
    if not channel.family.is_symbolic:
        return _normal_term(channel.pick(values), channel.pick(anchor), y)
    by_symbol = safe_log(channel.pick(values)["probs"]).T
    return LookupTerm(jnp.concatenate([by_symbol, jnp.zeros_like(by_symbol[:1])]), y)


def chain_of(values: Values, data: PreparedSequences, *, observed: bool = True) -> ChainFactors:
    """Return the kernel's factors at these parameter values.

    Its emission terms are the initial probabilities and then, if ``observed``, the channels and any
    known states.
    """
    moves, anchor = log_transition(values, data), lax.stop_gradient(values)
    transition = SharedTerm(moves[0]) if data.moves is None else LookupTerm(moves, data.moves.codes)
    emissions: list[Term] = [LookupTerm(log_initial(values, data), data.starts)]
    if observed:
        emissions += [emission_term(i, values, anchor, data) for i in range(len(data.channels))]
        if data.known is not None:
            emissions.append(LookupTerm(log_known(data).astype(moves.dtype), data.known))
    dwell = data.transition.dwell
    return ChainFactors(
        transition,
        tuple(emissions),
        data.lanes,
        data.scalable,
        data.weights,
        data.order if observed else 0,
        stays=dwell.lengths(values) if dwell else None,
        pattern=data.pattern,
        known_joins=data.known_joins,
    )


def log_emissions(chain: ChainFactors) -> Float[Array, "step history lane"]:
    """Everything observed at each cell, without the initial probabilities."""

    def at(t: Array) -> Float[Array, "state lane"]:
        start, *others = (chain.memory.repeated(term.at(t)) for term in chain.emissions)
        return sum(others[1:], others[0]) if others else jnp.zeros_like(start)

    return jax.vmap(at)(jnp.arange(len(chain.lanes.role)))
