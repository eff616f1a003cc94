"""What cross-validation and predictive checks need from a model bound to data."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
import pandas as pd

from ppl_models.core.parameters import Values

if TYPE_CHECKING:
    from ppl_models.results.bound import Subject


class Variable(NamedTuple):
    """An observed array, with the labels along each of its axes in order."""

    coords: Mapping[str, np.ndarray]
    values: np.ndarray


class Checks(Protocol):
    """The data at two grains: as given, and as the units that cross-validation leaves out.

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
        """The names and shapes of `pointwise`'s arrays: those of `units`, for the
        library's models.
        """

    def pointwise(self, draws: Values) -> Iterator[Values]:
        """log p(unit | other units, parameters), for successive runs of the draws."""

    def replicate_rows(self, draws: Values, seeds: np.ndarray) -> Values: ...

    def replicate_units(self, draws: Values, seeds: np.ndarray) -> Values:
        """Draws of `units`, each unit from its distribution given the others."""

    def without(self, units: np.ndarray) -> "Subject | None":
        """The problem with these units held out, or None where that is not possible."""


def row_labels(index: pd.Index) -> np.ndarray:
    """An index as coordinates; positions where it could not serve as one."""
    usable = (
        index.nlevels == 1
        and index.is_unique
        and index.inferred_type in ("integer", "string", "floating", "categorical")
    )
    return (
        np.array(index.tolist())
        if usable and not isinstance(index, pd.RangeIndex)
        else np.asarray(index)
        if usable
        else np.arange(len(index))
    )
