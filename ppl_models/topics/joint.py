"""MAP and NUTS: the program's density over parameters and proportions, in coordinates that suit it.

A row of probabilities is a row of weights g over their total S, with log g = x - exp(-x). S is
independent of the row, and Gamma-distributed about its number of tokens, so that the weights behave
like independent Gamma variables. The exp(-x) draws in the long left tail that a small Dirichlet
concentration gives log g, which would otherwise cost very long trajectories.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln
from jaxtyping import Float
from scipy.special import wrightomega

from ppl_models.core.arrays import namespace
from ppl_models.core.errors import require_room
from ppl_models.core.parameters import Parameter, Values
from ppl_models.core.parameters.base import Numbers
from ppl_models.execution.checkpoints import NOWHERE, Checkpoint
from ppl_models.execution.progress import progress_bar
from ppl_models.execution.runtime import on_device
from ppl_models.inference import nuts, quasi_newton
from ppl_models.inference.curvature import Gaussian
from ppl_models.inference.point import check_limits
from ppl_models.inference.protocol import GaussianMode, Labels, Modes, Outcome, Problem, Report
from ppl_models.inference.search import MAX_ITER
from ppl_models.inference.target import Density, Target
from ppl_models.topics import programs
from ppl_models.topics.bound import BoundTopics
from ppl_models.topics.collapsed import em
from ppl_models.topics.collapsed.climb import CollapsedClimb
from ppl_models.topics.parameters import with_log_prior
from ppl_models.topics.smoothing import PrevalenceSmooths, learns_smoothness

MAX_MAP_COORDINATES = 5_000_000
# With more coordinates than this, a run has a fixed length and is never repeated.
_LARGE = 4000
_FIXED_RUN: dict[str, Any] = {"warmup": 300, "target_accept": 0.8, "max_tree_depth": 6}
_ROWS = ("topics", "proportions")


class JointData(NamedTuple):
    """``totals`` holds, for the topics and the proportions, the Gamma shape of each row's S."""

    prepared: programs.TopicData
    totals: dict[str, np.ndarray]


def _log_weights(x: Numbers) -> tuple[Numbers, Numbers]:
    """Return log g and its slope."""
    tail = namespace(x).exp(-x)
    return x - tail, 1 + tail


def _dirichlet_rows(
    x: Array, free: Numbers, concentration: Numbers, total: Numbers, jacobian: Numbers
) -> tuple[Float[Array, "row entry"], Array]:
    """Rows of shares, and their unnormalised Dirichlet density as one of log g, or of ``x``."""
    logs, slopes = _log_weights(x)
    weights = jnp.where(free, jnp.exp(logs), 0)
    size = jnp.where(jnp.any(free, -1), weights.sum(-1), 1)
    log_size = jnp.log(size)
    # A fixed entry's coordinate is idle, and only needs a proper density.
    entries = jnp.where(
        free, concentration * (logs - log_size[:, None]) + jacobian * jnp.log(slopes), -(x**2) / 2
    )
    sizes = total * (log_size - jnp.log(total) + 1) - size
    return weights / size[:, None], entries.sum() + sizes.sum()


class JointDensity(Density):
    """The log density of the parameters and the proportions, with the tokens' topics summed out.

    Without the Jacobian, its mode is that of the logits of every row, as in collapsed EM.
    """

    def terms(self, z: Array, data: JointData, jacobian: Numbers) -> tuple[Array, Array]:
        parts, parameters = self.split(z), data.prepared.parameters
        others = {name: part for name, part in parts.items() if name not in _ROWS}
        values, density = with_log_prior(parameters, others, jacobian)
        if "topics" in parts:
            p = programs.conditional_priors(parameters, values)["topics"]
            concentration = 0.0 if p.is_flat else p.concentration
            shares, prior = _dirichlet_rows(
                parts["topics"], p.varies, concentration, data.totals["topics"], jacobian
            )
            values["topics"] = jnp.where(p.varies, p.remainder * shares, p.fixed)
            density += prior + p.constant
        alpha, x = programs.alpha_of(values, data.prepared), parts["proportions"]
        proportions, prior = _dirichlet_rows(
            x, np.ones(1, bool), alpha, data.totals["proportions"], jacobian
        )
        density += prior + len(x) * (gammaln(alpha.sum(-1)) - gammaln(alpha).sum(-1)).mean()
        words, responses = programs.log_likelihoods(values, proportions, data.prepared)
        log_likelihood = words.sum() + responses.sum()
        return density + log_likelihood, log_likelihood


def _sites(problem: BoundTopics) -> tuple[tuple[str, tuple[int, ...]], ...]:
    sites = [
        (name, p.shape if name == "topics" else (p.size,))
        for name, p in problem.parameters.items()
        if p.size
    ]
    return *sites, ("proportions", (len(problem.corpus), problem.model.n_topics))


def n_coordinates(problem: BoundTopics) -> int:
    """The length of the vector of parameters and proportions."""
    return sum(int(np.prod(shape)) for _, shape in _sites(problem))


def point_of(climb: CollapsedClimb) -> Values:
    """The parameters and the proportions at which a climb ended."""
    return climb.values() | {"proportions": climb.proportions()}


