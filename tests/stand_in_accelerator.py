"""A script for `test_devices`: a second CPU device stands in for a GPU, as JAX's default device.

It prints, for each call, the devices on which anything was compiled, run or placed.
"""

import gc
import json
import sys
import tempfile
import warnings
from pathlib import Path

import jax
import matplotlib
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax._src import compiler

import ppl_models as ppl
from ppl_models.execution import hardware, runtime

matplotlib.use("agg")
warnings.simplefilter("ignore", ppl.FitWarning)
CPU, GPU = jax.devices()
jax.config.update("jax_default_device", GPU)
hardware.is_accelerator = lambda device: device == GPU
BRIEFLY = {"n_starts": 2, "max_iter": 3}
SHORT_CHAINS = {"n_starts": 1, "chains": 2, "draws": 8, "warmup": 8}
used, lanes, report = set(), set(), {}


def watch():
    """Note where each result of ours lies, and where JAX compiles, eager operations included."""
    to_host, compile_program, sizes = (
        runtime.to_host,
        compiler.compile_or_get_cached,
        hardware.sizes,
    )

    def noting_results(run):
        def noted():
            results = run()
            used.update(leaf.device.id for leaf in jax.tree.leaves(results))
            return results

        return to_host(noted)

    def noting_compilations(*args, **options):
        executable = compile_program(*args, **options)
        used.update(device.id for device in executable.local_devices())
        return executable

    runtime.to_host, compiler.compile_or_get_cached = noting_results, noting_compilations
    hardware.sizes = lambda: lanes.add(sizes().lanes) or sizes()


def record(name, call):
    used.clear()
    lanes.clear()
    result = call()
    gc.collect()
    report[name] = {
        "used": sorted(used),
        "wide": hardware.ACCELERATOR.lanes in lanes,
        "held": any(array.device == GPU for array in jax.live_arrays()),
    }
    return result


def program(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("loc", dist.Normal(0, 10)), 1), obs=y)


def essentials():
    rows = record("cpu: simulator", lambda: ppl.datasets.simulate_clusters(200).data)
    model = ppl.GaussianMixture(2, "spherical")
    wanted = record("cpu: default", lambda: model.fit(rows, **BRIEFLY))
    fit = record("gpu: asked", lambda: model.fit(rows, device="gpu", **BRIEFLY))
    np.testing.assert_allclose(fit.log_likelihood, wanted.log_likelihood, rtol=1e-9)
    record("cpu: later", lambda: (fit.predict(), fit.score(), fit.diagnose()))
    record("gpu: a jax.Device", lambda: model.fit(rows, device=GPU, **BRIEFLY))
    threshold, hardware.ACCELERATED_ROWS_PER_CORE = hardware.ACCELERATED_ROWS_PER_CORE, 1 / 64
    record("gpu: large", lambda: model.fit(rows, **BRIEFLY))
    record("cpu: large, but asked", lambda: model.fit(rows, device="cpu", **BRIEFLY))
    hardware.ACCELERATED_ROWS_PER_CORE = threshold


def afterwards(family, fit, data):
    """Every call that needs no argument but the data, and loading."""
    calls = ["summary", "diagnose", "loo", "simulate", "posterior_predictive", "score", "decode"]
    calls += ["state_probabilities", "predict", "predict_proba", "transform", "perplexity"]
    calls += ["dwell_times", "residuals", "transition_matrix", "top_words", "__repr__"]
    calls += [name for name in dir(fit) if name.startswith("plot_") and name != "plot_engines"]
    for name in sorted(set(calls) & set(dir(fit))):
        try:
            record(f"cpu: {family} {name}", getattr(fit, name))
        except (TypeError, ppl.DataError):
            continue
    with tempfile.TemporaryDirectory() as folder:
        fit.save(path := Path(folder, "fit.nc"))
        record(f"cpu: {family} load", lambda: ppl.load(path).score(data))
    record(f"cpu: {family} prior", lambda: fit.model.prior_predictive(data, draws=4))
    record(f"cpu: {family} known", lambda: fit.model.with_params(data, **fit.params).score())


def everything():
    import dask.dataframe as dd

    panel, truth, _ = record("cpu: panel", lambda: ppl.datasets.simulate_panel(6, 30))
    rows = ppl.datasets.simulate_clusters(200).data
    corpus = record("cpu: corpus", lambda: ppl.datasets.simulate_corpus(20, 10, 2).data)
    cases = {
        "hmm": (truth.model, panel),
        "mixture": (ppl.GaussianMixture(2), rows),
        "topics": (ppl.LDA(2), corpus),
    }
    with jax.default_device(CPU):
        priors = {"loc": dist.Normal(0.0, 5.0), "weights": dist.Dirichlet(np.ones(2))}
        rates = {"y_rate": dist.Gamma(2.0, 1.0), "transition": dist.Dirichlet(np.ones(2))}
    others = {
        "priors": (ppl.GaussianMixture(2, priors=priors), rows),
        "rates": (ppl.HMM(2, "poisson", priors=rates), np.arange(40) % 7),
        "deep": (ppl.DeepGaussianMixture((2, 1), (2, 1)), np.random.default_rng(0).random((90, 4))),
    }
    for family, (model, data) in others.items():
        afterwards(family, record(f"cpu: {family}", lambda: model.fit(data, **BRIEFLY)), data)
    engines = {"em": BRIEFLY, "map": BRIEFLY, "svi": BRIEFLY, "nuts": SHORT_CHAINS}
    for side, device in (("cpu", None), ("gpu", "gpu")):
        for family, (model, data) in cases.items():
            for method, options in engines.items():
                name = f"{side}: {family} {method}"
                fit = record(name, lambda: model.fit(data, method, device=device, **options))
                if device and method == "em":
                    afterwards(family, fit, data)
        model, options = ppl.GaussianMixture(2), BRIEFLY | {"device": device}
        keyed = rows.assign(key=np.arange(len(rows)) % 2)
        calls = {
            "by": lambda: model.fit(keyed, by="key", **options),
            "dask": lambda: model.fit(dd.from_pandas(rows, 2), **options),
            "select": lambda: ppl.select([model], rows, **options),
            "calibrate": lambda: ppl.calibrate(model, rows, "em", replicates=2, **options),
            "infer": lambda: ppl.infer(program, np.arange(3.0), method="map", **options),
        }
        for name, call in calls.items():
            record(f"{side}: {name}", call)


if __name__ == "__main__":
    watch()
    {"essentials": essentials, "everything": everything}[sys.argv[1]]()
    print(json.dumps(report))
