"""NUTS within collapsed Gibbs: against a sum over every assignment of topics, and on real text."""

import itertools

import jax
import numpy as np
import pytest
from scipy import special, stats

import ppl_models as ppl
from ppl_models.inference.convergence import mixing
from ppl_models.topics import gibbs
from ppl_models.topics.gibbs import chains, collapsed
from tests.topics.helpers import gadarian, matching

slow, ci = pytest.mark.slow, pytest.mark.ci

COUNTS = np.array([[2, 1, 0, 0], [0, 1, 1, 1], [0, 0, 0, 0], [1, 0, 0, 1]])
ALPHA = np.array([np.nan, 0.4, 0.8])
COEF = np.array([[2.0, -1.0], [-2.0, 0.5], [0.0, 1.5]])
FREE, PARTLY_FIXED = np.full((2, 3, 4), np.nan)
PARTLY_FIXED[0, :2], PARTLY_FIXED[2] = (0.5, 0), (0.1, 0.2, 0.3, 0.4)
LOG_DENSITIES = {
    "bernoulli": lambda y, u: stats.bernoulli.logpmf(y, special.expit(u)),
    "normal": lambda y, u: stats.norm.logpdf(y, u, 0.8),
    "poisson": lambda y, u: stats.poisson.logpmf(y, np.exp(u)),
}


@pytest.mark.parametrize("weights", [[1.0, 1, 1, 1], [8, 0, 1, 2.0], np.arange(1.0, 11)])
def test_a_tokens_move_is_reversible_and_seldom_stays(x64, weights):
    weights, rng = np.array(weights), np.random.default_rng(0)
    old = rng.choice(len(weights), 200_000, p=weights / weights.sum()).astype(np.uint32)
    move = jax.jit(jax.vmap(collapsed.opposite_topic, (None, 0, 0, 0)))
    new = move(weights, old, rng.random(len(old)), rng.uniform(0.35, 0.65, len(old)))
    flows = np.zeros((len(weights),) * 2)
    np.add.at(flows, (old, np.asarray(new)), 1)
    assert (np.abs(flows - flows.T) <= 4 * np.sqrt(flows + flows.T)).all()
    assert np.trace(flows) / len(old) < 0.85 * ((weights / weights.sum()) ** 2).sum()


def exact_means(families, y, fixed):
    """Sum over all 3^8 assignments, and integrate over alpha[0] and beta, on a grid."""
    documents, words = np.nonzero(COUNTS)
    documents, words = (np.repeat(own, COUNTS[documents, words]) for own in (documents, words))
    z = np.eye(3)[list(itertools.product(range(3), repeat=len(words)))]
    by_document, by_word = z.mT @ np.eye(4)[documents], z.mT @ np.eye(4)[words]
    grid, lengths, is_free = np.geomspace(1e-4, 30, 60), COUNTS.sum(1), np.isnan(fixed)
    remainder, n_free = 1 - np.nansum(fixed, 1, keepdims=True), is_free.sum(1, keepdims=True)

    def of_alpha(first):
        alpha = np.nan_to_num(ALPHA, nan=first)
        rising = special.poch(alpha[:, None], by_document).prod(1)
        return (rising / special.poch(alpha.sum(), lengths)).prod(1)

    free_counts = by_word * is_free
    totals = free_counts.sum(2, keepdims=True)

    def of_beta(beta):
        rising = special.poch(beta, free_counts).prod((1, 2))
        return rising / special.poch(n_free * beta, totals).prod((1, 2))

    # Both priors are Exponential(1), and the grid is even in the logarithm.
    alphas, betas = (
        np.array([of(value) * value * np.exp(-value) for value in grid])
        for of in (of_alpha, of_beta)
    )
    rest = (np.where(is_free, remainder, fixed) ** by_word).prod((1, 2))
    predictors = (by_document / np.maximum(lengths, 1)).mT @ COEF
    for j, family in enumerate(families):
        seen = ~np.isnan(y[:, j]) & (lengths > 0)
        rest *= np.exp(LOG_DENSITIES[family](y[seen, j], predictors[:, seen, j]).sum(1))
    alphas, betas = alphas * betas.sum(0) * rest, betas * alphas.sum(0) * rest
    topics = sum(
        np.tensordot(own, (free_counts + beta) / (totals + np.maximum(n_free, 1) * beta), 1)
        for own, beta in zip(betas / betas.sum(), grid, strict=True)
    )
    return {
        "alpha": np.nan_to_num(ALPHA, nan=grid @ alphas.sum(1) / alphas.sum()),
        "beta": grid @ betas.sum(1) / betas.sum(),
        "topics": np.where(is_free, remainder * topics, fixed),
    }


