"""The walk over a nested value, with Python's containers and NumPy's arrays."""

import enum
from collections import deque
from collections.abc import Mapping, Sequence, Set, ValuesView
from typing import Any, Protocol, runtime_checkable

import jax
import numpy as np
import scipy.sparse

from ppl_models.core.codec import classes, format_1, frames, scalars
from ppl_models.core.codec.tagged import Builders, Tagged
from ppl_models.core.errors import DataError

type Node = bool | int | float | str | dict[str, list[Node]] | None

_NOTHING: Mapping[int, int] = {}


@runtime_checkable
class _ConvertsToArray(Protocol):
    def __array__(self) -> np.ndarray: ...


def encode(value: object, arrays: list[np.ndarray], common: Mapping[int, int] = _NOTHING) -> Node:
    """``value`` as JSON, appending its arrays to ``arrays`` as flat vectors of plain numbers.

    ``common`` maps the `id` of objects that are stored elsewhere to their positions there.
    """
    if id(value) in common:
        return {"common": [common[id(value)]]}
    if isinstance(value, str | int | float | None) and (
        isinstance(value, np.str_) or not isinstance(value, enum.Enum | np.generic)
    ):
        return value
    if isinstance(value, np.ndarray | jax.Array):
        tag, *parts = _array_parts(np.asarray(value), arrays)
    else:
        tag, *parts = _parts(value)
    return {tag: [encode(part, arrays, common) for part in parts]}


def _parts(value: object) -> Tagged:
    for parts_of in (_container_parts, classes.parts, scalars.parts, frames.parts):
        if tagged := parts_of(value):
            return tagged
    if isinstance(value, _ConvertsToArray) and not isinstance(value, type | np.generic):
        return "column", np.asarray(value)
    raise DataError(
        f"It holds {value!r:.80}, of the class {type(value).__name__}, and a file holds no code. "
        "Use numbers, text or dates in its place, as with astype(str) for a column, and fit again."
    )


def _container_parts(value: object) -> Tagged | None:
    match value:
        case list() | deque() | ValuesView():
            items: list[object] = list(value)
            return "list", *items
        case tuple():
            return "tuple", *value
        case Mapping():
            return "dict", list(value), list(value.values())
        case Set():
            return "frozenset" if isinstance(value, frozenset) else "set", sorted(value, key=repr)
        case range():
            return "integers", value.start, value.stop, value.step
        case scipy.sparse.sparray() | scipy.sparse.spmatrix():
            matrix = scipy.sparse.csr_array(value)
            return "sparse", matrix.data, matrix.indices, matrix.indptr, matrix.shape
    return None


def _array_parts(array: np.ndarray, arrays: list[np.ndarray]) -> Tagged:
    dtype = array.dtype
    if dtype.kind == "T":
        return "texts", array.astype(object)
    if dtype.kind == "O" or dtype.names:
        return "objects", array.shape, *frames.distinct_objects(array.ravel())
    # What netCDF has no type for is kept as its bytes.
    in_netcdf = dtype.isnative and (dtype.kind in "iu" or dtype.char in "fd")
    arrays.append(array.ravel().view(dtype if in_netcdf else np.uint8))
    # JAX's own types, such as bfloat16, are known only by name.
    return "array", len(arrays) - 1, dtype.name if dtype.kind == "V" else dtype.str, array.shape


def _objects(shape: tuple[int, ...], codes: np.ndarray, distinct: list[object]) -> np.ndarray:
    return np.fromiter(distinct, object, len(distinct))[codes].reshape(shape)


_BUILDERS: Builders = {
    "list": lambda *items: list(items),
    "tuple": lambda *items: items,
    "dict": lambda keys, values: dict(zip(keys, values, strict=True)),
    "set": set,
    "frozenset": frozenset,
    "integers": range,
    "sparse": lambda data, indices, starts, shape: scipy.sparse.csr_array(
        (data, indices, starts), shape
    ),
    "objects": _objects,
    "texts": lambda objects: objects.astype(np.dtypes.StringDType()),
    **classes.BUILDERS,
    **scalars.BUILDERS,
    **frames.BUILDERS,
    **format_1.BUILDERS,
}


def decode(node: Node, arrays: Sequence[np.ndarray], common: Sequence[object] = ()) -> Any:
    """The inverse of `encode`."""
    if not isinstance(node, dict):
        return node
    ((tag, encoded),) = node.items()
    parts = [decode(part, arrays, common) for part in encoded]
    if tag == "common":
        return common[parts[0]]
    if tag == "array":
        position, dtype, shape = parts
        return arrays[position].view(dtype).reshape(shape)
    return _BUILDERS[tag](*parts)
