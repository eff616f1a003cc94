"""Families whose values are angles."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float
from scipy.special import ive

from ppl_models.core.arrays import Numbers
from ppl_models.core.circular import TURN, wrap
from ppl_models.core.parameters import Values
from ppl_models.execution.parts import Parts
from ppl_models.observations.arguments import Profile
from ppl_models.observations.family import Bounds, Family, Observations, Observed, observed_columns
from ppl_models.observations.rounding import Rounding
from ppl_models.tables import statistics

# The data's density is estimated by a von Mises kernel of this concentration, as a Fourier series.
_KERNEL, _ORDERS = 4.0, np.arange(1, 9)
# The mean resultant length of a von Mises with a concentration of 2.
_TYPICAL_LENGTH = 0.68889
_DIRECTIONS = np.linspace(-np.pi, np.pi, 360, endpoint=False)


def _totals(part: Observed) -> tuple[np.ndarray, np.ndarray]:
    """The sums of exp(i k y) for each order k, and how many angles lie in each range.

    The ranges are below -pi, below 0, above 0 and above pi, which show the turn that the data uses.
    """
    y = part[0][~np.isnan(part[0])]
    unit_vectors, powers, moments = np.exp(1j * y), np.ones(len(y), complex), []
    for _ in _ORDERS:
        powers *= unit_vectors
        moments.append(powers.sum())
    sides = y < -np.pi - 0.01, y < 0, y > 0, y > np.pi + 0.01
    return np.array(moments), np.array([side.sum() for side in sides])


class Circular(Family):
    """A family of angles, whose argument ``loc`` is its mean direction."""

    is_circular = True

    def profile(self, parts: Parts, symbols: tuple[Hashable, ...]) -> Profile:
        """Find the direction in which the data is sparsest, on a grid that rotates with it."""
        moments, (far_below, below, above, far_above) = parts.total(_totals)
        directions = np.angle(moments[0]) + _DIRECTIONS
        density = np.exp(-1j * np.outer(directions, _ORDERS)) @ (ive(_ORDERS, _KERNEL) * moments)
        center = float(wrap(directions[density.real.argmin()] + np.pi))
        middle = np.pi if far_above and not below else -np.pi if far_below and not above else 0.0
        typical = self._from_resultant(np.array([center]), np.array([_TYPICAL_LENGTH]), None)
        angles = parts.derive(observed_columns)
        return Profile(
            center=center,
            typical={name: float(value[0]) for name, value in typical.items()},
            middle=middle,
            cut=center - np.pi,
            rounding=Rounding.of(angles, statistics.moments(angles)),
        )

    def _from_resultant(
        self, direction: np.ndarray, length: np.ndarray, rng: np.random.Generator | None
    ) -> Values:
        """Rough arguments for mean resultant vectors of this direction and length."""
        variance = -2 * np.log(length)
        return self.rough(0 * direction[:, None], variance[:, None], rng) | {"loc": direction}

    def write(self, y: np.ndarray, profile: Profile) -> np.ndarray:
        return wrap(y, profile.middle)

    def features(self, y: Observations, given: Values, profile: Profile) -> np.ndarray:
        return np.nan_to_num(np.hstack([np.cos(y - profile.center), np.sin(y - profile.center)]))

    def guess(
        self,
        y: Observations,
        weights: np.ndarray,
        given: Values,
        profile: Profile,
        rng: np.random.Generator | None,
    ) -> Values:
        totals = weights.T @ self.features(y, given, profile)
        cosine, sine = totals.T / (weights.sum(0) + 1)
        length = np.hypot(cosine, sine).clip(0.05, 0.99)
        return self._from_resultant(profile.center + np.arctan2(sine, cosine), length, rng)

    def sort_keys(self, packed: Values) -> list[np.ndarray]:
        """States go anticlockwise from the direction in which the data is sparsest."""
        directions = np.arctan2(packed["loc"][..., 1], packed["loc"][..., 0])
        return super().sort_keys(packed | {"loc": directions})

    def mean(self, arguments: Values) -> Float[Array, "*cell 2"]:
        """The mean resultant vector, [E cos, E sin], by quadrature about ``loc``."""
        member = self.distribution({name: value[..., None] for name, value in arguments.items()})
        angles = arguments["loc"][..., None] + _DIRECTIONS
        weights = jax.nn.softmax(member.log_prob(angles))
        return jnp.stack([(weights * part(angles)).sum(-1) for part in (jnp.cos, jnp.sin)], -1)

    def probability_bounds(self, arguments: Values, y: Array, cut: Numbers) -> Bounds:
        """The probability of the arc that runs anticlockwise from ``cut`` to ``y``."""
        rotation = cut + np.pi
        rotated = arguments | {"loc": arguments["loc"] - rotation}
        return super().probability_bounds(rotated, wrap(y - rotation), cut)


class CauchyOnCircle(Circular):
    """The wrapped Cauchy, whose ``concentration`` is its mean resultant length."""

    def _from_resultant(
        self, direction: np.ndarray, length: np.ndarray, rng: np.random.Generator | None
    ) -> Values:
        return {"loc": direction, "concentration": length}

    def mean(self, arguments: Values) -> Float[Array, "*cell 2"]:
        loc, length = arguments["loc"], arguments["concentration"]
        return jnp.stack([length * jnp.cos(loc), length * jnp.sin(loc)], -1)


class VonMises(Circular):
    """The von Mises, the circle's counterpart of the normal."""

    def _from_resultant(
        self, direction: np.ndarray, length: np.ndarray, rng: np.random.Generator | None
    ) -> Values:
        return {"loc": direction, "concentration": length * (2 - length**2) / (1 - length**2)}

    def mean(self, arguments: Values) -> Float[Array, "*cell 2"]:
        """The mean resultant vector, [E cos, E sin]."""
        loc, concentration = arguments["loc"], arguments["concentration"]
        length = jax.scipy.special.i1e(concentration) / jax.scipy.special.i0e(concentration)
        return jnp.stack([length * jnp.cos(loc), length * jnp.sin(loc)], -1)

    def probability_below(self, arguments: Values, y: Array) -> Array:
        """The distribution function from -pi: a Fourier series, or a normal if concentrated."""
        loc, concentration = arguments["loc"], arguments["concentration"]

        def from_mean(angle: Array) -> Array:
            def add(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
                order = 80.0 - i
                ratio = 1 / (2 * order / concentration + state[0])
                return ratio, ratio * (jnp.sin(order * angle) / order + state[1])

            series = jax.lax.fori_loop(
                0, 80, add, (jnp.zeros_like(concentration), jnp.zeros_like(angle * concentration))
            )[1]
            turns = jnp.round(angle / TURN)
            chord = 2 * jnp.sin((angle - TURN * turns) / 2)
            narrow = jax.scipy.special.ndtr(jnp.sqrt(concentration) * chord) - 0.5
            return jnp.where(concentration < 100, (angle / 2 + series) / np.pi, narrow + turns)

        return (from_mean(wrap(y[..., 0]) - loc) - from_mean(-np.pi - loc))[..., None]
