"""Small helpers for code that runs on both NumPy and JAX arrays."""

from dataclasses import field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# Stands for log 0, so that no difference of logarithms is NaN.
IMPOSSIBLE = -1e30

# NumPy on the host, JAX inside compiled code.
type Numbers = Any
# Arrays in any nesting of tuples, lists, dicts and registered classes.
type Tree = Any
# A program's one argument: a `Tree` whose form only the program's family knows.
type ProgramData = Any


def random_key(seed: Numbers, *, simple: bool = False) -> jax.Array:
    """Return a JAX key. A ``simple`` one compiles faster, but Poisson's sampler refuses it."""
    return jax.random.key(seed, impl="philox2x32" if simple else "threefry2x32")


def namespace(*arrays: object) -> Any:
    """Return `jax.numpy` if any array is JAX's, and otherwise NumPy, which compiles nothing."""
    for array in arrays:
        if type(array) is not np.ndarray and isinstance(array, jax.Array):
            return jnp
    return np


def static(**options: Any) -> Any:
    """Declare a field of a registered dataclass that is part of the compiled program."""
    return field(metadata={"static": True}, **options)


def bucket(size: int, smallest: int = 16) -> int:
    """Round ``size`` up to a padded size, so that arrays of similar sizes share compiled code.

    Sizes grow fourfold while padding is cheap, and twofold after that.
    """
    padded = smallest
    while padded < size:
        padded *= 4 if padded < 16384 else 2
    return padded


def padded(table: np.ndarray, at_least: int, fill: float = 0) -> np.ndarray:
    """Append rows of ``fill`` to ``table``, so that it has ``at_least`` so many.

    The length is rounded up, so that tables of similar lengths share compiled code. Beyond 256 rows
    the rounding is finer, since padding costs more there.
    """
    needed = max(len(table), at_least)
    step = bucket(needed, 4) if needed <= 256 else bucket(needed // 16, 64)
    n_spare = -(-needed // step) * step - len(table)
    return np.concatenate([table, np.full((n_spare, *table.shape[1:]), fill, table.dtype)])


def safe_log(probabilities: jax.Array) -> jax.Array:
    """A logarithm whose value and gradient stay finite at zero."""
    zero = probabilities == 0
    return jnp.where(zero, IMPOSSIBLE, jnp.log(jnp.where(zero, 1, probabilities)))
