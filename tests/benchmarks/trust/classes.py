"""Planted mixtures of any emissions."""

import numpy as np
import pandas as pd
from scipy.special import softmax

import ppl_models as ppl
from tests.benchmarks.trust.factors import Planted


def mixture(count, *channels, membership=False, group_size=1):
    """With ``membership`` the covariate ``u`` predicts the component, which a group shares."""

    def plant(rng, factors):
        ids = np.arange(factors.n_rows) // group_size
        u, shares = rng.normal(size=ids[-1] + 1), factors.shares(rng, count)
        coef = np.array([np.log(shares), membership * rng.normal(0, 0.7, count)])
        coef -= coef.mean(1, keepdims=True)
        labels = rng.multinomial(1, softmax(coef[0] + u[:, None] * coef[1], 1)).argmax(1)[ids]
        frame = pd.DataFrame({"id": ids, "u": u[ids], "x": rng.normal(size=len(ids))})
        emissions, truth = {}, {"membership_coef": coef} if membership else {"weights": shares}
        for number, channel in enumerate(channels):
            emission, arguments, y = channel(rng, factors, labels, count, frame)
            names = [f"y{number}{letter}" for letter in ("abc" if y.shape[1] > 1 else [""])]
            frame[names] = y
            emissions[tuple(names) if len(names) > 1 else names[0]] = emission
            truth |= {"_".join([*names, name]): value for name, value in arguments.items()}
        group = "id" if group_size > 1 else None
        return Planted(
            ppl.Mixture(count, emissions, "u" if membership else None, group), frame, truth
        )

    return plant
