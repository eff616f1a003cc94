"""Collapsed EM from one start."""

from typing import NamedTuple, Self

import numpy as np

from ppl_models.core.errors import DataError
from ppl_models.core.parameters import Values
from ppl_models.execution.checkpoints import NOWHERE, Checkpoint
from ppl_models.execution.parts import Parts
from ppl_models.execution.progress import Bar
from ppl_models.inference.protocol import Outcome, Report
from ppl_models.topics.collapsed.parts import DividedCorpus
from ppl_models.topics.collapsed.trace import ObjectiveTrace
from ppl_models.topics.collapsed.updates import CollapsedModel, GlobalState, ObjectiveTerms
from ppl_models.topics.collapsed.words import WordState

_MOMENTUM = 0.9
# Sweeps before alpha and beta move, since topics that have not yet separated would inflate them.
_SWEEPS_TO_FORM = 10
# Sweeps during which the responses pull harder than they should, to steer the topics as they form.
_SWEEPS_TO_STEER = 40
# The stopping rule averages the gain over this many sweeps.
_WINDOW = 8


class SweepEstimate(NamedTuple):
    """The expected counts after one sweep, and the parameters that follow from them."""

    word_counts: np.ndarray
    documents: Parts
    state: GlobalState
    terms: ObjectiveTerms


