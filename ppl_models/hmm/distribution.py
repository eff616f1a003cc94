"""The hidden Markov kernel as a NumPyro distribution."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jaxtyping import Float
from numpyro.distributions import constraints

from ppl_models.hmm import kernel
from ppl_models.hmm.kernel import Chain, Dense, Lanes, Shared, states
from ppl_models.hmm.kernel.arithmetic import IMPOSSIBLE
from ppl_models.hmm.kernel.lanes import CONTINUES, STARTS


def safe_log(probabilities: Array) -> Array:
    """A logarithm whose value and gradient stay finite at zero."""
    zero = probabilities == 0
    return jnp.where(zero, IMPOSSIBLE, jnp.log(jnp.where(zero, 1, probabilities)))


class HiddenMarkov(dist.Distribution):
    """Sequences from a hidden Markov model, with the states summed out.

    Parameters
    ----------
    initial : array ``(..., state)``
        Probabilities of the first state.
    transition : array ``(state, state)`` or ``(..., step - 1, state, state)``
        ``transition[t, i, j]`` is the probability of moving from ``i`` at step ``t`` to ``j`` at
        ``t + 1``. The step axis may have length 1.
    emission : Distribution with batch shape ``(state,)`` or ``(..., step, state)``
        The observation given the state.
    num_steps : int, optional
        The length of sampled sequences, if no other argument has a step axis. Without either,
        `log_prob` takes sequences of any length.

    Notes
    -----
    Values have shape ``(..., step, *emission.event_shape)``. A step that holds a NaN is missing,
    so padding with NaN gives sequences of different lengths.

    Examples
    --------
    >>> import jax.numpy as jnp, numpyro.distributions as dist
    >>> from ppl_models.distributions import HiddenMarkov
    >>> chain = HiddenMarkov(
    ...     jnp.array([0.5, 0.5]),
    ...     jnp.array([[0.9, 0.1], [0.2, 0.8]]),
    ...     dist.Normal(jnp.array([0.0, 3.0]), 1.0),
    ... )
    >>> print(f"{chain.log_prob(jnp.array([0.1, 2.7, jnp.nan])):.3f}")
    -4.571
    """

    arg_constraints = {"initial": constraints.simplex, ("transition"): constraints.simplex}  # noqa: RUF012
    pytree_data_fields: tuple[str, ...] = ("initial", "transition", "emission")

    def __init__(
        self,
        initial: Any,
        transition: Any,
        emission: dist.Distribution,
        num_steps: int | None = None,
        *,
        validate_args: bool | None = None,
    ) -> None:
        self.initial, self.transition, self.emission = (
            jnp.asarray(initial),
            jnp.asarray(transition),
            emission,
        )
        n_states = self.initial.shape[-1]
        if self.transition.shape[-2:] != (n_states, n_states) or emission.batch_shape[-1:] != (
            n_states,
        ):
            raise ValueError(
                f"With {n_states} states, transition must end in ({n_states}, {n_states}) and the "
                f"emission's batch shape in ({n_states},), not {self.transition.shape} and "
                f"{emission.batch_shape}."
            )
        lengths = {
            num_steps or 1,
            *emission.batch_shape[-2:-1],
            *(n + (n != 1) for n in self.transition.shape[-3:-2]),
        } - {1}
        if len(lengths) > 1:
            raise ValueError(f"The arguments imply different numbers of steps: {sorted(lengths)}.")
        batch_shape = jnp.broadcast_shapes(
            self.initial.shape[:-1], self.transition.shape[:-3], emission.batch_shape[:-2]
        )
        super().__init__(
            batch_shape,
            (max(lengths, default=1), *emission.event_shape),
            validate_args=validate_args,
        )

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        return constraints.independent(self.emission.support, 1)

    def like(self, value: Any) -> "HiddenMarkov":
        """This distribution, over sequences as long as those of ``value``."""
        return HiddenMarkov(
            self.initial, self.transition, self.emission, jnp.shape(value)[-len(self.event_shape)]
        )

    def _chain(
        self, batch: tuple[int, ...], log_emissions: Float[Array, "*batch step state"]
    ) -> Chain:
        """One lane per sequence or, for a single sequence, that sequence cut into lanes."""
        n_steps, n_states = log_emissions.shape[-2:]
        dtype = jnp.result_type(float, log_emissions, self.initial, self.transition)
        first = (jnp.arange(n_steps) == 0)[:, None]
        log_emissions = (
            log_emissions + jnp.where(first, safe_log(self.initial)[..., None, :], 0)
        ).astype(dtype)
        moves = safe_log(self.transition).astype(dtype)
        moves = moves if moves.ndim > 2 else moves[None]
        if moves.shape[-3] != 1:
            moves = jnp.concatenate(
                [jnp.zeros((*moves.shape[:-3], 1, n_states, n_states), dtype), moves], -3
            )

        def by_lane(array: Array, n_axes: int) -> Array:
            shape = array.shape[-n_axes:]
            return jnp.moveaxis(jnp.broadcast_to(array, batch + shape).reshape(-1, *shape), 0, -1)

        if math.prod(batch) != 1:
            role = jnp.broadcast_to(
                jnp.where(first, STARTS, CONTINUES), (n_steps, math.prod(batch))
            )
            lanes = Lanes(role, np.asarray(n_steps), np.asarray(0))
            return Chain(Dense(by_lane(moves, 3)), (Dense(by_lane(log_emissions, 2)),), lanes)

        grid, lanes = kernel.plan(np.array([n_steps]))

        def cut(array: Array, n_axes: int) -> Array:
            rows = by_lane(array, n_axes)[..., 0]
            rows = jnp.pad(
                rows, [(0, grid.n_steps * grid.n_lanes - n_steps), *[(0, 0)] * (n_axes - 1)]
            )
            return jnp.moveaxis(rows.reshape(grid.n_lanes, grid.n_steps, *rows.shape[1:]), 0, -1)

        transition = (
            Shared(moves.reshape(n_states, n_states))
            if moves.shape[-3] == 1
            else Dense(cut(moves, 3))
        )
        return Chain(
            transition,
            (Dense(cut(log_emissions, 2)),),
            lanes._replace(role=lanes.role[: grid.n_steps]),
        )

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        value, event = jnp.asarray(value), tuple(range(-len(self.emission.event_shape), 0))
        state_axis = -len(event) - 1
        if self.event_shape[0] not in (1, value.shape[state_axis]):
            raise ValueError(
                f"Expected sequences of {self.event_shape[0]} steps, not {value.shape[state_axis]}."
            )
        value = jnp.expand_dims(value, state_axis)
        missing = jnp.isnan(value).any(event, keepdims=True)
        if jnp.issubdtype(value.dtype, jnp.floating):
            value = jnp.where(missing, self.emission.support.feasible_like(value), value)
            value = (
                value.astype(int)
                if isinstance(self.emission, dist.CategoricalProbs | dist.CategoricalLogits)
                else value
            )
        log_emissions = jnp.where(missing.squeeze(event), 0, self.emission.log_prob(value))
        batch = jnp.broadcast_shapes(self.batch_shape, log_emissions.shape[:-2])
        return _log_likelihood(
            self._chain(batch, log_emissions), by_lane=math.prod(batch) != 1
        ).reshape(batch)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        path_key, emission_key = jax.random.split(key)
        batch, shape = (
            sample_shape + self.batch_shape,
            (self.event_shape[0], self.initial.shape[-1]),
        )
        path = states.prior_path(self._chain(batch, jnp.zeros(shape)), path_key)
        path = path.T.ravel()[: math.prod(batch) * shape[0]].reshape(
            *batch, shape[0], *[1] * len(self.event_shape)
        )
        options = self.emission.expand(batch + shape).sample(emission_key)
        return jnp.take_along_axis(options, path, len(batch) + 1).squeeze(len(batch) + 1)


_log_likelihood = jax.jit(kernel.log_likelihood, static_argnames="by_lane")
