"""The messages at the cuts, found without a guess from each lane's own transition matrix.

A chain that never forgets, such as a left-to-right one, carries its first row's message to its
last, and no run-up can stand in for that. Each lane therefore runs the recursion once for every
state in which it might be entered. That gives a matrix for the lane, and the lanes are then the
steps of one short chain.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from ppl_models.core.arrays import IMPOSSIBLE
from ppl_models.core.layouts import fold
from ppl_models.hmm.kernel.arithmetic import Logarithmic, Matrix, MaxSum, Vector, once
from ppl_models.hmm.kernel.lanes import CONTINUES, STARTS, Lanes, sweep
from ppl_models.hmm.kernel.pattern import Routes, take
from ppl_models.hmm.kernel.terms import row

type LogArithmetic = type[Logarithmic]
type Matrices = Float[Array, "state state lane"]


class LaneMatrices(NamedTuple):
    """The log-matrices that carry a message across each lane, in either direction.

    ``shift`` has been taken out of all the entries of ``forwards``.
    """

    forwards: Matrices
    backwards: Matrices
    shift: Float[Array, " lane"]


class Joins(NamedTuple):
    """Log-messages: the one ``entering`` each lane, and p(later rows | the state at its end).

    ``evidence`` is each lane's log-likelihood, unless a sequence starts after a lane's first step.
    """

    entering: Vector
    future: Vector
    evidence: Float[Array, " lane"]


class _LogSums(NamedTuple):
    """Sums over paths, as ``exp(best) * multiple``. Adding two then takes no logarithm."""

    best: Float[Array, "route lane"]
    multiple: Float[Array, "route lane"]

    def plus(self, other: "_LogSums") -> "_LogSums":
        ratio = jnp.exp(-jnp.abs(self.best - other.best))
        multiple = jnp.where(
            self.best > other.best,
            self.multiple + ratio * other.multiple,
            other.multiple + ratio * self.multiple,
        )
        return _LogSums(jnp.maximum(self.best, other.best), multiple)

    def where(self, condition: Bool[Array, " lane"], other: "_LogSums") -> "_LogSums":
        return jax.tree.map(lambda a, b: jnp.where(condition, a, b), self, other)


class _Progress(NamedTuple):
    """A lane's ``sums`` since its latest start, and those before its first (``until_start``).

    ``shift`` is what has been taken out of the emissions, and out of every sum.
    """

    sums: _LogSums
    until_start: _LogSums
    shift: Float[Array, " lane"]
    has_start: Bool[Array, " lane"]


def _extended(sums: _LogSums, routes: Routes, log_matrix: Matrix) -> _LogSums:
    """Every route's sum after one more move."""
    moves = log_matrix.reshape(-1, log_matrix.shape[-1])
    total, *others = (
        _LogSums(take(sums.best, route) + take(moves, move), take(sums.multiple, route))
        for route, move in reversed(routes.addends)
    )
    for addend in others:
        size = len(total.best)
        leading = total.plus(_LogSums(*(part[:size] for part in addend)))
        total = jax.tree.map(lambda new, own: jnp.concatenate([new, own[size:]]), leading, addend)
    return total


