"""Results do not depend on how the work is cut up for a device, and little is compiled."""

import re

import jax
import jax.extend
import numpy as np
import pytest

import ppl_models as ppl
from ppl_models.execution import hardware
from ppl_models.hmm import factors, kernel
from ppl_models.inference import abreast
from ppl_models.inference.em.step import Divided
from ppl_models.inference.nuts import chain as sampler
from tests.hmm import oracle
from tests.hmm.test_lanes import PATTERNS, assert_exact, assert_same_em_step, chain, drifting

pytestmark = pytest.mark.filterwarnings("ignore::ppl_models.FitWarning")
STEPS = {"max_iter": 3, "tol": 0, "n_starts": 1}


def assert_close(ours, wanted):
    for name, value in wanted.values.items():
        np.testing.assert_allclose(ours.values[name], value, rtol=1e-9, atol=1e-11, err_msg=name)


@pytest.mark.slow
@pytest.mark.ci
def test_one_long_sequence_runs_parallel_in_time_with_an_accelerators_sizes(monkeypatch):
    rolls, truth, _ = ppl.datasets.simulate_casino(1000)
    rolls = np.tile(rolls["roll"], 250)
    wanted = truth.score(rolls), truth.state_probabilities(rolls)
    monkeypatch.setattr(hardware, "sizes", lambda: hardware.ACCELERATOR)
    assert kernel.plan(np.array([len(rolls)]))[0][1:3] == (64, 4096)
    assert truth.score(rolls) == pytest.approx(wanted[0], rel=1e-12)
    np.testing.assert_allclose(truth.state_probabilities(rolls), wanted[1], atol=1e-11)


@pytest.fixture
def accelerators_sizes(monkeypatch):
    monkeypatch.setattr(hardware, "sizes", lambda: hardware.ACCELERATOR)


def loops(jaxpr):
    """Each loop of a program, nested ones included: its length, or None if that is data."""
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("while", "scan"):
            yield equation.params.get("length")
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from loops(inner)


@pytest.mark.usefixtures("accelerators_sizes", "x64")
@pytest.mark.parametrize("n_chains", [0, 4])
def test_an_accelerators_gradient_is_a_few_loops_of_fixed_length(n_chains):
    rng = np.random.default_rng(0)
    data = ppl.HMM(4, "normal").bind(rng.normal(size=2**18)).engine_data()
    values = oracle.random_values(rng, 4)
    gradient = jax.grad(lambda at, data: kernel.log_likelihood(factors.chain_of(at, data)))
    if n_chains:
        gradient = jax.vmap(gradient, (0, None))
        values = jax.tree.map(lambda value: np.stack([value] * n_chains), values)
    traced = jax.jit(gradient).trace(values, data)
    # The lanes' matrices, their joins each way, and the two passes. The statistics need no loop.
    assert list(loops(traced.jaxpr.jaxpr)) == [64, 12, 12, 64, 64]
    text = traced.lower().as_text()
    assert "optimization_barrier" not in text
    # A batch stores its rows by scatters, but none may add into one place twice.
    assert all("unique_indices = true" in line for line in re.findall(r"hlo.scatter\".*", text))


@pytest.mark.usefixtures("accelerators_sizes")
def test_an_accelerators_products_keep_every_digit_of_float32():
    rng = np.random.default_rng(0)
    data = ppl.HMM(24, "normal").bind(rng.normal(size=2000)).engine_data()
    counts = jax.jit(lambda at, data: kernel.expected_counts(factors.chain_of(at, data)))
    traced = counts.trace(oracle.random_values(rng, 24), data)
    products = re.findall(r"dot_general.*", traced.lower().as_text())
    assert products and all("HIGHEST" in line and "f32" in line for line in products)
    # With so many states messages are guessed, and only the repeat of a sweep depends on the data.
    assert list(loops(traced.jaxpr.jaxpr)) == [None, 64, None, 64]


@pytest.mark.usefixtures("accelerators_sizes")
@pytest.mark.parametrize("name", ["any", "left to right", "many states"])
@pytest.mark.slow
def test_an_accelerators_short_lanes_are_exact(name):
    rng = np.random.default_rng(1)
    values = chain(rng, PATTERNS.get(name, 1), 0.3)
    values = oracle.random_values(rng, 10) if name == "many states" else values
    data = drifting(rng, values, [700, 3, 64, 1300])
    _, exact = assert_exact(values, data)
    zeros = {"transition": np.where(values["transition"], np.nan, 0)}
    model = ppl.HMM(len(values["initial"]), "normal", priors="flat", fixed=zeros)
    assert_same_em_step(model, values, data, exact)


@pytest.mark.slow
def test_an_accelerator_climbs_from_its_starts_abreast(monkeypatch):
    panel = ppl.datasets.simulate_panel(12, 50).data
    emissions = {"rt": "normal", "answer": "categorical"}
    model = ppl.HMM(2, emissions, transition="reward", sequence="subject")
    wanted = model.fit(panel, **STEPS | {"n_starts": 3})
    widths, iterate = [], abreast._iterate

    def noting(step, states, *others):
        widths.append(len(states.objective))
        return iterate(step, states, *others)

    monkeypatch.setattr(abreast, "_iterate", noting)
    monkeypatch.setattr(hardware, "sizes", lambda: hardware.ACCELERATOR)
    monkeypatch.setattr(hardware, "is_accelerator", lambda device: device is not None)
    assert_close(model.fit(panel, **STEPS | {"n_starts": 3}), wanted)
    assert set(widths) == {4}


