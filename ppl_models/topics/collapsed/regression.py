"""The variational regression of responses on zbar, in the units in which its prior is stated."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpyro.distributions as dist
from jaxtyping import Float

from ppl_models.core.errors import DataError, require_room
from ppl_models.core.parameters import Elementwise, Values
from ppl_models.topics.bound import BoundTopics
from ppl_models.topics.collapsed.positive import PositiveUpdate, prior_slopes
from ppl_models.topics.collapsed.response_sums import GroupSums, ResponseInputs
from ppl_models.topics.parameters import PooledCoefficients
from ppl_models.topics.responses import AUXILIARY, ResponseGroup

MAX_COEFFICIENTS = 4000


class RegressionState(NamedTuple):
    """The mean of the standardised coefficients, sigma and any widths, and the scale of q(Sigma).

    ``log_likelihood`` is that of the responses of held-out documents, ``objective`` adds the
    coefficients' prior and entropy, and ``gain`` is what the last update promised.
    """

    coef: Float[np.ndarray, "topic column"]
    auxiliary: Values
    scatter: Float[np.ndarray, "topic topic"] | None = None
    log_likelihood: float = 0.0
    objective: float = 0.0
    gain: float = 0.0


class _Step(NamedTuple):
    """A group's new coefficients and widths, with their covariance and its log determinant."""

    x: Float[np.ndarray, "response x"]
    covariance: Float[np.ndarray, "response x x"]
    log_volume: float
    gain: float


