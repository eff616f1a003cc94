"""Other programs' ways to make the calls of `calls.py`.

A peer's ``fit(data, n_iter)`` makes exactly so many iterations from one start of its own, or with
None is its default fit. Its ``answers`` are named as ours are, and take its fit and the data.
"""

import functools
import logging
import shutil
import subprocess
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tests.benchmarks.bench_topics import token_lists
from tests.benchmarks.hmm_peers import installed
from tests.benchmarks.measure import repeated

_R = """
suppressMessages(library({package}))
rows <- read.csv(commandArgs(TRUE)[1])
n <- {n_iter}
fit <- function() {{ {code} }}
set.seed(0)
seconds <- c()
while (sum(seconds) < 0.5 && length(seconds) < 7) {{
  started <- Sys.time()
  capture.output(suppressWarnings(fit()))
  seconds <- c(seconds, as.numeric(Sys.time() - started, units = "secs"))
}}
cat(min(seconds))
"""


@dataclass(frozen=True)
class Peer:
    """A Python package, by the name under which it is imported."""

    name: str
    fit: Callable
    answers: dict = field(default_factory=dict)

    def fit_seconds(self, data, n_iter):
        """None if it is absent."""
        if not installed(self.name):
            return None
        # A short first run takes the cost of its imports.
        self.fit(data, 1)
        return repeated(lambda: self.fit(data, n_iter))


@dataclass(frozen=True)
class RPeer(Peer):
    """An R package. ``fit`` is code that reads the frame ``rows``, and ``n``, which may be NA."""

    def fit_seconds(self, data, n_iter):
        if not shutil.which("Rscript"):
            return None
        script = _R.format(package=self.name, n_iter=n_iter or "NA", code=self.fit)
        with tempfile.TemporaryDirectory() as folder:
            data.to_csv(path := Path(folder, "rows.csv"), index=False)
            command = ["Rscript", "-", path]
            run = subprocess.run(command, input=script, capture_output=True, text=True)
        if "there is no package" in run.stderr:
            return None
        if run.returncode:
            raise RuntimeError(run.stderr)
        return float(run.stdout.split()[-1])


def hmmlearn(kind, columns, *, is_long=False, by=None, moves=None, **settings):
    def read(data):
        return data[columns].to_numpy(), None if is_long else np.bincount(data["id"])

    def fit(data, n_iter):
        from hmmlearn import hmm

        logging.getLogger("hmmlearn").setLevel(logging.ERROR)
        limits = {"n_iter": n_iter, "tol": -np.inf} if n_iter else {"n_iter": 1000}
        model = getattr(hmm, kind)(
            3, implementation="scaling", random_state=0, **limits, **settings
        )
        if moves is not None:
            model.transmat_, model.init_params = moves, model.init_params.replace("t", "")
        return model.fit(*read(data))

    if by:
        return Peer("hmmlearn", lambda data, n: [fit(rows, n) for _, rows in data.groupby(by)])
    answers = {
        "decode": lambda model, data: model.predict(*read(data)),
        "state_probabilities": lambda model, data: model.predict_proba(*read(data)),
        "score": lambda model, data: model.score(*read(data)),
        "simulate": lambda model, data: model.sample(len(data)),
    }
    return Peer("hmmlearn", fit, answers)


def statsmodels(column, *, exog=None, moves=None, order=0, **settings):
    def fit(data, n_iter):
        from statsmodels.tsa.regime_switching.markov_autoregression import MarkovAutoregression
        from statsmodels.tsa.regime_switching.markov_regression import MarkovRegression

        kind = functools.partial(MarkovAutoregression, order=order) if order else MarkovRegression
        tvtp = data.assign(one=1.0)[["one", moves]] if moves else None
        terms = data[[exog]] if exog else None
        model = kind(data[column], 3, exog=terms, exog_tvtp=tvtp, **settings)
        warnings.simplefilter("ignore")
        limits = {"em_iter": n_iter, "maxiter": 0} if n_iter else {}
        return model.fit(cov_type="none", disp=0, **limits)

    return Peer("statsmodels", fit)


