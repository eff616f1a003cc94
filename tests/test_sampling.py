"""The sampler's long steps and thinning, and the summary of its draws."""

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal, stats

import ppl_models as ppl
from ppl_models.inference.nuts import chain, engine, kernel
from ppl_models.results import draw_table


def test_a_normal_posterior_takes_three_steps_that_are_all_accepted():
    scales = 10 ** np.linspace(-2, 2, 30)
    fit = ppl.infer(lambda: numpyro.sample("x", dist.Normal(3, scales)))
    assert np.median(fit.report.sample_stats["n_steps"]) == 3
    assert fit.report.sample_stats["acceptance_rate"].min() > 0.999
    assert fit.draws["x"].std((0, 1)) == pytest.approx(scales, rel=0.08)
    assert fit.converged


def test_long_steps_are_exact_where_the_posterior_is_not_normal(x64):
    """Independent draws of a skewed target keep its distribution through the transitions."""
    target, n = stats.loggamma(2.0), 4000

    def potential(w):
        return (jnp.exp(w) - 2 * w).sum()

    def moved(w, key):
        def transition(position, key):
            return kernel.no_u_turn(potential, position, kernel.LONG_STEP, 6, True, key)[0], None

        start = kernel.Position(w, *jax.value_and_grad(potential)(w))
        return jax.lax.scan(transition, start, jax.random.split(key, 8))[0].w

    before = target.rvs((n, 1), random_state=0)
    after = np.asarray(jax.jit(jax.vmap(moved))(before, jax.random.split(jax.random.key(0), n)))
    assert abs(np.corrcoef(before[:, 0], after[:, 0])[0, 1]) < 0.5
    assert stats.kstest(after[:, 0], target.cdf).pvalue > 0.01


@given(st.integers(4, 60), st.integers(2, 5), st.data())
def test_thinning_spreads_the_draws_over_all_runs_and_keeps_a_divergence(n, n_runs, data):
    times, marks = np.arange(n * n_runs, dtype=float), np.zeros((n * n_runs, len(chain.STATS)))
    marks[data.draw(st.integers(0, len(times) - 1)), chain.STATS.index("diverging")] = 1
    kept, *later = map(chain.Segment, *(np.split(x, n_runs) for x in (times, times, marks)))
    for count, run in enumerate(later, 2):
        kept = engine._thinned(kept, run, count)
    assert (np.diff(kept.w) > 0).all()
    assert np.bincount(kept.w.astype(int) // n, minlength=n_runs) == pytest.approx(
        n / n_runs, abs=2
    )
    assert kept.stat("diverging").sum() == 1


@given(
    st.integers(2, 4),
    st.integers(20, 301),
    st.floats(-0.9, 0.99),
    st.sampled_from([0.5, 0.89, 0.95]),
    st.sampled_from(["all", "stats"]),
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning:arviz_stats")
def test_the_summary_of_draws_is_arvizs(n_chains, n_draws, memory, prob, kind):

    shocks = np.random.default_rng(n_draws).standard_normal((n_chains, n_draws))
    series = signal.lfilter([1], [1, -memory], shocks)
    draws = np.stack([series, 1e3 + np.exp(series / 3), series.round(), 1.0 * (series > 0)], -1)
    with az.rc_context({"stats.ci_prob": prob}):
        assert draw_table.can_tabulate(draws, {"kind": kind, "round_to": "none"})
        theirs = az.summary(az.from_dict({"posterior": {"x": draws}}), kind=kind, round_to="none")
        ours = draw_table.tabulate(draws, kind)
    assert list(ours) == list(theirs)
    np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-8)
