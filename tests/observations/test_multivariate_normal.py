"""The shared multivariate normal, against SciPy and row-by-row formulas."""

import functools

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

from ppl_models.core.parameters import Elementwise
from ppl_models.core.parameters.covariances import Covariances
from ppl_models.observations import multivariate_normal as normal

log_density = jax.jit(normal.log_density, static_argnames="has_missing")
expected_moments = jax.jit(normal.expected_moments, static_argnames="has_missing")
maximise = jax.jit(normal.maximise)


@pytest.fixture(autouse=True)
def double_precision():
    with jax.enable_x64():
        yield


def example(has_missing, n_rows=601, n_columns=3, offset=0.0):
    """The rows fill several blocks, some of one pattern of missing cells and some of several."""
    rng = np.random.default_rng(0)
    roots = rng.normal(size=(2, n_columns, n_columns))
    covariance = roots @ roots.mT + np.eye(n_columns)
    y = offset + rng.normal(size=(n_rows, n_columns)) @ roots[0]
    y[::17] = np.nan
    if has_missing:
        y[rng.random(y.shape) < 0.1] = np.nan
        y[::3, 1] = np.nan
    return offset + rng.normal(size=(2, n_columns)), covariance, y, rng.random((n_rows, 2))


def by_scipy(loc, covariance, y):
    result = np.zeros((len(y), len(loc)))
    patterns, which = np.unique(~np.isnan(y), axis=0, return_inverse=True)
    for i, seen in enumerate(patterns):
        for k in range(len(loc) if seen.any() else 0):
            marginal = stats.multivariate_normal(loc[k, seen], covariance[k][seen][:, seen])
            result[which == i, k] = marginal.logpdf(y[which == i][:, seen])
    return result


def moments_row_by_row(loc, covariance, y, weights):
    count, first, square = np.zeros(len(loc)), np.zeros(loc.shape), np.zeros(covariance.shape)
    for row, shares in zip(y, weights, strict=True):
        seen = ~np.isnan(row)
        for k, matrix in enumerate(covariance if seen.any() else ()):
            slopes = np.linalg.solve(matrix[seen][:, seen], matrix[seen]).T
            residual = slopes @ (row - loc[k])[seen]
            count[k] += shares[k]
            first[k] += shares[k] * residual
            square[k] += shares[k] * (np.outer(residual, residual) + matrix - slopes @ matrix[seen])
    return count[:, None, None], first[..., None], square


@pytest.mark.parametrize("offset", [0.0, 1e9])
@pytest.mark.parametrize("has_missing", [False, True])
def test_densities_and_moments_are_exact_however_far_from_zero(has_missing, offset):
    loc, covariance, y, weights = example(has_missing, offset=offset)
    found = log_density(loc, covariance, y, has_missing=has_missing)
    np.testing.assert_allclose(found, by_scipy(loc, covariance, y), rtol=1e-11)
    moments = expected_moments(loc, covariance, y, weights, has_missing=has_missing)
    for part, wanted in zip(moments, moments_row_by_row(loc, covariance, y, weights), strict=True):
        np.testing.assert_allclose(part, wanted, rtol=1e-10)


@pytest.mark.parametrize("has_missing", [False, True])
def test_two_derivatives_match_finite_differences(has_missing):
    loc, covariance, y, weights = example(has_missing)

    def total(density, t):
        return (weights * density(loc * (1 + t), covariance + t * covariance[::-1], y)).sum()

    ours = functools.partial(total, functools.partial(log_density, has_missing=has_missing))
    slope, curvature = jax.jit(lambda t: jax.jvp(jax.grad(ours), (t,), (1.0,)))(0.0)
    low, middle, high = (total(by_scipy, t) for t in (-1e-4, 0, 1e-4))
    assert slope == pytest.approx((high - low) / 2e-4, rel=1e-5)
    assert curvature == pytest.approx((high - 2 * middle + low) / 1e-8, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("n_rows", "n_columns"), [(0, 2), (1, 1), (70, 40)])
