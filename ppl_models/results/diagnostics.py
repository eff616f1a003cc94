"""The checks behind `Fit.diagnose`: of the engine's run, and of the estimate itself."""

from collections.abc import Iterator

import numpy as np

from ppl_models.core.errors import listed, percent
from ppl_models.core.parameters import Values, collapsed
from ppl_models.core.parameters.smoothness import smoothnesses
from ppl_models.execution.progress import progress_bar
from ppl_models.execution.workers import Pacer
from ppl_models.inference import em
from ppl_models.inference.climb import Climb
from ppl_models.inference.convergence import ESS_PER_CHAIN, R_HAT_LIMIT, mixing
from ppl_models.inference.laplace import COMPARABLE
from ppl_models.inference.protocol import Report
from ppl_models.inference.reduction import degrees_of_freedom
from ppl_models.inference.svi import K_HAT_LIMIT
from ppl_models.regression.splines import DEFAULT_SIZE
from ppl_models.results.findings import Finding
from ppl_models.results.protocol import ModelProblem, Reportable

# Labels whose confusion is below this are well separated.
_SEPARATED = 0.03
# The share of a smooth's basis that its degrees of freedom may use.
_NEARLY_ALL = 0.95


def of_run(
    problem: Reportable, values: Values, draws: Values | None, report: Report
) -> Iterator[Finding]:
    """The checks that are cheap enough to make on every fit."""
    yield from problem.findings()
    if report.method == "nuts" and draws is not None:
        yield from _of_chains(draws, report)
    elif not report.converged:
        capped = report.n_iter >= report.options["max_iter"]
        yield Finding(
            "not_converged",
            True,
            f"{report.method.upper()} "
            f"{'reached its cap of' if capped else 'could go no further after'} {report.n_iter} "
            "iterations without converging.",
            "Raise max_iter, and leave tol above zero."
            if capped
            else "Try another seed, or stronger priors.",
        )
    if report.pareto_k is not None:
        yield from _of_guide(report.pareto_k, report)
    gaps = [report.mode_scores[0] - score for score in report.mode_scores[1:]]
    gaps = [gap for gap in gaps if gap < -np.log(COMPARABLE)]
    if gaps and report.method != "nuts":
        yield Finding(
            "modes",
            report.method == "svi",
            f"There are {len(gaps) + 1} distinct modes of comparable "
            f"{'height' if draws is None else 'mass'}, "
            f"the second only {abs(gaps[0]):.2g} lower on the log scale, and this fit describes "
            "one of them.",
            "Use method='nuts' to see each, or let priors= or fixed= choose between them.",
        )
    if spikes := collapsed(problem.parameters, values):
        yield Finding(
            "collapsed",
            True,
            f"{listed(spikes)} has shrunk to its floor on tied values, so the likelihood is "
            "inflated.",
            "Fit a smaller model, or treat the repeated value as missing or as a category.",
        )


def _of_guide(k_hat: float, report: Report) -> Iterator[Finding]:
    remedy = "Use method='nuts'" + (
        "." if report.options.get("guide") == "full_rank" else ", or guide='full_rank'."
    )
    if not k_hat <= K_HAT_LIMIT:
        # k-hat reads the shape of the weights' tail, and so is high even when they are nearly
        # equal.
        close = 0.8 < report.efficiency < 1
        verdict = (
            "matches the bulk of the posterior but not its far tails"
            if close
            else "fits the posterior poorly"
        )
        yield Finding(
            "pareto_k",
            not close,
            f"The guide {verdict}: Pareto k-hat is {k_hat:.3f}, above {K_HAT_LIMIT}.",
            remedy,
        )
    if report.narrowness < 0.7:
        yield Finding(
            "narrow_guide",
            True,
            f"The guide misses correlations, so some sds are only {report.narrowness:.0%} of what "
            "the curvature implies.",
            remedy,
        )


