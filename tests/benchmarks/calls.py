"""Every model, observation family and option, with the calls made of it and any peer."""

import functools
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse

import ppl_models as ppl
from ppl_models.observations.table import FAMILIES
from ppl_models.workflow.fits import Fits
from tests.benchmarks import call_peers as peers
from tests.benchmarks.hmm_peers import installed
from tests.benchmarks.measure import repeated

N_ITER = 20


def panel(rng, size):
    """Sequences of 50 rows in three sticky states, with a column to suit each family."""
    size = max(size // 50, 1) * 50
    state = rng.integers(3, size=size + 1)[np.cumsum(rng.random(size) < 0.15)]
    (ids, steps), x = np.divmod(np.arange(size), 50), rng.normal(size=size)
    y, chance = 2.5 * state + rng.normal(size=size), 0.15 + 0.35 * state
    table = {
        "id": ids,
        "time": steps + rng.integers(5, size=size) / 10,
        "subject": ids % 20,
        "key": ids // 2,
        "x": x,
        "state": state,
        "y": y,
        "y2": y / 2 + rng.normal(3 * (state == 1)),
        "y3": rng.normal(-state, 1 + state / 2),
        "holed": np.where(rng.random(size) < 0.05, np.nan, rng.normal(state)),
        "line": y + (state - 1) * x,
        "curve": y + np.sin(2 * x),
        "pooled": y + rng.normal(0, 0.4, 20)[ids % 20] * (1 + x / 2),
        "grouped": rng.normal((ids % 3 - 1) * x + ids % 3),
        "count": rng.poisson(1 + 4 * state),
        "spread": rng.negative_binomial(4, 4 / (5 + 6 * state)),
        "zeros": rng.poisson(2 + 5 * state) * (rng.random(size) < 0.7),
        "amount": rng.gamma(4, 3.0**state),
        "share": rng.beta(12 * chance, 12 - 12 * chance),
        "angle": rng.vonmises(2 * state - 2, 5),
        "hits": rng.binomial(10, rng.beta(20 * chance, 20 - 20 * chance)),
        "flag": rng.binomial(1, chance),
    }
    items = {name: rng.binomial(3, 0.15 + 0.35 * ((state + i) % 3)) for i, name in enumerate(ITEMS)}
    return pd.DataFrame(table | items).assign(misses=10 - table["hits"])


def layered(rng, size):
    inner = rng.normal(size=(size, 1)) * [0.6, -0.6] + 3 * rng.integers(2, size=(size, 1))
    inner, outer = inner + rng.normal(0, 0.3, (size, 2)), rng.integers(2, size=size)
    loadings, noise = rng.normal(size=(2, 6, 2)), rng.normal(0, 0.4, (size, 6))
    return 12 * outer[:, None] + (loadings[outer] @ inner[..., None])[..., 0] + noise


def corpus(rng, size, respond=None, n_words=1000, n_topics=5, length=100):
    """``size`` tokens with covariates, and the response to a standard score, if one is wanted."""
    n_documents = size // length
    shares = rng.dirichlet(np.full(n_topics, 0.3), n_documents)
    topic = (rng.random((n_documents, length, 1)) > shares.cumsum(1)[:, None, :-1]).sum(-1)
    words = np.zeros(topic.shape, int)
    for k, chances in enumerate(rng.dirichlet(np.full(n_words, 0.1), n_topics)):
        words[topic == k] = rng.choice(n_words, (topic == k).sum(), p=chances)
    cells = np.repeat(np.arange(n_documents), length), words.ravel()
    counts = scipy.sparse.coo_array((np.ones(words.size), cells), (n_documents, n_words))
    score = topic.mean(1) + rng.normal(0, 0.3, n_documents)
    covariates = {"group": np.where(shares[:, 0] > 0.2, "a", "b"), "year": shares[:, 1] + score / 9}
    documents = ppl.Corpus(counts, covariates=covariates)
    return (documents, respond((score - score.mean()) / score.std())) if respond else documents


def fresh(fit):
    """The fit without anything that an earlier call has left in it."""
    if isinstance(fit, Fits):
        return fit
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
OF_CHAINS = _on_data("score", "decode", "state_probabilities")
OF_HMMS = OF_CHAINS | _on_data("score_samples", "score_sequences", "residuals", "filter")
OF_HMMS |= {
    "filter a row": lambda fit, data: fit.filter().update(data[:1]),
    "predicted states": lambda fit, data: fit.state_probabilities(data, kind="predicted"),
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
OF_POSTERIORS = _on_fit("summary", "diagnose") | {
    "loo": lambda fit, data: fresh(fit).loo(refit=False),
    "idata": lambda fit, data: fresh(fit).idata,
    "posterior_predictive": lambda fit, data: _some_draws(fit.posterior_predictive(), "posterior"),
    "prior_predictive": lambda fit, data: _some_draws(fit.model.prior_predictive(data), "prior"),
}


def _some_draws(tree, group):
    return tree[f"{group}_predictive"].isel(chain=0, draw=slice(20)).load()


@dataclass(frozen=True)
class Study:
    """A model with its data. Ten times the ``usual`` size is measured too.

    ``questions`` are asked of the first engine's fit. ``options`` go to every fit, except that
    those of the sampler go to it alone.
    """

    model: object
    peer: peers.Peer | None = None
    questions: dict = field(default_factory=dict)
    data: Callable = panel
    classroom: int = 300
    usual: int = 10_000
    engines: tuple = ("em",)
    options: dict = field(default_factory=dict)


def hmm(emissions="normal", **settings):
    return ppl.HMM(3, emissions, **{"sequence": "id"} | settings)


def normal(column, **settings):
    return {column: ppl.Emission("normal", **settings)}


ITEMS, VECTOR = [f"item{i}" for i in range(6)], ["y", "y2", "y3"]
CODES = [v + shape for shape in ("II", "EI", "VI", "EE", "VE", "EV", "VV") for v in "EV"]
SKLEARN_NAMES = {"VII": "spherical", "VVI": "diag", "EEE": "tied", "VVV": "full"}
CLASSES = dict.fromkeys(ITEMS, "categorical")
ONWARD = np.triu(np.tril(np.ones((3, 3)), 1)) / [[2], [2], [1]]
# The column that suits each family.
COLUMNS = {
    **dict.fromkeys(("normal", "student_t"), "y"),
    **dict.fromkeys(("categorical", "ordered_logistic"), "item0"),
    **dict.fromkeys(("binomial", "beta_binomial"), "hits"),
    **dict.fromkeys(("exponential", "gamma", "weibull", "log_normal"), "amount"),
    **dict.fromkeys(("von_mises", "wrapped_cauchy"), "angle"),
    **dict.fromkeys(("multivariate_normal", "multivariate_student_t"), tuple(VECTOR)),
    "bernoulli": "flag",
    "multinomial": ("hits", "misses"),
    "poisson": "count",
    "negative_binomial": "spread",
    "beta": "share",
}
HMMLEARN = {
    "normal": peers.hmmlearn("GaussianHMM", ["y"]),
    "categorical": peers.hmmlearn("CategoricalHMM", ["item0"]),
    "bernoulli": peers.hmmlearn("CategoricalHMM", ["flag"]),
    "poisson": peers.hmmlearn("PoissonHMM", ["count"]),
    "binomial": peers.hmmlearn("MultinomialHMM", ["hits", "misses"], n_trials=10),
    "multinomial": peers.hmmlearn("MultinomialHMM", ["hits", "misses"], n_trials=10),
    "multivariate_normal": peers.hmmlearn("GaussianHMM", VECTOR, covariance_type="full"),
}
# From a standard score to a response, and tomotopy's letter for the family.
RESPONSES = {
    "normal": (np.asarray, "l"),
    "bernoulli": (lambda score: score > 0, "b"),
    "categorical": (lambda score: np.digitize(score, [-0.5, 0.5]), None),
    "ordered_logistic": (lambda score: np.digitize(score, [-0.5, 0.5]), None),
    "poisson": (lambda score: np.exp(1 + score / 2).round(), None),
}


def _of_family(name):
    trials = {"total_count": 10} if FAMILIES[name].given else {}
    model = hmm({COLUMNS[name]: ppl.Emission(name, **trials)})
    return Study(model, HMMLEARN.get(name), OF_CHAINS)


def _of_structure(code):
    model, name = ppl.GaussianMixture(3, code, columns=VECTOR), SKLEARN_NAMES.get(code)
    return Study(model, peers.sklearn_mixture(name, VECTOR) if name else peers.mclust(code, VECTOR))


def _topics(model, peer=None, questions=(), respond=None, **settings):
    data = functools.partial(corpus, respond=respond, n_words=settings.pop("n_words", 1000))
    sizes = {"classroom": 3000, "usual": 50_000}
    return Study(model, peer, dict(questions), data, **sizes | settings)


def _of_response(name):
    respond, letter = RESPONSES[name]
    peer = letter and peers.tomotopy("SLDAModel", vars=letter)
    return _topics(
        ppl.SupervisedLDA(5, family=name),
        peer,
        {"predict": lambda fit, data: fit.predict(data, 0.9)},
        respond,
    )


_long = functools.partial(hmm, sequence=None)
_pooled = functools.partial(Study, questions=_on_fit("random_effects"), classroom=1000, usual=4000)
_posterior = functools.partial(Study, usual=2000, engines=("nuts", "svi"))
_by_key = functools.partial(Study, classroom=1000, options={"by": "key"})
_observed = functools.partial(hmm, {}, known="state", time="time")
HMMS = {
    "plain": Study(
        hmm(), HMMLEARN["normal"], EVERY_FIT | OF_HMMS, usual=100_000, engines=("em", "map")
    ),
    "posterior": _posterior(hmm(), None, OF_POSTERIORS | _on_data("decode")),
    "one sequence": Study(_long(), peers.hmmlearn("GaussianHMM", ["y"], is_long=True), OF_CHAINS),
    "left to right": Study(
        hmm(fixed={"transition": np.where(ONWARD, np.nan, 0)}),
        peers.hmmlearn("GaussianHMM", ["y"], moves=ONWARD),
        OF_CHAINS,
    ),
    **{f"family {name}": _of_family(name) for name in FAMILIES if name != "normal"},
    "several channels": Study(
        hmm(dict.fromkeys(VECTOR, "normal")), peers.hmmlearn("GaussianHMM", VECTOR)
    ),
    "tied covariance": Study(
        hmm({tuple(VECTOR): ppl.Emission("multivariate_normal", covariance="tied")}),
        peers.hmmlearn("GaussianHMM", VECTOR, covariance_type="tied"),
    ),
    "gamma by moments": Study(hmm({"amount": ppl.Emission("gamma", mean="x", sd="1")})),
    "zero_inflated": Study(hmm({"zeros": ppl.Emission("poisson", zero_inflated=True)})),
    "components": Study(hmm(normal("y", components=2)), peers.hmmlearn("GMMHMM", ["y"], n_mix=2)),
    "shared": Study(
        _long(normal("line", loc="x", shared="scale")), peers.statsmodels("line", exog="x")
    ),
    "ar": Study(
        _long(normal("y", ar=2)),
        peers.statsmodels("y", order=2, switching_variance=True),
        OF_CHAINS,
    ),
    "transition formula": Study(
        _long(transition="x"), peers.statsmodels("y", moves="x", switching_variance=True), OF_CHAINS
    ),
    "stationary start": Study(
        _long(initial="stationary"), peers.statsmodels("y", switching_variance=True)
    ),
    "smooth": Study(hmm(normal("curve", loc="s(x)")), None, _on_fit("smooths"), usual=4000),
    "random intercepts": _pooled(hmm(normal("pooled", loc="(1 | subject)"))),
    "random slopes": _pooled(hmm(normal("pooled", loc="x + (x | subject)"))),
    "continuous time": Study(_observed(), peers.msm("state"), _on_fit("rates"), usual=3000),
    "continuous time formula": Study(
        _observed(transition="flag"), peers.msm("state", "covariates = ~ flag,"), usual=3000
    ),
    "continuous time hidden": Study(
        hmm(time="time"),
        peers.msm("y", "hmodel = list(hmmNorm(0.5, 1.5), hmmNorm(3, 1.5), hmmNorm(5.5, 1.5)),"),
        OF_CHAINS,
        usual=3000,
    ),
    "stays poisson": Study(
        hmm(dwell="poisson"),
        peers.MHSMM,
        OF_CHAINS,
    ),
    "stays negative_binomial": Study(hmm(dwell="negative_binomial")),
    "clusters": Study(ppl.HMMMixture(2, 2, "normal", sequence="id"), None, _on_data("predict")),
    "by key": _by_key(
        _long(),
        peers.hmmlearn("GaussianHMM", ["y"], is_long=True, by="key"),
        _on_fit("summary") | {"save and load": _save_and_load},
    ),
}
GAUSSIAN = ppl.GaussianMixture(3, columns=VECTOR)
MIXTURES = {
    "plain": Study(
        GAUSSIAN,
        peers.sklearn_mixture("full", VECTOR),
        EVERY_FIT | OF_MIXTURES,
        usual=100_000,
        engines=("em", "map"),
    ),
    "posterior": _posterior(GAUSSIAN, None, OF_POSTERIORS | _on_data("predict")),
    "missing cells": Study(ppl.GaussianMixture(3, columns=[*VECTOR, "holed"]), None, OF_MIXTURES),
    **{f"covariance {code}": _of_structure(code) for code in CODES[:-1]},
    "student_t": Study(ppl.Mixture(3, {tuple(VECTOR): "multivariate_student_t"})),
    "classes": Study(
        ppl.Mixture(3, CLASSES),
        peers.stepmix("categorical", ITEMS),
        OF_MIXTURES | _on_fit("profiles", "bivariate_residuals"),
    ),
    "classes membership": Study(
        ppl.Mixture(3, CLASSES, membership="x"), peers.stepmix("categorical", ITEMS, "x")
    ),
    "mixed columns": Study(
        ppl.Mixture(3, {"y": "normal", "count": "poisson", "flag": "bernoulli"})
    ),
    "regressions": Study(ppl.Mixture(3, normal("line", loc="x")), peers.flexmix("line ~ x")),
    "regressions poisson": Study(
        ppl.Mixture(3, {"count": ppl.Emission("poisson", rate="x")}),
        peers.flexmix("count ~ x", "model = FLXMRglm(family = 'poisson')"),
    ),
    "regressions group": Study(
        ppl.Mixture(3, normal("grouped", loc="x"), group="id"), peers.flexmix("grouped ~ x | id")
    ),
    **{
        f"deep {loadings}": Study(
            ppl.DeepGaussianMixture((2, 2), (2, 1), loadings=loadings),
            None,
            _on_data("transform"),
            layered,
        )
        for loadings in ("free", "shared", "pooled")
    },
    "by key": _by_key(GAUSSIAN, peers.sklearn_mixture("full", VECTOR, by="key")),
}
TOPICS = {
    "plain": _topics(ppl.LDA(5), peers.SKLEARN_LDA, EVERY_FIT | OF_TOPICS, engines=("em", "svi")),
    "posterior": _topics(
        ppl.SupervisedLDA(5),
        None,
        OF_POSTERIORS | _on_data("predict"),
        np.asarray,
        n_words=80,
        classroom=1000,
        usual=2000,
        engines=("nuts", "map"),
        options={"nuts": {"chains": 2, "draws": 200, "warmup": 200, "max_tree_depth": 6}},
    ),
    "prevalence": _topics(
        ppl.LDA(5, prevalence="group"), peers.tomotopy("DMRModel"), _on_fit("prevalence")
    ),
    "prevalence smooth": _topics(ppl.LDA(5, prevalence="s(year)")),
    **{f"response {name}": _of_response(name) for name in RESPONSES},
}
STUDIES = {
    f"{family} {name}": study
    for family, studies in (("hmm", HMMS), ("mixture", MIXTURES), ("topics", TOPICS))
    for name, study in studies.items()
}


def steps(study, data):
    """Each call's name, what makes the call, and what gives any peer's seconds for it."""
    peer, options = study.peer, dict(study.options)
    by_engine = {"nuts": options.pop("nuts", {})}

    def fit(method, **limits):
        return study.model.fit(data, method, **options, **by_engine.get(method, {}), **limits)

    def theirs(n_iter):
        return peer and functools.partial(peer.fit_seconds, data, n_iter)

    # A question uses a fit that has been timed, or else makes one outside its own timing.
    fits, their_fit = {}, functools.cache(lambda: peer.fit(data, N_ITER))

    def kept(method):
        fits[method] = fit(method)
        return fits[method]

    def answer_seconds(name):
        if not installed(peer.name):
            return None
        return repeated(functools.partial(peer.answers[name], their_fit(), data))

    first = study.engines[0]
    if first == "em":
        limits = {"n_starts": 1, "max_iter": N_ITER, "tol": 0}
        yield "one start", lambda: functools.partial(fit, "em", **limits), theirs(N_ITER)
    for method in study.engines:
        default = theirs(None) if method == "em" else None
        yield f"fit {method}", lambda: functools.partial(kept, method), default
    for name, ask in study.questions.items():
        answer = functools.partial(answer_seconds, name) if peer and name in peer.answers else None
        yield name, lambda: functools.partial(ask, fits.get(first) or kept(first), data), answer
