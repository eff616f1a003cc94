"""The marginal likelihood of smooths' sds, with the log-likelihood taken to be quadratic.

Write it as ``score @ b - b @ information @ b / 2`` in the basis coefficients ``b``, once all other
parameters are integrated out. With ``b ~ Normal(0, S²)`` and ``M = 1 + S information S``, the log
of its integral is ``(S score) @ M⁻¹ @ (S score) / 2 - log det(M) / 2``: the REML criterion.
"""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from ppl_models.core.arrays import Numbers, namespace
from ppl_models.core.parameters import Parameter
from ppl_models.core.parameters.smoothness import Smoothness, smoothnesses
from ppl_models.execution.blas import one_blas_thread
from ppl_models.execution.runtime import compiled

# The coordinates of an sd that are examined. At the lowest, a smooth is a line to five digits.
GRID = np.linspace(-12, 8, 401)
_SPACING = GRID[1] - GRID[0]
_MOST_SWEEPS = 30

type SdCoordinates = Float[Numbers, " sd"]
type Profile = Float[np.ndarray, " grid"]


class Penalties(NamedTuple):
    """A model's `Smoothness` parameters, with their sds' coordinates end to end."""

    each: tuple[Smoothness, ...]

    @classmethod
    def of(cls, parameters: Mapping[str, Parameter]) -> "Penalties":
        return cls(tuple(smoothnesses(parameters).values()))

    def _split(self, t: Numbers) -> list[tuple[Smoothness, Numbers]]:
        ends = np.cumsum([p.size for p in self.each])
        return [(p, t[..., end - p.size : end]) for p, end in zip(self.each, ends, strict=True)]

    def widths(self, t: Float[Numbers, "... sd"]) -> Float[Numbers, "... basis"]:
        """The prior sd of every penalised coordinate."""
        parts = [p.coordinate_sds(p.constrain(own)) for p, own in self._split(t)]
        return namespace(*parts).concatenate(parts, -1)

    def members(self) -> list[Int[np.ndarray, " member"]]:
        """For each of the sds' coordinates, the penalised coordinates that it governs."""
        starts = np.cumsum([0, *(len(p.owners) for p in self.each)])
        return [
            start + np.flatnonzero(p.owners == entry)
            for p, start in zip(self.each, starts, strict=False)
            for entry in p.index
        ]

    def log_priors(self, *, jacobian: bool) -> Float[np.ndarray, "sd grid"]:
        """Each sd's log prior along the `GRID`; with ``jacobian``, that of its coordinate."""
        rows = []
        for p in self.each:
            values = p.from_grid(GRID[:, None, None] * np.ones(p.movable.shape))
            table = np.asarray(_log_priors(p, values))
            if jacobian:
                table = table + np.log(np.abs(np.gradient(values, axis=0)) + 1e-300)
            rows.append(table.reshape(len(GRID), -1)[:, p.index].T)
        return np.vstack(rows)


@compiled
def _log_priors(parameter: Smoothness, values: Array) -> Array:
    return jax.vmap(parameter.log_priors)(values)


class Evidence(NamedTuple):
    """The quadratic log-likelihood of the penalised coordinates, in the order of `Penalties`."""

    information: Float[Numbers, "basis basis"]
    score: Float[Numbers, " basis"]

    def precision(self, widths: Float[Numbers, " basis"]) -> Float[Numbers, "basis basis"]:
        """The posterior precision of the coefficients, each divided by its prior sd: ``M``."""
        return np.eye(len(widths)) + widths[:, None] * self.information * widths

    def mean(self, widths: Float[np.ndarray, " basis"]) -> Float[np.ndarray, " basis"]:
        return widths * np.linalg.solve(self.precision(widths), widths * self.score)

    def degrees_of_freedom(
        self, widths: Float[np.ndarray, " basis"]
    ) -> Float[np.ndarray, " basis"]:
        """The share of each coefficient that the data determines, and not its prior."""
        return 1 - np.linalg.inv(self.precision(widths)).diagonal()

    def log_volume(self, widths: Float[np.ndarray, " basis"]) -> float:
        """What integrating over the coefficients adds to the log density at their mode."""
        log_determinant = np.linalg.slogdet(self.precision(widths))[1]
        return float(np.log(np.sqrt(2 * np.pi) * widths).sum() - log_determinant / 2)

    def along(self, widths: np.ndarray, members: np.ndarray, tried: np.ndarray) -> np.ndarray:
        """Up to a constant, the criterion with the first member's width at each value ``tried``."""
        others, shape = widths.copy(), widths[members] / widths[members[0]]
        others[members] = 0
        coupling = self.information[members] * others
        solved = np.linalg.solve(self.precision(others), coupling.T).T
        information = self.information[np.ix_(members, members)] - solved @ coupling.T
        score = self.score[members] - solved @ (others * self.score)
        sizes, axes = np.linalg.eigh(shape[:, None] * information * shape)
        spread = 1 + tried[:, None] ** 2 * np.maximum(sizes, 0)
        pull = (tried[:, None] * (shape * score @ axes)) ** 2
        return (pull / spread - np.log(spread)).sum(1) / 2


class Criterion:
    """The `Evidence` times the sds' priors, examined along one sd's coordinate at a time."""

    def __init__(self, penalties: Penalties, *, jacobian: bool) -> None:
        self.penalties, self._members = penalties, penalties.members()
        self._log_priors = penalties.log_priors(jacobian=jacobian)
        self._widths = penalties.widths(np.tile(GRID[:, None], len(self._members)))

    def profile(self, evidence: Evidence, t: SdCoordinates, i: int) -> Profile:
        """Along the `GRID` of sd ``i``, with the others at ``t``."""
        members = self._members[i]
        along = evidence.along(self.penalties.widths(t), members, self._widths[:, members[0]])
        return along + self._log_priors[i]

    def maximise(
        self,
        evidence: Evidence,
        start: SdCoordinates,
        lowest: SdCoordinates,
        highest: SdCoordinates,
    ) -> tuple[SdCoordinates, float]:
        """The best coordinates within these limits, and how much better they are than ``start``."""
        from scipy.interpolate import CubicSpline

        t, gained = start.copy(), 0.0
        for _ in range(_MOST_SWEEPS):
            before = gained
            for i in range(len(t)):
                curve = CubicSpline(GRID, self.profile(evidence, t, i), extrapolate=False)
                peaks = np.nan_to_num(curve.derivative().roots(), nan=GRID[0])
                tried = np.append(GRID[[0, -1]], peaks).clip(lowest[i], highest[i])
                tried = tried.clip(*GRID[[0, -1]])
                best = tried[curve(tried).argmax()]
                gained += max(float(curve(best) - curve(t[i].clip(*GRID[[0, -1]]))), 0)
                t[i] = best
            if gained - before <= 1e-3 * gained:
                break
        return t, gained

    @one_blas_thread()
    def quantiles(
        self, evidence: Evidence, t: SdCoordinates, shares: Float[np.ndarray, "draw sd"]
    ) -> Float[np.ndarray, "draw sd"]:
        """Return quantiles of each coordinate's posterior, given that the others are at ``t``."""
        found = np.zeros(shares.shape)
        for i in range(len(t)):
            profile = self.profile(evidence, t, i)
            masses = np.cumsum(np.exp(profile - profile.max()))
            found[:, i] = np.interp(shares[:, i], masses / masses[-1], GRID + _SPACING / 2)
        return found
