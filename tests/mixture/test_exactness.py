"""Densities, posteriors and gradients against brute force and against each other."""

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.flatten_util import ravel_pytree

import ppl_models as ppl
from ppl_models.distributions import DeepMixture
from ppl_models.mixture.deep.layers import layers_of
from tests.mixture import oracle

seeds = st.integers(0, 2**30)


def three_layers(seed, n_rows=12):
    return ppl.datasets.simulate_deep_clusters(
        n_rows, 5, (2, 3, 2), (3, 2, 1), separation=2, seed=seed
    )


@pytest.mark.slow
@pytest.mark.ci
@hypothesis.settings(max_examples=8)
@hypothesis.given(seeds)
def test_a_deep_mixture_with_gaps_equals_brute_force(seed):
    y, truth, _ = three_layers(seed)
    # One pattern of gaps per row, and one complete row, keep the compiled shapes the same.
    y = y.mask((np.arange(12)[:, None] * 11 % 32 >> np.arange(5)) % 2 == 1)
    density, shares, means = oracle.posterior(truth.values, y)
    np.testing.assert_allclose(truth.score_samples(y), density, rtol=1e-10)
    np.testing.assert_allclose(
        truth.predict_proba(y, layer=2), shares.reshape(-1, 2, 3, 2).sum((1, 3)), atol=1e-10
    )
    np.testing.assert_allclose(truth.impute(y), means[:, :5], atol=1e-9)
    np.testing.assert_allclose(truth.transform(y, layer=3), means[:, 10:], atol=1e-9)


@pytest.mark.slow
def test_first_layer_scores_equal_brute_force():
    y, truth, _ = three_layers(0)
    np.testing.assert_allclose(truth.transform(y), oracle.posterior(truth.values, y)[2][:, 5:8])


@hypothesis.settings(max_examples=8)
@hypothesis.given(seeds, st.sampled_from([0.0, 1e6]))
def test_a_gaussian_mixture_with_gaps_equals_brute_force(seed, offset):
    y, truth, _ = ppl.datasets.simulate_clusters(40, 3, 3, separation=2, seed=seed)
    known = truth.model.with_params(**truth.values | {"loc": truth.values["loc"] + offset})
    y = oracle.with_gaps(y + offset, 0.3)
    density, shares, means = oracle.posterior(known.values, y)
    np.testing.assert_allclose(known.score_samples(y), density, atol=1e-8)
    np.testing.assert_allclose(known.predict_proba(y), shares, atol=1e-8)
    np.testing.assert_allclose(known.impute(y), means, atol=1e-8)


@pytest.mark.parametrize(
    "name", [pytest.param("wine_2_layers", marks=pytest.mark.slow), "wine_3_layers"]
)
def test_the_r_packages_parameters_score_their_true_likelihood(shared, name):
    reference = shared.reference("deep_gmm")["fixed_parameters"][name]
    y = shared.data("wine.csv").drop(columns="class")
    y = (y - y.mean()) / y.std()
    theirs = {"weights": "w", "loc": "mu", "loadings": "H", "noise": "psi"}
    known = ppl.DeepGaussianMixture(reference["k"], reference["r"]).with_params(
        **{
            f"{ours}_{number}": value
            for ours, key in theirs.items()
            for number, value in enumerate(reference[key], 1)
        }
    )
    assert known.score(y) == pytest.approx(reference["true_log_likelihood"], abs=1e-8, rel=0)
    np.testing.assert_allclose(
        known.score_samples(y)[:20], reference["true_row_log_likelihoods"], atol=1e-8, rtol=0
    )


def as_distribution(values):
    return DeepMixture(*zip(*layers_of(values, "deep"), strict=True))


def test_the_distribution_scores_and_differentiates(x64):
    y, truth, _ = ppl.datasets.simulate_deep_clusters(6, 4, separation=2)
    y = oracle.with_gaps(y).to_numpy()
    flat, unravel = ravel_pytree(truth.values)
    direction = 1e-6 * np.random.default_rng(0).standard_normal(flat.shape)

    def scores(flat, y):
        return as_distribution(unravel(flat)).log_prob(y.reshape(2, 3, 4)).ravel()

    def brute(flat):
        return oracle.posterior(jax.tree.map(np.asarray, unravel(flat)), y)[0]

    value, change = jax.jit(lambda y: jax.jvp(lambda f: scores(f, y), (flat,), (direction,)))(y)
    np.testing.assert_allclose(value, brute(flat))
    expected = (brute(flat + direction) - brute(flat - direction)) / 2
    np.testing.assert_allclose(change, expected, rtol=1e-5)


