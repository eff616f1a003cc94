"""``by=`` in every family, and the one file that holds all the keys' fits."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import ppl_models as ppl

pytestmark = pytest.mark.filterwarnings("ignore::ppl_models.FitWarning")

ROWS = ppl.datasets.simulate_clusters(120, 2).data.iloc[:, :2].set_axis(["a", "b"], axis=1)
ROWS = ROWS.assign(site=np.resize(["x", "y"], 120), day=pd.Timestamp("2020-02-29", tz="UTC"))
PLANTED = ppl.datasets.simulate_corpus(40, 10, 2, length=30, n_responses=1, alpha=0.5).data
ABOUT = pd.DataFrame({"site": np.resize(["x", "y"], 40), "year": np.linspace(0, 1, 40)})
MODELS = {
    "hmm": ppl.HMM(2, {"a": "normal"}),
    "gaussian": ppl.GaussianMixture(2, columns=["a", "b"]),
    "regressions": ppl.Mixture(2, {"a": ppl.Emission("normal", loc="b")}),
    "topics": ppl.LDA(2, alpha=0.5),
}
SHORT = {"nuts": {"chains": 2, "draws": 20, "warmup": 20}, "svi": {"draws": 25, "max_iter": 50}}


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize(
    ("name", "method"),
    [
        ("hmm", "em"),
        ("topics", "em"),
        slow("gaussian", "em"),
        slow("regressions", "em"),
        slow("hmm", "map"),
        slow("hmm", "nuts"),
        slow("gaussian", "svi"),
        slow("topics", "svi"),
    ],
)
def test_the_fits_come_back_from_one_file(name, method, tmp_path):
    data, inputs = (PLANTED.corpus, {"covariates": ABOUT}) if name == "topics" else (ROWS, {})
    fits = MODELS[name].fit(data, method, by="site", **inputs, **SHORT.get(method, {}))
    fits.save(tmp_path / "fits.nc")
    back = ppl.load(tmp_path / "fits.nc")
    pd.testing.assert_frame_equal(back.summary(), fits.summary())
    xr.testing.assert_identical(back.params, fits.params)
    assert back["x"].model is back["y"].model
    for key, fit in fits.items():
        assert back[key].score() == fit.score()
        np.testing.assert_equal(back[key].draws, fit.draws)
        np.testing.assert_equal(vars(back[key].report), vars(fit.report))


def test_a_file_keeps_the_keys_and_the_failures_and_notices_damage(tmp_path):
    frame, path = ROWS.assign(a=ROWS["a"].where(ROWS["site"] == "y")), tmp_path / "fits.nc"
    fits = MODELS["hmm"].fit(frame, by=["site", "day"])
    fits.save(path)
    back = ppl.load(path)
    assert (back.by, list(back)) == (["site", "day"], [("y", ROWS["day"][0])])
    assert back.failures == fits.failures != {}
    with pytest.raises(ppl.DataError, match="without program="):
        ppl.load(path, program=print)
    content, value = path.read_bytes(), np.float64(frame["a"][1]).tobytes()
    path.write_bytes(content.replace(value, bytes(8)))
    with pytest.raises(ppl.DataError, match="checksum"):
        ppl.load(path)


@pytest.mark.parametrize(
    "keys",
    [
        {"by": "site", "covariates": ABOUT},
        {"by": ["site"], "covariates": ABOUT},
        {"by": ABOUT["site"].tolist()},
        {"by": ABOUT["site"].to_numpy()},
        {"by": ABOUT["site"]},
    ],
    ids=["name", "names", "list", "array", "series"],
)
def test_topics_by_key_equal_separate_fits(keys):
    model, corpus = MODELS["topics"], PLANTED.corpus
    fits = model.fit(corpus, n_starts=1, **keys)
    alone = model.fit(corpus[1::2], n_starts=1)
    assert len(fits) == 2
    xr.testing.assert_allclose(list(fits.values())[1].params, alone.params)
    shares = fits.apply("transform", corpus, **keys)
    pd.testing.assert_frame_equal(shares.iloc[1::2], alone.transform())


@pytest.mark.slow
def test_each_key_has_its_own_responses_and_covariates():
    model, corpus = ppl.SupervisedLDA(2, prevalence="year"), PLANTED.corpus
    fits = model.fit(corpus, y=PLANTED.y, covariates=ABOUT, by="site", n_starts=1)
    alone = model.fit(corpus[1::2], y=PLANTED.y[1::2], covariates=ABOUT[1::2], n_starts=1)
    xr.testing.assert_allclose(fits["y"].params, alone.params)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"by": "site"}, "there are no covariates"),
        ({"by": "sight", "covariates": ABOUT}, "Unknown column 'sight'"),
        ({"by": np.arange(3)}, "by has 3 rows, but there are 40 documents"),
        ({"by": [None, *"x" * 39]}, "Every row needs a key"),
    ],
)
def test_documents_without_keys_are_refused(keys, message):
    with pytest.raises(ppl.DataError, match=message):
        MODELS["topics"].fit(PLANTED.corpus, **keys)


def test_an_array_of_weights_is_divided_among_the_keys():
    model, weights = ppl.GaussianMixture(1, columns=["a"]), 1 + np.arange(120) % 3
    fit = model.fit(ROWS, by="site", weights=weights)["y"]
    assert fit.values["loc"].item() == pytest.approx(
        np.average(ROWS["a"][1::2], weights=weights[1::2]), abs=0.01
    )
    assert fit.n_observations == weights[1::2].sum()
