"""EM's iteration, accelerated by SQUAREM with a monotone safeguard.

An iteration is one pass over the data. They come in threes: two plain updates, then a trial of the
point extrapolated from them, which is kept only if it scores at least as well.
"""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ppl_models.core.arrays import Numbers, ProgramData
from ppl_models.core.parameters import Values
from ppl_models.inference.em.step import EMStep, Update

CHUNK = 128
_FIRST, _SECOND, _TRIAL = 0, 1, 2


class Controls(NamedTuple):
    """The options of EM.

    It stops when the gain still to come is estimated below ``tol * max(1, |objective|)``, or when
    no parameter changes by ``param_tol``.
    """

    tol: Numbers
    accelerate: Numbers = True
    newton_steps: Numbers = 3
    param_tol: Numbers = 0.0

    def typed(self) -> "Controls":
        """Return a copy with fixed NumPy types, so that ``0`` and ``0.0`` share one compilation."""
        kinds = np.float64, np.bool_, np.int64, np.float64
        return Controls(*(kind(value) for kind, value in zip(kinds, self, strict=True)))


class Packing(Protocol):
    """What extrapolation needs of a `Parameter`."""

    def pack(self, value: Numbers) -> Numbers: ...

    def unpack(self, packed: Numbers) -> Numbers: ...


class State(NamedTuple):
    """What EM carries from one iteration to the next.

    Attributes
    ----------
    upcoming
        The next point to be scored.
    best, objective, log_likelihood
        The latest accepted point, and its scores.
    plain
        The latest plain update, to which a rejected trial falls back.
    phase
        Which of the three iterations of a cycle comes next.
    stretch, stretch_limit
        SQUAREM's step length, where 1 is no extrapolation, and its adaptive upper limit.
    slowness
        An estimate of 1 / (1 - rate of convergence). Times a gain, it gives the gain still to come.
    last_gain, last_cycle
        The gain and the objective at the second iteration of the previous cycle.
    """

    upcoming: Values
    best: Values
    plain: Values
    objective: Numbers
    log_likelihood: Numbers
    phase: Numbers
    stretch: Numbers
    stretch_limit: Numbers
    slowness: Numbers
    last_gain: Numbers
    last_cycle: Numbers
    converged: Numbers
    failed: Numbers


def init(values: Values) -> State:
    """The state before the first iteration from ``values``."""
    values = {name: np.asarray(value, np.float64) for name, value in values.items()}
    lowest, one, no = np.float64(-np.inf), np.float64(1), np.False_
    return State(
        values,
        values,
        values,
        lowest,
        lowest,
        np.int64(_FIRST),
        one,
        4 * one,
        one,
        lowest,
        lowest,
        no,
        no,
    )


def advance(
    state: State, update: Update, parameters: Mapping[str, Packing], controls: Controls
) -> State:
    """Take in the score and the update of ``state.upcoming``, and choose the next point.

    Several climbs advance at once if every array has one more, last, axis for them.
    """

    def entries(value: Array) -> tuple[int, ...]:
        return tuple(range(value.ndim - update.objective.ndim))

    def choose(condition: Array, a: Values, b: Values) -> Values:
        return jax.tree.map(lambda x, y: jnp.where(condition, x, y), a, b)

    second, trial = state.phase == _SECOND, state.phase == _TRIAL
    size = jnp.maximum(1, jnp.abs(update.objective))
    rounding = 2e-14 * size + 1e-12
    gain = update.objective - state.objective
    finite = jnp.isfinite(update.objective)
    accepted = finite & (~trial | (state.stretch == 1) | (gain >= 0))
    objective = jnp.where(
        accepted & ~((gain < 0) & (gain > -rounding)), update.objective, state.objective
    )

    x0, x1, x2 = (
        {name: p.pack(v[name]) for name, p in parameters.items()}
        for v in (state.best, state.upcoming, update.values)
    )
    step = jax.tree.map(jnp.subtract, x1, x0)
    bend = jax.tree.map(lambda a, b, c: a - 2 * b + c, x0, x1, x2)
    lengths = [
        sum(jnp.sum(part**2, entries(part)) for part in tree.values()) for tree in (step, bend)
    ]
    # For a linear rate of convergence r, this ratio is 1 / (1 - r).
    ratio = jnp.clip(jnp.sqrt(lengths[0] / (lengths[1] + 1e-300)), 1, 1e4)
    stretch = jnp.where(controls.accelerate, jnp.minimum(ratio, state.stretch_limit), 1)
    leap = {
        name: p.unpack(x0[name] + 2 * stretch * step[name] + stretch**2 * bend[name])
        for name, p in parameters.items()
    }

    slowness = jnp.maximum(ratio, 0.7 * state.slowness)
    shrinking = (gain <= state.last_gain) & (gain * slowness <= controls.tol * size)
    settled = (shrinking | (gain <= rounding)) & (
        objective - state.last_cycle <= jnp.maximum(10 * controls.tol * size, rounding)
    )
    changes = (jnp.abs(state.upcoming[name] - value) for name, value in state.best.items())
    change = jnp.stack([each.max(entries(each)) for each in changes]).max(0)
    still = accepted & jnp.isfinite(state.objective) & (change < controls.param_tol)
    limit = jnp.where(
        accepted,
        jnp.maximum(state.stretch_limit, 4 * state.stretch),
        jnp.maximum(state.stretch / 2, 2),
    )
    return State(
        upcoming=choose(second & (stretch > 1), leap, choose(accepted, update.values, state.plain)),
        best=choose(accepted, state.upcoming, state.best),
        plain=update.values,
        objective=objective,
        log_likelihood=jnp.where(accepted, update.log_likelihood, state.log_likelihood),
        phase=(state.phase + 1) % 3,
        stretch=stretch,
        stretch_limit=jnp.where(trial, limit, state.stretch_limit),
        slowness=jnp.where(second, slowness, state.slowness),
        last_gain=jnp.where(second, gain, state.last_gain),
        last_cycle=jnp.where(second, objective, state.last_cycle),
        converged=(second & finite & settled & (controls.tol > 0)) | still,
        failed=~finite & ~(trial & (state.stretch > 1)),
    )


def iterate(
    em_step: EMStep, state: State, data: ProgramData, controls: Controls, n: Array
) -> tuple[Array, State, Array]:
    """Run up to ``n`` iterations. Returns their number, the state, and each one's two scores."""
    type Loop = tuple[Array, State, Array]

    def iteration(loop: Loop) -> Loop:
        done, state, scores = loop
        state = advance(
            state, em_step(state.upcoming, data, controls.newton_steps), data.parameters, controls
        )
        return (
            done + 1,
            state,
            scores.at[done].set(jnp.stack([state.objective, state.log_likelihood])),
        )

    return lax.while_loop(
        lambda loop: (loop[0] < n) & ~loop[1].converged & ~loop[1].failed,
        iteration,
        (jnp.asarray(0), state, jnp.zeros((CHUNK, 2))),
    )
