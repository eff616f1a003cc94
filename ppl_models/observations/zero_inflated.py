"""A mass at zero, beside a family of counts or of positive numbers."""

import functools
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints

from ppl_models.core.arrays import Numbers, safe_log
from ppl_models.core.parameters import Values
from ppl_models.execution.parts import Parts
from ppl_models.observations.arguments import PROBABILITY, Profile
from ppl_models.observations.family import Bounds, Family, Observations, Observed


class ZeroMass(dist.Distribution):
    """Zero with probability ``gate``, and otherwise a draw from ``base_dist``.

    A count can be zero in both ways. A continuous ``base_dist`` gives only positive values.
    """

    pytree_data_fields = ("base_dist", "gate")
    arg_constraints: ClassVar = {"gate": constraints.unit_interval}
    support = constraints.nonnegative

    def __init__(self, base_dist: dist.Distribution, gate: Numbers) -> None:
        self.base_dist, self.gate = base_dist, gate
        shape = jnp.broadcast_shapes(base_dist.batch_shape, jnp.shape(gate))
        super().__init__(shape, validate_args=False)

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        assert key is not None
        keys, base = jax.random.split(key), self.base_dist.expand(self.batch_shape)
        is_zero = jax.random.bernoulli(keys[0], self.gate, sample_shape + self.batch_shape)
        return jnp.where(is_zero, 0, base.sample(keys[1], sample_shape))

    def log_prob(self, value: Numbers, intermediates: object = None) -> Array:
        base, at_zero = self.base_dist, safe_log(jnp.asarray(self.gate))
        if base.is_discrete:
            others = safe_log(1 - self.gate) + base.log_prob(value)
            return jnp.where(value == 0, jnp.logaddexp(at_zero, others), others)
        positive = jnp.where(value == 0, base.support.feasible_like(value), value)
        return jnp.where(value == 0, at_zero, safe_log(1 - self.gate) + base.log_prob(positive))


def _zero_or(base: Family, y: np.ndarray, **given: np.ndarray) -> np.ndarray:
    assert base.possible is not None
    return (y == 0) | base.possible(y, **given)


def _hidden_zeros(y: Observations) -> Observations:
    return np.where(y == 0, np.nan, y)


def _without_zeros(part: Observed) -> Observed:
    return _hidden_zeros(part[0]), part[1]


def without_gate(arguments: Values) -> Values:
    """The arguments of the base family."""
    return {name: value for name, value in arguments.items() if name != "gate"}


@dataclass(frozen=True, eq=False, kw_only=True)
class ZeroInflated(Family):
    """``base``, with a further argument ``gate``. Its weak priors suit the values above zero."""

    base: Family

    has_zero_mass = True

    @classmethod
    def of(cls, base: Family) -> "ZeroInflated":
        return cls(
            ZeroMass,
            {**base.arguments, "gate": PROBABILITY},
            possible=functools.partial(_zero_or, base),
            requirement=base.requirement if base.is_discrete else f"zeros or {base.requirement}",
            is_discrete=base.is_discrete,
            given=base.given,
            base=base,
        )

    def distribution(self, arguments: Values) -> dist.Distribution:
        return ZeroMass(self.base.distribution(without_gate(arguments)), arguments["gate"])

    def axes(self, argument: str) -> tuple[str, ...]:
        return () if argument == "gate" else self.base.axes(argument)

    def labels(self, axis: str, profile: Profile) -> tuple[Hashable, ...]:
        return self.base.labels(axis, profile)

    def points(self, y: Observations, given: Values) -> Observations:
        return self.base.points(_hidden_zeros(y), given)

    def profile(self, parts: Parts, symbols: tuple[Hashable, ...]) -> Profile:
        profile = self.base.profile(parts.derive(_without_zeros), symbols)
        return replace(profile, typical=profile.typical | {"gate": 0.5})

    def features(self, y: Observations, given: Values, profile: Profile) -> np.ndarray:
        values = self.base.features(y if self.is_discrete else _hidden_zeros(y), given, profile)
        return np.hstack([values, 1.5 * (y == 0)])

    def guess(
        self,
        y: Observations,
        weights: np.ndarray,
        given: Values,
        profile: Profile,
        rng: np.random.Generator | None,
    ) -> Values:
        """Rough arguments. Of the zeros among counts, half are put down to the gate."""
        gated = (y == 0) * (0.5 if self.is_discrete else 1)
        gate = (gated[:, 0] @ weights + 0.5) / (~np.isnan(y[:, 0]) @ weights + 1)
        others = y if self.is_discrete else _hidden_zeros(y)
        own = self.base.guess(others, weights * (1 - gated), given, profile, rng)
        return own | {"gate": gate.clip(0.02, 0.95)}

    def sort_keys(self, packed: Values) -> list[np.ndarray]:
        return self.base.sort_keys(without_gate(packed)) + super().sort_keys(
            {"gate": -packed["gate"]}
        )

    def given_missing(self, arguments: Values, y: Array) -> tuple[dist.Distribution, Array]:
        return self.distribution(arguments), jnp.nan_to_num(y[..., 0])

    def sample(self, arguments: Values, key: Array) -> Array:
        keys = jax.random.split(key)
        drawn = self.base.sample(without_gate(arguments), keys[0])
        return jnp.where(
            jax.random.bernoulli(keys[1], arguments["gate"][..., None], drawn.shape), 0, drawn
        )

    def mean(self, arguments: Values) -> Array:
        return (1 - arguments["gate"][..., None]) * self.base.mean(without_gate(arguments))

    def probability_below(self, arguments: Values, y: Array) -> Array:
        return self.probability_bounds(arguments, y, -np.pi)[1]

    def probability_bounds(self, arguments: Values, y: Array, cut: Numbers) -> Bounds:
        gate = arguments["gate"][..., None]
        lower, upper = self.base.probability_bounds(without_gate(arguments), y, cut)
        if not self.is_discrete:
            upper = jnp.where(y > 0, upper, 0)
        return jnp.where(y > 0, gate + (1 - gate) * lower, 0), gate + (1 - gate) * upper
