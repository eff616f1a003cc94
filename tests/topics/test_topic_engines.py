"""Every engine on a planted corpus, and the choices that users can make."""

import numpy as np
import numpyro.distributions as dist
import pytest

import ppl_models as ppl
from ppl_models.inference.protocol import Report
from ppl_models.topics.collapsed import parts, svi, updates
from ppl_models.topics.gibbs import intervals
from ppl_models.topics.results import findings
from tests.topics.helpers import (
    CORPUS,
    ENGINES,
    PLANTED,
    Y,
    assert_fits,
    assert_same,
    fitted,
    matching,
)

TRUTH = PLANTED.truth.values


def errors(values):
    order = matching(TRUTH["topics"], values["topics"])
    return np.array(
        [
            np.abs(values["topics"][order] - TRUTH["topics"]).sum(1).max() / 2,
            np.abs(values["coef"][order] - TRUTH["coef"]).max(),
            np.abs(values["sigma"] - TRUTH["sigma"]).max(),
        ]
    )


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("method", ENGINES)
def test_every_engine_recovers_topics_coefficients_and_noise(method):
    fit, tolerances = fitted(method), [0.07, 0.25, 0.05]
    assert_fits(fit)
    assert (errors(fit.values) < tolerances).all(), errors(fit.values)
    assert (errors(fit.problem.starts(np.random.default_rng(0), 1)[0]) > tolerances).all()
    assert matching(fitted().values["topics"], fit.values["topics"]).tolist() == [0, 1, 2]


def test_em_and_map_reach_one_optimum_of_lda():
    model = ppl.LDA(3, 0.3)
    assert_same(model.fit(CORPUS), model.fit(CORPUS, "map", seed=1, tol=1e-11), 2e-3)


def test_seeds_differ_in_their_starts_and_agree_in_their_labels():
    other = ppl.SupervisedLDA(3).fit(CORPUS, y=Y, seed=5)
    assert other.history[0] != fitted().history[0]
    assert_same(fitted(), other, 3e-3)


def test_only_the_finalists_outlast_the_first_round():
    with pytest.warns(ppl.FitWarning, match="cap of 75"):
        fit = ppl.LDA(3, 0.3, 0.2).fit(CORPUS, n_starts=5, max_iter=75, tol=0, accelerate=False)
    after_the_round = sorted(fit.report.climbs, key=lambda climb: climb[69])
    assert list(map(len, after_the_round)) == [70, 70, 70, 75, 75]
    assert fit.history[-1] == max(climb[-1] for climb in fit.report.climbs)


def test_parts_and_single_precision_give_the_same_fit(monkeypatch):
    def fit():
        with pytest.warns(ppl.FitWarning, match="cap of 60"):
            return ppl.LDA(3).fit(CORPUS, n_starts=1, max_iter=60, tol=0, accelerate=False)

    whole = fit()
    monkeypatch.setattr(parts, "_MOST_WORK", 3000)
    monkeypatch.setattr(updates, "_SINGLE_PRECISION", 0)
    assert_same(whole, fit(), 1e-4)


def test_leaving_tokens_out_climbs_the_left_out_likelihood():
    fit, plain = ppl.LDA(3).fit(CORPUS, leave_one_out=True), fitted("em", False)
    assert_fits(fit)
    np.testing.assert_allclose(fit.values["topics"], plain.values["topics"], atol=0.02)
    counts, theta = CORPUS.counts.toarray(), plain.transform().to_numpy()
    in_sample = (counts * np.log(theta @ plain.values["topics"])).sum()
    # Leaving out costs about one unit per proportion and word probability that is not near 0.
    assert 0.25 < (in_sample - fit.history[-1]) / (200 * 2 + 3 * 29) < 1.2


def test_svi_climbs_from_a_poor_pilot_to_ems_answer(monkeypatch):
    monkeypatch.setattr(svi, "_PILOT", 150)
    fit = ppl.SupervisedLDA(3).fit(CORPUS, "svi", y=Y, batch_size=50, tol=1e-6)
    assert fit.history[-1] > fit.history[0] + 5
    assert_same(fitted(), fit, 0.03)


