"""Small helpers for code that runs on both NumPy and JAX arrays."""

from dataclasses import field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# NumPy on the host, JAX inside compiled code.
type Numbers = Any
# Arrays in any nesting of tuples, lists, dicts and registered classes.
type Tree = Any
# A program's one argument: a `Tree` whose form only the program's family knows.
type ProgramData = Any


def random_key(seed: Numbers, *, simple: bool = False) -> jax.Array:
    """A ``simple`` key compiles faster, but some samplers, such as Poisson's, refuse it."""
    return jax.random.key(seed, impl="philox2x32" if simple else "threefry2x32")


def namespace(*arrays: object) -> Any:
    """NumPy for host arrays, so that small one-off sums compile nothing; otherwise JAX."""
    for array in arrays:
        if type(array) is not np.ndarray and isinstance(array, jax.Array):
            return jnp
    return np


def static(**options: Any) -> Any:
    """Declare a field of a registered dataclass that is part of the compiled program."""
    return field(metadata={"static": True}, **options)


def bucket(size: int, smallest: int = 16) -> int:
    """The padded size for ``size`` items: few sizes while they are cheap, then powers of two."""
    padded = smallest
    while padded < size:
        padded *= 4 if padded < 16384 else 2
    return padded
