"""A mixture with its parameters, and with its rows arranged as the kernel reads them."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from ppl_models.core.errors import DataError
from ppl_models.core.parameters import Choices, Layout, Parameter, Values
from ppl_models.execution import hardware
from ppl_models.execution.parts import Parts
from ppl_models.execution.workers import n_cores
from ppl_models.inference.em.step import Divided
from ppl_models.mixture import blocks, parameters
from ppl_models.mixture.blocks import Placement
from ppl_models.mixture.data import MixtureEncoding, MixtureTable, representative
from ppl_models.mixture.deep.counting import n_determined
from ppl_models.mixture.deep.parameters import DeepSpecification, deep_layout, deep_parameters
from ppl_models.mixture.gaussian.kernel import Blocks
from ppl_models.mixture.prepared import MixtureData, PlainRows
from ppl_models.mixture.specification import MixtureSpecification
from ppl_models.results.bound import BoundModel, digest
from ppl_models.results.findings import Finding
from ppl_models.results.reach import seen_together
from ppl_models.results.suitability import of_discrete_columns

MAX_ENTRIES = 20_000_000
# Quadratic features (`forms.Quadratic`) are the faster form up to these numbers of columns. They
# are accurate while every value is within this many local sds of its column's mean.
_FEATURE_COLUMNS = {"full": 32, "tied": 32, "deep": 20}
_FEATURE_REACH = 300
# Beside a table of this size, memory matters more than the cost of two calls an iteration.
_HEAVY_BYTES = 2**26


@dataclass(eq=False)
class ArrangedMixture(BoundModel):
    """The part of `BoundMixture` that the queries need: the model, its priors and its arrays."""

    model: MixtureSpecification
    encoding: MixtureEncoding
    source: MixtureTable | None

    def __post_init__(self) -> None:
        if (entries := self._path_entries) > MAX_ENTRIES:
            raise DataError(
                f"The covariances of this model need {entries:,} numbers, and the limit is "
                f"{MAX_ENTRIES:,}. Use fewer components, covariance='diagonal', or a "
                "DeepGaussianMixture with a few factors."
            )

    def on(self, data: Any) -> Self:
        return self.with_table(self.encoding.read(data))

    def on_partition(self, frame: pd.DataFrame, **inputs: Any) -> Self:
        return self.with_table(self.encoding.read(frame, **inputs))

    def with_table(self, table: MixtureTable) -> Self:
        """Bind other rows, with the same encoding and priors."""
        other = replace(self, source=table)
        other.layout, other.parameters = self.layout, self.parameters
        return other

    @property
    def _deep(self) -> bool:
        return self.model.structure == "deep"

    @property
    def n_paths(self) -> int:
        return math.prod(self.model.sizes)

    @property
    def _path_entries(self) -> int:
        """About how many numbers describe the covariances of all the paths."""
        size = len(self.encoding.columns)
        dense = self.model.structure in ("full", "tied")
        return self.n_paths * size * (size if dense else self.model.factor_counts[0] + 1)

    @cached_property
    def layout(self) -> Layout:
        if isinstance(self.model, DeepSpecification):
            return deep_layout(self.encoding, self.model)
        return parameters.plain_layout(self.encoding, self.model.structure)

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        choices = Choices(self.model.priors, self.model.fixed, self.layout)
        if isinstance(self.model, DeepSpecification):
            return deep_parameters(choices, self.encoding, self.model)
        return parameters.plain_parameters(choices, self.encoding, self.model.constraint)

    def coverage(self) -> Values:
        table = self.training_data
        if self.model.structure not in ("full", "tied"):
            return {}
        if (table.counts[table.n_missing == 0] > 0).any():
            return {"pairs": np.ones((len(table.values),) * 2)}
        return {"pairs": seen_together(~np.isnan(table.values) & (table.counts > 0))}

    def reached(self, coverage: Values) -> Values:
        """Mask out components fixed at weight zero, and pairs of columns never seen together."""
        masks = {name: np.ones(self.layout.shape(name), bool) for name in ("loc", "covariance")}
        for name, mask in masks.items():
            if self.layout.dims[name][0] == "component":
                mask[self.parameters["weights"].fixed == 0] = False
        masks["covariance"] &= coverage.get("pairs", 1) > 0
        return masks

    def n_determined(self, coverage: Values | None) -> int:
        if not self._deep:
            return super().n_determined(coverage)
        weights = sum(p.size for name, p in self.parameters.items() if name.startswith("weights"))
        fixed = {name: p.fixed for name, p in self.parameters.items()}
        return weights + n_determined(fixed)

    @cached_property
    def has_accurate_features(self) -> bool:
        """Whether the rows are close enough together for quadratic features."""
        values, encoding = self.training_data.values, self.encoding
        ends = np.stack([np.fmin.reduce(values, 1), np.fmax.reduce(values, 1)])
        return not (np.abs(ends - encoding.center) > _FEATURE_REACH * encoding.local).any()

    @cached_property
    def _quadratic(self) -> bool:
        """Whether quadratic features are both faster and accurate for these rows."""
        most = _FEATURE_COLUMNS.get(self.model.structure, math.inf)
        return len(self.encoding.columns) <= most and self.has_accurate_features

    def _width(self, n_rows: int) -> int:
        size = len(self.encoding.columns)
        return blocks.block_width(n_rows, size, self.n_paths, self._quadratic)

    @cached_property
    def placements(self) -> list[Placement]:
        """Where the rows go in the blocks: the complete rows, and then any incomplete ones."""
        table = self.training_data
        groups = [blocks.place_complete(table, self._width(len(table)))]
        if table.n_missing.any():
            groups.append(blocks.place_incomplete(table, self._path_entries))
        return [group for group in groups if len(group.rows)]

    def _lay_out(self, table: MixtureTable, placement: Placement, at_least: int = 0) -> Blocks:
        return blocks.lay_out(table, placement, self.encoding.center, self.model.sizes[0], at_least)

    @cached_property
    def prepared(self) -> MixtureData:
        groups = tuple(self._lay_out(self.training_data, place) for place in self.placements)
        return MixtureData(self.parameters, groups, np.ones(()), None, self.model.structure)

    def _fastest(self, data: MixtureData) -> MixtureData:
        return data.by_features() if self._quadratic else data

    def engine_data(self) -> MixtureData:
        return self._fastest(self.prepared)

    @property
    def is_large(self) -> bool:
        work = len(self.training_data) * (self._path_entries + 30 * self.n_paths)
        return work > 64 * hardware.sizes().part_entries

    @property
    def part_rows(self) -> int:
        """The most rows that are read and laid out at a time, where they need not all be."""
        width = max(len(self.encoding.columns), 4)
        return max(4096, hardware.power_below(hardware.sizes().part_entries / width))

    def parts(self) -> list[MixtureData]:
        table = self.training_data
        shares = np.array_split(np.arange(len(table)), -(-len(table) // self.part_rows))
        return [self.with_table(table.take(rows)).engine_data() for rows in shares]

    def unplaced_em_data(self) -> MixtureData | Divided:
        """Divide large data into one range of blocks for each core, without copying it."""
        if not self.is_large:
            return self.engine_data()
        parts = self.target.data.split(n_cores())
        return Divided(self.engine_data(), Parts(parts), len(parts))

    def for_programs(self) -> MixtureData:
        """Return the engines' data, together with the rows that the enumerated programs read."""
        table = self.training_data
        has_missing = bool(table.n_missing.any())
        plain = PlainRows(
            table.values.T, table.weights, table.labels, self.model.sizes[0], has_missing
        )
        return replace(self.engine_data(), plain=plain)

    def batches(self, size: int, rng: np.random.Generator) -> list[MixtureData]:
        """Deal the rows into minibatches of at most ``size``, all of one shape."""
        table = self.training_data
        count = -(-len(table) // size)
        parts = [table.take(rows) for rows in np.array_split(rng.permutation(len(table)), count)]
        groups = []
        for whole in self.placements:
            places = [
                blocks.place_complete(part, self._width(size))
                if len(whole.shape) == 1
                else blocks.place_incomplete(part, self._path_entries, (whole.shape[0], 4))
                for part in parts
            ]
            most = max(map(blocks.blocks_needed, places))
            groups.append([self._lay_out(*pair, most) for pair in zip(parts, places, strict=True)])
        scaled = replace(self.prepared, weight=np.asarray(float(count)))
        return [self._fastest(replace(scaled, groups=own)) for own in zip(*groups, strict=True)]

    def subsample(self, n_rows: int) -> Self:
        """Bind about ``n_rows`` rows. Small data keeps its shape, so that nothing recompiles."""
        table, whole = representative(self.training_data, self.encoding, n_rows), self.prepared
        sample = self.with_table(table)
        if not (self.is_large or self.training_data.n_missing.any()):
            placement = blocks.place_complete(table, *self.placements[0].shape)
            rows = self._lay_out(table, placement, len(whole.groups[0].weight))
            rows = replace(rows, weighted=whole.groups[0].weighted)
            sample.prepared, sample._quadratic = replace(whole, groups=(rows,)), self._quadratic
        elif self._deep and self.training_data.values.nbytes > _HEAVY_BYTES:
            # Compile the E-step and the M-step separately. That lowers the peak of memory, and
            # the fit of all the rows then reuses the compiled M-step.
            sample.em_data = Divided(self.engine_data(), Parts([sample.target.data]), 1)
        return sample

    def findings(self) -> list[Finding]:
        rounding = self.encoding.rounding
        suited = dict(zip(self.encoding.columns, rounding.suited, strict=True)) if rounding else {}
        return of_discrete_columns(suited, ", in a ppl.Mixture")

    @property
    def total_weight(self) -> float:
        return float(self.training_data.counts.sum())

    @cached_property
    def fingerprint(self) -> str:
        table = self.training_data
        known = () if table.labels is None else (table.labels,)
        columns = [digest(table.values[j]) for j in self.encoding.order]
        return digest(table.counts, *known, list("".join(columns).encode()))
