"""The kinds of start that the search tries, which depend on what the model observes."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ppl_models.core.parameters import Values
from ppl_models.hmm.data.bound import BoundSequences
from ppl_models.hmm.fitting.misfits import StateMisfits
from ppl_models.hmm.fitting.neighbours import NeighbourStarts
from ppl_models.hmm.fitting.starts import StateStarts, starts_from_known
from ppl_models.hmm.fitting.stays import restretched
from ppl_models.inference.alignment import swapped_starts
from ppl_models.inference.misfits import Reseeded, reseeded

N_STARTS, N_NEIGHBOURS = 24, 12
# Where the states are seen, the likelihood seldom has a second mode.
N_OBSERVED_STARTS = 4


@dataclass(frozen=True)
class ObservedStarter:
    """For a model without emissions. The data gives its states, so no start need move rows."""

    bound: BoundSequences
    rng: np.random.Generator

    def starts(self, count: int | None) -> Iterable[Values]:
        usual = N_OBSERVED_STARTS if self.bound.model.n_clusters == 1 else N_STARTS
        return starts_from_known(self.bound, self.rng, count or usual)

    def neighbours(self, values: Values) -> list[Values]:
        return []

    def starts_with_effects(self) -> list[Values]:
        return []

    def reseeded(self, values: Values) -> Reseeded:
        return Reseeded(0.0, [])


@dataclass(frozen=True)
class HiddenStarter:
    """For hidden states. Its starts are different ways of sharing the rows among them."""

    bound: BoundSequences
    rng: np.random.Generator

    def starts(self, count: int | None) -> Iterable[Values]:
        count = count or (1 if self.bound.model.n_states == 1 else N_STARTS)
        return map(StateStarts(self.bound, self.rng).start, range(count))

    def neighbours(self, values: Values) -> list[Values]:
        """Share the rows out differently; and, where the priors tell states apart, swap two."""
        starts = NeighbourStarts(self.bound, self.rng)
        if self.bound.model.n_clusters > 1:
            return starts.regrouped(values, N_NEIGHBOURS)
        swaps = swapped_starts(self.bound.labels, values, self.rng)
        return swaps + starts.rearranged(values, N_NEIGHBOURS)

    def starts_with_effects(self) -> list[Values]:
        starts = StateStarts(self.bound, self.rng)
        effects = starts.subject_levels() if self.bound.model.n_states > 1 else {}
        return [starts.start(i) | effects for i in range(N_STARTS // 2 if effects else 0)]

    def reseeded(self, values: Values) -> Reseeded:
        return reseeded(StateMisfits(self.bound, self.rng), values, self.rng)


class SemiMarkovStarter(HiddenStarter):
    """For hidden states with ``dwell=``, whose modes differ mostly in the lengths of the stays."""

    def neighbours(self, values: Values) -> list[Values]:
        return swapped_starts(self.bound.labels, values, self.rng) + restretched(self.bound, values)


def starter_for(bound: BoundSequences, rng: np.random.Generator) -> ObservedStarter | HiddenStarter:
    """Return the starter that suits the model. Its methods stand behind those of a `Problem`."""
    if not bound.channels:
        return ObservedStarter(bound, rng)
    return (SemiMarkovStarter if bound.model.dwell else HiddenStarter)(bound, rng)
