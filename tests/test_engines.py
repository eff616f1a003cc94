"""What the engines do beyond the contract: modes, guides, minibatches, progress and
interruption.
"""

import _thread
import threading

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ppl_models as ppl
from ppl_models.distributions import HiddenMarkov
from ppl_models.inference.convergence import mixing

PANEL, TRUTH, _ = ppl.datasets.simulate_panel(200, 20, seed=3)
MODEL = TRUTH.model


@pytest.fixture(scope="module")
def posterior():
    return MODEL.fit(PANEL, "nuts")


def test_two_real_modes_are_reported_and_not_called_converged():
    """Three clusters for two states: the middle one can join either of its neighbours."""
    half = np.repeat([-5, 0] * 4, [20, 10] * 4) + np.random.default_rng(0).normal(size=120)
    data, model = [half, -half], ppl.HMM(2, "normal")
    with pytest.warns(ppl.FitWarning, match="2 distinct modes"):
        fit = model.fit(data, "nuts")
    assert not fit.converged
    assert {"modes", "r_hat"} <= set(fit.diagnose().codes)
    assert "Do not trust" in repr(fit)
    assert sorted(fit.report.chain_modes) == [0, 0, 1, 1]
    assert "modes" in model.fit(data).diagnose().codes
    with pytest.warns(ppl.FitWarning, match="2 distinct modes"):
        assert not model.fit(data, "nuts", chains=1).converged


def test_a_well_behaved_posterior_needs_only_a_brief_warm_up(posterior):
    assert posterior.report.options["warmup"] in (100, 125)
    assert posterior.diagnose().codes == []
    summary, mixed = posterior.summary(), mixing(posterior.draws)
    assert mixed.r_hat == pytest.approx(summary["r_hat"].max(), abs=1e-3)
    assert mixed.ess == pytest.approx(summary["ess_bulk"].min(), rel=0.05)


def test_predictions_average_over_the_draws(posterior):
    rows, chosen = PANEL.head(40), np.linspace(0, 3999, 5).astype(int)
    singles = [
        MODEL.with_params(
            PANEL,
            **{
                name: value.reshape(4000, *value.shape[2:])[i]
                for name, value in posterior.draws.items()
            },
        )
        for i in chosen
    ]
    np.testing.assert_allclose(
        posterior.state_probabilities(rows, draws=5),
        np.mean([fit.state_probabilities(rows) for fit in singles], 0),
    )
    np.testing.assert_allclose(
        posterior.transition_matrix(rows, draws=5),
        np.mean([fit.transition_matrix(rows) for fit in singles], 0),
    )


@pytest.mark.parametrize("n_states", [3, 8])
@given(seed=st.integers(0, 2**32))
def test_alignment_undoes_any_relabelling(n_states, seed):
    rng = np.random.default_rng(seed)
    problem = ppl.HMM(
        n_states, {"rt": "normal"}, initial="1", transition="reward", sequence="subject"
    ).bind(PANEL.head(100))
    z = rng.normal(size=problem.target.size) + 0.02 * rng.normal(size=(40, problem.target.size))
    draws, orders = (
        problem.target.constrain(z),
        rng.permuted(np.tile(np.arange(n_states), (40, 1)), axis=1),
    )
    scrambled = problem.labels.permute(draws, orders)
    aligned, former = problem.labels.align(
        scrambled, {name: value[0] for name, value in draws.items()}
    )
    for name, value in draws.items():
        np.testing.assert_array_equal(aligned[name], value)
    np.testing.assert_array_equal(former, orders.argsort(1))
    if n_states == 3:
        np.testing.assert_allclose(
            problem.log_likelihoods(scrambled), problem.log_likelihoods(draws), rtol=1e-12
        )
        np.testing.assert_allclose(
            sum(problem.log_priors(scrambled).values()),
            sum(problem.log_priors(draws).values()),
            rtol=1e-12,
        )


@pytest.mark.filterwarnings("ignore::ppl_models.FitWarning")
@pytest.mark.parametrize(
    "options",
    [
        {"guide": "low_rank"},
        pytest.param({"guide": "mean_field"}, marks=pytest.mark.slow),
        {"batch_size": 25},
    ],
)
@pytest.mark.slow
@pytest.mark.ci
def test_other_guides_and_minibatches_find_the_posterior(posterior, options):
    fit = MODEL.fit(PANEL, "svi", **options)
    exact, approximate = posterior.summary(), fit.summary()
    assert fit.converged
    assert ((approximate["mean"] - exact["mean"]).abs() / exact["sd"]).max() < 0.2
    assert (approximate["sd"] / exact["sd"] - 1).abs().max() < 0.2


def regression(x, y):
    coefficients = numpyro.sample("coefficients", dist.Normal(0, 1e4).expand([2]).to_event(1))
    numpyro.deterministic("total", coefficients.sum())
    with numpyro.plate("row", len(y)):
        numpyro.sample("y", dist.Normal(x @ coefficients, 1), obs=y)


@pytest.fixture(scope="module")
def collinear():
    rng = np.random.default_rng(0)
    x = np.column_stack([np.ones(50), 1000 + 20 * rng.normal(size=50)])
    y = x @ [300, 0.05] + rng.normal(size=50)
    covariance = np.linalg.inv(x.T @ x + 1e-8 * np.eye(2))
    return x, y, covariance @ x.T @ y, np.sqrt(np.diag(covariance))


