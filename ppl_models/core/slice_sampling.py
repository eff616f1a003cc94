"""Draws from a density that has no direct sampler, by slice sampling (Neal, 2003)."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

# Each coordinate is updated this many times, within an interval of this many of its units.
_SWEEPS, _WIDTH = 100, 12.0
_MOST_SHRINKS = 60


def slice_sample(log_density: Callable[[Array], Array], start: Array, key: Array) -> Array:
    """Return the end of a Markov chain from ``start``, which updates one coordinate at a time."""

    def update(step: Array, point: Array) -> Array:
        own = jax.random.fold_in(key, step)
        direction = (jnp.arange(point.size) == step % point.size).reshape(point.shape)
        uniforms = jax.random.uniform(own, (_MOST_SHRINKS + 2,))
        level = log_density(point) + jnp.log(uniforms[-1])
        type Bracket = tuple[Array, Array, Array, Array, Array]

        def shrink(state: Bracket) -> Bracket:
            tries, low, high, _, _ = state
            move = low + (high - low) * uniforms[tries]
            is_inside = log_density(point + move * direction) > level
            low, high = jnp.where(move < 0, move, low), jnp.where(move < 0, high, move)
            return tries + 1, low, high, move, is_inside

        low = -_WIDTH * uniforms[-2]
        *_, move, is_inside = lax.while_loop(
            lambda state: ~state[4] & (state[0] < _MOST_SHRINKS),
            shrink,
            (jnp.asarray(0), low, low + _WIDTH, 0 * low, jnp.asarray(False)),
        )
        return point + is_inside * move * direction

    return lax.fori_loop(0, _SWEEPS * start.size, update, start)
