"""Two states with planted curves, simulated without the library."""

import numpy as np
import pandas as pd
from scipy.special import expit

import ppl_models as ppl

MODEL = ppl.HMM(2, {"y": ppl.Emission("normal", loc="s(x)")}, transition="s(hour, period=24)")


def means(x):
    """A wave in state 0, and a straight line in state 1."""
    return np.array([np.sin(x), 4 + 0.2 * x])


def leaving(hour):
    """The chance of leaving: a daily cycle for state 0, and constant for state 1."""
    return expit(-1.5 + np.outer([1.2, 0], np.sin(2 * np.pi * hour / 24)))


def curves(seed, n_rows=1500):
    rng = np.random.default_rng(seed)
    x, hour, state = rng.uniform(0, 10, n_rows), np.arange(n_rows) % 24, np.zeros(n_rows, int)
    leaves = rng.random(n_rows) < leaving(hour)
    for t in range(n_rows - 1):
        state[t + 1] = state[t] ^ leaves[state[t], t]
    y = rng.normal(means(x)[state, np.arange(n_rows)], 0.6)
    return pd.DataFrame({"x": x, "hour": hour, "y": y})


def slopes(seed, n_subjects=30, n_rows=20, gap=0.0):
    """Each subject has its own line. With a ``gap``, a second state lies so far above it."""
    rng, size = np.random.default_rng(seed), n_subjects * n_rows
    subject, x = np.arange(size) // n_rows, rng.normal(3, 1, size)
    state = np.cumsum(rng.random(size) < 0.2) % 2 * (gap > 0)
    effects = rng.multivariate_normal([0, 0], [[1, 0.25], [0.25, 0.25]], (n_subjects, 2))
    own = effects[subject, state]
    y = rng.normal(1 + gap * state + 0.5 * x + own[:, 0] + own[:, 1] * (x - 3), 0.7)
    return pd.DataFrame({"id": subject, "x": x, "y": y})
