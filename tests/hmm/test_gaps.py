"""Holes in the column that orders a sequence, and ``gaps=``."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pandas.tseries.holiday import USFederalHolidayCalendar

import ppl_models as ppl
from ppl_models.execution import hardware

RNG = np.random.default_rng(0)
WHOLE = pd.DataFrame(
    {
        "id": np.arange(400) // 50,
        "t": np.arange(400) % 50,
        "y": RNG.normal(4 * (np.arange(400) // 10 % 2)),
    }
)
KEPT = ~WHOLE["t"].between(10, 30)
VALUES = {
    "initial": [0.7, 0.3],
    "transition": [[0.9, 0.1], [0.2, 0.8]],
    "y_loc": [0, 4],
    "y_scale": 2,
}
START = {"init": VALUES, "max_iter": 3, "tol": 0}


def calendar(**options):
    return pd.date_range("2021-03-01", periods=50, **options)


GRIDS = {
    "whole numbers": np.arange(50) * 5 + 1990,
    "tenths": np.arange(50) * 0.1,
    "numbers as text": np.arange(50).astype(str),
    "days": calendar(),
    "ISO text": calendar().strftime("%Y-%m-%d"),
    "date objects": calendar().date,
    "Arrow dates": pd.arrays.ArrowExtensionArray(pa.array(calendar().date)),
    "days across summer time": calendar(tz="Europe/Paris"),
    "business days": calendar(freq="B"),
    "weeks": calendar(freq="W"),
    "ends of months": calendar(freq="ME"),
    "quarters": calendar(freq="QS").to_period("Q"),
    "years": calendar(freq="YS"),
    "jittered minutes": pd.to_timedelta(60 * np.arange(50) + RNG.uniform(0, 3, 50), "s"),
    "ordered labels": pd.Categorical.from_codes(range(50), [f"w{i}" for i in range(50)], True),
}


def on_grid(name):
    return WHOLE.assign(t=pd.Series(GRIDS[name]).iloc[WHOLE["t"]].array)


def model(gaps=None, emission="normal", **options):
    return ppl.HMM(2, {"y": emission}, sequence="id", order="t", gaps=gaps, **options)


def blanked(frame, kept):
    return frame.assign(y=frame["y"].where(kept))


@pytest.mark.parametrize("grid", GRIDS)
def test_holes_are_found_and_stepped_through_on_any_grid(grid):
    frame = on_grid(grid)
    assert model().bind(frame).findings() == []
    (finding,) = model().bind(frame[KEPT]).findings()
    assert finding.serious
    assert finding.message.startswith("8 steps of 't'")
    stepped = model("missing").with_params(frame[KEPT], **VALUES)
    wanted = model().with_params(blanked(WHOLE, KEPT), **VALUES)
    assert stepped.score() == pytest.approx(wanted.score(), rel=1e-12)


def test_the_fit_and_later_calls_warn_until_told_what_holes_mean():
    with pytest.warns(ppl.FitWarning, match=r"gaps='missing'.*gaps='ignore'.*time="):
        fit = model().fit(WHOLE[KEPT])
    assert not fit.trustworthy
    with pytest.warns(ppl.FitWarning, match="gaps='missing'"):
        fit.decode(WHOLE[KEPT])
    ignoring = model("ignore").fit(WHOLE[KEPT])
    assert ignoring.diagnose().codes == []
    assert ignoring.score(WHOLE[KEPT]) == pytest.approx(fit.log_likelihood)


def test_holidays_are_only_noted():
    days = pd.offsets.CustomBusinessDay(calendar=USFederalHolidayCalendar())
    frame = WHOLE.assign(id=0, t=pd.date_range("2021-01-04", periods=400, freq=days))
    (finding,) = model().bind(frame).findings()
    assert not finding.serious


def test_irregular_visits_warn_and_have_no_grid(shared):
    visits = shared.data("cav.csv")
    options = {"sequence": "patient", "order": "years"}
    assert ppl.HMM(2, {"state": "categorical"}, **options).bind(visits).findings()[0].serious
    with pytest.raises(ppl.DataError, match=r"not a whole number of steps.*time="):
        ppl.HMM(2, {"state": "categorical"}, gaps="missing", **options).fit(visits)


@pytest.mark.slow
@pytest.mark.ci
@given(st.integers(0, 2**16))
def test_missing_steps_equal_rows_of_nan(seed):
    rng = np.random.default_rng(seed)
    kept = (rng.random(400) < rng.uniform(0.3, 0.9)) | WHOLE["t"].isin([0, 48, 49])
    frame = WHOLE[kept].sample(frac=1, random_state=seed)
    ours = model("missing").with_params(frame, **VALUES)
    wanted = model().with_params(blanked(WHOLE, kept), **VALUES)
    pd.testing.assert_series_equal(ours.decode(), wanted.decode().loc[frame.index])
    pd.testing.assert_frame_equal(
        ours.state_probabilities(frame), wanted.state_probabilities().loc[frame.index]
    )
    np.testing.assert_allclose(ours.forecast(horizon=2), wanted.forecast(horizon=2))
    assert ours.simulate().index.equals(frame.index)
    assert ours.n_observations == len(frame)


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.filterwarnings("ignore:.*(reached its cap|The fits of):ppl_models.FitWarning")
def test_fits_with_missing_steps_agree_in_memory_on_dask_by_key_and_saved(tmp_path):
    wanted, stepping = model().fit(blanked(WHOLE, KEPT), **START), model("missing")
    frame = on_grid("ISO text")[KEPT]
    stepping.fit(frame, **START).save(tmp_path / "fit.nc")
    fits = [
        ppl.load(tmp_path / "fit.nc"),
        stepping.fit(dd.from_pandas(frame, 3), **START),
        stepping.fit(frame.assign(key=0), by="key", **START)[0],
    ]
    for fit in fits:
        np.testing.assert_allclose(fit.values["transition"], wanted.values["transition"], 1e-9)
        assert fit.score(frame) == pytest.approx(wanted.log_likelihood)
    assert "gaps" in model().fit(dd.from_pandas(frame, 3), **START).diagnose().codes
    assert len(fits[0].plot_trellis().get_xticks()) == 20
    assert len(fits[0].plot_states().lines[0].get_xdata()) == 29


def test_covariates_last_through_a_hole_and_lags_and_known_states_do_not():
    options = {"transition": "x", "known": "k"}
    emission = ppl.Emission("normal", loc="lag(y)")
    frame = WHOLE.assign(x=RNG.normal(size=400), k=np.where(WHOLE["t"] == 9, 1, np.nan))
    filled = blanked(frame, KEPT).assign(x=frame["x"].where(KEPT).ffill())
    values = {
        "initial": [0.7, 0.3],
        "transition_coef": [[[0, -2], [0, 1]], [[-1, 0], [-1, 0]]],
        "y_loc_coef": [[0, 0.2], [3, 0.3]],
        "y_scale": 1,
    }
    ours = model("missing", emission, **options).with_params(frame[KEPT], **values)
    wanted = model(None, emission, **options).with_params(filled, **values)
    assert ours.score() == pytest.approx(wanted.score(), rel=1e-12)


def test_large_data_with_holes_is_answered_in_pieces(monkeypatch):
    frame = pd.concat([WHOLE.assign(id=WHOLE["id"] + 8 * i) for i in range(100)], ignore_index=True)
    kept = np.tile(KEPT, 100)
    wanted = model().with_params(blanked(WHOLE, KEPT), **VALUES).decode()[KEPT]
    monkeypatch.setattr(hardware, "sizes", lambda: hardware.CPU._replace(part_entries=1024))
    ours = model("missing").with_params(frame[kept], **VALUES)
    assert len(ours.problem.bound_parts) > 1
    np.testing.assert_array_equal(ours.decode(), np.tile(wanted, 100))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: model("fill"), "Choose from 'missing', 'ignore'"),
        (lambda: ppl.HMM(2, "normal", gaps="missing"), "needs order="),
        (lambda: ppl.HMM(2, "normal", order=["a", "b"]), "order= takes the name of one column"),
        (lambda: model("missing").fit({"id": 0, "t": [0, 1, 10**12], "y": 0.5}), "limit is"),
        (
            lambda: model("missing").with_params(WHOLE, **VALUES).score(on_grid("days")),
            "held numbers in training",
        ),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ppl.DataError, match=message):
        call()
