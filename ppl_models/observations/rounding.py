"""Rounded columns. A rounded value stands for an interval, whose probability is at most 1.

A density has no such limit, so a label could gain without end by shrinking onto one repeated
value. Under the weak priors no density rises above one over the step. A normal is kept there by a
floor on its variance, and any other family by `Rounded`.
"""

import math
from dataclasses import dataclass
from typing import Self

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jaxtyping import Bool, Float
from numpyro.distributions import constraints

from ppl_models.core.arrays import Numbers
from ppl_models.core.codec import storable
from ppl_models.execution.parts import Parts
from ppl_models.tables import statistics

# A column is plainly discrete with at most so many distinct values, in at least so many rows.
_FEW_LEVELS, _ENOUGH_ROWS = 10, 30
# Among at most so many distinct values, equal gaps do not occur by chance.
_COUNTABLE_LEVELS = 50
# The limit on a density sets in smoothly, over this distance on either side in log probability.
_BEND = 0.1


@storable("rounding")
@dataclass(frozen=True, eq=False)
class Rounding:
    """For each column, its ``step`` (0 if it shows no rounding) and its number of values.

    ``suited`` names the family for a column that is plainly discrete, and is otherwise empty.
    """

    step: Float[np.ndarray, " column"]
    n_values: Float[np.ndarray, " column"]
    is_constant: Bool[np.ndarray, " column"]
    suited: tuple[str, ...]

    @classmethod
    def of(cls, parts: Parts, moments: statistics.Moments) -> Self:
        """Of parts that are `statistics.Columns` with these ``moments``."""
        tied = statistics.tied_levels(parts, moments)
        suited = map(_suited_family, tied, moments.count, moments.variance)
        steps = np.array([_step(levels) for levels in tied])
        return cls(steps, moments.count, moments.low == moments.high, tuple(suited))

    @property
    def least_variance(self) -> Float[np.ndarray, " column"]:
        """The variance of the normal whose highest density is one over the step."""
        return self.step**2 / (2 * math.pi)


def _step(levels: np.ndarray) -> float:
    """The smallest gap. Among few levels it must recur, so that an imputed value is passed over."""
    if len(levels) < 2:
        return 0.0
    gaps = np.sort(np.diff(levels))
    recurring = gaps[:-1][gaps[1:] < gaps[:-1] * (1 + 1e-5)]
    return float(recurring[0] if len(recurring) and len(levels) <= _COUNTABLE_LEVELS else gaps[0])


def _suited_family(levels: np.ndarray, n_values: float, variance: float) -> str:
    if len(levels) < 2 or n_values < _ENOUGH_ROWS:
        return ""
    is_count = levels[0] == 0 and not (levels % 1).any()
    if len(levels) == 2:
        return "'bernoulli'" if is_count and levels[1] == 1 else "'categorical'"
    if len(levels) <= _FEW_LEVELS:
        return "'categorical' or 'poisson'" if is_count else "'categorical'"
    return "'poisson' or 'negative_binomial'" if is_count and variance < _FEW_LEVELS**2 / 4 else ""


def limited(log_density: Array, step: Numbers) -> Array:
    """The log density, kept at or under that of a value whose interval has probability 1."""
    excess = log_density + jnp.log(step)
    bent = log_density - (excess.clip(-_BEND, _BEND) + _BEND) ** 2 / (4 * _BEND)
    return jnp.where(excess > _BEND, -jnp.log(step), bent)


class Rounded(dist.Distribution):
    """``base_dist`` for values rounded to ``step``: its density is `limited`."""

    pytree_data_fields = ("base_dist", "step")

    def __init__(self, base_dist: dist.Distribution, step: Numbers) -> None:
        self.base_dist, self.step = base_dist, step
        super().__init__(base_dist.batch_shape, validate_args=False)

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:
        return self.base_dist.support

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        return jnp.asarray(self.base_dist.sample(key, sample_shape))

    def log_prob(self, value: Numbers, intermediates: object = None) -> Array:
        return limited(jnp.asarray(self.base_dist.log_prob(value)), self.step)
