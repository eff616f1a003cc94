"""Whole fits of users' programs: convergence, labels, and agreement with the built-in models."""

import warnings
from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.contrib.funsor import config_enumerate
from scipy.special import softmax

import ppl_models as ppl
from ppl_models.distributions import HiddenMarkov
from ppl_models.inference.convergence import mixing
from tests.programs import textbook as book
from tests.programs.textbook import markov_chain, sticky

pytestmark = pytest.mark.slow


def student(rng):
    z = rng.choice(3, 400, p=[0.3, 0.5, 0.2])
    y = np.array([-6.0, 0.0, 7.0])[z] + rng.standard_t(5, 400)
    return partial(book.student_mixture, y), {"loc": [-6, 0, 7]}, {"z": z}


def ragged(rng):
    lengths, x, z = rng.integers(5, 30, 25), rng.normal(size=(30, 25)), np.zeros((30, 25), int)
    z[0] = rng.integers(2, size=25)
    for t in range(1, 30):
        z[t] = rng.random(25) < softmax(np.c_[0 * x[t], 3 * z[t - 1] - 1.5 + x[t]], 1)[:, 1]
    is_real = np.arange(30)[:, None] < lengths
    y = np.where(is_real, rng.normal(4.0 * z - 1), np.nan)
    return (
        partial(book.covariate_hmm, y, x, lengths),
        {"loc": [-1, 3]},
        {"z": np.where(is_real, z, -1)},
    )


def autoregressive(rng):
    z, y = markov_chain(rng, sticky(2), 400), np.zeros(401)
    for t, state in enumerate(z):
        y[t + 1] = [-1.5, 2][state] + [0.5, -0.3][state] * y[t] + 0.5 * rng.normal()
    truth = {"level": [-1.5, 2], "phi": [0.5, -0.3]}
    return partial(book.autoregressive_hmm, y[1:]), truth, {"z": z}


def factorial(rng):
    a, b = markov_chain(rng, sticky(2), 300), markov_chain(rng, sticky(2, 0.8), 300)
    first, second = np.array([-1.0, 1.5])[a], np.array([-2.0, 3.0])[b]
    y = rng.normal(np.c_[first, first + second], 0.5)
    truth = {"loc_a": [-1, 1.5], "loc_b": [-2, 3]}
    return partial(book.factorial_hmm, y), truth, {"a": a, "b": b}


def second_order(rng):
    z, ones = np.zeros(400, int), np.array([[0.1, 0.8], [0.6, 0.3]])
    for t in range(2, 400):
        z[t] = rng.random() < ones[z[t - 2], z[t - 1]]
    truth = {"loc": [0, 4], "transition": np.stack([1 - ones, ones], -1)}
    return partial(book.second_order_hmm, rng.normal(4.0 * z)), truth, {"z": z}


def coin(rng):
    z = (rng.random(300) < 0.7).astype(int)
    return partial(book.coin_mixture, rng.normal(5.0 * z)), {"loc": [0, 5], "share": 0.7}, {"z": z}


@pytest.mark.parametrize(
    "simulate",
    [
        pytest.param(student, marks=pytest.mark.ci),
        *(ragged, autoregressive, factorial, second_order, coin),
    ],
)
def test_a_program_converges_with_its_labels_in_order(simulate):
    program, truth, paths = simulate(np.random.default_rng(0))
    fit = ppl.infer(program)
    assert fit.converged and fit.trustworthy and len(fit.label_axes) == len(paths)
    for name, value in truth.items():
        assert (np.abs(fit.values[name] - value) < 4 * fit.draws[name].std((0, 1))).all(), name
    for site, path in paths.items():
        assert (fit.decode(site, draws=100) == path)[path >= 0].mean() > 0.93

    # Scrambled draws are put back, with their deterministic sites.
    labels, rng = fit.problem.labels, np.random.default_rng(1)
    draws = {name: value[0, :50] for name, value in fit.draws.items()}
    points = [{name: value[i] for name, value in draws.items()} for i in range(50)]
    for symmetry in labels.symmetries:
        points = [symmetry.applied(p, rng.permutation(len(symmetry.classes))) for p in points]
    scrambled = {name: np.stack([point[name] for point in points]) for name in draws}
    for name, value in labels.align(scrambled, fit.values)[0].items():
        np.testing.assert_allclose(value, draws[name], err_msg=name)


