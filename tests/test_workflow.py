"""From prior check to comparison and calibration."""

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy.special import logsumexp
from scipy.stats import kstest, norm

import ppl_models as ppl
from ppl_models.inference import pareto
from ppl_models.results import loo

PANEL, TRUTH, _ = ppl.datasets.simulate_panel(200, 20, seed=3)
NORMAL = ppl.HMM(2, "normal")
SERIES = PANEL["rt"].head(300)

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.fixture(scope="module")
def panel_fit():
    return TRUTH.model.fit(PANEL, "nuts", chains=2)


@pytest.fixture(scope="module")
def series_fit():
    return NORMAL.fit(SERIES, "nuts", chains=2)


@pytest.fixture(params=["panel_fit", "series_fit"])
def fit(request):
    return request.getfixturevalue(request.param)


@pytest.mark.slow
@pytest.mark.ci
def test_arviz_statistics_work_unchanged(fit):
    theirs, ours = az.loo(fit.idata, pointwise=True), fit.loo()
    assert theirs.n_data_points == ours.n_data_points == (200 if fit.model.sequence else 300)
    assert (ours.elpd, ours.se, ours.p) == pytest.approx(
        (theirs.elpd, theirs.se, theirs.p), abs=0.02
    )
    assert az.compare({"a": fit.idata, "b": fit.idata}).shape[0] == 2
    (pit,) = az.loo_pit(fit.idata).data_vars.values()
    assert kstest(pit, "uniform").pvalue > 0.01
    sensitivity = az.psense_summary(
        fit.idata, var_names=[name for name in fit.params if name.endswith("loc")]
    )
    assert (sensitivity["prior"] < 0.05).all()
    assert (sensitivity["likelihood"] > 0.05).all()


@pytest.mark.slow
@pytest.mark.ci
def test_arviz_plots_work_unchanged(series_fit):
    plots = [
        az.plot_trace_dist(series_fit.idata, var_names=["y_loc"]),
        az.plot_rank(series_fit.idata, var_names=["y_loc"]),
        az.plot_energy(series_fit.idata),
        az.plot_loo_pit(series_fit.idata),
        az.plot_ppc_dist(series_fit.idata, num_samples=5),
        az.plot_ppc_dist(series_fit.posterior_predictive(), num_samples=5),
        az.plot_ppc_dist(
            NORMAL.prior_predictive(SERIES, draws=50), group="prior_predictive", num_samples=5
        ),
    ]
    assert all(any(ax.has_data() for ax in plot.viz["figure"].item().axes) for plot in plots)
    plt.close("all")


def test_replicates_resemble_the_data_whichever_draws_are_read(panel_fit):
    replicates = panel_fit.posterior_predictive()["posterior_predictive"]
    some = replicates["rt"].isel(chain=1, draw=[3, 700]).values
    np.testing.assert_array_equal(
        some[1], replicates["rt"].isel(chain=1, draw=slice(695, 705)).values[5]
    )
    assert some.std(1) == pytest.approx([PANEL["rt"].std()] * 2, rel=0.05)
    assert replicates["answer"][0, 0].mean() == pytest.approx(
        (PANEL["answer"] == "wrong").mean(), abs=0.04
    )


def test_prior_draws_follow_the_stated_priors():
    prior = NORMAL.prior_predictive(SERIES, draws=2000)["prior"]
    sd = SERIES.std(ddof=0)
    assert kstest(prior["y_loc"].values.ravel(), norm(SERIES.mean(), 2.5 * sd).cdf).pvalue > 0.01
    assert kstest(prior["y_scale"].values.ravel(), "gamma", (2, 0, sd / 2)).pvalue > 0.01
    assert kstest(prior["transition"].values[..., 0].ravel(), "beta", (1.5, 1.5)).pvalue > 0.01


@pytest.mark.filterwarnings("ignore::ppl_models.FitWarning")
def test_psis_agrees_with_real_refits():
    data = PANEL["rt"].to_numpy()[:240].reshape(12, 20)
    result = NORMAL.fit(data, "nuts").loo(refit=False)
    for i in range(12):
        refit = NORMAL.fit(np.delete(data, i, 0), "nuts", chains=2)
        scores = refit.problem.on(data[i]).log_likelihoods(refit._sample(None))
        assert result.elpd_i[i] == pytest.approx(logsumexp(scores) - np.log(len(scores)), abs=0.12)


