"""Continuous time and censored states against brute force, closed forms and the plain HMM."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro.infer.util import log_density
from scipy import integrate, stats

import ppl_models as ppl
from ppl_models.core.arrays import IMPOSSIBLE
from ppl_models.hmm.continuous.exponentials import log_exponentials
from tests.hmm import multistate, oracle
from tests.hmm.multistate import ILLNESS_DEATH, STATES, generator

KEYS = {"sequence": "id", "time": "years"}
RATES = [[0, 0.3, 0.1], [0.2, 0, 0.5], [0, 0, 0]]
LENGTHS = np.array([0, 1e-6, 1e-2, 1, 14.9, 15.1, 200, 1e3, 1e6])


@pytest.fixture(params=["shared", pytest.param("alone", marks=pytest.mark.slow)])
def exponentials(request, x64):
    """``log exp(Q t)`` at `LENGTHS` for four states, by each of the two series."""

    @jax.jit
    def logs(rates):
        whole = (rates - jnp.diag(rates.sum(1)))[None]
        if request.param == "shared":
            return log_exponentials(whole, LENGTHS, np.zeros(len(LENGTHS), int))
        return log_exponentials(whole.repeat(len(LENGTHS), 0), LENGTHS, None)

    return logs


def test_equal_rates_give_poisson_counts_at_any_length(exponentials):
    """The generator is one Jordan block, and the chances run from 1e-19 to exp(-1e6)."""
    rates = np.eye(4, k=1)
    logs = np.asarray(exponentials(rates))
    wanted = stats.poisson.logpmf(np.arange(3)[:, None], LENGTHS).clip(IMPOSSIBLE)
    np.testing.assert_allclose(logs[0, :3], wanted, rtol=1e-12, atol=1e-14)
    np.testing.assert_allclose(logs[0, 3, 1:], stats.poisson.logsf(2, LENGTHS[1:]), 1e-12, 1e-13)
    assert (logs[np.tril_indices(4, -1)] == IMPOSSIBLE).all()
    # Two moves and a stay: the three rates share the time evenly.
    gradient = jax.grad(lambda rates: exponentials(rates)[0, 2, 1:].sum())(rates)
    stay = -LENGTHS.sum() / 3
    np.testing.assert_allclose(np.diag(gradient, 1), [8 + stay, 8 + stay, stay], rtol=1e-9)

    rng = np.random.default_rng(0)
    for _ in range(20):
        rates = rng.lognormal(-1, 1.5, (4, 4)) * (rng.random((4, 4)) < 0.7) * (1 - np.eye(4))
        wanted = np.stack([multistate.matrix(rates, length) for length in LENGTHS], -1)
        found = np.exp(exponentials(rates))
        np.testing.assert_allclose(found[..., :-1], wanted[..., :-1], atol=1e-11)
        np.testing.assert_allclose(found.sum(1), 1, atol=1e-13)


def ragged(rng, lengths):
    """Short sequences with ties, long gaps, missing values, and known and censored states."""
    frame = pd.DataFrame({"id": np.repeat(np.arange(len(lengths)), lengths)})
    gaps = rng.choice([0, 1e-6, 0.5, 3, 40], len(frame)) * rng.uniform(0.5, 2, len(frame))
    cells = [None, None, None, ["well", "ill"], ["ill", "dead"]]
    return frame.assign(
        years=gaps.cumsum(),
        y=np.where(rng.random(len(frame)) < 0.2, np.nan, rng.normal(1, 1.5, len(frame))),
        x=rng.normal(size=len(frame)),
        seen=[cells[i] for i in rng.integers(len(cells), size=len(frame))],
    )


def brute_force(frame, values, rates_at):
    for _, rows in frame.groupby("id"):
        gaps = np.diff(rows["years"])
        matrices = [
            multistate.matrix(rates_at(x), t) for x, t in zip(rows["x"], gaps, strict=False)
        ]
        emission = oracle.normal(rows["y"], values["y_loc"], values["y_scale"])
        emission += multistate.log_possible(rows["seen"], STATES)
        yield multistate.paths(values["initial"], matrices, emission)


def assert_equals(fit, frame, exact):
    np.testing.assert_allclose(
        fit.score_sequences(frame), [paths.log_likelihood for paths in exact], 1e-9, 1e-9
    )
    smoothed = np.vstack([paths.smoothed for paths in exact])
    np.testing.assert_allclose(fit.state_probabilities(frame), smoothed, atol=1e-9)
    best = np.concatenate([paths.viterbi for paths in exact])
    assert fit.decode(frame).tolist() == [fit.model.state_labels[state] for state in best]


@pytest.mark.slow
@pytest.mark.ci
@settings(max_examples=15)
@given(st.integers(0, 2**32))
def test_hidden_and_censored_states_equal_brute_force(seed):
    rng = np.random.default_rng(seed)
    frame, values = ragged(rng, [1, 2, 5, 6, 6, 6]), oracle.random_values(rng, 3)
    rates = values.pop("transition") * rng.lognormal(0, 1, (3, 3))
    fit = ppl.HMM(STATES, {"y": "normal"}, known="seen", **KEYS).with_params(rate=rates, **values)
    assert_equals(fit, frame, list(brute_force(frame, values, lambda _: rates)))


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("rounded", [True, False])
def test_covariates_and_gradients_equal_brute_force(rounded, x64):
    rng = np.random.default_rng(1)
    frame, values = ragged(rng, [1, 2, 5, 6, 6]), oracle.random_values(rng, 3)
    frame["x"] = frame["x"].round().clip(-1, 1) if rounded else frame["x"]
    del values["transition"]
    coef, off = rng.normal(-0.5, 0.5, (3, 2, 3)), 1 - np.eye(3)[:, None]
    model = ppl.HMM(STATES, {"y": "normal"}, transition="x", known="seen", priors="flat", **KEYS)

    def exact(coef):
        return list(brute_force(frame, values, lambda x: np.exp(coef[:, 0] + x * coef[:, 1])))

    assert_equals(model.with_params(rate_coef=coef * off, **values), frame, exact(coef))
    data = model.prepare(frame)
    gradient = jax.grad(
        lambda coef: log_density(model.program, (data,), {}, values | {"rate_coef": coef})[0]
    )(coef * off)
    for step in 1e-5 * np.eye(coef.size).reshape(-1, *coef.shape):
        up, down = (sum(each.log_likelihood for each in exact(coef + s)) for s in (step, -step))
        assert (gradient * step).sum() == pytest.approx((up - down) / 2, abs=1e-11)


def histories():
    """Each row's time and state. The deaths come at a visit, later, and perhaps unseen."""
    rows = {
        "a": [(0, "well"), (1, "ill"), (1.5, "ill"), (4, "well"), (4.5, "dead")],
        "b": [(0, "well"), (2, None), (3, "ill"), (3, "dead")],
        "c": [(0, "ill"), (0.7, ["well", "ill"]), (9, "dead")],
        "d": [(0, "well"), (2, "well"), (5, ["ill", "dead"])],
    }
    return pd.DataFrame(
        [(i, *row) for i in rows for row in rows[i]], columns=["id", "years", "seen"]
    )


