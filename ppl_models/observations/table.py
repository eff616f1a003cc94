"""Every built-in emission family, under NumPyro's name for it in snake case."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import betainc
from scipy.special import gamma

from ppl_models.core.arrays import Numbers
from ppl_models.core.parameters import Values
from ppl_models.observations import arguments as kind
from ppl_models.observations import densities, ordinal
from ppl_models.observations.bernoulli import Bernoulli
from ppl_models.observations.categorical import Categorical
from ppl_models.observations.circular import CauchyOnCircle, VonMises
from ppl_models.observations.family import Family
from ppl_models.observations.multinomial import Multinomial
from ppl_models.observations.multivariate import MultivariateNormal
from ppl_models.observations.normal import Normal
from ppl_models.observations.student_t import MultivariateStudentT


class Positive(Family):
    """A family of positive numbers."""

    def sample(self, arguments: Values, key: Array) -> Array:
        """A draw that stays positive under a tiny concentration, where it would underflow."""
        drawn = super().sample(arguments, key)
        return jnp.maximum(drawn, jnp.finfo(drawn.dtype).tiny)


def _is_count(y: np.ndarray, total_count: Numbers = np.inf) -> np.ndarray:
    return (y >= 0) & (y % 1 == 0) & (y <= total_count)


def _inside(share: np.ndarray) -> np.ndarray:
    return share.clip(1e-3, 1 - 1e-3)


def _above_zero(mean: np.ndarray, variance: np.ndarray) -> np.ndarray:
    return np.maximum(mean, 0.01 * np.sqrt(variance))


def _location_and_scale(mean: np.ndarray, variance: np.ndarray) -> dict[str, np.ndarray]:
    return {"loc": mean, "scale": np.sqrt(variance)}


def _beta(mean: np.ndarray, variance: np.ndarray) -> dict[str, np.ndarray]:
    total = np.maximum(_inside(mean) * (1 - _inside(mean)) / variance - 1, 0.5)
    return {"concentration1": _inside(mean) * total, "concentration0": (1 - _inside(mean)) * total}


def _weibull(mean: np.ndarray, variance: np.ndarray) -> dict[str, np.ndarray]:
    """Rough arguments. The shape is close to a power of the coefficient of variation."""
    mean = _above_zero(mean, variance)
    shape = np.maximum((mean / np.sqrt(variance)) ** 1.086, 0.3)
    return {"scale": mean / gamma(1 + 1 / shape), "concentration": shape}


def _binomial_cdf(probs: Array, total_count: Numbers, y: Array) -> Array:
    return jnp.where(
        y >= total_count, 1, betainc(jnp.maximum(total_count - y, 1), y + 1, 1 - probs)
    )


_COUNTS: dict[str, Any] = {"possible": _is_count, "requirement": "counts", "is_discrete": True}
_POSITIVE: dict[str, Any] = {"possible": lambda y: y > 0, "requirement": "positive numbers"}
_ANGLES: dict[str, Any] = {
    "possible": lambda y: np.abs(y) < 6.3,
    "requirement": "angles in radians",
}
_LOC_SCALE = {"loc": kind.LOCATION, "scale": kind.SCALE}

FAMILIES: dict[str, Family] = {
    "categorical": Categorical(dist.CategoricalProbs, {"probs": kind.SIMPLEX}, is_discrete=True),
    "ordered_logistic": ordinal.OrderedLogistic(
        dist.OrderedLogistic,
        {"predictor": ordinal.PREDICTOR, "cutpoints": ordinal.CUTPOINTS},
        is_discrete=True,
    ),
    "normal": Normal(dist.Normal, _LOC_SCALE, _location_and_scale),
    "bernoulli": Bernoulli(
        dist.BernoulliProbs,
        {"probs": kind.PROBABILITY},
        lambda mean, _: {"probs": _inside(mean)},
        lambda y: _is_count(y, 1),
        "0 or 1",
        is_discrete=True,
        cdf=lambda member, y: jnp.where(y >= 1, 1, 1 - member.probs),
    ),
    "binomial": Family(
        dist.BinomialProbs,
        {"probs": kind.PROBABILITY},
        lambda mean, _: {"probs": _inside(mean)},
        _is_count,
        "counts up to total_count",
        is_discrete=True,
        summarised=lambda y, total_count: y / total_count,
        given=("total_count",),
        cdf=lambda member, y: _binomial_cdf(member.probs, member.total_count, y),
    ),
    "beta_binomial": Family(
        densities.BetaBinomial,
        {"concentration1": kind.DISPERSION, "concentration0": kind.DISPERSION},
        lambda mean, variance: _beta(mean, variance / 2),
        _is_count,
        "counts up to total_count",
        is_discrete=True,
        summarised=lambda y, total_count: y / total_count,
        given=("total_count",),
    ),
    "multinomial": Multinomial(
        dist.MultinomialProbs,
        {"probs": kind.SIMPLEX},
        lambda mean, _: {"probs": _inside(mean) / _inside(mean).sum(1, keepdims=True)},
        **_COUNTS,
        summarised=lambda y, total_count: y / total_count,
        given=("total_count",),
        cdf=lambda member, y: _binomial_cdf(member.probs, member.total_count[..., None], y),
    ),
    "poisson": Family(
        dist.Poisson,
        {"rate": kind.POSITIVE},
        lambda *moments: {"rate": _above_zero(*moments)},
        **_COUNTS,
    ),
    "negative_binomial": Family(
        densities.NegativeBinomial,
        {"mean": kind.POSITIVE, "concentration": kind.DISPERSION},
        lambda mean, variance: {
            "mean": _above_zero(mean, variance),
            "concentration": np.full_like(mean, 5),
        },
        **_COUNTS,
        cdf=lambda member, y: betainc(member.concentration, y + 1, member.rate / (1 + member.rate)),
    ),
    "exponential": Family(
        dist.Exponential,
        {"rate": kind.POSITIVE},
        lambda *moments: {"rate": 1 / _above_zero(*moments)},
        lambda y: y >= 0,
        "no negative numbers",
    ),
    "gamma": Positive(
        dist.Gamma,
        {"concentration": kind.SHAPE, "rate": kind.POSITIVE},
        lambda mean, variance: {
            "concentration": _above_zero(mean, variance) ** 2 / variance,
            "rate": _above_zero(mean, variance) / variance,
        },
        **_POSITIVE,
    ),
    "weibull": Positive(
        densities.Weibull,
        {"scale": kind.POSITIVE, "concentration": kind.SHAPE},
        _weibull,
        **_POSITIVE,
    ),
    "beta": Family(
        dist.Beta,
        {"concentration1": kind.SHAPE, "concentration0": kind.SHAPE},
        _beta,
        lambda y: (y > 0) & (y < 1),
        "numbers strictly between 0 and 1",
    ),
    "log_normal": Family(
        dist.LogNormal, _LOC_SCALE, _location_and_scale, **_POSITIVE, summarised=np.log
    ),
    "student_t": Family(
        dist.StudentT,
        _LOC_SCALE | {"df": kind.FREEDOM},
        lambda mean, variance: (
            _location_and_scale(mean, variance / 2) | {"df": np.full_like(mean, 6)}
        ),
    ),
    "von_mises": VonMises(
        dist.VonMises, {"loc": kind.ANGLE, "concentration": kind.SHAPE}, **_ANGLES
    ),
    "wrapped_cauchy": CauchyOnCircle(
        densities.WrappedCauchy, {"loc": kind.ANGLE, "concentration": kind.PROBABILITY}, **_ANGLES
    ),
    "multivariate_normal": MultivariateNormal(
        dist.MultivariateNormal, {"loc": kind.LOCATIONS, "covariance_matrix": kind.COVARIANCE}
    ),
    "multivariate_student_t": MultivariateStudentT(
        dist.MultivariateStudentT,
        {"loc": kind.LOCATIONS, "scale_matrix": kind.COVARIANCE, "df": kind.FREEDOM},
    ),
}

# What "gamma" means once ``mean`` or ``sd`` is named.
GAMMA_BY_MOMENTS = Positive(
    densities.GammaByMoments,
    {"mean": kind.POSITIVE, "sd": kind.SCALE},
    lambda mean, variance: {"mean": _above_zero(mean, variance), "sd": np.sqrt(variance)},
    **_POSITIVE,
)
