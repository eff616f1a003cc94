"""Compiled programs: built once, kept on disk, and released when they have long been unused.

JAX keeps what `jax.jit` compiles for as long as the function lives, and each program holds up to
a thousand memory mappings, of which Linux allows a process 65,530. The library therefore compiles
ahead of time, and owns the results.
"""

import contextlib
import ctypes
import hashlib
import os
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import jax
import jaxlib
from jax.experimental import serialize_executable
from jax.stages import Compiled, Lowered

from ppl_models.execution import disk, hardware, internals

# The kernels are short loops over lanes: they gain from the widest vectors, and nothing from the
# LLVM passes above level 1, which take a third of the compile time.
_CPU_OPTIONS: dict[str, str | bool | int] = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_enable_fast_min_max": True,
    "xla_backend_optimization_level": 1,
}
# A GPU otherwise adds into a table in whatever order its threads come, and a seeded fit would not
# repeat. The expander sorts the additions; without it they would be made one at a time.
_ACCELERATOR_OPTIONS: dict[str, str | bool | int] = {
    "xla_gpu_exclude_nondeterministic_ops": True,
    "xla_gpu_enable_scatter_determinism_expander": True,
}
MOST_MAPPINGS = 18_000
MOST_CONSTANT_BYTES = 2**30
# Counts the largest program as no more than this, so that one fit's programs always fit together.
_LARGEST_SHARE = 1 / 12


def _return_freed_memory() -> None:
    """Give the system back what the compiler freed: glibc would keep hundreds of megabytes."""
    if sys.platform == "linux":
        # Other C libraries lack the function.
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)


class Executable:
    """One function, lowered for one device and one set of shapes, and compiled on first use.

    ``share`` estimates its fraction of `MOST_MAPPINGS` and `MOST_CONSTANT_BYTES`.
    """

    def __init__(self, lowered: Lowered, device: jax.Device) -> None:
        self._device, self._lock = device, threading.Lock()
        self._options = _ACCELERATOR_OPTIONS if hardware.is_accelerator(device) else _CPU_OPTIONS
        self._stage: Lowered | Compiled = lowered
        text = lowered.as_text()
        # A callback is the address of a Python function, which means nothing to another process.
        self._key = None if "callback" in text else self._digest(lowered, text)
        # Measured on the CPU, a program maps one region for every 7 to 12 lines of its text.
        mappings = 10 + text.count("\n") / 6
        held = sum(array.nbytes for array in internals.constants(lowered))
        self.share = min(mappings / MOST_MAPPINGS + held / MOST_CONSTANT_BYTES, _LARGEST_SHARE)

    def _digest(self, lowered: Lowered, text: str) -> str:
        """Name the machine code by everything on which it depends."""
        device = self._device
        context = (
            internals.arguments_read(lowered),
            [(given.shape, given.dtype) for given in jax.tree.leaves(lowered.args_info)],
            jax.__version__,
            jaxlib.__version__,
            self._options,
            os.environ.get("XLA_FLAGS"),
            jax.config.jax_optimization_level,
            device.id,
            device.client.platform_version,
            internals.processor(device),
        )
        return hashlib.sha256(f"{context}{text}".encode()).hexdigest()

    def ready(self) -> Compiled:
        """The compiled program. Threads that ask together wait for one compilation."""
        with self._lock:
            if isinstance(self._stage, Lowered):
                self._stage = self._load_or_compile(self._stage)
                _return_freed_memory()
            return self._stage

    def _load_or_compile(self, lowered: Lowered) -> Compiled:
        if self._key is None or (folder := disk.folder()) is None:
            return self._compile(lowered)
        if loaded := self._load(lowered, folder, self._key):
            return loaded
        program = self._compile(lowered)
        # The arrays that a program closes over may be the user's data, and stay off the disk.
        bare = internals.with_constants(program, [])
        # Not every kind of device can serialise its programs.
        with contextlib.suppress(ValueError, jax.errors.JaxRuntimeError):
            disk.write(folder, self._key, serialize_executable.serialize(bare)[0])
        return program

    def _compile(self, lowered: Lowered) -> Compiled:
        _return_freed_memory()
        with internals.without_jax_cache():
            return lowered.compile(self._options)

    def _load(self, lowered: Lowered, folder: Path, key: str) -> Compiled | None:
        if (content := disk.read(folder, key)) is None:
            return None
        try:
            bare = serialize_executable.deserialize_and_load(
                content, lowered.in_tree, lowered.out_tree, self._device.client, [self._device]
            )
        except (ValueError, jax.errors.JaxRuntimeError):
            return None
        return internals.with_constants(bare, internals.constants(lowered))


class RecentExecutables:
    """The most recently used executables whose shares add up to at most 1."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_signature: dict[Hashable, Executable] = {}
        # Signatures are slow to compare, so the order of use is kept by identity.
        self._oldest_first: OrderedDict[Executable, Hashable] = OrderedDict()
        self._released = 0.0

    def get(self, signature: Hashable) -> Executable | None:
        with self._lock:
            if executable := self._by_signature.get(signature):
                self._oldest_first.move_to_end(executable)
            return executable

    def discard(self, is_stale: Callable[[Any], bool]) -> None:
        """Release the executables with these signatures.

        The garbage collector calls this, perhaps in a thread that holds the lock, so it does not
        wait. Anything that it skips is released later, once it is the oldest.
        """
        if self._lock.acquire(blocking=False):
            try:
                for executable, signature in list(self._oldest_first.items()):
                    if is_stale(signature):
                        del self._by_signature[signature], self._oldest_first[executable]
                        self._released += executable.share
            finally:
                self._lock.release()

    def add(self, signature: Hashable, executable: Executable) -> Executable:
        """Keep this one, and release the oldest to make room. A call in progress is unaffected."""
        with self._lock:
            self._by_signature[signature] = executable
            self._oldest_first[executable] = signature
            while sum(kept.share for kept in self._oldest_first) > 1:
                oldest, its_signature = self._oldest_first.popitem(last=False)
                del self._by_signature[its_signature]
                self._released += oldest.share
            # The functions that those programs called, such as `jnp.where`, keep traces too.
            if self._released > 1:
                self._released = 0.0
                internals.forget_traces({"jax", "numpyro", "ppl_models"})
        return executable
