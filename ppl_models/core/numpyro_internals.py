"""What the library needs of NumPyro, and NumPyro does not make public."""

import numpyro.distributions as dist
from jax import Array
from numpy.typing import ArrayLike
from numpyro.primitives import Message, Messenger


def mask_of(masked: dist.MaskedDistribution) -> ArrayLike:
    """The mask that a distribution was given. Its public name ``mask`` is a method."""
    return masked._mask


def pytree_fields(cls: type[dist.Distribution]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The names of a distribution's array attributes and of its static ones, each sorted.

    NumPyro's own order varies between processes, and with it any digest or compiled program.
    """
    arrays, static = cls.gather_pytree_data_fields(), cls.gather_pytree_aux_fields()
    return tuple(sorted(arrays)), tuple(sorted(static))


class ScanSubstitutions(Messenger):
    """Keeps, as ``values``, what the outermost ``substitute`` gives to the sites of a ``scan``."""

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[str, Array] = {}

    def postprocess_message(self, msg: Message) -> None:
        if msg["type"] == "control_flow":
            for kind, given in msg["kwargs"]["substitute_stack"][-1:]:
                self.values = given if kind == "substitute" and isinstance(given, dict) else {}
