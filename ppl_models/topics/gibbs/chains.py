"""Run chains of NUTS within collapsed Gibbs until they have mixed, or have used their allowance."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ppl_models.core.parameters import Values
from ppl_models.execution import hardware
from ppl_models.execution.checkpoints import NOWHERE, Checkpoint
from ppl_models.execution.progress import Bar, progress_bar
from ppl_models.execution.runtime import on_device, scope
from ppl_models.execution.workers import Pacer, in_parallel
from ppl_models.inference import laplace, nuts
from ppl_models.inference.convergence import (
    ESS_PER_CHAIN,
    FEWEST_DRAWS,
    R_HAT_LIMIT,
    Mixing,
    mixing,
)
from ppl_models.inference.nuts.chain import STATS
from ppl_models.inference.nuts.kernel import Tuning
from ppl_models.inference.protocol import Outcome, Report
from ppl_models.topics.bound import BoundTopics
from ppl_models.topics.gibbs import collapsed
from ppl_models.topics.gibbs.collapsed import (
    BLOCK,
    SweepDraws,
    SweepSettings,
    SweepState,
    TokenBlocks,
    TokenCounts,
)
from ppl_models.topics.gibbs.conditional import Conditional, root_of_covariance
from ppl_models.topics.kernel.tiles import padded, rounded_up
from ppl_models.topics.simulation import dirichlet_rows

_WARMUP, _ACCEPT = 200, 0.9
# The shares of the warm-up after which the curvature is measured again.
_WINDOWS = (0.1, 0.5)
# No run is lengthened beyond this many updates of a token in each chain: about a minute's work.
_MOST_UPDATES = 1.5e9
# A transition of NUTS costs as much as this many tokens, and as `_PER_COUNT` more for each count.
_PER_TRANSITION, _PER_COUNT = 6000, 2
# The entries of the topics by which a run's length is judged.
_WATCHED = 300


def _tokens(problem: BoundTopics, rng: np.random.Generator) -> TokenBlocks:
    """List the tokens in a random order, so that the processor can overlap their updates."""
    counts, order = problem.corpus.counts, rng.permutation(problem.corpus.n_tokens)
    documents, words = np.repeat(counts.tocoo().coords, counts.data, 1)[:, order].astype(np.uint32)
    n_blocks = -(-len(order) // BLOCK)
    n_slots = rounded_up(n_blocks, 4) * BLOCK
    documents, words = (padded(own, n_slots).reshape(-1, BLOCK) for own in (documents, words))
    return TokenBlocks(documents, words, np.int64(n_blocks))


class _GibbsChain:
    """One chain, which starts with each token's topic drawn at ``point``."""

    def __init__(
        self,
        problem: BoundTopics,
        tokens: TokenBlocks,
        point: Values,
        settings: SweepSettings,
        rng: np.random.Generator,
        checkpoint: Checkpoint,
    ) -> None:
        proportions, topics = point["proportions"], point["topics"].T
        ends = (proportions[tokens.documents] * topics[tokens.words]).cumsum(-1)
        uniform = rng.random((*tokens.words.shape, 1))
        assignments = (ends < uniform * ends[..., -1:]).sum(-1, np.uint32)
        is_real = np.arange(assignments.size).reshape(-1, BLOCK) < problem.corpus.n_tokens
        n_documents = rounded_up(len(proportions), 16)
        counts = TokenCounts(np.zeros((n_documents, topics.shape[1])), np.zeros(topics.shape))
        for table, rows in zip(counts, (tokens.documents, tokens.words), strict=True):
            np.add.at(table, (rows, assignments), is_real)
        assignments[~is_real] = topics.shape[1]
        expected = proportions * problem.corpus.lengths[:, None]
        self._data, *position = Conditional.of(problem, n_documents).started_at(point, expected)
        self._state = SweepState(
            assignments, counts, np.concatenate(position), Tuning.from_guess(0.5), np.int64(0)
        )
        self._placed, self._topics = on_device((self._data, tokens)), problem.parameters["topics"]
        self._settings, self._rng = settings._replace(seed=rng.integers(2**31)), rng
        self._checkpoint, self._pacer = checkpoint, Pacer(collapsed.CHUNK)

    def warm_up(self, n: int, bar: Bar) -> None:
        """Tune the step size for ``n`` iterations, in windows that each measure the curvature."""
        ends = [0, *(int(share * n) for share in _WINDOWS), n]
        for first, last in itertools.pairwise(ends):
            state = self._state
            factor = root_of_covariance(
                collapsed.log_density, self._placed[0], state.counts, state.position
            )
            self._settings = self._settings._replace(factor=factor)
            self._state = state._replace(tuning=Tuning.from_guess(np.exp(state.tuning.average)))
            self._advance(self._settings._replace(tune=np.True_), last - first, bar)

    def sample(self, n: int, thinning: int, bar: Bar) -> Values:
        """Return ``n`` draws of the parameters, with their `STATS` under "stats"."""
        chunks = self._advance(self._settings._replace(thinning=np.int64(thinning)), n, bar)
        drawn = SweepDraws(*map(np.concatenate, zip(*chunks, strict=True)))
        values = self._data.drawn_values(drawn.position, drawn.beta)
        smoothing = self._data.weights.T * np.reshape(values.get("beta", 1), (-1, 1, 1))
        shapes = np.where(self._topics.varies, drawn.by_word + smoothing, 1e-30)
        topics = self._topics.nearest(dirichlet_rows(shapes, self._rng))
        return values | {"topics": topics, "stats": drawn.stats}

    def _advance(self, settings: SweepSettings, n: int, bar: Bar) -> list[list[np.ndarray]]:
        chunks, run = [], self._checkpoint.within(settings, self._state, n)

        def draws(size: int) -> tuple[SweepState, SweepDraws]:
            return collapsed.draws(None, *self._placed, settings, self._state, np.int64(size))

        def some() -> tuple[SweepState, list[np.ndarray]]:
            done, (state, rows) = self._pacer.run(draws, n)
            return state, [part[:done].copy() for part in rows]

        while n:
            # A checkpoint gives named tuples back as plain ones.
            (assignments, counts, position, tuning, count), chunk = run.within(n).recall(some)
            self._state = SweepState(
                assignments, TokenCounts(*counts), position, Tuning(*tuning), count
            )
            n -= len(chunk[0])
            chunks.append(chunk)
            bar.update(len(chunk[0]))
        return chunks


