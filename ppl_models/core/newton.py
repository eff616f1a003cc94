"""Safeguarded Newton ascent, for M-steps that have no closed form."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Bool, Float

from ppl_models.core.arrays import Numbers, namespace
from ppl_models.core.parameters import Parameter, Values, log_prior

type Grid = Float[Numbers, "block coordinate"]
type Derivatives = tuple[Numbers, Grid, Float[Numbers, "block coordinate coordinate"]]

# Coordinates are logits or standard deviations, so a longer step has left the quadratic model.
_LONGEST_STEP = 3.0
_HALVINGS = 30


class Ascent(NamedTuple):
    """The state of Newton's method: the point, which blocks have converged, and the steps taken."""

    position: Grid
    converged: Bool[Numbers, " block"]
    steps: Numbers


def derivatives(
    objective: Callable[[Grid], Array], free: Grid, position: Grid, *, at_once: bool = False
) -> Derivatives:
    """The value, the gradient and the Hessian's blocks.

    The objective should be a sum over blocks, as an M-step's is over states. The Hessian is then
    block-diagonal, and one derivative pass per coordinate gives that column of every block. Making
    those passes ``at_once`` is faster for a small objective, and multiplies its memory.
    """
    (value, gradient), along = jax.linearize(jax.value_and_grad(objective), position)
    units = jnp.eye(position.shape[1], dtype=position.dtype)

    def column(unit: Array) -> Array:
        return along(jnp.where(free, unit, 0))[1]

    columns = jax.vmap(column)(units) if at_once else lax.map(column, units)
    return value, gradient, columns.swapaxes(0, 1)


def _repeat[State](
    condition: Callable[[State], bool], step: Callable[[State], State], state: State
) -> State:
    """`lax.while_loop` in plain Python."""
    while condition(state):
        state = step(state)
    return state


def maximise(
    objective: Callable[[Grid], Numbers],
    measure: Callable[[Grid], Derivatives],
    start: Grid,
    free: Bool[Numbers, "block coordinate"],
    max_steps: Numbers,
) -> Ascent:
    """Maximise ``objective`` in the ``free`` coordinates, by Newton steps that never lower it.

    ``measure`` gives its `derivatives`. From a NumPy ``start`` the loops run on the host, so the
    two functions may add up their values over a cluster.
    """
    xp = namespace(start, free, max_steps)
    loop: Any = _repeat if xp is np else lax.while_loop

    def step(state: Ascent) -> Ascent:
        position = state.position
        value, gradient, hessian = measure(position)
        usable = free[:, :, None] & free[:, None] & xp.isfinite(hessian)
        gradient = xp.where(free, gradient, 0)

        # Absolute eigenvalues point uphill where the objective is not concave.
        curvatures, axes = xp.linalg.eigh(xp.where(usable, -hessian, np.eye(start.shape[1])))
        curvatures = xp.abs(curvatures) + 1e-14 * xp.abs(curvatures).max(-1, keepdims=True) + 1e-14
        lengths = xp.clip(
            (axes * gradient[:, :, None]).sum(1) / curvatures, -_LONGEST_STEP, _LONGEST_STEP
        )
        move = xp.where(free, (axes * lengths[:, None]).sum(2), 0)
        predicted_gain = (gradient * move).sum(1)

        # Near the optimum the gain is below the objective's rounding error, and the step is safe.
        rounding = 1e-14 * (1 + xp.abs(value))

        def halve(search: tuple[Numbers, Numbers]) -> tuple[Numbers, Numbers]:
            halvings = search[0] + 1
            return halvings, objective(position + move * 0.5**halvings) >= value - rounding

        halvings, accepted = loop(
            lambda search: ~search[1] & (search[0] < _HALVINGS) & xp.isfinite(value),
            halve,
            (xp.asarray(-1.0), xp.asarray(False)),
        )
        position = xp.where(accepted, position + move * 0.5**halvings, position)
        return Ascent(
            position, predicted_gain < 1e-4, xp.where(accepted, state.steps + 1, max_steps)
        )

    return loop(
        lambda state: (state.steps < max_steps) & ~state.converged.all(),
        step,
        Ascent(start, xp.zeros(len(start), bool), xp.asarray(0)),
    )


class Joined(NamedTuple):
    """Some parameters side by side in one grid.

    If their blocks differ, as when the labels share one of them, all coordinates form one block.
    """

    parameters: Mapping[str, Parameter]

    @property
    def _n_blocks(self) -> int:
        counts = {len(p.movable) for p in self.parameters.values()}
        return counts.pop() if len(counts) == 1 else 1

    def _join(self, grids: list[Grid]) -> Grid:
        return namespace(*grids).concatenate([g.reshape(self._n_blocks, -1) for g in grids], 1)

    @property
    def free(self) -> Bool[Numbers, "block coordinate"]:
        return self._join([p.movable for p in self.parameters.values()])

    def grid(self, values: Values) -> Grid:
        return self._join([p.to_grid(values[name]) for name, p in self.parameters.items()])

    def values(self, grid: Grid) -> Values:
        edges = np.cumsum([p.movable.size // len(grid) for p in self.parameters.values()])[:-1]
        parts = zip(self.parameters.items(), namespace(grid).split(grid, edges, 1), strict=True)
        return {name: p.from_grid(part.reshape(p.movable.shape)) for (name, p), part in parts}

    def objective(self, gain: Callable[[Values], Array], prior_share: Numbers, grid: Grid) -> Array:
        """``gain`` at the values of ``grid``, plus ``prior_share`` times their log prior."""
        values = self.values(grid)
        return gain(values) + prior_share * log_prior(self.parameters, values)

    def improve(
        self,
        gain: Callable[[Values], Array],
        current: Values,
        steps: Numbers,
        proposal: Values | None = None,
    ) -> tuple[Values, Bool[Array, " block"]]:
        """Maximise ``gain`` plus the log prior, from the better of ``current`` and ``proposal``.

        Returns the new values, and for each block whether it converged.
        """
        objective = functools.partial(self.objective, gain, 1)
        start = jnp.asarray(self.grid(current))
        if proposal is not None:
            other = self.grid(proposal)
            start = jnp.where(objective(other) >= objective(start), other, start)
        measure = functools.partial(derivatives, objective, self.free)
        ascent = maximise(objective, measure, start, self.free, steps)
        return self.values(ascent.position), ascent.converged
