"""`Parts` on Dask: on the caller's ``Client``, or else on the local scheduler."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError
from typing import Any, NamedTuple

import dask
import jax
import pyarrow
from dask.delayed import Delayed
from dask.sizeof import sizeof

from ppl_models.core.arrays import Tree
from ppl_models.core.errors import FitWarning
from ppl_models.execution import hardware
from ppl_models.execution.parts import Job, Parts, added
from ppl_models.execution.runtime import scope
from ppl_models.execution.workers import on_one_core

_FAN_IN = 16
_ATTEMPTS = 5


class PartitionParts:
    """The parts that came from one partition, which may be none, and any sum over them."""

    def __init__(self, items: Sequence[Any], term: Tree = None) -> None:
        self.items, self.term = items, term

    def __sizeof__(self) -> int:
        # Dask spills by this, and would move parts that looked small from worker to worker.
        return sum(map(sizeof, jax.tree.leaves((self.items, self.term))))


def task(function: Job, *dependencies: Any, **constants: object) -> Delayed:
    """A Dask task whose ``constants`` are passed as they are, and not searched for other tasks."""
    return dask.delayed(_Opaque(function, constants))(*dependencies)


class _Opaque:
    """A call with constants that Dask cannot see into, run in the library's `scope`."""

    def __init__(self, function: Job, constants: dict[str, Any]) -> None:
        self.call, self.__name__ = functools.partial(function, **constants), function.__name__
        # A device belongs to one process, so each worker finds its own of the same kind.
        self.device = "gpu" if hardware.is_accelerator(hardware.THREAD.device) else "cpu"

    def __call__(self, *dependencies: Any) -> Any:
        # Dask gives each core a task, so a task starts no threads of its own.
        with scope(hardware.choose(self.device)), on_one_core():
            return self.call(*dependencies)


def reduced(combine: Job, tasks: Sequence[Delayed]) -> Delayed:
    """One task that combines all of these, a few at a time."""
    while len(tasks) > 1:
        tasks = [task(combine, *some) for some in itertools.batched(tasks, _FAN_IN)]
    return tasks[0]


class _Shared(NamedTuple):
    future: Any


def _sum(*terms: Tree) -> Tree:
    present = [term for term in terms if term is not None]
    return added(present) if present else None


def _run(*given: Any, job: Job, args: Sequence[Any], places: Sequence[int], finish: Job) -> Any:
    """Apply ``job`` to each part of one partition, and ``finish`` to the list of results.

    ``given`` is the partition's parts, and then the remote arguments that go at ``places``.
    """
    # Arrow keeps the memory of frames that are gone, and Dask would spill our parts to make room.
    pyarrow.default_memory_pool().release_unused()
    results = []
    for i, item in enumerate(given[0].items):
        own = dict(enumerate(args))
        for place, other in zip(places, given[1:], strict=True):
            own[place] = other.items[i] if isinstance(other, PartitionParts) else other
        results.append(job(item, *own.values()))
    return finish(results)


def _flattened(results: list[Any]) -> PartitionParts:
    return PartitionParts([item for some in results for item in some])


def _summed(results: list[Any]) -> Any:
    return _sum(*results)


def _stepped(results: list[Any]) -> PartitionParts:
    return PartitionParts([kept for _, kept in results], _sum(*(term for term, _ in results)))


def _term(own: PartitionParts) -> Any:
    return own.term


def _items(own: PartitionParts, most: int | None = None) -> Sequence[Any]:
    return own.items[:most]


def _client() -> Any:
    from distributed import Client

    owner = getattr(dask.base.get_scheduler(), "__self__", None)
    return owner if isinstance(owner, Client) else None


class Scattered(Parts):
    """Parts on Dask. Each of the ``tasks`` gives one partition's `PartitionParts`.

    Dask computes a lost partition's parts again, so a worker's death costs only time.
    """

    def __init__(self, tasks: Sequence[Delayed]) -> None:
        self.tasks = tasks

    def _tasks(self, job: Job, args: Sequence[Any], finish: Job) -> list[Delayed]:
        remote = {i: arg for i, arg in enumerate(args) if isinstance(arg, Scattered | _Shared)}
        others = [
            arg.tasks if isinstance(arg, Scattered) else [arg.future] * len(self.tasks)
            for arg in remote.values()
        ]
        plain = [None if i in remote else arg for i, arg in enumerate(args)]
        call = _Opaque(_run, {"job": job, "args": plain, "places": list(remote), "finish": finish})
        # Dask's dashboard groups tasks by this name.
        call.__name__ = getattr(job, "__name__", "job").strip("_")
        return list(map(dask.delayed(call), self.tasks, *others))

    def map(self, job: Job, *args: Any) -> list[Any]:
        return list(_flattened(dask.compute(*self._tasks(job, args, list))).items)

    def total(self, job: Job, *args: Any) -> Any:
        return reduced(_sum, self._tasks(job, args, _summed)).compute()

    def derive(self, job: Job, *args: Any) -> "Scattered":
        return Scattered(self._tasks(job, args, PartitionParts))

    def flat_map(self, job: Job, *args: Any) -> "Scattered":
        """As `derive`, for a job that returns a list of parts."""
        return Scattered(self._tasks(job, args, _flattened))

    def kept(self) -> "Scattered":
        """Computed once, and kept by the workers for as long as the result is referred to."""
        return Scattered(dask.persist(*self.tasks))

    def step(self, job: Job, *args: Any, last: bool = False) -> tuple[list[Any], "Scattered"]:
        """Only `kept` parts may have a ``last`` job: each is then freed as soon as it is read."""
        tasks = self._tasks(job, args, _stepped)
        total, *tasks = dask.persist(reduced(_sum, [task(_term, one) for one in tasks]), *tasks)
        if last and (client := _client()):
            for future in client.futures_of(list(self.tasks)):
                future.release()
        return [total.compute()], Scattered(tasks)

    def share(self, value: Any) -> Any:
        """Send ``value`` once to each worker. It can be lost, so use it inside `retrying`."""
        client = _client()
        if client is None:
            return value
        return _Shared(client.scatter([value], broadcast=True, hash=False)[0])

    def share_out(self, job: Job, items: Iterable[Any], common: Any, *args: Any) -> list[Any]:
        if _client() is None:
            return super().share_out(job, items, common, *args)
        given = self.like([[item] for item in items])
        return self.retrying(lambda: given.map(job, self.share(common), *args))

    def retrying[Out](self, run: Callable[[], Out]) -> Out:
        """Call ``run`` again if a shared value is lost, since Dask cannot compute that again."""
        for _ in range(_ATTEMPTS - 1):
            try:
                return run()
            except (CancelledError, OSError):
                continue
        return run()

    def first(self) -> Any:
        """One of the parts."""
        counts = dask.compute(*(task(len, task(_items, own, most=1)) for own in self.tasks))
        return task(_items, self.tasks[counts.index(1)], most=1).compute()[0]

    def collect(self) -> list[Any]:
        return list(dask.compute(*(task(_items, own) for own in self.tasks)))

    def like(self, collected: list[Any]) -> "Scattered":
        return Scattered([task(PartitionParts, items=items) for items in collected])


def warn_client(message: str) -> None:
    """A warning that reaches the user from inside a task."""
    from distributed import warn

    warn(message, FitWarning)
