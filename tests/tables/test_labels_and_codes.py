"""Labels that nearly match, and numbers that are not measurements."""

import io
import unicodedata

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import ppl_models as ppl

RNG = np.random.default_rng(0)
PANEL = pd.DataFrame(
    {"id": np.arange(120) // 10, "t": np.arange(120) % 10, "y": RNG.normal(size=120)}
)
ROWS = pd.DataFrame(RNG.normal(size=(120, 2)), columns=["a", "b"])
COUNTS = pd.DataFrame(RNG.poisson(2, (120, 4)), columns=list("pqrs"))
MODEL = ppl.HMM(2, {"y": "normal"}, sequence="id", order="t")
KNOWN = MODEL.with_params(
    initial=[0.9, 0.1], transition=[[0.9, 0.1], [0.2, 0.8]], y_loc=[-1, 1], y_scale=1
)
COMPOSED, DECOMPOSED = (unicodedata.normalize(form, "café") for form in ("NFC", "NFD"))
DAYS = pd.Timestamp("2020-01-01") + pd.to_timedelta(PANEL["id"], "D")
# Two spellings of each sequence's id, as two files might have them.
SPELLINGS = {
    "numbers and text": (PANEL["id"], PANEL["id"].astype(str)),
    "whole and real": (PANEL["id"], PANEL["id"].astype(float)),
    "Unicode": (COMPOSED + PANEL["id"].astype(str), DECOMPOSED + PANEL["id"].astype(str)),
    "units of time": (DAYS.dt.as_unit("ms"), DAYS.dt.as_unit("us")),
    "dates and times": (DAYS.dt.date, DAYS),
    "dates and text": (DAYS, DAYS.dt.strftime("%Y-%m-%d")),
    "time zones": (DAYS.dt.tz_localize("UTC"), DAYS.dt.tz_localize("UTC").dt.tz_convert("Japan")),
}


def halves(kind):
    return [
        PANEL.assign(id=ids).iloc[rows]
        for ids, rows in zip(SPELLINGS[kind], np.s_[:55, 55:], strict=True)
    ]


@pytest.mark.parametrize("kind", SPELLINGS)
def test_equal_text_is_one_sequence(kind):
    scores = KNOWN.score_sequences(pd.concat(halves(kind)))
    np.testing.assert_allclose(np.sort(scores), np.sort(KNOWN.score_sequences(PANEL)))


@pytest.mark.parametrize("kind", SPELLINGS)
def test_keys_are_compared_by_value_across_partitions(kind):
    parts = halves(kind)
    frame = dd.from_map(lambda i: parts[i], [0, 1], meta=parts[0].iloc[:0], enforce_metadata=False)
    assert KNOWN.score(frame) == pytest.approx(KNOWN.score(PANEL), rel=1e-12)


def test_parquet_files_with_two_units_of_time(tmp_path):
    for i, part in enumerate(halves("units of time")):
        part.to_parquet(tmp_path / f"{i}.parquet")
    frame = dd.read_parquet(tmp_path)
    assert KNOWN.score(frame) == pytest.approx(KNOWN.score(PANEL), rel=1e-12)
    assert len(KNOWN.score_sequences(frame).compute()) == 12


def test_equal_text_is_one_symbol_level_class_and_word():
    mixed = pd.Series([1, "1", 2, "2", COMPOSED, DECOMPOSED] * 2)
    wanted = (1, 2, COMPOSED)
    bound = ppl.HMM(2, {"y": "categorical"}, transition="C(x)").bind({"y": mixed, "x": mixed})
    assert bound.encoding.profiles[0].symbols == bound.encoding.designs["transition"].levels["x"]
    assert bound.encoding.profiles[0].symbols == wanted
    np.testing.assert_array_equal(bound.rows.y[0], [0, 0, 1, 1, 2, 2] * 2)
    assert ppl.GaussianMixture(3).bind(ROWS[:12], labels=mixed).encoding.components == wanted
    corpus = ppl.Corpus.from_tokens([mixed.tolist()])
    assert dict(zip(corpus.words, corpus.frequencies, strict=True)) == dict.fromkeys(wanted, 4)
    counts = pd.DataFrame([[1, 2, 4]], columns=[COMPOSED, "tea", DECOMPOSED])
    assert ppl.LDA(2).bind(counts).corpus.frequencies.tolist() == [5, 2]
    triplets = ppl.Corpus.from_triplets([0, "0", "1"], ["a", "b", "a"], [1, 2, 3])
    assert triplets.counts.toarray().tolist() == [[1, 2], [3, 0]]


def test_new_data_is_matched_by_text():
    known = ppl.HMM(1, "categorical").with_params(
        y_probs=pd.DataFrame([[0.2, 0.8]], columns=[1, COMPOSED])
    )
    assert known.score(["1", DECOMPOSED]) == pytest.approx(np.log(0.16))
    topics = pd.DataFrame([[0.2, 0.8]], columns=["tea", COMPOSED])
    known = ppl.LDA(1).with_params(topics=topics)
    assert known.perplexity(ppl.Corpus([[4]], [DECOMPOSED])) == pytest.approx(1.25)


@pytest.mark.parametrize(
    ("pair", "how"),
    [(("Yes", "yes"), "case"), (("7", "007"), "spelling"), ((7, "7.0"), "spelling")],
)
def test_a_near_match_is_refused_unless_it_is_declared(pair, how):
    column = pd.Series(pair * 6)
    calls = [
        lambda labels: ppl.HMM(2, "categorical").bind(labels),
        lambda labels: ppl.HMM(2, "normal", sequence="id").bind(
            {"y": ROWS["a"][:12], "id": labels}
        ),
        lambda labels: ppl.GaussianMixture(2).bind(ROWS[:12], labels=labels),
        lambda labels: ppl.GaussianMixture(1).bind_each(ROWS[:12].assign(key=labels), "key"),
    ]
    for call in calls:
        with pytest.raises(ppl.DataError, match=f"repeats a label in another {how}"):
            call(column)
        call(column.astype("category"))


def test_single_letters_keep_their_case():
    assert ppl.HMM(2, "categorical").bind(list("aAaA")).encoding.profiles[0].symbols == ("A", "a")


@pytest.mark.parametrize("code", [-999, 9999, -99.9, 1e20])
def test_a_code_for_missing_is_named_in_every_family(code):
    spoilt = np.where(np.arange(120) % 20 == 3, code, ROWS["b"]).astype(np.float32)
    calls = [
        lambda: ppl.GaussianMixture(2).fit(ROWS.assign(b=spoilt)),
        lambda: ppl.GaussianMixture(2).fit(dd.from_pandas(ROWS.assign(b=spoilt), 2)),
        lambda: ppl.HMM(2, {"b": "normal"}).fit(ROWS.assign(b=spoilt)),
        lambda: ppl.HMM(2, {"a": "normal"}, transition="b").fit(ROWS.assign(b=spoilt)),
        lambda: ppl.SupervisedLDA(2).fit(COUNTS, y=ROWS.assign(b=spoilt)),
    ]
    for call in calls:
        with pytest.raises(ppl.DataError, match=f"Column 'b' has {code:g} in".replace("+", ".")):
            call()
    with pytest.warns(ppl.FitWarning, match="Column 'y' has"):
        KNOWN.score(PANEL.assign(y=spoilt))


def test_a_code_that_is_the_only_negative_value_or_occurs_once():
    incomes = np.append(RNG.lognormal(10, 1, 50), [-999, -999])
    with pytest.raises(ppl.DataError, match="-999 in 2 of 52 rows"):
        ppl.GaussianMixture(2).bind(incomes)
    with pytest.warns(ppl.FitWarning, match="-999 in 1 of 51 rows"):
        ppl.GaussianMixture(2).bind(incomes[:-1])


def test_real_values_are_not_taken_for_codes():
    ages, outlier = np.append(RNG.integers(18, 90, 50), [99, 99]), np.append(ROWS["a"], 9999)
    for values in (ages, outlier, np.append(RNG.normal(0, 300, 50), [-999, -999])):
        assert ppl.GaussianMixture(2).bind(values).n_observations == len(values)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("index", np.arange(120) * 3),
        ("level_0", np.arange(120)),
        ("patient_id", RNG.permutation(120) + 1000),
        ("n", RNG.permutation(120) + 1),
    ],
)
def test_row_numbers_are_named_in_every_family(name, values):
    calls = [
        lambda: ppl.GaussianMixture(2).fit(ROWS.assign(**{name: values})),
        lambda: ppl.LDA(2).fit(COUNTS.assign(**{name: values})),
        lambda: ppl.SupervisedLDA(2).fit(COUNTS, y=ROWS.assign(**{name: values})),
    ]
    for call in calls:
        with pytest.raises(
            ppl.DataError, match=rf"'{name}' looks like row numbers or ids \({values[0]}"
        ):
            call()
    named = ppl.GaussianMixture(2, columns=["a", name]).bind(ROWS.assign(**{name: values}))
    assert named.encoding.columns == ("a", name)


