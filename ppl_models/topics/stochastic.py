"""Minibatch variational inference, which holds nothing per document between batches."""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from ppl_models.core.errors import require_count, require_known
from ppl_models.core.parameters import Values
from ppl_models.execution.progress import progress_bar
from ppl_models.inference import laplace
from ppl_models.inference.point import check_limits
from ppl_models.inference.protocol import Outcome, Report
from ppl_models.topics import em
from ppl_models.topics.collapsed import Ascent, Collapsed, Globals, Score
from ppl_models.topics.sweeps import Sums, Words

if TYPE_CHECKING:
    from ppl_models.topics.bound import BoundTopics

BATCH_SIZE = 512
# The nonzeros in the sample of documents on which EM finds the start.
_PILOT = 300_000
# The most numbers in the draws of the topics, and the fewest draws per chain that are worth making.
_DRAWN_ENTRIES, _FEWEST_DRAWS = 2**24, 50


def _mix(weight: float, a: Sums, other: float, b: Sums) -> Sums:
    return jax.tree.map(lambda x, y: weight * x + other * y, a, b)


class _Pass:
    """The counts and sums of one visit to every document, each under the topics of its moment."""

    def __init__(self, collapsed: Collapsed, order: np.ndarray, batch_size: int) -> None:
        self._collapsed = collapsed
        self.batches = [np.sort(b) for b in np.array_split(order, -(-len(order) // batch_size))]
        shards = [rows for batch in self.batches for rows in collapsed.halved(batch)]
        self._shape = collapsed.tiler.shape_for(shards)
        self.counts = np.zeros((collapsed.bound.corpus.shape[1], collapsed.n_topics))
        self.sums: Any = None

    def visit(self, batch: np.ndarray, words: Words, state: Globals) -> tuple[list[Any], Sums]:
        parts, sums = self._collapsed.settled(words, state, batch, self._shape)
        for part in parts:
            self.counts += part
        self.sums = sums if self.sums is None else _mix(1, self.sums, 1, sums)
        return parts, sums

    def estimate(self, state: Globals) -> tuple[Words, Globals]:
        """The M-step on the whole corpus's counts, which have no sampling noise."""
        collapsed = self._collapsed
        counts = self.counts.astype(collapsed.dtype)
        words = collapsed.words([counts], 1, counts, state)
        return words, collapsed.concentrated(
            collapsed.regressed(state, self.sums), self.sums, words
        )


def _draws(
    collapsed: Collapsed, counts: np.ndarray, state: Globals, most: int, rng: np.random.Generator
) -> Values:
    """With a large vocabulary there are fewer draws, or none of the topics."""
    room = _DRAWN_ENTRIES // (laplace.CHAINS * counts.size)
    if room < min(most, _FEWEST_DRAWS):
        return collapsed.sample(None, state, (laplace.CHAINS, most), rng)
    return collapsed.sample(counts, state, (laplace.CHAINS, min(most, room)), rng)


def conditional_draws(problem: "BoundTopics", values: Values, rng: np.random.Generator) -> Values:
    """Draws around a point estimate, given the expected counts that it implies."""
    collapsed = Collapsed(problem)
    words, state = collapsed.start(values)
    whole = _Pass(collapsed, np.arange(len(problem.corpus)), 4 * BATCH_SIZE)
    for batch in whole.batches:
        whole.visit(batch, words, state)
    words, state = whole.estimate(state)
    return _draws(collapsed, words.counts, state, laplace.DRAWS, rng)


def _pilot(
    problem: "BoundTopics", rng: np.random.Generator, progress: Any, n_starts: Any, init: Any
) -> Values:
    """EM's estimate from a sample of bounded size."""
    if init is not None and problem.names_topics(init) and n_starts in (None, 1):
        return problem.read_values(init, rng)
    n_documents, nonzeros = len(problem.corpus), problem.corpus.counts.nnz
    if nonzeros > _PILOT:
        rows = rng.choice(n_documents, -(-n_documents * _PILOT // nonzeros), replace=False)
        problem = problem.subset(np.sort(rows))
    return em.fit_em(
        problem, rng, progress, n_starts=n_starts, init=init, leave_one_out=False
    ).values


def fit_svi(
    problem: "BoundTopics",
    rng: np.random.Generator,
    progress: bool | None,
    *,
    guide: str | None = None,
    batch_size: int | None = None,
    draws: int = laplace.DRAWS,
    max_iter: int = 300,
    tol: float = 1e-4,
    n_starts: int | None = None,
    init: Any = None,
) -> Outcome:
    """Natural-gradient steps, until a pass gains under ``tol`` times the objective."""
    laplace.require_proper(problem, "SVI")  # type: ignore[arg-type]
    require_known("guide", str(guide or "mean_field").replace("-", "_"), ["mean_field"])
    batch_size = BATCH_SIZE if batch_size is None else batch_size
    require_count("batch_size", batch_size)
    require_count("draws", draws, 25)
    check_limits(max_iter, tol)
    start = _pilot(problem, rng, progress, n_starts, init)
    collapsed, n_documents = Collapsed(problem), len(problem.corpus)
    words, state = collapsed.start(start)
    ascent, running, n_steps, converged = Ascent(collapsed), None, 0, False
    with progress_bar(progress, "SVI") as bar:
        while len(ascent) < max_iter and not converged:
            whole, log_topics = _Pass(collapsed, rng.permutation(n_documents), batch_size), 0.0
            for batch in whole.batches:
                parts, sums = whole.visit(batch, words, state)
                share, n_steps = len(batch) / n_documents, n_steps + 1
                log_topics += share * words.log_topics
                # The topics remember more and more batches, but never more than one pass.
                rate = max(share, (n_steps + 8 * BATCH_SIZE / batch_size) ** -0.8)
                shares = [1 - rate, *[rate / share] * len(parts)]
                words = collapsed.words([words.counts, *parts], shares, words.counts, state)
                if running is not None:
                    running = _mix(1 - rate, running, rate / share, sums)
                    state = collapsed.concentrated(
                        collapsed.regressed(state, running), running, words
                    )
                bar.update()
            words, state = whole.estimate(state)
            running = whole.sums
            score = Score(
                running.fit + state.regression.objective, running.log_proportions, log_topics
            )
            if ascent.record(score, state):
                best = words.counts, state
            converged = tol > 0 and ascent.levelled(2, tol)

    values, sample = collapsed.values(*best), _draws(collapsed, *best, draws, rng)
    if init is None:
        order = problem.labels.by_size(best[0].sum(0))
        values = problem.labels.reorder(values, order)
        sample = {
            name: np.take(value, order, 2) if name in problem.labels.axes else value
            for name, value in sample.items()
        }
    options = {"guide": "mean_field", "batch_size": batch_size, "max_iter": max_iter, "tol": tol}
    return Outcome(values, sample, Report("svi", converged, len(ascent), ascent.history, options))
