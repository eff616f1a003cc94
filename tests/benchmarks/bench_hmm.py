"""Hidden Markov models, through the public calls."""

import os
import statistics
import warnings

import numpy as np
import pandas as pd

import ppl_models as ppl
from tests.benchmarks import hmm_peers as peers
from tests.benchmarks.measure import Row, in_new_process, pin, race, timed, vary
from tests.conftest import SHARED

warnings.simplefilter("ignore", ppl.FitWarning)


def gaussian_panel(rng, n_sequences, length, n_states):
    """Sticky states 2.5 sds apart, made without JAX so that a first call really is one."""
    moved = rng.random((n_sequences, length)) < 0.15
    moved[:, 0] = True
    path = rng.integers(n_states, size=moved.size)[np.cumsum(moved) - 1]
    return 2.5 * path.reshape(moved.shape) + rng.normal(size=moved.shape)


def rough_start(rng, n_states):
    return {
        "initial": np.full(n_states, 1 / n_states),
        "transition": 0.5 * np.eye(n_states) + 0.5 / n_states,
        "y_loc": 2.5 * np.arange(n_states) + rng.normal(0, 0.5, n_states),
        "y_scale": np.full(n_states, 1.5),
    }


def our_em(data, start, n_iter, **options):
    model = ppl.HMM(len(start["initial"]), "normal", priors="flat", **options)
    return lambda: model.fit(data, init=start, max_iter=n_iter, tol=0)


def _first_em(y, start, n_iter):
    return timed(our_em(y, start, n_iter))[0]


def bench_em_iteration(rng):
    """The whole call, reading the data included, divided by its iterations."""
    for n_sequences, length, n_states, n_iter, targets in (
        (2000, 50, 4, 50, {"fastest": 5, "hmmlearn": 15}),
        (1, 100_000, 4, 50, {"fastest": 4}),
        (500, 200, 16, 15, {"fastest": 3}),
        (200, 500, 64, 8, {"fastest": 5}),
    ):
        y = gaussian_panel(rng, vary(rng, n_sequences), vary(rng, length), n_states)
        start = rough_start(rng, n_states)
        calls = {
            "ours": our_em(y, start, n_iter),
            "hmmlearn": peers.hmmlearn_em(y, start, n_iter),
            "dynamax": peers.dynamax_em(y, start, n_iter),
        }
        times = {
            name: seconds and 1000 * seconds / n_iter for name, seconds in race(calls, 3).items()
        }
        first, peak = in_new_process(_first_em, y, start, n_iter)
        note = f"{n_iter} iterations; first call {first:.1f} s, {peak:.0f} MB"
        if calls["hmmlearn"]:
            theirs = calls["hmmlearn"]().means_.ravel()
            note += (
                f"; means within {np.abs(calls['ours']().values['y_loc'] - theirs).max():.0e} of "
                "hmmlearn's"
            )
        yield Row(
            f"HMM EM iteration, {len(y):,} x {y.shape[1]:,}, {n_states} states",
            "ms",
            times.pop("ours"),
            times,
            targets,
            note=note,
        )


def bench_scaling(rng):
    n_sequences, start = vary(rng, 2000), rough_start(rng, 4)
    y = gaussian_panel(rng, 1, 500 * n_sequences, 4)[0]
    lengths = rng.integers(5, 46, size=2 * n_sequences)
    lengths[0] = 25_000
    ragged = np.repeat(np.arange(len(lengths)), lengths)[: 50 * n_sequences]
    shapes = {
        "equal": np.arange(len(ragged)) // 50,
        "ragged": ragged,
        "tenfold": np.arange(len(y)) // 50,
    }
    times = race(
        {
            name: our_em(pd.DataFrame({"id": ids, "y": y[: len(ids)]}), start, 30, sequence="id")
            for name, ids in shapes.items()
        },
        3,
    )
    yield Row(
        "HMM EM, ragged rows with one sequence 1,000 times the rest",
        "x the time",
        times["ragged"] / times["equal"],
        {},
        limit=1.5,
    )
    yield Row(
        f"HMM EM, ten times {len(ragged):,} rows",
        "x the time",
        times["tenfold"] / times["equal"],
        {},
        limit=12,
    )


