"""Parts of one shape stacked on a first axis, so that one compiled call can take several."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import lax
from numpy.typing import DTypeLike

from ppl_models.core.arrays import Tree

# The numbers of parts that a stack may hold. They are few, since each is compiled.
_HEIGHTS = (16, 4)


def aligned(
    shape: tuple[int, ...], dtype: DTypeLike, allocate: Callable[..., np.ndarray] = np.empty
) -> np.ndarray:
    """A new array on a 64-byte boundary, which JAX then reads in place without a copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = allocate(size + 64, np.uint8)
    return buffer[-buffer.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike = float) -> np.ndarray:
    """Zeros that are `aligned`."""
    return aligned(shape, dtype, np.zeros)


def form_of(tree: Tree) -> tuple[list[Tree], Hashable]:
    """A tree's arrays, and what must be equal for two trees to be stacked."""
    leaves, structure = jax.tree.flatten(tree)
    return leaves, (structure, tuple(np.shape(leaf) for leaf in leaves))


class Stack(NamedTuple):
    """Several parts as one tree, whose arrays have a further first axis.

    A Dask worker maps each call's working memory afresh, which costs more than one part's work.
    """

    parts: Tree


def _stacked(*leaves: Tree) -> np.ndarray:
    first = np.asarray(leaves[0])
    return np.stack(leaves, out=aligned_zeros((len(leaves), *first.shape), first.dtype))


def stacked(parts: Sequence[Tree]) -> Iterator[Tree]:
    """The same parts, as `Stack`s where there are enough of one shape."""
    alike = defaultdict(list)
    for part in parts:
        alike[form_of(part)[1]].append(part)
    for left in alike.values():
        for height in _HEIGHTS:
            while len(left) >= height:
                yield Stack(jax.tree.map(_stacked, *left[:height]))
                left = left[height:]
        yield from left


def height_of(part: Tree) -> int:
    """How many parts a `Stack` or a single part holds."""
    return len(jax.tree.leaves(part)[0]) if isinstance(part, Stack) else 1


def first_of(part: Tree) -> Tree:
    """The first part of a `Stack`, or the single part itself."""
    return (
        jax.tree.map(lambda leaf: np.array(leaf[0]), part.parts)
        if isinstance(part, Stack)
        else part
    )


def over(part: Tree, job: Callable[..., tuple[Tree, Tree]], *beside: Tree) -> tuple[Tree, Tree]:
    """In compiled code, ``job(part, *beside)``: a term of a sum, and something for that part."""
    if not isinstance(part, Stack):
        return job(part, *beside)
    terms, each = lax.map(lambda args: job(*args), (part.parts, *beside))
    return jax.tree.map(lambda term: term.sum(0), terms), each
