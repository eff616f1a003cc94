"""The library works in a new process however it is imported, and never hangs in a forked one."""

import itertools
import os

import pytest

ORDERS = [
    "; ".join(f"import {name}" for name in order)
    for order in itertools.permutations(["arviz", "numpyro", "jax", "ppl_models"])
]
SUBMODULES_FIRST = [
    "import arviz; import jax.numpy; import ppl_models",
    "import arviz; from jax.scipy.special import gammaln; import ppl_models",
    "import arviz; from numpyro.infer import MCMC; import ppl_models",
    "import arviz; from ppl_models.distributions import HiddenMarkov",
    "import dask.dataframe, xarray, arviz, ppl_models",
]
USUAL = [
    "import arviz; import ppl_models",
    "import arviz; import numpyro.distributions, ppl_models",
]

# No submodule is missing from its parent, and NumPyro's ELBO, which looks one up, can be traced.
CHECK = """
import sys, ppl_models, jax, numpyro, numpyro.distributions as dist
from numpyro.infer import Trace_ELBO
for name in list(sys.modules):
    parent, _, child = name.rpartition(".")
    if parent.startswith("numpyro") or parent in ("jax.numpy", "jax.scipy"):
        assert child in vars(sys.modules[parent]), name
model = lambda: numpyro.sample("x", dist.Normal(0.0, 1.0))
jax.eval_shape(lambda: Trace_ELBO().loss(jax.random.key(0), {}, model, model))
"""
EVERY_ENGINE = """
import numpy as np
from numpyro.infer import MCMC, NUTS
y = np.random.default_rng(0).normal(3, size=50)
for method in ("em", "map", "svi", "nuts"):
    fit = ppl_models.GaussianMixture(1).fit(y, method)
    assert abs(fit.params["loc"].item() - y.mean()) < 0.1
MCMC(NUTS(model), num_warmup=2, num_samples=2, progress_bar=False).run(jax.random.key(0))
"""


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("imports", USUAL)
def test_arviz_may_be_imported_first(imports, python):
    python("-c", imports + CHECK)


@pytest.mark.slow
@pytest.mark.parametrize("imports", [*USUAL, *SUBMODULES_FIRST, *ORDERS])
def test_every_engine_runs_after_any_order_of_imports(imports, python):
    python("-c", imports + CHECK + EVERY_ENGINE)


POOLS = """
import multiprocessing, sys
import ppl_models as ppl

Y = [0.0, 0.1, 3.0, 3.2]

def known(_):
    return ppl.HMM(1, "normal").with_params(initial=[1], transition=[[1]], y_loc=0, y_scale=1)

def score(_):
    return known(_).score(Y)

def refitted(fit):
    return fit.model.fit(Y, init=fit), fit.score()

def in_pool(how, job, argument=None):
    with multiprocessing.get_context(how).Pool(1) as pool:
        return pool.apply_async(job, [argument]).get(300)

if __name__ == "__main__" and sys.argv[1] == "fork":
    known(None), ppl.datasets.simulate_clusters(10)
    assert in_pool("fork", score) == score(None)
    try:
        in_pool("fork", score)
    except ppl.DataError as error:
        print(error)
elif __name__ == "__main__":
    for model in (ppl.HMM(2, "normal"), ppl.GaussianMixture(2)):
        fit = model.fit(Y)
        theirs, their_score = in_pool("spawn", refitted, fit)
        assert their_score == fit.score()
        assert abs(theirs.score() - fit.score()) < 1e-4
"""


@pytest.fixture
def pools(tmp_path):
    (path := tmp_path / "pools.py").write_text(POOLS, encoding="utf-8")
    return path


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this platform cannot fork")
def test_a_fork_works_before_jax_starts_and_names_spawn_afterwards(pools, python):
    assert "get_context('spawn')" in python(pools, "fork")


@pytest.mark.slow
def test_fits_travel_to_and_from_a_spawned_process(pools, python):
    python(pools, "spawn")