def agree(ours, theirs, orders=None):
    """Whether posterior means and sds differ by no more than Monte Carlo error."""
    error = np.sqrt(1 / mixing(ours.draws).ess + 1 / mixing(theirs.draws).ess)
    for name in ours.draws.keys() & theirs.draws.keys():
        a, b = ours.draws[name], theirs.draws[name]
        a = orders[name](a) if orders and name in orders else a
        sd = b.std((0, 1))
        assert (np.abs(a.mean((0, 1)) - b.mean((0, 1))) <= 4.5 * error * sd + 1e-12).all(), name
        np.testing.assert_allclose(a.std((0, 1)), sd, rtol=8 * error, atol=1e-12, err_msg=name)


def panel(rng):
    return [rng.normal(3.0 * markov_chain(rng, sticky(2), n)) for n in rng.integers(10, 30, 15)]


def clusters(rng):
    return rng.normal(np.array([[-3.0, 4], [0, 0], [4, 2]])[rng.integers(3, size=300)])


@pytest.mark.parametrize(
    ("model", "simulate"), [(ppl.HMM(2, "normal"), panel), (ppl.GaussianMixture(3), clusters)]
)
def test_an_enumerated_program_agrees_with_its_model(model, simulate):
    data = simulate(np.random.default_rng(0))
    ours, theirs = ppl.infer(model.enumerated_program, model.prepare(data)), model.fit(data, "nuts")
    assert ours.converged and ours.draws.keys() >= theirs.draws.keys()
    agree(ours, theirs)
    assert ours.n_observations == theirs.n_observations
    table = ppl.compare({"program": ours, "model": theirs})
    assert np.ptp(table["elpd"]) < 0.5 and table["dse"].max() < 0.3
    point = ppl.infer(model.enumerated_program, model.prepare(data), method="map")
    assert point.log_likelihood == pytest.approx(model.fit(data).log_likelihood, abs=1e-3)


def test_the_enumerated_lda_agrees_with_its_model():
    rng, topics = np.random.default_rng(0), np.kron(np.eye(2), [0.45, 0.3, 0.19]) + 0.01
    counts = rng.multinomial(30, rng.dirichlet([0.5, 0.5], 20) @ topics)
    model = ppl.LDA(2, alpha=0.8, beta=0.8)
    ours = ppl.infer(model.enumerated_program, model.prepare(counts))
    theirs = model.fit(counts, "nuts")
    # The model and the program put their topics in order by different rules.
    step = 1 if np.allclose(ours.values["topics"], theirs.values["topics"], atol=0.1) else -1
    flips = {"topics": lambda x: x[:, :, ::step], "proportions": lambda x: x[..., ::step]}
    assert ours.converged and {"topics", "proportions"} <= ours.label_axes[0].keys()
    agree(ours, theirs, flips)


@config_enumerate
def with_priors(y, centres):
    loc = numpyro.sample("loc", dist.Normal(jnp.array(centres), 2).to_event(1))
    with numpyro.plate("row", len(y)):
        z = numpyro.sample("z", dist.Categorical(jnp.ones(len(centres)) / len(centres)))
        numpyro.sample("y", dist.Normal(loc[z], 1), obs=y)


THREE = np.random.default_rng(0).normal(np.repeat([-5.0, 0, 5], 50))


@pytest.mark.parametrize("labels", [None, {"loc": 0}])
def test_labels_that_the_priors_tell_apart_are_not_permuted(labels):
    fit = ppl.infer(with_priors, THREE, [5.0, -5.0, 0.0], labels=labels)
    np.testing.assert_allclose(fit.values["loc"], [5, -5, 0], atol=0.4)
    assert fit.converged and not fit.label_axes and not fit.report.orders.size


def test_only_the_labels_with_equal_priors_are_exchanged():
    fit = ppl.infer(with_priors, THREE, [5.0, -2.5, -2.5], method="map")
    np.testing.assert_allclose(fit.values["loc"], [5, -5, 0], atol=0.4)
    assert fit.problem.labels.symmetries[0].classes.tolist() == [0, 1, 1]


def test_modes_that_a_slight_prior_tells_apart_are_reported():
    with pytest.warns(ppl.FitWarning, match="2 distinct modes"):
        ppl.infer(with_priors, THREE[:100], [0.0, 0.1])


