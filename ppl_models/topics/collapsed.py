"""What EM and SVI share: the state of a collapsed fit, its objective, and its M-step."""

from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy.special import digamma, xlogy

from ppl_models.core.errors import DataError
from ppl_models.core.parameters import Values
from ppl_models.execution.parts import Parts, added
from ppl_models.execution.runtime import on_device
from ppl_models.execution.workers import check_stop, in_parallel, n_cores
from ppl_models.topics import sweeps
from ppl_models.topics.positive import Peak, Positive
from ppl_models.topics.regression import Regression, Regressor
from ppl_models.topics.shards import Cutter
from ppl_models.topics.simulation import dirichlet_weights
from ppl_models.topics.sweeps import Local, Setting, Shard, Sums, WordPrior, Words
from ppl_models.topics.tiles import Tiler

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

    @classmethod
    def restored(cls, alpha: Any, beta: Any, regression: Any) -> "Globals":
        """From the plain tuples that a checkpoint gives back."""
        regression = Regression(*regression)
        sigma = regression.sigma and Peak(*regression.sigma)
        return cls(Peak(*alpha), Peak(*beta), regression._replace(sigma=sigma))


class Score(NamedTuple):
    """The parts of the objective, from which it follows for any alpha and beta."""

    fit: float
    log_proportions: np.ndarray
    log_topics: float


def _unread(shard: Shard, share: np.ndarray) -> Local:
    counts = np.outer(shard.tiles.lengths, share)
    return Local(counts, counts, np.zeros(shard.y.shape))


def _update(
    shard: Shard, local: Local, options: sweeps.Options, topics: Any, unit: Any, setting: Setting
) -> tuple[tuple[np.ndarray, Sums], Local]:
    check_stop()
    local, by_word, sums = sweeps.document_step(
        options, topics, unit, Local(*local), shard, setting
    )
    return (by_word, sums), local


class Collapsed:
    """A corpus and its priors, ready for collapsed updates."""

    def __init__(
        self, bound: "BoundTopics", exact_moment: bool = True, leave_one_out: bool | None = False
    ) -> None:
        corpus, parameters = bound.corpus, bound.parameters
        self.bound, self.exact_moment = bound, exact_moment
        self.n_topics = bound.model.n_topics
        self.work = corpus.nnz * self.n_topics
        self.dtype = np.float32 if self.work > _SINGLE_PRECISION else np.float64
        self.regressor = regressor = Regressor(bound) if bound.responses else None
        units = (regressor.origin, regressor.unit, regressor.mask_columns) if regressor else ()
        self.cutter = Cutter(self.n_topics, corpus.shape[1], self.dtype, *units)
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

    @cached_property
    def tiler(self) -> Tiler:
        return Tiler(self.bound.corpus.counts, self.n_topics, self.dtype)

    def unread(self, shards: Parts, state: Globals) -> Parts:
        """Documents at the prior's mean proportions."""
        return shards.derive(
            _unread, (state.alpha.value / state.alpha.value.sum()).astype(self.dtype)
        )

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
        self, words: Words, documents: Parts, shards: Parts, setting: Setting
    ) -> tuple[Parts, list[np.ndarray], Sums]:
        """Update some shards at once: their new states, their word counts, and their total sums."""
        options = sweeps.Options(bool(setting.settling), self.exact_moment, self.leave_one_out)
        topics = shards.share(words.topics)
        terms, documents = shards.step(_update, documents, options, topics, words.unit, setting)
        return documents, [by_word for by_word, _ in terms], added(sums for _, sums in terms)

    def settled(self, words: Words, state: Globals, rows: np.ndarray, shape: Any) -> Any:
        """The word counts and sums of some documents, which keep no state between visits."""
        whole = self.tiler, self.bound.y, self.bound.observed
        shards = Parts(self.cutter.shard(*whole, part, shape) for part in self.halved(rows))
        setting = self.setting(state, 0, SETTLING)
        return self.sweep(words, self.unread(shards, state), shards, setting)[1:]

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

    def _topic_draws(
        self, shape: np.ndarray, lead: tuple[int, ...], rng: np.random.Generator
    ) -> np.ndarray:
        """A few draws at a time on every core, since there may be millions of numbers."""
        draws, topics = np.empty(lead + shape.shape), self.bound.parameters["topics"]
        flat = draws.reshape(-1, *shape.shape)
        runs = np.array_split(flat, min(len(flat), flat.size // 2**16 + 1))

        def fill(job: tuple[np.ndarray, np.random.Generator]) -> None:
            job[0][:] = topics.nearest(dirichlet_weights(shape, topics.varies, len(job[0]), job[1]))

        in_parallel(fill, zip(runs, rng.spawn(len(runs)), strict=True))
        return draws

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
            draws["topics"] = self._topic_draws(self._concentration(counts, state), lead, rng)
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

    def snapshot(self) -> tuple[Any, ...]:
        return self._last, list(self._levels), self._highest, self.objective, self.gain

    def restore(self, last: Any, *rest: Any) -> None:
        self._last = Score(*last)
        self._levels, self._highest, self.objective, self.gain = rest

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
