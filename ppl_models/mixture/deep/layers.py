"""A stack of mixture layers, and the one Gaussian that each path through it amounts to.

    z[l - 1] = loc[l][s] + loadings[l][s] @ z[l] + Normal(0, noise[l][s]),   s ~ weights[l]

``z[0]`` is the row, and the deepest ``z`` is standard normal. Paths are numbered with the first
layer's component varying slowest. Everything here takes NumPy arrays as well as JAX's.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from ppl_models.core.arrays import namespace
from ppl_models.core.parameters import Values
from ppl_models.core.parameters.base import Numbers
from ppl_models.mixture.gaussian.paths import Gaussians

# The logarithm of a weight of zero: finite, so that it can pass through a matrix product.
_NEVER = -1e300


class Layer(NamedTuple):
    """A plain Gaussian mixture is one layer with no factors, whose noise may be whole matrices."""

    weights: Float[Numbers, " component"]
    loc: Float[Numbers, "component column"]
    loadings: Float[Numbers, "component column factor"]
    noise: Float[Numbers, "component column ..."]


def layer_names(number: int) -> tuple[str, ...]:
    """Return the names of a layer's weights, locations, loadings and noise."""
    return tuple(f"{field}_{number}" for field in Layer._fields)


def for_each_component(weights: Numbers, loc: Numbers, loadings: Numbers, noise: Numbers) -> Layer:
    """Return a layer in which each component has its own copy of any shared loadings."""
    loadings = namespace(loadings).broadcast_to(loadings, (*loc.shape, loadings.shape[-1]))
    return Layer(weights, loc, loadings, noise)


def layers_of(values: Values, structure: str, origin: Numbers = 0.0) -> list[Layer]:
    """Return named parameters as layers, with the means of the rows measured from ``origin``."""
    if structure == "deep":
        first, *rest = (
            for_each_component(*(values[name] for name in layer_names(number + 1)))
            for number in range(len(values) // len(Layer._fields))
        )
        return [first._replace(loc=first.loc - origin), *rest]
    loc, noise = values["loc"] - origin, values["covariance"]
    xp = namespace(loc, noise)
    if structure == "tied":
        noise = xp.broadcast_to(noise, (len(loc), *noise.shape))
    elif structure == "spherical":
        noise = xp.broadcast_to(noise[:, None], loc.shape)
    return [Layer(values["weights"], loc, np.zeros((*loc.shape, 0)), noise)]


class Level(NamedTuple):
    """The paths from one layer down, whose factors are ``inner_mean + inner_root @ normal``."""

    paths: Gaussians
    inner_mean: Float[Numbers, "inner factor"]
    inner_root: Float[Numbers, "inner factor factor"]


def levels(layers: Sequence[Layer]) -> list[Level]:
    """Return one level per layer, the first being the distribution of the rows."""
    xp = namespace(*jax.tree.leaves(layers))
    n_factors, dtype = layers[-1].loadings.shape[2], layers[-1].loc.dtype
    log_weight, mean = np.zeros(1, dtype), np.zeros((1, n_factors), dtype)
    root, found = np.eye(n_factors, dtype=dtype)[None], list[Level]()
    for layer in reversed(layers):
        if found:
            inner = found[0].paths
            log_weight, mean = inner.log_weight, inner.mean
            root = xp.linalg.cholesky(inner.covariance)
        n_paths, possible = len(layer.weights) * len(mean), layer.weights > 0
        never = max(_NEVER, float(np.finfo(dtype).min) / 1e3)
        own = xp.where(possible, xp.log(xp.where(possible, layer.weights, 1)), never)
        loadings = layer.loadings[:, None]
        paths = Gaussians(
            (own[:, None] + log_weight).reshape(n_paths),
            (layer.loc[:, None] + (loadings * mean[:, None]).sum(-1)).reshape(n_paths, -1),
            (loadings @ root if found else loadings).reshape(n_paths, *layer.loadings.shape[1:]),
            xp.repeat(layer.noise, len(mean), 0),
        )
        found.insert(0, Level(paths, mean, root))
    return found


def paths_of(layers: Sequence[Layer]) -> Gaussians:
    """Return the distribution of the rows, as one Gaussian for each path."""
    return levels(layers)[0].paths


def generate(
    layers: Sequence[Layer],
    n_rows: int,
    uniform: Callable[[tuple[int, ...]], Numbers],
    normal: Callable[[tuple[int, ...]], Numbers],
) -> tuple[Float[Numbers, "row column"], list[Numbers]]:
    """Draw rows and each layer's components. The two sources return arrays of a given shape."""
    z, components = normal((n_rows, layers[-1].loadings.shape[2])), list[Numbers]()
    xp = namespace(z)
    for layer in reversed(layers):
        edges = xp.cumsum(layer.weights)
        chosen = xp.searchsorted(edges[:-1], uniform((n_rows,)) * edges[-1], side="right")
        shocks = normal((n_rows, layer.loc.shape[1]))
        if layer.noise.ndim == 2:
            slopes, sources, rows = layer.loadings, z, xp.sqrt(layer.noise)[chosen] * shocks
        else:
            slopes, sources, rows = xp.linalg.cholesky(layer.noise), shocks, 0
        # One source at a time, so that no row holds a copy of its component's matrix.
        for i in range(sources.shape[1]):
            rows = rows + xp.asarray(slopes)[:, :, i][chosen] * sources[:, i, None]
        z = rows + xp.asarray(layer.loc)[chosen]
        components.insert(0, chosen)
    return z, components
