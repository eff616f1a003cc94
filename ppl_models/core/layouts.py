"""Ways to make XLA's CPU back end do array work once, and along contiguous memory."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

_REDUCTIONS: dict[object, Callable[..., Array]] = {
    jnp.add: jnp.sum,
    jnp.multiply: jnp.prod,
    jnp.maximum: jnp.max,
}


def once[Tree](value: Tree) -> Tree:
    """Compute ``value`` once; XLA would otherwise repeat the work in everything that reads it."""
    return lax.optimization_barrier(value)


def turned(values: Array, axes: tuple[int, ...] | None = None) -> Array:
    """Transpose ``values`` in memory. XLA would only relabel the axes, and read with strides."""
    values = values.transpose(axes)
    return once(values.ravel()).reshape(values.shape)


def fold(
    combine: Callable[[Array, Array], Array], parts: Array, axis: int = 0, most: int = 19
) -> Array:
    """Reduce ``parts`` along an axis with `jnp.add`, `jnp.multiply` or `jnp.maximum`.

    Up to ``most`` terms are written out, which XLA fuses with their inputs and vectorises along the
    other axes. It does neither for a reduction.
    """
    if parts.shape[axis] > most:
        return _REDUCTIONS[combine](parts, axis)
    return functools.reduce(combine, jnp.unstack(parts, axis=axis))
