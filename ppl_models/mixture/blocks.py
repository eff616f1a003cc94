"""Lay a table out in the kernel's blocks."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from ppl_models.execution import hardware
from ppl_models.execution.stacks import aligned_zeros
from ppl_models.mixture.data import MixtureTable
from ppl_models.mixture.gaussian.kernel import Blocks

_TILE_SIZES = (1, 4, 16, 64)
_BLOCK_ENTRIES = 2**21
_SMALL = 4096


class Placement(NamedTuple):
    """Where a group's ``rows`` go: the flat position of each, in blocks of this ``shape``."""

    rows: Int[np.ndarray, " row"]
    cells: Int[np.ndarray, " row"]
    shape: tuple[int, ...]


def block_width(n_rows: int, n_columns: int, n_paths: int, quadratic: bool) -> int:
    """Return the rows per block that keep a block's temporary arrays in the cache."""
    widest = 256
    if quadratic and n_rows > _SMALL:
        widest = min(max(2**15 // (n_columns**2 // 2 + n_columns + 3 * n_paths), 128), 1024)
    width = max(min(widest, _BLOCK_ENTRIES // (n_paths * n_columns)), 8)
    return hardware.power_below(max(width, min(width * hardware.sizes().widening, n_rows)))


def place_complete(table: MixtureTable, width: int) -> Placement:
    """Place the complete rows in order, ``width`` to a block."""
    rows = np.flatnonzero(table.n_missing == 0)
    return Placement(rows, rows if len(rows) == len(table) else np.arange(len(rows)), (width,))


def place_incomplete(
    table: MixtureTable, tile_entries: int, shape: tuple[int, ...] = ()
) -> Placement:
    """Put rows that lack the same columns in one tile, where they share a factorisation.

    One factorisation holds ``tile_entries`` numbers. ``shape`` is the number of tiles in a block
    and of rows in a tile; by default it is the one that needs the least work.
    """
    rows = np.flatnonzero(table.n_missing)
    patterns = np.ascontiguousarray(np.packbits(np.isnan(table.values)[:, rows], 0).T)
    _, pattern, sizes = np.unique(
        patterns.view(f"V{patterns.shape[1]}")[:, 0], return_inverse=True, return_counts=True
    )
    if not shape:
        # A factorisation costs about as much as scoring 24 rows.
        size = min(_TILE_SIZES, key=lambda size: np.ceil(sizes / size).sum() * (24 + size))
        shape = max(1, min(128 // size, _BLOCK_ENTRIES // (8 * tile_entries))), size
    padding = -sizes % shape[1]
    cells = np.arange(len(rows)) + np.repeat(np.cumsum(padding) - padding, sizes)
    return Placement(rows[np.argsort(pattern, kind="stable")], cells, shape)


def blocks_needed(placement: Placement) -> int:
    """Return the number of blocks up to the last one that holds a row."""
    return int(placement.cells[-1]) // math.prod(placement.shape) + 1 if len(placement.rows) else 0


def lay_out(
    table: MixtureTable, placement: Placement, origin: np.ndarray, n_labels: int, at_least: int = 0
) -> Blocks:
    """Copy the rows into the blocks that ``placement`` describes.

    The number of blocks is rounded up to a power of two that is ``at_least`` so large, so that few
    shapes are compiled. The spare blocks are never read.
    """
    rows, cells, shape = placement
    used = blocks_needed(placement)
    in_place = len(rows) == len(table) and len(shape) == 1

    def arranged(per_row: np.ndarray, fill: float) -> np.ndarray:
        flat = np.full(used * math.prod(shape), fill, per_row.dtype)
        flat[slice(len(rows)) if len(shape) == 1 else cells] = (
            per_row if in_place else per_row.take(rows)
        )
        return flat.reshape(used, *shape)

    room = max(4, 2 ** math.ceil(math.log2(max(used, at_least, 1))))
    if in_place and not at_least:
        # A second copy of the table would be most of a large fit's memory.
        table.padded[:, len(table) : used * shape[0]] = origin[:, None]
        y = table.padded.reshape(len(origin), -1, *shape)
    else:
        y = aligned_zeros((len(origin), room, *shape))
        for column, blocks, fill in zip(table.values, y, origin, strict=True):
            blocks[:used] = arranged(column, fill)
    weight = aligned_zeros(y.shape[1:])
    weight[:used], label = arranged(table.counts, 0), None
    if table.labels is not None:
        label = np.zeros(weight.shape, np.int32)
        label[:used] = arranged(table.labels, -1)
    weighted = table.weights is not None
    return Blocks(y, weight, label, origin, np.array([0, used]), n_labels, weighted, False)
