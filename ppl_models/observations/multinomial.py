"""Counts over several columns, given each row's total."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from jax import Array
from jaxtyping import Float

from ppl_models.core.arrays import Numbers
from ppl_models.core.parameters import Values
from ppl_models.observations.family import Family
from ppl_models.tables import columns


class RowMultinomial(dist.Distribution):
    """A multinomial whose total is data. NumPyro's is static, so it cannot vary in a ``scan``."""

    pytree_data_fields = ("probs", "total_count")
    arg_constraints = dist.MultinomialProbs.arg_constraints
    support = dist.constraints.independent(dist.constraints.nonnegative_integer, 1)

    def __init__(self, probs: Float[Array, "*batch column"], total_count: Array) -> None:
        batch_shape = jnp.broadcast_shapes(probs.shape[:-1], total_count.shape)
        self.probs = jnp.broadcast_to(probs, (*batch_shape, probs.shape[-1]))
        self.total_count = jnp.broadcast_to(total_count, batch_shape)
        super().__init__(batch_shape, probs.shape[-1:], validate_args=False)

    def log_prob(self, value: Numbers, intermediates: object = None) -> Array:
        plain = dist.MultinomialProbs(self.probs, self.total_count, validate_args=False)
        return plain.log_prob(value)


class Multinomial(Family):
    """Counts over several columns. Each row's total is taken as given."""

    is_vector = True

    def read(
        self, named: list[pd.Series], given: Values, symbols: tuple[Hashable, ...]
    ) -> np.ndarray:
        y = super().read(named, {}, symbols)
        for column, missing in zip(named, np.isnan(y).T, strict=True):
            partly = missing & ~np.isnan(y).all(1)
            columns.refuse_rows(
                column,
                partly,
                "is missing beside other counts",
                "Fill it in, or mark the whole row missing.",
            )
        return y

    def given_missing(self, arguments: Values, y: Array) -> tuple[dist.Distribution, Array]:
        y = jnp.nan_to_num(y)
        return RowMultinomial(arguments["probs"], y.sum(-1)), y

    def log_density(self, arguments: Values, y: Array, *, partly_missing: bool) -> Array:
        y, gammaln = jnp.nan_to_num(y[:, None]), jax.scipy.special.gammaln
        impossible = (arguments["probs"] == 0) & (y > 0)
        terms = y * jnp.log(jnp.where(arguments["probs"] == 0, 1, arguments["probs"])) - gammaln(
            y + 1
        )
        return jnp.where(impossible.any(-1), -jnp.inf, gammaln(y.sum(-1) + 1) + terms.sum(-1))

    def sample(self, arguments: Values, key: Array) -> Array:
        return jax.random.multinomial(key, arguments["total_count"], arguments["probs"])
