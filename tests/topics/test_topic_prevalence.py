"""Covariates on topic prevalence."""

import functools

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

import ppl_models as ppl
from tests.topics.helpers import CORPUS, PLANTED, assert_same, fit_briefly, gadarian, matching

slow, ci = pytest.mark.slow, pytest.mark.ci
RNG = np.random.default_rng(1)
TOPICS = PLANTED.truth.values["topics"]
FRAME = pd.DataFrame({"year": RNG.uniform(1990, 2020, 200), "party": RNG.choice(["a", "b"], 200)})
MODEL = ppl.LDA(3, prevalence="party + year")
COEF = np.array([[-101.25, 1, 0.05], [-1, 0, 0], [59.15, -0.5, -0.03]])
NAMES = [f"d{i}" for i in range(200)]


@functools.cache
def truth():
    return MODEL.with_params(CORPUS, covariates=FRAME, topics=TOPICS, prevalence_coef=COEF)


def true_shares(frame):
    return softmax(
        np.column_stack([np.ones(len(frame)), frame["party"] == "b", frame["year"]]) @ COEF.T, 1
    )


def test_expected_shares_and_effects_by_hand():
    found = truth().prevalence(FRAME[5:9])
    assert found.dims == ("row", "topic")
    assert found["row"].values.tolist() == [5, 6, 7, 8]
    np.testing.assert_allclose(found, true_shares(FRAME[5:9]), rtol=1e-9)
    wanted = true_shares(FRAME.assign(party="b")) - true_shares(FRAME.assign(party="a"))
    effects = truth().prevalence_effects()
    assert effects["covariate"].tolist() == ["party"] * 3 + ["year"] * 3
    np.testing.assert_allclose(effects["estimate"][:3], wanted.mean(0), rtol=1e-9)
    plain = ppl.LDA(2, [1, 3]).with_params(topics=np.eye(2))
    assert plain.prevalence().values.tolist() == [[0.25, 0.75]]


def test_an_empty_document_gets_its_own_prior_or_else_the_average_one():
    empty = np.zeros((2, 30), int)
    found = truth().transform(empty, covariates=FRAME[:2])
    np.testing.assert_allclose(found, true_shares(FRAME[:2]), rtol=1e-9)
    np.testing.assert_allclose(
        truth().transform(empty).loc[0], true_shares(FRAME).mean(0), atol=0.05
    )


def test_covariates_are_matched_by_label_and_follow_their_documents():
    corpus, frame = ppl.Corpus(CORPUS.counts, CORPUS.words, NAMES), FRAME.set_axis(NAMES)
    wanted = MODEL.bind(CORPUS, covariates=FRAME).terms
    np.testing.assert_array_equal(MODEL.bind(corpus, covariates=frame[::-1]).terms, wanted)
    np.testing.assert_array_equal(
        MODEL.bind(CORPUS, covariates=FRAME.to_dict("list")).terms, wanted
    )
    joined = ppl.Corpus(CORPUS.counts, CORPUS.words, NAMES, covariates=frame[::-1])
    for part, given in ((joined[[7, 3]], None), (corpus[[7, 3]], frame)):
        np.testing.assert_array_equal(truth().bound.on(part, given).terms, wanted[[7, 3]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MODEL.fit(CORPUS), "pass covariates="),
        (lambda: ppl.LDA(3).fit(CORPUS, covariates=FRAME), "reads no covariates"),
        (lambda: MODEL.fit(CORPUS, covariates=FRAME[:-1]), "199 rows"),
        (lambda: MODEL.fit(CORPUS, covariates=FRAME[::-1]), "in another order"),
        (lambda: MODEL.fit(CORPUS, covariates=FRAME.rename(columns=str.title)), "mean 'Party'"),
        (lambda: MODEL.fit(CORPUS, covariates=FRAME.mask(FRAME == "b")), "'party' is missing"),
        (lambda: truth().prevalence({"party": "c", "year": 2000}), "has not seen"),
        (lambda: truth().prevalence_effects("years"), "Did you mean 'year'"),
        (lambda: PLANTED.truth.prevalence_effects(), "no covariates"),
        (lambda: ppl.LDA(3, 0.1, prevalence="year"), "leave alpha out"),
        (lambda: ppl.LDA(3, prevalence="(1 | party)"), "no random effects"),
    ],
)
def test_refusals_name_the_cause(call, message):
    with pytest.raises(ppl.DataError, match=message):
        call()


