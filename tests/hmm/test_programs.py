"""The distribution and its derivatives, and the two NumPyro programs."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.test_util import check_grads
from numpyro import handlers
from numpyro.contrib.funsor import enum
from numpyro.contrib.funsor import log_density as enumerated_log_density
from numpyro.infer import MCMC, NUTS
from numpyro.infer.inspect import get_model_relations
from numpyro.infer.util import log_density

import ppl_models as ppl
from ppl_models.distributions import HiddenMarkov
from tests.hmm import oracle


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("varying", [False, True])
def test_value_and_gradient_equal_brute_force(x64, batch, varying):
    """In log-probabilities, the gradient is the expected counts."""
    rng = np.random.default_rng(0)
    first, moves = (
        np.log(rng.dirichlet(np.ones(3))),
        np.log(rng.dirichlet(np.ones(3), (5, 3) if varying else 3)),
    )
    loc, y = rng.normal(size=3), rng.normal(size=(*batch, 6))
    y[..., 2] = np.nan
    weights = rng.normal(size=batch)

    def weighted(first, moves, loc):
        return (
            weights * HiddenMarkov(jnp.exp(first), jnp.exp(moves), dist.Normal(loc, 1)).log_prob(y)
        ).sum()

    value, gradient = jax.jit(jax.value_and_grad(weighted, (0, 1, 2)))(first, moves, loc)
    expected = 0
    for weight, row in zip(np.ravel(weights), y.reshape(-1, 6), strict=True):
        paths = oracle.Paths(first, moves, oracle.normal(row, loc, np.ones(3)))
        parts = (
            paths.log_likelihood,
            paths.smoothed[0],
            paths.moves if varying else paths.moves.sum(0),
            np.nansum(paths.smoothed * (row[:, None] - loc), 0),
        )
        expected += weight * np.concatenate([np.ravel(part) for part in parts])
    np.testing.assert_allclose(
        np.concatenate([np.ravel(part) for part in (value, *gradient)]), expected, atol=1e-9
    )


@pytest.mark.slow
@pytest.mark.ci
def test_second_derivatives_in_every_mode_with_structural_zeros(x64):
    y = jnp.array([0.1, 2.0, jnp.nan, 1.5, 40.0])

    @jax.jit
    def log_prob(x):
        stay = jax.nn.sigmoid(x[0])
        return HiddenMarkov(
            jnp.array([1.0, 0]), jnp.array([[stay, 1 - stay], [0, 1]]), dist.Normal(x[1:], 1)
        ).log_prob(y)

    check_grads(log_prob, (jnp.array([0.3, 0.0, 2.0]),), order=2, atol=1e-5, rtol=1e-5)


def test_samples_have_the_declared_shape_and_the_right_dependence():
    emission = dist.Normal(jnp.array([[0.0, 0.0], [10.0, 10.0]]), 1).to_event(1)
    chain = HiddenMarkov(
        jnp.array([1.0, 0]), jnp.array([[0.7, 0.3], [0.1, 0.9]]), emission, num_steps=4
    )
    draws = jax.jit(lambda key: chain.sample(key, (5000,)))(jax.random.key(0))
    assert (chain.batch_shape, chain.event_shape, draws.shape) == ((), (4, 2), (5000, 4, 2))
    np.testing.assert_allclose((draws[..., 0] > 5).mean(0), [0, 0.3, 0.48, 0.588], atol=0.025)
    assert chain.log_prob(draws[:3]).shape == (3,)
    with pytest.raises(ValueError, match="4 steps, not 3"):
        chain.log_prob(draws[0, :3])


def ragged_panel():
    panel = (
        ppl.datasets.simulate_panel(5, 12)
        .data.drop([3, 20, 21, 22])
        .assign(
            group=lambda d: d["subject"] % 2,
            twice=lambda d: d["subject"] % 3,
            other=lambda d: np.cos(d["trial"]),
            hits=lambda d: d["trial"] % 3,
            misses=lambda d: d["trial"] % 2,
            known=lambda d: d["trial"].where(d["trial"] < 2),
        )
    )
    panel.loc[[0, 7], "rt"] = panel.loc[[7, 30], "answer"] = np.nan
    return panel


CHANNELS = {"rt": "normal", "answer": "categorical"}
RESTRICTED = {"transition": [[np.nan, np.nan, 0], [np.nan] * 3, [0.2, np.nan, np.nan]]}
REGRESSIONS = {
    "rt": ppl.Emission("student_t", loc="lag(rt) + (1 | subject)"),
    "hits": ppl.Emission("binomial", total_count=2, probs="reward"),
}
VECTORS = {("rt", "other"): "multivariate_normal", ("hits", "misses"): "multinomial"}


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize(
    "model",
    [
        ppl.HMM(3, CHANNELS, sequence="subject", fixed=RESTRICTED, known="known", weights="twice"),
        ppl.HMM(2, REGRESSIONS, sequence="subject", initial="group", transition="reward + group"),
        ppl.HMM(2, VECTORS, sequence="subject", initial="stationary"),
        ppl.HMMMixture(2, 2, {"hits": "poisson"}, sequence="subject"),
    ],
    ids=["restricted", "regressions", "vectors", "mixture"],
)
def test_the_two_programs_have_one_density_and_gradient(x64, model):
    data = model.prepare(ragged_panel())
    rng = np.random.default_rng(0)
    point = {name: rng.normal(size=p.size) for name, p in data.parameters.items()}

    def value_and_gradient(density, program):
        def at(point):
            return density(
                program,
                (data,),
                {},
                {name: p.constrain(point[name]) for name, p in data.parameters.items()},
            )[0]

        return jax.flatten_util.ravel_pytree(jax.jit(jax.value_and_grad(at))(point))[0]

    summed = value_and_gradient(log_density, model.program)
    np.testing.assert_allclose(
        summed,
        value_and_gradient(enumerated_log_density, enum(model.enumerated_program, -2)),
        atol=1e-9,
        rtol=0,
    )
    assert np.isfinite(summed).all()


def test_the_enumerated_program_has_the_textbooks_graph():
    model = ppl.HMM(2, CHANNELS, sequence="subject")
    relations = get_model_relations(model.enumerated_program, (model.prepare(ragged_panel()),))
    parents = {name: set(found) for name, found in relations["sample_sample"].items() if found}
    assert parents == {
        "state": {"initial", "transition"},
        "rt": {"state", "rt_loc", "rt_scale"},
        "answer": {"state", "answer_probs"},
    }
    shown = relations["sample_dist"]
    assert [shown[name] for name in ("transition", "rt_loc", "rt")] == [
        "Dirichlet",
        "Normal",
        "Normal",
    ]


@pytest.mark.slow
@pytest.mark.ci
def test_plain_numpyro_runs_the_program_in_its_own_precision():
    model, y = ppl.HMM(2, "normal"), ppl.datasets.simulate_panel(5, 60).data["rt"]
    data = model.prepare(y)
    mcmc = MCMC(NUTS(model.program), num_warmup=150, num_samples=150, progress_bar=False)
    mcmc.run(jax.random.key(0), data)
    draws = mcmc.get_samples()
    assert draws["transition"].dtype == jnp.float32
    np.testing.assert_allclose(np.sort(draws["y_loc"]).mean(0), [5.5, 6.4], atol=0.1)
    site = handlers.trace(
        handlers.substitute(model.program, {name: value[0] for name, value in draws.items()})
    ).get_trace(data)["observations"]
    assert isinstance(site["fn"], HiddenMarkov)
