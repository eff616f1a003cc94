"""Run independent jobs on every core, so that Ctrl-C still stops them.

Compiled calls release the interpreter lock, so threads are enough, and they work in a notebook
where JAX has already started with one device.
"""

import functools
import itertools
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager

from ppl_models.execution.hardware import THREAD, n_cores
from ppl_models.execution.runtime import scope

# Long enough to spread the cost of a call's fresh buffers, short enough for Ctrl-C.
_CHUNK_SECONDS = 0.4


class _Job(threading.local):
    """``stop`` is set while this thread runs a job, and fires when its caller is interrupted."""

    stop: threading.Event | None = None
    settings: ExitStack | None = None


_local = _Job()


def _stay_in_scope() -> None:
    """Enter `scope` once for a pool thread's whole life, which saves each short job the cost."""
    _local.settings = ExitStack()
    _local.settings.enter_context(scope())


@functools.cache
def _pool(size: int, process: int) -> ThreadPoolExecutor:
    """Threads that outlive a call keep their memory mapped. A forked process needs its own."""
    return ThreadPoolExecutor(size, "ppl_models", _stay_in_scope)


@contextmanager
def on_one_core(stop: threading.Event | None = None) -> Iterator[None]:
    """Run nested jobs serially, because the other cores are already busy."""
    outer = _local.stop
    _local.stop = stop or outer or threading.Event()
    try:
        yield
    finally:
        _local.stop = outer


def in_parallel[Item, Out](job: Callable[[Item], Out], items: Iterable[Item]) -> list[Out]:
    """``[job(item) for item in items]``. Jobs that start jobs of their own run them in turn.

    The first jobs run while a lazy ``items`` is still making the later ones.
    """
    items = iter(items)
    first = list(itertools.islice(items, 2))
    items = itertools.chain(first, items)
    if len(first) < 2 or _local.stop:
        return [job(item) for item in items]
    stop, pool = threading.Event(), _pool(n_cores(), os.getpid())
    device = THREAD.device

    def run(item: Item) -> Out:
        with scope(device), on_one_core(stop):
            check_stop()
            return job(item)

    try:
        with scope():
            return results_of([pool.submit(run, item) for item in items])
    finally:
        stop.set()


def results_of[Out](futures: list[Future[Out]]) -> list[Out]:
    """The futures' results. It polls, since not every platform lets Ctrl-C break a long wait."""
    pending = set(futures)
    while pending:
        done, pending = wait(pending, 0.1, FIRST_EXCEPTION)
        for future in done:
            future.result()
    return [future.result() for future in futures]


def in_background[Out](job: Callable[[], Out]) -> Future[Out]:
    """Start ``job`` now, to compile something while other work goes on."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(scope(THREAD.device)(job))
    pool.shutdown(wait=False)
    return future


def check_stop() -> None:
    """End a job whose caller has been interrupted."""
    if _local.stop and _local.stop.is_set():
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
