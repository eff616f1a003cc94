"""Fits with penalised smooths."""

import functools
import warnings

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import handlers
from scipy import optimize, stats

import ppl_models as ppl
from ppl_models.inference import laplace
from tests.regression import planted
from tests.regression.planted import MODEL

pytestmark = pytest.mark.slow
ci = pytest.mark.ci
X, HOURS = np.linspace(0.1, 9.9, 50), np.arange(24)


@functools.cache
def fitted(seed=0):
    return MODEL.fit(planted.curves(seed))


def regression(formula, **options):
    return ppl.HMM(1, {"y": ppl.Emission("normal", loc=formula)}, **options)


def scatter(x, curve=np.sin, seed=0):
    return pd.DataFrame({"x": x, "y": np.random.default_rng(seed).normal(curve(x), 0.4)})


def covered(fit):
    """Of each planted curve, the share that lies within the fit's 89% band."""
    tables = fit.curve("y_loc", values=X), fit.curve("transition", values=HOURS).loc[[0, 1]]
    moves = tables[1][np.repeat([False, True, True, False], 24)]
    shares = []
    for table, truth in ((tables[0], planted.means(X)), (moves, planted.leaving(HOURS))):
        lower, upper = (table[end].to_numpy().reshape(truth.shape) for end in ("lower", "upper"))
        shares += [*((lower <= truth) & (truth <= upper)).mean(1)]
    return shares


@ci
def test_planted_curves_are_recovered_with_honest_bands_and_lines_stay_lines():
    fits = [fitted(seed) for seed in range(30)]
    assert all(fit.converged for fit in fits)
    coverage = np.mean([covered(fit) for fit in fits], 0)
    errors = [fit.curve("y_loc", values=X)["estimate"] - planted.means(X).ravel() for fit in fits]
    cycle, flat, wave, line = np.median([fit.smooths()["edf"] for fit in fits], 0)
    assert ((coverage > 0.84) & (coverage < 0.98)).all(), coverage
    assert np.sqrt(np.mean(np.square(errors))) < 0.07
    assert min(cycle, wave) > 3
    assert max(flat, line) < 0.2


@ci
def test_the_sd_maximises_the_restricted_likelihood():
    data = scatter(np.linspace(0, 7, 120))
    fit = regression("s(x)", priors="flat", fixed={"y_scale": 0.4}).fit(data)
    design = fit.bound.encoding.designs["y_loc"]
    terms = design.matrix(data) * design.scale
    line, basis = terms[:, ~design.is_basis], terms[:, design.is_basis]
    contrasts = np.linalg.svd(line).U[:, 2:].T

    def loss(log_sd):
        covariance = 0.16 * np.eye(120) + np.exp(2 * log_sd) * basis @ basis.T
        seen = contrasts @ covariance @ contrasts.T
        return -stats.multivariate_normal.logpdf(contrasts @ data["y"], cov=seen)

    sd = np.exp(optimize.minimize_scalar(loss, bounds=(-5, 5), method="bounded").x)
    assert fit.values["y_loc_smooth_sd"].item() == pytest.approx(sd, rel=1e-3)
    hat = terms @ np.linalg.solve(
        terms.T @ terms + np.diag(design.is_basis * 0.16 / sd**2), terms.T
    )
    np.testing.assert_allclose(fit.curve(values=data["x"])["estimate"], hat @ data["y"], atol=1e-4)
    assert fit.n_parameters == pytest.approx(np.trace(hat) + 1, abs=0.01)


@ci
@pytest.mark.parametrize("slope", [0, 2])
def test_a_straight_or_absent_effect_costs_what_a_line_does(slope):
    data = scatter(np.linspace(0, 7, 120), lambda x: slope * x, seed=2)
    smooth, line = (regression(formula, priors="flat").fit(data) for formula in ("s(x)", "x"))
    assert smooth.n_parameters == line.n_parameters
    assert smooth.aic == pytest.approx(line.aic, abs=1e-3)
    assert not smooth.diagnose()


@pytest.mark.parametrize("method", ["em", "nuts"])
@pytest.mark.parametrize("levels", [[4.0], [0.0, 1.0], [0.0, 1.0, 5.0]])
def test_a_covariate_with_few_values(levels, method):
    data = scatter(np.resize(levels, 120), lambda x: 2 * np.sin(x))
    fit = regression("s(x)").fit(data, method)
    assert fit.converged
    curve = fit.curve(values=levels)["estimate"]
    np.testing.assert_allclose(curve, data.groupby("x")["y"].mean(), atol=0.02)


