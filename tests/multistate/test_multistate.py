"""Multi-state models as users meet them: awkward data, refusals, simulation and the workflow."""

from dataclasses import replace
from functools import cache

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy.special import ndtr

import ppl_models as ppl
from tests.hmm import multistate
from tests.hmm.multistate import ILLNESS_DEATH, NAN, STATES, generator

RATES = [[0, 0.3, 0.1], [0.2, 0, 0.5], [0, 0, 0]]
FIXED = {"initial": [1, 0, 0], "rate": ILLNESS_DEATH}
MODEL = ppl.HMM(STATES, {}, known="seen", exact="dead", sequence="id", time="years", fixed=FIXED)
TRUTH = MODEL.with_params(rate=RATES)
slow = pytest.mark.slow


@cache
def _study():
    return TRUTH.simulate(multistate.visits(200, 6))


def study():
    return _study().copy()


@cache
def fitted():
    return MODEL.fit(study())


def patient(*rows):
    return pd.DataFrame(rows, columns=["years", "seen"]).assign(id="p7").rename(index="r{}".format)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"order": "years"}, "Leave order= out"),
        ({"gaps": "ignore"}, "Leave gaps= out"),
        ({"time": None, "fixed": {}}, "exact= needs time="),
        ({"exact": "Dead"}, "Did you mean 'dead'"),
        ({"exact": True}, "exact= takes states"),
        ({"known": None}, "name their column in known="),
        ({"time_unit": "year"}, "Did you mean 'years'"),
        ({"fixed": {"transition": 0}}, "Unknown parameter 'transition'"),
        ({"fixed": {"rate": [[NAN]]}}, r"needs shape \(3, 3\)"),
        ({"fixed": {"rate": RATES}, "transition": "x"}, "can only rule moves out"),
        ({"states": 40, "exact": None, "fixed": {}}, "limit is 32"),
    ],
)
def test_a_model_that_makes_no_sense_is_refused(change, message):
    with pytest.raises(ppl.DataError, match=message):
        replace(MODEL, **change)


def test_bad_data_and_questions_are_refused_by_name():
    after = patient((0, "well"), (1, "dead"), (2, None), (3, "dead"))
    alive = patient((0, "well"), (1, "ill"))
    hidden = ppl.HMM(STATES, {"y": "normal"}, exact="dead", time="years")
    for call, message in [
        (lambda: MODEL.fit(after), "Row 'r3' of sequence 'p7' comes after.*'dead' at row 'r1'"),
        (lambda: MODEL.fit(patient((0, "well"), (1, "ill|sick"))), "'seen'.*row 'r1'"),
        (lambda: MODEL.fit(patient((0, "well"), (NAN, "ill"))), "'years' is missing at row 'r1'"),
        (lambda: MODEL.fit(patient(("early", "well"), ("late", "ill"))), "text with no clear"),
        (lambda: MODEL.fit(alive.drop(columns="seen")), "Unknown column 'seen'"),
        (lambda: hidden.fit(alive.assign(y=[0.0, 1.0])), "Nothing shows when 'dead' is entered"),
        (lambda: MODEL.with_params(rate=-np.array(RATES)), "negative rate"),
        (lambda: MODEL.with_params(rate=np.ones((3, 3))), "disagrees"),
        (lambda: TRUTH.transition_matrix(time=-1), "zero or more"),
        (lambda: TRUTH.occupancy(np.inf), "finite"),
        (lambda: TRUTH.occupancy(1, start="il"), "Did you mean 'ill'"),
        (lambda: TRUTH.forecast(alive, time=[2, 1]), "ascending"),
        (lambda: MODEL.with_params(alive, rate=RATES).occupancy("3 days"), "time_unit="),
        (lambda: ppl.datasets.simulate_casino().truth.transition_matrix(time=0.5), "whole steps"),
    ]:
        with pytest.raises(ppl.DataError, match=message):
            call()


def test_the_diagonal_is_ignored_and_is_reported_as_a_generators():
    model = replace(MODEL, fixed=FIXED | {"rate": np.array(ILLNESS_DEATH) + np.diag([0, 0, 7])})
    fit = model.with_params(rate=np.array(RATES) + 5 * np.eye(3))
    np.testing.assert_array_equal(fit.params["rate"], generator(RATES))
    assert fit.n_parameters == 4


