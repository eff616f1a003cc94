"""Planted emissions that use the options of `Emission`, and the rarer families. See `channels`."""

import numpy as np
from scipy.special import expit

import ppl_models as ppl
from tests.benchmarks.trust.channels import _column, _places, von_mises
from tests.benchmarks.trust.factors import damaged
from tests.benchmarks.trust.mixtures import gaussians


def shared_regression(rng, factors, states, count, frame):
    coef = np.column_stack([_places(rng, factors, count), np.full(count, rng.normal())])
    scale = np.full(count, rng.uniform(0.7, 1.3))
    y = rng.normal(coef[states, 0] + coef[states, 1] * frame["x"], scale[states])
    emission = ppl.Emission("normal", loc="x", shared=["scale", "x"])
    return emission, {"loc_coef": coef, "scale": scale}, _column(y, rng, factors, scale[0])


def _with_zeros(y, rng, states, count):
    gate = rng.uniform(0.03, 0.4, count)
    return gate, np.where(rng.random(y.shape) < gate[states, None], 0 * y, y)


def steps(rng, factors, states, count, frame):
    mean = np.exp(0.6 * _places(rng, factors, count))
    sd = mean * rng.uniform(0.4, 0.8, count)
    y = rng.gamma((mean / sd)[states] ** 2, (sd**2 / mean)[states])
    gate, y = _with_zeros(_column(y, rng, factors, sd.min(), positive=True), rng, states, count)
    truth = {"mean_coef": np.log(mean)[:, None], "sd": sd, "gate": gate}
    return ppl.Emission("gamma", mean="1", zero_inflated=True), truth, y


def zero_inflated_poisson(rng, factors, states, count, frame):
    rate = (1.5 + _places(rng, factors, count) / 2) ** 2
    y = _column(rng.poisson(rate[states]), rng, factors, positive=True)
    gate, y = _with_zeros(y, rng, states, count)
    return ppl.Emission("poisson", zero_inflated=True), {"rate": rate, "gate": gate}, y


def components(rng, factors, states, count, frame):
    loc = np.sort(_places(rng, factors, 2 * count).reshape(count, 2))
    scale, weights = rng.uniform(0.6, 1, loc.shape), rng.dirichlet([10, 10], count)
    member = states, (rng.random(len(states)) < weights[states, 1]).astype(int)
    y = _column(rng.normal(loc[member], scale[member]), rng, factors, scale.min())
    truth = {"loc": loc, "scale": scale, "weights": weights}
    return ppl.Emission("normal", components=2), truth, y


def weibull(rng, factors, states, count, frame):
    scale, shape = np.exp(0.4 * _places(rng, factors, count)), rng.uniform(2, 4, count)
    y = _column(scale[states] * rng.weibull(shape[states]), rng, factors, positive=True)
    return "weibull", {"scale": scale, "concentration": shape}, y


def wrapped_cauchy(rng, factors, states, count, frame):
    loc = von_mises(rng, factors, states, count, frame)[1]["loc"]
    length = np.tanh(factors.distance / 4 * rng.uniform(0.7, 1, count))
    y = np.angle(
        np.exp(1j * (loc[states] + np.log(length[states]) * rng.standard_cauchy(len(states))))
    )
    return "wrapped_cauchy", {"loc": loc, "concentration": length}, _column(y, rng, factors)


def beta_binomial(rng, factors, states, count, frame):
    places, total = _places(rng, factors, count), rng.uniform(5, 15, count)
    a = total * expit(0.6 * (places - places.mean()))
    y = _column(rng.binomial(20, rng.beta(a[states], (total - a)[states])), rng, factors)
    truth = {"concentration1": a, "concentration0": total - a}
    return ppl.Emission("beta_binomial", total_count=20), truth, y


def ordered_logistic(rng, factors, states, count, frame):
    places, cutpoints = _places(rng, factors, count), np.cumsum(rng.uniform(1, 2, 4))
    truth = {"predictor": 0.8 * (places - places.mean()), "cutpoints": cutpoints - cutpoints.mean()}
    y = np.digitize(rng.logistic(truth["predictor"][states]), truth["cutpoints"])
    return "ordered_logistic", truth, _column(y, rng, factors)


def multivariate_student_t(rng, factors, states, count, frame):
    (loc, matrices), df = gaussians(rng, factors, count, 3, "full"), rng.uniform(3, 12, count)
    noise = (np.linalg.cholesky(matrices)[states] @ rng.normal(size=(len(states), 3, 1)))[..., 0]
    y = loc[states] + noise * np.sqrt(df[states] / rng.chisquare(df[states]))[:, None]
    truth = {"loc": loc, "scale_matrix": matrices, "df": df}
    return "multivariate_student_t", truth, damaged(y, rng, factors)
