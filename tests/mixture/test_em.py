"""EM against scikit-learn, against the gradient of its own objective, and against the truth."""

import numpy as np
import numpyro.distributions as dist
import pytest
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture

import ppl_models as ppl
from tests.mixture import oracle

capped = pytest.mark.filterwarnings("ignore:.*reached its cap")
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def clusters():
    return ppl.datasets.simulate_clusters(600, 3, seed=1)


@pytest.fixture(scope="module")
def planes():
    return ppl.datasets.simulate_deep_clusters(600, seed=1)


@capped
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    ("kind", "size"),
    [
        ("full", 3),
        pytest.param("full", 40, marks=slow),
        pytest.param("tied", 3, marks=slow),
        ("diag", 3),
        pytest.param("spherical", 3, marks=slow),
    ],
)
def test_the_iterates_are_scikit_learns(kind, size):
    y = ppl.datasets.simulate_clusters(600, size, 2, separation=2).data.to_numpy()
    ones = {
        "full": np.tile(np.eye(size), (2, 1, 1)),
        "tied": np.eye(size),
        "diag": np.ones((2, size)),
        "spherical": np.ones(2),
    }[kind]
    start = {"weights": [0.4, 0.6], "loc": y[:2] / 4, "covariance": ones}
    for n_iter in (1, 7):
        ours = ppl.GaussianMixture(2, kind, priors="flat").fit(
            y, init=start, max_iter=n_iter, tol=0
        )
        theirs = GaussianMixture(
            2,
            covariance_type=kind,
            max_iter=n_iter,
            tol=0,
            reg_covar=0,
            weights_init=start["weights"],
            means_init=start["loc"],
            precisions_init=ones,
        ).fit(y)
        expected = theirs.weights_, theirs.means_, theirs.covariances_
        for name, value in zip(start, expected, strict=True):
            np.testing.assert_allclose(ours.values[name], value, atol=1e-9)
        assert (ours.aic, ours.bic) == pytest.approx((theirs.aic(y), theirs.bic(y)))


def assert_stationary(fit, tolerance=0.02):
    """The M-steps and the derivative rule are separate code, so each checks the other."""
    oracle.assert_fits(fit)
    target = fit.problem.target
    point = target.evaluate(target.unconstrain(fit.values), jacobian=False)
    assert point.value == pytest.approx(fit.history[-1], rel=1e-9)
    assert np.abs(point.gradient).max() < tolerance


@slow
def test_deep_em_with_gaps_weights_and_labels_ends_at_a_maximum(planes):
    weights, labels = np.arange(600) % 3 / 2, planes.states.where(np.arange(600) < 30)
    model = ppl.DeepGaussianMixture((2, 2), (2, 1))
    y = oracle.with_gaps(planes.data, 0.05)
    assert_stationary(model.fit(y, weights=weights, labels=labels, n_starts=2, tol=1e-12), 0.05)


HOLES = np.where(np.eye(3), [[-2.0], [0.5], [2.0]], np.nan)


@slow
@pytest.mark.parametrize(
    "model",
    [
        ppl.GaussianMixture(
            3,
            priors={
                "loc": dist.StudentT(4, 0, 0.3),
                "covariance": dist.InverseWishart(9, np.eye(3)),
            },
            fixed={"loc": HOLES},
        ),
        ppl.GaussianMixture(3),
        ppl.GaussianMixture(3, "tied", priors={"covariance": dist.Wishart(5, np.eye(3))}),
        ppl.GaussianMixture(3, "diagonal", priors={"covariance": dist.Gamma(9, 9)}),
        ppl.GaussianMixture(3, "spherical", fixed={"covariance": [1, np.nan, np.nan]}),
        ppl.GaussianMixture(3, fixed={"covariance": [np.eye(3), *np.full((2, 3, 3), np.nan)]}),
        ppl.DeepGaussianMixture(
            3,
            1,
            priors={"loadings_1": dist.StudentT(4, 0, 0.5), "noise_1": dist.LogNormal()},
            fixed={"loc_1": HOLES},
        ),
        ppl.DeepGaussianMixture((3, 2), (2, 1), priors={"loc_2": dist.Normal(1, 0.5)}),
    ],
    ids=lambda model: model.structure,
)
def test_em_maximises_under_any_priors_and_fixed_entries(model, clusters):
    fit = model.fit(oracle.with_gaps(clusters.data), n_starts=3, tol=1e-12)
    assert_stationary(fit, 0.05)
    for name, held in model.fixed.items():
        np.testing.assert_array_equal(np.where(np.isnan(held), np.nan, fit.values[name]), held)


@slow
def test_em_on_many_columns_and_three_layers_ends_at_a_maximum():
    y, truth, _ = ppl.datasets.simulate_deep_clusters(300, 25, (2, 2, 2), (4, 2, 1))
    assert_stationary(truth.model.fit(y, n_starts=2, tol=1e-12), 0.05)


