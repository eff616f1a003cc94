"""Parameters whose entries each lie in an interval: locations, scales, rates."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Float

from ppl_models.core.arrays import Numbers, namespace, static
from ppl_models.core.errors import DataError
from ppl_models.core.parameters import priors
from ppl_models.core.parameters.base import Parameter

# The closest that a value comes to a bound, as a share of the bound; and to zero, in units.
_MARGIN, _LEAST = 1e-14, 1e-30


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Elementwise(Parameter):
    """``origin + unit * link(coordinate)``, where the link is the identity, exp or the logistic.

    ``domain`` is the range in which the likelihood is defined. Free entries keep to the part of it
    that the prior supports.
    """

    origin: Float[np.ndarray, "*shape"]
    unit: Float[np.ndarray, "*shape"]
    prior: dist.Distribution | None
    link: str = static()
    domain: tuple[float, float] = static()

    @classmethod
    def build(
        cls,
        name: str,
        prior: priors.Prior,
        fixed: np.ndarray,
        weak: dist.Distribution | None,
        *,
        center: Numbers = 0.0,
        spread: Numbers = 1.0,
        domain: tuple[float, float] = (-np.inf, np.inf),
        floor: Numbers = -np.inf,
    ) -> "Elementwise":
        """Build the parameter, whose free entries stay in ``domain`` and above ``floor``.

        ``weak`` is the default prior. ``center`` and ``spread`` are the origin and the unit of the
        coordinates, where no bound sets them. If these have further leading axes, the parameter is
        scaled to several data sets at once.
        """
        chosen = priors.chosen(name, prior, weak, fixed.shape)
        lower, upper = priors.bounds(chosen)
        lower, upper = np.maximum(lower, np.maximum(domain[0], floor)), np.minimum(upper, domain[1])
        if (lower >= upper).any():
            raise DataError(f"The prior of {name!r} gives no weight to its range, {domain}.")
        link, origin, unit = {
            (False, False): ("identity", center, spread),
            (True, False): ("exp", lower, spread),
            (False, True): ("exp", upper, -spread),
            (True, True): ("logistic", lower, upper - lower),
        }[bool(np.isfinite(lower).all()), bool(np.isfinite(upper).all())]
        movable = np.isnan(fixed).reshape(len(fixed) if fixed.ndim else 1, -1)
        shape = np.broadcast(fixed, origin, unit).shape
        origin, unit = (np.full(shape, part, float) for part in (origin, unit))
        parameter = cls(fixed, movable, np.flatnonzero(movable), origin, unit, chosen, link, domain)
        if flaw := parameter.flaw(fixed):
            raise DataError(f"fixed[{name!r}] {flaw}.")
        return parameter

    def _linked(self, grid: Numbers) -> Numbers:
        xp, coordinates = namespace(grid, self.fixed), self._as_value(grid)
        if self.link == "identity":
            return coordinates
        return xp.exp(coordinates if self.link == "exp" else -xp.logaddexp(0, -coordinates))

    def from_grid(self, grid: Numbers) -> Numbers:
        xp = namespace(grid, self.fixed)
        return xp.where(self.varies, self.origin + self.unit * self._linked(grid), self.fixed)

    def to_grid(self, value: Numbers) -> Numbers:
        xp = namespace(value, self.fixed)
        coordinates = (value - self.origin) / self.unit
        if self.link == "exp":
            margin = _MARGIN * xp.abs(self.origin / self.unit) + _LEAST
            coordinates = xp.log(xp.maximum(coordinates, margin))
        elif self.link == "logistic":
            coordinates = xp.log(
                xp.maximum(coordinates, _MARGIN) / xp.maximum(1 - coordinates, _MARGIN)
            )
        return self._as_grid(xp.where(self.varies, coordinates, 0))

    def _coordinates(self, value: Numbers) -> Numbers:
        return self._as_value(self.to_grid(value))

    def log_jacobian(self, grid: Numbers) -> Numbers:
        terms = self._as_grid(jnp.log(jnp.abs(self.unit))) + jnp.zeros_like(grid)
        if self.link == "exp":
            terms += grid
        elif self.link == "logistic":
            terms -= jnp.logaddexp(0, grid) + jnp.logaddexp(0, -grid)
        return jnp.where(self.movable, terms, 0).sum((-2, -1))

    @property
    def is_flat(self) -> bool:
        return self.prior is None

    def log_prior(self, value: Numbers) -> Numbers:
        if self.prior is None:
            return 0.0
        inside = jnp.where(self.varies, value, self.origin + self.unit / 2)
        return jnp.where(self.varies, self.prior.log_prob(inside), 0).sum()

    def distribution(self) -> dist.Distribution | None:
        return None if self.prior is None else self.on_free_entries(self.prior)

    def sample(self, key: jax.Array) -> jax.Array:
        if self.prior is None:
            return self.constrain(jax.random.normal(key, (self.size,)))
        prior, limits = self.prior, jnp.finfo(float)

        def is_outside(value: jax.Array) -> jax.Array:
            # A draw on a bound is inside: under a tiny shape most draws are rounded onto one.
            position = (value - self.origin) / self.unit
            below = (position < 0) & (self.link != "identity")
            return self.varies & (below | (position > 1) & (self.link == "logistic"))

        # A prior may reach outside the range, as a Normal on a scale does.
        value = priors.draw_until(
            lambda key: priors.draw(prior, key, self.shape), is_outside, key, self.shape
        )
        if self.link != "identity":
            # Draws keep off the bounds, and where their squares and reciprocals are finite.
            least = np.sqrt(limits.tiny) + 2 * limits.eps * jnp.abs(self.origin / self.unit)
            most = 1 - limits.eps if self.link == "logistic" else self._largest
            value = self.origin + self.unit * ((value - self.origin) / self.unit).clip(least, most)
        return jnp.where(self.varies, value, self.fixed)

    @property
    def _largest(self) -> Numbers:
        """The furthest that a draw lies from its only bound, in units."""
        return float(np.sqrt(jnp.finfo(float).max))

    def describe(self) -> str:
        return priors.describe_distribution(self.prior or "flat")

    def flaw(self, value: np.ndarray) -> str | None:
        lower, upper = self.domain
        outside = (value <= lower) | (value >= upper)
        if (lower, upper) == (0, 1):
            outside = (value < 0) | (value > 1)
        return (
            f"must lie between {lower:g} and {upper:g}, but has {value[outside][0]:g}"
            if outside.any()
            else None
        )

    def _at_floor(self, value: np.ndarray) -> np.ndarray:
        """Which free entries lie within a tenth of their only bound."""
        return (
            self.varies
            & (self.link == "exp")
            & (np.abs(value - self.origin) < 0.1 * np.abs(self.origin))
        )

    def at_boundary(self, value: np.ndarray) -> np.ndarray:
        # These two priors vanish at zero and at infinity, so no estimate runs off under them.
        can_run_off = not isinstance(self.prior, priors.ShiftedGamma | dist.LogNormal)
        far = np.abs(self._coordinates(value)) > 18
        far &= self.varies & (self.link != "identity" and can_run_off)
        return far | (self._at_floor(value) & (self.domain[0] == 0))

    def collapsed(self, value: np.ndarray) -> bool:
        return bool(
            (self._at_floor(value) & (self.domain[0] == 0) & (value < self.unit / 100)).any()
        )

    def inward(self, value: np.ndarray) -> np.ndarray:
        if self.link == "identity":
            return value
        inside = self.from_grid(self.to_grid(value).clip(-20, 20))
        # A floor may itself be far smaller than that step from it.
        inside = np.where(
            self._at_floor(value) & (self.origin > 0) & (self.unit > 0),
            np.minimum(inside, 1.01 * self.origin),
            inside,
        )
        return np.where(self.at_boundary(value), inside, value)
