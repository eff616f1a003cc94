"""The hidden Markov model as two NumPyro programs with one density.

    state[1]            ~ Categorical(initial(x[1]))
    state[t + 1]        ~ Categorical(transition(x[t])[state[t]])
    y[t, channel]       ~ family[channel](arguments(x[t])[state[t]])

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
from ppl_models.hmm import factors, kernel
from ppl_models.hmm.data import Prepared
from ppl_models.hmm.distribution import HiddenMarkov
from ppl_models.hmm.kernel.lanes import CONTINUES
from ppl_models.hmm.simulation import simulate


def program(data: Prepared) -> None:
    """The model with its states summed out by forward-backward."""
    values = sample_sites(data.parameters)
    with handlers.scale(scale=data.weight):
        numpyro.sample("observations", PreparedHiddenMarkov(values, data), obs=data.y)


def enumerated_program(data: Prepared) -> None:
    """The model as a textbook writes it, with its states summed out by NumPyro's enumeration."""
    from numpyro.contrib.control_flow import scan

    if data.weights is not None or any(
        table and table.partial is not None for table in data.tables
    ):
        raise ValueError("Weights and partly missing vectors have no such form. Use model.program.")
    values = sample_sites(data.parameters)
    # Sequences follow one another in one stream, and each start forgets the state before it.
    position = jnp.arange(data.starts.size)
    lane = position // data.lanes.n_steps
    real = lane < data.starts.shape[1]

    def stream(cells: Any, fill: float) -> Array:
        return jnp.where(real, jnp.asarray(cells)[position % data.lanes.n_steps, lane], fill)

    initial = factors.log_initial(values, data)[stream(data.starts, 0)]
    transition = factors.log_transition(values, data)[
        0 if data.transition is None else stream(data.transition.codes, 0)
    ]
    moves = jnp.where(
        (stream(data.lanes.role, 1) == CONTINUES)[:, None, None], transition, initial[:, None]
    )
    y = jnp.stack([stream(column, jnp.nan) for column in data.y], -1)
    arguments = []
    for channel, table, codes in zip(data.channels, data.tables, data.codes, strict=True):
        own = channel.arguments(
            values, data.parameters, table and jax.device_put(table).take(stream(codes, 0))
        )
        arguments.append(
            {
                name: jnp.broadcast_to(value, moves.shape[:2] + value.shape[2:])
                for name, value in own.items()
            }
        )
    n_states = moves.shape[-1]
    known = None if data.known is None else stream(data.known, n_states)

    def step(
        previous: Array, row: tuple[Array, list[Values], Array, Array | None]
    ) -> tuple[Array, None]:
        log_move, arguments, y, known = row
        state = numpyro.sample(
            "state", dist.Categorical(logits=log_move[previous]), infer={"enumerate": "parallel"}
        )
        for channel, by_state in zip(data.channels, arguments, strict=True):
            family = channel.family
            member = family.distribution({name: value[state] for name, value in by_state.items()})
            own = y[channel.span] if family.is_vector else y[channel.offset]
            filled = jnp.nan_to_num(own, nan=0 if family.is_discrete else 0.5)
            with handlers.mask(mask=~jnp.isnan(own).any()):
                numpyro.sample(
                    channel.name("observed"),
                    member,
                    obs=filled.astype(int if family.is_symbolic else y.dtype),
                )
        if known is not None:
            with handlers.mask(mask=known < n_states):
                numpyro.sample(
                    "known",
                    dist.Categorical(logits=factors.log_known(n_states)[state]),
                    obs=known % n_states,
                )
        return state, None

    scan(step, 0, (moves, arguments, y, known))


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
        return _log_likelihood(
            self.values, self.data if value is self.data.y else _observing(self.data, value)
        )

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        keys = jax.random.split(key, math.prod(sample_shape))
        draws = lax.map(lambda key: simulate(self.values, jax.device_put(self.data), key)[1], keys)
        return draws.reshape(sample_shape + self.event_shape)


def _observing(data: Prepared, y: Float[Array, "column step lane"]) -> Prepared:
    """``data`` with other observations, which need a table row per cell. Lags stay as they were."""
    own = jnp.arange(data.starts.size).reshape(data.starts.shape)
    tables = tuple(
        table
        and jax.device_put(table)
        .take(jnp.ravel(codes))
        ._replace(y=y[c.span].reshape(len(c.columns), -1).T)
        for c, table, codes in zip(data.channels, data.tables, data.codes, strict=True)
    )
    return replace(data, y=y, tables=tables, codes=tuple(table and own for table in tables))


@jax.jit
def _log_likelihood(values: Values, data: Prepared) -> Array:
    return kernel.log_likelihood(factors.chain_of(values, data))
