"""The objective after each sweep, and the rules that choose the best sweep and say when to stop."""

from dataclasses import dataclass, field
from typing import Any, Self

from ppl_models.topics.collapsed.updates import CollapsedModel, GlobalState, ObjectiveTerms


@dataclass
class ObjectiveTrace:
    """``objectives`` holds the objective of each sweep, at that sweep's alpha and beta.

    Alpha and beta are not chosen to raise the objective, so its values at different ones say little
    about which sweep is better. Sweeps are therefore judged by ``progress``, the running sum of
    each one's gain over the sweep before, when both are measured at the same alpha and beta. With
    those two fixed, it equals the objective. Sweeps that seek a fixed point, and climb nothing,
    give their own gain. Its size counts as progress, so that the latest of them is the best.
    """

    objectives: list[float] = field(default_factory=list)
    progress: list[float] = field(default_factory=list)
    best: int = 0
    last_terms: ObjectiveTerms | None = None

    def __len__(self) -> int:
        return len(self.objectives)

    def record(
        self,
        collapsed: CollapsedModel,
        terms: ObjectiveTerms,
        state: GlobalState,
        gain: float | None = None,
    ) -> float:
        """Add a sweep, and return its gain."""
        now = collapsed.objective(terms, state.alpha, state.beta)
        if gain is None:
            gain = now - collapsed.objective(self.last_terms or terms, state.alpha, state.beta)
            step = gain
        else:
            step = abs(gain)
        self.last_terms = terms
        self.objectives.append(now)
        self.progress.append(self.progress[-1] + step if self.progress else now)
        if self.progress[-1] >= self.progress[self.best]:
            self.best = len(self) - 1
        return gain

    def forget_best(self) -> None:
        """Count the progress of later sweeps from the best so far, so that they can overtake it."""
        self.progress[-1] = self.progress[self.best]

    @property
    def last_is_best(self) -> bool:
        return self.best == len(self) - 1

    def has_levelled(self, window: int, tol: float) -> bool:
        """Whether the last ``window`` sweeps averaged a relative gain under ``tol``."""
        if len(self) <= window:
            return False
        gain = self.progress[self.best] - max(self.progress[:-window])
        return gain < window * tol * max(1, abs(self.objectives[self.best]))

    def snapshot(self) -> tuple[Any, ...]:
        return list(self.objectives), list(self.progress), self.best, self.last_terms

    @classmethod
    def restored(
        cls, objectives: list[float], progress: list[float], best: int, terms: tuple
    ) -> Self:
        return cls(objectives, progress, best, ObjectiveTerms(*terms))
