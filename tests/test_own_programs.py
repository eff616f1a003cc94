"""`ppl.infer`: replicates and cross-validation through wrappers, and what it leaves behind."""

import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from jax._src import dtypes
from numpyro import handlers
from numpyro.infer import MCMC, NUTS
from scipy import stats

import ppl_models as ppl
from ppl_models.distributions import DeepMixture, HiddenMarkov, TopicMixture
from ppl_models.execution.constants import own_constants
from ppl_models.results.replicates import sized_like

NAN, KEY = np.nan, jax.random.key(0)
HALF, MOVES = np.full(2, 0.5), np.array([[0.7, 0.3], [0.2, 0.8]])
TOPICS = np.array([[0.7, 0.2, 0.1], [0.1, 0.3, 0.6]])
SERIES = np.array([[0.1, 2.0, 1.0, 0.4], [1.5, 0.2, NAN, NAN], [NAN] * 4])
COUNTS = np.array([[5, 1, 0], [0, 0, 0], [2, 9, 30]])
KEPT = np.array([True, False, True])


def chain(shift=0.0):
    return HiddenMarkov(HALF, MOVES, dist.Normal(shift + np.array([0.0, 2.0])))


WRAPPERS = {
    "expand": lambda family: family.expand([3]),
    "event": lambda family: family.expand([3]).to_event(1),
    "mask": lambda family: family.mask(KEPT),
    "nested": lambda family: family.mask(KEPT).to_event(1).expand([2]).mask(KEPT[:2]).to_event(1),
}
SIZED = {
    "chain": (chain, SERIES),
    "walk": (dist.GaussianRandomWalk, SERIES),
    "chains": (
        lambda: dist.MixtureSameFamily(dist.Categorical(HALF), chain(HALF[:, None, None])),
        SERIES,
    ),
    "general": (lambda: dist.MixtureGeneral(dist.Categorical(HALF), [chain(), chain(1)]), SERIES),
    "transformed": (
        lambda: dist.TransformedDistribution(chain(), dist.transforms.ExpTransform()),
        SERIES,
    ),
    "rows": (lambda: DeepMixture(HALF, np.eye(2, 4), None, np.ones((2, 4))), SERIES),
    "topics": (lambda: TopicMixture(HALF, TOPICS), COUNTS),
}
TOTALS = {
    "topics": lambda: TopicMixture(HALF, TOPICS).mask(KEPT).to_event(1),
    "multinomial": lambda: dist.Multinomial(probs=TOPICS[0]).expand([3]),
    "dirichlet": lambda: dist.DirichletMultinomial(TOPICS[0]),
    "emission": lambda: HiddenMarkov(HALF, MOVES, TopicMixture(MOVES, TOPICS)),
}


@pytest.mark.parametrize(
    ("name", "wrapper"),
    [
        *(("chain", wrapper) for wrapper in WRAPPERS),
        *((name, "nested") for name in list(SIZED)[1:]),
    ],
)
def test_a_replicate_has_the_shape_of_the_data(name, wrapper):
    make, value = SIZED[name]
    value = np.stack([value, value])
    drawn = jax.eval_shape(lambda y: sized_like(WRAPPERS[wrapper](make()), y).sample(KEY), value)
    assert drawn.shape == value.shape


@pytest.mark.parametrize(
    "name", ["topics", *(pytest.param(name, marks=pytest.mark.slow) for name in list(TOTALS)[1:])]
)
def test_a_replicate_of_counts_has_their_totals(name):
    drawn = jax.jit(lambda y: sized_like(TOTALS[name](), y).sample(KEY, (50,)))(COUNTS)
    assert (drawn.sum(-1) == COUNTS.sum(-1)).all() and drawn[:, 2].std(0).all()


def test_masked_and_missing_data_are_no_units_and_whole_numbers_can_have_a_density():
    y, holes = np.array([1, 99, 2]), np.array([0.5, NAN, 1.5])

    def program():
        loc = numpyro.sample("loc", dist.Normal(0, 10))
        with numpyro.plate("row", 3), handlers.mask(mask=KEPT):
            numpyro.sample("y", dist.Normal(loc), obs=y)
            numpyro.sample("holes", dist.Normal(loc), obs=holes)
            numpyro.factor("penalty", -0.5)

    fit = ppl.infer(program, method="map")
    drawn = fit.posterior_predictive().posterior_predictive
    assert set(drawn.data_vars) == {"y", "holes"} and (drawn["y"].values % 1).all()
    assert (np.isnan(drawn["holes"].values) == np.isnan(holes)).all()
    seen, variance = np.array([1, 2, 0.5, 1.5]), 1 / 3.01
    exact = stats.norm((seen.sum() - seen) * variance, np.sqrt(1 + variance)).logpdf(seen)
    result = fit.loo()
    assert (fit.n_observations, result.n_data_points) == (4, 6)
    np.testing.assert_allclose(result.elpd_i, [*exact, -0.5, -0.5], atol=0.03)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Pareto k")