def _of_chains(draws: Values, report: Report) -> Iterator[Finding]:
    mixed, stats, options = mixing(draws), report.sample_stats, report.options
    chains, total = options["chains"], stats["diverging"].size
    if len(report.mode_scores) > 1:
        masses = np.exp(np.array(report.mode_scores) - report.mode_scores[0])
        chain_modes = np.array(report.chain_modes)
        shares = "; ".join(
            f"mode {i + 1}: about {mass / masses.sum():.0%} of the mass, chains "
            f"{np.flatnonzero(chain_modes == i).tolist()}"
            for i, mass in enumerate(masses)
        )
        apart = mixed.r_hat >= R_HAT_LIMIT or len(masses) > chains
        yield Finding(
            "modes",
            apart,
            f"The posterior has {len(masses)} distinct modes that are not relabellings of each "
            f"other ({shares}), and the chains {'do not mix well' if apart else 'move freely'} "
            "between them.",
            "Summarise each mode's chains alone, or let priors= or fixed= choose one."
            if apart
            else "Look at the marginal densities before quoting means.",
        )
    if not mixed.r_hat < R_HAT_LIMIT:
        yield Finding(
            "r_hat",
            True,
            f"The chains disagree: R-hat is {mixed.r_hat:.3f} for {mixed.r_hat_of!r}, and should "
            f"be under {R_HAT_LIMIT}.",
            "Take more draws; if that does not help, fit a smaller model or use stronger priors.",
        )
    if mixed.ess < ESS_PER_CHAIN * chains:
        yield Finding(
            "ess",
            True,
            f"The effective sample size is {int(mixed.ess)} for {mixed.ess_of!r} over all chains, "
            f"and should be at least {ESS_PER_CHAIN * chains}, which is {ESS_PER_CHAIN} per chain.",
            "Take more draws.",
        )
    if divergences := int(stats["diverging"].sum()):
        yield Finding(
            "divergences",
            True,
            f"{divergences} of {total} transitions diverged, so part of the posterior may be "
            "missed.",
            "Use target_accept=0.99, or stronger priors.",
        )
    fraction = float(((np.diff(stats["energy"]) ** 2).mean(1) / stats["energy"].var(1)).min())
    if fraction < 0.3:
        yield Finding(
            "energy",
            True,
            f"The chains explore the energy slowly: E-BFMI is {fraction:.3f}, under 0.3.",
            "Use stronger priors on scales, or reparameterise the model.",
        )
    if (deep := (stats["tree_depth"] >= options["max_tree_depth"]).mean()) > 0.05:
        yield Finding(
            "tree_depth",
            False,
            f"{deep:.0%} of transitions reached the maximum tree depth, which wastes time.",
            "Raise max_tree_depth, or look for parameters that the data cannot tell apart.",
        )


def of_estimate(problem: Reportable, values: Values, report: Report) -> Iterator[Finding]:
    """Notes on what was estimated. Some need a few passes over the data."""
    if report.relabelled > 0:
        yield Finding(
            "label_switching",
            False,
            f"Labels switched in {percent(report.relabelled)} of the draws, and were put back in "
            "order.",
            "Nothing needs doing, but such labels are hard to tell apart: read them with care.",
        )
    on_edge = {name: p.at_boundary(values[name]) for name, p in problem.parameters.items()}
    edge = [entry for name in on_edge for entry in _entries(problem, name, on_edge[name])]
    if edge:
        is_flat = any(p.is_flat and on_edge[name].any() for name, p in problem.parameters.items())
        yield Finding(
            "boundary",
            False,
            f"{listed(edge, 6)} {'is' if len(edge) == 1 else 'are'} on the boundary of the "
            "parameter space, where standard errors mislead.",
            f"Use {"priors='weak'" if is_flat else 'a family that suits the data'}, or hold such "
            "entries with fixed=.",
        )
    if problem.has_rows and problem.engines is None:
        yield from _of_smooths(problem, values)
    # A mean over several modes describes none of them.
    if isinstance(problem, ModelProblem) and len(set(report.chain_modes)) < 2:
        yield from _of_labels(problem, values) if problem.has_rows else [unchecked(problem)]


def _entries(problem: Reportable, name: str, chosen: np.ndarray) -> list[str]:
    """The names of a parameter's ``chosen`` entries, as the summary has them."""
    parameter = problem.parameters[name]
    return problem.layout.entries(name, parameter.without_copies(chosen), parameter.shared_entries)


def _of_smooths(problem: Reportable, values: Values) -> Iterator[Finding]:
    named, full = smoothnesses(problem.parameters), []
    for name, used in degrees_of_freedom(problem, values).items():
        # A few functions are all that a covariate with few values has, or that the user wanted.
        sizes = named[name].sizes
        full += _entries(problem, name, (used > _NEARLY_ALL * sizes) & (sizes >= DEFAULT_SIZE))
    if full:
        yield Finding(
            "small_basis",
            False,
            f"The smooth of {listed(full, 6)} uses nearly all of its basis functions, so the curve "
            "may have more detail than they can show.",
            "Compare a fit with more, as in s(x, k=40).",
        )