class CollapsedClimb:
    """The sweeps from one start, of which ``best`` is the best so far.

    A ``fresh`` start has topics that mean nothing yet, unlike those that a user gives.
    """

    def __init__(
        self,
        collapsed: CollapsedModel,
        corpus: DividedCorpus,
        start: Values,
        *,
        fresh: bool,
        max_iter: int,
        tol: float,
        accelerate: bool = True,
        checkpoint: Checkpoint = NOWHERE,
    ) -> None:
        self.collapsed, self._corpus = collapsed, corpus
        self._fresh, self._max_iter, self._tol, self._accelerate = fresh, max_iter, tol, accelerate
        self._stages = checkpoint.within(start, fresh, max_iter, tol, accelerate)
        self._forming = min(_SWEEPS_TO_FORM, max_iter // 2) * fresh
        self._steering = min(_SWEEPS_TO_STEER, max_iter // 2) * fresh * bool(collapsed.regression)
        self._words, self._state = collapsed.start(start)
        self._documents = collapsed.at_prior(corpus.parts, self._state)
        self._n_rises, self.trace = 0, ObjectiveTrace()
        self._refined_from: int | None = None

    @property
    def objectives(self) -> np.ndarray:
        return np.array(self.trace.objectives)

    @property
    def response_log_likelihood(self) -> float:
        """The log-probability of the responses, each with its document held out."""
        assert self._state.regression is not None
        return self._state.regression.log_likelihood

    @property
    def converged(self) -> bool:
        first = self._refined_from or max(self._forming, self._steering)
        started = len(self.trace) >= first + _WINDOW
        return self._tol > 0 and started and self.trace.has_levelled(_WINDOW, self._tol)

    def refine(self, tol: float, bar: Bar) -> Self:
        """Continue from convergence with sweeps that leave each token out, until they converge."""
        if not (self.collapsed.refines and self.converged and len(self.trace) < self._max_iter):
            return self
        self._refined_from, self._tol, self._n_rises = len(self.trace), tol, 0
        self._stages = self._stages.within("refined", tol)
        self.trace.forget_best()
        return self.run_to(self._max_iter, bar)

    def run_to(self, n_iter: int, bar: Bar) -> Self:
        stage = self._stages.within(n_iter)
        if len(self.trace) < n_iter and (saved := stage.get()):
            self._restore(*saved)
        while len(self.trace) < n_iter and not self.converged:
            self.sweep()
            now = self._words, self._state, self._documents, self._n_rises
            stage.put((now, self.best, self.trace.snapshot()))
            bar.update()
        return self

    def sweep(self) -> None:
        """Update every token, then the regression, the topics, and alpha and beta."""
        collapsed, done = self.collapsed, len(self.trace)
        is_refining = self._refined_from is not None
        leave_one_out = collapsed.leave_one_out or is_refining
        self._documents, counts, sums = collapsed.sweep(
            self._words,
            self._documents,
            self._corpus.parts,
            collapsed.inputs(
                self._state, self._momentum(), self._noise_share(), leave_one_out=leave_one_out
            ),
            settles=not (self._fresh or done),
        )
        if not np.isfinite(sums.fit):
            raise DataError("Some word is impossible in every topic. Check fixed= and init=.")
        state = collapsed.update_regression(self._state, sums)
        leave_one_out |= collapsed.is_thin
        terms = collapsed.terms(sums, state, self._words.log_topics, leave_one_out=leave_one_out)
        steps = float(sums.gain) + state.gain + (state.regression.gain if state.regression else 0)
        seeks_fixed_point = is_refining or state.regression or state.prevalence
        gain = self.trace.record(collapsed, terms, state, steps if seeks_fixed_point else None)
        self._n_rises = self._n_rises + 1 if gain >= 0 or done < self._steering else 0
        self._words = collapsed.update_words(counts, 1, self._words.counts, state, self._momentum())
        if done >= self._forming:
            state = collapsed.update_concentrations(state, sums, self._words)
        self._state = state
        if self.trace.last_is_best:
            self.best = SweepEstimate(self._words.counts, self._documents, state, terms)

    def _momentum(self) -> float:
        """Return how far to extrapolate, which grows with each rise and resets after a fall."""
        return min(_MOMENTUM, max(self._n_rises - 1, 0) / 3) * self._accelerate

    def _noise_share(self) -> float:
        """Return how much of the responses' variance counts as noise while they steer the topics.

        It starts where they weigh as much as the words, and rises to the whole.
        """
        bound = self.collapsed.bound
        if len(self.trace) >= self._steering or not bound.responses:
            return 1.0
        length = bound.corpus.n_tokens / len(bound.corpus)
        least = min(1, len(bound.responses.sd) ** 0.5 / length)
        return least ** (1 - len(self.trace) / self._steering)

    def _restore(self, now: tuple, best: tuple, trace: tuple) -> None:
        like = self._corpus.parts.like
        self._words, self._state = WordState(*now[0]), GlobalState.restored(*now[1])
        self._documents, self._n_rises = like(now[2]), now[3]
        self.best = SweepEstimate(
            best[0], like(best[1]), GlobalState.restored(*best[2]), ObjectiveTerms(*best[3])
        )
        self.trace = ObjectiveTrace.restored(*trace)

    def order(self) -> np.ndarray:
        """Return the topics' order: by size, unless a start that the user gave has set it."""
        if not self._fresh:
            return np.arange(self.collapsed.n_topics)
        return self.collapsed.bound.labels.by_size(self.best.word_counts.sum(0, dtype=float))

    def values(self) -> Values:
        """Return the best sweep's parameters, with the topics in `order`."""
        values = self.collapsed.values(self.best.word_counts, self.best.state)
        return self.collapsed.bound.labels.reorder(values, self.order())

    def document_counts(self) -> np.ndarray:
        """Return the best sweep's documents x topics counts, with the topics in `order`."""
        parts = zip(self.best.documents.collect(), self._corpus.rows, strict=True)
        counts = np.concatenate([state[0][0][: len(rows)] for state, rows in parts], dtype=float)
        return counts[:, self.order()]

    def proportions(self) -> np.ndarray:
        weights = self.document_counts() + self.collapsed.bound.concentrations(self.values())
        return weights / weights.sum(1, keepdims=True)

    def outcome(self) -> Outcome:
        options = {"max_iter": self._max_iter, "tol": self._tol}
        from_the_start = self.collapsed.leave_one_out or self.collapsed.is_thin
        options["leave_one_out"] = from_the_start or bool(self._refined_from)
        report = Report("em", self.converged, len(self.trace), self.objectives, options)
        return Outcome(self.values(), None, report)
