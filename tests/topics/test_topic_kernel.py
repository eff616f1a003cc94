"""The kernel, the distribution and the two programs, against brute force."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpyro import handlers
from numpyro.contrib.funsor import enum
from numpyro.contrib.funsor import log_density as enumerated_density
from numpyro.infer.inspect import get_model_relations
from numpyro.infer.util import log_density
from scipy import stats
from scipy.special import gammaln

import ppl_models as ppl
from ppl_models.distributions import TopicMixture
from ppl_models.execution.runtime import compiled
from ppl_models.topics import joint, programs
from ppl_models.topics.kernel import sums
from ppl_models.topics.kernel.tiles import Tiler
from tests.topics.helpers import assignments

pytestmark = pytest.mark.usefixtures("x64")

RNG = np.random.default_rng(0)
TOPICS = RNG.dirichlet(np.ones(4), 3)
COUNTS = np.array([[2, 0, 1, 1], [0, 0, 0, 0], [0, 3, 0, 2], [0, 0, 1, 0], [3, 2, 2, 2]])
THETA = RNG.dirichlet(np.ones(3), len(COUNTS))
COEF, SIGMA = np.array([[1.0, -0.5], [-1.0, 0.3], [0.2, 1.2]]), np.array([0.5, 0.4])
Y = np.array([[0.3, 0.1], [1.0, 2.0], [np.nan, 0.6], [np.nan, np.nan], [-0.1, 0.5]])
ALPHA = np.array([0.4, 0.7, 1.1])
VALUES = {"topics": TOPICS, "alpha": ALPHA, "beta": np.array(0.6), "coef": COEF, "sigma": SIGMA}


def tiles_of(counts):
    return Tiler(scipy.sparse.csr_array(counts), 3, np.float64).tiles()


def posterior(d):
    """A document's possible topic counts, and their joint probability with its words."""
    counts, words = assignments(COUNTS[d], TOPICS)
    return counts, words * (THETA[d] ** counts).prod(1)


def test_moments_equal_those_over_every_assignment():
    found = jax.jit(sums.moments)(THETA, TOPICS.T, COEF, tiles_of(COUNTS))
    for d in range(len(COUNTS)):
        counts, weights = posterior(d)
        mean = weights @ counts / weights.sum()
        covariance = (counts - mean).T * weights @ (counts - mean) / weights.sum()
        assert found.log_likelihood[d] == pytest.approx(np.log(weights.sum()), abs=1e-12)
        np.testing.assert_allclose(found.counts[d], mean, atol=1e-12)
        np.testing.assert_allclose(
            COEF.T * mean @ COEF - found.products[d], COEF.T @ covariance @ COEF, atol=1e-12
        )


@compiled
def _both_ways(_, theta, topics, basis, counts, tiles):
    def dense(theta, topics, basis):
        probability = theta @ topics.T
        shares = theta[:, None] * topics / probability[..., None]
        products = jnp.einsum("dw,dwi,dwj->dij", counts, shares @ basis, shares @ basis)
        expected = counts[..., None] * shares
        return (counts * jnp.log(probability)).sum(1), expected.sum(1), products

    def gradient(function):
        def scalar(*args):
            return sum(jnp.sin(part + jnp.arange(part.shape[-1])).sum() for part in function(*args))

        return jax.value_and_grad(scalar, (0, 1, 2))(theta, topics, basis)

    sparse = gradient(lambda *args: sums.moments(*args, tiles))
    return sparse, gradient(dense), sums.expected_counts(sums.DocumentWeights(theta), topics, tiles)


@given(st.integers(0, 2**31), st.floats(0, 1))
def test_any_ragged_corpus_gives_the_dense_values_and_gradients(seed, density):
    rng = np.random.default_rng(seed)
    counts = rng.integers(1, 4, (60, 50)) * (rng.random((60, 50)) < density * rng.random((60, 1)))
    theta, topics = rng.dirichlet(np.ones(3), 60), rng.dirichlet(np.ones(50), 3).T
    tiles = Tiler(scipy.sparse.csr_array(counts), 3, np.float64).tiles(shape=(4, 60))
    sparse, dense, expected = _both_ways(None, theta, topics, COEF, counts, tiles)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-8, 1e-8), sparse, dense)
    shares = theta[:, None] * topics / (theta @ topics.T)[..., None]
    for found, wanted in (
        (expected.by_document[0], np.einsum("dw,dwk->dk", counts, shares)),
        (expected.by_document[1], np.einsum("dw,dwk->dk", counts, shares**2)),
        (expected.by_word, np.einsum("dw,dwk->wk", counts, shares)),
        (expected.log_likelihood, (counts * np.log(theta @ topics.T)).sum()),
    ):
        np.testing.assert_allclose(found, wanted, rtol=1e-10)


