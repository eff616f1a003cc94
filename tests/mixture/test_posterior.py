"""Posteriors against published draws, calibration, and the checks built on them."""

import arviz as az
import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC, NUTS
from scipy.special import logsumexp

import ppl_models as ppl
from tests.mixture import oracle

slow = pytest.mark.slow


@pytest.mark.slow
@pytest.mark.ci
def test_nuts_matches_posteriordb(shared):
    reference = shared.reference("posteriordb")["posteriors"]["low_dim_gauss_mix"]["parameters"]
    priors = {
        "weights": dist.Dirichlet(np.full(2, 5.0)),
        "loc": dist.Normal(0, 2),
        # The square of a half-normal of scale 2.
        "covariance": dist.Gamma(0.5, 1 / 8),
    }
    fit = ppl.GaussianMixture(2, priors=priors).fit(shared.data("low_dim_gauss_mix.csv"), "nuts")
    ours = {"theta": fit.draws["weights"][..., 0]}
    for k in (0, 1):
        ours[f"mu[{k + 1}]"] = fit.draws["loc"][..., k, 0]
        ours[f"sigma[{k + 1}]"] = np.sqrt(fit.draws["covariance"][..., k, 0, 0])
    for name, theirs in reference.items():
        assert abs(ours[name].mean() - theirs["mean"]) < 0.07 * theirs["sd"]
        assert ours[name].std() == pytest.approx(theirs["sd"], rel=0.06)
        quantiles = np.quantile(ours[name], [0.05, 0.95]) - [theirs["q05"], theirs["q95"]]
        assert np.abs(quantiles).max() < 0.15 * theirs["sd"]


def test_predictions_average_over_the_draws():
    y, truth, _ = ppl.datasets.simulate_clusters(40, 3, 3, separation=2)
    y, other = oracle.with_gaps(y, 0.3), truth.values | {"loc": truth.values["loc"] + 1}
    draws = {name: np.stack([[value, other[name]]]) for name, value in truth.values.items()}
    fit = type(truth)(truth.problem, truth.values, draws)
    density, shares, means = zip(
        *(oracle.posterior(v, y) for v in (truth.values, other)), strict=True
    )
    np.testing.assert_allclose(fit.score_samples(y), logsumexp(density, 0) - np.log(2), atol=1e-9)
    np.testing.assert_allclose(fit.predict_proba(y), np.mean(shares, 0))
    np.testing.assert_allclose(fit.impute(y), np.mean(means, 0))


@slow
@pytest.mark.ci
@pytest.mark.parametrize("covariance", ["full", "diagonal"])
def test_calibration(covariance):
    y = ppl.datasets.simulate_clusters(100, 2, 2).data
    model = ppl.GaussianMixture(2, covariance, priors={"weights": dist.Dirichlet(np.full(2, 4.0))})
    result = ppl.calibrate(model, y, replicates=150, chains=2, draws=300, n_starts=4)
    assert result.passed, result


@slow
def test_four_chains_agree_on_a_two_layer_model():
    y, truth, _ = ppl.datasets.simulate_deep_clusters(400, 5, seed=5)
    fit = truth.model.fit(y, "nuts")
    first = fit.idata["posterior"].to_dataset()[["weights_1", "loc_1", "loadings_1", "noise_1"]]
    for draws in (first, fit.paths):
        assert max(float(value.max()) for value in az.rhat(draws).data_vars.values()) < 1.01
    found, true = fit.paths["loc"], truth.paths["loc"].values
    errors = (found.mean(("chain", "draw")).values - true[:, None]) / found.std(
        ("chain", "draw")
    ).values
    assert np.abs(errors).max(-1).min(1).max() < 4


@slow
def test_nuts_aligns_components_with_equal_first_means():
    model = ppl.GaussianMixture(2)
    known = model.with_params(weights=[0.5, 0.5], loc=[[0, -2], [0, 2]], covariance=[np.eye(2)] * 2)
    fit = model.fit(known.simulate(400), "nuts")
    assert fit.converged
    assert fit.draws["loc"][..., 1].std((0, 1)).max() < 0.15


@slow
def test_a_minibatch_guide_matches_the_full_one():
    y, model = (
        oracle.with_gaps(ppl.datasets.simulate_clusters(4000, 2, 2).data),
        ppl.GaussianMixture(2),
    )
    whole, batched = (model.fit(y, "svi", batch_size=size).summary() for size in (None, 500))
    assert ((whole["mean"] - batched["mean"]).abs() / whole["sd"]).max() < 0.25
    np.testing.assert_allclose(batched["sd"], whole["sd"], rtol=0.2)


@slow
def test_loo_and_the_predictive_checks():
    y, model = (
        oracle.with_gaps(ppl.datasets.simulate_clusters(300, 2, 2).data),
        ppl.GaussianMixture(2),
    )
    fit = model.fit(y, "nuts")
    ours = fit.loo()
    assert ours.n_data_points == y.notna().any(axis=1).sum()
    assert ours.elpd == pytest.approx(az.loo(fit.idata).elpd, abs=0.1)
    assert ours.p == pytest.approx(fit.n_parameters, abs=3)
    replicates = fit.posterior_predictive()["posterior_predictive"]["x1"][0, :200]
    assert (replicates.isnull() == y["x1"].isna().to_numpy()).all()
    assert float(replicates.std()) == pytest.approx(y["x1"].std(), rel=0.1)
    assert float(model.prior_predictive(y)["prior_predictive"]["x1"].std()) > 2 * y["x1"].std()
    held_out = fit.problem.checks().without(np.arange(10))
    assert held_out.n_observations == fit.n_observations - 10


@slow
@pytest.mark.parametrize("program", ["program", "enumerated_program"])
def test_the_programs_run_under_plain_numpyro(program):
    y, model = ppl.datasets.simulate_clusters(200, 2, 2).data, ppl.GaussianMixture(2)
    mcmc = MCMC(NUTS(getattr(model, program)), num_warmup=300, num_samples=300, progress_bar=False)
    mcmc.run(jax.random.key(0), model.prepare(y))
    found = np.sort(mcmc.get_samples()["loc"].mean(0), 0)
    np.testing.assert_allclose(found, np.sort(model.fit(y).values["loc"], 0), atol=0.1)
