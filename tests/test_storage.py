"""Saved fits."""

import datetime
import enum
import json
import os
import pickle
import subprocess
import sys
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import arviz as az
import h5py
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pyarrow as pa
import pytest
import xarray as xr

import ppl_models as ppl
from ppl_models.results import storage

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


@pytest.mark.slow
@pytest.mark.ci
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


OTHERS = json.loads((FIXTURES / "format_1_others.json").read_text(encoding="utf-8"))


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
def test_a_saved_formula_cannot_call_other_code(saved, tmp_path, monkeypatch, holder, code):
    fit, marker = ppl.load(saved[1]), tmp_path / "marker.npy"
    # Whatever saving reads from the true formula is then cached, and only the text is forged.
    fit.save(tmp_path / "fit.nc")
    target, field = (
        (fit.model, "transition")
        if holder == "model"
        else (fit.problem.encoding.designs["transition"], "formula")
    )
    object.__setattr__(target, field, code.format(marker))
    with pytest.raises(ppl.DataError, match=r"Cannot save.*is not allowed"):
        fit.save(tmp_path / "fit.nc")
    with monkeypatch.context() as unchecked:
        unchecked.setattr(storage, "_rebuilt", lambda *_: None)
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


posix = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no modes, owners or umask")
KNOWN = {"initial": [0.5, 0.5], "transition": [[0.9, 0.1], [0.2, 0.8]]}
NORMALS = {"y_loc": [0.0, 3.0], "y_scale": [1.0, 1.0]}


@pytest.fixture(scope="module")
def small():
    return ppl.HMM(2, "normal").with_params(**KNOWN, **NORMALS)


@posix
@pytest.mark.parametrize("before", [None, 0o600, 0o664])
def test_the_mode_is_kept_and_the_file_is_synced_around_the_rename(
    small, tmp_path, monkeypatch, before
):
    path, modes, synced, write = tmp_path / "fit.nc", [], [], xr.DataTree.to_netcdf
    if before:
        path.touch()
        path.chmod(before)

    def watched(tree, temporary, **options):
        write(tree, temporary, **options)
        modes.append(temporary.stat().st_mode & 0o777)

    def sync(descriptor):
        synced.append((os.fstat(descriptor).st_ino, path.exists() and path.stat().st_size > 0))

    monkeypatch.setattr(xr.DataTree, "to_netcdf", watched)
    monkeypatch.setattr(os, "fsync", sync)
    previous = os.umask(0o027)
    try:
        small.save(path)
    finally:
        os.umask(previous)
    final = path.stat().st_mode & 0o777
    assert final == (before or 0o640)
    assert modes[0] & ~final == 0
    assert synced == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]


@posix
def test_a_link_is_followed_and_the_owner_is_kept(small, tmp_path):
    path, link = tmp_path / "fit.nc", tmp_path / "latest.nc"
    path.touch()
    link.symlink_to(path)
    owner = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), os.getgroups()[-1])
    os.chown(path, *owner)
    small.save(link)
    assert link.is_symlink()
    assert (path.stat().st_uid, path.stat().st_gid) == owner
    assert ppl.load(path).params.equals(small.params)


def test_paths_that_cannot_be_written_are_named(small, tmp_path):
    (kept := tmp_path / "kept.nc").write_bytes(b"old")
    kept.chmod(0o444)
    for path, problem in ((tmp_path, "folder"), (kept, "read-only"), (3, "not 3"), (None, "None")):
        with pytest.raises(ppl.DataError, match=problem):
            small.save(path)
    with pytest.raises(FileNotFoundError, match="no folder"):
        small.save(tmp_path / "absent" / "fit.nc")
    with pytest.raises(ppl.DataError, match="is a folder"):
        ppl.load(tmp_path)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


class OwnNormal(dist.Normal):
    pass


@pytest.mark.parametrize(
    "options",
    [{"emissions": OwnNormal}, {"emissions": "normal", "priors": {"y_loc": OwnNormal(0.0, 5.0)}}],
)
def test_a_class_of_your_own_is_named_with_a_remedy_that_works(tmp_path, options):
    model, data, path = ppl.HMM(2, **options), [0.1, 3.0, 2.0], tmp_path / "fit.nc"
    fit = model.with_params(data, **KNOWN, **NORMALS)
    with pytest.raises(ppl.DataError, match=r"OwnNormal.*params\.to_netcdf"):
        fit.save(path)
    assert not list(tmp_path.iterdir())
    fit.params.to_netcdf(path)
    assert model.with_params(data, **xr.load_dataset(path)).params.equals(fit.params)


