"""The M-step for loadings that a layer's components share or pool, given their noise.

Each column is a regression in each component. The intercepts are eliminated first, which leaves a
quadratic in the change of the loadings. So the cost is linear in the components.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jaxtyping import Float

from ppl_models.core.newton import Joined
from ppl_models.core.parameters import Elementwise
from ppl_models.mixture.deep.pooling import PooledLoadings
from ppl_models.observations.multivariate_normal import WeightedMoments, m_step

# Keeps the coefficients of a component that has no rows where they are.
_RIDGE = 1e-10


class _Quadratic(NamedTuple):
    """The gain ``slope @ change - change @ curvature @ change / 2`` from a change of loadings."""

    slope: Float[Array, "component column factor"]
    curvature: Float[Array, "component column factor factor"]


def maximise_tied(
    moments: WeightedMoments,
    values: Sequence[Array],
    noise: Float[Array, "component column"],
    parameters: Sequence[Elementwise],
    newton_steps: Array | int,
) -> tuple[list[Array], Float[Array, "component column term"]]:
    """As `m_step.maximise_coefficients`, for shared or pooled loadings."""
    (loc, loadings), (of_loc, of_loadings) = values, parameters
    gain = _without_intercepts(moments, noise, m_step.normal_prior(of_loc, loc))
    if isinstance(of_loadings, PooledLoadings):
        new_loadings = _pooled(gain, loadings, of_loadings)
    else:
        new_loadings = _shared(gain, loadings, of_loadings, newton_steps)
    change = jnp.broadcast_to(new_loadings - loadings, gain.slope.shape)
    gram, cross, square = moments.minus(jnp.pad(change, ((0, 0), (0, 0), (1, 0))))
    (new_loc,), shift = m_step.maximise_coefficients(
        WeightedMoments(gram[:, :1, :1], cross[..., :1], square),
        [loc],
        noise,
        [of_loc],
        newton_steps,
    )
    return [new_loc, new_loadings], jnp.concatenate([shift, change], -1)


def _without_intercepts(
    moments: WeightedMoments, noise: Array, prior: m_step.NormalPrior
) -> _Quadratic:
    """Return the gain when each free intercept moves to its best place as the loadings change."""
    terms = moments.gram.shape[-1]
    curvature = (moments.gram[:, None] + _RIDGE * np.eye(terms)) / noise[..., None, None]
    slope = moments.cross / noise[..., None]
    link = curvature[..., 1:, 0]
    follows = link * (prior.free / (curvature[..., 0, 0] + prior.precision))[..., None]
    return _Quadratic(
        slope[..., 1:] - follows * (slope[..., 0] + prior.gradient)[..., None],
        curvature[..., 1:, 1:] - follows[..., None] * link[..., None, :],
    )


def _diagonal(entries: Float[Array, "*batch n"]) -> Float[Array, "*batch n n"]:
    return entries[..., None] * np.eye(entries.shape[-1])


def _shared(
    gain: _Quadratic, loadings: Array, parameter: Elementwise, newton_steps: Array | int
) -> Array:
    slope, curvature = gain.slope.sum(0), gain.curvature.sum(0)
    if isinstance(parameter.prior, dist.Normal | None):
        prior = m_step.normal_prior(parameter, loadings)
        curvature += _diagonal(prior.precision)
        return loadings + m_step.solve_free(curvature, slope + prior.gradient, prior.free)

    def total(new: dict[str, Array]) -> Array:
        change = new["loadings"] - loadings
        return ((slope - jnp.matvec(curvature, change) / 2) * change).sum()

    joined = Joined({"loadings": parameter})
    return joined.improve(total, {"loadings": loadings}, newton_steps)[0]["loadings"]


def _pooled(gain: _Quadratic, loadings: Array, parameter: PooledLoadings) -> Array:
    """Solve for the components' mean change, and then for each one's own change given that."""
    prior = m_step.normal_prior(parameter, loadings)
    own, pull = parameter.curvatures(loadings)
    both_free = prior.free[..., None] & prior.free[..., None, :]
    slope = prior.free * (gain.slope + prior.gradient + jax.grad(parameter.likeness)(loadings))
    curvature = both_free * (gain.curvature + own + _diagonal(prior.precision))
    covariance = jnp.linalg.inv(curvature + pull + _diagonal(1.0 * ~prior.free))
    passed_on = pull @ covariance
    mean = m_step.solve_free(
        (passed_on @ curvature).sum(0),
        jnp.matvec(passed_on, slope).sum(0),
        jnp.asarray(parameter.pooled),
    )
    return loadings + jnp.matvec(covariance, slope + jnp.matvec(pull, mean))


def rotated_together(loadings: Array, parameter: PooledLoadings) -> Array:
    """Rotate each component's deepest factors to where its loadings are nearest the others'.

    The likelihood does not change, so plain EM would get there only at a rate of 1 / rows.
    """

    def turn(i: Array, loadings: Array) -> Array:
        others = (loadings.sum(0) - loadings[i]) / parameter.local**2
        left, _, right = jnp.linalg.svd(loadings[i].T @ others)
        return loadings.at[i].set(loadings[i] @ left @ right)

    return jax.lax.fori_loop(0, len(loadings), turn, loadings)
