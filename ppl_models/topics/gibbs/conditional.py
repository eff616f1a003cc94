"""The parameters' density given the tokens' topics, with proportions and topics integrated out.

The counts of each document's topics, and of each topic's words, are then Dirichlet-multinomial.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ppl_models.core.arrays import Numbers, Tree
from ppl_models.core.errors import require_room
from ppl_models.core.layouts import fold
from ppl_models.core.newton import derivatives
from ppl_models.core.parameters import Values, n_free
from ppl_models.execution.runtime import compiled
from ppl_models.inference.smoothing.decoupling import Decoupling
from ppl_models.topics.bound import BoundTopics
from ppl_models.topics.gibbs.variates import log_rising
from ppl_models.topics.kernel.tiles import padded
from ppl_models.topics.parameters import with_log_prior
from ppl_models.topics.prevalence import concentrations
from ppl_models.topics.responses import Groups, given_zbar
from ppl_models.topics.smoothing import PrevalenceSmooths, learns_smoothness

MAX_COORDINATES = 5000
# What a flat prior adds to each count of the topics, so that a word can return to a topic.
_FLAT = 0.01


class Conditional(NamedTuple):
    """The priors and the data other than the tokens. ``parameters`` lacks the topics and ``beta``.

    The topics' prior is Dirichlet(beta x ``weights``). The weight of a fixed entry is zero, and
    ``fixed`` is zero elsewhere. With smooths, samplers move in the coordinates of ``decoupling``.
    """

    parameters: Mapping[str, Any]
    beta: Mapping[str, Any]
    lengths: Float[Numbers, " document"]
    y: Float[Numbers, "document response"]
    observed: Float[Numbers, "document response"]
    terms: Float[Numbers, "document term"]
    groups: Groups
    weights: Float[Numbers, "#word #topic"]
    fixed: Float[Numbers, "#word #topic"]
    decoupling: Decoupling | None = None

    @classmethod
    def of(cls, problem: BoundTopics, n_documents: int) -> "Conditional":
        """Gather them from ``problem``, padded with empty documents to ``n_documents``."""
        parameters, topics = problem.parameters, problem.parameters["topics"]
        others = {name: parameters[name] for name in sorted(parameters.keys() - {"topics", "beta"})}
        remedy = "Use fewer topics, responses or terms."
        require_room(
            "For sampling, the number of coefficients", n_free(others), MAX_COORDINATES, remedy
        )
        weights, fixed = np.full((1, 1), _FLAT if topics.is_flat else 1.0), np.zeros((1, 1))
        if "beta" not in parameters and not topics.is_flat:
            weights = topics.concentration.T
        if not topics.varies.all():
            weights, fixed = weights * topics.varies.T, np.nan_to_num(topics.fixed.T)
        tables = problem.corpus.lengths.astype(float), *problem.tables
        lengths, y, observed, terms = (padded(table, n_documents) for table in tables)
        beta = {name: parameters[name] for name in parameters.keys() & {"beta"}}
        return cls(others, beta, lengths, y, observed, terms, problem.groups, weights, fixed)

    def started_at(
        self, values: Values, counts: Float[np.ndarray, "document topic"]
    ) -> tuple["Conditional", np.ndarray, np.ndarray]:
        """Return this with coordinates that suit ``values``, and their position and beta's."""
        decoupling = None
        if learns_smoothness(self.parameters):
            places = _split(self.parameters, np.arange(n_free(self.parameters)))
            smooths, terms = PrevalenceSmooths(self.parameters, jacobian=True), self.terms
            values, decoupling = smooths.for_sampling(values, terms[: len(counts)], counts, places)
        position, beta = (
            np.concatenate(
                [[], *(p.unconstrain(p.inward(values[name])) for name, p in own.items())]
            )
            for own in (self.parameters, self.beta)
        )
        return self._replace(decoupling=decoupling), position, beta

    def drawn_values(
        self, position: Float[np.ndarray, "draw coordinate"], beta: Float[np.ndarray, "draw beta"]
    ) -> Values:
        """Return draws of every parameter but the topics, from their coordinates."""
        parts = _split(self.parameters, position) | _split(self.beta, beta)
        return {
            name: p.constrain(parts.get(name, position[:, :0]))
            for name, p in {**self.parameters, **self.beta}.items()
        }

    def coupled(self, decoupled: Array) -> tuple[Array, Numbers]:
        """Return the parameters' own coordinates at the sampler's, and the log Jacobian."""
        return self.decoupling.coupled(decoupled) if self.decoupling else (decoupled, 0.0)

    def values(self, position: Array) -> Values:
        return _with_log_prior(self.parameters, position)[0]

    def alpha(self, values: Values) -> Float[Array, "#document topic"]:
        return concentrations(values, self.parameters, self.terms)

    def smoothing(self, beta: Array) -> Float[Array, "#word #topic"]:
        """Return the concentrations of the topics' prior, at beta's coordinate."""
        return self.weights * _with_log_prior(self.beta, beta)[0].get("beta", 1)

    def of_responses(
        self, values: Values, counts: Float[Array, "document topic"]
    ) -> Float[Array, " document"]:
        """Return log p(responses | the tokens' topics)."""
        zbar = counts / jnp.maximum(self.lengths, 1)[:, None]
        return given_zbar(self.groups, values, zbar, self.y, self.observed)

    def of_documents(self, counts: Float[Array, "document topic"], decoupled: Array) -> Array:
        """Return the joint log density of the ``parameters``, the counts and the responses."""
        position, log_jacobian = self.coupled(decoupled)
        values, density = _with_log_prior(self.parameters, position)
        alpha = self.alpha(values)
        by_topic = fold(jnp.add, log_rising(alpha, counts), 1)
        density += log_jacobian + (by_topic - log_rising(alpha.sum(1), self.lengths)).sum()
        return density + self.of_responses(values, counts).sum() if self.groups else density

    def of_words(self, counts: Float[Array, "word topic"], beta: Array) -> Array:
        """Return the joint log density of beta and the counts of the topics' free entries."""
        smoothing, counts = self.smoothing(beta), counts * (self.weights > 0)
        totals = jnp.broadcast_to(smoothing, counts.shape).sum(0)
        words = log_rising(jnp.where(self.weights > 0, smoothing, 1), counts).sum()
        topics = log_rising(jnp.where(totals > 0, totals, 1), counts.sum(0)).sum()
        return _with_log_prior(self.beta, beta)[1] + words - topics


