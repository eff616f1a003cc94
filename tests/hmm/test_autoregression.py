"""Hamilton's switching autoregression, against enumeration and his published fit."""

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ppl_models as ppl
from ppl_models.core.newton import Joined
from ppl_models.core.parameters import conditioned
from ppl_models.observations.autoregressive import has_whole_past
from tests.hmm import oracle

MODEL = ppl.HMM(2, {"y": ppl.Emission("normal", ar=2)})
KNOWN = {
    "initial": np.array([0.3, 0.7]),
    "transition": np.array([[0.8, 0.2], [0.1, 0.9]]),
    "y_loc": np.array([-1.0, 2]),
    "y_scale": np.array([1, 0.6]),
    "y_ar": np.array([[0.5, 0.2], [0.7, -0.4]]),
}


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text("x-", min_size=1, max_size=8), min_size=1, max_size=3), st.integers(1, 4))
def test_a_whole_past_needs_a_run_of_values_within_one_sequence(sequences, order):
    y = np.array([[1.0 if mark == "x" else np.nan] for mark in "".join(sequences)])
    steps = np.concatenate([np.arange(len(marks)) for marks in sequences])
    expected = any("x" * (order + 1) in marks for marks in sequences)
    assert has_whole_past(y, steps, order) == expected


def hamilton(**options):
    emission = ppl.Emission("normal", ar=4, shared=["scale", "ar"])
    return ppl.HMM(2, {"rgnp": emission}, initial="stationary", **options)


def paths_of(values, y, means=None):
    y = np.asarray(y, float)
    means = np.tile(values["y_loc"], (len(y), 1)) if means is None else means
    chain = oracle.log(values["initial"]), oracle.log(values["transition"])
    return oracle.AutoregressivePaths(*chain, y, means, values["y_ar"], values["y_scale"])


@pytest.mark.slow
@pytest.mark.ci
@settings(max_examples=20)
@given(
    st.integers(0, 2**32),
    st.lists(st.integers(1, 8), min_size=1, max_size=3),
    st.sampled_from([1.5, 300]),
)
def test_ragged_sequences_with_gaps_equal_brute_force(seed, lengths, spread):
    rng = np.random.default_rng(seed)
    values = oracle.random_values(rng, 2, spread) | {"y_ar": rng.normal(0, 0.5, (2, 2))}
    data = [
        np.where(rng.random(n) < 0.1, np.nan, rng.choice(values["y_loc"], n) + rng.normal(size=n))
        for n in lengths
    ]
    data.append(rng.normal(size=8))
    fit, exact = MODEL.with_params(**values), [paths_of(values, y) for y in data]
    np.testing.assert_allclose(
        fit.score_sequences(data), [paths.log_likelihood for paths in exact], rtol=1e-11, atol=1e-9
    )
    np.testing.assert_allclose(
        fit.state_probabilities(data), np.vstack([paths.smoothed for paths in exact]), atol=1e-9
    )
    for paths, (_, decoded) in zip(exact, fit.decode(data).groupby(level=0), strict=True):
        score = paths.scores[(paths.paths == decoded.to_numpy()).all(1)][0]
        assert score == pytest.approx(paths.scores.max(), rel=1e-11, abs=1e-9)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("poisson", {"ar": 1}, "location"),
        ("normal", {"ar": -1}, "ar"),
        ("normal", {"ar": 1.5}, "ar"),
        ("normal", {"ar": 30}, "limit"),
        ("normal", {"ar": 1, "loc": "lag(y)"}, "lag"),
    ],
)
def test_what_an_autoregression_cannot_mean_is_refused(family, options, message):
    with pytest.raises(ppl.DataError, match=message):
        ppl.HMM(2, ppl.Emission(family, **options))


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize(
    ("options", "offset"),
    [
        ({"ar": 2}, 0),
        ({"ar": 3, "shared": ["scale", "ar"]}, 1e7),
        ({"ar": 2, "loc": "x + group", "shared": ["x"]}, 1e4),
        ({"ar": 1, "loc": "s(x)"}, 0),
    ],
)
def test_the_m_step_from_sums_equals_newtons_on_the_rows(x64, options, offset):
    rng = np.random.default_rng(options["ar"])
    y = np.where(rng.random(120) < 0.05, np.nan, offset + rng.normal(size=120))
    frame = pd.DataFrame({"y": y, "x": rng.normal(size=120), "group": rng.choice(["a", "b"], 120)})
    bound = ppl.HMM(2, {"y": ppl.Emission("normal", **options)}).bind(frame)
    (channel,), (rows,), parameters = bound.channels, bound.rows.tables, bound.parameters
    values = bound.target.constrain(rng.normal(0, 0.3, bound.target.size))
    weights = rng.dirichlet(np.ones(2 ** (options["ar"] + 1)), len(rows.y))

    def gain(changed):
        return (weights * channel.log_density(values | changed, parameters, rows)).sum()

    @jax.jit
    def both(values):
        own = Joined(channel.named(channel.pick(conditioned(parameters, values))))
        sums = channel.statistics(values, parameters, rows, weights)
        return channel.maximum(values, sums, parameters, 2), own.improve(gain, values, 2)[0]

    assert channel.has_closed_form
    found, wanted = both(values)
    for name in wanted:
        np.testing.assert_allclose(
            found[name] - values[name], wanted[name] - values[name], rtol=1e-5, atol=1e-6
        )
        assert np.abs(found[name] - values[name]).max() > 0.01


