"""Engines against each other, cross-validation's memory, and starting up."""

import os
import statistics
import subprocess
import sys
import tempfile

import jax
from jax import lax

import ppl_models as ppl
from ppl_models.execution.checkpoints import NOWHERE
from ppl_models.execution.progress import progress_bar
from ppl_models.execution.runtime import compiled
from ppl_models.inference.laplace import find_modes
from ppl_models.inference.nuts.chain import Chain
from tests.benchmarks.bench_hmm import gaussian_panel
from tests.benchmarks.measure import Row, in_new_process, pin, race, timed, vary

CASINO = (
    "import ppl_models as ppl, numpy as np; y = np.random.default_rng(0).integers(6, size=300); "
    "y[100:160:2] = 5; ppl.HMM(2, 'categorical').fit(y).decode(y)"
)


def _two_fits(y, method):
    return [timed(lambda: ppl.HMM(4, "normal").fit(y, method, seed=seed))[0] for seed in range(2)]


def bench_svi(rng):
    y = gaussian_panel(rng, vary(rng, 1000), 100, 4)
    (svi, _), (nuts, _) = (in_new_process(_two_fits, y, method) for method in ("svi", "nuts"))
    for i, call in enumerate(("first", "repeat")):
        yield Row(
            f"HMM default SVI, {y.size:,} rows, 4 states, {call} call",
            "s",
            svi[i],
            {"our NUTS": nuts[i]},
            {"our NUTS": 3},
        )


def _four_chains(y, n_cores):
    pin(sorted(os.sched_getaffinity(0))[:n_cores])
    return race({"fit": lambda: ppl.HMM(3, "normal").fit(y, "nuts")}, 3)["fit"]


def bench_cores(rng):
    y = gaussian_panel(rng, vary(rng, 50), 200, 3)
    with tempfile.TemporaryDirectory() as cache:
        one, two = (in_new_process(_four_chains, y, n, cache=cache)[0] for n in (1, 2))
    work = f"HMM NUTS, {len(y)} x 200, four chains on two cores"
    yield Row(work, "x one core's time", two / one, {}, limit=0.6, note=f"{two:.2f} s; {one:.2f} s")


@compiled
def _gradients(density, z, data):
    return lax.fori_loop(
        0, 1000, lambda _, z: z + 1e-12 * jax.grad(density.log_density)(z, data), z
    )


def bench_gradient_in_a_chain(rng):
    """A leapfrog step of one chain, against the gradient alone in a compiled loop."""
    problem = ppl.HMM(3, "normal").bind(gaussian_panel(rng, vary(rng, 50), 200, 3))
    (peak, *_), *_ = find_modes(problem, rng, None, None, False)
    target, bar, steps = problem.target, progress_bar(False, ""), []
    chain = Chain(target, peak.gaussian, rng, 10, NOWHERE)
    chain.run(300, 0.8, bar)
    times = race(
        {
            "chain": lambda: steps.append(chain.run(1000, None, bar).stat("n_steps").sum()),
            "alone": lambda: _gradients(target.density, peak.gaussian.center, target.data),
        }
    )
    inside, alone = times["chain"] / statistics.median(steps), times["alone"] / 1000
    note = f"{1e6 * inside:.0f} us against {1e6 * alone:.0f} us"
    yield Row("HMM gradient inside a chain", "x its time alone", inside / alone, {}, note=note)


def _loo(path):
    fit = ppl.load(path)
    seconds, result = timed(fit.loo)
    return seconds, result.n_data_points, result.n_samples


def bench_loo(rng):
    with tempfile.TemporaryDirectory() as folder:
        ppl.HMM(3, "normal").fit(gaussian_panel(rng, 1, 100_000, 3), "svi").save(f"{folder}/fit.nc")
        (seconds, n_rows, n_draws), peak = in_new_process(_loo, f"{folder}/fit.nc")
    yield Row(
        f"loo(), {n_rows:,} steps x {n_draws:,} draws",
        "MB",
        peak,
        {},
        limit=2000,
        note=f"{seconds:.0f} s",
    )


def bench_start_up(rng):
    def python(code):
        return lambda: subprocess.run([sys.executable, "-c", code], check=True)

    times = race(
        {
            "floor": python("import numpyro, pandas"),
            "import": python("import ppl_models"),
            "casino": python(CASINO),
        },
        3,
    )
    unit, note = "x `import numpyro, pandas`", f"which takes {times['floor']:.2f} s"
    yield Row(
        "`import ppl_models`", unit, times["import"] / times["floor"], {}, limit=1.3, note=note
    )
    yield Row(
        "Casino fit and decode in a new process, cache warm",
        unit,
        times["casino"] / times["floor"],
        {},
        limit=2.5,
    )
