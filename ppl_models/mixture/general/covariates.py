"""Rows of covariates without observations, at which to simulate or to look at the model."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from ppl_models.core.errors import DataError, listed
from ppl_models.mixture.general.arranged import ArrangedUnits
from ppl_models.mixture.general.reading import (
    matrices,
    tables_of,
    with_names,
)
from ppl_models.mixture.general.rows import UnitRows
from ppl_models.mixture.general.specification import MEMBERSHIP, GeneralSpecification
from ppl_models.regression.formulas import variables
from ppl_models.regression.predictor import DesignRows
from ppl_models.results.subjects import codes_or_typical
from ppl_models.tables import columns


def unobserved(model: GeneralSpecification, data: Any) -> pd.DataFrame:
    """``data``, with missing values for the observed columns that it lacks."""
    frame = with_names(data, model.columns).copy(deep=False)
    for channel in model.channels:
        lacking = [name for name in channel.columns if not columns.has(frame, name)]
        if lacking and len(model.given(channel)) < len(channel.family.given):
            raise DataError(
                f"The totals of {listed(lacking)} come from the data. Include those columns, or "
                "give the emission a total_count."
            )
        for name in lacking:
            frame[name] = np.nan
    return frame


def blank(model: GeneralSpecification, n_rows: int) -> pd.DataFrame:
    """Return a frame of ``n_rows`` rows and no columns. Refuses a model that needs covariates."""
    if needed := [name for name in model.columns if name not in model.observed_columns]:
        raise DataError(f"The model depends on {listed(needed)}: pass a frame with those columns.")
    return pd.DataFrame(index=pd.RangeIndex(n_rows))


def _subjects(bound: ArrangedUnits, frame: pd.DataFrame) -> Int[np.ndarray, " row"]:
    return codes_or_typical(frame, bound.model.subject, bound.encoding.subjects)


def read_by(bound: ArrangedUnits, prefixes: Iterable[str]) -> list[str]:
    """Return the names of the covariates that these formulas read."""
    designs = bound.encoding.designs
    return list(
        dict.fromkeys(name for prefix in prefixes for name in variables(designs[prefix].formula))
    )


def membership_rows(bound: ArrangedUnits, newdata: Any) -> tuple[pd.Index, DesignRows | None]:
    """The index of ``newdata``, and its covariates of membership."""
    design = bound.encoding.designs.get(MEMBERSHIP)
    needed = read_by(bound, [MEMBERSHIP] if design else [])
    frame = with_names(newdata, needed)
    covariates = columns.select(frame, needed)
    if design is None:
        return frame.index, None
    return frame.index, DesignRows(design.matrix(covariates), _subjects(bound, frame))


def emission_rows(bound: ArrangedUnits, newdata: Any) -> UnitRows:
    """The emissions' covariates in ``newdata``, with nothing observed and every total 1."""
    model, needed = bound.model, read_by(bound, bound.model.emission_formulas)
    frame = with_names(newdata, needed)
    terms = matrices(bound.encoding, model.emission_formulas, columns.select(frame, needed))
    ones = np.ones(len(frame))
    nothing = [
        (np.full((len(frame), len(c.columns)), np.nan), dict.fromkeys(c.family.given, ones))
        for c in model.channels
    ]
    return UnitRows(tables_of(model, bound.encoding, nothing, terms, _subjects(bound, frame)), ones)
