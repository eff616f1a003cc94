"""The library's own densities, against SciPy and against exact sums at extreme arguments."""

import math

import jax
import numpy as np
import pytest
from scipy import special, stats

from ppl_models.observations import densities
from ppl_models.observations.table import FAMILIES

pytestmark = pytest.mark.usefixtures("x64")


def log_prob(cls, y, *arguments):
    return jax.jit(lambda y, *parts: cls(*parts, validate_args=False).log_prob(y))(y, *arguments)


def test_rising_factorials_keep_their_digits():
    a, n = np.meshgrid(10.0 ** np.arange(-30, 13, 0.5), [0.0, 1, 2, 9, 250])
    exact = [math.fsum(np.log1p(np.arange(k) / b)) for b, k in zip(a.flat, n.flat, strict=True)]
    found = jax.jit(densities.log_rising_excess)(a, n)
    np.testing.assert_allclose(found.ravel(), exact, rtol=1e-13, atol=1e-12)


def test_counts_reach_their_limits_without_noise():
    y = np.arange(21.0)
    for size, reference in ((0.3, stats.nbinom(0.3, 0.3 / 7.3)), (1e14, stats.poisson(7))):
        found = log_prob(densities.NegativeBinomial, y, 7.0, size)
        np.testing.assert_allclose(found, reference.logpmf(y), atol=1e-11)
    for size, reference in ((2.0, stats.betabinom(20, 0.6, 1.4)), (1e15, stats.binom(20, 0.3))):
        found = log_prob(densities.BetaBinomial, y, 0.3 * size, 0.7 * size, 20.0)
        np.testing.assert_allclose(found, reference.logpmf(y), atol=1e-11)


def test_a_gamma_by_its_moments_becomes_a_normal():
    z = np.linspace(-0.9, 3, 9)
    found = log_prob(densities.GammaByMoments, 2 + 2 * z, 2.0, 1.5)
    np.testing.assert_allclose(found, stats.gamma(16 / 9, scale=9 / 8).logpdf(2 + 2 * z), 1e-12)
    found = log_prob(densities.GammaByMoments, 2 + 1e-7 * z, 2.0, 1e-7)
    np.testing.assert_allclose(found, stats.norm(0, 1e-7).logpdf(1e-7 * z), atol=1e-5)


def test_a_weibull_has_finite_gradients_far_in_its_tail():
    def score(shape):
        return densities.Weibull(1.0, shape, validate_args=False).log_prob(1e9)

    assert np.isfinite(jax.jit(jax.value_and_grad(score))(500.0)).all()


def test_the_wrapped_cauchy_is_measured_from_the_cut():
    y, arguments = np.linspace(-3, 3, 7), {"loc": np.array(2.5), "concentration": np.array(0.7)}
    found = jax.jit(FAMILIES["wrapped_cauchy"].probability_bounds)(arguments, y[:, None], 1.2)[1]
    ends = stats.wrapcauchy(0.7).cdf((np.append(y, 1.2) - 2.5) % (2 * np.pi))
    np.testing.assert_allclose(found[:, 0], (ends[:-1] - ends[-1]) % 1, atol=1e-12)


def test_stirlings_error_and_its_curvature():
    x = 10.0 ** np.linspace(-3, 2, 41)
    rough = (x - 0.5) * np.log(x) - x + np.log(2 * np.pi) / 2
    curvature = jax.vmap(jax.grad(jax.grad(densities.stirling_error)))
    found = jax.jit(lambda x: (densities.stirling_error(x), curvature(x)))(x)
    np.testing.assert_allclose(found[0], special.gammaln(x) - rough, atol=2e-13)
    np.testing.assert_allclose(found[1], special.polygamma(1, x) - 1 / x - 0.5 / x**2, rtol=1e-8)
