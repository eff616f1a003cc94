"""Rotate each component's factors to a common orientation, for a start of the layer below.

Factor analysis leaves a component's factors in an arbitrary orientation, yet the components share
the layers below. EM cannot reflect factors or exchange the clusters within one component, so a
start that gets these wrong stays wrong.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ppl_models.mixture.clusterings import Codes
from ppl_models.mixture.gaussian.forms import exact_form
from ppl_models.mixture.gaussian.paths import Gaussians

type Scores = Float[np.ndarray, "row factor"]

_CANDIDATES, _TURNS, _REFINEMENTS = 48, 10, 8


def _gaussians(scores: Scores, shares: Float[np.ndarray, "cluster row"]) -> Gaussians:
    """Return each cluster's Gaussian, under a standard normal prior worth one observation."""
    counts = shares.sum(1) + 1
    means = shares @ scores / counts[:, None]
    residuals = scores - means[:, None]
    scatter = (residuals.mT * shares[:, None]) @ residuals + np.eye(scores.shape[1])
    covariances = scatter / counts[:, None, None]
    return Gaussians(np.log(counts / counts.sum()), means, covariances[..., :0], covariances)


def _members(codes: Codes, count: int) -> Float[np.ndarray, "cluster row"]:
    return (codes == np.arange(count)[:, None]).astype(float)


def refine(scores: Scores, codes: Codes, count: int) -> tuple[float, Codes]:
    """Improve clusters by a few EM steps, since k-means splits thin ones.

    Returns the log-likelihood and the new clusters.
    """
    shares = _members(codes, count)
    for _ in range(_REFINEMENTS):
        log_joint = exact_form(_gaussians(scores, shares)).score(scores.T)[0]
        top = log_joint.max(0)
        shares = np.exp(log_joint - top)
        totals = shares.sum(0)
        shares /= totals
    return float((top + np.log(totals)).sum()), shares.argmax(0)


class _ClusterShapes(NamedTuple):
    """Clusters' weights, means and log covariances. Logs make thin directions count."""

    weights: Float[np.ndarray, " cluster"]
    means: Float[np.ndarray, "cluster factor"]
    logs: Float[np.ndarray, "cluster factor factor"]

    @classmethod
    def of(cls, scores: Scores, codes: Codes, count: int) -> "_ClusterShapes":
        clusters = _gaussians(scores, _members(codes, count))
        sizes, axes = np.linalg.eigh(clusters.noise)
        logs = (axes * np.log(sizes)[:, None]) @ axes.mT
        return cls(np.exp(clusters.log_weight), 2 * clusters.mean, logs / 2)

    def invariants(self) -> Float[np.ndarray, "cluster feature"]:
        lengths = np.linalg.norm(self.means, axis=1)
        return np.column_stack([np.log(self.weights), lengths, np.linalg.eigvalsh(self.logs)])


def _polar(matrices: np.ndarray) -> np.ndarray:
    """Return the orthogonal matrix nearest to each of ``matrices``."""
    left, _, right = np.linalg.svd(matrices)
    return left @ right


def _best_match(
    own: _ClusterShapes, target: _ClusterShapes, rng: np.random.Generator
) -> tuple[np.ndarray, Codes]:
    """Return the rotation and the pairing of clusters that best match ``own`` to ``target``.

    Many random pairings are tried, each with its own best rotation.
    """
    from scipy.optimize import linear_sum_assignment

    gaps = ((own.invariants()[:, None] - target.invariants()) ** 2).sum(-1)
    noise = np.linspace(0, 2 * gaps.mean(), _CANDIDATES)[:, None, None]
    costs = gaps + noise * rng.standard_normal((_CANDIDATES, *gaps.shape))
    pairs = np.array([linear_sum_assignment(cost)[1] for cost in costs])
    weights, means, logs = (part[pairs] for part in target)
    pull = (means.mT * own.weights) @ own.means
    turn = _polar(pull + 0.05 * rng.standard_normal(pull.shape))
    # Between positive matrices the agreement is convex in the rotation, so each step raises it.
    lifted = [
        x - np.linalg.eigvalsh(x)[..., :1, None] * np.eye(len(pull.T)) for x in (logs, own.logs)
    ]
    for _ in range(_TURNS):
        bend = lifted[0] @ turn[:, None] @ (own.weights[:, None, None] * lifted[1])
        turn = _polar(pull + 2 * bend.sum(1))
    misfit = (
        np.log(weights / own.weights) ** 2
        + ((own.means @ turn.mT - means) ** 2).sum(-1)
        + ((turn[:, None] @ own.logs @ turn[:, None].mT - logs) ** 2).sum((-2, -1))
    )
    best = (misfit @ own.weights).argmin()
    return turn[best], pairs[best]


def register(
    scores: Scores,
    loadings: Float[np.ndarray, "component column factor"],
    codes: Codes,
    inner: Codes,
    n_inner: int,
    rng: np.random.Generator,
) -> None:
    """Rotate ``scores`` and ``loadings``, and renumber the ``inner`` clusters, all in place.

    One component, chosen in proportion to its rows, keeps its own. Each other one is matched to
    those before it.
    """
    done = codes == rng.choice(codes)
    for i in rng.permutation(np.unique(codes[~done])) if n_inner > 1 else ():
        rows = codes == i
        own, target = (
            _ClusterShapes.of(scores[part], inner[part], n_inner) for part in (rows, done)
        )
        turn, pairs = _best_match(own, target, rng)
        scores[rows], loadings[i] = scores[rows] @ turn.T, loadings[i] @ turn.T
        inner[rows] = pairs[inner[rows]]
        done |= rows
