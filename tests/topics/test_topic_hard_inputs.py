"""Inputs that break other tools."""

import _thread
import threading
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import ppl_models as ppl
from tests.topics.helpers import CORPUS, ENGINES, Y, assert_fits, assert_same, fit_briefly, fitted

MODEL = ppl.SupervisedLDA(3)
CELLS = CORPUS.counts.tocoo()
TRIPLETS = np.column_stack([*CELLS.coords, CELLS.data])


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("method", ENGINES)
def test_empty_documents_keep_their_rows(method):
    triplets = TRIPLETS[~np.isin(TRIPLETS[:, 0], [7, 198, 199])]
    corpus = ppl.Corpus.from_triplets(triplets, words=CORPUS.words)
    fit = fit_briefly(MODEL, corpus, method, y=Y.mask(Y.index.to_series() == 3, axis=0))
    assert_fits(fit)
    proportions, prior = fit.transform(draws=20), fit.values["alpha"] / fit.values["alpha"].sum()
    assert len(proportions) == 200
    tolerance = 0.02 if method == "nuts" else 1e-12
    np.testing.assert_allclose(proportions.loc[[7, 198, 199]], [prior] * 3, atol=tolerance)
    assert np.isfinite(fit.predict(interval=0.9, draws=5)).all(axis=None)
    assert "empty_documents" in fit.diagnose().codes


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("method", ["em", "svi"])
def test_shuffled_and_repeated_triplets_give_the_same_fit(method):
    singles = np.repeat(TRIPLETS, TRIPLETS[:, 2], 0)
    singles[:, 2] = 1
    corpus = ppl.Corpus.from_triplets(np.random.default_rng(0).permutation(singles), n_words=30)
    assert_same(fitted(method), fit_briefly(MODEL, corpus, method, y=Y), 0)


@pytest.mark.parametrize("labels", [[f"d{i}" for i in range(200)], list(range(100)) * 2])
def test_shuffled_documents_give_the_same_fit_and_line_up(labels):
    order = np.random.default_rng(0).permutation(200)
    corpus, y = ppl.Corpus(CORPUS.counts, CORPUS.words, labels)[order], Y.set_axis(labels)
    fit = MODEL.fit(corpus, y=y if y.index.is_unique else y.iloc[order])
    assert_same(fitted(), fit, 1e-3)
    assert fit.predict().index.equals(corpus.documents)
    np.testing.assert_allclose(fit.predict(), fitted().predict().iloc[order], atol=1e-3)


@pytest.mark.parametrize(
    "dtype", ["Float64", "float32", "double[pyarrow]", "Int64", "category", object]
)
def test_responses_of_any_dtype(dtype):
    y = (Y * 4).round().set_axis(["größe", "two words"], axis=1)
    fit = MODEL.fit(CORPUS, y=y.astype(dtype), n_starts=1)
    assert_same(MODEL.fit(CORPUS, y=y.to_numpy(), n_starts=1), fit, 1e-9)
    assert fit.params["response"].values.tolist() == ["größe", "two words"]


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("method", ["em", "map", "svi"])
def test_responses_in_other_units(method):
    scale, shift = np.array([1000, 1]), np.array([0, 1e9])
    plain, moved = (
        fitted(method).values,
        fit_briefly(MODEL, CORPUS, method, y=Y * scale + shift).values,
    )
    np.testing.assert_allclose(moved["topics"], plain["topics"], atol=1e-4)
    np.testing.assert_allclose((moved["coef"] - shift) / scale, plain["coef"], atol=2e-3)
    np.testing.assert_allclose(moved["sigma"] / scale, plain["sigma"], atol=1e-3)


