"""Sums over a corpus's tokens in pure JAX, with each token's topic summed out.

`tiles` lays the counts out, `sums` adds over them, and `queries` builds on those sums to answer
questions about documents at fixed parameters.
"""

from ppl_models.topics.kernel.sums import (
    OwnShare,
    document_counts,
    expected_counts,
    moments,
    response_log_likelihood,
)
from ppl_models.topics.kernel.tiles import Tiles

__all__ = [
    "OwnShare",
    "Tiles",
    "document_counts",
    "expected_counts",
    "moments",
    "response_log_likelihood",
]
