"""The enumerated programs have the textbook's graph, and the kernel's density and gradient."""

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from numpyro.contrib.funsor import enum, log_density
from numpyro.infer.inspect import get_model_relations
from numpyro.infer.util import potential_energy

import ppl_models as ppl
from ppl_models.core.parameters import sample_sites
from tests.mixture import oracle

PLAIN = {kind: ppl.GaussianMixture(3, kind) for kind in ("full", "tied", "diagonal", "spherical")}
DEEP = ppl.DeepGaussianMixture((3, 2), (2, 1))


def rows():
    return ppl.datasets.simulate_clusters(16, 4).data


def assert_programs_agree(model, data):
    rng = np.random.default_rng(0)
    own = data.parameters.items()
    point = {name: p.constrain(0.3 * rng.standard_normal(p.size)) for name, p in own}

    def evaluate(program, point):
        def density(values):
            # Only changes that keep weights summing to 1, and matrices symmetric, have a meaning.
            values = {n: v / v.sum() if "weights" in n else v for n, v in values.items()}
            if model.structure in ("full", "tied"):
                values = values | {
                    "covariance": (values["covariance"] + values["covariance"].mT) / 2
                }
            return log_density(enum(handlers.seed(program, 0), -2), (data,), {}, values)[0]

        return ravel_pytree(jax.value_and_grad(density)(point))[0]

    programs = model.program, model.enumerated_program
    both = jax.jit(lambda point: [evaluate(program, point) for program in programs])
    fast, textbook = both.lower(point).compile({"xla_backend_optimization_level": 0})(point)
    assert np.isfinite(fast).all()
    np.testing.assert_allclose(fast, textbook, rtol=1e-9, atol=1e-9)


def every_model(*by_default):
    models = (PLAIN | {"deep": DEEP}).items()
    slow = pytest.mark.slow
    cases = [
        pytest.param(m, id=name, marks=() if name in by_default else slow) for name, m in models
    ]
    return pytest.mark.parametrize("model", cases)


@every_model("tied", "diagonal", "spherical")
def test_the_programs_agree_on_complete_rows(model, x64):
    assert_programs_agree(model, model.prepare(rows()))


@every_model("full", "deep")
def test_the_programs_agree_with_missing_cells_weights_and_labels(model, x64):
    y = oracle.with_gaps(rows())
    y.iloc[[1, 5]] = np.nan
    roles = {"weights": np.linspace(2, 0, 16), "labels": [0, 2, 1, *[None] * 13]}
    assert_programs_agree(model, model.prepare(y, **roles))


def graph(model):
    return get_model_relations(model.enumerated_program, (model.prepare(rows()),))


def parents(relations):
    return {name: set(own) for name, own in relations["sample_sample"].items() if own}


@pytest.mark.parametrize(
    ("kind", "prior"),
    [("full", "HierarchicalInverseWishart"), ("spherical", "HierarchicalInverseGamma")],
)
def test_the_gaussian_mixtures_graph_is_the_textbooks(kind, prior, x64):
    relations = graph(PLAIN[kind])
    assert parents(relations) == {
        "component": {"weights"},
        "observations": {"component", "loc", "covariance"},
    }
    assert relations["plate_sample"] == {"row": ["component", "observations"]}
    assert relations["sample_dist"] == {
        "weights": "Dirichlet",
        "loc": "MultivariateNormal" if kind == "full" else "Normal",
        "covariance": prior,
        "component": "CategoricalProbs",
        "observations": "MultivariateNormal",
    }


def test_the_deep_mixtures_graph_is_the_textbooks(x64):
    each = ("component", "loc", "loadings", "noise")
    assert parents(graph(DEEP)) == {
        "component_1": {"weights_1"},
        "component_2": {"weights_2"},
        "observations": {f"{name}_{layer}" for name in each for layer in (1, 2)},
    }


def test_numpyro_and_the_engines_have_one_prior_on_the_variances(x64):
    fixed = {"covariance": [np.nan, 2.0, np.nan]}
    own = ppl.GaussianMixture(3, "spherical", fixed=fixed).prepare(rows()).parameters["covariance"]

    @jax.jit
    def both(z):
        ours = own.log_prior(own.constrain(z)) + own.log_jacobian(own.embed(z))
        return ours, -potential_energy(sample_sites, ({"v": own},), {}, {"v": z})

    ours, theirs = both(np.array([0.3, -1.0]))
    assert float(ours) == pytest.approx(float(theirs), rel=1e-10)