@pytest.mark.parametrize("exact", [(2,), pytest.param((1, 2), marks=pytest.mark.slow)])
def test_exact_entries_equal_brute_force(exact):
    frame, initial = histories(), [0.7, 0.3, 0]
    frame = frame if len(exact) == 1 else frame[frame["id"].isin(["a", "b"])]
    model = ppl.HMM(
        STATES,
        {},
        known="seen",
        exact=[STATES[i] for i in exact],
        fixed={"rate": ILLNESS_DEATH},
        **KEYS,
    )
    wanted = []
    for name, rows in frame.groupby("id"):
        matrices = [multistate.watched_matrix(RATES, gap, exact) for gap in np.diff(rows["years"])]
        if name == "d":
            matrices[-1] = multistate.matrix(RATES, 3)
        # A row that does not say so is no entry.
        cells = [
            ["well", "ill"][: 3 - len(exact)] if cell is None else cell for cell in rows["seen"]
        ]
        wanted.append(multistate.paths(initial, matrices, multistate.log_possible(cells, STATES)))
    assert_equals(model.with_params(initial=initial, rate=RATES), frame, wanted)


@pytest.mark.slow
@pytest.mark.ci
def test_the_enumerated_program_has_the_same_density(x64):
    from numpyro.contrib import funsor

    fixed = {"rate": ILLNESS_DEATH}
    model = ppl.HMM(STATES, {}, known="seen", exact="dead", fixed=fixed, **KEYS)
    data, values = (
        model.prepare(histories()),
        {"initial": np.array([0.6, 0.3, 0.1]), "rate": generator(RATES)},
    )
    enumerated = funsor.enum(model.enumerated_program, -2)
    found = jax.jit(lambda values: funsor.log_density(enumerated, (data,), {}, values)[0])(values)
    wanted = jax.jit(lambda values: log_density(model.program, (data,), {}, values)[0])(values)
    np.testing.assert_allclose(found, wanted, rtol=1e-10)


