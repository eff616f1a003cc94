"""The R package mlstm's ``run_mlstm_vi``, on `SupervisedLDA`'s collapsed EM."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ppl_models.core.errors import DataError, require_count
from ppl_models.core.parameters import nearest
from ppl_models.execution.progress import progress_bar
from ppl_models.inference.engines import random_state
from ppl_models.inference.point import check_limits
from ppl_models.topics.bound import BoundTopics
from ppl_models.topics.collapsed.climb import CollapsedClimb
from ppl_models.topics.collapsed.parts import divide
from ppl_models.topics.collapsed.updates import CollapsedModel
from ppl_models.topics.corpus import Corpus
from ppl_models.topics.fit import SupervisedFit
from ppl_models.topics.model import SupervisedLDA


@dataclass(frozen=True, eq=False)
class MLSTMResult:
    """The fields of the R function's result, as arrays, and the ordinary ``fit``.

    Attributes
    ----------
    nd, nw, ndsum, nwsum
        Expected counts: document x topic, topic x word, and their row sums, never rounded.
    eta, sigma2
        Topic x response coefficients, and each response's noise variance.
    IW_upsilon_hat, IW_Omega_hat, Lambda_E
        The inverse-Wishart posterior of the coefficients' covariance, and the mean of its inverse.
    phi, theta
        Word x topic and document x topic probabilities. ``theta`` has seen the responses.
    elbo, elbo_trace
        The objective of collapsed EM in the last sweep and in each, as in ``fit.history``. It may
        fall, and is not comparable with R's number.
    label_loglik, label_loglik_trace
        The log-probability of the observed responses, each with its document held out.
    n_iter, D, V, K, J, NZ
        The numbers of sweeps, documents, words, topics, responses and distinct (d, v) pairs.
    """

    nd: np.ndarray
    nw: np.ndarray
    ndsum: np.ndarray
    nwsum: np.ndarray
    eta: np.ndarray
    sigma2: np.ndarray
    Lambda_E: np.ndarray
    IW_upsilon_hat: float
    IW_Omega_hat: np.ndarray
    phi: np.ndarray
    theta: np.ndarray
    elbo: float
    label_loglik: float
    elbo_trace: np.ndarray
    label_loglik_trace: np.ndarray
    n_iter: int
    D: int
    V: int
    K: int
    J: int
    NZ: int
    fit: SupervisedFit


def run_mlstm_vi(
    count: Any,
    Y: Any,
    K: int | None = None,
    alpha: Any = None,
    beta: Any = None,
    mu: Any = 0.0,
    upsilon: float | None = None,
    Omega: Any = None,
    phi: Any = None,
    seed: int | None = None,
    max_iter: int = 200,
    min_iter: int = 50,
    tol_elbo: float = 1e-4,
    update_sigma: bool = True,
    tau: float = 20,
    exact_second_moment: bool = False,
    show_progress: bool = True,
    chunk: int = 5000,
    verbose: bool = True,
    sigma2_init: Any = None,
) -> MLSTMResult:
    """Fit a supervised topic model with several responses, from one start.

    Parameters
    ----------
    count : table of (d, v, c)
        Documents and words are numbered from 0. The order of the rows does not matter.
    Y : ``(D, J)``
        Responses, NaN where missing. They are not standardised: the prior is in their own units.
    K, alpha, beta, mu, upsilon, Omega
        As in `SupervisedLDA`, whose defaults apply to those left out. ``K`` yields to ``phi``.
    phi : ``(V, K)``, optional
        Topics to start from, whose order is kept. Their columns are normalised.
    seed : int, optional
    max_iter, min_iter, tol_elbo
        After ``min_iter`` sweeps, stop once both traces change by under ``tol_elbo``, relatively.
    update_sigma, sigma2_init
        Whether the noise variances are learnt, and where they start: by default, at the residual
        variance of a regression on the starting proportions.
    exact_second_moment : bool
        Whether the regression weighs documents by the variance of their zbar, or all alike. Either
        way zbar is what a document's words alone say, so that noise is not explained.
    show_progress, verbose
        A progress bar where somebody is watching, and a printed line per sweep.
    tau, chunk
        Accepted without effect: they tune the R package's C++ code, and nothing is pruned here.

    Examples
    --------
    >>> import numpy as np
    >>> from ppl_models.ports import run_mlstm_vi
    >>> count = [[d, d % 2, 20] for d in range(40)]
    >>> y = np.arange(40) % 2 * 4 + np.resize([0.5, 0.5, -0.5, -0.5], 40)
    >>> result = run_mlstm_vi(count, y, 2, 0.1, 0.01, [0, 0], 4, np.eye(2), seed=1, verbose=False)
    >>> np.abs(result.eta[result.phi.argmax(1), 0]).round()
    array([0., 4.])
    """
    check_limits(max_iter, tol_elbo)
    require_count("min_iter", min_iter, 0)
    init = {}
    if phi is not None:
        phi = np.asarray(phi, float)
        if phi.ndim != 2 or not ((phi >= 0).all() and (phi.sum(0) > 0).all()):
            raise DataError("phi must be a words x topics matrix of weights, none negative.")
        K, init["topics"] = phi.shape[1], (phi / phi.sum(0)).T
    if K is None:
        raise DataError("Give K, or starting topics as phi.")
    data = Corpus.from_triplets(count, n_words=None if phi is None else len(phi)), Y
    model = SupervisedLDA(
        K, alpha, beta, family="normal", mu=mu, upsilon=upsilon, Omega=Omega, standardize=False
    )
    problem, rng = model.bind(data), random_state(seed)
    if sigma2_init is not None:
        if not (np.asarray(sigma2_init, float) > 0).all():
            raise DataError(f"sigma2_init must be positive, not {sigma2_init!r}.")
        init["sigma"] = np.sqrt(np.asarray(sigma2_init, float))
    start = problem.read_values(init, rng)

    def begin(problem: BoundTopics) -> CollapsedClimb:
        collapsed = CollapsedModel(problem, exact_second_moment)
        corpus = divide(problem, collapsed.layout, 1)
        return CollapsedClimb(
            collapsed, corpus, start, fresh=phi is None, max_iter=max_iter, tol=tol_elbo
        )

    if not update_sigma:
        if sigma2_init is None:
            (first := begin(problem)).sweep()
            init["sigma"] = first.values()["sigma"]
        problem = replace(model, fixed={"sigma": init["sigma"]}).bind(data)
        start = nearest(problem.parameters, start)
    climb = begin(problem)
    converged, label_trace = _run(climb, max_iter, min_iter, tol_elbo, show_progress, verbose)
    values, _, report = climb.outcome()
    report = replace(report, converged=converged, options=report.options | {"seed": seed})
    fit = SupervisedFit(problem, values, None, report)
    fit.announce()
    return _result(climb, fit, label_trace)


def _run(
    climb: CollapsedClimb,
    max_iter: int,
    min_iter: int,
    tol: float,
    show_progress: bool,
    verbose: bool,
) -> tuple[bool, list[float]]:
    """Sweep until both R's rule and the library's say that EM has converged.

    Returns whether it did, and the responses' log-likelihood after each sweep.
    """
    label_trace = []
    with progress_bar(None if show_progress else False, "Sweeps", max_iter) as bar:
        for sweep in range(1, max_iter + 1):
            climb.sweep()
            bar.update()
            label_trace.append(climb.response_log_likelihood)
            traces = np.array([climb.trace.objectives[-2:], label_trace[-2:]])
            changes = abs(traces[:, -1] - traces[:, 0]) / abs(traces[:, 0]).clip(1e-12)
            if verbose:
                print(f"sweep {sweep}: ELBO {traces[0, -1]:.3f}, relative change {changes[0]:.3g}")
            # The traces are also flat for a moment where they turn, which is not convergence.
            if sweep >= min_iter and (changes < tol).all() and climb.converged:
                return True, label_trace
    return False, label_trace


def _result(climb: CollapsedClimb, fit: SupervisedFit, label_trace: list[float]) -> MLSTMResult:
    order, corpus, values = climb.order(), fit.bound.corpus, fit.values
    nd, nw = climb.document_counts(), climb.best.word_counts.T[order].astype(float)
    regression = climb.best.state.regression
    assert regression is not None
    assert regression.scatter is not None
    scale = regression.scatter[np.ix_(order, order)]
    n_topics, n_responses = values["coef"].shape
    freedom = fit.model.pooling[1] + n_responses
    return MLSTMResult(
        nd=nd,
        nw=nw,
        ndsum=corpus.lengths.copy(),
        nwsum=nw.sum(1),
        eta=values["coef"].copy(),
        sigma2=values["sigma"] ** 2,
        Lambda_E=freedom * np.linalg.inv(scale),
        IW_upsilon_hat=freedom,
        IW_Omega_hat=scale,
        phi=values["topics"].T.copy(),
        theta=climb.proportions(),
        elbo=float(fit.history[-1]),
        label_loglik=label_trace[-1],
        elbo_trace=fit.history,
        label_loglik_trace=np.array(label_trace),
        n_iter=fit.n_iter,
        D=corpus.shape[0],
        V=corpus.shape[1],
        K=n_topics,
        J=n_responses,
        NZ=corpus.counts.nnz,
        fit=fit,
    )