def _default_fit(seed, covariates):
    rng = np.random.default_rng(seed)
    y = gaussian_panel(rng, 10_000, 100, 4).ravel()
    frame = pd.DataFrame({"id": np.arange(len(y)) // 100, "y": y})
    if covariates:
        frame["x"] = (
            rng.integers(100, size=len(y)) if covariates == "discrete" else rng.normal(size=len(y))
        )
    return timed(
        lambda: ppl.HMM(4, "normal", sequence="id", transition=covariates and "x").fit(frame)
    )[0]


def bench_million_rows(rng):
    for covariates in (None, "discrete"):
        seconds, peak = in_new_process(_default_fit, rng.integers(2**31), covariates)
        work = "HMM default EM fit, a million rows, 4 states" + (
            ", a covariate with 100 values" if covariates else ""
        )
        yield Row(work, "MB", peak, {}, limit=1000, note=f"first call {seconds:.1f} s")


def bench_covariates(rng):
    if not SHARED.is_dir():
        return
    frame = pd.read_csv(SHARED / "data" / "biofam3c.csv.gz").query("sequence_id <= 300")
    model = ppl.HMM(
        3,
        {"state": "categorical"},
        initial="sex + birthyr",
        transition="sex + birthyr + age",
        sequence="sequence_id",
        order="sequence_order",
        priors="flat",
    )
    runs = [
        timed(lambda: model.fit(frame, n_starts=1, seed=int(rng.integers(2**31))))
        for _ in range(10)
    ][1:]
    seconds, best = timed(lambda: model.fit(frame, seed=int(rng.integers(2**31))))
    note = (
        f"median log-likelihood {statistics.median(fit.log_likelihood for _, fit in runs):.1f}; "
        f"the default search reaches {best.log_likelihood:.1f} in {seconds:.1f} s"
    )
    yield Row(
        "Covariate HMM, one start to convergence, 300 biofam sequences",
        "s",
        statistics.median(s for s, _ in runs),
        {"depmixS4": peers.depmix_seconds(frame)},
        {"fastest": 30},
        note=note,
    )


def _our_nuts(y, n_states, seed):
    runs = [
        timed(lambda: ppl.HMM(n_states, "normal").fit(y, "nuts", chains=2, seed=seed + i))
        for i in range(2)
    ]
    return [peers.smallest_ess(fit.draws) / seconds for seconds, fit in runs]


def _nuts_rows(rng, n_sequences, length, target):
    y, seed = (
        gaussian_panel(rng, vary(rng, n_sequences), vary(rng, length), 3),
        int(rng.integers(2**30)),
    )
    (first, repeat), peak = in_new_process(_our_nuts, y, 3, seed)
    others = {
        "enumerated NumPyro": in_new_process(peers.enumerated_nuts, y, 3, seed)[0],
        "Stan": peers.stan_nuts(y, 3, seed),
    }
    work = f"HMM NUTS, {len(y)} x {y.shape[1]:,}, 3 states, 2 x 1,000 draws, first call"
    yield Row(
        work,
        "ESS/s",
        first,
        others,
        {"fastest": target},
        note=f"repeat call {repeat:,.0f} ESS/s; {peak:.0f} MB",
    )


def bench_nuts_panel(rng):
    yield from _nuts_rows(rng, 50, 200, 8)


def bench_nuts_long(rng):
    yield from _nuts_rows(rng, 1, 2000, 5)


def bench_by(rng):
    """The same work on both sides: one given start and 20 iterations a model."""
    y, start = gaussian_panel(rng, 1000, vary(rng, 200), 3), rough_start(rng, 3)
    frame = pd.DataFrame({"key": np.repeat(np.arange(len(y)), y.shape[1]), "y": y.ravel()})
    model = ppl.HMM(3, "normal", priors="flat")

    def loop():
        return [
            peers.hmmlearn_model(start, 20).fit(rows[["y"]].to_numpy())
            for _, rows in frame.groupby("key")
        ]

    def ours():
        return model.fit(frame, by="key", init=start, max_iter=20, tol=0)

    first = timed(ours)[0]
    theirs = timed(loop)[0] if peers.installed("hmmlearn") else None
    yield Row(
        f"1,000 HMMs of {y.shape[1]} steps with `by=`, 20 iterations each",
        "s",
        race({"ours": ours}, 3)["ours"],
        {"hmmlearn": theirs},
        {"fastest": 20},
        note=f"first call {first:.1f} s",
    )


def _query_rows(kind, y, values, targets):
    """``decode``, ``state_probabilities`` and ``score`` of the sequences ``y``, in a frame."""
    n_states = len(values["initial"])
    frame = pd.DataFrame({"id": np.repeat(np.arange(len(y)), y.shape[1]), "y": y.ravel()})
    fit = ppl.HMM(n_states, "normal", sequence="id").with_params(**values)
    peer = peers.hmmlearn_model(values) if peers.installed("hmmlearn") else None
    names = {"decode": "predict", "state_probabilities": "predict_proba", "score": "score"}
    for (ours, theirs), target in zip(names.items(), targets, strict=True):
        calls = {
            "ours": lambda: getattr(fit, ours)(frame),
            "hmmlearn": peer
            and (lambda: getattr(peer, theirs)(y.reshape(-1, 1), [y.shape[1]] * len(y))),
        }
        times = {name: seconds and 1000 * seconds for name, seconds in race(calls, 11).items()}
        work = f"{kind} `{ours}`, {len(y):,} x {y.shape[1]:,}, {n_states} states"
        yield Row(work, "ms", times.pop("ours"), times, {"fastest": target})


def bench_decode_and_score(rng):
    for n_sequences, length in ((2000, 50), (1, 100_000), (1, 1_000_000)):
        y = gaussian_panel(rng, vary(rng, n_sequences), vary(rng, length), 4)
        yield from _query_rows("HMM", y, rough_start(rng, 4), (3, 3, 3))


def bench_left_to_right(rng):
    """Chains that pass through each state once, so that no run-up can find a lane's message."""
    for n_sequences, length, n_states, targets in (
        (1, 1_000_000, 4, (2, 1, 4)),
        (1, 100_000, 4, (1, 1, 1)),
        (1, 10_000, 4, (1, 1, 1)),
        (1, 300_000, 12, (1, 1, 1)),
        (500, 200, 4, (1, 1, 1)),
    ):
        shape = vary(rng, n_sequences), vary(rng, length)
        y = 2.5 * (np.arange(shape[1]) * n_states // shape[1]) + rng.normal(size=shape)
        moves = np.eye(n_states) + np.eye(n_states, k=1) * n_states / shape[1]
        values = {
            "initial": np.eye(n_states)[0],
            "transition": moves / moves.sum(1, keepdims=True),
            "y_loc": 2.5 * np.arange(n_states),
            "y_scale": np.ones(n_states),
        }
        yield from _query_rows("Left-to-right HMM", y, values, targets)


def bench_multivariate_normal(rng):
    """The whole call, from one given start."""
    n_rows, n_columns, n_states, n_iter = vary(rng, 20_000), 8, 4, 20
    path = rng.integers(n_states, size=n_rows)[np.cumsum(rng.random(n_rows) < 0.15) - 1]
    means = rng.normal(size=(n_states, n_columns))
    y = means[path] + rng.normal(size=(n_rows, n_columns))
    chain = {name: rough_start(rng, n_states)[name] for name in ("initial", "transition")}
    loc = means + rng.normal(0, 0.5, means.shape)
    covariances = np.tile(2 * np.eye(n_columns), (n_states, 1, 1))
    frame = pd.DataFrame(y, columns=list("abcdefgh"))
    model = ppl.HMM(n_states, {tuple(frame): "multivariate_normal"}, priors="flat")
    stem = "_".join(frame)
    start = chain | {f"{stem}_loc": loc, f"{stem}_covariance_matrix": covariances}
    calls = {
        "ours": lambda: model.fit(frame, init=start, max_iter=n_iter, tol=0).log_likelihood,
        "hmmlearn": peers.hmmlearn_full_em(y, chain, loc, covariances, n_iter),
    }
    first, times = timed(calls["ours"])[0], race(calls)
    reached = ", ".join(f"{name} {call():.2f}" for name, call in calls.items() if call)
    yield Row(
        f"HMM with a multivariate normal, {n_rows:,} x {n_columns}, {n_iter} iterations",
        "s",
        times.pop("ours"),
        times,
        {"fastest": 8},
        note=f"log-likelihoods: {reached}; first call {first:.1f} s",
    )


def _iteration_and_rest(y, start, cores):
    """The seconds of an iteration on these cores, and of all else in the call."""
    pin(cores)
    times = race({n_iter: our_em(y, start, n_iter) for n_iter in (1, 11)}, 3)
    iteration = (times[11] - times[1]) / 10
    # A fit scores its start and its end, so it makes one pass more than it has iterations.
    return iteration, times[1] - 2 * iteration


def bench_long_sequence_fit(rng):
    """One sequence on all the cores and on one, and the host's work before the first iteration."""
    y, start = gaussian_panel(rng, 1, vary(rng, 2_000_000), 4)[0], rough_start(rng, 4)
    cores = sorted(os.sched_getaffinity(0))
    (iteration, rest), _ = in_new_process(_iteration_and_rest, y, start, cores)
    (alone, _), _ = in_new_process(_iteration_and_rest, y, start, cores[:1])
    yield Row(
        f"HMM EM iteration, 1 x {len(y):,}, 4 states, on {len(cores)} cores",
        "ms",
        1000 * iteration,
        {"one core": 1000 * alone},
        {"one core": round(2 / 3 * len(cores), 1)},
    )
    work = f"HMM EM, 1 x {len(y):,}: all but the iterations"
    yield Row(work, "ms a million rows", 1e9 * rest / len(y), {}, limit=17)
