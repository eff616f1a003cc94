"""Score an emission in every state, when a value may be missing or possible in only some."""

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array, lax
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Real
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.constraints import Constraint

from ppl_models.core.arrays import IMPOSSIBLE


def _bounds_shape(support: Constraint) -> tuple[int, ...]:
    """The shape of a support's arguments, which is empty if all states share the support."""
    return jnp.broadcast_shapes(*map(jnp.shape, jax.tree.leaves(support)))


def _holds_indices(support: Constraint) -> bool:
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return isinstance(support, constraints.integer_interval)


def is_missing(value: Real[Array, "*cell_and_event"], event_dim: int) -> Bool[Array, "*cell"]:
    """Which events hold a NaN."""
    return jnp.isnan(value).any(tuple(range(-event_dim, 0)))


def log_density(
    emission: Distribution, value: Real[Array, "*cell_and_event"]
) -> Float[Array, "*cell"]:
    """``emission.log_prob(value)``, but `IMPOSSIBLE` outside the support, validated or not.

    The distribution only ever sees values in its support, so no NaN reaches a gradient.
    """
    match emission:
        case dist.ExpandedDistribution():
            return log_density(emission.base_dist, value) + jnp.zeros(emission.batch_shape)
        case dist.MaskedDistribution():
            # NumPyro has no public name for the mask.
            return jnp.where(emission._mask, log_density(emission.base_dist, value), 0)
        case dist.Independent():
            axes = tuple(range(-emission.reinterpreted_batch_ndims, 0))
            return log_density(emission.base_dist, value).sum(axes)
    support, event = emission.support, (1,) * emission.event_dim
    if support is None or constraints.is_dependent(support):
        support = constraints.independent(constraints.real, emission.event_dim)
    if _bounds_shape(support):
        shape = jnp.broadcast_shapes(value.shape, emission.batch_shape + event)
        value = jnp.broadcast_to(value, shape)
    possible = jnp.asarray(support(value)) & ~is_missing(value, emission.event_dim)
    stand_in = lax.stop_gradient(support.feasible_like(value))
    value = jnp.where(possible.reshape(possible.shape + event), value, stand_in)
    scores = emission.log_prob(value.astype(int) if _holds_indices(support) else value)
    return jnp.where(possible, scores, IMPOSSIBLE)


class InSomeState(Constraint):
    """Sequences of which each step is missing, or in the support of at least one state."""

    def __init__(self, emission: Distribution) -> None:
        self.emission = emission

    @property
    def is_discrete(self) -> bool:
        return self.emission.is_discrete

    @property
    def event_dim(self) -> int:
        return self.emission.event_dim + 1

    def __call__(self, x: ArrayLike) -> Array:
        steps = jnp.expand_dims(jnp.asarray(x), -self.event_dim)
        possible = log_density(self.emission, steps) > IMPOSSIBLE / 2
        return (possible | is_missing(steps, self.emission.event_dim)).any(-1).all(-1)

    def feasible_like(self, prototype: ArrayLike) -> Array:
        """A missing step is always allowed."""
        return jnp.full(jnp.shape(prototype), jnp.nan)

    def tree_flatten(self) -> tuple[tuple[Distribution], tuple[tuple[str], dict[str, object]]]:
        return (self.emission,), (("emission",), {})


def sequence_support(emission: Distribution) -> Constraint:
    """The support of whole sequences of this emission."""
    shared = emission.support
    if shared is None or _bounds_shape(shared):
        return InSomeState(emission)
    return constraints.independent(shared, 1)
