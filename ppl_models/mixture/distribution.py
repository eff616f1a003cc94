"""The NumPyro distributions of a mixture's rows."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float
from numpyro.distributions import Distribution, MultivariateNormal, constraints

from ppl_models.core.errors import DataError
from ppl_models.core.parameters.base import Numbers
from ppl_models.mixture.deep.layers import Layer, generate, paths_of
from ppl_models.mixture.gaussian import forms, kernel
from ppl_models.mixture.gaussian.paths import Gaussians
from ppl_models.observations.multivariate_normal.conditioning import LOG_TWO_PI

MAX_PATHS = 4096
_BLOCK = 512


def require_few_paths(n_components: Sequence[int]) -> None:
    """Refuse a mixture with more than `MAX_PATHS` combinations of components."""
    if (n_paths := math.prod(map(int, n_components))) > MAX_PATHS:
        raise DataError(
            f"This mixture has {n_paths:,} paths (the product of its components per layer), and "
            f"the limit is {MAX_PATHS:,}. Use fewer components or layers."
        )


class DeepMixture(Distribution):
    """One row of a deep Gaussian mixture, with every layer's component and factors summed out.

    Each argument is a list with one array per layer, the layer next to the data first. One layer
    may be given without the lists. NaN in a row is integrated out.

    Parameters
    ----------
    weights : ``(component,)`` per layer
    loc : ``(component, size)`` per layer
        ``size`` is the number of columns, and then of the factors of the layer above.
    loadings : ``(component, size, factor)`` per layer, or None
        None makes an ordinary Gaussian mixture.
    noise : ``(component, size)`` per layer
        Variances. Without loadings, they may be covariance matrices ``(component, size, size)``.

    Examples
    --------
    >>> import numpy as np
    >>> from ppl_models.distributions import DeepMixture
    >>> mixture = DeepMixture([0.5, 0.5], [[-2.0, 0.0], [2.0, 0.0]], None, np.ones((2, 2)))
    >>> np.asarray(mixture.log_prob(np.array([[0.0, 0.0], [np.nan, 0.0]])), float).round(3)
    array([-3.838, -0.919])
    """

    support = constraints.real_vector
    pytree_data_fields = ("layers",)

    def __init__(
        self,
        weights: Any,
        loc: Any,
        loadings: Any,
        noise: Any,
        *,
        validate_args: bool | None = None,
    ) -> None:
        if np.ndim(weights[0]) == 0:
            weights, loc, noise = [weights], [loc], [noise]
            loadings = None if loadings is None else [loadings]
        if loadings is None:
            loadings = [jnp.zeros((*jnp.asarray(part).shape, 0)) for part in loc]
        if not len(weights) == len(loc) == len(loadings) == len(noise):
            raise DataError("weights, loc, loadings and noise each need one array per layer.")
        self.layers = [
            Layer(*(jnp.asarray(part, float) for part in parts))
            for parts in zip(weights, loc, loadings, noise, strict=True)
        ]
        _check_shapes(self.layers)
        if validate_args or (validate_args is None and self._validate_args):
            _check_values(self.layers)
        super().__init__(event_shape=self.layers[0].loc.shape[1:], validate_args=False)

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        assert key is not None
        keys = iter(jax.random.split(key, 2 * len(self.layers) + 1))
        rows, _ = generate(
            self.layers,
            math.prod(sample_shape),
            lambda shape: jax.random.uniform(next(keys), shape),
            lambda shape: jax.random.normal(next(keys), shape),
        )
        return rows.reshape(*sample_shape, *self.layers[0].loc.shape[1:])

    def log_prob(self, value: Numbers, intermediates: object = None) -> Array:
        if np.shape(value)[-1:] != self.event_shape:
            raise DataError(
                f"Rows need {self.event_shape[0]} columns on the last axis, but the value has "
                f"shape {np.shape(value)}."
            )
        has_missing = None if isinstance(value, jax.core.Tracer) else bool(np.isnan(value).any())
        rows = jnp.asarray(value, float).reshape(-1, *self.event_shape)
        return _log_densities(paths_of(self.layers), rows, has_missing).reshape(
            np.shape(value)[:-1]
        )

    @property
    def mean(self) -> Array:
        paths = paths_of(self.layers)
        return jnp.exp(paths.log_weight) @ paths.mean

    @property
    def variance(self) -> Array:
        paths = paths_of(self.layers)
        within = jnp.diagonal(paths.noise, 0, 1, 2) if paths.is_dense else paths.noise
        within += (paths.loadings**2).sum(-1)
        return jnp.exp(paths.log_weight) @ (within + (paths.mean - self.mean) ** 2)


def _check_shapes(layers: Sequence[Layer]) -> None:
    size = layers[0].loc.shape[-1] if layers[0].loc.ndim else 0
    for number, layer in enumerate(layers, 1):
        count, n_factors = layer.weights.size, layer.loadings.shape[-1]
        dense = layer.noise.ndim == 3 and n_factors == 0 and len(layers) == 1
        wanted = (count,), (count, size), (count, size, n_factors), (count, size, size)[: 2 + dense]
        for name, part, shape in zip(Layer._fields, layer, wanted, strict=True):
            if part.shape != shape:
                raise DataError(
                    f"{name} of layer {number} has shape {part.shape}, but needs {shape}. For a "
                    "batch of parameters use jax.vmap."
                )
        size = n_factors
    require_few_paths([len(layer.weights) for layer in layers])


def _check_values(layers: Sequence[Layer]) -> None:
    for number, layer in enumerate(layers, 1):
        positive = constraints.positive if layer.noise.ndim == 2 else constraints.positive_definite
        for name, rule in (("weights", constraints.simplex), ("noise", positive)):
            part = getattr(layer, name)
            if not isinstance(part, jax.core.Tracer) and not np.all(rule(np.asarray(part))):
                raise DataError(f"{name} of layer {number} must satisfy {rule}.")


@jax.jit(static_argnums=2)
def _log_densities(
    paths: Gaussians, rows: Float[Array, "row column"], has_missing: bool | None
) -> Float[Array, " row"]:
    """Score each row. ``has_missing`` is None if it is not known before the rows are."""
    n_rows, n_columns = rows.shape
    n_blocks = max(1, -(-n_rows // _BLOCK))
    width = -(-n_rows // n_blocks)
    padded = jnp.pad(rows, ((0, n_blocks * width - n_rows), (0, 0)), "edge" if n_rows else "empty")
    blocks = padded.reshape(n_blocks, width, n_columns)

    def complete() -> Array:
        form = forms.exact_form(paths)
        score = jax.checkpoint(lambda block: kernel.row_posterior(form, block.T).log_density)
        return lax.map(score, blocks)

    def one(row: Array) -> Array:
        form = forms.exact_form(paths, ~jnp.isnan(row))
        return kernel.row_posterior(form, row[:, None]).log_density[0]

    def incomplete() -> Array:
        return lax.map(jax.checkpoint(jax.vmap(one)), blocks)

    if has_missing is None:
        scores = lax.cond(jnp.isnan(rows).any(), incomplete, complete)
    else:
        scores = incomplete() if has_missing else complete()
    return scores.reshape(-1)[:n_rows]


class BlockedMixture(DeepMixture):
    """`DeepMixture` over blocks of weighted and partly labelled rows, which make up one event."""

    pytree_data_fields = ("rows",)

    def __init__(self, layers: list[Layer], rows: kernel.Blocks) -> None:
        self.layers, self.rows = layers, rows
        Distribution.__init__(self, event_shape=rows.y.shape, validate_args=False)

    @constraints.dependent_property(is_discrete=False)
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.real, self.event_dim)

    def log_prob(self, value: Numbers, intermediates: object = None) -> Array:
        return _log_likelihood(self.layers, replace(self.rows, y=value))

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        rows = super().sample(key, sample_shape + self.rows.weight.shape) + self.rows.origin
        return jnp.where(jnp.isnan(self.rows.y), jnp.nan, jnp.moveaxis(rows, -1, len(sample_shape)))


@jax.jit
def _log_likelihood(layers: list[Layer], rows: kernel.Blocks) -> Array:
    return kernel.log_likelihood(paths_of(layers), rows)


class MarginalNormal(MultivariateNormal):
    """A multivariate normal whose density integrates out the cells that are NaN."""

    def log_prob(self, value: Numbers, intermediates: object = None) -> Array:
        # A missing cell becomes an independent standard normal at 0, whose density is taken out.
        seen = ~jnp.isnan(value)
        both = seen[..., None] & seen[..., None, :]
        covariance = jnp.where(both, self.covariance_matrix, jnp.eye(seen.shape[-1]))
        filled = MultivariateNormal(self.loc * seen, covariance, validate_args=False)
        return filled.log_prob(jnp.where(seen, value, 0)) + (~seen).sum(-1) * LOG_TWO_PI / 2
