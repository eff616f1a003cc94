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
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from numpyro.distributions import Distribution

from ppl_models.core import codec, files
from ppl_models.core.arrays import Tree
from ppl_models.core.errors import DataError
from ppl_models.core.numpyro_internals import pytree_fields
from ppl_models.execution.parts import Parts

# SQLite's own mark of whose file it is: "pplm". The version changes with what the engines store.
_APPLICATION, _VERSION = 0x70706C6D, 2
_SECONDS_BETWEEN_WRITES = 1.0
_SECONDS_FOR_A_LOCK = 5.0
# However large the state, saving it takes at most a tenth of the time.
_REST_PER_WRITE = 9
# SQLite refuses a value of over a gigabyte.
_BLOB_BYTES = 2**26


def signature(*trees: Tree) -> str:
    """A digest of some trees of arrays, numbers and text."""
    total = hashlib.sha256()
    for leaf in jax.tree.leaves(trees, is_leaf=lambda node: isinstance(node, Distribution)):
        if isinstance(leaf, Distribution):
            fields, _ = pytree_fields(type(leaf))
            leaf = signature(type(leaf).__name__, [vars(leaf).get(name) for name in fields])
        array = np.asarray(leaf)
        total.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
    return total.hexdigest()


def _pack(value: Any) -> tuple[str, bytes]:
    """A value as a JSON manifest and the bytes of its arrays."""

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


def _checksum(key: str, manifest: str, numbers: bytes) -> int:
    return zlib.crc32(numbers, zlib.crc32(f"{key} {manifest}".encode()))


def _damaged(name: str, reason: object) -> DataError:
    return DataError(
        f"The checkpoint {name!r} is damaged ({reason}). Delete it to start the fit afresh."
    )


@contextmanager
def _explaining_errors(name: str) -> Iterator[None]:
    """Turn SQLite's errors about the file ``name`` into errors that give a remedy."""
    try:
        yield
    except (sqlite3.OperationalError, OSError) as error:
        raise DataError(
            f"Cannot use the checkpoint {name!r} ({error}). Unless another program is using it or "
            "the disk is full, delete it or choose another path."
        ) from None
    except (sqlite3.Error, UnicodeDecodeError) as error:
        raise _damaged(name, error) from None


class _File:
    """An open checkpoint file. Writes are gathered into one transaction about once a second."""

    def __init__(self, connection: sqlite3.Connection, name: str) -> None:
        self._connection, self._name, self._lock = connection, name, threading.RLock()
        self._waiting: dict[str, Any] = {}
        self._due, self._open = time.monotonic() + _SECONDS_BETWEEN_WRITES, True

    def verify(self) -> None:
        """Refuse a file that is damaged anywhere or cannot be written, before the fit starts."""
        with _explaining_errors(self._name), self._connection:
            self._connection.execute("BEGIN IMMEDIATE")
            if self._connection.execute("PRAGMA integrity_check(1)").fetchone() != ("ok",):
                raise _damaged(self._name, "its pages do not agree")
            for (key,) in self._connection.execute("SELECT DISTINCT key FROM progress").fetchall():
                self._read(key)

    def _read(self, key: str) -> tuple[str, bytes] | None:
        query = (
            "SELECT manifest, CAST(coalesce(numbers, '') AS BLOB), checksum FROM progress "
            "WHERE key = ? ORDER BY rowid"
        )
        with self._lock, _explaining_errors(self._name):
            rows = self._connection.execute(query, (key,)).fetchall() if self._open else []
        if not rows:
            return None
        (manifest, _, checksum), numbers = rows[0], b"".join(row[1] for row in rows)
        if _checksum(key, manifest, numbers) != checksum:
            raise _damaged(self._name, "a checksum does not match")
        return manifest, numbers

    def get(self, key: str) -> Any:
        packed = self._read(key)
        return packed and _unpack(*packed)

    def put(self, key: str, value: Any) -> None:
        with self._lock:
            self._waiting[key] = value
            if self._open and time.monotonic() > self._due:
                self.flush()

    def flush(self, *, last: bool = False) -> None:
        with self._lock, _explaining_errors(self._name), self._connection:
            started, self._open = time.monotonic(), not last
            waiting, self._waiting = self._waiting, {}
            for key, value in waiting.items():
                manifest, numbers = _pack(value)
                starts = range(0, len(numbers) + 1, _BLOB_BYTES)
                checksum = _checksum(key, manifest, numbers)
                rows = ((key, manifest, numbers[i : i + _BLOB_BYTES], checksum) for i in starts)
                self._connection.execute("DELETE FROM progress WHERE key = ?", (key,))
                self._connection.executemany("INSERT INTO progress VALUES (?, ?, ?, ?)", rows)
            now = time.monotonic()
            self._due = now + max(_SECONDS_BETWEEN_WRITES, _REST_PER_WRITE * (now - started))


