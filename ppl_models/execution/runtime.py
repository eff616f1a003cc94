"""How the library runs JAX: in float64, on the chosen device, whatever the caller's settings.

Every setting here belongs to one thread and is put back afterwards, so the caller's own JAX never
sees it.
"""

import functools
import os
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from ppl_models.core.errors import DataError
from ppl_models.execution import hardware, internals
from ppl_models.execution.constants import own_constants
from ppl_models.execution.executables import Executable, RecentExecutables

# NumPyro keeps its handlers on one stack for all threads, so only one thread may trace at a time.
TRACING = threading.RLock()
_EXECUTABLES = RecentExecutables()
_forked_from_jax = False


def _note_fork() -> None:
    global _forked_from_jax
    _forked_from_jax = internals.has_started()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


@contextmanager
def scope(device: jax.Device | None = None) -> Iterator[None]:
    """The settings under which all numerical work runs; also usable as a decorator.

    Without a ``device`` it keeps that of the enclosing scope, or else takes the CPU.
    """
    if _forked_from_jax:
        raise DataError(
            "This process was forked after JAX had started, and JAX would hang in it. Start "
            "workers with multiprocessing.get_context('spawn'), as in get_context('spawn').Pool() "
            "or ProcessPoolExecutor(mp_context=get_context('spawn'))."
        )
    if hardware.THREAD.device and device in (None, hardware.THREAD.device):
        yield
        return
    # The kernels broadcast, mix dtypes, and pass through NaN and infinity on purpose.
    with (
        hardware.using(device or hardware.cpu()),
        jax.enable_x64(True),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.debug_key_reuse(False),
        jax.disable_jit(False),
        jax.transfer_guard("allow"),
        # A GPU would round the factors of a float32 product to ten bits.
        jax.default_matmul_precision("highest" if hardware.is_accelerator(device) else None),
        jax.default_prng_impl("threefry2x32"),
        jax.threefry_partitionable(True),
    ):
        yield


def _arguments(tree: Any) -> tuple[list[Any], Any, Hashable]:
    """A tree's leaves as compiled code takes them, its structure, and each leaf's shape and type.

    The leaves carry nothing over from the caller's own JAX. It remembers the precision in which it
    first met an array object, and a view is a new object; and an array that the caller committed
    to a device would take the whole call there.
    """
    leaves, structure = jax.tree.flatten(tree)
    kinds: list[object] = []
    # This runs on every call, and `issubclass` is several times faster here than `isinstance`.
    for i, leaf in enumerate(leaves):
        if issubclass(type(leaf), np.generic):
            # Results come back as arrays without axes, and must not compile again as arguments.
            kinds.append(((), leaf.dtype))
        elif issubclass(type(leaf), (int, float)):
            kinds.append(type(leaf))
        elif issubclass(type(leaf), np.ndarray) or leaf.committed:
            leaves[i] = view = np.asarray(leaf).view()
            kinds.append((view.shape, view.dtype))
        else:
            kinds.append(leaf.aval)
    return leaves, structure, tuple(kinds)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile an outermost function, whose first argument is static, and return NumPy from it.

    The static argument says what to compute: a module-level function or a hashable record. Data
    comes in through the other arguments, so that new data of the same shape compiles nothing.
    """

    def run(static: Hashable, args: tuple[Any, ...]) -> Any:
        (leaves, structure, kinds), device = _arguments(args), hardware.THREAD.device
        signature = function, static, structure, kinds, device
        if (executable := _EXECUTABLES.get(signature)) is None:
            # JAX keeps its traces for as long as the function lives, so each gets its own.
            def flat(*leaves: Any) -> Any:
                return function(static, *jax.tree.unflatten(structure, leaves))

            flat.__name__ = function.__name__
            with TRACING, own_constants():
                executable = _EXECUTABLES.get(signature) or _EXECUTABLES.add(
                    signature, Executable(jax.jit(flat).lower(*leaves), device)
                )
        return executable.ready()(*leaves)

    @functools.wraps(function)
    def call(static: Hashable, *args: Any) -> Any:
        return to_host(lambda: run(static, args))

    return call


def release(part: object) -> None:
    """Drop the compiled programs, and the arrays in them, whose static argument holds ``part``."""
    _EXECUTABLES.discard(lambda signature: any(x is part for x in jax.tree.leaves(signature[1])))


def to_host(run: Callable[[], Any]) -> Any:
    """The result of a JAX computation, once it has finished, in NumPy."""
    with scope():
        return jax.tree.map(np.asarray, run())


def on_device[Tree](tree: Tree) -> Tree:
    """Copy arrays to the device once, for data that many compiled calls read."""
    with scope():
        leaves, structure, _ = _arguments(tree)
        return jax.tree.unflatten(structure, jax.device_put(leaves))
