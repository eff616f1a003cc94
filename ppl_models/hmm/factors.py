"""Parameter values as the log-factors that the kernel takes."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from ppl_models.core.arrays import namespace
from ppl_models.core.parameters import Values
from ppl_models.core.parameters.base import Numbers
from ppl_models.hmm.channels import effects
from ppl_models.hmm.data import Prepared
from ppl_models.hmm.distribution import safe_log
from ppl_models.hmm.kernel import Chain, Lookup, Shared, Term
from ppl_models.hmm.kernel.arithmetic import IMPOSSIBLE
from ppl_models.hmm.logits import Coefficients, Logit, rows_first, rows_last


def logit_of(
    stem: str,
    values: Values,
    parameters: Mapping[str, Any],
    allowed: Mapping[str, Any],
    design: Float[Numbers, "row term"],
) -> tuple[Coefficients, Logit]:
    """A multinomial logit over the allowed states, for the rows of a `Covariates` table."""
    coefficients, offsets = parameters[f"{stem}_coef"].standardised(values[f"{stem}_coef"]), None
    if f"{stem}_z" in values:
        offsets = rows_last(effects(values, stem, design[:, -1].astype(int)))
    terms = rows_last(jnp.asarray(design)[:, : coefficients.shape[-2]])
    return coefficients, Logit(terms, allowed[stem], offsets)


def log_probabilities(stem: str, values: Values, *table: Any) -> Float[Array, "row ... state"]:
    """For the arguments of `logit_of`."""
    coefficients, logit = logit_of(stem, values, *table)
    return rows_first(logit.log_probabilities(coefficients))


def stationary(
    transition: Float[Numbers, "... state state"], together: Any = 1.0
) -> Float[Numbers, "... state"]:
    """The solution of ``p (I - A + 1) = 1``. ``together`` marks closed groups, which each
    sum to 1.
    """
    xp, size = namespace(transition), transition.shape[-1]
    system = (np.eye(size) - transition + together).mT
    return xp.maximum(xp.linalg.solve(system, xp.ones_like(system[..., :1]))[..., 0], 0)


def log_initial(values: Values, data: Prepared) -> Float[Array, "distinct state"]:
    """One row per distinct set of covariates, and a last row of zeros for cells that start
    nothing.
    """
    if "initial" in values:
        table = safe_log(values["initial"])[None]
    elif "initial_coef" in values:
        table = log_probabilities(
            "initial", values, data.parameters, data.allowed, data.initial_design
        )
    else:
        table = safe_log(stationary(jnp.exp(_log_moves(values, data, data.initial_design))))
    return jnp.concatenate([table, jnp.zeros_like(table[:1])])


def _log_moves(values: Values, data: Prepared, design: Any) -> Float[Array, "distinct state state"]:
    if design is None:
        return safe_log(values["transition"])[None]
    return log_probabilities("transition", values, data.parameters, data.allowed, design)


def log_transition(values: Values, data: Prepared) -> Float[Array, "distinct state state"]:
    return _log_moves(values, data, data.transition and data.transition.table)


def log_known(n_states: int) -> Float[Array, "code state"]:
    """A known state rules the others out; the last code rules out none."""
    return jnp.where(jnp.eye(n_states + 1, n_states, dtype=bool).at[-1].set(True), 0, IMPOSSIBLE)


def chain_of(values: Values, data: Prepared, *, observed: bool = True) -> Chain:
    """The emissions are the initial probabilities, then the channels, then any known states."""
    moves, anchor = log_transition(values, data), lax.stop_gradient(values)
    transition = (
        Shared(moves[0]) if data.transition is None else Lookup(moves, data.transition.codes)
    )
    emissions: list[Term] = [Lookup(log_initial(values, data), data.starts)]
    if observed:
        emissions += [
            c.term(values, anchor, data.parameters, data.tables[i], data.cells(i))
            for i, c in enumerate(data.channels)
        ]
        if data.known is not None:
            emissions.append(Lookup(log_known(moves.shape[-1]).astype(moves.dtype), data.known))
    return Chain(transition, tuple(emissions), data.lanes, data.scalable, data.weights)


def log_emissions(chain: Chain) -> Float[Array, "step state lane"]:
    """Everything observed at each cell, without the initial probabilities."""
    return jax.vmap(lambda t: sum(term.at(t) for term in chain.emissions[1:]))(
        jnp.arange(len(chain.lanes.role))
    )  # type: ignore[return-value]
