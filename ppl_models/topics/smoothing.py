"""Smooths in ``prevalence``: what the documents say of their sds, and coordinates for samplers."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy.linalg import block_diag
from scipy.special import digamma

from ppl_models.core.parameters import Values
from ppl_models.core.parameters.smoothness import smoothnesses
from ppl_models.inference.smoothing.decoupling import Decoupling
from ppl_models.inference.smoothing.evidence import GRID, Criterion, Evidence, Penalties
from ppl_models.regression.coefficients import WEAK_SCALE
from ppl_models.topics.prevalence import COEF, concentrations

type ByTerm = Float[np.ndarray, "topic term"]
type Information = Float[np.ndarray, "topic term term"]


class _EvidenceByTopic(Evidence):
    """Topics' smooths are independent of each other, so each sd is examined within its topic."""

    def along(self, widths: np.ndarray, members: np.ndarray, tried: np.ndarray) -> np.ndarray:
        near = np.union1d(members, np.flatnonzero(self.information[members].any(0)))
        own = Evidence(self.information[np.ix_(near, near)], self.score[near])
        return own.along(widths[near], near.searchsorted(members), tried)


class PrevalenceSmooths:
    """The smooths among a model's ``parameters``. ``name`` is that of their sds."""

    def __init__(self, parameters: Mapping[str, Any], *, jacobian: bool) -> None:
        ((self.name, self._sds),) = smoothnesses(parameters).items()
        self._parameters, self._coef = parameters, parameters[COEF]
        self._basis = self._sds.positions
        self._others = np.setdiff1d(np.arange(self._coef.size), self._basis)
        self._criterion = Criterion(Penalties.of(parameters), jacobian=jacobian)

    def _evidence(
        self, values: Values, slope: ByTerm, information: Information
    ) -> tuple[Evidence, Float[np.ndarray, "other basis"]]:
        """The evidence, and how the ordinary terms' best values follow the basis coefficients."""
        basis, others = self._coef.index[self._basis], self._coef.index[self._others]
        whole, slope = block_diag(*information), slope.ravel()
        cross = whole[np.ix_(others, basis)]
        own = whole[np.ix_(others, others)] + np.eye(len(others)) / WEAK_SCALE**2
        follow = -np.linalg.solve(own, cross)
        known = whole[np.ix_(basis, basis)] + cross.T @ follow
        now = self._coef.unconstrain(values[COEF])[self._basis]
        score = slope[basis] + slope[others] @ follow + known @ now
        return _EvidenceByTopic(known, score), follow

    def improved(self, values: Values, slope: ByTerm, information: Information) -> Values:
        """``values`` with the sds that maximise their marginal likelihood."""
        start = self._sds.unconstrain(values[self.name])
        lowest, highest = (np.full(len(start), end) for end in (GRID[0], 3.0))
        evidence, _ = self._evidence(values, slope, information)
        best, _ = self._criterion.maximise(evidence, start, lowest, highest)
        return values | {self.name: self._sds.constrain(best)}

    def degrees_of_freedom(self, values: Values, information: Information) -> float:
        """The smooths' effective number of parameters."""
        evidence, _ = self._evidence(values, np.zeros(information.shape[:2]), information)
        return float(evidence.degrees_of_freedom(self._sds.coordinate_sds(values[self.name])).sum())

    def for_sampling(
        self,
        values: Values,
        terms: Float[np.ndarray, "document term"],
        counts: Float[np.ndarray, "document topic"],
        places: Mapping[str, np.ndarray],
    ) -> tuple[Values, Decoupling]:
        """A start with typical sds, and coordinates without a funnel that agree with it there.

        ``places`` gives each parameter's positions in the sampler's vector.
        """
        evidence, follow = self._evidence(
            values, *slopes_at(values, self._parameters, terms, counts)
        )

        t = self._sds.unconstrain(values[self.name])
        t = self._criterion.quantiles(evidence, t, np.full((1, len(t)), 0.5))[0]
        widths, z = self._criterion.penalties.widths(t), self._coef.unconstrain(values[COEF])
        mean, whitening = evidence.mean(widths), np.linalg.cholesky(evidence.precision(widths)).T
        z[self._others] += follow @ (mean - z[self._basis])
        z[self._basis] = mean
        start = values | {self.name: self._sds.constrain(t), COEF: self._coef.constrain(z)}
        positions = places[self.name], places[COEF][self._basis], places[COEF][self._others]
        penalties = self._criterion.penalties
        return start, Decoupling(
            penalties, Evidence(*evidence), *positions, follow, mean, whitening / widths
        )


def slopes_at(
    values: Values,
    parameters: Mapping[str, Any],
    terms: Float[np.ndarray, "document term"],
    counts: Float[np.ndarray, "document topic"],
) -> tuple[ByTerm, Information]:
    """The slope of the counts' log-probability in the coefficients, and the information in them."""
    alpha = concentrations(values, parameters, terms)
    total, lengths = alpha.sum(1, keepdims=True), counts.sum(1, keepdims=True)
    gaps = digamma(alpha + counts) - digamma(alpha) - digamma(total + lengths) + digamma(total)
    scores = (alpha * gaps).T
    return scores @ terms, np.array([(terms.T * own**2) @ terms for own in scores])


def learns_smoothness(parameters: Mapping[str, Any]) -> bool:
    return any(p.size for p in smoothnesses(parameters).values())
