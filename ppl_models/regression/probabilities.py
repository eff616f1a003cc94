"""The probabilities of a choice among labels: constant, or a multinomial logit in covariates."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from ppl_models.core.arrays import safe_log
from ppl_models.core.errors import DataError, require_room
from ppl_models.core.parameters import Choices, Layout, Parameter, Simplex, Values
from ppl_models.regression import logit
from ppl_models.regression.coefficients import Coefficients
from ppl_models.regression.formulas import Design
from ppl_models.regression.predictor import DesignRows, Dims, Predictor
from ppl_models.regression.terms import NO_RANDOM_TERMS, RandomTerms

MAX_CURVATURE_ENTRIES = 100_000_000

type Parameters = Mapping[str, Parameter]


@dataclass(frozen=True)
class LabelProbabilities(ABC):
    """Probabilities along the last of ``dims``. For transitions, the first is the origin."""

    name: str
    dims: tuple[str, ...]

    @property
    def predictor(self) -> Predictor | None:
        """The linear predictor, if the probabilities have a formula."""
        return None

    @abstractmethod
    def parameter_dims(self) -> Dims:
        """The axes of each parameter."""

    @abstractmethod
    def weak_priors(self) -> dict[str, str]:
        """Each parameter's default prior, in words."""

    @abstractmethod
    def parameters(self, choices: Choices, designs: Mapping[str, Design]) -> dict[str, Parameter]:
        """The parameters, with a user's priors and fixed entries."""

    @abstractmethod
    def possible(self, parameters: Parameters) -> Bool[np.ndarray, "*dims"]:
        """Which choices are not ruled out."""

    @abstractmethod
    def start(self, probabilities: np.ndarray, designs: Mapping[str, Design]) -> Values:
        """Values that give these probabilities at every row."""

    @abstractmethod
    def log_probabilities(
        self, values: Values, parameters: Parameters, rows: DesignRows | None
    ) -> Float[Array, "#row *dims"]:
        """At each of the ``rows``, or once for all if there are no covariates."""


@dataclass(frozen=True)
class ConstantProbabilities(LabelProbabilities):
    """The probabilities are themselves the parameter."""

    def parameter_dims(self) -> Dims:
        return {self.name: self.dims}

    def weak_priors(self) -> dict[str, str]:
        return {self.name: "Dirichlet, worth one observation per row"}

    def parameters(self, choices: Choices, designs: Mapping[str, Design]) -> dict[str, Parameter]:
        name = self.name
        return {name: Simplex.build(name, choices.prior(name), choices.fixed_entries(name))}

    def possible(self, parameters: Parameters) -> Bool[np.ndarray, "*dims"]:
        return ~(parameters[self.name].fixed < 1e-30)

    def start(self, probabilities: np.ndarray, designs: Mapping[str, Design]) -> Values:
        return {self.name: probabilities}

    def log_probabilities(
        self, values: Values, parameters: Parameters, rows: DesignRows | None
    ) -> Float[Array, "1 *dims"]:
        return safe_log(values[self.name])[None]

    def mode(self, parameters: Parameters, counts: Float[Array, "*dims"]) -> Values:
        """The M-step, given the expected number of times that each choice was made."""
        simplex = parameters[self.name]
        assert isinstance(simplex, Simplex)
        return {self.name: simplex.mode(counts)}


@dataclass(frozen=True)
class Logit(LabelProbabilities):
    """The probabilities are the softmax of a linear predictor.

    With ``has_reference``, a transition's reference outcome is to stay put. Otherwise coefficients
    sum to zero over the labels. Either way, permuting the labels changes no prior.
    """

    random: RandomTerms = NO_RANDOM_TERMS
    has_reference: bool = True

    @property
    def predictor(self) -> Predictor:
        n_origins = len(self.dims) - 1
        is_relative = not (n_origins and self.has_reference)
        return Predictor(self.name, self.dims, n_origins, self.random, is_relative)

    def parameter_dims(self) -> Dims:
        return self.predictor.parameter_dims()

    def weak_priors(self) -> dict[str, str]:
        return self.predictor.weak_priors()

    def _allowed(self, choices: Choices) -> Bool[np.ndarray, "*dims"]:
        """Which choices no zero rules out, in ``fixed`` under the probabilities' own name."""
        layout = Layout({self.name: self.dims}, choices.layout.coords)
        fixed = layout.array(self.name, choices.fixed.get(self.name, np.nan))
        allowed = fixed != 0
        forced = (fixed == 1) & (allowed.sum(-1, keepdims=True) == 1)
        if not (np.isnan(fixed) | ~allowed | forced).all() or not allowed.any(-1).all():
            raise DataError(
                f"With a formula, fixed[{self.name!r}] can only rule things out: use zeros, and "
                "NaN for the rest, at least one per row. To fix effects, use "
                f"{self.predictor.coef!r}."
            )
        return allowed

    def parameters(self, choices: Choices, designs: Mapping[str, Design]) -> dict[str, Parameter]:
        name, design, allowed = self.predictor.coef, designs[self.name], self._allowed(choices)
        reference, varies, n_labels = None, allowed, allowed.shape[-1]
        if allowed.ndim == 2:
            size = n_labels**3 * len(design.terms) ** 2
            require_room("States^3 x terms^2", size, MAX_CURVATURE_ENTRIES, "Use fewer of either.")
        if allowed.ndim == 2 and self.has_reference:
            chosen = np.where(allowed.diagonal(), np.arange(n_labels), allowed.argmax(1))
            reference = np.eye(n_labels, dtype=bool)[chosen]
            varies = allowed & ~reference
        prior, fixed = choices.prior(name), choices.fixed_entries(name)
        built = Coefficients.build(name, prior, fixed, design, allowed=allowed, reference=reference)
        smooths = self.predictor.smooth_parameters(choices, design, built, 1.0)
        effects = self.predictor.effect_parameters(choices, design, 1.0, varies)
        return {name: built} | smooths | effects

    def possible(self, parameters: Parameters) -> Bool[np.ndarray, "*dims"]:
        coefficients = self.predictor.parameter(parameters)
        assert isinstance(coefficients, Coefficients)
        return coefficients.allowed

    def start(self, probabilities: np.ndarray, designs: Mapping[str, Design]) -> Values:
        predictor = self.predictor
        return {predictor.coef: predictor.constant(designs[self.name], np.log(probabilities))}

    def _inputs(
        self, values: Values, parameters: Parameters, rows: DesignRows
    ) -> logit.LogitInputs:
        offsets = None
        if self.predictor.has_effects:
            offsets = logit.rows_last(self.predictor.offsets(values, parameters, rows))
        terms = logit.rows_last(jnp.asarray(rows.terms))
        return logit.LogitInputs(terms, self.possible(parameters), offsets)

    def log_probabilities(
        self, values: Values, parameters: Parameters, rows: DesignRows | None
    ) -> Float[Array, "row *dims"]:
        assert rows is not None
        coefficients = self.predictor.standardised(values, parameters)
        inputs = self._inputs(values, parameters, rows)
        return logit.rows_first(inputs.log_probabilities(coefficients))

    def expected_log_likelihood(
        self, values: Values, parameters: Parameters, rows: DesignRows, counts: logit.ByRow
    ) -> Array:
        """The M-step's objective, given the expected number of each choice at each row."""
        coefficients = self.predictor.standardised(values, parameters)
        inputs = self._inputs(values, parameters, rows)
        return logit.expected_log_likelihood(coefficients, inputs, counts)
