"""Dask DataFrames give what their rows give in memory, however they are partitioned."""

import dask
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal, assert_series_equal

import ppl_models as ppl
from ppl_models.execution import hardware, stacks
from ppl_models.execution.parts import Parts
from ppl_models.tables import statistics
from ppl_models.tables.partitions import Partitions
from tests.cluster.frames import assert_same_fit, clusters, cut, panel, triplets

pytestmark = pytest.mark.filterwarnings("ignore:.*cap of:ppl_models.FitWarning")
KEYS = {"sequence": "subject", "order": "trial"}
PLAIN = ppl.HMM(2, {"rt": "normal", "answer": "categorical"}, **KEYS)
START = {
    "initial": [0.5, 0.5],
    "transition": [[0.8, 0.2], [0.3, 0.7]],
    "rt_loc": [5.4, 6.6],
    "rt_scale": [0.4, 0.4],
    "answer_probs": [[0.5, 0.1, 0.4], [0.7, 0.1, 0.2]],
}


def edges(size):
    return st.lists(st.integers(0, size), max_size=4).map(sorted)


@pytest.fixture(scope="module")
def fit():
    return PLAIN.fit(cut(panel(), 100, 100, 333))


@settings(max_examples=8)
@given(edges(480), st.booleans())
def test_any_partitioning_gives_the_same_iterates(cuts, shuffled):
    frame = panel().sample(frac=1, random_state=0) if shuffled else panel()
    options = {"init": START, "max_iter": 4, "tol": 0}
    assert_same_fit(PLAIN.fit(cut(frame, *cuts), **options), PLAIN.fit(frame, **options))


@given(edges(30), st.lists(st.integers(0, 6), min_size=30, max_size=30))
def test_groups_come_together_in_order_and_their_answers_go_back(cuts, keys):
    frame = pd.DataFrame({"key": keys, "x": np.arange(30.0)}, np.arange(30) % 7)
    partitions = Partitions(cut(frame, *cuts), ["key", "x"], ["key"])

    def running(rows):
        return rows.groupby("key")["x"].cumsum()

    assert_series_equal(partitions.per_row(running, running(frame[:0])).compute(), running(frame))


@given(edges(200), st.integers(0, 3), st.booleans())
def test_statistics_of_parts_are_those_of_the_whole(cuts, decimals, weighted):
    rng = np.random.default_rng(decimals)
    values = (1e6 + rng.normal(size=(2, 200))).round(decimals)
    weights = rng.integers(3, size=200) * 1.0 if weighted else np.ones(200)
    values[0, :20] = np.nan
    pieces = zip(np.split(values, cuts, 1), np.split(weights, cuts), strict=True)
    parts = Parts((some, own if weighted else None) for some, own in pieces)
    found, levels = statistics.moments(parts), np.array([0.013, 0.5, 0.911])
    for j, column in enumerate(values):
        whole = np.repeat(column, weights.astype(int))
        whole = whole[~np.isnan(whole)]
        wanted = [len(whole), whole.mean(), whole.var(), whole.min(), whole.max()]
        np.testing.assert_allclose(np.array(found)[:, j], wanted, rtol=1e-8)
        exact = np.quantile(whole, levels, method="inverted_cdf")
        np.testing.assert_array_equal(statistics.quantiles(parts, found, levels)[j], exact)
    levels = statistics.tied_levels(parts, found)[0]
    assert np.diff(levels).min() == pytest.approx(10.0**-decimals, rel=1e-5)


@pytest.mark.slow
@pytest.mark.ci
def test_the_default_search_and_standard_errors_match(fit):
    wanted = PLAIN.fit(panel())
    assert fit.converged
    assert fit.log_likelihood == pytest.approx(wanted.log_likelihood, abs=1e-3)
    assert_frame_equal(fit.summary(), wanted.summary(), atol=1e-4)
    assert fit.icl == pytest.approx(wanted.icl, abs=0.01)


