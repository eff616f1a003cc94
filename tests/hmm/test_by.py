"""One model per key, and the port that trains them by plain Baum-Welch."""

import pickle
import warnings

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from hmmlearn.hmm import CategoricalHMM

import ppl_models as ppl

PANEL = ppl.datasets.simulate_panel(12, 40).data.assign(
    site=lambda frame: frame["subject"].map(lambda i: "abc"[i % 3])
)
PANEL = (
    PANEL.assign(subject=PANEL["subject"] // 3).drop(range(30, 40)).sample(frac=1, random_state=0)
)
PANEL.loc[[0, 1], "answer"] = "late"
START = (
    "0.6 0.4",
    "0.7 0.3; 0.2 0.8",
    "right:0.5 wrong:0.4 late:0.1; late:0.1 right:0.8 wrong:0.1",
)


def model(**options):
    return ppl.HMM(
        2, {"rt": "normal", "answer": "categorical"}, sequence="subject", order="trial", **options
    )


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("em", {}),
        pytest.param("em", {"transition": "reward"}, marks=pytest.mark.slow),
        pytest.param("map", {}, marks=pytest.mark.slow),
    ],
)
def test_by_equals_separate_fits(method, options):
    fits = model(**options).fit(PANEL, method, by="site")
    assert list(fits) == ["a", "b", "c"]
    for key, rows in PANEL.groupby("site"):
        alone = model(**options).fit(rows, method)
        assert fits[key].params["answer_symbol"].equals(alone.params["answer_symbol"])
        for name, value in alone.values.items():
            np.testing.assert_allclose(fits[key].values[name], value, atol=1e-5)
        assert fits.summary().loc[key, "log_likelihood"] == pytest.approx(
            alone.log_likelihood, abs=1e-4
        )
        pd.testing.assert_series_equal(
            fits.apply("decode", PANEL)[PANEL["site"] == key], alone.decode()
        )
    assert fits.params["rt_loc"].shape == (3, 2)


def test_each_key_stops_on_its_own():
    noisy = PANEL.assign(
        rt=PANEL["rt"]
        + (PANEL["site"] == "b") * np.random.default_rng(0).normal(0, 0.7, len(PANEL))
    )
    fits = model().fit(noisy, by="site", n_starts=1)
    assert fits["b"].n_iter > fits["a"].n_iter
    assert fits["a"].n_iter == model().fit(noisy.query("site == 'a'"), n_starts=1).n_iter


@pytest.mark.parametrize("spoilt", [{"rt": np.inf}, {"rt": np.nan, "answer": None}])
def test_a_bad_key_is_named_and_loses_no_other(spoilt):
    frame = pd.concat([PANEL.query("site != 'b'"), PANEL.query("site == 'b'").assign(**spoilt)])
    with pytest.warns(ppl.FitWarning, match="Could not fit 'b'"):
        fits = model().fit(frame, by="site")
    assert (list(fits), list(fits.failures)) == (["a", "c"], ["b"])
    assert fits.summary()["error"].notna().tolist() == [False, True, False]
    with pytest.raises(KeyError, match="could not be fitted"):
        fits["b"]