type LogDensity = Callable[[Conditional, Tree, Array], Array]


def _split(parameters: Mapping[str, Any], position: Numbers) -> dict[str, Numbers]:
    """The coordinates of each parameter that has any."""
    ends = np.cumsum([p.size for p in parameters.values()])
    pairs = zip(parameters.items(), ends, strict=True)
    return {name: position[..., end - p.size : end] for (name, p), end in pairs if p.size}


def _with_log_prior(parameters: Mapping[str, Any], position: Array) -> tuple[Values, Numbers]:
    return with_log_prior(parameters, _split(parameters, position), 1.0)


@compiled
def _curvature(log_density: LogDensity, data: Conditional, counts: Tree, position: Array) -> Array:
    free = jnp.ones((1, len(position)), bool)
    return -derivatives(lambda z: log_density(data, counts, z[0]), free, position[None])[2][0]


def root_of_covariance(
    log_density: LogDensity, data: Conditional, counts: Tree, position: Numbers
) -> Float[np.ndarray, "coordinate coordinate"]:
    """Return a square root of the covariance that the curvature at ``position`` implies."""
    if not len(position):
        return np.zeros((0, 0))
    matrix = np.nan_to_num(_curvature(log_density, data, counts, position))
    sizes, axes = np.linalg.eigh((matrix + matrix.T) / 2)
    return axes / np.sqrt(np.abs(sizes) + 0.1)
