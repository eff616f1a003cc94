"""A user's function of the parameters, applied draw by draw."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float

from ppl_models.core.errors import DataError
from ppl_models.core.parameters import Values
from ppl_models.results.queries import FitQueries


def _numbers(result: object) -> Float[np.ndarray, " entry"]:
    if isinstance(result, Mapping):
        return np.concatenate([np.zeros(0), *map(_numbers, result.values())])
    array = np.asarray(result)
    if array.dtype.kind not in "biuf":
        raise DataError(
            "The function must return real numbers: one, an array, a DataArray, a Series, or a "
            f"dict of these. It returned {result!r}."
        )
    return array.astype(float).ravel()


def _index(result: object) -> pd.Index:
    """The labels of `_numbers`. Those of a dict's entries are written as in `Fit.summary`."""
    if isinstance(result, Mapping):
        return pd.Index([name for key, part in result.items() for name in _names(key, part)])
    if isinstance(result, pd.Series):
        return result.index
    if not np.ndim(result):  # type: ignore[arg-type]
        return pd.Index(["value"])
    array = xr.DataArray(result)
    axes = [array.get_index(dim).to_flat_index().rename(dim) for dim in array.dims]
    return axes[0] if len(axes) == 1 else pd.MultiIndex.from_product(axes)


def _names(key: object, part: Any) -> list[str]:
    if not (isinstance(part, Mapping) or np.ndim(part)):
        return [str(key)]
    labels = (label if isinstance(label, tuple) else (label,) for label in _index(part))
    return [f"{key}[{', '.join(map(str, label))}]" for label in labels]


def derive(
    fit: FitQueries[Any], function: Callable[[xr.Dataset], object], prob: float
) -> pd.DataFrame:
    """Tabulate ``function`` of the parameters, with its interval. See `Fit.derive`."""
    if not callable(function):
        raise DataError(
            f"derive needs a function of the parameters, such as a lambda, not {function!r}."
        )
    params = fit.params
    names = dict(zip(fit.problem.layout.dims, params, strict=True))

    def at(values: Values) -> object:
        # Copies, so that a function which changes its argument does not change the fit.
        return function(params.copy(data={names[name]: np.array(values[name]) for name in names}))

    def quantity(draws: Values) -> Float[np.ndarray, "draw entry"]:
        # A large model's topics have no draws, so what depends on them has no interval.
        undrawn = {name: np.nan * value for name, value in fit.values.items() if name not in draws}
        rows = [
            _numbers(at(undrawn | dict(zip(draws, draw, strict=True))))
            for draw in zip(*draws.values(), strict=True)
        ]
        if any(len(row) != len(index) for row in rows):
            raise DataError("The function must return as many numbers for every set of parameters.")
        return np.array(rows)

    plain = at(fit.values)
    estimate, index = _numbers(plain), _index(plain)
    table = pd.DataFrame(fit._with_interval(quantity, prob, None), index)
    return table.assign(estimate=np.where(table["estimate"].isna(), estimate, table["estimate"]))
