"""What EM and SVI share: the state of a collapsed fit, its objective, and its M-step."""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from scipy.special import digamma, xlogy

from ppl_models.core.errors import DataError
from ppl_models.core.parameters import Values
from ppl_models.core.runtime import on_device
from ppl_models.core.workers import check_stop, in_parallel, n_cores
from ppl_models.topics import sweeps
from ppl_models.topics.positive import Peak, Positive
from ppl_models.topics.regression import Regression, Regressor
from ppl_models.topics.sweeps import Local, Setting, Shard, Sums, WordPrior, Words
from ppl_models.topics.tiles import Tiler, padded

if TYPE_CHECKING:
    from ppl_models.topics.bound import BoundTopics

# Passes that bring documents from the prior's proportions to those that suit the topics.
SETTLING = 25
# Above this many nonzeros x topics, counts are held in float32; their sums stay in float64.
_SINGLE_PRECISION = 2_000_000
# What stands in for beta under a flat prior, so that no word is impossible.
_NO_SMOOTHING = 1e-9


class Globals(NamedTuple):
    """The parameters other than the topics. The two peaks hold the curvature of the last update."""

    alpha: Peak
    beta: Peak
    regression: Regression


class Score(NamedTuple):
    """The parts of the objective, from which it follows for any alpha and beta."""

    fit: float
    log_proportions: np.ndarray
    log_topics: float


class Collapsed:
    """A corpus and its priors, ready for collapsed updates."""

    def __init__(
        self, bound: "BoundTopics", exact_moment: bool = True, leave_one_out: bool | None = False
    ) -> None:
        corpus, parameters = bound.corpus, bound.parameters
        self.bound, self.exact_moment = bound, exact_moment
        self.n_topics = bound.model.n_topics
        self.work = corpus.counts.nnz * self.n_topics
        self.dtype = np.float32 if self.work > _SINGLE_PRECISION else np.float64
        self.tiler = Tiler(corpus.counts, self.n_topics, self.dtype)
        self.regressor = Regressor(bound) if bound.responses else None
        self._alpha = Positive(parameters["alpha"], 1)
        self._beta = Positive(parameters["beta"], 1) if "beta" in parameters else None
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

    def shard(self, rows: np.ndarray, shape: tuple[int, int]) -> Shard:
        y, observed, columns = np.zeros((len(rows), 0)), np.zeros((len(rows), 0)), []
        if regressor := self.regressor:
            y, observed = regressor.y[rows], regressor.observed[rows] * 1.0
            columns = list(regressor.mask_columns)
        parts = (padded(part, shape[1]) for part in (y, observed, observed[:, columns]))
        return on_device(Shard(self.tiler.tiles(rows, shape), *parts))

    def unread(self, shard: Shard, state: Globals) -> Local:
        """Documents at the prior's mean proportions."""
        share: Any = (state.alpha.value / state.alpha.value.sum()).astype(self.dtype)
        counts = np.outer(shard.tiles.lengths, share)
        return Local(counts, counts, np.zeros(shard.y.shape))

    def start(self, values: Values) -> tuple[Words, Globals]:
        topics = values["topics"].T.astype(self.dtype, order="C")
        beta = values.get("beta", np.asarray(1.0 if self._weights.size > 1 else _NO_SMOOTHING))
        logs = self.bound.parameters["topics"].varies.T * np.log(np.maximum(topics, 1e-30))
        regression = Regression(np.zeros((self.n_topics, 0)), np.zeros(0))
        state = Globals(
            Peak(values["alpha"], np.zeros(self.n_topics), 0.0),
            Peak(beta, np.zeros(()), 0.0),
            self.regressor.start(values) if self.regressor else regression,
        )
        unit = np.full(self.n_topics, self.n_topics / self.bound.corpus.n_tokens, self.dtype)
        return Words(topics / unit, topics, (logs * self._weights).sum(), 0.0, unit), state

    def setting(
        self, state: Globals, momentum: float, settling: int, most: Any = np.inf
    ) -> Setting:
        """``most`` caps the responses' variances, which makes their pull stronger."""
        coef, variance = state.regression.coef, np.minimum(state.regression.variance, most)
        numbers = np.float64(momentum), np.int64(settling), np.float64(state.beta.value)
        return Setting(state.alpha.value, coef, variance, *numbers)

    def sweep(
        self, words: Words, work: list[tuple[Local, Shard]], setting: Setting
    ) -> tuple[list[Local], list[np.ndarray], Sums]:
        """Update some shards at once: their new states, their word counts, and their total sums."""
        options = sweeps.Options(bool(setting.settling), self.exact_moment, self.leave_one_out)

        def update(item: tuple[Local, Shard]) -> tuple[Local, Any, Sums]:
            check_stop()
            return sweeps.document_step(options, words.topics, words.unit, *item, setting)

        states, parts, sums = zip(*in_parallel(update, work), strict=True)
        return list(states), list(parts), jax.tree.map(lambda *terms: sum(terms), *sums)

    def settled(self, words: Words, state: Globals, rows: np.ndarray, shape: Any) -> Any:
        """The word counts and sums of some documents, which keep no state between visits."""
        shards = [self.shard(part, shape) for part in self.halved(rows)]
        work = [(self.unread(shard, state), shard) for shard in shards]
        return self.sweep(words, work, self.setting(state, 0, SETTLING))[1:]

    def halved(self, rows: np.ndarray) -> list[np.ndarray]:
        """A batch as one shard per core, if it has the work for that."""
        work = self.work * len(rows) / len(self.bound.corpus)
        return np.array_split(rows, min(n_cores(), 4, len(rows)) if work > 1e5 else 1)

    def words(
        self, parts: list[Any], shares: Any, before: Any, state: Globals, momentum: float = 0
    ) -> Words:
        shares = np.full(len(parts), shares, float)
        beta = np.float64(state.beta.value)
        return sweeps.word_step(
            None, parts, shares, before, self._prior, beta, np.float64(momentum)
        )

    def regressed(self, state: Globals, sums: Sums) -> Globals:
        if not self.regressor:
            return state
        regression = self.regressor.update(state.regression, sums.cross, sums.second)
        return state._replace(regression=regression)

    def concentrated(self, state: Globals, sums: Sums, words: Words) -> Globals:
        """One of Minka's fixed-point steps for alpha and beta, as the mode of their logarithms."""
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

    def objective(self, score: Score, alpha: np.ndarray, beta: Any) -> float:
        """The fit, less each document's and topic's divergence from its prior's mean.

        A fit that leaves each token out cannot gain by overfitting, and needs no such penalty.
        """
        if self.leave_one_out:
            return float(score.fit)
        evenness = self._lengths[1].sum() * np.log(alpha / alpha.sum())
        documents = alpha @ (score.log_proportions - evenness)
        return float(score.fit + documents + beta * (score.log_topics - self._evenness))

    def _concentration(self, counts: np.ndarray, state: Globals) -> np.ndarray:
        return np.ascontiguousarray((counts + state.beta.value * self._weights).T, np.float64)

    def values(self, counts: np.ndarray, state: Globals) -> Values:
        topics = self.bound.parameters["topics"].normalise(self._concentration(counts, state))
        values = {"topics": topics, "alpha": np.array(state.alpha.value)}
        values |= {"beta": np.array(state.beta.value)} if self._beta else {}
        return values | (self.regressor.values(state.regression) if self.regressor else {})

    def sample(
        self,
        counts: np.ndarray | None,
        state: Globals,
        lead: tuple[int, ...],
        rng: np.random.Generator,
    ) -> Values:
        """Draws of each parameter given the expected counts; of the topics only with ``counts``."""
        draws = {"alpha": self._alpha.sample(state.alpha, lead, rng)}
        if counts is not None:
            shape = self._concentration(counts, state)
            weights = rng.standard_gamma(shape, lead + shape.shape)
            draws["topics"] = self.bound.parameters["topics"].nearest(weights)
        draws |= {"beta": self._beta.sample(state.beta, lead, rng)} if self._beta else {}
        return draws | (
            self.regressor.sample(state.regression, lead, rng) if self.regressor else {}
        )


