"""A linear predictor: its terms, its parameters, and its value at rows of covariates."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from ppl_models.core.parameters import Choices, Elementwise, Parameter, Values, priors
from ppl_models.core.parameters.base import Numbers
from ppl_models.regression.coefficients import RegressionCoefficients
from ppl_models.regression.formulas import INTERCEPT, Design

type Dims = dict[str, tuple[str, ...]]
type Coords = dict[str, tuple[Hashable, ...]]


class DesignRows(NamedTuple):
    """Rows of a standardised design matrix, and with random intercepts each row's subject.

    The code after the last subject's stands for a typical subject, whose intercepts are zero.
    """

    terms: Float[Numbers, "row term"]
    subject: Int[Numbers, " row"] | None = None

    def take(self, chosen: Numbers) -> "DesignRows":
        return jax.tree.map(lambda part: part[chosen], self)


@dataclass(frozen=True)
class Predictor:
    """``terms @ coef``, and if it ``has_effects`` a random intercept ``sd * z`` for each subject.

    It predicts an array with the axes ``dims``, and its coefficients have a further axis for the
    terms at ``term_axis``. All its parameters' names begin with ``stem``.
    """

    stem: str
    dims: tuple[str, ...]
    term_axis: int
    has_effects: bool

    @property
    def coef(self) -> str:
        return f"{self.stem}_coef"

    @property
    def sd(self) -> str:
        return f"{self.stem}_sd"

    @property
    def z(self) -> str:
        return f"{self.stem}_z"

    @property
    def term_dim(self) -> str:
        return f"{self.stem}_term"

    def parameter_dims(self) -> Dims:
        own, axis = self.dims, self.term_axis
        effects = {self.sd: own, self.z: ("subject", *own)} if self.has_effects else {}
        return {self.coef: (*own[:axis], self.term_dim, *own[axis:])} | effects

    def coords(self, design: Design, subjects: tuple[Hashable, ...]) -> Coords:
        return {self.term_dim: design.terms} | ({"subject": subjects} if self.has_effects else {})

    def weak_priors(self) -> dict[str, str]:
        """Each parameter's default prior, in words."""
        words = {
            self.coef: "Normal(0, 2.5) per sd of each covariate",
            self.sd: "Gamma(2), with mean 1 or the sd of the data",
            self.z: "Normal(0, 1)",
        }
        return {name: words[name] for name in self.parameter_dims()}

    def effect_parameters(
        self, choices: Choices, unit: float, varies: Bool[np.ndarray, "..."] | np.bool_
    ) -> dict[str, Parameter]:
        """The parameters of any random intercepts, for the entries that ``varies`` marks.

        ``unit`` is the size of the predictor's values. ``z`` is standard normal under every prior.
        """
        if not self.has_effects:
            return {}
        sd = Elementwise.build(
            self.sd,
            choices.prior(self.sd),
            np.where(varies, choices.fixed_entries(self.sd), 0),
            priors.ShiftedGamma(np.float64(0), np.float64(unit / 2)),
            spread=unit / 2,
            domain=(-1e-300, np.inf),
            floor=0,
        )
        fixed = np.full(choices.layout.shape(self.z), np.where(sd.fixed == 0, 0, np.nan))
        standard = priors.normal(np.float64(0), np.float64(1))
        return {self.sd: sd, self.z: Elementwise.build(self.sd, "weak", fixed, standard)}

    def constant(self, design: Design, value: Float[np.ndarray, "*dims"]) -> np.ndarray:
        """The coefficients that predict ``value`` for every row, with the intercept alone."""
        return np.moveaxis(value[..., None] * np.equal(design.terms, INTERCEPT), -1, self.term_axis)

    def parameter(self, parameters: Mapping[str, Parameter]) -> RegressionCoefficients:
        coefficients = parameters[self.coef]
        assert isinstance(coefficients, RegressionCoefficients)
        return coefficients

    def standardised(self, values: Values, parameters: Mapping[str, Parameter]) -> Array:
        """The coefficients of the standardised design matrix."""
        return self.parameter(parameters).standardised(values[self.coef])

    def intercepts(self, values: Values, rows: DesignRows) -> Float[Array, "row *dims"]:
        """Each row's random intercept."""
        intercepts = values[self.sd] * values[self.z]
        return jnp.concatenate([intercepts, jnp.zeros_like(intercepts[:1])])[rows.subject]

    def predict(
        self, values: Values, parameters: Mapping[str, Parameter], rows: DesignRows
    ) -> Float[Array, "row *dims"]:
        coefficients = self.standardised(values, parameters)
        predicted = jnp.tensordot(rows.terms, coefficients, (1, self.term_axis))
        return predicted + self.intercepts(values, rows) if self.has_effects else predicted
