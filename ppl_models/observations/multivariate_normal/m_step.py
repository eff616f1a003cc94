"""The M-step from weighted moments: the means given the covariances, and then the covariances.

Each update is in closed form under flat and conjugate priors, and a few Newton steps under any
other. None lowers the expected log-likelihood plus the log prior, or moves a fixed entry.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jaxtyping import Bool, Float

from ppl_models.core.newton import Joined
from ppl_models.core.parameters import Elementwise, Parameter
from ppl_models.core.parameters.covariances import Covariances, whitener
from ppl_models.observations.multivariate_normal.moments import WeightedMoments
from ppl_models.observations.multivariate_normal.pooled import CorrelatedMeans
from ppl_models.observations.multivariate_normal.structured import StructuredCovariances
from ppl_models.observations.multivariate_normal.structured_step import maximise_structured
from ppl_models.observations.multivariate_normal.variances import WeakVariances

# These keep the coefficients of a label that has no rows where they are, and its variances finite.
_RIDGE, _TINY = 1e-10, 1e-100


def maximise(
    moments: WeightedMoments,
    loc: Float[Array, "label column"],
    covariance: Float[Array, "label column column"],
    loc_parameter: Elementwise,
    covariance_parameter: Covariances | StructuredCovariances,
    newton_steps: Array | int,
) -> tuple[Float[Array, "label column"], Float[Array, "label column column"]]:
    """Return a better ``loc`` and ``covariance``, from the `expected_moments` at these."""
    new_loc = maximise_means(moments, loc, covariance, loc_parameter, newton_steps)
    scatter = moments.minus((new_loc - loc)[..., None]).square
    best = maximise_variance(moments.count, scatter, covariance, covariance_parameter, newton_steps)
    if isinstance(covariance_parameter, StructuredCovariances):
        return new_loc, best
    # A label with neither rows nor a prior keeps its covariance, and so can win rows back.
    is_informed = (moments.count > _TINY) | (not covariance_parameter.is_flat)
    return new_loc, jnp.where(is_informed[:, None, None], best, covariance)


def maximise_means(
    moments: WeightedMoments,
    loc: Float[Array, "label column"],
    covariance: Float[Array, "label column ..."],
    parameter: Elementwise,
    newton_steps: Array | int,
) -> Float[Array, "label column"]:
    """Return the best means given the covariances, which are matrices or their diagonals."""
    is_diagonal = covariance.ndim == 2
    if is_diagonal or (parameter.is_flat and parameter.size == loc.size):
        # With no prior or fixed entry to weigh them against, means do not depend on the covariance.
        noise = covariance if is_diagonal else jnp.ones(loc.shape)
        return maximise_coefficients(moments, [loc], noise, [parameter], newton_steps)[0][0]

    whiten, prior = whitener(covariance)[0], normal_prior(parameter, loc)
    precision = whiten.mT @ whiten
    curvature, slope = (moments.gram + _RIDGE) * precision, (precision @ moments.cross)[..., 0]
    if isinstance(parameter, CorrelatedMeans):
        pull = (parameter.origin - loc) @ parameter.precision
        return loc + solve_free(curvature + parameter.precision, slope + pull, prior.free)
    matrix = curvature + prior.precision[..., None] * np.eye(loc.shape[1])
    best = loc + solve_free(matrix, slope + prior.gradient, prior.free)

    def gain(value: Array) -> Array:
        shift = value - loc
        return ((slope - (curvature * shift[:, None]).sum(-1) / 2) * shift).sum()

    return best if _is_conjugate(parameter) else _by_newton(gain, best, parameter, newton_steps)


def maximise_coefficients(
    moments: WeightedMoments,
    values: Sequence[Array],
    noise: Float[Array, "label column"],
    parameters: Sequence[Elementwise],
    newton_steps: Array | int,
) -> tuple[list[Array], Float[Array, "label column term"]]:
    """Regress each column on the terms, given its ``noise`` variance.

    ``values`` holds the intercepts ``[label, column]``, and then any slopes ``[label, column,
    factor]``. Returns the new ones, and their change as one array.
    """

    def joined(parts: Iterable[Array]) -> Array:
        return jnp.concatenate([part.reshape(*noise.shape[:2], -1) for part in parts], -1)

    before = joined(values)
    precision, gradient, free = map(
        joined, zip(*map(normal_prior, parameters, values), strict=True)
    )
    variance, identity = noise[..., None], np.eye(before.shape[-1])
    matrix = moments.gram[:, None] + (variance * precision + _RIDGE)[..., None] * identity
    after = before + solve_free(matrix, moments.cross + variance * gradient, free)
    best = [after[..., 0], after[..., 1:]][: len(values)]

    def gain(i: int, value: Array) -> Array:
        shift = joined([*best[:i], value, *best[i + 1 :]]) - before
        return ((moments.cross - shift @ moments.gram / 2) * shift / variance).sum()

    for i, parameter in enumerate(parameters):
        if not _is_conjugate(parameter):
            best[i] = _by_newton(functools.partial(gain, i), best[i], parameter, newton_steps)
    return best, joined(best) - before


def maximise_variance(
    count: Array,
    scatter: Array,
    variance: Array,
    parameter: Covariances | Elementwise | StructuredCovariances,
    newton_steps: Array | int,
) -> Array:
    """Return the best covariance matrices or variances, given sums of squares about the means."""
    plain = parameter.unstructured if isinstance(parameter, StructuredCovariances) else parameter
    if plain.prior is not None:
        is_matrix = isinstance(plain, Covariances) or variance.ndim == 3
        gain = functools.partial(_matrix_gain if is_matrix else _diagonal_gain, count, scatter)
        return _by_newton(gain, variance, parameter, newton_steps) if parameter.size else variance
    if isinstance(parameter, StructuredCovariances):
        return maximise_structured(count.ravel(), scatter, variance, parameter, newton_steps)
    if isinstance(parameter, Covariances):
        total = (count + parameter.count + _TINY)[..., None, None]
        scatter += parameter.prior_scatter(variance)
        return parameter.nearest((scatter + scatter.mT) / 2 / total)
    if isinstance(parameter, WeakVariances):
        count = count + parameter.count
        scatter = jnp.maximum(scatter, 0) + parameter.prior_scatter(variance)
    return parameter.nearest(scatter / (count + _TINY))


def _matrix_gain(count: Array, scatter: Array, covariance: Array) -> Array:
    """Return the log-likelihood of centred rows with this count and scatter, up to a constant."""
    whiten, log_determinant = whitener(covariance)
    return -((count * log_determinant).sum() + ((whiten @ scatter) * whiten).sum()) / 2


def _diagonal_gain(count: Array, scatter: Array, variance: Array) -> Array:
    return -(count * jnp.log(variance) + scatter / variance).sum() / 2


class NormalPrior(NamedTuple):
    """A normal log prior's precision and gradient, and the entries that a closed form may move."""

    precision: Array
    gradient: Array
    free: Array


