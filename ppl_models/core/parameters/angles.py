"""Parameters that are directions, and priors on the circle."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints

from ppl_models.core.arrays import Numbers, namespace
from ppl_models.core.circular import TURN, Angles, wrap
from ppl_models.core.parameters import priors
from ppl_models.core.parameters.elementwise import Elementwise

# A prior on the line is summed over this many turns on either side of zero.
_TURNS = 12
# Bounds such as 0 and 6.28 are meant as a whole turn.
_NEARLY_A_TURN = TURN - 0.01


def is_circular(support: constraints.Constraint) -> bool:
    """Whether a distribution with this support is one of angles."""
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support is constraints.circular


class Wrapped(dist.Distribution):
    """The direction of a draw from ``base_dist``, or without one a uniform direction.

    Its density is defined on the whole line and repeats every turn, so it has no edge at which an
    optimiser or a chain could stop.
    """

    pytree_data_fields = ("base_dist",)

    def __init__(self, base_dist: dist.Distribution | None = None) -> None:
        self.base_dist = base_dist
        shapes = () if base_dist is None else (base_dist.batch_shape, base_dist.event_shape)
        super().__init__(*shapes, validate_args=False)

    @constraints.dependent_property(is_discrete=False)
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.real, self.event_dim)

    @classmethod
    def of(cls, prior: dist.Distribution) -> "Wrapped":
        """A user's prior for an angle. A Uniform over a turn or more favours no direction."""
        plain = prior.base_dist if isinstance(prior, dist.ExpandedDistribution) else prior
        lower, upper = priors.bounds(prior)
        is_even = isinstance(plain, dist.Uniform) and (upper - lower > _NEARLY_A_TURN).all()
        return cls(None if is_even else priors.in_order(prior))

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        base = self.base_dist or dist.Uniform(-np.pi, np.pi, validate_args=False)
        return jnp.asarray(base.sample(key, sample_shape))

    def log_prob(self, value: Numbers, intermediates: object = None) -> Array:
        base, value = self.base_dist, wrap(jnp.asarray(value))
        if base is None:
            return jnp.full(value.shape, -np.log(TURN))
        if is_circular(base.support):
            return jnp.asarray(base.log_prob(value.clip(-np.pi, np.pi)))
        copies = value + TURN * np.arange(-_TURNS, _TURNS + 1).reshape(-1, *[1] * value.ndim)
        inside = base.support(copies)
        terms = base.log_prob(jnp.where(inside, copies, base.support.feasible_like(copies)))
        return jax.nn.logsumexp(jnp.where(inside, terms, -jnp.inf), 0)

    def describe(self) -> str:
        if self.base_dist is None:
            return "uniform on the circle"
        return priors.describe_distribution(self.base_dist)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, kw_only=True)
class Angle(Elementwise):
    """Directions, whose coordinates run round the circle without end.

    Only a prior that is confined to less than a turn gives them bounds. Estimates are reported
    within half a turn of ``middle``.
    """

    middle: np.ndarray

    @classmethod
    def on_circle(
        cls, name: str, prior: priors.Prior, fixed: np.ndarray, center: float, middle: float
    ) -> "Angle":
        """Build the parameter. Coordinates are measured from ``center``, a typical direction."""
        link, origin, unit = "identity", np.asarray(center), np.ones(())
        middles = np.asarray(middle)
        wrapped = None if prior == "flat" else Wrapped()
        if not isinstance(prior, str):
            prior = priors.entry_by_entry(name, prior, fixed.shape)
            wrapped, (lower, upper) = Wrapped.of(prior), priors.bounds(prior)
            if (upper - lower <= _NEARLY_A_TURN).any():
                link, origin, unit, middles = "logistic", lower, upper - lower, (lower + upper) / 2
        movable = np.isnan(fixed).reshape(len(fixed), -1)
        origin, unit, middles = (np.full(fixed.shape, x, float) for x in (origin, unit, middles))
        index, domain = np.flatnonzero(movable), (-np.inf, np.inf)
        return cls(fixed, movable, index, origin, unit, wrapped, link, domain, middle=middles)

    @property
    def angles(self) -> Angles:
        periodic = np.arange(self.size if self.link == "identity" else 0)
        return Angles(self.varies, periodic, self.middle)

    def same(self, value: np.ndarray, other: np.ndarray, tolerance: float) -> np.ndarray:
        return (np.abs(wrap(value - other)) <= TURN * tolerance) | super().same(
            value, other, tolerance
        )

    def to_grid(self, value: Numbers) -> Numbers:
        return super().to_grid(value if self.link == "identity" else wrap(value, self.middle))

    def pack(self, value: Numbers) -> Numbers:
        """Unit vectors on a last axis, which can be averaged and compared across any cut."""
        xp = namespace(value, self.origin)
        return xp.stack([xp.cos(value - self.origin), xp.sin(value - self.origin)], -1)

    def unpack(self, packed: Numbers) -> Numbers:
        direction = namespace(packed).arctan2(packed[..., 1], packed[..., 0])
        return self.from_grid(self.to_grid(self.origin + direction))

    def describe(self) -> str:
        return self.prior.describe() if isinstance(self.prior, Wrapped) else "flat"
