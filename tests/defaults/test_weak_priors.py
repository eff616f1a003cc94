"""The weak priors leave what the data determines alone, and predict data that could occur."""

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.special import logsumexp

import ppl_models as ppl
from ppl_models.execution.runtime import scope

ROTATION = np.array([[1, 1], [-1, 1]]) / 2**0.5


def thin_clusters():
    rows = np.random.default_rng(0).normal(size=(400, 2)) * [1, 50]
    rows[:, 0] += 6 * np.arange(4).repeat(100)
    return rows


@pytest.mark.slow
@pytest.mark.ci
def test_rotating_thin_clusters_does_not_change_their_number():
    models = [ppl.GaussianMixture(k) for k in range(1, 6)]
    best = ppl.select(models, thin_clusters() @ ROTATION).best
    assert best.model.n_components == 4
    assert best.log_likelihood == pytest.approx(-3244.3, abs=0.1)


@pytest.mark.parametrize(
    "covariance", ["full", pytest.param("tied", marks=[pytest.mark.slow, pytest.mark.ci])]
)
@settings(max_examples=6)
@given(seed=st.integers(0, 10**6))
def test_a_linear_map_of_the_data_maps_the_fit(covariance, seed):
    rng, model = np.random.default_rng(seed), ppl.GaussianMixture(4, covariance)
    matrix = stats.ortho_group.rvs(2, random_state=rng) * 10 ** rng.uniform(-2, 1, (2, 1))
    rows = thin_clusters()
    plain, mapped = model.fit(rows), model.fit(rows @ matrix + rng.normal(0, 100, 2))
    shift = len(rows) * np.linalg.slogdet(matrix)[1]
    assert mapped.log_likelihood + shift == pytest.approx(plain.log_likelihood, abs=1e-3)
    assert (pd.crosstab(plain.predict(), mapped.predict()) > 0).to_numpy().sum() == 4


@pytest.mark.slow
@pytest.mark.ci
def test_iris_keeps_setosas_variance(shared):
    iris = shared.data("iris.csv").select_dtypes("number")
    fit, diagonal = (ppl.GaussianMixture(3, kind).fit(iris) for kind in ("full", "diagonal"))
    assert fit.log_likelihood == pytest.approx(-180.2, abs=0.2)
    assert fit.values["covariance"][:, 2, 2].min() == pytest.approx(0.030, abs=0.002)
    assert diagonal.values["covariance"][:, 2].min() == pytest.approx(0.030, abs=0.002)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["iris", "faithful", "diabetes", "banknote"])
def test_nuts_converges_with_three_components_on_every_seed(shared, name):
    rows = shared.data(f"{name}.csv").select_dtypes("number")
    assert all(ppl.GaussianMixture(3).fit(rows, "nuts", seed=seed).converged for seed in range(10))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mixture", "hmm"])
def test_a_label_far_thinner_than_another_keeps_its_width(family):
    rng, sds = np.random.default_rng(1), np.array([1e-3, 10.0])
    label = np.arange(400) // 20 % 2
    rows = pd.DataFrame(rng.normal(size=(400, 2)) * sds[label, None] + 50 * label[:, None])
    rows.columns = ["a", "b"]
    if family == "mixture":
        found = ppl.GaussianMixture(2).fit(rows).values["covariance"]
    else:
        fit = ppl.HMM(2, {("a", "b"): "multivariate_normal"}).fit(rows)
        found = fit.values["a_b_covariance_matrix"]
    wanted = [rows[label == k].var(ddof=0) for k in (0, 1)]
    np.testing.assert_allclose(np.diagonal(found, 0, 1, 2), wanted, rtol=0.02)


def prior_of(covariance):
    rows = np.random.default_rng(2).normal(size=(60, 2)) @ [[2.0, 1.0], [0.0, 0.5]]
    total = np.cov(rows.T, bias=True)
    return ppl.GaussianMixture(2, covariance).bind(rows).parameters["covariance"], total