@pytest.mark.parametrize("scale", [1.0, 2.0])
def test_the_three_distributions_under_a_plate(scale):
    def families(loc):
        share = jax.nn.sigmoid(loc)
        return {
            "series": (chain(loc), SERIES),
            "words": (TopicMixture(jnp.stack([share, 1 - share]), TOPICS), COUNTS),
            "rows": (DeepMixture(HALF, loc + np.eye(2, 4), None, np.ones((2, 4))), SERIES),
        }

    def program():
        loc = numpyro.sample("loc", dist.Normal())
        with numpyro.plate("unit", 3), handlers.scale(scale=scale), handlers.mask(mask=KEPT):
            for name, (family, value) in families(loc).items():
                numpyro.sample(name, family, obs=value)

    fit = ppl.infer(program, method="map")
    for tree in (fit.idata, fit.posterior_predictive()):
        drawn = tree.posterior_predictive
        assert (drawn["words"].values.sum(-1) == COUNTS.sum(-1)).all()
        for name in ("series", "rows"):
            assert (np.isnan(drawn[name].values) == np.isnan(SERIES)).all()
            assert np.diff(drawn[name].values[:, :, 0]).all()
    for name, (family, value) in families(float(fit.idata.posterior["loc"][0, 0])).items():
        expected = scale * KEPT * family.log_prob(value)
        draw = {"loc": fit.sampled["loc"][0, :1]}
        by_batch = next(fit.problem.checks("sequence").pointwise(draw))[name][0]
        np.testing.assert_allclose(by_batch, expected, 1e-4, 1e-6)
    assert fit.loo(unit="sequence").n_data_points == 4
    # So few sequences are left out step by step, unless a scale ties their steps together.
    assert fit.loo().n_data_points == (7 if scale == 1 else 4)


def test_jax_remembers_an_arrays_precision_in_canonicalize_value():
    """`own_constants` replaces this private function, and is needed while JAX behaves so."""
    array, original = np.array([0.1]), dtypes.canonicalize_value
    single = original(array)
    with jax.enable_x64(True):
        assert original(array) is single
        with own_constants():
            assert jax.jit(lambda x: x * array)(1.0) == 0.1
    assert dtypes.canonicalize_value is original


def regression(x, y):
    slope = numpyro.sample("slope", dist.Normal(0, 100))
    numpyro.sample("y", dist.Normal(slope * x, 1), obs=y)


class Regression:
    def __init__(self, x, y):
        self.data = {"x": x, "y": y}

    def __call__(self):
        regression(**self.data)


def with_defaults(x, y):
    return lambda x=x, y=y: regression(x, y)


def with_globals(x, y):
    helper = eval("lambda: regression(x, y)", {"regression": regression, "x": x, "y": y})
    return lambda: helper()


def with_frame(x, y):
    frame = pd.DataFrame({"x": x, "y": y})
    return lambda: regression(frame["x"].values, frame["y"].to_numpy())


def with_scan(x, y):
    def program():
        slope = numpyro.sample("slope", dist.Normal(0, 100))
        mean = jax.lax.scan(
            lambda _, own: (None, jax.jit(lambda a: a * x)(slope)[0] + slope * own), None, x
        )[1]
        numpyro.sample("y", dist.Normal(mean, 1), obs=y)

    return program


FORMS = {
    "partial": lambda x, y: functools.partial(regression, x, y=y),
    "object": Regression,
    "method": lambda x, y: Regression(x, y).__call__,
    "handler": lambda x, y: handlers.scale(Regression(x, y), 1.0),
    "defaults": with_defaults,
    "globals": with_globals,
    "frame": with_frame,
    "scan": with_scan,
}


def test_a_program_serves_float32_jax_before_and_after_infer():
    program = FORMS["partial"](np.linspace(0, 1, 5), np.arange(5.0))

    def in_float32():
        score = jax.jit(lambda a: numpyro.infer.util.log_density(program, (), {}, {"slope": a})[0])
        assert score(4.0).dtype == "float32"
        return score

    fit = ppl.infer(program, method="map")
    held = in_float32()
    assert fit.idata.log_likelihood["y"].values.mean() == pytest.approx(-1.02, abs=0.02)
    assert held(4.0) == in_float32()(4.0)


@pytest.mark.slow
@pytest.mark.parametrize("infer_first", [True, False])
@pytest.mark.parametrize("form", FORMS)
def test_any_callable_serves_infer_and_plain_mcmc(form, infer_first):
    x, y = np.linspace(0, 1, 5), np.arange(5.0) + 0.1
    program = FORMS[form](x, y)
    mcmc = MCMC(NUTS(program), num_warmup=100, num_samples=200, progress_bar=False)
    if not infer_first:
        mcmc.run(KEY)
    fit = ppl.infer(program, method="map")
    if infer_first:
        mcmc.run(KEY)
    slope, draws = float(fit.params["slope"]), mcmc.get_samples()["slope"]
    assert draws.dtype == "float32" and draws.mean() == pytest.approx(slope, abs=0.4)
    assert fit.log_likelihood == pytest.approx(stats.norm(slope * x).logpdf(y).sum(), abs=1e-12)


@pytest.mark.parametrize(
    "method", ["map", *(pytest.param(name, marks=pytest.mark.slow) for name in ("svi", "nuts"))]
)
def test_a_dropped_fit_releases_its_program_and_data(method):
    program = Regression(np.linspace(0, 1, 500).copy(), jnp.arange(500.0))
    references = [weakref.ref(part) for part in (program, *program.data.values())]
    program.fit = ppl.infer(program, method=method)
    tree = program.fit.posterior_predictive()
    del program
    gc.collect()
    assert tree.posterior_predictive["y"][0, 0].values.shape == (500,)
    del tree
    # The first collection frees the program, and with it the code that holds its arrays.
    gc.collect()
    gc.collect()
    assert [reference() is None for reference in references] == [True] * 3
