"""Compiled programs are bounded in memory and on disk, and the user's JAX is left alone."""

import errno
import gc
import os
import stat
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import platformdirs
import pytest
from jax._src.interpreters import partial_eval

import ppl_models as ppl
from ppl_models.execution import disk, executables, internals, runtime

posix = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no owners or modes")
X = np.arange(4.0)


@runtime.compiled
def call(function, *args):
    return function(*args)


def double(x):
    return 2 * x


@pytest.fixture
def restart(monkeypatch):
    """Forget every program in memory, as a new process would have."""

    def forget():
        monkeypatch.setattr(runtime, "_EXECUTABLES", executables.RecentExecutables())

    forget()
    return forget


@pytest.fixture
def setting():
    """Change options of JAX for the whole process, until the test ends."""
    before = {}

    def update(name, value):
        before.setdefault(name, jax.config.values[name])
        jax.config.update(name, value)

    yield update
    for name, value in before.items():
        jax.config.update(name, value)


@pytest.fixture
def folder(tmp_path, monkeypatch, restart, setting):
    path = tmp_path / "cache" / "ppl_models"
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda name: path)
    setting("jax_compilation_cache_dir", None)
    setting("jax_enable_compilation_cache", True)
    return path


@pytest.fixture
def builds():
    """The programs that XLA compiles during a test, as against those that are loaded."""
    names = []

    def record(event, duration, fun_name=None, **_):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(record)
    yield names
    jax.monitoring.unregister_event_duration_listener(record)


def test_old_programs_are_released_and_recent_ones_and_the_users_are_kept(
    folder, monkeypatch, compilations
):
    monkeypatch.setattr(executables, "MOST_MAPPINGS", 1)
    theirs = jax.jit(lambda x: jnp.where(x > 1, x, 0))
    theirs(X)
    call(double, np.ones(1))
    (first,) = (
        weakref.ref(kept.ready()._executable) for kept in runtime._EXECUTABLES._oldest_first
    )
    for size in range(5, 35):
        call(double, X)
        call(double, np.ones(size))
    gc.collect()
    assert first() is None
    compilations.clear()
    theirs(X), call(double, X), call(double, np.ones(34))
    assert not compilations
    np.testing.assert_array_equal(call(double, np.ones(1)), [2])
    assert len(compilations) == 1


def test_only_the_named_packages_traces_are_forgotten():
    def traced():
        functions = [key[0]() for key in partial_eval.trace_to_jaxpr.cache_keys()]
        return {getattr(function, "__name__", None) for function in functions}

    jax.jit(double).trace(X), jax.eval_shape(jnp.sinh, X)
    assert {"double", "sinh"} <= traced()
    internals.forget_traces({"jax"})
    assert traced() & {"double", "sinh"} == {"double"}


def test_threads_that_ask_together_compile_once(folder, builds):
    barrier = threading.Barrier(4)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: (barrier.wait(), call(double, X))[1], range(4)))
    np.testing.assert_array_equal(results, [2 * X] * 4)
    assert len(builds) == 1


def test_a_new_process_loads_what_an_earlier_one_compiled(folder, restart, builds):
    call(double, X)
    restart()
    np.testing.assert_array_equal(call(double, X + 1), 2 * X + 2)
    assert len(builds) == 1


def test_programs_of_one_text_keep_their_own_arguments_read(folder):
    assert call(lambda a, b: 2 * a, X, -X)[1] == 2
    assert call(lambda a, b: 2 * b, X, -X)[1] == -2
    assert call(lambda a, b: 2 * b, np.ones((2, 2)), -X)[1] == -2


def test_a_loaded_program_takes_its_own_constants_and_none_is_stored(folder, builds):
    first, second = np.random.default_rng(0).normal(size=(2, 20_000))
    np.testing.assert_array_equal(call(lambda x: x * first, 2.0), 2 * first)
    np.testing.assert_array_equal(call(lambda x: x * second, 2.0), 2 * second)
    assert len(builds) == 1
    assert sum(path.stat().st_size for path in folder.iterdir()) < first.nbytes / 4


def test_another_processor_has_its_own_entries(folder, restart, monkeypatch, builds):
    call(double, X)
    restart()
    other = internals.processor(jax.devices("cpu")[0]) + 1
    monkeypatch.setattr(internals, "processor", lambda device: other)
    call(double, X)
    assert len(builds) == 2


def test_a_program_with_a_callback_runs_and_is_not_stored(folder):
    seen = []
    call(lambda x: (jax.debug.callback(seen.append, x), x)[1], np.float32(1))
    jax.effects_barrier()
    assert seen == [1]
    assert not list(folder.glob("*"))


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-20]),
        lambda path: path.write_bytes(path.read_bytes()[:99] + bytes(9) + path.read_bytes()[108:]),
        lambda path: (path.unlink(), path.parent.rmdir(), path.parent.parent.rmdir()),
    ],
    ids=["empty", "truncated", "altered", "deleted"],
)
@pytest.mark.filterwarnings("error")
def test_the_cache_heals(damage, folder, restart, builds):
    call(double, X)
    damage(*folder.iterdir())
    for _ in range(2):
        restart()
        np.testing.assert_array_equal(call(double, X), 2 * X)
    assert len(builds) == 2