class Checkpoint(NamedTuple):
    """One place in a checkpoint file. Without a ``file`` it holds nothing and keeps nothing."""

    file: _File | None = None
    key: str = ""

    def within(self, *arguments: Any) -> "Checkpoint":
        """The place for a call with these ``arguments``, nested in this one."""
        return self._replace(key=signature(self.key, *arguments)) if self.file else self

    def get(self) -> Any:
        """What was last put here, or None. Any `Parts` come back as `Parts.collect` gives them."""
        return self.file and self.file.get(self.key)

    def put(self, value: Any) -> None:
        """Store ``value``. It is written later, and must not be changed meanwhile."""
        if self.file:
            self.file.put(self.key, value)

    def recall[Out](self, compute: Callable[[], Out]) -> Out:
        """Return what an earlier run stored here; or else ``compute()``, and store that."""
        if (value := self.get()) is None:
            self.put(value := compute())
        return value


NOWHERE = Checkpoint()


@contextmanager
def opened(path: str | os.PathLike[str], identity: str) -> Iterator[Checkpoint]:
    """Open or create the checkpoint of the fit with this ``identity``. Refuse any other file."""
    target, name = files.writable_path(path), os.fspath(path)
    if not target.parent.is_dir():
        raise DataError(
            f"Cannot open the checkpoint {name!r}: there is no folder {os.fspath(target.parent)!r}."
        )
    foreign = DataError(
        f"{name!r} is not a checkpoint of this model, data and seed by this version of ppl_models, "
        "or is damaged. Delete it, or choose another path."
    )
    with _explaining_errors(name):
        if not target.exists():
            # SQLite would choose a mode of its own. Its journal takes the mode of this file.
            target.touch()
        connection = sqlite3.connect(target, timeout=_SECONDS_FOR_A_LOCK, check_same_thread=False)
    with closing(connection):
        with _explaining_errors(name):
            if not _claim(connection, target):
                raise foreign
        file = _File(connection, name)
        file.verify()
        if Checkpoint(file, "fit").recall(lambda: identity) != identity:
            raise foreign
        file.flush()
        try:
            yield Checkpoint(file)
        finally:
            file.flush(last=True)


def _claim(connection: sqlite3.Connection, path: Path) -> bool:
    """Whether the file is a checkpoint, after making it one if it was empty."""
    try:
        # Each commit then reaches the disk, and so does the folder's record of it.
        connection.execute("PRAGMA synchronous = EXTRA")
        # SQLite also counts no pages in a file of one byte.
        if not connection.execute("PRAGMA page_count").fetchone()[0] and not path.stat().st_size:
            connection.executescript(
                f"BEGIN; PRAGMA application_id = {_APPLICATION}; PRAGMA user_version = {_VERSION};"
                "CREATE TABLE progress (key TEXT, manifest TEXT, numbers BLOB, checksum INTEGER);"
                "CREATE INDEX by_key ON progress (key); COMMIT;"
            )
        marks = (
            connection.execute(f"PRAGMA {name}") for name in ("application_id", "user_version")
        )
        return [mark.fetchone()[0] for mark in marks] == [_APPLICATION, _VERSION]
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_NOTADB:
            return False
        raise
