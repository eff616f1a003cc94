"""The keys of ``by=``, and the rows that each one has."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from ppl_models.core.errors import DataError, plain
from ppl_models.tables import columns


def key_names(by: Any) -> list[Hashable]:
    return by if isinstance(by, list) else [by]


def key_codes(data: Any, by: Any) -> tuple[np.ndarray, list[Hashable]]:
    """Each row's position among the sorted keys, and those keys."""
    if not isinstance(data, pd.DataFrame):
        raise DataError("by= needs the data as a DataFrame that has the key column.")
    frame = columns.select(data, key_names(by))
    for _, column in frame.items():
        columns.refuse_rows(
            column, column.isna().to_numpy(), "is missing", "Every row needs a key."
        )
        columns.refuse_padded(column, column.unique() if column.dtype.kind == "O" else ())
    codes, keys = pd.factorize(
        pd.MultiIndex.from_frame(frame) if isinstance(by, list) else frame[by], sort=True
    )
    return codes, [plain(key) for key in keys]


def sorted_keys(keys: list[Hashable], by: Any) -> list[Hashable]:
    """The distinct keys, in the order that `key_codes` gives them."""
    rows = keys if isinstance(by, list) else [(key,) for key in keys]
    return key_codes(pd.DataFrame(rows, columns=key_names(by)), by)[1]


def key_rows(data: Any, by: Any) -> dict[Hashable, np.ndarray]:
    codes, keys = key_codes(data, by)
    return dict(
        zip(
            keys,
            np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1]),
            strict=True,
        )
    )
