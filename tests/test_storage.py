"""Saved fits."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import arviz as az
import h5py
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr

import ppl_models as ppl

FIXTURES = Path(__file__).parent / "fixtures"

pytestmark = pytest.mark.filterwarnings("ignore::ppl_models.FitWarning")


def rich_fit():
    """Splines, factors, named states, priors, fixed entries, a date order and a text index."""
    panel = ppl.datasets.simulate_panel(8, 25).data
    panel = panel.assign(
        site=np.where(panel["subject"] % 2, "Zürich", "null"),
        block=panel["trial"] // 13,
        day=pd.to_datetime(panel["trial"], unit="D"),
    )
    model = ppl.HMM(
        ["guessing", "thinking"],
        {"rt": "normal", "answer": "categorical"},
        initial="site",
        transition="bs(reward, df=4) + C(block) + scale(trial):site",
        sequence="subject",
        order="day",
        priors={
            "rt_loc": dist.TruncatedNormal(np.array([5.5, 6.5]), 1.0, low=0.0),
            "rt_scale": dist.LogNormal(-1.0, 1.0).expand([2]),
        },
        fixed={"answer_probs": pd.DataFrame({"right": [0.5, np.nan], "wrong": [0.5, np.nan]})},
    )
    return model.fit(panel.rename(index="r{}".format), "nuts", chains=2, draws=20)


def predictions(fit):
    new = fit.problem.training_data.head(30)
    return {
        "smoothed": fit.state_probabilities(new).to_numpy(),
        "moves": fit.transition_matrix(new).values,
        "score": fit.score(new),
        **fit.values,
        **{f"draws_{name}": value for name, value in fit.draws.items()},
    }


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    fit, path = rich_fit(), tmp_path_factory.mktemp("saved") / "fit.nc"
    fit.save(path)
    return fit, path


def test_another_process_gets_identical_results(saved, tmp_path):
    fit, path = saved
    code = (
        "import sys, numpy, ppl_models, tests.test_storage as t; numpy.savez(sys.argv[2], "
        "**t.predictions(ppl_models.load(sys.argv[1])))"
    )
    subprocess.run(
        [sys.executable, "-c", code, path, tmp_path / "out.npz"],
        check=True,
        cwd=FIXTURES.parents[1],
    )
    with np.load(tmp_path / "out.npz") as theirs:
        for name, value in predictions(fit).items():
            np.testing.assert_array_equal(theirs[name], value)


def test_the_model_and_data_come_back_and_arviz_reads_the_file(saved):
    fit, path = saved
    for loaded in (ppl.load(path), pickle.loads(pickle.dumps(fit))):
        assert repr(loaded.model) == repr(fit.model)
        pd.testing.assert_frame_equal(loaded.problem.training_data, fit.problem.training_data)
    np.testing.assert_array_equal(az.from_netcdf(path)["posterior"]["rt_loc"], fit.draws["rt_loc"])


def test_format_1_still_opens_whole():
    fit = ppl.load(FIXTURES / "format_1_hmm.nc")
    with np.load(FIXTURES / "format_1_hmm_predictions.npz") as expected:
        for name, value in predictions(fit).items():
            np.testing.assert_allclose(value, expected[name], rtol=1e-9, atol=1e-12)
    assert fit.idata["sample_stats"].sizes == {"chain": 2, "draw": 20}
    assert "TruncatedDistribution" in repr(fit.model)


OTHERS = json.loads((FIXTURES / "format_1_others.json").read_text())


@pytest.mark.parametrize("name", OTHERS)
def test_format_1_of_every_other_model_still_opens(name):
    fit = ppl.load(FIXTURES / f"format_1_{name}.nc")
    assert {key: (value**2).sum().item() for key, value in fit.params.items()} == pytest.approx(
        OTHERS[name]["sums"]
    )
    assert fit.score() == pytest.approx(OTHERS[name]["score"], rel=1e-5)


def test_known_parameters_can_be_saved(tmp_path):
    truth = ppl.datasets.simulate_casino().truth
    truth.save(tmp_path / "truth.nc")
    assert ppl.load(tmp_path / "truth.nc").score([6, 6, 1]) == truth.score([6, 6, 1])


def test_truncated_foreign_edited_and_future_files_are_refused(saved, tmp_path):
    content, path = saved[1].read_bytes(), tmp_path / "bad.nc"
    for bad in (content[: len(content) // 2], b"", b"a,b\n1,2\n", pickle.dumps([1])):
        path.write_bytes(bad)
        with pytest.raises(ppl.DataError, match="Cannot load"):
            ppl.load(path)
    xr.Dataset({"a": ("x", [1])}).to_netcdf(path, engine="h5netcdf")
    with pytest.raises(ppl.DataError, match="not written by ppl_models"):
        ppl.load(path)
    path.write_bytes(content)
    with h5py.File(path, "r+") as file:
        file["posterior/rt_loc"][0, 0, 0] += 1
    with pytest.raises(ppl.DataError, match="checksum"):
        ppl.load(path)
    with h5py.File(path, "r+") as file:
        file.attrs["ppl_models_format"] = 99
    with pytest.raises(ppl.DataError, match=r"format 99.*Upgrade"):
        ppl.load(path)


@pytest.mark.parametrize("holder", ["model", "design"])
@pytest.mark.parametrize(
    "code",
    [
        "open('{}', 'w')",
        "np.save('{}', 1)",
        "I(reward.to_csv('{}'))",
        "I([open('{}', 'w') for _ in [1]])",
    ],
)
def test_a_saved_formula_cannot_call_other_code(saved, tmp_path, holder, code):
    fit, marker = ppl.load(saved[1]), tmp_path / "marker.npy"
    target, field = (
        (fit.model, "transition")
        if holder == "model"
        else (fit.problem.encoding.designs["transition"], "formula")
    )
    object.__setattr__(target, field, code.format(marker))
    fit.save(tmp_path / "fit.nc")
    with pytest.raises(ppl.DataError, match="is not allowed"):
        ppl.load(tmp_path / "fit.nc")
    assert not marker.exists()


def test_a_failed_save_leaves_the_old_file_whole(saved, tmp_path, monkeypatch):
    def fail_half_way(tree, path, **_):
        Path(path).write_bytes(b"half")
        raise OSError("No space left on device")

    path = tmp_path / "fit.nc"
    path.write_bytes(b"the old fit")
    monkeypatch.setattr(xr.DataTree, "to_netcdf", fail_half_way)
    with pytest.raises(OSError, match="No space"):
        saved[0].save(path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"the old fit"]
