"""Convert any library's frame, column or array to pandas, and back."""

import sys
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import scipy.sparse

from ppl_models.core.errors import DataError
from ppl_models.execution.parts import is_dask, require_in_memory

# What held the data. The columns of a matrix or a vector have positions and no names.
type Container = Literal["frame", "series", "matrix", "vector"]


def to_pandas(data: Any) -> Any:
    """A frame or column of polars, Arrow or any library that narwhals reads, as pandas.

    A lazy frame is collected, unless it is Dask's. Anything else is returned as it is.
    """
    if type(data).__module__.partition(".")[0] in ("pandas", "numpy", "builtins") or is_dask(data):
        return data
    import narwhals.stable.v2 as nw

    if isinstance(data, pa.Array):
        data = pa.chunked_array([data])
    elif isinstance(data, pa.RecordBatch | pa.RecordBatchReader):
        data = pa.table(data)
    found = nw.from_native(data, pass_through=True, allow_series=True)
    if isinstance(found, nw.Series):
        return _with_sorted_categories(found.to_pandas()).rename(found.name or None)
    if not isinstance(found, nw.DataFrame | nw.LazyFrame):
        return data
    frame = (found.collect() if isinstance(found, nw.LazyFrame) else found).to_pandas()
    for position in np.flatnonzero(frame.dtypes == "category"):
        frame.isetitem(position, _with_sorted_categories(frame.iloc[:, position]))
    return frame


def each_to_pandas[Name](values: Mapping[Name, Any]) -> dict[Name, Any]:
    """`to_pandas` of each value of a mapping."""
    return {name: to_pandas(value) for name, value in values.items()}


def _with_sorted_categories(column: pd.Series) -> pd.Series:
    """Sort the categories of an unordered column, which Arrow lists as they first occur."""
    if isinstance(column.dtype, pd.CategoricalDtype) and not column.cat.ordered:
        return column.cat.reorder_categories(column.cat.categories.sort_values())
    return column


def without_arrow(column: pd.Series) -> pd.Series:
    """An Arrow-backed pandas column in the dtype that pandas would have chosen for it."""
    if not isinstance(column.dtype, pd.ArrowDtype):
        return column
    return to_pandas(pa.array(column.array)).set_axis(column.index).rename(column.name)


def is_xarray(data: object, kind: Literal["Dataset", "DataArray"]) -> bool:
    """Whether ``data`` is of this class of xarray's, without importing xarray."""
    return "xarray" in sys.modules and isinstance(data, getattr(sys.modules["xarray"], kind))


def named_columns(data: Any) -> pd.DataFrame | None:
    """``data`` as a DataFrame if its columns have names, and otherwise None.

    Besides frames, that covers a dict of columns, a list of records, a structured array and an
    xarray Dataset, whose coordinates become the index.
    """
    if isinstance(data, pd.DataFrame):
        return data
    require_in_memory(data)
    if is_xarray(data, "Dataset"):
        beside = [name for name in data.coords if name not in data.dims]
        frame = data.to_dataframe()
        return frame.set_index(beside, append=True) if beside else frame
    try:
        if isinstance(data, Mapping):
            return pd.DataFrame(each_to_pandas(data))
        if isinstance(data, np.ndarray) and data.dtype.names:
            return pd.DataFrame(data)
        if isinstance(data, list | tuple) and data and _is_record(data[0]):
            return pd.DataFrame(list(data))
    except (TypeError, ValueError) as error:
        raise DataError(f"The data is not a table with columns of one length: {error}") from None
    data = to_pandas(data)
    return data if isinstance(data, pd.DataFrame) else None


def _is_record(row: object) -> bool:
    if isinstance(row, Mapping):
        return all(map(pd.api.types.is_scalar, row.values()))
    return isinstance(row, tuple) and hasattr(row, "_fields")


def as_array(data: Any) -> np.ndarray:
    """``data`` in NumPy, with NaN where it is masked."""
    if scipy.sparse.issparse(data):
        raise DataError("This data must be dense, not a sparse matrix. Pass data.toarray().")
    if np.ma.is_masked(data):
        return data.astype(float if data.dtype.kind in "biuf" else object).filled(np.nan)
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise DataError(f"The data is not a table with rows of one length: {error}") from None
    # NumPy turns the numbers and NaNs of a list that has any text into text.
    return np.asarray(data, object) if array.dtype.kind in "US" else array


def read(data: Any) -> tuple[pd.DataFrame, Container]:
    """A table of rows by columns as a frame, without copying it, and what it came in."""
    data = data.to_pandas() if is_xarray(data, "DataArray") and data.ndim < 3 else to_pandas(data)
    if (frame := named_columns(data)) is not None:
        return frame, "frame"
    if isinstance(data, pd.Series):
        return data.to_frame(), "series"
    array = as_array(data)
    if array.ndim not in (1, 2):
        found = f"has {array.ndim} dimensions" if array.ndim else f"is a {type(data).__name__}"
        raise DataError(f"The data must be a table of rows by columns, but {found}.")
    return pd.DataFrame(array, copy=False), "matrix" if array.ndim == 2 else "vector"


def write(frame: pd.DataFrame, container: str) -> Any:
    """The inverse of `read`. Every library's frames and columns come back as pandas'."""
    if container in ("matrix", "vector"):
        values = np.require(frame.to_numpy(), requirements="W")
        return values if container == "matrix" else values[:, 0]
    return frame if container == "frame" else frame.iloc[:, 0]
