"""Draws under tiny concentrations, and the diagnostics of draws that tie."""

import arviz as az
import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import ppl_models as ppl
from ppl_models.core.parameters import Elementwise, Simplex
from ppl_models.inference.convergence import mixing
from ppl_models.topics.simulation import dirichlet_rows, draw_documents


def prior_draws(parameter, count=4000):
    keys = jax.random.split(jax.random.key(0), count)
    return np.asarray(jax.jit(jax.vmap(parameter.sample))(keys))


def mean_square(concentration):
    """E sum(p^2) under a Dirichlet: near 1 where each draw is nearly a corner."""
    total = np.sum(concentration)
    return np.sum(concentration * (concentration + 1)) / (total * (total + 1))


def test_a_tiny_dirichlet_puts_a_row_on_one_entry(x64):
    concentration = np.array([1e-3, 3e-3, 5.0])
    fixed = np.array([[np.nan, np.nan, 0.2], [0, 0, 1]])
    draws = prior_draws(Simplex.build("p", dist.Dirichlet(concentration), fixed))
    shares = draws[:, 0, :2] / 0.8
    assert (shares**2).sum(1).mean() == pytest.approx(mean_square(concentration[:2]), abs=0.003)
    assert (shares[:, 0] < 1e-100).mean() == pytest.approx(
        stats.beta(1e-3, 3e-3).cdf(1e-100), abs=0.03
    )
    assert (draws[:, 1] == [0, 0, 1]).all() and (shares > 0).all()


def test_the_density_of_the_logits_is_exact_where_shares_underflow(x64):
    p = Simplex.build("p", dist.Dirichlet(np.full(2, 1e-3)), np.full(2, np.nan))

    def log_density(z):
        return p.log_prior(p.constrain(z)) + p.log_jacobian(p.embed(z))

    # The two logits are z / sqrt(2) and its negative, and the density is (p q) ** 0.001.
    slope = jax.jit(jax.grad(log_density))(np.array([2000.0]))
    assert slope.item() == pytest.approx(-1e-3 * 2**0.5)


@pytest.mark.parametrize(
    ("prior", "domain", "floor", "point", "expected"),
    [
        (dist.Gamma(1e-3, 1.0), (0, np.inf), -np.inf, 1e-50, stats.gamma(1e-3).cdf(1e-50)),
        pytest.param(
            *(dist.Beta(2e-3, 1e-2), (0, 1), -np.inf, 1e-50, stats.beta(2e-3, 1e-2).cdf(1e-50)),
            marks=pytest.mark.slow,
        ),
        pytest.param(
            *(dist.Gamma(1e-3, 1.0), (0, np.inf), 1e-6, 1e-3),
            1 - stats.gamma(1e-3).sf(1e-3) / stats.gamma(1e-3).sf(1e-6),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_prior_with_a_tiny_shape_keeps_its_tail(prior, domain, floor, point, expected, x64):
    p = Elementwise.build("x", prior, np.full(1, np.nan), prior, domain=domain, floor=floor)
    draws = prior_draws(p)
    assert ((draws > max(floor, 0)) & (draws < domain[1])).all()
    assert (draws < point).mean() == pytest.approx(expected, abs=0.03)


def test_topics_and_documents_under_tiny_concentrations():
    rng, concentration = np.random.default_rng(0), np.array([[1e-4, 1e-4, 2e-4], [1e-4, 2, 3]])
    rows = [dirichlet_rows(np.tile(own, (5000, 1)), rng) for own in concentration]
    lengths = np.zeros(5000, int)
    rows.append(draw_documents({"topics": np.eye(3)}, concentration[:1], (), lengths, rng).zbar)
    for shares, own in zip(rows, concentration[[0, 1, 0]], strict=True):
        np.testing.assert_allclose(shares.mean(0), own / own.sum(), atol=0.025)
        assert (shares**2).sum(1).mean() == pytest.approx(mean_square(own), abs=0.01)


@pytest.mark.slow
def test_prior_checks_of_every_family_under_tiny_concentrations():
    tiny, rng = dist.Dirichlet(np.full(3, 1e-3)), np.random.default_rng(0)
    cases = [
        (ppl.GaussianMixture(3, priors={"weights": tiny}), rng.normal(size=30), "weights"),
        (ppl.HMM(3, "categorical", priors={"transition": tiny}), [0, 1, 2], "transition"),
        (ppl.HMM(3, "categorical", priors={"y_probs": tiny}), [0, 1, 2], "y_probs"),
        (ppl.LDA(2, alpha=1e-3, beta=1e-3), rng.poisson(3, (10, 3)), "topics"),
    ]
    for model, data, name in cases:
        tree = model.prior_predictive(data)
        assert tree["prior"][name].to_numpy().max(-1).mean() == pytest.approx(0.998, abs=0.004)
        for replicates in tree["prior_predictive"].values():
            assert np.isfinite(replicates[0, :20]).all()


@pytest.mark.slow
def test_a_gamma_with_a_tiny_shape_simulates_data_that_it_can_score():
    known = ppl.HMM(1, "gamma").with_params(y_concentration=1e-3, y_rate=1)
    assert np.isfinite(known.score(known.simulate(length=50)))


def chains(kind, length):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4, length))
    slow = x.cumsum(1)
    return {
        "continuous": x,
        "slow": slow,
        "antithetic": np.diff(x, prepend=0),
        "booleans": x > 0,
        "rare": 1.0 * (x > 1.8),
        "integers": np.round(slow / 3).astype(int),
        "clipped": np.maximum(x, 0),
        "one_constant": x * (np.arange(4)[:, None] > 0),
        "infinite": np.where(x > 1, np.inf, x),
    }[kind]


@pytest.mark.filterwarnings("ignore::RuntimeWarning:arviz_stats")
@pytest.mark.parametrize("length", [7, 200, 501])
@pytest.mark.parametrize(
    "kind",
    [
        "continuous",
        "slow",
        "antithetic",
        "booleans",
        "integers",
        "clipped",
        "one_constant",
        "infinite",
        "rare",
    ],
)
def test_r_hat_and_ess_are_those_of_arviz(kind, length):
    draws = chains(kind, length)
    # An entry with a NaN and a constant one have no measures, and hide none of the other's.
    holed = np.where(np.arange(length) == 1, np.nan, draws)
    mixed = mixing({"x": draws, "y": np.stack([holed, 0 * draws.clip(0, 1), draws], -1)})
    if np.ptp(1.0 * draws) > 0:
        assert mixed.r_hat == pytest.approx(az.rhat(1.0 * draws), rel=1e-9)
        assert mixed.ess == pytest.approx(az.ess(1.0 * draws, method="bulk"), rel=1e-9)


def test_chains_stuck_on_different_values_disagree():
    assert mixing({"x": np.repeat([[0], [1], [1], [1]], 100, 1)}).r_hat > 100
