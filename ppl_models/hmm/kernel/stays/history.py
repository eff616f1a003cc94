"""Sums over the stays that a row may belong to, read from the rows already passed."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from ppl_models.core.arrays import static
from ppl_models.core.layouts import once
from ppl_models.hmm.kernel.arithmetic import Arithmetic, Vector
from ppl_models.hmm.kernel.lanes import BLOCK, Lanes
from ppl_models.hmm.kernel.stay_lengths import EXACTLY, OR_MORE, StayLengths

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


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class History:
    """What each step wrote: the factor that carries sums over it, then one or two sources.

    Steps count in the direction of travel. A sum that reaches back past a lane's first step goes
    on in the neighbouring lane, so the lanes lie beside as many empty ones, and are read shifted.
    """

    cells: Float[Array, "step entry state 2*lane"]
    n_steps: Int[Array, ""]
    arithmetic: Arithmetic = static()
    reverse: bool = static()

    @classmethod
    def empty(
        cls, like: Vector, lanes: Lanes, arithmetic: Arithmetic, *, reverse: bool
    ) -> "History":
        shape = (len(lanes.role), 2 + reverse, len(like), 2 * like.shape[1])
        cells = jnp.full(shape, arithmetic.zero, like.dtype)
        return cls(cells, jnp.asarray(lanes.n_steps), arithmetic, reverse)

    @property
    def _n_lanes(self) -> int:
        return self.cells.shape[-1] // 2

    def written(self, t: Array, *logarithms: Vector) -> "History":
        entries = self.arithmetic.from_log(jnp.stack(logarithms))[None]
        corner = t, 0, 0, 0 if self.reverse else self._n_lanes
        cells = lax.dynamic_update_slice(self.cells, entries, corner, allow_negative_indices=False)
        return replace(self, cells=cells)

    def _block(self, t: Array, back: Array) -> Float[Array, "block entry state lane"]:
        """The block of steps that lies ``back`` blocks before the one that holds ``t``."""
        laps, first = jnp.divmod((t // BLOCK - back) * BLOCK, self.n_steps)
        corner = once((first, 0, 0, -laps if self.reverse else self._n_lanes + laps))
        shape = (BLOCK, *self.cells.shape[1:3], self._n_lanes)
        return lax.dynamic_slice(self.cells, corner, shape, allow_negative_indices=False)

    def _through(self, sums: Sums, t: Array, back: Array, chances: Chances, window: Window) -> Sums:
        """Horner's rule over one block: carry the sums over each step, and add its own term."""
        ar, block = self.arithmetic, self._block(t, back)
        youngest = t % BLOCK + 2 + (back - 1) * BLOCK
        own = lax.dynamic_slice_in_dim(chances, BLOCK + youngest, BLOCK)[::-1]
        own = once(jnp.where(back < window, own, ar.zero))
        for i in range(BLOCK):
            onward = ar.plus(ar.times(sums, block[i, 0]), ar.times(block[i, 1:], own[i, ..., None]))
            sums = jnp.where(youngest + BLOCK - 1 - i >= 1, onward, sums)
        return sums

    def _filled(self, value: float) -> Sums:
        return jnp.full((2, self.cells.shape[2], self._n_lanes), value, self.cells.dtype)

    def log_sums(self, t: Array, chances: Chances, window: Window) -> Sums:
        """Over the steps up to ``t``: their sources, carried to ``t``, times their ``chances``."""
        widest = window.max()
        sums = lax.fori_loop(
            0,
            widest,
            lambda i, sums: self._through(sums, t, widest - 1 - i, chances, window),
            self._filled(self.arithmetic.zero),
        )
        return self.arithmetic.to_finite_log(sums)

    def needed(self, t: Array, chances: Chances, window: Window, log_sums: Sums) -> Window:
        """At a block's last step, how many blocks still hold a stay that is not negligible."""
        ar, nothing = self.arithmetic, self._filled(self.arithmetic.zero)

        def look(back: Array, state: tuple[Vector, Window]) -> tuple[Vector, Window]:
            carried, needed = state
            own = ar.times(self._through(nothing, t, back, chances, window), carried)
            matters = (ar.to_finite_log(own) > log_sums + jnp.log(NEGLIGIBLE)).any((0, 2))
            for factor in self._block(t, back)[:, 0]:
                carried = ar.times(carried, factor)
            return carried, jnp.where(matters & (back < window), back + 1, needed)

        start = self._filled(ar.one)[0], jnp.ones_like(window)
        return lax.fori_loop(0, window.max(), look, start)[1]


class Laps(NamedTuple):
    """Blocks done, and how many of the latest reproduced what was there.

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

    def after(self, old: Array, new: Array, scale: Array | float, lanes: Lanes) -> "Laps":
        """One block later, whose values have gone from ``old`` to ``new``."""
        differs = (jnp.abs(new - old) > TOLERANCE * scale) | (jnp.isnan(new) != jnp.isnan(old))
        is_same = (self.done * BLOCK >= lanes.n_steps) & ~differs.any()
        return Laps(self.done + 1, jnp.where(is_same, self.unchanged + 1, 0))

    def is_over(self, window: Window, lanes: Lanes) -> Bool[Array, ""]:
        lap = lanes.n_steps // BLOCK
        agrees = (lanes.run_up == 0) | (self.unchanged >= jnp.minimum(window.max(), lap))
        return (self.done >= lap) & (agrees | (self.done >= lap * lanes.role.shape[1]))
