"""The arguments of the topic models, checked, and what follows from them without any data."""

from collections.abc import Mapping, ValuesView
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from ppl_models.core.errors import DataError, require_count, require_known
from ppl_models.core.frozen import Fields
from ppl_models.inference.ordering import OrderBy, require_order
from ppl_models.regression.predictor import Predictor
from ppl_models.results.fit import Fit
from ppl_models.topics.corpus.responses import FamilyChoice
from ppl_models.topics.prevalence import COEF, predictor_of
from ppl_models.topics.responses import AUXILIARY, RESPONSE_FAMILIES
from ppl_models.workflow.model import Model

_WEAK_PRIORS = {
    "topics": "Dirichlet(beta)",
    "alpha": "Exponential(1) for each topic",
    "beta": "Exponential(1)",
    "coef": "Normal(mu, Sigma) for each response, with Sigma ~ InverseWishart(upsilon, Omega)",
    "sigma": "Gamma(2), in units of the response's sd",
    "level_width": "Gamma(2), with mean 2",
}


def _numbers(name: str, value: object, shape: tuple[int, ...], *, positive: bool) -> np.ndarray:
    try:
        numbers = np.array(np.broadcast_to(np.asarray(value, float), shape))
    except (TypeError, ValueError):
        numbers = np.array(np.nan)
    if not np.isfinite(numbers).all() or (positive and (numbers <= 0).any()):
        kind = f"a {'positive' if positive else 'finite'} number"
        raise DataError(f"{name} must be {kind}{', or one per topic' * len(shape)}, not {value!r}.")
    return numbers


@dataclass(frozen=True, eq=False, repr=False)
class TopicSpecification[Result: Fit[Any]](Model[Result]):
    """The arguments that `LDA` and `SupervisedLDA` share."""

    n_topics: int
    alpha: ArrayLike | None = None
    beta: float | None = None
    _: KW_ONLY
    prevalence: str | None = None
    order_by: OrderBy = None
    priors: Any = "weak"
    fixed: Mapping[str, Any] = field(default_factory=dict)

    label_dims = ("topic",)
    supervised: ClassVar[bool] = False
    max_topics: ClassVar[int] = 2000

    @classmethod
    def _converted(cls, given: Fields) -> Fields:
        kept = super()._converted(given)
        for name in ("alpha", "beta", "mu", "Omega"):
            # What is not a number stays as it is, to be refused by name.
            with suppress(TypeError, ValueError):
                if given.get(name) is not None:
                    kept[name] = np.asarray(given[name], float).tolist()
        if isinstance(family := given.get("family"), Mapping | list):
            kept["family"] = dict(family) if isinstance(family, Mapping) else tuple(family)
        return kept

    def __post_init__(self) -> None:
        require_count("n_topics", self.n_topics)
        if self.n_topics > self.max_topics:
            raise DataError(
                f"{self.n_topics:,} topics is more than the limit of {self.max_topics:,}."
            )
        if self.prevalence is not None and self.alpha is not None:
            raise DataError(
                "With prevalence=, each document's alpha follows from its covariates, so leave "
                f"alpha out. To hold coefficients, give fixed={{{COEF!r}: ...}}."
            )
        self._check_choices(self.parameter_names)
        prior_name = COEF if self.predictor else "alpha"
        require_order(self.order_by, ["topics", prior_name, *["coef"] * self.supervised])
        for name, given, shape in (
            ("alpha", self.alpha, (self.n_topics,)),
            ("beta", self.beta, ()),
        ):
            if given is None:
                continue
            if name in self.fixed or name not in self.parameter_names:
                raise DataError(f"{name} is already set by fixed= or priors=. Give it once.")
            _numbers(name, given, shape, positive=True)

    @property
    def predictor(self) -> Predictor | None:
        """The linear predictor of log alpha, if it has a formula."""
        return None if self.prevalence is None else predictor_of(self.prevalence)

    @property
    def prevalence_names(self) -> list[str]:
        return list(self.predictor.parameter_dims()) if self.predictor else []

    @property
    def response_names(self) -> list[str]:
        """The parameters that the responses may have."""
        return []

    @property
    def parameter_names(self) -> list[str]:
        """The model's parameters. There is no beta when the topics have a prior of their own."""
        prior = (
            self.priors.get("topics", "weak") if isinstance(self.priors, Mapping) else self.priors
        )
        alpha = self.prevalence_names or ["alpha"]
        smoothed = isinstance(prior, str) and prior == "weak"
        return ["topics", *alpha, *["beta"] * smoothed, *self.response_names]

    @property
    def all_fixed(self) -> dict[str, Any]:
        """``fixed``, with any given alpha and beta."""
        given = {"alpha": self.alpha, "beta": self.beta}
        return {**self.fixed, **{name: value for name, value in given.items() if value is not None}}

    def weak_priors(self) -> dict[str, str]:
        given = self.all_fixed.keys() - self.fixed.keys()
        words = _WEAK_PRIORS | (self.predictor.weak_priors() if self.predictor else {})
        return {name: words[name] for name in self.parameter_names if name not in given}

    def require_responses(self) -> None:
        if not self.supervised:
            raise DataError("LDA takes no responses. Use SupervisedLDA to fit y.")


@dataclass(frozen=True, eq=False, repr=False)
class SupervisedSpecification[Result: Fit[Any]](TopicSpecification[Result]):
    """The further arguments of `SupervisedLDA`, which give its responses' families and prior."""

    _: KW_ONLY
    family: FamilyChoice = None
    mu: ArrayLike | None = None
    upsilon: float | None = None
    Omega: ArrayLike | None = None
    standardize: bool = True

    supervised = True
    max_topics = 300

    def __post_init__(self) -> None:
        for family in self._families:
            require_known("family", family, RESPONSE_FAMILIES)
        super().__post_init__()
        _, upsilon, omega = self.pooling
        if upsilon <= self.n_topics - 1:
            raise DataError(
                f"upsilon must be above n_topics - 1 = {self.n_topics - 1}, not {upsilon}."
            )
        if not np.allclose(omega, omega.T) or np.linalg.eigvalsh(omega)[0] <= 0:
            raise DataError("Omega must be symmetric and positive definite.")

    @property
    def _families(self) -> list[Any]:
        """The families that the user has named."""
        given = self.family.values() if isinstance(self.family, Mapping) else self.family
        every = given if isinstance(given, tuple | ValuesView) else [given]
        return [family for family in every if family is not None]

    @property
    def response_names(self) -> list[str]:
        families = [self.family] if isinstance(self.family, str) else RESPONSE_FAMILIES
        return ["coef", *(name for family, name in AUXILIARY.items() if family in families)]

    def weak_priors(self) -> dict[str, str]:
        words = super().weak_priors()
        if "ordered_logistic" not in self._families:
            words.pop("level_width", None)
        return words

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
