"""Apply a compiled function to many draws, in chunks of bounded size, on every core."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl_models.core.arrays import Tree
from ppl_models.core.errors import require_count
from ppl_models.core.parameters import Values
from ppl_models.execution.hardware import n_cores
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
    length = len(jax.tree.leaves(draws)[0])

    @jax.jit
    def one(draw: Tree, args: tuple[Tree, ...]) -> Tree:
        return function(draw, *static, *args)

    def pick(i: Array | int) -> Tree:
        return jax.tree.map(lambda part: part[i], draws)

    def store(i: Array, results: Tree) -> Tree:
        return jax.tree.map(lambda rows, value: rows.at[i].set(value), results, one(pick(i), args))

    if length == 1:
        return jax.tree.map(lambda value: value[None], one(pick(0), args))
    empty = jax.tree.map(
        lambda like: jnp.zeros((length, *like.shape), like.dtype), one.eval_shape(pick(0), args)
    )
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
    n_draws = len(jax.tree.leaves(draws)[0])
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
        n, chosen = (
            min(length, n_draws - start),
            np.minimum(np.arange(start, start + length), n_draws - 1),
        )
        result = _chunk(
            (function, static),
            jax.tree.map(lambda part: np.asarray(part)[chosen], draws),
            np.int64(n),
            args,
        )
        return then(jax.tree.map(lambda part: part[:n], result))

    starts, wave = range(0, n_draws, length), 2 * n_cores()
    for first in range(0, len(starts), wave):
        yield from in_parallel(run, starts[first : first + wave])


def over_draws(function: Callable[..., Tree], draws: Tree, *args: Tree, **options: Any) -> Tree:
    """All of `chunks_over_draws`, joined."""
    first, *others = chunks_over_draws(function, draws, *args, **options)
    return jax.tree.map(lambda *parts: np.concatenate(parts), first, *others) if others else first


def mean_over_draws(
    function: Callable[..., Tree], draws: Tree, *args: Tree, static: tuple[Hashable, ...] = ()
) -> Tree:
    """The mean of ``function`` over the draws, without holding every result."""
    n_draws, total = len(jax.tree.leaves(draws)[0]), None
    if n_draws == 1:
        return jax.tree.map(lambda part: part[0], over_draws(function, draws, *args, static=static))
    for part in chunks_over_draws(
        function,
        draws,
        *args,
        static=static,
        then=lambda chunk: jax.tree.map(lambda x: x.sum(0), chunk),
    ):
        total = part if total is None else jax.tree.map(np.add, total, part)
    return jax.tree.map(lambda part: part / n_draws, total)


def pooled(draws: Values, count: int | None = None) -> Values:
    """``[chain, draw, ...]`` as ``[draw, ...]``: all, or at most ``count`` evenly spaced ones."""
    flat = {name: value.reshape(-1, *value.shape[2:]) for name, value in draws.items()}
    if count is None:
        return flat
    require_count("draws", count)
    total = len(next(iter(flat.values())))
    chosen = np.linspace(0, total - 1, min(count, total)).astype(int)
    return {name: value[chosen] for name, value in flat.items()}


def one_draw(values: Tree) -> Tree:
    """A point as a set of one draw."""
    return jax.tree.map(lambda value: np.asarray(value)[None], values)
