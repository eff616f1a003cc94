"""Topic models, through the public calls. Every topic matrix is scored by the same NumPy code."""

import functools
import importlib.util
import itertools
import statistics
import warnings

import numpy as np
import pandas as pd
import scipy.sparse

import ppl_models as ppl
from tests.benchmarks.measure import Row, in_new_process, timed, vary
from tests.conftest import SHARED
from tests.topics.helpers import newsgroups, poliblog, protocol

warnings.simplefilter("ignore", ppl.FitWarning)

# A peer that has not reached the goal by then is reported with the perplexity that it has.
PATIENCE = 12


def installed(name):
    return importlib.util.find_spec(name) is not None


def news_sample(rng, rows=False):
    """About a million tokens without the commonest and rarest words, and held-out documents.

    With ``rows``, the training documents' places in the file too.
    """
    train, test = (newsgroups(SHARED, part)[0] for part in ("train", "test"))
    spread = (train > 0).sum(0)
    words = (spread >= 5) & (spread < 0.1 * train.shape[0])
    train = train[:, words][order := rng.permutation(train.shape[0])]
    kept = (train.sum(1).cumsum() < vary(rng, 1_000_000)) & (train.sum(1) > 0)
    seen = train[kept].sum(0) > 0
    test = test[rng.permutation(test.shape[0])[:600]][:, words][:, seen]
    return train[kept][:, seen], test, *[order[kept]] * rows


def token_lists(counts):
    tokens = np.repeat(counts.indices, counts.data).astype(str)
    return [document.tolist() for document in np.split(tokens, counts.sum(1).cumsum()[:-1])]


def in_order(topics, vocabulary, n_words):
    ordered = np.zeros((len(topics), n_words))
    ordered[:, np.array(vocabulary, int)] = topics
    return ordered


def tomotopy_fit(counts, n_topics, sweeps, y=None):
    import tomotopy

    options = {"k": n_topics, "alpha": 0.1, "eta": 0.01, "seed": 1}
    if y is None:
        model = tomotopy.LDAModel(**options)
    else:
        model = tomotopy.SLDAModel(vars="l" * y.shape[1], **options)
        model.optim_interval = 0
    for d, document in enumerate(token_lists(counts)):
        model.add_doc(document, **({} if y is None else {"y": y[d].tolist()}))
    seconds, _ = timed(lambda: model.train(sweeps, workers=1))
    topics = [model.get_topic_word_dist(k) for k in range(n_topics)]
    coef = None if y is None else np.array(model.get_regression_coef()).T
    return seconds, in_order(topics, list(model.used_vocabs), counts.shape[1]), coef


def our_runs(counts, model):
    for sweeps in (*range(20, 50, 3), 60, 80, 120):
        seconds, fit = timed(lambda n=sweeps: model.fit(counts, max_iter=n))
        yield seconds, fit.values["topics"]


def topica_runs(counts, n_topics):
    import topica

    documents = token_lists(counts)
    for sweeps in (24, 32, 42, 55, 72, 95, 125):
        model = topica.LDA(n_topics, alpha_sum=0.1 * n_topics, sampler="cvb0", num_threads=2)
        seconds, _ = timed(lambda model=model, n=sweeps: model.fit(documents, iters=n))
        yield seconds, in_order(model.topic_word, list(model.vocabulary), counts.shape[1])


def gensim_runs(counts, n_topics):
    from gensim.matutils import Sparse2Corpus
    from gensim.models import LdaModel

    documents, total = list(Sparse2Corpus(scipy.sparse.csc_matrix(counts.T))), 0
    words = {word: str(word) for word in range(counts.shape[1])}
    model = LdaModel(None, n_topics, words, alpha=0.1, eta=0.1, eval_every=None, random_state=0)
    while True:
        total += timed(lambda: model.update(documents, passes=2))[0]
        yield total, model.get_topics().astype(float)


def sklearn_runs(counts, n_topics):
    from sklearn.decomposition import LatentDirichletAllocation

    model, total = LatentDirichletAllocation(n_topics, total_samples=counts.shape[0]), 0
    model.set_params(doc_topic_prior=0.1, topic_word_prior=0.1, batch_size=512, random_state=0)
    while True:
        total += timed(lambda: [model.partial_fit(counts) for _ in range(2)])[0]
        yield total, model.components_


def time_to(goal, runs, train, test):
    """The seconds and perplexity of the first run that is good enough, or else of the last."""
    for seconds, topics in runs:
        perplexity = protocol(topics, train, test)
        if perplexity <= goal or seconds > PATIENCE:
            break
    return seconds, perplexity


def _first_fit(model, data, method="em", options=None):
    seconds, fit = timed(lambda: model.fit(data, method, **(options or {})))
    return seconds, fit.n_iter