def test_censored_cells_and_times_may_be_written_in_any_way():
    def rows(cell, times=(0, 1, 3)):
        bound = MODEL.bind(patient(*zip(times, ["well", cell, "dead"], strict=True)))
        spans = bound.rows.moves.distinct.take(bound.rows.moves.codes)
        return bound.rows.known_states.table[bound.rows.known].tolist(), spans.length.tolist()

    wanted = [[True, False, False], [True, True, False], [False, False, True]], [1, 2]
    for cell in (["ill", "well"], {"well", "ill"}, ("well", "ill"), np.array(["well", "ill"])):
        assert rows(cell) == wanted
    for cell in ("well|ill", "well, ill", "well or ill", "['well', 'ill']"):
        assert rows(cell) == wanted
    days = pd.to_datetime(["2020-02-28", "2020-02-29", "2020-03-02"])
    for times in (
        days,
        days.date,
        days.astype(str),
        days.tz_localize("Asia/Tokyo"),
        days - days[0],
    ):
        assert rows("well|ill", times) == wanted
    assert rows("well|ill", days.to_period("D")) == wanted


@slow
@pytest.mark.ci
def test_any_unit_and_any_order_of_rows_give_the_same_fit():
    frame, wanted = study(), fitted().values["rate"]
    dates = pd.Timestamp("2001-03-01") + pd.to_timedelta(frame["years"] * 365.25, "D")
    for model, times, unit in [
        (MODEL, frame["years"] * 3.15576e7 + 1e9, 3.15576e7),
        (MODEL, dates, 365.25),
        (replace(MODEL, time_unit="years"), dates, 1),
    ]:
        fit = model.fit(frame.assign(years=times).sample(frac=1, random_state=0))
        np.testing.assert_allclose(fit.values["rate"] * unit, wanted, rtol=1e-6)
    over = fit.transition_matrix(time=pd.Timedelta(days=730.5))
    np.testing.assert_allclose(over, multistate.matrix(wanted, 2), atol=1e-6)
    ahead = fit.forecast(time=[1, 2])
    np.testing.assert_allclose(ahead, fitted().forecast(horizon=2), atol=1e-6)
    with pytest.raises(ppl.DataError, match="held dates or durations in training"):
        fit.score(frame)


@slow
@pytest.mark.ci
def test_an_unreachable_state_is_named_by_sequence_and_row():
    frame = study()
    for change, row in [({"years": frame["years"][0], "seen": "ill"}, 1), ({"seen": "ill"}, 0)]:
        broken = frame.copy()
        broken.loc[row, list(change)] = list(change.values())
        with pytest.raises(ppl.DataError, match=f"row {row}, .* of sequence 0"):
            MODEL.fit(broken)
        assert TRUTH.score(broken) == -np.inf


@slow
def test_a_death_at_a_visit_comes_after_it_in_any_order_of_rows():
    rows = patient((0, "well"), (2, "dead"), (2, "ill"))
    assert TRUTH.score(rows) == pytest.approx(np.log(multistate.matrix(RATES, 2)[0, 1] * 0.5))


@slow
def test_gaps_over_twelve_orders_of_magnitude_fit():
    rng, model = np.random.default_rng(0), ppl.HMM(2, {}, known="seen", time="t", priors="flat")
    truth = model.with_params(initial=[1, 0], rate=[[0, 1], [1, 0]])
    frame = truth.simulate(pd.DataFrame({"t": np.cumsum(10 ** rng.uniform(-6, 6, 1000))}))
    fit = model.fit(frame, n_starts=1)
    assert fit.converged
    assert 0 < fit.log_likelihood - truth.score(frame) < 5


@slow
@pytest.mark.ci
def test_simulated_deaths_have_their_exact_times():
    frame = TRUTH.simulate(n_sequences=4000, length=9)
    last = frame.groupby("id").tail(1)
    assert (frame.drop(last.index)["seen"] != "dead").all()
    for years in (0.5, 2.5, 7.3):
        share = ((last["seen"] == "dead") & (last["years"] <= years)).mean()
        assert share == pytest.approx(multistate.matrix(RATES, years)[0, 2], abs=0.025)
    # A replicate of data keeps its deaths, and draws the states before them afresh.
    again = fitted().simulate()
    assert (again["seen"] == "dead").equals(study()["seen"] == "dead")
    assert 0.05 < (again["seen"] != study()["seen"]).mean() < 0.5


