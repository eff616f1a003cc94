"""Safeguarded Newton ascent, for M-steps that have no closed form."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

type Grid = Float[Array, "block coordinate"]

# Coordinates are logits or standard deviations, so a longer step has left the quadratic model.
_LONGEST_STEP = 3.0
_HALVINGS = 30


class Ascent(NamedTuple):
    position: Grid
    converged: Bool[Array, " block"]
    steps: Array


def maximise(
    objective: Callable[[Grid], Array],
    start: Grid,
    free: Bool[Array, "block coordinate"],
    max_steps: Array | int,
) -> Ascent:
    """Climb ``objective`` in the ``free`` coordinates. No step lowers it.

    The objective should be a sum over blocks, as an M-step's is over states. The Hessian is then
    block-diagonal, and one derivative pass per coordinate gives that column of every block.
    """
    size = start.shape[1]
    identity = jnp.eye(size, dtype=start.dtype)

    def step(state: Ascent) -> Ascent:
        position = state.position
        (value, gradient), along = jax.linearize(jax.value_and_grad(objective), position)
        columns = lax.map(lambda unit: along(jnp.where(free, unit, 0))[1], identity)
        curvature = jnp.where(free[:, :, None] & free[:, None], -columns.swapaxes(0, 1), identity)
        gradient = jnp.where(free, gradient, 0)

        # Absolute eigenvalues point uphill where the objective is not concave.
        sizes, axes = jnp.linalg.eigh(curvature)
        sizes = jnp.abs(sizes) + 1e-14 * jnp.abs(sizes).max(-1, keepdims=True) + 1e-14
        lengths = jnp.clip(
            (axes * gradient[:, :, None]).sum(1) / sizes, -_LONGEST_STEP, _LONGEST_STEP
        )
        move = jnp.where(free, (axes * lengths[:, None]).sum(2), 0)
        promised = (gradient * move).sum(1)

        # Near the optimum the gain is below the objective's rounding error, and the step is safe.
        rounding = 1e-14 * (1 + jnp.abs(value))

        def halve(search: tuple[Array, Array]) -> tuple[Array, Array]:
            halvings = search[0] + 1
            return halvings, objective(position + move * 0.5**halvings) >= value - rounding

        halvings, climbed = lax.while_loop(
            lambda search: ~search[1] & (search[0] < _HALVINGS),
            halve,
            (jnp.asarray(-1.0), jnp.asarray(False)),
        )
        position = jnp.where(climbed, position + move * 0.5**halvings, position)
        steps = jnp.where(climbed, state.steps + 1, max_steps)
        return Ascent(position, promised < 1e-4, steps)

    return lax.while_loop(
        lambda state: (state.steps < max_steps) & ~state.converged.all(),
        step,
        Ascent(start, jnp.zeros(len(start), bool), jnp.asarray(0)),
    )
