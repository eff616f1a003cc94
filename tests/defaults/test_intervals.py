"""A point fit's standard errors and intervals, and those of what is derived from it."""

import functools

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats

import ppl_models as ppl
from ppl_models.inference.skew import bend

# The fall of the log-likelihood at the ends of an 89% likelihood-ratio interval.
FALL = stats.chi2.ppf(0.89, 1) / 2
ENDS = ["eti89_lb", "eti89_ub"]
Y = np.random.default_rng(0).normal(4 * (np.arange(200) // 20 % 2))


@functools.cache
def two_states():
    return ppl.HMM(["low", "high"], "normal").fit(Y)


def assert_contains(table, ends=("lower", "upper")):
    lower, upper = (table[end] for end in ends)
    assert ((lower <= table["estimate"]) & (table["estimate"] <= upper) & (lower < upper)).all()


def observed_errors(log_likelihood, estimate):
    """Standard errors from second differences of a log-likelihood written out by hand."""
    steps = np.diag(1e-4 * np.abs(estimate))

    def second(a, b):
        corners = (
            i * j * log_likelihood(estimate + i * a + j * b) for i in (1, -1) for j in (1, -1)
        )
        return sum(corners) / (4 * a.sum() * b.sum())

    return np.sqrt(np.linalg.inv([[-second(a, b) for a in steps] for b in steps]).diagonal())


def ratio_limits(log_likelihood, estimate, lowest, highest):
    def excess(x):
        return log_likelihood(estimate) - log_likelihood(x) - FALL

    return [optimize.brentq(excess, estimate, end) for end in (lowest, highest)]


@given(st.floats(-4, 4), st.floats(-1, 1))
def test_a_bent_score_is_where_the_profile_has_fallen_as_far(score, skew):
    (t,) = bend(np.array([score]), np.array([skew]))
    x = skew * t
    fall = t**2 / 2 * (1 + x / 3) if abs(x) < 1e-3 else (np.expm1(x) - x) / skew**2
    assert np.sign(t) == np.sign(score)
    assert fall == pytest.approx(score**2 / 2, rel=1e-4)


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize(("priors", "dwell"), [("weak", 13.74), ("flat", 22.04)])
def test_earthquake_intervals_contain_their_estimates(shared, priors, dwell):
    model = ppl.HMM(3, {"n": "poisson"}, initial="stationary", priors=priors)
    fit = model.fit(shared.data("earthquakes.csv"))
    times = fit.dwell_times()
    assert times["estimate"].iloc[0] == pytest.approx(dwell, abs=0.01)
    # The estimate is well inside: the interval has not merely been stretched to reach it.
    assert (1.5 * times["lower"] < times["estimate"]).all()
    assert (1.5 * times["estimate"] < times["upper"]).all()
    for prob in (0.1, 0.89):
        assert_contains(fit.dwell_times(prob=prob))
        assert_contains(fit.stationary(prob=prob))
    assert_contains(fit.summary(), ENDS)
    assert_contains(fit.summary(ci_prob=0.1), ["eti10_lb", "eti10_ub"])


@pytest.mark.parametrize("method", ["em", pytest.param("map", marks=pytest.mark.slow)])
def test_fedfunds_has_the_published_standard_errors(shared, method):
    published = shared.reference("published")["statsmodels 0.15.0"]["fedfunds_level"]
    # The published model has one variance for both states.
    fixed = {"fedfunds_scale": published["estimates"]["sigma2"] ** 0.5}
    model = ppl.HMM(2, {"fedfunds": "normal"}, initial="stationary", priors="flat", fixed=fixed)
    errors = model.fit(shared.data("fedfunds.csv"), method).summary()["sd"]
    np.testing.assert_allclose(
        errors[["transition[0, 0]", "transition[1, 0]", "fedfunds_loc[0]", "fedfunds_loc[1]"]],
        [published["standard_errors"][k] for k in ("p[0->0]", "p[1->0]", "const[0]", "const[1]")],
        rtol=0.003,
    )


def test_a_mixtures_standard_errors_are_those_of_the_observed_information():
    y = Y[:70]
    table = ppl.GaussianMixture(2, "diagonal", priors="flat").fit(y).summary().iloc[1:]

    def log_likelihood(x):
        densities = stats.norm.pdf(y[:, None], x[1:3], np.sqrt(x[3:]))
        return np.log(densities @ [1 - x[0], x[0]]).sum()

    wanted = observed_errors(log_likelihood, table["estimate"].to_numpy())
    np.testing.assert_allclose(table["sd"], wanted, rtol=0.003)


@pytest.mark.slow
@pytest.mark.ci
def test_intervals_are_likelihood_ratio_intervals_up_to_the_boundary():
    y = pd.Series(pd.Categorical(["a"] * 97 + ["b"] * 3, list("abc")))
    table = ppl.HMM(1, "categorical", priors="flat").fit(y).summary("y_probs")
    assert_contains(table, ENDS)
    rare, unseen = table.iloc[1], table.iloc[2]
    wanted = ratio_limits(lambda p: stats.binom.logpmf(3, 100, p), 0.03, 1e-6, 0.5)
    np.testing.assert_allclose(rare[ENDS], wanted, rtol=0.06)
    assert rare["sd"] == pytest.approx(np.sqrt(0.03 * 0.97 / 100), rel=0.01)
    assert unseen["eti89_lb"] < 1e-12
    assert unseen["eti89_ub"] == pytest.approx(1 - np.exp(-FALL / 100), rel=0.15)
    assert 0.002 < unseen["sd"] < 0.01


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.filterwarnings("ignore::ppl_models.FitWarning")
def test_other_boundaries_have_one_sided_intervals():
    rng = np.random.default_rng(0)

    def row(model, y, entry):
        table = model.fit(y).summary()
        assert_contains(table.loc[[entry]], ENDS)
        return table.loc[entry]

    counts = np.r_[np.zeros(40), 1 + rng.poisson(8, 40)]
    rate = row(ppl.HMM(2, "poisson", priors="flat"), counts, "y_rate[0]")
    assert rate["eti89_ub"] == pytest.approx(FALL / 40, rel=0.2)

    tied = np.r_[np.zeros(40), rng.normal(5, 1, 40)]
    for model, entry in [
        (ppl.HMM(2, "normal", priors="flat"), "y_scale[0]"),
        (ppl.GaussianMixture(2, "diagonal", priors="flat"), "covariance[0, 0]"),
    ]:
        floor = row(model, tied, entry)
        assert floor["eti89_ub"] < 2 * floor["estimate"]

    freedom = row(ppl.HMM(1, "student_t", priors="flat"), rng.uniform(size=80), "y_df[0]")
    assert np.isnan(freedom["sd"]) and 5 < freedom["eti89_lb"] < 100


@pytest.mark.slow
def test_a_programs_scale_at_zero_has_an_upper_limit():
    y = 0.5 * np.random.default_rng(0).normal(size=50)

    def program():
        extra = numpyro.sample("extra", dist.HalfNormal(100))
        numpyro.sample("y", dist.Normal(0, (1 + extra) ** 0.5), obs=y)

    table = ppl.infer(program, method="map").summary()
    assert_contains(table, ENDS)

    def log_likelihood(extra):
        return stats.norm.logpdf(y, 0, np.sqrt(1 + extra)).sum()

    wanted = optimize.brentq(lambda x: log_likelihood(0) - log_likelihood(x) - FALL, 0, 10)
    assert table["eti89_ub"].item() == pytest.approx(wanted, rel=0.2)


@pytest.mark.slow
def test_what_depends_on_a_flat_direction_has_no_interval():
    frame = pd.DataFrame({"y": Y, "x": 1.0})
    fit = ppl.HMM(2, {"y": "normal"}, transition="x", priors="flat").fit(frame)
    assert_contains(fit.dwell_times({"x": 1.0}))
    assert fit.dwell_times({"x": 2.0})[["lower", "upper"]].isna().all(axis=None)


def test_even_narrow_intervals_contain_the_estimate():
    fit = two_states()
    assert_contains(fit.summary(ci_prob=0.05), ["eti5_lb", "eti5_ub"])
    assert_contains(fit.dwell_times(prob=0.05))
    assert_contains(fit.stationary(prob=0.05))


def test_a_rare_label_draws_a_note_and_ample_data_none():
    assert "rough_intervals" not in two_states().diagnose().codes
    y = np.random.default_rng(0).normal(8 * (np.arange(200) < 6))
    fit = two_states().model.fit(y)
    assert fit.trustworthy
    assert "state 'high' rests on only 6.0 observations" in str(fit.diagnose())


@pytest.mark.slow
def test_a_curved_ridge_draws_a_note():
    def program():
        x = numpyro.sample("x", dist.Normal(0, 1))
        numpyro.sample("y", dist.Normal(x**2, 0.2))

    assert "rough_intervals" in ppl.infer(program, method="map").diagnose().codes


def test_a_rounded_summary_rounds_its_standard_errors():
    exact, rounded = two_states().summary(), two_states().summary(round_to=2)
    pd.testing.assert_frame_equal(rounded.iloc[:, 1:], exact.iloc[:, 1:].round(2))


def test_derive_agrees_with_the_summary_and_labels_its_rows():
    fit = two_states()
    table = fit.derive(lambda p: {"moves": p["transition"], "gap": np.diff(p["y_loc"]).item()})
    summary = fit.summary("transition")
    assert table.index.tolist() == [*summary.index.str.replace("transition", "moves"), "gap"]
    np.testing.assert_allclose(table.iloc[:4], summary[["estimate", *ENDS]], rtol=0.02)
    error = np.hypot(*fit.summary("y_loc")["sd"])
    gap = table.loc["gap"]
    np.testing.assert_allclose(
        gap.iloc[1:], stats.norm.interval(0.89, gap["estimate"], error), atol=0.1 * error
    )


def test_derive_on_known_parameters_gives_each_kind_of_result_its_index():
    fit = ppl.datasets.simulate_casino().truth
    assert fit.derive(lambda p: p["initial"][0]).to_dict() == {"estimate": {"value": 0.5}}
    assert fit.derive(lambda p: p["initial"]).index.tolist() == ["fair", "loaded"]
    assert fit.derive(lambda p: p["transition"]).loc[("fair", "loaded"), "estimate"] == 0.05
    assert fit.derive(lambda p: p["initial"].to_series() > 0)["estimate"]["fair"] == 1
    assert fit.derive(lambda p: p[["initial"]]).index[1] == "initial[loaded]"
    assert fit.derive(lambda p: [1, 2])["estimate"].tolist() == [1, 2]
    fit.derive(lambda p: np.negative(p["initial"].values, out=p["initial"].values))
    assert (fit.params["initial"] == 0.5).all()


@pytest.mark.parametrize(
    ("function", "prob", "message"),
    [
        ("y_loc", 0.89, "needs a function"),
        (lambda p: None, 0.89, "real numbers"),
        (lambda p: 1.0, 89, "between 0 and 1"),
        (lambda p: np.flatnonzero(p["y_scale"].values > 1), 0.89, "as many numbers"),
    ],
)
def test_derive_refuses_what_it_cannot_use(function, prob, message):
    with pytest.raises(ppl.DataError, match=message):
        two_states().derive(function, prob)


@pytest.mark.slow
def test_derive_on_a_posterior_averages_its_draws():
    fit = two_states().model.fit(Y, "svi")
    table = fit.derive(lambda p: p["y_scale"] ** 2, 0.5)
    draws = fit.draws["y_scale"].reshape(-1, 2) ** 2
    wanted = [draws.mean(0), *np.quantile(draws, [0.25, 0.75], 0)]
    np.testing.assert_allclose(table.T, wanted, rtol=1e-3)


@pytest.mark.slow
def test_derive_serves_a_topic_model():
    corpus = ppl.datasets.simulate_corpus().data
    assert_contains(ppl.LDA(2).fit(corpus).derive(lambda p: p["topics"].max("word")))
