"""Masses at zero, components within a state, and the families that have awkward inputs."""

import dask.dataframe as dd
import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from hmmlearn import hmm
from numpyro.contrib.funsor import enum, log_density
from scipy import stats

import ppl_models as ppl
from ppl_models.execution.mapping import one_draw
from tests.hmm import oracle
from tests.hmm.test_emissions import CHAIN, COVARIANCES, PAIR, known

slow, ci = pytest.mark.slow, pytest.mark.ci
quiet = pytest.mark.filterwarnings("ignore::ppl_models.FitWarning")
STEPS = ppl.Emission("gamma", mean="1", sd="1", zero_inflated=True)


def elk(shared):
    """moveHMM lets the next row's covariate drive a move."""
    frame = shared.data("elk.csv")
    water = (frame["dist_water"] - frame["dist_water"].mean()) / frame["dist_water"].std()
    return frame.assign(water=water.groupby(frame["elk"]).shift(-1))


def elk_model(angles="von_mises", **options):
    emissions = {"step": STEPS, "angle": angles}
    return ppl.HMM(2, emissions, transition="water", sequence="elk", order="t", **options)


@slow
@ci
def test_elk_move_as_published(shared):
    wanted = shared.reference("published")["moveHMM guide"]["elk"]
    for seed in range(4):
        values = elk_model(priors="flat").fit(elk(shared), seed=seed).values
        means, slopes = np.exp(values["step_mean_coef"][:, 0]), values["transition_coef"][:, 1]
        np.testing.assert_allclose(means, wanted["step_means_km"], rtol=0.02)
        np.testing.assert_allclose(
            [slopes[0, 1], slopes[1, 0]], wanted["slopes_on_standardised_dist_water"], atol=0.05
        )


@slow
@ci
def test_elk_converge_under_nuts(shared):
    fit = elk_model().fit(elk(shared), "nuts")
    assert fit.converged and fit.summary()["r_hat"].max() < 1.01
    assert "zeros" in [text.get_text() for text in fit.plot_emissions().texts]


@slow
@quiet
@pytest.mark.parametrize("priors", ["weak", "flat"])
@pytest.mark.parametrize("family", ["gamma", "poisson"])
def test_no_zeros_one_state_of_zeros_and_only_zeros(family, priors):
    rng, model = (
        np.random.default_rng(0),
        ppl.HMM(2, ppl.Emission(family, zero_inflated=True), priors=priors),
    )
    state = np.tile(np.repeat([0, 1], 30), 5)
    y = rng.gamma(5, 1 + 4 * state) if family == "gamma" else rng.poisson(15 + 20 * state)
    without = model.fit(y)
    assert without.converged and without.values["y_gate"].max() < 0.01
    if priors == "flat":
        plain = ppl.HMM(2, family, priors=priors).fit(y)
        assert without.log_likelihood == pytest.approx(plain.log_likelihood, abs=1e-3)
    idle = model.fit(y * state)
    assert (idle.decode() == state).all() and np.isfinite(idle.residuals()).all(axis=None)
    for fit in (idle, model.fit(0 * y)):
        assert all(np.isfinite(value).all() for value in fit.values.values())
        # With only zeros the objective ends at 0, give or take the rounding of 300 rows.
        assert (np.diff(fit.history) > -1e-10).all()


def test_a_mass_at_zero_is_not_limited_as_a_rounded_density_is(x64):
    y = np.tile([0.0, 0, 100, 200, 300, 500, 800], 3)
    bound = ppl.HMM(1, ppl.Emission("exponential", zero_inflated=True)).bind(y)
    values = {"y_rate": np.array([0.002]), "y_gate": np.array([0.6])}
    rows = bound.rows.tables[0]
    found = jax.jit(lambda: bound.channels[0].log_density(values, bound.parameters, rows))()
    wanted = np.where(y == 0, 0.6, 0.4 * stats.expon(scale=500).pdf(y))
    assert rows.least_sd > 30
    np.testing.assert_allclose(np.exp(found[:, 0]), wanted)


def t_with_holes(size):
    frame = known("multivariate_student_t").simulate(length=size)
    return frame.mask(np.random.default_rng(0).random(frame.shape) < 0.2)


@slow
def test_missing_cells_of_a_multivariate_t_are_integrated_out():
    truth, frame = known("multivariate_student_t"), t_with_holes(1500)
    loc, df = truth.values["a_b_loc"], truth.values["a_b_df"]

    def marginal(row, k):
        seen = ~np.isnan(row)
        if not seen.any():
            return 0
        return stats.multivariate_t(loc[k, seen], COVARIANCES[k][seen][:, seen], df[k]).logpdf(
            row[seen]
        )

    densities = np.array([[marginal(row, k) for k in range(2)] for row in frame.to_numpy()])
    wanted = oracle.forward(*map(oracle.log, CHAIN.values()), densities)
    assert truth.score(frame) == pytest.approx(wanted, rel=1e-10)
    fit = truth.model.fit(frame, n_starts=3)
    assert truth.model.fit(frame, "map", init=fit).history[-1] < fit.history[-1] + 1e-4