def equal_perplexity(rng, n_topics):
    if not (SHARED.is_dir() and installed("tomotopy")):
        return
    train, test = news_sample(rng)
    theirs, topics, _ = tomotopy_fit(train, n_topics, 1000)
    goal, model = protocol(topics, train, test), ppl.LDA(n_topics)
    (first, _), peak = in_new_process(_first_fit, model, train)
    model.fit(train, max_iter=2)
    whole, fit = timed(lambda: model.fit(train))
    ours, reached = time_to(goal, our_runs(train, model), train, test)
    times, notes = {"tomotopy": theirs}, [f"goal {goal:.0f}, ours {reached:.0f}"]
    for name, runs in (("topica", topica_runs), ("gensim", gensim_runs), ("sklearn", sklearn_runs)):
        times[name] = None
        if installed(name):
            times[name], perplexity = time_to(goal, runs(train, n_topics), train, test)
            notes.append(f"{name} {perplexity:.0f}" + " (stopped short)" * int(perplexity > goal))
    default = protocol(fit.values["topics"], train, test)
    yield Row(
        f"LDA to tomotopy's perplexity at 1,000 sweeps, {n_topics} topics, {train.sum():,} tokens",
        "s",
        ours if reached <= goal else np.inf,
        times,
        {"topica": 2, "tomotopy": 15},
        note=f"{', '.join(notes)}; default fit {default:.0f} in {whole:.1f} s, first call "
        f"{first:.1f} s, {peak:.0f} MB",
    )


def bench_20_topics(rng):
    yield from equal_perplexity(rng, 20)


def bench_100_topics(rng):
    yield from equal_perplexity(rng, 100)


def tomotopy_dmr(counts, groups, n_topics):
    import tomotopy

    model, total = tomotopy.DMRModel(k=n_topics, alpha=0.1, eta=0.01, seed=1), 0
    for document, group in zip(token_lists(counts), groups, strict=True):
        model.add_doc(document, metadata=group)
    while True:
        total += timed(lambda: model.train(50, workers=2))[0]
        topics = [model.get_topic_word_dist(k) for k in range(n_topics)]
        yield total, in_order(topics, list(model.used_vocabs), counts.shape[1])


def topica_dmr(counts, groups, n_topics):
    import topica

    documents, features = token_lists(counts), pd.get_dummies(groups, drop_first=True, dtype=float)
    for sweeps in (24, 32, 42, 55, 72, 95, 125):
        model = topica.DMR(n_topics, sampler="cvb0", burn_in=10, optimize_interval=10)
        seconds, _ = timed(lambda m=model, n=sweeps: m.fit(documents, features.to_numpy(), iters=n))
        yield seconds, in_order(model.topic_word, list(model.vocabulary), counts.shape[1])


def bench_prevalence(rng):
    """Each program is timed to the perplexity of tomotopy's 500 sweeps."""
    if not (SHARED.is_dir() and installed("tomotopy")):
        return
    train, test, rows = news_sample(rng, rows=True)
    labels = pd.read_csv(SHARED / "data/newsgroups_train_labels.csv.gz")["top_level"]
    groups, model = labels.to_numpy(str)[rows], ppl.LDA(20, prevalence="group")
    runs = list(itertools.islice(tomotopy_dmr(train, groups, 20), 10))
    goal, corpus = (
        protocol(runs[-1][1], train, test),
        ppl.Corpus(train, covariates={"group": groups}),
    )
    times = {"tomotopy": next(s for s, topics in runs if protocol(topics, train, test) <= goal)}
    model.fit(corpus, max_iter=12)
    ours, reached = time_to(goal, our_runs(corpus, model), train, test)
    notes, times["topica"] = [f"goal {goal:.0f}, ours {reached:.0f}"], None
    if installed("topica"):
        times["topica"], perplexity = time_to(goal, topica_dmr(train, groups, 20), train, test)
        notes.append(f"topica {perplexity:.0f}" + " (stopped short)" * int(perplexity > goal))
    work = f"Prevalence by 7 groups, to equal perplexity, 20 topics, {train.sum():,} tokens"
    yield Row(
        work, "s", ours if reached <= goal else np.inf, times, {"fastest": 5}, note=", ".join(notes)
    )


def tomotopy_binary(train, y, test, seed):
    import tomotopy

    model = tomotopy.SLDAModel(k=10, vars="b", alpha=0.1, eta=0.01, seed=seed)
    for document, label in zip(token_lists(train), y, strict=True):
        model.add_doc(document, y=[float(label)])
    model.train(500, workers=1)
    documents = [model.make_doc(document) for document in token_lists(test)]
    model.infer(documents, workers=1)
    return [model.estimate(document)[0] for document in documents]


