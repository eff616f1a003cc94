"""Simulated mixtures."""

from collections.abc import Sequence

import numpy as np

from ppl_models.core.errors import require_count
from ppl_models.datasets.simulated import Simulated
from ppl_models.inference.engines import random_state
from ppl_models.mixture.deep.layers import layer_names
from ppl_models.mixture.deep.model import DeepGaussianMixture
from ppl_models.mixture.fit import MixtureFit
from ppl_models.mixture.model import GaussianMixture


def _from_mixture(truth: MixtureFit, n_rows: int, rng: np.random.Generator) -> Simulated:
    rows = truth.simulate(n_rows, seed=int(rng.integers(2**31)), components=True)
    return Simulated(
        rows[list(truth.model.columns or ())], truth, rows["component_1"].rename("component")
    )


def _names(n_columns: int) -> list[str]:
    require_count("n_columns", n_columns)
    return [f"x{j + 1}" for j in range(n_columns)]


def _weights(count: int, rng: np.random.Generator) -> np.ndarray:
    shares = rng.uniform(1, 2, count)
    return shares / shares.sum()


def _centres(count: int, size: int, separation: float, rng: np.random.Generator) -> np.ndarray:
    """Random points whose closest two are ``separation`` apart, sorted by their first column."""
    from scipy.spatial.distance import pdist

    if count == 1:
        return np.zeros((1, size))
    best = max(rng.standard_normal((20, count, size)), key=lambda c: pdist(c).min() / c.std())
    best = (best - best.mean(0)) * separation / pdist(best).min()
    return best[np.argsort(best[:, 0])]


def simulate_clusters(
    n_rows: int = 500,
    n_columns: int = 2,
    n_components: int = 3,
    *,
    separation: float = 5.0,
    seed: int = 0,
) -> Simulated:
    """Simulate Gaussian clusters of random shapes, with sds near 1.

    Parameters
    ----------
    n_rows, n_columns, n_components : int
        The numbers of rows, columns and clusters.
    separation : float
        The distance between the closest two means.
    seed : int

    Examples
    --------
    >>> import ppl_models as ppl
    >>> ppl.datasets.simulate_clusters(100, 3).data.columns.tolist()
    ['x1', 'x2', 'x3']
    """
    rng, model = random_state(seed), GaussianMixture(n_components, columns=_names(n_columns))
    roots = rng.standard_normal((n_components, n_columns, n_columns + 2))
    truth = model.with_params(
        weights=_weights(n_components, rng),
        loc=_centres(n_components, n_columns, separation, rng),
        covariance=0.6 * roots @ roots.mT / roots.shape[2] + 0.3 * np.eye(n_columns),
    )
    return _from_mixture(truth, n_rows, rng)


def simulate_deep_clusters(
    n_rows: int = 500,
    n_columns: int = 6,
    n_components: int | Sequence[int] = (2, 2),
    n_factors: int | Sequence[int] = (2, 1),
    *,
    separation: float = 10.0,
    seed: int = 0,
) -> Simulated:
    """Simulate clusters that each lie near a plane, and divide again within it.

    Parameters
    ----------
    n_rows, n_columns : int
    n_components, n_factors : int or sequence of int
        For each layer, as in `DeepGaussianMixture`. ``states`` holds the first layer's components.
    separation : float
        The distance between the closest two means of the first layer.
    seed : int

    Examples
    --------
    >>> import ppl_models as ppl
    >>> ppl.datasets.simulate_deep_clusters(100).truth.params["loadings_2"].shape
    (2, 2, 1)
    """
    rng = random_state(seed)
    model = DeepGaussianMixture(n_components, n_factors, loadings="free", columns=_names(n_columns))
    values: dict[str, np.ndarray] = {}
    size, slope, noise = n_columns, 0.8, 0.2
    for number, (count, depth) in enumerate(zip(model.sizes, model.factor_counts, strict=True), 1):
        layer = (
            _weights(count, rng),
            _centres(count, size, separation, rng),
            slope * rng.standard_normal((count, size, depth)),
            noise * rng.uniform(0.5, 1.5, (count, size)),
        )
        values |= zip(layer_names(number), layer, strict=True)
        size, slope, noise, separation = depth, 0.7, 0.1, 3.0
    return _from_mixture(model.with_params(**values), n_rows, rng)
