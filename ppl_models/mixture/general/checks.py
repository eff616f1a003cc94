"""The units that cross-validation leaves out, rows or groups, and replicates of them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
from jaxtyping import Float

from ppl_models.core.names import distinct_names
from ppl_models.core.parameters import Values
from ppl_models.mixture.general import queries
from ppl_models.mixture.general.arranged import ArrangedUnits
from ppl_models.results.channels import as_checked
from ppl_models.results.checks import Checks, Variable, row_labels


class UnitChecks(Checks[ArrangedUnits]):
    """Each unit that has a value and some weight, described by its first observed cell."""

    def __init__(self, bound: ArrangedUnits) -> None:
        self.bound, rows = bound, bound.rows
        self._y = rows.y
        counted = np.flatnonzero(~np.isnan(self._y).all(0) & (rows.weights > 0))
        self._kept, first = np.unique(rows.unit[counted], return_index=True)
        self._row = counted[first]
        self._column = np.isnan(self._y).argmin(0)[self._row]
        self._names = list(distinct_names(bound.model.observed_columns).values())
        self._name = "first_observed" if self._column.any() else self._names[0]
        pairs = zip(bound.model.channels, bound.encoding.profiles, strict=True)
        self._kinds = [(c.family, profile) for c, profile in pairs for _ in c.columns]

    @property
    def unit(self) -> str:
        return "row" if self.bound.model.group is None else "group"

    def _as_reported(self, column: int, y: np.ndarray) -> np.ndarray:
        family, profile = self._kinds[column]
        return as_checked(family, profile, y, is_complete=not np.isnan(self._y[column]).any())

    def _described(self, y: Float[np.ndarray, "*draw column row"]) -> np.ndarray:
        cells = y[..., self._column, self._row]
        return cells if self._column.any() else self._as_reported(0, cells)

    @cached_property
    def rows(self) -> dict[str, Variable]:
        coords = {"row": row_labels(self.bound.training_data.index)}
        return {
            name: Variable(coords, self._as_reported(i, self._y[i]))
            for i, name in enumerate(self._names)
        }

    @cached_property
    def units(self) -> dict[str, Variable]:
        coords = {self.unit: row_labels(self.bound.unit_index)[self._kept]}
        return {self._name: Variable(coords, self._described(self._y))}

    def pointwise(self, draws: Values) -> Iterator[Values]:
        weights = self.bound.rows.unit_weights[self._kept]
        for chunk in queries.unit_log_densities(self.bound, draws):
            yield {self._name: chunk[:, self._kept] * weights}

    def _replicates(self, draws: Values, seeds: np.ndarray) -> Float[np.ndarray, "draw column row"]:
        return np.where(np.isnan(self._y), np.nan, queries.simulate(self.bound, draws, seeds)[1].mT)

    def replicate_rows(self, draws: Values, seeds: np.ndarray) -> Values:
        y = self._replicates(draws, seeds)
        return {name: self._as_reported(i, y[:, i]) for i, name in enumerate(self._names)}

    def replicate_units(self, draws: Values, seeds: np.ndarray) -> Values:
        return {self._name: self._described(self._replicates(draws, seeds))}

    def without(self, units: np.ndarray) -> ArrangedUnits:
        rows = self.bound.rows
        weights = np.where(np.isin(rows.unit, self._kept[units]), 0, rows.weights)
        return self.bound.with_source(replace(self.bound.training_data, weights=weights))
