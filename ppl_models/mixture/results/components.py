"""What every fitted mixture says of its rows' components."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.special import logsumexp

from ppl_models.core.errors import DataError, require_count, require_room
from ppl_models.core.limits import MAX_SIMULATED
from ppl_models.core.parameters import Values
from ppl_models.mixture.bound import BoundMixture
from ppl_models.mixture.general.bound import BoundUnits
from ppl_models.results import lazy
from ppl_models.results.fit import Fit


def rows_to_simulate(data: Any, n_columns: int) -> int | None:
    """Return the checked number of rows if `simulate` was given one, and otherwise None."""
    if data is None or isinstance(data, Mapping) or np.ndim(data):
        return None
    require_count("The number of rows", data)
    require_room("Rows x columns", int(data) * n_columns, MAX_SIMULATED, "Simulate in parts.")
    return int(data)


def _no_probabilities(
    fit: "ComponentPredictions[Any]", _: object, options: dict[str, Any]
) -> pd.DataFrame:
    return pd.DataFrame(columns=fit._components(options["layer"]), dtype=float)


def _no_components(
    fit: "ComponentPredictions[Any]", _: object, options: dict[str, Any]
) -> pd.Series:
    return pd.Series(fit._components(options["layer"])[:0], name="component")


class ComponentPredictions[Bound: (BoundMixture, BoundUnits)](Fit[Bound]):
    """A subclass supplies `_probabilities` and `_log_densities`, each with the data's index."""

    def _probabilities(
        self, data: Any, draws: Values, layer: int
    ) -> tuple[Float[np.ndarray, "row component"], pd.Index]:
        raise NotImplementedError

    def _log_densities(
        self, data: Any, draws: Values
    ) -> tuple[Iterator[Float[np.ndarray, "draw row"]], pd.Index]:
        raise NotImplementedError

    @property
    def _n_units(self) -> float:
        """The number of independent choices of a component in the training data."""
        return self.n_observations

    @property
    def clc(self) -> float:
        """The classification likelihood criterion: -2 log-likelihood + 2 entropy."""
        return 2 * self.problem.entropy(self.values) - 2 * self.log_likelihood

    @property
    def relative_entropy(self) -> float:
        """How clearly the rows are classified: 1 - entropy / (n log K). It is 1 if all are certain.

        It is NaN for one component, which leaves nothing to classify.
        """
        if (count := self.model.sizes[0]) == 1:
            return np.nan
        return 1 - self.problem.entropy(self.values) / (self._n_units * float(np.log(count)))

    def _components(self, layer: int) -> pd.Index:
        """Return the names of a layer's components, and refuse a layer that does not exist."""
        sizes = self.model.sizes
        require_count("layer", layer)
        if layer > len(sizes):
            raise DataError(f"There is no layer {layer}: they are numbered from 1 to {len(sizes)}.")
        names = self.bound.encoding.components if layer == 1 else range(sizes[layer - 1])
        return pd.Index(list(names), name="component", tupleize_cols=False)

    @lazy.per_row(_no_probabilities)
    def predict_proba(
        self, data: Any = None, *, layer: int = 1, draws: int | None = None
    ) -> pd.DataFrame:
        """The probability of each of a layer's components, for each row.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> model = ppl.GaussianMixture(2, "spherical")
        >>> known = model.with_params(weights=[0.3, 0.7], loc=[[0], [4]], covariance=[1, 1])
        >>> known.predict_proba([0.0, 2.0, float("nan")]).round(2).to_numpy().tolist()
        [[1.0, 0.0], [0.3, 0.7], [0.3, 0.7]]
        """
        components = self._components(layer)
        probabilities, index = self._probabilities(data, self._sample(draws), layer)
        return pd.DataFrame(probabilities, index, components, copy=False)

    @lazy.per_row(_no_components)
    def predict(self, data: Any = None, *, layer: int = 1, draws: int | None = None) -> pd.Series:
        """Each row's most probable component.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> ppl.GaussianMixture(2).fit([5.1, 0.2, 4.8, -0.1, 5.0, 0.0]).predict().tolist()
        [1, 0, 1, 0, 1, 0]
        """
        components = self._components(layer)
        probabilities, index = self._probabilities(data, self._sample(draws), layer)
        return pd.Series(components[probabilities.argmax(1)], index, name="component")

    @lazy.per_row(lambda *_: pd.Series(dtype=float, name="log_density"))
    def score_samples(self, data: Any = None, *, draws: int | None = None) -> pd.Series:
        """The log density of each row's observed cells; on a posterior, the predictive one.

        In a `Mixture` with ``group=``, it is given the earlier rows of the same group.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> known = ppl.GaussianMixture(1).with_params(loc=[[0]], covariance=[[[1]]])
        >>> known.score_samples([0.0, 2.0]).round(3).tolist()
        [-0.919, -2.919]
        """
        (chunks, index), total, count = self._log_densities(data, self._sample(draws)), -np.inf, 0
        for chunk in chunks:
            total = np.logaddexp(total, logsumexp(chunk, 0) if len(chunk) > 1 else chunk[0])
            count += len(chunk)
        return pd.Series(total - np.log(count), index, name="log_density")
