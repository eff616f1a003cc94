"""EM's iterates, and what priors and fixed entries do to them."""

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ppl_models as ppl
from tests.hmm import oracle
from tests.hmm.test_lanes import PATTERNS, assert_same_em_step, chain, drifting

pytestmark = pytest.mark.filterwarnings("ignore::ppl_models.FitWarning")
NAN = np.nan


@pytest.fixture(scope="module")
def y():
    return ppl.datasets.simulate_panel(10, 60).data["rt"].to_numpy().reshape(10, 60)


@given(st.integers(0, 2**32))
def test_one_flat_iteration_is_baum_welch(seed):
    rng = np.random.default_rng(seed)
    start, data = oracle.random_values(rng, 2, 1), rng.normal(size=(4, 5))
    exact = [oracle.paths_of(start, row) for row in data]
    weights, moves = (
        np.vstack([paths.smoothed for paths in exact]),
        sum(paths.moves.sum(0) for paths in exact),
    )
    loc = data.ravel() @ weights / weights.sum(0)
    expected = {
        "initial": np.mean([paths.smoothed[0] for paths in exact], 0),
        "transition": moves / moves.sum(1, keepdims=True),
        "y_loc": loc,
        "y_scale": np.sqrt(((data.reshape(-1, 1) - loc) ** 2 * weights).sum(0) / weights.sum(0)),
    }
    fit = ppl.HMM(2, "normal", priors="flat").fit(data, init=start, max_iter=1, tol=0)
    for name, value in expected.items():
        np.testing.assert_allclose(fit.params[name], value, atol=1e-10)
    assert fit.history.tolist() == pytest.approx(
        [sum(oracle.paths_of(expected, row).log_likelihood for row in data)]
    )


@given(st.integers(0, 2**32), st.integers(2, 300), st.sampled_from(["weak", "flat"]))
def test_the_objective_never_falls(seed, n_rows, priors):
    data = np.random.default_rng(seed).standard_t(3, n_rows).round(seed % 4)
    fit = ppl.HMM(2, "normal", priors=priors).fit(data, seed=seed, n_starts=2, max_iter=100)
    assert all((np.diff(climb) >= 0).all() for climb in fit.report.climbs)
    np.testing.assert_allclose(fit.params["transition"].sum("to_state"), 1)
    assert (fit.params["y_scale"] > 0).all()


def test_overlapping_states_reach_the_optimum_and_acceleration_pays():
    truth = ppl.HMM(2, "normal").with_params(
        initial=[0.5, 0.5], transition=[[0.8, 0.2], [0.3, 0.7]], y_loc=[0, 1], y_scale=[1, 1]
    )
    data = truth.simulate(length=1000, seed=2)
    fast, plain = (
        truth.model.fit(data, init=truth, accelerate=accelerate, max_iter=20_000)
        for accelerate in (True, False)
    )
    best = truth.model.fit(data, "map", init=fast, tol=1e-14)
    assert best.history[-1] - min(fast.history[-1], plain.history[-1]) < 1e-5
    assert fast.n_iter < plain.n_iter / 3


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("method", ["em", "map", "svi", "nuts"])
def test_fixed_entries_and_zeros_hold_exactly(y, method):
    model = ppl.HMM(
        2,
        "normal",
        fixed={"initial": [1, 0], "transition": [[NAN, NAN], [0, 1]], "y_scale": [0.5, NAN]},
    )
    fit = model.fit(y, method, **({"draws": 100} if method == "nuts" else {}))
    assert fit.n_parameters == 4
    assert (fit.sampled["transition"][..., 1, :] == [0, 1]).all()
    assert fit.params["initial"].values.tolist() == [1, 0]
    assert fit.params["y_scale"][0] == 0.5
    assert len(fit.summary()) == 5
    assert (fit.decode().groupby(level=0).diff().dropna() >= 0).all()


def test_zeros_in_a_flat_start_stay_zero(y):
    start = {
        "initial": [1, 0],
        "transition": [[0.8, 0.2], [0, 1]],
        "y_loc": [5.5, 6.4],
        "y_scale": [1, 1],
    }
    fit = ppl.HMM(2, "normal", priors="flat").fit(y, init=start)
    assert (fit.values["initial"][1], fit.values["transition"][1, 0]) == (0, 0)


