"""The variational regression of responses on zbar, in the units in which its prior is stated."""

import math
from typing import NamedTuple

import numpy as np
import numpyro.distributions as dist
from jaxtyping import Float

from ppl_models.core.errors import DataError
from ppl_models.core.parameters import Elementwise, Values
from ppl_models.topics.bound import BoundTopics
from ppl_models.topics.collapsed.positive import PositiveMode, PositiveUpdate
from ppl_models.topics.parameters import PooledCoefficients

_PASSES = 3


class RegressionState(NamedTuple):
    """q(eta_j) = Normal(coef_j, covariance_j), and q(Sigma) has the scale ``scatter``.

    ``log_likelihood`` is the responses' expected one, and ``objective`` their part of the bound.
    """

    coef: Float[np.ndarray, "topic response"]
    variance: Float[np.ndarray, " response"]
    covariance: Float[np.ndarray, "response topic topic"] | None = None
    scatter: Float[np.ndarray, "topic topic"] | None = None
    sigma: PositiveMode | None = None
    log_likelihood: float = 0.0
    objective: float = 0.0


class ResponseRegression:
    """Updates the coefficients and the noise from sums over documents.

    Responses that are missing for the same documents share one second moment of zbar.
    ``mask_columns`` names one response of each such group.
    """

    def __init__(self, bound: BoundTopics) -> None:
        self._coef: Elementwise = bound.parameters["coef"]
        self._sigma = PositiveUpdate(bound.parameters["sigma"], -2)
        self.origin, self.unit = self._coef.origin[0], self._coef.unit[0]
        y = np.where(bound.observed, (bound.y - self.origin) / self.unit, 0)
        self._n, self._squares = bound.observed.sum(0), (y**2).sum(0)
        first: dict[bytes, int] = {}
        twins = [first.setdefault(column.tobytes(), j) for j, column in enumerate(bound.observed.T)]
        self.mask_columns, self._mask_of = np.unique(twins, return_inverse=True)

    def start(self, values: Values) -> RegressionState:
        return RegressionState(
            (values["coef"] - self.origin) / self.unit, (values["sigma"] / self.unit) ** 2
        )

    def values(self, regression: RegressionState) -> Values:
        assert regression.sigma is not None
        coef = self.origin + self.unit * regression.coef
        return {"coef": self._coef.nearest(coef), "sigma": regression.sigma.value}

    def _prior(self, scatter: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the expected precision of each response's coefficients."""
        p, (n_topics, n_responses) = self._coef, self._coef.shape
        if isinstance(p, PooledCoefficients):
            extra, scale = (0, p.omega) if scatter is None else (n_responses, scatter)
            return p.mu[None], (p.upsilon + extra) * np.linalg.inv(scale)[None]
        if p.prior is None:
            return np.zeros((1, n_topics)), 1e-8 * np.eye(n_topics)[None]
        normal = p.prior.base_dist if isinstance(p.prior, dist.ExpandedDistribution) else p.prior
        if not isinstance(normal, dist.Normal):
            raise DataError(
                "The prior of 'coef' must be a Normal, or be set by mu, upsilon, Omega."
            )
        mean = (np.asarray(normal.loc) - p.origin) / p.unit
        return mean.T, np.eye(n_topics) * ((p.unit / np.asarray(normal.scale)) ** 2).T[:, None]

    def update(
        self,
        last: RegressionState,
        cross: Float[np.ndarray, "topic response"],
        second: Float[np.ndarray, "mask topic topic"],
    ) -> RegressionState:
        """Update eta, sigma and Sigma in turn, given the sums of E[zbar] y and E[zbar zbar']."""
        p, second = self._coef, second[self._mask_of]
        free, eye = p.varies.T, np.eye(len(cross))
        both = free[:, :, None] & free[:, None]
        fixed = np.where(free, 0, ((p.fixed - self.origin) / self.unit).T)
        variance, scatter = last.variance, last.scatter
        for _ in range(_PASSES):
            mean, prior = self._prior(scatter)
            precision = second / variance[:, None, None] + prior
            pull = cross.T / variance[:, None] + _times(prior, mean) - _times(precision, fixed)
            inverse = np.linalg.inv(np.where(both, precision, eye))
            covariance = inverse * both
            coef = fixed + _times(covariance, pull)
            errors = self._squares + (coef * (_times(second, coef) - 2 * cross.T)).sum(1)
            errors = np.maximum(errors + (covariance * second).sum((1, 2)), 0)
            sigma = self._sigma.best(-self._n, errors * self.unit**2 / 2)
            variance = (sigma.value / self.unit) ** 2
            scatter = (
                p.scatter(coef.T) + covariance.sum(0) if isinstance(p, PooledCoefficients) else None
            )

        log_likelihood = -(errors / variance + self._n * np.log(2 * np.pi * variance)).sum() / 2
        entropy = (
            np.linalg.slogdet(inverse)[1].sum() + free.sum() * np.log(2 * np.pi * math.e)
        ) / 2
        if isinstance(p, PooledCoefficients):
            log_prior = p.log_density(scatter)
        else:
            distance = ((coef - mean) * _times(prior, coef - mean)).sum()
            log_prior = -(distance + (prior * covariance).sum()) / 2
        # With its prior's Jacobian, sigma's part is the same in any units.
        log_prior += sigma.log_prior + (np.log(self.unit).sum() if sigma.log_prior else 0)
        objective = float(log_likelihood + entropy + log_prior)
        return RegressionState(
            coef.T, variance, covariance, scatter, sigma, float(log_likelihood), objective
        )

    def sample(
        self, regression: RegressionState, lead: tuple[int, ...], rng: np.random.Generator
    ) -> Values:
        assert regression.sigma is not None
        assert regression.covariance is not None
        sizes, axes = np.linalg.eigh(regression.covariance)
        noise = rng.standard_normal(lead + sizes.shape) * np.sqrt(np.maximum(sizes, 0))
        coef = regression.coef + np.einsum("jkl,...jl->...kj", axes, noise)
        return {
            "coef": self._coef.nearest(self.origin + self.unit * coef),
            "sigma": self._sigma.sample(regression.sigma, lead, rng),
        }


def _times(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return (matrices @ vectors[..., None])[..., 0]
