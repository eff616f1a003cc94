"""Sums over the stays that a row may belong to, read from the rows already passed."""

import functools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.nn import logsumexp
from jaxtyping import Bool, Float, Int

from ppl_models.core.arrays import static
from ppl_models.core.layouts import once
from ppl_models.hmm.kernel.arithmetic import Arithmetic, Logarithmic, Vector
from ppl_models.hmm.kernel.lanes import BLOCK, Lanes
from ppl_models.hmm.kernel.stay_lengths import EXACTLY, OR_MORE, StayLengths
from ppl_models.hmm.kernel.terms import row

# By state, how many blocks of steps a sum reaches over, the present one included.
type Window = Int[Array, " state"]
# Row `BLOCK + d` is for stays of `d` rows: the chance of that length, and of a longer one.
type Chances = Float[Array, "length 2 state"]
type Sums = Float[Array, "2 state lane"]

# A stay is forgotten when it has less than this share of its state's probability.
NEGLIGIBLE = 1e-18
# How closely two sweeps must agree. A sum has more rounding error than a Markov step.
TOLERANCE = 1e-11


def table_size(lanes: Lanes) -> int:
    """Rows enough for a stay that spans every cell."""
    return lanes.role.size + 4 * BLOCK


def chances_of(
    lengths: StayLengths, longest: Array, lanes: Lanes, arithmetic: Arithmetic, *, strictly: bool
) -> Chances:
    """P(stay = d), and P(stay > d) if ``strictly`` or else P(stay >= d), up to ``longest``."""
    table = lengths.table(longest + 1, table_size(lanes))

    def fill(length: Array, chances: Chances) -> Chances:
        longer = table[length + strictly, EXACTLY] + table[length + strictly, OR_MORE]
        both = jnp.stack([table[length, EXACTLY], longer])
        return chances.at[BLOCK + length].set(arithmetic.from_log(both))

    return lax.fori_loop(1, longest + 1, fill, jnp.full_like(table, arithmetic.zero))


def lengths_between(back: Array | int) -> Int[Array, "last first"]:
    """The length of a stay, by the place of its last and first rows in blocks ``back`` apart."""
    return BLOCK * back + jnp.arange(1, BLOCK + 1)[:, None] - jnp.arange(BLOCK)


def carried_to_the_end(
    arithmetic: Arithmetic,
    carried: Float[Array, "block *cell"],
    sources: Float[Array, "block *source_and_cell"],
) -> tuple[Float[Array, "*cell"], Float[Array, "block *source_and_cell"]]:
    """The product of a block's factors, and each step's source times those of the later steps."""

    def step(product: Array, own: tuple[Array, Array]) -> tuple[Array, Array]:
        return arithmetic.times(product, own[0]), arithmetic.times(product, own[1])

    start = jnp.full_like(carried[0], arithmetic.one)
    return lax.scan(step, start, (carried, sources), reverse=True)


