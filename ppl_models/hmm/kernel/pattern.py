"""Which moves a chain allows, as the tables by which a step adds up those alone."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from ppl_models.core.arrays import IMPOSSIBLE
from ppl_models.core.layouts import fold
from ppl_models.hmm.kernel.arithmetic import Matrix, Vector
from ppl_models.hmm.kernel.memory import Arrivals

# A step of a lane's matrix costs about 2 ns a row for each addend, and an uncut sequence 1,200 ns.
MOST_ADDENDS = 600


def take(values: Array, places: np.ndarray) -> Array:
    """``values[places]``, for places that are known to exist."""
    return values.at[places].get(mode="promise_in_bounds")


class Addends(NamedTuple):
    """The n-th addend of each route that has one: the ``route`` that it extends, by a ``move``.

    A move is numbered by its place in the flattened transition matrix.
    """

    route: Int[np.ndarray, " leading_route"]
    move: Int[np.ndarray, " leading_route"]


class Routes(NamedTuple):
    """The pairs of states such that some path leads from the ``first`` to the ``last``.

    A step finds each route's probability as a sum over the state before the last. Routes with more
    addends come first, so the n-th ``addends`` are those of a leading run of routes. ``place``
    numbers each pair, and is -1 where there is no path.
    """

    first: Int[np.ndarray, " route"]
    last: Int[np.ndarray, " route"]
    place: Int[np.ndarray, "state state"]
    addends: tuple[Addends, ...]


@dataclass(frozen=True)
class MovePattern:
    """``allowed[i][j]`` is False only where the move from ``i`` to ``j`` has probability zero.

    With ``is_joined``, messages cross from lane to lane through the lanes' own matrices.
    `arrivals`, `by_move` and `by_origin` stand in for those of `Memory`.
    """

    allowed: tuple[tuple[bool, ...], ...]
    is_joined: bool = False

    @staticmethod
    def of(allowed: Bool[np.ndarray, "state state"]) -> "MovePattern":
        """The pattern, with any tables that were worked out for an earlier call."""
        return _shared(tuple(map(tuple, allowed.tolist())), False)

    @property
    def may_cut(self) -> bool:
        """Whether a long sequence is quicker in many lanes than in one."""
        return self.forgets or self.n_addends <= MOST_ADDENDS

    def on(self, span: float, *, is_unrolled: bool) -> "MovePattern | None":
        """Return the pattern for sequences that ``span`` this many lanes; None if it is no use."""
        if is_unrolled:
            is_joined = self.n_addends <= MOST_ADDENDS
        else:
            # Guesses would cost a sweep for each lane that a sequence spans.
            is_joined = not self.forgets and span > max(2, self.n_addends / self._matrix.sum())
        return _shared(self.allowed, is_joined) if is_joined or self.is_sparse else None

    @functools.cached_property
    def _matrix(self) -> Bool[np.ndarray, "state state"]:
        return np.array(self.allowed)

    @functools.cached_property
    def _reaches(self) -> Bool[np.ndarray, "state state"]:
        size = len(self._matrix)
        return np.linalg.matrix_power(self._matrix | np.eye(size, dtype=bool), size)

    @functools.cached_property
    def forgets(self) -> bool:
        """Whether every state can lead to every other in one and the same number of moves."""
        # If any power of the matrix has no zeros, neither has one beyond the square of its size.
        return bool(np.linalg.matrix_power(self._matrix, len(self._matrix) ** 2).all())

    @functools.cached_property
    def n_addends(self) -> int:
        """The number of addends of all the `routes`: the work in a step of a lane's matrix."""
        return int(self._reaches.sum(0) @ self._matrix.sum(1))

    @functools.cached_property
    def routes(self) -> Routes:
        n_states, (first, last) = len(self._matrix), np.nonzero(self._reaches)
        through = self._reaches[first] & self._matrix[:, last].T
        # The route to a state that cannot recur takes its impossible stay as its one addend.
        through[np.arange(len(last)), last] |= ~through.any(1)
        order = np.argsort(-through.sum(1), kind="stable")
        first, last, through = first[order], last[order], through[order]
        place = np.full((n_states, n_states), -1)
        place[first, last] = np.arange(len(first))
        before, counts = np.argsort(~through, 1, kind="stable").T, through.sum(1)
        addends = tuple(
            Addends(place[first, states][counts > n], (states * n_states + last)[counts > n])
            for n, states in enumerate(before[: counts[0]])
        )
        return Routes(first, last, place, addends)

    @functools.cached_property
    def _origins(self) -> Int[np.ndarray, "origin state"]:
        """The states that can precede each one, padded to equal numbers with some that cannot."""
        return np.argsort(~self._matrix, 0, kind="stable")[: self._matrix.sum(0).max()]

    @functools.cached_property
    def is_full(self) -> bool:
        return bool(self._matrix.all())

    @property
    def is_sparse(self) -> bool:
        """Whether every state has fewer origins than there are states."""
        return len(self._origins) < len(self._matrix)

    def arrivals(self, log_before: Vector, log_matrix: Matrix) -> Arrivals:
        """The log-probability of each origin, and of the move from it."""
        n_states = len(log_matrix)
        moves = self._origins * n_states + np.arange(n_states)
        flat = log_matrix.reshape(n_states**2, -1)
        return jnp.maximum(take(log_before, self._origins) + take(flat, moves), IMPOSSIBLE)

    def by_move(self, pairs: Arrivals) -> Float[Array, "state state lane"]:
        """Totals for each move between two states."""
        n_states = len(self._matrix)
        places = np.maximum(self._matrix.cumsum(0) - 1, 0) * n_states + np.arange(n_states)
        flat = pairs.reshape(-1, pairs.shape[-1])
        return jnp.where(self._matrix[..., None], take(flat, places), 0)

    def by_origin(self, pairs: Arrivals) -> Vector:
        """Totals for each state that is left."""
        return fold(jnp.add, self.by_move(pairs), 1)


_shared = functools.lru_cache(256)(MovePattern)
