"""Engines against each other, cross-validation's memory, and starting up."""

import subprocess
import sys
import tempfile

import ppl_models as ppl
from tests.benchmarks.bench_hmm import gaussian_panel
from tests.benchmarks.measure import Row, in_new_process, race, timed, vary

CASINO = (
    "import ppl_models as ppl, numpy as np; y = np.random.default_rng(0).integers(6, size=300); "
    "y[100:160:2] = 5; ppl.HMM(2, 'categorical').fit(y).decode(y)"
)


def _two_fits(y, method):
    return [timed(lambda: ppl.HMM(4, ("normal")).fit(y, method, seed=seed))[0] for seed in range(2)]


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