@pytest.mark.filterwarnings("error")
def test_a_folder_that_cannot_be_made_or_filled_is_done_without(folder, restart, monkeypatch):
    folder.parent.write_bytes(b"")
    assert call(double, X)[1] == 2
    folder.parent.unlink()
    restart()

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    assert call(double, X)[1] == 2
    assert not list(folder.iterdir())


@posix
@pytest.mark.parametrize("exists", [False, True])
def test_the_folder_is_private_under_any_umask(exists, folder):
    umask = os.umask(0)
    try:
        if exists:
            folder.mkdir(parents=True)
        call(double, X)
    finally:
        os.umask(umask)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())]
    assert modes == [0o700, 0o600]


@posix
def test_nothing_of_another_user_is_loaded(folder, restart, monkeypatch, builds):
    call(double, X)
    (entry,) = folder.iterdir()
    restart()
    monkeypatch.setattr(os, "geteuid", lambda: entry.stat().st_uid + 1)
    call(double, X)
    assert len(builds) == 2
    assert disk.folder() is None
    assert disk.read(folder, entry.stem) is None


def test_the_folder_is_bounded_and_keeps_what_is_used(folder, setting):
    setting("jax_compilation_cache_max_size", 50_000)
    rng, place = np.random.default_rng(0), disk.folder()
    for name in ("jit_f-0123-cache", "notes.txt"):
        (place / name).write_bytes(bytes(20_000))
        os.utime(place / name, (0, 0))
    for i in range(40):
        disk.write(place, str(i), rng.bytes(2000))
        os.utime(place / f"{i}.program", (i + 1, i + 1))
        assert disk.read(place, "0")
    assert 40_000 < sum(path.stat().st_size for path in place.glob("*.program")) <= 50_000
    assert {path.name for path in place.glob("[!0-9]*")} == {"notes.txt"}


def test_turning_jaxs_cache_off_turns_ours_off(folder, setting):
    setting("jax_enable_compilation_cache", False)
    call(double, X)
    assert not folder.exists()


LATE_SETTING = """
import sys, threading, jax, numpy as np
from ppl_models.execution.runtime import compiled, scope

def theirs(x):
    return x + 1

ours = compiled(lambda _, x: 2 * x)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
with scope():
    ours(None, np.ones(2))
    thread = threading.Thread(target=jax.jit(theirs), args=[np.ones(2)])
    thread.start(), thread.join()
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.jit(theirs)(np.ones(3)), ours(None, np.ones(3))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux moves the folder by a variable")
def test_the_users_cache_and_ours_stay_apart_without_jax_cache(tmp_path, python, monkeypatch):
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    monkeypatch.delenv("JAX_ENABLE_COMPILATION_CACHE", raising=False)
    python("-c", LATE_SETTING, tmp_path / "chosen", XDG_CACHE_HOME=str(tmp_path / "default"))
    for ours in ("default", "chosen"):
        assert [path.suffix for path in (tmp_path / ours / "ppl_models").iterdir()] == [".program"]
    assert [path.name[:10] for path in (tmp_path / "chosen").glob("jit_*")] == ["jit_theirs"]


def test_an_array_can_serve_the_users_float32_and_our_float64():
    x = np.linspace(0, 1, 500)
    theirs = jax.jit(lambda slope: slope * x)
    theirs(1.0)
    np.testing.assert_array_equal(call(double, x), 2 * x)
    np.testing.assert_array_equal(call(double, runtime.on_device(x)), 2 * x)
    assert jax.jit(double)(x).dtype == "float32"


def test_jax_has_started_once_anything_has_run():
    call(double, X)
    assert internals.has_started()


HOSTILE = {
    "jax_numpy_rank_promotion": "raise",
    "jax_numpy_dtype_promotion": "strict",
    "jax_debug_nans": True,
    "jax_debug_infs": True,
    "jax_disable_jit": True,
    "jax_transfer_guard": "disallow",
    "jax_default_prng_impl": "rbg",
    "jax_threefry_partitionable": False,
    "jax_default_matmul_precision": "bfloat16",
}


@pytest.mark.filterwarnings("ignore::ppl_models.FitWarning")
@pytest.mark.parametrize(
    ("model", "data"),
    [
        (ppl.GaussianMixture(3), lambda rng: rng.normal(size=(200, 2))),
        pytest.param(
            ppl.HMM(2, "normal"), lambda rng: rng.normal(size=200), marks=pytest.mark.slow
        ),
        pytest.param(ppl.LDA(3), lambda rng: rng.poisson(0.5, (40, 60)), marks=pytest.mark.slow),
    ],
)
def test_the_users_settings_do_not_change_a_fit(model, data, restart, setting):
    def answers():
        fit = model.fit(data(np.random.default_rng(0)), n_starts=2, max_iter=3)
        return fit.log_likelihood, fit.score(fit.simulate())

    wanted = answers()
    restart()
    for name, value in HOSTILE.items():
        setting(name, value)
    assert answers() == wanted
