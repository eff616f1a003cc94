"""Objects to JSON and plain arrays, and back, without running anything that a file names.

Only classes marked `storable` and NumPyro's own distributions can be rebuilt. The tags and field
names of storable classes are part of the file format.
"""

import dataclasses
import datetime
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import scipy.sparse

from ppl_models.core.errors import DataError

_CLASSES: dict[str, type] = {}
_TAGS: dict[type, str] = {}
_NUMPYRO_BASES = (dist.Distribution, dist.transforms.Transform)


def storable[Class: type](tag: str) -> Callable[[Class], Class]:
    """Allow a class in saved fits. It must keep each constructor argument as an attribute."""

    def register(cls: Class) -> Class:
        _CLASSES[tag], _TAGS[cls] = cls, tag
        return cls

    return register


def arguments(value: Any) -> dict[str, Any]:
    """The constructor arguments of a dataclass, distribution or transform, from its attributes."""
    if dataclasses.is_dataclass(value):
        return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.init}
    if (
        isinstance(value, dist.TransformedDistribution)
        and type(value) is dist.TransformedDistribution
    ):
        return {"base_distribution": value.base_dist, "transforms": value.transforms}
    names = [
        name
        for name in inspect.signature(type(value)).parameters
        if name not in ("validate_args", "domain")
    ]
    return {name: getattr(value, name) for name in names}


def _numpyro_class(name: str) -> type | None:
    for module in (dist, dist.transforms):
        found = vars(module).get(name)
        if isinstance(found, type) and issubclass(found, _NUMPYRO_BASES):
            return found
    return None


def encode(value: Any, arrays: list[np.ndarray]) -> Any:
    """``value`` as JSON, appending its numeric arrays to ``arrays``."""

    def tagged(tag: str, *parts: Any) -> dict[str, Any]:
        return {tag: [encode(part, arrays) for part in parts]}

    if isinstance(value, np.number | np.bool_ | np.str_):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if type(value) in _TAGS:
        return tagged("object", _TAGS[type(value)], arguments(value))
    if isinstance(value, _NUMPYRO_BASES) and _numpyro_class(type(value).__name__) is type(value):
        return tagged("numpyro", type(value).__name__, arguments(value))
    if isinstance(value, type) and _numpyro_class(value.__name__) is value:
        return tagged("numpyro_class", value.__name__)
    if isinstance(value, list | tuple):
        return tagged("list" if isinstance(value, list) else "tuple", *value)
    if isinstance(value, Mapping):
        return tagged("dict", list(value), list(value.values()))
    if isinstance(value, np.ndarray | jax.Array):
        value = np.asarray(value)
        if value.dtype.kind in "OUS":
            return tagged("labels", value.shape, value.ravel().tolist())
        arrays.append(
            value.ravel().view({"b": "u1", "M": "i8", "m": "i8"}.get(value.dtype.kind, value.dtype))
        )
        return tagged("array", len(arrays) - 1, value.dtype.str, value.shape)
    if scipy.sparse.issparse(value):
        value = scipy.sparse.csr_array(value)
        return tagged("sparse", value.data, value.indices, value.indptr, value.shape)
    return tagged(*_pandas_parts(value))


def _pandas_parts(value: Any) -> tuple[Any, ...]:
    if isinstance(value, pd.DataFrame):
        return (
            "frame",
            list(value.columns),
            [column.array for _, column in value.items()],
            value.index,
        )
    if isinstance(value, pd.Series):
        return "series", value.array, value.index, value.name
    if isinstance(value, pd.RangeIndex):
        return "range", value.start, value.stop, value.step, value.name
    if isinstance(value, pd.MultiIndex):
        return "multi_index", list(value.levels), list(value.codes), list(value.names)
    if isinstance(value, pd.Index):
        return "index", value.array, value.name
    if isinstance(value, pd.Categorical):
        return "categorical", value.codes, value.categories, value.ordered
    if isinstance(value, pd.api.extensions.ExtensionArray):
        dtype = (
            getattr(value.dtype, "numpy_dtype", None)
            if isinstance(value, pd.arrays.NumpyExtensionArray)
            else value.dtype
        )
        if isinstance(dtype, np.dtype) and dtype.kind != "O":
            return "column", np.asarray(value)
        codes, distinct = pd.factorize(value)
        return "coded_column", codes, list(distinct), str(value.dtype)
    if value is pd.NA or value is pd.NaT:
        return ("missing",)
    if isinstance(value, datetime.datetime):
        return "timestamp", value.isoformat()
    if isinstance(value, datetime.date):
        return "date", value.isoformat()
    if isinstance(value, datetime.timedelta):
        return "timedelta", pd.Timedelta(value).value
    if isinstance(value, pd.Period):
        return "period", value.ordinal, value.freqstr
    if isinstance(value, pd.Interval):
        return "interval", value.left, value.right, value.closed
    raise DataError(
        f"Cannot save a {type(value).__name__}. Saved fits hold numbers, text, dates and "
        "NumPyro's own distributions: convert it and fit again."
    )


def _coded_column(codes: np.ndarray, distinct: list[Any], dtype: str) -> Any:
    values = pd.Series([*distinct, None], dtype=object)
    return values.astype(dtype).array[codes]


def _allowed(cls: type | None, name: str) -> type:
    if cls is None:
        raise DataError(f"the file asks for {name!r}, which is not part of ppl_models or NumPyro")
    return cls


_DECODERS: dict[str, Callable[..., Any]] = {
    "object": lambda tag, fields: _allowed(_CLASSES.get(tag), tag)(**fields),
    "numpyro": lambda name, fields: _allowed(_numpyro_class(name), name)(**fields),
    "numpyro_class": lambda name: _allowed(_numpyro_class(name), name),
    "list": lambda *items: list(items),
    "tuple": lambda *items: items,
    "dict": lambda keys, values: dict(zip(keys, values, strict=True)),
    "labels": lambda shape, items: np.fromiter(items, object, len(items)).reshape(shape),
    "sparse": lambda data, indices, starts, shape: scipy.sparse.csr_array(
        (data, indices, starts), shape
    ),
    "frame": lambda names, columns, index: pd.DataFrame(
        dict(zip(names, columns, strict=True)), index
    ),
    "series": lambda values, index, name: pd.Series(values, index, name=name),
    "range": lambda start, stop, step, name: pd.RangeIndex(start, stop, step, name=name),
    "multi_index": lambda levels, codes, names: pd.MultiIndex(levels, codes, names=names),
    "index": lambda values, name: pd.Index(values, name=name, tupleize_cols=False),
    "categorical": pd.Categorical.from_codes,
    "column": lambda values: values,
    "coded_column": _coded_column,
    "missing": lambda: pd.NA,
    "timestamp": pd.Timestamp,
    "date": datetime.date.fromisoformat,
    "timedelta": pd.Timedelta,
    "period": lambda ordinal, frequency: pd.Period(ordinal=ordinal, freq=frequency),
    "interval": pd.Interval,
}


def decode(node: Any, arrays: list[np.ndarray]) -> Any:
    """The inverse of `encode`."""
    if not isinstance(node, dict):
        return node
    ((tag, encoded),) = node.items()
    parts = [decode(part, arrays) for part in encoded]
    if tag == "array":
        position, dtype, shape = parts
        return arrays[position].view(dtype).reshape(shape)
    return _DECODERS[tag](*parts)
