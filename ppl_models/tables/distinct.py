"""The distinct rows of a table, so that what depends on a row alone is computed once for each."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from jaxtyping import Int

# A column with ties nearly always shows one among its first so many values.
_FIRST_VALUES = 1024


def _all_differ(vector: np.ndarray) -> bool:
    """Whether no two values are equal or missing. Sorting is several times faster than hashing."""
    return bool((np.diff(np.sort(vector)) > 0).all())


def _coded(vector: np.ndarray) -> tuple[Int[np.ndarray, " row"], int]:
    """Integer codes that are equal where the values are, and a number above the largest."""
    if vector.dtype == np.int32 and vector.min(initial=0) >= 0:
        return vector, int(vector.max(initial=0)) + 1
    codes, distinct = pd.factorize(vector, use_na_sentinel=False)
    return codes, len(distinct)


def distinct_rows(
    columns: Iterable[np.ndarray],
) -> tuple[Int[np.ndarray, " distinct"], Int[np.ndarray, " row"]]:
    """Find the distinct rows of some vectors and matrices, laid side by side.

    Returns the position of one example of each distinct row, and each row's place among those.
    """
    vectors = [vector for part in columns for vector in (part.T if part.ndim > 1 else [part])]
    n_rows = len(vectors[0])
    codes, n_codes = np.zeros(n_rows, np.int64), 1
    for vector in vectors:
        if vector.dtype.kind == "f" and _all_differ(vector[:_FIRST_VALUES]) and _all_differ(vector):
            return np.arange(n_rows), np.arange(n_rows, dtype=np.int32)
        own, size = _coded(vector)
        # The columns are digits of one number, which is renumbered before it can overflow.
        if n_codes * size >= 2**63:
            codes, n_codes = pd.factorize(codes)[0], n_rows
        codes, n_codes = codes * size + own, n_codes * size
    codes = pd.factorize(codes)[0]
    examples = np.zeros(codes.max(initial=-1) + 1, np.intp)
    examples[codes] = np.arange(len(codes))
    return examples, codes.astype(np.int32)