class ResponseRegression:
    """Updates the coefficients and the auxiliary parameters from sums over documents."""

    def __init__(self, bound: BoundTopics) -> None:
        assert bound.responses is not None
        self._responses, self._parameters = bound.responses, bound.parameters
        self._coef: Elementwise = bound.parameters["coef"]
        self._origin, self._unit = self._coef.origin[0], self._coef.unit[0]
        self._fixed = (self._coef.fixed - self._origin) / self._unit
        if "sigma" in bound.parameters:
            self._sigma = PositiveUpdate(bound.parameters["sigma"], -2)
        widest = max(len(group.columns[0]) for group in bound.responses.groups)
        require_room(
            "Topics x levels", widest * len(self._fixed), MAX_COEFFICIENTS, "Merge some levels."
        )

    def start(self, values: Values) -> RegressionState:
        auxiliary = {name: values[name] for name in AUXILIARY.values() if name in values}
        return RegressionState((values["coef"] - self._origin) / self._unit, auxiliary)

    def values(self, state: RegressionState) -> Values:
        return {
            "coef": self._coef.nearest(self._origin + self._unit * state.coef)
        } | state.auxiliary

    def inputs(self, state: RegressionState, share: float) -> ResponseInputs:
        """With a ``share`` under 1, responses pull as if so little of their variance were noise."""
        weights = np.full(len(self._unit), 1 / share)
        for group in self._responses.groups:
            if group.family == "normal" and share < 1:
                unexplained = (state.auxiliary["sigma"] / self._responses.normal_sd) ** 2
                weights[np.ravel(group.columns)] = np.maximum(unexplained / share, 1)
        return ResponseInputs(state.coef, self._origin, self._unit, state.auxiliary, weights)

    def _prior(
        self, scatter: np.ndarray | None
    ) -> tuple[Float[np.ndarray, "column topic"], Float[np.ndarray, "column topic topic"]]:
        """The mean and the expected precision of each column's coefficients."""
        p, (n_topics, n_columns) = self._coef, self._coef.shape
        ones = np.ones((n_columns, 1, 1))
        if isinstance(p, PooledCoefficients):
            extra, scale = (0, p.omega) if scatter is None else (n_columns, scatter)
            return ones[:, 0] * p.mu, ones * ((p.upsilon + extra) * np.linalg.inv(scale))
        if p.prior is None:
            return np.zeros((n_columns, n_topics)), 1e-8 * ones * np.eye(n_topics)
        normal = p.prior.base_dist if isinstance(p.prior, dist.ExpandedDistribution) else p.prior
        if not isinstance(normal, dist.Normal):
            raise DataError(
                "The prior of 'coef' must be a Normal, or be set by mu, upsilon, Omega."
            )
        mean = (np.asarray(normal.loc) - p.origin) / p.unit
        return mean.T, np.eye(n_topics) * ((p.unit / np.asarray(normal.scale)) ** 2).T[:, None]

    def _step(
        self,
        group: ResponseGroup,
        sums: GroupSums,
        last: RegressionState,
        prior: tuple[np.ndarray, np.ndarray],
    ) -> _Step:
        """Newton's step, which is exact for a normal response and otherwise kept short."""
        columns, n_topics = np.array(group.columns), len(last.coef)
        x = last.coef.T[columns].reshape(len(columns), -1)
        free, n_coef = np.isnan(self._fixed.T[columns]).reshape(x.shape), x.shape[1]
        longest = np.repeat((self._responses.sd / self._unit)[columns], n_topics, 1)
        precision, pull = sums.curvature.copy(), sums.pull.copy()
        for i, own in enumerate(columns.T):
            block = slice(i * n_topics, (i + 1) * n_topics)
            precision[:, block, block] += prior[1][own]
            pull[:, block] += _times(prior[1][own], prior[0][own])
        if pull.shape[1] > n_coef:
            p, entries = self._parameters["level_width"], np.array(group.entries)
            widths, places = last.auxiliary["level_width"], np.arange(n_coef, pull.shape[1])
            slope, curvature = prior_slopes(p, widths)
            precision[:, places, places] += curvature[entries] + 1e-8
            pull[:, places] += (slope + (curvature + 1e-8) * widths)[entries]
            x, free = np.hstack([x, widths[entries]]), np.hstack([free, p.varies[entries]])
            longest = np.hstack([longest, 0.7 * widths[entries]])
        both = free[:, :, None] & free[:, None]
        inverse = np.linalg.inv(np.where(both, precision, np.eye(x.shape[1])))
        slope = pull - _times(precision, x)
        move = _times(inverse * both, slope)
        if group.family != "normal" or self._coef.is_flat:
            move /= np.maximum(np.abs(move / longest).max(1, keepdims=True), 1)
        log_volume = np.linalg.slogdet(inverse)[1].sum() + free.sum() * np.log(2 * np.pi * math.e)
        return _Step(x + move, inverse * both, log_volume, (move * slope).sum() / 2)

    def update(self, last: RegressionState, by_group: Sequence[GroupSums]) -> RegressionState:
        """Update the coefficients, then sigma and Sigma."""
        p, n_topics, prior = self._coef, len(last.coef), self._prior(last.scatter)
        coef, auxiliary = last.coef.copy(), dict(last.auxiliary)
        covariances, entropy, gain = np.zeros(prior[1].shape), 0.0, 0.0
        for group, sums in zip(self._responses.groups, by_group, strict=True):
            step, columns = self._step(group, sums, last, prior), np.array(group.columns)
            entropy, gain = entropy + step.log_volume / 2, gain + step.gain
            for i, own in enumerate(columns.T):
                block = slice(i * n_topics, (i + 1) * n_topics)
                coef[:, own], covariances[own] = (
                    step.x[:, block].T,
                    step.covariance[:, block, block],
                )
            if group.family == "normal":
                # One more residual of the present size changes no fixed point, and damps the step.
                sigma, count = last.auxiliary["sigma"], sums.count + 1
                errors = sums.errors + sigma**2 * (
                    1 + (step.covariance * sums.curvature).sum((1, 2))
                )
                errors = np.maximum(errors, count * sigma**2 / 4)
                auxiliary["sigma"] = self._sigma.best(-count, errors / 2)
                gain += count @ np.log(auxiliary["sigma"] / sigma) ** 2
            elif group.entries[0]:
                widths = auxiliary["level_width"].copy()
                widths[np.array(group.entries)] = step.x[:, n_topics:]
                auxiliary["level_width"] = self._parameters["level_width"].nearest(widths)

        scatter, offsets = None, coef.T - prior[0]
        if isinstance(p, PooledCoefficients):
            scatter = p.scatter(coef) + covariances.sum(0)
            log_prior = p.log_density(scatter)
        else:
            distance = (offsets * _times(prior[1], offsets)).sum()
            log_prior = -(distance + (prior[1] * covariances).sum()) / 2
        log_likelihood = float(sum(sums.log_likelihood for sums in by_group))
        objective = float(log_likelihood + entropy + log_prior)
        return RegressionState(coef, auxiliary, scatter, log_likelihood, objective, float(gain))


def _times(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return (matrices @ vectors[..., None])[..., 0]