def lane_matrices(
    arithmetic: LogArithmetic,
    routes: Routes,
    lanes: Lanes,
    log_moves: Callable[[Array], Matrix],
    log_emission: Callable[[Array], Vector],
) -> LaneMatrices:
    """Compute each lane's matrices, for a chain with these factors at each step."""
    role, dtype = jnp.asarray(lanes.role), jax.eval_shape(log_emission, 0).dtype
    n_states, n_lanes = len(routes.place), role.shape[1]
    ones = jnp.ones((len(routes.first), n_lanes), dtype)
    unmoved = _LogSums(
        jnp.where((routes.first == routes.last)[:, None], 0, IMPOSSIBLE * ones), ones
    )

    def step(t: Array, now: _Progress) -> _Progress:
        continues, starts, emission = (
            row(role, t) == CONTINUES,
            row(role, t) == STARTS,
            log_emission(t),
        )
        shift = once(fold(jnp.maximum, emission))
        moved = _extended(now.sums, routes, log_moves(t))
        best, multiple = moved.where(continues, unmoved.where(starts, now.sums))
        seen = jnp.where(continues | starts, take(emission, routes.last) - shift, 0)
        return _Progress(
            _LogSums(jnp.maximum(best + seen, IMPOSSIBLE), multiple),
            now.sums.where(starts & ~now.has_start, now.until_start),
            now.shift + jnp.where(continues | starts, shift, 0),
            now.has_start | starts,
        )

    def logarithm(sums: _LogSums) -> Float[Array, "route lane"]:
        return sums.best if arithmetic is MaxSum else sums.best + jnp.log(sums.multiple)

    def matrices(sums: _LogSums) -> Matrices:
        has_path = routes.place >= 0
        entries = take(logarithm(sums), routes.place * has_path)
        return jnp.where(has_path[..., None], entries, IMPOSSIBLE)

    # A step multiplies a `multiple` by at most the number of states, so a block cannot overflow.
    length = int(math.log(jnp.finfo(dtype).max) / 2 / math.log(n_states + 1))

    def block(i: Array, now: _Progress) -> _Progress:
        last = jnp.minimum((i + 1) * length, lanes.n_steps)
        now = lax.fori_loop(i * length, last, step, now)
        return now._replace(sums=_LogSums(logarithm(now.sums), ones))

    end = _Progress(unmoved, unmoved, jnp.zeros(n_lanes, dtype), jnp.zeros(n_lanes, bool))
    if arithmetic is MaxSum or len(role) <= length:
        end = sweep(step, lanes, end)
    else:
        end = lax.fori_loop(0, (lanes.n_steps + length - 1) // length, block, end)

    # What leaves a lane in which a sequence starts is the same whatever entered it.
    whole, until_start = matrices(end.sums), matrices(end.until_start).swapaxes(0, 1)
    forwards = jnp.where(end.has_start, arithmetic.total(whole), whole)
    backwards = jnp.where(end.has_start, arithmetic.total(until_start), whole.swapaxes(0, 1))
    return LaneMatrices(forwards, backwards, end.shift)


def join(arithmetic: LogArithmetic, matrices: LaneMatrices, *, at_once: bool = False) -> Joins:
    """The exact messages at the cuts. To find them ``at_once`` takes fewer steps, but more work."""
    (forwards, backwards, shift), carry = matrices, _by_doubling if at_once else _in_turn
    entering = jnp.roll(carry(arithmetic, forwards), 1, -1)
    behind = carry(arithmetic, backwards[..., ::-1])[:, ::-1]
    future = jnp.pad(behind[:, 1:], ((0, 0), (0, 1)))
    evidence = shift + arithmetic.total(arithmetic.predict(entering, forwards))
    return Joins(entering, future, evidence)


def _normalised(arithmetic: LogArithmetic, message: Vector) -> Vector:
    return arithmetic.condition(message, jnp.zeros_like(message))[0]


def _in_turn(arithmetic: LogArithmetic, matrices: Matrices) -> Vector:
    """The message that leaves each lane, if a uniform one enters the first."""

    def cross(message: Vector, matrix: Matrix) -> tuple[Vector, Array]:
        message = _normalised(arithmetic, arithmetic.predict(message, matrix))
        return message, message[:, 0]

    each = jnp.moveaxis(matrices, -1, 0)[..., None]
    return lax.scan(cross, jnp.zeros_like(each[0, 0]), each)[1].T


def _by_doubling(arithmetic: LogArithmetic, matrices: Matrices) -> Vector:
    """`_in_turn`, in a few wide steps, each of which doubles the lanes that a matrix spans."""
    lane = jnp.arange(matrices.shape[-1])

    def double(i: Array, spanned: Matrices) -> Matrices:
        earlier = jnp.roll(spanned, 2**i, -1)
        product = jax.vmap(arithmetic.predict, (0, None))(earlier, spanned)
        product = jnp.maximum(product - product.max((0, 1)), IMPOSSIBLE)
        return jnp.where(lane >= 2**i, product, spanned)

    spanned = lax.fori_loop(0, (len(lane) - 1).bit_length(), double, matrices)
    return _normalised(arithmetic, arithmetic.total(spanned))
