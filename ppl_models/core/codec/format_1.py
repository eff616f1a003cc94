"""Builders for the tags that only files of format 1 have."""

import re

import numpy as np
import pandas as pd

from ppl_models.core.codec import frames
from ppl_models.core.codec.tagged import Builders

_DICTIONARY = re.compile(r"dictionary<values=(.+), indices=(\w+), ordered=([01])>\[pyarrow\]")


def _coded_column(codes: np.ndarray, distinct: list[object], dtype: str) -> frames.Column:
    """A column whose dtype is given by its printed name, which pandas cannot always read back."""
    if match := _DICTIONARY.fullmatch(dtype):
        import pyarrow as pa

        # To pandas, "string[pyarrow]" names a type of its own, and "utf8[pyarrow]" Arrow's.
        name = "utf8" if match[1] == "string" else match[1]
        values = _coded_column(np.arange(len(distinct)), distinct, f"{name}[pyarrow]")
        indices = pa.array(codes, match[2], mask=codes < 0)
        return pd.arrays.ArrowExtensionArray(
            pa.DictionaryArray.from_arrays(indices, pa.array(values), ordered=match[3] == "1")
        )
    values = pd.Series([*distinct, None], dtype=object)
    if dtype == "object":
        return values.to_numpy()[codes]
    try:
        return values.astype(dtype).array[codes]
    except (TypeError, ValueError, NotImplementedError):
        # The values are all there, so they take the dtype that pandas gives them by default.
        if dtype.startswith("datetime64"):
            return pd.to_datetime(values, utc=True).array[codes]
        return pd.Series(distinct).array.take(codes, allow_fill=True)


BUILDERS: Builders = {
    "frame": lambda names, columns, index: frames.table(pd.Index(names), columns, index),
    "coded_column": _coded_column,
    "labels": lambda shape, items: np.fromiter(items, object, len(items)).reshape(shape),
    "timestamp": pd.Timestamp,
    "timedelta": pd.Timedelta,
}
