"""Fifty million Parquet rows on worker processes of this machine."""

import logging
import os
import resource
import statistics
import tempfile
import time

import numpy as np
import pandas as pd

import ppl_models as ppl
from ppl_models.inference.em.step import Divided
from tests.benchmarks.bench_hmm import gaussian_panel
from tests.benchmarks.measure import Row, pin, timed

N_ROWS, N_FILES, LENGTH = 50_000_000, 20, 97


def write(folder, rng):
    """The files cut a sequence in two wherever they meet."""
    y = gaussian_panel(rng, -(-N_ROWS // LENGTH), LENGTH, 4).ravel()
    for i, rows in enumerate(np.array_split(np.arange(N_ROWS), N_FILES)):
        frame = pd.DataFrame(
            {"id": rows // LENGTH, "t": (rows % LENGTH).astype("i2"), "y": y[rows]}
        )
        frame.to_parquet(f"{folder}/part.{i:02}.parquet")


def _peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def fit_on(folder, n_workers):
    """A default fit; the workers share 4 GB equally, and each has a core of its own."""
    import dask.dataframe as dd
    import psutil
    from distributed import Client, LocalCluster

    model, passes, expect = ppl.HMM(4, "normal", sequence="id", order="t"), [], Divided.expect

    def counted(*args):
        passes.append((time.perf_counter(), psutil.net_io_counters(pernic=True)["lo"].bytes_sent))
        return expect(*args)

    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.ERROR}
    with (
        LocalCluster(
            n_workers=n_workers, threads_per_worker=1, memory_limit=4e9 / n_workers, **options
        ) as cluster,
        Client(cluster) as client,
    ):
        for core, worker in zip(sorted(os.sched_getaffinity(0)), client.nthreads(), strict=False):
            client.run(pin, [core], workers=[worker])
        data, processes = dd.read_parquet(folder), client.run(os.getpid)
        model.fit(data.partitions[: 2 * n_workers], n_starts=1, max_iter=1, tol=0)
        Divided.expect = counted
        try:
            seconds, fit = timed(lambda: model.fit(data))
        finally:
            Divided.expect = expect
        assert client.run(os.getpid) == processes, "a worker was restarted"
        each, sent = (statistics.median(column) for column in np.diff(passes, axis=0).T)
        return seconds, each, sent, len(passes), max(client.run(_peak).values()), fit


def bench_fifty_million_rows(rng):
    with tempfile.TemporaryDirectory() as folder:
        write(folder, rng)
        (seconds, each, sent, passes, peak, fit), one = fit_on(folder, 2), fit_on(folder, 1)
    work = f"HMM on Dask, {N_ROWS:,} Parquet rows in {N_FILES} files, 4 states, two 2 GB workers"
    gap = np.abs(fit.values["y_loc"] - 2.5 * np.arange(4)).max()
    yield Row(
        f"{work}: default fit",
        "s",
        seconds,
        {"one worker": one[0]},
        {"one worker": 1.7},
        note=f"{passes} passes; converged: {fit.converged}; means within {gap:.0e} of the truth; "
        f"{peak:.0f} MB a worker",
    )
    note = f"{sent / 1000:.0f} kB sent"
    yield Row(
        f"{work}: one pass", "s", each, {"one worker": one[1]}, {"one worker": 1.7}, note=note
    )
