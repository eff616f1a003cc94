"""A full posterior with its summary, against the wait for a point estimate from ten starts."""

import logging
import statistics
import tempfile

import ppl_models as ppl
from tests.benchmarks.bench_mixture import clusters
from tests.benchmarks.measure import Row, in_new_process, race, timed, vary


def _posterior(model, y):
    return model.fit(y, "nuts", progress=False).summary()


def _first_call(model, y):
    return timed(lambda: _posterior(model, y))[0]


def _rows(work, model, y, peer, ten_starts, most):
    """``most`` holds the multiples of the peer's time that the three kinds of call may take."""
    with tempfile.TemporaryDirectory() as cache:
        first, *warm = (in_new_process(_first_call, model, y, cache=cache) for _ in range(3))
    times = race({"ours": lambda: _posterior(model, y), peer: ten_starts}, 3)
    calls = {
        "empty compile cache": first[0],
        "new process, warm cache": statistics.mean(seconds for seconds, _ in warm),
        "repeat call": times["ours"],
    }
    note = f"{first[1]:.0f} MB; smallest bulk ESS {_posterior(model, y)['ess_bulk'].min():,.0f}"
    for (call, seconds), multiple in zip(calls.items(), most, strict=True):
        peers = {peer: times[peer]}
        yield Row(f"{work}: {call}", "s", seconds, peers, {peer: 1 / multiple}, note=note)


def bench_hmm(rng):
    from hmmlearn.hmm import GaussianHMM

    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    n_rows = vary(rng, 10_000)
    moves = (rng.random(n_rows) < 0.05) * rng.integers(1, 3, n_rows)
    y = 2.5 * (moves.cumsum() % 3) + rng.standard_normal(n_rows)

    def ten_starts():
        for seed in range(10):
            GaussianHMM(3, n_iter=1000, implementation="scaling", random_state=seed).fit(y[:, None])

    work = f"Default NUTS and summary, HMM on {n_rows:,} rows"
    yield from _rows(work, ppl.HMM(3, "normal"), y, "hmmlearn", ten_starts, (3, 2, 0.5))


def bench_mixture(rng):
    from sklearn.mixture import GaussianMixture

    y = clusters(rng, vary(rng, 10_000), 4, 3)[0]
    work, peer = f"Default NUTS and summary, mixture of {len(y):,} x 4", "scikit-learn"

    def ten_starts():
        GaussianMixture(3, n_init=10, random_state=0).fit(y)

    yield from _rows(work, ppl.GaussianMixture(3), y, peer, ten_starts, (6, 3.5, 1))
