"""The search for many mixtures at once.

Mixtures of one size share their starts, and each races them as it would alone. Each then also tries
the modes of the other structures of its size, and those that might be chosen try their own
split-and-merge moves too. So a mixture that is far behind gets a shorter search than `fit` gives,
and among many it stops at a wider tolerance.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.special import logsumexp

from ppl_models.core.parameters import Values, n_free
from ppl_models.execution.progress import Bar, progress_bar
from ppl_models.execution.runtime import on_device, scope
from ppl_models.inference import em, engines
from ppl_models.inference.protocol import Outcome, Report
from ppl_models.inference.search import MAX_ITER, TOL, Round, race
from ppl_models.mixture.bound import SEARCH_ROWS, BoundMixture
from ppl_models.mixture.results.queries import log_joint_on_host
from ppl_models.mixture.selection.lanes import ClimbStore, LaneClimb
from ppl_models.mixture.selection.translation import (
    Start,
    Translation,
    features_of,
    has_plain_priors,
)

# Fewer models are fitted one by one, which compiles no more.
_FEWEST_MODELS = 4
# With more rows for each model, lanes that stand empty cost more than compiling each model would.
_ROWS_PER_MODEL = 250
_MOST_COLUMNS, _MOST_COMPONENTS = 32, 16
# Up to so many columns, padding every model to the largest costs less than another compilation.
_FEW_COLUMNS = 8
_ROUNDS = (Round(9, 1 / 2), Round(27, 1 / 4), Round(81, 1 / 8), Round(243, 0), Round(729, 0))
_FINALISTS, _ESCAPES = 3, 4
# A mode further than this below a model's best, in log density, is of no interest.
_HOPELESS = 3.0
# Climbs whose objectives are closer than this are taken to be on one mode.
_SAME = 1e-3
# A model within this of the best criterion might be chosen.
_CONTENDING = 15.0
# Among more models than this, only those near the best climb beyond this tolerance. Most of the
# others have surplus components, and would creep for hundreds of iterations.
_MANY_MODELS, _ROUGH_TOL = 32, 1e-6


class _Found(NamedTuple):
    """A climb, with the point that it has reached."""

    climb: LaneClimb
    point: Start


class _Contest:
    """One model's search so far: its distinct modes, best first, and every climb's objectives."""

    def __init__(self, translation: Translation) -> None:
        self.translation, self.bound = translation, translation.bound
        self.modes: list[_Found] = []
        self.climbs: list[np.ndarray] = []
        self.tried: set[bytes] = set()
        self.tol = TOL

    def reopened(self) -> list[Start]:
        """Forget the modes, and return them as starts from which to climb further."""
        points, self.modes, self.tried = [mode.point for mode in self.modes], [], set()
        return points

    @property
    def objective(self) -> float:
        return self.modes[0].climb.objective if self.modes else -math.inf

    @property
    def log_likelihoods(self) -> np.ndarray:
        return self.modes[0].climb.scores[:, 1] + self.translation.shift

    def criterion(self, name: str | None) -> float:
        price = 2 if name == "aic" else math.log(self.bound.total_weight)
        return price * n_free(self.bound.parameters) - 2 * self.log_likelihoods[-1]

    def untried(self, starts: Iterable[Start]) -> list[Start]:
        new = {start.key: start for start in starts if start.key not in self.tried}
        self.tried |= new.keys()
        return list(new.values())

    def rank(self, climbs: list[LaneClimb], patience: int) -> list[LaneClimb]:
        """Drop repeats, and the climbs that ``patience`` more iterations cannot save."""
        earlier, kept = [mode.climb for mode in self.modes], list[LaneClimb]()
        left = earlier + [climb for climb in climbs if not climb.failed]
        # Of two climbs on one mode, one that has converged needs no more work.
        for climb in sorted(left, key=lambda c: -c.objective - _SAME * c.converged):
            pace = 0 if climb.converged else climb.objective - climb.objectives[-4:][0]
            is_early = patience == _ROUNDS[0].n_iter and not climb.converged
            reach = math.inf if is_early else climb.objective + 3 * patience * pace
            if not kept or (
                reach > kept[0].objective - _HOPELESS
                and abs(kept[-1].objective - climb.objective) > _SAME
            ):
                kept.append(climb)
        return kept

    @functools.cached_property
    def estimate(self) -> Values:
        """The best mode's values, once the search is over."""
        return self.translation.values(self.modes[0].point)

    @functools.cached_property
    def is_on_floor(self) -> bool:
        own = self.bound.parameters["covariance"]
        return bool(own.at_boundary(self.estimate["covariance"]).any())

    def outcome(self, seed: int | None) -> Outcome:
        climb, log_likelihoods = self.modes[0].climb, self.log_likelihoods
        if self.is_on_floor:
            # The model's own floor may be a little higher than that of the lanes.
            each = logsumexp(log_joint_on_host(self.bound, self.estimate), 0)
            log_likelihoods[-1] = self.bound.training_data.counts @ each
        report = Report(
            "em",
            climb.converged,
            len(climb.objectives) - 1,
            climb.objectives[1:],
            options={"max_iter": MAX_ITER, "tol": self.tol, "seed": seed},
            log_likelihoods=log_likelihoods,
            climbs=self.climbs,
            mode_scores=tuple(mode.climb.objective for mode in self.modes),
        )
        return Outcome(self.bound.labels.canonical(self.estimate), None, report)


