"""A formula's value along one covariate, with the others held at typical values."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from scipy.special import softmax

from ppl_models.core.arrays import Numbers
from ppl_models.core.errors import require_known
from ppl_models.core.parameters import Parameter, Values
from ppl_models.regression.coefficients import Coefficients
from ppl_models.regression.formulas import Design
from ppl_models.regression.predictor import Predictor
from ppl_models.regression.shared import SharedTerms
from ppl_models.regression.syntax import variables

SCALES = ("response", "link", "centred")
_POINTS = 100

# Gives the rows on which a formula was fitted. It is not called if the user gives all it would.
type Rows = Callable[[], pd.DataFrame]


def is_discrete(design: Design, covariate: str) -> bool:
    return covariate in design.levels or f"C({covariate})" in design.coded_levels


def values_of(design: Design, covariate: str, rows: Rows) -> Sequence[Any] | np.ndarray:
    """A factor's levels; or a number's training values, evenly spaced if there are many."""
    if covariate in design.levels:
        return design.levels[covariate]
    values = np.unique(rows()[covariate].dropna().to_numpy(float))
    # Values in between could fall outside a factor that is made of the covariate.
    is_coded = any(covariate in variables(f"{{{factor}}}") for factor in design.coded_levels)
    return values if is_coded or len(values) == 2 else np.linspace(*values[[0, -1]], _POINTS)


def typical(design: Design, given: Mapping[str, Any], rows: Rows) -> dict[str, Any]:
    """The ``given`` covariates, and the rest at their training median or commonest level."""
    row = dict(given)
    for name in (name for name in variables(design.formula) if name not in row):
        column = rows()[name].dropna()
        is_level = name in design.levels
        row[name] = column.mode()[0] if is_level else column.sort_values().iloc[len(column) // 2]
    return row


class Curve(NamedTuple):
    """A predictor at some ``values`` of a covariate, with the other covariates ``held``.

    ``inverse_link`` is that of an emission's argument, and None for the labels' own formulas.
    """

    predictor: Predictor
    parameters: Mapping[str, Parameter]
    inverse_link: Callable[[Numbers], Numbers] | None
    scale: str
    covariate: str
    values: Sequence[Any] | np.ndarray
    held: dict[str, Any]
    terms: Float[np.ndarray, "value term"]

    @classmethod
    def of(
        cls,
        predictor: Predictor,
        parameters: Mapping[str, Parameter],
        inverse_link: Callable[[Numbers], Numbers] | None,
        design: Design,
        rows: Rows,
        covariate: str,
        values: Any,
        at: Mapping[str, Any],
        scale: str,
    ) -> "Curve":
        require_known("scale", scale, SCALES)
        for name in (covariate, *at):
            require_known("covariate", name, variables(design.formula))
        values = values_of(design, covariate, rows) if values is None else np.atleast_1d(values)
        held = typical(design, {**at, covariate: None}, rows)
        del held[covariate]

        def terms_at(points: Any) -> np.ndarray:
            return design.matrix(pd.DataFrame({covariate: list(points)}).assign(**held))

        terms = terms_at(values)
        if scale == "centred":
            shares = rows()[covariate].value_counts(normalize=True)
            shares = shares[shares > 0]
            terms = terms - shares.to_numpy() @ terms_at(shares.index)
        return cls(predictor, parameters, inverse_link, scale, covariate, values, held, terms)

    @property
    def _outcomes(self) -> Bool[np.ndarray, "*dims"] | None:
        """The possible outcomes, if the predictor is a multinomial logit."""
        own = self.predictor.parameter(self.parameters)
        own = own.separate if isinstance(own, SharedTerms) else own
        return own.allowed if isinstance(own, Coefficients) else None

    @property
    def shown(self) -> Bool[np.ndarray, "*dims"]:
        """All entries but moves that are ruled out, and on the link scale a logit's reference."""
        if self.scale == "response" and self._outcomes is not None:
            return self._outcomes
        fixed = self.parameters[self.predictor.coef].fixed
        return (fixed != 0).any(self.predictor.term_axis) | (self.inverse_link is not None)

    def at(self, draws: Values) -> Float[np.ndarray, "draw value *dims"]:
        """For a typical subject, under each draw."""
        coefficients = self.predictor.standardised(draws, self.parameters)
        linear = np.tensordot(self.terms, coefficients, (1, 1 + self.predictor.term_axis))
        linear = linear.swapaxes(0, 1)
        if self.scale != "response":
            return linear
        if (outcomes := self._outcomes) is not None:
            return softmax(np.where(outcomes, linear, -np.inf), -1)
        return np.asarray((self.inverse_link or np.exp)(linear))

    def table(
        self, columns: Mapping[str, np.ndarray], coords: Mapping[str, Sequence[Hashable]]
    ) -> pd.DataFrame:
        """``[value, *dims]`` arrays as columns, with a row for each label and value."""
        dims = self.predictor.dims
        axes = [pd.Index(coords[dim], name=dim, tupleize_cols=False) for dim in dims]
        index = pd.MultiIndex.from_product([*axes, pd.Index(self.values, name=self.covariate)])
        flat = {name: np.moveaxis(column, 0, -1).ravel() for name, column in columns.items()}
        return pd.DataFrame(flat, index)[np.repeat(self.shown.ravel(), len(self.values))]
