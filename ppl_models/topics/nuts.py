"""The ``nuts`` engine of the topic models: chains from EM's rival modes, by one of two samplers.

In ordinary text a document uses most of its words once. The joint density of proportions and topics
is then far from Gaussian, and NUTS crosses it slowly. So those are integrated out, and NUTS moves
the other parameters between Gibbs sweeps of the tokens. Where words repeat, a sweep is dear and
moves little, so the tokens' topics are summed out instead, and NUTS moves everything else.
"""

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from ppl_models.core.errors import require_room
from ppl_models.core.parameters import Values
from ppl_models.execution.checkpoints import NOWHERE
from ppl_models.inference import laplace, nuts
from ppl_models.inference.convergence import FEWEST_DRAWS
from ppl_models.inference.protocol import Outcome
from ppl_models.topics import gibbs, joint
from ppl_models.topics.bound import BoundTopics
from ppl_models.topics.collapsed import em
from ppl_models.topics.parameters import DISTINCT

MAX_DRAWN_NUMBERS = 200_000_000
MAX_WORK = 20_000_000
# The most tokens for each nonzero count at which the tokens are sampled.
_MOST_REPEATS = 3
# So few tokens are cheap to sample, however often they repeat.
_FEW_TOKENS = 50_000


def _rivals(problem: BoundTopics, race: em.Race) -> list[Values]:
    """The distinct modes that might hold comparable mass, with their topics matched to the best's.

    A mode's height says little of its mass in many dimensions, so the margin grows with them.
    """
    margin, points = 5 * joint.n_coordinates(problem) ** 0.5, [joint.point_of(race.best)]
    labels, scores = problem.labels, race.scores
    for point in map(joint.point_of, race.finalists[1 : (scores > scores[0] - margin).sum()]):
        if all(labels.distance(point, other) > DISTINCT for other in points):
            order = labels.matching(point, points[0])
            proportions = point["proportions"][:, order]
            points.append(labels.reorder(point, order) | {"proportions": proportions})
    return points


def _sample(
    problem: BoundTopics,
    points: list[Values],
    rng: np.random.Generator,
    progress: bool | None,
    options: dict[str, Any],
) -> Outcome:
    """Run the sampler that suits the corpus, with chains that start at these ``points``."""
    corpus = problem.corpus
    by_gibbs = functools.partial(gibbs.nuts_within_gibbs, problem, points, rng, progress, **options)
    if corpus.n_tokens <= _MOST_REPEATS * corpus.nnz:
        return by_gibbs()
    outcome = joint.joint_nuts(problem, points, rng, progress, **options)
    is_full_run = options.get("draws", laplace.DRAWS) >= FEWEST_DRAWS and "warmup" not in options
    if outcome.report.converged or not is_full_run or corpus.n_tokens > _FEW_TOKENS:
        return outcome
    # A small learnt alpha makes a funnel with the proportions, which Gibbs integrates out.
    second = by_gibbs()
    return second if second.report.converged else outcome


@functools.wraps(nuts.fit_nuts, assigned=())
def fit_nuts(
    problem: BoundTopics, rng: np.random.Generator, progress: bool | None, **options: Any
) -> Outcome:
    """Take the options of the shared engine. The documents' proportions are not kept."""
    laplace.require_proper(problem, "NUTS")
    options = {name: value for name, value in options.items() if value is not None}
    nuts.check_options(options)
    corpus = problem.corpus
    chains, draws = options.get("chains", laplace.CHAINS), options.get("draws", laplace.DRAWS)
    require_room(
        "For NUTS, nonzero counts x topics",
        corpus.nnz * problem.model.n_topics,
        MAX_WORK,
        "Use method='em' or 'svi'.",
    )
    require_room(
        "For NUTS, chains x draws x topics x (documents + words)",
        chains * max(draws, 300) * joint.n_coordinates(problem),
        MAX_DRAWN_NUMBERS,
        "Use fewer draws, or method='em' or 'svi'.",
    )
    search = {name: options.pop(name, None) for name in ("n_starts", "init")}
    checkpoint = options.get("checkpoint", NOWHERE)
    race = em.race_starts(problem, rng, progress, chains, checkpoint=checkpoint, **search)
    outcome = _sample(problem, _rivals(problem, race), rng, progress, options)
    # The modes' masses are unknown. `TopicFit` names them from where the chains went instead.
    return outcome._replace(report=replace(outcome.report, climbs=race.climbs, mode_scores=()))
