"""The fits of many keys as the arrays of one file. ``docs/file-format.md`` describes the layout.

netCDF is slow to write many variables, so the fits' own arrays are joined end to end in one.
"""

import functools
import json
import zlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ppl_models.core import codec
from ppl_models.core.errors import DataError

# Each array begins at a multiple of this many bytes, so that it can be read in place.
_ALIGNMENT = 16


class Deferred(NamedTuple):
    """A key's fit that is made when it is first asked for."""

    make: Callable[[], Any]
    trustworthy: bool


class KeyedResults(NamedTuple):
    """The name of the keys, and each key's fit, `Deferred` fit or `DataError`."""

    by: Any
    results: Mapping[Hashable, Any]


def encode(keyed: KeyedResults) -> tuple[list[np.ndarray], codec.Node]:
    """Three arrays, and the node that says what they hold. No fit may be `Deferred`.

    They are the joined bytes, the size of each array in those, and a line of JSON for each fit.
    """
    fits = [fit for fit in keyed.results.values() if not isinstance(fit, DataError)]
    models, arrays = list({id(fit.model): fit.model for fit in fits}.values()), list[np.ndarray]()
    places = {id(model): i for i, model in enumerate(models)}
    lines = "\n".join(json.dumps(codec.encode(fit, arrays, places)) for fit in fits)
    verdicts = [
        str(fit) if isinstance(fit, DataError) else fit.trustworthy
        for fit in keyed.results.values()
    ]
    node = codec.encode((keyed.by, list(keyed.results), verdicts, models), arrays)
    sizes = np.array([array.nbytes for array in arrays], np.int64)
    joined = np.zeros(_firsts(sizes)[-1], np.uint8)
    for place, array in zip(_Joined(joined, sizes), arrays, strict=True):
        place[:] = array.view(np.uint8)
    compressed = map(_compressed, (sizes.astype("<i8").tobytes(), lines.encode()))
    return [joined, *compressed], node


def _compressed(content: bytes) -> np.ndarray:
    return np.frombuffer(zlib.compress(content, 1), np.uint8)


class _Joined(Sequence[np.ndarray]):
    """The bytes of each of some arrays of these ``sizes``."""

    def __init__(self, joined: np.ndarray, sizes: np.ndarray) -> None:
        self._joined, self._sizes, self._firsts = joined, sizes, _firsts(sizes)

    def __len__(self) -> int:
        return len(self._sizes)

    def __getitem__(self, i: Any) -> Any:
        return self._joined[self._firsts[i] :][: self._sizes[i]]


def _firsts(sizes: np.ndarray) -> np.ndarray:
    """Where each array begins, and lastly where they end."""
    return np.append(0, np.cumsum(-(-sizes // _ALIGNMENT) * _ALIGNMENT))


def decode(node: codec.Node, stored: Sequence[np.ndarray]) -> KeyedResults:
    """The inverse of `encode`, with every fit `Deferred`."""
    joined, sizes, text = stored
    arrays = _Joined(joined, np.frombuffer(zlib.decompress(sizes.data), "<i8"))
    by, keys, verdicts, models = codec.decode(node, arrays)
    lines = iter(zlib.decompress(text.data).splitlines())

    def rebuilt(line: bytes) -> Any:
        return codec.decode(json.loads(line), arrays, models)

    results = (
        DataError(verdict)
        if isinstance(verdict, str)
        else Deferred(functools.partial(rebuilt, next(lines)), verdict)
        for verdict in verdicts
    )
    return KeyedResults(by, dict(zip(keys, results, strict=True)))