def test_both_samplers_have_the_moments_of_the_paths():
    truth = ppl.datasets.simulate_deep_clusters(1, 4, separation=2).truth
    paths = list(oracle.joint_gaussians(truth.values))
    mean = sum(w * m[:4] for _, w, m, _ in paths)
    covariance = sum(w * (c + np.outer(m, m))[:4, :4] for _, w, m, c in paths) - np.outer(
        mean, mean
    )

    @jax.jit
    def sample(key):
        mixture = as_distribution(truth.values)
        return mixture.sample(key, (40_000,)), mixture.mean, mixture.variance

    draws, *moments = sample(jax.random.key(0))
    np.testing.assert_allclose(moments, [mean, covariance.diagonal()], rtol=1e-4, atol=1e-5)
    for rows in (np.asarray(draws), truth.simulate(40_000).to_numpy()):
        np.testing.assert_allclose(rows.mean(0), mean, atol=0.04)
        np.testing.assert_allclose(np.cov(rows.T), covariance, atol=0.1)


def test_the_distribution_refuses_wrong_shapes_and_values():
    with pytest.raises(ppl.DataError, match="noise of layer 1 has shape"):
        DeepMixture([0.5, 0.5], np.zeros((2, 3)), None, np.ones((2, 2)))
    with pytest.raises(ppl.DataError, match="weights of layer 1"):
        DeepMixture([0.5, 0.6], np.zeros((2, 3)), None, np.ones((2, 3)), validate_args=True)


def test_a_weight_of_zero_has_finite_gradients():
    def score(weights, loc):
        return DeepMixture(weights, loc, None, np.ones((3, 1))).log_prob(np.ones((4, 1))).sum()

    gradient = jax.jit(jax.grad(score, (0, 1)))(jnp.array([0, 0.5, 0.5]), jnp.zeros((3, 1)))
    np.testing.assert_allclose(gradient[0][1:], 4, rtol=1e-5)
    np.testing.assert_allclose(gradient[1].ravel(), [0, 2, 2], rtol=1e-5)
    assert np.isfinite(gradient[0]).all()


@pytest.mark.parametrize("kind", ["weak", pytest.param("flat", marks=pytest.mark.slow)])
def test_a_covariances_jacobian_and_prior_are_exact(kind, x64):
    from scipy.stats import wishart

    y = ppl.datasets.simulate_clusters(9, 3).data * [1, 10, 0.1]  # too few to learn a scale
    parameter = ppl.GaussianMixture(2, "tied", priors=kind).prepare(y).parameters["covariance"]
    z, lower = np.random.default_rng(0).normal(0, 0.5, 6), np.tril_indices(3)
    value = parameter.constrain(z)
    np.testing.assert_allclose(parameter.unconstrain(value), z, atol=1e-9)

    def measured(z):
        matrix = parameter.constrain(z)
        return (np.linalg.inv(matrix) if kind == "weak" else matrix)[lower]

    jacobian = [(measured(z + step) - measured(z - step)) / 2e-6 for step in 1e-6 * np.eye(6)]
    terms = jax.jit(lambda z: (parameter.log_jacobian(z[None]), parameter.log_prior(value)))(z)
    assert terms[0] == pytest.approx(np.linalg.slogdet(jacobian)[1], abs=1e-6)
    if kind == "weak":
        prior = wishart(5, np.linalg.inv(parameter.scatter))
        assert terms[1] == pytest.approx(prior.logpdf(np.linalg.inv(value)))