def test_any_number_of_rows_and_columns(n_rows, n_columns):
    loc, covariance, y, _ = example(False, n_rows, n_columns)
    y[1::2, ::3] = np.nan
    found = log_density(loc, covariance, y, has_missing=True)
    np.testing.assert_allclose(found, by_scipy(loc, covariance, y), rtol=1e-10)


@pytest.mark.slow
def test_memory_does_not_grow_with_a_matrix_for_each_row():
    loc, covariance, y, weights = example(True, 20_000, 30)
    gradient = jax.grad(lambda *given: log_density(*given, has_missing=True).sum(), (0, 1))
    for lowered in (
        jax.jit(gradient).lower(loc, covariance, y),
        expected_moments.lower(loc, covariance, y, weights, has_missing=True),
    ):
        used = lowered.compile().memory_analysis().temp_size_in_bytes
        assert used < len(y) * covariance.nbytes / 8


def parameters(loc_prior, covariance_prior, fixed_loc=np.nan, fixed_covariance=np.nan):
    ones = np.ones(3)
    scales = {"unit": ones, "typical": ones, "count": 0.1, "floor": 1e-12 * ones}
    return (
        Elementwise.build("loc", loc_prior, np.full((2, 3), fixed_loc), dist.Normal(0.0, 0.1)),
        Covariances.build(
            "covariance", covariance_prior, np.full((2, 3, 3), fixed_covariance), **scales
        ),
    )


def test_flat_priors_give_the_weighted_mean_and_covariance_and_leave_an_empty_label():
    loc, covariance, y, weights = example(False, offset=1e6)
    weights[:, 1] = 0
    moments = expected_moments(loc, covariance, y, weights, has_missing=False)
    new_loc, new_covariance = maximise(moments, loc, covariance, *parameters("flat", "flat"), 3)
    rows, shares = y[~np.isnan(y[:, 0])], weights[~np.isnan(y[:, 0]), 0]
    np.testing.assert_allclose(new_loc, [np.average(rows, 0, shares), loc[1]], rtol=1e-14)
    wanted = np.cov(rows.T, aweights=shares, bias=True)
    np.testing.assert_allclose(new_covariance, [wanted, covariance[1]], rtol=1e-8)


PRIORS = {
    "weak": lambda: parameters("weak", "weak"),
    "fixed": lambda: parameters(
        "flat", "flat", [np.nan, 0.5, np.nan], [np.eye(3), np.full((3, 3), np.nan)]
    ),
    "inverse_wishart": lambda: parameters("flat", dist.InverseWishart(9.0, np.eye(3))),
    "newton": lambda: parameters(dist.StudentT(4.0, 1.0, 0.1), dist.Wishart(5.0, np.eye(3))),
}


@pytest.mark.parametrize(
    "priors", ["weak", *(pytest.param(name, marks=pytest.mark.slow) for name in list(PRIORS)[1:])]
)
def test_em_never_lowers_the_objective_and_ends_where_it_is_flat(priors):
    *values, y, weights = example(True)
    own = PRIORS[priors]()
    values = [p.nearest(value) for p, value in zip(own, values, strict=True)]
    log_prior = jax.jit(lambda values: own[0].log_prior(values[0]) + own[1].log_prior(values[1]))

    def objective(values):
        return (weights * by_scipy(*map(np.asarray, values), y)).sum() + float(log_prior(values))

    history = [objective(values)]
    for _ in range(60):
        moments = expected_moments(*values, y, weights, has_missing=True)
        values = maximise(moments, *values, *own, 3)
        history.append(objective(values))
    assert np.diff(history).min() > -1e-9
    for i, (parameter, value) in enumerate(zip(own, map(np.asarray, values), strict=True)):
        np.testing.assert_array_equal(value[~parameter.varies], parameter.fixed[~parameter.varies])
        for step in 1e-3 * np.vstack([np.eye(parameter.size), -np.eye(parameter.size)]):
            moved = parameter.constrain(parameter.unconstrain(value) + step)
            assert objective([*values[:i], moved, *values[i + 1 :]]) < history[-1]
