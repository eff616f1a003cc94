"""Label what was computed at each row of covariates and span of time, for each state or move."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from jaxtyping import Float

from ppl_models.core.names import unused
from ppl_models.hmm.results.dynamics import CovariateRows

if TYPE_CHECKING:
    import xarray as xr


def _axes(setting: CovariateRows, spans: np.ndarray) -> tuple[dict[str, pd.Index], list[str]]:
    """The labels of the rows and the times, and which of the two the user did not ask for."""
    axes = {"row": setting.covariates.index.to_flat_index(), "time": pd.Index(spans.ravel())}
    unasked = ["row"] * (not setting.has_newdata) + ["time"] * (spans.ndim == 0)
    return {name: labels.rename(name) for name, labels in axes.items()}, unasked


def _states(setting: CovariateRows) -> pd.Index:
    return pd.Index(setting.bound.model.state_labels, tupleize_cols=False)


def by_move(
    setting: CovariateRows,
    spans: Float[np.ndarray, "*time"],
    table: Mapping[str, Float[np.ndarray, "row time state state"]],
    name: str | None,
) -> "xr.DataArray | xr.Dataset":
    """The whole ``table``; or its estimate alone, under a ``name``."""
    import xarray as xr

    coords, unasked = _axes(setting, spans)
    coords |= dict.fromkeys(("from_state", "to_state"), _states(setting))
    arrays = {key: xr.DataArray(values, coords, list(coords)) for key, values in table.items()}
    result = xr.Dataset(arrays).isel(dict.fromkeys(unasked, 0), drop=True)
    return result if name is None else result["estimate"].rename(name)


def by_state(
    setting: CovariateRows,
    spans: Float[np.ndarray, "*time"],
    table: Mapping[str, Float[np.ndarray, "row *time state"]],
) -> pd.DataFrame:
    """A frame of the covariates and the ``table``."""
    axes, unasked = _axes(setting, spans)
    index = pd.MultiIndex.from_product([*axes.values(), _states(setting)], names=[*axes, "state"])
    rows = setting.covariates.iloc[np.arange(len(index)) // (spans.size * setting.n_states)]
    # A covariate gives way to a result of the same name.
    taken = [*table, *rows.columns]
    result = rows.rename(columns={name: unused(name, taken) for name in table})
    result = result.assign(**{name: values.ravel() for name, values in table.items()})
    return result.set_axis(index.droplevel(unasked))
