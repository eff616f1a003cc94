"""Triplets told from counts, and texts that are split again as they were in training."""

import unicodedata

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import ppl_models as ppl

COUNTS = np.random.default_rng(0).poisson(1.0, (30, 8)) + np.eye(30, 8, dtype=int)
ROWS, CELLS = COUNTS.nonzero()
TRIPLETS = pd.DataFrame({"d": ROWS, "v": CELLS, "c": COUNTS[ROWS, CELLS]})
LDA = ppl.LDA(2)


@pytest.mark.parametrize(
    "table",
    [
        TRIPLETS[["v", "d", "c"]],
        TRIPLETS.set_axis(["doc", "word", "count"], axis=1),
        TRIPLETS.set_axis(["Document_ID", "term", "n"], axis=1).iloc[::-1, ::-1],
        TRIPLETS.set_index("d"),
        pl.from_pandas(TRIPLETS[["c", "v", "d"]]),
        pa.Table.from_pandas(TRIPLETS[["c", "v", "d"]]),
    ],
)
def test_named_triplets_are_read_in_any_order(table):
    np.testing.assert_array_equal(LDA.bind(table).corpus.counts.toarray(), COUNTS)
    np.testing.assert_array_equal(ppl.Corpus.from_triplets(table).counts.toarray(), COUNTS)


def test_named_triplets_on_dask():
    known = LDA.with_params(topics=np.random.default_rng(0).dirichlet(np.ones(8), 2))
    table = TRIPLETS.set_axis(["doc", "word", "count"], axis=1).iloc[:, ::-1]
    assert known.score(dd.from_pandas(table, 2)) == pytest.approx(known.score(COUNTS))


@pytest.mark.parametrize(
    "table",
    [
        TRIPLETS.to_numpy(),
        TRIPLETS.set_axis(["speech", "lemma", "times"], axis=1),
        TRIPLETS.assign(year=2020),
        TRIPLETS[["d", "v"]].set_axis(["doc", "word"], axis=1),
    ],
)
def test_likely_triplets_are_refused_with_the_way_to_pass_them(table):
    with pytest.raises(ppl.DataError, match=r"Corpus\.from_triplets"):
        LDA.fit(table)
    assert LDA.bind(ppl.Corpus(np.asarray(table))).corpus.shape == table.shape


def test_counts_of_three_words_are_not_taken_for_triplets():
    for rate in (0.5, 3, 30):
        counts = np.random.default_rng(0).poisson(rate, (60, 3))
        assert LDA.bind(counts).corpus.shape == (60, 3)


@pytest.mark.parametrize("name", ["d", "v"])
def test_ids_are_not_taken_for_positions(name):
    table = TRIPLETS.assign(**{name: TRIPLETS[name] + 30_000_000})
    with pytest.raises(ppl.DataError, match=r"imply 30,000,0\d\d .*astype\(str\)"):
        LDA.fit(table)
    assert LDA.bind(table.astype({name: str})).corpus.shape == COUNTS.shape


@pytest.mark.parametrize(
    "options",
    [
        {"binary": True},
        {"binary": True, "ngram_range": (1, 2), "stop_words": {"and"}},
        {"vocabulary": ["cats", "stocks", "rose", "purr", "and", "fell"], "lowercase": False},
    ],
)
def test_new_texts_are_counted_as_the_training_texts_were(options, tmp_path):
    texts = ["cats cats purr and purr", "stocks rose and stocks fell"] * 3
    corpus = ppl.Corpus.from_texts(pl.Series(texts), **options)
    topics = np.random.default_rng(0).dirichlet(np.ones(corpus.shape[1]), 2)
    LDA.with_params(corpus[:], topics=topics).save(tmp_path / "fit.nc")
    fit = ppl.load(tmp_path / "fit.nc")
    assert fit.score(texts) == fit.score(pa.array(texts)) == fit.score(corpus)


def test_stop_words_match_in_any_unicode_form():
    stop_words = [unicodedata.normalize("NFD", "été")]
    assert ppl.Corpus.from_texts(["un été"], stop_words=stop_words).words.tolist() == ["un"]


@pytest.mark.parametrize(
    "words",
    [
        ["今日", "は", "天気", "が", "いい", "です"],
        ["我们", "喜欢", "机器学习", "和", "统计"],
        ["วันนี้", "อากาศ", "ดี", "มาก", "จริง"],
    ],
)
def test_unspaced_text_needs_a_tokeniser(words):
    with pytest.raises(ppl.DataError, match="tokeniser"):
        ppl.Corpus.from_texts(["".join(words), "".join(words[::-1])])
    assert set(ppl.Corpus.from_texts([" ".join(words)]).words) == set(words)
    assert ppl.Corpus.from_texts(["".join(words)], analyzer="char").n_tokens == len("".join(words))


def test_the_viewer_of_pyldavis_gets_topics_numbered_from_one():
    arguments = LDA.with_params(topics=[[0.9, 0.1], [0.1, 0.9]]).to_ldavis([[0, 5], [4, 1]])
    assert (arguments["start_index"], arguments["sort_topics"]) == (1, False)
