"""Starts near a mode, which differ from it by a change that EM cannot make."""

import itertools

import numpy as np
from jaxtyping import Float, Int

from ppl_models.core.parameters import Values
from ppl_models.execution.mapping import one_draw
from ppl_models.hmm.fitting.starts import StateStarts
from ppl_models.hmm.results import queries
from ppl_models.observations.starts import Owners, rearranged_owners

# States follow time if they explain this share of the variance of a row's place in its sequence.
_TIME_SHARE = 0.15


class NeighbourStarts(StateStarts):
    """The starts by which the search leaves one mode for another."""

    def rearranged(self, values: Values, count: int) -> list[Values]:
        """Return starts in which two states merge and a third splits, or symbols change state."""
        owner, samples = self.label_scores(values).argmax(1), self._channels(self._chosen)

        def points() -> np.ndarray:
            return self._points(int(self._rng.choice([0, 1, 2, 4])))

        owners = rearranged_owners(samples, owner, self._n_states, count, points, self._rng)
        starts = [self._from_owners(changed) for changed in owners]
        if not self._follows_time(owner):
            return starts
        return (starts if self._timeline is None else starts[: count // 2]) + self._retimed(values)

    def regrouped(self, values: Values, count: int) -> list[Values]:
        """For a mixture, keep each sequence's cluster and start one cluster's states afresh."""
        n_clusters = self._bound.model.n_clusters
        owner = self._smoothed_owners(values)[self._chosen]
        cluster = owner // (self._n_states // n_clusters)
        return [
            self._from_owners(
                np.where(cluster == i % n_clusters, self._split(cluster, 4 + i), owner)
            )
            for i in range(count)
        ]

    def _follows_time(self, owner: Owners) -> bool:
        """Whether a row's state says much about how far through its sequence it is."""
        counts = np.maximum(np.bincount(owner), 1)
        explained = (np.bincount(owner, self._progress) / counts)[owner].var()
        return self._timeline is not None or explained > _TIME_SHARE * self._progress.var() > 0

    def _smoothed_owners(self, values: Values) -> Owners:
        """The likeliest state, given all the data, of every sorted row."""
        bound = self._bound
        probabilities = queries.probabilities(bound, one_draw(values), "smoothed")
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


def _elapsed(owner: Owners, firsts: Int[np.ndarray, " sequence"]) -> Float[np.ndarray, " row"]:
    """The share of its stay in one state that has passed at each row."""
    begins = np.union1d(firsts, np.flatnonzero(np.diff(owner)) + 1)
    lengths = np.diff(begins, append=len(owner))
    return (np.arange(len(owner)) - np.repeat(begins, lengths) + 0.5) / np.repeat(lengths, lengths)
