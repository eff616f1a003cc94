"""Coefficients of an ordinary linear predictor, one set per state."""

from dataclasses import dataclass

import jax
import numpy as np
from jaxtyping import Float

from ppl_models.core.arrays import Numbers, namespace
from ppl_models.core.parameters import priors
from ppl_models.regression.coefficients import WEAK_SCALE, RegressionCoefficients, intercept_shift
from ppl_models.regression.formulas import INTERCEPT, Design


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Slopes(RegressionCoefficients):
    """Coefficients ``[state, term]`` or ``[state, term, column]``, per unit of the user's columns.

    The coordinates are the standardised coefficients, less ``origin``, in multiples of ``unit``.
    """

    origin: Float[np.ndarray, "term column"]
    unit: Float[np.ndarray, " column"]

    @classmethod
    def build(
        cls,
        name: str,
        prior: priors.Prior,
        fixed: np.ndarray,
        design: Design,
        typical: Numbers,
        unit: Numbers,
    ) -> "Slopes":
        """Build the parameter, for predictions near ``typical`` that vary by about ``unit``."""
        movable = np.isnan(fixed).reshape(len(fixed), -1)
        origin, unit = np.outer(np.equal(design.terms, INTERCEPT), typical), np.atleast_1d(unit)
        if INTERCEPT not in design.terms:
            unit = np.hypot(unit, typical)
        common = cls._common_fields(name, prior, fixed, movable, design)
        return cls(**common, origin=origin, unit=unit * 1.0)

    def _with_columns(self, value: Numbers) -> Numbers:
        """``value`` as ``[..., term, column]``, also where there is no axis of columns."""
        return value[..., None] if len(self.shape) == 2 else value

    def _as_reported(self, value: Numbers) -> Numbers:
        """The inverse of `_with_columns`."""
        return value[..., 0] if len(self.shape) == 2 else value

    def standardised(self, value: Numbers) -> Numbers:
        return self._as_reported(super().standardised(self._with_columns(value)))

    def reported(self, standardised: Numbers) -> Numbers:
        """The inverse of `standardised`, with the fixed entries put back."""
        xp, fixed = namespace(standardised, self.fixed), self._with_columns(self.fixed)
        value = xp.where(xp.isnan(fixed), self._with_columns(standardised) / self.scale, fixed)
        return self._as_reported(
            xp.where(xp.isnan(fixed), value - intercept_shift(self.center, value), fixed)
        )

    def least_squares(
        self,
        design: Float[np.ndarray, "row term"],
        y: Float[np.ndarray, "row column"],
        weights: Float[np.ndarray, "row label"],
    ) -> np.ndarray:
        """Each label's weighted least-squares fit to the complete rows, with a little ridge."""
        present = ~np.isnan(y).any(1)
        design, y, weights = design[present], y[present] - self.origin[0], weights[present]
        gram = np.einsum("rk,rp,rq->kpq", weights, design, design) + 1e-2 * np.eye(design.shape[1])
        solved = np.linalg.solve(gram, np.einsum("rk,rp,rc->kpc", weights, design, y))
        return self.reported((self.origin + solved).reshape(self.shape))

    def from_grid(self, grid: Numbers) -> Numbers:
        return self.reported(
            self._as_reported(self.origin + self.unit * self._with_columns(self._as_value(grid)))
        )

    def to_grid(self, value: Numbers) -> Numbers:
        coordinates = (self._with_columns(self.standardised(value)) - self.origin) / self.unit
        return self._as_grid(self._as_reported(coordinates)) * self.movable

    def _weak_normal(self) -> str:
        return priors.describe("Normal", scale=WEAK_SCALE * self.unit)

    def at_boundary(self, value: np.ndarray) -> np.ndarray:
        return self.varies & (np.abs(self._as_value(self.to_grid(value))) > 15) & self.is_flat
