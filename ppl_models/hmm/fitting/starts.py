"""Starting values: different ways of sharing a sample of the rows among the states."""

import functools
import itertools
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd
from jax import Array
from jaxtyping import Bool, Float, Int

from ppl_models.core.kmeans import k_means
from ppl_models.core.outliers import bulk_of, cluster_apart, drawn_in
from ppl_models.core.parameters import Parameter, Values
from ppl_models.execution.mapping import one_draw, over_draws
from ppl_models.hmm import factors
from ppl_models.hmm.data.bound import BoundSequences
from ppl_models.hmm.data.prepared import PreparedSequences
from ppl_models.hmm.results import queries
from ppl_models.inference.misfits import Rows
from ppl_models.observations.arguments import Profile
from ppl_models.observations.channel import Channel, ChannelRows

SAMPLE = 1500
_WINDOW = 8
# Which start, for a chain without zeros, cuts the sequences into equal slices of time.
_SLICED = 9
# States follow time if they explain this share of the variance of a row's place in its sequence.
_TIME_SHARE = 0.15
# Outliers matter to a start once they multiply a column's sd by this.
_INFLATED = 1.5

type Owners = Int[np.ndarray, " row"]


class StateStarts:
    """Holds a sample of rows, each with the average of the rows around it."""

    def __init__(self, bound: BoundSequences, rng: np.random.Generator) -> None:
        self._bound, self._rng, self._n_states = bound, rng, bound.model.n_states
        lengths, size = bound.rows.lengths, max(SAMPLE, 30 * self._n_states)
        n_rows, self._firsts = bound.rows.n_rows, bound.rows.firsts
        self._chosen = (
            np.arange(n_rows) if n_rows <= size else rng.choice(n_rows, size, replace=False)
        )
        self._sequence = np.searchsorted(self._firsts, self._chosen, "right") - 1
        self._first, self._length = self._firsts[self._sequence], lengths[self._sequence]
        self._profiles, self._outlying = self._without_outliers()
        self._own = self._features(self._chosen)
        self._progress = (self._chosen - self._first + 0.5) / self._length
        self._timeline = _timeline(bound)

    @property
    def parameters(self) -> dict[str, Parameter]:
        return self._bound.parameters

    def _without_outliers(self) -> tuple[list[Profile], Bool[np.ndarray, " row"]]:
        """Profiles whose centre and spread no outlier has moved, and the rows that hold one."""
        bound, rows = self._bound, self._chosen
        profiles, outlying = list(bound.encoding.profiles), np.zeros(len(rows), bool)
        for i, (channel, table) in enumerate(zip(bound.channels, bound.rows.tables, strict=True)):
            if channel.family.is_symbolic or channel.family.is_circular:
                continue
            given = table.take(rows).given if table else {}
            bulk = bulk_of(channel.family.points(bound.rows.y[channel.span, rows].T, given))
            inflated = (bulk.sd > 0) & (profiles[i].spread > _INFLATED * bulk.sd)
            profiles[i] = replace(
                profiles[i],
                center=np.where(inflated, bulk.center, profiles[i].center),
                spread=np.where(inflated, bulk.sd, profiles[i].spread),
            )
            outlying |= bulk.outlying
        return profiles, outlying

    def _channels(
        self, rows: np.ndarray
    ) -> list[tuple[Channel, Profile, np.ndarray, ChannelRows | None]]:
        bound = self._bound
        parts = zip(bound.channels, self._profiles, bound.rows.tables, strict=True)
        return [
            (c, profile, bound.rows.y[c.span, rows].T, table and table.take(rows))
            for c, profile, table in parts
        ]

    def _features(self, rows: np.ndarray) -> Float[np.ndarray, "*row feature"]:
        parts = []
        for channel, profile, y, table in self._channels(rows.ravel()):
            own = drawn_in(channel.family.features(y, table.given if table else {}, profile))
            parts.append(own)
            # States that differ only in a slope stand apart in products with the covariates.
            parts += [
                own[:, :1] * design[:, 1:5] for design in (table.designs.values() if table else ())
            ]
        return np.hstack(parts).reshape(*rows.shape, -1)

    @cached_property
    def _around(self) -> Float[np.ndarray, "near row feature"]:
        near = self._chosen + np.arange(-_WINDOW // 2, _WINDOW // 2 + 1)[:, None]
        return self._features(np.clip(near, self._first, self._first + self._length - 1))

    def _points(self, kind: int) -> Float[np.ndarray, "row feature"]:
        """One of several views of the rows, in each of which different states stand apart."""
        rng, own = self._rng, self._own
        if kind in (0, 1):
            return own if kind == 0 else self._around.mean(0)
        if kind == 2:
            volatility = np.log(self._around.std(0).mean(-1, keepdims=True) + 1e-3)
            return np.hstack([self._around.mean(0) * rng.random(), volatility])
        if kind == 3:
            return np.hstack([own * rng.random(), 4 * self._progress[:, None]])
        return own @ rng.standard_normal((own.shape[1], kind - 3))

    def start(self, index: int) -> Values:
        n_clusters, rng = self._bound.model.n_clusters, self._rng
        if n_clusters > 1:
            cluster = k_means(self._sequence_points(index), n_clusters, rng, 3)
            return self._from_owners(self._split(cluster, index))
        is_one_way = self._timeline is not None
        if index % 3 == 0 if is_one_way else index == _SLICED:
            return self._in_time_order(self._slices(equal=index in (0, _SLICED)))
        owner = self._split(np.zeros(len(self._chosen), int), index)
        return self._in_time_order(owner) if is_one_way and index % 2 else self._from_owners(owner)

    def _slices(self, *, equal: bool) -> Owners:
        """Each sequence cut into one stretch of time for each state."""
        size = self._n_states
        shares = np.full(size, 1 / size) if equal else self._rng.dirichlet(np.full(size, 4.0))
        return np.searchsorted(np.cumsum(shares)[:-1], self._progress)

    def _in_time_order(self, owner: Owners) -> Values:
        """A start that passes through the states in the order in which their rows come."""
        size = self._n_states
        timeline = np.arange(size) if self._timeline is None else self._timeline
        times = np.bincount(owner, self._progress, size) / np.maximum(
            np.bincount(owner, minlength=size), 1
        )
        leave, place = min(size / self._length.mean(), 0.5), np.argsort(timeline)
        onward = (1 - leave) * np.eye(size) + leave * (np.eye(size, k=1) + 0.05 / size)
        initial = np.eye(size)[0] + 0.05 / size
        return self._from_owners(
            timeline[np.argsort(np.argsort(times))[owner]],
            (onward / onward.sum(1, keepdims=True))[place][:, place],
            (initial / initial.sum())[place],
        )

    def _follows_time(self, owner: Owners) -> bool:
        """Whether a row's state says much about how far through its sequence it is."""
        counts = np.maximum(np.bincount(owner), 1)
        explained = (np.bincount(owner, self._progress) / counts)[owner].var()
        return self._timeline is not None or explained > _TIME_SHARE * self._progress.var() > 0

    def _split(self, cluster: Owners, index: int) -> Owners:
        """Share each cluster's rows among its states."""
        size, points = self._n_states // self._bound.model.n_clusters, self._points(index % 6)
        owner, rng = cluster * size, self._rng
        # The first starts are polished; later ones stay near their random seeds, and so differ.
        group = functools.partial(_k_means, rng, 8 if index < 4 else 1)
        for rows in (cluster == which for which in np.unique(cluster)):
            apart = self._outlying[rows] & (index % 5 == 2)
            owner[rows] += rng.permutation(size)[
                cluster_apart(group, points[rows], apart, size, rng)
            ]
        return owner

    def _sequence_points(self, index: int) -> Float[np.ndarray, "row feature"]:
        """Each row's sequence as a whole: its level, or how fast it changes."""
        spaced = self._first + (
            np.linspace(0, 1, 16)[:, None] * np.maximum(self._length - 2, 0)
        ).astype(int)
        here, after = (
            self._features(np.minimum(spaced + step, self._first + self._length - 1))
            for step in (0, 1)
        )
        views = [here.mean(0), np.abs(after - here).mean(0)]
        return (
            views[index % 2]
            if index % 3
            else np.hstack(views) @ self._rng.standard_normal((2 * here.shape[-1], 2))
        )

    def _from_owners(
        self, owner: Owners, transition: np.ndarray | None = None, initial: np.ndarray | None = None
    ) -> Values:
        """Emissions fitted to their rows. By default moves are random, and first states equal."""
        bound, rng, n_states = self._bound, self._rng, self._n_states
        if bound.rows.known is not None:
            owner = _agreeing(owner, bound.rows.known[self._chosen], n_states)
        values: Values = {}
        chain, designs = bound.model.chain, bound.encoding.designs
        # An outlier counts only for a state that mostly holds such rows.
        holds_outliers = np.bincount(owner, self._outlying - 0.5, n_states) > 0
        counts = ~self._outlying[:, None] | (np.eye(n_states, dtype=bool) & holds_outliers)[owner]
        for channel, profile, y, table in self._channels(self._chosen):
            # Blurring leaves every symbol possible in every state, so that EM can still move it.
            blur = (
                rng.random((len(y), n_states))
                * (0.05 if channel.family.is_symbolic else 0.002)
                / n_states
            )
            weights = (np.eye(n_states)[owner] + blur) * counts
            values |= channel.start(y, table, weights, profile, bound.parameters, designs, rng)
        if transition is None:
            stay = rng.uniform(0.3, 0.9, (n_states, 1) if bound.model.n_clusters > 1 else None)
            moves = rng.dirichlet(np.full(n_states, 5.0), n_states)
            transition = stay * np.eye(n_states) + (1 - stay) * moves
        values |= chain.moves.start(transition, designs)
        if chain.initial:
            equal = np.full(n_states, 1 / n_states)
            values |= chain.initial.start(equal if initial is None else initial, designs)
        # Whatever is left, random intercepts and their sds, starts at its origin.
        return {
            name: p.nearest(values[name]) if name in values else p.constrain(np.zeros(p.size))
            for name, p in bound.parameters.items()
        }

    def rearranged(self, values: Values, count: int) -> list[Values]:
        """Starts that share the rows out as ``values`` does, but for one change that EM cannot
        make.

        Either two states merge and a third splits, or whole symbols change state.
        """
        bound, rng, n_states = self._bound, self._rng, self._n_states
        owner = self.label_scores(values).argmax(1)

        def merge_and_split(kept: int, spare: int, split: int) -> Owners:
            changed = np.where(owner == spare, kept, owner)
            rows = np.flatnonzero(changed == split)
            if len(rows) > 1:
                points = self._points(int(rng.choice([0, 1, 2, 4])))[rows]
                changed[rows[k_means(points, 2, rng, iterations=1) == 1]] = spare
            return changed

        symbolic = (
            bound.rows.y[c.offset, self._chosen] for c in bound.channels if c.family.is_symbolic
        )
        moves = [(y, move) for y in symbolic for move in _symbol_moves(y, owner, n_states)]
        owners = []
        for i in rng.permutation(len(moves))[: 3 * count]:
            y, move = moves[i]
            owners.append(np.select([y == symbol for symbol in move], list(move.values()), owner))
        pairs = rng.permutation(list(itertools.permutations(range(n_states), 2)))
        for kept, spare in itertools.islice(itertools.cycle(pairs), count):
            owners.append(
                merge_and_split(kept, spare, (spare + rng.integers(1, n_states)) % n_states)
            )
        starts = [self._from_owners(changed) for changed in owners]
        if not self._follows_time(owner):
            return starts
        return (starts if self._timeline is None else starts[: count // 2]) + self._retimed(values)

    def _smoothed_owners(self, values: Values) -> Owners:
        """The likeliest state, given all the data, of every sorted row."""
        bound = self._bound
        probabilities = queries.probabilities(bound, one_draw(values), smoothed=True)
        return bound.sequences.sort(probabilities).argmax(1)

    def _retimed(self, values: Values) -> list[Values]:
        """For states that come one after another: drop one, and cut another's stays in two.

        The best cuts are those whose two sides differ most, and the states that are best dropped
        have few rows or resemble the one before.
        """
        size, whole = self._n_states, self._smoothed_owners(values)
        owner, elapsed = whole[self._chosen], _elapsed(whole, self._bound.rows.firsts)[self._chosen]

        def contrast(first: np.ndarray, second: np.ndarray) -> float:
            """Ward's distance between two sets of rows."""
            if not (first.any() and second.any()):
                return 0.0
            gap = ((self._own[first].mean(0) - self._own[second].mean(0)) ** 2).sum()
            return gap / (1 / first.sum() + 1 / second.sum())

        def best_cut(state: int) -> tuple[float, np.ndarray]:
            later = ((owner == state) & (elapsed > share) for share in (0.15, 0.3, 0.5, 0.7, 0.85))
            cuts = ((contrast(rows, (owner == state) & ~rows), rows) for rows in later)
            return max(cuts, key=lambda cut: cut[0])

        times = [self._progress[owner == k].mean() if k in owner else 0 for k in range(size)]
        successive = list(itertools.pairwise(np.argsort(times)))
        merges = sorted(successive, key=lambda pair: contrast(owner == pair[0], owner == pair[1]))
        cuts = sorted(map(best_cut, range(size)), key=lambda cut: -cut[0])
        starts = [self._in_time_order(owner)]
        for (kept, spare), (_, later) in itertools.product(merges[:3], cuts[:3]):
            starts.append(
                self._in_time_order(np.select([later, owner == spare], [spare, kept], owner))
            )
        return starts

    def regrouped(self, values: Values, count: int) -> list[Values]:
        """For a mixture: the sequences' clusters as under ``values``, and one's states drawn
        afresh.
        """
        n_clusters = self._bound.model.n_clusters
        owner = self._smoothed_owners(values)[self._chosen]
        cluster = owner // (self._n_states // n_clusters)
        return [
            self._from_owners(
                np.where(cluster == i % n_clusters, self._split(cluster, 4 + i), owner)
            )
            for i in range(count)
        ]

    # The rest makes this a `MisfitSource`, whose rows are the sorted positions.

    def label_scores(self, values: Values) -> Float[np.ndarray, "row state"]:
        bound = self._bound
        steps, lanes = bound.grid.cells_of(self._chosen)
        return over_draws(_log_emissions, one_draw(values), bound.prepared)[0][steps, :, lanes]

    def row_log_densities(self, values: Values) -> Float[np.ndarray, " row"]:
        """Under the state that suits each row best, which counts for less if it suits few."""
        counts = np.bincount(self.label_scores(values).argmax(1), minlength=self._n_states) + 0.5
        log_shares = np.log(counts / counts.sum())[:, None]

        def of(part: BoundSequences, _: int) -> np.ndarray:
            cells = over_draws(_log_emissions, one_draw(values), part.prepared)[0]
            return part.grid.to_rows((cells + log_shares).max(1))

        bound = self._bound
        is_counted = bound.observed & (bound.rows.weights is None or bound.rows.weights > 0)
        return np.where(is_counted, np.concatenate(bound.by_part(of)), np.nan)

    def points_of(self, rows: Rows) -> Float[np.ndarray, "chosen feature"]:
        return self._features(rows)

    def fitted_to(self, rows: Rows, label: int) -> Values:
        bound, values = self._bound, dict[str, np.ndarray]()
        weights, designs = np.ones((len(rows), self._n_states)), bound.encoding.designs
        for channel, profile, y, table in self._channels(rows):
            values |= channel.start(
                y, table, weights, profile, bound.parameters, designs, self._rng
            )
        return values

    def made_rare(self, values: Values, label: int, share: float) -> Values:
        """The other states seldom move to this one."""
        moves, states = self._bound.model.chain.moves, np.arange(self._n_states)
        odds = np.where((states == label) & (states[:, None] != label), share, 1)
        if moves.predictor:
            shifts = moves.start(odds, self._bound.encoding.designs)
            return {name: values[name] + shift for name, shift in shifts.items()}
        matrix = values[moves.name] * odds
        return {moves.name: matrix / matrix.sum(1, keepdims=True)}


def _k_means(rng: np.random.Generator, iterations: int, points: np.ndarray, count: int) -> Owners:
    return k_means(points, count, rng, iterations)


def _timeline(bound: BoundSequences) -> Int[np.ndarray, " state"] | None:
    """The states from earliest to latest, if the chain's zeros rule out some way back."""
    reaches = bound.model.chain.moves.possible(bound.parameters)
    if reaches.all() or bound.model.n_clusters > 1:
        return None
    reaches = reaches | np.eye(len(reaches), dtype=bool)
    for _ in range(len(reaches).bit_length()):
        reaches = reaches @ reaches
    return None if reaches.all() else np.argsort(reaches.sum(0), kind="stable")


def _elapsed(owner: Owners, firsts: Int[np.ndarray, " sequence"]) -> Float[np.ndarray, " row"]:
    """The share of its stay in one state that has passed at each row."""
    begins = np.union1d(firsts, np.flatnonzero(np.diff(owner)) + 1)
    lengths = np.diff(begins, append=len(owner))
    return (np.arange(len(owner)) - np.repeat(begins, lengths) + 0.5) / np.repeat(lengths, lengths)


def _agreeing(owner: Owners, known: Owners, n_states: int) -> Owners:
    """Owners renamed to match the known states as well as they can, and then overruled by them."""
    from scipy.optimize import linear_sum_assignment

    overlap = np.zeros((n_states, n_states + 1))
    np.add.at(overlap, (owner, known), 1)
    return np.where(known < n_states, known, linear_sum_assignment(-overlap[:, :-1])[1][owner])


def _log_emissions(values: Values, data: PreparedSequences) -> Float[Array, "step state lane"]:
    return factors.log_emissions(factors.chain_of(values, data))


def _symbol_moves(
    y: Float[np.ndarray, " row"], owner: Owners, n_states: int
) -> list[dict[float, int]]:
    """New states for the commonest symbols: one goes elsewhere, or two change places."""
    common = pd.Series(y).value_counts().index[:8]
    home = {symbol: int(np.bincount(owner[y == symbol]).argmax()) for symbol in common}
    singles = [
        {symbol: state} for symbol in common for state in range(n_states) if state != home[symbol]
    ]
    return singles + [
        {a: home[b], b: home[a]} for a, b in itertools.combinations(common, 2) if home[a] != home[b]
    ]