@pytest.mark.parametrize("copies", [1, 2], ids=["few responses", "more responses than topics"])
def test_the_gaussian_treatment_of_zbar(copies):
    """Exactly the Gaussian with zbar's true moments, and close to the sum over assignments."""
    coef, sigma, y = np.tile(COEF, copies), np.tile(SIGMA, copies) * copies, np.tile(Y, copies)
    data = ppl.SupervisedLDA(3).prepare(COUNTS, y=y)
    _, found = jax.jit(programs.log_likelihoods)(
        VALUES | {"coef": coef, "sigma": sigma}, THETA, data
    )
    assert found[1] == found[3] == 0
    errors = []
    for d, tolerance in ((0, 0.1), (2, 0.05), (4, 0.02)):
        (counts, weights), seen = posterior(d), ~np.isnan(y[d])
        means, weights = counts / COUNTS[d].sum() @ coef[:, seen], weights / weights.sum()
        covariance = np.cov(means.T, aweights=weights, ddof=0) + np.diag(sigma[seen] ** 2)
        gaussian = stats.multivariate_normal(weights @ means, covariance).logpdf(y[d, seen])
        exact = np.log(weights @ stats.norm(means, sigma[seen]).pdf(y[d, seen]).prod(1))
        plugged_in = stats.norm(weights @ means, sigma[seen]).logpdf(y[d, seen]).sum()
        assert found[d] == pytest.approx(gaussian, abs=1e-10)
        assert abs(found[d] - exact) < tolerance
        errors.append([abs(found[d] - exact), abs(plugged_in - exact)])
    ours, without_spread = np.sum(errors, 0)
    assert ours < without_spread / 4


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize(
    ("model", "y"), [(ppl.LDA(3), None), (ppl.SupervisedLDA(3), Y)], ids=["lda", "supervised"]
)
def test_the_two_programs_agree_in_density_and_gradient(model, y):
    data = model.prepare((COUNTS, y))
    point = {name: VALUES[name] for name in data.parameters} | {"proportions": THETA}

    def tuned(point):
        return log_density(model.program, (data,), {}, point)[0]

    def textbook(point):
        program = enum(model.enumerated_program, -2)
        return enumerated_density(program, (data._replace(tiles=None),), {}, point)[0]

    both = [jax.jit(jax.value_and_grad(density))(point) for density in (tuned, textbook)]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-9), *both)


@pytest.mark.parametrize("y", [None, Y], ids=["lda", "supervised"])
def test_the_enumerated_program_has_the_textbook_graph(y):
    model = ppl.LDA(3) if y is None else ppl.SupervisedLDA(3)
    graph = get_model_relations(model.enumerated_program, (model.prepare((COUNTS, y)),))
    wanted = {
        "alpha": ("Exponential", set()),
        "beta": ("Exponential", set()),
        "topics": ("Dirichlet", {"beta"}),
        "proportions": ("Dirichlet", {"alpha"}),
        "topic": ("CategoricalProbs", {"proportions"}),
        "words": ("CategoricalProbs", {"topic", "topics"}),
    }
    plates = {"document": ["proportions"], "token": ["topic", "words"]}
    if y is not None:
        parents = {"coef", "sigma", "proportions", "topics", "words"}
        wanted["responses"] = "MultivariateNormal", parents
        wanted["coef"] = "MatrixT", set()
        plates["document"].append("responses")
    found = {
        name: (graph["sample_dist"][name], set(graph["sample_sample"][name])) for name in wanted
    }
    assert found == wanted
    assert {name: graph["plate_sample"][name] for name in plates} == plates