def test_the_default_fit_recovers_the_paths(planes):
    fit = ppl.DeepGaussianMixture((2, 2), (2, 1)).fit(planes.data)
    assert fit.log_likelihood > planes.truth.score(planes.data)
    assert (fit.predict() == planes.states).mean() > 0.99
    true, found = planes.truth.paths["loc"].values, fit.paths["loc"].values
    assert np.abs(true[:, None] - found).max(-1).min(1).max() < 0.5
    assert np.abs(true[::2] - true[1::2]).max(1).min() > 1


@slow
@pytest.mark.parametrize("init", ["kmeans", "random", "ward", "mixture"])
def test_every_kind_of_start_finds_the_clusters(init, clusters, planes):
    plain = ppl.GaussianMixture(3).fit(clusters.data, init=init, n_starts=4)
    assert adjusted_rand_score(clusters.states, plain.predict()) > 0.95
    deep = ppl.DeepGaussianMixture((2, 2), (2, 1)).fit(planes.data, init=init)
    assert adjusted_rand_score(planes.states, deep.predict()) > 0.95
    other = ppl.GaussianMixture(3).fit(clusters.data, init="kmeans", n_starts=4, seed=1)
    assert (plain.report.climbs[0][0] < other.report.climbs[0][0] - 300) == (init == "random")


def test_split_and_merge_leaves_a_poor_mode():
    rng, centres = np.random.default_rng(0), np.outer([0, 10, 20], np.ones(3))
    y, model = np.repeat(centres, 200, 0) + rng.normal(size=(600, 3)), ppl.GaussianMixture(3)
    poor = model.fit(
        y, init={"loc": np.outer([-0.5, 0.5, 15], np.ones(3)), "covariance": [np.eye(3)] * 3}
    )
    best = max(
        model.fit(y, init=start).log_likelihood
        for start in poor.problem.neighbours(poor.values, rng)
    )
    assert best > poor.log_likelihood + 100
    assert best == pytest.approx(model.fit(y).log_likelihood)


@capped
def test_stochastic_em_wanders_about_the_optimum():
    y, model = ppl.datasets.simulate_clusters(600, 3, separation=2.5).data, ppl.GaussianMixture(3)
    exact = model.fit(y)
    ends = [
        model.fit(y, init=exact, stochastic=40, max_iter=1, tol=0, seed=seed).report.climbs[0][0]
        for seed in (0, 0, 1)
    ]
    assert ends[0] == ends[1] != ends[2]
    assert all(0.05 < exact.history[-1] - end < 30 for end in ends)
    oracle.assert_same(model.fit(y, stochastic=True, n_starts=4), exact, 1e-2)


def test_known_labels_name_and_pin_the_components(clusters):
    names = clusters.states.map({0: "z", 1: "m", 2: None}).where(np.arange(600) < 40)
    fit = ppl.GaussianMixture(3).fit(clusters.data.assign(kind=names), labels="kind")
    expected = clusters.states.map({0: "z", 1: "m", 2: "unlabelled_1"})
    assert (fit.predict(clusters.data) == expected).mean() > 0.97
    assert (fit.predict_proba()["z"][names == "z"] == 1).all()
    density, shares, _ = oracle.posterior(fit.values, clusters.data)
    known = names.notna().to_numpy()
    bonus = np.log(shares[known, (names[known] == "z").astype(int)]).sum()
    assert fit.log_likelihood == pytest.approx(density.sum() + bonus)


def test_the_criteria_and_selection(clusters):
    chosen = ppl.select([ppl.GaussianMixture(k) for k in (1, 3)], clusters.data)
    fit, shares = chosen.best, oracle.posterior(chosen.best.values, clusters.data)[1]
    entropy = -(shares * np.log(shares)).sum()
    assert fit.n_parameters == 2 + 9 + 18
    assert fit.clc == pytest.approx(2 * entropy - 2 * fit.log_likelihood)
    assert fit.icl == pytest.approx(fit.bic + 2 * entropy)


@slow
def test_selection_finds_the_architecture(planes):
    shapes = [(2, 1), (2, 2), (4, 2), ((2, 2), (2, 1)), ((2, 3), (3, 1))]
    best = ppl.select([ppl.DeepGaussianMixture(*shape) for shape in shapes], planes.data).best
    assert (best.model.n_components, best.model.n_factors) == ((2, 2), (2, 1))


@slow
def test_a_large_table_is_searched_on_a_sample_and_fitted_whole():
    y, truth, _ = ppl.datasets.simulate_clusters(70_000, 3, 6, separation=3)
    fit = truth.model.fit(y)
    assert 0 < fit.log_likelihood - truth.score(y) < fit.n_parameters
    assert_stationary(fit, 1)