def test_hidden_markov_is_aligned_and_compares_with_the_built_in_model():
    y = np.random.default_rng(0).normal(
        3.0 * markov_chain(np.random.default_rng(1), sticky(2), 300)
    )

    def program(y):
        initial, moves = book.simplexes("initial", 2), book.simplexes("transition", 2, 2)
        scale = numpyro.sample("scale", dist.LogNormal().expand([2]).to_event(1))
        emission = dist.Normal(book.normals("loc", 10, 2), scale)
        numpyro.sample("y", HiddenMarkov(initial, moves, emission), obs=y)

    fits = {"inside": ppl.infer(program, y), "scan": ppl.infer(book.hmm, y)}
    assert fits["inside"].converged
    agree(*fits.values())
    table = ppl.compare(fits | {"model": ppl.HMM(2, "normal").fit(y, "nuts")})
    assert np.ptp(table["elpd"]) < 1 and table["dse"].max() < 1
    with pytest.raises(ppl.DataError, match="different data"):
        ppl.compare({"program": fits["scan"], "other": ppl.HMM(2, "normal").fit(y + 1)}, "bic")


@pytest.mark.parametrize("method", ["map", "svi"])
@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_the_starts_find_the_components_in_any_units(method, scale):
    rng, centres = np.random.default_rng(0), np.array([10.0, 15, 21, 30])
    y = scale * rng.normal(centres[rng.choice(4, 600, p=[0.5, 0.3, 0.15, 0.05])])

    @config_enumerate
    def program():
        weights, loc = book.simplexes("weights", 4), book.normals("loc", 50 * scale, 4)
        sd = numpyro.sample("sd", dist.HalfNormal(5 * scale).expand([4]).to_event(1))
        with numpyro.plate("row", len(y)):
            z = numpyro.sample("z", dist.Categorical(weights))
            numpyro.sample("y", dist.Normal(loc[z], sd[z]), obs=y)

    fit = ppl.infer(program, method=method)
    np.testing.assert_allclose(fit.values["loc"] / scale, centres, atol=0.5)


def test_two_chains_that_can_change_places_converge():
    rng = np.random.default_rng(0)
    a, b = markov_chain(rng, sticky(2), 300), markov_chain(rng, sticky(2, 0.8), 300)
    y = rng.normal(2.0 * a + 5.0 * b, 0.4)

    @config_enumerate
    def program():
        moves = [book.simplexes(f"moves_{name}", 2, 2) for name in "ab"]
        gains = [numpyro.sample(f"gain_{name}", dist.HalfNormal(5)) for name in "ab"]

        def step(previous, y):
            on = [
                numpyro.sample(name, dist.Categorical(own[last]))
                for name, own, last in zip("ab", moves, previous, strict=True)
            ]
            numpyro.sample("y", dist.Normal(gains[0] * on[0] + gains[1] * on[1], 0.4), obs=y)
            return on, None

        scan(step, [0, 0], y)

    fit = ppl.infer(program)
    gains = sorted(float(fit.values[f"gain_{name}"]) for name in "ab")
    assert fit.converged and gains == pytest.approx([2, 5], abs=0.2)


def test_replicates_of_an_autoregression_run_freely():
    program, _, _ = autoregressive(np.random.default_rng(0))
    y, fit = program.args[0], ppl.infer(program, method="map")
    drawn = fit.posterior_predictive().posterior_predictive["y"][0, :200].values
    assert drawn.shape == (200, 400) and abs(np.corrcoef(drawn.mean(0), y)[0, 1]) < 0.3
    lag_one = [np.corrcoef(row[1:], row[:-1])[0, 1] for row in (y, *drawn)]
    assert np.quantile(lag_one[1:], 0.01) < lag_one[0] < np.quantile(lag_one[1:], 0.99)


def test_calibration_passes_a_right_program_and_fails_wrong_data():
    y, options = np.zeros(30), {"replicates": 60, "chains": 2, "draws": 200}
    assert ppl.calibrate(book.coin_mixture, y, **options).passed

    def too_wide(truth, seed):
        rng = np.random.default_rng(seed)
        z = (rng.random(30) < truth.values["share"]).astype(int)
        return {"y": rng.normal(truth.values["loc"][z], 3)}

    with warnings.catch_warnings(action="ignore"):
        assert not ppl.calibrate(book.coin_mixture, y, simulate=too_wide, **options).passed