def many_keys():
    """Ragged keys of two sequences, with all that makes one key's reading differ from another's."""
    rng, frames = np.random.default_rng(0), []
    for key in range(42):
        size = rng.integers(40, 120)
        state = np.cumsum(rng.random(size) < 0.15) % 2
        rt = (1 + key / 20) * (3 * state + rng.normal(size=size))
        rt = np.where(rng.random(size) < 0.05, np.nan, rt.round() if key % 5 == 0 else rt)
        answer = np.where(rng.random(size) < 0.2 + 0.6 * state, "right", ["late", "wrong"][key % 2])
        subject, trial = np.divmod(np.arange(size), 35 + size // 3)
        cells = {"site": key, "subject": subject, "trial": trial, "rt": rt, "answer": answer}
        frames.append(pd.DataFrame(cells))
    frames[1].loc[[3, 4], "rt"] = -999
    frames[2].loc[3, "rt"] = -999
    frames[3].loc[3, "rt"] = np.inf
    frames[4][["rt", "answer"]] = np.nan
    frames[6]["rt"] = np.where(frames[6].index < 30, 0.0, frames[6]["rt"] + 8)
    return pd.concat(frames, ignore_index=True).sample(frac=1, random_state=0)


MANY = many_keys()
GIVEN = {
    "initial": [0.5, 0.5],
    "transition": [[0.8, 0.2], [0.3, 0.7]],
    "rt_loc": [0.0, 5.0],
    "rt_scale": [1.0, 2.0],
    "answer_probs": [[0.6, 0.4], [0.4, 0.6]],
}


def assert_each_is_as_alone(model, frame, keys, **options):
    with warnings.catch_warnings(record=True) as together:
        warnings.simplefilter("always")
        fits = model.fit(frame, by="site", **options)
    verdicts = {key: fit.trustworthy for key, fit in fits._fits.items()}
    for key in keys:
        init = options.get("init", {}).get(key, options.get("init"))
        with warnings.catch_warnings(record=True) as apart:
            warnings.simplefilter("always")
            try:
                alone = model.fit(frame[frame["site"] == key], **options | {"init": init})
            except ppl.DataError as error:
                assert fits.failures[key] == str(error)
                continue
        of_data = {str(each.message) for each in apart if "trusted" not in str(each.message)}
        assert of_data <= {str(each.message) for each in together}
        assert verdicts[key] == fits[key].trustworthy == alone.trustworthy
        assert fits[key].bound.fingerprint == alone.bound.fingerprint
        assert fits[key].report.options == alone.report.options
        assert fits[key].bic == pytest.approx(alone.bic, abs=1e-3)
        assert fits[key].history[-1] == pytest.approx(alone.history[-1], abs=1e-6)
        if options.get("tol") == 0:
            np.testing.assert_allclose(fits[key].history, alone.history, rtol=1e-9)
        for name, value in alone.values.items():
            np.testing.assert_allclose(fits[key].values[name], value, atol=1e-3)
        assert fits[key].decode().equals(alone.decode())
    return fits


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize(
    "options",
    [{"init": GIVEN}, {"init": GIVEN, "tol": 0, "max_iter": 40}, {"n_starts": 3}],
    ids=["given", "capped", "raced"],
)
def test_many_keys_are_each_fitted_as_alone(options):
    fits = assert_each_is_as_alone(model(), MANY, [*range(8), 41], **options)
    assert list(fits.failures) == [1, 3, 4]


@pytest.mark.filterwarnings("ignore::ppl_models.FitWarning")
def test_a_key_s_fit_is_made_when_it_is_asked_for(monkeypatch):
    made, fit_of = [], ppl.HMM.fit_of
    monkeypatch.setattr(ppl.HMM, "fit_of", lambda *args: made.append(1) or fit_of(*args))
    fits = model().fit(MANY.query("6 < site < 40"), by="site", init=GIVEN, max_iter=50)
    assert (len(fits), 8 in fits, len(made)) == (33, True, 0)
    assert fits[8] is fits[8]
    assert len(made) == 1
    assert pickle.loads(pickle.dumps(fits)).params.equals(fits.params)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"priors": "flat"}, {"init": GIVEN}),
        (
            {"fixed": {"transition": [[np.nan, np.nan], [0, 1]], "rt_loc": [0, np.nan]}},
            {"init": {key: GIVEN | {"rt_loc": [0, 3 + key / 9]} for key in range(42)}},
        ),
        ({"priors": {"rt_scale": dist.HalfNormal(2.0)}, "order_by": "rt_scale"}, {"init": GIVEN}),
        ({"initial": "stationary"}, {"init": {"rt_loc": [0, 5]}}),
        ({"transition": "trial"}, {"n_starts": 2}),
        ({}, {}),
    ],
    ids=["flat", "fixed", "own_prior", "stationary", "formula", "default"],
)
def test_many_keys_under_other_settings(settings, options):
    fits = assert_each_is_as_alone(model(**settings), MANY, [0, 5, 6, 7, 41], **options)
    if settings.get("priors") == "flat":
        assert "collapsed" in fits[6].diagnose().codes


@pytest.mark.slow
@pytest.mark.parametrize(
    "emissions",
    [
        {"count": "poisson"},
        {"rt": ppl.Emission("normal", ar=1)},
        {("rt", "other"): "multivariate_normal"},
    ],
    ids=["poisson", "autoregression", "multivariate"],
)
def test_many_keys_with_other_emissions(emissions):
    frame = MANY.query("site > 20").dropna().assign(count=lambda rows: rows["rt"].abs().round())
    frame["other"] = frame["rt"] + np.random.default_rng(0).normal(size=len(frame))
    other = ppl.HMM(2, emissions, sequence="subject", order="trial", gaps="ignore")
    assert_each_is_as_alone(other, frame, [21, 41], n_starts=2)


