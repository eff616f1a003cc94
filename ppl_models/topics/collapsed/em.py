"""The EM engine: a race of collapsed climbs on a small corpus, or one climb on every core."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ppl_models.execution.checkpoints import NOWHERE, Checkpoint
from ppl_models.execution.mapping import one_draw
from ppl_models.execution.progress import progress_bar
from ppl_models.execution.workers import n_cores
from ppl_models.inference.point import check_limits
from ppl_models.inference.protocol import Outcome
from ppl_models.inference.search import MAX_ITER, Round, drive, race, starting_values
from ppl_models.results.partitioned import Partitioned, bound_of
from ppl_models.topics.bound import BoundTopics
from ppl_models.topics.collapsed.climb import CollapsedClimb
from ppl_models.topics.collapsed.parts import divide
from ppl_models.topics.collapsed.updates import CollapsedModel

# Topics take tens of sweeps to form, so there is one long round, which only the finalists survive.
_ROUND = Round(70, 0)
# The default tolerance of climbs that only have to be ranked, since the best will be refined.
_RANKING_TOL = 1e-6


def comparable_objectives(climbs: list[CollapsedClimb]) -> np.ndarray:
    """Score climbs at their mean alpha and beta, since small ones flatter a climb's objective."""
    states = [climb.best.state for climb in climbs]
    alpha = np.mean([np.sort(state.alpha) for state in states], 0)
    beta = np.mean([state.beta for state in states], 0)
    ranks = [state.alpha.argsort().argsort() for state in states]
    return np.array(
        [
            climb.collapsed.objective(climb.best.terms, alpha[rank], beta)
            for climb, rank in zip(climbs, ranks, strict=True)
        ]
    )


class Race(NamedTuple):
    """The finalists, best first, with their scores; and every start's objectives until then."""

    finalists: list[CollapsedClimb]
    climbs: list[np.ndarray]
    scores: np.ndarray
    best: CollapsedClimb


def _rank(climbs: list[CollapsedClimb], _: int) -> list[CollapsedClimb]:
    return [climbs[i] for i in np.argsort(-comparable_objectives(climbs), kind="stable")]


def race_starts(
    problem: BoundTopics | Partitioned[BoundTopics],
    rng: np.random.Generator,
    progress: bool | None,
    finalists: int = 2,
    *,
    n_starts: int | None = None,
    max_iter: int = MAX_ITER,
    tol: float | None = None,
    init: Any = None,
    accelerate: bool = True,
    exact_second_moment: bool = True,
    leave_one_out: bool | None = None,
    checkpoint: Checkpoint = NOWHERE,
) -> Race:
    """Climb from every start, and carry the ``finalists`` to the end.

    A climb stops when its last few sweeps gain under ``tol`` times the objective, on average. Then
    the best is refined.
    """
    check_limits(max_iter, tol)
    bound = bound_of(problem)
    collapsed = CollapsedModel(bound, exact_second_moment, leave_one_out)
    # Tight where sweeps are cheap; on a large corpus, where held-out fit has stopped improving.
    default_tol = max(1e-9, 2e-5 * min(1, collapsed.work / 5e5) ** 2)
    last_tol = default_tol if tol is None else tol
    first_tol = max(last_tol, _RANKING_TOL) if collapsed.refines and tol is None else last_tol
    starts = list(starting_values(bound, rng, n_starts, init))
    corpus = divide(problem, collapsed.layout, len(starts))
    checkpoint = checkpoint.within(exact_second_moment, str(leave_one_out), len(starts), n_cores())

    def run() -> Race:
        climbs = [
            CollapsedClimb(
                collapsed,
                corpus,
                start,
                fresh=i > 0 or not bound.gives_topics(init),
                max_iter=max_iter,
                tol=first_tol,
                accelerate=accelerate,
                checkpoint=checkpoint,
            )
            for i, start in enumerate(starts)
        ]
        rounds = [_ROUND] if len(climbs) > finalists else []
        ranked, histories = drive(race(climbs, _rank, rounds, finalists, max_iter), bar)
        return Race(
            ranked, histories, comparable_objectives(ranked), ranked[0].refine(last_tol, bar)
        )

    with progress_bar(progress, "Collapsed EM") as bar:
        return corpus.parts.retrying(run)


@functools.wraps(race_starts, assigned=())
def fit_em(
    problem: BoundTopics | Partitioned[BoundTopics],
    rng: np.random.Generator,
    progress: bool | None,
    **options: Any,
) -> Outcome:
    _, climbs, _, best = race_starts(problem, rng, progress, **options)
    values, _, report = best.outcome()
    # The file of a fit on Dask holds no counts, so it could not compute its log-likelihood later.
    scores = problem.log_likelihoods(one_draw(values)) if isinstance(problem, Partitioned) else None
    return Outcome(values, None, replace(report, climbs=climbs, log_likelihoods=scores))
