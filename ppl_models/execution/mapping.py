"""Apply a compiled function to many draws, in chunks of bounded size, on every core."""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl_models.core.arrays import Numbers, Tree
from ppl_models.core.errors import require_count
from ppl_models.core.parameters import Values
from ppl_models.execution.hardware import n_cores
from ppl_models.execution.parts import concatenated
from ppl_models.execution.runtime import compiled, on_device
from ppl_models.execution.workers import check_stop, in_parallel

_CHUNK_BYTES = 2**24
_LONGEST_CHUNK = 64


@compiled
def _chunk(
    task: tuple[Callable[..., Tree], tuple[Hashable, ...]],
    draws: Tree,
    n: Array,
    args: tuple[Tree, ...],
) -> Tree:
    # One draw at a time: under vmap the kernels' loops and branches would run for the worst case.
    function, static = task
    length = count_draws(draws)

    @jax.jit
    def one(draw: Tree, args: tuple[Tree, ...]) -> Tree:
        return function(draw, *static, *args)

    def store(i: Array, results: Tree) -> Tree:
        result = one(take_draws(draws, i), args)
        return jax.tree.map(lambda rows, value: rows.at[i].set(value), results, result)

    first = take_draws(draws, 0)
    if length == 1:
        return jax.tree.map(lambda value: value[None], one(first, args))
    shapes = one.eval_shape(first, args)
    empty = jax.tree.map(lambda like: jnp.zeros((length, *like.shape), like.dtype), shapes)
    return lax.fori_loop(0, n, store, empty)


def chunks_over_draws(
    function: Callable[..., Tree],
    draws: Tree,
    *args: Tree,
    static: tuple[Hashable, ...] = (),
    then: Callable[[Tree], Tree] = lambda chunk: chunk,
) -> Iterator[Tree]:
    """Yield ``function(draw, *static, *args)``, stacked, for successive chunks of draws.

    ``draws`` is any tree of arrays with draws on the first axis. ``function`` must be defined at
    module level to be compiled once. ``then`` is applied to each NumPy chunk in its worker.
    """
    n_draws = count_draws(draws)
    # Results are taken to be about as large as the data that they come from.
    size = sum(np.size(leaf) for leaf in jax.tree.leaves(args)) * 8
    length = (
        1
        if n_draws == 1
        else int(np.clip(2 ** np.floor(np.log2(_CHUNK_BYTES / (size + 1))), 1, _LONGEST_CHUNK))
    )
    args = on_device(args) if n_draws > length else args

    def run(start: int) -> Tree:
        check_stop()
        n = min(length, n_draws - start)
        chosen = np.minimum(np.arange(start, start + length), n_draws - 1)
        some = jax.tree.map(lambda part: np.asarray(part)[chosen], draws)
        return then(take_draws(_chunk((function, static), some, np.int64(n), args), slice(n)))

    starts, wave = range(0, n_draws, length), 2 * n_cores()
    for first in range(0, len(starts), wave):
        yield from in_parallel(run, starts[first : first + wave])


def over_draws(function: Callable[..., Tree], draws: Tree, *args: Tree, **options: Any) -> Tree:
    """All of `chunks_over_draws`, joined."""
    return concatenated(chunks_over_draws(function, draws, *args, **options))


def mean_over_draws(
    function: Callable[..., Tree], draws: Tree, *args: Tree, static: tuple[Hashable, ...] = ()
) -> Tree:
    """The mean of ``function`` over the draws, without holding every result."""
    if (n_draws := count_draws(draws)) == 1:
        return take_draws(over_draws(function, draws, *args, static=static), 0)
    summed = functools.partial(jax.tree.map, lambda part: part.sum(0))
    sums = chunks_over_draws(function, draws, *args, static=static, then=summed)
    total = functools.reduce(functools.partial(jax.tree.map, np.add), sums)
    return jax.tree.map(lambda part: part / n_draws, total)


def pooled(draws: Values, count: int | None = None) -> Values:
    """``[chain, draw, ...]`` as ``[draw, ...]``: all, or at most ``count`` evenly spaced ones."""
    flat = {name: value.reshape(-1, *value.shape[2:]) for name, value in draws.items()}
    if count is None:
        return flat
    require_count("draws", count)
    total = count_draws(flat)
    return take_draws(flat, np.linspace(0, total - 1, min(count, total)).astype(int))


def count_draws(draws: Tree) -> int:
    """The length of the first axis, which all the arrays share."""
    return len(jax.tree.leaves(draws)[0])


def take_draws(draws: Tree, chosen: Numbers) -> Tree:
    """Index the first axis of every array. A dict keeps its order, as it would not in JAX."""
    if isinstance(draws, dict):
        return {name: take_draws(part, chosen) for name, part in draws.items()}
    return jax.tree.map(lambda part: part[chosen], draws)


def each_draw(draws: Values) -> Iterator[Values]:
    """The draws one by one, each as a point."""
    return (take_draws(draws, i) for i in range(count_draws(draws)))


def as_draws(points: Sequence[Tree]) -> Tree:
    """Points of one form, stacked on a new first axis."""
    leaves = map(np.array, zip(*map(jax.tree.leaves, points), strict=True))
    return jax.tree.unflatten(jax.tree.structure(points[0]), leaves)


def one_draw(values: Tree) -> Tree:
    """A point as a set of one draw."""
    return jax.tree.map(lambda value: np.asarray(value)[None], values)