@pytest.mark.slow
def test_an_accelerator_runs_its_chains_abreast(monkeypatch):
    y, model = ppl.datasets.simulate_panel(12, 50).data["rt"], ppl.HMM(2, "normal")
    wanted = model.fit(y, "nuts").summary()
    widths, transitions = [], sampler._transitions_abreast

    def noting(density, data, states, *others):
        widths.append(len(states.iteration))
        return transitions(density, data, states, *others)

    monkeypatch.setattr(sampler, "_transitions_abreast", noting)
    monkeypatch.setattr(hardware, "sizes", lambda: hardware.ACCELERATOR)
    monkeypatch.setattr(hardware, "is_accelerator", lambda device: device is not None)
    fit = model.fit(y, "nuts")
    assert fit.converged
    assert set(widths) == {4}
    assert ((fit.summary()["mean"] - wanted["mean"]).abs() < 0.1 * wanted["sd"]).all()
    np.testing.assert_allclose(fit.summary()["sd"], wanted["sd"], rtol=0.1)


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize(
    ("model", "data"),
    [
        (ppl.GaussianMixture(3), lambda: ppl.datasets.simulate_clusters(5000).data),
        (ppl.LDA(3), lambda: ppl.datasets.simulate_corpus(6000).data),
    ],
)
def test_an_accelerators_wide_blocks_give_the_same_fit(model, data, monkeypatch):
    wanted = model.fit(data(), **STEPS)
    monkeypatch.setattr(hardware, "sizes", lambda: hardware.ACCELERATOR)
    assert_close(model.fit(data(), **STEPS), wanted)


@pytest.mark.parametrize(
    ("model", "data"),
    [
        (
            ppl.HMM(2, {"rt": "normal"}, transition="reward", sequence="subject"),
            lambda: ppl.datasets.simulate_panel(700).data,
        ),
        (ppl.GaussianMixture(3), lambda: ppl.datasets.simulate_clusters(5000).data),
    ],
)
@pytest.mark.slow
@pytest.mark.ci
def test_a_pass_in_parts_gives_the_same_fit(model, data, monkeypatch):
    rows = data()
    wanted = model.fit(rows, **STEPS)
    monkeypatch.setattr(hardware, "sizes", lambda: hardware.CPU._replace(part_entries=1024))
    assert isinstance(model.bind(rows).em_data, Divided)
    ours = model.fit(rows, **STEPS)
    assert_close(ours, wanted)
    z = wanted.problem.target.unconstrain(wanted.values)
    gradients = [fit.problem.target.evaluate(z, jacobian=True).gradient for fit in (ours, wanted)]
    np.testing.assert_allclose(*gradients, rtol=1e-8, atol=1e-8)


@pytest.mark.slow
@pytest.mark.ci
def test_queries_in_pieces_keep_the_rows_order(monkeypatch):
    panel, truth, _ = ppl.datasets.simulate_panel(700)
    panel, (rows, mixture, _) = (
        panel.sample(frac=1, random_state=0),
        ppl.datasets.simulate_clusters(9000),
    )

    def answers():
        return (
            truth.score(panel),
            truth.state_probabilities(panel),
            mixture.score(rows),
            mixture.predict(rows),
        )

    wanted = answers()
    monkeypatch.setattr(hardware, "sizes", lambda: hardware.CPU._replace(part_entries=1024))
    assert len(truth.problem.on(panel).bound_parts) == 4
    for ours, whole in zip(answers(), wanted, strict=True):
        np.testing.assert_allclose(ours, whole, rtol=1e-11, atol=1e-11)


@pytest.mark.slow
@pytest.mark.ci
def test_a_forecast_in_groups_gives_each_sequence_its_own():
    rolls, truth, _ = ppl.datasets.simulate_casino(70 * 9)
    sequences = rolls["roll"].to_numpy().reshape(70, 9)
    together = truth.forecast(sequences, 4)
    for i in (0, 69):
        np.testing.assert_allclose(together.loc[i], truth.forecast(sequences[i], 4), atol=1e-12)


def test_every_number_of_rows_has_room_in_its_grid():
    for n_rows in (size + less for size in 2 ** np.arange(4, 21) for less in (-1, 0, 1)):
        grid = kernel.plan(np.array([n_rows]))[0]
        assert n_rows <= grid.n_steps * grid.n_lanes <= grid.capacity * grid.n_lanes


@pytest.mark.parametrize(
    ("model", "data"),
    [
        (ppl.HMM(2, "normal"), lambda n, rng: rng.normal(size=n) + 3 * (np.arange(n) > n / 2)),
        (ppl.GaussianMixture(3), lambda n, rng: rng.normal(size=(n, 2))),
        (ppl.LDA(3), lambda n, rng: rng.poisson(0.5, (n // 5, 60))),
    ],
)
def test_a_class_of_thirty_compiles_once(model, data, compilations):
    rng = np.random.default_rng(0)
    model.fit(data(200, rng), **STEPS).score()
    compilations.clear()
    for n in rng.integers(50, 1000, 29):
        model.fit(data(n, rng), **STEPS).score()
    assert not compilations