@slow
@pytest.mark.parametrize(
    "name",
    ["multivariate_student_t", "ordered_logistic", "zeros and amounts", "components"],
)
def test_both_programs_have_one_density(name, x64):
    truth = known(name)
    frame = t_with_holes(30) if "multi" in name else truth.simulate(length=30).astype(float)
    frame.iloc[3] = np.nan
    prepared = truth.model.prepare(frame)
    densities = [
        jax.jit(lambda values: log_density(program, (prepared,), {}, values)[0])(truth.values)
        for program in (truth.model.program, enum(truth.model.enumerated_program, -2))
    ]
    assert np.isfinite(densities).all()
    np.testing.assert_allclose(*densities, atol=1e-9, rtol=0)


@slow
def test_normal_components_reach_hmmlearns_best_likelihood():
    model = ppl.HMM(2, {PAIR: ppl.Emission("multivariate_normal", components=2)}, priors="flat")
    truth = model.with_params(
        **CHAIN,
        a_b_loc=[[[0, 0], [4, 1]], [[1, 5], [6, 6]]],
        a_b_covariance_matrix=[COVARIANCES, COVARIANCES[::-1]],
        a_b_weights=[[0.3, 0.7], [0.5, 0.5]],
    )
    data = truth.simulate(length=1000)
    peer = hmm.GMMHMM(2, 2, covariance_type="full", init_params="", n_iter=100, tol=1e-6)
    peer.startprob_, peer.transmat_, peer.means_, peer.covars_, peer.weights_ = map(
        np.array, truth.values.values()
    )
    assert truth.score(data) == pytest.approx(peer.score(data))
    fit = model.fit(data)
    assert fit.log_likelihood == pytest.approx(peer.fit(data).score(data), abs=1e-3)
    assert fit.n_parameters == 3 + 4 * 5 + 2
    np.testing.assert_allclose(fit.values["a_b_loc"], truth.values["a_b_loc"], atol=0.3)


@pytest.mark.parametrize("shared", [[], ["scale"]])
def test_components_are_aligned_within_each_state(shared):
    values = {name: np.array(value) for name, value in CHAIN.items()} | {
        "y_loc": np.array([[0.0, 2, 4], [5, 7, 9]]),
        "y_scale": np.array([[1.0, 2, 3]] * 2),
        "y_weights": np.array([[0.2, 0.3, 0.5], [0.6, 0.3, 0.1]]),
    }
    model = ppl.HMM(2, ppl.Emission("normal", components=3, shared=shared))
    labels = model.bind(np.arange(10.0)).labels
    # A scale that the states share ties their components together.
    orders = np.array([[2, 0, 1], [2, 0, 1] if shared else [1, 0, 2]])
    moved = labels.reorder(values, np.array([1, 0]))
    moved |= {name: np.take_along_axis(moved[name], orders, 1) for name in moved if "y_" in name}
    assert labels.distances([moved], values) < 1e-12
    for found in (labels.align(one_draw(moved), values)[0], one_draw(labels.canonical(moved))):
        for name, value in values.items():
            np.testing.assert_array_equal(found[name][0], value)


@slow
def test_components_take_formulas_and_a_mass_at_zero():
    emission = ppl.Emission("poisson", rate="x", weights="x", components=2, zero_inflated=True)
    true = {
        "y_rate_coef": [[[1, 3], [0.2, -0.2]], [[2, 4], [0, 0.3]]],
        "y_weights_coef": [[[0, 0], [0.5, -0.5]], [[0.3, -0.3], [0, 0]]],
        "y_gate": [0.4, 0.1],
    }
    truth = ppl.HMM(2, emission).with_params(**CHAIN, **true)
    data = truth.simulate(pd.DataFrame({"x": np.random.default_rng(0).normal(size=3000)}))
    fit = truth.model.fit(data)
    for name, value in true.items():
        np.testing.assert_allclose(fit.values[name], value, atol=0.15)
    assert stats.kstest(fit.residuals()["y"], "norm").pvalue > 0.01


