"""The folder in which compiled code is kept between processes.

It is private to its owner, bounded in size, and only ever a shortcut: an entry that cannot be read
or written is compiled again.
"""

import contextlib
import gzip
import os
import stat
import sys
import tempfile
import zlib
from pathlib import Path

import jax
import platformdirs

MOST_BYTES = 2**29
# The last two are JAX's own entries, which version 0.1 kept in this folder.
_SUFFIXES = (".program", ".partial", "-cache", "-atime")
# The bytes that this process may still add to a folder before it measures the folder again.
_allowance: dict[Path, int] = {}


def _limit() -> int:
    chosen = jax.config.jax_compilation_cache_max_size
    return MOST_BYTES if chosen < 0 else chosen


def _is_ours(status: os.stat_result) -> bool:
    """Whether the user owns a file. Windows guards the user's folders by other means."""
    return sys.platform == "win32" or status.st_uid == os.geteuid()


def folder() -> Path | None:
    """The folder, made if it is missing, or None if none is wanted or none is safe to use."""
    chosen = jax.config.jax_compilation_cache_dir
    wanted = jax.config.jax_enable_compilation_cache
    if not wanted or not _limit() or chosen == "" or "://" in (chosen or ""):
        return None
    try:
        path = Path(chosen, "ppl_models") if chosen else platformdirs.user_cache_path("ppl_models")
        # A user without a home gets a path that still begins with a tilde.
        if not (chosen or path.is_absolute()):
            return None
        path.mkdir(0o700, parents=True, exist_ok=True)
        status = path.stat()
        if not _is_ours(status):
            return None
        if stat.S_IMODE(status.st_mode) != 0o700:
            path.chmod(0o700)
    except (OSError, RuntimeError):
        return None
    return path


def read(place: Path, key: str) -> bytes | None:
    """What was written under ``key``, unless it is missing, damaged or someone else's."""
    path = place / f"{key}.program"
    try:
        with path.open("rb") as file:
            if not _is_ours(os.fstat(file.fileno())):
                return None
            label, _, content = gzip.decompress(file.read()).partition(b"\n")
    except (OSError, EOFError, zlib.error):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return content if label == key.encode() else None


def write(place: Path, key: str, content: bytes) -> None:
    """Store an entry, which other processes see whole or not at all."""
    packed = gzip.compress(key.encode() + b"\n" + content, 1)
    with contextlib.suppress(OSError):
        descriptor, partial = tempfile.mkstemp(".partial", dir=place)
        try:
            with open(descriptor, "wb") as file:
                file.write(packed)
            os.replace(partial, place / f"{key}.program")
        finally:
            Path(partial).unlink(missing_ok=True)
        _allowance[place] = _allowance.get(place, 0) - len(packed)
        if _allowance[place] < 0:
            _allowance[place] = _limit() // 16
            _trim(place, _limit() - _limit() // 16)


def _trim(place: Path, most: int) -> None:
    """Delete the entries that were used longest ago, until the rest hold at most ``most`` bytes."""
    entries = []
    for entry in os.scandir(place):
        if entry.name.endswith(_SUFFIXES):
            # Another process may be trimming too.
            with contextlib.suppress(OSError):
                entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    for _, size, path in sorted(entries, reverse=True):
        most -= size
        if most < 0:
            with contextlib.suppress(OSError):
                os.unlink(path)
