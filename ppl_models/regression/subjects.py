"""The parameters of subjects' random slopes: their sds, and their correlations."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import betaln
from jaxtyping import Bool, Float, Int
from numpyro.distributions import constraints

from ppl_models.core.arrays import Numbers, namespace
from ppl_models.core.parameters import Choices, Elementwise

# The shape of the LKJ prior. Its density vanishes at correlations of 1, so no estimate runs there.
LKJ_SHAPE = 2.0


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, kw_only=True)
class SlopeSds(Elementwise):
    """The sds ``[..., slope]`` of random slopes, per unit of the user's columns.

    The slopes multiply ``terms[:, columns] * scale + shift`` of a standardised design matrix.
    """

    columns: Int[np.ndarray, " slope"]
    scale: Float[np.ndarray, " slope"]
    shift: Float[np.ndarray, " slope"]

    def covariates(self, terms: Float[Numbers, "row term"]) -> Float[Numbers, "row slope"]:
        return (
            namespace(terms, self.columns).take(terms, self.columns, -1) * self.scale + self.shift
        )


class SymmetricBeta(dist.Distribution):
    """Beta(shape, shape), stretched to run from -1 to 1: a partial correlation under LKJ."""

    pytree_data_fields = ("concentration",)
    support = constraints.interval(-1.0, 1.0)

    def __init__(self, concentration: Numbers) -> None:
        self.concentration = concentration
        super().__init__(np.shape(concentration), validate_args=False)

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        shape = self.concentration
        return 2 * jax.random.beta(key, shape, shape, sample_shape + self.batch_shape) - 1

    def log_prob(self, value: Numbers, intermediates: object = None) -> jax.Array:
        shape = self.concentration
        return (shape - 1) * jnp.log1p(-(value**2)) - betaln(0.5, shape)


def pair_labels(terms: Sequence[str]) -> tuple[str, ...]:
    """Each pair of terms. Its correlation is partial, given the terms before the first."""
    return tuple(
        f"{terms[i]} and {terms[j]}" + (f" given {' and '.join(terms[:i])}" if i else "")
        for i, j in itertools.combinations(range(len(terms)), 2)
    )


def correlations(name: str, choices: Choices, is_used: Bool[np.ndarray, "... term"]) -> Elementwise:
    """The partial correlations ``[..., pair]``, whose weak prior makes their matrix LKJ."""
    n_terms = is_used.shape[-1]
    first, second = np.triu_indices(n_terms, 1)
    fixed = np.where(is_used[..., first] & is_used[..., second], choices.fixed_entries(name), 0)
    weak = SymmetricBeta(LKJ_SHAPE + (n_terms - 2 - first) / 2)
    return Elementwise.build(name, choices.prior(name), fixed, weak, domain=(-1, 1))


def correlated(independent: list[Numbers], partial: Float[Numbers, "... pair"]) -> list[Numbers]:
    """Standard normals with these partial correlations, made from ``independent`` ones."""
    pairs = list(itertools.combinations(range(len(independent)), 2))
    mixed = list(independent)
    for place, (i, j) in reversed(list(enumerate(pairs))):
        share = partial[..., place]
        mixed[j] = share * independent[i] + (1 - share**2) ** 0.5 * mixed[j]
    return mixed
