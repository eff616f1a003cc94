"""Bind a mixture to a Dask DataFrame, learning its columns over all the partitions."""

import functools
from collections.abc import Hashable, Mapping
from typing import Any

import dask.dataframe as dd
import numpy as np
import pandas as pd

from ppl_models.core.errors import DataError
from ppl_models.execution.parts import Parts
from ppl_models.mixture.bound import SEARCH_ROWS, BoundMixture
from ppl_models.mixture.data import (
    MixtureEncoding,
    MixtureTable,
    components_of,
    encoding_of,
    measured,
    representative,
    table_of,
)
from ppl_models.mixture.specification import MixtureSpecification
from ppl_models.results.partitioned import Partitioned, Rows, kept_frames
from ppl_models.tables import columns, statistics
from ppl_models.tables.partitions import Partitions, as_dask_frame, joined


def _name_of(data: Any) -> Hashable:
    """The name that pandas gives to the one column of a Series or a vector."""
    return data.name if isinstance(data, dd.Series) and data.name is not None else 0


def require_names(roles: Mapping[str, Hashable]) -> None:
    """Refuse weights or labels that are not given as a column."""
    for role, given in roles.items():
        if not columns.is_name(given):
            raise DataError(f"With a Dask DataFrame, {role} must name one of its columns.")


def components_in(frames: Parts, labels: Hashable, count: int) -> tuple[Hashable, ...]:
    """Return the components' names, from the column of known ``labels`` if there is one."""
    if labels is None:
        return tuple(range(count))
    return components_of(joined(frames.map(columns.distinct, labels, count + 2))[labels], count)


def partitions(
    model: MixtureSpecification, data: Any, fitted: BoundMixture | None, **roles: Hashable
) -> Partitions:
    """Describe the partitions of training data, or of new data for a ``fitted`` model."""
    require_names(roles)
    names = fitted.encoding.columns if fitted else model.columns
    frame = as_dask_frame(data, names[0] if names else _name_of(data))
    # As in memory, columns without names go by position.
    unnamed = not isinstance(data, dd.DataFrame) or names == tuple(range(len(frame.columns)))
    if (
        fitted
        and names
        and unnamed
        and len(names) == len(frame.columns)
        and {*names} != {*frame.columns}
    ):
        frame = frame.rename(columns=dict(zip(frame.columns, names, strict=True)))
    return Partitions(frame, [*names, *roles.values()] if names else None, None)


def _columns(
    frame: pd.DataFrame, names: tuple[Hashable, ...], weights: Hashable
) -> statistics.Columns:
    table = table_of(frame, names, (), weights, None, training=True)
    return table.values, table.weights


def _sample(
    frame: pd.DataFrame, encoding: MixtureEncoding, roles: dict[str, Hashable], share: float
) -> MixtureTable:
    return representative(encoding.read(frame, **roles), encoding, int(share * len(frame)) + 1)


def bind(
    model: MixtureSpecification, source: Partitions, **roles: Hashable
) -> Partitioned[BoundMixture]:
    """Learn the encoding from all the partitions, and take a sample of rows for the starts."""
    frames, n_rows = kept_frames(source)
    names = tuple(model.columns or frames.map(measured, list(roles.values()))[0])
    model.require_columns(names)
    components = components_in(frames, roles.get("labels"), model.sizes[0])
    parts = frames.derive(_columns, names, roles.get("weights"))
    encoding = encoding_of(parts, model.structure, names, "frame", components)
    template = BoundMixture(model, encoding, None)
    samples = frames.map(_sample, template.encoding, roles, SEARCH_ROWS / n_rows)
    values = np.hstack([sample.values for sample in samples])
    labels = np.hstack([sample.labels for sample in samples]) if "labels" in roles else None
    sample = template.with_table(MixtureTable(values, pd.RangeIndex(values.shape[1]), None, labels))
    rows = Rows(source, functools.partial(template.on_partition, **roles))
    return Partitioned.of(template, rows, frames, sample)
