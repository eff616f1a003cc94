"""Rows laid out in the kernel's blocks: the one argument of the programs.

Nothing is computed twice. A channel's density is computed once for each of its distinct rows, rows
that agree in every channel are counted once, and items with few answers are bundled, so that one
lookup gives the density of several answers together.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from ppl_models.core.arrays import bucket, padded, static
from ppl_models.core.parameters import Parameter
from ppl_models.core.parameters.base import Numbers
from ppl_models.execution import hardware
from ppl_models.execution.stacks import aligned_zeros
from ppl_models.mixture.general.kernel import UnitBlocks
from ppl_models.mixture.general.reading import is_least_squares
from ppl_models.mixture.general.rows import UnitRows
from ppl_models.mixture.general.specification import GeneralSpecification
from ppl_models.observations.channel import Channel, ChannelRows
from ppl_models.observations.distinct import distinct_table
from ppl_models.regression.predictor import DesignRows
from ppl_models.regression.probabilities import LabelProbabilities
from ppl_models.tables.distinct import distinct_rows

# The most rows in a block, and answer patterns in a bundle, that stay in the cache.
_WIDTH, _MOST_PATTERNS = 1024, 1024
# A bundle saves work only if each of its patterns serves about this many rows.
_ROWS_PER_PATTERN = 32

type Codes = Int[np.ndarray, " row"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class PreparedUnits:
    """The priors and the data.

    Attributes
    ----------
    tables
        Each channel's distinct rows; None where its symbols or the kernel's residuals serve.
    patterns
        For each answer pattern of each bundle, the entries that it adds up. The entries are those
        of the channels end to end, then one of zero, and then these patterns.
    membership, known
        The covariates and the known component of each of the kernel's choices.
    weight
        Scales the likelihood of a minibatch.
    plain, n_groups, is_weighted
        The same data row by row for the enumerated program, which only `Model.prepare` adds.
    """

    parameters: dict[str, Parameter]
    blocks: UnitBlocks
    tables: tuple[ChannelRows | None, ...]
    patterns: Int[Numbers, "pattern item"]
    membership: DesignRows | None
    known: Int[Numbers, " choice"] | None
    weight: Float[np.ndarray, ""]
    mixing: LabelProbabilities = static()
    channels: tuple[Channel, ...] = static()
    plain: UnitRows | None = None
    n_groups: int = static(default=0)
    is_weighted: bool = static(default=False)

    @property
    def work(self) -> int:
        """About how many multiplications a pass of the kernel takes for each component."""
        blocks = self.blocks
        products = sum(np.shape(data)[1] ** 2 for data in blocks.regressions)
        return blocks.weights.size * (20 + 3 * len(blocks.lookups) + products)

    def split(self, count: int) -> list["PreparedUnits"]:
        """At most ``count`` ranges of the blocks, each with all the tables."""
        size = -(-len(self.blocks.weights) // count)
        ranges = (itemgetter(slice(i, i + size)) for i in range(0, len(self.blocks.weights), size))
        return [replace(self, blocks=jax.tree.map(own, self.blocks)) for own in ranges]


class Places(NamedTuple):
    """Where the kernel has each of the user's rows, and each of the units."""

    rows: Codes
    units: Int[np.ndarray, " unit"]


class _Lookup(NamedTuple):
    """Each row's place among ``size`` entries."""

    codes: Codes
    size: int


def _entries(
    channel: Channel, table: ChannelRows, parameters: dict[str, Parameter], at_least: int
) -> tuple[ChannelRows | None, _Lookup]:
    if channel.is_fused:
        n_symbols = channel.pick(parameters)["probs"].shape[-1]
        return None, _Lookup(np.fmin(table.y[:, 0], n_symbols).astype(np.int32), n_symbols + 1)
    distinct, codes, _ = distinct_table(table, at_least)
    return distinct, _Lookup(codes, len(distinct.y))


