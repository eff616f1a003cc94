"""The states inside a distribution, as the log-probabilities that summing them out would use."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jaxtyping import Bool, Float
from numpyro.distributions import Distribution

from ppl_models.core.arrays import Numbers, safe_log
from ppl_models.distributions import DeepMixture, HiddenMarkov, TopicMixture
from ppl_models.hmm import supports


class ChainTables(NamedTuple):
    """The log-probabilities of a hidden Markov chain, and which of its steps have data."""

    initial: Float[Array, "*batch state"]
    moves: Float[Array, "*batch #move state state"]
    emissions: Float[Array, "*batch step state"]
    present: Bool[Array, "*batch step"]


class MixtureTables(NamedTuple):
    """The log weight of each component, and the log density of the value under it."""

    weights: Float[Array, "*batch component"]
    densities: Float[Array, "*batch component"]


def chain_tables(distribution: Distribution, value: Numbers, kept: Numbers) -> ChainTables | None:
    """The tables of a `HiddenMarkov`, or else None. ``kept`` is false for a masked sequence."""
    if type(distribution) is not HiddenMarkov:
        return None
    # This checks the value's shape. Nothing is computed for it.
    jax.eval_shape(distribution.log_prob, value)
    steps = jnp.expand_dims(jnp.asarray(value), -distribution.event_dim)
    present = ~supports.is_missing(steps, distribution.emission.event_dim)[..., 0]
    present &= jnp.asarray(kept)[..., None]
    emissions = jnp.where(present[..., None], supports.log_density(distribution.emission, steps), 0)
    moves = safe_log(
        distribution.transition
        if distribution.transition.ndim > 2
        else distribution.transition[None]
    )
    return ChainTables(safe_log(distribution.initial), moves, emissions, present)


def mixture_tables(
    distribution: Distribution, value: Numbers, kept: Numbers
) -> MixtureTables | None:
    """The tables of a mixture, or else None. A deep one's components are its first layer's."""
    if type(distribution) is DeepMixture:
        tables = _first_layer(distribution, value)
    elif type(distribution) in (dist.MixtureSameFamily, dist.MixtureGeneral):
        if kept is not True:
            cells = jnp.reshape(kept, np.shape(kept) + (1,) * distribution.event_dim)
            value = jnp.where(cells, value, distribution.support.feasible_like(value))
        weights = categorical_table(distribution.mixing_distribution)
        assert weights is not None
        tables = MixtureTables(weights, _component_densities(distribution, jnp.asarray(value)))
    else:
        return None
    return tables._replace(densities=jnp.where(jnp.asarray(kept)[..., None], tables.densities, 0))


def _component_densities(
    distribution: Distribution, value: Array
) -> Float[Array, "*batch component"]:
    if isinstance(distribution, dist.MixtureSameFamily):
        by_component = jnp.expand_dims(value, distribution.mixture_dim)
        return jnp.asarray(distribution.component_distribution.log_prob(by_component))
    assert isinstance(distribution, dist.MixtureGeneral)
    parts = [supports.log_density(part, value) for part in distribution.component_distributions]
    return jnp.stack(jnp.broadcast_arrays(*parts), -1)


def _first_layer(distribution: DeepMixture, value: Numbers) -> MixtureTables:
    first, *deeper = distribution.layers

    def density(*arrays: Array) -> Array:
        alone = jnp.ones(1), *(array[None] for array in arrays)
        by_argument = map(list, zip(alone, *deeper, strict=True))
        return DeepMixture(*by_argument, validate_args=False).log_prob(value)

    densities = jax.vmap(density, out_axes=-1)(first.loc, first.loadings, first.noise)
    return MixtureTables(safe_log(first.weights), densities)


def topic_tables(distribution: Distribution, value: Numbers) -> MixtureTables | None:
    """Tables for finding a `TopicMixture`'s labels, or else None.

    They are permuted as the topics are, but are not terms of its density.
    """
    if type(distribution) is not TopicMixture:
        return None
    return MixtureTables(
        distribution.proportions, jnp.nan_to_num(value) @ safe_log(distribution.topics).T
    )


def categorical_table(distribution: Distribution) -> Float[Array, "*batch label"] | None:
    """A categorical's log-probabilities, with a finite gradient even where one of them is zero."""
    match distribution:
        case dist.CategoricalProbs():
            return safe_log(jnp.asarray(distribution.probs, float))
        case dist.CategoricalLogits():
            return jax.nn.log_softmax(jnp.asarray(distribution.logits, float))
    return None