@slow
def test_an_ordered_regression_equals_statsmodels():
    ordinal = pytest.importorskip("statsmodels.miscmodels.ordinal_model")
    rng, levels = np.random.default_rng(0), ["never", "seldom", "often", "always"]
    x = rng.normal(5, 2, 500)
    codes = np.digitize(0.7 * x + rng.logistic(size=500), [2, 3, 5.5])
    frame = pd.DataFrame({"x": x, "y": pd.Categorical.from_codes(codes, levels, ordered=True)})
    theirs = ordinal.OrderedModel(frame["y"], frame[["x"]], distr="logit").fit(
        method="bfgs", disp=0
    )
    fit = ppl.HMM(1, ppl.Emission("ordered_logistic", predictor="x"), priors="flat").fit(frame)
    assert fit.log_likelihood == pytest.approx(theirs.llf, abs=1e-5) and fit.n_parameters == 4
    assert fit.summary().loc["y_predictor_coef[0, x]", "sd"] == pytest.approx(theirs.bse["x"], 1e-3)
    assert fit.params["y_cutpoint"].values.tolist()[0] == "never|seldom"
    assert set(fit.simulate()["y"]) == set(levels)


@slow
@quiet
@pytest.mark.parametrize(
    "name", ["ordered_logistic", "zeros and amounts", "components", "gamma by moments"]
)
def test_dask_gives_the_same_fit(name):
    truth = known(name)
    frame = truth.simulate(length=1200).assign(id=np.arange(1200) // 100, t=np.arange(1200))
    model = ppl.HMM(2, truth.model.emissions, sequence="id", order="t")
    parts = model.fit(dd.from_pandas(frame, 3), init=truth)
    assert parts.log_likelihood == pytest.approx(
        model.fit(frame, init=truth).log_likelihood, abs=1e-3
    )


CALIBRATED = {
    "shared": {"y": ppl.Emission("normal", loc="x", shared=["scale", "1"])},
    "zeros and amounts": {"y": ppl.Emission("gamma", mean="1", zero_inflated=True)},
    "ordered_logistic": {"level": "ordered_logistic"},
    "weibull": {"wait": "weibull"},
    "beta_binomial": {"hits": ppl.Emission("beta_binomial", total_count=8)},
    "wrapped_cauchy": {"x": "wrapped_cauchy"},
    "components and t": {
        "wait": ppl.Emission("normal", components=2),
        ("x", "y"): "multivariate_student_t",
    },
}


@slow
@quiet
@pytest.mark.parametrize("name", CALIBRATED)
def test_ranks_are_uniform(name):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(1, 1, 40), "y": rng.gamma(4, size=40)}).assign(
        wait=rng.gamma(4, size=40), level=rng.integers(4, size=40), hits=rng.integers(9, size=40)
    )
    # The weak prior of a gamma's mean reaches shapes whose draws are too small for floating point.
    priors = {"y_mean_coef": dist.Normal(1, 0.5)} if name == "zeros and amounts" else "weak"
    model = ppl.HMM(2 if name == "shared" else 1, CALIBRATED[name], priors=priors)
    result = ppl.calibrate(model, frame, replicates=50, chains=1, draws=150, n_starts=2)
    assert result.passed, result


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("normal", {"zero_inflated": True}, "for counts and for positive numbers.*'normal'"),
        ("bernoulli", {"zero_inflated": True}, "for counts and for positive numbers"),
        ("von_mises", {"zero_inflated": True}, "for counts and for positive numbers"),
        (dist.Laplace, {"zero_inflated": True}, "not for 'Laplace'"),
        ("poisson", {"zero_inflated": "yes"}, "zero_inflated"),
        ("poisson", {"gate": "x"}, "gate"),
        ("gamma", {"mean": "x", "rate": "x"}, "not both"),
        ("categorical", {"components": 2}, "cannot be told apart"),
        ("normal", {"components": 0}, "components"),
        ("normal", {"components": 10**6}, "limit of 64"),
        ("multivariate_normal", {"components": 2, "loc": "x"}, "'loc' takes no formula"),
    ],
)
def test_an_option_that_a_family_lacks_is_refused(family, settings, message):
    with pytest.raises(ppl.DataError, match=message):
        ppl.Emission(family, **settings)


@pytest.mark.parametrize(
    ("emission", "y", "fixed", "message"),
    [
        ("gamma", [1, 0, 2], {}, "zero_inflated=True"),
        (STEPS, [1, 0, -2], {}, r"zeros or positive numbers.* row 2"),
        ("ordered_logistic", ["low", "high", "mid"], {}, "has no order"),
        ("ordered_logistic", pd.Categorical(["low", "high"]), {}, "has no order"),
        ("ordered_logistic", [3, 3], {}, "has 1 levels"),
        ("ordered_logistic", [0, 1, 2], {"y_cutpoints": [1, 0]}, "ascending"),
    ],
)
def test_values_that_a_family_cannot_take_are_refused(emission, y, fixed, message):
    with pytest.raises(ppl.DataError, match=message):
        ppl.HMM(2, emission, fixed=fixed).fit(pd.DataFrame({"y": y}))
