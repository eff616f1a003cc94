"""The port, and fits of real data against other programs' results."""

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

import ppl_models as ppl
from ppl_models.ports import deepgmm
from tests.mixture import oracle

# Log-likelihoods that a rough exact EM reached, with six starts and a weak prior.
EXACT_EM = {
    ("wine", (3,), (4,)): -4726,
    ("wine", (3, 2), (4, 2)): -4642,
    ("wine", (3, 2, 2), (4, 3, 2)): -4626,
    ("wine", (3, 1), (3, 2)): -np.inf,
    ("olive", (3,), (4,)): -2635,
    ("olive", (3, 2), (4, 2)): -2492,
    ("olive", (3, 2, 2), (4, 3, 2)): -2435,
    ("olive", (3, 1), (5, 1)): -np.inf,
}


def measurements(shared, name):
    y = shared.data(f"{name}.csv").drop(columns=["class", "region", "area"], errors="ignore")
    return (y - y.mean()) / y.std()


def best_of_r(shared, case):
    return max(
        run["true_log_likelihood"]
        for fit in shared.reference("deep_gmm")["fits"]
        if (fit["data"], tuple(fit["k"]), tuple(fit["r"])) == case
        for run in fit["runs"]
    )


@pytest.mark.parametrize("case", EXACT_EM, ids=str)
@pytest.mark.slow
def test_fits_with_free_loadings_beat_the_r_package(shared, case):
    (name, k, r), theirs = case, best_of_r(shared, case)
    y = measurements(shared, name)
    for seed in range(3):
        fit = ppl.DeepGaussianMixture(k, r, loadings="free").fit(y, seed=seed)
        assert fit.log_likelihood > max(theirs, EXACT_EM[case])
        assert deepgmm(y, len(k), k, r, seed=seed, loadings="free").lik[-1] > theirs


@pytest.mark.slow
@pytest.mark.ci
def test_the_default_fit_and_the_port_find_the_types_of_wine(shared):
    y, types = measurements(shared, "wine"), shared.data("wine.csv")["class"]
    for seed in range(5):
        assert (
            adjusted_rand_score(types, ppl.DeepGaussianMixture().fit(y, seed=seed).predict()) > 0.9
        )
        assert adjusted_rand_score(types, deepgmm(y, 2, [3, 2], [4, 2], seed=seed).s[1]) > 0.9


@pytest.mark.slow
@pytest.mark.ci
def test_pooling_loses_no_held_out_density_on_olive(shared):
    y = measurements(shared, "olive")
    fold = np.random.default_rng(0).permutation(len(y)) % 5

    def held_out(model):
        return sum(model.fit(y[fold != i], tol=1e-6).score(y[fold == i]) for i in range(5)) / len(y)

    # Version 0.1.0's default, with free loadings, reached -4.40.
    assert held_out(ppl.DeepGaussianMixture()) > -4.40


@pytest.mark.slow
@pytest.mark.ci
def test_the_manual_pages_example(shared):
    y = shared.data("mtcars.csv", index_col="model")
    result = deepgmm(y, layers=2, k=[3, 4], r=[3, 2], it=50, eps=0.001, seed=1)
    oracle.assert_fits(result.fit)
    assert min(np.diagonal(psi, 0, 1, 2).min() for psi in result.psi) > 1e-4
    assert [part.shape for part in (*result.H, *result.mu, *result.psi, *result.w)] == [
        *[(3, 11, 3), (4, 3, 2), (11, 3), (3, 4)],
        *[(3, 11, 11), (4, 3, 3), (3,), (4,)],
    ]
    values = {}
    for i in (0, 1):
        parts = result.w[i], result.mu[i].T, result.H[i], np.diagonal(result.psi[i], 0, 1, 2)
        names = (f"{name}_{i + 1}" for name in ("weights", "loc", "loadings", "noise"))
        values |= zip(names, parts, strict=True)
    density, shares, _ = oracle.posterior(values, (y - y.mean()) / y.std())
    assert len(result.lik) <= 50
    assert result.lik[-1] == pytest.approx(density.sum())
    assert result.acl == result.aic == pytest.approx(2 * result.h - 2 * density.sum())
    assert result.bic == pytest.approx(np.log(32) * result.h - 2 * density.sum())
    assert result.icl_bic - result.bic == pytest.approx(result.clc + 2 * density.sum(), abs=1e-6)
    assert result.s.index.equals(y.index)
    np.testing.assert_array_equal(result.s[2], shares.reshape(-1, 3, 4).sum(1).argmax(1))
    assert result.summary().loc[0, "bic"] == result.bic
    assert "Layer 2: 2 factors" in repr(result)


@pytest.mark.slow
def test_the_default_fit_of_mtcars_has_no_collapsed_variance(shared):
    y = shared.data("mtcars.csv", index_col="model")
    fit = ppl.DeepGaussianMixture((3, 4), (3, 2)).fit(y)
    oracle.assert_fits(fit)
    assert (fit.values["noise_1"] / y.var().to_numpy()).min() > 1e-4


@pytest.mark.parametrize("init", ["kmeans", "random", "hclass", "mclust"])
def test_the_port_records_its_seed_and_can_leave_units_alone(init):
    y = ppl.datasets.simulate_deep_clusters(600, seed=1).data.to_numpy() + 100
    first = deepgmm(y, 2, [2, 2], [2, 1], init=init, scale=False)
    again = deepgmm(y, 2, [2, 2], [2, 1], init=init, scale=False, seed=first.seed)
    np.testing.assert_array_equal(first.lik, again.lik)
    assert first.mu[0].min() > 80


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layers": 3}, "each of 3 layers"),
        ({"r": [2, 3]}, "decrease strictly"),
        ({"init": "hclas"}, "Did you mean 'hclass'"),
        ({"init_est": "ppca"}, "factanal"),
        ({"eps": -1}, "eps"),
        ({"it": 0}, "it must"),
    ],
)
def test_the_port_refuses_bad_arguments(change, message):
    with pytest.raises(ppl.DataError, match=message):
        deepgmm(**{"y": np.eye(6), "layers": 2, "k": [2, 2], "r": [2, 1]} | change)
