import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import hypothesis
import jax
import matplotlib
import pandas as pd
import pytest

SHARED = Path(__file__).parents[2] / "shared"

# A run started in the background inherits an ignored Ctrl-C, and the tests of it would never end.
signal.signal(signal.SIGINT, signal.default_int_handler)
matplotlib.use("agg")
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25
)
hypothesis.settings.load_profile("seeded")


class Shared:
    """The real data and other programs' results, read in place."""

    path = SHARED

    def data(self, name, **options):
        return pd.read_csv(SHARED / "data" / name, **options)

    def reference(self, name):
        return json.loads((SHARED / "reference" / f"{name}.json").read_text(encoding="utf-8"))


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("the folder of shared data and reference results is not beside the checkout")
    return Shared()


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def compilations():
    """The names of the functions that JAX lowers during a test, whatever the disk cache holds."""
    names = []

    def record(event, duration, fun_name=None, **_):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(record)
    yield names
    jax.monitoring.unregister_event_duration_listener(record)


@pytest.fixture
def python():
    """Run Python in a new process with these arguments and variables, and return its output."""

    def run(*arguments, **variables):
        root = str(Path(__file__).parents[1])
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            env=os.environ | {"PYTHONPATH": root} | variables,
            capture_output=True,
            encoding="utf-8",
            timeout=900,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run
