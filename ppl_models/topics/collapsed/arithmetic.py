"""Arithmetic on expected counts, which the documents' and the words' halves of a sweep share."""

import jax.numpy as jnp
from jax import Array


def extrapolate(counts: Array, before: Array, prior: Array, momentum: Array) -> Array:
    """Extend the last step by ``momentum``, on the log scale so that counts stay positive."""
    return counts * jnp.exp(momentum * jnp.log((counts + prior) / (before + prior)))


def _digamma_gap(low: Array, high: Array) -> Array:
    """digamma(high + 1) - digamma(low + 1), by a series that is far cheaper than the function."""
    low, high = low + 0.5, high + 0.5
    return jnp.log(high / low) + (1 / (high**2 + 0.11) - 1 / (low**2 + 0.11)) / 24


def expected_tables(counts: Array, certain: Array, alpha: Array) -> Array:
    """alpha E[digamma(alpha + n) - digamma(alpha)], for expected counts of which some are certain.

    That is the number of tables in the Chinese restaurant process, which Minka's update needs.
    A topic's weight in a document is close to a Gamma of mean alpha + counts and shape alpha +
    certain. That is exact both when every token is sure of its topic and when none has any idea.
    """
    shape = alpha + certain
    logs = jnp.log((alpha + counts) / shape) + _digamma_gap(alpha, shape)
    return alpha * logs + certain / shape


def column_sums(values: Array) -> Array:
    """The sum down the first axis, as a product, which XLA does far faster."""
    return (jnp.ones(len(values), values.dtype) @ values).astype(float)
