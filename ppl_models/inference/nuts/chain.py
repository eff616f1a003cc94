"""One Markov chain: NumPyro's no-U-turn kernel, driven in chunks in whitened coordinates."""

import copy
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

from ppl_models.core.arrays import Numbers, random_key
from ppl_models.execution import hardware
from ppl_models.execution.checkpoints import Checkpoint
from ppl_models.execution.mapping import as_draws, take_draws
from ppl_models.execution.progress import Bar
from ppl_models.execution.runtime import compiled
from ppl_models.execution.workers import Pacer, in_parallel
from ppl_models.inference.curvature import Gaussian
from ppl_models.inference.nuts.kernel import LONG_STEP, Position, Tuning, no_u_turn
from ppl_models.inference.target import Density, ProgramData, Target

_CHUNK = 256
STATS = ("lp", "energy", "acceptance_rate", "step_size", "n_steps", "tree_depth", "diverging")


class ChainState(NamedTuple):
    """All that a chain carries from one transition to the next."""

    position: Position
    tuning: Tuning
    iteration: Numbers


class Settings(NamedTuple):
    """What stays the same through a run of transitions. ``center + factor @ w`` is the position."""

    center: Numbers
    factor: Numbers
    seed: Numbers
    tune: Numbers
    target_accept: Numbers
    max_tree_depth: Numbers
    is_nearly_normal: Numbers = np.False_


class Segment(NamedTuple):
    """Successive draws and their gradients, in the whitened coordinates, and their `STATS`."""

    w: Float[Numbers, "draw size"]
    gradient: Float[Numbers, "draw size"]
    stats: Float[Numbers, "draw stat"]

    def stat(self, name: str) -> np.ndarray:
        return self.stats[..., STATS.index(name)]


def _advance(
    density: Density, data: ProgramData, state: ChainState, settings: Settings, n: Array
) -> tuple[ChainState, Segment]:
    """Make ``n`` transitions, at most `_CHUNK`. The segment has room for that many."""

    def potential(w: Array) -> Array:
        offset = (settings.factor * w).sum(-1) if settings.factor.ndim == 2 else settings.factor * w
        return -density.log_density(settings.center + offset, data)

    def transition(i: Array, loop: tuple[ChainState, Segment]) -> tuple[ChainState, Segment]:
        (position, tuning, iteration), segment = loop
        key = jax.random.fold_in(random_key(settings.seed, simple=True), iteration)
        step_size = jnp.exp(jnp.where(settings.tune, tuning.latest, tuning.average))
        position, energy, acceptance, *tree = no_u_turn(
            potential, position, step_size, settings.max_tree_depth, settings.is_nearly_normal, key
        )
        tuned = tuning.updated(settings.target_accept - acceptance)
        tuning = jax.tree.map(lambda new, old: jnp.where(settings.tune, new, old), tuned, tuning)
        stats = jnp.array([-position.potential, energy, acceptance, step_size, *tree], float)
        row = Segment(position.w, position.gradient, stats)
        segment = jax.tree.map(lambda rows, value: rows.at[i].set(value), segment, row)
        return ChainState(position, tuning, iteration + 1), segment

    size = len(state.position.w)
    empty = Segment(*(jnp.zeros((_CHUNK, width)) for width in (size, size, len(STATS))))
    return lax.fori_loop(0, n, transition, (state, empty))


_transitions = compiled(_advance)


@compiled
def _transitions_abreast(
    density: Density, data: ProgramData, states: ChainState, settings: Settings, n: Array
) -> tuple[ChainState, Segment]:
    """`_advance` for stacked chains. The segment's axes are ``[draw, chain, ...]``."""
    each = jax.vmap(lambda state, own: _advance(density, data, state, own, n), out_axes=(0, 1))
    return each(states, settings)


def precompile(target: Target) -> None:
    """Compile one chain's transitions for this target, by taking none of them."""
    zeros = np.zeros(target.size)
    metric = Gaussian.unit(zeros) if target.scales is None else Gaussian(zeros, zeros, zeros)
    settings = Settings(
        metric.center, metric.factor, np.int64(0), np.False_, np.float64(0), np.int64(1)
    )
    _transitions(
        target.density,
        target.data,
        ChainState(Position(zeros, np.float64(0), zeros), Tuning.from_guess(1), np.int64(0)),
        settings,
        np.int64(0),
    )


