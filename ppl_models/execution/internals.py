"""Everything that the library needs of JAX and that JAX does not make public."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax._src import config, xla_bridge
from jax._src.interpreters import partial_eval
from jax.stages import Compiled, Lowered
from jaxlib import xla_client


def has_started() -> bool:
    """Whether JAX has opened its devices, and with them its threads."""
    return xla_bridge.backends_are_initialized()


def without_jax_cache() -> AbstractContextManager[object]:
    """Keep this thread's compilations out of JAX's own persistent cache."""
    return config.enable_compilation_cache(False)


def processor(device: jax.Device) -> int:
    """A digest of the device's model and instruction set, on which compiled code depends."""
    return xla_client.get_topology_for_devices([device]).fingerprint()


def arguments_read(lowered: Lowered) -> list[int]:
    """The positions of the arguments that the program reads. Its text omits the others."""
    return sorted(lowered._lowering.compile_args["kept_var_idx"])


def constants(lowered: Lowered) -> list[Any]:
    """The large arrays that the function closes over. Its text takes them as arguments."""
    return lowered._lowering.const_args


def with_constants(program: Compiled, arrays: Sequence[Any]) -> Compiled:
    """The same code, closing over other arrays."""
    return Compiled(program._executable, list(arrays), program.args_info, program.out_tree)


def forget_traces(packages: Collection[str]) -> None:
    """Drop the traces that JAX keeps of these packages' functions, one for every shape ever seen.

    No compiled code is dropped, and no trace of anyone else's function.
    """
    traces = partial_eval.trace_to_jaxpr
    for reference in {id(key[0]()): key[0] for key in traces.cache_keys()}.values():
        function = reference()
        if (getattr(function, "__module__", None) or "").partition(".")[0] in packages:
            traces.evict_weakref(function)
