"""Latent classes and mixtures of regressions, through the public calls."""

import importlib.util
import shutil
import subprocess
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import ppl_models as ppl
from tests.benchmarks.measure import Row, in_new_process, race, timed, vary

N_ITER = 30
_FLEXMIX = """
suppressMessages(library(flexmix))
data <- read.csv(commandArgs(TRUE)[1])
run <- function() flexmix(y ~ x1 + x2 + x3 + x4 + x5, data, k = 3,
                          control = list(iter.max = 30, tolerance = 0, minprior = 0))
set.seed(0)
times <- sapply(1:3, function(i) system.time(fit <<- run())[["elapsed"]])
cat(median(times), fit@logLik)
"""


def _ours(model, data):
    with warnings.catch_warnings(action="ignore"):
        return model.fit(data, n_starts=1, max_iter=N_ITER, tol=0, progress=False).log_likelihood


def _first_call(model, data):
    return timed(lambda: _ours(model, data))[0]


def answers(rng, n_rows, n_items=20, n_classes=5, n_levels=3):
    """Codes from 1, made without JAX so that a first call is one."""
    classes = rng.integers(n_classes, size=n_rows)
    below = rng.dirichlet(np.ones(n_levels), (n_items, n_classes)).cumsum(-1)[..., :-1]
    codes = [1 + (rng.random((n_rows, 1)) > own[classes]).sum(1) for own in below]
    return pd.DataFrame(dict(enumerate(codes))).add_prefix("q")


def _polca(data):
    if importlib.util.find_spec("pypolca") is None:
        return None
    import polars
    import pypolca

    frame, formula = polars.from_pandas(data), f"cbind({', '.join(data)}) ~ 1"
    return lambda: pypolca.fit(formula, frame, 5, N_ITER, tol=-1e9, seed=0, calc_se=False).loglik


def _stepmix(data):
    if importlib.util.find_spec("stepmix") is None:
        return None
    from stepmix import StepMix

    codes = data.to_numpy() - 1
    options = {"max_iter": N_ITER, "abs_tol": 0.0, "random_state": 0, "progress_bar": 0}

    def call():
        with warnings.catch_warnings(action="ignore"):
            return StepMix(5, measurement="categorical", **options).fit(codes)

    return call


def bench_latent_classes(rng):
    data = answers(rng, vary(rng, 50_000))
    model = ppl.Mixture(5, dict.fromkeys(data, "categorical"), priors="flat")
    peers = {"polca": _polca(data), "StepMix": _stepmix(data)}
    times = race({"ours": lambda: _ours(model, data)} | peers, 3)
    first, peak = in_new_process(_first_call, model, data)
    theirs = f", polca's {peers['polca']():.1f}" if peers["polca"] else ""
    yield Row(
        f"Latent classes, {len(data):,} x 20 items, 5 classes, {N_ITER} iterations",
        "s",
        times.pop("ours"),
        times,
        {"fastest": 8},
        note=f"first call {first:.1f} s, {peak:.0f} MB; "
        f"log-likelihood {_ours(model, data):.1f}{theirs}",
    )


def lines(rng, n_rows):
    x, own = rng.standard_normal((n_rows, 5)), rng.integers(3, size=n_rows)
    y = own + (x * rng.standard_normal((3, 5))[own]).sum(1) + rng.normal(0, 0.7, n_rows)
    return pd.DataFrame(x, columns=[f"x{j + 1}" for j in range(5)]).assign(y=y)


def _flexmix(data):
    """The median seconds of a fit and its log-likelihood. Needs Rscript with flexmix."""
    if not shutil.which("Rscript"):
        return None, None
    with tempfile.TemporaryDirectory() as folder:
        script, table = Path(folder, "fit.R"), Path(folder, "data.csv")
        script.write_text(_FLEXMIX, encoding="utf-8")
        data.to_csv(table, index=False)
        run = subprocess.run(["Rscript", script, table], capture_output=True, text=True)
    return (None, None) if run.returncode else map(float, run.stdout.split())


def bench_regressions(rng):
    data = lines(rng, vary(rng, 100_000))
    emission = ppl.Emission("normal", loc="x1 + x2 + x3 + x4 + x5")
    model = ppl.Mixture(3, {"y": emission}, priors="flat")
    seconds, theirs = _flexmix(data)
    first, peak = in_new_process(_first_call, model, data)
    yield Row(
        f"Mixture of 3 regressions, {len(data):,} x 5, {N_ITER} iterations",
        "s",
        race({"ours": lambda: _ours(model, data)})["ours"],
        {"flexmix": seconds},
        {"flexmix": 20},
        note=f"first call {first:.1f} s, {peak:.0f} MB; log-likelihood {_ours(model, data):.1f}"
        + (f", flexmix's {theirs:.1f}" if theirs else ""),
    )
