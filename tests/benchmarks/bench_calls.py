"""Every public call at three sizes, beside the time that its compiled kernels take.

Each size runs in a new process. The compile cache is empty for the classroom size, so its first
calls are those of a new installation, and it is left as it then is for the larger sizes.
"""

import gc
import tempfile
import time
from pathlib import Path

import numpy as np

from ppl_models.execution import runtime
from tests.benchmarks.calls import STUDIES, steps
from tests.benchmarks.measure import Row, figure, in_new_process, timed, vary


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


def _measure(study, size, seed):
    """Per call: first and repeat seconds, the kernels' share of a repeat, and the peak MB."""
    data, clock, results = STUDIES[study][1](np.random.default_rng(seed), size), KernelClock(), {}
    for name, call in steps(study, data):
        first, repeats = timed(call)[0], []
        Path("/proc/self/clear_refs").write_text("5", encoding="utf-8")
        gc.collect()
        while sum(seconds for seconds, _ in repeats) < 0.6 and len(repeats) < 7:
            clock.spells.clear()
            seconds = timed(call)[0]
            repeats.append((seconds, clock.share(seconds)))
        results[name] = first, *np.median(repeats, 0), _megabytes("VmHWM")
    return results


def _rows(study, rng):
    classroom, usual = (vary(rng, size) for size in STUDIES[study][2:4])
    seed = int(rng.integers(2**31))
    with tempfile.TemporaryDirectory() as cache:
        small, middle, large = (
            in_new_process(_measure, study, size, seed, cache=cache)[0]
            for size in (classroom, usual, 10 * usual)
        )
    for name in middle:
        first, repeat, share, peak = zip(small[name], middle[name], large[name], strict=True)
        firsts, repeats = (" / ".join(figure(1000 * s) for s in times) for times in (first, repeat))
        yield Row(
            f"{study}: {name}, at {classroom:,} / {usual:,} / {10 * usual:,}",
            "x at ten times",
            max(repeat[2] / repeat[1], peak[2] / peak[1]),
            {},
            limit=12,
            note=f"first {firsts} ms; repeat {repeats} ms; {' / '.join(map(figure, peak))} MB; "
            f"kernels {share[1]:.0%}",
        )


def bench_hmm(rng):
    for study in ("HMM", "HMM posterior", "Covariate HMM"):
        yield from _rows(study, rng)


def bench_mixture(rng):
    for study in ("Mixture", "Mixture posterior", "Deep mixture"):
        yield from _rows(study, rng)


def bench_topics(rng):
    for study in ("Topics", "Topics posterior"):
        yield from _rows(study, rng)