Phase = enum.Enum("Phase", "REST WORK")
LABELS = {
    "enum": list(Phase),
    "tuple": [("a", 1), ("b", 2)],
    "decimal": [Decimal("1.5"), Decimal("2.5")],
    "uuid": [UUID(int=1), UUID(int=2)],
    "bytes": [b"\x01", b"\xff"],
    "time": [datetime.time(1), datetime.time(2)],
    "zoned": list(pd.date_range("2020", periods=2, tz="Asia/Tokyo")),
    "huge": [10**30, 10**31],
    "odd text": ["a\0b", "c/d"],
}


def with_draws(fit):
    """A fit of known parameters with draws of them, which a file also holds for ArviZ."""
    spread = np.linspace(1, 1.1, 6).reshape(2, 3)
    draws = {name: np.multiply.outer(spread, value) for name, value in fit.values.items()}
    report = ppl.load(FIXTURES / "format_1" / "von_mises_nuts.nc").report
    return replace(fit, draws=draws, report=replace(report, sample_stats={}))


@pytest.mark.parametrize("kind", LABELS)
def test_states_and_sequences_of_any_kind_come_back(tmp_path, kind):
    labels = LABELS[kind]
    ids = pd.Series(labels, dtype=object).repeat(2).array
    data = pd.DataFrame({"id": ids if kind != "enum" else [1, 1, 2, 2], "y": [0.1, 3, 2, 0]})
    model = ppl.HMM(labels, {"y": "normal"}, sequence="id")
    fit = with_draws(model.with_params(data, **KNOWN, **NORMALS))
    fit.save(tmp_path / "fit.nc")
    loaded = ppl.load(tmp_path / "fit.nc")
    assert repr(loaded.model.states) == repr(tuple(labels))
    pd.testing.assert_frame_equal(loaded.problem.training_data, fit.problem.training_data)
    np.testing.assert_equal(loaded.draws, fit.draws)


@pytest.mark.parametrize("names", [["a/b", "a_per_b"], ["a\0b", " .é\n"], [0, 1.5]], ids=ascii)
def test_draws_of_columns_with_odd_names_come_back(tmp_path, names):
    values = {f"{name}_loc": [i, 3.0] for i, name in enumerate(names)}
    values |= {f"{name}_scale": [1.0, 1.0] for name in names}
    fit = with_draws(ppl.HMM(2, dict.fromkeys(names, "normal")).with_params(**KNOWN, **values))
    fit.save(tmp_path / "fit.nc")
    np.testing.assert_equal(ppl.load(tmp_path / "fit.nc").draws, fit.draws)


def test_a_mixture_with_labelled_settings_and_an_arrow_index_comes_back(tmp_path):
    index = pd.arrays.ArrowExtensionArray(pa.array(list("abab")).dictionary_encode())
    data = pd.DataFrame([[0.1], [3], [2], [0]], pd.Index(index), [datetime.date(2020, 1, 1)])
    weights = xr.DataArray([0.7, 0.3], {"component": [1, 0]})
    fit = ppl.GaussianMixture(2, fixed={"weights": weights}).fit(data, n_starts=1)
    fit.save(tmp_path / "fit.nc")
    loaded = ppl.load(tmp_path / "fit.nc")
    xr.testing.assert_identical(loaded.model.fixed["weights"], weights)
    pd.testing.assert_frame_equal(loaded.predict_proba(), fit.predict_proba())


def test_a_topic_model_keeps_its_documents_labels(tmp_path):
    texts = {UUID(int=i): text for i, text in enumerate(["cats and dogs", "tax and debt"] * 2)}
    fit = ppl.LDA(2).fit(ppl.Corpus.from_texts(texts, stop_words=["and"]), n_starts=1)
    fit.save(tmp_path / "fit.nc")
    loaded = ppl.load(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(loaded.transform(), fit.transform())
