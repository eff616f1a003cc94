"""Divide a corpus into the parts that one sweep updates side by side, in memory or on Dask."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse

from ppl_models.execution.parts import Parts
from ppl_models.execution.runtime import on_device
from ppl_models.execution.workers import in_parallel, n_cores
from ppl_models.results.partitioned import Partitioned
from ppl_models.topics.bound import BoundTopics
from ppl_models.topics.collapsed.documents import CorpusPart
from ppl_models.topics.kernel.tiles import Tiler, padded

# Nonzeros x topics: the most in one compiled call, and the least that is worth a core of its own.
_MOST_WORK, _LEAST_WORK = 4e8, 2e5


class PartLayout(NamedTuple):
    """How documents become a `CorpusPart`. ``tables`` are their y, observed and terms."""

    n_topics: int
    n_words: int
    dtype: type[np.floating]

    def part(
        self, tiler: Tiler, tables: Sequence[np.ndarray], rows: np.ndarray, shape: tuple[int, int]
    ) -> CorpusPart:
        return CorpusPart(tiler.tiles(rows, shape), *(padded(t[rows], shape[1]) for t in tables))

    def cut(
        self, counts: scipy.sparse.csr_array, tables: Sequence[np.ndarray], cores: int
    ) -> tuple[list[CorpusPart], list[np.ndarray]]:
        """Return parts of one shape, a multiple of ``cores`` in number, and the rows of each."""
        tiler, work = Tiler(counts, self.n_topics, self.dtype), counts.nnz * self.n_topics
        rows = tiler.split(cores * int(work // (cores * _MOST_WORK) + 1))
        shape = tiler.shape_for(rows)
        return in_parallel(lambda own: self.part(tiler, tables, own, shape), rows), rows


class DividedCorpus(NamedTuple):
    """The parts of a corpus. ``rows`` lists each one's documents, and is empty on Dask."""

    parts: Parts
    rows: list[np.ndarray]


def divide(
    problem: BoundTopics | Partitioned[BoundTopics], layout: PartLayout, n_starts: int
) -> DividedCorpus:
    """Lay a corpus out. A lone start gets a part for each core; several starts fill the cores."""
    if isinstance(problem, Partitioned):
        return DividedCorpus(problem.prepared.flat_map(_cut_partition, layout).kept(), [])
    # Each part fills a words x topics array of its own, which must be worth its while.
    counts = problem.corpus.counts
    useful = min(counts.nnz * layout.n_topics // _LEAST_WORK, counts.nnz // (4 * layout.n_words))
    cores = int(np.clip(useful, 1, n_cores())) if n_starts == 1 else 1
    parts, rows = layout.cut(counts, problem.tables, cores)
    return DividedCorpus(Parts(on_device(parts.pop(0)) for _ in rows), rows)


def _cut_partition(arrays: tuple[np.ndarray, ...], layout: PartLayout) -> list[CorpusPart]:
    counts = scipy.sparse.csr_array(arrays[:3], (len(arrays[3]), layout.n_words))
    return layout.cut(counts, arrays[3:], 1)[0]
