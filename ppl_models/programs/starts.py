"""Starting values for a user's program, which break the symmetry of its labels.

Nothing is known of what a program's sites mean. But whatever they are, a start can be had by
partitioning the data among the labels, and maximising the density with the labels held there.
"""

from dataclasses import replace

import numpy as np
from jaxtyping import Bool, Float, Int
from numpy.lib.stride_tricks import sliding_window_view

from ppl_models.core.errors import DataError, listed
from ppl_models.core.kmeans import k_means
from ppl_models.execution.runtime import on_device
from ppl_models.execution.workers import in_parallel
from ppl_models.inference import quasi_newton
from ppl_models.inference.target import Target
from ppl_models.programs import densities
from ppl_models.programs.bound import BoundProgram, HiddenFacts
from ppl_models.programs.densities import Tilts

N_STARTS = 12
# The log weight against each label but the one that a cell is given.
_AGAINST = -20.0
_ITERATIONS = 40
# Scores are averaged over this many steps to either side, since states persist.
_REACH = 4


def starting_vectors(
    bound: BoundProgram, target: Target, rng: np.random.Generator, count: int
) -> Float[np.ndarray, "start size"]:
    """Up to ``count`` starts from partitions of the data, or without labels from the prior."""
    if any(facts.size > 1 for facts in bound.structure.hidden.values()):
        jobs = [(_tilts(bound, i, rng), rng.uniform(-0.3, 0.3, target.size)) for i in range(count)]
        ends = in_parallel(lambda job: _climbed(target, *job), jobs)
        if possible := [z for z in ends if _is_possible(target, z)]:
            return np.array(possible)
    # The median of three draws is varied, yet rarely from a heavy tail.
    draws = bound.over(densities.prior_vector, rng.integers(2**31, size=3 * count))
    z = np.median(draws.reshape(3, count, -1), 0)
    # A vague prior's draws are far from any data, so every other start is near zero instead.
    z[1::2] = rng.uniform(-2, 2, z[1::2].shape)
    return z


def _is_possible(target: Target, z: np.ndarray) -> bool:
    return bool(np.isfinite(target.evaluate(z, jacobian=True).value))


def require_possible(bound: BoundProgram, target: Target, starts: np.ndarray) -> None:
    """Refuse a program whose density is zero at every start, and name the likely cause."""
    if any(_is_possible(target, z) for z in starts):
        return
    data = bound.of_data(densities.observations)
    holed = [name for name, (y, is_kept) in data.items() if (np.isnan(y) & is_kept).any()]
    remedy = (
        f"{listed(holed)} holds NaN: put it under handlers.mask, or give it an obs_mask."
        if holed
        else "Check that the data lies in its distributions' supports, and that no value of a "
        "discrete site makes a rate or a scale exactly zero."
    )
    raise DataError(f"The log density or its gradient is not finite at any start. {remedy}")


def _climbed(target: Target, tilts: Tilts, z: np.ndarray) -> np.ndarray:
    """Take a few quasi-Newton steps from ``z``, with the labels held in place by ``tilts``."""
    tilted = replace(target, data=target.data._replace(tilts=on_device(tilts)))
    return quasi_newton.approach(tilted, z, _ITERATIONS)[0]


def _tilts(bound: BoundProgram, number: int, rng: np.random.Generator) -> Tilts:
    """Tilts that hold the labels to the ``number``-th partition of the data.

    Where several hidden sites explain the same data, each partitions the residuals of those before
    it.
    """
    hidden, tilts = bound.structure.hidden, {}
    # Ascending labels suit an ordered site, or priors in order. Other programs need other orders.
    sizes = sorted({facts.size for facts in hidden.values()})
    orders = {size: rng.permutation(size) if number % 2 else np.arange(size) for size in sizes}
    residuals: dict[tuple[object, ...], np.ndarray] = {}
    names = list(hidden)
    for name in names[::-1] if number % 4 > 1 else names:
        facts = hidden[name]
        points, present = _features(bound, facts)
        points = residuals.get((facts.readers, facts.cells), points)
        labels = np.zeros(len(points), int)
        if present.any():
            labels[present] = _partition(points, present, facts, number, rng)
        counts = np.maximum(np.bincount(labels[present], minlength=facts.size), 1)
        means = np.eye(facts.size)[labels[present]].T @ points[present] / counts[:, None]
        residuals[facts.readers, facts.cells] = points - means[labels]
        labels = orders[facts.size][np.argsort(np.argsort(means[:, 0]))[labels]]
        against = present & (labels != np.arange(facts.size)[:, None])
        tilts[name] = (_AGAINST * against).reshape(facts.size, *facts.cells)
    return tilts


def _features(
    bound: BoundProgram, facts: HiddenFacts
) -> tuple[Float[np.ndarray, "cell feature"], Bool[np.ndarray, " cell"]]:
    """The standardised data that each cell of a hidden site explains, and which cells have any."""
    n_cells, columns = int(np.prod(facts.cells, dtype=int)), []
    for name in facts.readers:
        if name not in bound.observed:
            continue
        site, (values, present) = bound.program.sites[name], bound.observed[name]
        end = len(site.steps) + len(site.batch)
        axes = [0 if site.steps else end] * facts.has_steps + [end + p.dim for p in facts.plates]
        if tuple(values.shape[axis] for axis in axes if axis < values.ndim) == facts.cells:
            cells = np.moveaxis(np.where(present, values, np.nan), axes, range(len(axes)))
            columns.append(cells.reshape(n_cells, -1))
    if not columns:
        # Without data of its own, a site that is read by factors is partitioned at random.
        return np.zeros((n_cells, 1)), np.full(n_cells, bool(facts.readers))
    points = np.ma.masked_invalid(np.hstack(columns))
    # A single cell cannot be partitioned.
    present = ~np.ma.getmaskarray(points).all(1) & (n_cells > 1)
    return ((points - points.mean(0)) / points.std(0)).filled(0), present


def _partition(
    points: Float[np.ndarray, "cell feature"],
    present: Bool[np.ndarray, " cell"],
    facts: HiddenFacts,
    number: int,
    rng: np.random.Generator,
) -> Int[np.ndarray, " present"]:
    """Partition the cells. ``number`` chooses k-means, or cuts by level, spread or chance."""

    def smoothed(scores: np.ndarray) -> np.ndarray:
        if not facts.has_steps:
            return scores
        by_step = np.pad(scores.reshape(facts.cells[0], -1), [(_REACH, _REACH), (0, 0)], "edge")
        return sliding_window_view(by_step, 2 * _REACH + 1, 0).mean(-1).ravel()

    direction = rng.standard_normal((points.shape[1],))
    match number % 6:
        case 0 | 3:
            return k_means(points[present], facts.size, rng, 10 if number < 3 else 2)
        case 1:
            scores = points @ direction
        case 2:
            scores = smoothed((points**2).sum(1))
        case 4:
            scores = smoothed(points @ direction)
        case _:
            scores = smoothed(rng.standard_normal(len(points)))
    scores = scores[present] + 1e-9 * rng.standard_normal(present.sum())
    shares = rng.dirichlet(np.full(facts.size, 5.0))
    return np.searchsorted(np.quantile(scores, np.cumsum(shares)[:-1]), scores)
