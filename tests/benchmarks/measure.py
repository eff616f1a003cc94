"""Timing, memory and the rows of the table."""

import multiprocessing
import os
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    """One comparison. ``peers`` maps a name to its figure, or to None where it is not installed.

    ``targets`` maps a peer's name, or "fastest", to the ratio that we aim for; ``limit`` is instead
    a figure that ours must stay under. In units of "ESS/s" more is better, and otherwise less.
    """

    work: str
    unit: str
    ours: float
    peers: dict
    targets: dict | None = None
    limit: float | None = None
    note: str = ""

    def ratios(self):
        present = {name: value for name, value in self.peers.items() if value is not None}
        ratios = {
            name: self.ours / value if self.unit == "ESS/s" else value / self.ours
            for name, value in present.items()
        }
        return ratios | ({"fastest": min(ratios.values())} if ratios else {})

    def cells(self):
        ratios = self.ratios()
        peers = [
            f"{name} absent" if value is None else f"{name} {figure(value)} ({ratios[name]:.1f}x)"
            for name, value in self.peers.items()
        ]
        verdicts = []
        for name, goal in (self.targets or {}).items():
            met = "met" if ratios.get(name, 0) >= goal else "MISSED"
            verdicts.append(f"{goal:.3g}x {name}: {met if name in ratios else 'not measured'}")
        if self.limit is not None:
            verdicts.append(
                f"under {self.limit:g}: {'met' if self.ours <= self.limit else 'MISSED'}"
            )
        return [
            self.work,
            f"{figure(self.ours)} {self.unit}",
            ", ".join(peers),
            "; ".join(verdicts),
            self.note,
        ]


def figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def vary(rng, size):
    """``size`` give or take 15%, so that each seed measures shapes that nobody tuned on."""
    return size if size == 1 else round(size * rng.uniform(0.85, 1.15))


def timed(call):
    started = time.perf_counter()
    result = call()
    return time.perf_counter() - started, result


def repeated(call):
    """The median seconds of up to seven calls, as many as take half a second."""
    times = []
    while sum(times) < 0.5 and len(times) < 7:
        times.append(timed(call)[0])
    return statistics.median(times)


def race(calls, repeats=5):
    """Median seconds of each call, interleaved, after one untimed call each. None stays None."""
    present = {name: call for name, call in calls.items() if call is not None}
    times = [{name: timed(call)[0] for name, call in present.items()} for _ in range(repeats + 1)]
    return {
        name: statistics.median(row[name] for row in times[1:]) if name in present else None
        for name in calls
    }


def pin(cores):
    """Keep every thread of this process on these cores."""
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), cores)


def _measured(function, args, cache):
    os.environ["XDG_CACHE_HOME"] = cache
    return function(*args), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def in_new_process(function, *args, cache=None):
    """``function(*args)`` in a new process, and its peak MB. By default nothing is cached."""
    with (
        tempfile.TemporaryDirectory() as empty,
        ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool,
    ):
        return pool.submit(_measured, function, args, cache or empty).result()