class _AlignedDraws(NamedTuple):
    """``[chain, draw, ...]`` aligned values and `STATS`, and where the draws' labels were."""

    values: Values
    stats: Float[np.ndarray, "chain draw stat"]
    orders: np.ndarray

    def followed_by(self, later: "_AlignedDraws") -> "_AlignedDraws":
        """Thin these draws evenly, to make room for the ``later`` ones."""
        n = self.stats.shape[1]
        kept = np.linspace(0, n, n - later.stats.shape[1], endpoint=False).astype(int)

        def joined(first: np.ndarray, second: np.ndarray) -> np.ndarray:
            return np.concatenate([first[:, kept], second], 1)

        stats, flag = joined(self.stats, later.stats), STATS.index("diverging")
        stats[:, : len(kept), flag] = np.maximum.reduceat(self.stats[..., flag], kept, 1)
        values = {name: joined(own, later.values[name]) for name, own in self.values.items()}
        return _AlignedDraws(values, stats, joined(self.orders, later.orders))

    def slowest_mixing(self) -> Mixing:
        """The `mixing` of the entries whose half-chains differ most, which is quick to find."""
        topics = self.values["topics"].reshape(*self.stats.shape[:2], -1)
        halves = [half for chain in topics for half in np.array_split(np.sqrt(chain), 2)]
        between = np.var([half.mean(0) for half in halves], 0)
        within = np.mean([half.var(0) for half in halves], 0)
        watched = np.argsort(-between / (within + 1e-300))[:_WATCHED]
        return mixing(self.values | {"topics": topics[..., watched]})


def _shortfall(mixed: Mixing, n_chains: int) -> float:
    """Roughly how many times as long the chains must be; under 1 if they have mixed."""
    return max((mixed.r_hat - 1) / (R_HAT_LIMIT - 1), ESS_PER_CHAIN * n_chains / max(mixed.ess, 1))


