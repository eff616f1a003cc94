"""The log density and the E-step on plain ``[row, column]`` arrays, a block of rows at a time.

Rows with missing cells are first sorted by which cells they lack. A block whose rows all lack the
same ones needs one factorisation per label, and only the other blocks need one for each row.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from ppl_models.core.layouts import turned
from ppl_models.observations.multivariate_normal.conditioning import Block, ByLabel, FullNormals
from ppl_models.observations.multivariate_normal.moments import WeightedMoments

# The most rows in a block, and the most numbers in one of its temporary arrays.
_COMPLETE_ROWS, _INCOMPLETE_ROWS = 512, 64
_BLOCK_ENTRIES = 2**19


class _Blocking(NamedTuple):
    """How rows are cut into blocks. ``order`` lists them as they are laid out, if they move."""

    n_blocks: int
    width: int
    observed: Bool[Array, " row"]
    order: Int[Array, " row"] | None

    @classmethod
    def of(cls, y: Float[Array, "row column"], n_labels: int, has_missing: bool) -> "_Blocking":
        (n_rows, n_columns), missing = y.shape, jnp.isnan(y)
        if has_missing:
            widest = min(_INCOMPLETE_ROWS, _BLOCK_ENTRIES // (n_labels * n_columns**2))
            observed = ~missing.all(1)
            # Equal patterns have equal keys. Should two others share one, they only cost time.
            keys = np.random.default_rng(0).integers(1, 2**31 // n_columns, n_columns, np.int32)
            order = jnp.argsort((missing * keys).sum(1, dtype=np.int32) * observed, stable=False)
        else:
            widest = min(_COMPLETE_ROWS, _BLOCK_ENTRIES // (n_labels * n_columns))
            observed, order = ~missing[:, 0], None
        n_blocks = max(1, -(-n_rows // max(widest, 1)))
        return cls(n_blocks, max(1, -(-n_rows // n_blocks)), observed, order)

    def cut(self, rows: Float[Array, "row entry"]) -> Float[Array, "block entry width"]:
        """Lay rows out in blocks. Padding and wholly missing rows become zeros."""
        rows = jnp.where(self.observed[:, None], rows, 0)
        rows = rows if self.order is None else rows[self.order]
        padded = jnp.pad(rows, ((0, self.n_blocks * self.width - len(rows)), (0, 0)))
        return turned(padded.reshape(self.n_blocks, self.width, -1), (0, 2, 1))

    def join(self, blocks: Float[Array, "block entry width"]) -> Float[Array, "row entry"]:
        """Undo `cut`, with zeros for wholly missing rows."""
        rows = blocks.mT.reshape(-1, blocks.shape[1])[: len(self.observed)]
        if self.order is not None:
            rows = jnp.zeros_like(rows).at[self.order].set(rows, unique_indices=True)
        return jnp.where(self.observed[:, None], rows, 0)


def _by_pattern[Out](block: Block, together: Callable[[], Out], apart: Callable[[], Out]) -> Out:
    """Return ``together()`` if the rows all lack the same cells, and otherwise ``apart()``."""
    missing = jnp.isnan(block)
    return lax.cond((missing == missing[:, :1]).all(), together, apart)


def log_density(
    loc: Float[Array, "label column"],
    covariance: Float[Array, "label column column"],
    y: Float[Array, "row column"],
    *,
    has_missing: bool,
) -> Float[Array, "row label"]:
    """Return the log density of each row's observed cells under each label; 0 if it has none.

    ``y`` is NaN where missing. ``has_missing`` may be False if every row is complete or all NaN.
    """
    loc, covariance = jnp.asarray(loc), jnp.asarray(covariance)
    blocking, normals = _Blocking.of(y, len(loc), has_missing), FullNormals(loc, covariance)

    def of_complete(block: Block) -> ByLabel:
        return normals.score(block)[0]

    def of_one_pattern(block: Block) -> ByLabel:
        return FullNormals(loc, covariance, ~jnp.isnan(block[:, 0])).score(block)[0]

    def of_incomplete(block: Block) -> ByLabel:
        return _by_pattern(
            block,
            lambda: of_one_pattern(block),
            lambda: jax.vmap(of_one_pattern, 1, 1)(block[..., None])[..., 0],
        )

    # A gradient computes each block again, rather than keep every block's temporary arrays.
    of_block = jax.checkpoint(of_incomplete if has_missing else of_complete)
    return blocking.join(lax.map(of_block, blocking.cut(y)))


def expected_moments(
    loc: Float[Array, "label column"],
    covariance: Float[Array, "label column column"],
    y: Float[Array, "row column"],
    weights: Float[Array, "row label"],
    *,
    has_missing: bool,
) -> WeightedMoments:
    """Return the E-step's sums about ``loc``, in expectation over the missing cells.

    Wholly missing rows count for nothing. The arguments are those of `log_density`.
    """
    loc, covariance = jnp.asarray(loc), jnp.asarray(covariance)
    blocking = _Blocking.of(y, len(loc), has_missing)

    def of_one_pattern(block: Block, weights: ByLabel) -> WeightedMoments:
        # Complete rows use nothing of the factorisation, so the compiler drops it.
        normals = FullNormals(loc, covariance, ~jnp.isnan(block[:, 0]) if has_missing else None)
        return normals.moments(normals.sums(normals.score(block)[1], weights))

    def of_incomplete(block: Block, weights: ByLabel) -> WeightedMoments:
        def row_by_row() -> WeightedMoments:
            each = jax.vmap(of_one_pattern, 1)(block[..., None], weights[..., None])
            return jax.tree.map(lambda part: part.sum(0), each)

        return _by_pattern(block, lambda: of_one_pattern(block, weights), row_by_row)

    def add(total: WeightedMoments, part: tuple[Block, ByLabel]) -> tuple[WeightedMoments, None]:
        moments = (of_incomplete if has_missing else of_one_pattern)(*part)
        return jax.tree.map(jnp.add, total, moments), None

    shapes = (len(loc), 1, 1), (*loc.shape, 1), covariance.shape
    zero = WeightedMoments(*(jnp.zeros(shape, loc.dtype) for shape in shapes))
    return lax.scan(add, zero, (blocking.cut(y), blocking.cut(weights)))[0]
