"""``history`` against the documented objective, computed from dense arrays."""

import numpy as np
import pytest

import ppl_models as ppl
from ppl_models.topics.collapsed.climb import CollapsedClimb
from ppl_models.topics.collapsed.parts import divide
from ppl_models.topics.collapsed.updates import CollapsedModel
from tests.topics.helpers import CORPUS, PLANTED, Y

COUNTS, LENGTHS = CORPUS.counts.toarray(), CORPUS.lengths[:, None]
ALPHA, BETA = np.full(3, 0.3), 0.2


def priors(theta, topics, alpha):
    return (alpha * np.log(theta * alpha.sum() / alpha)).sum() + BETA * np.log(30 * topics).sum()


def objective(theta, topics, alpha):
    return (COUNTS * np.log(theta @ topics)).sum() + priors(theta, topics, alpha)


def extrapolated_sweeps(topics, count):
    """Yield each sweep's objective, and the topics that its counts give."""
    by_word, by_document = topics * CORPUS.n_tokens / 3, LENGTHS * np.ones(3) / 3
    earlier, last, rises, momentum = by_document, -np.inf, 0, 0
    for _ in range(count):
        guess = by_document * ((by_document + ALPHA) / (earlier + ALPHA)) ** momentum
        theta = (LENGTHS * guess / guess.sum(1, keepdims=True) + ALPHA) / (LENGTHS + ALPHA.sum())
        now = objective(theta, topics, ALPHA)
        last, rises = now, rises + 1 if now >= last else 0
        momentum = np.clip((rises - 1) / 3, 0, 0.9)
        ratios = COUNTS / (theta @ topics)
        earlier, by_document = by_document, theta * (ratios @ topics.T)
        before, by_word = by_word, topics * (theta.T @ ratios)
        topics = by_word * ((by_word + BETA) / (before + BETA)) ** momentum + BETA
        topics /= topics.sum(1, keepdims=True)
        yield now, (by_word + BETA) / (by_word + BETA).sum(1, keepdims=True)


def test_history_shows_an_overshoot_and_the_fit_is_the_best_sweeps():
    model = ppl.LDA(3, ALPHA, BETA)
    (start,) = model.bind(CORPUS).starts(np.random.default_rng(0), 1)
    wanted, topics = zip(*extrapolated_sweeps(start["topics"], 60), strict=True)
    until_the_fall = int(np.argmax(np.diff(wanted) < -1e-3)) + 2
    with pytest.warns(ppl.FitWarning, match="cap of"):
        fit = model.fit(CORPUS, n_starts=1, max_iter=until_the_fall, tol=0)
    np.testing.assert_allclose(fit.history, wanted[:until_the_fall], rtol=1e-11)
    assert fit.history[-1] < fit.history[-2]
    np.testing.assert_array_equal(fit.report.climbs, [fit.history])
    best = topics[until_the_fall - 2]
    np.testing.assert_allclose(np.sort(fit.values["topics"], 0), np.sort(best, 0), rtol=1e-8)


def plain_climb(problem, start, *, fresh):
    """A climb without extrapolation, after its first sweep."""
    collapsed = CollapsedModel(problem)
    corpus = divide(problem, collapsed.layout, 1)
    climb = CollapsedClimb(
        collapsed, corpus, start, fresh=fresh, max_iter=40, tol=0, accelerate=False
    )
    climb.sweep()
    return climb


def test_each_entry_is_at_the_alpha_of_its_own_sweep():
    problem = ppl.LDA(3, beta=BETA).bind(CORPUS)
    climb = plain_climb(problem, problem.starts(np.random.default_rng(0), 1)[0], fresh=True)
    wanted = []
    for _ in range(40):
        values = climb.values()
        wanted.append(objective(climb.proportions(), values["topics"], values["alpha"]))
        climb.sweep()
    assert np.abs(values["alpha"] - 0.5).min() > 0.01
    np.testing.assert_allclose(climb.objectives[1:], wanted, rtol=1e-11)


def test_responses_add_their_log_probability_when_held_out():
    truth = PLANTED.truth.values
    fixed = {name: truth[name] for name in ("topics", "coef", "sigma")}
    model = ppl.SupervisedLDA(3, ALPHA, BETA, fixed=fixed, standardize=False)
    problem = model.bind(CORPUS, y=Y)
    climb = plain_climb(problem, problem.complete_known({}), fresh=False)
    # Fixed topics hold none of a document's tokens, so this is the score of new responses.
    known = model.with_params(CORPUS, y=Y)
    wanted = sum(known.score(CORPUS, y=Y.assign(**{j: np.nan})) - known.score(CORPUS) for j in Y)
    assert climb.response_log_likelihood == pytest.approx(wanted, abs=0.01 * Y.count().sum())
