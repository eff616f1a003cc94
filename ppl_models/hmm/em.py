"""The hidden Markov model's EM step.

The kernel's gradient holds the expected counts, and EM's objective is their product with the
kernel's factors as a function of the parameters. Where that has no closed-form maximum, Newton
steps climb it.
"""

from collections.abc import Callable, Iterable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_models.core import newton
from ppl_models.core.parameters import Parameter, Simplex, Values, log_prior
from ppl_models.hmm import factors, kernel
from ppl_models.hmm.data import Prepared
from ppl_models.inference.protocol import Update


def em_step(values: Values, data: Prepared, newton_steps: Array) -> Update:
    return em_step_and_checks(values, data, newton_steps)[0]


def em_step_and_checks(values: Values, data: Prepared, newton_steps: Array) -> tuple[Update, Array]:
    """The step, and whether the M-step reached its maximum for the first state and each origin.

    Random intercepts and their sds stay as they are: the engines integrate them out afterwards.
    """
    lanes, (moves, starts, *emitted) = kernel.expected_counts(factors.chain_of(values, data))
    updated, reached = dict(values), []

    def improve(
        names: Iterable[str], tables: Callable[[Values], Any], counts: Any, proposal: Values
    ) -> Array:
        own = {name: data.parameters[name] for name in names}
        better, done = _improve(
            lambda v: tables(values | v), counts, own, values, proposal, newton_steps
        )
        updated.update(better)
        return done

    def closed_form(name: str, counts: Array) -> Values:
        return {name: cast(Simplex, data.parameters[name]).mode(counts)}

    if "initial" in values:
        updated |= closed_form("initial", starts[0])
    elif "initial_coef" in values:
        reached.append(
            improve(["initial_coef"], lambda v: factors.log_initial(v, data), starts, values)
        )
    name = "transition" if "transition" in values else "transition_coef"
    proposal = closed_form(name, moves) if name == "transition" else values
    if not values.keys() & {"initial", "initial_coef"}:
        # A stationary start is a function of the transitions, and so joins their objective.
        improve(
            [name],
            lambda v: (factors.log_transition(v, data), factors.log_initial(v, data)),
            (moves, starts),
            proposal,
        )
    elif name == "transition":
        updated |= proposal
    else:
        reached.append(improve([name], lambda v: factors.log_transition(v, data), moves, values))

    for i, channel in enumerate(data.channels):
        proposal, exact = values, False
        if channel.is_fused:
            best, exact = channel.family.maximum(
                channel.pick(values), emitted[i], channel.pick(data.parameters)
            )
            proposal = channel.named(best)
        if exact:
            updated |= {
                name: data.parameters[name].nearest(value) for name, value in proposal.items()
            }
        else:
            improve(
                channel.names.values(),
                lambda v: (
                    channel.term(v, values, data.parameters, data.tables[i], data.cells(i)).values
                ),
                emitted[i],
                proposal,
            )
    log_likelihood = lanes.sum()
    objective = log_likelihood + log_prior(data.parameters, values)
    return Update(objective, log_likelihood, updated), jnp.concatenate(
        reached or [jnp.ones(0, bool)]
    )


def _improve(
    tables: Callable[[Values], Any],
    counts: Any,
    parameters: dict[str, Parameter],
    current: Values,
    proposal: Values,
    steps: Array,
) -> tuple[Values, Array]:
    """Raise ``counts . tables(values) + log prior``, from the better of two starting points."""
    edges = np.cumsum([p.movable.shape[1] for p in parameters.values()])[:-1]

    def values_at(grid: Array) -> Values:
        return {
            name: p.from_grid(part)
            for (name, p), part in zip(parameters.items(), jnp.split(grid, edges, 1), strict=True)
        }

    def grid_of(values: Values) -> Array:
        return jnp.concatenate([p.to_grid(values[name]) for name, p in parameters.items()], 1)

    def objective(grid: Array) -> Array:
        values = values_at(grid)
        products = jax.tree.map(
            lambda count, factor: jnp.where(count == 0, 0, count * factor).sum(),
            counts,
            tables(values),
        )
        return sum(jax.tree.leaves(products)) + log_prior(parameters, values)

    start = grid_of(current)
    if proposal is not current:
        start = jnp.where(
            objective(grid_of(proposal)) >= objective(start), grid_of(proposal), start
        )
    ascent = newton.maximise(
        objective, start, jnp.concatenate([p.movable for p in parameters.values()], 1), steps
    )
    return values_at(ascent.position), ascent.converged
