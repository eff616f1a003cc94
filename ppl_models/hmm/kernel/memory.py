"""A chain whose emissions also depend on the states of some earlier rows.

The recursions then run over *histories*: a row's state followed by those before it, numbered as
the digits of one number. A history can follow only as many others as there are states, so a step
adds up those alone. With no earlier states, a history is a state.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from ppl_models.core.arrays import IMPOSSIBLE
from ppl_models.core.layouts import fold
from ppl_models.hmm.kernel.arithmetic import Matrix, chosen

type ByHistory = Float[Array, "history lane"]
# For each history, a value for each of those that it can follow.
type Arrivals = Float[Array, "origin history lane"]


class Memory(NamedTuple):
    """Histories of a row's state and the ``order`` before it."""

    n_states: int
    order: int

    @property
    def n_pasts(self) -> int:
        """How many histories share a present state."""
        return self.n_states**self.order

    @property
    def size(self) -> int:
        return self.n_states * self.n_pasts

    @property
    def log_start(self) -> float:
        """No emission reads the states before a sequence's first row, so all are equally likely."""
        return -math.log(self.n_pasts)

    def as_markov(self, log_matrices: Float[Array, "row state state"]) -> Array:
        """The dense log transition matrices between histories, for plain enumeration."""
        history = jnp.arange(self.size)
        follows = history[:, None] // self.n_states == history % self.n_pasts
        state = history // self.n_pasts
        return jnp.where(follows, log_matrices[:, state[:, None], state], IMPOSSIBLE)

    def _digits(self, pairs: Arrivals) -> Float[Array, "oldest state previous between lane"]:
        return pairs.reshape(*[self.n_states] * 3, -1, pairs.shape[-1])

    def arrivals(self, log_before: ByHistory, log_matrix: Matrix) -> Arrivals:
        """The log-probability of each origin, and of the move from it."""
        if not self.order:
            return log_before[:, None] + log_matrix
        n_states, n_lanes = self.n_states, log_before.shape[-1]
        before = jnp.moveaxis(log_before.reshape(n_states, -1, n_states, n_lanes), 2, 0)
        joint = before[:, None] + log_matrix.swapaxes(0, 1)[:, :, None]
        return joint.reshape(n_states, self.size, n_lanes)

    def origin(self, which: Int[Array, " lane"], history: Int[Array, " lane"]) -> Array:
        """The history that is the ``which``-th origin of this one."""
        return history % self.n_pasts * self.n_states + which

    def origins_of(
        self, history: Int[Array, " lane"], log_before: ByHistory, log_matrix: Matrix
    ) -> tuple[Float[Array, "origin lane"], Float[Array, "origin lane"]]:
        """The two parts of `arrivals`, for one history in each lane."""
        moves = chosen(log_matrix.swapaxes(0, 1), history // self.n_pasts)
        if not self.order:
            return log_before, moves
        origins = self.origin(jnp.arange(self.n_states)[:, None], history)
        before = jnp.take_along_axis(log_before, origins, 0, mode="promise_in_bounds")
        return before, jnp.take_along_axis(moves, origins // self.n_pasts, 0)

    def by_origin(self, pairs: Arrivals) -> ByHistory:
        """Totals for each history that is left."""
        if not self.order:
            return fold(jnp.add, pairs, 1)
        left = fold(jnp.add, self._digits(pairs), 1)
        return jnp.moveaxis(left, 0, 2).reshape(self.size, -1)

    def by_move(self, pairs: Arrivals) -> Matrix:
        """Totals for each move between two states."""
        if not self.order:
            return pairs
        return fold(jnp.add, fold(jnp.add, self._digits(pairs)), 2).swapaxes(0, 1)

    def repeated(
        self, values: Float[Array, "... shorter lane"]
    ) -> Float[Array, "... history lane"]:
        """Values for states, or for shorter histories, repeated for each whole history."""
        return jnp.repeat(values, self.size // values.shape[-2], -2)

    def gathered(
        self, chances: Float[Array, "... history lane"], size: int
    ) -> Float[Array, "... shorter lane"]:
        """Sum histories' probabilities into those of ``size`` states, or shorter histories."""
        if size == chances.shape[-2]:
            return chances
        return fold(jnp.add, chances.reshape(*chances.shape[:-2], size, -1, chances.shape[-1]), -2)
