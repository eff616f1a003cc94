"""Minibatch variational inference, which holds nothing per document between batches."""

from typing import Any

import jax
import numpy as np

from ppl_models.core.errors import require_count, require_known
from ppl_models.core.parameters import Values
from ppl_models.execution.progress import progress_bar
from ppl_models.inference import laplace
from ppl_models.inference.point import check_limits
from ppl_models.inference.protocol import Outcome, Report
from ppl_models.topics import gibbs
from ppl_models.topics.bound import BoundTopics
from ppl_models.topics.collapsed import em
from ppl_models.topics.collapsed.documents import DocumentSums
from ppl_models.topics.collapsed.trace import ObjectiveTrace
from ppl_models.topics.collapsed.updates import CollapsedModel, GlobalState
from ppl_models.topics.collapsed.words import WordState

BATCH_SIZE = 512
# The nonzeros in the sample of documents on which EM finds the start.
_PILOT = 300_000


def _weighted_sum(a: float, first: DocumentSums, b: float, second: DocumentSums) -> DocumentSums:
    return jax.tree.map(lambda x, y: a * x + b * y, first, second)


class _Epoch:
    """The counts and sums of one visit to every document, each under the topics of that time."""

    def __init__(self, collapsed: CollapsedModel, order: np.ndarray, batch_size: int) -> None:
        self._collapsed = collapsed
        self.batches = [np.sort(b) for b in np.array_split(order, -(-len(order) // batch_size))]
        parts = [rows for batch in self.batches for rows in collapsed.by_core(batch)]
        self._shape = collapsed.tiler.shape_for(parts)
        self.counts = np.zeros((collapsed.bound.corpus.shape[1], collapsed.n_topics))
        self.sums: DocumentSums | None = None

    def visit(
        self, batch: np.ndarray, words: WordState, state: GlobalState
    ) -> tuple[list[np.ndarray], DocumentSums]:
        parts, sums = self._collapsed.settled(words, state, batch, self._shape)
        for part in parts:
            self.counts += part
        self.sums = sums if self.sums is None else _weighted_sum(1, self.sums, 1, sums)
        return parts, sums

    def estimate(self, state: GlobalState) -> tuple[WordState, GlobalState]:
        """The M-step on the whole corpus's counts, which have no sampling noise."""
        collapsed = self._collapsed
        assert self.sums is not None
        counts = self.counts.astype(collapsed.dtype)
        words = collapsed.update_words([counts], 1, counts, state)
        return words, collapsed.update_concentrations(
            collapsed.update_regression(state, self.sums), self.sums, words
        )


def _start_from_sample(
    problem: BoundTopics,
    rng: np.random.Generator,
    progress: bool | None,
    n_starts: int | None,
    init: Any,
) -> Values:
    """Return EM's estimate from a sample of bounded size, or the topics that the user gave."""
    if problem.gives_topics(init) and n_starts in (None, 1):
        return problem.read_values(init, rng)
    n_documents, nonzeros = len(problem.corpus), problem.corpus.counts.nnz
    if nonzeros > _PILOT:
        rows = rng.choice(n_documents, -(-n_documents * _PILOT // nonzeros), replace=False)
        problem = problem.subset(np.sort(rows))
    return em.fit_em(problem, rng, progress, n_starts=n_starts, init=init).values


def fit_svi(
    problem: BoundTopics,
    rng: np.random.Generator,
    progress: bool | None,
    *,
    guide: str | None = None,
    batch_size: int | None = None,
    draws: int | None = None,
    max_iter: int = 300,
    tol: float = 1e-4,
    n_starts: int | None = None,
    init: Any = None,
) -> Outcome:
    """Natural-gradient steps, until a pass gains under ``tol`` times the objective.

    The guide takes the tokens' topics as given, so the draws come from Gibbs sweeps instead.
    """
    laplace.require_proper(problem, "SVI")
    require_known("guide", str(guide or "mean_field").replace("-", "_"), ["mean_field"])
    batch_size = BATCH_SIZE if batch_size is None else batch_size
    require_count("batch_size", batch_size)
    require_count("draws", 25 if draws is None else draws, 25)
    check_limits(max_iter, tol)
    start = _start_from_sample(problem, rng, progress, n_starts, init)
    collapsed, n_documents = CollapsedModel(problem, leave_one_out=None), len(problem.corpus)
    words, state = collapsed.start(start)
    trace, running, n_steps, converged = ObjectiveTrace(), None, 0, False
    with progress_bar(progress, "SVI") as bar:
        while len(trace) < max_iter and not converged:
            epoch, log_topics = _Epoch(collapsed, rng.permutation(n_documents), batch_size), 0.0
            for batch in epoch.batches:
                parts, sums = epoch.visit(batch, words, state)
                share, n_steps = len(batch) / n_documents, n_steps + 1
                log_topics += share * words.log_topics
                # The topics remember more and more batches, but never more than one pass.
                rate = max(share, (n_steps + 8 * BATCH_SIZE / batch_size) ** -0.8)
                shares = [1 - rate, *[rate / share] * len(parts)]
                words = collapsed.update_words([words.counts, *parts], shares, words.counts, state)
                if running is not None:
                    running = _weighted_sum(1 - rate, running, rate / share, sums)
                    state = collapsed.update_concentrations(
                        collapsed.update_regression(state, running), running, words
                    )
                bar.update()
            words, state = epoch.estimate(state)
            running = epoch.sums
            assert running is not None
            terms = collapsed.terms(running, state, log_topics, leave_one_out=collapsed.refines)
            trace.record(collapsed, terms, state)
            if trace.last_is_best:
                best = words.counts, state
            converged = tol > 0 and trace.has_levelled(2, tol)

    values = collapsed.values(*best)
    if init is None:
        values = problem.labels.reorder(values, problem.labels.by_size(best[0].sum(0)))
    sample = gibbs.draws_about(problem, values, rng, progress, draws)
    options = {"guide": "mean_field", "batch_size": batch_size, "max_iter": max_iter, "tol": tol}
    return Outcome(
        values, sample, Report("svi", converged, len(trace), np.array(trace.objectives), options)
    )
