"""Collapsed variational EM: many starts on a small corpus, or one start on every core."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ppl_models.core.errors import DataError, require_count
from ppl_models.core.parameters import Values
from ppl_models.execution.checkpoints import NOWHERE, Checkpoint
from ppl_models.execution.mapping import one_draw
from ppl_models.execution.parts import Parts
from ppl_models.execution.progress import progress_bar
from ppl_models.execution.workers import in_parallel, n_cores
from ppl_models.inference.point import check_limits
from ppl_models.inference.protocol import Outcome, Report
from ppl_models.results.partitioned import Partitioned
from ppl_models.topics.collapsed import SETTLING, Ascent, Collapsed, Globals, Score
from ppl_models.topics.shards import Sharded
from ppl_models.topics.sweeps import Words

if TYPE_CHECKING:
    from ppl_models.topics.bound import BoundTopics

MAX_ITER = 3000
# Topics this far apart, by Hellinger's distance, belong to different modes.
DISTINCT = 0.2

_MOMENTUM = 0.9
# Sweeps before alpha and beta move, since topics that have not yet parted would inflate them.
_FORMING = 10
# Sweeps during which the responses pull harder than they should, to steer the topics as they form.
_STEERING = 40
# Their variance starts at this share of the whole, over the length of a document.
_STEERED = 1
_WINDOW = 8
_HEAT = 70


class Estimate(NamedTuple):
    """The expected counts after one sweep, and the parameters that follow from them."""

    word_counts: np.ndarray
    documents: Parts
    state: Globals
    score: Score


class Climb:
    """One start. A ``fresh`` one has topics that mean nothing yet."""

    def __init__(
        self,
        sharded: Sharded,
        values: Values,
        *,
        fresh: bool,
        max_iter: int,
        accelerate: bool = True,
        checkpoint: Checkpoint = NOWHERE,
    ) -> None:
        self._stages = checkpoint.within(values, fresh, max_iter, accelerate)
        self._sharded, self.collapsed = sharded, sharded.collapsed
        self._words, self._state = self.collapsed.start(values)
        self._documents = self.collapsed.unread(sharded.parts, self._state)
        self._fresh, self._accelerate, self._streak = fresh, accelerate, 0
        self._forming = min(_FORMING, max_iter // 2) * fresh
        self._steering = min(_STEERING, max_iter // 2) * fresh * bool(self.collapsed.regressor)
        self.ascent = Ascent(self.collapsed)
        self.response_history: list[float] = []

    def _variance_cap(self) -> Any:
        """Rises to the responses' whole variance, from where they weigh as much as the words."""
        bound, regressor = self.collapsed.bound, self.collapsed.regressor
        if len(self.ascent) >= self._steering or not (regressor and bound.responses):
            return np.inf
        length = bound.corpus.n_tokens / len(bound.corpus)
        least = min(1, _STEERED * len(regressor.unit) ** 0.5 / length)
        share = least ** (1 - len(self.ascent) / self._steering)
        return share * (bound.responses.sd / regressor.unit) ** 2

    def _momentum(self) -> float:
        return min(_MOMENTUM, max(self._streak - 1, 0) / 3) * self._accelerate

    def step(self) -> None:
        collapsed, done = self.collapsed, len(self.ascent)
        settling = 0 if self._fresh or done else SETTLING
        setting = collapsed.setting(self._state, self._momentum(), settling, self._variance_cap())
        shards = self._sharded.parts
        self._documents, parts, sums = collapsed.sweep(
            self._words, self._documents, shards, setting
        )
        if not np.isfinite(sums.fit):
            raise DataError("Some word is impossible in every topic. Check fixed= and init=.")
        state = collapsed.regressed(self._state, sums)
        score = Score(
            sums.fit + state.regression.objective, sums.log_proportions, self._words.log_topics
        )
        best = self.ascent.record(score, state)
        self._streak = self._streak + 1 if self.ascent.gain >= 0 or done < self._steering else 0
        self._words = collapsed.words(parts, 1, self._words.counts, state, self._momentum())
        if done >= self._forming:
            state = collapsed.concentrated(state, sums, self._words)
        self._state = state
        if best:
            self.best = Estimate(self._words.counts, self._documents, state, score)
        self.response_history.append(self.best.state.regression.log_likelihood)

    def converged(self, tol: float) -> bool:
        started = len(self.ascent) >= max(self._forming, self._steering) + _WINDOW
        return tol > 0 and started and self.ascent.levelled(_WINDOW, tol)

    def run_to(self, n_iter: int, tol: float, bar: Any) -> None:
        stage = self._stages.within(n_iter, tol)
        if len(self.ascent) < n_iter and (saved := stage.get()):
            self._restore(*saved)
        while len(self.ascent) < n_iter and not self.converged(tol):
            self.step()
            now = self._words, self._state, self._documents, self._streak
            stage.put((now, self.best, self.ascent.snapshot(), list(self.response_history)))
            bar.update()

    def _restore(self, now: Any, best: Any, ascent: Any, response_history: list[float]) -> None:
        like, self.response_history = self._sharded.parts.like, response_history
        self._words, self._state = Words(*now[0]), Globals.restored(*now[1])
        self._documents, self._streak = like(now[2]), now[3]
        self.best = Estimate(best[0], like(best[1]), Globals.restored(*best[2]), Score(*best[3]))
        self.ascent.restore(*ascent)

    def values(self) -> Values:
        return self.collapsed.values(self.best.word_counts, self.best.state)

    def document_counts(self) -> np.ndarray:
        shards = zip(self.best.documents.collect(), self._sharded.rows, strict=True)
        return np.concatenate([counts[: len(rows)] for (counts, *_), rows in shards], dtype=float)

    def order(self) -> np.ndarray:
        """Topics by size, unless a start that the user gave has put them in order."""
        if not self._fresh:
            return np.arange(self.collapsed.n_topics)
        return self.collapsed.bound.labels.by_size(self.best.word_counts.sum(0, dtype=float))


