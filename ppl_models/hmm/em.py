"""The hidden Markov model's EM step.

The kernel's gradient holds the expected counts, and EM's objective is their product with the
kernel's factors as a function of the parameters. Where that has no closed-form maximum, Newton
steps climb it.
"""

from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_models.core import newton
from ppl_models.core.parameters import Parameter, Simplex, Values, log_prior
from ppl_models.hmm import kernel, programs
from ppl_models.hmm.data import Channel, Prepared
from ppl_models.inference.protocol import Update


def em_step(values: Values, data: Prepared, newton_steps: Array) -> Update:
    return em_step_and_checks(values, data, newton_steps)[0]


def em_step_and_checks(values: Values, data: Prepared, newton_steps: Array) -> tuple[Update, Array]:
    """The step, and whether the M-step reached its maximum for the first state and for
    each origin.
    """
    lanes, (moves, starts, *emitted) = kernel.expected_counts(programs.chain_of(values, data))
    updated, reached = dict(values), []
    for name, table, counts in (
        ("initial", programs.log_initial, starts),
        ("transition", programs.log_transition, moves),
    ):
        if name in values:
            updated[name] = cast(Simplex, data.parameters[name]).mode(
                counts[0] if name == "initial" else counts
            )
            reached.append(jnp.ones(len(data.parameters[name].movable), bool))
        else:
            own = {f"{name}_coef": data.parameters[f"{name}_coef"]}
            better, done = _improve(
                lambda v: table(v, data), counts, own, values, values, newton_steps
            )
            updated |= better
            reached.append(done)
    for channel, y, statistics in zip(data.channels, data.y, emitted, strict=True):
        updated |= channel.named(
            _update_channel(channel, y, statistics, values, data, newton_steps)
        )
    log_likelihood = lanes.sum()
    return Update(
        log_likelihood + log_prior(data.parameters, values), log_likelihood, updated
    ), jnp.concatenate(reached)


def _update_channel(
    channel: Channel, y: Array, statistics: Any, values: Values, data: Prepared, newton_steps: Array
) -> Values:
    emission, parameters, current = (
        channel.emission,
        channel.pick(data.parameters),
        channel.pick(values),
    )
    proposal, exact = emission.maximum(current, statistics, parameters)
    if exact:
        return {name: p.nearest(proposal[name]) for name, p in parameters.items()}
    return _improve(
        lambda v: emission.term(v, current, y).values,
        statistics,
        parameters,
        current,
        proposal,
        newton_steps,
    )[0]


def _improve(
    factors: Callable[[Values], Any],
    counts: Any,
    parameters: dict[str, Parameter],
    current: Values,
    proposal: Values,
    steps: Array,
) -> tuple[Values, Array]:
    """Raise ``counts . factors(values) + log prior``, from the better of two starting points."""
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
            factors(values),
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
