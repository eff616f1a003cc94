"""A table laid out in the kernel's blocks, and the one argument of the NumPyro programs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from ppl_models.core.arrays import namespace, static
from ppl_models.core.parameters import Parameter, Values
from ppl_models.execution import hardware
from ppl_models.execution.stacks import aligned_zeros
from ppl_models.mixture.data import Table
from ppl_models.mixture.kernel import Blocks
from ppl_models.mixture.layers import Layer

_TILE_SIZES = (1, 4, 16, 64)
_BLOCK_ENTRIES = 2**21
_SMALL = 4096


class Plain(NamedTuple):
    """The unpadded table, for the textbook program. ``seen`` is None if no cell is missing."""

    y: Float[np.ndarray, "row column"]
    seen: np.ndarray | None
    weights: np.ndarray | None
    labels: np.ndarray | None


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Prepared:
    """``groups`` holds the complete rows, the incomplete ones, or both.

    ``structure`` is ``"deep"`` or a kind of covariance, and ``weight`` multiplies the likelihood.
    """

    parameters: Mapping[str, Parameter]
    groups: tuple[Blocks, ...]
    weight: Float[np.ndarray, ""]
    plain: Plain | None
    structure: str = static()

    def layers(self, values: Values) -> list[Layer]:
        """The layers of rows measured from the blocks' origin."""
        return layers_of(values, self.structure, self.groups[0].origin)


def layer_names(number: int) -> tuple[str, ...]:
    return tuple(f"{field}_{number}" for field in Layer._fields)


def layers_of(values: Values, structure: str, origin: Any = 0.0) -> list[Layer]:
    """Named parameters as layers."""
    if structure == "deep":
        first, *rest = (
            Layer(*(values[name] for name in layer_names(number + 1)))
            for number in range(len(values) // len(Layer._fields))
        )
        return [first._replace(loc=first.loc - origin), *rest]
    loc, noise = values["loc"] - origin, values["covariance"]
    xp = namespace(loc, noise)
    if structure == "tied":
        noise = xp.broadcast_to(noise, (len(loc), *noise.shape))
    elif structure == "spherical":
        noise = xp.broadcast_to(noise[:, None], loc.shape)
    return [Layer(values["weights"], loc, np.zeros((*loc.shape, 0)), noise)]


class Placement(NamedTuple):
    """Which rows a group holds, the cell of each, and the shape of one block's cells."""

    rows: Int[np.ndarray, " row"]
    cells: Int[np.ndarray, " row"]
    shape: tuple[int, ...]


def block_width(n_rows: int, n_columns: int, n_paths: int, quadratic: bool) -> int:
    """Rows per block, so that a block's temporaries stay in the cache."""
    widest = 256
    if quadratic and n_rows > _SMALL:
        widest = min(max(2**15 // (n_columns**2 // 2 + n_columns + 3 * n_paths), 128), 1024)
    width = max(min(widest, _BLOCK_ENTRIES // (n_paths * n_columns)), 8)
    return hardware.power_below(max(width, min(width * hardware.sizes().widening, n_rows)))


def place_complete(table: Table, width: int) -> Placement:
    rows = np.flatnonzero(table.n_missing == 0)
    return Placement(rows, rows if len(rows) == len(table) else np.arange(len(rows)), (width,))


def place_incomplete(table: Table, tile_entries: int, shape: tuple[int, ...] = ()) -> Placement:
    """Rows that lack the same columns share a tile, and so a factorisation of ``tile_entries``."""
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
    return int(placement.cells[-1]) // math.prod(placement.shape) + 1 if len(placement.rows) else 0


def lay_out(
    table: Table, placement: Placement, origin: np.ndarray, n_labels: int, at_least: int = 0
) -> Blocks:
    """Spare blocks keep the shapes few, and are never read."""
    rows, cells, shape = placement
    used = blocks_needed(placement)
    in_place = len(rows) == len(table) and len(shape) == 1

    def arranged(per_row: np.ndarray, fill: Any) -> np.ndarray:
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


def split(data: Prepared, count: int) -> list[Prepared]:
    """Equal runs of each group's blocks. They share the arrays, and so one compilation."""
    cuts = [
        np.linspace(0, np.asarray(group.used)[1], count + 1).astype(int) for group in data.groups
    ]
    pairs = list(zip(data.groups, cuts, strict=True))
    return [
        replace(data, groups=tuple(replace(group, used=own[i : i + 2]) for group, own in pairs))
        for i in range(count)
    ]


def by_features(data: Prepared) -> Prepared:
    """The same rows, with the complete ones read through their quadratic features."""
    groups = tuple(replace(group, quadratic=not group.has_gaps) for group in data.groups)
    return replace(data, groups=groups)