class _JointSearch:
    """The races of all the models, on one table."""

    def __init__(self, bound: BoundMixture, bar: Bar) -> None:
        self._rows, self._bar = on_device(features_of(bound)), bar
        self._is_weighted = bound.training_data.weights is not None

    def race(self, starts: Mapping[_Contest, Iterable[Start]], tol: float = TOL) -> None:
        """Race each model's new starts against its modes so far."""
        by_room: dict[int, dict[_Contest, list[Start]]] = defaultdict(dict)
        # Lanes of one size run together, since a call works on as many components as its largest.
        for contest, own in sorted(starts.items(), key=lambda pair: pair[0].translation.size):
            if new := contest.untried(own):
                by_room[contest.translation.room][contest] = new
        for group in by_room.values():
            self._race(group, tol)

    def _race(self, starts: Mapping[_Contest, Sequence[Start]], tol: float) -> None:
        lanes = ClimbStore(
            [contest.translation.candidate for contest in starts],
            [contest.translation.packed(own) for contest, own in starts.items()],
            self._rows,
            self._is_weighted,
            em.Controls(tol),
        )
        races = {
            contest: race(climbs, contest.rank, _ROUNDS, _FINALISTS, MAX_ITER)
            for contest, climbs in zip(starts, lanes.climbs, strict=True)
        }
        replies: dict[_Contest, Any] = dict.fromkeys(races)
        while replies:
            goals, waiting, replies = list[tuple[LaneClimb, int]](), replies, {}
            for contest, reply in waiting.items():
                try:
                    climbs, n_iter = races[contest].send(reply)
                except StopIteration as finished:
                    ranked, objectives = finished.value
                    self._keep(contest, ranked, objectives, lanes)
                    contest.tol = tol
                    continue
                replies[contest] = list(climbs)
                goals += [(climb, n_iter) for climb in replies[contest]]
            lanes.run(goals, self._bar)

    @staticmethod
    def _keep(
        contest: _Contest, ranked: list[LaneClimb], climbs: list[np.ndarray], lanes: ClimbStore
    ) -> None:
        points = {mode.climb: mode.point for mode in contest.modes}
        contest.modes = [
            _Found(climb, points.get(climb) or contest.translation.unpacked(lanes.best(climb)))
            for climb in ranked
        ]
        contest.climbs += climbs
        contest.tried |= {mode.point.key for mode in contest.modes}


def _is_suited(bound: BoundMixture) -> bool:
    table = bound.training_data
    return (
        len(table) <= SEARCH_ROWS
        and len(bound.encoding.columns) <= _MOST_COLUMNS
        and bound.model.sizes[0] <= _MOST_COMPONENTS
        and table.labels is None
        and not table.n_missing.any()
        and bound.has_accurate_features
        and has_plain_priors(bound)
    )