def test_units_change_nothing():
    data = planted.curves(0)
    other = MODEL.fit(data.assign(x=data["x"] + 1e9, y=1000 * data["y"]))
    np.testing.assert_allclose(other.smooths()["edf"], fitted().smooths()["edf"], atol=0.01)
    curve = other.curve("y_loc", values=X + 1e9)["estimate"] / 1000
    np.testing.assert_allclose(curve, fitted().curve("y_loc", values=X)["estimate"], atol=1e-3)


@ci
def test_summaries_keep_the_basis_for_those_who_ask():
    fit = fitted()
    usual, whole = fit.summary().index, fit.summary(effects=True).index
    assert {"y_loc_coef[0, x]", "y_loc_smooth_sd[1, s(x)]"} < set(usual)
    assert len(usual) == 14
    assert len(whole) == 14 + 80
    assert "s(x)[1]" not in repr(fit)


def test_known_parameters_simulate_and_score():
    fit, data = fitted(), planted.curves(0)
    known = MODEL.with_params(data, **fit.params)
    assert known.aic == pytest.approx(fit.aic)
    again = MODEL.fit(known.simulate(data)).curve("y_loc", values=X)
    assert np.abs(again["estimate"] - fit.curve("y_loc", values=X)["estimate"]).max() < 0.3
    with pytest.raises(ppl.DataError, match="Pass that data first"):
        MODEL.with_params(**fit.params)


def test_an_sd_can_be_fixed_or_given_a_prior():
    data = scatter(np.linspace(0, 7, 120))
    choices = [
        {"fixed": {"y_loc_smooth_sd": 0.02}},
        {"priors": {"y_loc_smooth_sd": dist.Uniform(0.05, 0.1)}},
        {},
    ]
    sds, edf = (
        pd.concat([regression("s(x)", **each).fit(data).smooths() for each in choices]).T[:2].values
    )
    assert sds[:2] == pytest.approx([0.02, 0.1], rel=1e-2)
    assert (np.diff(edf) > 0.5).all()
    with pytest.raises(ppl.DataError, match="write x in place of"):
        regression("s(x)", fixed={"y_loc_smooth_sd": 0}).fit(data)


def test_a_basis_that_is_too_small_is_noticed():
    data = scatter(np.linspace(0, 54, 1500))
    assert "small_basis" in regression("s(x)").fit(data).diagnose().codes
    assert "small_basis" not in regression("s(x, k=60)").fit(data).diagnose().codes


def test_the_samplers_coordinates_keep_the_posterior(x64):
    problem = fitted().problem
    mode = laplace.mode_near(problem, fitted().values)
    z = mode.gaussian.position(np.random.default_rng(0).normal(size=problem.target.size))
    own = mode.own(z[None])[0]
    jacobian = jax.jit(jax.jacfwd(lambda z: mode.coordinates.coupled(z)[0]))(z)
    expected = problem.target.evaluate(own, jacobian=True).value + np.linalg.slogdet(jacobian)[1]
    found = laplace.sampled_target(problem, mode).evaluate(z, jacobian=True).value
    assert found == pytest.approx(expected, abs=1e-6)


def test_the_enumerated_program_draws_the_sd_and_then_the_curve(x64):
    data = planted.curves(0, 48)
    program = handlers.seed(MODEL.enumerated_program, 0)
    sites = handlers.trace(program).get_trace(MODEL.prepare(data))
    assert list(sites).index("y_loc_smooth_sd") < list(sites).index("y_loc_coef")
    prior, value = sites["y_loc_coef"]["fn"], np.array(sites["y_loc_coef"]["value"])
    sd, halved = np.array(sites["y_loc_smooth_sd"]["value"]), value * np.r_[1, 1, [0.5] * 20]
    normals = [stats.norm.logpdf(each[:, 2:], 0, sd).sum() for each in (value, halved)]
    assert prior.log_prob(value) - prior.log_prob(halved) == pytest.approx(np.subtract(*normals))


def test_dask_and_keys_give_the_same_curves():
    import dask.dataframe as dd

    data = pd.concat([planted.curves(seed, 300).assign(id=seed, t=range(300)) for seed in (0, 1)])
    emissions = {"y": ppl.Emission("normal", loc="s(x)")}
    model = ppl.HMM(2, emissions, sequence="id", order="t")
    whole = model.fit(data := data.reset_index(drop=True))
    on_dask = model.fit(dd.from_pandas(data, 2))
    assert on_dask.aic == pytest.approx(whole.aic, abs=0.05)
    np.testing.assert_allclose(
        *(fit.curve(values=X)["estimate"] for fit in (on_dask, whole)), atol=1e-3
    )
    alone = model.fit(data[data["id"] == 1])
    assert model.fit(data, by="id")[1].aic == pytest.approx(alone.aic)


