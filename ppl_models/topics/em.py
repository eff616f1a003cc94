"""Collapsed variational EM: many starts on a small corpus, or one start on every core."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ppl_models.core.errors import DataError, require_count
from ppl_models.core.parameters import Values
from ppl_models.core.progress import progress_bar
from ppl_models.core.workers import in_parallel, n_cores
from ppl_models.inference.protocol import Outcome, Report
from ppl_models.topics.collapsed import SETTLING, Ascent, Collapsed, Globals, Score
from ppl_models.topics.sweeps import Local, Shard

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
# Nonzeros x topics: the most in one compiled call, and the least that is worth a core of its own.
_MOST_WORK, _LEAST_WORK = 4e8, 2e5


class Estimate(NamedTuple):
    """The expected counts after one sweep, and the parameters that follow from them."""

    word_counts: np.ndarray
    documents: list[Local]
    state: Globals
    score: Score


class Sharded:
    """The whole corpus on the device, cut so that each core has a share of one sweep."""

    def __init__(self, collapsed: Collapsed, n_starts: int) -> None:
        counts = collapsed.bound.corpus.counts
        # Each shard fills a words x topics array of its own, which must be worth its while.
        useful = min(collapsed.work // _LEAST_WORK, counts.nnz // (4 * counts.shape[1]))
        cores = int(np.clip(useful, 1, n_cores())) if n_starts == 1 else 1
        self.collapsed = collapsed
        self.rows = collapsed.tiler.split(cores * int(-(-collapsed.work // (cores * _MOST_WORK))))
        shape = collapsed.tiler.shape_for(self.rows)
        self.shards: list[Shard] = in_parallel(lambda rows: collapsed.shard(rows, shape), self.rows)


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
    ) -> None:
        self._sharded, self.collapsed = sharded, sharded.collapsed
        self._words, self._state = self.collapsed.start(values)
        self._documents = [self.collapsed.unread(shard, self._state) for shard in sharded.shards]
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
        work = list(zip(self._documents, self._sharded.shards, strict=True))
        self._documents, parts, sums = collapsed.sweep(self._words, work, setting)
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
        while len(self.ascent) < n_iter and not self.converged(tol):
            self.step()
            bar.update()

    def values(self) -> Values:
        return self.collapsed.values(self.best.word_counts, self.best.state)

    def document_counts(self) -> np.ndarray:
        shards = zip(self.best.documents, self._sharded.rows, strict=True)
        return np.concatenate([local.counts[: len(rows)] for local, rows in shards], dtype=float)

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
    climbs = going = [
        Climb(sharded, values, fresh=fresh, max_iter=max_iter, accelerate=accelerate)
        for values, fresh in starts
    ]
    del starts
    with progress_bar(progress, "Collapsed EM") as bar:
        if n_starts > finalists:
            in_parallel(lambda climb: climb.run_to(min(_HEAT, max_iter), tol, bar), climbs)
            going = [climb for _, climb in ranked(climbs)[:finalists]]
        in_parallel(lambda climb: climb.run_to(max_iter, tol, bar), going)
    return ranked(going), [climb.ascent.history for climb in climbs]


def check_controls(max_iter: int, tol: float | None) -> None:
    require_count("max_iter", max_iter)
    if not (tol is None or tol >= 0):
        raise DataError(f"tol must be zero or more, not {tol!r}.")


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
) -> Outcome:
    """Stop when a sweep gains under ``tol`` times the objective, on average over the last few."""
    check_controls(max_iter, tol)
    collapsed = Collapsed(problem, exact_second_moment, leave_one_out)
    tol = default_tol(collapsed) if tol is None else tol
    controls: dict[str, Any] = {"max_iter": max_iter, "tol": tol}
    ((_, best), *_), climbs = search(
        collapsed, rng, progress, n_starts=n_starts, init=init, accelerate=accelerate, **controls
    )
    options = controls | {"leave_one_out": collapsed.leave_one_out}
    return outcome(best, best.converged(tol), options, climbs=climbs)