@slow
@ci
@pytest.mark.filterwarnings("ignore:Ignored")
def test_the_fit_ignores_units_and_predicts_better_than_without_covariates():
    corpus, new = (truth().simulate(np.full(200, 12), covariates=FRAME, seed=i) for i in (1, 2))
    fit = MODEL.fit(corpus)
    moved = MODEL.fit(corpus, covariates=FRAME.assign(year=1000 * FRAME["year"] + 1e9))
    np.testing.assert_allclose(moved.prevalence(), fit.prevalence(), atol=1e-5)
    order = matching(TOPICS, fit.values["topics"])
    assert np.abs(fit.prevalence().values[:, order] - true_shares(FRAME)).mean() < 0.05
    assert fit.perplexity(new) < fit.perplexity(new.counts)
    assert len(fit.plot_prevalence("year")) == len(fit.plot_prevalence("party")) == 3
    assert len(fit.plot_effects()) == 2


@slow
@ci
def test_dask_gives_the_fit_in_memory():
    import dask.dataframe as dd

    corpus, y = truth().simulate(seed=1), FRAME["party"].rename("side")
    cells, model = corpus.counts.tocoo(), ppl.SupervisedLDA(3, prevalence="year")
    frame = pd.DataFrame({"d": cells.row, "v": cells.col, "c": cells.data})
    options = {"y": y, "covariates": FRAME, "n_starts": 1}
    ours = model.fit(lazy := dd.from_pandas(frame, 3), **options)
    assert_same(model.fit(frame, **options), ours, 1e-4)
    wanted = ours.transform(corpus.counts, covariates=FRAME)
    np.testing.assert_allclose(
        ours.transform(lazy, covariates=FRAME).compute().sort_index(), wanted
    )
    np.testing.assert_allclose(ours.transform().compute().sort_index(), wanted)


@slow
@ci
@pytest.mark.parametrize("method", ["em", "map", "svi", "nuts"])
def test_a_smooth_follows_a_wave_and_shrinks_to_nothing_without_one(method):
    frame = pd.DataFrame({"x": np.linspace(0, 6, 250), "z": RNG.normal(size=250)})
    coef = [[-1, 1.2], [-1, 0], [-1, -0.6]]
    known = ppl.LDA(3, prevalence="wave").with_params(topics=TOPICS, prevalence_coef=coef)
    wave = {"wave": np.sin(1.5 * frame["x"])}
    counts = known.simulate(np.full(250, 40), covariates=wave, seed=1).counts
    fit = fit_briefly(ppl.LDA(3, prevalence="s(x) + s(z)"), counts, method, covariates=frame)
    order, wanted = matching(TOPICS, fit.values["topics"]), known.prevalence(wave).values
    found = fit.prevalence(frame.assign(z=0.0), 0.9).isel(topic=order)
    inside = ((found["lower"] < wanted) & (wanted < found["upper"])).mean().item()
    error = np.abs(found["estimate"] - wanted).mean().item()
    flat = fit.prevalence(frame.assign(x=3.0)).std("row").mean().item()
    assert error < 0.05 < wanted.std(0).mean() / 2
    assert inside > 0.7
    assert flat < 0.035


@slow
@ci
def test_the_treatment_shifts_prevalence_and_a_shuffled_one_does_not(shared):
    frame, corpus = gadarian(shared.path)

    def effects(treatment):
        fit = ppl.LDA(3, prevalence="treatment").fit(corpus, covariates={"treatment": treatment})
        table = fit.prevalence_effects(prob=0.9)
        return table.assign(found=table["lower"] * table["upper"] > 0)

    real = effects(frame["treatment"].to_numpy())
    shuffled = pd.concat(
        effects(np.random.default_rng(i).permutation(frame["treatment"])) for i in range(8)
    )
    print(real, f"\nshuffled: {shuffled['found'].sum()} of {len(shuffled)} effects found")
    assert real["lower"].max() > 0.1
    assert shuffled["found"].mean() <= 0.2
    assert shuffled["estimate"].abs().max() < real["estimate"].max() / 2