def ranked(climbs: list[Climb]) -> list[tuple[float, Climb]]:
    """Best first, by the objective at their mean alpha and beta: small ones flatter a start."""
    states = [climb.best.state for climb in climbs]
    alpha = np.mean([np.sort(state.alpha.value) for state in states], 0)
    beta = np.mean([state.beta.value for state in states])
    scores = [
        climb.collapsed.objective(
            climb.best.score, alpha[state.alpha.value.argsort().argsort()], beta
        )
        for climb, state in zip(climbs, states, strict=True)
    ]
    return sorted(zip(scores, climbs, strict=True), key=lambda pair: -pair[0])


def default_tol(collapsed: Collapsed) -> float:
    """Tight where sweeps are cheap; on a large corpus, where held-out fit has stopped improving."""
    return max(1e-9, 2e-5 * min(1, collapsed.work / 5e5) ** 2)


def search(
    collapsed: Collapsed,
    rng: np.random.Generator,
    progress: bool | None,
    *,
    n_starts: int | None,
    init: Any,
    max_iter: int = MAX_ITER,
    tol: float | None = None,
    accelerate: bool = True,
    finalists: int = 2,
    checkpoint: Checkpoint = NOWHERE,
) -> tuple[list[tuple[float, Climb]], list[np.ndarray]]:
    """The `ranked` climbs that were carried to the end, and the history of every start."""
    bound, tol = collapsed.bound, default_tol(collapsed) if tol is None else tol
    if n_starts is None:
        cost = collapsed.work + collapsed.n_topics * bound.corpus.shape[1]
        n_starts = 1 if init is not None else max(1, 2 * int(min(4, 2.5e6 // cost)))
    require_count("n_starts", n_starts)
    sharded = Sharded(collapsed, n_starts)
    starts = [] if init is None else [(bound.read_values(init, rng), not bound.names_topics(init))]
    starts += [(values, True) for values in bound.starts(rng, n_starts - len(starts))]
    checkpoint = checkpoint.within(
        collapsed.exact_moment, collapsed.leave_one_out, n_starts, n_cores()
    )
    options: dict[str, Any] = {
        "max_iter": max_iter,
        "accelerate": accelerate,
        "checkpoint": checkpoint,
    }

    def race() -> tuple[list[tuple[float, Climb]], list[np.ndarray]]:
        climbs = going = [
            Climb(sharded, values, fresh=fresh, **options) for values, fresh in starts
        ]
        if len(climbs) > finalists:
            in_parallel(lambda climb: climb.run_to(min(_HEAT, max_iter), tol, bar), climbs)
            going = [climb for _, climb in ranked(climbs)[:finalists]]
        in_parallel(lambda climb: climb.run_to(max_iter, tol, bar), going)
        return ranked(going), [climb.ascent.history for climb in climbs]

    with progress_bar(progress, "Collapsed EM") as bar:
        return sharded.parts.retrying(race)


def outcome(climb: Climb, converged: bool, options: dict[str, Any], **more: Any) -> Outcome:
    history = climb.ascent.history
    values = climb.collapsed.bound.labels.reorder(climb.values(), climb.order())
    return Outcome(values, None, Report("em", converged, len(history), history, options, **more))


def fit_em(
    problem: "BoundTopics",
    rng: np.random.Generator,
    progress: bool | None,
    *,
    n_starts: int | None = None,
    max_iter: int = MAX_ITER,
    tol: float | None = None,
    init: Any = None,
    accelerate: bool = True,
    exact_second_moment: bool = True,
    leave_one_out: bool | None = None,
    checkpoint: Checkpoint = NOWHERE,
) -> Outcome:
    """Stop when a sweep gains under ``tol`` times the objective, on average over the last few."""
    check_limits(max_iter, tol)
    collapsed = Collapsed(problem, exact_second_moment, leave_one_out)
    tol = default_tol(collapsed) if tol is None else tol
    controls: dict[str, Any] = {"max_iter": max_iter, "tol": tol}
    ((_, best), *_), climbs = search(
        collapsed,
        rng,
        progress,
        n_starts=n_starts,
        init=init,
        accelerate=accelerate,
        checkpoint=checkpoint,
        **controls,
    )
    options = controls | {"leave_one_out": collapsed.leave_one_out}
    result = outcome(best, best.converged(tol), options, climbs=climbs)
    if isinstance(problem, Partitioned):
        # A saved fit could no longer compute it.
        scores = problem.log_likelihoods(one_draw(result.values))
        return result._replace(report=replace(result.report, log_likelihoods=scores))
    return result
