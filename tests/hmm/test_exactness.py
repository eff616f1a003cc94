"""Likelihoods, smoothers and paths through the public calls, against enumeration of all paths."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import log_softmax

import ppl_models as ppl
from ppl_models.execution.mapping import one_draw
from tests.hmm import oracle

MODEL = ppl.HMM(3, "normal")
LEFT_TO_RIGHT = {
    "initial": [1, 0],
    "transition": [[0.8, 0.2], [0, 1]],
    "y_loc": [0, 100],
    "y_scale": [1, 1],
}


def left_out(fit):
    return next(iter(next(fit.problem.checks("step").pointwise(one_draw(fit.values))).values()))[0]


@settings(max_examples=60)
@given(
    st.integers(0, 2**32),
    st.lists(st.integers(1, 6), min_size=1, max_size=12),
    st.sampled_from([1.5, 300]),
    st.booleans(),
)
def test_ragged_sequences_with_gaps_equal_brute_force(seed, lengths, spread, zeros):
    rng = np.random.default_rng(seed)
    values = oracle.random_values(rng, 3, spread)
    if zeros:
        values["transition"] = np.triu(values["transition"]) / np.triu(values["transition"]).sum(
            1, keepdims=True
        )
    data = [
        np.where(rng.random(n) < 0.2, np.nan, rng.choice(values["y_loc"], n) + rng.normal(size=n))
        for n in lengths
    ]
    data[0][0] = 0.0
    fit, exact = MODEL.with_params(data, **values), [oracle.paths_of(values, y) for y in data]

    assert fit.score(data) == pytest.approx(
        sum(paths.log_likelihood for paths in exact), rel=1e-12, abs=1e-9
    )
    np.testing.assert_allclose(
        fit.score_sequences(data), [paths.log_likelihood for paths in exact], rtol=1e-12, atol=1e-9
    )
    np.testing.assert_allclose(
        fit.state_probabilities(data), np.vstack([paths.smoothed for paths in exact]), atol=1e-9
    )
    filtered = [
        oracle.paths_of(values, y[: t + 1]).smoothed[-1] for y in data for t in range(len(y))
    ]
    np.testing.assert_allclose(fit.state_probabilities(data, kind="filtered"), filtered, atol=1e-9)
    # Gaps can make paths tie, so compare the score of the path rather than the path.
    for paths, (_, decoded) in zip(exact, fit.decode(data).groupby(level=0), strict=True):
        assert paths.scores[(paths.paths == decoded.to_numpy()).all(1)][0] == pytest.approx(
            paths.scores.max(), rel=1e-12, abs=1e-9
        )
    without = [
        paths.log_likelihood
        - oracle.paths_of(values, np.where(np.arange(len(y)) == t, np.nan, y)).log_likelihood
        for y, paths in zip(data, exact, strict=True)
        for t in np.flatnonzero(~np.isnan(y))
    ]
    np.testing.assert_allclose(left_out(fit), without, rtol=1e-9, atol=1e-8)


@pytest.mark.slow
@pytest.mark.ci
@given(st.integers(0, 2**32))
def test_covariates_and_two_channels_equal_brute_force(seed):
    rng = np.random.default_rng(seed)
    ids = np.repeat([0, 1, 2], [5, 1, 6])
    frame = pd.DataFrame(
        {
            "id": ids,
            "group": rng.normal(size=3)[ids],
            "x": rng.normal(size=12),
            "y": rng.normal(size=12),
            "s": rng.integers(2, size=12) * 1.0,
        }
    )
    frame.loc[[1, 7], "y"] = frame.loc[[7, 9], "s"] = np.nan
    first, moves, probs = (
        rng.normal(size=(2, 3)),
        rng.normal(size=(3, 2, 3)),
        rng.dirichlet([1, 1], 3),
    )
    model = ppl.HMM(
        3, {"y": "normal", "s": "categorical"}, initial="group", transition="x", sequence="id"
    )
    fit = model.with_params(
        initial_coef=first,
        transition_coef=moves,
        y_loc=[-1, 0, 1],
        y_scale=[1, 2, 1],
        s_probs=probs,
    )

    exact = []
    for _, rows in frame.groupby("id"):
        symbols = np.array(
            [np.zeros(3) if np.isnan(s) else np.log(probs[:, int(s)]) for s in rows["s"]]
        )
        log_moves = log_softmax(
            moves[:, 0] + rows["x"].to_numpy()[:-1, None, None] * moves[:, 1], -1
        )
        exact.append(
            oracle.Paths(
                log_softmax(first[0] + rows["group"].iloc[0] * first[1]),
                log_moves,
                oracle.normal(rows["y"], [-1, 0, 1], [1, 2, 1]) + symbols,
            )
        )
    assert fit.score(frame) == pytest.approx(sum(paths.log_likelihood for paths in exact), abs=1e-9)
    np.testing.assert_allclose(
        fit.state_probabilities(frame), np.vstack([paths.smoothed for paths in exact]), atol=1e-9
    )
    np.testing.assert_array_equal(
        fit.decode(frame), np.concatenate([paths.viterbi for paths in exact])
    )
    np.testing.assert_allclose(
        fit.transition_matrix(frame)[0],
        np.exp(log_softmax(moves[:, 0] + frame["x"][0] * moves[:, 1], -1)),
    )


@pytest.mark.parametrize("y", [[0, 100, 50], [100, 0], [0, 100, *[49.9] * 8]])
@pytest.mark.parametrize(
    "chain", [{}, {"initial": [0.5, 0.5]}, {"transition": [[0.9, 0.1], [0.2, 0.8]]}]
)
def test_far_apart_emissions_do_not_underflow(y, chain):
    values = LEFT_TO_RIGHT | chain
    fit, exact = ppl.HMM(2, "normal").with_params(**values), oracle.paths_of(values, y)
    assert fit.score(y) == pytest.approx(exact.log_likelihood, rel=1e-13)
    np.testing.assert_allclose(fit.state_probabilities(y), exact.smoothed, atol=1e-9)


def test_a_state_that_underflows_can_still_win():
    values = LEFT_TO_RIGHT | {"initial": [0.5, 0.5], "transition": np.eye(2)}
    y = np.array([60, *[49.9] * 500, 60])
    fit = ppl.HMM(2, "normal").with_params(**values)
    assert fit.score(y) == pytest.approx(np.log(0.5) + oracle.normal(y, [0], [1]).sum(), rel=1e-13)
    assert (fit.decode(y) == 0).all()


@pytest.mark.parametrize(("n_states", "stay"), [(3, 0.9), (3, 1 - 1e-9), (24, 0.9)])
def test_a_sequence_cut_into_lanes_is_exact_however_slowly_it_forgets(n_states, stay):
    rng = np.random.default_rng(0)
    values = oracle.random_values(rng, n_states, 0.02) | {"y_scale": np.ones(n_states)}
    values["transition"] = stay * np.eye(n_states) + (1 - stay) * values["transition"]
    y, fit = rng.normal(size=1000), ppl.HMM(n_states, "normal").with_params(**values)
    logs = (
        oracle.log(values["initial"]),
        oracle.log(values["transition"]),
        oracle.normal(y, values["y_loc"], values["y_scale"]),
    )
    total = oracle.forward(*logs)
    assert fit.score(y) == pytest.approx(total, abs=1e-9)
    for step in (0, 62, 63, 500):
        clamped = logs[2].copy()
        clamped[step, 1:] = -np.inf
        assert fit.state_probabilities(y).iloc[step, 0] == pytest.approx(
            np.exp(oracle.forward(*logs[:2], clamped) - total), abs=1e-9
        )
    best = logs[0] + logs[2][0]
    for row in logs[2][1:]:
        best = (best[:, None] + logs[1]).max(0) + row
    path = fit.decode(y).to_numpy()
    assert logs[0][path[0]] + logs[1][path[:-1], path[1:]].sum() + logs[2][
        np.arange(1000), path
    ].sum() == pytest.approx(best.max(), abs=1e-9)


@pytest.mark.slow
@pytest.mark.ci
def test_a_million_steps_equal_a_log_space_reference():
    values = oracle.random_values(np.random.default_rng(1), 3)
    y = np.random.default_rng(2).normal(0, 2, 1_000_000)
    exact = oracle.forward(
        oracle.log(values["initial"]),
        oracle.log(values["transition"]),
        oracle.normal(y, values["y_loc"], values["y_scale"]),
    )
    assert MODEL.with_params(**values).score(y) == pytest.approx(exact, rel=1e-12)


def test_icl_adds_the_entropy_of_the_paths():
    values, y = oracle.random_values(np.random.default_rng(3), 3), [0.3, -1, 2, 0.5]
    fit, weights = MODEL.with_params(y, **values), oracle.paths_of(values, y).weights
    assert fit.icl - fit.bic == pytest.approx(-2 * weights @ np.log(weights))


def test_simulation_follows_the_parameters():
    values = oracle.random_values(np.random.default_rng(4), 3)
    frame = (
        ppl.HMM(3, "normal", sequence="id")
        .with_params(**values)
        .simulate(n_sequences=4000, length=15, states=True)
    )
    path = frame["hidden_state"].to_numpy().reshape(-1, 15)
    np.testing.assert_allclose(np.bincount(path[:, 0]) / 4000, values["initial"], atol=0.03)
    np.testing.assert_allclose(
        pd.crosstab(path[:, :-1].ravel(), path[:, 1:].ravel(), normalize="index"),
        values["transition"],
        atol=0.02,
    )
    np.testing.assert_allclose(
        frame.groupby("hidden_state")["y"].agg(["mean", "std"]).T,
        [values["y_loc"], values["y_scale"]],
        atol=0.07,
    )
