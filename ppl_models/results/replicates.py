"""Draw from any NumPyro distribution a replicate that is shaped like an observed value.

Some distributions score values of any size, and cannot know how large a sample should be: a
sequence has a length, and a vector of counts a total. A replicate takes these from the value.
"""

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Int
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.transforms import ComposeTransform


class SizedByValue(Distribution):
    """A distribution whose `log_prob` takes values of other sizes than those that it samples."""

    def like(self, value: ArrayLike) -> Distribution:
        """This distribution, with samples of the same sizes as ``value``."""
        raise NotImplementedError


def draw_counts(
    key: Array, total: ArrayLike, probs: Float[Array, "*batch category"], shape: tuple[int, ...]
) -> Int[Array, "*shape category"]:
    """Draw from a multinomial whose ``total`` may be traced, which NumPyro's sampler refuses."""
    probs = jnp.broadcast_to(probs, (*shape, probs.shape[-1]))
    return jax.random.multinomial(key, jnp.broadcast_to(total, shape), probs).astype(int)


def total_of(counts: ArrayLike) -> Int[Array, "*batch"]:
    """The sum of each vector of counts, in which padding by NaN or negative numbers counts as 0."""
    counts = jnp.asarray(counts)
    return jnp.where(counts > 0, counts, 0).sum(-1).round().astype(int)


class _Counts(Distribution):
    """A sampler of multinomial counts with given totals, whose probabilities are drawn first."""

    support = constraints.independent(constraints.nonnegative_integer, 1)

    def __init__(self, probs: Distribution, total: Int[Array, "*batch"]) -> None:
        self.probs, self.total = probs, total
        batch_shape = jnp.broadcast_shapes(probs.batch_shape, total.shape)
        super().__init__(batch_shape, probs.event_shape, validate_args=False)

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        assert key is not None
        probs_key, counts_key = jax.random.split(key)
        shape = (*sample_shape, *self.batch_shape)
        probs = jnp.asarray(self.probs.expand(shape).sample(probs_key))
        return draw_counts(counts_key, self.total, probs, shape)


def _resized(family: Distribution, value: Array) -> Distribution:
    match family:
        case SizedByValue():
            return family.like(value)
        case dist.ExpandedDistribution() | dist.MaskedDistribution():
            return sized_like(family.base_dist, value)
        case dist.Independent():
            return sized_like(family.base_dist, value).to_event(family.reinterpreted_batch_ndims)
        case dist.MultinomialProbs() | dist.MultinomialLogits():
            return _Counts(dist.Delta(family.probs, event_dim=1), total_of(value))
        case dist.DirichletMultinomial():
            return _Counts(dist.Dirichlet(family.concentration), total_of(value))
        case dist.GaussianRandomWalk():
            return dist.GaussianRandomWalk(family.scale, value.shape[-1])
        case dist.MixtureSameFamily():
            by_component = jnp.expand_dims(value, family.mixture_dim)
            components = sized_like(family.component_distribution, by_component)
            return dist.MixtureSameFamily(family.mixing_distribution, components)
        case dist.MixtureGeneral():
            parts = [sized_like(part, value) for part in family.component_distributions]
            return dist.MixtureGeneral(family.mixing_distribution, parts, support=family.support)
        # Its subclasses, such as LogNormal, have fixed sizes and may have samplers of their own.
        case dist.TransformedDistribution() if type(family) is dist.TransformedDistribution:
            inner = jnp.asarray(ComposeTransform(family.transforms).inv(value))
            base = sized_like(family.base_dist, inner)
            return dist.TransformedDistribution(base, family.transforms)
    return family


def sized_like(family: Distribution, value: Array) -> Distribution:
    """A distribution to sample in place of ``family``, with the batch and sizes of ``value``.

    It looks through plates, masks, mixtures and transforms, however they are nested.
    """
    sized = _resized(family, value)
    observed = value.shape[: max(value.ndim - family.event_dim, 0)]
    return sized.expand(jnp.broadcast_shapes(sized.batch_shape, family.batch_shape, observed))


def replicate(family: Distribution, value: ArrayLike, key: Array) -> Array:
    """A draw from ``family`` that is shaped like ``value``, and is NaN wherever that is."""
    value = jnp.asarray(value)
    drawn = jnp.asarray(sized_like(family, value).sample(key))
    if jnp.issubdtype(value.dtype, jnp.floating):
        return jnp.where(jnp.isnan(value), jnp.nan, drawn)
    return drawn
