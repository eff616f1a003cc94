"""How many of a deep mixture's parameters the data can determine.

The likelihood depends on them only through the paths' weights, means and covariances, so the count
is the rank of that map at a typical point. No short formula gives it: the freedom left in a layer's
factors depends on how far the layers below restrict their covariances.
"""

import functools
from collections.abc import Sequence

import numpy as np

from ppl_models.core.parameters import Values
from ppl_models.mixture.deep.layers import Layer, for_each_component, layers_of, paths_of

type Counts = tuple[int, ...]

# Up to this many entries the whole map is differentiated.
_DIRECT = 400


def n_determined(values: Values) -> int:
    """Count the determined locations, loadings and noise, given their values, NaN where free."""
    fixed = [
        layer._replace(loadings=layer.loadings[:1]) if values[f"loadings_{i}"].ndim == 2 else layer
        for i, layer in enumerate(layers_of(values, "deep"), 1)
    ]
    if not all(np.isnan(part).all() for layer in fixed for part in layer[1:]):
        return _rank(_jacobian(fixed))
    sizes = tuple(len(layer.weights) for layer in fixed)
    widths = (fixed[0].loc.shape[1], *(layer.loadings.shape[2] for layer in fixed))
    return _unrestricted(sizes, tuple(len(layer.loadings) for layer in fixed), widths)


@functools.cache
def _unrestricted(sizes: Counts, matrices: Counts, widths: Counts) -> int:
    """Count the determined entries of a model with nothing fixed.

    For each layer, ``sizes`` counts its components and ``matrices`` its matrices of loadings.
    ``widths`` is the number of columns, followed by each layer's number of factors.
    """
    (count, *inner), (n_columns, n_factors, *_) = sizes, widths
    if matrices[0] < count:
        # With shared loadings, each further component adds its locations and its noise.
        return _unrestricted((1, *inner), matrices, widths) + 2 * (count - 1) * n_columns
    if max(inner, default=1) == 1:
        analyser = n_columns * (n_factors + 1) - n_factors * (n_factors - 1) // 2
        return count * (n_columns + min(analyser, n_columns * (n_columns + 1) // 2))
    if sum(k * d * (r + 2) for k, d, r in zip(sizes, widths, widths[1:], strict=False)) <= _DIRECT:
        return _rank(_jacobian(_all_free(sizes, matrices, widths)))
    # Further first-layer components each add what one has when the inner layers are known, and
    # columns beyond those that pin its factors down add all their entries.
    few = min(n_columns, 2 * n_factors + 1)
    jacobian = _jacobian(_all_free((1, *inner), (1, *matrices[1:]), (few, *widths[1:])))
    each = _rank(jacobian[: few * (n_factors + 2)])
    return _rank(jacobian) + (count - 1) * each + count * (n_columns - few) * (n_factors + 2)


def _all_free(sizes: Counts, matrices: Counts, widths: Counts) -> list[Layer]:
    return [
        Layer(*(np.full(shape, np.nan) for shape in ((k,), (k, d), (m, d, r), (k, d))))
        for k, m, d, r in zip(sizes, matrices, widths, widths[1:], strict=False)
    ]


def _jacobian(fixed: Sequence[Layer]) -> np.ndarray:
    """Differentiate the paths' moments at a random point, with one row per free entry.

    Central differences are exact, because the moments are at most quadratic in each entry.
    """
    rng, layers = np.random.default_rng(0), []
    for layer in fixed:
        _, loc, loadings, noise = (rng.standard_normal(part.shape) for part in layer)
        typical = np.ones(len(loc)), loc, loadings / np.sqrt(loadings.shape[2]), 1 + noise**2
        # Only zeros and ties among the fixed values affect the rank, so their units are removed.
        known = (np.sign(part) * (1 + np.sin(np.abs(part) * 1e3) / 2) for part in layer)
        layers.append(Layer(*map(np.where, map(np.isnan, layer), typical, known)))
    cells = [
        (part, tuple(cell))
        for layer, given in zip(layers, fixed, strict=True)
        for part, known in zip(layer[1:], given[1:], strict=True)
        for cell in np.argwhere(np.isnan(known))
    ]
    i, j = np.triu_indices(layers[0].loc.shape[1])

    def moments() -> np.ndarray:
        paths = paths_of([for_each_component(*layer) for layer in layers])
        return np.append(paths.mean, paths.covariance[:, i, j])

    # Random sums of the moments keep the rank, and bound the size of the matrix.
    size, width = len(moments()), 3 * len(cells) + 1
    bins, mix = rng.permutation(size) % width, rng.uniform(1, 2, size)
    jacobian = np.zeros((len(cells), width))
    for row, (part, cell) in zip(jacobian, cells, strict=True):
        middle = part[cell]
        for step in (0.25, -0.25):
            part[cell] = middle + step
            row += np.bincount(bins, mix * moments(), width) / step
        part[cell] = middle
    return jacobian


def _rank(jacobian: np.ndarray) -> int:
    return int(np.linalg.matrix_rank(jacobian, rtol=1e-10)) if jacobian.size else 0
