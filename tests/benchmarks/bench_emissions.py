"""Emissions with formulas, beside statsmodels."""

import numpy as np
import pandas as pd

import ppl_models as ppl
from tests.benchmarks.hmm_peers import installed
from tests.benchmarks.measure import Row, in_new_process, race, timed, vary

SWITCHING = ppl.HMM(2, ppl.Emission("normal", loc="x", shared=["scale"]), initial="stationary")


def _first_fit(frame):
    return timed(lambda: SWITCHING.fit(frame))[0]


def bench_switching_regression(rng):
    """Our default search of many starts, and statsmodels' default fit from one."""
    size = vary(rng, 20_000)
    state, x = np.cumsum(rng.random(size) < 0.05) % 2, rng.normal(size=size)
    frame = pd.DataFrame({"x": x, "y": rng.normal(2 * state + (1 - 1.5 * state) * x)})

    def theirs():
        from statsmodels.tsa.regime_switching.markov_regression import MarkovRegression

        return MarkovRegression(frame["y"], 2, exog=frame[["x"]]).fit(disp=0).llf

    calls = {
        "ours": lambda: SWITCHING.fit(frame).log_likelihood,
        "statsmodels": theirs if installed("statsmodels") else None,
    }
    times, (first, peak) = race(calls), in_new_process(_first_fit, frame)
    reached = ", ".join(f"{name} {call():.2f}" for name, call in calls.items() if call)
    yield Row(
        f"Switching regression, {size:,} rows, default fit",
        "s",
        times.pop("ours"),
        times,
        {"fastest": 10},
        note=f"log-likelihoods: {reached}; first call {first:.1f} s, {peak:.0f} MB",
    )
