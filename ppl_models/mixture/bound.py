"""A mixture bound to data: what the engines and the diagnostics ask of it."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import entr, softmax

from ppl_models.core.codec import arguments, storable
from ppl_models.core.errors import require_known
from ppl_models.core.parameters import Choices, Parameter, Values
from ppl_models.execution.mapping import one_draw
from ppl_models.execution.workers import in_parallel
from ppl_models.inference.alignment import swapped_starts
from ppl_models.inference.misfits import Reseeded, Rows, reseeded
from ppl_models.inference.search import starts_from_sample
from ppl_models.mixture import programs
from ppl_models.mixture.arranged import ArrangedMixture
from ppl_models.mixture.data import MixtureTable, representative
from ppl_models.mixture.deep.labels import DeepLabels, describe_layer, is_rotatable
from ppl_models.mixture.em import em_step, stochastic_em
from ppl_models.mixture.labels import CLUSTER_DIMS, Components, plain_moments, sort_keys
from ppl_models.mixture.results import queries
from ppl_models.mixture.results.checks import RowChecks
from ppl_models.mixture.starts import StartMaker

N_STARTS = 24
# The number of rows from which starts are made.
_START_ROWS = 2000
# Above _LARGE rows, the default search runs on a sample of SEARCH_ROWS.
_LARGE, SEARCH_ROWS = 50_000, 20_000
# The most residuals that are worth computing without a compiled program.
_HOST_ENTRIES = 2**21


@storable("bound_mixture")
@dataclass(eq=False)
class BoundMixture(ArrangedMixture):
    """A mixture with its data.

    ``partition`` names the one clustering that ``init=`` chose for the starts, and ``stochastic``
    counts the iterations of stochastic EM that each start begins with.
    """

    partition: str | None = None
    stochastic: int = 0

    label_noun = "component"
    program = staticmethod(programs.program)
    em_step = em_step

    def starts(self, rng: np.random.Generator, count: int | None) -> Iterable[Values]:
        if count is None and self._searches_a_subsample:
            return starts_from_sample(self.subsample(SEARCH_ROWS), rng)
        maker = self._start_maker(rng)
        count = count or (1 if self.n_paths == 1 and not self._deep else N_STARTS)
        starts = (maker.start(i, self.partition) for i in range(count))
        return self._after_stochastic_em(list(starts), rng) if self.stochastic else starts

    def neighbours(self, values: Values, rng: np.random.Generator) -> list[Values]:
        """Return split-and-merge starts, and swaps of components whose priors differ."""
        if self._searches_a_subsample:
            return []
        return swapped_starts(self.labels, values, rng) + self._start_maker(rng).neighbours(values)

    def rescues(self, values: Values, rng: np.random.Generator) -> list[Values]:
        is_sampled = len(self.training_data) > _START_ROWS and self.model.sizes[0] > 1
        return self.reseeded(values, rng).starts if is_sampled else []

    def reseeded(self, values: Values, rng: np.random.Generator) -> Reseeded:
        return reseeded(_Misfits(self, rng), values, rng)

    def read_values(self, given: object, rng: np.random.Generator) -> Values:
        values = super().read_values(given, rng)
        return self._after_stochastic_em([values], rng)[0] if self.stochastic else values

    @property
    def _searches_a_subsample(self) -> bool:
        return len(self.training_data) > _LARGE + 10 * self.n_paths

    @cached_property
    def start_rows(self) -> MixtureTable:
        most = max(_START_ROWS, 10 * self.n_paths)
        return representative(self.training_data, self.encoding, most)

    def _start_maker(self, rng: np.random.Generator) -> StartMaker:
        return StartMaker(self.model, self.parameters, self.encoding, self.start_rows, rng)

    def _after_stochastic_em(self, starts: list[Values], rng: np.random.Generator) -> list[Values]:
        data = self.target.data
        return in_parallel(
            lambda job: stochastic_em(job[0], data, self.stochastic, job[1]),
            zip(starts, rng.spawn(len(starts)), strict=True),
        )

    @cached_property
    def labels(self) -> Components:
        if not self._deep:
            moments = functools.partial(plain_moments, self.encoding, self.model.structure)
            return self._components("component", self._cluster_keys(moments))
        numbers = range(1, len(self.model.sizes) + 1)
        layers = tuple(map(self._layer_components, numbers))
        choices = Choices(self.model.priors, {}, self.layout)
        rotatable = tuple(is_rotatable(i, len(layers), self.parameters, choices) for i in numbers)
        return DeepLabels(
            **arguments(layers[0]), layers=layers, rotatable=rotatable, column_sd=self.encoding.sd
        )

    def _cluster_keys(
        self, moments: Callable[[Values], np.ndarray]
    ) -> Callable[[Values], np.ndarray]:
        order_by = self.model.order_by
        return functools.partial(sort_keys, order_by, self.encoding, self.layout, moments)

    def _components(self, dim: str, keys: Callable[[Values], np.ndarray]) -> Components:
        """Return the permutations along ``dim``, which keep the known labels in their places."""
        free = Components.along((dim,), self.layout, self.parameters, self.model.priors, keys)
        known = None if self.source is None else self.source.labels
        if known is None or dim not in CLUSTER_DIMS:
            return free
        return replace(free, pinned=tuple(np.unique(known[known >= 0]).tolist()))

    def _layer_components(self, number: int) -> Components:
        center, sd = self.encoding.center, self.encoding.sd
        if number > 1:
            n_factors = self.model.factor_counts[number - 2]
            center, sd = np.zeros(n_factors), np.ones(n_factors)
        describe = functools.partial(describe_layer, number=number, center=center, sd=sd)

        def moments(values: Values) -> np.ndarray:
            return np.array(np.split(describe(one_draw(values))[0][:, : 2 * len(sd)], 2, 1))

        keys = self._cluster_keys(moments) if number == 1 else lambda values: moments(values)[0].T
        return replace(self._components(f"component_{number}", keys), describe=describe)

    def checks(self, unit: str | None = None) -> RowChecks:
        require_known("unit", unit or "row", ["row"])
        return RowChecks(self)

    def overlap(self, values: Values) -> np.ndarray:
        probabilities = queries.probabilities(self, one_draw(values), 1)
        return probabilities.T * self.training_data.counts @ probabilities

    def entropy(self, values: Values) -> float:
        """Return the entropy of the first layer's components, which are the clusters."""
        table = self.training_data
        is_plain = not self._deep and table.labels is None and not table.n_missing.any()
        if is_plain and table.values.size * self.n_paths <= _HOST_ENTRIES:
            # `select` asks this of every size and structure, and each would compile a program.
            probabilities = softmax(queries.log_joint_on_host(self, values), 0).T
        else:
            probabilities = queries.probabilities(self, one_draw(values), 1)
        return float(table.counts @ entr(probabilities).sum(1))


