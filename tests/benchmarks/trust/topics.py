"""Planted topic models. Separation is the documents' length, and a row is a document."""

import numpy as np
import pandas as pd

import ppl_models as ppl
from tests.benchmarks.trust.factors import Planted

LENGTHS = {"close": 20, "medium": 60, "wide": 200}


def topic_model(count, family=None, *, prevalence=False):
    def plant(rng, factors):
        size, options = min(factors.n_rows, 700), {"prevalence": "x"} if prevalence else {}
        model = (
            ppl.SupervisedLDA(count, family=family, **options)
            if family
            else ppl.LDA(count, **options)
        )
        alpha = 0.3 * count * factors.shares(rng, count)
        truth = {"topics": rng.dirichlet(np.full(100, 0.2), count), "beta": np.array(0.2)}
        slopes = np.column_stack([np.log(alpha), rng.normal(0, 0.4, count)])
        truth |= {"prevalence_coef": slopes} if prevalence else {"alpha": alpha}
        if family:
            truth["coef"] = rng.normal(0, 2 if family == "bernoulli" else 1, (count, 1))
            truth |= {"sigma": np.array([0.4])} if family == "normal" else {}
        data = model.with_params(**truth).simulate(
            rng.poisson(LENGTHS[factors.separation], size),
            covariates=pd.DataFrame({"x": rng.normal(size=size)}) if prevalence else None,
            seed=int(rng.integers(2**31)),
        )
        if family and factors.missing != "none":
            data = data._replace(y=data.y.mask(rng.random(data.y.shape) < 0.1))
        return Planted(model, data, truth)

    return plant