def unchecked(problem: ModelProblem) -> Finding:
    """Return the note that the labels could not be checked, for lack of the training data."""
    return Finding(
        "unchecked",
        False,
        f"Without the data, empty and duplicate {problem.label_noun}s were not looked for.",
        "Diagnose the fit before saving it, or fit a sample in memory.",
    )


def _of_labels(problem: ModelProblem, values: Values) -> Iterator[Finding]:
    if problem.labels.n_labels == 1:
        return
    noun, labels, overlap = problem.label_noun, problem.labels, problem.overlap(values)
    counts = overlap.sum(1)
    empty = counts < min(max(2, 0.005 * counts.sum()), 5, 0.3 * counts.mean())
    for label in np.flatnonzero(empty):
        # Rows that a label shares with no other are far from all the rest.
        has_outliers = overlap[label, label] > max(0.99 * counts[label], 0.9)
        yield Finding(
            "empty",
            False,
            f"{noun.capitalize()} {labels.names[label]!r} is "
            f"{'nearly ' * bool(has_outliers)}empty: it accounts for {counts[label]:.1f} of "
            f"{counts.sum():.0f} observations.",
            f"They may be outliers: check them, then mark them missing or add a {noun} for them."
            if has_outliers
            else f"Fit fewer {noun}s.",
        )
    pairs, price = _confused_pairs(overlap, labels.classes, empty), _price_of_a_label(problem)
    full = _merged_log_likelihood(problem, values, 0, 0) if pairs else 0
    for i, j in pairs:
        loss = full - _merged_log_likelihood(problem, values, i, j)
        if loss < price:
            yield Finding(
                "duplicate",
                False,
                f"{noun.capitalize()}s {labels.names[i]!r} and {labels.names[j]!r} are near "
                "duplicates, so one could be left empty: merging them costs only "
                f"{max(loss, 0):.1f} in log-likelihood.",
                f"Fit fewer {noun}s, or compare sizes with ppl.select.",
            )


def _confused_pairs(
    overlap: np.ndarray, classes: np.ndarray, empty: np.ndarray
) -> list[tuple[int, int]]:
    """Each label with the exchangeable one that claims most of its rows, unless well separated.

    The confusion of two labels is 1 if they are identical. For two normals it is 0.2 at three sds
    apart, and 0.02 at five.
    """
    inverse = 1 / np.maximum(overlap.sum(1), 1e-300)
    comparable = (classes[:, None] == classes) & ~empty & ~empty[:, None]
    confusion = overlap * (inverse[:, None] + inverse) * comparable
    np.fill_diagonal(confusion, 0)
    closest = enumerate(confusion.argmax(1).tolist())
    return sorted({(min(i, j), max(i, j)) for i, j in closest if confusion[i, j] > _SEPARATED})


def _price_of_a_label(problem: ModelProblem) -> float:
    """The log-likelihood that a label must add: more than chance would, or than BIC charges.

    A surplus label goes wherever the noise suits it best, and so gains about 1 for each of its
    parameters, which is twice what a regular parameter gains.
    """
    size = problem.n_parameters / problem.labels.n_labels
    return min(1.3 * size + 6, size * np.log(max(problem.n_observations, 2)) / 2)


def _merged_log_likelihood(problem: ModelProblem, values: Values, i: int, j: int) -> float:
    """The log-likelihood after some EM steps that keep labels ``i`` and ``j`` identical."""
    assert problem.em_step is not None
    labels = problem.labels
    order, bar = np.arange(labels.n_labels), progress_bar(False, "")
    order[[i, j]] = j, i
    for _ in range(12 if i != j else 1):
        swapped = labels.reorder(values, order)
        values = {
            name: p.unpack((p.pack(values[name]) + p.pack(swapped[name])) / 2)
            for name, p in problem.parameters.items()
        }
        climb = Climb(problem.em_step, problem.em_data, values, em.Controls(0).typed(), Pacer(1))
        values, _, log_likelihoods, _ = climb.run_to(1, bar)
    return float(log_likelihoods[0])
