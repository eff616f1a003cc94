"""Planted emissions. Each takes ``(rng, factors, states[row], n_states, frame)``.

It returns the emission, its true arguments and the observations. Neighbouring states are about
``factors.distance`` sds apart, in random order.
"""

import numpy as np
from scipy.special import expit, softmax

import ppl_models as ppl
from ppl_models.regression.formulas import Design
from tests.benchmarks.trust.factors import damaged
from tests.benchmarks.trust.mixtures import draw_gaussians, gaussians


def _places(rng, factors, count):
    return factors.distance * rng.permutation(count) + rng.uniform(0, 0.3, count)


def _column(y, rng, factors, sd=None, **options):
    return damaged(y[:, None], rng, factors, sd, **options)


def normal(rng, factors, states, count, frame):
    unit = 10 ** rng.uniform(-2, 3)
    loc = unit * (_places(rng, factors, count) + rng.normal(0, 10))
    scale = unit * rng.uniform(0.7, 1.3, count)
    y = _column(rng.normal(loc[states], scale[states]), rng, factors, scale.min())
    return "normal", {"loc": loc, "scale": scale}, y


def student_t(rng, factors, states, count, frame):
    loc, scale = _places(rng, factors, count), rng.uniform(0.6, 1, count)
    df = rng.uniform(3, 12, count)
    y = loc[states] + scale[states] * rng.standard_t(df[states])
    return (
        "student_t",
        {"loc": loc, "scale": scale, "df": df},
        _column(y, rng, factors, scale.min()),
    )


def log_normal(rng, factors, states, count, frame):
    loc, scale = 0.3 * _places(rng, factors, count), rng.uniform(0.2, 0.4, count)
    y, sd = rng.lognormal(loc[states], scale[states]), (np.exp(loc) * scale).min()
    return "log_normal", {"loc": loc, "scale": scale}, _column(y, rng, factors, sd, positive=True)


def gamma(rng, factors, states, count, frame):
    shape = rng.uniform(4, 10, count)
    rate = shape / np.exp(0.4 * _places(rng, factors, count))
    y, sd = rng.gamma(shape[states], 1 / rate[states]), (np.sqrt(shape) / rate).min()
    y = _column(y, rng, factors, sd, positive=True)
    return "gamma", {"concentration": shape, "rate": rate}, y


def exponential(rng, factors, states, count, frame):
    rate = np.exp(-_places(rng, factors, count))
    y = _column(rng.exponential(1 / rate[states]), rng, factors, positive=True)
    return "exponential", {"rate": rate}, y


def beta(rng, factors, states, count, frame):
    places, total = _places(rng, factors, count), rng.uniform(15, 30, count)
    a = total * expit(0.45 * (places - places.mean()))
    y = _column(rng.beta(a[states], (total - a)[states]), rng, factors)
    return "beta", {"concentration1": a, "concentration0": total - a}, y


def von_mises(rng, factors, states, count, frame):
    loc = (2 * np.pi * (rng.permutation(count) / count + rng.random())) % (2 * np.pi) - np.pi
    concentration = (0.5 + (factors.distance * count / 6) ** 2) * rng.uniform(0.8, 1.3, count)
    y = _column(rng.vonmises(loc[states], concentration[states]), rng, factors)
    return "von_mises", {"loc": loc, "concentration": concentration}, y


def poisson(rng, factors, states, count, frame):
    rate = (1 + _places(rng, factors, count) / 2) ** 2
    y = _column(rng.poisson(rate[states]), rng, factors, positive=True)
    return "poisson", {"rate": rate}, y


def negative_binomial(rng, factors, states, count, frame):
    mean, shape = 4 * np.exp(0.55 * _places(rng, factors, count)), rng.uniform(3, 8, count)
    y = rng.negative_binomial(shape[states], (shape / (shape + mean))[states])
    y = _column(y, rng, factors, positive=True)
    return "negative_binomial", {"mean": mean, "concentration": shape}, y


def binomial(rng, factors, states, count, frame):
    places = _places(rng, factors, count)
    probs = expit(0.45 * (places - places.mean()))
    y = _column(rng.binomial(20, probs[states]), rng, factors)
    return ppl.Emission("binomial", total_count=20), {"probs": probs}, y


def bernoulli(rng, factors, states, count, frame):
    probs = expit(0.7 * factors.distance * rng.permutation(np.linspace(-0.6, 0.6, count)))
    y = _column(rng.random(len(states)) < probs[states], rng, factors)
    return "bernoulli", {"probs": probs}, y


def _favouring(rng, count, size, strength):
    """Rows of probabilities, in which each state favours outcomes of its own."""
    own = np.arange(size) % count == rng.permutation(count)[:, None]
    return softmax(strength * own + rng.normal(0, 0.2, own.shape), 1)


def categorical(rng, factors, states, count, frame):
    probs = _favouring(rng, count, 2 * count, 1.4 * np.sqrt(factors.distance))
    # An outlier among categories would be a new category.
    y = _column(rng.multinomial(1, probs[states]).argmax(1), rng, factors._replace(outliers="none"))
    return "categorical", {"probs": probs}, y


