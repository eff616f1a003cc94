"""The deep mixture's M-step, from the moments of the rows on each path.

Each layer is a regression on its factors, whose moments follow from those of the layer above.
"""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from ppl_models.core.parameters import Elementwise, Parameter, Values
from ppl_models.mixture.deep.layers import Layer, Level, layer_names, levels
from ppl_models.mixture.deep.loadings import maximise_tied, rotated_together
from ppl_models.mixture.deep.pooling import PooledLoadings
from ppl_models.mixture.gaussian import forms
from ppl_models.mixture.parameters import best_weights, elementwise
from ppl_models.observations.multivariate_normal import WeightedMoments, m_step
from ppl_models.observations.multivariate_normal.variances import WeakVariances


def maximise_layers(
    moments: WeightedMoments,
    values: Values,
    layers: Sequence[Layer],
    parameters: Mapping[str, Parameter],
    newton_steps: Array | int,
) -> Values:
    """Return better values. ``layers`` are the current ones, as the E-step read them."""
    stack, values = levels(layers), dict(values)
    for number, level in enumerate(stack, 1):
        if number > 1:
            moments = forms.with_factors(level.paths, _of_factors(stack[number - 2], moments))
        values |= _maximise_layer(
            number, _of_noise(level, moments), values, parameters, newton_steps
        )
    for number in range(1, len(stack)):
        values |= _place_factors(number, values, parameters)
    name = f"loadings_{len(stack)}"
    deepest = parameters[name]
    if isinstance(deepest, PooledLoadings) and deepest.size == deepest.fixed.size:
        values[name] = rotated_together(values[name], deepest)
    return values


def _of_factors(level: Level, moments: WeightedMoments) -> WeightedMoments:
    """Return the moments of a layer's factors, which are the rows of the layer below."""
    root = level.inner_root
    gram = moments.gram.reshape(-1, len(root), *moments.gram.shape[1:]).sum(0)
    return WeightedMoments(
        gram[:, :1, :1], root @ gram[:, 1:, :1], root @ gram[:, 1:, 1:] @ root.mT
    )


def _of_noise(level: Level, moments: WeightedMoments) -> WeightedMoments:
    """Return each component's moments of the layer's noise, against a 1 and its factors."""
    gram, cross, square = (
        part.reshape(-1, len(level.inner_mean), *part.shape[1:])
        for part in moments.minus(forms.slopes_of(level.paths))
    )
    terms = forms.bordered(level.inner_root, 1).at[:, 1:, 0].set(level.inner_mean)
    return WeightedMoments(
        (terms @ gram @ terms.mT).sum(1), (cross @ terms.mT).sum(1), square.sum(1)
    )


def _maximise_layer(
    number: int,
    moments: WeightedMoments,
    values: Values,
    parameters: Mapping[str, Parameter],
    newton_steps: Array | int,
) -> Values:
    """Update one layer's weights, its locations and loadings given the noise, then the noise."""
    weights, loc, loadings, noise = layer_names(number)
    new_weights = best_weights(parameters[weights], moments.count)
    *own, own_noise = (elementwise(parameters[name]) for name in (loc, loadings, noise))
    is_tied = isinstance(own[1], PooledLoadings) or values[loadings].ndim == 2
    maximise = maximise_tied if is_tied else m_step.maximise_coefficients
    (new_loc, new_loadings), shift = maximise(
        moments, [values[loc], values[loadings]], values[noise], own, newton_steps
    )
    new_noise = m_step.maximise_variance(
        moments.count[:, None], moments.minus(shift).square, values[noise], own_noise, newton_steps
    )
    return {weights: new_weights, loc: new_loc, loadings: new_loadings, noise: new_noise}


def _place_factors(number: int, values: Values, parameters: Mapping[str, Parameter]) -> Values:
    """Shift and scale a layer's factors to where the priors are highest; return what changes.

    The likelihood does not change, so plain EM would get there only at a rate of 1 / rows. The
    closed form needs normal and weak priors, and no fixed entries.
    """
    names = (*layer_names(number)[1:3], *layer_names(number + 1)[1:])
    own: list[Elementwise] = [elementwise(parameters[name]) for name in names]
    *coefficients, noise = own
    normals = [p.prior for p in coefficients if isinstance(p.prior, dist.Normal)]
    is_free = all(p.size == p.fixed.size for p in own)
    if not (isinstance(noise, WeakVariances) and len(normals) == len(coefficients) and is_free):
        return {}
    loc, loadings, inner_loc, inner_loadings, inner_noise = (values[name] for name in names)
    of_loc, of_loadings, of_inner_loc, of_inner_loadings = map(
        m_step.normal_prior, coefficients, (loc, loadings, inner_loc, inner_loadings)
    )
    each = jnp.broadcast_to(loadings, (*loc.shape, loadings.shape[-1]))
    matrix = jnp.einsum("kj,kja,kjb->ab", of_loc.precision, each, each)
    matrix += jnp.diag(of_inner_loc.precision.sum(0))
    slope = of_inner_loc.gradient.sum(0) - (of_loc.gradient[..., None] * each).sum((0, 1))
    shift = m_step.solve_free(matrix, slope, jnp.ones(len(slope), bool))
    inner_loc = inner_loc + shift

    # In t, the squared scale, the log prior is -(falling / t + rising t + power log t) / 2.
    falling = jnp.einsum("...a->a", of_loadings.precision * loadings**2)
    falling += (noise.scatter / inner_noise).sum(0)
    rising = (of_inner_loc.precision * inner_loc**2).sum(0)
    rising += jnp.einsum("...ab->a", of_inner_loadings.precision * inner_loadings**2)
    power = noise.count * len(inner_noise)
    if isinstance(inner := own[3], PooledLoadings):
        # A lower bound on the change in `likeness`: its slope * log t - bend (t + 1 / t - 2) / 2.
        power -= (jax.grad(inner.likeness)(inner_loadings) * inner_loadings).sum((0, 2))
        bend = inner.n_differences / 4
        falling, rising = falling + bend, rising + bend
    square = 2 * falling / (power + jnp.sqrt(power**2 + 4 * rising * falling))
    centred = jnp.array([jnp.all(prior.loc == 0) for prior in normals[1:]]).all()
    scale = jnp.sqrt(jnp.where(centred, square, 1))
    moved = (
        loc - loadings @ shift,
        loadings / scale,
        inner_loc * scale,
        inner_loadings * scale[:, None],
        inner_noise * scale**2,
    )
    return dict(zip(names, moved, strict=True))