def sklearn_mixture(structure, columns, by=None):
    def fit(data, n_iter):
        from sklearn.mixture import GaussianMixture

        limits = {"max_iter": n_iter, "tol": 0} if n_iter else {}
        model = GaussianMixture(3, covariance_type=structure, random_state=0, **limits)
        return model.fit(data[columns])

    if by:
        return Peer("sklearn", lambda data, n: [fit(rows, n) for _, rows in data.groupby(by)])
    answers = {
        name: lambda model, data, name=name: getattr(model, name)(data[columns])
        for name in ("predict", "predict_proba", "score_samples", "score")
    }
    return Peer("sklearn", fit, answers | {"simulate": lambda model, data: model.sample(len(data))})


def stepmix(measurement, columns, covariate=None):
    def fit(data, n_iter):
        from stepmix import StepMix

        limits = {"max_iter": n_iter, "abs_tol": 0.0} if n_iter else {}
        limits |= {"structural": "covariate"} if covariate else {}
        model = StepMix(3, measurement=measurement, random_state=0, progress_bar=0, **limits)
        return model.fit(data[columns].to_numpy(), data[[covariate]] if covariate else None)

    return Peer("stepmix", fit)


def mclust(code, columns):
    return RPeer(
        "mclust",
        f"""x <- rows[c({", ".join(map(repr, columns))})]
        if (is.na(n)) Mclust(x, 3, "{code}", verbose = FALSE)
        else me(x, "{code}", unmap(kmeans(x, 3)$cluster),
                control = emControl(tol = c(0, 1e-8), itmax = c(n, 1000)))""",
    )


def flexmix(formula, settings="model = FLXMRglm()"):
    limits = "if (is.na(n)) list() else list(iter.max = n, tolerance = 0, minprior = 0)"
    return RPeer("flexmix", f"flexmix({formula}, rows, k = 3, {settings}, control = {limits})")


def msm(column, settings=""):
    """It has no EM, so its iterations are those of BFGS."""
    control = "list(fnscale = nrow(rows), maxit = if (is.na(n)) 500 else n)"
    settings += f"hessian = FALSE, control = {control}"
    arguments = f"{column} ~ time, id, rows, matrix(0.1, 3, 3), {settings}"
    return RPeer("msm", f"rows$state <- rows$state + 1; msm({arguments})")


MHSMM = RPeer(
    "mhsmm",
    """data <- structure(list(x = rows$y, N = tabulate(rows$id + 1)), class = "hsmm.data")
    stays <- list(lambda = rep(8, 3), shift = rep(1, 3), type = "poisson")
    start <- hsmmspec(rep(1 / 3, 3), (1 - diag(3)) / 2,
                      list(mu = c(0.5, 3, 5.5), sigma = rep(2, 3)), stays, dnorm.hsmm)
    hsmmfit(data, start, mstep = mstep.norm, M = 50, maxit = if (is.na(n)) 100 else n)""",
)


def _sklearn_lda(corpus, n_iter):
    from sklearn.decomposition import LatentDirichletAllocation

    return LatentDirichletAllocation(5, max_iter=n_iter or 10, random_state=0).fit(corpus.counts)


SKLEARN_LDA = Peer(
    "sklearn",
    _sklearn_lda,
    {
        "transform": lambda model, corpus: model.transform(corpus.counts),
        "perplexity": lambda model, corpus: model.perplexity(corpus.counts),
    },
)


def tomotopy(kind, **settings):
    """Ten of its Gibbs sweeps stand for an iteration, and 1,000 for a default fit."""

    def fit(data, n_iter):
        import tomotopy

        corpus, y = data if isinstance(data, tuple) else (data, None)
        model = getattr(tomotopy, kind)(k=5, seed=1, **settings)
        for i, document in enumerate(token_lists(corpus.counts)):
            about = {"y": [float(y[i])]} if y is not None else {}
            about |= {"metadata": corpus.covariates["group"].iloc[i]} if kind == "DMRModel" else {}
            model.add_doc(document, **about)
        model.train(10 * n_iter if n_iter else 1000, workers=1 + (corpus.n_tokens > 20_000))

    return Peer("tomotopy", fit)
