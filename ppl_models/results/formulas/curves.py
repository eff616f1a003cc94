"""A formula's value along one covariate, with the others held at typical values."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from scipy.special import softmax

from ppl_models.core.arrays import Numbers
from ppl_models.core.parameters import Parameter, Values
from ppl_models.regression.coefficients import Coefficients
from ppl_models.regression.formulas import Design
from ppl_models.regression.predictor import Predictor
from ppl_models.regression.shared import SharedTerms
from ppl_models.results.curves import Along

SCALES = ("response", "link", "centred")


def terms_along(design: Design, along: Along, centred_on: pd.Series | None) -> np.ndarray:
    """Return the design matrix of ``along``, less its mean over any values ``centred_on``."""
    terms = design.matrix(along.rows)
    if centred_on is None:
        return terms
    shares = centred_on.value_counts(normalize=True)
    shares = shares[shares > 0]
    return terms - shares.to_numpy() @ design.matrix(along._replace(values=shares.index).rows)


class Curve(NamedTuple):
    """A predictor at the ``terms`` of some values of a covariate, on one of the `SCALES`.

    ``inverse_link`` is that of an emission's argument, and None for the labels' own formulas.
    """

    predictor: Predictor
    parameters: Mapping[str, Parameter]
    inverse_link: Callable[[Numbers], Numbers] | None
    scale: str
    along: Along
    terms: Float[np.ndarray, "value term"]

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
        """Return the curve for a typical subject, under each draw."""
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
        dims, (covariate, values, *_) = self.predictor.dims, self.along
        axes = [pd.Index(coords[dim], name=dim, tupleize_cols=False) for dim in dims]
        index = pd.MultiIndex.from_product([*axes, pd.Index(values, name=covariate)])
        flat = {name: np.moveaxis(column, 0, -1).ravel() for name, column in columns.items()}
        return pd.DataFrame(flat, index)[np.repeat(self.shown.ravel(), len(values))]