@pytest.mark.slow
@pytest.mark.ci
def test_svi_without_room_for_draws_of_the_topics(monkeypatch, tmp_path):
    monkeypatch.setattr(intervals, "_DRAWN_ENTRIES", 100)
    fit = ppl.SupervisedLDA(3).fit(CORPUS, "svi", y=Y, batch_size=50, draws=50)
    fit.save(tmp_path / "fit.nc")
    loaded = ppl.load(tmp_path / "fit.nc")
    assert set(fit.idata["posterior"].data_vars) == {"alpha", "beta", "coef", "sigma"}
    assert loaded.summary().equals(fit.summary())
    with pytest.raises(ppl.DataError, match="Hold some documents out"):
        fit.loo()


@pytest.mark.slow
@pytest.mark.ci
def test_alignment_moves_coefficients_with_their_topics():
    fit = fitted("nuts")
    draws, labels = {name: value[0] for name, value in fit.draws.items()}, fit.problem.labels
    orders = np.random.default_rng(0).permuted(np.tile(np.arange(3), (150, 1)), axis=1)
    shuffled = labels.permute(draws, orders)
    assert not np.allclose(shuffled["coef"], draws["coef"])
    for name, value in labels.align(shuffled, fit.values)[0].items():
        np.testing.assert_array_equal(value, draws[name])


def test_chains_in_different_modes_are_named():
    fit = fitted("nuts")
    assert "modes" not in fit.diagnose().codes
    topics = np.concatenate([fit.draws["topics"]] * 2)
    topics[3, :, 1] = np.roll(topics[3, :, 1], 1, -1)
    (finding,) = findings.of_chains(
        fit.problem, {"topics": topics}, Report("nuts", False, 1, np.zeros(1))
    )
    assert finding.serious
    assert "chains [0, 1, 2]; [3]" in finding.message
    assert "topics [1]" in finding.message


@pytest.mark.parametrize("method", ["em", "map"])
def test_fixed_entries_and_priors_of_ones_own(method):
    topics, coef = np.full((3, 30), np.nan), np.full((3, 2), np.nan)
    topics[0, :2], coef[2, 1] = (0, 0.25), 4.0
    priors = {"coef": dist.Normal(-3.0, 1e-3), "sigma": dist.LogNormal(np.log(20), 1e-3)}
    model = ppl.SupervisedLDA(3, 0.2, priors=priors, fixed={"topics": topics, "coef": coef})
    fit = model.fit(CORPUS, method, y=Y)
    assert_fits(fit)
    assert fit.values["topics"][0, :2].tolist() == [0, 0.25]
    assert (fit.values["alpha"] == 0.2).all()
    np.testing.assert_allclose(fit.values["coef"], np.nan_to_num(coef, nan=-3), atol=1e-3)
    np.testing.assert_allclose(fit.values["sigma"], 20, rtol=1e-3)


def test_seed_words_choose_the_topics_order():
    order = [2, 0, 1]
    seeds = fitted("em", False).values["topics"][order]
    prior = dist.Dirichlet(0.1 + 100 * (seeds == seeds.max(1, keepdims=True)))
    fit = ppl.LDA(3, priors={"topics": prior}).fit(CORPUS)
    assert "beta" not in fit.params
    assert matching(seeds, fit.values["topics"]).tolist() == [0, 1, 2]


def test_one_topic_has_closed_forms():
    flat = ppl.SupervisedLDA(1, priors="flat").fit(CORPUS, y=Y).values
    np.testing.assert_allclose(flat["topics"][0], CORPUS.frequencies / CORPUS.n_tokens, atol=1e-9)
    np.testing.assert_allclose(flat["coef"][0], Y.mean(), rtol=1e-6)
    np.testing.assert_allclose(flat["sigma"], Y.std(), rtol=1e-3)
    with pytest.raises(ppl.DataError, match="proper priors"):
        ppl.LDA(1, priors="flat").fit(CORPUS, "nuts")


def test_a_start_keeps_its_order_of_topics():
    start = fitted().params.isel(topic=[1, 2, 0]).assign_coords(topic=[0, 1, 2])
    fit = ppl.SupervisedLDA(3).fit(CORPUS, y=Y, init=start)
    np.testing.assert_allclose(fit.values["coef"], start["coef"], atol=2e-3)


def test_prior_draws_use_their_own_beta():
    prior = ppl.LDA(3).prior_predictive(CORPUS, draws=200)
    beta, topics = (prior["prior"][name].values[0] for name in ("beta", "topics"))
    expected = (beta + 1) / (30 * beta + 1)
    assert np.corrcoef(np.log(expected), np.log((topics**2).sum(-1).mean(-1)))[0, 1] > 0.9
    assert prior["prior_predictive"]["distinct_words"].values.shape == (1, 200, 200)
