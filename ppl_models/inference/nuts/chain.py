"""One Markov chain: NumPyro's no-U-turn kernel, driven in chunks in whitened coordinates."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float
from numpyro.infer import hmc_util

from ppl_models.core.arrays import random_key
from ppl_models.execution.checkpoints import Checkpoint
from ppl_models.execution.runtime import compiled
from ppl_models.execution.workers import Pacer
from ppl_models.inference.curvature import Gaussian
from ppl_models.inference.target import Density, Target

_CHUNK = 256
STATS = ("lp", "energy", "acceptance_rate", "step_size", "n_steps", "tree_depth", "diverging")


class State(NamedTuple):
    w: Any
    potential: Any
    gradient: Any
    tuning: Any
    iteration: Any


class Settings(NamedTuple):
    center: Any
    factor: Any
    seed: Any
    tune: Any
    target_accept: Any
    max_tree_depth: Any


class Segment(NamedTuple):
    """Successive draws and their gradients, in the whitened coordinates, and their `STATS`."""

    w: Float[Any, "draw size"]
    gradient: Float[Any, "draw size"]
    stats: Float[Any, "draw stat"]

    def stat(self, name: str) -> np.ndarray:
        return self.stats[..., STATS.index(name)]


MAX_TREE_DEPTH = 14


@compiled
def _transitions(
    density: Density, data: Any, state: State, settings: Settings, n: Array
) -> tuple[State, Segment]:
    def potential(w: Array) -> Array:
        offset = (settings.factor * w).sum(-1) if settings.factor.ndim == 2 else settings.factor * w
        return -density.log_density(settings.center + offset, data)

    kinetic = hmc_util.euclidean_kinetic_energy
    _, leapfrog = hmc_util.velocity_verlet(potential, kinetic)
    _, tune = hmc_util.dual_averaging()

    def transition(i: Array, loop: tuple[State, Segment]) -> tuple[State, Segment]:
        state, segment = loop
        keys = jax.random.split(
            jax.random.fold_in(random_key(settings.seed, simple=True), state.iteration)
        )
        momentum = jax.random.normal(keys[0], state.w.shape)
        step_size = jnp.exp(jnp.where(settings.tune, state.tuning[0], state.tuning[1]))
        tree = hmc_util.build_tree(
            leapfrog,
            kinetic,
            hmc_util.IntegratorState(state.w, momentum, state.potential, state.gradient),
            jnp.ones_like(state.w),
            step_size,
            keys[1],
            max_tree_depth=(settings.max_tree_depth, MAX_TREE_DEPTH),
        )
        acceptance = tree.sum_accept_probs / tree.num_proposals
        tuned = tune(settings.target_accept - acceptance, state.tuning)
        tuning = jax.tree.map(
            lambda new, old: jnp.where(settings.tune, new, old), tuned, state.tuning
        )
        state = State(
            tree.z_proposal, tree.z_proposal_pe, tree.z_proposal_grad, tuning, state.iteration + 1
        )
        stats = (
            -state.potential,
            tree.z_proposal_energy,
            acceptance,
            step_size,
            tree.num_proposals,
            tree.depth,
            tree.diverging,
        )
        row = Segment(state.w, state.gradient, jnp.array(stats, float))
        return state, jax.tree.map(lambda rows, value: rows.at[i].set(value), segment, row)

    empty = Segment(
        *(jnp.zeros((_CHUNK, width)) for width in (len(state.w), len(state.w), len(STATS)))
    )
    return lax.fori_loop(0, n, transition, (state, empty))


def _tuning(step_size: float) -> tuple[Any, ...]:
    """NumPyro's dual-averaging state, aimed a little above a good guess of the step size."""
    log_step = np.log(np.float64(step_size))
    return log_step, log_step, np.float64(0), np.int64(0), log_step + np.log(3)


def precompile(target: Target) -> None:
    zeros = np.zeros(target.size)
    frame = Gaussian.unit(zeros) if target.scales is None else Gaussian(zeros, zeros, zeros)
    settings = Settings(
        frame.center, frame.factor, np.int64(0), np.False_, np.float64(0), np.int64(1)
    )
    _transitions(
        target.density,
        target.data,
        State(zeros, np.float64(0), zeros, _tuning(1), np.int64(0)),
        settings,
        np.int64(0),
    )


class Chain:
    """A chain that starts over-dispersed around ``frame``'s centre, with that frame as
    its metric.
    """

    def __init__(
        self,
        target: Target,
        frame: Gaussian,
        rng: np.random.Generator,
        max_tree_depth: int,
        checkpoint: Checkpoint,
    ) -> None:
        self._target, self._max_tree_depth = target, np.int64(max_tree_depth)
        self._seed, self._pacer = rng.integers(2**31), Pacer(_CHUNK)
        self._iteration, self._checkpoint = np.int64(0), checkpoint
        offset = 2 * rng.standard_normal(target.size)
        top = target.evaluate(frame.center, jacobian=True).value
        # Twice the sd costs about 2 per coordinate; a far larger fall means that the frame is too
        # wide.
        while (
            not target.evaluate(frame.position(offset), jacobian=True).value
            >= top - 10 - 6 * target.size
        ):
            offset /= 2
        self._place(frame, frame.position(offset), target.size**-0.25)

    def _place(self, frame: Gaussian, z: np.ndarray, step_size: float) -> None:
        self.frame = frame
        point = self._target.evaluate(z, jacobian=True)
        self._state = State(
            frame.whiten(z),
            np.float64(-point.value),
            -frame.pull_back(point.gradient),
            _tuning(step_size),
            self._iteration,
        )

    @property
    def step_size(self) -> float:
        return float(np.exp(self._state.tuning[1]))

    def reframe(self, frame: Gaussian) -> None:
        """Change the metric, and tune the step size afresh."""
        self._place(frame, self.frame.position(self._state.w), self.step_size)

    def run(self, n: int, target_accept: float | None, bar: Any) -> Segment:
        """Take ``n`` draws, tuning the step size towards ``target_accept`` unless that is None."""
        tune = np.bool_(target_accept is not None)
        settings = Settings(
            self.frame.center,
            self.frame.factor,
            self._seed,
            tune,
            np.float64(target_accept or 0),
            self._max_tree_depth,
        )
        target, chunks, run = self._target, [], self._checkpoint.within(settings, self._state, n)

        def transitions(size: int) -> tuple[State, Segment]:
            return _transitions(target.density, target.data, self._state, settings, np.int64(size))

        def some() -> tuple[State, list[np.ndarray]]:
            done, (state, segment) = self._pacer.run(transitions, n)
            return state, [part[:done].copy() for part in segment]

        while n:
            state, chunk = run.within(n).recall(some)
            self._state, n = State(*state), n - len(chunk[0])
            chunks.append(chunk)
            bar.update(len(chunk[0]))
        self._iteration = self._state.iteration
        return Segment(*map(np.concatenate, zip(*chunks, strict=True)))
