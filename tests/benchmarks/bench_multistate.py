"""Continuous time on the heart transplant data, against R's msm."""

import shutil
import statistics
import subprocess
import tempfile
from pathlib import Path

import pandas as pd

from tests.benchmarks.measure import Row, in_new_process, timed
from tests.conftest import SHARED
from tests.hmm.multistate import cav_models, with_first_visits_known

# The starting values are those of msm's manual. Standard errors are left out, as ours come later.
MSM = """
library(msm)
arguments <- commandArgs(TRUE)
cav <- read.csv(arguments[1])
both <- rbind(c(0, .25, 0, .25), c(.166, 0, .166, .166), c(0, .25, 0, .25), 0)
forward <- rbind(c(0, .148, 0, .0171), c(0, 0, .202, .081), c(0, 0, 0, .126), 0)
confused <- rbind(c(0, .1, 0, 0), c(.1, 0, .1, 0), c(0, .1, 0, 0), 0)
fit <- switch(arguments[2],
  cav_panel = function() msm(state ~ years, patient, cav, both, hessian = FALSE),
  cav_death = function() msm(state ~ years, patient, cav, both, deathexact = 4, hessian = FALSE),
  cav_death_sex = function() msm(state ~ years, patient, cav, both, deathexact = 4,
    covariates = ~ sex, hessian = FALSE),
  cav_misclassified = function() msm(state ~ years, patient, cav, forward, ematrix = confused,
    deathexact = 4, obstrue = firstobs, hessian = FALSE))
seconds <- sapply(1:3, function(i) system.time(result <<- suppressWarnings(fit()))[["elapsed"]])
cat(median(seconds), format(result$minus2loglik, digits = 10))
"""


def msm(name):
    """The median seconds of three fits, and minus twice the log-likelihood; or two Nones."""
    if not shutil.which("Rscript"):
        return None, None
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "fit.R")).write_text(MSM, encoding="utf-8")
        arguments = ["Rscript", script, SHARED / "data" / "cav.csv", name]
        run = subprocess.run(arguments, capture_output=True, text=True)
    return tuple(map(float, run.stdout.split())) if run.returncode == 0 else (None, None)


def _fit(name, seed):
    cav, model = (
        with_first_visits_known(pd.read_csv(SHARED / "data" / "cav.csv")),
        cav_models("flat")[name],
    )
    return timed(lambda: model.fit(cav, n_starts=1, seed=seed))


def _first_call(name):
    return _fit(name, 0)[0]


def bench_cav(rng):
    if not SHARED.is_dir():
        return
    for name in cav_models("flat"):
        seconds, fits = zip(
            *(_fit(name, int(seed)) for seed in rng.integers(1000, size=8)), strict=True
        )
        (theirs, deviance), (first, peak) = msm(name), in_new_process(_first_call, name)
        note = f"first call {first:.1f} s, {peak:.0f} MB; -2 log-likelihood "
        note += f"{max(-2 * fit.log_likelihood for fit in fits):.3f}"
        yield Row(
            f"Continuous time, one start: {name.replace('_', ', ')}",
            "s",
            statistics.median(seconds[1:]),
            {"msm": theirs},
            {"msm": 10},
            note=note + (f", msm's {deviance:.3f}" if deviance else ""),
        )
