"""The hidden Markov kernel as a NumPyro distribution."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax
from jaxtyping import Float
from numpyro.distributions import constraints

from ppl_models.core.arrays import safe_log
from ppl_models.core.errors import DataError
from ppl_models.hmm import kernel, supports
from ppl_models.hmm.kernel import ChainFactors, DenseTerm, Lanes, SharedTerm, states
from ppl_models.hmm.kernel.lanes import CONTINUES, STARTS
from ppl_models.results.replicates import SizedByValue, sized_like


class HiddenMarkov(SizedByValue):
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
    so padding with NaN gives sequences of different lengths. A value outside the support of a
    state rules that state out, and a sequence that no path can explain scores minus infinity.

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

    arg_constraints = {"initial": constraints.simplex, "transition": constraints.simplex}  # noqa: RUF012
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
        self.initial = jnp.asarray(initial)
        self.transition = jnp.asarray(transition)
        self.emission = emission
        n_states = self.initial.shape[-1]
        if self.transition.shape[-2:] != (n_states, n_states) or emission.batch_shape[-1:] != (
            n_states,
        ):
            raise DataError(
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
            raise DataError(f"The arguments imply different numbers of steps: {sorted(lengths)}.")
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
        return supports.sequence_support(self.emission)

    def like(self, value: Any) -> "HiddenMarkov":
        """This distribution, over sequences as long as those of ``value``."""
        steps = jnp.expand_dims(jnp.asarray(value), -self.event_dim)
        emission = sized_like(self.emission, steps)
        return HiddenMarkov(self.initial, self.transition, emission, validate_args=False)

    def _state_probabilities(self) -> Float[Array, "*batch step state"]:
        """The marginal distribution of the state at each step."""
        n_steps, n_states = self.event_shape[0], self.initial.shape[-1]
        dtype = jnp.result_type(float, self.initial, self.transition)
        first = jnp.broadcast_to(self.initial, (*self.batch_shape, n_states)).astype(dtype)
        moves = jnp.moveaxis(self.transition, -3, 0) if self.transition.ndim > 2 else None

        def advance(current: Array, t: Array) -> tuple[Array, Array]:
            matrix = self.transition if moves is None else moves[t % len(moves)]
            return (current[..., None] * matrix).sum(-2), current

        return jnp.moveaxis(lax.scan(advance, first, jnp.arange(n_steps))[1], 0, -2)

    def _over_states(self, by_state: Array) -> Array:
        """The expectation at each step of a quantity that is shaped like the emission's mean."""
        chances = self._state_probabilities()
        chances = chances.reshape(chances.shape + (1,) * self.emission.event_dim)
        # A state that cannot occur adds nothing, even if its own moment is infinite.
        return (chances * jnp.where(chances > 0, by_state, 0)).sum(-self.event_dim)

    @property
    def mean(self) -> Array:
        return self._over_states(self.emission.mean)

    @property
    def variance(self) -> Array:
        offsets = self.emission.mean - jnp.expand_dims(self.mean, -self.event_dim)
        return self._over_states(self.emission.variance + offsets**2)

    def _chain(
        self, batch: tuple[int, ...], log_emissions: Float[Array, "*batch step state"]
    ) -> ChainFactors:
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
            return ChainFactors(
                DenseTerm(by_lane(moves, 3)), (DenseTerm(by_lane(log_emissions, 2)),), lanes
            )

        grid, lanes = kernel.plan(np.array([n_steps]))

        def cut(array: Array, n_axes: int) -> Array:
            rows = by_lane(array, n_axes)[..., 0]
            rows = jnp.pad(
                rows, [(0, grid.n_steps * grid.n_lanes - n_steps), *[(0, 0)] * (n_axes - 1)]
            )
            return jnp.moveaxis(rows.reshape(grid.n_lanes, grid.n_steps, *rows.shape[1:]), 0, -1)

        transition = (
            SharedTerm(moves.reshape(n_states, n_states))
            if moves.shape[-3] == 1
            else DenseTerm(cut(moves, 3))
        )
        return ChainFactors(
            transition,
            (DenseTerm(cut(log_emissions, 2)),),
            lanes._replace(role=lanes.role[: grid.n_steps]),
        )

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        value, step_axis = jnp.asarray(value), -self.event_dim
        if value.ndim < self.event_dim:
            raise DataError(
                f"Sequences need an axis of steps followed by the emission's event shape "
                f"{self.emission.event_shape}, but the value has shape {value.shape}."
            )
        if self.event_shape[0] not in (1, value.shape[step_axis]):
            raise DataError(
                f"Expected sequences of {self.event_shape[0]} steps, not {value.shape[step_axis]}."
            )
        steps = jnp.expand_dims(value, step_axis)
        log_emissions = jnp.where(
            supports.is_missing(steps, self.emission.event_dim),
            0,
            supports.log_density(self.emission, steps),
        )
        batch = jnp.broadcast_shapes(self.batch_shape, log_emissions.shape[:-2])
        return _log_likelihood(
            self._chain(batch, log_emissions), by_lane=math.prod(batch) != 1
        ).reshape(batch)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        path_key, emission_key = jax.random.split(key)
        batch = (*sample_shape, *self.batch_shape)
        shape = (self.event_shape[0], self.initial.shape[-1])
        path = states.prior_path(self._chain(batch, jnp.zeros(shape)), path_key)
        path = path.T.ravel()[: math.prod(batch) * shape[0]].reshape(
            *batch, shape[0], *[1] * len(self.event_shape)
        )
        options = self.emission.expand(batch + shape).sample(emission_key)
        return jnp.take_along_axis(options, path, len(batch) + 1).squeeze(len(batch) + 1)


_log_likelihood = jax.jit(kernel.log_likelihood, static_argnames="by_lane")
