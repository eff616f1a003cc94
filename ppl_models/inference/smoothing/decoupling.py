"""Coordinates in which a smooth's coefficients do not depend on its sd.

As they stand, the coefficients shrink with the sd into a funnel. Divided by it, those that the data
determines lie along a narrow curve. Here they are measured from the mean, and in the sds, that the
`Evidence` gives them at each value of the smooths' sds, which removes both. The map is one-to-one
and its Jacobian is included, so the posterior is exact however rough the evidence is.
"""

from dataclasses import replace
from typing import NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular
from jaxtyping import Float, Int

from ppl_models.core.arrays import Numbers
from ppl_models.execution.mapping import over_draws
from ppl_models.inference.smoothing.evidence import Evidence, Penalties
from ppl_models.inference.smoothing.learning import Expansion, Smooths
from ppl_models.inference.target import Density, Program, Target, WithChange


class Decoupling(NamedTuple):
    """The map from the sampler's coordinates to the problem's own.

    It is the identity at the sds at which it was made. There, the coefficients have the ``mean``,
    and ``whitening`` makes them standard normal.
    """

    penalties: Penalties
    evidence: Evidence
    sds: Int[np.ndarray, " sd"]
    basis: Int[np.ndarray, " basis"]
    others: Int[np.ndarray, " other"]
    follow: Float[np.ndarray, "other basis"]
    mean: Float[np.ndarray, " basis"]
    whitening: Float[np.ndarray, "basis basis"]

    @classmethod
    def at(cls, smooths: Smooths, about: Expansion, t: np.ndarray) -> "Decoupling":
        evidence, widths = about.evidence, smooths.penalties.widths(t)
        whitening = np.linalg.cholesky(evidence.precision(widths)).T / widths
        positions = smooths.sds, smooths.basis, smooths.others
        return cls(
            smooths.penalties, evidence, *positions, about.follow, evidence.mean(widths), whitening
        )

    def coupled(self, z: Float[Array, " size"]) -> tuple[Float[Array, " size"], Array]:
        """The problem's own coordinates, and the log Jacobian of the map."""
        widths, before = self.penalties.widths(z[self.sds]), z[self.basis]
        root = jnp.linalg.cholesky(self.evidence.precision(widths))
        middle = solve_triangular(root, widths * self.evidence.score, lower=True)
        scores = self.whitening @ (before - self.mean)
        after = widths * solve_triangular(root, middle + scores, lower=True, trans="T")
        z = z.at[self.basis].set(after).at[self.others].add(self.follow @ (after - before))
        return z, jnp.log(widths * self.whitening.diagonal() / root.diagonal()).sum()

    def positions(self, z: Float[np.ndarray, "draw size"]) -> Float[np.ndarray, "draw size"]:
        """The problem's own coordinates at each draw."""
        return over_draws(_coupled, z, self)

    def applied_to(self, target: Target) -> Target:
        """The same density over these coordinates. Its maps to values are not changed."""
        density = _DecoupledDensity(cast(Program, target.density), target.density.sites)
        return replace(target, density=density, data=WithChange(target.data, self), divided=None)


def _coupled(z: Array, decoupling: Decoupling) -> Array:
    return decoupling.coupled(z)[0]


class _DecoupledDensity(Density):
    """Its ``program`` is the whole density in the problem's own coordinates."""

    def terms(self, z: Array, data: WithChange, jacobian: Numbers) -> tuple[Array, Array]:
        own, log_jacobian = data.change.coupled(z)
        log_density, log_likelihood = cast(Density, self.program).terms(own, data.data, jacobian)
        return log_density + log_jacobian, log_likelihood