@pytest.mark.slow
def test_with_every_state_exact_the_rates_are_moves_over_time_at_risk():
    model = ppl.HMM(
        STATES, {}, known="seen", exact=STATES, fixed={"rate": ILLNESS_DEATH}, priors="flat", **KEYS
    )
    frame = model.with_params(initial=[1, 0, 0], rate=RATES).simulate(multistate.visits(400, 5))
    after = frame.groupby("id")[["years", "seen"]].shift(-1)
    at_risk = (after["years"] - frame["years"]).groupby(frame["seen"]).sum()[STATES[:2]]
    moves = pd.crosstab(frame["seen"], after["seen"]).loc[STATES[:2], STATES]
    wanted = generator([*moves.div(at_risk, axis=0).to_numpy(), [0, 0, 0]])
    np.testing.assert_allclose(model.fit(frame).values["rate"], wanted, rtol=1e-6)
    np.testing.assert_allclose(wanted, generator(RATES), rtol=0.25)


@pytest.mark.slow
@pytest.mark.ci
def test_a_regular_grid_equals_the_plain_model():
    values = {"initial": [0.5, 0.5], "y_loc": [0, 2], "y_scale": [1, 0.7]}
    rates = [[0, 0.4], [0.8, 0]]
    plain = ppl.HMM(2, {"y": "normal"}, sequence="id", order="t", priors="flat")
    timed = ppl.HMM(2, {"y": "normal"}, sequence="id", time="t", priors="flat")
    known = plain.with_params(transition=multistate.matrix(rates, 1), **values)
    frame, same = known.simulate(n_sequences=30, length=40), timed.with_params(rate=rates, **values)
    assert same.score(frame) == pytest.approx(known.score(frame), rel=1e-12)
    assert same.decode(frame).equals(known.decode(frame))
    pd.testing.assert_frame_equal(same.forecast(frame, 3), known.forecast(frame, 3), atol=1e-10)
    pd.testing.assert_frame_equal(same.stationary(), known.stationary())
    pd.testing.assert_frame_equal(
        same.occupancy([0, 4]), known.occupancy([0, 4]), check_index_type=False
    )
    fit, other = timed.fit(frame), plain.fit(frame)
    assert fit.log_likelihood == pytest.approx(other.log_likelihood, abs=1e-5)
    np.testing.assert_allclose(fit.transition_matrix(), other.transition_matrix(), atol=1e-4)


@pytest.mark.slow
def test_censored_states_in_discrete_time_equal_brute_force():
    rng = np.random.default_rng(2)
    frame, values = ragged(rng, [1, 4, 6]), oracle.random_values(rng, 3)
    exact = []
    for _, rows in frame.groupby("id"):
        emission = oracle.normal(rows["y"], values["y_loc"], values["y_scale"])
        emission += multistate.log_possible(rows["seen"], STATES)
        exact.append(
            oracle.Paths(oracle.log(values["initial"]), oracle.log(values["transition"]), emission)
        )
    fit = ppl.HMM(STATES, {"y": "normal"}, known="seen", sequence="id").with_params(**values)
    assert_equals(fit, frame, exact)


def test_occupancy_stays_and_total_times_equal_their_definitions():
    fit = ppl.HMM(STATES, {}, known="seen", **KEYS).with_params(initial=[0.6, 0.4, 0], rate=RATES)
    over = fit.transition_matrix(time=[0, 2.5])
    np.testing.assert_allclose(over, [np.eye(3), multistate.matrix(RATES, 2.5)], atol=1e-14)
    np.testing.assert_allclose(fit.occupancy(2.5)["estimate"], [0.6, 0.4, 0] @ over.values[1])
    np.testing.assert_allclose(fit.dwell_times()["estimate"], [1 / 0.4, 1 / 0.7, np.inf])
    np.testing.assert_allclose(fit.stationary()["estimate"], [0, 0, 1], atol=1e-14)
    within, ever = (
        integrate.quad_vec(lambda t: multistate.matrix(RATES, t)[1], 0, end)[0] for end in (7, 400)
    )
    np.testing.assert_allclose(fit.total_time(7, start="ill")["estimate"], within)
    np.testing.assert_allclose(fit.total_time(start="ill")["estimate"], [*ever[:2], np.inf])

    steps = multistate.matrix(RATES, 1)
    fit = ppl.HMM(STATES, {}, known="seen").with_params(initial=[1, 0, 0], transition=steps)
    powers = np.array([np.linalg.matrix_power(steps, n) for n in range(400)])
    np.testing.assert_allclose(fit.transition_matrix(time=5), powers[5], atol=1e-14)
    np.testing.assert_allclose(fit.total_time(5)["estimate"], powers[:5, 0].sum(0))
    np.testing.assert_allclose(fit.total_time()["estimate"], [*powers[:, 0, :2].sum(0), np.inf])