def test_a_measurement_or_a_word_may_be_called_index():
    assert (
        "index" in ppl.GaussianMixture(2).bind(ROWS.rename(columns={"b": "index"})).encoding.columns
    )
    assert "index" in ppl.LDA(2).bind(COUNTS.rename(columns={"p": "index"})).words


@pytest.mark.parametrize("title", ["Results of 2020,,\n", "Results of 2020\n"])
def test_a_title_row_is_named(title):
    frame = pd.read_csv(io.StringIO(title + PANEL.to_csv(index=False)))
    for model in (MODEL, ppl.GaussianMixture(2), ppl.LDA(2)):
        with pytest.raises(ppl.DataError, match="Skip the title with skiprows="):
            model.fit(frame)


def test_the_wrong_separator_is_named():
    frame = pd.read_csv(io.StringIO(PANEL.to_csv(index=False, sep=";")))
    for model in (MODEL, ppl.GaussianMixture(2), ppl.LDA(2)):
        with pytest.raises(ppl.DataError, match="sep=';'"):
            model.fit(frame)


def test_advice_on_a_text_column_suits_the_family():
    frame = ROWS.assign(y="site 1")
    with pytest.raises(ppl.DataError, match=r"in columns=, or pass classes as labels=\.$"):
        ppl.GaussianMixture(2).fit(frame)
    with pytest.raises(ppl.DataError, match="give it a 'categorical' emission"):
        ppl.HMM(2, "normal").fit(frame)
    with pytest.raises(ppl.DataError, match=r"Corpus\.from_texts"):
        ppl.LDA(2).fit(COUNTS.assign(y="site 1"))


def test_a_lag_longer_than_the_sequences_is_named():
    model = ppl.HMM(2, {"y": ppl.Emission("normal", loc="lag(y, 60)")}, sequence="id")
    with pytest.raises(ppl.DataError, match=r"lag\(y, 60\): the longest sequence has 10 rows"):
        model.fit(PANEL)
