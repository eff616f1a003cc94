"""Planted models in continuous time: hidden states at irregular times, and illness and death."""

import numpy as np
import pandas as pd
from scipy.linalg import expm

import ppl_models as ppl
from tests.benchmarks.trust import hmms
from tests.benchmarks.trust.factors import Planted


def irregular(rng, factors, count, frame):
    """A chain for `hmms.hmm`, whose rows are an exponential time apart, in an arbitrary unit."""
    chain, unit = hmms.plain(rng, factors, count, frame), 10 ** rng.uniform(-2, 4)
    gaps, rates = unit * rng.exponential(size=len(frame)), (chain.moves - np.eye(count)) / unit
    frame["time"] = np.cumsum(gaps) - gaps

    def model(emissions, sequence, order):
        return ppl.HMM(count, emissions, sequence=sequence, time="time")

    truth = {"initial": chain.initial, "rate": rates}
    return hmms.Chain(model, chain.initial, expm(rates * gaps[:, None, None]), truth)


def _patient(rng, rates, visits):
    """The state at each visit, from a well start, until a death at its own time."""
    state, now, visits = 0, 0.0, list(visits)
    while visits and state < 2:
        with np.errstate(divide="ignore"):
            waits = rng.exponential(size=3) / rates[state]
        now += waits.min()
        while visits and visits[0] < now:
            yield visits.pop(0), state
        state = waits.argmin()
    if visits:
        yield now, state


def illness_death(rng, factors):
    """Observed states with recovery, exact deaths, a treatment, and perhaps censored visits."""
    allowed, n_patients = np.array([[0, 1, 1], [1, 0, 1], [0, 0, 0]]), factors.n_rows // 6
    coef = np.stack([np.log(rng.uniform(0.08, 0.4, (3, 3))), rng.normal(0, 0.5, (3, 3))], 1)
    coef[:, 0, 2] -= 0.7
    coef *= allowed[:, None]
    rows = [
        (i, i % 2, *row)
        for i, times in enumerate(rng.gamma(3, 1 / 3, (n_patients, 8)).cumsum(1))
        for row in _patient(
            rng, allowed * np.exp(coef[:, 0] + i % 2 * coef[:, 1]), times - times[0]
        )
    ]
    frame = pd.DataFrame(rows, columns=["id", "arm", "years", "seen"])
    is_vague = (rng.random(len(frame)) < 0.1) & (frame["seen"] < 2) & (factors.missing != "none")
    frame["seen"] = frame["seen"].astype(object).mask(is_vague, "0|1")
    fixed = {"initial": [1, 0, 0], "rate": np.where(allowed, np.nan, 0)}
    model = ppl.HMM(
        3, {}, known="seen", exact=2, transition="arm", sequence="id", time="years", fixed=fixed
    )
    return Planted(model, frame, {"rate_coef": coef})
