"""Paths that users give, and writing a file so that a crash leaves the old or the new one whole."""

import os
import shutil
import stat
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ppl_models.core.errors import DataError


def file_path(path: str | os.PathLike[str]) -> Path:
    """The absolute path of a file, which need not exist, with symbolic links followed."""
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise DataError(f"A file's path is text or a pathlib.Path, not {path!r:.80}.")
    text = os.fsdecode(path)
    resolved = Path(text).expanduser().resolve()
    if text.endswith(("/", os.sep)) or (resolved.exists() and not resolved.is_file()):
        raise DataError(
            f"{text!r} is a folder or a device, not a file. Give the path of a file, or delete "
            "what is there."
        )
    return resolved


def writable_path(path: str | os.PathLike[str]) -> Path:
    """The `file_path` of a file that may be written."""
    resolved = file_path(path)
    # The mode is read too, since an administrator has access to a file that is marked read-only.
    if resolved.exists() and not (os.access(resolved, os.W_OK) and resolved.stat().st_mode & 0o222):
        raise DataError(
            f"{os.fspath(path)!r} is read-only. Delete it, make it writable or choose another path."
        )
    if resolved.parent.is_dir() and not os.access(resolved.parent, os.W_OK):
        raise DataError(
            f"The folder {os.fspath(resolved.parent)!r} is read-only. Choose another path."
        )
    return resolved


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """An empty file to fill, which takes the place of ``path`` once it is complete and on disk.

    It gets the permissions of the file that it replaces, and is private until then. If there is no
    such file, the umask decides.
    """
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    temporary.touch(0o600 if path.exists() else 0o666, exist_ok=False)
    try:
        yield temporary
        with temporary.open("rb+") as file:
            if path.exists():
                _copy_permissions(path, temporary)
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    _sync_folder(path.parent)


def _copy_permissions(old: Path, new: Path) -> None:
    """Give ``new`` the mode and access list of ``old``, and its owner and group where allowed."""
    wanted = old.stat()
    if sys.platform != "win32":
        # Only an administrator may give a file away, but a member of a group may choose it.
        for owner, group in ((-1, wanted.st_gid), (wanted.st_uid, -1)):
            with suppress(OSError):
                os.chown(new, owner, group)
    if new.stat().st_gid == wanted.st_gid:
        shutil.copystat(old, new)
        os.utime(new)
    else:
        # What the old group was allowed must not pass to another group.
        new.chmod(stat.S_IMODE(wanted.st_mode) & ~stat.S_IRWXG)


def _sync_folder(folder: Path) -> None:
    """Put a rename on disk. Windows and some network file systems do not offer this."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
