"""Families that need more than one entry, such as those over several columns."""

import math
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from jax import Array
from jaxtyping import Float

from ppl_models.core.parameters import Elementwise, Parameter, Values
from ppl_models.core.parameters.covariances import Covariances
from ppl_models.observations import multivariate_normal
from ppl_models.observations.family import Family
from ppl_models.observations.multivariate_normal.structured import StructuredCovariances
from ppl_models.tables import columns


class Gamma(Family):
    def sample(self, arguments: Values, key: Array) -> Array:
        """A draw under a tiny concentration stays positive, where it would underflow to zero."""
        drawn = super().sample(arguments, key)
        return jnp.maximum(drawn, jnp.finfo(drawn.dtype).tiny)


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

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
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


class MultivariateNormal(Family):
    """Missing cells are integrated out."""

    is_vector = has_closed_form = True

    def given_missing(self, arguments: Values, y: Array) -> tuple[dist.Distribution, Array]:
        """A missing cell becomes an independent normal whose density at its value, 0, is 1."""
        present, alone = ~jnp.isnan(y), jnp.eye(y.shape[-1]) / (2 * math.pi)
        both = present[..., :, None] & present[..., None, :]
        marginal = {
            "loc": jnp.where(present, arguments["loc"], 0),
            "covariance_matrix": jnp.where(both, arguments["covariance_matrix"], alone),
        }
        return self.distribution(marginal), jnp.nan_to_num(y)

    def log_density(self, arguments: Values, y: Array, *, partly_missing: bool) -> Array:
        loc, covariance = arguments["loc"], arguments["covariance_matrix"][0]
        if len(loc) == 1:
            return multivariate_normal.log_density(
                loc[0], covariance, y, has_missing=partly_missing
            )

        def of_residuals(loc: Float[Array, "row column"], covariance: Array) -> Array:
            zero = jnp.zeros_like(loc[:1])
            return multivariate_normal.log_density(
                zero, covariance[None], y - loc, has_missing=partly_missing
            )[:, 0]

        return jax.vmap(of_residuals, (1, 0), 1)(loc, covariance)

    def statistics(self, values: Values, y: Array, weights: Array, *, partly_missing: bool) -> Any:
        loc, covariance = values["loc"], values["covariance_matrix"]
        return multivariate_normal.expected_moments(
            loc, covariance, y, weights, has_missing=partly_missing
        )

    def maximum(
        self,
        values: Values,
        statistics: Any,
        parameters: Mapping[str, Parameter],
        newton_steps: Array,
    ) -> tuple[Values, bool]:
        loc, covariance = parameters["loc"], parameters["covariance_matrix"]
        assert isinstance(loc, Elementwise)
        assert isinstance(covariance, Covariances | StructuredCovariances)
        best = multivariate_normal.maximise(
            statistics, values["loc"], values["covariance_matrix"], loc, covariance, newton_steps
        )
        return dict(zip(self.arguments, best, strict=True)), True

    def distribution(self, arguments: Values) -> Any:
        return self.make(arguments["loc"], arguments["covariance_matrix"], validate_args=False)

    def rough(self, mean: np.ndarray, variance: np.ndarray, rng: Any) -> Values:
        return {"loc": mean, "covariance_matrix": variance[:, None] * np.eye(mean.shape[1])}

    def probability_below(self, arguments: Values, y: Array) -> Array:
        scale = jnp.sqrt(jnp.diagonal(arguments["covariance_matrix"], 0, -2, -1))
        return jax.scipy.special.ndtr((y - arguments["loc"]) / scale)
