"""Arguments and terms that all states have in common."""

import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.contrib.funsor import enum, log_density
from scipy import stats

import ppl_models as ppl
from ppl_models.core.parameters import log_prior

slow, ci = pytest.mark.slow, pytest.mark.ci
CHAIN = {"initial": [0.5, 0.5], "transition": [[0.95, 0.05], [0.1, 0.9]]}


def covariates(size, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame({"x": rng.normal(3, 1, size), "g": rng.choice(list("abc"), size)})


@slow
@ci
@pytest.mark.parametrize(
    ("name", "formula", "first_row"),
    [
        ("fedfunds_level", None, 0),
        ("fedfunds_lag", "before", 1),
        ("fedfunds_taylor_from_row_4", "before + ogap + inf", 4),
    ],
)
def test_switching_regressions_of_the_federal_funds_rate(shared, name, formula, first_row):
    wanted = shared.reference("published")["statsmodels 0.15.0"][name]
    data = shared.data("fedfunds.csv")
    data = data.assign(before=data["fedfunds"].shift()).iloc[first_row:]
    emission = ppl.Emission("normal", {"loc": formula} if formula else {}, shared=["scale"])
    model = ppl.HMM(2, {"fedfunds": emission}, initial="stationary", priors="flat")
    for seed in range(5):
        fit = model.fit(data, seed=seed)
        assert fit.log_likelihood == pytest.approx(wanted["log_likelihood"], abs=2e-5)
    assert fit.n_parameters == len(wanted["estimates"])

    table = fit.summary()
    loc = table[table.index.str.startswith("fedfunds_loc")][["estimate", "sd"]].to_numpy()
    loc, scale = loc.reshape(2, -1, 2), table.loc["fedfunds_scale[shared]"]
    a, b = np.argsort(np.abs(loc[:, 0, 0] - wanted["estimates"]["const[0]"]))
    found = {
        "p[0->0]": table.loc[f"transition[{a}, {a}]", ["estimate", "sd"]],
        "p[1->0]": table.loc[f"transition[{b}, {a}]", ["estimate", "sd"]],
        "sigma2": (scale["estimate"] ** 2, 2 * scale["estimate"] * scale["sd"]),
    }
    for theirs, ours in enumerate((a, b)):
        terms = ("const", "x1", "x2", "x3")
        found |= {f"{term}[{theirs}]": pair for term, pair in zip(terms, loc[ours], strict=False)}
    for key, (estimate, error) in found.items():
        assert estimate == pytest.approx(wanted["estimates"][key], abs=2e-4)
        assert error == pytest.approx(wanted["standard_errors"][key], rel=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("formula", [None, "lag(fedfunds)", "lag(fedfunds) + ogap + inf"])
def test_nuts_converges_on_the_federal_funds_rate(shared, formula):
    data = shared.data("fedfunds.csv").iloc[4:]
    emission = ppl.Emission("normal", {"loc": formula} if formula else {}, shared=["scale"])
    model = ppl.HMM(2, {"fedfunds": emission}, initial="stationary")
    posterior, point = model.fit(data, "nuts"), model.fit(data)
    assert posterior.converged
    assert posterior.values["fedfunds_scale"] == pytest.approx(point.values["fedfunds_scale"], 0.05)


# name: (columns, emission, true values, the number of the emission's parameters)
CASES = {
    "scale": (
        "y",
        ppl.Emission("normal", shared="scale"),
        {"y_loc": [0, 2], "y_scale": 0.7},
        3,
    ),
    "loc": ("y", ppl.Emission("normal", shared=["loc"]), {"y_loc": 1, "y_scale": [0.5, 2]}, 3),
    "lag": (
        "y",
        ppl.Emission("normal", loc="x + lag(y)", shared=["scale", "lag(y, 1)"]),
        {"y_loc_coef": [[0, -0.5, 0.6], [0, 0.5, 0.6]], "y_scale": 0.7},
        6,
    ),
    "intercept and factor": (
        "y",
        ppl.Emission("poisson", rate="x + g", shared=["1", "g"]),
        {"y_rate_coef": [[0.5, 0.1, 0.3, -0.3], [0.5, 0.5, 0.3, -0.3]]},
        5,
    ),
    "shape": (
        "y",
        ppl.Emission("gamma", shared=["concentration"]),
        {"y_concentration": 3, "y_rate": [3, 0.7]},
        3,
    ),
    "angle": (
        "y",
        ppl.Emission("von_mises", shared=["loc"]),
        {"y_loc": 3.0, "y_concentration": [8, 0.7]},
        3,
    ),
    "logit": (
        "y",
        ppl.Emission("categorical", probs="x", shared=[("probs", "x")]),
        {"y_probs_coef": [[[0.5, 0, -0.5], [0.3, 0, -0.3]], [[-2.5, 0, 2.5], [0.3, 0, -0.3]]]},
        6,
    ),
    "covariance": (
        ("a", "b"),
        ppl.Emission("multivariate_normal", shared=["covariance_matrix"]),
        {"a_b_loc": [[0, 0], [2, 1]], "a_b_covariance_matrix": [[[1, 0.5], [0.5, 2]]] * 2},
        7,
    ),
    "means": (
        ("a", "b"),
        ppl.Emission("multivariate_normal", shared=["loc"]),
        {"a_b_loc": [[1, 2]] * 2, "a_b_covariance_matrix": [np.eye(2) / 4, [[2, 1], [1, 2]]]},
        8,
    ),
}


def known(name, size=3000, **options):
    columns, emission, values, _ = CASES[name]
    model, frame = ppl.HMM(2, {columns: emission}, **options), covariates(size)
    placeholder = frame.assign(y=np.arange(size) % 3, a=frame["x"], b=frame["x"] ** 2)
    truth = model.with_params(placeholder if "factor" in name else None, **CHAIN, **values)
    return truth, truth.simulate(frame)


@slow
@pytest.mark.parametrize("priors", ["flat", "weak"])
@pytest.mark.parametrize("name", CASES)
def test_em_reaches_the_constrained_maximum(name, priors, tmp_path):
    truth, data = known(name, priors=priors)
    fit = truth.model.fit(data)
    assert fit.converged and fit.n_parameters == 3 + CASES[name][3]
    assert all((np.diff(climb) >= 0).all() for climb in fit.report.climbs)
    # Gradients know nothing of the M-step, and find nothing higher.
    assert truth.model.fit(data, "map", init=fit).history[-1] < fit.history[-1] + 1e-4
    for key in CASES[name][2]:
        np.testing.assert_allclose(fit.values[key], truth.values[key], atol=0.3, rtol=0.15)
        equal = truth.values[key][0] == truth.values[key][1]
        tied = fit.values[key][0] == fit.values[key][1]
        assert tied.any() <= equal.any() and (tied <= equal).all()
    fit.save(tmp_path / "fit.nc")
    assert ppl.load(tmp_path / "fit.nc").score(data) == pytest.approx(fit.log_likelihood)


@pytest.mark.parametrize("name", ["scale", pytest.param("lag", marks=slow)])
def test_a_shared_entry_counts_once_in_both_programs(name, x64):
    priors = {"y_scale": dist.Exponential(2.0), "transition": "flat", "initial": "flat"}
    priors |= {"y_loc" if name == "scale" else "y_loc_coef": dist.Normal(0.0, 3.0)}
    truth, data = known(name, 12, priors=priors)
    own = [0, 2] if name == "scale" else [0, -0.5, 0.6, 0, 0.5]
    prior = stats.expon(scale=0.5).logpdf(0.7) + stats.norm(0, 3).logpdf(own).sum()
    prepared = truth.model.prepare(data)
    assert log_prior(prepared.parameters, truth.values) == pytest.approx(prior)
    for program in (truth.model.program, enum(truth.model.enumerated_program, -2)):
        found = jax.jit(lambda values: log_density(program, (prepared,), {}, values)[0])
        assert found(truth.values) == pytest.approx(prior + truth.score(data))


@slow
def test_prior_draws_of_a_partly_shared_autoregression_are_stable(x64):
    emission = ppl.Emission("normal", loc="lag(y) + lag(y, 2)", shared=["lag(y, 2)"])
    bound = ppl.HMM(3, emission).bind(np.random.default_rng(0).normal(size=50))
    draw = jax.jit(jax.vmap(bound.parameters["y_loc_coef"].sample))
    _, first, second = np.moveaxis(draw(jax.random.split(jax.random.key(0), 40)), -1, 0)
    assert (second == second[:, :1]).all() and second.std() > 0.2 < (
        first[:, 0] - first[:, 1]
    ).std()
    assert (np.abs(first) + second).max() < 1.05 and second.min() > -1.05


@slow
def test_a_shared_random_intercept_is_one_number_for_each_subject():
    rng = np.random.default_rng(0)
    level, state = rng.normal(0, 0.8, 20), np.tile(np.repeat([0, 1, 0, 1], 15), 20)
    subject = np.repeat(np.arange(20), 60)
    y = 3 * state + level[subject] + rng.normal(0, 0.5, 1200)
    emission = ppl.Emission("normal", loc="(1 | id)", shared=["(1 | id)"])
    fit = ppl.HMM(2, emission, sequence="id").fit(pd.DataFrame({"id": subject, "y": y}))
    effects = fit.values["y_loc_sd"] * fit.values["y_loc_z"]
    assert (effects[:, 0] == effects[:, 1]).all() and fit.n_parameters == 8
    np.testing.assert_allclose(effects[:, 0], level - level.mean(), atol=0.25)


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"shared": ["scael"]}, {}, "scael.*scale"),
        ({"shared": [3]}, {}, "names of arguments or terms"),
        ({"loc": "x", "shared": ["z"]}, {}, "argument or term in shared=.*'z'"),
        ({"loc": "x", "shared": [("scale", "x")]}, {}, "argument with a formula"),
        ({"loc": "x", "shared": ["(1 | g)"]}, {}, "argument or term in shared="),
        ({"shared": ["scale"]}, {"fixed": {"y_scale": [1, np.nan]}}, "same under every label"),
        (
            {"loc": "x", "shared": ["x"]},
            {"fixed": {"y_loc_coef": [[np.nan, 1], [np.nan, 2]]}},
            "same under every label",
        ),
    ],
)
def test_what_cannot_be_shared_is_refused(settings, options, message):
    with pytest.raises(ppl.DataError, match=message):
        ppl.HMM(2, ppl.Emission("normal", **settings), **options).fit(covariates(9).eval("y = x"))


