"""Findings name what is there and nothing else, and replicates end as the data's sequences do."""

import numpy as np
import pandas as pd
import pytest

import ppl_models as ppl

slow = pytest.mark.slow
NAN = np.nan


def duplicates(fit):
    return [finding.message for finding in fit.diagnose() if finding.code == "duplicate"]


@slow
@pytest.mark.parametrize(("n_columns", "gap"), [(10, 5), (20, 8), (30, 12)])
def test_separated_components_with_many_parameters_are_no_duplicates(n_columns, gap):
    rows = np.random.default_rng(0).normal(size=(600, n_columns))
    rows[:, 0] += gap * (np.arange(600) % 3)
    start = {"loc": gap * np.outer(range(3), np.eye(n_columns)[0])}
    start |= {"covariance": [np.eye(n_columns)] * 3}
    assert not duplicates(ppl.GaussianMixture(3).fit(rows, init=start))


@slow
@pytest.mark.parametrize("name", ["iris.csv", "wine.csv"])
def test_real_classes_are_no_duplicates(shared, name):
    rows = shared.data(name).select_dtypes(float).iloc[:, :13]
    assert not duplicates(ppl.GaussianMixture(3).fit(rows))


@pytest.mark.parametrize("seed", range(3))
def test_only_the_two_halves_of_one_state_are_duplicates(seed):
    rng = np.random.default_rng(seed)
    fit = ppl.HMM(3, "normal").fit(
        np.repeat(rng.integers(2, size=60), 10) * 6 + rng.normal(size=600)
    )
    low = int(np.diff(fit.values["y_loc"]).argmin())
    (message,) = duplicates(fit)
    assert message.startswith(f"States {low} and {low + 1} ")


@slow
@pytest.mark.ci
@pytest.mark.parametrize("absorbing", [True, False])
def test_replicates_of_cav_end_at_death_and_show_no_misfit(shared, absorbing):
    visits = shared.data("cav.csv")
    fixed = {
        "transition": [[NAN] * 4] * 3 + [[0, 0, 0, 1]],
        "state_probs": [[NAN, NAN, NAN, 0]] * 3 + [[0, 0, 0, 1]],
    }
    keys = {"sequence": "patient", "order": "years", "gaps": "ignore"}
    fit = ppl.HMM(4, {"state": "categorical"}, fixed=fixed if absorbing else {}, **keys).fit(visits)
    is_dead = (visits["state"] == 4).to_numpy()
    drawn = fit.posterior_predictive()["posterior_predictive"]["state"][0, :200].values + 1
    assert ((drawn == 4) == is_dead).all()
    for grade in (1, 2, 3):
        assert 0.02 < ((drawn == grade).sum(1) < (visits["state"] == grade).sum()).mean() < 0.98
    assert ((fit.simulate()["state"] == 4) == is_dead).all()
    free = fit.simulate(n_sequences=300, length=12)
    deaths = free.index[free["state"] == 4]
    assert len(deaths) > 100
    assert deaths.isin(free.groupby("patient").tail(1).index).all()


def until_failure(stops):
    """Wear, and then a failed state, which may or may not stop the record."""
    known = ppl.HMM(
        2, "normal", sequence="id", fixed={"transition": [[NAN, NAN], [0, 1]], "initial": [1, 0]}
    )
    values = {"transition": [[0.9, 0.1], [0, 1]], "y_loc": [0, 20], "y_scale": [1, 1]}
    frame = known.with_params(**values).simulate(n_sequences=60, length=10)
    if stops:
        frame = frame[(frame["y"] > 10).groupby(frame["id"]).cumsum() <= 1]
    return known.with_params(frame, **values), frame


@slow
@pytest.mark.ci
def test_an_absorbing_state_ends_replicates_only_if_it_ends_the_data():
    fit, frame = until_failure(stops=True)
    again = fit.simulate(frame)
    assert (again["y"] > 10).equals(frame["y"] > 10)
    assert not np.allclose(again["y"], frame["y"])
    free = fit.simulate(n_sequences=60, length=10)
    assert (free["y"] > 10).groupby(free["id"]).sum().max() == 1
    fit, frame = until_failure(stops=False)
    again = fit.simulate(frame)
    assert len(again) == 600
    assert (again["y"] > 10).groupby(again["id"]).sum().max() > 5


@slow
def test_replicates_follow_the_chain_given_its_end():
    """Sequences of three rows that end in "x", padded with a fourth."""
    moves, probs = np.array([[0.7, 0.3], [0.4, 0.6]]), np.array([[0.8, 0.1, 0.1], [0.1, 0.3, 0.6]])
    frame = pd.DataFrame({"id": np.arange(8000) // 4, "y": ["a", "b", "x", None] * 2000})
    fit = ppl.HMM(2, "categorical", sequence="id").with_params(
        frame, initial=[0.5, 0.5], transition=moves, y_probs=probs
    )
    drawn = fit.simulate(frame)["y"].to_numpy().reshape(-1, 4)
    assert (drawn[:, 2] == "x").all() and pd.isna(drawn[:, 3]).all()
    exact = np.einsum("ia,ij,jb,jk,k->ab", probs[:, :2], moves, probs[:, :2], moves, probs[:, 2])
    found = pd.crosstab(drawn[:, 0], drawn[:, 1], normalize=True)
    np.testing.assert_allclose(found, exact / exact.sum(), atol=0.03)