def _bundled(lookups: Sequence[_Lookup], n_rows: int) -> tuple[list[Codes], np.ndarray]:
    """Each row's entry for each bundle of channels, and the bundles' ``patterns``."""
    most, bundles = min(n_rows // _ROWS_PER_PATTERN, _MOST_PATTERNS), list[list[int]]()
    for i in np.argsort([lookup.size for lookup in lookups], kind="stable").tolist():
        if bundles and math.prod(lookups[j].size for j in (*bundles[-1], i)) <= most:
            bundles[-1].append(i)
        else:
            bundles.append([i])
    offsets = np.cumsum([0, *(lookup.size for lookup in lookups)], dtype=np.int32)
    zero, width = int(offsets[-1]), max(map(len, bundles), default=1)
    codes, patterns = [], np.zeros((0, width), np.int32)
    for bundle in bundles:
        joint = lookups[bundle[0]].codes
        if len(bundle) == 1:
            codes.append(joint + offsets[bundle[0]])
            continue
        for i in bundle[1:]:
            joint = joint * lookups[i].size + lookups[i].codes
        codes.append(joint + (zero + 1 + len(patterns)))
        every = np.indices([lookups[i].size for i in bundle], np.int32).reshape(len(bundle), -1)
        spare = (0, 0), (0, width - len(bundle))
        own = np.pad(every.T + offsets[bundle], spare, constant_values=zero)
        patterns = np.concatenate([patterns, own])
    return codes, patterns


def _regression(table: ChannelRows) -> list[Float[np.ndarray, " row"]]:
    """The terms, the response, and whether it is observed; all zero where it is not."""
    y = table.y[:, 0]
    seen = ~np.isnan(y)
    parts = [*(table.designs["loc"].T if table.designs else [seen]), y, seen]
    return parts if seen.all() else [np.where(seen, part, 0) for part in parts]


def _block_shape(n_rows: int, *, whole: bool) -> tuple[int, int]:
    """Return the number of blocks and their width, rounded so that few shapes compile."""
    widest = _WIDTH * hardware.sizes().widening
    width = min(bucket(n_rows, 128), widest)
    n_blocks = -(-n_rows // width)
    step = hardware.power_below(n_blocks / 8)
    n_blocks = -(-n_blocks // step) * step
    return (1, n_blocks * width) if whole else (n_blocks, width)


def _in_blocks(vectors: Sequence[np.ndarray], shape: tuple[int, int], dtype: type) -> np.ndarray:
    """Cut vectors into a ``[block, vector, row]`` array, padded with zeros."""
    blocks = aligned_zeros((shape[0], len(vectors), shape[1]), dtype)
    n_full, rest = divmod(len(vectors[0]), shape[1])
    for i, vector in enumerate(vectors):
        blocks[:n_full, i] = vector[: n_full * shape[1]].reshape(n_full, shape[1])
        if rest:
            blocks[n_full, i, :rest] = vector[-rest:]
    return blocks


def lay_out(
    model: GeneralSpecification, parameters: dict[str, Parameter], rows: UnitRows, room: int = 0
) -> tuple[PreparedUnits, Places]:
    """Lay ``rows`` out for the kernel, and return where each row and unit went.

    Arrays are padded to ``room`` rows, so that minibatches no larger than that all have one shape.
    """
    tables, lookups, regressions = list[ChannelRows | None](), [], []
    for channel, table in zip(model.channels, rows.tables, strict=True):
        if is_least_squares(channel):
            tables.append(None)
            regressions.append(_regression(table))
        else:
            distinct, lookup = _entries(channel, table, parameters, room + 1)
            tables.append(distinct)
            lookups.append(lookup)

    choice, (membership, known) = None, (rows.membership, rows.known)
    if membership is not None or known is not None:
        examples, choice = distinct_rows(jax.tree.leaves((membership, known)))
        membership, known = jax.tree.map(
            lambda part: padded(part[examples], room), (membership, known)
        )

    weights = rows.unit_weights
    kept: slice | np.ndarray = slice(None)
    places = Places(np.arange(rows.n_rows), np.arange(rows.n_units))
    if rows.group is None:
        # Responses come first, since a continuous one shows at once that no row repeats.
        examples, pattern = distinct_rows(
            [
                *(part for each in regressions for part in (each[-2], each[-1], *each[:-2])),
                *(lookup.codes for lookup in lookups),
                *([] if choice is None else [choice]),
            ]
        )
        if len(examples) < rows.n_rows:
            weights, kept, places = (
                np.bincount(pattern, weights),
                examples,
                Places(pattern, pattern),
            )
    n_kept = len(weights) if rows.group is None else rows.n_rows
    by_row = _block_shape(max(n_kept, room), whole=rows.group is not None)
    by_unit = _block_shape(max(len(weights), room), whole=rows.group is not None)
    codes, patterns = _bundled(lookups, math.prod(by_row))

    def cut(vector: np.ndarray, shape: tuple[int, int], dtype: type = np.int32) -> np.ndarray:
        return _in_blocks([vector], shape, dtype)[:, 0]

    blocks = UnitBlocks(
        cut(weights, by_unit, float),
        None if choice is None else cut(choice[kept], by_unit),
        tuple(cut(own[kept], by_row) for own in codes),
        tuple(_in_blocks([part[kept] for part in each], by_row, float) for each in regressions),
    )
    if rows.group is not None:
        repeats = cut(rows.weights, by_row, float)
        blocks = blocks._replace(group=cut(rows.group, by_row), repeats=repeats)
    arrays = blocks, tuple(tables), patterns, membership, known, np.ones(())
    return PreparedUnits(parameters, *arrays, model.mixing, model.channels), places
