"""Starting values: different ways of sharing a sample of the rows among the components."""

import numpy as np
from jaxtyping import Float

from ppl_models.core.kmeans import k_means
from ppl_models.core.outliers import cluster_apart
from ppl_models.core.parameters import Parameter, Values
from ppl_models.execution.mapping import one_draw
from ppl_models.inference.misfits import Rows
from ppl_models.mixture.clusterings import CLUSTERINGS, by_few_columns, by_k_means
from ppl_models.mixture.general import queries
from ppl_models.mixture.general.arranged import ArrangedUnits
from ppl_models.observations import starts
from ppl_models.observations.starts import ChannelSample, Owners

# The number of rows from which starts are made.
SAMPLE = 1500


class ComponentStarts:
    """The starts and the moves of the search. It is also a `MisfitSource`."""

    def __init__(self, bound: ArrangedUnits, rng: np.random.Generator) -> None:
        self._bound, self._rng, self._count = bound, rng, bound.model.n_components
        self._chosen = bound.representative(max(SAMPLE, 30 * self._count))
        self._profiles = bound.encoding.profiles
        self._profiles, self._outlying = starts.without_outliers(self._channels(self._chosen))
        self._samples = self._channels(self._chosen)
        # Groups are shared out whole. Otherwise each sampled row is a unit, even if it repeats.
        self._unit, group = np.arange(len(self._chosen)), bound.rows.group
        if group is not None:
            self._unit = np.unique(group[self._chosen], return_inverse=True)[1]
        self._points = self._by_unit(starts.features(self._samples))

    def _channels(self, rows: Rows) -> list[ChannelSample]:
        tables = (table.take(rows) for table in self._bound.rows.tables)
        parts = zip(self._bound.model.channels, self._profiles, tables, strict=True)
        return [ChannelSample(c, profile, table.y, table) for c, profile, table in parts]

    def _by_unit(self, by_row: Float[np.ndarray, "row entry"]) -> Float[np.ndarray, "unit entry"]:
        if self._bound.rows.group is None:
            return by_row
        sums = np.array([np.bincount(self._unit, column) for column in by_row.T])
        return (sums / np.bincount(self._unit)).T

    def start(self, index: int, kind: str | None = None) -> Values:
        """The start with this number: of the ``kind`` that ``init=`` named, or of each in turn."""
        points, count, rng = self._points, self._count, self._rng
        if count == 1:
            return self._from_owners(np.zeros(len(self._unit), int))
        if kind is not None:
            return self._from_owners(CLUSTERINGS[kind](points, count, rng)[self._unit])
        # The two kinds alternate. Clusters seldom follow regressions, so those begin with subsets.
        if index % 2 != bool(self._bound.model.emission_formulas):
            return self._from_small_subsets(index)
        cluster = (by_k_means, by_few_columns, _by_brief_k_means)[index // 2 % 3]
        apart = (self._by_unit(self._outlying[:, None])[:, 0] > 0) & (index % 8 == 2)
        owner = cluster_apart(
            lambda rows, size: cluster(rows, size, rng), points, apart, count, rng
        )
        return self._from_owners(rng.permutation(count)[owner][self._unit])

    def _from_small_subsets(self, index: int) -> Values:
        """Each component fitted to a few random units. This finds regressions that cross."""
        n_units, count = len(self._points), self._count
        n_terms = max(
            (len(design.terms) for design in self._bound.encoding.designs.values()), default=1
        )
        n_rows = (n_terms + 1) * (1, 3, 10)[index // 2 % 3]
        chosen = self._rng.permutation(n_units)[: count * -(-n_rows * n_units // len(self._unit))]
        owner = np.full(n_units, count)
        owner[chosen] = np.arange(len(chosen)) % count
        return self._from_owners(owner[self._unit])

    def _from_owners(self, owner: Owners) -> Values:
        """Values fitted to each component's rows. Rows whose owner is none of them are left out."""
        bound, count = self._bound, self._count
        if (known := bound.rows.known) is not None:
            known, is_owned = known[bound.rows.unit[self._chosen]], owner < count
            owner = np.where(is_owned, starts.agreeing(owner * is_owned, known, count), known)
        owned, designs = np.eye(count + 1, count)[owner], bound.encoding.designs
        values = starts.fitted_to_owners(
            self._samples, owned, self._outlying, bound.parameters, designs, self._rng
        )
        sizes = owned.sum(0) + 1
        values |= bound.model.mixing.start(sizes / sizes.sum(), designs)
        return starts.completed(bound.parameters, values)

    def subject_levels(self) -> Values:
        bound = self._bound
        return starts.subject_levels(self._samples, len(bound.encoding.subjects), bound.parameters)

    def rearranged(self, values: Values, count: int) -> list[Values]:
        """Starts that differ from ``values`` by a merge and a split, which EM cannot make."""
        owner, rng = self.label_scores(values).argmax(1), self._rng

        def points() -> np.ndarray:
            directions = rng.standard_normal((self._points.shape[1], rng.integers(1, 4)))
            return (self._points @ directions if rng.random() < 0.7 else self._points)[self._unit]

        # One item's answers say little of a class, so no start moves rows by their symbol.
        changed = starts.rearranged_owners([], owner, self._count, count, points, rng)
        return list(map(self._from_owners, changed))

    @property
    def parameters(self) -> dict[str, Parameter]:
        return self._bound.parameters

    def label_scores(self, values: Values) -> Float[np.ndarray, "sampled component"]:
        bound = self._bound
        return queries.log_joint(bound, values)[bound.rows.unit[self._chosen]]

    def row_log_densities(self, values: Values) -> Float[np.ndarray, " row"]:
        densities = next(queries.log_densities(self._bound, one_draw(values)))[0]
        return np.where(self._bound.rows.weights > 0, densities, np.nan)

    def points_of(self, rows: Rows) -> Float[np.ndarray, "chosen feature"]:
        return starts.features(self._channels(rows))

    def fitted_to(self, rows: Rows, label: int) -> Values:
        bound, weights = self._bound, np.ones((len(rows), self._count))
        context = bound.parameters, bound.encoding.designs, self._rng
        values: Values = {}
        for channel, profile, y, table in self._channels(rows):
            values |= channel.start(y, table, weights, profile, *context)
        dims = bound.layout.dims
        return {name: own for name, own in values.items() if dims[name][0] == bound.model.label_dim}

    def made_rare(self, values: Values, label: int, share: float) -> Values:
        mixing, is_rare = self._bound.model.mixing, np.arange(self._count) == label
        if mixing.predictor:
            shifts = mixing.start(np.where(is_rare, share, 1), self._bound.encoding.designs)
            return {name: values[name] + shift for name, shift in shifts.items()}
        weights = np.where(is_rare, share, values[mixing.name])
        return {mixing.name: weights / weights.sum()}


def _by_brief_k_means(points: np.ndarray, count: int, rng: np.random.Generator) -> Owners:
    """Clusters that stay near their random seeds, and so differ from start to start."""
    return k_means(points, count, rng, 1)
