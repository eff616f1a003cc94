"""Exact EM. One pass gives each path's moments, and the M-step never touches the rows.

The step is conditional: weights, then means given the covariances, then the covariances.
"""

import functools
import itertools

import jax
import numpy as np
from jax import Array, lax

from ppl_models.core.arrays import random_key
from ppl_models.core.parameters import Values, log_prior
from ppl_models.core.parameters.covariances import Covariances
from ppl_models.execution.parts import added
from ppl_models.execution.runtime import compiled
from ppl_models.execution.workers import Pacer
from ppl_models.inference.em.step import EMStep, Update
from ppl_models.mixture.deep.layers import Layer, paths_of
from ppl_models.mixture.deep.m_step import maximise_layers
from ppl_models.mixture.gaussian import kernel
from ppl_models.mixture.parameters import best_weights, elementwise
from ppl_models.mixture.prepared import MixtureData
from ppl_models.observations.multivariate_normal import WeightedMoments, m_step
from ppl_models.observations.multivariate_normal.structured import StructuredCovariances


def expect(
    values: Values, data: MixtureData, key: Array | None = None
) -> tuple[tuple[Array, WeightedMoments], None]:
    """Return the log-likelihood and each path's moments. A ``key`` makes it stochastic EM's."""
    paths = paths_of(data.layers(values))
    keys = (key if key is None else jax.random.fold_in(key, i) for i in itertools.count())
    return added(map(functools.partial(kernel.expectations, paths), data.groups, keys)), None


def maximise(
    values: Values,
    statistics: tuple[Array, WeightedMoments],
    data: MixtureData,
    newton_steps: Array | int,
) -> Update:
    """Return the objective at ``values``, and better values."""
    (score, moments), layers = statistics, data.layers(values)
    if data.structure == "deep":
        better = maximise_layers(moments, values, layers, data.parameters, newton_steps)
    else:
        better = _maximise_plain(moments, values, layers[0], data, newton_steps)
    return Update(score + log_prior(data.parameters, values), score, better)


em_step = EMStep(expect, maximise)


def _maximise_plain(
    moments: WeightedMoments,
    values: Values,
    layer: Layer,
    data: MixtureData,
    newton_steps: Array | int,
) -> Values:
    weights = best_weights(data.parameters["weights"], moments.count)
    loc = m_step.maximise_means(
        moments, values["loc"], layer.noise, elementwise(data.parameters["loc"]), newton_steps
    )
    count, scatter = moments.count, moments.minus((loc - values["loc"])[..., None]).square
    if data.structure == "tied":
        count, scatter = count.sum(), scatter.sum(0)
    elif data.structure == "spherical":
        count, scatter = count * scatter.shape[1], scatter.sum(1)
    elif data.structure == "diagonal":
        count = count[:, None]
    own = data.parameters["covariance"]
    parameter = own if isinstance(own, Covariances | StructuredCovariances) else elementwise(own)
    covariance = m_step.maximise_variance(
        count, scatter, values["covariance"], parameter, newton_steps
    )
    return {"weights": weights, "loc": loc, "covariance": covariance}


@compiled
def _stochastic_steps(
    _: None, values: Values, data: MixtureData, seed: Array, done: Array, n: Array
) -> Values:
    def step(i: Array, values: Values) -> Values:
        statistics, _ = expect(values, data, jax.random.fold_in(random_key(seed), i))
        return maximise(values, statistics, data, 3).values

    return lax.fori_loop(done, done + n, step, values)


def stochastic_em(
    values: Values, data: MixtureData, n_iter: int, rng: np.random.Generator
) -> Values:
    """Run ``n_iter`` iterations that draw each row's path, and return where they end."""
    seed, pacer, done = rng.integers(2**30), Pacer(n_iter), 0
    while done < n_iter:
        chunk = functools.partial(_stochastic_steps, None, values, data, seed, done)
        size, values = pacer.run(chunk, n_iter - done)
        done += size
    return values
