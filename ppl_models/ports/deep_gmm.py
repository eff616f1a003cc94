"""The R package deepgmm's one function, under its own argument names and result fields."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ppl_models.core.errors import DataError, require_count, require_known
from ppl_models.mixture.deep.layers import layers_of
from ppl_models.mixture.deep.model import DeepGaussianMixture
from ppl_models.mixture.fit import DeepMixtureFit

_PARTITIONS = {"kmeans": "kmeans", "random": "random", "hclass": "ward", "mclust": "mixture"}
_CRITERIA = ("aic", "bic", "clc", "icl_bic")


@dataclass(frozen=True, repr=False)
class DeepGMMResult:
    """A fitted deep Gaussian mixture. Each list has one entry per layer, next to the data first.

    Attributes
    ----------
    H, w, mu, psi
        For the scaled data: loadings ``(component, size, factor)``, weights ``(component,)``,
        means ``(size, component)`` and noise covariance matrices ``(component, size, size)``.
    lik
        The log-likelihood after each iteration of the start that won.
    bic, aic, clc, icl_bic
        Information criteria, with ``h`` free parameters; lower is better. ``acl`` is ``aic``.
    s
        Each row's component, counted from 0, with one column per layer.
    seed
        The seed that repeats this fit.
    center, scale
        What was subtracted from each column, and what it was then divided by. ``fit`` takes new
        rows in those units.
    """

    H: list[np.ndarray]
    w: list[np.ndarray]
    mu: list[np.ndarray]
    psi: list[np.ndarray]
    lik: np.ndarray
    bic: float
    aic: float
    clc: float
    icl_bic: float
    h: int
    s: pd.DataFrame
    seed: int
    center: pd.Series
    scale: pd.Series
    fit: DeepMixtureFit

    @property
    def acl(self) -> float:
        """Another name for ``aic``."""
        return self.aic

    def summary(self) -> pd.DataFrame:
        """One row with the log-likelihood, the number of parameters and the criteria."""
        criteria = {name: getattr(self, name) for name in _CRITERIA}
        return pd.DataFrame([{"log_likelihood": self.fit.log_likelihood, "h": self.h, **criteria}])

    def __repr__(self) -> str:
        layers = (
            f"Layer {number}: {H.shape[2]} factors, weights {w.round(3).tolist()}, "
            f"rows {np.bincount(self.s[number], minlength=len(w)).tolist()}"
            for number, (H, w) in enumerate(zip(self.H, self.w, strict=True), 1)
        )
        heading = f"Deep Gaussian mixture of {len(self.s)} rows, after {len(self.lik)} iterations"
        return "\n".join([heading, *layers, self.summary().round(2).to_string(index=False)])


def deepgmm(
    y: Any,
    layers: int,
    k: Any,
    r: Any,
    it: int = 250,
    eps: float = 0.001,
    init: str = "kmeans",
    init_est: str = "factanal",
    seed: int | None = None,
    scale: bool = True,
    *,
    stochastic: bool | int = False,
    loadings: str = "pooled",
) -> DeepGMMResult:
    """Fit a deep Gaussian mixture by exact EM, under the library's weak priors.

    Parameters
    ----------
    y : DataFrame or array
        Rows of measurements. Missing cells are allowed.
    layers : int
    k, r : int or list
        The components and the factors of each layer. ``r`` must decrease.
    it, eps
        Each start stops after ``it`` iterations, or once the gain still to come is estimated to be
        below ``eps`` times the objective.
    init : {"kmeans", "random", "hclass", "mclust"}
        How the rows are first partitioned. Several such starts are tried.
    init_est : {"factanal"}
        Each part starts from its factor analysis.
    seed : int, optional
        By default a fresh one, which the result records.
    scale : bool
        Whether to give each column mean 0 and sd 1 first.
    stochastic : bool or int
        Iterations of stochastic EM to run from each start, before exact EM.
    loadings : {"pooled", "shared", "free"}
        As for `DeepGaussianMixture`. The R package's are free.

    Examples
    --------
    >>> import ppl_models as ppl
    >>> y = ppl.datasets.simulate_deep_clusters(600, seed=1).data
    >>> result = ppl.ports.deepgmm(y, layers=2, k=[2, 2], r=[2, 1], seed=1)
    >>> result.psi[0].shape, result.mu[0].shape, result.s.shape
    ((2, 6, 6), (6, 2), (600, 2))
    """
    require_count("layers", layers)
    require_count("it", it)
    require_known("init", init, _PARTITIONS)
    require_known("init_est", init_est, ["factanal"])
    if not np.size(k) == np.size(r) == layers:
        raise DataError(f"k and r need one entry for each of {layers} layers, but are {k} and {r}.")
    if not eps >= 0:
        raise DataError(f"eps must be zero or more, not {eps!r}.")
    model = DeepGaussianMixture(k, r, loadings=loadings)
    read = model.bind(y)
    table, encoding = read.training_data, read.encoding
    frame = encoding.like(table.values.T, table.index, "frame")
    center, spread = pd.Series(0.0, frame.columns), pd.Series(1.0, frame.columns)
    if scale:
        center, spread = frame.mean(), frame.std().where(frame.max() > frame.min(), 1.0)
    seed = int(np.random.default_rng().integers(2**31)) if seed is None else seed
    options = {"max_iter": it, "tol": eps, "init": _PARTITIONS[init], "stochastic": stochastic}
    fit = model.fit((frame - center) / spread, seed=seed, **options)  # type: ignore[arg-type]

    stack, report = layers_of(fit.values, "deep"), fit.report
    assert report is not None and report.log_likelihoods is not None
    clusters = {number: fit.predict(layer=number).to_numpy() for number in range(1, layers + 1)}
    return DeepGMMResult(
        H=[layer.loadings.copy() for layer in stack],
        w=[layer.weights.copy() for layer in stack],
        mu=[layer.loc.T.copy() for layer in stack],
        psi=[layer.noise[..., None] * np.eye(layer.noise.shape[1]) for layer in stack],
        lik=report.log_likelihoods[-fit.n_iter :].copy(),
        bic=fit.bic,
        aic=fit.aic,
        clc=fit.clc,
        icl_bic=fit.icl,
        h=fit.n_parameters,
        s=pd.DataFrame(clusters, table.index).rename_axis(columns="layer"),
        seed=seed,
        center=center,
        scale=spread,
        fit=fit,
    )
