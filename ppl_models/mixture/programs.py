"""The mixture as two NumPyro programs with one density.

    component[l] ~ Categorical(weights[l])                          for each layer l
    row          ~ Normal(mean[component], covariance[component])

From the deepest layer up, starting at a standard normal, a path's moments are

    mean       <- loc + loadings @ mean
    covariance <- noise + loadings @ covariance @ loadings'
"""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers

from ppl_models.core.errors import DataError
from ppl_models.core.parameters import sample_sites
from ppl_models.mixture import kernel
from ppl_models.mixture.blocks import Plain, Prepared
from ppl_models.mixture.distribution import DeepMixture
from ppl_models.mixture.layers import Layer, paths_of


def program(data: Prepared) -> None:
    """The model with its components summed out by the kernel."""
    layers = data.layers(sample_sites(data.parameters))
    with handlers.scale(scale=data.weight):
        for rows in data.groups:
            name = "incomplete_observations" if rows.has_gaps else "observations"
            numpyro.sample(name, PreparedMixture(layers, rows), obs=rows.y)


def enumerated_program(data: Prepared) -> None:
    """The model as a textbook writes it, with one enumerated site per layer."""
    if data.plain is None:
        raise DataError("The enumerated program takes model.prepare(data).")
    layers, rows = data.layers(sample_sites(data.parameters)), data.plain
    y = rows.y - data.groups[0].origin
    with numpyro.plate("row", len(y)):
        path = [
            numpyro.sample(
                f"component_{number}",
                dist.Categorical(layer.weights, validate_args=False),
                infer={"enumerate": "parallel"},
            )
            for number, layer in enumerate(layers, 1)
        ]
        numpyro.sample("observations", _given_path(layers, path, rows), obs=_filled(y, rows))
        if rows.labels is not None or rows.seen is not None:
            numpyro.factor("known", _adjustment(path[0], rows))
    if rows.weights is not None:
        # Scaling an enumerated site would temper its terms, not repeat their sum.
        grid = np.indices([len(layer.weights) for layer in layers]).reshape(len(layers), -1, 1)
        terms = _given_path(layers, list(grid), rows).log_prob(_filled(y, rows))
        terms += paths_of(layers).log_weight[:, None] + _adjustment(grid[0], rows)
        numpyro.factor("repeats", (rows.weights - 1) @ jax.nn.logsumexp(terms, 0))


def _given_path(layers: list[Layer], path: list[Any], rows: Plain) -> dist.MultivariateNormal:
    """A missing cell becomes an independent standard normal, which `_adjustment` cancels."""
    depth = layers[-1].loadings.shape[2]
    mean, covariance = jnp.zeros((depth, 1)), jnp.eye(depth)
    for layer, component in zip(reversed(layers), reversed(path), strict=True):
        _, loc, loadings, noise = (jnp.asarray(part)[component] for part in layer)
        noise = noise if layer.noise.ndim == 3 else noise[..., None] * np.eye(loc.shape[-1])
        mean = loc[..., None] + loadings @ mean
        covariance = noise + loadings @ covariance @ loadings.mT
    mean = mean[..., 0]
    if rows.seen is not None:
        both = rows.seen[:, None] & rows.seen[..., None]
        mean, covariance = mean * rows.seen, jnp.where(both, covariance, np.eye(mean.shape[-1]))
    return dist.MultivariateNormal(mean, covariance, validate_args=False)


def _filled(y: Any, rows: Plain) -> Any:
    return y if rows.seen is None else jnp.where(rows.seen, y, 0)


def _adjustment(component: Any, rows: Plain) -> Any:
    """Rules out components that contradict a label, and cancels the missing cells' stand-ins."""
    term: Any = 0.0 if rows.seen is None else (~rows.seen).sum(1) * math.log(2 * math.pi) / 2
    if rows.labels is None:
        return term
    return jnp.where((rows.labels < 0) | (rows.labels == component), term, -jnp.inf)


class PreparedMixture(DeepMixture):
    """`DeepMixture` over blocks of weighted and partly labelled rows, which make up one event."""

    pytree_data_fields = ("rows",)

    def __init__(self, layers: list[Layer], rows: kernel.Blocks) -> None:
        self.layers, self.rows = layers, rows
        dist.Distribution.__init__(self, event_shape=rows.y.shape, validate_args=False)

    @dist.constraints.dependent_property(is_discrete=False)
    def support(self) -> dist.constraints.Constraint:
        return dist.constraints.independent(dist.constraints.real, self.event_dim)

    def log_prob(self, value: Any, intermediates: Any = None) -> Array:
        return _log_likelihood(self.layers, replace(self.rows, y=value))

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        rows = super().sample(key, sample_shape + self.rows.weight.shape) + self.rows.origin
        return jnp.where(jnp.isnan(self.rows.y), jnp.nan, jnp.moveaxis(rows, -1, len(sample_shape)))


@jax.jit
def _log_likelihood(layers: list[Layer], rows: kernel.Blocks) -> Array:
    return kernel.log_likelihood(paths_of(layers), rows)
