"""Fits with random slopes."""

import functools

import numpy as np
import pytest
from scipy import optimize, stats

import ppl_models as ppl
from tests.regression import planted

pytestmark = pytest.mark.slow
ci = pytest.mark.ci


def model_of(formula, n_states=1, **options):
    return ppl.HMM(n_states, {"y": ppl.Emission("normal", loc=formula)}, sequence="id", **options)


@functools.cache
def mixed_model():
    return model_of("(x | id)", priors="flat").fit(planted.slopes(0))


def covariance_of(fit):
    """That of a subject's intercept at the mean of x, and its slope."""
    sd, slope_sd, corr = (fit.values[f"y_loc_{name}"].item() for name in ("sd", "slope_sd", "corr"))
    return np.outer([sd, slope_sd], [sd, slope_sd]) * [[1, corr], [corr, 1]]


def exact(data, center, coef, covariance, scale):
    """A linear mixed model's log-likelihood, and each subject's likeliest effects."""
    total, effects = 0.0, []
    for _, own in data.groupby("id"):
        terms = np.vander(own["x"] - center, 2, increasing=True)
        residuals = own["y"] - coef[0] - coef[1] * own["x"]
        spread = terms @ covariance @ terms.T + scale**2 * np.eye(len(own))
        total += stats.multivariate_normal.logpdf(residuals, cov=spread)
        effects.append(covariance @ terms.T @ np.linalg.solve(spread, residuals))
    return total, np.array(effects)


@ci
def test_one_state_is_a_linear_mixed_model():
    fit, data = mixed_model(), planted.slopes(0)
    center, coef = data["x"].mean(), fit.values["y_loc_coef"][0]
    covariance, scale = covariance_of(fit), fit.values["y_scale"].item()
    total, effects = exact(data, center, coef, covariance, scale)
    assert (fit.log_likelihood, fit.n_parameters) == (pytest.approx(total, abs=1e-5), 6)

    def loss(theta):
        root = np.array([[theta[2], 0], theta[3:5]])
        return -exact(data, center, theta[:2], root @ root.T, theta[5])[0]

    start = [*coef, *np.linalg.cholesky(covariance)[np.tril_indices(2)], scale]
    assert np.abs(optimize.approx_fprime(start, loss, 1e-7)).max() < 0.01
    found = fit.random_effects()
    assert list(found.data_vars) == ["y_loc", "y_loc_slope"]
    slopes = found["y_loc_slope"].sel(y_loc_term="x")
    np.testing.assert_allclose(slopes[:, 0], effects[:, 1], atol=1e-5)
    np.testing.assert_allclose(found["y_loc"][:, 0], effects @ [1, -center], atol=1e-5)
    new = planted.slopes(1, 5).assign(id=lambda frame: frame["id"] + 100)
    assert fit.score(new) == pytest.approx(exact(new, center, coef, covariance, scale)[0], abs=1e-4)


@ci
def test_summaries_keep_subjects_for_those_who_ask():
    fit = mixed_model()
    usual, whole = fit.summary().index.tolist(), fit.summary(effects=True).index.tolist()
    assert len(usual) == 6
    assert whole[:6] == usual
    assert len(whole) == 6 + 60
    assert len(fit.summary("y_loc_slope_z")) == 30
    assert len(fit.summary("~y_scale")) == 5
    assert len(fit.summary(coords={"subject": [3]})) == 8
    estimate, lower, upper = fit.random_effects(prob=0.9)["y_loc_slope"]
    assert ((lower < estimate) & (estimate < upper)).all()


def test_two_states_have_their_own_slopes():
    fit = model_of("(x | id)", 2).fit(planted.slopes(0, 40, 40, gap=9))
    assert fit.converged
    np.testing.assert_allclose(fit.params["y_loc_slope_sd"][:, 0], 0.5, atol=0.15)
    np.testing.assert_allclose(fit.params["y_loc_corr"][:, 0], 0.5, atol=0.3)


def test_slopes_beside_a_smooth():
    data = planted.slopes(0)
    fit = model_of("s(x) + (x | id)").fit(data.assign(y=data["y"] + np.sin(2 * data["x"])))
    assert fit.converged
    np.testing.assert_allclose(covariance_of(fit), covariance_of(mixed_model()), atol=0.06)
    x = np.linspace(1.5, 4.5, 7)
    errors = fit.curve(values=x)["estimate"] - mixed_model().curve(values=x)["estimate"]
    np.testing.assert_allclose(errors, np.sin(2 * x), atol=0.25)


def test_slopes_of_the_moves():
    rng = np.random.default_rng(0)
    data = planted.slopes(0, 30, 100).assign(x=rng.normal(size=3000))
    slope = rng.normal(0, 1.2, 30)
    leaves = rng.logistic(size=3000) < -1 + slope[data["id"]] * data["x"]
    data["y"] = rng.normal(6 * (np.cumsum(leaves).shift(fill_value=0) % 2))
    fit = ppl.HMM(2, "normal", transition="(0 + x | id)", sequence="id").fit(data)
    found = fit.random_effects()["transition_slope"]
    assert np.corrcoef(found[:, 0, 1, 0], slope)[0, 1] > 0.85
    assert (found[:, 0, 0] == 0).all()
    sds = fit.params["transition_slope_sd"].values[[0, 1], [1, 0], 0]
    np.testing.assert_allclose(sds, slope.std(), rtol=0.25)
    chance = fit.transition_matrix({"x": 2.0, "id": slope.argmax()})[0, 0, 1]
    assert chance > 0.8 > 0.4 > fit.transition_matrix({"x": 2.0})[0, 0, 1]


@ci
def test_each_elks_own_response_to_water_under_nuts(shared):
    elk = shared.data("elk.csv")
    steps = elk.assign(step=elk["step"].where(elk["step"] > 0))
    moves = {"transition": "(dist_water | elk)", "sequence": "elk", "order": "t"}
    fit = ppl.HMM(2, {"step": "gamma", "angle": "von_mises"}, **moves).fit(steps, "nuts")
    assert fit.converged, fit.diagnose()


def test_calibration():
    data = planted.slopes(0, 6, 4)
    result = ppl.calibrate(model_of("(x | id)"), data, replicates=40, chains=1, draws=200)
    assert result.passed, result
