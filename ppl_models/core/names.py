"""Names for results that must not overwrite one another."""

from collections.abc import Collection, Hashable


def unused(name: str, taken: Collection[Hashable]) -> str:
    """``name``, with as many underscores after it as it takes to differ from those ``taken``."""
    while name in taken:
        name += "_"
    return name
