"""pandas' frames, indexes and columns, with their dtypes, and xarray's labelled arrays."""

import datetime
from collections.abc import Hashable
from contextlib import suppress
from uuid import UUID

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray

from ppl_models.core.codec.tagged import Builders, Tagged

type Column = np.ndarray | ExtensionArray

_NULLABLE = {
    "b": pd.arrays.BooleanArray,
    "i": pd.arrays.IntegerArray,
    "u": pd.arrays.IntegerArray,
    "f": pd.arrays.FloatingArray,
}
# Among these types, equal values are the same value. That is not so of 1, 1.0 and True.
_SAME_IF_EQUAL = {str, int, bytes, datetime.date, UUID, type(None)}


def parts(value: object) -> Tagged | None:
    """The tag and parts of a pandas or xarray object; None for anything else."""
    match value:
        case pd.DataFrame():
            columns = [column.array for _, column in value.items()]
            return "table", value.columns, columns, value.index
        case pd.Series():
            return "series", value.array, value.index, value.name
        case pd.RangeIndex():
            return "range", value.start, value.stop, value.step, value.name
        case pd.MultiIndex():
            return "multi_index", list(value.levels), list(value.codes), list(value.names)
        case pd.DatetimeIndex() | pd.TimedeltaIndex() if frequency := _frequency_name(value):
            return "regular_index", value.array, value.name, frequency
        case pd.Index():
            return "index", value.array, value.name
        case ExtensionArray():
            return _column_parts(value)
    import xarray as xr

    if isinstance(value, xr.DataArray):
        labels = {dim: value.indexes[dim] for dim in value.dims if dim in value.indexes}
        return "data_array", value.values, value.dims, labels, value.name
    return None


def _frequency_name(index: pd.DatetimeIndex | pd.TimedeltaIndex) -> str | None:
    """The name of the frequency, unless it leaves something out, such as a list of holidays."""
    with suppress(ValueError):
        if pd.tseries.frequencies.to_offset(index.freqstr) == index.freq:
            return index.freqstr
    return None


def _column_parts(column: ExtensionArray) -> Tagged:
    match dtype := column.dtype:
        case pd.CategoricalDtype():
            return "categorical", column.codes, column.categories, column.ordered
        case pd.StringDtype():
            codes, distinct = (
                pd.factorize(column)
                if dtype.storage == "pyarrow"
                else distinct_objects(column.to_numpy(object, na_value=None))
            )
            return "strings", codes, list(distinct), dtype.storage, dtype.na_value
        case pd.ArrowDtype():
            return "arrow", _arrow_stream(column)
        case pd.DatetimeTZDtype():
            return "zoned", np.asarray(column.tz_convert(None)), dtype.tz
        case pd.PeriodDtype():
            return "periods", column.asi8, str(dtype)
        case pd.IntervalDtype():
            return "intervals", column.left, column.right, column.closed
        case pd.SparseDtype():
            return "sparse_column", np.asarray(column), dtype.subtype.str, dtype.fill_value
    if isinstance(
        column, pd.arrays.BooleanArray | pd.arrays.IntegerArray | pd.arrays.FloatingArray
    ):
        filled = column.to_numpy(dtype.numpy_dtype, na_value=dtype.numpy_dtype.type(0))
        return "nullable", filled, column.isna()
    return "column", np.asarray(column)


def distinct_objects(items: np.ndarray) -> tuple[np.ndarray, list[object]]:
    """Return the codes and the distinct values of a vector of objects.

    Values of different types that compare equal, as 1, 1.0 and True do, stay distinct.
    """
    values = items.tolist()
    keys = values if set(map(type, values)) <= _SAME_IF_EQUAL else list(map(id, values))
    distinct = dict(zip(keys, values, strict=True))
    positions = {key: position for position, key in enumerate(distinct)}
    codes = np.fromiter(map(positions.__getitem__, keys), np.min_scalar_type(len(distinct)))
    return codes, list(distinct.values())


def _arrow_stream(column: ExtensionArray) -> np.ndarray:
    """The column in Arrow's own streaming format, which describes every Arrow type."""
    import pyarrow as pa

    table, sink = pa.table({"values": column.__arrow_array__()}), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return np.frombuffer(sink.getvalue(), np.uint8)


def _arrow_column(stream: np.ndarray) -> ExtensionArray:
    import pyarrow as pa

    table = pa.ipc.open_stream(stream.tobytes()).read_all()
    table.validate(full=True)
    return pd.arrays.ArrowExtensionArray(table["values"])


def _series(values: Column, index: pd.Index | None = None, name: Hashable = None) -> pd.Series:
    # Without a dtype, pandas would turn objects that are all text or all dates into another type.
    return pd.Series(values, index, values.dtype, name, copy=False)


def _index(values: Column, name: Hashable) -> pd.Index:
    return pd.Index(values, values.dtype, name=name, tupleize_cols=False)


def table(names: pd.Index, columns: list[Column], index: pd.Index) -> pd.DataFrame:
    """A frame whose columns keep their dtypes, and whose names may repeat."""
    frame = pd.DataFrame(
        dict(enumerate(map(_series, columns))), pd.RangeIndex(len(index)), copy=False
    )
    frame.index, frame.columns = index, names
    return frame


def _strings(
    codes: np.ndarray, distinct: list[str | None], storage: str, missing: object
) -> ExtensionArray:
    values = pd.array(distinct, pd.StringDtype(storage, missing))
    return values.take(codes.astype(np.intp), allow_fill=True)


def _data_array(
    values: np.ndarray, dims: tuple[str, ...], labels: dict[str, pd.Index], name: Hashable
) -> object:
    import xarray as xr

    return xr.DataArray(values, {dim: (dim, index) for dim, index in labels.items()}, dims, name)


BUILDERS: Builders = {
    "table": table,
    "series": _series,
    "range": lambda start, stop, step, name: pd.RangeIndex(start, stop, step, name=name),
    "multi_index": lambda levels, codes, names: pd.MultiIndex(levels, codes, names=names),
    "regular_index": lambda values, name, frequency: (
        pd.DatetimeIndex if values.dtype.kind == "M" else pd.TimedeltaIndex
    )(values, freq=frequency, name=name),
    "index": _index,
    "categorical": pd.Categorical.from_codes,
    "strings": _strings,
    "arrow": _arrow_column,
    "zoned": lambda utc, zone: pd.array(utc).tz_localize("UTC").tz_convert(zone),
    "periods": lambda ordinals, dtype: pd.arrays.PeriodArray(ordinals, pd.PeriodDtype(dtype)),
    "intervals": pd.arrays.IntervalArray.from_arrays,
    "sparse_column": lambda values, dtype, fill: pd.arrays.SparseArray(
        values, dtype=pd.SparseDtype(dtype, fill)
    ),
    "nullable": lambda values, missing: _NULLABLE[values.dtype.kind](values, missing),
    "column": lambda values: values,
    "data_array": _data_array,
}