def test_known_values_must_agree_where_they_are_shared():
    model = ppl.HMM(2, ppl.Emission("normal", shared=["scale"]))
    with pytest.raises(ppl.DataError, match="'y_scale' must be the same under every label"):
        model.with_params(**CHAIN, y_loc=[0, 1], y_scale=[1, 2])


@slow
@ci
def test_a_summary_lists_what_is_shared_once():
    emission = ppl.Emission("normal", loc="x", shared=["scale", "x"])
    model = ppl.HMM(["low", "high"], emission)
    truth = model.with_params(**CHAIN, y_loc_coef=[[0, 1], [4, 1]], y_scale=0.5)
    fit = model.fit(truth.simulate(covariates(200)), n_starts=1)
    names, coef = ["y_loc_coef", "y_scale"], fit.values["y_loc_coef"]
    assert fit.summary(names)["estimate"].to_dict() == {
        "y_loc_coef[low, Intercept]": coef[0, 0],
        "y_loc_coef[shared, x]": coef[1, 1],
        "y_loc_coef[high, Intercept]": coef[1, 0],
        "y_scale[shared]": fit.values["y_scale"][1],
    }
    of_one = fit.summary(names, coords={"state": "high"}).index.tolist()
    assert of_one == ["y_loc_coef[high, Intercept]", "y_loc_coef[shared, x]", "y_scale[shared]"]
    assert fit.summary(names, fmt="xarray")["y_scale"].notnull().all()
    (panel,) = fit.plot_engines(var_names="y_scale")
    assert panel.get_title() == "y_scale[shared]"
    plt.close(panel.figure)
    sites = truth.simulate(covariates(200)).assign(site="only")
    by_site = model.fit(sites, by="site", n_starts=1).summary()
    assert by_site.filter(like="y_scale").columns.tolist() == ["y_scale[shared]"]


@slow
def test_tied_covariances_and_shared_smooths_are_listed_once():
    rows = ppl.datasets.simulate_clusters(200, 2, 2).data
    tied = ppl.GaussianMixture(2, "EEI").fit(rows, n_starts=1).summary("covariance")
    assert tied.index.tolist() == ["covariance[shared, x1]", "covariance[shared, x2]"]
    emission = ppl.Emission("normal", loc="s(x2, k=5)", shared=["s(x2, k=5)"])
    fit = ppl.Mixture(2, {"x1": emission}).fit(rows, n_starts=1)
    for table in (fit.smooths(), fit.summary("x1_loc_smooth_sd")):
        assert table.index.tolist() == ["x1_loc_smooth_sd[shared, s(x2, k=5)]"]
