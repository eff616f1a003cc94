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
from ppl_models.tables import columns, containers, statistics, suspects
from ppl_models.tables.labels import codes_of, labels_of

_IF_LABELS = "Leave it out by naming the measurements in columns=, or pass classes as labels=."
_QUANTILES = (np.arange(20) + 0.5) / 20
# The lower quartile of the gaps between those quantiles of a standard normal.
_NORMAL_GAP = 0.132


def _room_for(n_columns: int, n_rows: int) -> Float[np.ndarray, "column padded_row"]:
    return aligned_zeros((n_columns, 2 ** math.ceil(math.log2(max(n_rows, 1024)))))


@storable("mixture_table")
@dataclass(frozen=True, eq=False)
class Table:
    """The rows in the user's order. ``labels`` are known components, or -1."""

    values: Float[np.ndarray, "column row"]
    index: pd.Index
    weights: Float[np.ndarray, " row"] | None = None
    labels: Int[np.ndarray, " row"] | None = None

    @classmethod
    def within(cls, padded: np.ndarray, index: pd.Index, *roles: Any) -> "Table":
        """A table whose values are the first rows of ``padded``, and share its memory."""
        table = cls(padded[:, : len(index)], index, *roles)
        vars(table)["padded"] = padded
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

    def take(self, rows: Int[np.ndarray, " taken"], *, weighted: bool = True) -> "Table":
        return Table(
            self.values[:, rows],
            pd.RangeIndex(len(rows)),
            self.weights[rows] if weighted and self.weights is not None else None,
            None if self.labels is None else self.labels[rows],
        )


@storable("mixture_encoding")
@dataclass(frozen=True, eq=False)
class Encoding:
    """The training columns with their mean, sd and `local_spread`, and the first layer's labels.

    ``container`` is what held the data: a ``"frame"``, ``"series"``, ``"matrix"`` or ``"vector"``.
    """

    columns: tuple[Hashable, ...]
    container: str
    components: tuple[Hashable, ...]
    center: Float[np.ndarray, " column"]
    spread: Float[np.ndarray, " column"]
    local: Float[np.ndarray, " column"]

    @cached_property
    def order(self) -> Int[np.ndarray, " column"]:
        """The columns sorted by name, so that no result depends on how a frame arranges them."""
        keys = [(0, name) if isinstance(name, int) else (1, str(name)) for name in self.columns]
        return np.array(sorted(range(len(keys)), key=keys.__getitem__))

    def read(self, data: Any, weights: Any = None, labels: Any = None) -> Table:
        """``weights`` and ``labels`` may name other columns of a frame."""
        frame = self.named(data) if weights is None and labels is None else data
        return table_of(frame, self.columns, self.components, weights, labels)

    def named(self, data: Any) -> pd.DataFrame:
        """New data: a frame's columns are found by name, and an array's by position."""
        return columns.select_or_take(data, self.columns)

    def like(self, values: Float[np.ndarray, "row column"], index: pd.Index, container: str) -> Any:
        """Rows in the kind of container that the user gave."""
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


def _weights(column: pd.Series) -> Float[np.ndarray, " row"]:
    weights = np.array(columns.numbers(column))
    columns.refuse_rows(
        column, ~(weights >= 0), "is negative or missing", "Use 0 to leave a row out."
    )
    return weights


def components_of(column: pd.Series, count: int) -> tuple[Hashable, ...]:
    """Labels 0 to ``count - 1`` are components; any others name the first of them."""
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
    """Every column that has no other role, unless one of them only numbers the rows."""
    columns.refuse_misread_file(frame)
    names = tuple(name for name in frame.columns if name not in roles)
    for name, column in frame.items():
        if name in names and len(names) > 1:
            suspects.refuse_row_numbers(column, "If it is a measurement, name it in columns=.")
    return names


def learn(
    data: Any, names: tuple[Hashable, ...] | None, n_components: int, weights: Any, labels: Any
) -> tuple[Encoding, Table]:
    """Read training data. Without ``names``, every column that has no other role is measured."""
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
    found = profile(names, Parts([(table.values, table.weights)]))
    return Encoding(names, container, components, *found), table


def table_of(
    frame: pd.DataFrame,
    names: tuple[Hashable, ...],
    components: tuple[Hashable, ...],
    weights: Any,
    labels: Any,
    *,
    training: bool = False,
) -> Table:
    values = _numbers(frame, names, training=training)
    if weights is not None:
        weights = _weights(columns.per_row(frame, weights, "weights"))
    if labels is not None:
        labels = codes_of(columns.per_row(frame, labels, "labels"), components)
    return Table.within(values, frame.index, weights, labels)


def profile(names: tuple[Hashable, ...], parts: Parts) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each column's mean, sd and `local_spread`, from parts that are `statistics.Columns`."""
    found = statistics.moments(parts)
    if not found.count.all():
        raise DataError(
            f"Column {names[found.count.argmin()]!r} is missing in every row that counts, so "
            "nothing can be learnt of it. Drop it, or check the weights."
        )
    constant = found.low == found.high
    spread = np.where(constant, 1, np.sqrt(found.variance))
    local = map(local_spread, statistics.quantiles(parts, found, _QUANTILES), spread)
    return np.where(constant, found.low, found.mean), spread, np.array(list(local))


def local_spread(quantiles: np.ndarray, spread: float) -> float:
    """The sd of a normal as dense as the denser parts of a column.

    The sd itself grows with the distance between clusters, and a prior scaled to it would widen
    exactly those that are best separated.
    """
    gaps = np.diff(quantiles)
    gaps = gaps[gaps > 1e-12 * spread]
    local = np.quantile(gaps, 0.25) / _NORMAL_GAP if len(gaps) else spread
    return float(np.clip(local, 1e-7 * spread, spread))