@dataclass
class _Misfits:
    """A mixture's rows, as a `MisfitSource`."""

    bound: BoundMixture
    rng: np.random.Generator

    @property
    def parameters(self) -> dict[str, Parameter]:
        return self.bound.parameters

    def _maker(self, rows: Rows) -> StartMaker:
        bound = self.bound
        table = replace(bound.training_data.take(rows, weighted=False), labels=None)
        return StartMaker(bound.model, bound.parameters, bound.encoding, table, self.rng)

    def row_log_densities(self, values: Values) -> np.ndarray:
        table = self.bound.training_data
        densities = next(queries.log_densities(self.bound, one_draw(values)))[0]
        return np.where(table.counts > 0, densities, np.nan)

    def label_scores(self, values: Values) -> np.ndarray:
        size = len(self.bound.training_data)
        return self._maker(self.rng.choice(size, min(size, _START_ROWS), False)).assign(values)[1].T

    def points_of(self, rows: Rows) -> np.ndarray:
        return self._maker(rows).points

    def fitted_to(self, rows: Rows, label: int) -> Values:
        dims = self.bound.layout.dims
        return {
            name: value
            for name, value in self._maker(rows).with_all_rows_in(label).items()
            if dims[name][0] in CLUSTER_DIMS and not name.startswith("weights")
        }

    def made_rare(self, values: Values, label: int, share: float) -> Values:
        name = "weights" if "weights" in values else "weights_1"
        weights = np.where(np.arange(len(values[name])) == label, share, values[name])
        return {name: weights / weights.sum()}
