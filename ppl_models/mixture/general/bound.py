"""A mixture of any emissions bound to data: what the engines and the diagnostics ask of it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from jaxtyping import Float
from scipy.special import entr

from ppl_models.core.codec import storable
from ppl_models.core.errors import require_known
from ppl_models.core.parameters import Values
from ppl_models.execution.mapping import one_draw
from ppl_models.inference.alignment import Permutations, swapped_starts
from ppl_models.inference.misfits import Reseeded, reseeded
from ppl_models.inference.nested_labels import with_components
from ppl_models.inference.search import starts_from_sample
from ppl_models.inference.target import Target
from ppl_models.mixture.general import identification, queries
from ppl_models.mixture.general.arranged import ArrangedUnits
from ppl_models.mixture.general.checks import UnitChecks
from ppl_models.mixture.general.em import em_step
from ppl_models.mixture.general.rows import first_rows
from ppl_models.mixture.general.specification import COMPONENT_DIMS
from ppl_models.mixture.general.starts import SAMPLE, ComponentStarts
from ppl_models.results import channels
from ppl_models.results.findings import Finding
from ppl_models.tables.labels import codes_of

N_STARTS, N_MOVES = 32, 12
# Above _LARGE distinct rows, the default search runs on a sample of SEARCH_ROWS.
_LARGE, SEARCH_ROWS = 40_000, 16_000


@storable("bound_general_mixture")
@dataclass(eq=False)
class BoundUnits(ArrangedUnits):
    """A `Mixture` with its data. ``partition`` names the one clustering that ``init=`` chose."""

    partition: str | None = None

    em_step = em_step

    @cached_property
    def target(self) -> Target:
        whole = Target.of_parameters(self.program, self.prepared, self.parameters)
        return replace(whole, divided=self.em_data) if self.is_large else whole

    @cached_property
    def _searches_a_subsample(self) -> bool:
        has_many_units = self.rows.n_units > 100 * self.model.n_components
        return self.places.rows.max() > _LARGE and has_many_units and self.model.subject is None

    def starts(self, rng: np.random.Generator, count: int | None) -> Iterable[Values]:
        if count is None and self._searches_a_subsample:
            return starts_from_sample(self.subsample(SEARCH_ROWS), rng)
        count = count or (1 if self.model.n_components == 1 else N_STARTS)
        return map(partial(ComponentStarts(self, rng).start, kind=self.partition), range(count))

    def neighbours(self, values: Values, rng: np.random.Generator) -> list[Values]:
        """Return split-and-merge starts, and swaps of components whose priors differ."""
        if self._searches_a_subsample or self.model.n_components == 1:
            return []
        moves = ComponentStarts(self, rng).rearranged(values, N_MOVES)
        return swapped_starts(self.labels, values, rng) + moves

    def starts_with_effects(self, rng: np.random.Generator) -> list[Values]:
        starts = ComponentStarts(self, rng)
        effects = starts.subject_levels() if self.model.n_components > 1 else {}
        return [starts.start(i) | effects for i in range(N_STARTS // 2 if effects else 0)]

    def rescues(self, values: Values, rng: np.random.Generator) -> list[Values]:
        is_sampled = self.rows.n_rows > SAMPLE and self.model.n_components > 1
        return self.reseeded(values, rng).starts if is_sampled else []

    def reseeded(self, values: Values, rng: np.random.Generator) -> Reseeded:
        return reseeded(ComponentStarts(self, rng), values, rng)

    def group_log_likelihoods(self, draws: Values) -> Float[np.ndarray, "draw subject"]:
        subjects, rows = self.encoding.subjects, self.rows
        column = self.subject_column
        owner, weights = codes_of(column, subjects)[first_rows(rows.unit)], rows.unit_weights
        by_unit = np.vstack([*queries.unit_log_densities(self, draws)])
        by_unit = np.where(weights > 0, by_unit, 0) * weights
        return np.array([np.bincount(owner, each, len(subjects)) for each in by_unit])

    @cached_property
    def labels(self) -> Permutations:
        model = self.model
        order_by = model.observed_columns[0] if model.order_by is None else model.order_by

        def keys(values: Values) -> np.ndarray:
            tables = dict(zip(model.channels, self.rows.tables, strict=True))
            return channels.sort_keys(
                self, COMPONENT_DIMS, order_by, tables, model.predictors, values
            )

        free = Permutations.along(COMPONENT_DIMS, self.layout, self.parameters, model.priors, keys)
        labels = replace(free, pinned=self.encoding.pinned)
        return with_components(labels, model.component_dims, self.layout, model.priors)

    def checks(self, unit: str | None = None) -> UnitChecks:
        checks = UnitChecks(self)
        require_known("unit", unit or checks.unit, [checks.unit])
        return checks

    def overlap(self, values: Values) -> np.ndarray:
        probabilities = queries.probabilities(self, one_draw(values))
        return probabilities.T * self.rows.weights @ probabilities

    def entropy(self, values: Values) -> float:
        each = entr(queries.unit_probabilities(self, one_draw(values))).sum(1)
        return float(self.rows.unit_weights @ each)

    def findings(self) -> list[Finding]:
        model, encoding = self.model, self.encoding
        count = identification.n_unidentified(self) if self.has_rows else encoding.n_unidentified
        return [
            *identification.findings(count, model.n_components),
            *channels.findings(model.channels, encoding.profiles),
        ]
