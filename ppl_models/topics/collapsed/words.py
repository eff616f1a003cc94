"""The words' half of a sweep: the parts' expected counts, added up and turned into topics."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ppl_models.core.arrays import Numbers
from ppl_models.execution.runtime import compiled
from ppl_models.topics.collapsed.arithmetic import column_sums, expected_tables, extrapolate


class WordState(NamedTuple):
    """Expected counts, the next sweep's topics, two sums for beta, and 1 / (n_k + V beta)."""

    counts: Float[Numbers, "word topic"]
    topics: Float[Numbers, "word topic"]
    log_topics: Float[Numbers, ""]
    tables: Float[Numbers, ""]
    unit: Float[Numbers, " topic"]


class WordPrior(NamedTuple):
    """The topics' prior is Dirichlet(beta x weights). ``fixed`` is None if every entry is free."""

    weights: Float[Numbers, "#word #topic"]
    fixed: Float[Numbers, "word topic"] | None


@compiled
def word_step(
    _: None,
    parts: list[Array],
    shares: Array,
    before: Array,
    prior: WordPrior,
    beta: Array,
    momentum: Array,
) -> WordState:
    """Add up ``shares`` of the ``parts``, and turn these counts into topics."""
    dtype = before.dtype
    counts = sum(share * part for share, part in zip(shares.astype(dtype), parts, strict=True))
    assert isinstance(counts, Array)
    free = True if prior.fixed is None else jnp.isnan(prior.fixed)
    concentration = beta.astype(dtype) * jnp.where(free, prior.weights, 1)
    guess = jnp.where(
        free,
        extrapolate(counts, before, concentration, momentum.astype(dtype)) + concentration,
        0,
    )
    unit = 1 / jnp.maximum(column_sums(guess), 1e-30).astype(dtype)
    topics = guess * unit
    log_topics = column_sums(prior.weights * jnp.log(jnp.where(free, topics, 1))).sum()
    if prior.fixed is not None:
        remainder = jnp.where(jnp.any(free, 0), 1 - jnp.nansum(prior.fixed, 0), 0)
        topics, unit = jnp.where(free, topics * remainder, prior.fixed), unit * remainder
    # Summing r^2 by word would double a sweep's cost. This is exact for a word that occurs once.
    squares = counts**2 / jnp.maximum(counts @ jnp.ones(counts.shape[1], dtype), 1e-9)[:, None]
    tables = column_sums(jnp.where(free, expected_tables(counts, squares, concentration), 0)).sum()
    return WordState(counts, topics, log_topics, tables, unit)
