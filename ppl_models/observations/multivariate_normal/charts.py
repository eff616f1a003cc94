"""Coordinates for rotations and for symmetric matrices, on NumPy arrays as well as JAX's."""

import numpy as np
from jaxtyping import Float

from ppl_models.core.arrays import Numbers, namespace

type Square = Float[Numbers, "*batch n n"]
type Pairs = Float[Numbers, "*batch pair"]

# The exponential is accurate for eigenvalues up to about 60.
_SQUARINGS, _TERMS = 9, 9


def below_diagonal(matrices: Square) -> Pairs:
    """The entries below the diagonal, row by row."""
    i, j = np.tril_indices(matrices.shape[-1], -1)
    return matrices[..., i, j]


def lower_triangle(entries: Pairs, size: int) -> Square:
    """The inverse of `below_diagonal`, with zeros elsewhere. ``size`` is at least 2."""
    position = np.zeros((size, size), int)
    position[np.tril_indices(size, -1)] = np.arange(entries.shape[-1])
    return entries[..., position] * np.tri(size, k=-1)


def exponential(matrices: Square) -> Square:
    """The matrix exponential, by scaling and squaring. Unlike ``eigh`` it is smooth everywhere."""
    small = matrices / 2**_SQUARINGS
    # The identity is added last, so that it does not round away the small terms.
    excess = small / _TERMS
    for term in range(_TERMS - 1, 0, -1):
        excess = (small + small @ excess) / term
    for _ in range(3):
        excess = 2 * excess + excess @ excess
    power = excess + np.eye(matrices.shape[-1])
    for _ in range(_SQUARINGS - 3):
        power = power @ power
    return power


def rotation(lower: Square) -> Square:
    """Cayley's rotation ``(I - X)^-1 (I + X)``, for the skew ``X`` with this lower triangle."""
    skew, identity = lower - lower.mT, np.eye(lower.shape[-1])
    return namespace(lower).linalg.solve(identity - skew, identity + skew)


def log_uniform_rotation(lower: Square) -> Float[Numbers, "*batch"]:
    """The log density of a uniform `rotation` in its coordinates, up to a constant."""
    size = lower.shape[-1]
    return -(size - 1) * namespace(lower).linalg.slogdet(np.eye(size) + lower - lower.mT)[1]


def rotation_coordinates(axes: Square) -> Pairs:
    """The coordinates of the `rotation` that has these axes, up to their signs.

    The signs keep every pivot of ``I + rotation`` at least 1 in size, so the coordinates are small.
    """
    xp, identity = namespace(axes), np.eye(axes.shape[-1])
    left, signs = axes, []
    for i in range(len(identity)):
        signs.append(xp.where(left[..., i, i] < 0, -1.0, 1.0))
        pivot = (left[..., i, i] + signs[-1])[..., None, None]
        left = left - left[..., :, i, None] * left[..., None, i, :] / pivot
    turned = axes * xp.stack(signs, -1)[..., None, :]
    return below_diagonal(xp.linalg.solve(turned + identity, turned - identity))
