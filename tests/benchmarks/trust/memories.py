"""Planted chains that remember: semi-Markov stays, and Hamilton's autoregression."""

import numpy as np
import pandas as pd

import ppl_models as ppl
from tests.benchmarks.trust import channels
from tests.benchmarks.trust.factors import SIZES, Planted


def stays(rng, length, initial, moves, draw_count):
    """One sequence's states."""
    path, state = [], rng.choice(len(initial), p=initial)
    while len(path) < length:
        path += [state] * (1 + draw_count(state))
        state = rng.choice(len(initial), p=moves[state])
    return path[:length]


def semi_markov(count, dwell):
    def plant(rng, factors):
        ids, steps = np.divmod(np.arange(factors.n_rows), SIZES[factors.size][1])
        frame, initial = pd.DataFrame({"id": ids, "t": steps}), rng.dirichlet([10] * count)
        moves = rng.dirichlet([10] * count, count) * (1 - np.eye(count))
        moves /= moves.sum(1, keepdims=True)
        mean, size = (
            count * factors.shares(rng, count) * rng.uniform(4, 10),
            rng.uniform(2, 8, count),
        )
        own = {"dwell_mean": mean, "dwell_concentration": size}
        own = {"dwell_rate": mean} if dwell == "poisson" else own

        def draw_count(k):
            if dwell == "poisson":
                return rng.poisson(mean[k])
            return rng.negative_binomial(size[k], size[k] / (size[k] + mean[k]))

        states = np.concatenate(
            [stays(rng, n, initial, moves, draw_count) for n in np.bincount(ids)]
        )
        emission, arguments, y = channels.normal(rng, factors, states, count, frame)
        truth = {f"y0_{name}": value for name, value in arguments.items()} | own
        truth |= {"initial": initial, "transition": moves}
        model = ppl.HMM(count, {"y0": emission}, dwell=dwell, sequence="id", order="t")
        return Planted(model, frame.assign(y0=y[:, 0]), truth, tuple(truth))

    return plant


def hamilton(rng, factors, states, count, frame):
    """A channel whose deviations from its states' means follow one autoregression."""
    loc, scale = channels._places(rng, factors, count), rng.uniform(0.7, 1.3, count)
    ar, deviations = rng.uniform([-0.3, -0.3], [0.7, 0.2]), rng.normal(0, scale[states])
    for row in np.flatnonzero(frame["t"] >= len(ar)):
        deviations[row] += ar @ deviations[[row - 1, row - 2]]
    y = channels._column(loc[states] + deviations, rng, factors, scale.min())
    truth = {"loc": loc, "scale": scale, "ar": np.tile(ar, (count, 1))}
    return ppl.Emission("normal", ar=2, shared=["ar"]), truth, y
