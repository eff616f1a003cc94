"""Gaussian approximations at the modes of the unconstrained posterior.

They include the Jacobian, as the density that the samplers explore does, and are where those start.
A point fit's intervals are about its own estimate instead, and come from `inference.uncertainty`.
"""

from typing import NamedTuple

import numpy as np

from ppl_models.core.errors import DataError, listed
from ppl_models.core.parameters import Values
from ppl_models.execution.checkpoints import NOWHERE, Checkpoint
from ppl_models.inference import quasi_newton, turns
from ppl_models.inference.em import Controls
from ppl_models.inference.protocol import GaussianMode, Modes, Problem
from ppl_models.inference.reduction import reduced
from ppl_models.inference.search import matched_to, search
from ppl_models.inference.target import Target

CHAINS, DRAWS = 4, 1000
# A mode with at least this share of the best one's mass is comparable to it.
COMPARABLE = 0.05
_MOST_MODES = 6


def mode_near(problem: Problem, values: Values) -> GaussianMode:
    """Climb from ``values`` to the nearest mode, and return the Laplace approximation there."""
    inward = {name: p.inward(values[name]) for name, p in problem.parameters.items()}
    near = reduced(problem, values | inward, jacobian=True, gain=0.01)
    start = near.target.unconstrain(near.values)
    end = quasi_newton.climb(near.target, start, jacobian=True, gain=0.05, max_iter=500)
    gaussian, point = end.gaussian, end.path[-1]
    if end.converged and gaussian.usable:
        # What is left is too little to change the curvature, so one Newton step finishes the climb.
        gaussian = gaussian._replace(center=gaussian.position(gaussian.pull_back(point.gradient)))
    log_mass = point.value + near.log_volume(gaussian)
    return GaussianMode(near.joined(gaussian), log_mass, near.decoupling)


def sampled_target(problem: Problem, mode: GaussianMode) -> Target:
    """The density that a sampler explores from this mode."""
    target = turns.windowed(problem, mode.gaussian.center)
    return target if mode.coordinates is None else mode.coordinates.applied_to(target)


def find_modes(
    problem: Problem,
    rng: np.random.Generator,
    n_starts: int | None,
    init: object,
    progress: bool | None,
    checkpoint: Checkpoint = NOWHERE,
) -> Modes:
    """Search for the distinct modes of comparable mass, unless the problem knows them already."""
    if problem.modes is not None:
        return problem.modes
    found = search(
        problem,
        rng,
        n_starts=n_starts,
        init=init,
        controls=Controls(1e-8),
        progress=progress,
        checkpoint=checkpoint,
    )
    target, modes = problem.target, list[GaussianMode]()
    candidates = (mode_near(problem, mode.values) for mode in found.modes[:_MOST_MODES])
    for mode in sorted(candidates, key=lambda mode: -mode.log_mass):
        if modes and mode.log_mass < modes[0].log_mass + np.log(COMPARABLE):
            break
        values = target.constrain(mode.gaussian.center)
        apart = (
            other.gaussian.whiten(
                target.unconstrain(
                    matched_to(problem, values, target.constrain(other.gaussian.center))
                )
            )
            for other in modes
        )
        if all(np.linalg.norm(offset) > 2 for offset in apart):
            modes.append(mode)
    heaviest = target.constrain(modes[0].gaussian.center)
    # The highest mode sets the order of the labels, as it does for the point engines.
    return Modes(modes, matched_to(problem, heaviest, found.modes[0].values), found.climbs)


def require_proper(problem: Problem, purpose: str) -> None:
    """Refuse flat priors, which ``purpose`` cannot use."""
    flat = [name for name, p in problem.parameters.items() if p.size and p.is_flat]
    if flat:
        raise DataError(
            f"{purpose} needs proper priors, but those of {listed(flat)} are flat. "
            "Use priors='weak', or method='em' for maximum likelihood."
        )


def aligned_draws(problem: Problem, z: np.ndarray, pivot: Values) -> tuple[Values, np.ndarray]:
    """Turn ``[chain, draw, size]`` positions into values whose labels match ``pivot``'s.

    Also returns where each label was before. Angles are centred on their circular means.
    """
    draws, orders = problem.labels.align(
        problem.target.constrain(z.reshape(-1, z.shape[-1])), pivot
    )
    draws = turns.centred(problem, draws)
    by_chain = {name: value.reshape(z.shape[:2] + value.shape[1:]) for name, value in draws.items()}
    return by_chain, orders.astype(np.int16).reshape(*z.shape[:2], orders.shape[1])


def share_relabelled(orders: np.ndarray) -> float:
    """Return the share of draws whose labels switched within their chain.

    A chain that is relabelled throughout does not count: it only started in another arrangement.
    """
    moved = (orders != np.arange(orders.shape[-1])).any(-1).mean(1)
    return float(np.minimum(moved, 1 - moved).mean())


def mean_of(problem: Problem, draws: Values) -> Values:
    """The mean of each entry: circular for an angle, and for a fixed entry exactly its value."""
    angles = turns.angles_of(problem)
    return {
        name: angles[name].mean(value.reshape(-1, *value.shape[2:]))
        if name in angles
        else value[0, 0] + (value - value[0, 0]).mean((0, 1))
        for name, value in draws.items()
    }


class Approximation(NamedTuple):
    """``[chain, draw, ...]`` draws that stand for a fit's uncertainty.

    Those of a point fit do not vary in directions without curvature. ``probes`` then holds the
    central values, followed by values some way along each such direction.
    """

    draws: Values
    probes: Values | None = None
    standard_errors: Values | None = None