def test_units_with_high_k_are_really_held_out():
    data = PANEL["rt"].to_numpy()[:240].reshape(12, 20).copy()
    data[5] += 1.5
    fit = NORMAL.fit(data, "nuts")
    with pytest.warns(ppl.FitWarning, match="Pareto k is above 0.70 for [12] of 12"):
        rough = fit.loo(refit=False)
    refitted, without = fit.loo(), NORMAL.fit(np.delete(data, 5, 0), "nuts")
    scores = without.problem.on(data[5]).log_likelihoods(without._sample(None))
    exact = logsumexp(scores) - np.log(len(scores))
    assert not refitted.warning
    assert refitted.influence_pareto_k[5] > 0.7
    assert abs(refitted.elpd_i[5] - exact) < abs(rough.elpd_i[5] - exact)
    reliable = rough.pareto_k <= 0.7
    np.testing.assert_array_equal(refitted.elpd_i[reliable], rough.elpd_i[reliable])


def test_loo_through_a_file_equals_loo_in_memory(series_fit, monkeypatch):
    in_memory = series_fit.loo()
    monkeypatch.setattr(loo, "_BLOCK_ENTRIES", 2000 * 70)
    np.testing.assert_allclose(series_fit.loo().elpd_i, in_memory.elpd_i, rtol=1e-12)


def test_select_finds_the_true_size_by_every_criterion():
    y = np.repeat([0, 5] * 10, 15) + np.random.default_rng(0).normal(size=300)
    for criterion in ("bic", "icl"):
        selection = ppl.select([ppl.HMM(k, "normal") for k in (1, 2, 3)], y, criterion)
        assert selection.best.model.n_states == 2
        assert selection.table[criterion].is_monotonic_increasing
        assert selection.table["aic"].iloc[0] == selection.best.aic


@pytest.mark.slow
@pytest.mark.ci
def test_posteriors_are_compared_by_elpd(series_fit):
    table = ppl.compare({"one": ppl.HMM(1, "normal").fit(SERIES, "svi"), "two": series_fit})
    assert table.index.tolist() == ["two", "one"]
    assert table.loc["two", "elpd"] == pytest.approx(series_fit.loo().elpd)


@pytest.mark.parametrize("other", [SERIES[1:], SERIES * 2, SERIES[::-1]])
def test_fits_of_different_data_are_refused(series_fit, other):
    with pytest.raises(ppl.DataError, match="different data"):
        ppl.compare({"a": series_fit, "b": NORMAL.fit(other)})


def test_select_refuses_models_of_different_columns():
    with pytest.raises(ppl.DataError, match="different data"):
        ppl.select([TRUTH.model, ppl.HMM(2, {"rt": "normal"})], PANEL)


def heavy_tailed(truth, seed):
    """Student-t noise where the model says normal."""
    frame = truth.simulate(seed=seed, states=True)
    state = frame.pop("hidden_state")
    noise = np.random.default_rng(seed).standard_t(3, len(frame))
    return frame.assign(y=truth.values["y_loc"][state] + truth.values["y_scale"][state] * noise)


@pytest.mark.slow
@pytest.mark.ci
def test_calibration_compiles_once_and_tells_right_from_wrong(compilations):
    model, y = ppl.HMM(1, "normal"), SERIES.head(100)
    right = ppl.calibrate(model, y, replicates=60, chains=1, draws=200)
    n_compiled = len(compilations)
    wrong = ppl.calibrate(model, y, replicates=60, chains=1, draws=200, simulate=heavy_tailed)
    assert right.passed, right
    assert "y_scale[0]" in wrong.failures
    assert len(compilations) == n_compiled <= 10
    assert sum(ax.has_data() for ax in right.plot().viz["figure"].item().axes) == 3
    plt.close("all")


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize(
    ("model", "simulate"),
    [
        (ppl.HMM(2, "normal", sequence="subject"), None),
        (ppl.HMM(2, "normal", transition="reward", sequence="subject"), None),
        (ppl.HMM(2, "normal", sequence="subject"), heavy_tailed),
    ],
    ids=["normal", "covariate", "wrong"],
)
def test_default_nuts_is_calibrated(model, simulate):
    result = ppl.calibrate(
        model, PANEL.head(200).rename(columns={"rt": "y"}), replicates=200, simulate=simulate
    )
    assert result.passed == (simulate is None), result


@pytest.mark.parametrize(("n_draws", "r_eff"), [(100, 1.0), (4000, 0.4)])
def test_pareto_smoothing_gives_arvizs_numbers(n_draws, r_eff):
    scales = np.array([[0.01], [0.3], [1], [3]])
    log_likelihoods = -scales * np.random.default_rng(0).chisquare(1, (4, n_draws))
    log_weights, k = array_stats.psislw(log_likelihoods, r_eff=r_eff)
    wanted = logsumexp(log_weights + log_likelihoods, 1), k
    np.testing.assert_allclose(pareto.smooth(-log_likelihoods, r_eff), wanted, rtol=1e-9)
