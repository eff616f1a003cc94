"""msm's four fits of the heart transplant data, with flat priors and no starting values."""

import numpy as np
import pytest

from tests.hmm.multistate import cav_models, with_first_visits_known

pytestmark = [pytest.mark.slow, pytest.mark.ci]


@pytest.fixture(scope="module")
def cav(shared):
    return with_first_visits_known(shared.data("cav.csv"))


@pytest.fixture(scope="module")
def msm(shared):
    return shared.reference("published")["msm 1.8.2"]


@pytest.mark.parametrize("name", ["cav_panel", "cav_death", "cav_misclassified"])
def test_likelihoods_and_rates(name, cav, msm):
    for seed in (1, 2):
        fit, wanted = cav_models("flat")[name].fit(cav, seed=seed), msm[name]
        assert -2 * fit.log_likelihood == pytest.approx(wanted["minus_2_log_likelihood"], abs=1e-5)
        assert fit.n_parameters == wanted["n_parameters"]
        np.testing.assert_allclose(
            fit.params["rate"], wanted["rates_at_zero_covariates"], atol=2e-5
        )
    if "emission" in wanted:
        np.testing.assert_allclose(fit.params["grade_probs"], wanted["emission"], atol=1e-4)


def test_stays_and_the_ten_year_matrix(cav, msm):
    fit, wanted = cav_models("flat")["cav_death"].fit(cav), msm["cav_death"]
    stays, matrix = fit.dwell_times(prob=0.95), fit.transition_matrix(time=10, prob=0.95)
    np.testing.assert_allclose(stays["estimate"], [*wanted["mean_sojourn"], np.inf], rtol=1e-5)
    np.testing.assert_allclose(matrix["estimate"], wanted["matrix_over_10_years"], atol=1e-5)
    # msm's sojourn.msm gives these limits, from a normal approximation of the logarithms.
    limits = [[5.2557, 6.5551], [1.4108, 1.9178], [1.8086, 2.8940]]
    np.testing.assert_allclose(stays[["lower", "upper"]][:3], limits, rtol=0.03)
    # And its totlos.msm gives these years in each state.
    np.testing.assert_allclose(fit.total_time()["estimate"], [8.8159, 2.2298, 1.7478, np.inf], 2e-4)
    assert (matrix["lower"][:3] < matrix["estimate"][:3]).all()
    assert (matrix["estimate"][:3] < matrix["upper"][:3]).all()


def test_a_rate_ratio_that_runs_to_zero(cav, msm):
    for seed in (1, 2):
        fit, wanted = cav_models("flat")["cav_death_sex"].fit(cav, seed=seed), msm["cav_death_sex"]
        assert 3954.77 < -2 * fit.log_likelihood <= wanted["minus_2_log_likelihood_at_most"]
        assert fit.n_parameters == wanted["n_parameters"]
        assert fit.converged


def test_default_nuts_converges(cav, msm):
    fit = cav_models("weak")["cav_death"].fit(cav, "nuts")
    assert fit.converged, fit.diagnose()
    table, wanted = fit.summary(), np.array(msm["cav_death"]["rates_at_zero_covariates"])
    assert (np.abs(table["mean"] - wanted[wanted > 0]) < 0.5 * table["sd"]).all()