def scrambled(values, rng):
    """The same distribution under other labels, factor axes, scales and rotations."""
    values = {name: value.copy() for name, value in values.items()}
    for i in (1, 2, 3):
        order = rng.permutation(len(values[f"weights_{i}"]))
        values |= {name: value[order] for name, value in values.items() if name.endswith(str(i))}
        depth = values[f"loadings_{i}"].shape[2]
        if i == 3:
            turn = np.linalg.qr(rng.standard_normal((len(order), depth, depth))).Q
            return values | {"loadings_3": values["loadings_3"] @ turn}
        change = np.diag(rng.choice([-2, -1, 0.5, 3], depth))[rng.permutation(depth)]
        shift = rng.standard_normal(depth)
        values[f"loadings_{i}"] = values[f"loadings_{i}"] @ np.linalg.inv(change)
        values[f"loc_{i}"] -= values[f"loadings_{i}"] @ shift
        values[f"loc_{i + 1}"] = values[f"loc_{i + 1}"] @ change.T + shift
        values[f"loadings_{i + 1}"] = change @ values[f"loadings_{i + 1}"]
        values[f"noise_{i + 1}"] = values[f"noise_{i + 1}"] @ change.T**2


@hypothesis.settings(max_examples=10)
@hypothesis.given(seeds)
def test_alignment_undoes_every_symmetry(seed):
    y, truth, _ = ppl.datasets.simulate_deep_clusters(3, 7, (3, 2, 2), (4, 3, 2), seed=seed)
    rng, labels = np.random.default_rng(seed), truth.problem.labels
    copies = [scrambled(truth.values, rng) for _ in range(20)]
    density = oracle.posterior(truth.values, y)[0]
    for values in (copies[0], labels.canonical(copies[0])):
        np.testing.assert_allclose(oracle.posterior(values, y)[0], density)
    draws = {name: np.stack([copy[name] for copy in copies]) for name in truth.values}
    aligned, _ = labels.align(draws, truth.values)
    for name, value in truth.values.items():
        np.testing.assert_allclose(aligned[name] - value, 0, atol=1e-8)
    assert labels.distances(copies[:1], truth.values) < 1e-8
    assert (
        labels.distances([truth.values | {"loc_3": 2 * truth.values["loc_3"]}], truth.values) > 0.1
    )


def information_rank(truth):
    """Of the rows' scores, by automatic differentiation of the distribution."""
    logits = {name: np.log(v) if "weights" in name else v for name, v in truth.values.items()}
    flat, unravel = ravel_pytree(logits)

    def score(flat, row):
        values = {n: jax.nn.softmax(v) if "weights" in n else v for n, v in unravel(flat).items()}
        return as_distribution(values).log_prob(row)

    rows = truth.simulate(3 * len(flat)).to_numpy()
    scores = jax.jit(jax.vmap(jax.grad(score), (None, 0)))(flat, rows)
    return np.linalg.matrix_rank(np.asarray(scores), rtol=1e-11)


@pytest.mark.parametrize(
    "architecture",
    [
        (5, (2, 2), (3, 1)),
        *(
            pytest.param(architecture, marks=pytest.mark.slow)
            for architecture in [
                (4, (2,), (2,)),
                (8, (3,), (4,)),
                (8, (3, 1), (5, 1)),
                (7, (1, 3), (5, 1)),
                (5, (2, 1, 2), (4, 3, 1)),
                (11, (3, 4), (3, 2)),
                (27, (3, 2), (4, 2)),
                (27, (3, 2, 2), (4, 3, 2)),
            ]
        ),
    ],
    ids=str,
)
def test_the_parameter_count_is_the_rank_of_the_information(architecture, x64):
    truth = ppl.datasets.simulate_deep_clusters(1, *architecture, separation=1).truth
    assert truth.n_parameters == information_rank(truth)


def test_fixed_entries_are_not_counted_twice():
    y = ppl.datasets.simulate_deep_clusters(20, 8).data
    free = ppl.DeepGaussianMixture(1, 2).bind(y).n_parameters
    loadings = np.full((1, 8, 2), np.nan)
    # The first zero only chooses the rotation; the second is a restriction.
    for zeros, count in ((1, free), (2, free - 1)):
        loadings[0, :zeros, 1] = 0
        model = ppl.DeepGaussianMixture(1, 2, fixed={"loadings_1": loadings})
        assert model.bind(y).n_parameters == count
    assert free == 8 + 8 + 16 - 1


def test_known_parameters_take_their_labels_from_a_frame():
    loc = pd.DataFrame([[0, 0], [4, 1]], ["near", "far"], ["b", "a"])
    model = ppl.GaussianMixture(2, "spherical")
    known = model.with_params(weights=[0.5, 0.5], loc=loc, covariance=[1, 1])
    assert known.predict(pd.DataFrame({"a": [4, 0], "b": [0, 4]})).tolist() == ["near", "far"]