@slow
def test_a_forecast_goes_on_from_each_last_row():
    rows = patient((0, "well"), (1.5, "ill"))
    wanted = [multistate.matrix(RATES, span)[1] for span in (0.25, 10)]
    np.testing.assert_allclose(TRUTH.forecast(rows, time=[0.25, 10]), wanted)
    given = TRUTH.forecast(rows, 2, future=pd.DataFrame({"years": [1.75, 11.5]}))
    np.testing.assert_allclose(given, wanted)
    assert given.index.tolist() == [("p7", 0.25), ("p7", 10)]


@slow
def test_the_workflow(tmp_path):
    import dask.dataframe as dd

    frame, fit = study(), fitted()
    assert not fit.diagnose().codes
    fit.save(tmp_path / "fit.nc")
    assert ppl.load(tmp_path / "fit.nc").occupancy(3).equals(fit.occupancy(3))
    halves = [frame[frame["id"] < 100], frame[frame["id"] >= 100]]
    on_dask = MODEL.fit(dd.from_map(lambda i: halves[i], [0, 1]))
    np.testing.assert_allclose(on_dask.values["rate"], fit.values["rate"], rtol=1e-5)
    by_arm = MODEL.fit(pd.concat([frame.assign(k=0), frame.assign(k=1)]), by="k")
    np.testing.assert_allclose(by_arm[1].values["rate"], fit.values["rate"], rtol=1e-5)
    for unit in ("sequence", "step"):
        assert fit.loo(unit=unit).elpd == pytest.approx(fit.log_likelihood - 4, abs=1.5)
    assert fit.posterior_predictive()["posterior_predictive"]["seen"].shape[-1] == len(frame)
    sharp = replace(MODEL, priors={"rate": dist.LogNormal(np.log(0.05), 0.001)}).fit(
        frame, n_starts=1
    )
    np.testing.assert_allclose(sharp.values["rate"][0, 1:], 0.05, rtol=0.01)


@slow
def test_a_death_that_is_not_ruled_final_earns_a_warning():
    with pytest.warns(ppl.FitWarning, match=r"Nothing follows 'dead'.*fixed\['rate'\]"):
        replace(MODEL, fixed={}).fit(study(), n_starts=1)


@slow
def test_a_marker_and_deaths_known_by_symbol_or_by_column_agree():
    """The living are seen only through a noisy number."""
    values = {"rate": RATES, "y_loc": [0, 2, 0], "y_scale": 1}
    by_column = replace(MODEL, emissions={"y": "normal"}).with_params(**values)
    frame = by_column.simulate(multistate.visits(150, 5))
    assert frame["y"].isna().equals(frame["seen"] == "dead")
    assert frame["seen"].dropna().unique().tolist() == ["dead"]
    frame["status"] = frame["seen"].fillna("alive")
    model = replace(MODEL, emissions={"y": "normal", "status": "categorical"}, known=None)
    fit = model.fit(frame, n_starts=4)
    np.testing.assert_array_equal(fit.params["status_probs"], [[1, 0], [1, 0], [0, 1]])
    same = by_column.model.with_params(**{name: fit.values[name] for name in values})
    assert same.score(frame) == pytest.approx(fit.log_likelihood, rel=1e-10)
    assert 0 < fit.log_likelihood - by_column.score(frame) < 12
    assert fit.n_parameters == 8
    # A measurement is forecast for the living.
    ahead = by_column.forecast(frame[frame["id"] < 20], time=3)
    living = ahead[ahead["state_dead"] < 1]
    np.testing.assert_allclose(
        living["y_mean"], 2 * living["state_ill"] / (1 - living["state_dead"])
    )
    upper, ill = living["y_upper"], living["y_mean"] / 2
    np.testing.assert_allclose(ill * ndtr(upper - 2) + (1 - ill) * ndtr(upper), 0.945, atol=0.02)
    assert ahead.drop(living.index)[["y_mean", "y_lower"]].isna().all(axis=None)


@slow
def test_a_censored_set_leaves_its_own_states_exchangeable():
    frame = pd.DataFrame({"y": [0.0, 1, 5], "seen": ["0|1", None, None]})
    labels = ppl.HMM(3, {"y": "normal"}, known="seen").bind(frame).labels
    assert labels.classes.tolist() == [0, 0, 2]


@slow
def test_calibration():
    result = ppl.calibrate(
        MODEL,
        multistate.visits(12, 4).assign(seen="well"),
        replicates=60,
        chains=1,
        draws=200,
        n_starts=1,
    )
    assert result.passed, result
