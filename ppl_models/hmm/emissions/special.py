"""Families that need more than one entry, such as those over several columns."""

import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from ppl_models.core.parameters import Values
from ppl_models.core.parameters.covariances import whitener
from ppl_models.hmm.emissions.family import Family
from ppl_models.tables import columns


class Gamma(Family):
    def sample(self, arguments: Values, key: Array) -> Array:
        """A draw under a tiny concentration stays positive, where it would underflow to zero."""
        drawn = super().sample(arguments, key)
        return jnp.maximum(drawn, jnp.finfo(drawn.dtype).tiny)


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

    def log_density(self, arguments: Values, y: Array) -> Array:
        y, gammaln = jnp.nan_to_num(y), jax.scipy.special.gammaln
        impossible = (arguments["probs"] == 0) & (y > 0)
        terms = y * jnp.log(jnp.where(arguments["probs"] == 0, 1, arguments["probs"])) - gammaln(
            y + 1
        )
        return jnp.where(impossible.any(-1), -jnp.inf, gammaln(y.sum(-1) + 1) + terms.sum(-1))

    def sample(self, arguments: Values, key: Array) -> Array:
        return jax.random.multinomial(key, arguments["total_count"], arguments["probs"])


class MultivariateNormal(Family):
    """Missing cells are integrated out."""

    is_vector = True

    def log_density(self, arguments: Values, y: Array) -> Array:
        present, covariance = ~jnp.isnan(y), arguments["covariance_matrix"]
        if "partial" in arguments:
            both = present[..., :, None] & present[..., None, :]
            covariance = jnp.where(both, covariance, jnp.eye(y.shape[-1]))
        whiten, log_determinant = whitener(covariance)
        offset = jnp.where(present, jnp.nan_to_num(y) - arguments["loc"], 0)
        squares = (jnp.einsum("...ij,...j->...i", whiten, offset) ** 2).sum(-1)
        return jnp.where(
            present.any(-1),
            -(squares + log_determinant + present.sum(-1) * math.log(2 * math.pi)) / 2,
            0,
        )

    def distribution(self, arguments: Values) -> Any:
        return self.make(arguments["loc"], arguments["covariance_matrix"], validate_args=False)

    def rough(self, mean: np.ndarray, variance: np.ndarray, rng: Any) -> Values:
        return {"loc": mean, "covariance_matrix": variance[:, None] * np.eye(mean.shape[1])}

    def probability_below(self, arguments: Values, y: Array) -> Array:
        scale = jnp.sqrt(jnp.diagonal(arguments["covariance_matrix"], 0, -2, -1))
        return jax.scipy.special.ndtr((y - arguments["loc"]) / scale)
