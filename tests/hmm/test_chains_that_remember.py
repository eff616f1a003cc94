"""Semi-Markov stays and Hamilton's autoregression, through the whole workflow."""

import functools

import jax
import numpy as np
import pytest
from numpyro.contrib.funsor import enum
from numpyro.contrib.funsor import log_density as enumerated_log_density
from numpyro.infer.util import log_density

import ppl_models as ppl
from tests.cluster.frames import assert_same_fit, cut

KEYS = {"sequence": "id", "order": "t"}
SHARED = {"initial": [0.4, 0.6], "y_loc": [0, 3], "y_scale": [1, 0.7]}
TRUTHS = {
    "stays": (
        ppl.HMM(2, "normal", dwell="negative_binomial", **KEYS),
        {"dwell_mean": [3, 5], "dwell_concentration": [2, 3]},
    ),
    "autoregression": (
        ppl.HMM(2, ppl.Emission("normal", ar=2), **KEYS),
        {"transition": [[0.8, 0.2], [0.3, 0.7]], "y_ar": [[0.5, 0.2], [0.1, -0.3]]},
    ),
}

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("name", TRUTHS)]


def simulated(name, n_sequences=12, length=80):
    model, own = TRUTHS[name]
    return model.with_params(**SHARED, **own).simulate(n_sequences=n_sequences, length=length)


@functools.cache
def fitted(name):
    return TRUTHS[name][0].fit(simulated(name))


@pytest.mark.ci
def test_the_enumerated_program_has_the_same_density(name, x64):
    model = TRUTHS[name][0]
    data = model.prepare(simulated(name).iloc[[*range(5), *range(80, 84)]])
    values = {key: value for key, value in fitted(name).values.items() if data.parameters[key].size}
    enumerated = enum(model.enumerated_program, -2)
    assert jax.jit(lambda: enumerated_log_density(enumerated, (data,), {}, values)[0])() == (
        pytest.approx(jax.jit(lambda: log_density(model.program, (data,), {}, values)[0])())
    )


def test_a_fit_recovers_the_truth_and_its_checks_pass(name):
    fit = fitted(name)
    errors = fit.summary()
    truth = TRUTHS[name][0].with_params(**SHARED, **TRUTHS[name][1])
    assert fit.trustworthy and 0 < fit.log_likelihood - truth.score(simulated(name)) < len(errors)
    assert fit.score_samples().sum() == pytest.approx(fit.log_likelihood)
    assert abs(fit.residuals()["y"].std() - 1) < 0.07
    assert fit.problem.checks("step").unit == "step_ahead"
    assert -2 * len(errors) < fit.loo().elpd - fit.log_likelihood < 0


def test_every_plot_draws(name):
    fit = fitted(name)
    for plot in (fit.plot_states, fit.plot_transitions, fit.plot_emissions, fit.plot_residuals):
        assert np.ravel(plot())[0].has_data()


def test_dask_gives_the_same_iterates(name):
    model, frame = TRUTHS[name][0], simulated(name)
    options = {"init": fitted(name).values | {"y_loc": [1, 2]}, "max_iter": 3, "tol": 0}
    with pytest.warns(ppl.FitWarning):
        assert_same_fit(model.fit(cut(frame, 480), **options), model.fit(frame, **options))


def test_one_model_for_each_key(name):
    frame = simulated(name, 24)
    fits = TRUTHS[name][0].fit(frame.assign(half=frame["id"] // 12), by="half")
    alone = TRUTHS[name][0].fit(frame[frame["id"] >= 12])
    assert fits[1].log_likelihood == pytest.approx(alone.log_likelihood, abs=1e-3)


def test_nuts_is_calibrated(name):
    frame = simulated(name, 1, 100)
    assert ppl.calibrate(TRUTHS[name][0], frame, replicates=40, draws=200, chains=1).passed
