"""A mixture of any emissions with its parameters, its frame, its rows and the kernel's arrays."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from ppl_models.core.errors import require_room
from ppl_models.core.parameters import Choices, Layout, Parameter, Values
from ppl_models.execution import hardware
from ppl_models.execution.workers import in_parallel
from ppl_models.mixture.data import evenly_spaced
from ppl_models.mixture.general import programs, reading
from ppl_models.mixture.general.prepared import Places, PreparedUnits, lay_out
from ppl_models.mixture.general.reading import GeneralEncoding, MixtureFrame
from ppl_models.mixture.general.rows import UnitRows
from ppl_models.mixture.general.specification import MEMBERSHIP, GeneralSpecification
from ppl_models.observations.parameters import parameters_of
from ppl_models.results import channels
from ppl_models.results.bound import digest
from ppl_models.results.reach import gram, independent_terms
from ppl_models.results.subjects import WithSubjects

MAX_CELLS = 500_000_000


@dataclass(eq=False)
class ArrangedUnits(WithSubjects):
    """The part of `BoundUnits` that the queries need: the model, its priors and its arrays."""

    model: GeneralSpecification
    encoding: GeneralEncoding
    source: MixtureFrame | None

    label_noun = "component"
    program = staticmethod(programs.program)

    @classmethod
    def learn(
        cls,
        model: GeneralSpecification,
        data: Any,
        known: Mapping[str, Any],
        weights: Any = None,
        labels: Any = None,
    ) -> Self:
        """Bind to training data, or to None. ``known`` parameter values may declare symbols."""
        tables = {**model.fixed, **known}
        if data is None:
            return cls(model, reading.without_data(model, tables), None)
        encoding, source, rows = reading.learn(model, data, tables, weights, labels)
        bound = cls(model, encoding, source)
        bound.rows = rows
        return bound

    def on(self, data: Any) -> Self:
        return self.on_partition(data)

    def on_partition(self, frame: Any, **inputs: Any) -> Self:
        beside = inputs.get("weights"), inputs.get("labels")
        return self.with_source(
            reading.read_source(self.model, frame, self.encoding.components, *beside)[0]
        )

    def with_source(self, source: MixtureFrame, rows: UnitRows | None = None) -> Self:
        """Bind other data, whose ``rows`` may be known, with the same encoding and priors."""
        other = replace(self, source=source)
        other.layout, other.parameters = self.layout, self.parameters
        if rows is not None:
            other.rows = rows
        return other

    def on_rows(self, chosen: Int[np.ndarray, " taken"], *, weighted: bool = True) -> Self:
        """Bind some of the rows; without their weights, each of them counts once."""
        rows = self.rows.take(chosen)
        rows = rows if weighted else rows._replace(weights=np.ones(len(chosen)))
        return self.with_source(self.training_data.take(chosen, weighted=weighted), rows)

    @cached_property
    def layout(self) -> Layout:
        model, encoding = self.model, self.encoding
        labels = {model.label_dim: encoding.components}
        return model.layout_for(labels, encoding.profiles, encoding.designs, encoding.subjects)

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        model, encoding = self.model, self.encoding
        choices = Choices(model.priors, model.fixed, self.layout)
        built = model.mixing.parameters(choices, encoding.designs)
        for channel, profile in zip(model.channels, encoding.profiles, strict=True):
            built |= parameters_of(channel, choices, profile, encoding.designs, model.formulas)
        return built

    @property
    def subject_column(self) -> pd.Series:
        return self.training_data.frame[self.model.subject]

    @cached_property
    def rows(self) -> UnitRows:
        return reading.read_rows(self.model, self.encoding, self.training_data)

    @cached_property
    def _laid_out(self) -> tuple[PreparedUnits, Places]:
        size = self.rows.n_rows * self.model.n_components
        require_room("Rows x components", size, MAX_CELLS, "Use fewer of either, or Dask.")
        return lay_out(self.model, self.parameters, self.rows)

    @cached_property
    def prepared(self) -> PreparedUnits:
        return self._laid_out[0]

    @property
    def places(self) -> Places:
        return self._laid_out[1]

    def for_programs(self) -> PreparedUnits:
        """`prepared`, together with the rows that the enumerated program reads."""
        return replace(
            self.prepared,
            plain=self.rows,
            n_groups=self.rows.n_units,
            is_weighted=self.training_data.weights is not None,
        )

    @cached_property
    def _n_parts(self) -> int:
        """The number of parts that keeps each one's tables of densities near the cache's size."""
        data = self.prepared
        stored = sum(len(table.y) for table in data.tables if table) + len(data.patterns)
        stored += len(data.membership.terms) if data.membership else 0
        stored += 0 if data.blocks.group is None else self.rows.n_rows
        size = stored * self.model.n_components
        return min(-(-size // hardware.sizes().part_entries), self.rows.n_units)

    @property
    def is_large(self) -> bool:
        # Each parameter's arrays add to the cost of handing a part to a core.
        handing_over = 16 * hardware.sizes().part_entries * (2 + len(self.parameters))
        is_long = self.prepared.work * self.model.n_components > handing_over
        return self._n_parts > 1 or (is_long and hardware.n_cores() > 1)

    def _split_rows(self, part: Int[np.ndarray, " unit"], count: int) -> list[UnitRows]:
        """Split the rows into ``count`` parts, given the ``part`` to which each unit goes."""
        by_row = part[self.rows.unit]
        edges = np.cumsum(np.bincount(by_row, minlength=count))[:-1]
        return list(map(self.rows.take, np.split(np.argsort(by_row, kind="stable"), edges)))

    def parts(self) -> list[PreparedUnits]:
        if self._n_parts <= 1:
            return self.prepared.split(hardware.n_cores() if self.is_large else 1)
        # Units with one answer pattern stay together, so that it is still counted once.
        places = self.places.units.astype(np.int64)
        count = min(self._n_parts + self._n_parts % 2, int(places.max()) + 1)
        shares = self._split_rows(places * count // (places.max() + 1), count)
        return in_parallel(lambda rows: lay_out(self.model, self.parameters, rows)[0], shares)

    def batches(self, size: int, rng: np.random.Generator) -> list[PreparedUnits]:
        """Deal the units into minibatches of at most ``size``, so that no group is cut."""
        count = -(-self.rows.n_units // size)
        shares = self._split_rows(rng.permutation(self.rows.n_units) % count, count)
        room, weight = max(rows.n_rows for rows in shares), np.asarray(float(count))
        laid_out = (lay_out(self.model, self.parameters, rows, room)[0] for rows in shares)
        return [replace(data, weight=weight) for data in laid_out]

    @cached_property
    def _keys(self) -> Float[np.ndarray, " row"]:
        """A projection of each row, by which rows can be sampled whatever their order."""
        rng, keys = np.random.default_rng(0), np.zeros(self.rows.n_rows)
        for table, profile in zip(self.rows.tables, self.encoding.profiles, strict=True):
            for column in table.y.T:
                slope = rng.standard_normal() / np.max(profile.spread)
                keys += slope * np.where(column == column, column - np.max(profile.center), -1 / 3)
        return keys

    def representative(self, most: int) -> Int[np.ndarray, " taken"]:
        """Choose about ``most`` rows, the same however rows are ordered or repeats written."""
        rows = self.rows
        return evenly_spaced(self._keys, rows.weights, self._known_labels(rows.unit), most)

    def _known_labels(self, units: np.ndarray | slice) -> np.ndarray | None:
        """Return these units' known components, with -1 for unknown; None if none is known."""
        known = self.rows.known
        return (
            None if known is None else np.where(known < self.model.n_components, known, -1)[units]
        )

    def subsample(self, n_rows: int) -> Self:
        """Bind about ``n_rows`` rows, in whole groups."""
        rows = self.rows
        if rows.group is None:
            return self.on_rows(self.representative(n_rows), weighted=False)
        keys, count = np.bincount(rows.group, self._keys), rows.n_units * n_rows // rows.n_rows
        count = max(count, 30 * self.model.n_components)
        groups = evenly_spaced(keys, rows.unit_weights, self._known_labels(slice(None)), count)
        return self.on_rows(np.flatnonzero(np.isin(rows.group, groups)))

    def coverage(self) -> Values:
        rows, found = self.rows, dict[str, np.ndarray]()
        if rows.membership is not None:
            found[MEMBERSHIP] = gram(rows.membership.terms[rows.unit_weights > 0])
        parts = zip(self.model.channels, self.encoding.profiles, rows.tables, strict=True)
        for channel, profile, table in parts:
            found |= channels.coverage(channel, profile, table.y.T, rows.weights > 0, table)
        return found

    def reached(self, coverage: Values) -> Values:
        model = self.model
        along = {model.label_dim: model.mixing.possible(self.parameters)}
        along |= {p.term_dim: independent_terms(coverage[p.prefix]) for p in model.predictors}
        return channels.reached(self.layout, model.channels, coverage, along)

    @property
    def total_weight(self) -> float:
        return float(self.rows.weights.sum())

    @cached_property
    def fingerprint(self) -> str:
        known = self.training_data.labels
        observed = channels.identifying(self.model.channels, list(self.rows.y))
        return digest(*observed, self.rows.weights, *(() if known is None else (known,)))

    @property
    def unit_index(self) -> pd.Index:
        """The labels of the units: the data's own index, or the groups."""
        source = self.training_data
        if self.model.group is None:
            return source.index
        return reading.groups_of(self.model, source.frame)[1].rename(self.model.group)
