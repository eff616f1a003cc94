"""Arrays whose draws are computed when they are read, on xarray's private indexing classes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import DTypeLike
from xarray.backends import BackendArray
from xarray.core import indexing

from ppl_models.execution.workers import check_stop

_CHUNK_ENTRIES = 2**22

# The positions of some pooled draws -> their values, with those draws on the first axis.
type Compute = Callable[[np.ndarray], np.ndarray]
type Key = tuple[int | slice | np.ndarray, ...]


def lazy_variable(
    compute: Compute, dims: tuple[str, ...], shape: tuple[int, ...], dtype: DTypeLike
) -> xr.Variable:
    """A ``[chain, draw, ...]`` variable that computes only the draws that are read."""
    lazy = indexing.LazilyIndexedArray(_OnDemand(compute, shape, dtype))
    return xr.Variable(dims, indexing.MemoryCachedArray(lazy))


class _OnDemand(BackendArray):
    """A ``[chain, draw, ...]`` array whose draws are computed when they are read."""

    def __init__(self, compute: Compute, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        self.compute, self.shape, self.dtype = compute, shape, np.dtype(dtype)

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        return indexing.explicit_indexing_adapter(
            key, self.shape, indexing.IndexingSupport.OUTER, self._read
        )

    def _read(self, key: Key) -> np.ndarray:
        def select(array: np.ndarray, keys: Key, first_axis: int) -> np.ndarray:
            for axis, part in reversed(list(enumerate(keys, first_axis))):
                array = array[(slice(None),) * axis + (part,)]
            return array

        wanted = select(
            np.arange(self.shape[0] * self.shape[1]).reshape(self.shape[:2]), key[:2], 0
        )
        shape = select(np.empty((0, *self.shape[2:])), key[2:], 1).shape[1:]
        result = np.empty((wanted.size, *shape), self.dtype)
        step = max(1, _CHUNK_ENTRIES // int(np.prod(self.shape[2:])))
        for start in range(0, wanted.size, step):
            check_stop()
            result[start : start + step] = select(
                self.compute(np.ravel(wanted)[start : start + step]), key[2:], 1
            )
        return result.reshape(np.shape(wanted) + shape)

    def __deepcopy__(self, memo: object) -> "_OnDemand":
        return self

    def __reduce__(self) -> Any:
        return indexing.NumpyIndexingAdapter, (self._read((slice(None),) * len(self.shape)),)
