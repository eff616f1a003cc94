"""What EM and SVI share: the state of a collapsed fit, its objective, and its M-step."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import digamma, xlogy

from ppl_models.core.errors import DataError
from ppl_models.core.parameters import Values
from ppl_models.execution.parts import Parts, added
from ppl_models.execution.runtime import on_device
from ppl_models.execution.workers import check_stop, in_parallel, n_cores
from ppl_models.topics.bound import BoundTopics
from ppl_models.topics.collapsed import sweeps
from ppl_models.topics.collapsed.parts import PartLayout
from ppl_models.topics.collapsed.positive import PositiveMode, PositiveUpdate
from ppl_models.topics.collapsed.regression import RegressionState, ResponseRegression
from ppl_models.topics.collapsed.sweeps import (
    CorpusPart,
    DocumentState,
    DocumentSums,
    SweepInputs,
    WordPrior,
    WordState,
)
from ppl_models.topics.kernel.tiles import Tiler
from ppl_models.topics.simulation import dirichlet_weights

# Passes that bring documents from the prior's proportions to those that suit the topics.
SETTLING = 25
# Above this many nonzeros x topics, counts are held in float32; their sums stay in float64.
_SINGLE_PRECISION = 2_000_000
# What stands in for beta under a flat prior, so that no word is impossible.
_NO_SMOOTHING = 1e-9


class GlobalState(NamedTuple):
    """The parameters other than the topics. Alpha and beta carry their last update's curvature."""

    alpha: PositiveMode
    beta: PositiveMode
    regression: RegressionState

    @classmethod
    def restored(cls, alpha: tuple, beta: tuple, regression: tuple) -> "GlobalState":
        """Rebuild the state from the plain tuples that a checkpoint gives back."""
        state = RegressionState(*regression)
        sigma = state.sigma and PositiveMode(*state.sigma)
        return cls(PositiveMode(*alpha), PositiveMode(*beta), state._replace(sigma=sigma))


class ObjectiveTerms(NamedTuple):
    """The parts of the objective, from which it follows for any alpha and beta."""

    fit: float
    log_proportions: np.ndarray
    log_topics: float


def _at_prior(part: CorpusPart, share: np.ndarray) -> DocumentState:
    counts = np.outer(part.tiles.lengths, share)
    return DocumentState(counts, counts, np.zeros(part.y.shape))


def _update(
    part: CorpusPart,
    documents: DocumentState,
    options: sweeps.SweepOptions,
    topics: np.ndarray,
    unit: np.ndarray,
    inputs: SweepInputs,
) -> tuple[tuple[np.ndarray, DocumentSums], DocumentState]:
    check_stop()
    documents, by_word, sums = sweeps.document_step(
        options, topics, unit, DocumentState(*documents), part, inputs
    )
    return (by_word, sums), documents


