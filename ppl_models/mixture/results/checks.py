"""Rows as the units that cross-validation leaves out, and replicates of them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
from jaxtyping import Float

from ppl_models.core.names import distinct_names
from ppl_models.core.parameters import Values
from ppl_models.execution.mapping import each_draw
from ppl_models.mixture.arranged import ArrangedMixture
from ppl_models.mixture.results import queries
from ppl_models.results.checks import Checks, Variable, row_labels


class RowChecks(Checks[ArrangedMixture]):
    """Each row that has a value and some weight, described by its first observed cell."""

    unit = "row"

    def __init__(self, bound: ArrangedMixture) -> None:
        self.bound, self.table = bound, bound.training_data
        seen = self.table.n_missing < len(self.table.values)
        self._kept = np.flatnonzero(seen & (self.table.counts > 0))
        self._first = np.isnan(self.table.values).argmin(0)[self._kept]
        self._names = list(distinct_names(bound.encoding.columns).values())
        self._name = "first_observed" if self._first.any() else self._names[0]

    @cached_property
    def rows(self) -> dict[str, Variable]:
        coords = {"row": row_labels(self.table.index)}
        columns = zip(self._names, self.table.values, strict=True)
        return {name: Variable(coords, column) for name, column in columns}

    @cached_property
    def units(self) -> dict[str, Variable]:
        coords = {"row": row_labels(self.table.index)[self._kept]}
        return {self._name: Variable(coords, self.table.values[self._first, self._kept])}

    def pointwise(self, draws: Values) -> Iterator[Values]:
        counts = self.table.counts[self._kept]
        for chunk in queries.log_densities(self.bound, draws):
            yield {self._name: chunk[:, self._kept] * counts}

    def _replicates(
        self, draws: Values, seeds: np.ndarray
    ) -> Iterator[Float[np.ndarray, "column row"]]:
        missing = np.isnan(self.table.values)
        for values, seed in zip(each_draw(draws), seeds, strict=True):
            rng = np.random.default_rng(seed)
            rows, _ = queries.simulate(values, self.bound.model.structure, len(self.table), rng)
            yield np.where(missing, np.nan, rows.T)

    def replicate_rows(self, draws: Values, seeds: np.ndarray) -> Values:
        return dict(zip(self._names, np.stack([*self._replicates(draws, seeds)], 1), strict=True))

    def replicate_units(self, draws: Values, seeds: np.ndarray) -> Values:
        cells = [rows[self._first, self._kept] for rows in self._replicates(draws, seeds)]
        return {self._name: np.stack(cells)}

    def without(self, units: np.ndarray) -> ArrangedMixture:
        weights = self.table.counts.copy()
        weights[self._kept[units]] = 0
        return self.bound.with_table(replace(self.table, weights=weights))