class Ascent:
    """The objective along a climb in which alpha and beta move too.

    They are not chosen to raise it, so each gain is measured with both held at their values in that
    step. `history` is the highest sum of gains so far, shifted to end at the objective itself.
    """

    def __init__(self, collapsed: Collapsed) -> None:
        self._collapsed = collapsed
        self._last: Score | None = None
        self._levels: list[float] = []
        self._highest, self.objective, self.gain = -np.inf, -np.inf, 0.0

    def record(self, score: Score, state: Globals) -> bool:
        """Whether ``score`` is the best so far."""
        now, before = (
            self._collapsed.objective(part, state.alpha.value, state.beta.value)
            for part in (score, self._last or score)
        )
        self._last, self.gain = score, now - before
        self._levels.append(self._levels[-1] + self.gain if self._levels else now)
        best = self._levels[-1] >= self._highest
        if best:
            self._highest, self.objective = self._levels[-1], now
        return best

    def __len__(self) -> int:
        return len(self._levels)

    @property
    def history(self) -> np.ndarray:
        return np.maximum.accumulate(self._levels) + (self.objective - self._highest)

    def levelled(self, window: int, tol: float) -> bool:
        """Whether the last ``window`` steps gained under ``tol`` times its size, on average."""
        if len(self) <= window:
            return False
        gain = self._highest - max(self._levels[:-window])
        return gain < window * tol * max(1, abs(self.objective))
