"""The multivariate Student t, as a normal whose precision is scaled by a gamma variable ``u``.

EM treats ``u`` as missing. Its expectation weighs each row, so that outliers count for little.
"""

from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import digamma
from jaxtyping import Float

from ppl_models.core.arrays import Numbers
from ppl_models.core.newton import Joined
from ppl_models.core.parameters import Parameter, Values
from ppl_models.observations import multivariate_normal
from ppl_models.observations.densities import log_rising_excess, stirling_error
from ppl_models.observations.family import Family
from ppl_models.observations.multivariate import maximise_jointly, normal_log_density

type ByLabel = Float[Array, "row label"]


class _Distances(NamedTuple):
    """A normal's log density at its mean, and the squared distance from it, over ``size`` cells."""

    peak: Array
    squared: Array
    size: Array

    def log_density(self, df: Array) -> Array:
        tail = (df + self.size) / 2 * jnp.log1p(self.squared / df)
        return self.peak + log_rising_excess(df / 2, self.size / 2) - tail


def _distances(loc: Array, matrix: Array, y: Array, partly_missing: bool) -> _Distances:
    """The `_Distances` of each row, which are zero for a wholly missing one.

    The arguments are ``[row or 1, label, ...]``.
    """
    size = (~jnp.isnan(y)).sum(1, keepdims=True)
    at_mean = 0 * y if partly_missing else jnp.zeros_like(y[:1])
    peak = normal_log_density(jnp.zeros_like(matrix[..., 0]), matrix, at_mean, partly_missing)
    peak = jnp.where(size > 0, peak, 0)
    squared = 2 * (peak - normal_log_density(loc, matrix, y, partly_missing))
    return _Distances(peak, squared, size)


class PartlyObservedT(dist.Distribution):
    """The marginal of a multivariate t over the cells that are ``present``."""

    pytree_data_fields = ("df", "loc", "scale_matrix", "present")
    arg_constraints: ClassVar = {
        "df": dist.constraints.positive,
        "loc": dist.constraints.real_vector,
        "scale_matrix": dist.constraints.positive_definite,
        "present": dist.constraints.independent(dist.constraints.boolean, 1),
    }
    support = dist.constraints.real_vector

    def __init__(self, df: Array, loc: Array, scale_matrix: Array, present: Array) -> None:
        shapes = df.shape, loc.shape[:-1], scale_matrix.shape[:-2], present.shape[:-1]
        batch, event = jnp.broadcast_shapes(*shapes), loc.shape[-1:]
        # A ``scan`` stacks the fields, which must then agree in their batch axes.
        self.df, self.loc = jnp.broadcast_to(df, batch), jnp.broadcast_to(loc, batch + event)
        self.scale_matrix = jnp.broadcast_to(scale_matrix, batch + event + event)
        self.present = jnp.broadcast_to(present, batch + event)
        super().__init__(batch, event, validate_args=False)

    def log_prob(self, value: Numbers, intermediates: object = None) -> Array:
        present, size = self.present, self.present.sum(-1)
        both = present[..., :, None] & present[..., None, :]
        root = jnp.linalg.cholesky(jnp.where(both, self.scale_matrix, np.eye(present.shape[-1])))
        residuals = jnp.where(present, value - self.loc, 0)
        white = jnp.vectorize(
            lambda root, residual: solve_triangular(root, residual, lower=True),
            signature="(n,n),(n)->(n)",
        )(root, residuals)
        peak = -jnp.log(jnp.diagonal(root, 0, -2, -1)).sum(-1) - size * np.log(2 * np.pi) / 2
        return _Distances(peak, (white**2).sum(-1), size).log_density(self.df)


class _Sums(NamedTuple):
    """``moments`` weigh the rows by ``u``, and ``divergence`` is the sum of ``u - 1 - log u``."""

    moments: multivariate_normal.WeightedMoments
    weight: Float[Array, " label"]
    divergence: Float[Array, " label"]


class MultivariateStudentT(Family):
    """The multivariate Student t. Missing cells are integrated out."""

    is_vector = has_closed_form = True

    def distribution(self, arguments: Values) -> dist.Distribution:
        root = jnp.linalg.cholesky(arguments["scale_matrix"])
        return self.make(arguments["df"], arguments["loc"], root, validate_args=False)

    def given_missing(self, arguments: Values, y: Array) -> tuple[dist.Distribution, Array]:
        return PartlyObservedT(**arguments, present=~jnp.isnan(y)), jnp.nan_to_num(y)

    def log_density(self, arguments: Values, y: Array, *, partly_missing: bool) -> ByLabel:
        distances = _distances(arguments["loc"], arguments["scale_matrix"], y, partly_missing)
        return distances.log_density(arguments["df"])

    def rough(
        self, mean: np.ndarray, variance: np.ndarray, rng: np.random.Generator | None
    ) -> Values:
        matrix = variance[:, None] / 2 * np.eye(mean.shape[1])
        return {"loc": mean, "scale_matrix": matrix, "df": np.full(len(mean), 6.0)}

    def probability_below(self, arguments: Values, y: Array) -> Array:
        scale = jnp.sqrt(jnp.diagonal(arguments["scale_matrix"], 0, -2, -1))
        marginal = dist.StudentT(arguments["df"][..., None], arguments["loc"], scale)
        return jnp.asarray(marginal.cdf(y))

    def statistics(
        self, values: Values, y: Array, weights: ByLabel, *, partly_missing: bool
    ) -> _Sums:
        loc, matrix, df = values["loc"], values["scale_matrix"], values["df"]
        _, squared, size = _distances(loc[None], matrix[None], y, partly_missing)
        weights, u = jnp.where(size > 0, weights, 0), (df + size) / (df + squared)

        def moments_of(loc: Array, y: Array, weights: Array) -> multivariate_normal.WeightedMoments:
            return multivariate_normal.expected_moments(
                loc, matrix, y, weights, has_missing=partly_missing
            )

        moments = moments_of(loc, y, weights * u)
        if partly_missing:
            # The missing cells' conditional covariance is over u, and so is not weighed by it.
            unseen = moments_of(0 * loc, 0 * y, weights * (1 - u)).square
            moments = moments._replace(square=moments.square + unseen)
        shape = (df + np.arange(y.shape[1] + 1)[:, None]) / 2
        divergence = u - 1 - jnp.log(u) + (jnp.log(shape) - digamma(shape))[size[:, 0]]
        return _Sums(moments, weights.sum(0), (weights * divergence).sum(0))

    def maximum(
        self,
        values: Values,
        statistics: _Sums,
        parameters: Mapping[str, Parameter],
        newton_steps: Array,
    ) -> Values:
        moments, count, divergence = statistics

        def gain(new: Values) -> Array:
            half = new["df"] / 2
            return (count * (jnp.log(half) / 2 - stirling_error(half)) - half * divergence).sum()

        df = Joined({"df": parameters["df"]}).improve(gain, values, newton_steps)[0]
        return (
            maximise_jointly(moments, count, "scale_matrix", values, parameters, newton_steps) | df
        )
