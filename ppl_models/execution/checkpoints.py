"""Progress saved as a fit goes, so that running the same fit again takes up where it stopped.

A seeded fit makes the same calls every time. Each long one stores how far it has got under a
digest of its arguments, and looks there first when it starts. Nothing else needs restoring.
"""

import hashlib
import json
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from numpyro.distributions import Distribution

from ppl_models.core import codec
from ppl_models.core.errors import DataError
from ppl_models.execution.parts import Parts

# SQLite's own mark of whose file it is: "pplm". The version changes with what the engines store.
_APPLICATION, _VERSION = 0x70706C6D, 1
_SECONDS_BETWEEN_WRITES = 1.0
# However large the state, saving it takes at most a tenth of the time.
_REST_PER_WRITE = 9
# SQLite refuses a value of over a gigabyte.
_BLOB_BYTES = 2**26


def signature(*trees: Any) -> str:
    """A digest of some trees of arrays, numbers and text."""
    total = hashlib.sha256()
    for leaf in jax.tree.leaves(trees, is_leaf=lambda node: isinstance(node, Distribution)):
        if isinstance(leaf, Distribution):
            # NumPyro lists a distribution's arrays in an order that varies between processes.
            fields = sorted(leaf.gather_pytree_data_fields())
            leaf = signature(type(leaf).__name__, [vars(leaf).get(name) for name in fields])
        array = np.asarray(leaf)
        total.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
    return total.hexdigest()


def _pack(value: Any) -> tuple[str, bytes]:
    def storable(leaf: Any) -> Any:
        if isinstance(leaf, Parts):
            return jax.tree.map(storable, leaf.collect())
        # As a Python number it would lose its precision's type.
        return np.asarray(leaf) if isinstance(leaf, np.generic) else leaf

    arrays: list[np.ndarray] = []
    node = codec.encode(jax.tree.map(storable, value), arrays)
    return json.dumps([node, [a.nbytes for a in arrays]]), b"".join(a.tobytes() for a in arrays)


def _unpack(manifest: str, numbers: bytes) -> Any:
    node, sizes = json.loads(manifest)
    arrays = np.split(np.frombuffer(numbers, np.uint8), np.cumsum(sizes, dtype=int))
    return codec.decode(node, [array.copy() for array in arrays])


class _File:
    """Writes are gathered, and made in one transaction about once a second."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection, self._lock = connection, threading.RLock()
        self._waiting: dict[str, Any] = {}
        self._due, self._open = time.monotonic() + _SECONDS_BETWEEN_WRITES, True

    def get(self, key: str) -> Any:
        with self._lock:
            query = "SELECT manifest, numbers FROM progress WHERE key = ? ORDER BY rowid"
            rows = self._connection.execute(query, (key,)).fetchall() if self._open else []
        return _unpack(rows[0][0], b"".join(numbers for _, numbers in rows)) if rows else None

    def put(self, key: str, value: Any) -> None:
        with self._lock:
            self._waiting[key] = value
            if self._open and time.monotonic() > self._due:
                self.flush()

    def flush(self, *, last: bool = False) -> None:
        with self._lock, self._connection:
            started, self._open = time.monotonic(), not last
            waiting, self._waiting = self._waiting, {}
            for key, value in waiting.items():
                manifest, numbers = _pack(value)
                starts = range(0, len(numbers) + 1, _BLOB_BYTES)
                rows = ((key, manifest, numbers[start : start + _BLOB_BYTES]) for start in starts)
                self._connection.execute("DELETE FROM progress WHERE key = ?", (key,))
                self._connection.executemany("INSERT INTO progress VALUES (?, ?, ?)", rows)
            now = time.monotonic()
            self._due = now + max(_SECONDS_BETWEEN_WRITES, _REST_PER_WRITE * (now - started))


class Checkpoint(NamedTuple):
    """One place in a checkpoint file. Without a ``file`` it holds nothing and keeps nothing."""

    file: _File | None = None
    key: str = ""

    def within(self, *arguments: Any) -> "Checkpoint":
        return self._replace(key=signature(self.key, *arguments)) if self.file else self

    def get(self) -> Any:
        """What was last put here, with any `Parts` as they `collect`; or None."""
        return self.file and self.file.get(self.key)

    def put(self, value: Any) -> None:
        """``value`` is written later, and must not be changed meanwhile."""
        if self.file:
            self.file.put(self.key, value)

    def recall[Out](self, compute: Callable[[], Out]) -> Out:
        """``compute()``, unless an earlier run has."""
        if (value := self.get()) is None:
            self.put(value := compute())
        return value


NOWHERE = Checkpoint()


@contextmanager
def opened(path: str | os.PathLike[str], identity: str) -> Iterator[Checkpoint]:
    """The checkpoint of the fit with this ``identity``. Any other file there is left as it is."""
    try:
        connection = sqlite3.connect(Path(path).expanduser(), check_same_thread=False)
    except sqlite3.Error as error:
        raise DataError(f"Cannot open the checkpoint {os.fspath(path)!r}: {error}.") from None
    with closing(connection):
        file = _File(connection)
        if not _claim(connection) or Checkpoint(file, "fit").recall(lambda: identity) != identity:
            raise DataError(
                f"{os.fspath(path)!r} is not a checkpoint of this model, data and seed by this "
                "version of ppl_models. Delete it, or choose another path."
            )
        file.flush()
        try:
            yield Checkpoint(file)
        finally:
            file.flush(last=True)


def _claim(connection: sqlite3.Connection) -> bool:
    """Whether the file is a checkpoint, after making it one if it was empty."""
    try:
        if not connection.execute("PRAGMA page_count").fetchone()[0]:
            connection.executescript(
                f"BEGIN; PRAGMA application_id = {_APPLICATION}; PRAGMA user_version = {_VERSION};"
                "CREATE TABLE progress (key TEXT, manifest TEXT, numbers BLOB);"
                "CREATE INDEX by_key ON progress (key); COMMIT;"
            )
        marks = (
            connection.execute(f"PRAGMA {name}") for name in ("application_id", "user_version")
        )
        return [mark.fetchone()[0] for mark in marks] == [_APPLICATION, _VERSION]
    except sqlite3.DatabaseError:
        return False
