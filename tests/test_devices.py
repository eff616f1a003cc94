"""Work runs on the device that was chosen, and by default stays off a GPU."""

import json
from pathlib import Path

import jax
import pytest

import ppl_models as ppl
from ppl_models.execution import hardware

SCRIPT = Path(__file__).with_name("stand_in_accelerator.py")


@pytest.mark.parametrize("calls", [pytest.param("essentials", marks=pytest.mark.ci), "everything"])
@pytest.mark.slow
def test_calls_run_where_they_should_beside_an_accelerator(calls, python):
    output = python(SCRIPT, calls, XLA_FLAGS="--xla_force_host_platform_device_count=2")
    report = json.loads(output)
    assert {name[:3] for name in report} == {"cpu", "gpu"}
    for name, seen in report.items():
        if name.startswith("cpu"):
            assert 1 not in seen["used"], name
            assert not seen["wide"], name
            assert not seen["held"], name
        else:
            assert 1 in seen["used"], name
            assert seen["wide"] or name == "gpu: infer", name


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="there is an accelerator")
def test_without_a_gpu_large_work_stays_and_asking_for_one_names_the_extra():
    assert hardware.choose(None, 10**12).platform == "cpu"
    with pytest.raises(ppl.DataError, match="cuda extra"):
        ppl.GaussianMixture(2).fit([0.0, 0.1, 3.0, 3.2], device="gpu")


@pytest.mark.parametrize("device", ["cuda", 0, ["cpu"]])
def test_an_unknown_device_is_refused(device):
    with pytest.raises(ppl.DataError, match="'cpu', 'gpu'"):
        ppl.HMM(2, "normal").fit([0.0, 0.1, 3.0, 3.2], device=device)