@pytest.mark.slow
@pytest.mark.ci
def test_the_gradient_with_a_regression_for_the_mean_equals_brute_force():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"y": rng.normal(size=7), "x": rng.normal(size=7)})
    model = ppl.HMM(3, {"y": ppl.Emission("normal", ar=2, loc="x")}, priors="flat")
    target = model.bind(frame).target
    position = rng.normal(0, 0.3, target.size)

    def exact(position):
        values = target.constrain(position)
        means = np.c_[np.ones(7), frame["x"]] @ values["y_loc_coef"].T
        return paths_of(values, frame["y"], means).log_likelihood

    found = target.evaluate(position, jacobian=0)
    steps = 1e-5 * np.eye(target.size)
    slopes = [(exact(position + step) - exact(position - step)) / 2e-5 for step in steps]
    assert found.value == pytest.approx(exact(position), rel=1e-11)
    np.testing.assert_allclose(found.gradient, slopes, rtol=1e-5, atol=1e-6)


@pytest.mark.slow
def test_simulations_have_normal_residuals_and_forecasts_the_exact_mean():
    fit = MODEL.with_params(**KNOWN)
    residuals = fit.residuals(fit.simulate(length=20_000))["y"]
    assert residuals.isna().sum() == 2
    assert abs(residuals.mean()) < 0.03 and abs(residuals.std() - 1) < 0.02
    assert max(abs(residuals.autocorr(lag)) for lag in (1, 2, 3)) < 0.03

    y = [0.3, 2.5, -0.8, 1.0, 0.4]
    exact = paths_of(KNOWN, [*y, np.nan, np.nan])
    loc = KNOWN["y_loc"][exact.paths]
    deviations = np.array([*y, 0, 0]) - loc
    for t in (5, 6):
        deviations[:, t] = (KNOWN["y_ar"][exact.paths[:, t]] * deviations[:, [t - 1, t - 2]]).sum(1)
    forecast = fit.forecast(y, 2)
    np.testing.assert_allclose(forecast.filter(like="state_"), exact.smoothed[5:], atol=1e-9)
    np.testing.assert_allclose(
        forecast["y_mean"], exact.weights @ (loc + deviations)[:, 5:], atol=0.03
    )


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("seed", range(4))
def test_hamilton_1989(shared, seed):
    published = shared.reference("published")
    answer = published["statsmodels 0.15.0"]["hamilton"]
    fit = hamilton(priors="flat").fit(shared.data("rgnp.csv"), seed=seed)
    assert fit.log_likelihood == pytest.approx(answer["log_likelihood"], abs=1e-4)
    assert fit.n_parameters == 9
    lags = [f"ar.L{lag}" for lag in range(1, 5)]
    np.testing.assert_allclose(
        fit.params["rgnp_ar"][0], [answer["estimates"][lag] for lag in lags], atol=1e-3
    )
    np.testing.assert_allclose(
        fit.state_probabilities()[0][4:], answer["smoothed_low_growth_from_row_4"], atol=1e-3
    )
    np.testing.assert_allclose(
        fit.summary().filter(like="rgnp_ar", axis=0)["sd"][:4].astype(float),
        [answer["standard_errors"][lag] for lag in lags],
        rtol=0.02,
    )


@pytest.mark.slow
@pytest.mark.ci
def test_default_nuts_converges_on_hamiltons_series(shared):
    fit = hamilton().fit(shared.data("rgnp.csv"), method="nuts")
    assert fit.summary()["r_hat"].max() < 1.01