def test_the_covariances_density_is_the_hierarchys_with_the_scale_integrated_out(x64):
    parameter, total = prior_of("full")
    value = np.stack([0.7 * total, np.diag([3.0, 1.0])])
    scales = stats.wishart(3, total).rvs(200_000, random_state=0)
    # The inverse Wishart's density at any scale follows from its density at the identity.
    given_scale = sum(
        stats.invwishart(3, np.eye(2)).logpdf(matrix)
        + 1.5 * np.linalg.slogdet(scales)[1]
        - np.einsum("sij,ij->s", scales - np.eye(2), np.linalg.inv(matrix)) / 2
        for matrix in value
    )
    wanted = logsumexp(given_scale) - np.log(len(scales))
    assert jax.jit(parameter.full_log_prior)(value) == pytest.approx(wanted, abs=0.02)


def test_the_variances_density_is_the_hierarchys_with_the_scale_integrated_out(x64):
    parameter, total = prior_of("diagonal")
    value = np.array([[0.5, 4.0], [3.0, 1.0]])
    scales = stats.gamma(1, scale=total.diagonal()).ppf(np.linspace(0, 1, 20_001)[1:-1, None])
    given_scale = stats.invgamma(1, scale=scales[:, None]).logpdf(value).sum(1)
    wanted = (logsumexp(given_scale, 0) - np.log(len(scales))).sum()
    assert jax.jit(parameter.full_log_prior)(value) == pytest.approx(wanted, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("covariance", ["full", "diagonal"])
def test_draws_of_the_covariances_have_the_hierarchys_marginals(covariance):
    parameter, total = prior_of(covariance)
    with scope():
        draws = np.asarray(jax.vmap(parameter.sample)(jax.random.split(jax.random.key(0), 4000)))
    # A variance over the total's is a ratio of chi-squares, with nu and 2 degrees of freedom.
    freedom, first = (3, draws[:, 0, 0, 0]) if covariance == "full" else (2, draws[:, 0, 0])
    assert stats.kstest(first / total[0, 0] * 2 / freedom, stats.f(freedom, 2).cdf).pvalue > 0.01


MAGNITUDES = {
    "normal": ("y_scale", [1e-5, 1e4], lambda rng, value: rng.normal(0, value)),
    "exponential": ("y_rate", [1e-6, 1e6], lambda rng, value: rng.exponential(1 / value)),
    "poisson": ("y_rate", [0.5, 1e9], lambda rng, value: rng.poisson(value)),
    "gamma": ("y_rate", [1e-6, 1e5], lambda rng, value: rng.gamma(3, 1 / value)),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", [pytest.param("exponential", marks=pytest.mark.ci), "normal", "poisson", "gamma"]
)
def test_no_cap_binds_when_states_differ_by_many_orders_of_magnitude(family):
    name, values, draw = MAGNITUDES[family]
    y = draw(np.random.default_rng(3), np.array(values)[np.arange(2000) // 25 % 2])
    fit = ppl.HMM(2, family).fit(y)
    np.testing.assert_allclose(np.sort(fit.values[name]), values, rtol=0.15)
    assert "boundary" not in fit.diagnose().codes


@pytest.mark.slow
def test_a_gamma_state_may_be_very_narrow():
    shape = np.array([0.5, 1e8])[np.arange(2000) // 25 % 2]
    y = np.random.default_rng(4).gamma(shape, 1 / shape)
    found = ppl.HMM(2, "gamma").fit(y).values["y_concentration"]
    np.testing.assert_allclose(np.sort(found), [0.5, 1e8], rtol=0.15)


def test_a_rare_state_may_be_far_wider_than_the_data():
    wide = (np.arange(1000) >= 500) & (np.arange(1000) < 520)
    y = np.random.default_rng(5).normal(0, np.where(wide, 100, 1))
    assert ppl.HMM(2, "normal").fit(y).values["y_scale"].max() == pytest.approx(y[wide].std(), 0.1)


@pytest.mark.slow
def test_one_far_row_gets_a_component_of_its_own_at_its_own_place():
    rows = np.vstack([thin_clusters()[:200] / [1, 50], [900.0, -700.0]])
    fit = ppl.GaussianMixture(3, "spherical").fit(rows)
    np.testing.assert_allclose(fit.values["loc"], [[0, 0], [6, 0], [900, -700]], atol=0.3)
    assert "outliers" in str(fit.diagnose())


def autoregression(n_states, lags):
    formula = " + ".join(f"lag(y, {steps})" for steps in lags)
    return ppl.HMM(n_states, {"y": ppl.Emission("normal", loc=formula)})


def largest_predicted(model, frame):
    predicted = model.prior_predictive(frame, draws=300)["prior_predictive"]
    return np.nanmax(np.abs(predicted[frame.columns[0]].values[0]), 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "lags", [[1], pytest.param([1, 2, 3, 4], marks=pytest.mark.ci), [1, 12], range(1, 13)]
)
def test_series_from_the_prior_do_not_explode(lags):
    frame = pd.DataFrame({"y": np.random.default_rng(6).normal(size=300)})
    largest = largest_predicted(autoregression(2, lags), frame)
    assert np.median(largest) < 30
    assert np.quantile(largest, 0.9) < 1000


@pytest.mark.slow
def test_vector_series_from_the_prior_do_not_explode():
    frame = pd.DataFrame(np.random.default_rng(7).normal(size=(300, 2)), columns=["a", "b"])
    emission = ppl.Emission("multivariate_normal", loc="lag(a) + lag(b) + lag(a, 2) + lag(b, 2)")
    assert np.quantile(largest_predicted(ppl.HMM(1, {("a", "b"): emission}), frame), 0.9) < 1000


@pytest.mark.slow
@pytest.mark.parametrize("coefficients", [(1.5, -0.6), (1.0, 0.0), (1.03, 0.0)])
def test_persistent_and_explosive_series_keep_their_least_squares_fit(coefficients):
    y = np.random.default_rng(8).normal(size=300)
    for t in range(2, len(y)):
        y[t] += np.dot(coefficients, y[[t - 1, t - 2]])
    wanted = np.linalg.lstsq(np.column_stack([np.ones(298), y[1:-1], y[:-2]]), y[2:])[0]
    found = autoregression(1, [1, 2]).fit(pd.DataFrame({"y": y})).values["y_loc_coef"][0]
    np.testing.assert_allclose(found[1:], wanted[1:], atol=0.025)
    assert found[1:].sum() == pytest.approx(wanted[1:].sum(), abs=0.003)


@pytest.mark.slow
def test_nuts_is_calibrated_under_the_prior_of_lags():
    frame = pd.DataFrame({"y": np.random.default_rng(9).normal(size=30)})
    result = ppl.calibrate(autoregression(1, [1, 2]), frame, replicates=200, chains=1, draws=400)
    assert result.passed


@pytest.mark.slow
@pytest.mark.parametrize("family", [ppl.HMM, ppl.Mixture])
def test_a_surplus_regression_does_not_fit_a_few_rows_exactly(family):
    model = family(3, {"y": ppl.Emission("normal", loc="a + b + c + d")})
    for seed in range(5):
        rng = np.random.default_rng(seed)
        x, label = rng.normal(size=(60, 4)), np.cumsum(rng.random(60) < 0.12) % 2
        y = 2 * label + (x * rng.normal(size=(2, 4))[label]).sum(1) + rng.normal(size=60)
        fit = model.fit(pd.DataFrame(x, columns=list("abcd")).assign(y=y))
        # The true scale is 1. The plain mode's was under 0.05 on each of these.
        assert fit.values["y_scale"].min() > 0.2
