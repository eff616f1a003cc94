"""The multivariate normal as a family of observations, and the M-step that the t shares."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jaxtyping import Float

from ppl_models.core.newton import Joined
from ppl_models.core.parameters import Elementwise, Parameter, Values
from ppl_models.core.parameters.covariances import Covariances, whitener
from ppl_models.core.parameters.shared import pooled, unshared
from ppl_models.observations import multivariate_normal
from ppl_models.observations.family import Family
from ppl_models.observations.multivariate_normal.m_step import maximise_variance
from ppl_models.observations.multivariate_normal.structured import StructuredCovariances

Matrices = Covariances | StructuredCovariances


def normal_log_density(
    loc: Float[Array, "#row label column"],
    covariance: Float[Array, "1 label column column"],
    y: Float[Array, "row column"],
    partly_missing: bool,
) -> Float[Array, "row label"]:
    """The log density of each row's observed cells, about means that may vary by row."""
    if len(loc) == 1:
        return multivariate_normal.log_density(loc[0], covariance[0], y, has_missing=partly_missing)

    def of_residuals(loc: Float[Array, "row column"], covariance: Array) -> Array:
        zero = jnp.zeros_like(loc[:1])
        return multivariate_normal.log_density(
            zero, covariance[None], y - loc, has_missing=partly_missing
        )[:, 0]

    return jax.vmap(of_residuals, (1, 0), 1)(loc, covariance[0])


def maximise_jointly(
    moments: multivariate_normal.WeightedMoments,
    count: Float[Array, "*label"],
    matrix_name: str,
    values: Values,
    parameters: Mapping[str, Parameter],
    newton_steps: Array,
) -> Values:
    """The best ``loc`` given the matrices, and then the best matrices, for ``count`` rows.

    Either may be shared, and the labels may lie on several axes.
    """
    loc, loc_parameter = values["loc"], parameters["loc"]
    matrix, matrix_parameter = values[matrix_name], parameters[matrix_name]
    whiten = whitener(matrix)[0]
    precision, weight, total = whiten.mT @ whiten, moments.gram, moments.cross

    def gain(new: Values) -> Array:
        shift = (new["loc"] - loc)[..., None]
        return (shift * (precision @ (total - weight * shift / 2))).sum()

    sums = (weight + 1e-10) * precision, precision @ total
    shift = jnp.linalg.solve(*(pooled(loc_parameter, part) for part in sums))[..., 0]
    joined = Joined({"loc": loc_parameter})
    new_loc = joined.improve(gain, {"loc": loc}, newton_steps, {"loc": loc + shift})[0]["loc"]

    scatter = moments.minus((new_loc - loc)[..., None]).square
    one = unshared(matrix_parameter)
    assert isinstance(one, Matrices)
    count, scatter = pooled(matrix_parameter, count), pooled(matrix_parameter, scatter)
    best = maximise_variance(count, scatter, matrix[: len(count)], one, newton_steps)
    is_informed = (count > 1e-100) | (not one.is_flat)
    return {"loc": new_loc, matrix_name: jnp.where(is_informed[..., None, None], best, matrix)}


class MultivariateNormal(Family):
    """The multivariate normal. Missing cells are integrated out."""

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
        return normal_log_density(
            arguments["loc"], arguments["covariance_matrix"], y, partly_missing
        )

    def statistics(
        self, values: Values, y: Array, weights: Array, *, partly_missing: bool
    ) -> multivariate_normal.WeightedMoments:
        loc, covariance = values["loc"], values["covariance_matrix"]
        return multivariate_normal.expected_moments(
            loc, covariance, y, weights, has_missing=partly_missing
        )

    def maximum(
        self,
        values: Values,
        statistics: multivariate_normal.WeightedMoments,
        parameters: Mapping[str, Parameter],
        newton_steps: Array,
    ) -> Values:
        name = "covariance_matrix"
        loc, matrix = parameters["loc"], parameters[name]
        if isinstance(loc, Elementwise) and isinstance(matrix, Matrices) and len(loc.shape) == 2:
            current = values["loc"], values[name]
            best = multivariate_normal.maximise(statistics, *current, loc, matrix, newton_steps)
            return dict(zip(self.arguments, best, strict=True))
        count = statistics.gram[..., 0, 0]
        return maximise_jointly(statistics, count, name, values, parameters, newton_steps)

    def distribution(self, arguments: Values) -> dist.Distribution:
        return self.make(arguments["loc"], arguments["covariance_matrix"], validate_args=False)

    def rough(
        self, mean: np.ndarray, variance: np.ndarray, rng: np.random.Generator | None
    ) -> Values:
        return {"loc": mean, "covariance_matrix": variance[:, None] * np.eye(mean.shape[1])}

    def probability_below(self, arguments: Values, y: Array) -> Array:
        scale = jnp.sqrt(jnp.diagonal(arguments["covariance_matrix"], 0, -2, -1))
        return jax.scipy.special.ndtr((y - arguments["loc"]) / scale)