def nuts_within_gibbs(
    problem: BoundTopics,
    points: Sequence[Values],
    rng: np.random.Generator,
    progress: bool | None,
    *,
    chains: int = laplace.CHAINS,
    draws: int = laplace.DRAWS,
    warmup: int = _WARMUP,
    target_accept: float = _ACCEPT,
    max_tree_depth: int = 10,
    checkpoint: Checkpoint = NOWHERE,
) -> Outcome:
    """Sample with chains that start at the ``points`` in turn, and align the draws to the first.

    Chains that have not mixed run on, and are thinned back to ``draws``.
    """
    n_tokens, n_counts = problem.corpus.n_tokens, sum(problem.corpus.shape) * problem.model.n_topics
    transition_cost = _PER_TRANSITION + _PER_COUNT * n_counts
    # The tokens mix more slowly than the parameters, which are worth moving less if they cost more.
    sweeps = min(math.ceil(4 * (transition_cost / n_tokens) ** 0.5), 10)
    most_thinning = _MOST_UPDATES / (draws * (sweeps * n_tokens + transition_cost))
    settings = SweepSettings(
        np.int64(0),
        np.zeros((0, 0)),
        np.int64(sweeps),
        np.int64(1),
        np.False_,
        np.float64(target_accept),
        np.int64(max_tree_depth),
    )
    homes, tokens = sorted(i % len(points) for i in range(chains)), _tokens(problem, rng)

    def sample(n: int, thinning: int, pivot: Values) -> _AlignedDraws:
        def aligned(chain: _GibbsChain) -> tuple[Values, np.ndarray]:
            values = chain.sample(n, thinning, bar)
            orders = problem.labels.matchings(values["topics"], pivot["topics"])
            return problem.labels.permute(values, orders), orders

        values, orders = zip(*in_parallel(aligned, started), strict=True)
        stacked = {name: np.stack([own[name] for own in values]) for name in problem.parameters}
        stats = np.stack([own["stats"] for own in values])
        return _AlignedDraws(stacked, stats, np.stack(orders).astype(np.int16))

    # One token after another is no work for an accelerator.
    with (
        scope(hardware.cpu()),
        progress_bar(progress, "Warming up", chains * (warmup + draws)) as bar,
    ):
        started = [
            _GibbsChain(problem, tokens, points[home], settings, own_rng, checkpoint)
            for home, own_rng in zip(homes, rng.spawn(chains), strict=True)
        ]
        in_parallel(lambda chain: chain.warm_up(warmup, bar), started)
        bar.set_description("Sampling", refresh=False)
        found, thinning = sample(draws, 1, points[0]), 1
        while (shortfall := _shortfall(found.slowest_mixing(), chains)) >= 1:
            # Chains in separate modes would use up the allowance, and still not agree.
            is_hopeless = thinning * shortfall > 10 * most_thinning
            if draws < FEWEST_DRAWS or thinning + 1 > most_thinning or is_hopeless:
                break
            longer = min(math.ceil(thinning * np.clip(shortfall, 1.3, 2)), int(most_thinning))
            n = draws - draws * thinning // longer
            bar.total += chains * n
            later = sample(n, longer, {"topics": found.values["topics"][0].mean(0)})
            found, thinning = found.followed_by(later), longer

    stats = nuts.sample_stats(found.stats)
    has_mixed = shortfall < 1 and _shortfall(mixing(found.values), chains) < 1
    report = Report(
        "nuts",
        bool(has_mixed and not stats["diverging"].any()),
        warmup + thinning * draws,
        stats["lp"].mean(0),
        options={
            "chains": chains,
            "draws": draws,
            "warmup": warmup,
            "target_accept": target_accept,
            "max_tree_depth": max_tree_depth,
            "gibbs_sweeps": sweeps,
            "thinning": thinning,
        },
        chain_modes=tuple(homes),
        sample_stats=stats,
        relabelled=laplace.share_relabelled(found.orders),
        orders=found.orders,
    )
    return Outcome(laplace.mean_of(problem, found.values), found.values, report)
