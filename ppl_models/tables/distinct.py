"""The distinct rows of a table, so that what depends on a row alone is computed once for each."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from jaxtyping import Int


def distinct_rows(
    columns: Iterable[np.ndarray],
) -> tuple[Int[np.ndarray, " distinct"], Int[np.ndarray, " row"]]:
    """One row of each kind, and each row's kind, for vectors and matrices side by side."""
    matrix = np.column_stack(list(columns))
    codes = np.zeros(len(matrix), np.int64)
    for column in matrix.T:
        column_codes, distinct = pd.factorize(column, use_na_sentinel=False)
        codes = pd.factorize(codes * len(distinct) + column_codes)[0]
    examples = np.zeros(codes.max(initial=-1) + 1, np.intp)
    examples[codes] = np.arange(len(codes))
    return examples, codes.astype(np.int32)
