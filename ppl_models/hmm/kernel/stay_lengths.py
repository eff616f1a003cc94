"""The distribution of a stay's length: 1 plus a Poisson or negative binomial count.

Its probabilities are worked out one length at a time, and only up to the longest stay that matters,
which is not known until the recursions run.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

# For a length d: log P(stay = d), and log P(stay >= d) less that.
EXACTLY, OR_MORE = 0, 1

# Below this, a tail's probability is not found as 1 less the rest, which would lose its digits.
_SMALL_TAIL = 1e-3
_FRACTION_TERMS = 100


class ByAge(NamedTuple):
    """The log-probability that a stay ends with its present row, and that it goes on."""

    ends: Float[Array, "state age"]
    goes_on: Float[Array, "state age"]


class StayLengths(NamedTuple):
    """The count's ``mean``, and its ``dispersion``, which is 0 for a Poisson count.

    Its variance is ``mean * (1 + mean * dispersion)``.
    """

    mean: Float[Array, " state"]
    dispersion: Float[Array, " state"]

    @property
    def _growth(self) -> tuple[Array, Array]:
        """``P(d + 1) / P(d) = (first + (d - 1) * further) / d``."""
        excess = self.mean * self.dispersion
        return jnp.maximum(self.mean / (1 + excess), 1e-300), excess / (1 + excess)

    def log_ratio(self, length: Array) -> Float[Array, "... state"]:
        """log P(length + 1) - log P(length)."""
        first, further = self._growth
        return jnp.log((first + (length - 1) * further) / length)

    @property
    def log_shortest(self) -> Float[Array, " state"]:
        """log P(stay = 1)."""
        excess = self.mean * self.dispersion
        is_small = excess < 1e-8
        safe = jnp.where(is_small, 1, excess)
        return -self.mean * jnp.where(is_small, 1 - excess / 2, jnp.log1p(safe) / safe)

    def _log_or_more(self, length: Array | int, log_exactly: Array, shorter: Array) -> Array:
        """The `OR_MORE` of one length. A small tail is the incomplete beta's continued fraction."""
        count = length - 1.0

        def outward(i: Array, fraction: Array) -> Array:
            m = _FRACTION_TERMS - 1 - i
            base = count + 2 * m
            even = (m + 1) * (first - (m + 1) * further) / ((base + 1) * (base + 2))
            odd = (count + m) * (first + (count + m) * further) / (base * (base + 1))
            return 1 - odd / (1 + even / fraction)

        tail = 1 - shorter
        is_small = (length > self.mean * (1 + self.dispersion)) & (tail < _SMALL_TAIL)
        first, further = (jnp.where(is_small, part, 0) for part in self._growth)
        fraction = lax.fori_loop(0, _FRACTION_TERMS, outward, jnp.ones_like(first))
        from_the_rest = jnp.log(jnp.where(is_small, 1, tail)) - log_exactly
        return jnp.where(is_small, -jnp.log(fraction), from_the_rest)

    def _each[Out](
        self, longest: Array | int, visit: Callable[[Array, int, Array, Out], Out], out: Out
    ) -> Out:
        """Call ``visit(length, kind, value, out)`` for both kinds, and every length from 1."""

        def lengthen(length: Array, state: tuple[Array, Array, Out]) -> tuple[Array, Array, Out]:
            exactly, shorter, out = state
            out = visit(length, EXACTLY, exactly, out)
            return exactly + self.log_ratio(length), shorter + jnp.exp(exactly), out

        def shorten(i: Array, state: tuple[Array, Out]) -> tuple[Array, Out]:
            or_more = jnp.logaddexp(0, self.log_ratio(longest - i) + state[0])
            return or_more, visit(longest - i, OR_MORE, or_more, state[1])

        start = self.log_shortest, jnp.zeros_like(self.mean), out
        exactly, shorter, out = lax.fori_loop(1, longest + 1, lengthen, start)
        beyond = self._log_or_more(longest + 1, exactly, shorter)
        return lax.fori_loop(0, longest, shorten, (beyond, out))[1]

    def table(self, longest: Array | int, size: int) -> Float[Array, "length 2 state"]:
        """`EXACTLY` and `OR_MORE` for lengths up to ``longest``, in a table of ``size`` rows."""
        empty = jnp.zeros((size, 2, len(self.mean)), self.mean.dtype)
        return self._each(
            longest, lambda d, kind, value, table: table.at[d, kind].set(value), empty
        )

    def by_age(self, n_ages: int) -> ByAge:
        """For a stay that has lasted each number of rows from 1 to ``n_ages``."""
        table = self.table(n_ages + 1, n_ages + 2)[1:].swapaxes(0, 2)
        return ByAge(-table[:, OR_MORE, :-1], jnp.diff(table[:, EXACTLY] + table[:, OR_MORE]))


class StayCounts(NamedTuple):
    """By length up to ``longest``: the expected number of stays, and of those that are censored."""

    counts: Float[Array, "length 2 state"]
    longest: Int[Array, ""]


def _by_state(shift: Float[Array, " 2"], lengths: StayLengths, stays: StayCounts) -> Array:
    """Each state's log-likelihood, were ``shift`` added to every mean and every dispersion.

    Reverse mode cannot follow a loop whose length is data, but a state has only two parameters,
    so forward mode in ``shift`` gives every derivative.
    """

    def add(length: Array, kind: int, value: Array, total: Array) -> Array:
        return total + stays.counts[length, kind] * value

    moved = StayLengths(lengths.mean + shift[0], lengths.dispersion + shift[1])
    return moved._each(stays.longest, add, jnp.zeros_like(lengths.mean))


def gradient(lengths: StayLengths, stays: StayCounts) -> StayLengths:
    """Return the gradient of `expected_log_likelihood` in the ``lengths``."""
    return StayLengths(*jax.jacfwd(_by_state)(jnp.zeros(2), lengths, stays).T)


@jax.custom_jvp
def expected_log_likelihood(lengths: StayLengths, stays: StayCounts) -> Array:
    """Return the log-likelihood of the counted ``stays``. Two derivatives are exact."""
    return _by_state(jnp.zeros(2), lengths, stays).sum()


@expected_log_likelihood.defjvp
def _through_its_quadratic(
    primals: tuple[StayLengths, StayCounts], tangents: tuple[StayLengths, StayCounts]
) -> tuple[Array, Array]:
    anchor, stays = lax.stop_gradient(primals)

    def with_slopes(shift: Array) -> tuple[Array, tuple[Array, Array]]:
        slopes, value = jax.jacfwd(lambda at: (_by_state(at, anchor, stays),) * 2, has_aux=True)(
            shift
        )
        return slopes, (slopes, value)

    bends, (slopes, value) = jax.jacfwd(with_slopes, has_aux=True)(jnp.zeros(2))

    def quadratic(lengths: StayLengths) -> Array:
        move = jnp.stack(lengths, -1) - jnp.stack(anchor, -1)
        return value.sum() + ((slopes + (bends * move[:, None]).sum(-1) / 2) * move).sum()

    return jax.jvp(quadratic, primals[:1], tangents[:1])