@pytest.mark.parametrize("method", ["map", "svi", "nuts"])
def test_infer_matches_a_closed_form(collinear, method):
    x, y, mean, sd = collinear
    fit = ppl.infer(regression, x, y=y, method=method)
    np.testing.assert_allclose(
        (fit.params["coefficients"] - mean) / sd, 0, atol=1e-3 if method == "map" else 0.1
    )
    np.testing.assert_allclose(fit.summary()["sd"][:2], sd, rtol=0.07)
    assert fit.params["total"] == pytest.approx(float(fit.params["coefficients"].sum()))
    assert (fit.n_parameters, fit.n_observations, fit.diagnose().codes) == (2, 50, [])
    assert 1 < fit.loo().p < 3.5
    assert float(fit.idata["posterior_predictive"]["y"].mean()) == pytest.approx(y.mean(), abs=0.05)


def test_a_guide_that_is_too_narrow_says_so(collinear):
    with pytest.warns(ppl.FitWarning, match="misses correlations"):
        fit = ppl.infer(regression, *collinear[:2], method="svi", guide="mean_field")
    assert fit.summary()["sd"].iloc[0] < collinear[3][0] / 10


def test_a_guide_of_the_wrong_shape_has_a_high_k_hat():
    with pytest.warns(ppl.FitWarning, match="Pareto k-hat"):
        ppl.infer(lambda: numpyro.sample("x", dist.Cauchy(0, 1).expand([3])), method="svi")


@pytest.mark.slow
@pytest.mark.ci
def test_infer_samples_a_program_built_on_hidden_markov():
    y = PANEL["rt"].to_numpy().reshape(200, 20)[:32]

    def program(y):
        transition = numpyro.sample(
            "transition", dist.Dirichlet(np.ones(2)).expand([2]).to_event(1)
        )
        loc = numpyro.sample("loc", dist.Normal(6, 1).expand([2]).to_event(1))
        numpyro.sample(
            "y", HiddenMarkov(np.array([0.5, 0.5]), transition, dist.Normal(loc, 0.3)), obs=y
        )

    fit = ppl.infer(program, y)
    assert fit.converged
    np.testing.assert_allclose(np.sort(fit.params["loc"]), [5.5, 6.4], atol=0.06)
    assert fit.idata["log_likelihood"]["y"].shape == (4, 1000, 32)
    assert fit.idata["posterior_predictive"]["y"][0, 0].values.shape == y.shape


def test_infer_reports_a_mirror_mode():
    def program():
        numpyro.sample(
            "y", dist.Normal(numpyro.sample("root", dist.Normal(0, 3)) ** 2, 0.2), obs=4.0
        )

    with pytest.warns(ppl.FitWarning, match="2 distinct modes"):
        assert not ppl.infer(program).converged


def test_a_funnel_gets_full_adaptation_and_is_not_trusted():
    def funnel():
        numpyro.sample(
            "x", dist.Normal(0, jnp.exp(numpyro.sample("v", dist.Normal(0, 3)) / 2)).expand([9])
        )

    with pytest.warns(ppl.FitWarning):
        fit = ppl.infer(funnel, target_accept=0.7, draws=500)
    assert fit.report.options["warmup"] > 100
    assert {"divergences", "energy"} & set(fit.diagnose().codes)


def test_infer_refuses_what_it_cannot_do():
    with pytest.raises(ppl.DataError, match="sum it out"):
        ppl.infer(lambda: numpyro.sample("z", dist.Bernoulli(0.5)))
    with pytest.raises(ppl.DataError, match="method='map'"):
        ppl.infer(lambda: numpyro.sample("z", dist.Normal()), method="em")


@pytest.mark.parametrize(
    ("method", "label"),
    [("em", "Finding modes"), ("map", "MAP"), ("svi", "SVI"), ("nuts", "Sampling")],
)
def test_progress_is_shown_on_request_only(capsys, method, label):
    MODEL.fit(PANEL, method)
    assert capsys.readouterr().err == ""
    MODEL.fit(PANEL, method, progress=True)
    assert label in capsys.readouterr().err


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("em", {"max_iter": 10**9, "tol": 0}),
        ("map", {"max_iter": 10**9, "tol": 0}),
        ("svi", {"max_iter": 10**9, "tol": 0}),
        ("nuts", {"warmup": 10**9}),
    ],
)
def test_ctrl_c_stops_an_endless_fit_and_its_workers(posterior, method, options):
    before = set(threading.enumerate())
    threading.Timer(1, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        MODEL.fit(PANEL, method, **options)
    for worker in set(threading.enumerate()) - before:
        worker.join(60)
        assert not worker.is_alive()
    assert MODEL.fit(PANEL).converged


def test_infer_and_float32_jax_can_share_an_array():
    x, y = np.linspace(0, 1, 5), np.arange(5.0)

    def program(y):
        slope = numpyro.sample("slope", dist.Normal(0, 100))
        numpyro.sample("y", dist.Normal(slope * x, 1), obs=y)

    compiled = jax.jit(lambda slope: slope * x)
    compiled(1.0)
    assert float(ppl.infer(program, y, method="map").params["slope"]) == pytest.approx(4, abs=1e-3)
    assert (jax.numpy.ones(5) * x * y).dtype == "float32"