class CollapsedModel:
    """A corpus and its priors, ready for collapsed updates."""

    def __init__(
        self, bound: BoundTopics, exact_moment: bool = True, leave_one_out: bool | None = False
    ) -> None:
        corpus, parameters = bound.corpus, bound.parameters
        self.bound, self.exact_moment = bound, exact_moment
        self.n_topics = bound.model.n_topics
        self.work = corpus.nnz * self.n_topics
        self.dtype = np.float32 if self.work > _SINGLE_PRECISION else np.float64
        self.regression = regression = ResponseRegression(bound) if bound.responses else None
        units = (regression.origin, regression.unit, regression.mask_columns) if regression else ()
        self.layout = PartLayout(self.n_topics, corpus.shape[1], self.dtype, *units)
        self._alpha = PositiveUpdate(parameters["alpha"], 1)
        self._beta = PositiveUpdate(parameters["beta"], 1) if "beta" in parameters else None
        self._lengths = np.unique(corpus.lengths[corpus.lengths > 0], return_counts=True)

        topics = parameters["topics"]
        self._weights = np.ones((1, 1))
        if not self._beta and not topics.is_flat:
            self._weights = topics.concentration.T
        fixed = None if topics.varies.all() else topics.fixed.T.astype(self.dtype, order="C")
        self._prior = on_device(WordPrior(self._weights.astype(self.dtype, order="C"), fixed))
        if leave_one_out and (fixed is not None or not self._beta):
            raise DataError(
                "leave_one_out needs topics with no fixed entries and no prior of their own."
            )
        # A token's own share matters once a document has few tokens per topic.
        thin = corpus.n_tokens < 3 * self.n_topics * len(corpus) and self.work > _SINGLE_PRECISION
        by_default = bool(thin and fixed is None and self._beta)
        self.leave_one_out = by_default if leave_one_out is None else bool(leave_one_out)
        self._n_free = topics.varies.sum(1)
        self._evenness = -xlogy(self._n_free, self._n_free).sum()
        if self._weights.size > 1:
            weights = self._weights * topics.varies.T
            self._evenness = xlogy(weights, weights / weights.sum(0).clip(1e-300)).sum()

    @cached_property
    def tiler(self) -> Tiler:
        return Tiler(self.bound.corpus.counts, self.n_topics, self.dtype)

    def at_prior(self, parts: Parts, state: GlobalState) -> Parts:
        """Put every document at the prior's mean proportions."""
        return parts.derive(
            _at_prior, (state.alpha.value / state.alpha.value.sum()).astype(self.dtype)
        )

    def start(self, values: Values) -> tuple[WordState, GlobalState]:
        topics = values["topics"].T.astype(self.dtype, order="C")
        beta = values.get("beta", np.asarray(1.0 if self._weights.size > 1 else _NO_SMOOTHING))
        logs = self.bound.parameters["topics"].varies.T * np.log(np.maximum(topics, 1e-30))
        regression = RegressionState(np.zeros((self.n_topics, 0)), np.zeros(0))
        state = GlobalState(
            PositiveMode(values["alpha"], np.zeros(self.n_topics), 0.0),
            PositiveMode(beta, np.zeros(()), 0.0),
            self.regression.start(values) if self.regression else regression,
        )
        unit = np.full(self.n_topics, self.n_topics / self.bound.corpus.n_tokens, self.dtype)
        return WordState(topics / unit, topics, (logs * self._weights).sum(), 0.0, unit), state

    def inputs(
        self, state: GlobalState, momentum: float, settling: int, most: np.ndarray | float = np.inf
    ) -> SweepInputs:
        """Gather a sweep's inputs. ``most`` caps the noise variances, so responses pull harder."""
        coef, variance = state.regression.coef, np.minimum(state.regression.variance, most)
        numbers = np.float64(momentum), np.int64(settling), np.float64(state.beta.value)
        return SweepInputs(state.alpha.value, coef, variance, *numbers)

    def sweep(
        self, words: WordState, documents: Parts, parts: Parts, inputs: SweepInputs
    ) -> tuple[Parts, list[np.ndarray], DocumentSums]:
        """Update some parts at once. Returns their states, their word counts and their sums."""
        options = sweeps.SweepOptions(bool(inputs.settling), self.exact_moment, self.leave_one_out)
        topics = parts.share(words.topics)
        terms, documents = parts.step(_update, documents, options, topics, words.unit, inputs)
        return documents, [by_word for by_word, _ in terms], added(sums for _, sums in terms)

    def settled(
        self, words: WordState, state: GlobalState, rows: np.ndarray, shape: tuple[int, int]
    ) -> tuple[list[np.ndarray], DocumentSums]:
        """Fit some documents afresh to the topics, and return their word counts and sums."""
        whole = self.tiler, self.bound.y, self.bound.observed
        parts = Parts(self.layout.part(*whole, own, shape) for own in self.by_core(rows))
        inputs = self.inputs(state, 0, SETTLING)
        return self.sweep(words, self.at_prior(parts, state), parts, inputs)[1:]

    def by_core(self, rows: np.ndarray) -> list[np.ndarray]:
        """Divide a batch into one part per core, if it has the work for that."""
        work = self.work * len(rows) / len(self.bound.corpus)
        return np.array_split(rows, min(n_cores(), 4, len(rows)) if work > 1e5 else 1)

    def update_words(
        self,
        counts: list[np.ndarray],
        shares: ArrayLike,
        before: np.ndarray,
        state: GlobalState,
        momentum: float = 0,
    ) -> WordState:
        """Add up ``shares`` of some word counts, and turn them into the next sweep's topics."""
        shares = np.full(len(counts), shares, float)
        beta = np.float64(state.beta.value)
        return sweeps.word_step(
            None, counts, shares, before, self._prior, beta, np.float64(momentum)
        )

    def update_regression(self, state: GlobalState, sums: DocumentSums) -> GlobalState:
        if not self.regression:
            return state
        regression = self.regression.update(state.regression, sums.cross, sums.second)
        return state._replace(regression=regression)

    def update_concentrations(
        self, state: GlobalState, sums: DocumentSums, words: WordState
    ) -> GlobalState:
        """Take one of Minka's fixed-point steps for alpha and beta, on the log scale."""
        (lengths, repeats), total = self._lengths, state.alpha.value.sum()
        rate = repeats @ (digamma(lengths + total) - digamma(total))
        state = state._replace(alpha=self._alpha.best(sums.tables + 1, rate))
        if not self._beta:
            return state
        totals = np.maximum(self._n_free, 1) * state.beta.value
        sizes = sums.sizes
        if self._prior.fixed is not None:
            sizes = (words.counts.T * self.bound.parameters["topics"].varies).sum(1)
        rate = self._n_free @ (digamma(sizes + totals) - digamma(totals))
        return state._replace(beta=self._beta.best(words.tables + 1, rate))

    def objective(self, terms: ObjectiveTerms, alpha: np.ndarray, beta: np.ndarray) -> float:
        """Return the fit, less each document's and topic's divergence from its prior's mean.

        A fit that leaves each token out cannot gain by overfitting, and needs no such penalty.
        """
        if self.leave_one_out:
            return float(terms.fit)
        evenness = self._lengths[1].sum() * np.log(alpha / alpha.sum())
        documents = alpha @ (terms.log_proportions - evenness)
        return float(terms.fit + documents + beta * (terms.log_topics - self._evenness))

    def _concentration(self, counts: np.ndarray, state: GlobalState) -> np.ndarray:
        return np.ascontiguousarray((counts + state.beta.value * self._weights).T, np.float64)

    def values(self, counts: np.ndarray, state: GlobalState) -> Values:
        topics = self.bound.parameters["topics"].normalise(self._concentration(counts, state))
        values = {"topics": topics, "alpha": np.array(state.alpha.value)}
        values |= {"beta": np.array(state.beta.value)} if self._beta else {}
        return values | (self.regression.values(state.regression) if self.regression else {})

    def _topic_draws(
        self, shape: np.ndarray, lead: tuple[int, ...], rng: np.random.Generator
    ) -> np.ndarray:
        """Draw topics a few at a time on every core, since there may be millions of numbers."""
        draws, topics = np.empty(lead + shape.shape), self.bound.parameters["topics"]
        flat = draws.reshape(-1, *shape.shape)
        chunks = np.array_split(flat, min(len(flat), flat.size // 2**16 + 1))

        def fill(job: tuple[np.ndarray, np.random.Generator]) -> None:
            job[0][:] = topics.nearest(dirichlet_weights(shape, topics.varies, len(job[0]), job[1]))

        in_parallel(fill, zip(chunks, rng.spawn(len(chunks)), strict=True))
        return draws

    def sample(
        self,
        counts: np.ndarray | None,
        state: GlobalState,
        lead: tuple[int, ...],
        rng: np.random.Generator,
    ) -> Values:
        """Draws of each parameter given the expected counts; of the topics only with ``counts``."""
        draws = {"alpha": self._alpha.sample(state.alpha, lead, rng)}
        if counts is not None:
            draws["topics"] = self._topic_draws(self._concentration(counts, state), lead, rng)
        draws |= {"beta": self._beta.sample(state.beta, lead, rng)} if self._beta else {}
        return draws | (
            self.regression.sample(state.regression, lead, rng) if self.regression else {}
        )
