"""Distributions that NumPyro lacks, or whose densities must stay accurate at extreme arguments.

A concentration runs off to infinity when a simpler family would do. Differences of log-gamma
functions then lose their digits, and EM cannot tell that it has converged.
"""

import math
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import gammaln
from numpyro.distributions import constraints

from ppl_models.core.arrays import Numbers
from ppl_models.core.circular import TURN, wrap

# Stirling's series, which is exact in float64 from `_LARGE` on.
_SERIES, _LARGE = (-691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12), 10


def stirling_error(x: Numbers) -> Array:
    """``log Gamma(x)`` less Stirling's approximation, ``(x - 1/2) log x - x + log(2 pi) / 2``.

    It uses only logarithms, whose second derivatives are far cheaper than the trigamma function.
    """
    is_small = x < _LARGE
    small = jnp.where(is_small, x, 1)
    raised = jnp.where(is_small, x + _LARGE, x)
    series = jnp.zeros_like(raised)
    for coefficient in _SERIES:
        series = series / raised**2 + coefficient
    # (x + 1) (x + 2) ... (x + 9), from the middle outwards.
    middle = small + 5
    product = middle * math.prod(middle**2 - i**2 for i in range(1, 5))
    steps = (small + 9.5) * jnp.log(small + 10) - (small + 0.5) * jnp.log(small) - jnp.log(product)
    return series / raised + jnp.where(is_small, steps - _LARGE, 0)


def log_rising_excess(a: Numbers, n: Numbers) -> Array:
    """``log(Gamma(a + n) / Gamma(a) / a^n)``, which falls to zero as ``a`` grows."""
    return (a + n - 0.5) * jnp.log1p(n / a) - n + stirling_error(a + n) - stirling_error(a)


class NegativeBinomial(dist.NegativeBinomial2):
    """NumPyro's negative binomial, with a density that stays accurate near the Poisson limit."""

    def log_prob(self, value: Numbers, intermediates: object = None) -> Array:
        size, mean = self.concentration, self.mean
        poisson = value * jnp.log(mean) - gammaln(value + 1)
        return poisson + log_rising_excess(size, value) - (size + value) * jnp.log1p(mean / size)


class BetaBinomial(dist.BetaBinomial):
    """NumPyro's beta-binomial, with a ``cdf`` and an accurate density near the binomial limit."""

    def log_prob(self, value: Numbers, intermediates: object = None) -> Array:
        a, b, total = self.concentration1, self.concentration0, self.total_count
        rest = total - value
        ways = gammaln(total + 1.0) - gammaln(value + 1.0) - gammaln(rest + 1.0)
        binomial = ways - value * jnp.log1p(b / a) - rest * jnp.log1p(a / b)
        excess = log_rising_excess(a, value) + log_rising_excess(b, rest)
        return binomial + excess - log_rising_excess(a + b, total)

    def cdf(self, value: Numbers) -> Array:
        def add(count: Array, below: Array) -> Array:
            term = jnp.exp(self.log_prob(jnp.minimum(count, self.total_count)))
            return below + jnp.where(count <= jnp.minimum(value, self.total_count), term, 0)

        zero = jnp.zeros(jnp.broadcast_shapes(self.batch_shape, jnp.shape(value)))
        return jax.lax.fori_loop(0, jnp.max(value).astype(int) + 1, add, zero)


class GammaByMoments(dist.Gamma):
    """A gamma with this mean and standard deviation."""

    def __init__(self, mean: Numbers, sd: Numbers, *, validate_args: bool | None = None) -> None:
        super().__init__((mean / sd) ** 2, mean / sd / sd, validate_args=validate_args)

    def log_prob(self, value: Numbers, intermediates: object = None) -> Array:
        shape, excess = self.concentration, value / self.mean - 1
        is_near = excess > -0.5
        log_ratio = jnp.where(
            is_near, jnp.log1p(jnp.where(is_near, excess, 0)), jnp.log(value) - jnp.log(self.mean)
        )
        constant = jnp.log(shape / TURN) / 2 - stirling_error(shape)
        return constant + shape * (log_ratio - excess) - jnp.log(value)


class Weibull(dist.Weibull):
    def log_prob(self, value: Numbers, intermediates: object = None) -> Array:
        """The log density, floored far in the tail at about -1e26 to keep gradients finite."""
        power = jnp.minimum(self.concentration * (jnp.log(value) - jnp.log(self.scale)), 60)
        return jnp.log(self.concentration) - jnp.log(value) + power - jnp.exp(power)


class WrappedCauchy(dist.Distribution):
    """Angles about ``loc``, whose mean resultant length is ``concentration``."""

    arg_constraints: ClassVar = {
        "loc": constraints.real,
        "concentration": constraints.unit_interval,
    }
    support = constraints.circular
    pytree_data_fields = ("loc", "concentration")

    def __init__(
        self, loc: Numbers, concentration: Numbers, *, validate_args: bool | None = None
    ) -> None:
        self.loc, self.concentration = loc, concentration
        shape = jnp.broadcast_shapes(jnp.shape(loc), jnp.shape(concentration))
        super().__init__(shape, validate_args=validate_args)

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        assert key is not None
        width = (1 - self.concentration) / (1 + self.concentration)
        drawn = jax.random.cauchy(key, sample_shape + self.batch_shape)
        return wrap(self.loc + 2 * jnp.arctan(width * drawn))

    def log_prob(self, value: Numbers, intermediates: object = None) -> Array:
        length = self.concentration
        distance = (1 - length) ** 2 + 4 * length * jnp.sin((value - self.loc) / 2) ** 2
        return jnp.log((1 - length) * (1 + length) / TURN) - jnp.log(distance)

    def cdf(self, value: Numbers) -> Array:
        """The probability of the arc from -pi to ``value``."""

        def from_mean(angle: Array) -> Array:
            turns, length = jnp.round(angle / TURN), self.concentration
            half = (angle - TURN * turns) / 2
            within = jnp.arctan2((1 + length) * jnp.sin(half), (1 - length) * jnp.cos(half))
            return turns + within / np.pi

        return from_mean(wrap(value) - self.loc) - from_mean(-np.pi - self.loc)
