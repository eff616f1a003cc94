"""What EM and SVI share: the state of a collapsed fit, its objective, and its M-step."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import digamma, xlogy

from ppl_models.core.parameters import Values
from ppl_models.execution.parts import Parts, added
from ppl_models.execution.runtime import on_device
from ppl_models.execution.workers import check_stop, n_cores
from ppl_models.topics.bound import BoundTopics
from ppl_models.topics.collapsed import prevalence_step
from ppl_models.topics.collapsed.documents import (
    CorpusPart,
    DocumentState,
    DocumentSums,
    SweepInputs,
    SweepOptions,
    TopicCounts,
    document_step,
)
from ppl_models.topics.collapsed.parts import PartLayout
from ppl_models.topics.collapsed.positive import PositiveUpdate
from ppl_models.topics.collapsed.regression import RegressionState, ResponseRegression
from ppl_models.topics.collapsed.words import WordPrior, WordState, word_step
from ppl_models.topics.kernel.tiles import Tiler
from ppl_models.topics.prevalence import COEF
from ppl_models.topics.smoothing import PrevalenceSmooths, learns_smoothness

# Above this many nonzeros x topics, counts are held in float32; their sums stay in float64.
_SINGLE_PRECISION = 2_000_000
# What stands in for beta under a flat prior, so that no word is impossible.
_NO_SMOOTHING = 1e-9
# Documents of fewer tokens than this, on average, are short.
_SHORT = 75
# The sds of smooths are chosen again after this many updates of the coefficients.
_SMOOTHING_PERIOD = 6


class GlobalState(NamedTuple):
    """The parameters other than the topics.

    With covariates, ``alpha`` is the documents' mean, ``prevalence`` holds the parameters, and
    ``gain`` is what the last of their ``n_updates`` promised.
    """

    alpha: np.ndarray
    beta: np.ndarray
    regression: RegressionState | None
    prevalence: Values
    gain: float = 0.0
    n_updates: int = 0

    @classmethod
    def restored(cls, *fields: Any) -> "GlobalState":
        """Rebuild the state from the plain tuples that a checkpoint gives back."""
        state = cls(*fields)
        return state._replace(regression=state.regression and RegressionState(*state.regression))


class ObjectiveTerms(NamedTuple):
    """The parts of the objective, from which it follows for any alpha and beta."""

    fit: float
    log_proportions: np.ndarray | None
    log_topics: float


def _at_prior(part: CorpusPart, share: np.ndarray, n_columns: int) -> DocumentState:
    counts = np.outer(part.tiles.lengths, share)
    fitted = TopicCounts(counts, counts, counts)
    if not n_columns:
        return DocumentState(fitted, None, None)
    return DocumentState(fitted, fitted, np.zeros((len(counts), n_columns)))


def _update(
    part: CorpusPart,
    documents: DocumentState,
    options: SweepOptions,
    topics: np.ndarray,
    unit: np.ndarray,
    inputs: SweepInputs,
) -> tuple[tuple[np.ndarray, DocumentSums], DocumentState]:
    check_stop()
    documents, by_word, sums = document_step(
        options, topics, unit, DocumentState.of(*documents), part, inputs
    )
    return (by_word, sums), documents


class CollapsedModel:
    """A corpus and its priors, ready for collapsed updates.

    A token that is counted as evidence for its own topic biases alpha and the coefficients. Sweeps
    that ``leave_one_out`` avoid that, and cost more, so by default only the last ones do so, if the
    model ``refines``.
    """

    def __init__(
        self, bound: BoundTopics, exact_moment: bool = True, leave_one_out: bool | None = False
    ) -> None:
        corpus, parameters = bound.corpus, bound.parameters
        self.bound, self.exact_moment = bound, exact_moment
        self.n_topics = bound.model.n_topics
        self.work = corpus.nnz * self.n_topics
        is_large, length = self.work > _SINGLE_PRECISION, corpus.n_tokens / len(corpus)
        self.dtype = np.float32 if is_large else np.float64
        self.regression = ResponseRegression(bound) if bound.responses else None
        self.layout = PartLayout(self.n_topics, corpus.shape[1], self.dtype)
        self._alpha = PositiveUpdate(parameters["alpha"], 1) if "alpha" in parameters else None
        self._beta = PositiveUpdate(parameters["beta"], 1) if "beta" in parameters else None
        self._smooths = (
            PrevalenceSmooths(parameters, jacobian=False) if learns_smoothness(parameters) else None
        )
        self._lengths = np.unique(corpus.lengths[corpus.lengths > 0], return_counts=True)
        self._n_documents = self._lengths[1].sum()

        topics = parameters["topics"]
        self._weights = np.ones((1, 1))
        if not self._beta and not topics.is_flat:
            self._weights = topics.concentration.T
        self._least_weight = self._weights.min()
        fixed = None if topics.varies.all() else topics.fixed.T.astype(self.dtype, order="C")
        self._prior = on_device(WordPrior(self._weights.astype(self.dtype, order="C"), fixed))
        # With few tokens per topic in a document, leaving out also forms better topics.
        is_thin = bool(is_large and length < 3 * self.n_topics and fixed is None and self._beta)
        self.is_thin, self.leave_one_out = is_thin and leave_one_out is None, bool(leave_one_out)
        is_biased = any(p.size for name, p in parameters.items() if name not in ("topics", "beta"))
        self.refines = bool(
            leave_one_out is None
            and is_biased
            and self.n_topics > 1
            and (length < _SHORT or not is_large)
            and (self._beta or not topics.is_flat)
        )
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
        n_columns = state.regression.coef.shape[1] if state.regression else 0
        share = (state.alpha / state.alpha.sum()).astype(self.dtype)
        return parts.derive(_at_prior, share, n_columns)

    def start(self, values: Values) -> tuple[WordState, GlobalState]:
        topics, varies = values["topics"].T.astype(self.dtype, order="C"), self._n_free > 0
        beta = values.get("beta", np.asarray(1.0 if self._weights.size > 1 else _NO_SMOOTHING))
        logs = self.bound.parameters["topics"].varies.T * np.log(np.maximum(topics, 1e-30))
        state = GlobalState(
            self.bound.typical_alpha(values),
            beta,
            self.regression.start(values) if self.regression else None,
            {name: values[name] for name in self.bound.model.prevalence_names},
        )
        unit = np.full(self.n_topics, self.n_topics / self.bound.corpus.n_tokens, self.dtype)
        log_topics = (logs * self._weights).sum()
        return WordState(topics / unit, topics, log_topics, 0.0, unit * varies), state

    def inputs(
        self, state: GlobalState, momentum: float, share: float = 1.0, *, leave_one_out: bool
    ) -> SweepInputs:
        """Gather a sweep's inputs. A ``share`` under 1 makes the responses pull harder."""
        prior, responses = state.alpha, None
        if state.prevalence:
            prior = self.bound.parameters[COEF].standardised(state.prevalence[COEF])
        if self.regression and state.regression:
            responses = self.regression.inputs(state.regression, share)
        least = np.float64(state.beta * self._least_weight)
        return SweepInputs(prior, responses, np.bool_(leave_one_out), np.float64(momentum), least)

    def sweep(
        self,
        words: WordState,
        documents: Parts,
        parts: Parts,
        inputs: SweepInputs,
        *,
        settles: bool,
    ) -> tuple[Parts, list[np.ndarray], DocumentSums]:
        """Update some parts at once. Returns their states, their word counts and their sums."""
        may_leave_out = bool(inputs.leaves_out) or (self.refines and not settles)
        options = SweepOptions(
            settles,
            self.exact_moment,
            may_leave_out,
            self.is_thin and not settles,
            self.bound.groups,
        )
        topics = parts.share(words.topics)
        terms, documents = parts.step(_update, documents, options, topics, words.unit, inputs)
        return documents, [by_word for by_word, _ in terms], added(sums for _, sums in terms)

    def settled(
        self, words: WordState, state: GlobalState, rows: np.ndarray, shape: tuple[int, int]
    ) -> tuple[list[np.ndarray], DocumentSums]:
        """Fit some documents afresh to the topics, and return their word counts and sums."""
        whole = self.tiler, self.bound.tables
        parts = Parts(self.layout.part(*whole, own, shape) for own in self.by_core(rows))
        inputs = self.inputs(state, 0, leave_one_out=self.refines)
        return self.sweep(words, self.at_prior(parts, state), parts, inputs, settles=True)[1:]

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
        beta = np.float64(state.beta)
        return word_step(None, counts, shares, before, self._prior, beta, np.float64(momentum))

    def update_regression(self, state: GlobalState, sums: DocumentSums) -> GlobalState:
        if not (self.regression and state.regression):
            return state
        return state._replace(regression=self.regression.update(state.regression, sums.responses))

    def _update_alpha(self, state: GlobalState, sums: DocumentSums) -> GlobalState:
        if self._alpha:
            (lengths, repeats), total = self._lengths, state.alpha.sum()
            rate = repeats @ (digamma(lengths + total) - digamma(total))
            return state._replace(alpha=self._alpha.best(sums.tables + 1, rate))
        assert sums.prevalence is not None
        parameters = {name: self.bound.parameters[name] for name in state.prevalence}
        values, (pull, curvature, information, alpha) = state.prevalence, sums.prevalence
        if self._smooths and state.n_updates % _SMOOTHING_PERIOD == _SMOOTHING_PERIOD - 1:
            now = parameters[COEF].standardised(values[COEF])
            slope = pull - (curvature * now[:, None]).sum(2)
            values = self._smooths.improved(values, slope, information)
        values, gain = prevalence_step.improved(None, parameters, values, sums.prevalence)
        return state._replace(
            alpha=alpha / self._n_documents,
            prevalence=values,
            gain=float(gain),
            n_updates=state.n_updates + 1,
        )

    def update_concentrations(
        self, state: GlobalState, sums: DocumentSums, words: WordState
    ) -> GlobalState:
        """Take one of Minka's fixed-point steps for alpha and beta, on the log scale."""
        state = self._update_alpha(state, sums)
        if not self._beta:
            return state
        totals = np.maximum(self._n_free, 1) * state.beta
        sizes = sums.sizes
        if self._prior.fixed is not None:
            sizes = (words.counts.T * self.bound.parameters["topics"].varies).sum(1)
        rate = self._n_free @ (digamma(sizes + totals) - digamma(totals))
        return state._replace(beta=self._beta.best(words.tables + 1, rate))

    def terms(
        self, sums: DocumentSums, state: GlobalState, log_topics: float, *, leave_one_out: bool
    ) -> ObjectiveTerms:
        """Collect the objective's terms. Leaving tokens out cannot overfit, so has no penalty."""
        fit = float(sums.fit) + (state.regression.objective if state.regression else 0)
        if leave_one_out:
            return ObjectiveTerms(fit, None, 0.0)
        logs = sums.log_proportions
        if sums.prevalence:
            # As for documents that share one alpha, and lie as far from it as these do from theirs.
            alpha = sums.prevalence.alpha
            logs = self._n_documents * (logs / alpha + np.log(alpha / alpha.sum()))
        return ObjectiveTerms(fit, logs, log_topics)

    def objective(self, terms: ObjectiveTerms, alpha: np.ndarray, beta: np.ndarray) -> float:
        """Return the fit, less each document's and topic's divergence from its prior's mean."""
        if terms.log_proportions is None:
            return terms.fit
        evenness = self._n_documents * np.log(alpha / alpha.sum())
        documents = alpha @ (terms.log_proportions - evenness)
        return float(terms.fit + documents + beta * (terms.log_topics - self._evenness))

    def values(self, counts: np.ndarray, state: GlobalState) -> Values:
        concentration = np.ascontiguousarray((counts + state.beta * self._weights).T, np.float64)
        values = {"topics": self.bound.parameters["topics"].normalise(concentration)}
        values |= state.prevalence or {"alpha": np.array(state.alpha)}
        values |= {"beta": np.array(state.beta)} if self._beta else {}
        if self.regression and state.regression:
            values |= self.regression.values(state.regression)
        return values
