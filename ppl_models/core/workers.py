"""Run independent jobs on every core, so that Ctrl-C still stops them.

Compiled calls release the interpreter lock, so threads are enough, and they work in a notebook
where JAX has already started with one device.
"""

import os
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, CancelledError, Future, ThreadPoolExecutor, wait

from ppl_models.core.runtime import scope

# Long enough to spread the cost of a call's fresh buffers, short enough for Ctrl-C.
_CHUNK_SECONDS = 0.4
_local = threading.local()


def n_cores() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_parallel[Item, Out](job: Callable[[Item], Out], items: Iterable[Item]) -> list[Out]:
    """``[job(item) for item in items]``. Jobs that start jobs of their own run them in turn."""
    items = list(items)
    if hasattr(_local, "stop") or len(items) < 2:
        return [job(item) for item in items]
    stop = threading.Event()

    def run(item: Item) -> Out:
        _local.stop = stop
        return job(item)

    pool = ThreadPoolExecutor(n_cores())
    try:
        with scope():
            futures = [pool.submit(run, item) for item in items]
            return results_of(futures)
    finally:
        stop.set()
        pool.shutdown(wait=False, cancel_futures=True)


def results_of[Out](futures: list[Future[Out]]) -> list[Out]:
    """Wait in short spells, since not every platform lets Ctrl-C break a long one."""
    pending = set(futures)
    while pending:
        done, pending = wait(pending, 0.1, FIRST_EXCEPTION)
        for future in done:
            future.result()
    return [future.result() for future in futures]


def in_background[Out](job: Callable[[], Out]) -> Future[Out]:
    """Start ``job`` now, to compile something while other work goes on."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(job)
    pool.shutdown(wait=False)
    return future


def check_stop() -> None:
    """End a job whose caller has been interrupted."""
    if hasattr(_local, "stop") and _local.stop.is_set():
        raise CancelledError


class Pacer:
    """Sizes the chunks of a compiled loop, so that Python gets control several times a second."""

    def __init__(self, most: int) -> None:
        self.most = most
        self.size = 1

    def run[Out](self, chunk: Callable[[int], Out], remaining: int) -> tuple[int, Out]:
        """Call ``chunk(n)`` for some ``n <= remaining``; return ``n`` and the result."""
        check_stop()
        size, started = min(self.size, remaining), time.perf_counter()
        result = chunk(size)
        fits = int(size * _CHUNK_SECONDS / (time.perf_counter() - started))
        self.size = max(1, min(fits, 16 * self.size, self.most))
        return size, result