def multinomial(rng, factors, states, count, frame):
    probs = _favouring(rng, count, 3, 0.35 * factors.distance)
    return "multinomial", {"probs": probs}, rng.multinomial(15, probs[states])


def multivariate_normal(rng, factors, states, count, frame):
    loc, matrices = gaussians(rng, factors, count, 3, "full")
    y = draw_gaussians(rng, factors, loc, matrices, states)
    return "multivariate_normal", {"loc": loc, "covariance_matrix": matrices}, y


def regression(rng, factors, states, count, frame):
    coef = np.column_stack([_places(rng, factors, count), rng.normal(0, 1, count)])
    scale = rng.uniform(0.7, 1.3, count)
    y = rng.normal(coef[states, 0] + coef[states, 1] * frame["x"], scale[states])
    y = _column(y, rng, factors, scale.min())
    return ppl.Emission("normal", loc="x"), {"loc_coef": coef, "scale": scale}, y


def poisson_regression(rng, factors, states, count, frame):
    intercepts = 2 * np.log(1.5 + _places(rng, factors, count) / 2)
    coef = np.column_stack([intercepts, rng.normal(0, 0.25, count)])
    y = rng.poisson(np.exp(coef[states, 0] + coef[states, 1] * frame["x"]))
    y = _column(y, rng, factors, positive=True)
    return ppl.Emission("poisson", rate="x"), {"rate_coef": coef}, y


def autoregression(rng, factors, states, count, frame):
    coef = np.column_stack([_places(rng, factors, count), rng.uniform(-0.3, 0.7, count)])
    scale = rng.uniform(0.7, 1.3, count)
    y = rng.normal(coef[states, 0], scale[states])
    for row in np.flatnonzero(frame["t"]):
        y[row] += coef[states[row], 1] * y[row - 1]
    y = _column(y, rng, factors, scale.min())
    return ppl.Emission("normal", loc="lag(y0)"), {"loc_coef": coef, "scale": scale}, y


def random_intercepts(rng, factors, states, count, frame):
    loc, scale = _places(rng, factors, count), rng.uniform(0.7, 1.3, count)
    sd, subjects = rng.uniform(0.4, 1, count), frame["id"].to_numpy()
    z = rng.normal(size=(subjects.max() + 1, count))
    y = _column(rng.normal((loc + sd * z)[subjects, states], scale[states]), rng, factors)
    truth = {"loc_coef": loc[:, None], "loc_sd": sd, "loc_z": z, "scale": scale}
    return ppl.Emission("normal", loc="(1 | id)"), truth, y


def random_slopes(rng, factors, states, count, frame):
    """Subjects' intercepts are at the mean of x, and are correlated with their slopes."""
    coef = np.column_stack([_places(rng, factors, count), rng.normal(0, 0.5, count)])
    sd, slope_sd, corr = (
        rng.uniform(*ends, count) for ends in ((0.3, 0.7), (0.2, 0.5), (-0.5, 0.5))
    )
    subjects, x, scale = frame["id"].to_numpy(), frame["x"], rng.uniform(0.7, 1.3, count)
    z, slope_z = rng.normal(size=(2, subjects.max() + 1, count))
    slopes = slope_sd * (corr * z + np.sqrt(1 - corr**2) * slope_z)
    own = (sd * z)[subjects, states] + slopes[subjects, states] * (x - x.mean())
    y = _column(
        rng.normal(coef[states, 0] + coef[states, 1] * x + own, scale[states]), rng, factors
    )
    truth = {"loc_coef": coef, "loc_sd": sd, "loc_z": z, "scale": scale}
    by_slope = {"loc_slope_sd": slope_sd, "loc_slope_z": slope_z, "loc_corr": corr}
    truth |= {name: value[..., None] for name, value in by_slope.items()}
    return ppl.Emission("normal", loc="(x | id)"), truth, y


def random_curves(rng, formula, rows, sd):
    """The basis as a function of a frame, and coefficients ``[..., function]`` with these sds."""
    design = Design.learn(formula, rows)
    weights = sd[..., None] * rng.normal(size=(*sd.shape, design.is_basis.sum()))
    return lambda frame: (design.matrix(frame) * design.scale)[:, design.is_basis], weights


def smooth(rng, factors, states, count, frame):
    line = np.column_stack([_places(rng, factors, count), rng.normal(0, 0.5, count)])
    sd, scale = rng.uniform(0.1, 0.8, count), rng.uniform(0.7, 1.3, count)
    basis, weights = random_curves(rng, "s(x)", frame, sd)
    loc = line[states, 0] + line[states, 1] * frame["x"] + (basis(frame) * weights[states]).sum(1)
    y = _column(rng.normal(loc, scale[states]), rng, factors, scale.min())
    truth = {"loc_coef": np.hstack([line, weights]), "loc_smooth_sd": sd[:, None], "scale": scale}
    return ppl.Emission("normal", loc="s(x)"), truth, y
