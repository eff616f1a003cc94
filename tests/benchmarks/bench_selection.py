"""Choosing a Gaussian mixture for Old Faithful, against R's mclust."""

import shutil
import statistics
import subprocess
import sys

import pandas as pd

import ppl_models as ppl
from tests.benchmarks.measure import Row, in_new_process, race, timed
from tests.conftest import SHARED

FAITHFUL = SHARED / "data" / "faithful.csv"
MCLUST = """
suppressMessages(library(mclust))
rows <- read.csv(commandArgs(TRUE)[1])
seconds <- sapply(1:5, function(i) system.time(fit <<- Mclust(rows, verbose = FALSE))[["elapsed"]])
cat(median(seconds), -fit$bic)
"""


def mclust():
    """The median seconds of five searches, and the best BIC; or two Nones."""
    if not shutil.which("Rscript"):
        return None, None
    run = subprocess.run(["Rscript", "-", FAITHFUL], input=MCLUST, capture_output=True, text=True)
    return tuple(map(float, run.stdout.split())) if run.returncode == 0 else (None, None)


def _first_call(seed):
    rows, names = pd.read_csv(FAITHFUL), ("full", "tied", "diagonal", "spherical")
    models = [ppl.GaussianMixture(k, name) for name in names for k in range(1, 10)]
    return timed(lambda: ppl.select(models, rows, seed=seed))[0]


def bench_first_call(rng):
    command = [sys.executable, "-c", "import numpyro, pandas"]
    importing = statistics.median(timed(lambda: subprocess.run(command))[0] for _ in range(3))
    seconds, peak = in_new_process(_first_call, int(rng.integers(2**30)))
    yield Row(
        "select over 36 mixtures of Old Faithful, empty compile cache",
        "x the import",
        seconds / importing,
        {},
        limit=5,
        note=f"{seconds:.1f} s, {peak:.0f} MB; numpyro and pandas import in {importing:.1f} s",
    )


def bench_repeat_call(rng):
    rows, seed, found = pd.read_csv(FAITHFUL), int(rng.integers(2**30)), []
    times = race({"ours": lambda: found.append(ppl.GaussianMixture.select(rows, seed=seed))})
    seconds, bic = mclust()
    yield Row(
        "select over 126 mixtures of Old Faithful, repeat call",
        "s",
        times["ours"],
        {"mclust": seconds},
        {"mclust": 2},
        note=f"BIC {found[-1].best.bic:.2f}" + (f", and mclust's {bic:.2f}" if bic else ""),
    )
