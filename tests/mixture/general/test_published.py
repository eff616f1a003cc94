"""poLCA's latent classes and flexmix's regressions, from flat priors and default settings."""

import numpy as np
import pytest
from scipy import stats

import ppl_models as ppl

pytestmark = [pytest.mark.slow, pytest.mark.ci]
SEEDS = range(4)


@pytest.fixture(scope="module")
def published(shared):
    return next(own for name, own in shared.reference("published").items() if "poLCA" in name)


def assert_published(model, data, wanted):
    fits = [model.fit(data, seed=seed) for seed in SEEDS]
    for fit in fits:
        assert fit.log_likelihood == pytest.approx(wanted["log_likelihood"], abs=1e-4)
        assert fit.n_parameters == wanted["n_parameters"]
        assert fit.trustworthy
    if "shares" in wanted:
        assert (fit.n_observations, fit.bic) == (wanted["rows"], pytest.approx(wanted["bic"]))
        np.testing.assert_allclose(np.sort(fit.shares()["estimate"]), wanted["shares"], atol=1e-3)
    return fits


def classes(count, items, membership=None):
    return ppl.Mixture(count, dict.fromkeys(items, "categorical"), membership, priors="flat")


@pytest.mark.parametrize("count", [2, 3, 4])
def test_carcinoma(shared, published, count):
    data = shared.data("carcinoma.csv")
    assert_published(classes(count, data), data, published[f"carcinoma_{count}"])


def test_select_chooses_three_classes_of_carcinoma(shared):
    data = shared.data("carcinoma.csv")
    chosen = ppl.select({count: classes(count, data) for count in (2, 3, 4)}, data)
    assert chosen.table.index.tolist() == [3, 2, 4]


def test_election_with_missing_answers(shared, published):
    data = shared.data("election.csv.gz")
    fits = assert_published(classes(3, data.columns[:12]), data, published["election_3_all_rows"])
    assert all(fit.predict().equals(fits[0].predict()) for fit in fits)


def test_election_with_party(shared, published):
    data = shared.data("election.csv.gz").drop(columns="AGE").dropna()
    model = classes(3, data.columns[:12], "PARTY")
    assert_published(model, data, published["election_3_party_complete_rows"])


def test_poisson_regressions(shared, published):
    model = ppl.Mixture(2, {"yp": ppl.Emission("poisson", rate="x")}, priors="flat")
    assert_published(model, shared.data("npreg.csv"), published["npreg_poisson"])


def test_normal_regressions(shared, published):
    """flexmix divides each variance by n - 3, and so stops a little short of the maximum."""
    data, wanted = shared.data("npreg.csv"), published["npreg_normal"]
    model = ppl.Mixture(2, {"yn": ppl.Emission("normal", loc="x + I(x**2)")}, priors="flat")
    fits = [model.fit(data, seed=seed) for seed in SEEDS]
    for fit in fits:
        assert 0 < fit.log_likelihood - wanted["log_likelihood"] < 0.02
        assert fit.n_parameters == wanted["n_parameters"]

    x, y, weights = np.vander(data["x"], 3), data["yn"].to_numpy(), fit.predict_proba().to_numpy().T
    for _ in range(200):
        joint = []
        for own in weights:
            fitted = x @ np.linalg.solve(x.T * own @ x, x.T * own @ y)
            variance = own @ (y - fitted) ** 2 / own.mean() / (len(y) - 3)
            joint.append(own.mean() * stats.norm.pdf(y, fitted, np.sqrt(variance)))
        weights = joint / np.sum(joint, 0)
    assert np.log(np.sum(joint, 0)).sum() == pytest.approx(wanted["log_likelihood"], abs=1e-3)


def test_centres_with_a_common_treatment_effect(shared, published):
    deaths = ppl.Emission("binomial", total_count="Total", probs="Treatment", shared=["Treatment"])
    model = ppl.Mixture(3, {"Deaths": deaths}, group="Center", priors="flat")
    assert_published(model, shared.data("betablocker.csv"), published["betablocker_3"])
