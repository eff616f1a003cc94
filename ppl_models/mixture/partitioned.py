"""Bind a mixture to a Dask DataFrame, learning its columns over all the partitions."""

import functools
from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from ppl_models.core.errors import DataError
from ppl_models.mixture.bound import PILOT, BoundMixture
from ppl_models.mixture.data import (
    Encoding,
    Table,
    components_of,
    is_name,
    measured,
    profile,
    table_of,
)
from ppl_models.mixture.starts import representative
from ppl_models.results.partitioned import Partitioned, Rows, held
from ppl_models.tables import columns, statistics
from ppl_models.tables.partitions import Partitions, as_dask_frame, joined


def partitions(model: Any, data: Any, fitted: Any, **roles: Any) -> Partitions:
    for role, given in roles.items():
        if not is_name(given):
            raise DataError(f"With a Dask DataFrame, {role} must name one of its columns.")
    names = fitted.encoding.columns if fitted else model.columns
    frame = as_dask_frame(data, names[0] if names else getattr(data, "name", None) or 0)
    # As in memory, columns without names go by position.
    unnamed = not hasattr(data, "columns") or names == tuple(range(len(frame.columns)))
    if fitted and unnamed and len(names) == len(frame.columns) and {*names} != {*frame.columns}:
        frame = frame.rename(columns=dict(zip(frame.columns, names, strict=True)))
    return Partitions(frame, names and [*names, *roles.values()], None)


def _columns(frame: pd.DataFrame, names: Any, weights: Any) -> statistics.Columns:
    table = table_of(frame, names, (), weights, None)
    return table.values, table.weights


def _sample(frame: pd.DataFrame, encoding: Encoding, roles: Any, share: float) -> Table:
    return representative(encoding.read(frame, **roles), encoding, int(share * len(frame)) + 1)


def bind(model: Any, source: Partitions, **roles: Any) -> Partitioned:
    frames, n_rows = held(source)
    names = model.columns or measured(source.frame, roles.values())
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