@pytest.mark.parametrize(
    "model",
    [
        ppl.HMM(2, {"rt": "normal"}, initial="site", transition="bs(reward, df=4) + site", **KEYS),
        pytest.param(
            ppl.HMM(
                2,
                {"rt": ppl.Emission("gamma", rate="lag(rt)")},
                transition="reward",
                initial="stationary",
                **KEYS,
            ),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_formulas_are_learnt_and_fitted_over_all_partitions(model):
    frame = panel()
    start = model.fit(frame, n_starts=1, max_iter=1, tol=0)
    options = {"init": start, "max_iter": 5, "tol": 0}
    assert_same_fit(model.fit(cut(frame, 100, 100, 440), **options), model.fit(frame, **options))


def test_per_row_results_are_lazy_and_keep_the_frames_order(fit):
    frame = panel().sample(frac=1, random_state=1).rename(index=lambda i: f"row {i % 50}")
    data = cut(frame, 0, 170, 300)

    def refuse(*args, **kwargs):
        raise AssertionError("something was computed")

    with dask.config.set(scheduler=refuse):
        states, chances = fit.decode(data), fit.state_probabilities(data, "filtered")
        scores, own = fit.score_sequences(data), fit.decode()
    assert_series_equal(states.compute(), fit.decode(frame))
    assert_frame_equal(chances.compute(), fit.state_probabilities(frame, "filtered"))
    assert_series_equal(scores.compute().sort_index(), fit.score_sequences(frame))
    assert_series_equal(own.compute(), fit.decode(panel()))
    assert fit.score(data) == pytest.approx(fit.score(frame), rel=1e-12)


def test_a_saved_fit_keeps_its_results_but_not_its_rows(fit, tmp_path):
    fit.save(tmp_path / "fit.nc")
    loaded = ppl.load(tmp_path / "fit.nc")
    assert repr(loaded) == repr(fit)
    assert_series_equal(loaded.decode(panel()), fit.decode(panel()))
    assert_series_equal(loaded.summary()["estimate"], fit.summary()["estimate"])
    assert ppl.compare({"saved": loaded, "kept": fit})["bic"].tolist() == [fit.bic] * 2
    assert loaded.diagnose().codes == ["unchecked"]
    with pytest.raises(ppl.DataError, match="does not hold the training data"):
        loaded.decode()


@pytest.mark.slow
@pytest.mark.ci
def test_a_mixture_with_weights_labels_and_gaps():
    frame, model = clusters(), ppl.GaussianMixture(3)
    roles, data = {"weights": "times", "labels": "kind"}, cut(clusters(), 150, 150, 390)
    start = model.fit(frame, n_starts=1, max_iter=1, tol=0, **roles)
    options = {"init": start, "max_iter": 6, "tol": 0, **roles}
    ours, wanted = model.fit(data, **options), model.fit(frame, **options)
    assert_same_fit(ours, wanted)
    assert_series_equal(ours.predict().compute(), wanted.predict())
    assert_frame_equal(ours.impute(data).compute(), wanted.impute(frame))
    best = model.fit(frame, **roles).log_likelihood
    assert model.fit(data, **roles).log_likelihood == pytest.approx(best, abs=1e-3)


@pytest.mark.slow
@pytest.mark.ci
def test_stacked_parts_give_the_same_steps_and_standard_errors(monkeypatch):
    frame, model = ppl.datasets.simulate_clusters(18_000).data, ppl.GaussianMixture(3, "spherical")
    options = {"init": model.fit(frame, n_starts=1, max_iter=5, tol=0), "max_iter": 3, "tol": 0}
    wanted = model.fit(frame, **options)
    monkeypatch.setattr(hardware, "sizes", lambda: hardware.CPU._replace(part_entries=1024))
    ours = model.fit(cut(frame), **options)
    assert ours.problem.prepared.map(stacks.height_of) == [4, 1]
    assert_same_fit(ours, wanted)
    assert_frame_equal(ours.summary(), wanted.summary(), atol=1e-6)


@pytest.mark.slow
@pytest.mark.ci
def test_a_supervised_topic_model_on_shuffled_triplets(tmp_path):
    (frame, y), model = triplets(), ppl.SupervisedLDA(3)
    corpus, data = (
        ppl.Corpus.from_triplets(frame),
        cut(frame.sample(frac=1, random_state=0), 500, 500),
    )
    options = {"y": y, "n_starts": 1, "max_iter": 24, "tol": 0}
    ours, wanted = model.fit(data, **options), model.fit(corpus, **options)
    assert_same_fit(ours, wanted)
    assert_frame_equal(ours.top_words(5, "frex"), wanted.top_words(5, "frex"))
    assert_frame_equal(
        ours.transform(data).compute().sort_index(), wanted.transform(), check_index_type=False
    )
    intervals = wanted.predict(data, 0.9).compute().sort_index()
    assert_frame_equal(intervals, wanted.predict(corpus, 0.9), check_index_type=False)
    assert ours.perplexity(data) == pytest.approx(wanted.perplexity(corpus), rel=1e-9)
    ours.save(tmp_path / "fit.nc")
    assert repr(ppl.load(tmp_path / "fit.nc")) == repr(ours)


@pytest.mark.slow
@pytest.mark.ci
def test_keys_are_fitted_where_they_are_and_a_bad_one_is_named():
    frame = panel().assign(site=lambda rows: rows["site"].mask(rows["subject"] == 0, "bad"))
    frame.loc[3, "trial"], model = 2, ppl.HMM(2, {"rt": "normal"}, **KEYS)
    with pytest.warns(ppl.FitWarning, match="Could not fit 'bad'"):
        ours, wanted = (
            model.fit(data, by="site", n_starts=2) for data in (cut(frame, 90, 90, 300), frame)
        )
    assert_frame_equal(ours.summary(), wanted.summary(), atol=1e-8)
    good = frame[frame["site"] != "bad"]
    assert_series_equal(
        ours.apply("decode", cut(good, 200)).compute(), wanted.apply("decode", good)
    )
    assert_series_equal(ours["c"].decode().compute(), wanted["c"].decode())


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("model_column", [None, "site"])
def test_the_port_gives_the_same_tables(model_column):
    frame = panel().assign(skip=lambda rows: rows["trial"] == 9)
    ours, wanted = (
        ppl.ports.hmm_unsupervised(
            data, "subject", "answer", 2, model_column, "trial", skip_column="skip", seed=3
        )
        for data in (cut(frame, 55, 55, 460), frame)
    )
    for name in ("Pi", "A", "B", "summary"):
        assert_frame_equal(getattr(ours, name), getattr(wanted, name), atol=1e-8, rtol=0)


def test_what_cannot_run_on_dask_says_what_to_use(fit):
    data, pooled = (
        cut(panel(), 100),
        ppl.HMM(2, {"rt": "normal"}, transition="(1 | subject)", **KEYS),
    )
    for call, message in (
        (lambda: PLAIN.fit(data, "nuts"), "Use method='em'"),
        (lambda: pooled.fit(data), "by='subject'"),
        (lambda: PLAIN.fit(data.rename(columns={"rt": "RT"})), "Did you mean 'RT'"),
        (lambda: PLAIN.fit(data[data["trial"] < 0]), "no rows"),
        (lambda: ppl.GaussianMixture(2).fit(data, weights=np.ones(480)), "must name one of its"),
        (lambda: fit.forecast(data), "fit in memory"),
        (fit.loo, "held-out rows"),
    ):
        with pytest.raises(ppl.DataError, match=message):
            call()


def test_categories_that_differ_between_partitions_change_nothing(fit):
    frame = panel().assign(subject=lambda rows: "s" + rows["subject"].astype(str))
    data = cut(frame, 130, 400).astype({"subject": "category", "answer": "category"})
    scores = fit.score_sequences(data).reset_index().compute().set_index("subject")
    np.testing.assert_allclose(scores["log_likelihood"].sort_index(), fit.score_sequences(frame))
    ours, wanted = (PLAIN.fit(rows, by="site", n_starts=1) for rows in (data, data.compute()))
    np.testing.assert_allclose(ours.summary()["bic"], wanted.summary()["bic"], rtol=1e-9)


def test_responses_follow_documents_with_categorical_names():
    (frame, y), model = triplets(), ppl.SupervisedLDA(3)
    frame["d"] = pd.Categorical.from_codes(frame["d"], [f"d{i}" for i in range(80)])
    options = {"y": y.to_numpy(), "n_starts": 1, "max_iter": 4, "tol": 0}
    assert_same_fit(model.fit(cut(frame, 500), **options), model.fit(frame, **options))


def test_keys_with_different_labels_keep_every_column():
    frame = clusters().dropna(subset="x2").assign(group=lambda rows: rows.index % 2)
    frame["kind"] = frame["kind"].mask((frame["group"] == 1) & (frame["kind"] == "left"), "port")
    fits = ppl.GaussianMixture(3, columns=["x1", "x2"]).fit(
        frame, by="group", labels="kind", n_starts=1
    )
    wanted = fits.apply("predict_proba", frame)
    assert wanted.shape[1] == 4
    assert_frame_equal(fits.apply("predict_proba", cut(frame, 200)).compute(), wanted)
