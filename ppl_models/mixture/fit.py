"""The fitted mixtures: their plots, joined to `predict` and the rest of `results.predictions`."""

from typing import Any

import pandas as pd

from ppl_models.core.codec import storable
from ppl_models.mixture.results import plots, queries
from ppl_models.mixture.results.predictions import MixturePredictions
from ppl_models.results import lazy


@storable("mixture_fit")
class MixtureFit(MixturePredictions):
    """A fitted `GaussianMixture`.

    Methods take new data, or by default the training data with its known labels. Per-row results
    keep the data's index and row order. On a posterior they average over the draws, or over
    ``draws`` evenly spaced ones.
    """

    plot_clusters = plots.plot_clusters
    plot_uncertainty = plots.plot_uncertainty


def _no_scores(fit: MixtureFit, _: object, options: dict[str, Any]) -> pd.DataFrame:
    fit._components(options["layer"])
    factors = pd.RangeIndex(fit.model.n_factors[options["layer"] - 1], name="factor")
    return pd.DataFrame(columns=factors, dtype=float)


@storable("deep_mixture_fit")
class DeepMixtureFit(MixtureFit):
    """A fitted `DeepGaussianMixture`. Layers are numbered from 1, next to the data."""

    plot_loadings = plots.plot_loadings
    plot_flow = plots.plot_flow

    @lazy.per_row(_no_scores)
    def transform(
        self, data: Any = None, *, layer: int = 1, draws: int | None = None
    ) -> pd.DataFrame:
        """Factor scores: the mean of a layer's factors given each row, over all paths.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> simulated = ppl.datasets.simulate_deep_clusters(100)
        >>> simulated.truth.transform(simulated.data, layer=2).shape
        (100, 1)
        """
        self._components(layer)
        bound = self._on(data)
        scores = queries.factors(bound, self._sample(draws), layer)
        columns = pd.RangeIndex(scores.shape[1], name="factor")
        return pd.DataFrame(scores, bound.training_data.index, columns, copy=False)