def normal_prior(parameter: Elementwise, value: Array) -> NormalPrior:
    """Describe the prior at ``value``. Under one that is neither normal nor flat, none is free."""
    if not isinstance(parameter.prior, dist.Normal):
        return NormalPrior(0 * value, 0 * value, parameter.varies & parameter.is_flat)
    precision = jnp.broadcast_to(jnp.asarray(parameter.prior.scale, float) ** -2, value.shape)
    return NormalPrior(precision, precision * (parameter.prior.loc - value), parameter.varies)


def solve_free(
    matrix: Float[Array, "*batch n n"],
    right: Float[Array, "*batch n"],
    free: Bool[Array, "*batch n"],
) -> Float[Array, "*batch n"]:
    """Solve symmetric positive definite systems in their ``free`` unknowns; the rest are zero."""
    matrix = jnp.where(free[..., None] & free[..., None, :], matrix, np.eye(free.shape[-1]))
    right = jnp.where(free, right, 0)[..., None]
    return jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(matrix), True), right)[..., 0]


def _is_conjugate(coefficients: Elementwise) -> bool:
    return isinstance(coefficients.prior, dist.Normal | None)


def _by_newton(
    gain: Callable[[Array], Array],
    value: Array,
    parameter: Parameter,
    steps: Array | int,
) -> Array:
    """Maximise ``gain`` plus the log prior by Newton steps from ``value``."""
    joined = Joined({"value": parameter})
    return joined.improve(lambda new: gain(new["value"]), {"value": value}, steps)[0]["value"]
