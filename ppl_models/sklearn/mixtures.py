"""The Gaussian mixtures as scikit-learn's density estimators."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import ClassNamePrefixFeaturesOutMixin, DensityMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import validate_data

from ppl_models.core.errors import DataError
from ppl_models.mixture import model as plain
from ppl_models.mixture.deep import model as deep
from ppl_models.mixture.fit import DeepMixtureFit, MixtureFit
from ppl_models.sklearn.estimator import Estimator
from ppl_models.workflow.model import Model


def _weights(sample_weight: ArrayLike | None, n_rows: int) -> np.ndarray | None:
    """Weights by position, as scikit-learn takes them, whatever index they have."""
    if sample_weight is None:
        return None
    weights = np.asarray(sample_weight, float)
    if weights.shape not in ((), (n_rows,)):
        raise DataError(f"sample_weight has shape {weights.shape}, but there are {n_rows} rows.")
    if not weights.any():
        raise DataError("Every sample weight is zero, so no row counts.")
    return np.broadcast_to(weights, n_rows)


class MixtureEstimator[Result: MixtureFit](DensityMixin, Estimator[Result]):
    """The methods of scikit-learn's ``GaussianMixture``. NaN is a missing cell."""

    _least_columns: ClassVar[int] = 1

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _library_model(self) -> Model[Result]:
        """The library's model for the estimator's arguments."""
        raise NotImplementedError

    def _rows(self, X: Any, *, reset: bool = False) -> np.ndarray:
        """``X`` as a checked array. With ``reset`` it is training data, whose columns are noted."""
        least = self._least_columns if reset else 1
        return validate_data(
            self, X, reset=reset, ensure_all_finite="allow-nan", ensure_min_features=least
        )

    def fit(self, X: Any, y: object = None, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the mixture. ``y`` is ignored, and a weight of 2 is that row twice."""
        rows = self._rows(X, reset=True)
        frame = pd.DataFrame(rows, columns=self._feature_names, copy=False)
        data = rows if self._feature_names is None else frame
        return self._fit(self._library_model(), data, weights=_weights(sample_weight, len(rows)))

    def fit_predict(
        self, X: Any, y: object = None, sample_weight: ArrayLike | None = None
    ) -> np.ndarray:
        """Fit the mixture, and return each row's most probable component."""
        return self.fit(X, y, sample_weight).predict(X)

    def predict(self, X: Any) -> np.ndarray:
        """Each row's most probable component."""
        return self.predict_proba(X).argmax(1)

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each component, for each row."""
        return np.array(self._fitted.predict_proba(self._rows(X)))

    def score_samples(self, X: Any) -> np.ndarray:
        """Each row's log density."""
        return np.array(self._fitted.score_samples(self._rows(X)))

    def score(self, X: Any, y: object = None, sample_weight: ArrayLike | None = None) -> float:
        """The mean log density of a row, by which a search chooses among mixtures."""
        densities = self.score_samples(X)
        return float(np.average(densities, weights=_weights(sample_weight, len(densities))))

    def aic(self, X: Any) -> float:
        """Akaike's criterion on these rows; lower is better."""
        return 2 * self._fitted.n_parameters - 2 * self.fit_.score(self._rows(X))

    def bic(self, X: Any) -> float:
        """The Bayesian information criterion on these rows; lower is better."""
        fit, rows = self._fitted, self._rows(X)
        n_rows = (~np.isnan(rows)).any(1).sum()
        return float(np.log(n_rows) * fit.n_parameters - 2 * fit.score(rows))

    def sample(self, n_samples: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """New rows, and the component of each."""
        drawn = self._fitted.simulate(n_samples, seed=self._seed(), components=True)
        size = self.n_features_in_
        return np.array(drawn.iloc[:, :size]), np.array(drawn.iloc[:, size])


@dataclass(eq=False, repr=False)
class GaussianMixture(MixtureEstimator[MixtureFit]):
    """`ppl_models.GaussianMixture` as a scikit-learn estimator.

    Parameters
    ----------
    n_components, covariance
        As for the model: ``"full"``, ``"tied"``, ``"diag"``, ``"spherical"`` or one of mclust's
        codes. The other arguments are those of every `Estimator`.

    Examples
    --------
    >>> from ppl_models.sklearn import GaussianMixture
    >>> GaussianMixture(2).fit_predict([[5.1], [0.2], [4.8], [-0.1], [5.0], [0.0]])
    array([1, 0, 1, 0, 1, 0])
    """

    n_components: int = 1
    covariance: str = "full"

    def _library_model(self) -> Model[MixtureFit]:
        return self._model(plain.GaussianMixture, columns=self._feature_names)

    @property
    def weights_(self) -> np.ndarray:
        """Each component's share of the rows."""
        return np.array(self._fitted.values["weights"])

    @property
    def means_(self) -> np.ndarray:
        """The means, ``(component, column)``."""
        return np.array(self._fitted.values["loc"])

    @property
    def covariances_(self) -> np.ndarray:
        """The parameter ``covariance``, which has scikit-learn's shape for its four kinds."""
        return np.array(self._fitted.values["covariance"])


@dataclass(eq=False, repr=False)
class DeepGaussianMixture(
    ClassNamePrefixFeaturesOutMixin, TransformerMixin, MixtureEstimator[DeepMixtureFit]
):
    """`ppl_models.DeepGaussianMixture` as a scikit-learn estimator and transformer.

    Its components and factors are those of the first layer.

    Parameters
    ----------
    n_components, n_factors, loadings
        As for the model. By default the first two are the model's too, with fewer factors, and
        then fewer layers, where there are too few columns for them. The other arguments are those
        of every `Estimator`.

    Examples
    --------
    >>> import ppl_models as ppl
    >>> rows = ppl.datasets.simulate_deep_clusters(600, seed=1).data
    >>> ppl.sklearn.DeepGaussianMixture((2, 2), (2, 1)).fit_transform(rows).shape
    (600, 2)
    """

    n_components: int | Sequence[int] | None = None
    n_factors: int | Sequence[int] | None = None
    _: KW_ONLY
    loadings: str | Sequence[str] = "pooled"

    _least_columns = 2

    def _library_model(self) -> Model[DeepMixtureFit]:
        usual, sizes, factor_counts = deep.DeepGaussianMixture(), self.n_components, self.n_factors
        if sizes is None:
            sizes = usual.sizes[
                : self.n_features_in_ - 1 if factor_counts is None else np.size(factor_counts)
            ]
        if factor_counts is None:
            n_layers = np.size(sizes)
            most = [*usual.factor_counts, *[1] * n_layers]
            factor_counts = [
                min(max(most[i], n_layers - i), max(self.n_features_in_ - 1 - i, 1))
                for i in range(n_layers)
            ]
        return self._model(
            deep.DeepGaussianMixture,
            n_components=sizes,
            n_factors=factor_counts,
            columns=self._feature_names,
        )

    def transform(self, X: Any) -> np.ndarray:
        """Each row's factor scores."""
        return np.array(self._fitted.transform(self._rows(X)))

    @property
    def _n_features_out(self) -> int:
        return self._fitted.model.factor_counts[0]

    @property
    def weights_(self) -> np.ndarray:
        """Each component's share of the rows."""
        return np.array(self._fitted.values["weights_1"])

    @property
    def means_(self) -> np.ndarray:
        """The mean of each component's rows, ``(component, column)``."""
        paths, shape = self._fitted.paths, (len(self.weights_), self.n_features_in_)
        by_draw = (-1, shape[0], paths.sizes["path"] // shape[0])
        weights = paths["weights"].to_numpy().reshape(*by_draw, 1)
        totals = (weights * paths["loc"].to_numpy().reshape(*by_draw, shape[1])).sum((0, 2))
        return totals / weights.sum((0, 2))
