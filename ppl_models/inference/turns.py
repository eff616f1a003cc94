"""What the engines do about angles, whose posterior repeats every turn along their coordinates."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int
from numpyro.primitives import Messenger

from ppl_models.core.arrays import Numbers
from ppl_models.core.circular import TURN, Angles
from ppl_models.core.parameters import Values
from ppl_models.core.parameters.angles import Wrapped, is_circular
from ppl_models.inference.protocol import Labels, Problem
from ppl_models.inference.target import Density, Program, Site, Target, WithChange

# The sd of a window's Gaussian, in radians. A whole turn away it has fallen by a factor of 1e5.
_WIDTH = 1.3


def angles_of(problem: Problem) -> Mapping[str, Angles]:
    """The parameters that hold angles."""
    if isinstance(problem.labels, CircularSites):
        return problem.labels.angles
    return {
        name: angles for name, p in problem.parameters.items() if p.size and (angles := p.angles)
    }


def reported(problem: Problem, values: Values) -> Values:
    """``values`` with their angles on the turn on which estimates are reported."""
    return values | {name: each.reported(values[name]) for name, each in angles_of(problem).items()}


def near(problem: Problem, values: Values, pivot: Values) -> Values:
    """A point or draws, with every angle within half a turn of ``pivot``'s."""
    angles = angles_of(problem).items()
    return values | {name: each.near(values[name], pivot[name]) for name, each in angles}


def centred(problem: Problem, draws: Values, pivot: Values | None = None) -> Values:
    """``[draw, ...]`` values with each angle on the turn centred at its circular mean.

    Quantiles, sds, ranks and R-hat of such draws are those on the circle. The mean itself is the
    one nearest ``pivot``, or without a pivot the one that is reported.
    """
    moved = dict(draws)
    for name, angles in angles_of(problem).items():
        mean = angles.mean(draws[name])
        mean = angles.reported(mean) if pivot is None else angles.near(mean, pivot[name])
        moved[name] = angles.near(draws[name], mean)
    return moved


class Window(NamedTuple):
    """Weights that fade out half a turn from ``center``, in the coordinates at ``positions``.

    A density that repeats for ever has no finite mass: chains drift and never turn back, and a
    guide widens without limit. Times a window it is proper. The weights of points whole turns apart
    sum to 1, so the distribution of the directions is exactly what it was.
    """

    positions: Int[np.ndarray, " angle"]
    center: Float[np.ndarray, " angle"]

    def log_weight(self, z: Float[Array, " size"]) -> Array:
        offset = z[self.positions] - self.center
        nearest = offset - TURN * jnp.round(offset / TURN)
        copies = nearest + TURN * np.arange(-1, 2)[:, None]
        total = jax.nn.logsumexp(-((copies / _WIDTH) ** 2) / 2, 0)
        return (-((offset / _WIDTH) ** 2) / 2 - total).sum()


class _WindowedDensity(Density):
    """Its ``program`` is the whole density that it weights, which may be of any subclass."""

    def terms(self, z: Array, data: WithChange, jacobian: Numbers) -> tuple[Array, Array]:
        log_density, log_likelihood = cast(Density, self.program).terms(z, data.data, jacobian)
        return log_density + data.change.log_weight(z), log_likelihood


def windowed(problem: Problem, center: Float[np.ndarray, " size"]) -> Target:
    """The target to sample from: the problem's own, with any angles in a `Window` at ``center``."""
    target, angles = problem.target, angles_of(problem)
    if not any(each.periodic.size for each in angles.values()):
        return target
    places = target.density.split(np.arange(target.size))
    positions = np.concatenate([places[name].flat[each.periodic] for name, each in angles.items()])
    return replace(
        target,
        density=_WindowedDensity(cast(Program, target.density), target.density.sites),
        data=WithChange(target.data, Window(positions, center[positions])),
        divided=None,
    )


class Unrolled(Messenger):
    """Lets the latent circular sites of a user's program range over the whole line.

    NumPyro would map each to the interval from -pi to pi, whose ends no chain can cross.
    """

    def process_message(self, msg: Site) -> None:
        if msg["type"] == "sample" and not msg["is_observed"] and is_circular(msg["fn"].support):
            msg["fn"] = Wrapped(msg["fn"])


class CircularSites(Labels):
    """The symmetries of a user's program, which include whole turns of its ``angles``."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """``shapes`` are those of the latent circular sites of an `Unrolled` program."""
        self.angles = {
            name: Angles(np.ones(shape, bool), np.arange(math.prod(shape)))
            for name, shape in shapes.items()
        }
