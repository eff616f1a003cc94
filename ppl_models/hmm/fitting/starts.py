"""Starting values: different ways of sharing a sample of the rows among the states."""

import functools
from collections.abc import Iterator

import numpy as np
from jaxtyping import Float

from ppl_models.core.kmeans import k_means
from ppl_models.core.outliers import cluster_apart
from ppl_models.core.parameters import Values
from ppl_models.hmm.data.bound import BoundSequences
from ppl_models.hmm.fitting.sample import RowSample
from ppl_models.observations.starts import Owners, completed, subject_levels

# Which start, for a chain without zeros, cuts the sequences into equal slices of time.
_SLICED = 9


class StateStarts(RowSample):
    """The starts of the search."""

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

    def subject_levels(self) -> Values:
        """Return random intercepts that put each subject at its own level, with their sds."""
        bound, samples = self._bound, self._channels(self._chosen)
        return subject_levels(samples, len(bound.encoding.subjects), bound.parameters)

    def _slices(self, *, equal: bool) -> Owners:
        """Each sequence cut into one stretch of time for each state."""
        size = self._n_states
        shares = np.full(size, 1 / size) if equal else self._rng.dirichlet(np.full(size, 4.0))
        return np.searchsorted(np.cumsum(shares)[:-1], self._progress)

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
        """Return for each row features of its whole sequence: its level, or its changes."""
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


def starts_from_known(
    bound: BoundSequences, rng: np.random.Generator, count: int
) -> Iterator[Values]:
    """For a model without emissions: the shares of the moves seen, and then values near those."""
    chain, designs, known = (
        bound.parameterisation.chain,
        bound.encoding.designs,
        bound.rows.known_states,
    )
    assert known is not None
    shares = known.table / known.table.sum(1, keepdims=True).clip(1)
    before, after = (
        np.delete(np.roll(known.codes, 1), bound.rows.firsts),
        np.delete(known.codes, bound.rows.firsts),
    )
    pairs = np.bincount(before * len(shares) + after, minlength=len(shares) ** 2)
    moves = shares.T @ pairs.reshape(len(shares), -1) @ shares + 0.5
    firsts = shares[known.codes[bound.rows.firsts]].sum(0) + 0.5
    for index in range(count):
        # A mixture's clusters would stay alike for ever, were they to start so.
        blur = float(index > 0 or bound.model.n_clusters > 1)
        own = moves * rng.lognormal(0, blur, moves.shape)
        values = chain.moves.start(own / own.sum(1, keepdims=True), designs)
        values |= (
            chain.dwell.start(own.diagonal() / (own.sum(1) - own.diagonal())) if chain.dwell else {}
        )
        values |= chain.initial.start(firsts / firsts.sum(), designs) if chain.initial else {}
        yield completed(bound.parameters, values)


def _k_means(rng: np.random.Generator, iterations: int, points: np.ndarray, count: int) -> Owners:
    return k_means(points, count, rng, iterations)
