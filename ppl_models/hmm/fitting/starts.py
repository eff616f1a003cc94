"""Starting values: different ways of sharing a sample of the rows among the states."""

import itertools
from functools import cached_property

import numpy as np
import pandas as pd
from jax import Array
from jaxtyping import Float, Int

from ppl_models.core.kmeans import k_means
from ppl_models.core.parameters import Values
from ppl_models.execution.mapping import one_draw, over_draws
from ppl_models.hmm import factors
from ppl_models.hmm.data.bound import BoundSequences
from ppl_models.hmm.data.prepared import PreparedSequences
from ppl_models.hmm.results import queries
from ppl_models.observations.arguments import Profile
from ppl_models.observations.channel import Channel, ChannelRows

_SAMPLE = 1500
_WINDOW = 8

type Owners = Int[np.ndarray, " row"]


class StateStarts:
    """Holds a sample of rows, each with the average of the rows around it."""

    def __init__(self, bound: BoundSequences, rng: np.random.Generator) -> None:
        self._bound, self._rng, self._n_states = bound, rng, bound.model.n_states
        lengths, size = bound.rows.lengths, max(_SAMPLE, 30 * self._n_states)
        n_rows, self._firsts = bound.rows.n_rows, bound.rows.firsts
        self._chosen = (
            np.arange(n_rows) if n_rows <= size else rng.choice(n_rows, size, replace=False)
        )
        self._sequence = np.searchsorted(self._firsts, self._chosen, "right") - 1
        self._first, self._length = self._firsts[self._sequence], lengths[self._sequence]
        self._own = self._features(self._chosen)

    def _channels(
        self, rows: np.ndarray
    ) -> list[tuple[Channel, Profile, np.ndarray, ChannelRows | None]]:
        bound = self._bound
        parts = zip(bound.channels, bound.encoding.profiles, bound.rows.tables, strict=True)
        return [
            (c, profile, bound.rows.y[c.span, rows].T, table and table.take(rows))
            for c, profile, table in parts
        ]

    def _features(self, rows: np.ndarray) -> Float[np.ndarray, "*row feature"]:
        parts = []
        for channel, profile, y, table in self._channels(rows.ravel()):
            parts.append(own := channel.family.features(y, table.given if table else {}, profile))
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
            progress = (self._chosen - self._first + 0.5) / self._length
            return np.hstack([own * rng.random(), 4 * progress[:, None]])
        return own @ rng.standard_normal((own.shape[1], kind - 3))

    def start(self, index: int) -> Values:
        n_clusters, rng = self._bound.model.n_clusters, self._rng
        cluster = (
            np.zeros(len(self._chosen), int)
            if n_clusters == 1
            else k_means(self._sequence_points(index), n_clusters, rng, 3)
        )
        return self._from_owners(self._split(cluster, index))

    def _split(self, cluster: Owners, index: int) -> Owners:
        """Share each cluster's rows among its states."""
        size, points = self._n_states // self._bound.model.n_clusters, self._points(index % 6)
        owner = cluster * size
        for rows in (cluster == which for which in np.unique(cluster)):
            # The first starts are polished; later ones stay near their random seeds, and so differ.
            owner[rows] += self._rng.permutation(size)[
                k_means(points[rows], size, self._rng, 8 if index < 4 else 1)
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

    def _from_owners(self, owner: Owners) -> Values:
        bound, rng, n_states = self._bound, self._rng, self._n_states
        if bound.rows.known is not None:
            owner = _agreeing(owner, bound.rows.known[self._chosen], n_states)
        values: Values = {}
        chain, designs = bound.model.chain, bound.encoding.designs
        for channel, profile, y, table in self._channels(self._chosen):
            # Blurring leaves every symbol possible in every state, so that EM can still move it.
            blur = (
                rng.random((len(y), n_states))
                * (0.05 if channel.family.is_symbolic else 0.002)
                / n_states
            )
            weights = np.eye(n_states)[owner] + blur
            values |= channel.start(y, table, weights, profile, bound.parameters, designs, rng)
        stay = rng.uniform(0.3, 0.9, (n_states, 1) if bound.model.n_clusters > 1 else None)
        transition = stay * np.eye(n_states) + (1 - stay) * rng.dirichlet(
            np.full(n_states, 5.0), n_states
        )
        values |= chain.moves.start(transition, designs)
        if chain.initial:
            values |= chain.initial.start(np.full(n_states, 1 / n_states), designs)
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
        owner = bound.grid.to_rows(
            over_draws(_likeliest_state, one_draw(values), bound.prepared)[0]
        )[self._chosen]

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
        return [self._from_owners(changed) for changed in owners]

    def regrouped(self, values: Values, count: int) -> list[Values]:
        """For a mixture: the sequences' clusters as under ``values``, and one's states drawn
        afresh.
        """
        bound, n_clusters = self._bound, self._bound.model.n_clusters
        owner = bound.sequences.sort(queries.probabilities(bound, one_draw(values), smoothed=True))[
            self._chosen
        ].argmax(1)
        cluster = owner // (self._n_states // n_clusters)
        return [
            self._from_owners(
                np.where(cluster == i % n_clusters, self._split(cluster, 4 + i), owner)
            )
            for i in range(count)
        ]


def _agreeing(owner: Owners, known: Owners, n_states: int) -> Owners:
    """Owners renamed to match the known states as well as they can, and then overruled by them."""
    from scipy.optimize import linear_sum_assignment

    overlap = np.zeros((n_states, n_states + 1))
    np.add.at(overlap, (owner, known), 1)
    return np.where(known < n_states, known, linear_sum_assignment(-overlap[:, :-1])[1][owner])


def _likeliest_state(values: Values, data: PreparedSequences) -> Int[Array, "step lane"]:
    return factors.log_emissions(factors.chain_of(values, data)).argmax(1)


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
