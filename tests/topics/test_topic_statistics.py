"""Claims about many data sets, and about real ones. With ``-s`` it prints the manual's figures."""

import jax
import numpy as np
import pytest
from numpyro.infer import MCMC, NUTS

import ppl_models as ppl
from tests.topics.helpers import fit_briefly, matching, newsgroups, plant, poliblog, protocol

slow = pytest.mark.slow


def pooled_and_separate_errors(seed):
    """Twenty responses that vary along two directions, each known for 12 documents."""
    rng = np.random.default_rng(seed)
    coef = rng.normal(size=(8, 2)) @ rng.normal(size=(2, 20)) + 0.1 * rng.normal(size=(8, 20))
    topics = rng.dirichlet(np.full(80, 0.2), 8)
    truth = ppl.SupervisedLDA(8, 0.3).with_params(topics=topics, coef=coef, sigma=0.5)
    (train, y), (test, wanted) = (
        truth.simulate(np.full(250, 80), seed=2 * seed + i) for i in (0, 1)
    )
    y = y.where(rng.random(y.shape).argsort(0) < 12)
    model, options = ppl.SupervisedLDA(8), {"n_starts": 2, "tol": 1e-6}
    pooled = model.fit(train, y=y, **options)
    # Starting from the same topics leaves the prior as the only difference.
    start = {"topics": pooled.values["topics"]}
    separate = [model.fit(train, y=y[j], init=start, tol=1e-6).predict(test) for j in y]
    predictions = pooled.predict(test).to_numpy(), np.hstack(separate)
    return [((wanted.to_numpy() - predicted) ** 2).mean() for predicted in predictions]


@pytest.mark.parametrize("seeds", [[0], pytest.param(range(1, 11), marks=slow)])
def test_related_responses_inform_each_other(seeds):
    pooled, separate = np.array([pooled_and_separate_errors(seed) for seed in seeds]).T
    assert (pooled < separate).all()
    assert pooled.mean() < 0.95 * separate.mean()


def covered(seed):
    (corpus, y), truth, _ = plant(seed, length=20)
    fit = fit_briefly(ppl.SupervisedLDA(3), corpus, "nuts", y=y, chains=1, draws=300, n_starts=4)
    draws = fit.draws["coef"][0][:, matching(truth.values["topics"], fit.values["topics"])]
    lower, upper = np.quantile(draws, [0.05, 0.95], axis=0)
    return (lower < truth.values["coef"]) & (truth.values["coef"] < upper)


@slow
def test_nuts_intervals_cover_with_responses_missing():
    coverage = np.mean([covered(seed) for seed in range(50)])
    assert 0.85 < coverage < 0.95


@slow
def test_plain_numpyro_samples_the_same_posterior(x64):
    data = ppl.datasets.simulate_corpus(40, 10, 2, length=30, n_responses=1, beta=0.5).data
    model = ppl.SupervisedLDA(2, 0.5, 0.5)
    ours = fit_briefly(model, data, "nuts", draws=1000)
    mcmc = MCMC(NUTS(model.program), num_warmup=400, num_samples=2000, progress_bar=False)
    mcmc.run(jax.random.key(0), model.prepare(data))
    draws = {name: np.asarray(value) for name, value in mcmc.get_samples().items()}
    theirs, _ = ours.problem.labels.align(draws, ours.values)
    for name in ("topics", "coef", "sigma"):
        sd = ours.draws[name].std((0, 1))
        assert (np.abs(theirs[name].mean(0) - ours.values[name]) < 0.25 * sd).all()
        np.testing.assert_allclose(theirs[name].std(0), sd, rtol=0.2)


@slow
@pytest.mark.parametrize("given", [{}, {"alpha": 0.1, "beta": 0.01}])
def test_poliblog(shared, given):
    counts, y, held = poliblog(shared.path)
    train, scores = counts[~held], []
    for seed in range(1, 6):
        values = (
            ppl.SupervisedLDA(10, family="normal", **given).fit(train, y=y[~held], seed=seed).values
        )
        scores.append(protocol(values["topics"], train, counts[held], values["coef"], y[held]))
    perplexity, r2 = np.mean(scores, 0)
    print(f"poliblog {given}: perplexity {perplexity:.1f}, R2 {r2:.3f}")
    assert perplexity <= 680
    assert r2 >= 0.17


def test_the_protocol_here_is_the_references(shared):
    counts, _, held = poliblog(shared.path)
    unigram = counts[~held].sum(0)[None] + 0.01
    wanted = shared.reference("mlstm")["poliblog"]["corpus"]["unigram_perplexity"]
    assert protocol(unigram, counts[~held], counts[held]) == pytest.approx(wanted, rel=1e-10)


@slow
def test_newsgroups(shared):
    (train, y), (test, wanted) = (newsgroups(shared.path, part) for part in ("train", "test"))
    values = ppl.SupervisedLDA(20, family="normal").fit(train, y=y).values
    perplexity, r2 = protocol(values["topics"], train, test, values["coef"], wanted)
    print(f"newsgroups: perplexity {perplexity:.1f}, R2 {r2:.3f}")
    assert perplexity < 1309
    assert r2 > 0.602