def _pay_together(bounds: Sequence[BoundMixture]) -> bool:
    """Whether these models, on one table, are quicker in lanes than one by one."""
    if len(bounds) < _FEWEST_MODELS:
        return False
    n_columns, n_rows = bounds[0].training_data.values.shape
    # Lanes hold whole matrices, where a diagonal model by itself is linear in the columns.
    n_diagonal = sum(bound.model.constraint.is_diagonal for bound in bounds)
    is_wasteful = n_columns > _FEW_COLUMNS and 2 * n_diagonal > len(bounds)
    return n_rows <= _ROWS_PER_MODEL * len(bounds) and not is_wasteful


def _shared_starts(bound: BoundMixture, seed: int | None) -> list[Start]:
    """The starts of the same mixture with full covariances."""
    full = replace(bound, model=replace(bound.model, covariance="full"))  # type: ignore[type-var]
    full.start_rows, translation = bound.start_rows, Translation(full, 0)
    return [translation.start_at(start) for start in full.starts(engines.random_state(seed), None)]


def _moves(contest: _Contest, rng: np.random.Generator) -> list[Start]:
    bound, translation = contest.bound, contest.translation
    values = translation.values(contest.modes[0].point)
    return list(
        map(translation.start_at, bound.neighbours(values, rng) + bound.rescues(values, rng))
    )


def _search(contests: list[_Contest], criterion: str | None, seed: int | None, bar: Bar) -> None:
    joint, rng = _JointSearch(contests[0].bound, bar), engines.random_state(seed)
    of_size: dict[int, list[_Contest]] = defaultdict(list)
    for contest in contests:
        of_size[contest.translation.size].append(contest)
    tol = _ROUGH_TOL if len(contests) > _MANY_MODELS else TOL
    starts = {size: _shared_starts(group[0].bound, seed) for size, group in of_size.items()}
    joint.race({contest: starts[contest.translation.size] for contest in contests}, tol)

    starts = {size: [c.modes[0].point for c in group if c.modes] for size, group in of_size.items()}
    joint.race({contest: starts[contest.translation.size] for contest in contests}, tol)

    rising = [contest for contest in contests if contest.modes]
    score = functools.partial(_Contest.criterion, name=criterion)
    best = min(map(score, rising), default=0)
    near = (each for each in rising if each.tol > TOL and score(each) < best + 2 * _CONTENDING)
    joint.race({contest: contest.reopened() for contest in near})
    rising = [contest for contest in rising if contest.modes]
    for _ in range(_ESCAPES):
        before = {each: each.objective for each in rising if score(each) < best + _CONTENDING}
        joint.race({contest: _moves(contest, rng) for contest in before})
        rising = [each for each, objective in before.items() if each.objective > objective + 0.01]


@scope()
def outcomes_together(
    problems: Mapping[Hashable, Any], criterion: str | None, options: Mapping[str, Any]
) -> dict[Hashable, Outcome]:
    """Default EM's outcomes for those problems that suit it, and that reach a sound mode."""
    if options["method"] != "em" or options.keys() - {"method", "seed", "progress"}:
        return {}
    suited = {
        name: bound
        for name, bound in problems.items()
        if isinstance(bound, BoundMixture) and _is_suited(bound)
    }
    # Models that read other columns, or in another order, have a table of their own.
    columns = [bound.encoding.columns for bound in suited.values()]
    suited = {name: b for name, b in suited.items() if b.encoding.columns == columns[0]}
    if not _pay_together(list(suited.values())):
        return {}
    largest, contests = max(bound.model.sizes[0] for bound in suited.values()), {}
    for name, bound in suited.items():
        size = largest if len(columns[0]) <= _FEW_COLUMNS else bound.model.sizes[0]
        contests[name] = _Contest(Translation(bound, 3 * math.ceil(size / 3)))
    with progress_bar(options["progress"], "Finding modes") as bar, np.errstate(invalid="ignore"):
        _search(list(contests.values()), criterion, options["seed"], bar)
    scores = {name: each.criterion(criterion) for name, each in contests.items() if each.modes}
    # On a floor the lanes only come close to the mode, which will not do for a model near the best.
    limit = min(scores.values(), default=0) + 2 * _CONTENDING
    return {
        name: contests[name].outcome(options["seed"])
        for name, score in scores.items()
        if score > limit or not contests[name].is_on_floor
    }
