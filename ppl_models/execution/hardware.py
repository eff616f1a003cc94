"""Which device does the work, and how much work one step of a kernel should hold there."""

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import jax

from ppl_models.core.errors import DataError

type DeviceChoice = str | jax.Device | None

# On an H100 a pass of HMM EM takes about 18 ms, and 2 ms more for each million rows, where one core
# takes about 8 ms a million. No measured fit was faster there, so the threshold leaves a margin.
ACCELERATED_ROWS_PER_CORE = 8_000_000


class Sizes(NamedTuple):
    """A CPU wants temporaries that stay in its caches, and an accelerator few, wide steps.

    ``lanes`` is the most chains that a recursion advances at once, and ``widening`` multiplies the
    cache-sized blocks of the other kernels. A pass that would store more than ``part_entries``
    numbers is divided into parts. With ``lane_steps``, a Markov chain has as many lanes of that
    length as its rows need, and its loops have lengths that are fixed when they are compiled.
    """

    lanes: int
    widening: int
    part_entries: int
    lane_steps: int | None = None


CPU = Sizes(lanes=128, widening=1, part_entries=2**19)
ACCELERATOR = Sizes(lanes=2**15, widening=256, part_entries=2**28, lane_steps=64)


class _Thread(threading.local):
    """``device`` is where this thread's work runs, and None outside `runtime.scope`."""

    device: jax.Device | None = None


THREAD = _Thread()


@contextmanager
def using(device: jax.Device) -> Iterator[None]:
    """Make ``device`` this thread's, and JAX's default in this thread."""
    outer, THREAD.device = THREAD.device, device
    try:
        with jax.default_device(device):
            yield
    finally:
        THREAD.device = outer


def n_cores() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _cpu_platform() -> str | None:
    """JAX's name for the CPU, or None for its default where ``JAX_PLATFORMS`` omits the CPU."""
    return "cpu" if "cpu" in (jax.config.jax_platforms or "cpu") else None


@functools.cache
def cpu() -> jax.Device:
    return jax.local_devices(backend=_cpu_platform())[0]


@contextmanager
def on_cpu() -> Iterator[None]:
    """For work that seldom needs JAX. Unlike `using`, it does not start JAX, so forks stay safe."""
    with jax.default_device(_cpu_platform()):
        yield


def is_accelerator(device: jax.Device | None) -> bool:
    return device is not None and device.platform != "cpu"


def accelerator() -> jax.Device | None:
    """JAX's default device if that is an accelerator, or else the first accelerator, or None."""
    default = jax.config.jax_default_device
    devices = [default, *jax.local_devices()]
    return next((d for d in devices if isinstance(d, jax.Device) and is_accelerator(d)), None)


def choose(device: DeviceChoice, n_rows: int = 0) -> jax.Device:
    """The device that a user's ``device=`` stands for, when each pass reads ``n_rows`` rows."""
    if isinstance(device, jax.Device):
        return device
    if not isinstance(device, str | None) or device not in (None, "cpu", "gpu"):
        raise DataError(f"device must be 'cpu', 'gpu', a jax.Device or None, not {device!r}.")
    if device == "cpu" or (device is None and n_rows < ACCELERATED_ROWS_PER_CORE * n_cores()):
        return cpu()
    if (found := accelerator()) is None and device == "gpu":
        raise DataError(
            "device='gpu' needs a GPU, and JAX sees none. Install the cuda extra, with "
            "pip install 'ppl-models[cuda]', or leave device out to use the CPU."
        )
    return found or cpu()


def sizes() -> Sizes:
    """The `Sizes` of the device on which this thread's work runs."""
    return ACCELERATOR if is_accelerator(THREAD.device) else CPU


def power_below(size: float) -> int:
    """The largest power of two that is at most ``size``, and at least 1."""
    return 1 << max(int(size).bit_length() - 1, 0)
