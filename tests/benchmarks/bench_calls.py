"""Every public call at three sizes, beside any peer and the time that its compiled kernels take.

Each study and size runs in a new process. The compile cache is empty for a study's first size, so
its first calls are those of a new installation, and it is left as it then is for the larger sizes.

"one start" is the same work on both sides: one start and 20 iterations. "fit em" is each side's
default, which for us is a search of many starts and for the peers one start, and so has no target.
The whole table takes long; ``python -m tests.benchmarks.bench_calls --help`` chooses a part.
"""

import argparse
import contextlib
import gc
import multiprocessing
import os
import re
import tempfile
import time
import warnings
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ppl_models.execution import runtime
from tests.benchmarks.calls import STUDIES, steps
from tests.benchmarks.measure import Row, figure, in_new_process, repeated, timed, vary

SIZES = ("classroom", "usual", "tenfold")


class KernelClock:
    """The share of a stretch of time in which some thread was inside a compiled call."""

    def __init__(self):
        self.spells, inner = [], runtime.to_host

        def to_host(run):
            started = time.perf_counter()
            try:
                return inner(run)
            finally:
                self.spells.append((started, time.perf_counter()))

        runtime.to_host = to_host

    def share(self, seconds):
        total = reached = 0
        for start, end in sorted(self.spells):
            total, reached = total + max(0, end - max(start, reached)), max(reached, end)
        return total / seconds


def _megabytes(field):
    lines = Path("/proc/self/status").read_text(encoding="utf-8").splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


class Measured(NamedTuple):
    """Seconds, the kernels' share of the repeats, and their peak MB. ``peers`` is as in `Row`."""

    first: float
    repeat: float
    share: float
    peak: float
    peers: dict


def _measure(name, size, seed, calls):
    """Each of a study's ``calls`` on data of one size."""
    warnings.simplefilter("ignore")
    study, clock, results, theirs = STUDIES[name], KernelClock(), {}, {}
    for call_name, make, peer_seconds in steps(
        study, study.data(np.random.default_rng(seed), size)
    ):
        if re.search(calls, call_name):
            first = timed(call := make())[0]
            gc.collect()
            Path("/proc/self/clear_refs").write_text("5", encoding="utf-8")
            clock.spells.clear()
            seconds, repeat = timed(lambda: repeated(call))
            results[call_name] = Measured(
                first, repeat, clock.share(seconds), _megabytes("VmHWM"), {}
            )
            theirs[call_name] = peer_seconds
    # Peers come last, since their imports would count towards our memory.
    for call_name, peer_seconds in theirs.items():
        if peer_seconds:
            results[call_name].peers[study.peer.name] = peer_seconds()
    return results


def _rows(name, seed, sizes=SIZES, calls="", cache=None):
    study, rng = STUDIES[name], np.random.default_rng([seed, zlib.crc32(name.encode())])
    classroom, usual = vary(rng, study.classroom), vary(rng, study.usual)
    counts, found = dict(zip(SIZES, (classroom, usual, 10 * usual), strict=True)), {}
    with contextlib.nullcontext(cache) if cache else tempfile.TemporaryDirectory() as folder:
        for size in sizes:
            found[size] = in_new_process(_measure, name, counts[size], seed, calls, cache=folder)[0]
            for call, own in found[size].items():
                note = f"first {figure(own.first)} s; {own.peak:.0f} MB; kernels {own.share:.0%}"
                if size == "tenfold" and "usual" in found:
                    smaller = found["usual"][call]
                    growth = max(own.repeat / smaller.repeat, own.peak / smaller.peak)
                    note += f"; {growth:.1f}x the usual size's" + " (over 12: MISSED)" * (
                        growth > 12
                    )
                yield Row(
                    f"{name}: {call}, {counts[size]:,}",
                    "ms",
                    1000 * own.repeat,
                    {peer: seconds and 1000 * seconds for peer, seconds in own.peers.items()},
                    {"fastest": 1} if own.peers and call != "fit em" else None,
                    note=note,
                )


def _of_family(family, rng):
    seed = int(rng.integers(2**31))
    for name in STUDIES:
        if name.startswith(family):
            yield from _rows(name, seed)


def bench_hmm(rng):
    yield from _of_family("hmm", rng)


def bench_mixture(rng):
    yield from _of_family("mixture", rng)


def bench_topics(rng):
    yield from _of_family("topics", rng)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks.bench_calls")
    parser.add_argument("studies", nargs="?", default="", help="a pattern for the studies' names")
    parser.add_argument("--calls", default="", help="a pattern for the calls' names")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--with-peers", action="store_true", help="only the studies that have one")
    parser.add_argument("--cache", help="a compile cache to keep, so that a rerun compiles nothing")
    parser.add_argument("--list", action="store_true", help="only name the studies")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    names = [
        name
        for name, study in STUDIES.items()
        if re.search(options.studies, name) and (study.peer or not options.with_peers)
    ]
    if options.list:
        print(*names, sep="\n")
        return
    # As in the other benchmarks, the new processes get OpenBLAS's best kernels.
    for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(variable, None)
    multiprocessing.set_forkserver_preload(["tests.benchmarks.calls"])
    print("| Work | Ours | Peers (our ratio) | Target | Note |\n|---|---|---|---|---|")
    for name in names:
        try:
            for row in _rows(name, options.seed, options.sizes, options.calls, options.cache):
                print(f"| {' | '.join(row.cells())} |", flush=True)
        except Exception as error:
            print(f"| {name} | FAILED | | | {' '.join(repr(error).split())} |", flush=True)


if __name__ == "__main__":
    main()