class Pending(NamedTuple):
    """For each step of a block, its sums over the steps that have been taken so far."""

    sums: Float[Array, "block 2 state lane"]

    def after(
        self, i: Array, carried: Vector, sources: Array, chances: Chances, ar: Arithmetic
    ) -> "Pending":
        """Rescale the sums for step ``i``, and add the stays that begin at it."""
        own = lax.dynamic_slice_in_dim(chances, BLOCK + 1 - i, BLOCK, allow_negative_indices=False)
        return Pending(ar.plus(ar.times(self.sums, carried), ar.times(own[..., None], sources)))

    def log_sums(self, i: Array, ar: Arithmetic) -> Sums:
        return ar.to_finite_log(row(self.sums, i))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PastBlocks:
    """The blocks of steps already taken, as `carried_to_the_end` gives them.

    Blocks count in the direction of travel. A sum that reaches back past a lane's first step goes
    on in the neighbouring lane, so the lanes lie beside as many empty ones, and are read shifted.
    """

    carried: Float[Array, "blocks state 2*lane"]
    sources: Float[Array, "blocks block source state 2*lane"]
    n_blocks: Int[Array, ""]
    arithmetic: Arithmetic = static()
    reverse: bool = static()

    @classmethod
    def empty(
        cls, like: Vector, lanes: Lanes, arithmetic: Arithmetic, *, reverse: bool
    ) -> "PastBlocks":
        """Going backwards there are two sources: stays that end, and those that are censored."""
        n_blocks, cell = len(lanes.role) // BLOCK, (len(like), 2 * like.shape[1])
        carried, sources = (
            jnp.full((n_blocks, *lead, *cell), arithmetic.zero, like.dtype)
            for lead in ((), (BLOCK, 1 + reverse))
        )
        return cls(carried, sources, jnp.asarray(lanes.n_steps) // BLOCK, arithmetic, reverse)

    @property
    def _n_lanes(self) -> int:
        return self.carried.shape[-1] // 2

    def with_block(self, block: Array, carried: Array, sources: Array) -> "PastBlocks":
        def written(cells: Array, new: Array) -> Array:
            corner: list[Any] = [block, *[0] * (new.ndim - 1), 0 if self.reverse else self._n_lanes]
            return lax.dynamic_update_slice(cells, new[None], corner, allow_negative_indices=False)

        carried, sources = carried_to_the_end(self.arithmetic, carried, sources)
        return replace(
            self, carried=written(self.carried, carried), sources=written(self.sources, sources)
        )

    def _read(self, cells: Array, block: Array) -> Array:
        laps, block = jnp.divmod(block, self.n_blocks)
        lane = -laps if self.reverse else self._n_lanes + laps
        corner: list[Any] = [block, *[0] * (cells.ndim - 2), lane]
        shape = (1, *cells.shape[1:-1], self._n_lanes)
        return once(lax.dynamic_slice(cells, corner, shape, allow_negative_indices=False)[0])

    def before(self, block: Array, chances: Chances, window: Window) -> tuple[Pending, Window]:
        """What the earlier blocks add to this one's sums, and the window that the next needs."""
        ar, negligible = self.arithmetic, self.arithmetic.from_log(jnp.log(NEGLIGIBLE))

        def add(back: Array, state: tuple[Array, Vector, Window]) -> tuple[Array, Vector, Window]:
            sums, between, needed = state
            between = jnp.where((back < window)[:, None], between, ar.zero)
            table = once(chances[BLOCK + lengths_between(back).T])[..., None]
            sources = self._read(self.sources, block - back)
            if ar is Logarithmic:
                total = logsumexp(table + sources[:, None], 0)
            else:
                total = functools.reduce(ar.plus, map(ar.times, table, sources))
            own = once(ar.times(total, between))
            matters = own[-1] > jnp.maximum(ar.times(sums[-1], negligible), ar.zero / 2)
            return (
                ar.plus(sums, own),
                ar.times(between, self._read(self.carried, block - back)),
                jnp.where(matters.any((0, 2)), back + 2, needed),
            )

        shape, dtype = (len(window), self._n_lanes), self.carried.dtype
        start = jnp.full((BLOCK, 2, *shape), ar.zero, dtype), jnp.full(shape, ar.one, dtype)
        sums, _, needed = lax.fori_loop(1, window.max(), add, (*start, jnp.full_like(window, 2)))
        return Pending(sums), needed


class Laps(NamedTuple):
    """The number of blocks ``done``, and of the latest that were ``unchanged`` from the last lap.

    The first lap along the lanes guesses what crosses each cut. The next goes on into the
    neighbouring lanes, and stops once a whole window is unchanged, as all that follows then is.
    """

    done: Int[Array, ""]
    unchanged: Int[Array, ""]

    @classmethod
    def start(cls) -> "Laps":
        return cls(jnp.asarray(0), jnp.asarray(0))

    def first_step(self, lanes: Lanes) -> Int[Array, ""]:
        return self.done * BLOCK % lanes.n_steps

    def begins_again(self, lanes: Lanes) -> Bool[Array, ""]:
        return (self.done > 0) & (self.first_step(lanes) == 0)

    def storing[Cells: tuple](
        self, new: Cells, cells: Cells, first: Array, lanes: Lanes
    ) -> tuple["Laps", Cells]:
        """Write one block's ``new`` values into ``cells`` at step ``first``, and count it."""
        old = [lax.dynamic_slice_in_dim(part, first, BLOCK) for part in cells]
        laps, cells = once((self._after(jnp.hstack(old), jnp.hstack(new), lanes), cells))
        put = functools.partial(lax.dynamic_update_slice_in_dim, start_index=first, axis=0)
        return laps, jax.tree.map(put, cells, new)

    def _after(self, old: Array, new: Array, lanes: Lanes) -> "Laps":
        differs = jnp.abs(new - old) > TOLERANCE * (1 + jnp.abs(new))
        differs |= jnp.isnan(new) != jnp.isnan(old)
        is_same = (self.done * BLOCK >= lanes.n_steps) & ~differs.any()
        return Laps(self.done + 1, jnp.where(is_same, self.unchanged + 1, 0))

    def is_over(self, window: Window, lanes: Lanes) -> Bool[Array, ""]:
        lap = lanes.n_steps // BLOCK
        agrees = (lanes.run_up == 0) | (self.unchanged >= jnp.minimum(window.max(), lap))
        return (self.done >= lap) & (agrees | (self.done >= lap * lanes.role.shape[1]))
