"""Frozen dataclasses whose arguments are converted before they are stored."""

import functools
import inspect
from typing import Any

type Fields = dict[str, Any]


@functools.cache
def _signature(cls: type) -> inspect.Signature:
    signature = inspect.signature(cls.__init__)  # type: ignore[misc]
    return signature.replace(parameters=list(signature.parameters.values())[1:])


class Converting(type):
    """Passes a constructor's arguments through the class's ``_converted`` on their way in."""

    # Documentation tools would otherwise show the signature of `__call__`.
    __signature__ = property(_signature)

    def __call__(cls: Any, *args: Any, **keywords: Any) -> Any:
        given = _signature(cls).bind(*args, **keywords).arguments
        return super().__call__(**given | cls._converted(given))


class Frozen(metaclass=Converting):
    """The base of a frozen dataclass that takes its arguments in several forms, and keeps one."""

    @classmethod
    def _converted(cls, given: Fields) -> Fields:
        """Return converted copies of those of the ``given`` arguments that need converting."""
        return {}
