"""The specifications of the topic models."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar

import numpy as np

from ppl_models.core.codec import storable
from ppl_models.core.errors import DataError, require_count
from ppl_models.topics import programs
from ppl_models.topics.bound import BoundTopics
from ppl_models.topics.data import as_corpus, unpack
from ppl_models.topics.fit import TopicFit
from ppl_models.topics.supervised import SupervisedFit
from ppl_models.workflow.model import Model

_WEAK_PRIORS = {
    "topics": "Dirichlet(beta)",
    "alpha": "Exponential(1) for each topic",
    "beta": "Exponential(1)",
    "coef": "Normal(mu, Sigma) for each response, with Sigma ~ InverseWishart(upsilon, Omega)",
    "sigma": "Gamma(2), in units of the response's sd",
}


def _numbers(name: str, value: Any, shape: tuple[int, ...], *, positive: bool) -> np.ndarray:
    try:
        numbers = np.array(np.broadcast_to(np.asarray(value, float), shape))
    except (TypeError, ValueError):
        numbers = np.array(np.nan)
    if not np.isfinite(numbers).all() or (positive and (numbers <= 0).any()):
        kind = f"a {'positive' if positive else 'finite'} number"
        raise DataError(f"{name} must be {kind}{', or one per topic' * len(shape)}, not {value!r}.")
    return numbers


@dataclass(frozen=True, eq=False, repr=False)
class TopicModel[Result: TopicFit](Model[Result]):
    """What `LDA` and `SupervisedLDA` share."""

    n_topics: int
    alpha: Any = None
    beta: Any = None
    _: KW_ONLY
    priors: Any = "weak"
    fixed: Mapping[str, Any] = field(default_factory=dict)

    program = staticmethod(programs.program)
    enumerated_program = staticmethod(programs.enumerated_program)
    inputs = ("y",)
    dask_methods = ("em",)
    supervised: ClassVar[bool] = False
    max_topics: ClassVar[int] = 2000

    def __post_init__(self) -> None:
        require_count("n_topics", self.n_topics)
        if self.n_topics > self.max_topics:
            raise DataError(
                f"{self.n_topics:,} topics is more than the limit of {self.max_topics:,}."
            )
        self._check_choices(self.parameter_names)
        for name, shape in (("alpha", (self.n_topics,)), ("beta", ())):
            if (given := getattr(self, name)) is None:
                continue
            if name in self.fixed or name not in self.parameter_names:
                raise DataError(f"{name} is already set by fixed= or priors=. Give it once.")
            _numbers(name, given, shape, positive=True)
            self._keep(name)

    def _keep(self, name: str) -> None:
        """Copy an argument as plain numbers, so that the caller cannot change it."""
        if getattr(self, name) is not None:
            object.__setattr__(self, name, np.asarray(getattr(self, name), float).tolist())

    @property
    def parameter_names(self) -> list[str]:
        """There is no beta when the topics have a prior of their own."""
        prior = (
            self.priors.get("topics", "weak") if isinstance(self.priors, Mapping) else self.priors
        )
        smoothed = isinstance(prior, str) and prior == "weak"
        return ["topics", "alpha", *["beta"] * smoothed, *["coef", "sigma"] * self.supervised]

    @property
    def held(self) -> dict[str, Any]:
        """``fixed``, with any given alpha and beta."""
        given = {"alpha": self.alpha, "beta": self.beta}
        return {**self.fixed, **{name: value for name, value in given.items() if value is not None}}

    def weak_priors(self) -> dict[str, str]:
        given = self.held.keys() - self.fixed.keys()
        return {name: _WEAK_PRIORS[name] for name in self.parameter_names if name not in given}

    def require_responses(self) -> None:
        if not self.supervised:
            raise DataError("LDA takes no responses. Use SupervisedLDA to fit y.")

    def bind(self, data: Any, known: Mapping[str, Any] | None = None, y: Any = None) -> BoundTopics:
        return BoundTopics.learn(self, data if y is None else _paired(data, y), known or {})

    def bind_each(self, data: Any, by: Any, **inputs: Any) -> Any:
        raise DataError("Topic models take no by=. Fit each group's corpus[rows] in turn.")

    @property
    def _on_dask(self) -> Any:
        from ppl_models.topics import partitioned

        return partitioned

    def configure(self, problem: Any, method: str, options: dict[str, Any]) -> Any:
        if self.supervised and problem.table is None:
            raise DataError("A supervised model needs responses: fit(counts, y=...).")
        if not problem.n_observations:
            raise DataError("Every document is empty, so there is nothing to fit.")
        return super().configure(problem, method, options)


@storable("lda")
@dataclass(frozen=True, eq=False, repr=False)
class LDA(TopicModel[TopicFit]):
    """Latent Dirichlet allocation.

    Parameters
    ----------
    n_topics : int
    alpha : float or one per topic, optional
        The concentration of each document's proportions. By default one is learnt per topic.
    beta : float, optional
        The concentration of each topic's words. By default it is learnt.
    priors : "weak", "flat" or dict
        A dict maps parameters to NumPyro distributions. A Dirichlet for ``"topics"`` replaces beta,
        and can seed topics with words.
    fixed : dict
        Maps parameters to values that are held fixed, with NaN for the free entries.

    Examples
    --------
    >>> import ppl_models as ppl
    >>> texts = ["cats purr cats nap", "cats nap purr", "stocks fell stocks rose", "stocks rose"]
    >>> fit = ppl.LDA(2).fit(ppl.Corpus.from_texts(texts * 5 + ["cats"]))
    >>> fit.top_words(1)[1].tolist()
    ['cats', 'stocks']
    """

    fit_class = TopicFit


@storable("supervised_lda")
@dataclass(frozen=True, eq=False, repr=False)
class SupervisedLDA(TopicModel[SupervisedFit]):
    """LDA with real responses, each a linear function of a document's topics plus noise.

    Fit it with ``fit(counts, y=...)``, where ``y`` has a row per document, a column per response,
    and NaN where one is missing. The responses' coefficients share a learnt covariance, so that
    related responses inform each other.

    Parameters
    ----------
    n_topics, alpha, beta, priors, fixed
        As for `LDA`. A Normal prior for ``"coef"``, in the responses' units, ends the sharing.
    mu : float or one per topic, optional
        The prior mean of each response's coefficients; by default 0.
    upsilon, Omega : optional
        The inverse-Wishart's degrees of freedom (``n_topics + 2``) and scale matrix. A number
        multiplies the identity; the default is ``n_topics / 2 + 1``.
    standardize : bool
        Whether ``mu`` and ``Omega`` describe standardised responses. Results are always in the
        responses' own units.

    Examples
    --------
    >>> import ppl_models as ppl
    >>> (corpus, y), truth, _ = ppl.datasets.simulate_corpus(n_responses=2)
    >>> fit = ppl.SupervisedLDA(3).fit(corpus, y=y)
    >>> fit.params["sigma"].values.round(1)
    array([0.3, 0.3])
    """

    _: KW_ONLY
    mu: Any = None
    upsilon: float | None = None
    Omega: Any = None
    standardize: bool = True

    fit_class = SupervisedFit
    supervised = True
    max_topics = 300

    def __post_init__(self) -> None:
        super().__post_init__()
        _, upsilon, omega = self.pooling
        if upsilon <= self.n_topics - 1:
            raise DataError(
                f"upsilon must be above n_topics - 1 = {self.n_topics - 1}, not {upsilon}."
            )
        if not np.allclose(omega, omega.T) or np.linalg.eigvalsh(omega)[0] <= 0:
            raise DataError("Omega must be symmetric and positive definite.")
        self._keep("Omega")
        self._keep("mu")

    @property
    def pooling(self) -> tuple[np.ndarray, float, np.ndarray]:
        """mu, upsilon and Omega in full."""
        size = self.n_topics
        given = size + 2 if self.upsilon is None else self.upsilon
        upsilon = float(_numbers("upsilon", given, (), positive=True))
        omega = size / 2 + 1 if self.Omega is None else self.Omega
        if np.shape(omega) not in ((), (size, size)):
            raise DataError(f"Omega must be a number or {size} x {size}, not {np.shape(omega)}.")
        full = _numbers("Omega", omega, (size, size), positive=False)
        return (
            _numbers("mu", 0.0 if self.mu is None else self.mu, (size,), positive=False),
            upsilon,
            full if np.ndim(omega) else full * np.eye(size),
        )

    def prepare(self, data: Any, y: Any = None) -> Any:
        """The one argument of `program` and `enumerated_program`."""
        return super().prepare(_paired(data, y))

    def prior_predictive(self, data: Any, y: Any = None, **options: Any) -> Any:
        """A DataTree of prior draws, data simulated from each, and the observed data."""
        return super().prior_predictive(_paired(data, y), **options)


def _paired(data: Any, y: Any) -> tuple[Any, Any]:
    counts, y = unpack(data, y)
    return as_corpus(counts), y
