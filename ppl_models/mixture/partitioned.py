"""Bind a mixture to a Dask DataFrame, learning its columns over all the partitions."""

import functools
from collections.abc import Hashable
from typing import Any

import dask.dataframe as dd
import numpy as np
import pandas as pd

from ppl_models.core.errors import DataError
from ppl_models.mixture.bound import PILOT, BoundMixture
from ppl_models.mixture.data import (
    Encoding,
    Table,
    components_of,
    measured,
    profile,
    table_of,
)
from ppl_models.mixture.starts import representative
from ppl_models.results.partitioned import Partitioned, Rows, held
from ppl_models.tables import columns, statistics
from ppl_models.tables.partitions import Partitions, as_dask_frame, joined


def _name_of(data: Any) -> Hashable:
    """The name that pandas gives to the one column of a Series or a vector."""
    return data.name if isinstance(data, dd.Series) and data.name is not None else 0


def partitions(model: Any, data: Any, fitted: Any, **roles: Any) -> Partitions:
    for role, given in roles.items():
        if not columns.is_name(given):
            raise DataError(f"With a Dask DataFrame, {role} must name one of its columns.")
    names = fitted.encoding.columns if fitted else model.columns
    frame = as_dask_frame(data, names[0] if names else _name_of(data))
    # As in memory, columns without names go by position.
    unnamed = not hasattr(data, "columns") or names == tuple(range(len(frame.columns)))
    if fitted and unnamed and len(names) == len(frame.columns) and {*names} != {*frame.columns}:
        frame = frame.rename(columns=dict(zip(frame.columns, names, strict=True)))
    return Partitions(frame, names and [*names, *roles.values()], None)


def _columns(frame: pd.DataFrame, names: Any, weights: Any) -> statistics.Columns:
    table = table_of(frame, names, (), weights, None, training=True)
    return table.values, table.weights


def _sample(frame: pd.DataFrame, encoding: Encoding, roles: Any, share: float) -> Table:
    return representative(encoding.read(frame, **roles), encoding, int(share * len(frame)) + 1)


def bind(model: Any, source: Partitions, **roles: Any) -> Partitioned:
    frames, n_rows = held(source)
    names = model.columns or frames.map(measured, list(roles.values()))[0]
    count = model.sizes[0]
    components: tuple[Hashable, ...] = tuple(range(count))
    if "labels" in roles:
        shown = joined(frames.map(columns.distinct, roles["labels"], count + 2))
        components = components_of(shown[roles["labels"]], count)
    found = profile(names, frames.derive(_columns, names, roles.get("weights")))
    template = BoundMixture(model, Encoding(names, "frame", components, *found), None)
    samples = frames.map(_sample, template.encoding, roles, PILOT / n_rows)
    values = np.hstack([sample.values for sample in samples])
    labels = np.hstack([sample.labels for sample in samples]) if "labels" in roles else None
    sample = template.with_table(Table(values, pd.RangeIndex(values.shape[1]), None, labels))
    rows = Rows(source, functools.partial(template.on_partition, **roles))
    return Partitioned.of(model.checked(template), rows, frames, sample)