@slow
@ci
@pytest.mark.parametrize(
    ("families", "y", "fixed"),
    [
        (["bernoulli"] * 2, [[1, 0], [0, 1], [1, 1], [np.nan, 1]], FREE),
        (["normal", "poisson"], [[1.5, 0], [-1, 5], [0, 1], [np.nan, 2]], PARTLY_FIXED),
    ],
)
def test_the_sampler_is_exact(families, y, fixed):
    held = {"alpha": ALPHA, "coef": COEF, "topics": fixed}
    held |= {"sigma": 0.8} if "normal" in families else {}
    bound = ppl.SupervisedLDA(3, family=families, fixed=held).bind(COUNTS, y=np.array(y))
    rng = np.random.default_rng(0)
    start = bound.starts(rng, 1)[0] | {"proportions": np.full((4, 3), 1 / 3)}
    drawn = gibbs.nuts_within_gibbs(bound, [start], rng, False, draws=5000).draws
    for name, wanted in exact_means(families, np.array(y), fixed).items():
        error = np.abs(drawn[name].mean((0, 1)) - wanted)
        assert (error <= 0.04 * drawn[name].std((0, 1)) + 1e-9).all(), name


def test_a_longer_run_keeps_even_draws_and_every_divergence():
    def sample(times, divergent):
        flags = np.zeros((1, len(times), len(chains.STATS)))
        flags[0, :, chains.STATS.index("diverging")] = np.isin(times, divergent)
        return chains._AlignedDraws({"time": times[None]}, flags, np.zeros((1, len(times), 2)))

    both = sample(np.arange(8), [3]).followed_by(sample(np.arange(8, 16, 2), [12]))
    assert both.values["time"].tolist() == [list(range(0, 16, 2))]
    assert np.flatnonzero(both.stats[0, :, chains.STATS.index("diverging")]).tolist() == [1, 6]


@slow
@ci
def test_the_two_samplers_agree_and_a_checkpoint_repeats_the_draws(monkeypatch, tmp_path):
    corpus = ppl.datasets.simulate_corpus(60, 20, 2, length=15, alpha=0.5, beta=0.3).data
    model, path = ppl.LDA(2), tmp_path / "fit.ckpt"
    ours, again = (model.fit(corpus, "nuts", checkpoint=path) for _ in range(2))
    assert ours.report.options["gibbs_sweeps"]
    np.testing.assert_array_equal(ours.draws["topics"], again.draws["topics"])
    monkeypatch.setattr("ppl_models.topics.nuts._MOST_REPEATS", 0)
    joint = model.fit(corpus, "nuts")
    assert "gibbs_sweeps" not in joint.report.options
    assert matching(ours.values["topics"], joint.values["topics"]).tolist() == [0, 1]
    for name, own in joint.draws.items():
        sd = own.std((0, 1))
        assert (np.abs(ours.values[name] - joint.values[name]) < 0.2 * sd).all()
        assert np.median(ours.draws[name].std((0, 1)) / sd) == pytest.approx(1, abs=0.15)


@slow
@ci
def test_nuts_converges_on_a_small_real_corpus(shared):
    frame, corpus = gadarian(shared.path)
    fit = ppl.SupervisedLDA(3).fit(corpus, "nuts", y=frame["treatment"])
    mixed = mixing(fit.draws)
    assert mixed.r_hat < 1.01
    assert mixed.ess >= 400
    assert fit.trustworthy
