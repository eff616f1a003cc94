"""A fit that is stopped and run again with its checkpoint equals one that was never stopped."""

import multiprocessing
import os
import shutil
import sqlite3
import sys
from contextlib import closing

import numpy as np
import pytest

import ppl_models as ppl
from ppl_models.execution import checkpoints, workers
from ppl_models.inference import climb
from ppl_models.inference.em import step
from ppl_models.inference.nuts import chain
from ppl_models.topics.collapsed import updates
from tests.cluster.frames import cut, panel, triplets

pytestmark = pytest.mark.filterwarnings("ignore::ppl_models.FitWarning")
MODEL = ppl.HMM(2, {"rt": "normal"}, sequence="subject", order="trial")
SWEEPS = {"n_starts": 3, "max_iter": 30}


def labelled():
    frame, y = triplets()
    return ppl.Corpus.from_triplets(frame), y


# The model, its data, its options, and the compiled call that does its work.
FITS = {
    "em": (MODEL, panel, {}, (climb, "_iterate")),
    "nuts": (MODEL, panel, {"method": "nuts", "draws": 300}, (chain, "_transitions")),
    "em on Dask": (MODEL, lambda: cut(panel(), 90), {"n_starts": 2}, (step, "_expect")),
    "topics": (ppl.SupervisedLDA(3), labelled, SWEEPS, (updates, "document_step")),
    "topics on Dask": (
        ppl.LDA(3),
        lambda: cut(triplets()[0], 400),
        {"n_starts": 1, "max_iter": 12},
        (updates, "document_step"),
    ),
}


class Calls:
    """Counts the calls of a function, and runs ``then`` in place of those from number ``fatal``."""

    def __init__(self, function):
        self.function, self.count, self.fatal, self.then = function, 0, np.inf, None

    def __call__(self, *args):
        self.count += 1
        return self.then() if self.count >= self.fatal else self.function(*args)


def crash():
    raise MemoryError


def assert_identical(ours, wanted):
    assert ours.params.identical(wanted.params)
    np.testing.assert_array_equal(ours.history, wanted.history)
    np.testing.assert_equal(ours.draws, wanted.draws)


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("name", FITS)
def test_a_stopped_fit_resumes_without_redoing_its_work(name, tmp_path, monkeypatch):
    model, data, options, (module, function) = FITS[name]
    monkeypatch.setattr(module, function, calls := Calls(getattr(module, function)))
    monkeypatch.setattr(checkpoints, "_BLOB_BYTES", 4096)
    # Chunks of one size make the number of calls a measure of the work.
    monkeypatch.setattr(workers, "_CHUNK_SECONDS", 0)
    wanted, whole = model.fit(data(), **options), calls.count
    calls.count, calls.fatal, calls.then = 0, int(0.7 * whole), crash
    with pytest.raises(MemoryError):
        model.fit(data(), checkpoint=tmp_path / "fit", **options)
    calls.count, calls.fatal = 0, np.inf
    assert_identical(model.fit(data(), checkpoint=tmp_path / "fit", **options), wanted)
    assert 0 < calls.count < 0.5 * whole


# The status of a process that ends at once, with no chance to tidy up.
KILLED = 9


def _sample_until_killed(path):
    checkpoints._SECONDS_BETWEEN_WRITES = checkpoints._REST_PER_WRITE = workers._CHUNK_SECONDS = 0
    chain._transitions = calls = Calls(chain._transitions)
    calls.fatal, calls.then = 1200, lambda: os._exit(KILLED)
    MODEL.fit(panel(), "nuts", draws=300, checkpoint=path)


@pytest.mark.slow
@pytest.mark.ci
def test_a_killed_process_resumes(tmp_path, monkeypatch):
    process = multiprocessing.get_context("spawn").Process(
        target=_sample_until_killed, args=[tmp_path / "fit"]
    )
    process.start()
    process.join()
    assert process.exitcode == KILLED
    wanted = MODEL.fit(panel(), "nuts", draws=300)
    monkeypatch.setattr(workers, "_CHUNK_SECONDS", 0)
    monkeypatch.setattr(chain, "_transitions", calls := Calls(chain._transitions))
    assert_identical(MODEL.fit(panel(), "nuts", draws=300, checkpoint=tmp_path / "fit"), wanted)
    assert calls.count < 4 * wanted.n_iter - 600


