"""A sample of the rows, and the starting values that follow from assigning them to states."""

from functools import cached_property

import numpy as np
from jax import Array
from jaxtyping import Float, Int

from ppl_models.core.parameters import Values
from ppl_models.execution.mapping import one_draw, over_draws
from ppl_models.hmm import factors
from ppl_models.hmm.continuous.rates import closure
from ppl_models.hmm.data.bound import BoundSequences
from ppl_models.hmm.data.prepared import PreparedSequences
from ppl_models.observations.starts import (
    ChannelSample,
    Owners,
    agreeing,
    completed,
    features,
    fitted_to_owners,
    without_outliers,
)

SAMPLE = 1500
_WINDOW = 8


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
        self._profiles = bound.encoding.profiles
        self._profiles, self._outlying = without_outliers(self._channels(self._chosen))
        self._own = self._features(self._chosen)
        self._progress = (self._chosen - self._first + 0.5) / self._length
        self._timeline = _timeline(bound)

    def _channels(self, rows: np.ndarray) -> list[ChannelSample]:
        bound = self._bound
        parts = zip(bound.channels, self._profiles, bound.rows.tables, strict=True)
        return [
            ChannelSample(c, profile, bound.rows.y[c.span, rows].T, table and table.take(rows))
            for c, profile, table in parts
        ]

    def _features(self, rows: np.ndarray) -> Float[np.ndarray, "*row feature"]:
        return features(self._channels(rows.ravel())).reshape(*rows.shape, -1)

    @cached_property
    def _around(self) -> Float[np.ndarray, "near row feature"]:
        near = self._chosen + np.arange(-_WINDOW // 2, _WINDOW // 2 + 1)[:, None]
        return self._features(np.clip(near, self._first, self._first + self._length - 1))

    def _points(self, kind: int) -> Float[np.ndarray, "row feature"]:
        """Return one ``kind`` of features to cluster on. Each tells different states apart."""
        # 0: the row itself. 1: its local mean. 2: that and its local sd. 3: the row and its time.
        # From 4 on: kind - 3 random projections of the row.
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
        """Fit emissions to each state's rows. By default moves are random, first states equal."""
        bound, rng, n_states = self._bound, self._rng, self._n_states
        if bound.rows.known is not None:
            owner = agreeing(owner, bound.rows.known[self._chosen].clip(max=n_states), n_states)
        chain, designs = bound.parameterisation.chain, bound.encoding.designs
        samples, owned = self._channels(self._chosen), np.eye(n_states)[owner]
        values = fitted_to_owners(samples, owned, self._outlying, bound.parameters, designs, rng)
        if transition is None:
            stay = rng.uniform(0.3, 0.9, (n_states, 1) if bound.model.n_clusters > 1 else None)
            moves = rng.dirichlet(np.full(n_states, 5.0), n_states)
            transition = stay * np.eye(n_states) + (1 - stay) * moves
        values |= chain.moves.start(transition, designs)
        if chain.dwell:
            values |= chain.dwell.start(1 / np.maximum(1 - transition.diagonal(), 1e-6) - 0.9)
        if chain.initial:
            equal = np.full(n_states, 1 / n_states)
            values |= chain.initial.start(equal if initial is None else initial, designs)
        return completed(bound.parameters, values)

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
    reaches = closure(reaches)
    return None if reaches.all() else np.argsort(reaches.sum(0), kind="stable")


def cell_log_densities(values: Values, data: PreparedSequences) -> Float[Array, "step state lane"]:
    """Return each cell's log density under each state, or under its best history."""
    cells = factors.log_emissions(factors.chain_of(values, data))
    return cells.reshape(len(cells), data.n_states, -1, cells.shape[-1]).max(2)
