"""The hidden Markov model as two NumPyro programs with one density.

    state[1]            ~ Categorical(initial(x[1]))
    state[t + 1]        ~ Categorical(transition(x[t])[state[t]])
    y[t, channel]       ~ family[channel](arguments(x[t])[state[t]])

With covariates, ``initial`` and each row of ``transition`` are softmax functions of them. In
continuous time, ``transition`` is the exponential of the rates times the gap to the next row.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array, lax
from jaxtyping import Float
from numpyro import handlers

from ppl_models.core.errors import DataError, require_room
from ppl_models.core.parameters import Values, sample_sites
from ppl_models.hmm import factors, kernel
from ppl_models.hmm.data.panel import MAX_CELLS, Panel, Steps
from ppl_models.hmm.data.prepared import PreparedSequences
from ppl_models.hmm.distribution import HiddenMarkov
from ppl_models.hmm.kernel.arithmetic import smallest_scalable
from ppl_models.hmm.kernel.memory import Memory
from ppl_models.hmm.markov_scan import markov_scan
from ppl_models.hmm.simulation import simulate

_MAX_ENUMERATED = 10**9


def program(data: PreparedSequences) -> None:
    """The model with its states summed out by forward-backward."""
    values = sample_sites(data.parameters)
    with handlers.scale(scale=data.weight):
        numpyro.sample("observations", PreparedHiddenMarkov(values, data), obs=data.y)


def enumerated_program(data: PreparedSequences) -> None:
    """The model as a textbook writes it. NumPyro sums the states out by enumeration."""
    panel, parameters, chain = _panel_of(data), data.parameters, data.transition
    values = sample_sites(parameters)
    # The hidden variable is a state and what it remembers: the age of its stay, or earlier states.
    n_states = data.n_states
    n_memories = len(panel.steps.is_first) if chain.dwell else n_states**data.order
    _require_enumerable(panel, n_states * n_memories)
    initial = chain.log_initial(values, parameters, panel.initial_covariates).repeat(n_memories, -1)
    initial = jnp.where(jnp.arange(n_states * n_memories) % n_memories, -jnp.inf, initial)

    def transition(previous: Array, step: Steps) -> Array:
        matrices = chain.log_matrices(values, parameters, step.covariates)
        if chain.dwell:
            matrices = chain.dwell.with_ages(values, matrices, n_memories)
        if data.order:
            matrices = Memory(n_states, data.order).as_markov(matrices)
        logits = jnp.where(step.is_first, initial, matrices[jnp.arange(len(matrices)), previous])
        with numpyro.plate("sequence", panel.n_sequences):
            state = numpyro.sample("state", _categorical(logits), infer={"enumerate": "parallel"})
            if chain.has_exact:
                # The density of an exact entry, or the chance that none came, whatever the state.
                _weigh("entry", jax.nn.logsumexp(logits, -1))
        return state

    def emission(i: int, state: Array, step: Steps) -> None:
        label = state // n_memories if chain.dwell else data.history_for(data.channels[i], state)
        with numpyro.plate("sequence", panel.n_sequences):
            data.channels[i].observe(label, values, parameters, step.channels[i])

    def known(state: Array, step: Steps) -> None:
        table, state = factors.log_known(data), state // n_memories
        with numpyro.plate("sequence", panel.n_sequences):
            with handlers.mask(mask=step.known < n_states):
                numpyro.sample("known", _categorical(table[state]), obs=step.known % n_states)
            if len(table) > n_states + 1:
                with handlers.mask(mask=step.known > n_states):
                    _weigh("censored", table[step.known, state])

    emissions: list[Callable[[Array, Steps], None]] = [
        partial(emission, i) for i in range(len(data.channels))
    ]
    emissions += [] if data.known is None else [known]
    markov_scan("state", transition, emissions, jnp.zeros(panel.n_sequences, int), panel.steps)


def _not_tiny(log_probabilities: Array) -> Array:
    """Zeros become about 1e-102, since enumeration's gradient is NaN at an exact zero."""
    return jnp.maximum(log_probabilities, smallest_scalable(log_probabilities.dtype))


def _categorical(log_probabilities: Array) -> dist.Distribution:
    return dist.Categorical(logits=_not_tiny(log_probabilities))


def _weigh(name: str, log_weight: Array) -> None:
    """Add ``log_weight`` to the density, as an exponential observed at zero.

    ``numpyro.factor`` would be plainer, but fails under enumeration in ``scan``.
    """
    rate = jnp.exp(_not_tiny(log_weight))
    numpyro.sample(name, dist.Exponential(rate, validate_args=False), obs=jnp.zeros(()))


def _require_enumerable(panel: Panel, n_values: int) -> None:
    size = panel.steps.known.size * n_values**2
    remedy = "Use model.program."
    require_room("For enumeration, steps x sequences x states^2", size, _MAX_ENUMERATED, remedy)


def _panel_of(data: PreparedSequences) -> Panel:
    if data.panel is None:
        raise DataError(
            f"The enumerated program needs whole numbers as weights, and at most {MAX_CELLS:,} "
            "sequences x steps of the longest. Use model.program."
        )
    return data.panel


class PreparedHiddenMarkov(HiddenMarkov):
    """`HiddenMarkov` over a whole prepared data set, whose ragged sequences make up one event."""

    arg_constraints = {}  # noqa: RUF012
    pytree_data_fields = ("values", "data")
    support = dist.constraints.independent(dist.constraints.real, 3)

    def __init__(self, values: Values, data: PreparedSequences) -> None:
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


def _observing(data: PreparedSequences, y: Float[Array, "column step lane"]) -> PreparedSequences:
    """Return ``data`` with other observations, and so a table row per cell. Lags are kept."""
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
def _log_likelihood(values: Values, data: PreparedSequences) -> Array:
    return kernel.log_likelihood(factors.chain_of(values, data))
