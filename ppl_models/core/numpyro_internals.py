"""What the library needs of NumPyro's distributions, and NumPyro does not make public."""

import numpyro.distributions as dist
from numpy.typing import ArrayLike


def mask_of(masked: dist.MaskedDistribution) -> ArrayLike:
    """The mask that a distribution was given. Its public name ``mask`` is a method."""
    return masked._mask


def pytree_fields(cls: type[dist.Distribution]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The names of a distribution's array attributes and of its static ones, each sorted.

    NumPyro's own order varies between processes, and with it any digest or compiled program.
    """
    arrays, static = cls.gather_pytree_data_fields(), cls.gather_pytree_aux_fields()
    return tuple(sorted(arrays)), tuple(sorted(static))
