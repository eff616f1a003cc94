"""A corpus cut into the shards that one sweep updates side by side, in memory or on Dask."""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from ppl_models.execution.parts import Parts
from ppl_models.execution.runtime import on_device
from ppl_models.execution.workers import in_parallel, n_cores
from ppl_models.results.partitioned import Partitioned
from ppl_models.topics.sweeps import Shard
from ppl_models.topics.tiles import Tiler, padded

# Nonzeros x topics: the most in one compiled call, and the least that is worth a core of its own.
_MOST_WORK, _LEAST_WORK = 4e8, 2e5


class Cutter(NamedTuple):
    """Responses are standardised by ``origin`` and ``unit``, and ``masks`` picks a few of them."""

    n_topics: int
    n_words: int
    dtype: Any
    origin: Any = 0.0
    unit: Any = 1.0
    masks: Any = slice(0)

    def shard(
        self,
        tiler: Tiler,
        y: np.ndarray,
        observed: np.ndarray,
        rows: np.ndarray,
        shape: tuple[int, int],
    ) -> Shard:
        y, observed = (
            np.where(observed[rows], (y[rows] - self.origin) / self.unit, 0),
            observed[rows] * 1.0,
        )
        parts = (padded(part, shape[1]) for part in (y, observed, observed[:, self.masks]))
        return Shard(tiler.tiles(rows, shape), *parts)

    def cut(
        self, tiler: Tiler, y: np.ndarray, observed: np.ndarray, cores: int
    ) -> tuple[list[Shard], list[np.ndarray]]:
        """Shards of one shape, a multiple of ``cores`` in number, and the documents of each."""
        work = tiler.counts.nnz * self.n_topics
        runs = tiler.split(cores * int(work // (cores * _MOST_WORK) + 1))
        shape = tiler.shape_for(runs)
        return in_parallel(lambda rows: self.shard(tiler, y, observed, rows, shape), runs), runs


def _cut_part(part: Any, cutter: Cutter) -> list[Shard]:
    *arrays, y, observed = part
    counts = scipy.sparse.csr_array(tuple(arrays), (len(y), cutter.n_words))
    return cutter.cut(Tiler(counts, cutter.n_topics, cutter.dtype), y, observed, 1)[0]


class Sharded:
    """``rows`` are each shard's documents, where the corpus is in memory."""

    def __init__(self, collapsed: Any, n_starts: int) -> None:
        self.collapsed, bound = collapsed, collapsed.bound
        if isinstance(bound, Partitioned):
            self.parts: Parts = bound.prepared.spread(_cut_part, collapsed.cutter).kept()
            return
        # Each shard fills a words x topics array of its own, which must be worth its while.
        useful = min(collapsed.work // _LEAST_WORK, bound.corpus.nnz // (4 * bound.corpus.shape[1]))
        cores = int(np.clip(useful, 1, n_cores())) if n_starts == 1 else 1
        shards, self.rows = collapsed.cutter.cut(collapsed.tiler, bound.y, bound.observed, cores)
        self.parts = Parts(on_device(shards.pop(0)) for _ in self.rows)
