"""Exact EM. One pass gives each path's moments, and the M-step never touches the rows.

Within a layer the step is conditional: weights, then locations and loadings given the variances,
then the variances. Each part is in closed form under flat and conjugate priors, and a few Newton
steps under any other.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax
from jaxtyping import Float

from ppl_models.core.arrays import random_key
from ppl_models.core.newton import Joined
from ppl_models.core.parameters import Values, log_prior
from ppl_models.core.parameters.covariances import Covariances, whitener
from ppl_models.execution.parts import added
from ppl_models.execution.runtime import compiled
from ppl_models.execution.workers import Pacer
from ppl_models.inference.em.step import EMStep, Update
from ppl_models.mixture import forms, kernel
from ppl_models.mixture.blocks import Prepared, layer_names
from ppl_models.mixture.forms import Moments
from ppl_models.mixture.layers import Layer, Level, levels, paths_of
from ppl_models.mixture.variances import WeakVariances, variance_mode

# Holds the coefficients of a component that has no rows where they are.
_RIDGE = 1e-10


def expect(
    values: Values, data: Prepared, key: Array | None = None
) -> tuple[tuple[Array, Moments], None]:
    """With a ``key``, the E-step of stochastic EM."""
    paths = paths_of(data.layers(values))
    keys = (key if key is None else jax.random.fold_in(key, i) for i in itertools.count())
    return added(map(functools.partial(kernel.expectations, paths), data.groups, keys)), None


def maximise(
    values: Values, statistics: tuple[Array, Moments], data: Prepared, newton_steps: Array | int
) -> Update:
    (score, moments), layers = statistics, data.layers(values)
    stack, step = levels(layers), _MStep(values, data, newton_steps)
    if data.structure == "deep":
        for number, level in enumerate(stack, 1):
            if number > 1:
                moments = forms.with_factors(level.paths, _of_factors(stack[number - 2], moments))
            step.layer(layer_names(number), _of_shocks(level, moments))
        for number in range(1, len(stack)):
            step.place_factors(number)
    else:
        step.plain(layers[0], moments)
    return Update(score + log_prior(data.parameters, values), score, step.values)


em_step = EMStep(expect, maximise)


def _of_factors(level: Level, moments: Moments) -> Moments:
    """The moments of a layer's factors, which are the rows of the layer below."""
    root = level.inner_root
    gram = moments.gram.reshape(-1, len(root), *moments.gram.shape[1:]).sum(0)
    return Moments(gram[:, :1, :1], root @ gram[:, 1:, :1], root @ gram[:, 1:, 1:] @ root.mT)


def _of_shocks(level: Level, moments: Moments) -> Moments:
    """Per component, the moments of the layer's noise against a 1 and its factors."""
    gram, cross, square = (
        part.reshape(-1, len(level.inner_mean), *part.shape[1:])
        for part in moments.less(forms.slopes_of(level.paths))
    )
    terms = forms.bordered(level.inner_root, 1).at[:, 1:, 0].set(level.inner_mean)
    return Moments((terms @ gram @ terms.mT).sum(1), (cross @ terms.mT).sum(1), square.sum(1))


def _solve(matrix: Float[Array, "*batch n n"], right: Array, free: Array) -> Array:
    """Solve symmetric positive definite systems in their ``free`` unknowns; the rest are zero."""
    matrix = jnp.where(free[..., None] & free[..., None, :], matrix, np.eye(free.shape[-1]))
    right = jnp.where(free, right, 0)[..., None]
    return jax.scipy.linalg.cho_solve((jnp.linalg.cholesky(matrix), True), right)[..., 0]


def _log_density(variance: Array, count: Array, scatter: Array, dense: bool) -> Array:
    """Of zero-mean normal rows with this count and scatter, up to a constant."""
    if not dense:
        return -(count * jnp.log(variance) + scatter / variance).sum() / 2
    whiten, log_determinant = whitener(variance)
    return -((count * log_determinant).sum() + ((whiten @ scatter) * whiten).sum()) / 2


