"""The climbs of many mixtures, kept in arrays and run in lanes."""

import functools
import math
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Float

from ppl_models.execution.progress import Bar
from ppl_models.execution.workers import in_parallel
from ppl_models.inference import em
from ppl_models.mixture.selection import step
from ppl_models.mixture.selection.step import Candidates, Features, Packed

N_LANES = 32


class LaneClimb:
    """One start's iterations. ``place`` is where `ClimbStore` keeps its state."""

    def __init__(self, place: int) -> None:
        self.place, self.converged, self.failed = place, False, False
        self.objective = -math.inf
        self.scores: Float[np.ndarray, "iteration 2"] = np.zeros((0, 2))

    @property
    def objectives(self) -> np.ndarray:
        return self.scores[:, 0]

    def remaining(self, n_iter: int) -> int:
        """How many passes it needs to make and score ``n_iter`` updates."""
        return 0 if self.converged or self.failed else n_iter + 1 - len(self.scores)


class ClimbStore:
    """Climbs of the given ``models`` from each one's packed ``starts``."""

    def __init__(
        self,
        models: Sequence[Candidates],
        starts: Sequence[Packed],
        rows: Features,
        is_weighted: bool,
        controls: em.Controls,
    ) -> None:
        counts = [each.shape[-1] for each in starts]
        self._owner = np.repeat(np.arange(len(models)), counts)
        self._models = Candidates(*(np.stack(field, -1) for field in zip(*models, strict=True)))
        points = np.concatenate(starts, -1)
        self._state = jax.tree.map(
            lambda part: np.array(np.broadcast_to(part, part.shape or self._owner.shape)),
            em.init({"point": points}),
        )
        self._iterate = functools.partial(step.iterate, is_weighted)
        self._rows, self._controls = rows, controls.typed()
        ends = np.cumsum(counts).tolist()
        self.climbs = [
            [LaneClimb(place) for place in range(end - count, end)]
            for count, end in zip(counts, ends, strict=True)
        ]

    def best(self, climb: LaneClimb) -> Float[np.ndarray, "label entry"]:
        return self._state.best["point"][..., climb.place]

    def run(self, goals: Sequence[tuple[LaneClimb, int]], bar: Bar) -> None:
        """Carry each climb on to its number of iterations, refilling the lanes as climbs end."""
        while goals := [(climb, n_iter) for climb, n_iter in goals if climb.remaining(n_iter) > 0]:
            groups = (goals[i : i + N_LANES] for i in range(0, len(goals), N_LANES))
            bar.update(sum(in_parallel(self._run_group, groups)))

    def _run_group(self, goals: Sequence[tuple[LaneClimb, int]]) -> int:
        count, spare = len(goals), N_LANES - len(goals)
        places = np.array([climb.place for climb, _ in goals] + [goals[0][0].place] * spare)
        remaining = [min(climb.remaining(n_iter), step.CHUNK) for climb, n_iter in goals]
        leaves, structure = jax.tree.flatten(self._state)
        state, done, scores = self._iterate(
            jax.tree.unflatten(structure, [leaf.take(places, -1) for leaf in leaves]),
            Candidates(*(field.take(self._owner[places], -1) for field in self._models)),
            np.array(remaining + [0] * spare),
            self._rows,
            self._controls,
        )
        for leaf, new in zip(leaves, jax.tree.leaves(state), strict=True):
            leaf[..., places[:count]] = new[..., :count]
        ends = (part.tolist() for part in (done, state.objective, state.converged, state.failed))
        for lane, ((climb, _), n_done, *end) in enumerate(zip(goals, *ends, strict=False)):
            climb.scores = np.concatenate([climb.scores, scores[:n_done, :, lane]])
            climb.objective, climb.converged, climb.failed = end
        return int(done.sum())
