"""Posteriors, cross-validation, keys and Dask."""

import dask.dataframe as dd
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest

import ppl_models as ppl

pytestmark = pytest.mark.slow
EVEN = {"weights": dist.Dirichlet(np.full(2, 4.0))}
LINE = ppl.Emission("normal", loc="x1")


def mixed(n_groups=150):
    """Groups of three rows with a regression and an item, and a covariate of their class."""
    rng, group = np.random.default_rng(0), np.repeat(np.arange(n_groups), 3)
    u = rng.normal(size=n_groups)
    own, x = (u + rng.logistic(size=n_groups) > 0)[group], rng.normal(size=len(group))
    item = np.where(rng.random(len(group)) < 0.2 + 0.6 * own, "yes", "no")
    y = rng.normal(2 * own + np.where(own, x, -x))
    rows = pd.DataFrame({"g": group, "u": u[group], "x1": x, "y": y, "item": item})
    return ppl.Mixture(2, {"y": LINE, "item": "categorical"}, "u", "g"), rows, own


@pytest.mark.ci
def test_calibration_of_latent_classes():
    rows = ppl.datasets.simulate_classes(100, 4, 2).data.drop(columns="age")
    model = ppl.Mixture(2, dict.fromkeys(rows, "categorical"), priors=EVEN)
    result = ppl.calibrate(model, rows, replicates=100, chains=2, draws=300, n_starts=4)
    assert result.passed, result


def test_calibration_of_regressions_in_groups_with_membership():
    model, rows, _ = mixed(30)
    priors = {"membership_coef": dist.Normal(0, 0.7)}
    model = ppl.Mixture(2, model.emissions, "u", "g", priors=priors)
    result = ppl.calibrate(model, rows, replicates=100, chains=2, draws=300, n_starts=4)
    assert result.passed, result


def test_groups_are_left_out_whole(tmp_path):
    model, rows, own = mixed()
    fit = model.fit(rows, "nuts")
    assert (fit.predict() == own).mean() > 0.95
    loo = fit.loo()
    assert loo.n_data_points == 150
    assert loo.p == pytest.approx(fit.n_parameters, abs=2.5)
    held_out = fit.problem.checks().without(np.array([0, 1]))
    left = held_out.log_likelihoods({name: value[None] for name, value in fit.values.items()})
    assert left[0] == pytest.approx(fit.score(rows[rows["g"] > 1]))
    fit.save(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(ppl.load(tmp_path / "fit.nc").profiles(), fit.profiles())
    assert set(model.prior_predictive(rows, draws=5)["prior_predictive"]) == {"y", "item"}


def test_each_key_gets_its_own_fit():
    rows = ppl.datasets.simulate_regressions(240).data.assign(site=list("ab") * 120, w=2.0)
    model = ppl.Mixture(2, LINE)
    fits = model.fit(rows, by="site", weights="w")
    for site, own in rows.groupby("site"):
        assert fits[site].bic == pytest.approx(model.fit(own, weights="w").bic)
    assert fits.apply("predict", rows).index.equals(rows.index)


@pytest.mark.ci
def test_dask_gives_the_fit_in_memory_when_groups_straddle_partitions():
    model, rows, own = mixed()
    rows["label"] = pd.Series(np.where(own, "up", "down")).where(rows["g"] < 4)
    rows = rows.assign(item=rows["item"].where(rows.index % 7 > 0), w=1 + rows.index % 2)
    rows = rows.sample(frac=1, random_state=0, ignore_index=True)
    inputs = {"labels": "label", "weights": "w"}
    fit, lazy = model.fit(rows, **inputs), model.fit(dd.from_pandas(rows, 3), **inputs)
    assert (lazy.n_parameters, lazy.n_observations) == (fit.n_parameters, fit.n_observations)
    for name, value in fit.values.items():
        np.testing.assert_allclose(lazy.values[name], value, atol=2e-3)
    assert lazy.relative_entropy == pytest.approx(fit.relative_entropy, abs=1e-3)
    assert lazy.predict().compute().tolist() == fit.predict().tolist()
    assert lazy.impute().compute()["item"].tolist() == fit.impute()["item"].tolist()
    np.testing.assert_allclose(lazy.shares(), fit.shares(), atol=0.01)


def test_new_subjects_get_their_own_effects():
    rng, subject = np.random.default_rng(0), np.repeat(np.arange(30), 20)
    own, level = rng.integers(2, size=600), rng.normal(0, 1, 30)
    rows = pd.DataFrame({"id": subject, "y": rng.normal(6 * own + level[subject], 0.5)})
    fit = ppl.Mixture(2, ppl.Emission("normal", loc="(1 | id)")).fit(rows[subject < 25])
    np.testing.assert_allclose(fit.values["y_loc_sd"], level[:25].std(), rtol=0.2)
    new = rows[subject >= 25]
    assert fit.predict(new).tolist() == own[subject >= 25].tolist()
    renamed = rows[subject < 25].assign(id=lambda d: d["id"] + 100)
    assert fit.score(renamed) == pytest.approx(fit.log_likelihood, abs=1e-3)
    assert len(fit.simulate(new[["id"]])) == len(new)


def test_a_smooth_of_membership_follows_a_curve():
    rng, age = np.random.default_rng(0), np.linspace(-2, 2, 1500)
    chance = 1 / (1 + np.exp(age**2 - 1.5))
    rows = pd.DataFrame({"age": age, "y": rng.normal(5.0 * (rng.random(1500) < chance))})
    fit = ppl.Mixture(2, "normal", "s(age)").fit(rows)
    found = fit.membership(rows[::100])["estimate"].xs(1, level="component")
    np.testing.assert_allclose(found, chance[::100], atol=0.08)
    assert fit.membership_effects().index.tolist() == [(1, "Intercept"), (1, "age")]


@pytest.mark.parametrize(
    "prior", ["flat", dist.Beta(3, 2), dist.TruncatedNormal(0.5, 0.2, low=0, high=1)]
)
def test_the_bernoulli_m_step_reaches_the_mode(prior):
    rows = 1 * (ppl.datasets.simulate_classes(300, 3, 2).data.drop(columns="age") == "yes")
    items = dict.fromkeys(rows, "bernoulli") | {"q3": ppl.Emission("bernoulli", shared=["probs"])}
    fixed = {"weights": [0.4, 0.6], "q2_probs": [0.2, np.nan]}
    model = ppl.Mixture(2, items, priors={"q1_probs": prior}, fixed=fixed)
    em = model.fit(rows)
    climbed = model.fit(rows, method="map", init=em)
    for name, value in em.params.items():
        np.testing.assert_allclose(value, climbed.params[name], atol=1e-3)
