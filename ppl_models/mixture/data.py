"""Tables as users have them, read into numbers, and what a fit learns of their columns."""

import math
from collections.abc import Collection, Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from ppl_models.core.codec import arguments, storable
from ppl_models.core.errors import DataError, listed
from ppl_models.execution.parts import Parts
from ppl_models.execution.stacks import aligned_zeros
from ppl_models.mixture.specification import MixtureSpecification
from ppl_models.observations.rounding import Rounding
from ppl_models.tables import columns, containers, statistics, suspects
from ppl_models.tables.labels import codes_of, labels_of

_IF_LABELS = "Leave it out by naming the measurements in columns=, or pass classes as labels=."
_QUANTILES = (np.arange(20) + 0.5) / 20
# The lower quartile of the gaps between those quantiles of a standard normal.
_NORMAL_GAP = 0.132


def _room_for(n_columns: int, n_rows: int) -> Float[np.ndarray, "column padded_row"]:
    """Allocate zeros for the values, with the number of rows rounded up to a power of two."""
    return aligned_zeros((n_columns, 2 ** math.ceil(math.log2(max(n_rows, 1024)))))


@storable("mixture_table")
@dataclass(eq=False)
class MixtureTable:
    """The rows in the user's order. ``labels`` are known components, or -1."""

    values: Float[np.ndarray, "column row"]
    index: pd.Index
    weights: Float[np.ndarray, " row"] | None = None
    labels: Int[np.ndarray, " row"] | None = None

    @classmethod
    def within(
        cls,
        padded: np.ndarray,
        index: pd.Index,
        weights: np.ndarray | None,
        labels: np.ndarray | None,
    ) -> "MixtureTable":
        """A table whose values are the first rows of ``padded``, and share its memory."""
        table = cls(padded[:, : len(index)], index, weights, labels)
        table.padded = padded
        return table

    @cached_property
    def padded(self) -> Float[np.ndarray, "column padded_row"]:
        """The values, with room after them up to a power of two."""
        padded = _room_for(*self.values.shape)
        padded[:, : len(self)] = self.values
        return padded

    def __getstate__(self) -> dict[str, Any]:
        return arguments(self)

    def __len__(self) -> int:
        return self.values.shape[1]

    @cached_property
    def n_missing(self) -> Int[np.ndarray, " row"]:
        counts = np.zeros(len(self), np.int32)
        for column in self.values:
            counts += np.isnan(column)
        return counts

    @cached_property
    def counts(self) -> Float[np.ndarray, " row"]:
        """How many times each row enters the likelihood; never, if nothing is known of it."""
        known: Bool[np.ndarray, " row"] = self.n_missing < len(self.values)
        if self.labels is not None:
            known |= self.labels >= 0
        return known * (1.0 if self.weights is None else self.weights)

    def take(self, rows: Int[np.ndarray, " taken"], *, weighted: bool = True) -> "MixtureTable":
        return MixtureTable(
            self.values[:, rows],
            pd.RangeIndex(len(rows)),
            self.weights[rows] if weighted and self.weights is not None else None,
            None if self.labels is None else self.labels[rows],
        )