def bench_bernoulli(rng):
    from sklearn.metrics import roc_auc_score

    if not SHARED.is_dir():
        return
    (counts, y, _), runs = poliblog(SHARED), {"ours": [], "tomotopy": []}
    for held in np.array_split(rng.permutation(len(y)), 5):
        rest, labels, seed = np.delete(np.arange(len(y)), held), y[:, 0] > 0, int(rng.integers(999))
        train, test, known = counts[rest], counts[held], labels[rest]
        calls = {
            "ours": lambda a=train, b=known, c=test: ppl.SupervisedLDA(10).fit(a, y=b).predict(c),
            "tomotopy": functools.partial(tomotopy_binary, train, known, test, seed),
        }
        for name in list(calls)[: 1 + installed("tomotopy")]:
            seconds, predicted = timed(calls[name])
            runs[name].append((seconds, roc_auc_score(labels[held], predicted)))
    times = {name: np.median(own, 0)[0] if own else None for name, own in runs.items()}
    note = ", ".join(f"{name} {np.mean(own, 0)[1]:.3f}" for name, own in runs.items() if own)
    work = "Bernoulli response, poliblog, 10 topics, one of five folds"
    yield Row(work, "s", times.pop("ours"), times, note=f"held-out AUC: {note}")


def bench_intervals(rng):
    for length in (20, 200):
        size, model = vary(rng, 1000), ppl.SupervisedLDA(5)
        data = ppl.datasets.simulate_corpus(size, 500, 5, length=length, n_responses=1).data
        for _ in range(2):
            fitting, fit = timed(lambda model=model, data=data: model.fit(data))
            sampling, _ = timed(lambda fit=fit: fit.summary("coef"))
        work = f"Topic intervals against the fit, {size:,} documents of {length} tokens"
        yield Row(work, "x", sampling / fitting, {}, limit=3, note=f"fit {fitting:.2f} s")


def bench_supervised(rng):
    if not SHARED.is_dir():
        return
    (train, y), (test, wanted) = (newsgroups(SHARED, part) for part in ("train", "test"))
    model, seed = ppl.SupervisedLDA(20, family="normal"), int(rng.integers(2**31))
    (first, _), peak = in_new_process(_first_fit, model, (train, y), "em", {"seed": seed})
    runs = [timed(lambda: model.fit(train, y=y, seed=seed)) for _ in range(2)]
    values, theirs = runs[-1][1].values, None
    scores = {"ours": protocol(values["topics"], train, test, values["coef"], wanted)}
    if installed("tomotopy"):
        theirs, topics, coef = tomotopy_fit(train, 20, 200, y)
        scores["tomotopy"] = protocol(topics, train, test, coef, wanted)
    notes = [f"{name} perplexity {a:.0f}, R2 {b:.3f}" for name, (a, b) in scores.items()]
    yield Row(
        "Supervised LDA, newsgroups, 4 responses",
        "s",
        runs[-1][0],
        {"tomotopy": theirs},
        {"tomotopy": 10},
        note=f"{'; '.join(notes)}; first call {first:.1f} s, {peak:.0f} MB",
    )


def _simulated_fit(n_documents, n_topics, method, options):
    counts = ppl.datasets.simulate_corpus(
        n_documents, 50_000, n_topics, length=200, alpha=0.05, beta=0.02
    )
    return _first_fit(ppl.LDA(n_topics), counts.data, method, options)


def bench_memory(rng):
    n_documents = max(50_000, vary(rng, 50_000))
    (seconds, sweeps), peak = in_new_process(_simulated_fit, n_documents, 100, "em", {})
    work = f"Peak memory, LDA, 100 topics, 50,000 words, {200 * n_documents:,} tokens"
    note = f"{sweeps} sweeps in {seconds:.0f} s; the whole process, with the simulation"
    yield Row(work, "MB", peak, {}, limit=2000, note=note)


def bench_scaling(rng):
    """The same tokens in equal and ragged documents, and ten times as many."""
    truth, size = ppl.datasets.simulate_corpus(1, 10_000, 20, beta=0.05).truth, vary(rng, 4000)
    ragged = np.append(100_000, rng.integers(5, 196, size - 1000))
    shapes = {"equal": [100] * size, "ragged": ragged, "tenfold": [100] * 10 * size}
    times = {}
    for name, lengths in shapes.items():
        corpus, options = truth.simulate(lengths), {"max_iter": 20, "tol": 0, "n_starts": 1}
        runs = [_first_fit(truth.model, corpus, "em", options)[0] for _ in range(3)]
        times[name] = statistics.median(runs)
    for name, limit in (("ragged", 1.5), ("tenfold", 12)):
        yield Row(
            f"LDA, {name} against equal documents",
            "x",
            times[name] / times["equal"],
            {},
            limit=limit,
        )


def bench_nuts(rng):
    if not SHARED.is_dir():
        return
    counts, y, _ = poliblog(SHARED)
    model, seed = ppl.SupervisedLDA(5), int(rng.integers(2**31))
    # The default starts chains in each of EM's rival modes. One start keeps them all in one.
    for starts, options in (("default", {}), ("one start", {"n_starts": 1})):
        seconds, fit = timed(lambda own=options: model.fit(counts, "nuts", y=y, seed=seed, **own))
        found = " ".join(finding.message for finding in fit.diagnose()) or "No problems found."
        work = f"NUTS, supervised LDA, poliblog, 5 topics, {starts}"
        yield Row(work, "s", seconds, {}, limit=100, note=f"{fit.n_iter} iterations. {found}")
        if len(set(fit.report.chain_modes)) == 1:
            break
