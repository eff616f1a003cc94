"""What users ask of a fit."""

import numpy as np
import pandas as pd
import pytest

import ppl_models as ppl
from tests.topics.helpers import CORPUS, PLANTED, Y, fitted, protocol

NEW, NEW_Y = PLANTED.truth.simulate(np.full(250, 30), seed=9)
TOPICS = pd.DataFrame(
    [[0.5, 0.3, 0.1, 0.06, 0.04], [0.6, 0.01, 0.19, 0.001, 0.199]], columns=list("abcde")
)


def test_perplexity_and_predictions_follow_the_reference_protocol():
    fit = fitted()
    topics, alpha, coef = (fit.values[name] for name in ("topics", "alpha", "coef"))
    perplexity, r2 = protocol(topics, CORPUS.counts, NEW.counts, coef, NEW_Y.to_numpy(), alpha)
    assert fit.perplexity(NEW) == pytest.approx(perplexity, rel=1e-10)
    errors = ((fit.predict(NEW) - NEW_Y) ** 2).mean() / NEW_Y.var(ddof=0)
    assert 1 - errors.mean() == pytest.approx(r2, rel=1e-10)


@pytest.mark.parametrize("method", ["em", pytest.param("nuts", marks=pytest.mark.slow)])
def test_intervals_cover_new_responses(method):
    fit = fitted(method)
    table = fit.predict(NEW, interval=0.9, draws=20)
    assert 0.85 < ((table["lower"] < NEW_Y) & (table["upper"] > NEW_Y)).to_numpy().mean() < 0.95
    pd.testing.assert_frame_equal(table["mean"], fit.predict(NEW, draws=20))


def test_short_documents_get_wider_intervals_that_still_cover():
    corpus, y = PLANTED.truth.simulate(np.tile([4, 200], 500), seed=1)
    table = PLANTED.truth.predict(corpus, interval=0.9)
    covered = ((table["lower"] < y) & (y < table["upper"])).to_numpy()
    assert np.abs(covered.reshape(500, 2, 2).mean((0, 2)) - 0.9).max() < 0.03
    widths = (table["upper"] - table["lower"]).to_numpy()
    assert widths[::2].mean() > 1.15 * widths[1::2].mean()


def test_predictions_never_use_a_documents_own_response():
    fit = fitted()
    assert fit.predict().equals(fit.predict(CORPUS))
    assert fit.predict((CORPUS, Y + 100)).equals(fit.predict())


def test_three_rankings_of_words():
    known = ppl.LDA(2).with_params(topics=TOPICS)
    assert known.top_words(3).to_numpy().tolist() == [list("abc"), list("aec")]
    assert known.top_words(9, "relevance", weight=1).equals(known.top_words(9))
    assert known.top_words(2, "relevance", weight=0).loc[0].tolist() == ["d", "b"]
    # Ranks by probability are 5 4 3 2 1, and by exclusivity 3 4 2 5 1.
    assert known.top_words(5, "frex").loc[0].tolist() == list("badce")
    with pytest.raises(ppl.DataError, match="Did you mean 'frex'"):
        known.top_words(method="FREX")


def test_coherence_by_hand_and_with_a_word_absent():
    known = ppl.LDA(2).with_params(topics=TOPICS)
    texts = ppl.Corpus.from_tokens([["a", "b", "b"], ["a"], ["a", "z"], ["b", "c"], []])
    wanted = np.log(0.2 / (0.6 * 0.4)) / -np.log(0.2)
    np.testing.assert_allclose(known.coherence(texts, n=2), [wanted, -1])


def test_top_documents_and_ldavis_keep_the_topic_numbers():
    fit = fitted()
    assert fit.top_documents(1)[1].tolist() == fit.transform().idxmax().tolist()
    inputs = fit.to_ldavis()
    assert (inputs["sort_topics"], inputs["start_index"]) == (False, 1)
    kept = fit.params["topics"].sel(word=inputs["vocab"])
    np.testing.assert_allclose(inputs["topic_term_dists"], kept, rtol=1e-3)
    assert inputs["term_frequency"].sum() == inputs["doc_lengths"].sum() == CORPUS.n_tokens
    assert (np.diff(inputs["doc_lengths"] @ inputs["doc_topic_dists"]) < 0).all()


def test_simulation_keeps_the_shape_of_the_training_data():
    corpus, y = fitted().simulate(seed=1)
    assert (corpus.lengths == CORPUS.lengths).all()
    assert corpus.words.equals(CORPUS.words)
    assert y.isna().equals(Y.isna())
    np.testing.assert_allclose(y.std(), Y.std(), rtol=0.2)


@pytest.mark.slow
@pytest.mark.ci
def test_a_loaded_fit_answers_as_before(tmp_path):
    index = pd.MultiIndex.from_product([["<script>", "$a_b"], range(100)])
    corpus = ppl.Corpus(CORPUS.counts, CORPUS.words, index)
    model = ppl.SupervisedLDA(3, [0.2, 0.3, 0.4], mu=[0, 0, 1], Omega=2 * np.eye(3))
    fit = model.fit(corpus, y=Y.set_axis(["<script>", "$a_b"], axis=1))
    fit.save(tmp_path / "fit.nc")
    loaded = ppl.load(tmp_path / "fit.nc")
    assert loaded.predict(interval=0.8).equals(fit.predict(interval=0.8))
    assert loaded.transform().index.equals(index)
    assert repr(loaded.model) == repr(model)
    assert "&lt;script&gt;" in loaded._repr_html_()
    assert "<script>" not in loaded._repr_html_()
    (tmp_path / "cut.nc").write_bytes((tmp_path / "fit.nc").read_bytes()[:5000])
    with pytest.raises(ppl.DataError, match="Cannot load"):
        ppl.load(tmp_path / "cut.nc")


@pytest.mark.slow
def test_loo_leaves_out_documents_with_their_proportions_integrated_out():
    fit = fitted("nuts")
    loo = fit.loo()
    assert loo.n_data_points == len(CORPUS)
    # With the proportions held at their draws, 400 more parameters would be charged.
    assert 0.5 < (fit.log_likelihood - loo.elpd) / fit.n_parameters < 1.2