class Chain:
    """A chain whose metric is a Gaussian's covariance, and which starts over-dispersed about it."""

    def __init__(
        self,
        target: Target,
        metric: Gaussian,
        rng: np.random.Generator,
        max_tree_depth: int,
        checkpoint: Checkpoint,
    ) -> None:
        self._target, self._max_tree_depth = target, np.int64(max_tree_depth)
        self._seed, self._pacer = rng.integers(2**31), Pacer(_CHUNK)
        self._checkpoint = checkpoint
        offset = 2 * rng.standard_normal(target.size)
        top = target.evaluate(metric.center, jacobian=True).value
        # Twice the sd costs about 2 per coordinate; a far larger fall means that the metric is too
        # wide.
        while (
            not target.evaluate(metric.position(offset), jacobian=True).value
            >= top - 10 - 6 * target.size
        ):
            offset /= 2
        self._place(metric, metric.position(offset), target.size**-0.25, np.int64(0))

    def _place(self, metric: Gaussian, z: np.ndarray, step_size: float, iteration: Numbers) -> None:
        self.metric, self._is_nearly_normal = metric, False
        point = self._target.evaluate(z, jacobian=True)
        start = Position(
            metric.whiten(z), np.float64(-point.value), -metric.pull_back(point.gradient)
        )
        self._state = ChainState(start, Tuning.from_guess(step_size), iteration)

    @property
    def step_size(self) -> float:
        return float(np.exp(self._state.tuning.average))

    def set_step_size(self, step_size: float) -> None:
        tuning = self._state.tuning._replace(average=np.log(step_size))
        self._state = self._state._replace(tuning=tuning)

    def with_long_steps(self) -> "Chain":
        """A copy that takes the few long steps which suit a nearly normal posterior."""
        other = copy.copy(self)
        other._is_nearly_normal = True
        other.set_step_size(LONG_STEP)
        return other

    def update_metric(self, metric: Gaussian) -> None:
        """Change the metric, and tune the step size afresh."""
        z = self.metric.position(self._state.position.w)
        self._place(metric, z, self.step_size, self._state.iteration)

    def run(self, n: int, target_accept: float | None, bar: Bar) -> Segment:
        """Take ``n`` draws, tuning the step size towards ``target_accept`` unless that is None."""
        settings = self._settings(target_accept)
        self._state, segment = self._in_chunks(_transitions, self._state, settings, n, bar)
        return segment

    @staticmethod
    def run_all(
        chains: Sequence["Chain"], n: int, target_accept: float | None, bar: Bar
    ) -> list[Segment]:
        """`run` each chain: on a thread, or on an accelerator abreast, if they share a target."""
        first = chains[0]
        is_shared = all(chain._target is first._target for chain in chains)
        if not (is_shared and hardware.is_accelerator(hardware.THREAD.device)):
            return in_parallel(lambda chain: chain.run(n, target_accept, bar), chains)
        states = as_draws([chain._state for chain in chains])
        settings = as_draws([chain._settings(target_accept) for chain in chains])
        states, segments = first._in_chunks(_transitions_abreast, states, settings, n, bar)
        for i, chain in enumerate(chains):
            chain._state = take_draws(states, i)
        return [Segment(*(part[:, i] for part in segments)) for i in range(len(chains))]

    def _settings(self, target_accept: float | None) -> Settings:
        return Settings(
            self.metric.center,
            self.metric.factor,
            self._seed,
            np.bool_(target_accept is not None),
            np.float64(target_accept or 0),
            self._max_tree_depth,
            np.bool_(self._is_nearly_normal),
        )

    def _in_chunks(
        self,
        transitions: Callable[..., tuple[ChainState, Segment]],
        state: ChainState,
        settings: Settings,
        n: int,
        bar: Bar,
    ) -> tuple[ChainState, Segment]:
        """Make ``n`` transitions in short calls, each of which a checkpoint keeps."""
        target, chunks, run = self._target, [], self._checkpoint.within(settings, state, n)

        def chunk_of(size: int) -> tuple[ChainState, Segment]:
            return transitions(target.density, target.data, state, settings, np.int64(size))

        def some() -> tuple[ChainState, list[np.ndarray]]:
            done, (reached, segment) = self._pacer.run(chunk_of, n)
            return reached, [part[:done].copy() for part in segment]

        while n:
            # A checkpoint gives named tuples back as plain ones.
            (position, tuning, iteration), chunk = run.within(n).recall(some)
            state = ChainState(Position(*position), Tuning(*tuning), iteration)
            n -= len(chunk[0])
            chunks.append(chunk)
            bar.update(len(chunk[0]) * np.size(iteration))
        return state, Segment(*map(np.concatenate, zip(*chunks, strict=True)))
