"""How the library runs JAX: in float64, with a compile cache, leaving the caller's
settings alone.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
import platformdirs

# The kernels are short loops over lanes: they gain from the widest vectors, and nothing from the
# LLVM passes above level 1, which take a third of the compile time.
_CPU_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_enable_fast_min_max": True,
    "xla_backend_optimization_level": 1,
}


class _Cache:
    """Points JAX's process-wide persistent cache at the user's cache folder while any call runs."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.users = 0
        self.previous: dict[str, Any] = {}

    def __enter__(self) -> None:
        with self.lock:
            self.users += 1
            if self.users == 1 and jax.config.values["jax_compilation_cache_dir"] is None:
                ours = {
                    "jax_compilation_cache_dir": platformdirs.user_cache_dir("ppl_models"),
                    "jax_persistent_cache_min_compile_time_secs": 0.03,
                }
                self.previous = {name: jax.config.values[name] for name in ours}
                for name, value in ours.items():
                    jax.config.update(name, value)

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.users -= 1
            while self.users == 0 and self.previous:
                jax.config.update(*self.previous.popitem())


_CACHE = _Cache()
# NumPyro keeps its handlers on one stack for all threads, so only one thread may trace at a time.
TRACING = threading.RLock()


@contextmanager
def scope() -> Iterator[None]:
    """The settings under which all numerical work runs; also usable as a decorator."""
    with jax.enable_x64(True), _CACHE:
        yield


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile an outermost function, whose first argument is static, and return NumPy from it.

    The static argument says what to compute: a module-level function or a hashable record. Data
    comes in through the other arguments, so that new data of the same shape compiles nothing.
    """

    @functools.wraps(function)
    def traced(*args: Any) -> Any:
        with TRACING:
            return function(*args)

    @functools.cache
    def jitted() -> Callable[..., Any]:
        options = _CPU_OPTIONS if jax.default_backend() == "cpu" else None
        return jax.jit(traced, static_argnums=0, compiler_options=options)

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        return to_host(lambda: jitted()(*args))

    return call


def to_host(run: Callable[[], Any]) -> Any:
    """The result of a JAX computation, once it has finished, in NumPy."""
    with scope():
        return jax.tree.map(np.asarray, run())


def on_device[Tree](tree: Tree) -> Tree:
    """Copy arrays to the device once, for data that many compiled calls read."""
    with scope():
        return jax.device_put(tree)
