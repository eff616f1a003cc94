"""One no-U-turn transition and the tuning of its step size, from NumPyro's private ``hmc_util``.

NumPyro's public kernel fixes the length of its warm-up when it is compiled. These parts do not, so
one compiled program serves every stage of every run.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.infer import hmc_util

from ppl_models.core.arrays import Numbers

MAX_TREE_DEPTH = 14
# On a nearly normal posterior a step turns through 1.3 radians, so the third makes the U-turn.
LONG_STEP = 2 * float(np.tan(1.3 / 2))


class Position(NamedTuple):
    """A point in whitened coordinates, with the potential energy there and its gradient."""

    w: Numbers
    potential: Numbers
    gradient: Numbers


class Trajectory(NamedTuple):
    """The point that a transition chose, and its diagnostics."""

    position: Position
    energy: Array
    acceptance_rate: Array
    n_steps: Array
    tree_depth: Array
    diverging: Array


def no_u_turn(
    potential: Callable[[Array], Array],
    start: Position,
    step_size: Numbers,
    max_tree_depth: Numbers,
    is_nearly_normal: Numbers,
    key: Array,
) -> Trajectory:
    """Make one transition from ``start``, with a unit metric.

    If the posterior ``is_nearly_normal``, each leapfrog step of size ``h`` moves the position less,
    by the factor ``1 / (1 + h^2 / 4)``. On a standard normal the step is then an exact rotation
    through ``2 arctan(h / 2)``, so only the departure from normality limits its size. It stays
    reversible and preserves volume, so the draws are exact for any posterior.
    """
    kinetic, keys = hmc_util.euclidean_kinetic_energy, jax.random.split(key)
    _, leapfrog = hmc_util.velocity_verlet(potential, kinetic)
    drift = jnp.where(is_nearly_normal, 1 / (1 + step_size**2 / 4), 1)
    momentum = jax.random.normal(keys[0], start.w.shape)
    tree = hmc_util.build_tree(
        lambda size, inverse_mass, state: leapfrog(size, drift * inverse_mass, state),
        kinetic,
        hmc_util.IntegratorState(start.w, momentum, start.potential, start.gradient),
        jnp.ones_like(start.w),
        step_size,
        keys[1],
        max_tree_depth=(max_tree_depth, MAX_TREE_DEPTH),
    )
    return Trajectory(
        Position(tree.z_proposal, tree.z_proposal_pe, tree.z_proposal_grad),
        tree.z_proposal_energy,
        tree.sum_accept_probs / tree.num_proposals,
        tree.num_proposals,
        tree.depth,
        tree.diverging,
    )


class Tuning(NamedTuple):
    """The state of dual averaging for the log step size, in NumPyro's order."""

    latest: Numbers
    average: Numbers
    mean_shortfall: Numbers
    n_updates: Numbers
    prior: Numbers

    @classmethod
    def from_guess(cls, step_size: float) -> "Tuning":
        """Start at a good guess of the step size, and shrink towards a little more than it."""
        log_step = np.log(np.float64(step_size))
        return cls(log_step, log_step, np.float64(0), np.int64(0), log_step + np.log(3))

    def updated(self, shortfall: Numbers) -> "Tuning":
        """Return the state after a transition whose acceptance rate was ``shortfall`` too low."""
        _, update = hmc_util.dual_averaging()
        return Tuning(*update(shortfall, tuple(self)))
