"""Run the blocked Gibbs sampler from an estimate, for as long as two or three fits take."""

from dataclasses import replace

import numpy as np
import scipy.sparse

from ppl_models.core.parameters import Values
from ppl_models.execution.mapping import one_draw
from ppl_models.execution.progress import Bar, progress_bar
from ppl_models.execution.runtime import on_device, scope
from ppl_models.execution.workers import Pacer, in_parallel
from ppl_models.inference.laplace import CHAINS
from ppl_models.topics.bound import BoundTopics
from ppl_models.topics.gibbs import blocked
from ppl_models.topics.gibbs.blocked import GibbsSettings, GibbsState
from ppl_models.topics.gibbs.conditional import Conditional, root_of_covariance
from ppl_models.topics.kernel import queries
from ppl_models.topics.kernel.tiles import Tiler, Tiles, padded

# The most tokens that are swept, in all and of one document. Of more, a sample is.
_MOST_TOKENS, _LONGEST = 4_000_000, 100_000
# The most numbers in the draws of the topics, and the fewest draws per chain that are worth making.
_DRAWN_ENTRIES, _FEWEST_DRAWS = 2**24, 50
_MOST_DRAWS = 300
# Each run is reported as two chains, its halves, since every run needs its own warm-up.
_RUNS = CHAINS // 2
# Sweeps in which only the tokens move, before the parameters' curvature is measured.
_SETTLING = 8


def _affordable_draws(problem: BoundTopics) -> int:
    """Draws per chain. The costs, in ns, are those of a sweep of EM and of one of the sampler."""
    corpus, n_topics = problem.corpus, problem.model.n_topics
    em = 3e5 + 5 * corpus.nnz * n_topics
    gibbs = 1e5 + corpus.n_tokens * (10 + 2 * n_topics) + 150 * sum(corpus.shape) * n_topics
    budget = 2 * em * (60 + 60 * problem.default_starts)
    return int(np.clip(budget / gibbs / CHAINS, _FEWEST_DRAWS, _MOST_DRAWS))


def _within_limits(problem: BoundTopics, rng: np.random.Generator) -> tuple[BoundTopics, float]:
    """The problem with few enough tokens, and the share of its documents that it keeps."""
    lengths = problem.corpus.lengths
    if lengths.max() > _LONGEST:
        counts = problem.corpus.counts.copy()
        shares = np.repeat(_LONGEST / np.maximum(lengths, _LONGEST), np.diff(counts.indptr))
        counts.data = rng.binomial(counts.data, shares)
        problem = problem.with_documents(replace(problem.corpus, counts=counts), problem.table)
    count = int(np.ceil(len(lengths) * _MOST_TOKENS / max(problem.corpus.n_tokens, _MOST_TOKENS)))
    if count < len(lengths):
        problem = problem.subset(np.sort(rng.choice(len(lengths), count, replace=False)))
    return problem, count / len(lengths)


def _tokens(problem: BoundTopics) -> Tiles:
    """Tiles with a slot for each token."""
    corpus = problem.corpus
    words = np.repeat(corpus.counts.indices, corpus.counts.data)
    entries = np.ones(len(words), np.int8), words, np.append(0, corpus.lengths.cumsum())
    tiler = Tiler(scipy.sparse.csr_array(entries, corpus.shape), problem.model.n_topics, np.float32)
    return tiler.tiles(None, tiler.shape_for(tiler.split(1), least_blocks=4))


def _start(problem: BoundTopics, tokens: Tiles, values: Values) -> tuple[Conditional, GibbsState]:
    counts = next(problem.ask(queries.rough_counts, one_draw(values)))
    weights = padded(counts + problem.concentrations(values), len(tokens.lengths), 1.0)
    data, position, beta = Conditional.of(problem, len(weights)).started_at(values, counts)
    return data, GibbsState(
        np.zeros(tokens.words.shape, np.int16),
        np.zeros(weights.shape),
        (weights / weights.sum(1, keepdims=True)).astype(np.float32),
        values["topics"].T.astype(np.float32, order="C"),
        position,
        position,
        beta,
        np.log([0.6, 4 * values["topics"].size ** -0.5]),
        np.int64(0),
    )


