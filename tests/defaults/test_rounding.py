"""A rounded value has a probability of at most 1, so no label wins by a spike on it."""

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpyro.contrib.funsor import enum, log_density
from scipy import stats

import ppl_models as ppl
from ppl_models.execution.parts import Parts
from ppl_models.observations.rounding import Rounding, limited
from ppl_models.tables import statistics


def answers():
    rng = np.random.default_rng(0)
    group = rng.integers(0, 2, 600)
    return rng.normal(2.2 + 1.6 * group[:, None], 0.9, (600, 5)).round().clip(1, 5)


def rounding_of(values, weights=None):
    parts = Parts([(np.array([values], float), weights)])
    return Rounding.of(parts, statistics.moments(parts))


@given(st.floats(1e-3, 1e3), st.floats(-1e3, 1e3), st.integers(0, 10**6))
def test_the_step_is_found_in_any_units(step, offset, seed):
    values = offset + step * np.random.default_rng(seed).integers(0, 6, 100)
    assert rounding_of(values).least_sd == pytest.approx(step / np.sqrt(2 * np.pi), rel=1e-6)


def test_the_step_passes_over_an_imputed_value_and_needs_ties():
    assert rounding_of([1, 2, 3, 3.27, 4, 5] * 3).least_sd == pytest.approx(0.4, abs=0.01)
    assert rounding_of([1, 2, 3]).least_sd == 0
    assert rounding_of([1, 2, 3], np.array([1.0, 2, 1])).least_sd == pytest.approx(0.4, abs=0.01)


@pytest.mark.parametrize("n_values", [30, 300, 10_000])
@pytest.mark.parametrize("n_levels", [2, 9])
def test_normals_on_the_floor_gain_less_than_the_price_of_two_labels(n_values, n_levels):
    (sd,) = rounding_of(np.arange(n_values) % n_levels).least_sd
    means = np.linspace(0, n_levels - 1, 801)[:, None]
    total = stats.norm(means, sd).pdf(np.arange(n_levels)).sum(1).max()
    assert n_values * np.log(total) < 3 * np.log(n_values)


@pytest.mark.parametrize(
    ("levels", "suited"),
    [
        ([0, 1], "'bernoulli'"),
        ([1, 2], "'categorical'"),
        (range(5), "'categorical' or 'poisson'"),
        (range(14), "'poisson' or 'negative_binomial'"),
        (np.arange(40) / 10, ""),
    ],
)
def test_a_plainly_discrete_column_is_given_a_family(levels, suited):
    assert rounding_of(np.repeat(levels, 20)).suited == (suited,)


def test_the_limit_leaves_a_likely_value_alone_and_stops_at_certainty(x64):
    probabilities = np.array([1e-9, 0.5, 0.9, 1.2, 1e9])
    found = np.exp(jax.jit(limited)(np.log(probabilities / 0.25), 0.25 / np.sqrt(2 * np.pi))) * 0.25
    np.testing.assert_allclose(found, [1e-9, 0.5, 0.9, 1, 1], rtol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("covariance", [pytest.param("diagonal", marks=pytest.mark.ci), "full"])
def test_survey_answers_give_their_two_groups(covariance):
    best = ppl.select([ppl.GaussianMixture(k, covariance) for k in range(1, 7)], answers()).best
    assert best.model.n_components == 2
    assert "'categorical' family" in str(best.diagnose())


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        *(ppl.GaussianMixture(3, kind) for kind in ("full", "tied", "diagonal", "spherical")),
        ppl.DeepGaussianMixture(3, 2),
        ppl.HMM(3, {tuple("ABCDEFG"): "multivariate_normal"}),
    ],
    ids=repr,
)
def test_binary_ratings_have_no_positive_log_likelihood(shared, model):
    fit = model.fit(shared.data("carcinoma.csv"))
    assert fit.log_likelihood < 0
    assert "discrete" in fit.diagnose().codes


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    [
        *("normal", "student_t", "log_normal", "beta", "von_mises", dist.Laplace),
        pytest.param("gamma", marks=pytest.mark.ci),
        ppl.Emission("normal", scale="x"),
    ],
    ids=repr,
)
def test_no_family_gains_by_a_spike(family):
    levels = answers()[:, 0]
    frame = pd.DataFrame({"y": levels / 6, "x": np.arange(600) % 2})
    fit = ppl.HMM(5, {"y": family}).fit(frame)
    # No model of independent answers does much better than their own frequencies.
    counts = np.unique(levels, return_counts=True)[1]
    gain = fit.log_likelihood - 600 * np.log(6) - counts @ np.log(counts / 600)
    # A Laplace's sharp peak leaves it more mass on the grid than a normal of the same height.
    assert gain < (0.25 * 600 if family is dist.Laplace else 40)


@pytest.mark.slow
@pytest.mark.parametrize("n_rows", [300, 5000])
def test_one_rounded_normal_is_not_cut_into_spikes(n_rows):
    y = np.random.default_rng(1).normal(0, 0.9, n_rows).round()
    assert ppl.select([ppl.GaussianMixture(k) for k in (1, 3, 5)], y).best.model.n_components == 1


@pytest.mark.slow
def test_the_enumerated_program_has_the_same_limit_and_known_parameters_have_none(x64):
    y, model = np.array([1.0, 1, 2, 3, 3, 1]), ppl.HMM(2, "gamma")
    values = {
        "initial": np.array([0.5, 0.5]),
        "transition": np.full((2, 2), 0.5),
        "y_concentration": np.array([1e4, 4.0]),
        "y_rate": np.array([1e4, 2.0]),
    }
    densities = np.exp(dist.Gamma(values["y_concentration"], values["y_rate"]).log_prob(y[:, None]))
    plain, capped = (np.log(part.mean(1)).sum() for part in (densities, np.minimum(densities, 1)))
    assert model.with_params(y, **values).score() == pytest.approx(plain)
    draws = {name: value[None] for name, value in values.items()}
    assert model.bind(y).log_likelihoods(draws)[0] == pytest.approx(capped)
    enumerated = enum(model.enumerated_program, -2)
    both = (log_density(p, (model.prepare(y),), {}, values)[0] for p in (enumerated, model.program))
    assert next(both) == pytest.approx(next(both))


def test_a_collapsed_fit_is_ranked_last():
    y = np.where(np.arange(200) < 100, 0, np.random.default_rng(2).normal(5, 1, 200))
    with pytest.warns(ppl.FitWarning, match="should not be trusted"):
        table = ppl.select({k: ppl.HMM(k, "normal") for k in (2, 1)}, y).table
    assert table.index.tolist() == [1, 2]
    assert table["bic"].is_monotonic_decreasing