def test_the_sites_have_the_documented_densities():
    model = ppl.SupervisedLDA(3)
    data, point = model.prepare(COUNTS, y=Y), VALUES | {"proportions": THETA}

    @jax.jit
    def site_densities(point):
        sites = handlers.trace(handlers.substitute(model.program, point)).get_trace(data)
        return {
            n: s["fn"].log_prob(s["value"]).sum() for n, s in sites.items() if s["type"] == "sample"
        }

    sites = site_densities(point)
    words = sum(np.log(posterior(d)[1].sum()) for d in range(len(COUNTS)))
    assert sites["words"] == pytest.approx(words)
    assert sites["topics"] == pytest.approx(stats.dirichlet([0.6] * 4).logpdf(TOPICS.T).sum())
    # Bayes' rule at Sigma = I: p(eta) = p(eta | Sigma) p(Sigma) / p(Sigma | eta).
    eta, eye = (
        (COEF - np.nanmean(Y[[0, 2, 4]], 0)) / (sd := np.nanstd(Y[[0, 2, 4]], 0, ddof=1)),
        np.eye(3),
    )
    ratio = stats.invwishart(5, 2.5 * eye).logpdf(eye) - stats.invwishart(
        7, 2.5 * eye + eta @ eta.T
    ).logpdf(eye)
    assert sites["coef"] == pytest.approx(
        stats.norm.logpdf(eta).sum() + ratio - 3 * np.log(sd).sum()
    )


def test_the_samplers_density_is_the_programs_in_other_coordinates():
    model = ppl.SupervisedLDA(3)
    problem, point = model.bind((COUNTS, Y)), VALUES | {"proportions": THETA}
    target = joint.joint_target(problem, point)
    np.testing.assert_allclose(target.constrain(target.unconstrain(point))["topics"], TOPICS)
    program = jax.jit(lambda point: log_density(model.program, (problem.prepared,), {}, point)[0])

    def gap(z):
        parts, values, change = target.density.split(z), target.constrain(z), 0
        for name in ("topics", "proportions"):
            weights = np.exp(parts[name] - np.exp(-parts[name]))
            totals = weights.sum(1)
            values[name] = weights / totals[:, None]
            change += np.log(values[name] * (1 + np.exp(-parts[name]))).sum()
            change += (stats.gamma(target.data.totals[name]).logpdf(totals) + np.log(totals)).sum()
        change += sum(parts[name].sum() for name in ("alpha", "beta", "sigma"))
        return target.evaluate(z, jacobian=True).value - program(values) - change

    gaps = [gap(z) for z in np.random.default_rng(1).normal(size=(4, target.size))]
    assert np.ptp(gaps) < 1e-8


def test_score_is_just_below_the_exact_integral_over_proportions():
    known = ppl.SupervisedLDA(3).with_params(**VALUES)
    for d, slack in ((3, 1e-9), (0, 0.25), (4, 0.5)):
        counts, words = assignments(COUNTS[d], TOPICS)
        prior = (gammaln(ALPHA + counts) - gammaln(ALPHA)).sum(1)
        weights = words * np.exp(
            prior + gammaln(ALPHA.sum()) - gammaln(ALPHA.sum() + COUNTS[d].sum())
        )
        alone = known.score(COUNTS[[d]])
        assert -0.02 < np.log(weights.sum()) - alone < max(slack, 0.02)
        if d != 3:
            responses = stats.norm(counts / COUNTS[d].sum() @ COEF, SIGMA).pdf(Y[d]).prod(1)
            exact = np.log(weights @ responses / weights.sum())
            assert known.score(COUNTS[[d]], y=Y[[d]]) - alone == pytest.approx(exact, abs=0.2)


def test_topic_mixture_is_a_multinomial():
    sparse, wanted = (
        scipy.sparse.csr_array(COUNTS),
        stats.multinomial(COUNTS.sum(1), THETA @ TOPICS),
    )

    @jax.jit
    def scores(theta):
        stacked = TopicMixture(jnp.stack([theta, theta]), TOPICS)
        return stacked.log_prob(sparse), TopicMixture(theta, TOPICS).log_prob(COUNTS)

    for found in scores(THETA):
        np.testing.assert_allclose(
            found, np.broadcast_to(wanted.logpmf(COUNTS), found.shape), atol=1e-10
        )
    draws = jax.jit(lambda key: TopicMixture(THETA, TOPICS, 10).sample(key, (3000,)))(
        jax.random.key(0)
    )
    np.testing.assert_allclose(draws.mean(0), 10 * THETA @ TOPICS, atol=0.12)


def test_an_impossible_word_scores_minus_infinity():
    known = ppl.LDA(3).with_params(topics=np.eye(4)[[0, 0, 1]])
    assert known.score([[1, 0, 1, 0]]) == -np.inf
    assert np.isfinite(known.score([[0, 2, 0, 0]]))
