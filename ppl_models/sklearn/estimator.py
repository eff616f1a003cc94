"""What the estimators share: their arguments, divided between a model and its ``fit``."""

import dataclasses
from collections.abc import Mapping
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from ppl_models.inference.ordering import OrderBy
from ppl_models.results.fit import Fit
from ppl_models.workflow.model import Model


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class Estimator[Result: Fit[Any]](BaseEstimator):
    """The arguments of every estimator.

    Parameters
    ----------
    order_by, priors, fixed
        As for the model.
    method, n_starts, max_iter, tol
        As for the model's ``fit``. None leaves the engine's default.
    fit_options : dict, optional
        Any other keywords of the model's ``fit``, such as ``{"draws": 500}``.
    random_state : int, RandomState or None
        A number is the ``seed`` of ``fit``.

    Attributes
    ----------
    fit_ : Fit
        The library's own fit, for its summary, diagnostics and plots.
    converged_, n_iter_, n_features_in_, feature_names_in_
        As in scikit-learn.
    """

    order_by: OrderBy = None
    priors: Any = "weak"
    fixed: Mapping[str, Any] | None = None
    method: str = "em"
    n_starts: int | None = None
    max_iter: int | None = None
    tol: float | None = None
    fit_options: Mapping[str, Any] | None = None
    random_state: int | np.random.RandomState | None = 0

    def _model(self, kind: type[Model[Result]], **changed: Any) -> Model[Result]:
        """Build a model from those of the estimator's arguments that it takes."""
        taken = {field.name for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
        given = {name: value for name, value in self.get_params(False).items() if name in taken}
        return kind(**given | changed)

    def _seed(self) -> int:
        if isinstance(self.random_state, Integral):
            return int(self.random_state)
        return int(check_random_state(self.random_state).randint(2**31 - 1))

    def _fit(self, model: Model[Result], data: object, **inputs: object) -> Self:
        limits = {"n_starts": self.n_starts, "max_iter": self.max_iter, "tol": self.tol}
        options: dict[str, Any] = {name: v for name, v in limits.items() if v is not None}
        options |= {"progress": False, **(self.fit_options or {}), **inputs}
        self.fit_: Result = model.fit(data, self.method, seed=self._seed(), **options)
        self.converged_, self.n_iter_ = self.fit_.converged, self.fit_.n_iter
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return "fit_" in vars(self)

    @property
    def _fitted(self) -> Result:
        check_is_fitted(self)
        return self.fit_

    @property
    def _feature_names(self) -> list[str] | None:
        """The names that scikit-learn found in the training data, if it had any."""
        names = vars(self).get("feature_names_in_")
        return None if names is None else list(names)