def test_a_document_without_responses_still_informs_the_topics():
    unlabelled = Y.isna().all(axis=1).to_numpy()
    counts = CORPUS.counts.toarray()
    counts[:, 0] = 20 * unlabelled
    fit = MODEL.fit(counts, y=Y)
    assert fit.values["topics"][:, 0].max() > 0.02


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (Y[:-1], "199 rows, but there are 200 documents"),
        (np.zeros(201), "201 rows"),
        (Y.assign(y1="high"), "'y1' must hold numbers"),
        (Y.assign(y1=["1,5"] * 200), "'y1' must hold numbers.* row 0"),
        (Y.assign(y0=np.where(Y.index == 4, np.inf, 0)), "'y0' is infinite at row 4"),
        (Y.assign(y1=np.nan), "'y1' is missing for every document"),
        (None, "needs responses"),
        (3.0, "must be a vector"),
    ],
)
def test_bad_responses_are_refused(y, message):
    with pytest.raises(ppl.DataError, match=message):
        MODEL.fit(CORPUS, y=y)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ppl.LDA(3).fit(CORPUS, y=Y), "SupervisedLDA"),
        (lambda: MODEL.fit(CORPUS, Y), "as y="),
        (
            lambda: MODEL.fit(ppl.Corpus(CORPUS.counts, None, range(1, 201)), y=Y[::-1]),
            "index of y",
        ),
        (lambda: fitted().score(CORPUS, y=Y.rename(columns={"y1": "Y1"})), "Did you mean 'Y1'"),
        (lambda: fitted().transform(CORPUS.counts[:, :29]), "29 columns, but the fit has 30"),
        (lambda: ppl.LDA(3).fit(np.zeros((2, 2))), "Every document is empty"),
        (lambda: ppl.LDA(0), "at least 1"),
        (lambda: ppl.LDA(3, alpha=0), "alpha must be a positive number"),
        (lambda: ppl.LDA(3, beta=0.1, priors="flat"), "already set"),
        (lambda: ppl.SupervisedLDA(3, upsilon=2), "above n_topics - 1"),
        (lambda: ppl.SupervisedLDA(2, Omega=[[1, 2], [2, 1]]), "positive definite"),
        (lambda: ppl.LDA(10**6), "limit of 2,000"),
        (lambda: ppl.LDA(2000).fit(scipy.sparse.eye_array(2, 10**6)), "limit of 100,000,000"),
        (lambda: ppl.LDA(60).fit(scipy.sparse.eye_array(10**5, 9), "map"), "limit is 5,000,000"),
        (lambda: ppl.LDA(60).fit(scipy.sparse.eye_array(10**5, 9), "nuts"), "limit is 200,000,000"),
    ],
)
def test_other_refusals_name_the_cause(call, message):
    with pytest.raises(ppl.DataError, match=message):
        call()


def test_unseen_words_are_ignored_and_counted():
    fit = fitted()
    with pytest.warns(ppl.FitWarning, match="3 of 6 tokens, of 2 words unseen"):
        found = fit.transform(ppl.Corpus.from_tokens([["w03", "new", "w11", "new", "w03", "also"]]))
    assert found.equals(fit.transform(ppl.Corpus.from_tokens([["w11", "w03", "w03"]])))
    backwards = ppl.Corpus(CORPUS.counts[:, ::-1], CORPUS.words[::-1])
    assert fit.transform(backwards).equals(fit.transform())


def test_repeated_test_documents_have_the_same_perplexity():
    tenfold = CORPUS[np.tile(np.arange(20), 10)]
    assert fitted().perplexity(tenfold) == pytest.approx(
        fitted().perplexity(CORPUS[:20]), rel=1e-12
    )


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("method", ["em", "nuts"])
def test_transform_repeats_and_ignores_other_documents(method):
    together = fitted(method).transform(CORPUS, draws=10)
    assert together.equals(fitted(method).transform(CORPUS, draws=10))
    alone = fitted(method).transform(CORPUS[17], draws=10)
    np.testing.assert_allclose(alone, together.loc[[17]], atol=1e-13)


@pytest.mark.slow
@pytest.mark.ci
def test_five_planted_topics_beat_two():
    corpus = ppl.datasets.simulate_corpus(300, 30, 5, beta=0.5).data
    two, five = (ppl.LDA(k).fit(corpus[:200]).perplexity(corpus[200:]) for k in (2, 5))
    assert five < 0.95 * two


@pytest.mark.slow
@pytest.mark.ci
def test_topics_that_the_data_does_not_support_are_named():
    fit = ppl.LDA(5).fit(CORPUS)
    assert_fits(fit)
    assert fit.diagnose().codes[:2] == ["empty", "empty"]
    assert not fitted("em", False).diagnose()


@pytest.mark.slow
@pytest.mark.ci
def test_a_large_vocabulary_makes_no_dense_array():
    corpus = ppl.datasets.simulate_corpus(2000, 100_000, 2, length=30, beta=0.01).data
    tracemalloc.start()
    try:
        fit = ppl.LDA(2).fit(corpus, n_starts=1, tol=1e-2)
        results = fit.perplexity(), fit.coherence().sum(), fit.transform().sum(axis=None)
        assert fit.top_words(5, "frex").shape == (2, 5)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert np.isfinite(results).all()
    assert peak < 2000 * 100_000 / 2


def test_an_interrupt_ends_a_fit_and_the_next_one_works():
    first = fitted("em", False)
    threading.Timer(0.3, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        ppl.LDA(3).fit(CORPUS, max_iter=10**9, tol=0, n_starts=1)
    assert_same(first, ppl.LDA(3).fit(CORPUS), 0)


def test_corpora_of_similar_size_compile_nothing_new(compilations):
    ppl.LDA(3).fit(CORPUS, n_starts=1).transform()
    compilations.clear()
    for size in (120, 150, 190):
        ppl.LDA(3).fit(CORPUS[:size], n_starts=1).transform()
    assert not compilations


@pytest.mark.parametrize("counts", [[[1]], [[5, 0], [5, 0]], [[1, 0], [0, 10**9]]])
def test_tiny_and_lopsided_corpora_fit(counts):
    assert_fits(ppl.SupervisedLDA(2).fit(counts, y=pd.Series([1.0] * len(counts))))
