"""Topics' expected shares as functions of covariates."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from ppl_models.core.errors import DataError, require_known
from ppl_models.core.parameters import Values
from ppl_models.regression.formulas import variables
from ppl_models.tables import columns, containers
from ppl_models.topics.bound import BoundTopics
from ppl_models.topics.prevalence import concentrations

# The most training rows that an average over documents reads.
_AVERAGED_ROWS = 300


def no_formula() -> DataError:
    return DataError(
        "This model has no covariates. Name them in a formula, as in LDA(k, prevalence='party')."
    )


def covariate_names(bound: BoundTopics) -> list[str]:
    return list(variables(bound.prevalence.design.formula)) if bound.prevalence else []


def training_covariates(bound: BoundTopics) -> pd.DataFrame:
    covariates = bound.corpus.covariates
    return pd.DataFrame(index=bound.corpus.documents) if covariates is None else covariates


def rows_of(bound: BoundTopics, newdata: Any) -> pd.DataFrame:
    """The covariates in ``newdata``, which may be a dict with one value for each."""
    if isinstance(newdata, Mapping) and not any(map(np.ndim, newdata.values())):
        newdata = pd.DataFrame(newdata, [0])
    return columns.select(containers.read(newdata)[0], covariate_names(bound))


def terms_at(bound: BoundTopics, rows: pd.DataFrame) -> Float[np.ndarray, "row term"]:
    return bound.prevalence.design.matrix(rows) if bound.prevalence else np.zeros((len(rows), 0))


def expected_shares(
    bound: BoundTopics, draws: Values, terms: Float[np.ndarray, "row term"]
) -> Float[np.ndarray, "draw row topic"]:
    alpha = concentrations(draws, bound.parameters, terms)
    shares = alpha / alpha.sum(-1, keepdims=True)
    return np.broadcast_to(shares, (len(shares), len(terms), shares.shape[-1]))


def levels_of(bound: BoundTopics, covariate: str) -> list[Hashable] | None:
    """The values of a factor, or of a number that takes only two; None for any other number."""
    if bound.prevalence is None:
        raise no_formula()
    require_known("covariate", covariate, covariate_names(bound))
    design, column = bound.prevalence.design, training_covariates(bound)[covariate]
    if covariate in design.levels:
        return list(design.levels[covariate])
    is_coded = any(covariate in variables(expression) for expression in design.coded_levels)
    return sorted(column.unique().tolist()) if is_coded or column.nunique() <= 2 else None


def averaged_shares(
    bound: BoundTopics, draws: Values, covariate: str, values: list[Any]
) -> Float[np.ndarray, "draw value topic"]:
    """The mean over the training documents, were all of them given each of these ``values``."""
    frame = training_covariates(bound)
    count = _AVERAGED_ROWS if frame.shape[1] > 1 else 1
    rows = np.random.default_rng(0).permutation(len(frame))[:count]
    given = frame.iloc[np.tile(rows, len(values))].reset_index(drop=True)
    given[covariate] = pd.Series(values).repeat(len(rows)).to_numpy()
    by_value = np.split(terms_at(bound, given), len(values))
    return np.stack([expected_shares(bound, draws, terms).mean(1) for terms in by_value], 1)


def contrasts(bound: BoundTopics, covariate: str) -> list[Any]:
    """A baseline and the values to set against it: levels, or a number's quartiles."""
    if (levels := levels_of(bound, covariate)) is not None:
        return levels
    column = training_covariates(bound)[covariate].astype(float)
    low, high = column.quantile([0.25, 0.75], interpolation="nearest")
    return [low, high] if low < high else [column.min(), column.max()]