class _MStep:
    """Improves ``values``, one parameter after another."""

    def __init__(self, values: Values, data: Prepared, newton_steps: Array | int) -> None:
        self.values, self.newton_steps = dict(values), newton_steps
        self.parameters: Any = data.parameters
        self.structure = data.structure

    def plain(self, layer: Layer, moments: Moments) -> None:
        self.values["weights"] = self.parameters["weights"].mode(moments.count)
        loc, dense = self.parameters["loc"], layer.noise.ndim == 3
        if dense and not (loc.is_flat and loc.size == layer.loc.size):
            shift = self._correlated_means(layer.noise, moments)
        else:
            # With nothing to weigh them against, the rows' means do not depend on the covariance.
            shift = self._regress(
                ["loc"], moments, jnp.ones(layer.loc.shape) if dense else layer.noise
            )
        count, scatter = moments.count, moments.less(shift).square
        if self.structure == "tied":
            count, scatter = count.sum(), scatter.sum(0)
        elif self.structure == "spherical":
            count, scatter = count * scatter.shape[1], scatter.sum(1)
        self._variance(
            "covariance", count[:, None] if self.structure == "diagonal" else count, scatter
        )

    def layer(self, names: tuple[str, ...], moments: Moments) -> None:
        weights, loc, loadings, noise = names
        self.values[weights] = self.parameters[weights].mode(moments.count)
        shift = self._regress([loc, loadings], moments, self.values[noise])
        self._variance(noise, moments.count[:, None], moments.less(shift).square)

    def place_factors(self, number: int) -> None:
        """Shift and scale inner factors to where the priors are highest.

        The likelihood does not change, so plain EM would creep there at a rate of 1 / rows.
        """
        names = (*layer_names(number)[1:3], *layer_names(number + 1)[1:])
        *normals, noise = (self.parameters[name] for name in names)
        if not (
            isinstance(noise, WeakVariances)
            and all(isinstance(p.prior, dist.Normal) for p in normals)
            and all(p.size == p.fixed.size for p in (*normals, noise))
        ):
            return
        (outer, pull, _), (steep, *_), (inner, inner_pull, _), (deep, *_) = map(
            self._normal_prior, names[:4]
        )
        loc, loadings, inner_loc, inner_loadings, inner_noise = (self.values[n] for n in names)
        matrix = jnp.einsum("kj,kja,kjb->ab", outer, loadings, loadings) + jnp.diag(inner.sum(0))
        slope = inner_pull.sum(0) - (pull[..., None] * loadings).sum((0, 1))
        shift = _solve(matrix, slope, jnp.ones(len(slope), bool))
        inner_loc += shift

        # In t, the squared scale, the log prior is -(falling / t + rising t + power log t) / 2.
        falling = (steep * loadings**2).sum((0, 1)) + (noise.scatter / inner_noise).sum(0)
        rising = (inner * inner_loc**2).sum(0) + (deep * inner_loadings**2).sum((0, 2))
        power = noise.count * len(inner_noise)
        square = 2 * falling / (power + jnp.sqrt(power**2 + 4 * rising * falling))
        centred = jnp.array([jnp.all(p.prior.loc == 0) for p in normals[1:]]).all()
        scale = jnp.sqrt(jnp.where(centred, square, 1))
        moved = (
            loc - loadings @ shift,
            loadings / scale,
            inner_loc * scale,
            inner_loadings * scale[:, None],
            inner_noise * scale**2,
        )
        self.values |= zip(names, moved, strict=True)

    def _normal_prior(self, name: str) -> tuple[Array, Array, Array]:
        """The prior's precision and gradient, and which entries the closed form may move."""
        parameter, value = self.parameters[name], self.values[name]
        if not isinstance(parameter.prior, dist.Normal):
            return 0 * value, 0 * value, parameter.varies & parameter.is_flat
        precision = jnp.broadcast_to(jnp.asarray(parameter.prior.scale, float) ** -2, value.shape)
        return precision, precision * (parameter.prior.loc - value), parameter.varies

    def _regress(
        self, names: list[str], moments: Moments, noise: Array
    ) -> Float[Array, "component column term"]:
        """Move the coefficients of each column on the terms, and return the change."""

        def joined(parts: Any) -> Array:
            return jnp.concatenate([part.reshape(*noise.shape[:2], -1) for part in parts], -1)

        before = joined(self.values[name] for name in names)
        precision, pull, free = map(joined, zip(*map(self._normal_prior, names), strict=True))
        noise, identity = noise[..., None], np.eye(before.shape[-1])
        matrix = moments.gram[:, None] + (noise * precision + _RIDGE)[..., None] * identity
        after = before + _solve(matrix, moments.cross + noise * pull, free)
        self.values |= zip(names, (after[..., 0], after[..., 1:]), strict=False)

        def shift(**changed: Array) -> Array:
            return joined((self.values | changed)[name] for name in names) - before

        def gain(shift: Array) -> Array:
            return ((moments.cross - shift @ moments.gram / 2) * shift / noise).sum()

        for name in names:
            self._other_prior(name, lambda value, name=name: gain(shift(**{name: value})))
        return shift()

    def _correlated_means(self, covariance: Array, moments: Moments) -> Array:
        before, whiten = self.values["loc"], whitener(covariance)[0]
        inverse, (precision, pull, free) = whiten.mT @ whiten, self._normal_prior("loc")
        curvature, slope = (moments.gram + _RIDGE) * inverse, (inverse @ moments.cross)[..., 0]
        matrix = curvature + precision[..., None] * np.eye(before.shape[1])
        self.values["loc"] = before + _solve(matrix, slope + pull, free)

        def gain(value: Array) -> Array:
            shift = value - before
            return ((slope - (curvature * shift[:, None]).sum(-1) / 2) * shift).sum()

        self._other_prior("loc", gain)
        return (self.values["loc"] - before)[..., None]

    def _other_prior(self, name: str, gain: Callable[..., Array]) -> None:
        if not isinstance(self.parameters[name].prior, dist.Normal | None):
            self._climb(name, gain)

    def _variance(self, name: str, count: Array, scatter: Array) -> None:
        parameter = self.parameters[name]
        mode = variance_mode(parameter, count, scatter)
        if mode is None:
            dense = isinstance(parameter, Covariances)
            self._climb(name, lambda value: _log_density(value, count, scatter, dense))
        else:
            self.values[name] = mode

    def _climb(self, name: str, gain: Callable[[Array], Array]) -> None:
        joined, steps = Joined({name: self.parameters[name]}), self.newton_steps
        self.values |= joined.improve(lambda changed: gain(changed[name]), self.values, steps)[0]


@compiled
def _wander(_: None, values: Values, data: Prepared, seed: Array, done: Array, n: Array) -> Values:
    def step(i: Array, values: Values) -> Values:
        statistics, _ = expect(values, data, jax.random.fold_in(random_key(seed), i))
        return maximise(values, statistics, data, 3).values

    return lax.fori_loop(done, done + n, step, values)


def stochastic_em(values: Values, data: Prepared, n_iter: int, rng: np.random.Generator) -> Values:
    """Where ``n_iter`` iterations end that draw each row's path, and are otherwise exact."""
    seed, pacer, done = rng.integers(2**30), Pacer(n_iter), 0
    while done < n_iter:
        chunk = functools.partial(_wander, None, values, data, seed, done)
        size, values = pacer.run(chunk, n_iter - done)
        done += size
    return values
