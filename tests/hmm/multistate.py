"""Multi-state models by brute force, with SciPy's matrix exponential, and data to try them on."""

from functools import partial

import numpy as np
import pandas as pd
from scipy.linalg import expm

import ppl_models as ppl
from tests.hmm import oracle

NAN = np.nan
STATES = ["well", "ill", "dead"]
ILLNESS_DEATH = [[NAN, NAN, NAN], [NAN, NAN, NAN], [0, 0, 0]]


def generator(rates):
    rates = np.array(rates, float)
    np.fill_diagonal(rates, 0)
    return rates - np.diag(rates.sum(1))


def matrix(rates, gap):
    return expm(generator(rates) * gap).clip(0)


def watched_matrix(rates, gap, exact):
    """With no entry into an ``exact`` state during the gap, except one at its very end."""
    whole = generator(rates)
    entering = whole * np.isin(range(len(whole)), exact) * (1 - np.eye(len(whole)))
    quiet = expm((whole - entering) * gap).clip(0)
    return quiet + (quiet @ entering) * (1 - np.eye(len(whole)))


def paths(initial, matrices, log_emission):
    size = len(initial)
    return oracle.Paths(
        oracle.log(initial), oracle.log(np.reshape(matrices, (-1, size, size))), log_emission
    )


def log_possible(cells, states):
    """0 for the states that each cell of a known column allows, and minus infinity for the rest."""
    allowed = [
        [cell is None or state in (cell if isinstance(cell, list) else [cell]) for state in states]
        for cell in cells
    ]
    return oracle.log(allowed)


def visits(n_sequences, length, seed=0):
    """Visits about a year apart, with a covariate that changes and one that does not."""
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "id": np.repeat(np.arange(n_sequences), length),
            "years": rng.gamma(3, 1 / 3, (n_sequences, length)).cumsum(1).ravel(),
            "x": rng.normal(size=n_sequences * length),
            "arm": np.repeat(np.arange(n_sequences) % 2, length),
        }
    )


def with_first_visits_known(cav):
    """msm's ``obstrue``: at a first visit the state is known, and is no noisy grade."""
    is_first = cav["firstobs"] == 1
    return cav.assign(first=cav["state"].where(is_first), grade=cav["state"].mask(is_first))


def cav_models(priors):
    """msm's four models of ``cav.csv``. Every patient begins in state 1."""
    both_ways = [[NAN, NAN, 0, NAN], [NAN] * 4, [0, NAN, NAN, NAN], [0] * 4]
    confused = [[NAN, NAN, 0, 0], [NAN, NAN, NAN, 0], [0, NAN, NAN, 0], [0, 0, 0, 1]]
    fixed = {"initial": [1, 0, 0, 0], "rate": both_ways}
    model = partial(ppl.HMM, [1, 2, 3, 4], sequence="patient", time="years", priors=priors)
    observed = partial(model, {}, known="state", fixed=fixed)
    return {
        "cav_panel": observed(),
        "cav_death": observed(exact=4),
        "cav_death_sex": observed(exact=4, transition="sex"),
        "cav_misclassified": model(
            {"grade": "categorical"},
            known="first",
            exact=4,
            fixed=fixed | {"rate": np.triu(both_ways), "grade_probs": confused},
        ),
    }
