"""Frames as pandas reads them from files as people save them."""

import io

import numpy as np
import pandas as pd
import pytest

import ppl_models as ppl

TEXTS = pd.Series(["cats purr and nap"] * 20 + ["stocks fell and rose"] * 20)


def through_csv(frame):
    return pd.read_csv(io.StringIO(frame.to_csv()))


def test_saved_row_numbers_do_not_pass_for_data():
    rows, counts = (
        ppl.datasets.simulate_clusters().data,
        pd.DataFrame({"cat": [1, 0], "tax": [0, 2]}),
    )
    for model, frame in ((ppl.GaussianMixture(3), rows), (ppl.LDA(2), counts)):
        with pytest.raises(ppl.DataError, match=r"'Unnamed: 0'.*index_col=0"):
            model.fit(through_csv(frame))


@pytest.mark.parametrize("name", ["who", "answer", "site"])
def test_a_label_with_stray_spaces_is_not_a_new_label(name):
    frame = pd.DataFrame({"who": list("aaabbb"), "answer": list("ynynyn"), "site": list("uuuvvv")})
    frame.loc[1, name] += " "
    with pytest.raises(
        ppl.DataError, match=rf"'{name}' repeats a label with stray spaces at row 1"
    ):
        ppl.HMM(2, {"answer": "categorical"}, sequence="who").fit(
            frame, by="site" if name == "site" else None
        )


def test_a_space_is_a_symbol_but_not_a_class():
    assert " " in ppl.HMM(2, "categorical").bind(list("to be\nor")).encoding.profiles[0].symbols
    with pytest.raises(ppl.DataError, match="is ambiguous at row 2"):
        ppl.GaussianMixture(3).fit([0.0, 5, 1, 4], labels=["a", "b", " ", " "])


def test_advice_fits_the_kind_of_text():
    for column, advice in ((["Adelie", "Gentoo"], "columns="), (["3,750", "4,100"], "thousands=")):
        with pytest.raises(ppl.DataError, match=advice):
            ppl.GaussianMixture(1).fit(pd.DataFrame({"x": column}))


def test_one_row_can_be_a_series_or_a_dict():
    rows, truth, _ = ppl.datasets.simulate_clusters()
    wanted = truth.predict_proba(rows.iloc[[7]])
    pd.testing.assert_frame_equal(truth.predict_proba(rows.iloc[7]), wanted)
    np.testing.assert_array_equal(truth.predict_proba(rows.iloc[7].to_dict()), wanted)


@pytest.mark.filterwarnings("ignore:.*not be trusted:ppl_models.FitWarning")
def test_responses_follow_their_texts_and_new_texts_are_split_alike(tmp_path):
    y = pd.Series(np.repeat([0.0, 10.0], 20) + np.random.default_rng(0).normal(0, 0.1, 40))
    corpus = ppl.Corpus.from_texts(TEXTS, stop_words=["and"], min_df=3)
    ppl.SupervisedLDA(2).fit(corpus, y=y.sort_values(ascending=False)).save(tmp_path / "fit.nc")
    with pytest.warns(ppl.FitWarning, match="1 of 5 tokens.*'dogs'"):
        predicted = ppl.load(tmp_path / "fit.nc").predict(
            ["Cats nap and dogs", "stocks rose", "and"]
        )
    np.testing.assert_allclose(predicted["y"], [0, 10, 5], atol=0.5)


def test_shuffled_responses_of_numbered_documents_are_ambiguous():
    with pytest.raises(ppl.DataError, match=r"y\.sort_index\(\)"):
        ppl.SupervisedLDA(2).fit(np.eye(3), y=pd.Series([1.0, 2, 3], [2, 0, 1]))