@pytest.mark.slow
@pytest.mark.ci
def test_covariates_with_ruled_out_moves_and_a_fixed_effect():
    panel, held = ppl.datasets.simulate_panel(10, 60).data, np.full((3, 2, 3), NAN)
    held[1, 1, 2] = 0.75
    fixed = {"transition": [[NAN, NAN, 0], [NAN] * 3, [NAN] * 3], "transition_coef": held}
    model = ppl.HMM(3, {"rt": "normal"}, transition="reward", sequence="subject", fixed=fixed)
    fit = model.fit(panel, n_starts=4)
    assert fit.n_parameters == 2 + 9 + 6
    assert fit.values["transition_coef"][1, 1, 2] == 0.75
    assert fit.transition_matrix({"reward": 0.3})[0, 0, 2] == 0
    assert fit.history[-1] == pytest.approx(model.fit(panel, "map", init=fit).history[-1], abs=1e-5)


def test_priors_that_tell_states_apart_decide_the_labels(y):
    model = ppl.HMM(
        ["slow", "fast"],
        "normal",
        priors={"y_loc": dist.Normal(np.array([6.5, 5.5]), 0.2), "y_scale": dist.HalfNormal(1)},
    )
    fit = model.fit(y)
    np.testing.assert_allclose(
        fit.params["y_loc"].sel(state=["slow", "fast"]), [6.4, 5.5], atol=0.06
    )
    densities = dist.Normal(np.array([6.5, 5.5]), 0.2).log_prob(fit.values["y_loc"]).sum()
    assert fit.problem.log_priors({name: value[None] for name, value in fit.values.items()})[
        "y_loc"
    ][0] == pytest.approx(float(densities), abs=1e-5)


@pytest.mark.slow
@pytest.mark.ci
def test_a_cyclic_structure_has_one_order_of_labels():
    cycle = [[NAN, NAN, 0], [0, NAN, NAN], [NAN, 0, NAN]]
    model = ppl.HMM(3, "normal", fixed={"transition": cycle})
    truth = model.with_params(
        initial=[1, 0, 0],
        transition=np.nan_to_num(cycle, nan=0.5),
        y_loc=[0, 8, 4],
        y_scale=[1, 1, 1],
    )
    data = truth.simulate(length=600)
    for seed in range(4):
        fit = model.fit(data, seed=seed)
        np.testing.assert_allclose(fit.params["y_loc"], [0, 8, 4], atol=0.3)
        assert fit.diagnose().codes == []


def test_a_dirichlet_prior_adds_its_counts():
    model = ppl.HMM(1, "categorical", priors={"y_probs": dist.Dirichlet(np.array([3.0, 1.0]))})
    np.testing.assert_allclose(model.fit(list("aabbbb")).params["y_probs"][0], [0.5, 0.5])


def test_labelled_tables_are_matched_by_label():
    table = pd.DataFrame({"b": [0.9, 0.2], "a": [0.1, 0.8]}, index=["off", "on"])
    moves = pd.DataFrame([[0.6, 0.4], [0.3, 0.7]], ["off", "on"], ["off", "on"])
    fit = ppl.HMM(["on", "off"], "categorical").with_params(
        initial=pd.Series({"off": 0.25, "on": 0.75}), transition=moves, y_probs=table
    )
    assert fit.params["transition"].sel(from_state="on", to_state="off") == 0.3
    assert fit.score(["a"]) == pytest.approx(np.log(0.25 * 0.1 + 0.75 * 0.8))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"priors": {"y_mean": dist.Normal()}}, "Unknown parameter 'y_mean'"),
        ({"priors": {"transition": dist.Normal()}}, "must be a Dirichlet"),
        ({"priors": {"y_loc": dist.Normal(np.zeros(3))}}, r"shape \(3,\)"),
        ({"fixed": {"initial": [0.7, 0.7]}}, "sum to 1"),
        ({"fixed": {"y_scale": [-1, NAN]}}, "between 0 and inf"),
        ({"fixed": {"y_loc": [1, 2, 3]}}, r"needs shape \(2,\)"),
    ],
)
def test_impossible_choices_are_refused(y, options, message):
    with pytest.raises(ppl.DataError, match=message):
        ppl.HMM(2, "normal", **options).fit(y)


@pytest.mark.parametrize("method", ["svi", "nuts"])
def test_flat_priors_are_for_point_engines(y, method):
    with pytest.raises(ppl.DataError, match="needs proper priors"):
        ppl.HMM(2, "normal", priors="flat").fit(y, method)


@pytest.mark.slow
def test_zeros_that_only_the_start_has_cost_no_sweep_for_each_lane():
    rng = np.random.default_rng(0)
    values = chain(rng, PATTERNS["left to right"], 0.3)
    data = drifting(rng, values, [900])
    exact = [oracle.recursions_of(values, y) for y in data]
    fit = assert_same_em_step(ppl.HMM(4, "normal", priors="flat"), values, data, exact)
    assert fit.problem.engine_data().pattern.is_joined