def test_a_smooth_of_the_first_state_and_of_counts():
    rng = np.random.default_rng(0)
    age = rng.uniform(-2, 2, 500)
    state = (rng.random(500) < np.exp(-(age**2))).astype(int).repeat(3)
    x = rng.uniform(0, 6, 1500)
    rates = np.exp([0.7 * np.sin(x), 3 + 0 * x])[state, np.arange(1500)]
    data = pd.DataFrame({"id": np.arange(1500) // 3, "age": age.repeat(3), "x": x})
    emissions = {"y": ppl.Emission("poisson", rate="s(x)")}
    fit = ppl.HMM(2, emissions, initial="s(age)", sequence="id").fit(
        data.assign(y=rng.poisson(rates))
    )
    points = np.array([-1.5, 0, 0.8])
    np.testing.assert_allclose(
        fit.curve("initial", values=points).loc[1, "estimate"], np.exp(-(points**2)), atol=0.1
    )
    rate = fit.curve("y_rate", values=points + 3).loc[0, "estimate"]
    np.testing.assert_allclose(rate, np.exp(0.7 * np.sin(points + 3)), rtol=0.2)
    assert [len(ax.lines) for ax in fit.plot_curves()] == [2, 2]


def test_a_mixtures_membership_and_regressions():
    rng = np.random.default_rng(0)
    age, x = rng.uniform(-2, 2, 1500), rng.uniform(0, 10, 1500)
    component = (rng.random(1500) < np.exp(-(age**2))).astype(int)
    y = rng.normal(planted.means(x)[component, np.arange(1500)], 0.6)
    model = ppl.Mixture(2, ppl.Emission("normal", loc="s(x)"), membership="s(age)")
    fit, points = model.fit(pd.DataFrame({"age": age, "x": x, "y": y})), np.array([-1.5, 0, 0.8])
    shares = fit.curve("membership", values=points).loc[1, "estimate"]
    np.testing.assert_allclose(shares, np.exp(-(points**2)), atol=0.07)
    np.testing.assert_allclose(fit.membership({"age": points})["estimate"][1::2], shares)
    means = fit.curve("y_loc", values=X)["estimate"]
    np.testing.assert_allclose(means, planted.means(X).ravel(), atol=0.25)


def test_rates_in_continuous_time():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 6, 1500)
    ill = rng.random(1500) < 1 - np.exp(-np.exp(np.sin(x) - 0.5))
    data = pd.DataFrame({"id": np.arange(3000) // 2, "t": [0.0, 1.0] * 1500, "x": x.repeat(2)})
    data["state"] = np.column_stack([0 * ill, ill]).ravel()
    options = {"sequence": "id", "time": "t", "known": "state", "transition": "s(x)"}
    fit = ppl.HMM(2, {}, fixed={"rate": [[np.nan, np.nan], [0, 0]]}, **options).fit(data)
    points = np.array([1.0, 3, 5])
    rates = fit.curve("rate", values=points)["estimate"]
    np.testing.assert_allclose(rates, np.exp(np.sin(points) - 0.5), rtol=0.25)


@ci
def test_elk_and_the_distance_to_water_under_nuts(shared):
    elk = shared.data("elk.csv")
    model = ppl.HMM(
        2,
        {"step": "gamma", "angle": "von_mises"},
        transition="s(dist_water)",
        sequence="elk",
        order="t",
    )
    fit = model.fit(elk.assign(step=elk["step"].where(elk["step"] > 0)), "nuts")
    assert fit.converged, fit.diagnose()
    # On some seeds a step or two has a high Pareto k, of which refit=False rightly warns.
    with warnings.catch_warnings(action="ignore", category=ppl.FitWarning):
        scores = fit.loo(refit=False)
    assert np.isfinite(scores.elpd)
    assert (scores.pareto_k > 0.7).mean() < 0.01


def test_calibration():
    data = scatter(np.linspace(0, 7, 60))
    result = ppl.calibrate(regression("s(x, k=5)"), data, replicates=100, chains=1, draws=300)
    assert result.passed, result
