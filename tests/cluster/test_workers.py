"""Fits on worker processes, one of which dies."""

import os

import numpy as np
import psutil
import pytest
from distributed import Client, LocalCluster, get_task_stream
from pandas.testing import assert_series_equal

import ppl_models as ppl
from ppl_models.execution.cluster import Scattered
from ppl_models.inference.search import starts_from_sample
from ppl_models.mixture.bound import BoundMixture
from tests.cluster.frames import assert_same_fit, clusters, cut, panel, triplets

pytestmark = pytest.mark.filterwarnings("ignore:.*cap of:ppl_models.FitWarning")


@pytest.fixture(scope="module")
def client():
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
        yield client


def kill_at(call, method, client, monkeypatch):
    """Kill the worker that holds the first of the parts, just before this call of a method."""
    original, calls, killed = getattr(Scattered, method), [], []

    def counted(parts, *args, **options):
        calls.append(None)
        if len(calls) == call:
            key = parts.tasks[0].key
            ((owner, *_),) = client.who_has(client.futures_of(parts.tasks[0])).values()
            psutil.Process(client.run(os.getpid, workers=[owner])[owner]).kill()
            killed.append(key)
        return original(parts, *args, **options)

    client.wait_for_workers(2)
    monkeypatch.setattr(Scattered, method, counted)
    return killed


@pytest.mark.slow
@pytest.mark.ci
def test_a_hidden_markov_model_outlives_a_worker(client, monkeypatch):
    frame = panel()
    model = ppl.HMM(2, {"rt": "normal", "answer": "categorical"}, sequence="subject", order="trial")
    options = {"init": model.fit(frame, n_starts=1, max_iter=1, tol=0), "max_iter": 8, "tol": 0}
    killed, data = kill_at(6, "total", client, monkeypatch), cut(frame, 100, 100, 333, 470)
    ours, wanted = model.fit(data, **options), model.fit(frame, **options)
    assert killed
    assert_same_fit(ours, wanted)
    assert_series_equal(ours.decode(data).compute(), wanted.decode(frame))


@pytest.mark.slow
@pytest.mark.ci
def test_a_topic_model_outlives_a_worker(client, monkeypatch):
    frame, options = triplets()[0], {"n_starts": 1, "max_iter": 12, "tol": 0}
    killed = kill_at(6, "step", client, monkeypatch)
    ours = ppl.LDA(3).fit(cut(frame, 300, 300, 900), **options)
    assert killed
    assert_same_fit(ours, ppl.LDA(3).fit(ppl.Corpus.from_triplets(frame), **options))


@pytest.mark.slow
@pytest.mark.ci
def test_a_mixture_converges_to_the_same_fit(client):
    frame, model = clusters()[["x1", "x2"]].dropna(), ppl.GaussianMixture(3)
    start = model.fit(frame, n_starts=1, max_iter=1, tol=0)
    data = cut(frame, 0, 150).persist()
    ours, wanted = model.fit(data, init=start), model.fit(frame, init=start)
    assert_same_fit(ours, wanted)
    # Reading the rows again, and letting them go, leaves the caller's own copy on the workers.
    assert ours.diagnose() == wanted.diagnose()
    assert all(client.who_has(client.futures_of(data)).values())
    assert len(data) == len(frame)


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.parametrize("is_divided", [False, True])
def test_the_workers_share_the_search_on_the_sample(client, monkeypatch, is_divided):
    monkeypatch.setattr(BoundMixture, "is_large", is_divided)
    client.wait_for_workers(2)
    data = cut(clusters()[["x1", "x2"]].dropna(), 150)
    problem = ppl.GaussianMixture(3).problem(data, "em", {})
    with get_task_stream(client) as stream:
        ours = problem.starts(np.random.default_rng(1), None)
    assert len({task["worker"] for task in stream.data if "carried_on" in str(task["key"])}) == 2
    np.testing.assert_equal(ours, starts_from_sample(problem.sample, np.random.default_rng(1)))