@storable("mixture_encoding")
@dataclass(frozen=True, eq=False)
class MixtureEncoding:
    """What is learnt of the training columns, and the names of the first layer's components.

    ``center``, ``spread`` and ``local`` are each column's mean, sd and `local_sd`.
    ``container`` is what held the data: a ``"frame"``, ``"series"``, ``"matrix"`` or ``"vector"``.
    ``reach`` is the furthest that a value lies from its column's mean.
    Only models with covariance matrices need the ``correlation``. Without ``rounding``, as for
    known parameters and in files of format 1, the priors have a fixed scale and no floor.
    """

    columns: tuple[Hashable, ...]
    container: str
    components: tuple[Hashable, ...]
    center: Float[np.ndarray, " column"]
    spread: Float[np.ndarray, " column"]
    local: Float[np.ndarray, " column"]
    rounding: Rounding | None = None
    correlation: Float[np.ndarray, "column column"] | None = None
    reach: Float[np.ndarray, " column"] | float = 0.0

    @property
    def sd(self) -> Float[np.ndarray, " column"]:
        return self.spread

    @cached_property
    def order(self) -> Int[np.ndarray, " column"]:
        """The columns sorted by name, so that no result depends on how a frame arranges them."""
        keys = [(0, name) if isinstance(name, int) else (1, str(name)) for name in self.columns]
        return np.array(sorted(range(len(keys)), key=keys.__getitem__))

    def read(self, data: Any, weights: Any = None, labels: Any = None) -> MixtureTable:
        """Read more rows. ``weights`` and ``labels`` may name other columns of a frame."""
        frame = self.named(data) if weights is None and labels is None else data
        return table_of(frame, self.columns, self.components, weights, labels)

    def named(self, data: Any) -> pd.DataFrame:
        """Return new data as a frame. An array's columns get the model's names, by position."""
        return columns.by_name_or_position(data, self.columns)

    def like(self, values: Float[np.ndarray, "row column"], index: pd.Index, container: str) -> Any:
        """Return rows in the kind of container that the user gave."""
        names = pd.Index(self.columns, tupleize_cols=False)
        return containers.write(pd.DataFrame(values, index, names, copy=False), container)


def _numbers(
    frame: pd.DataFrame, names: tuple[Hashable, ...], *, training: bool
) -> Float[np.ndarray, "column padded_row"]:
    if not names:
        raise DataError("The data has no columns of measurements.")
    frame, values = columns.select(frame, names), _room_for(len(names), len(frame))
    for row, (_, column) in zip(values[:, : len(frame)], frame.items(), strict=True):
        row[:] = suspects.measurements(column, _IF_LABELS, training=training)
        if (np.abs(row) > 1e100).any():
            remedy = "Rescale the column, or mark the value missing with NaN."
            columns.refuse_rows(column, np.abs(row) > 1e100, "is too large to square", remedy)
    return values


def row_weights(column: pd.Series) -> Float[np.ndarray, " row"]:
    """Read a column of weights, refusing any that is negative or missing."""
    weights = np.array(columns.numbers(column))
    columns.refuse_rows(
        column, ~(weights >= 0), "is negative or missing", "Use 0 to leave a row out."
    )
    return weights


def components_of(column: pd.Series, count: int) -> tuple[Hashable, ...]:
    """Return the names of ``count`` components, given a column of known labels.

    Labels from 0 to ``count - 1`` are the components' own numbers. Any others name the first
    components, and the remaining components get new names.
    """
    named = labels_of(column)
    whole = [label for label in named if isinstance(label, int)]
    if unclear := [label for label in named if label == -1 or not str(label).strip()]:
        remedy = "Mark an unknown label with NaN or None, or rename the class."
        columns.refuse_rows(column, column.isin(unclear).to_numpy(), "is ambiguous", remedy)
    if set(named) <= set(range(count)):
        return tuple(range(count))
    if len(named) > count:
        raise DataError(
            f"There are {len(named)} different labels ({listed(named)}) for {count} components. "
            "Use at least as many components as labels."
        )
    spare = range(1, count + 1)
    extra = [max(whole) + i if len(whole) == len(named) else f"unlabelled_{i}" for i in spare]
    return (*named, *(label for label in extra if label not in named))[:count]


def measured(frame: pd.DataFrame, roles: Collection[Hashable]) -> tuple[Hashable, ...]:
    """Return every column that has no other role, and refuse one that only numbers the rows."""
    columns.refuse_misread_file(frame)
    names = tuple(name for name in frame.columns if name not in roles)
    for name, column in frame.items():
        if name in names and len(names) > 1:
            suspects.refuse_row_numbers(column, "If it is a measurement, name it in columns=.")
    return names


def learn(
    data: Any, model: MixtureSpecification, weights: Any, labels: Any
) -> tuple[MixtureEncoding, MixtureTable]:
    """Read training data. By default, every column that has no other role is measured."""
    names, n_components = tuple(model.columns or ()), model.sizes[0]
    frame, container = containers.read(data)
    if container in ("matrix", "vector"):
        weights, labels = (x.array if isinstance(x, pd.Series) else x for x in (weights, labels))
        names = names or tuple(frame.columns)
    names = names or measured(
        frame, [given for given in (weights, labels) if columns.is_name(given)]
    )
    components: tuple[Hashable, ...] = tuple(range(n_components))
    if labels is not None:
        components = components_of(columns.per_row(frame, labels, "labels"), n_components)
    table = table_of(frame, names, components, weights, labels, training=True)
    parts = Parts([(table.values, table.weights)])
    return encoding_of(parts, model.structure, names, container, components), table


