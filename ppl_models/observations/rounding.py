"""Rounded columns. A rounded value stands for an interval, whose probability is at most 1.

A density has no such limit, so a label could gain without end by shrinking onto one repeated
value. Under the weak priors a normal's sd stays above about half the step, and `Rounded` keeps
any other family's density under that normal's peak.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, Self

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
# The highest floor of an sd, in steps. On only two values, a lower one already leaves no gain.
_WIDEST, _WIDEST_OF_TWO = 0.6, 0.44
# The limit on a density sets in smoothly, over this distance on either side in log probability.
_BEND = 0.1


@storable("rounding")
@dataclass(frozen=True, eq=False)
class Rounding:
    """For each column, the floor of an sd (0 if it shows no rounding) and its number of values.

    ``suited`` names the family for a column that is plainly discrete, and is otherwise empty.
    """

    least_sd: Float[np.ndarray, " column"]
    n_values: Float[np.ndarray, " column"]
    is_constant: Bool[np.ndarray, " column"]
    suited: tuple[str, ...]

    @classmethod
    def of(cls, parts: Parts, moments: statistics.Moments) -> Self:
        """Find the rounding of parts that are `statistics.Columns` with these ``moments``."""
        tied = statistics.tied_levels(parts, moments)
        suited = map(_suited_family, tied, moments.count, moments.variance)
        least_sd = np.array(list(map(_least_sd, tied, moments.count)))
        return cls(least_sd, moments.count, moments.low == moments.high, tuple(suited))

    @property
    def least_variance(self) -> Float[np.ndarray, " column"]:
        return self.least_sd**2


def _least_sd(levels: np.ndarray, n_values: float) -> float:
    """The floor of an sd, below which narrow normals would gain from the rounding alone.

    With an sd of s steps, a normal's density times the step is at most 1 if s is 0.4. Summed over
    the grid it is 1 + 2 exp(-2 pi^2 s^2), and s keeps what n values gain by that to 2 log n, which
    is less than BIC charges for the labels that it takes.
    """
    if len(levels) < 2:
        return 0.0
    steps = math.sqrt(math.log(n_values / math.log(n_values)) / 2) / math.pi
    widest = _WIDEST_OF_TWO if len(levels) == 2 else _WIDEST
    return _step(levels) * min(max(steps, 1 / math.sqrt(2 * math.pi)), widest)


def _step(levels: np.ndarray) -> float:
    """The smallest gap. Among few levels it must recur, so that an imputed value is passed over."""
    gaps = np.sort(np.diff(levels))
    recurring = gaps[:-1][gaps[1:] < gaps[:-1] * (1 + 1e-5)]
    return float(recurring[0] if len(recurring) and len(levels) <= _COUNTABLE_LEVELS else gaps[0])


def _suited_family(levels: np.ndarray, n_values: float, variance: float) -> str:
    """The families to suggest for a column that is plainly discrete, in words; or empty."""
    if len(levels) < 2 or n_values < _ENOUGH_ROWS:
        return ""
    is_count = levels[0] == 0 and not (levels % 1).any()
    if len(levels) == 2:
        return "'bernoulli'" if is_count and levels[1] == 1 else "'categorical'"
    if len(levels) <= _FEW_LEVELS:
        return "'categorical' or 'poisson'" if is_count else "'categorical'"
    return "'poisson' or 'negative_binomial'" if is_count and variance < _FEW_LEVELS**2 / 4 else ""


def limited(log_density: Array, least_sd: Numbers) -> Array:
    """The log density, kept at or under the peak of a normal with this sd."""
    peak = -jnp.log(math.sqrt(2 * math.pi) * least_sd)
    excess = log_density - peak
    bent = log_density - (excess.clip(-_BEND, _BEND) + _BEND) ** 2 / (4 * _BEND)
    return jnp.where(excess > _BEND, peak, bent)


class Rounded(dist.Distribution):
    """``base_dist`` for rounded values: its density is `limited`."""

    pytree_data_fields = ("base_dist", "least_sd")
    arg_constraints: ClassVar = {"least_sd": constraints.positive}

    def __init__(self, base_dist: dist.Distribution, least_sd: Numbers) -> None:
        shape = jnp.broadcast_shapes(base_dist.batch_shape, jnp.shape(least_sd))
        self.base_dist, self.least_sd = base_dist, jnp.broadcast_to(least_sd, shape)
        super().__init__(shape, validate_args=False)

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:
        return self.base_dist.support

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        return jnp.asarray(self.base_dist.sample(key, sample_shape))

    def log_prob(self, value: Numbers, intermediates: object = None) -> Array:
        return limited(jnp.asarray(self.base_dist.log_prob(value)), self.least_sd)
