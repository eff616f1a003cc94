"""A mixture bound to data: its parameters, its arrays, and what the engines ask of it."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import numpyro.distributions as dist
from scipy.special import entr

from ppl_models.core.codec import storable
from ppl_models.core.errors import DataError
from ppl_models.core.parameters import Choices, Layout, Parameter, Values
from ppl_models.execution import hardware
from ppl_models.execution.mapping import one_draw
from ppl_models.execution.parts import Parts
from ppl_models.execution.workers import in_parallel, n_cores
from ppl_models.inference.em.step import Divided
from ppl_models.inference.search import piloted
from ppl_models.mixture import blocks, parameters, programs, queries
from ppl_models.mixture.blocks import Placement, Plain, Prepared, layer_names, layers_of
from ppl_models.mixture.checks import RowChecks
from ppl_models.mixture.counting import n_determined
from ppl_models.mixture.data import Encoding, Table
from ppl_models.mixture.em import em_step, stochastic_em
from ppl_models.mixture.labels import Components, DeepLabels, describe_layer
from ppl_models.mixture.starts import Starter, representative
from ppl_models.results.bound import BoundModel, digest
from ppl_models.results.reach import seen_together

MAX_ENTRIES = 20_000_000
N_STARTS = 24
# With more rows than the first, the default search runs on as many as the second.
_LARGE, PILOT = 50_000, 20_000
# Quadratic features pay up to these many columns, and are accurate within this many local spreads.
_FEATURE_COLUMNS = {"full": 32, "tied": 32, "deep": 20}
_FEATURE_REACH = 300


@storable("bound_mixture")
@dataclass(eq=False)
class BoundMixture(BoundModel):
    """Starts come from one kind of ``partition``, or several, then ``stochastic`` EM iterations."""

    model: Any
    encoding: Encoding
    source: Table | None
    partition: str | None = None
    stochastic: int = 0

    label_noun = "component"
    program = staticmethod(programs.program)
    em_step = em_step

    def __post_init__(self) -> None:
        if (entries := self._path_entries) > MAX_ENTRIES:
            raise DataError(
                f"The covariances of this model need {entries:,} numbers, and the limit is "
                f"{MAX_ENTRIES:,}. Use fewer components, covariance='diagonal', or a "
                "DeepGaussianMixture with a few factors."
            )

    def on(self, data: Any) -> "BoundMixture":
        return self.with_table(self.encoding.read(data))

    def on_partition(self, frame: Any, **inputs: Any) -> "BoundMixture":
        return self.with_table(self.encoding.read(frame, **inputs))

    def with_table(self, table: Table) -> "BoundMixture":
        return self._sharing_parameters(replace(self, source=table))

    @property
    def _deep(self) -> bool:
        return bool(self.model.structure == "deep")

    @property
    def n_paths(self) -> int:
        return math.prod(self.model.sizes)

    @property
    def _path_entries(self) -> int:
        size = len(self.encoding.columns)
        dense = self.model.structure in ("full", "tied")
        depth = self.model.n_factors[0] if self._deep else 0
        return self.n_paths * size * (size if dense else depth + 1)

    @cached_property
    def layout(self) -> Layout:
        if self._deep:
            return parameters.deep_layout(self.encoding, self.model.sizes, self.model.n_factors)
        return parameters.plain_layout(self.encoding, self.model.structure)

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        choices = Choices(self.model.priors, self.model.fixed, self.layout)
        if self._deep:
            return parameters.deep_parameters(choices, self.encoding, len(self.model.sizes))
        return parameters.plain_parameters(choices, self.encoding, self.model.structure)

    def coverage(self) -> Values:
        table = self.training_data
        if self.model.structure not in ("full", "tied"):
            return {}
        if (table.counts[table.n_missing == 0] > 0).any():
            return {"pairs": np.ones((len(table.values),) * 2)}
        return {"pairs": seen_together(~np.isnan(table.values) & (table.counts > 0))}

    def reached(self, coverage: Values) -> Values:
        """A component of weight zero is never seen, nor the covariance of columns never paired."""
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
        return weights + n_determined(layers_of(fixed, "deep"))

    @cached_property
    def _quadratic(self) -> bool:
        values, encoding = self.training_data.values, self.encoding
        ends = np.stack([np.fmin.reduce(values, 1), np.fmax.reduce(values, 1)])
        far = np.abs(ends - encoding.center) > _FEATURE_REACH * encoding.local
        return not far.any() and len(values) <= _FEATURE_COLUMNS.get(self.model.structure, math.inf)

    def _width(self, n_rows: int) -> int:
        size = len(self.encoding.columns)
        return blocks.block_width(n_rows, size, self.n_paths, self._quadratic)

    @cached_property
    def placements(self) -> list[Placement]:
        table = self.training_data
        groups = [blocks.place_complete(table, self._width(len(table)))]
        if table.n_missing.any():
            groups.append(blocks.place_incomplete(table, self._path_entries))
        return [group for group in groups if len(group.rows)]

    def _lay_out(self, table: Table, placement: Placement, at_least: int = 0) -> Any:
        return blocks.lay_out(table, placement, self.encoding.center, self.model.sizes[0], at_least)

    @cached_property
    def prepared(self) -> Prepared:
        groups = tuple(self._lay_out(self.training_data, place) for place in self.placements)
        return Prepared(self.parameters, groups, np.ones(()), None, self.model.structure)

    def _fastest(self, data: Prepared) -> Prepared:
        return blocks.by_features(data) if self._quadratic else data

    def engine_data(self) -> Prepared:
        return self._fastest(self.prepared)

    @property
    def is_large(self) -> bool:
        work = len(self.training_data) * (self._path_entries + 30 * self.n_paths)
        return work > 64 * hardware.sizes().part_entries

    @property
    def run_length(self) -> int:
        """The most rows that are read and laid out at a time, where they need not all be."""
        width = max(len(self.encoding.columns), 4)
        return max(4096, hardware.power_below(hardware.sizes().part_entries / width))

    def parts(self) -> list[Prepared]:
        table = self.training_data
        runs = np.array_split(np.arange(len(table)), -(-len(table) // self.run_length))
        return [self.with_table(table.take(rows)).engine_data() for rows in runs]

    def unplaced_em_data(self) -> Any:
        """The kernel already goes block by block, so a part is only a range of blocks."""
        if not self.is_large:
            return self.engine_data()
        parts = blocks.split(self.target.data, n_cores())
        return Divided(self.engine_data(), Parts(parts), len(parts))

    def for_programs(self) -> Prepared:
        table = self.training_data
        seen = ~np.isnan(table.values.T) if table.n_missing.any() else None
        return replace(
            self.engine_data(), plain=Plain(table.values.T, seen, table.weights, table.labels)
        )

    def batches(self, size: int, rng: np.random.Generator) -> list[Prepared]:
        """``size`` counts rows."""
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

    def _components(self, dim: str, sort_keys: Any, describe: Any = None) -> Components:
        plain, known = self._permutations((dim,), sort_keys), None
        if dim in ("component", "component_1") and self.source is not None:
            known = self.source.labels
        pinned = () if known is None else tuple(np.unique(known[known >= 0]).tolist())
        parts = {field.name: getattr(plain, field.name) for field in fields(plain)}
        return replace(Components(**parts, describe=describe), pinned=pinned)

    def _isotropic(self, name: str) -> bool:
        """Whether nothing that the user said of a parameter favours one factor or direction."""
        parameter: Any = self.parameters[name]
        chosen = Choices(self.model.priors, {}, self.layout).prior(name)
        alike = isinstance(chosen, str) or not chosen.batch_shape
        if not isinstance(chosen, str) and not name.startswith("noise"):
            alike = alike and isinstance(chosen, dist.Normal) and float(chosen.loc) == 0
        return bool(alike and parameter.varies.all())

    @cached_property
    def labels(self) -> Any:
        center, spread, order = self.encoding.center, self.encoding.spread, self.encoding.order
        if not self._deep:

            def sort_keys(values: Values) -> np.ndarray:
                noise = layers_of(values, self.model.structure)[0].noise
                variances = np.diagonal(noise, 0, 1, 2) if noise.ndim == 3 else noise
                keys = ((values["loc"] - center) / spread, np.log(variances / spread**2))
                return np.hstack([key[:, order] for key in keys]).T

            return self._components("component", sort_keys)

        layers, turnable, n_layers = [], [], len(self.model.sizes)
        for number, depth in enumerate(self.model.n_factors, 1):
            describe = functools.partial(describe_layer, number=number, center=center, unit=spread)

            def keys(values: Values, describe: Any = describe, order: Any = order) -> np.ndarray:
                return describe(one_draw(values))[0][:, order].T

            layers.append(self._components(f"component_{number}", keys, describe))
            touched = [f"loadings_{number}", *layer_names(number + 1)[1:] * (number < n_layers)]
            shiftable = number == n_layers or self.parameters[f"loc_{number}"].varies.all()
            turnable.append(bool(shiftable) and all(map(self._isotropic, touched)))
            center, spread, order = np.zeros(depth), np.ones(depth), np.arange(depth)
        return DeepLabels(tuple(layers), tuple(turnable), self.encoding.spread)

    @cached_property
    def sample(self) -> Table:
        return Starter.sample_of(self.training_data, self.encoding, self.n_paths)

    def starts(self, rng: np.random.Generator, count: int | None) -> Iterable[Values]:
        if count is None and len(self.training_data) > _LARGE + 10 * self.n_paths:
            return piloted(self._pilot(), rng)
        starter = Starter(self, rng)
        count = count or (1 if self.n_paths == 1 and not self._deep else N_STARTS)
        starts = (starter.start(i, self.partition) for i in range(count))
        return self._wandered(list(starts), rng) if self.stochastic else starts

    def _pilot(self) -> "BoundMixture":
        """A sample of the rows, in the whole table's shape where that shares a compilation."""
        table, whole = representative(self.training_data, self.encoding, PILOT), self.prepared
        pilot = self.with_table(table)
        if not (self.is_large or self.training_data.n_missing.any()):
            room = len(whole.groups[0].weight)
            rows = self._lay_out(
                table, blocks.place_complete(table, *self.placements[0].shape), room
            )
            rows = replace(rows, weighted=whole.groups[0].weighted)
            pilot.knowing(prepared=replace(whole, groups=(rows,)), _quadratic=self._quadratic)
        return pilot

    def neighbours(self, values: Values, rng: np.random.Generator) -> list[Values]:
        """Split and merge; and, where the priors tell components apart, swap two."""
        if len(self.training_data) > _LARGE + 10 * self.n_paths:
            return []
        return self._swapped(values, rng) + Starter(self, rng).neighbours(values)

    def read_values(self, given: Any, rng: np.random.Generator) -> Values:
        return self._wandered([super().read_values(given, rng)], rng)[0]

    def _wandered(self, starts: list[Values], rng: np.random.Generator) -> list[Values]:
        if not self.stochastic:
            return starts
        data = self.target.data
        return in_parallel(
            lambda job: stochastic_em(job[0], data, self.stochastic, job[1]),
            zip(starts, rng.spawn(len(starts)), strict=True),
        )

    @property
    def total_weight(self) -> float:
        return float(self.training_data.counts.sum())

    @cached_property
    def fingerprint(self) -> str:
        table = self.training_data
        known = () if table.labels is None else (table.labels,)
        columns = [digest(table.values[j]) for j in self.encoding.order]
        return digest(table.counts, *known, list("".join(columns).encode()))

    def checks(self, unit: str | None = None) -> RowChecks:
        return self._choose_unit(unit or "row", {"row": RowChecks})

    def occupancy(self, values: Values) -> np.ndarray:
        return self.training_data.counts @ queries.probabilities(self, one_draw(values), 1)

    def entropy(self, values: Values) -> float:
        """Of the first layer's components, which are the clusters."""
        each = entr(queries.probabilities(self, one_draw(values), 1)).sum(1)
        return float(self.training_data.counts @ each)
