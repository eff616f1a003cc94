"""A sample of the rows, and the parameter values that a sharing of them among states implies."""

from dataclasses import replace
from functools import cached_property

import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from ppl_models.core.outliers import bulk_of, drawn_in
from ppl_models.core.parameters import Values
from ppl_models.execution.mapping import one_draw, over_draws
from ppl_models.hmm import factors
from ppl_models.hmm.data.bound import BoundSequences
from ppl_models.hmm.data.prepared import PreparedSequences
from ppl_models.observations.arguments import Profile
from ppl_models.observations.channel import Channel, ChannelRows

SAMPLE = 1500
_WINDOW = 8
# Outliers matter to a start once they multiply a column's sd by this.
_INFLATED = 1.5
# Values within so many of the whole column's sds hide nothing from a clustering.
_NEAR = 3.0

type Owners = Int[np.ndarray, " row"]


class RowSample:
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

    def _without_outliers(self) -> tuple[list[Profile], Bool[np.ndarray, " row"]]:
        """Profiles whose centre and spread no outlier has moved, and the rows that hold one."""
        bound, rows = self._bound, self._chosen
        profiles, outlying = list(bound.encoding.profiles), np.zeros(len(rows), bool)
        for i, (channel, table) in enumerate(zip(bound.channels, bound.rows.tables, strict=True)):
            # Symbols and angles have no reach, and so no outliers either.
            if np.all(profiles[i].reach <= _NEAR * profiles[i].spread):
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

    def label_scores(self, values: Values) -> Float[np.ndarray, "row state"]:
        bound = self._bound
        steps, lanes = bound.grid.cells_of(self._chosen)
        return over_draws(cell_log_densities, one_draw(values), bound.prepared)[0][steps, :, lanes]


def _timeline(bound: BoundSequences) -> Int[np.ndarray, " state"] | None:
    """The states from earliest to latest, if the chain's zeros rule out some way back."""
    reaches = bound.model.chain.moves.possible(bound.parameters)
    if reaches.all() or bound.model.n_clusters > 1:
        return None
    reaches = reaches | np.eye(len(reaches), dtype=bool)
    for _ in range(len(reaches).bit_length()):
        reaches = reaches @ reaches
    return None if reaches.all() else np.argsort(reaches.sum(0), kind="stable")


def _agreeing(owner: Owners, known: Owners, n_states: int) -> Owners:
    """Owners renamed to match the known states as well as they can, and then overruled by them."""
    from scipy.optimize import linear_sum_assignment

    overlap = np.zeros((n_states, n_states + 1))
    np.add.at(overlap, (owner, known), 1)
    return np.where(known < n_states, known, linear_sum_assignment(-overlap[:, :-1])[1][owner])


def cell_log_densities(values: Values, data: PreparedSequences) -> Float[Array, "step state lane"]:
    return factors.log_emissions(factors.chain_of(values, data))
