"""Every public call of every family, as a list of steps on one data set of a given size."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse

import ppl_models as ppl
from tests.benchmarks.bench_hmm import gaussian_panel
from tests.benchmarks.bench_mixture import clusters


def panel(rng, size):
    y = gaussian_panel(rng, max(size // 50, 1), 50, 3).ravel()
    return pd.DataFrame({"id": np.arange(len(y)) // 50, "y": y, "x": rng.normal(size=len(y))})


def rows(rng, size):
    y = clusters(rng, size, 4, 3)[0]
    y[rng.random(size) < 0.02, 1] = np.nan
    return y


def layered(rng, size):
    inner = rng.normal(size=(size, 1)) * [0.6, -0.6] + 3 * rng.integers(2, size=(size, 1))
    inner, outer = inner + rng.normal(0, 0.3, (size, 2)), rng.integers(2, size=size)
    loadings, noise = rng.normal(size=(2, 6, 2)), rng.normal(0, 0.4, (size, 6))
    return 12 * outer[:, None] + (loadings[outer] @ inner[..., None])[..., 0] + noise


def corpus(rng, size, n_words=1000, n_topics=5, length=100):
    """``size`` tokens, and one response."""
    n_documents = size // length
    shares = rng.dirichlet(np.full(n_topics, 0.3), n_documents)
    topic = (rng.random((n_documents, length, 1)) > shares.cumsum(1)[:, None, :-1]).sum(-1)
    words = np.zeros(topic.shape, int)
    for k, chances in enumerate(rng.dirichlet(np.full(n_words, 0.1), n_topics)):
        words[topic == k] = rng.choice(n_words, (topic == k).sum(), p=chances)
    cells = np.repeat(np.arange(n_documents), length), words.ravel()
    counts = scipy.sparse.coo_array((np.ones(words.size), cells), (n_documents, n_words))
    return ppl.Corpus(counts), topic.mean(1) + rng.normal(0, 0.3, n_documents)


def fresh(fit):
    """The fit without anything that an earlier call has left in it."""
    return type(fit)(fit.problem, fit.values, fit.draws, fit.report)


def _save_and_load(fit, data):
    with tempfile.TemporaryDirectory() as folder:
        fit.save(Path(folder, "fit.nc"))
        ppl.load(Path(folder, "fit.nc"))


def _on_data(*names):
    return {name: lambda fit, data, name=name: getattr(fit, name)(data) for name in names}


def _on_fit(*names):
    return {name: lambda fit, data, name=name: getattr(fresh(fit), name)() for name in names}


EVERY_FIT = _on_data("score", "simulate") | _on_fit("summary", "diagnose")
EVERY_FIT["save and load"] = _save_and_load
OF_HMMS = _on_data("decode", "state_probabilities", "score_sequences", "residuals") | {
    "sample_paths": lambda fit, data: fit.sample_paths(data, 10),
    "forecast": lambda fit, data: fit.forecast(data[: len(data) // 10], 3, future={"x": [0.0] * 3}),
    "transition_matrix": lambda fit, data: fit.transition_matrix(data),
    "stationary": lambda fit, data: fit.stationary(data[:20]),
    "dwell_times": lambda fit, data: fit.dwell_times(data[:20]),
}
OF_MIXTURES = _on_data("predict", "predict_proba", "score_samples", "impute")
OF_TOPICS = _on_data("transform", "perplexity", "coherence", "to_ldavis") | _on_fit(
    "top_words", "top_documents"
)
OF_TOPICS["predict"] = lambda fit, data: fit.predict(data, 0.9)
OF_POSTERIORS = _on_fit("summary", "diagnose") | {
    "loo": lambda fit, data: fresh(fit).loo(refit=False),
    "idata": lambda fit, data: fresh(fit).idata,
    "posterior_predictive": lambda fit, data: _some_draws(fit.posterior_predictive(), "posterior"),
    "prior_predictive": lambda fit, data: _some_draws(fit.model.prior_predictive(data), "prior"),
}


def _some_draws(tree, group):
    return tree[f"{group}_predictive"].isel(chain=0, draw=slice(20)).load()


PLAIN, DRIVEN = (ppl.HMM(3, "normal", sequence="id", transition=x) for x in (None, "x"))
DEEP = ppl.DeepGaussianMixture((2, 2), (2, 1))
# Name: the model, its data, the classroom and usual sizes, the engines, and what is asked of the
# first engine's fit.
STUDIES = {
    "HMM": (PLAIN, panel, 300, 100_000, ("em", "map"), EVERY_FIT | OF_HMMS),
    "HMM posterior": (PLAIN, panel, 300, 5000, ("nuts", "svi"), OF_POSTERIORS | _on_data("decode")),
    "Covariate HMM": (DRIVEN, panel, 300, 20_000, ("em", "map"), _on_data("score", "decode")),
    "Mixture": (ppl.GaussianMixture(3), rows, 300, 100_000, ("em", "map"), EVERY_FIT | OF_MIXTURES),
    "Mixture posterior": (
        ppl.GaussianMixture(3),
        rows,
        300,
        2000,
        ("nuts", "svi"),
        OF_POSTERIORS | _on_data("predict"),
    ),
    "Deep mixture": (DEEP, layered, 300, 10_000, ("em",), _on_data("transform")),
    "Topics": (ppl.SupervisedLDA(5), corpus, 3000, 200_000, ("em", "svi"), EVERY_FIT | OF_TOPICS),
    "Topics posterior": (
        ppl.SupervisedLDA(5),
        functools.partial(corpus, n_words=80),
        1000,
        2000,
        ("nuts", "map"),
        OF_POSTERIORS | _on_data("predict"),
    ),
}
OPTIONS = {
    ("Topics posterior", "nuts"): {"chains": 2, "draws": 200, "warmup": 200, "max_tree_depth": 6}
}


def steps(study, data):
    """Pairs of a name and a call, to be made in order."""
    (model, *_, engines, questions), fits = STUDIES[study], {}
    for method in engines:
        options = OPTIONS.get((study, method), {})
        yield f"fit {method}", lambda: fits.update({method: model.fit(data, method, **options)})
    for name, ask in questions.items():
        yield name, lambda: ask(fits[engines[0]], data)
