"""The types that the codec's modules share."""

from collections.abc import Callable

# A tag, then the values that its builder takes.
type Tagged = tuple[str, *tuple[object, ...]]
type Builders = dict[str, Callable[..., object]]