def port(frame=PANEL, **options):
    return ppl.ports.hmm_unsupervised(
        frame,
        "subject",
        "answer",
        2,
        **({"model_column": "site", "order_column": "trial"} | options),
    )


def test_ten_port_iterations_equal_hmmlearn():
    result = port(
        init_methods="input", init_params=START, output_tables=["first", "moves", "emits"]
    )
    assert [list(table) for table in result.values()] == [
        ["site", "state", "probability"],
        ["site", "from_state", "to_state", "probability"],
        ["site", "state", "observed", "probability"],
    ]
    assert result.moves is result["moves"] is result.A
    for key, rows in PANEL.sort_values(["subject", "trial"]).groupby("site"):
        peer = CategoricalHMM(2, n_features=3, n_iter=10, tol=-np.inf, init_params="")
        peer.startprob_, peer.transmat_, peer.emissionprob_ = (
            [0.6, 0.4],
            [[0.7, 0.3], [0.2, 0.8]],
            [[0.1, 0.5, 0.4], [0.1, 0.8, 0.1]],
        )
        sequences = (
            rows["answer"].map({"late": 0, "right": 1, "wrong": 2}).to_numpy()[:, None],
            rows.groupby("subject").size().to_numpy(),
        )
        peer.fit(*sequences)
        for table, theirs in zip(
            result.values(), (peer.startprob_, peer.transmat_, peer.emissionprob_), strict=True
        ):
            np.testing.assert_allclose(
                table.query("site == @key")["probability"], theirs.ravel(), atol=1e-8
            )
        assert result.summary.set_index("site").loc[key].tolist() == [
            pytest.approx(peer.score(*sequences), abs=1e-8),
            10,
            False,
        ]


@pytest.mark.slow
@pytest.mark.ci
def test_epsilon_bounds_the_largest_change():
    def run(**options):
        return port(
            PANEL.query("site == 'a'"),
            model_column=None,
            init_methods="input",
            init_params=START,
            **options,
        )

    done = run(max_iter_num=2000, epsilon=1e-3)
    count = done.summary["iterations"][0]
    iterates = [
        pd.concat(run(max_iter_num=n).values())["probability"].to_numpy()
        for n in (count - 2, count - 1, count)
    ]
    changes = np.abs(np.diff(iterates, axis=0)).max(1)
    assert done.summary["converged"][0]
    assert changes[1] < 1e-3 <= changes[0]
    assert list(done.Pi) == ["state", "probability"]


def test_skipped_rows_are_removed_and_starts_may_differ_by_model():
    skip = PANEL["trial"] % 5 == 2
    pd.testing.assert_frame_equal(
        port(
            PANEL.assign(skip=skip.map({True: "TRUE", False: "false"})), skip_column="skip", seed=1
        ).B,
        port(PANEL[~skip], seed=1).B,
    )
    other = ("0.5 0.5", *START[1:])
    mixed, same = (
        port(init_methods="input", init_params=params).Pi
        for params in ({"a": START, "b": other, "c": START}, [START] * 3)
    )
    assert (mixed["probability"] == same["probability"]).tolist() == [
        True,
        True,
        False,
        False,
        True,
        True,
    ]


def test_a_flat_start_warns_and_stays_symmetric():
    with pytest.warns(ppl.FitWarning, match="cannot leave a flat start"):
        np.testing.assert_allclose(port(init_methods="flat").A["probability"], 0.5)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        (("0.5 0.2", *START[1:]), "rounds to 1.0"),
        (("0.3 0.3 0.4", *START[1:]), "hidden_state_num=2"),
        ((*START[:2], "Right:1 wrong:0 late:0; right:1 wrong:0 late:0"), "symbols 'Right'"),
        ([START, START], "2 triples for 3 models"),
        (None, "init_params is needed"),
    ],
)
def test_init_params_has_the_manual_page_s_errors(params, message):
    with pytest.raises(ppl.DataError, match=message):
        port(init_methods="input", init_params=params)
