"""Semi-Markov stays beside R's mhsmm, and the streaming filter."""

import shutil
import subprocess
import tempfile
import warnings
from pathlib import Path

import numpy as np

import ppl_models as ppl
from tests.benchmarks.measure import Row, race, vary
from tests.benchmarks.trust.memories import stays

warnings.simplefilter("ignore", ppl.FitWarning)

RATES, LOC = np.array([9.0, 19, 29]), np.array([0.0, 2, 4])
START = {
    "initial": np.full(3, 1 / 3),
    "transition": (1 - np.eye(3)) / 2,
    "dwell_rate": np.full(3, 15.0),
    "y_loc": LOC + 0.5,
    "y_scale": np.full(3, 1.5),
}
MHSMM = """
suppressMessages(library(mhsmm))
rows <- read.csv(commandArgs(TRUE)[1])
data <- structure(list(x = rows$y, N = as.vector(table(rows$id))), class = "hsmm.data")
normals <- list(mu = c(0.5, 2.5, 4.5), sigma = rep(2.25, 3))
start <- hsmmspec(rep(1 / 3, 3), (1 - diag(3)) / 2, normals,
                  list(lambda = rep(15, 3), shift = rep(1, 3), type = "poisson"), dnorm.hsmm)
seconds <- system.time(fit <- hsmmfit(data, start, mstep = mstep.norm, M = 100, maxit = 10))
cat(seconds[["elapsed"]] / length(fit$loglik))
"""


def mhsmm_iteration(y):
    """Seconds, with stays capped at 100 rows, which is the least that keeps it accurate here."""
    if not shutil.which("Rscript"):
        return None
    with tempfile.TemporaryDirectory() as folder:
        rows = np.c_[np.arange(y.size) // y.shape[1], y.ravel()]
        np.savetxt(f"{folder}/y.csv", rows, delimiter=",", header="id,y", comments="")
        Path(folder, "fit.R").write_text(MHSMM, encoding="utf-8")
        command = ["Rscript", f"{folder}/fit.R", f"{folder}/y.csv"]
        run = subprocess.run(command, capture_output=True, text=True)
    return float(run.stdout.split()[-1]) if run.returncode == 0 else None


def bench_em_iteration(rng):
    model, n_iter = ppl.HMM(3, "normal", dwell="poisson", priors="flat"), 10
    for n_sequences, length in ((1, 52_000), (100, 520), (1000, 520)):
        chain, length = (START["initial"], START["transition"]), vary(rng, length)
        paths = [
            stays(rng, length, *chain, lambda k: rng.poisson(RATES[k])) for _ in range(n_sequences)
        ]
        y = rng.normal(LOC[paths])
        seconds = race({"ours": lambda: model.fit(y, init=START, max_iter=n_iter, tol=0)}, 3)[
            "ours"
        ]
        theirs = mhsmm_iteration(y)
        yield Row(
            f"Semi-Markov EM iteration, {n_sequences:,} x {length:,}, 3 states",
            "ms",
            1000 * seconds / n_iter,
            {"mhsmm": theirs and 1000 * theirs},
            {"mhsmm": 5},
        )


def bench_filter(rng):
    """A row's cost must not grow with the rows before it."""
    known = {name: value for name, value in START.items() if name != "dwell_rate"}
    fit = ppl.HMM(3, "normal").with_params(**known)
    for n_earlier in (100, 100_000):
        stream = fit.filter(rng.normal(2, 2, n_earlier))
        seconds = race({"ours": lambda: stream.update(1.0)}, 50)["ours"]
        yield Row(f"Filter, one row after {n_earlier:,}", "ms", 1000 * seconds, {})
