"""Covariates on topic prevalence: a document's alpha is exp(prevalence_coef . its terms)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from jaxtyping import Float

from ppl_models.core.arrays import Numbers, namespace
from ppl_models.core.codec import storable
from ppl_models.core.errors import DataError
from ppl_models.core.parameters import Choices, Parameter, Values
from ppl_models.regression import terms as formulas
from ppl_models.regression.formulas import Design
from ppl_models.regression.predictor import Predictor
from ppl_models.regression.slopes import Slopes

COEF = "prevalence_coef"
_TYPICAL_ROWS = 256
# Concentrations stay within e to this power of 1, which float32 can still hold when squared.
_WIDEST = 20.0


def predictor_of(formula: object) -> Predictor:
    parsed = formulas.parse(formula)
    if parsed.subject or parsed.lags:
        raise DataError(
            f"Cannot use prevalence={formula!r}: documents have no lags and no random effects. "
            "Give each group a coefficient with C(column), or compute a lag as a column."
        )
    return Predictor("prevalence", ("topic",), 1, parsed.random)


def alpha_at(
    standardised: Float[Numbers, "*draw topic term"], terms: Float[Numbers, "row term"]
) -> Float[Numbers, "*draw row topic"]:
    """The concentrations at rows of the standardised design matrix."""
    xp = namespace(standardised, terms)
    return xp.exp(xp.clip(terms @ standardised.mT, -_WIDEST, _WIDEST))


def concentrations(
    values: Values, parameters: Mapping[str, Any], terms: Float[Numbers, "row term"]
) -> Float[Numbers, "#row topic"]:
    """Each row's alpha; one row for all in a model without covariates."""
    if COEF not in values:
        return values["alpha"][..., None, :]
    return alpha_at(parameters[COEF].standardised(values[COEF]), terms)


@storable("topic_prevalence")
@dataclass(frozen=True, eq=False)
class Prevalence:
    """How covariates are coded. ``typical`` holds a sample of the training rows, so coded.

    A new document that comes without covariates gets the mean of those rows' concentrations.
    """

    design: Design
    typical: Float[np.ndarray, "row term"]

    @classmethod
    def learn(cls, formula: str, covariates: pd.DataFrame | None) -> Self:
        plain = formulas.parse(formula).plain
        if covariates is None:
            design = Design.without_data(plain)
            return cls(design, np.zeros((0, len(design.terms))))
        design = Design.learn(plain, covariates)
        rows = np.random.default_rng(0).permutation(len(covariates))[:_TYPICAL_ROWS]
        return cls(design, design.matrix(covariates.iloc[rows]))

    def parameters(self, predictor: Predictor, choices: Choices) -> dict[str, Parameter]:
        chosen = choices.prior(COEF), choices.fixed_entries(COEF)
        coef = Slopes.build(COEF, *chosen, self.design, 0.0, 1.0)
        return {COEF: coef} | predictor.smooth_parameters(choices, self.design, coef, 1.0)
