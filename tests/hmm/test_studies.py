"""Known states, weights, stationary starts, forecasts, residuals, pooling and mixtures."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats
from scipy.special import logsumexp

import ppl_models as ppl
from ppl_models.inference.marginal import marginal_of
from tests.hmm import oracle

PANEL, TRUTH, STATES = ppl.datasets.simulate_panel(12, 40)
VALUES = oracle.random_values(np.random.default_rng(5), 3)
KNOWN = ppl.HMM(3, "normal").with_params(**VALUES)
Y = [0.3, -1.0, 2.0, np.nan, 0.5]


@pytest.mark.parametrize("zeros", [False, True])
def test_sampled_paths_follow_the_posterior_across_lanes(zeros):
    values = VALUES | ({"transition": [[0.5, 0.3, 0.2], [0, 0.6, 0.4], [0, 0, 1]]} if zeros else {})
    fit, exact = ppl.HMM(3, "normal").with_params(**values), oracle.paths_of(values, Y)
    paths = fit.sample_paths(Y, 20_000).to_numpy()
    frequencies = np.bincount(3 ** np.arange(5)[::-1] @ paths, minlength=3**5) / 20_000
    assert np.abs(frequencies - exact.weights).max() < 0.01
    assert (frequencies[exact.weights == 0] == 0).all()
    np.testing.assert_allclose(np.eye(3)[paths].mean(1), exact.smoothed, atol=0.012)


def test_forecasts_equal_brute_force():
    forecast, ahead = (
        KNOWN.forecast([Y, Y[:2]], 3, prob=0.8),
        oracle.paths_of(VALUES, Y + [np.nan] * 3).smoothed[-3:],
    )
    np.testing.assert_allclose(forecast.loc[0].filter(like="state_"), ahead, atol=1e-12)
    np.testing.assert_allclose(forecast.loc[0, "y_mean"], ahead @ VALUES["y_loc"], atol=1e-12)
    for limit, level in (("y_lower", 0.1), ("y_upper", 0.9)):
        exact = [
            optimize.brentq(
                lambda y: weights @ stats.norm.cdf(y, VALUES["y_loc"], VALUES["y_scale"]) - level,
                -20,
                20,
            )
            for weights in ahead
        ]
        np.testing.assert_allclose(forecast.loc[0, limit], exact, atol=0.05)
    np.testing.assert_allclose(forecast.loc[1, "y_mean"], KNOWN.forecast(Y[:2], 3)["y_mean"])


@pytest.mark.slow
@pytest.mark.ci
def test_forecasts_use_future_covariates_and_do_not_guess_them():
    past, future = PANEL.query("trial < 37"), PANEL.query("trial >= 37")
    forecast = TRUTH.forecast(past, 3, future=future[["subject", "trial", "reward"]][::-1])
    blanked = TRUTH.state_probabilities(
        pd.concat([past, future.assign(rt=np.nan, answer=None)])
    ).loc[future.index]
    np.testing.assert_allclose(forecast[["state_guessing", "state_thinking"]], blanked, atol=1e-12)
    np.testing.assert_allclose(forecast["answer_right"], blanked @ np.array([0.5, 0.9]), atol=1e-12)
    np.testing.assert_allclose(TRUTH.forecast(past), forecast.xs(1, level="ahead"), atol=0.1)
    with pytest.raises(ppl.DataError, match="future values of 'reward'"):
        TRUTH.forecast(past, 2)


@pytest.mark.slow
@pytest.mark.ci
def test_residuals_are_normal_under_the_true_model_only():
    data = ppl.datasets.simulate_panel(60, 60).data
    right, wrong = TRUTH.residuals(data), ppl.HMM(1, {"rt": "normal"}).fit(data).residuals()
    assert min(stats.kstest(right[name], "norm").pvalue for name in right) > 0.01
    assert stats.kstest(TRUTH.residuals(data, "ordinary")["rt"], "norm").pvalue > 0.01
    assert abs(right["rt"].autocorr()) < 0.04
    assert stats.kstest(wrong["rt"], "norm").pvalue < 1e-6
    assert wrong["rt"].autocorr() > 0.3
    past = oracle.paths_of(VALUES, [*Y[:2], np.nan]).smoothed[-1]
    assert KNOWN.residuals(Y)["y"][2] == pytest.approx(
        stats.norm.ppf(past @ stats.norm.cdf(Y[2], VALUES["y_loc"], VALUES["y_scale"]))
    )


def test_long_run_quantities_along_a_covariate():
    grid = pd.DataFrame({"reward": [0.0, 0.5, 1.0]})
    moves = TRUTH.transition_matrix(grid).values
    np.testing.assert_allclose(
        TRUTH.stationary(grid)["estimate"], np.linalg.matrix_power(moves, 5000)[:, 0].ravel()
    )
    np.testing.assert_allclose(
        TRUTH.dwell_times(grid)["estimate"], 1 / (1 - np.einsum("rkk->rk", moves).ravel())
    )
    fit = TRUTH.model.fit(PANEL)
    for method in ("stationary", "dwell_times"):
        table, truth = (
            getattr(fit, method)(grid, prob=0.99),
            getattr(TRUTH, method)(grid)["estimate"],
        )
        assert truth.between(table["lower"], table["upper"]).all()
        assert (table["upper"] < 10 * table["estimate"]).all()
    with pytest.raises(ppl.DataError, match="never leaves"):
        KNOWN.model.with_params(**VALUES | {"transition": np.eye(3)}).stationary()


@pytest.mark.slow
@pytest.mark.ci
def test_known_states_pin_the_labels_and_wholly_known_ones_give_counts():
    model = ppl.HMM(
        ["thinking", "guessing"], {"rt": "normal"}, sequence="subject", known="seen", priors="flat"
    )
    some = model.fit(PANEL.assign(seen=STATES.where(PANEL["trial"] == 5)))
    np.testing.assert_allclose(some.params["rt_loc"], [6.4, 5.5], atol=0.06)
    assert (some.decode() == STATES)[PANEL["trial"] == 5].all()
    assert (some.decode(PANEL) == STATES).mean() > 0.95
    every = model.fit(PANEL.assign(seen=STATES))
    np.testing.assert_allclose(every.params["rt_loc"], PANEL["rt"].groupby(STATES).mean()[::-1])
    counts = pd.crosstab(STATES, STATES.groupby(PANEL["subject"]).shift(-1), normalize="index")
    np.testing.assert_allclose(every.params["transition"], counts.iloc[::-1, ::-1])


@pytest.mark.parametrize("method", ["em", "map"])
@pytest.mark.slow
@pytest.mark.ci
def test_a_weight_of_two_is_the_sequence_twice(method):
    def model(**options):
        return ppl.HMM(
            2,
            TRUTH.model.emissions,
            transition="reward",
            sequence="subject",
            priors="flat",
            **options,
        )

    weighted = model(weights="w").fit(
        PANEL.assign(w=PANEL["subject"].map({0: 2, 1: 0}).fillna(1)), method
    )
    repeated = model().fit(
        pd.concat([PANEL.query("subject != 1"), PANEL.query("subject == 0").assign(subject=99)]),
        method,
    )
    assert (weighted.log_likelihood, weighted.bic) == pytest.approx(
        (repeated.log_likelihood, repeated.bic), abs=1e-5
    )
    for name, value in repeated.values.items():
        np.testing.assert_allclose(weighted.values[name], value, atol=1e-3)
    np.testing.assert_allclose(
        weighted.state_probabilities(), repeated.state_probabilities(PANEL), atol=1e-3
    )


@pytest.mark.parametrize("transition", [None, pytest.param("reward", marks=pytest.mark.slow)])
def test_a_stationary_start(transition):
    model = ppl.HMM(
        2, {"rt": "normal"}, initial="stationary", transition=transition, sequence="subject"
    )
    fit, first = model.fit(PANEL), PANEL.head(1)
    assert "initial" not in fit.params
    assert fit.history[-1] == pytest.approx(model.fit(PANEL, "map").history[-1], abs=1e-5)
    np.testing.assert_allclose(
        fit.state_probabilities(first.assign(rt=np.nan)).iloc[0], fit.stationary(first)["estimate"]
    )


POOLED = ppl.HMM(
    2,
    {"y": ppl.Emission("normal", loc="(1 | subject)")},
    transition="(1 | subject)",
    sequence="subject",
    order="trial",
)


@pytest.fixture(scope="module")
def study():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"subject": np.repeat(np.arange(40), 100), "trial": np.tile(np.arange(100), 40), "y": 0.0}
    )
    leaving = 1 - np.eye(2)
    truth = POOLED.with_params(
        frame,
        initial=[0.5, 0.5],
        transition_coef=-2 * leaving[:, None],
        transition_sd=0.8 * leaving,
        transition_z=rng.normal(size=(40, 2, 2)) * leaving,
        y_loc_coef=[[0], [3.5]],
        y_loc_sd=0.5,
        y_loc_z=rng.normal(size=(40, 2)),
        y_scale=1,
    )
    data = truth.simulate()
    return truth, data, POOLED.fit(data.query("trial < 70"))


@pytest.mark.slow
@pytest.mark.ci
def test_pooling_recovers_the_sds_and_predicts_best(study):
    truth, data, fit = study
    past, plain = data.query("trial < 70"), ppl.HMM(2, "normal", sequence="subject", order="trial")
    assert fit.converged
    assert fit.n_parameters == 11
    np.testing.assert_allclose(fit.params["y_loc_sd"], 0.5, rtol=0.25)
    np.testing.assert_allclose(fit.values["transition_sd"][[0, 1], [1, 0]], 0.8, rtol=0.4)
    assert (
        np.corrcoef(
            fit.random_effects()["y_loc"].values.ravel(),
            truth.random_effects()["y_loc"].values.ravel(),
        )[0, 1]
        > 0.85
    )
    together, apart = plain.fit(past), plain.fit(past, by="subject")
    held_out = {
        "partial": fit.score(data) - fit.score(past),
        "complete": together.score(data) - together.score(past),
        "none": sum(
            apart[key].score(rows) - apart[key].log_likelihood
            for key, rows in data.groupby("subject")
        ),
    }
    assert held_out["partial"] > max(held_out["complete"], held_out["none"]) + 5
    assert fit.bic < together.bic
    assert (fit.summary()["sd"] > 0).all()


def test_the_marginal_s_gradient_matches_its_value(study):
    marginal = marginal_of(study[2].problem)
    z = marginal.unconstrain(study[2].values) + 0.05
    direction = np.random.default_rng(0).normal(size=len(z))
    ahead, behind = (
        marginal.evaluate(z + step * direction, jacobian=False).value for step in (1e-4, -1e-4)
    )
    assert marginal.evaluate(z, jacobian=False).gradient @ direction == pytest.approx(
        (ahead - behind) / 2e-4, rel=1e-4
    )


@pytest.mark.slow
def test_new_subjects_are_integrated_over(study, tmp_path):
    _, data, fit = study
    rows, rng = data.query("subject == 3").assign(subject=-1), np.random.default_rng(0)
    assert (fit.decode(rows) == fit.decode(rows.assign(subject=3))).mean() > 0.95
    assert not np.allclose(
        fit.transition_matrix({"subject": 3}), fit.transition_matrix({"subject": -1})
    )
    np.testing.assert_array_equal(
        fit.transition_matrix(), fit.transition_matrix({"subject": -1})[0]
    )
    draws = {
        name: np.broadcast_to(value, (20_000, *value.shape)) for name, value in fit.values.items()
    }
    draws |= {name: rng.normal(size=draws[name].shape) for name in ("transition_z", "y_loc_z")}
    scores = fit.problem.on(rows.head(30).assign(subject=0)).log_likelihoods(draws)
    assert fit.score(rows.head(30)) == pytest.approx(
        logsumexp(scores) - np.log(len(scores)), abs=0.15
    )
    fit.save(tmp_path / "fit.nc")
    assert ppl.load(tmp_path / "fit.nc").simulate(rows).equals(fit.simulate(rows))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ppl_models.FitWarning")
@pytest.mark.parametrize("method", ["svi", "nuts"])
def test_posterior_engines_agree_with_the_integrated_fit(study, method):
    _, data, fit = study
    posterior = POOLED.fit(data.query("trial < 70"), method)
    summary = posterior.summary(var_names=["y_loc_sd", "transition_sd", "y_loc_coef"])
    assert posterior.converged, posterior.diagnose()
    assert (
        (summary["mean"] - fit.summary()["estimate"][summary.index]).abs() < summary["sd"]
    ).all()


def test_a_mixture_separates_sequences_by_their_dynamics():
    parts = [
        ppl.HMM(2, "normal").with_params(
            initial=[0.5, 0.5],
            transition=np.where(np.eye(2), stay, 1 - stay),
            y_loc=[0, 4],
            y_scale=1,
        )
        for stay in (0.9, 0.3)
    ]
    data = np.vstack(
        [part.simulate(np.zeros((n, 30))) for part, n in zip(parts, (20, 10), strict=True)]
    )
    fit = ppl.HMMMixture(2, 2, "normal").fit(data)
    clusters = fit.predict()
    assert clusters.tolist() == [clusters[0]] * 20 + [1 - clusters[0]] * 10
    blocks = [slice(0, 2), slice(2, 4)]
    scores = [
        oracle.forward(
            oracle.log(fit.values["initial"][b]),
            oracle.log(fit.values["transition"][b, b]),
            oracle.normal(data[0], fit.values["y_loc"][b], fit.values["y_scale"][b]),
        )
        for b in blocks
    ]
    assert fit.score(data[:1]) == pytest.approx(logsumexp(scores))
    assert fit.stationary()["estimate"].sum() == pytest.approx(2)
    assert fit.diagnose().codes == []


@pytest.mark.slow
@pytest.mark.parametrize("make", [partial(ppl.HMM, 5), partial(ppl.HMMMixture, 2, 4)])
def test_biofam_as_three_channels(shared, make):
    frame, emissions = (
        shared.data("biofam3c.csv.gz"),
        dict.fromkeys(["married", "children", "left"], "categorical"),
    )
    fit = make(emissions, sequence="sequence_id", order="sequence_order").fit(frame)
    independent = sum(
        (counts * np.log(counts / len(frame))).sum()
        for counts in (frame[name].value_counts() for name in emissions)
    )
    assert fit.converged, fit.diagnose()
    assert fit.log_likelihood > independent / 3
    assert not {"empty", "duplicate"} & set(fit.diagnose().codes)


@pytest.mark.parametrize("side", [1, -1])
def test_a_forecast_of_angles_is_circular(side):
    weights, loc, concentration = np.array([0.3, 0.7]), np.array([3.1 * side, 0]), np.array([1, 3])
    known = ppl.HMM(2, "von_mises").with_params(
        initial=weights, transition=[weights] * 2, y_loc=loc + 3, y_concentration=concentration
    )
    mean, lower, upper = known.forecast([0.0], prob=0.5).iloc[0][["y_mean", "y_lower", "y_upper"]]
    grid = np.linspace(mean - np.pi, mean + np.pi, 20_000, endpoint=False)
    mass = weights @ stats.vonmises.pdf(grid, concentration[:, None], loc[:, None] + 3)
    mass /= mass.sum()
    assert mean == pytest.approx(np.angle(mass @ np.exp(1j * grid)), abs=1e-6)
    assert [mass[grid < lower].sum(), mass[grid > upper].sum()] == pytest.approx(
        [0.25] * 2, abs=0.01
    )
