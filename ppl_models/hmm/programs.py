"""The hidden Markov model as two NumPyro programs with one density.

    state[1]            ~ Categorical(initial(x[1]))
    state[t + 1]        ~ Categorical(transition(x[t])[state[t]])
    y[t, channel]       ~ emission[channel](parameters[state[t]])

With covariates, ``initial`` and each row of ``transition`` are softmax functions of them.
"""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array, lax
from jaxtyping import Float
from numpyro import handlers

from ppl_models.core.parameters import Values, sample_sites
from ppl_models.core.parameters.base import Numbers
from ppl_models.hmm import kernel
from ppl_models.hmm.data import Prepared
from ppl_models.hmm.distribution import HiddenMarkov, safe_log
from ppl_models.hmm.kernel import Chain, Lookup, Shared, states
from ppl_models.hmm.kernel.arithmetic import IMPOSSIBLE
from ppl_models.hmm.kernel.lanes import CONTINUES


def program(data: Prepared) -> None:
    """The model with its states summed out by forward-backward."""
    values = sample_sites(data.parameters)
    with handlers.scale(scale=data.weight):
        numpyro.sample("observations", PreparedHiddenMarkov(values, data), obs=data.y)


def enumerated_program(data: Prepared) -> None:
    """The model as a textbook writes it, with its states summed out by NumPyro's enumeration."""
    from numpyro.contrib.control_flow import scan

    values = sample_sites(data.parameters)
    # Sequences follow one another in one stream, and each start forgets the state before it.
    position = jnp.arange(data.starts.size)
    lane = position // data.lanes.n_steps
    real = lane < data.starts.shape[1]

    def stream(cells: Any, fill: float) -> Array:
        return jnp.where(real, jnp.asarray(cells)[position % data.lanes.n_steps, lane], fill)

    initial = log_initial(values, data)[stream(data.starts, 0)]
    transition = log_transition(values, data)[
        0 if data.transition is None else stream(data.transition.codes, 0)
    ]
    moves = jnp.where(
        (stream(data.lanes.role, 1) == CONTINUES)[:, None, None], transition, initial[:, None]
    )

    def step(previous: Array, row: tuple[Array, list[Array]]) -> tuple[Array, None]:
        log_move, observations = row
        state = numpyro.sample(
            "state", dist.Categorical(logits=log_move[previous]), infer={"enumerate": "parallel"}
        )
        for channel, y in zip(data.channels, observations, strict=True):
            family = channel.emission.distribution(
                {name: value[state] for name, value in channel.pick(values).items()}
            )
            present = jnp.where(jnp.isnan(y), family.support.feasible_like(y), y)
            with handlers.mask(mask=~jnp.isnan(y)):
                numpyro.sample(
                    f"observed_{channel.column}",
                    family,
                    obs=present.astype(int if channel.emission.is_discrete else y.dtype),
                )
        return state, None

    scan(step, 0, (moves, [stream(y, jnp.nan) for y in data.y]))


def log_probabilities(
    data: Prepared, name: str, coefficients: Array, design: Float[Numbers, "row term"]
) -> Float[Array, "row ... state"]:
    """A multinomial logit over the allowed states, for each row of a standardised design."""
    coefficients = data.parameters[(f"{name}_coef")].standardised(coefficients)  # type: ignore[attr-defined]
    logits = jnp.where(
        data.allowed[name], jnp.einsum("rp,...pk->r...k", design, coefficients), IMPOSSIBLE
    )
    return jax.nn.log_softmax(logits)


def log_initial(values: Values, data: Prepared) -> Float[Array, "distinct state"]:
    """One row per distinct set of covariates, and a last row of zeros for cells that start
    nothing.
    """
    if data.initial_design is None:
        table = safe_log(values["initial"])[None]
    else:
        table = log_probabilities(data, "initial", values["initial_coef"], data.initial_design)
    return jnp.concatenate([table, jnp.zeros_like(table[:1])])


def log_transition(values: Values, data: Prepared) -> Float[Array, "distinct state state"]:
    if data.transition is None:
        return safe_log(values["transition"])[None]
    return log_probabilities(data, "transition", values["transition_coef"], data.transition.table)


def chain_of(values: Values, data: Prepared, *, observed: bool = True) -> Chain:
    """The kernel's factors: the initial probabilities first among the emissions, then the
    channels.
    """
    moves = log_transition(values, data)
    transition = (
        Shared(moves[0]) if data.transition is None else Lookup(moves, data.transition.codes)
    )
    emissions: list[kernel.Term] = [Lookup(log_initial(values, data), data.starts)]
    for channel, y in zip(data.channels, data.y, strict=True) if observed else ():
        own = channel.pick(values)
        emissions.append(channel.emission.term(own, lax.stop_gradient(own), y))
    return Chain(transition, tuple(emissions), data.lanes, data.scalable)


def emit(
    values: Values, data: Prepared, path: Array, key: Array
) -> Float[Array, "channel step lane"]:
    """Observations drawn for every cell, given its state."""
    keys = jax.random.split(key, len(data.channels))
    return jnp.stack(
        [
            c.emission.sample(c.pick(values), path, k)
            for c, k in zip(data.channels, keys, strict=True)
        ]
    )


def simulate(
    values: Values, data: Prepared, key: Array
) -> tuple[Array, Float[Array, "channel step lane"]]:
    """A path and its observations, for the sequences and covariates of ``data``."""
    path_key, emission_key = jax.random.split(key)
    path = states.prior_path(chain_of(values, data, observed=False), path_key)
    return path, emit(values, data, path, emission_key)


class PreparedHiddenMarkov(HiddenMarkov):
    """`HiddenMarkov` over a whole prepared data set, whose ragged sequences make up one event."""

    arg_constraints = {}  # noqa: RUF012
    pytree_data_fields = ("values", "data")
    support = dist.constraints.independent(dist.constraints.real, 3)

    def __init__(self, values: Values, data: Prepared) -> None:
        self.values, self.data = values, data
        dist.Distribution.__init__(self, event_shape=data.y.shape, validate_args=False)

    def like(self, value: Any) -> HiddenMarkov:
        return self

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        return _log_likelihood(self.values, replace(self.data, y=value))

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        keys = jax.random.split(key, math.prod(sample_shape))
        draws = lax.map(lambda key: simulate(self.values, jax.device_put(self.data), key)[1], keys)
        return draws.reshape(sample_shape + self.event_shape)


@jax.jit
def _log_likelihood(values: Values, data: Prepared) -> Array:
    return kernel.log_likelihood(chain_of(values, data))
