"""The library's exception and warning, and the wording that they share."""

import difflib
import os
import warnings
from collections.abc import Collection, Hashable, Iterable
from pathlib import Path
from typing import SupportsIndex

import numpy as np

_PACKAGE = str(Path(__file__).parents[1]) + os.sep


class DataError(ValueError):
    """Input that the library refuses. The message names the place and the remedy."""


class FitWarning(UserWarning):
    """A result that should not be trusted as it stands."""


def warn(message: str) -> None:
    """Raise a `FitWarning` at the user's own line."""
    warnings.warn(message, FitWarning, skip_file_prefixes=(_PACKAGE,))


def listed(names: Iterable[object], most: int = 12) -> str:
    """Quote names for a message, cutting a long list short."""
    quoted = [repr(plain(name)) for name in names]
    more = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + more


def plain(value: object) -> object:
    """A NumPy scalar as the Python value that a message should show."""
    if isinstance(value, tuple):
        return tuple(map(plain, value))
    if isinstance(value, np.datetime64 | np.timedelta64):
        return value
    return value.item() if hasattr(value, "item") else value


def percent(share: float) -> str:
    """Format a share as a percentage with two significant digits, so that none reads as 0%."""
    return (
        f"{100 * share:.0f}%"
        if share >= 0.1
        else f"{np.format_float_positional(100 * share, 2, fractional=False, trim='-')}%"
    )


def require_known(kind: str, name: object, known: Collection[object]) -> None:
    """Refuse a name that is not among ``known``, suggesting the closest one."""
    if isinstance(name, Hashable) and name in known:
        return
    spellings = {str(option).strip().lower(): option for option in known}
    close = difflib.get_close_matches(str(name).lower(), spellings, n=1)
    hint = f" Did you mean {spellings[close[0]]!r}?" if close else ""
    raise DataError(f"Unknown {kind} {name!r}.{hint} Choose from {listed(known, 30)}.")


def require_probability(name: str, value: float) -> None:
    """Refuse anything but a number strictly between 0 and 1."""
    if isinstance(value, bool) or not 0 < value < 1:
        raise DataError(f"{name} must be a probability between 0 and 1, not {value!r}.")


def require_count(name: str, value: object, least: int = 1) -> None:
    """Refuse anything but a whole number of at least ``least``."""
    if isinstance(value, bool) or not isinstance(value, SupportsIndex) or value.__index__() < least:
        raise DataError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def require_room(what: str, size: float, limit: int, remedy: str) -> None:
    """Refuse work above a stated limit, before anything is allocated for it."""
    if size > limit:
        raise DataError(f"{what} is {int(size):,}, and the limit is {limit:,}. {remedy}")