class _Run:
    """One Markov chain."""

    def __init__(
        self, data: tuple[Conditional, Tiles], state: GibbsState, keeps_topics: bool, bar: Bar
    ) -> None:
        self._data, self._state, self._keeps_topics, self._bar = data, state, keeps_topics, bar
        self._pacer = Pacer(blocked.CHUNK)

    def _advance(self, settings: GibbsSettings, n: int, stride: int = 1) -> list[np.ndarray]:
        """Take ``n`` sweeps. Returns every ``stride``-th position, beta and matrix of topics."""

        def some(size: int) -> tuple[GibbsState, tuple[np.ndarray, ...]]:
            inputs = *self._data, settings, self._state, np.int64(size)
            return blocked.sweeps(self._keeps_topics, *inputs)

        chunks = []
        while n:
            done, (self._state, rows) = self._pacer.run(some, n)
            chunks.append([part[(n - 1) % stride : done : stride].copy() for part in rows])
            n -= done
            self._bar.update(done)
        return list(map(np.concatenate, zip(*chunks, strict=True)))

    def draws(self, seed: int, warmup: int, count: int, stride: int) -> list[np.ndarray]:
        still = np.zeros((len(self._state.position),) * 2)
        settings = GibbsSettings(np.int64(seed), still, np.int64(0))
        self._advance(settings, _SETTLING, _SETTLING)
        counts, position = self._state.counts, self._state.decoupled
        factor = root_of_covariance(Conditional.of_documents, self._data[0], counts, position)
        settings = GibbsSettings(settings.seed, factor, np.int64(warmup))
        self._advance(settings, warmup - _SETTLING, warmup)
        return self._advance(settings, count * stride, stride)


@scope()
def draws_about(
    whole: BoundTopics,
    values: Values,
    rng: np.random.Generator,
    progress: bool | None,
    draws: int | None = None,
) -> Values:
    """``[chain, draw, ...]`` posterior draws, with their topics matched to those of ``values``.

    A large vocabulary gets fewer draws, or none of the topics. A very large corpus is sampled, and
    the draws are scaled about ``values`` to the spread that all of it would give.
    """
    problem, share = _within_limits(whole, rng)
    tokens = _tokens(problem)
    data, start = _start(problem, tokens, values)
    wanted = draws or _affordable_draws(problem)
    room = _DRAWN_ENTRIES // (CHAINS * values["topics"].size)
    keeps_topics = room >= min(wanted, _FEWEST_DRAWS)
    count = min(wanted, room) if keeps_topics else wanted
    stride, warmup, placed = wanted // count, min(20 + wanted // 4, 150), on_device((data, tokens))

    with progress_bar(progress, "Intervals", _RUNS * warmup + CHAINS * count * stride) as bar:
        runs = in_parallel(
            lambda seed: _Run(placed, start, keeps_topics, bar).draws(
                seed, warmup, 2 * count, stride
            ),
            rng.integers(2**31, size=_RUNS).tolist(),
        )
    position, beta, topics = map(np.concatenate, zip(*runs, strict=True))
    drawn = data.drawn_values(position, beta)
    sample = {name: drawn[name] for name in problem.parameters if name != "topics"}
    if keeps_topics:
        orders = problem.labels.matchings(topics, values["topics"].astype(np.float32))
        sample["topics"] = problem.parameters["topics"].nearest(topics.astype(float))
        if (orders != np.arange(orders.shape[1])).any():
            sample = problem.labels.permute(sample, orders)
    if share < 1:
        sample = {
            name: problem.parameters[name].nearest(
                np.maximum(moved, 1e-20) if name == "topics" else moved
            )
            for name, own in sample.items()
            for moved in [values[name] + share**0.5 * (own - own.mean(0))]
        }
    return {name: own.reshape(CHAINS, count, *own.shape[1:]) for name, own in sample.items()}
