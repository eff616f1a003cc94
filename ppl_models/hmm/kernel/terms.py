"""Log-factors that the recursions evaluate, and differentiate, one step at a time.

Evaluating a factor inside the loop keeps it in cache: no rows x states array of emissions is
stored. Every term is linear in ``tally``'s weight, so tallying posterior probabilities gives the
gradient of the log-likelihood with respect to ``values``, which is also EM's expected sufficient
statistic. ``total`` gives the same from the weights of all steps at once, in one reduction.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Real

from ppl_models.core.arrays import static
from ppl_models.hmm.kernel.arithmetic import once

# Up to this many table rows, comparing against every code is faster than scattering.
_FEW_CODES = 16


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SharedTerm:
    """The same factor at every step of every lane."""

    values: Float[Array, "*factor"]

    def at(self, t: Array | int) -> Float[Array, "*factor 1"]:
        return self.values[..., None]

    def empty(self, n_lanes: int) -> Array:
        return jnp.zeros((*self.values.shape, n_lanes), self.values.dtype)

    def tally(self, total: Array, t: Array, weight: Float[Array, "*factor lane"]) -> Array:
        return total + weight

    def finish(self, total: Array) -> Array:
        return total.sum(-1)

    def total(self, weights: Float[Array, "step *factor lane"]) -> Array:
        return weights.sum((0, -1))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DenseTerm:
    """A factor given for every lane, and for every step unless the first axis has length 1."""

    values: Float[Array, "#step *factor lane"]

    def at(self, t: Array) -> Float[Array, "*factor lane"]:
        return self.values[0] if len(self.values) == 1 else row(self.values, t)

    def empty(self, n_lanes: int) -> Array:
        return jnp.zeros_like(self.values)

    def tally(self, total: Array, t: Array, weight: Float[Array, "*factor lane"]) -> Array:
        return total + weight if len(total) == 1 else put_row(total, t, weight)

    def finish(self, total: Array) -> Array:
        return total

    def total(self, weights: Float[Array, "step *factor lane"]) -> Array:
        return weights.sum(0, keepdims=True) if len(self.values) == 1 else weights


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LookupTerm:
    """A table of factors, and the table row that each cell uses; NaN stands for the last."""

    values: Float[Array, "code *factor"]
    codes: Real[Array | np.ndarray, "step lane"]

    def _codes(self, t: Array) -> Array:
        codes = row(self.codes, t)
        if jnp.issubdtype(codes.dtype, jnp.integer):
            return codes
        return once(jnp.where(jnp.isnan(codes), len(self.values) - 1, codes).astype(jnp.int32))

    def at(self, t: Array) -> Float[Array, "*factor lane"]:
        codes = self._codes(t)
        if len(self.values) == 2:
            return jnp.where(codes == 0, self.values[0][..., None], self.values[1][..., None])
        return once(jnp.moveaxis(self.values.at[codes].get(mode="promise_in_bounds"), 0, -1))

    @property
    def _by_lane(self) -> bool:
        return len(self.values) <= _FEW_CODES and self.values.ndim == 2

    def empty(self, n_lanes: int) -> Array:
        return jnp.zeros(self.values.shape + (n_lanes,) * self._by_lane, self.values.dtype)

    def tally(self, total: Array, t: Array, weight: Float[Array, "*factor lane"]) -> Array:
        codes = self._codes(t)
        if self._by_lane:
            every_code = jnp.arange(len(total), dtype=codes.dtype)[:, None, None]
            return total + jnp.where(codes == every_code, weight, 0)
        return total.at[codes].add(once(jnp.moveaxis(weight, -1, 0)), mode="promise_in_bounds")

    def finish(self, total: Array) -> Array:
        return total.sum(-1) if self._by_lane else total

    def total(self, weights: Float[Array, "step *factor lane"]) -> Array:
        codes = jax.vmap(self._codes)(jnp.arange(len(weights)))
        if self._by_lane:
            every_code = jnp.arange(len(self.values), dtype=codes.dtype)[:, None, None, None]
            return jnp.where(codes[:, None] == every_code, weights, 0).sum((1, -1))
        by_cell = jnp.moveaxis(weights, -1, 1)
        return jnp.zeros_like(self.values).at[codes].add(by_cell, mode="promise_in_bounds")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DensityTerm:
    """``log_density(*values, *constants, y)``, per state; a NaN in ``y`` contributes nothing."""

    values: tuple[Float[Array, " state"], ...]
    constants: tuple[Float[Array, " state"], ...]
    y: Float[Array, "step lane"]
    log_density: Callable[..., Array] = static()

    def _evaluate(self, values: tuple[Array, ...], t: Array) -> Float[Array, "state lane"]:
        y = row(self.y, t)
        missing = jnp.isnan(y)
        constants = (constant[:, None] for constant in self.constants)
        return jnp.where(
            missing, 0, self.log_density(*values, *constants, jnp.where(missing, 1, y))
        )

    def at(self, t: Array) -> Float[Array, "state lane"]:
        return self._evaluate(tuple(value[:, None] for value in self.values), t)

    def empty(self, n_lanes: int) -> tuple[Array, ...]:
        return tuple(jnp.zeros((len(value), n_lanes), value.dtype) for value in self.values)

    def tally(self, total: Any, t: Array, weight: Float[Array, "state lane"]) -> Any:
        # One copy of the parameters per lane leaves the sum over lanes until the loop has ended.
        copies = tuple(jnp.broadcast_to(value[:, None], weight.shape) for value in self.values)
        (gradient,) = jax.vjp(lambda values: self._evaluate(values, t), copies)[1](weight)
        return jax.tree.map(jnp.add, total, gradient)

    def finish(self, total: Any) -> Any:
        return tuple(part.sum(-1) for part in total)

    def total(self, weights: Float[Array, "step state lane"]) -> Any:
        tally = jax.vmap(self.tally, (None, 0, 0))
        each = tally(self.empty(weights.shape[-1]), jnp.arange(len(weights)), weights)
        return tuple(part.sum((0, -1)) for part in each)


type Term = SharedTerm | DenseTerm | LookupTerm | DensityTerm


def row(cells: Array | np.ndarray, t: Array) -> Array:
    """Return ``cells[t]``: every lane's row at step ``t``."""
    return jax.lax.dynamic_index_in_dim(cells, t, keepdims=False, allow_negative_indices=False)


def put_row(cells: Array, t: Array, value: Array) -> Array:
    """Return ``cells`` with ``value`` at step ``t``."""
    return jax.lax.dynamic_update_index_in_dim(cells, value, t, 0, allow_negative_indices=False)