def table_of(
    frame: pd.DataFrame,
    names: tuple[Hashable, ...],
    components: tuple[Hashable, ...],
    weights: Any,
    labels: Any,
    *,
    training: bool = False,
) -> MixtureTable:
    """Read the columns ``names`` of a frame, with any weights and known labels."""
    values = _numbers(frame, names, training=training)
    if weights is not None:
        weights = row_weights(columns.per_row(frame, weights, "weights"))
    if labels is not None:
        labels = codes_of(columns.per_row(frame, labels, "labels"), components)
    return MixtureTable.within(values, frame.index, weights, labels)


def encoding_of(
    parts: Parts,
    structure: str,
    names: tuple[Hashable, ...],
    container: str,
    components: tuple[Hashable, ...],
) -> MixtureEncoding:
    """Learn the columns' statistics from ``parts``, each of which is a `statistics.Columns`."""
    found = statistics.moments(parts)
    if not found.count.all():
        raise DataError(
            f"Column {names[found.count.argmin()]!r} is missing in every row that counts, so "
            "nothing can be learnt of it. Drop it, or check the weights."
        )
    constant = found.low == found.high
    sd = np.where(constant, 1, np.sqrt(found.variance))
    local = map(local_sd, statistics.quantiles(parts, found, _QUANTILES), sd)
    return MixtureEncoding(
        names,
        container,
        components,
        np.where(constant, found.low, found.mean),
        sd,
        np.array(list(local)),
        Rounding.of(parts, found),
        statistics.correlations(parts, found) if structure in ("full", "tied") else None,
        found.reach,
    )


def local_sd(quantiles: np.ndarray, sd: float) -> float:
    """Estimate a column's sd within clusters, from the narrower gaps between its quantiles.

    The sd itself grows with the distance between clusters, and a prior scaled to it would widen
    exactly those that are best separated.
    """
    gaps = np.diff(quantiles)
    gaps = gaps[gaps > 1e-12 * sd]
    local = np.quantile(gaps, 0.25) / _NORMAL_GAP if len(gaps) else sd
    return float(np.clip(local, 1e-7 * sd, sd))


def representative(table: MixtureTable, encoding: MixtureEncoding, most: int) -> MixtureTable:
    """Return about ``most`` rows or fewer, unweighted, spaced evenly through the data.

    They are the same, and in the same order, however the rows are ordered or repeats are written.
    """
    direction = np.random.default_rng(0).standard_normal(len(encoding.order))
    key = np.zeros(len(table))
    for slope, j in zip(direction, encoding.order, strict=True):
        term = (table.values[j] - encoding.center[j]) * (slope / encoding.sd[j])
        key += np.where(term == term, term, slope / 3)
    return table.take(evenly_spaced(key, table.counts, table.labels, most), weighted=False)


def evenly_spaced(
    key: Float[np.ndarray, " row"],
    counts: Float[np.ndarray, " row"],
    labels: Int[np.ndarray, " row"] | None,
    most: int,
) -> Int[np.ndarray, " taken"]:
    """Return about ``most`` rows or fewer, at equal steps of weight in the order of ``key``."""
    order = np.argsort(key)

    def spaced(counts: np.ndarray, most: int) -> np.ndarray:
        totals = np.cumsum(counts[order])
        size = min(most, max(round(totals[-1]), np.count_nonzero(counts)))
        return order[np.searchsorted(totals, (np.arange(size) + 0.5) * totals[-1] / max(size, 1))]

    rows = spaced(counts, most)
    if labels is not None and len(rows) == most:
        # However few, the labelled rows decide which component is which.
        known = (counts * (labels == label) for label in range(labels.max() + 1))
        rows = np.concatenate([rows, *(spaced(counts, 20) for counts in known)])
    return rows
