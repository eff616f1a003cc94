"""Profiles, shares, membership effects, residuals, imputation and simulation."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import entr, softmax

import ppl_models as ppl
from tests.mixture.general import oracle

pytestmark = [pytest.mark.slow, pytest.mark.ci]


@pytest.fixture(scope="module")
def survey():
    simulated = ppl.datasets.simulate_classes(3000, 6, 2, seed=1)
    return simulated, simulated.truth.model.fit(simulated.data)


def test_one_class_has_the_classical_intervals_and_chi_squared():
    rng = np.random.default_rng(0)
    a = rng.integers(3, size=2000)
    rows = pd.DataFrame({"a": a, "b": rng.random(2000) < 0.3 + 0.05 * a, "y": rng.normal(a)})
    emissions = {"a": "categorical", "b": "bernoulli", "y": "normal"}
    fit = ppl.Mixture(1, emissions, priors="flat").fit(rows)
    table = fit.profiles(prob=0.95).droplevel("component")
    for entry, values in [
        (("a", 1), a == 1),
        (("b", "mean"), rows["b"]),
        (("y", "mean"), rows["y"]),
    ]:
        error = np.std(values) / np.sqrt(2000)
        wanted = np.mean(values) + 1.96 * error * np.array([0, -1, 1])
        np.testing.assert_allclose(table.loc[entry], wanted, atol=0.15 * error)
    residuals = fit.bivariate_residuals()
    wanted = stats.chi2_contingency(pd.crosstab(rows["a"], rows["b"]))
    assert residuals.loc[("a", "b")].tolist() == pytest.approx(
        [wanted.statistic, wanted.dof, wanted.statistic / wanted.dof], rel=1e-5
    )
    assert (residuals.index[0], residuals["df"].iloc[0]) == (("a", "y"), 6)
    assert np.isnan(fit.relative_entropy)


def test_reports_recover_the_truth(survey):
    simulated, fit = survey
    for report in ("profiles", "membership_effects"):
        table, truth = getattr(fit, report)(prob=0.999), getattr(simulated.truth, report)()
        assert truth["estimate"].between(table["lower"], table["upper"]).all()
    ages = pd.DataFrame({"age": [20, 80]}, ["young", "old"])
    wanted = softmax(np.array([[1, 20], [1, 80]]) @ fit.values["membership_coef"], 1)
    np.testing.assert_allclose(fit.membership(ages)["estimate"].unstack().loc[ages.index], wanted)
    np.testing.assert_allclose(fit.shares()["estimate"], fit.predict_proba().mean(), atol=1e-4)
    swapped = fit.membership_effects(reference=1)["estimate"].to_numpy()
    np.testing.assert_allclose(swapped, -fit.membership_effects()["estimate"])
    wanted = 1 - entr(fit.predict_proba().to_numpy()).sum() / (3000 * np.log(2))
    assert fit.relative_entropy == pytest.approx(wanted)


def test_residuals_find_the_one_dependent_pair(survey):
    simulated, fit = survey
    rng, rows = np.random.default_rng(0), simulated.data.copy()
    assert fit.bivariate_residuals()["residual"].max() < 4
    rows["q2"] = rows["q2"].where(rng.random(3000) < 0.7, rows["q1"])
    residuals = fit.model.fit(
        rows.assign(q3=rows["q3"].where(rng.random(3000) < 0.8))
    ).bivariate_residuals()
    assert residuals.index[0] == ("q1", "q2") and residuals["residual"].iloc[0] > 10


def test_the_plots_draw_the_tables(survey):
    _, fit = survey
    ax, table = fit.plot_profiles(), fit.profiles().xs("yes", level="level")
    assert [label.get_text() for label in ax.get_yticklabels()][:2] == ["q1: yes", "q2: yes"]
    points = [line.get_xdata() for line in ax.lines if line.get_marker() == "o"]
    np.testing.assert_allclose(np.transpose(points), table["estimate"].unstack())
    ax = fit.plot_membership(values=[20, 80])
    wanted = fit.membership({"age": [20, 80]})["estimate"].unstack()
    np.testing.assert_allclose(np.transpose([line.get_ydata() for line in ax.lines]), wanted)
    lines = ppl.datasets.simulate_regressions()
    for line, (intercept, slope) in zip(
        lines.truth.plot_clusters(lines.data).lines, lines.truth.values["y_loc_coef"], strict=True
    ):
        np.testing.assert_allclose(line.get_ydata(), intercept + slope * line.get_xdata())
    plt.close("all")


def test_imputation_fills_only_the_missing_cells():
    rows = oracle.frame(0)
    known = oracle.model().with_params(**oracle.VALUES)
    filled, posterior = known.impute(rows), known.predict_proba(rows).to_numpy()
    design = np.column_stack([np.ones(len(rows)), rows["x"]])
    wanted = {
        "b": (posterior @ oracle.VALUES["b_probs"]).argmax(1),
        "n": (posterior * np.exp(design @ oracle.VALUES["n_rate_coef"].T)).sum(1),
        "z": posterior @ oracle.VALUES["z_loc"],
    }
    for name, means in wanted.items():
        np.testing.assert_allclose(filled[name], rows[name].fillna(pd.Series(means)))
    pd.testing.assert_series_equal(filled["label"], rows["label"])


def test_a_multivariate_normal_answers_as_a_gaussian_mixture():
    rows, truth, _ = ppl.datasets.simulate_clusters(50, 2, 2, separation=2)
    rows, values = rows.mask(np.random.default_rng(0).random(rows.shape) < 0.3), truth.values
    known = ppl.Mixture(2, {("x1", "x2"): "multivariate_normal"}).with_params(
        weights=values["weights"],
        x1_x2_loc=values["loc"],
        x1_x2_covariance_matrix=values["covariance"],
    )
    for method in ("impute", "predict_proba", "score_samples"):
        np.testing.assert_allclose(
            getattr(known, method)(rows), getattr(truth, method)(rows), atol=1e-10
        )


def test_simulated_groups_share_a_component_and_follow_the_model():
    known = oracle.model("g").with_params(**oracle.VALUES)
    design = pd.DataFrame({"g": np.arange(20_000) // 2, "u": 1.0, "x": 2.0})
    rows = known.simulate(design, components=True)
    assert (rows.groupby("g")["component_1"].nunique() == 1).all()
    shares = softmax(oracle.VALUES["membership_coef"].sum(0))
    np.testing.assert_allclose(np.bincount(rows["component_1"]) / 20_000, shares, atol=0.015)
    np.testing.assert_allclose(rows.groupby("component_1")["y"].mean(), [2, -1, -1], atol=0.1)
    assert not rows.equals(known.simulate(design, seed=1, components=True))
    with pytest.raises(ppl.DataError, match="depends on 'u', 'x', 'g'"):
        known.simulate(10)