def joint_target(problem: BoundTopics, point: Values) -> Target:
    """Build the joint density. The numbers of tokens at the mode ``point`` scale the weights."""
    parameters, lengths = problem.parameters, problem.corpus.lengths
    topics, proportions = parameters["topics"], point["proportions"]
    smoothing = 0 if topics.is_flat else topics.concentration * point.get("beta", 1)
    totals = {
        "topics": lengths @ proportions + (topics.varies * smoothing).sum(1) + 2,
        "proportions": lengths + problem.concentrations(point).sum(1) + 2,
    }
    density = JointDensity(programs.program, _sites(problem))
    sds = dict.fromkeys(parameters, 2 * len(lengths) ** -0.5)
    sds["beta"] = np.prod(topics.shape) ** -0.5
    if problem.responses:
        labelled = problem.observed.any(1)
        noise = problem.responses.sd / parameters["coef"].unit
        sds["coef"] = (1 + ((proportions**2).T @ labelled)[:, None] / noise**2) ** -0.5
        sds["sigma"] = sds["level_width"] = (1 + labelled.sum()) ** -0.5

    def constrain(z: np.ndarray) -> Values:
        parts = density.split(z)
        return {
            name: p.nearest(np.exp(_log_weights(parts[name])[0]))
            if name == "topics" and p.size
            else p.constrain(parts.get(name, z[..., :0]))
            for name, p in parameters.items()
        }

    def coordinates(name: str, value: np.ndarray) -> np.ndarray:
        if name not in _ROWS:
            return parameters[name].unconstrain(value)
        shares = value / topics.remainder if name == "topics" else value
        logs = np.log(np.maximum(shares * totals[name][:, None], 1e-12))
        x = logs + wrightomega(-logs)
        return (x * topics.varies if name == "topics" else x).ravel()

    def scales(z: np.ndarray) -> np.ndarray:
        def of(name: str, x: np.ndarray) -> np.ndarray:
            if name not in _ROWS:
                p = parameters[name]
                return np.broadcast_to(sds[name], p.shape).ravel()[p.index]
            logs, slopes = _log_weights(x)
            return ((np.exp(logs) * slopes**2 + 0.5) ** -0.5).ravel()

        return np.concatenate([of(name, x) for name, x in density.split(z).items()])

    def unconstrain(values: Values) -> np.ndarray:
        return np.concatenate([coordinates(name, values[name]) for name, _ in density.sites])

    data = on_device(JointData(problem.prepared._replace(tokens=None), totals))
    return Target(density, data, constrain, unconstrain, widest=30.0, scales=scales)


def fit_map(
    problem: BoundTopics,
    rng: np.random.Generator,
    progress: bool | None,
    *,
    n_starts: int | None = None,
    max_iter: int = MAX_ITER,
    tol: float = 1e-8,
    init: Any = None,
    checkpoint: Checkpoint = NOWHERE,
) -> Outcome:
    """L-BFGS from EM's estimate. The other parameters stay there: their joint mode overfits."""
    check_limits(max_iter, tol)
    size, remedy = n_coordinates(problem), "Use method='em' or 'svi'."
    require_room("For MAP, topics x (documents + words)", size, MAX_MAP_COORDINATES, remedy)
    _, climbs, _, best = em.race_starts(
        problem, rng, progress, n_starts=n_starts, init=init, checkpoint=checkpoint
    )
    point = point_of(best)
    target = joint_target(
        problem.fixing(point, [name for name in point if name not in _ROWS]), point
    )
    z = target.unconstrain(point)
    gain = tol * max(1, abs(target.evaluate(z, jacobian=False).value))
    with progress_bar(progress, "MAP") as bar:
        end = quasi_newton.climb(
            target, z, jacobian=False, gain=gain, max_iter=max_iter, bar=bar, checkpoint=checkpoint
        )
    values, objectives, _, converged = end.as_mode(target)
    history = objectives[1:] if len(objectives) > 1 else objectives
    options = {"max_iter": max_iter, "tol": tol}
    return Outcome(
        values, None, Report("map", converged, len(history), history, options, None, climbs)
    )


@dataclass(eq=False)
class _JointProblem(Problem):
    """What the shared sampler is given: the joint density, with its modes already found."""

    target: Target
    labels: Labels
    parameters: Mapping[str, Parameter]
    modes: Modes | None


def _mode(problem: BoundTopics, target: Target, point: Values) -> GaussianMode:
    """Where chains start, with a first guess at the posterior's scales."""
    assert target.scales is not None
    decoupling = None
    if learns_smoothness(problem.parameters):
        counts = point["proportions"] * problem.corpus.lengths[:, None]
        smooths = PrevalenceSmooths(problem.parameters, jacobian=True)
        places = target.density.split(np.arange(target.size))
        point, decoupling = smooths.for_sampling(point, problem.terms, counts, places)
    z = target.unconstrain(point)
    scales = target.scales(z)
    if decoupling:
        scales[decoupling.sds] = 0.7
        scales[decoupling.basis] = np.linalg.norm(decoupling.whitening, axis=0) ** -1
    return GaussianMode(Gaussian(z, scales, np.zeros((0, target.size))), 0.0, decoupling)


def joint_nuts(
    problem: BoundTopics,
    points: Sequence[Values],
    rng: np.random.Generator,
    progress: bool | None,
    **options: Any,
) -> Outcome:
    """Run the shared sampler on the joint density, with a chain at each of the ``points``."""
    target = joint_target(problem, points[0])
    modes = Modes([_mode(problem, target, point) for point in points], points[0], [])
    joint = _JointProblem(target, problem.labels, problem.parameters, modes)
    usual = _FIXED_RUN if target.size > _LARGE else {}
    return nuts.fit_nuts(joint, rng, progress, **(usual | options))