def test_keys_and_unseeded_fits_come_back_the_same(tmp_path):
    first, again = (
        MODEL.fit(panel(), by="site", n_starts=2, seed=None, checkpoint=tmp_path / "fit")
        for _ in range(2)
    )
    for key in first:
        assert_identical(again[key], first[key])


def test_another_fits_checkpoint_and_a_foreign_file_are_refused_and_left_whole(tmp_path):
    path, notes = tmp_path / "fit", tmp_path / "notes.txt"
    MODEL.fit(panel(), checkpoint=path)
    notes.write_text("my notes", encoding="utf-8")
    before = path.read_bytes()
    for data, options in (
        (panel().iloc[1:], {"checkpoint": path}),
        (panel(), {"checkpoint": path, "seed": 1}),
        (panel(), {"checkpoint": notes}),
    ):
        with pytest.raises(ppl.DataError, match="not a checkpoint of this"):
            MODEL.fit(data, **options)
    assert (path.read_bytes(), notes.read_text(encoding="utf-8")) == (before, "my notes")


NUMBERS = {name: np.random.default_rng(i).normal(size=700) for i, name in enumerate("abc")}


def stored_numbers(path):
    with checkpoints.opened(path, "a fit") as checkpoint:
        return {name: checkpoint.within(name).get() for name in NUMBERS}


@pytest.fixture
def written(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "_BLOB_BYTES", 4096)
    with checkpoints.opened(tmp_path / "fit", "a fit") as checkpoint:
        for name, value in NUMBERS.items():
            checkpoint.within(name).put(value)
    return tmp_path / "fit"


def test_a_damaged_checkpoint_is_refused_or_gives_the_right_numbers(written):
    content, refused = written.read_bytes(), 0
    places = [*range(120), *np.random.default_rng(0).integers(len(content), size=400)]
    flipped = (content[:i] + bytes([content[i] ^ 0x55]) + content[i + 1 :] for i in places)
    for damaged in (*flipped, *(content[:size] for size in (1, 100, 5000, -4096, -1))):
        written.write_bytes(damaged)
        try:
            np.testing.assert_equal(stored_numbers(written), NUMBERS)
        except ppl.DataError as error:
            assert "delete it" in str(error).lower()
            refused += 1
    assert refused > 150


@pytest.mark.parametrize(
    "edit",
    [
        "UPDATE progress SET manifest = '[' WHERE rowid > 1",
        "UPDATE progress SET numbers = NULL WHERE rowid = 3",
        "DELETE FROM progress WHERE rowid = 3",
        "DROP TABLE progress",
    ],
)
def test_an_edited_checkpoint_is_refused(written, edit):
    with closing(sqlite3.connect(written)) as connection, connection:
        connection.execute(edit)
    with pytest.raises(ppl.DataError, match=r"[Dd]elete it"):
        stored_numbers(written)


def test_a_locked_or_read_only_checkpoint_and_a_folder_are_refused(written, monkeypatch):
    monkeypatch.setattr(checkpoints, "_SECONDS_FOR_A_LOCK", 0)
    with closing(sqlite3.connect(written)) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(ppl.DataError, match=r"locked.*another program"):
            stored_numbers(written)
    shutil.copy(written, read_only := written.with_name("read-only"))
    read_only.chmod(0o444)
    for path, problem in (
        (read_only, "read-only. Delete it"),
        (written.parent, "is a folder"),
        (written.parent / "absent" / "fit", "no folder"),
        (True, "not True"),
    ):
        with pytest.raises(ppl.DataError, match=problem):
            MODEL.fit(panel(), checkpoint=path)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no modes or umask")
def test_a_checkpoint_keeps_its_mode_and_a_new_one_follows_the_umask(written):
    written.chmod(0o600)
    previous = os.umask(0o007)
    try:
        for path, mode in ((written, 0o600), (written.with_name("new"), 0o660)):
            stored_numbers(path)
            assert path.stat().st_mode & 0o777 == mode
    finally:
        os.umask(previous)
