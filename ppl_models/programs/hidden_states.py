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


def chain_tables(family: Distribution, value: Numbers, kept: Numbers) -> ChainTables | None:
    """None unless ``family`` is a `HiddenMarkov`. ``kept`` is false for a masked sequence."""
    if type(family) is not HiddenMarkov:
        return None
    # This checks the value's shape. Nothing is computed for it.
    jax.eval_shape(family.log_prob, value)
    steps = jnp.expand_dims(jnp.asarray(value), -family.event_dim)
    present = ~supports.is_missing(steps, family.emission.event_dim)[..., 0]
    present &= jnp.asarray(kept)[..., None]
    emissions = jnp.where(present[..., None], supports.log_density(family.emission, steps), 0)
    moves = safe_log(family.transition if family.transition.ndim > 2 else family.transition[None])
    return ChainTables(safe_log(family.initial), moves, emissions, present)


def mixture_tables(family: Distribution, value: Numbers, kept: Numbers) -> MixtureTables | None:
    """None unless ``family`` is a mixture. The components of a deep one are its first layer's."""
    if type(family) is DeepMixture:
        tables = _first_layer(family, value)
    elif type(family) in (dist.MixtureSameFamily, dist.MixtureGeneral):
        if kept is not True:
            cells = jnp.reshape(kept, np.shape(kept) + (1,) * family.event_dim)
            value = jnp.where(cells, value, family.support.feasible_like(value))
        weights = categorical_table(family.mixing_distribution)
        assert weights is not None
        tables = MixtureTables(weights, _component_densities(family, jnp.asarray(value)))
    else:
        return None
    return tables._replace(densities=jnp.where(jnp.asarray(kept)[..., None], tables.densities, 0))


def _component_densities(family: Distribution, value: Array) -> Float[Array, "*batch component"]:
    if isinstance(family, dist.MixtureSameFamily):
        by_component = jnp.expand_dims(value, family.mixture_dim)
        return jnp.asarray(family.component_distribution.log_prob(by_component))
    assert isinstance(family, dist.MixtureGeneral)
    parts = [supports.log_density(part, value) for part in family.component_distributions]
    return jnp.stack(jnp.broadcast_arrays(*parts), -1)


def _first_layer(family: DeepMixture, value: Numbers) -> MixtureTables:
    first, *deeper = family.layers

    def density(*arrays: Array) -> Array:
        alone = jnp.ones(1), *(array[None] for array in arrays)
        by_argument = map(list, zip(alone, *deeper, strict=True))
        return DeepMixture(*by_argument, validate_args=False).log_prob(value)

    densities = jax.vmap(density, out_axes=-1)(first.loc, first.loadings, first.noise)
    return MixtureTables(safe_log(first.weights), densities)


def topic_tables(family: Distribution, value: Numbers) -> MixtureTables | None:
    """Numbers for each document and topic that move as the topics' labels do. No density."""
    if type(family) is not TopicMixture:
        return None
    return MixtureTables(family.proportions, jnp.nan_to_num(value) @ safe_log(family.topics).T)


def categorical_table(family: Distribution) -> Float[Array, "*batch label"] | None:
    """A categorical's log-probabilities, with a finite gradient even where one of them is zero."""
    match family:
        case dist.CategoricalProbs():
            return safe_log(jnp.asarray(family.probs, float))
        case dist.CategoricalLogits():
            return jax.nn.log_softmax(jnp.asarray(family.logits, float))
    return None
