"""What cross-validation and predictive checks need from a model bound to data."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, Protocol

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from ppl_models.core.parameters import Values
from ppl_models.execution.mapping import count_draws
from ppl_models.inference.protocol import Problem

# The unit of a series in which each row is scored given the earlier rows only.
STEP_AHEAD = "step_ahead"


class Variable(NamedTuple):
    """An observed array, with the labels along each of its axes in order."""

    coords: Mapping[str, np.ndarray]
    values: np.ndarray


class Checks[HeldOut: Problem](Protocol):
    """The data in two forms: as given, and as the units that cross-validation leaves out.

    ``draws`` have one leading axis, and ``seeds`` one integer per draw, so that a replicate does
    not depend on which others are asked for.
    """

    @property
    def unit(self) -> str:
        """What one unit is called."""

    @property
    def rows(self) -> dict[str, Variable]:
        """The observations as given."""

    @property
    def units(self) -> dict[str, Variable]:
        """One number that describes each unit, since ArviZ's LOO-PIT needs one."""

    @property
    def scored(self) -> dict[str, Variable]:
        """The names and shapes of `pointwise`'s arrays, which by default are those of `units`."""
        return self.units

    @property
    def counted(self) -> Bool[np.ndarray, " unit"]:
        """Which entries of `scored`, laid end to end, are units. The others are padding."""
        return np.ones(sum(variable.values.size for variable in self.scored.values()), bool)

    def pointwise(self, draws: Values) -> Iterator[Values]:
        """log p(unit | other units, parameters), for successive chunks of the draws.

        For `STEP_AHEAD` the other units are the earlier ones, here and in `replicate_units`.
        """

    def replicate_rows(self, draws: Values, seeds: np.ndarray) -> Values:
        """A simulated copy of `rows` for each draw."""

    def replicate_units(self, draws: Values, seeds: np.ndarray) -> Values:
        """Draws of `units`, each unit from its distribution given the others."""

    def without(self, units: np.ndarray) -> HeldOut | None:
        """The problem with these units held out, or None where that is not possible."""

    def refit_log_weights(
        self, units: np.ndarray, held_out: HeldOut, draws: Values
    ) -> Float[np.ndarray, " draw"]:
        """The log importance weights of draws from ``held_out``, which is `without` these units.

        They make up any difference between its likelihood and the whole data's likelihood divided
        by the units' `pointwise` terms.
        """
        return np.zeros(count_draws(draws))


def common_unit(units: Iterable[str]) -> str:
    """The unit by which to compare fits that have these default units.

    It is the first, unless some fit can only be scored one step ahead. Then all must be.
    """
    units = list(units)
    return STEP_AHEAD if STEP_AHEAD in units else units[0]


def row_labels(index: pd.Index) -> np.ndarray:
    """Return an index as xarray coordinates, or the positions if it cannot serve as such."""
    usable = (
        index.nlevels == 1
        and index.is_unique
        and index.inferred_type in ("integer", "string", "floating", "categorical")
    )
    if not usable:
        return np.arange(len(index))
    return np.asarray(index) if isinstance(index, pd.RangeIndex) else np.array(index.tolist())
