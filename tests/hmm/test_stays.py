"""Semi-Markov stays, against enumeration, a sum over every stay, and the plain model."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import log_softmax

import ppl_models as ppl
from tests.hmm import oracle

MODEL = ppl.HMM(3, "normal", dwell="negative_binomial")
POISSON = ppl.HMM(3, "normal", dwell="poisson")
KNOWN = {
    "initial": [0.5, 0.3, 0.2],
    "transition": np.array([[0, 0.3, 0.7], [0.5, 0, 0.5], [0.9, 0.1, 0]]),
    "y_loc": np.array([0.0, 2, 4]),
    "y_scale": np.ones(3),
}


def random_values(rng, spread=1.5):
    values = oracle.random_values(rng, 3, spread)
    moves = values["transition"] * (1 - np.eye(3))
    return values | {
        "transition": moves / moves.sum(1, keepdims=True),
        "dwell_mean": rng.lognormal(1, 2, 3),
        "dwell_concentration": rng.lognormal(0.5, 1, 3).clip(0.1),
    }


def factors(values, y):
    mean = values.get("dwell_mean", values.get("dwell_rate"))
    return (
        oracle.log(values["initial"]),
        oracle.log(values["transition"]),
        oracle.normal(y, values["y_loc"], values["y_scale"]),
        oracle.stay_lengths(mean, values.get("dwell_concentration"), len(y)),
    )


@pytest.mark.slow
@pytest.mark.ci
@settings(max_examples=15)
@given(
    st.integers(0, 2**32),
    st.lists(st.integers(1, 5), min_size=1, max_size=6),
    st.sampled_from([1.5, 300]),
)
def test_ragged_sequences_with_gaps_equal_brute_force(seed, lengths, spread):
    rng = np.random.default_rng(seed)
    values = random_values(rng, spread)
    values["dwell_mean"] = values["dwell_mean"].clip(max=30)
    data = [
        np.where(rng.random(n) < 0.2, np.nan, rng.choice(values["y_loc"], n) + rng.normal(size=n))
        for n in lengths
    ]
    data[0][0] = 0.0
    fit = MODEL.with_params(**values)
    exact = [oracle.StayPaths(*factors(values, y)) for y in data]
    np.testing.assert_allclose(
        fit.score_sequences(data), [paths.log_likelihood for paths in exact], rtol=1e-11, atol=1e-9
    )
    np.testing.assert_allclose(
        fit.state_probabilities(data), np.vstack([paths.smoothed for paths in exact]), atol=1e-9
    )
    for paths, (_, decoded) in zip(exact, fit.decode(data).groupby(level=0), strict=True):
        score = paths.scores[(paths.paths == decoded.to_numpy()).all(1)][0]
        assert score == pytest.approx(paths.scores.max(), rel=1e-11, abs=1e-6)


@pytest.mark.parametrize(
    ("runs", "apart", "mean", "concentration"),
    [
        pytest.param([700, 3, 200], 100, [2, 3, 4], [1e6] * 3, id="a stay far longer than usual"),
        pytest.param([2, 3], 1, [1000, 900, 500], [1e3] * 3, id="shorter than every stay"),
        pytest.param([500, 100, 300], 0.1, [300, 400, 20], [1, 0.5, 2], id="stays across lanes"),
        pytest.param([7, 20, 12] * 20, 1.5, [5, 20, 10], [0.3, 5, 50], id="many stays"),
    ],
)
def test_stays_of_any_length_are_exact(runs, apart, mean, concentration):
    path = np.repeat(np.arange(len(runs)) % 3, runs)
    y = apart * path + np.random.default_rng(0).normal(size=len(path))
    values = KNOWN | {
        "y_loc": apart * np.arange(3.0),
        "dwell_mean": mean,
        "dwell_concentration": concentration,
    }
    fit, (*chain, emissions, lengths) = MODEL.with_params(**values), factors(values, y)
    assert fit.score_sequences(y).item() == pytest.approx(
        oracle.forward_over_stays(*chain, emissions, lengths), rel=1e-9
    )
    on_path = np.where(np.eye(3)[fit.decode(y)], emissions, -1e9)
    assert oracle.forward_over_stays(*chain, on_path, lengths) == pytest.approx(
        oracle.forward_over_stays(*chain, emissions, lengths, np.max), rel=1e-9
    )


def test_geometric_stays_equal_the_plain_model():
    staying = np.array([0.9, 0.6, 0.97])
    matrix = np.diag(staying) + (1 - staying[:, None]) * KNOWN["transition"]
    plain = ppl.HMM(3, "normal").with_params(**KNOWN | {"transition": matrix})
    semi = MODEL.with_params(**KNOWN, dwell_mean=staying / (1 - staying), dwell_concentration=1)
    y = plain.simulate(length=900)
    assert semi.score_sequences(y).item() == pytest.approx(plain.score(y), rel=1e-12)
    np.testing.assert_allclose(semi.state_probabilities(y), plain.state_probabilities(y), atol=1e-9)
    assert semi.decode(y).equals(plain.decode(y))
    pd.testing.assert_frame_equal(semi.dwell_times(), plain.dwell_times())
    pd.testing.assert_frame_equal(semi.stationary(), plain.stationary())
    for quantity, spans in (("occupancy", [0, 1, 40]), ("total_time", [0, 1, 40, np.inf])):
        found, wanted = (getattr(fit, quantity)(spans) for fit in (semi, plain))
        pd.testing.assert_frame_equal(found, wanted, rtol=0, atol=1e-8)


@given(st.integers(0, 2**32), st.booleans())
def test_occupancy_is_the_sum_over_every_earlier_stay(seed, is_poisson):
    values, n_steps = random_values(np.random.default_rng(seed)), 60
    mean, concentration = values.pop("dwell_mean"), values.pop("dwell_concentration")
    fit = (
        POISSON.with_params(**values, dwell_rate=mean)
        if is_poisson
        else MODEL.with_params(**values, dwell_mean=mean, dwell_concentration=concentration)
    )
    lengths = oracle.stay_lengths(mean, None if is_poisson else concentration, n_steps)
    exactly, at_least = (np.exp(table).T for table in lengths)
    begins, wanted = [values["initial"]], []
    for step in range(n_steps):
        wanted.append((begins[::-1] * at_least[: step + 1]).sum(0))
        begins.append((begins[::-1] * exactly[: step + 1]).sum(0) @ values["transition"])
    found = fit.occupancy(range(n_steps))["estimate"].to_numpy().reshape(n_steps, 3)
    np.testing.assert_allclose(found, wanted, atol=1e-9)
    np.testing.assert_allclose(fit.total_time(n_steps)["estimate"], np.sum(wanted, 0), atol=1e-8)


def test_the_time_before_an_absorbing_state_is_the_sum_of_the_mean_stays():
    moves = [[0, 1, 0], [0, 0, 1], [0, 0, 1]]
    model = ppl.HMM(3, "normal", dwell="poisson", fixed={"transition": moves})
    fit = model.with_params(**KNOWN | {"transition": moves}, dwell_rate=[4, 9, 0])
    np.testing.assert_allclose(fit.total_time(start=0)["estimate"], [5, 10, np.inf])
    np.testing.assert_allclose(fit.total_time(100, start=0)["estimate"], [5, 10, 85])
    with pytest.raises(ppl.DataError, match="occupancy"):
        fit.transition_matrix(time=3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dwell": "poison"}, "poisson"),
        ({"dwell": "poisson", "time": "t"}, "time="),
        ({"dwell": "poisson", "initial": "stationary"}, "stationary"),
        ({"dwell": "poisson", "fixed": {"transition": [[0.5, 0.5], [1, 0]]}}, "diagonal"),
        ({"dwell": "poisson", "states": 1}, "two states"),
        ({"dwell": "poisson", "emissions": ppl.Emission("normal", ar=1)}, "ar="),
    ],
)
def test_what_stays_cannot_mean_is_refused(options, message):
    with pytest.raises(ppl.DataError, match=message):
        ppl.HMM(**{"states": 2, "emissions": "normal"} | options)


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("model", [MODEL, POISSON], ids=["negative_binomial", "poisson"])
def test_the_gradient_equals_that_of_a_sum_over_every_stay(model):
    rng = np.random.default_rng(1)
    data = [np.repeat(rng.normal(0, 2, n), 9) + rng.normal(size=9 * n) for n in (30, 1, 8)]
    target = ppl.HMM(3, "normal", dwell=model.dwell, priors="flat").bind(data).target
    position = rng.normal(0, 0.5, target.size)

    def exact(position):
        values = target.constrain(position)
        return sum(oracle.forward_over_stays(*factors(values, y)) for y in data)

    found = target.evaluate(position, jacobian=0)
    steps = 1e-5 * np.eye(target.size)
    slopes = [(exact(position + step) - exact(position - step)) / 2e-5 for step in steps]
    assert found.value == pytest.approx(exact(position), rel=1e-11)
    np.testing.assert_allclose(found.gradient, slopes, rtol=1e-5, atol=1e-5)


@pytest.mark.slow
def test_covariates_choose_the_next_state_and_an_absorbing_state_never_ends():
    rng, nan = np.random.default_rng(2), np.nan
    fixed = {"transition": [[0, nan, nan], [nan, 0, nan], [0, 0, 1]]}
    model = ppl.HMM(3, {"y": "normal"}, transition="x", dwell="poisson", fixed=fixed)
    frame = pd.DataFrame({"y": [0.1, 2.2, 0.3, 1.9, 4.2, 3.6, 4.1], "x": rng.normal(size=7)})
    allowed = np.array(fixed["transition"]) != 0
    coef = rng.normal(size=(3, 2, 3)) * allowed[:, None]
    coef -= allowed[:, None] * coef.sum(-1, keepdims=True) / allowed.sum(1)[:, None, None]
    known = {name: KNOWN[name] for name in ("initial", "y_loc", "y_scale")}
    fit = model.with_params(frame, **known, transition_coef=coef, dwell_rate=[1, 2, 0])
    logits = coef[:, 0] + frame["x"].to_numpy()[:-1, None, None] * coef[:, 1]
    initial, _, emissions, lengths = factors(KNOWN | {"dwell_rate": [1, 2, 3]}, frame["y"])
    lengths[0][2], lengths[1][2] = -np.inf, 0
    moves = log_softmax(np.where(allowed, logits, -np.inf), -1)
    exact = oracle.StayPaths(initial, moves, emissions, lengths)
    assert fit.score(frame) == pytest.approx(exact.log_likelihood, rel=1e-10)
    np.testing.assert_allclose(fit.state_probabilities(frame), exact.smoothed, atol=1e-9)
    assert fit.dwell_times({"x": 0})["estimate"].tolist() == [2, 3, np.inf]


@pytest.mark.slow
def test_drawn_paths_simulations_and_forecasts_follow_the_model():
    values, y = KNOWN | {"dwell_rate": np.array([1.0, 4, 2])}, [0.5, 1.4, 1.1, 2.9]
    fit, exact = POISSON.with_params(**values), oracle.StayPaths(*factors(values, y))
    drawn = 3 ** np.arange(3, -1, -1) @ fit.sample_paths(y, 20_000).to_numpy()
    assert np.abs(np.bincount(drawn, minlength=81) / 20_000 - exact.weights).max() < 0.012

    path = fit.simulate(length=40_000, states=True)["hidden_state"]
    stays = path.groupby((path != path.shift()).cumsum()).agg(["first", "size"])
    moments = stays.groupby("first")["size"].agg(["mean", "var"])
    np.testing.assert_allclose(moments, [[2, 1], [5, 4], [3, 2]], rtol=0.1)

    ahead = oracle.StayPaths(*factors(values, [*y, np.nan, np.nan, np.nan])).smoothed[4:]
    forecast = fit.forecast(y, 3, prob=0.5)
    np.testing.assert_allclose(forecast.filter(like="state_"), ahead, atol=1e-9)
    below = oracle.stats.norm.cdf(forecast[["y_lower"]].to_numpy() - values["y_loc"])
    np.testing.assert_allclose((ahead * below).sum(1), 0.25, atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_default_fit_finds_the_stays_and_beats_the_plain_model(seed):
    truth = POISSON.with_params(**KNOWN | {"y_loc": [0, 1.2, 2.4]}, dwell_rate=[9, 29, 19])
    y = truth.simulate(length=3000, seed=seed)
    fit = POISSON.fit(y, seed=seed)
    assert fit.log_likelihood > truth.score(y)
    np.testing.assert_allclose(fit.params["dwell_rate"], [9, 29, 19], rtol=0.15)
    assert fit.n_parameters == 2 + 3 + 3 + 6
    assert fit.bic < ppl.HMM(3, "normal").fit(y).bic - 50


@pytest.mark.slow
@pytest.mark.ci
def test_default_nuts_converges_on_the_earthquakes(shared):
    quakes = shared.data("earthquakes.csv")
    fit = ppl.HMM(2, {"n": "poisson"}, dwell="negative_binomial").fit(quakes, method="nuts")
    assert fit.summary()["r_hat"].max() < 1.01
    quiet, active = fit.summary("n_rate")[["eti89_lb", "eti89_ub"]].to_numpy()
    assert quiet[1] < quakes["n"].mean() < active[0]


def test_vague_stays_do_not_decide_which_state_is_which():
    rng, labels = np.random.default_rng(0), MODEL.bind(np.arange(9.0)).labels
    pivot = KNOWN | {"dwell_mean": [2, 40, 9], "dwell_concentration": [90, 1, 0.1]}
    pivot = {name: np.array(value, float) for name, value in pivot.items()}
    pivot["y_loc"] = 4 + np.array([-0.3, 0, 0.3])
    draws = {name: np.repeat(value[None], 500, 0) for name, value in pivot.items()}
    draws["initial"][:], draws["transition"][:] = 1 / 3, (1 - np.eye(3)) / 2
    draws["y_loc"] += rng.normal(0, 0.03, (500, 3))
    draws |= {name: rng.lognormal(1, 2, (500, 3)) for name in ("dwell_mean", "dwell_concentration")}
    shuffled = labels.permute(draws, rng.permuted(np.tile(np.arange(3), (500, 1)), axis=1))
    np.testing.assert_array_equal(labels.align(shuffled, pivot)[0]["y_loc"], draws["y_loc"])
