"""How much work one step of a kernel should hold, on each kind of device."""

from typing import NamedTuple

import jax


class Sizes(NamedTuple):
    """A CPU wants temporaries that stay in its caches, and an accelerator few, wide steps.

    ``lanes`` is the most chains that a recursion advances at once, and ``widening`` multiplies the
    cache-sized blocks of the other kernels. A pass that would store more than ``part_entries``
    numbers is divided into parts.
    """

    lanes: int
    widening: int
    part_entries: int


CPU = Sizes(lanes=128, widening=1, part_entries=2**19)
ACCELERATOR = Sizes(lanes=2**15, widening=256, part_entries=2**28)


def sizes() -> Sizes:
    """Those for the device on which JAX computes."""
    return CPU if jax.default_backend() == "cpu" else ACCELERATOR


def power_below(size: float) -> int:
    """The largest power of two that is at most ``size``, and at least 1."""
    return 1 << max(int(size).bit_length() - 1, 0)
