"""One planted corpus, whose shape most tests share, and references that use none of the kernel."""

import functools
import itertools
import warnings

import numpy as np
import pandas as pd
import scipy.sparse
from scipy.optimize import linear_sum_assignment

import ppl_models as ppl

ENGINES = ("em", "map", "svi", "nuts")
BRIEF = {"nuts": {"chains": 2, "warmup": 200, "draws": 150}, "svi": {"batch_size": 50}}


def plant(seed=0, **changes):
    options = {"length": 50, "n_responses": 2, "missing": 0.3} | changes
    return ppl.datasets.simulate_corpus(200, 30, 3, seed=seed, **options)


PLANTED = plant()
CORPUS, Y = PLANTED.data


def fit_briefly(model, data, method, **options):
    """Short chains are rightly warned about."""
    with warnings.catch_warnings():
        if method == "nuts":
            warnings.simplefilter("ignore", ppl.FitWarning)
        return model.fit(data, method, **(BRIEF.get(method, {}) | options))


@functools.cache
def fitted(method="em", supervised=True):
    if supervised:
        return fit_briefly(ppl.SupervisedLDA(3), CORPUS, method, y=Y)
    return fit_briefly(ppl.LDA(3), CORPUS, method)


def matching(truth, topics):
    return linear_sum_assignment(-np.sqrt(truth) @ np.sqrt(topics).T)[1]


def assert_fits(fit):
    assert all(np.isfinite(value).all() for value in fit.values.values())
    np.testing.assert_allclose(fit.values["topics"].sum(1), 1, atol=1e-12)
    assert np.isfinite(fit.history).all()


def assert_same(a, b, tolerance=1e-6):
    for name, value in a.values.items():
        np.testing.assert_allclose(b.values[name], value, atol=tolerance, rtol=0, err_msg=name)


def assignments(counts, topics):
    """Every way to give one document's tokens topics: topic counts, and p(words | topics given)."""
    words, n_topics = np.repeat(np.arange(len(counts)), counts), len(topics)
    z = np.array(list(itertools.product(range(n_topics), repeat=len(words))), int)
    return np.eye(n_topics)[z].sum(1), topics[z, words].prod(1)


def _fold_in(counts, topics, alpha):
    cells = counts.tocoo()
    rows, theta = topics.T[cells.col], np.ones((counts.shape[0], len(topics)))
    for _ in range(100):
        ratios = cells.data / np.einsum("ik,ik->i", theta[cells.row], rows)
        expected = theta * (scipy.sparse.csr_array((ratios, cells.coords), counts.shape) @ topics.T)
        theta = expected + alpha
    return theta / theta.sum(1, keepdims=True), expected


def protocol(topics, train, test, coef=None, y=None, alpha=0.1):
    """Held-out perplexity and mean R2 as the reference results were scored, in NumPy."""
    seen = np.flatnonzero(train.sum(0))
    topics, test = topics[:, seen] / topics[:, seen].sum(1, keepdims=True), test[:, seen]
    test.sort_indices()
    cells = test.tocoo()
    documents, words = (np.repeat(part, cells.data) for part in cells.coords)
    odd = (np.arange(len(words)) - np.searchsorted(documents, documents)) % 2 == 1
    shown = scipy.sparse.csr_array((1.0 * ~odd[~odd], (documents[~odd], words[~odd])), test.shape)
    theta, _ = _fold_in(shown, topics, alpha)
    scores = np.log(np.einsum("ik,ik->i", theta[documents[odd]], topics.T[words[odd]]))
    if coef is None:
        return np.exp(-scores.mean())
    predicted = _fold_in(test, topics, alpha)[1] / np.maximum(test.sum(1), 1)[:, None] @ coef
    return np.exp(-scores.mean()), (1 - ((y - predicted) ** 2).mean(0) / y.var(0)).mean()


def poliblog(folder):
    """All the counts, the standardised ratings, and which documents are held out."""
    counts = ppl.Corpus.from_triplets(pd.read_csv(folder / "data/poliblog_counts.csv.gz")).counts
    y = pd.read_csv(folder / "data/poliblog_ratings.csv")[["rating"]].to_numpy(float)
    held = np.arange(len(y)) % 5 == 0
    return counts, (y - y[~held].mean()) / y[~held].std(ddof=1), held


def newsgroups(folder, part):
    """The counts, and indicators of four top-level groups."""
    triplets = pd.read_csv(folder / f"data/newsgroups_{part}_counts.csv.gz")
    groups = pd.read_csv(next((folder / "data").glob(f"newsgroups_{part}_labels.*")))["top_level"]
    y = groups.to_numpy()[:, None] == np.array(["comp", "rec", "sci", "talk"])
    return ppl.Corpus.from_triplets(triplets, n_words=61_188).counts, y * 1.0


def gadarian(folder):
    """The survey's columns, and its answers as a corpus."""
    frame = pd.read_csv(folder / "data/gadarian.csv")
    return frame, ppl.Corpus.from_texts(frame["text"], stop_words="english", min_df=3)
