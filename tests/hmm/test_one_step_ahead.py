"""Predictions from the earlier rows alone, for a whole data set or as its rows arrive."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ppl_models as ppl
from tests.hmm import oracle

KEYS = {"sequence": "id", "order": "t"}
CHAIN = {"initial": [0.4, 0.6], "transition": [[0.9, 0.1], [0.3, 0.7]]}
NORMAL = {"y_loc": [0, 2], "y_scale": [1, 0.7]}
PLAIN = ppl.HMM(2, {"y": "normal"}, **KEYS).with_params(**CHAIN, **NORMAL)


def panel(rng, lengths=(9, 1, 6)):
    """Rows in order of time, so that the sequences take turns."""
    rows = [(f"s{i}", t) for i, n in enumerate(lengths) for t in range(n)]
    frame = pd.DataFrame(rows, columns=["id", "t"]).sort_values("t", kind="stable")
    return frame.assign(y=rng.normal(1, 1.5, len(frame)), x=rng.normal(size=len(frame)))


def assert_streams(fit, frame, cuts):
    stream = fit.filter()
    parts = np.split(np.arange(len(frame)), sorted(cuts))
    found = pd.concat([stream.update(frame.iloc[part]) for part in parts])
    batch = fit.state_probabilities(frame, kind="filtered")
    pd.testing.assert_frame_equal(found, batch, atol=1e-10)
    assert stream.log_likelihood == pytest.approx(fit.score_samples(frame).sum(), rel=1e-10)


def test_predictions_use_the_earlier_rows_alone():
    rng = np.random.default_rng(0)
    values, y = oracle.random_values(rng, 3), np.array([0.3, -1, np.nan, 2, 0.5])
    fit = ppl.HMM(3, "normal").with_params(**values)
    ahead = [oracle.paths_of(values, [*y[:t], np.nan]).smoothed[-1] for t in range(5)]
    totals = [oracle.paths_of(values, y[: t + 1]).log_likelihood for t in range(5)]
    np.testing.assert_allclose(fit.state_probabilities(y, kind="predicted"), ahead, atol=1e-12)
    np.testing.assert_allclose(fit.score_samples(y), np.diff(totals, prepend=0), atol=1e-12)


@settings(max_examples=8)
@given(st.integers(0, 2**32), st.sets(st.integers(1, 15)))
def test_the_filter_equals_the_batch_however_the_rows_arrive(seed, cuts):
    assert_streams(PLAIN, panel(np.random.default_rng(seed)), cuts)


def test_a_single_row_may_be_a_value_a_dict_or_a_row_of_a_frame():
    fit, y = ppl.HMM(2, "normal").with_params(**CHAIN, **NORMAL), [0.2, 1.9, np.nan, 2.4]
    stream = fit.filter()
    rows = [y[0], {"y": y[1]}, None, pd.Series({"y": y[3], "note": "text"})]
    found = np.vstack([stream.update(row) for row in rows])
    np.testing.assert_allclose(found, fit.state_probabilities(y, kind="filtered"))


def test_a_late_row_is_refused_and_changes_nothing():
    frame = panel(np.random.default_rng(0), [4])
    stream = PLAIN.filter(frame.iloc[:3])
    with pytest.raises(ppl.DataError, match="'s0' are earlier in 't'"):
        stream.update(frame.iloc[[0]])
    stream.update(frame.iloc[[3]])
    assert stream.log_likelihood == pytest.approx(PLAIN.score_samples(frame).sum())


OTHERS = {
    "covariates": (
        {"emissions": {"y": ppl.Emission("normal", loc="lag(y, 2) + x")}, "transition": "x"},
        {
            "initial": [0.4, 0.6],
            "transition_coef": [[[0, -1], [0, 0.8]], [[-2, 0], [0.5, 0]]],
            "y_loc_coef": [[0, 0.5, 1], [2, -0.2, 0]],
            "y_scale": 1,
        },
    ),
    "autoregression": (
        {"emissions": {"y": ppl.Emission("normal", ar=2)}},
        CHAIN | NORMAL | {"y_ar": [[0.5, 0.2], [0.1, -0.4]]},
    ),
    "stays": ({"dwell": "poisson"}, NORMAL | {"initial": [0.4, 0.6], "dwell_rate": [2, 4]}),
    "holes": ({"gaps": "missing"}, CHAIN | NORMAL),
    "continuous time": (
        {"order": None, "time": "t"},
        NORMAL | {"initial": [0.4, 0.6], "rate": [[0, 0.2], [0.5, 0]]},
    ),
}


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("name", OTHERS)
def test_every_kind_of_chain_streams_a_row_at_a_time(name):
    (options, values), frame = OTHERS[name], panel(np.random.default_rng(1))
    if name in ("holes", "continuous time"):
        frame = frame[~frame["t"].isin([3, 4])]
    model = ppl.HMM(2, **{"emissions": {"y": "normal"}} | KEYS | options)
    assert_streams(model.with_params(frame, **values), frame, range(1, len(frame)))


@pytest.mark.slow
def test_a_very_long_stay_and_a_posterior_stream_too():
    frame = panel(np.random.default_rng(2), [700]).assign(y=lambda d: d["x"] + 50 * (d["t"] > 600))
    model = ppl.HMM(2, {"y": "normal"}, dwell="poisson", **KEYS)
    fit = model.with_params(initial=[0.5, 0.5], dwell_rate=[400, 40], y_loc=[0, 50], y_scale=1)
    assert_streams(fit, frame, [1, 50, 650])
    frame = PLAIN.simulate(n_sequences=3, length=100).sort_values("t")
    assert_streams(PLAIN.model.fit(frame, method="nuts"), frame, [1, 2, 100])
