"""Lay sparse counts out for the kernel: nonzeros in tiles, tiles in blocks, documents in parts."""

import itertools
from typing import NamedTuple

import numpy as np
import scipy.sparse
from jax import Array
from jaxtyping import Float, Int
from numpy.typing import DTypeLike

from ppl_models.execution import hardware

# The size of a block's [tile, slot, topic] temporaries, which must stay in the core's own cache.
_BLOCK_ENTRIES = {"float32": 2**15, "float64": 2**12}
_LEAST_BLOCKS = 64


class Tiles(NamedTuple):
    """Each tile holds nonzeros of one document, its owner. Unused slots have a count of zero."""

    words: Int[np.ndarray | Array, "block tile slot"]
    counts: Float[np.ndarray | Array, "block tile slot"]
    owners: Int[np.ndarray | Array, "block tile"]
    n_blocks: np.int32 | Array
    lengths: Float[np.ndarray | Array, " document"]


def rounded_up(size: int, least: int) -> int:
    """One of four sizes per doubling, so that similar data compiles nothing new."""
    step = max(least, 2 ** (int(size).bit_length() - 3))
    return int(max(1, -(-size // step)) * step)


class Tiler:
    """Cuts any rows of one matrix into tiles of one width."""

    def __init__(self, counts: scipy.sparse.csr_array, n_topics: int, dtype: DTypeLike) -> None:
        self.counts, self.dtype = counts, dtype
        self.width = 16 if counts.nnz > 40 * counts.shape[0] else 8
        height = _BLOCK_ENTRIES[np.dtype(dtype).name] // (self.width * n_topics)
        height = int(np.clip(height, 16, 128))
        widened = min(
            height * hardware.sizes().widening, counts.nnz // (_LEAST_BLOCKS * self.width)
        )
        self.height = hardware.power_below(max(height, widened))

    def _n_tiles(self, rows: np.ndarray) -> np.ndarray:
        return -(-(self.counts.indptr[rows + 1] - self.counts.indptr[rows]) // self.width)

    def split(self, n_parts: int, most_documents: int | None = None) -> list[np.ndarray]:
        """Divide the documents into consecutive parts with about equally many tiles."""
        rows = np.arange(self.counts.shape[0])
        work = np.cumsum(self._n_tiles(rows) + 1)
        cuts = np.unique(np.searchsorted(work, np.linspace(0, work[-1], n_parts + 1), "right"))
        step = most_documents or len(rows)
        return [
            rows[start : min(start + step, end)]
            for first, end in itertools.pairwise(cuts)
            for start in range(first, end, step)
        ]

    def shape_for(
        self, parts: list[np.ndarray], least_blocks: int = _LEAST_BLOCKS
    ) -> tuple[int, int]:
        """Numbers of blocks and documents that leave room for any of ``parts``."""
        blocks = max(-(-self._n_tiles(rows).sum() // self.height) for rows in parts)
        return rounded_up(blocks, least_blocks), rounded_up(max(map(len, parts)), 256)

    def tiles(self, rows: np.ndarray | None = None, shape: tuple[int, int] | None = None) -> Tiles:
        """Some documents, or all, padded to ``shape`` with tiles that the kernel never visits."""
        counts = self.counts if rows is None else self.counts[rows]
        sizes = np.diff(counts.indptr)
        n_tiles = -(-sizes // self.width)
        used = -(-n_tiles.sum() // self.height)
        n_blocks, n_documents = shape or (max(used, 1), len(sizes))
        grid = (n_blocks, self.height, self.width)
        words, weights = np.zeros(grid, np.int32), np.zeros(grid, self.dtype)
        first_slots = (np.cumsum(n_tiles) - n_tiles) * self.width
        slots = np.repeat(first_slots - counts.indptr[:-1], sizes) + np.arange(counts.nnz)
        words.reshape(-1)[slots], weights.reshape(-1)[slots] = counts.indices, counts.data
        owners, lengths = np.zeros(grid[:2], np.int32), np.zeros(n_documents, self.dtype)
        owners.reshape(-1)[: n_tiles.sum()] = np.repeat(np.arange(len(sizes)), n_tiles)
        lengths[: len(sizes)] = counts.sum(1, dtype=np.int64)
        return Tiles(words, weights, owners, np.int32(used), lengths)


def padded(rows: np.ndarray, n_documents: int, fill: float = 0) -> np.ndarray:
    """Per-document values, with ``fill`` for the documents that pad a part."""
    spare = np.full((n_documents - len(rows), *rows.shape[1:]), fill, rows.dtype)
    return np.concatenate([rows, spare])
