"""Starts that give a label to the rows that a mode fits worst.

Starts are made from a sample of the rows, which can miss a rare group or an outlier. One pass over
all the rows finds them: they are far less likely than the tail of the other rows leads one to
expect.
"""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Float, Int

from ppl_models.core.kmeans import k_means
from ppl_models.core.parameters import Parameter, Values, nearest

type Rows = Int[np.ndarray, " chosen"]

# A row is a misfit if its surprise exceeds the level that this many rows would by chance.
_BY_CHANCE = 5
# Their total excess, in units of the tail's scale, must be this much. By chance it is 5, sd 3.
_WORTH_A_LABEL = 25.0
_MOST_MISFITS, _GROUPS = 1000, 6
# A label with under _RARE of the rows may be a broad one that hides a rare group. The _WORST rows
# are then tried as misfits, however well they are fitted.
_RARE, _WORST = 0.01, 50


class MisfitSource(Protocol):
    """What a family supplies. Rows are those of all its data, in any one order."""

    @property
    def parameters(self) -> Mapping[str, Parameter]: ...

    def row_log_densities(self, values: Values) -> Float[np.ndarray, " row"]:
        """How well each row is fitted; NaN for one that does not count."""

    def label_scores(self, values: Values) -> Float[np.ndarray, "sampled label"]:
        """The log density under each label of the rows from which starts are made."""

    def points_of(self, rows: Rows) -> Float[np.ndarray, "chosen feature"]:
        """Numbers of about unit scale on which to cluster these rows."""

    def fitted_to(self, rows: Rows, label: int) -> Values:
        """Return rough values of the parameters of ``label``, estimated from only these rows.

        They have the label as their first axis, and the other labels' entries do not matter.
        """

    def made_rare(self, values: Values, label: int, share: float) -> Values:
        """Return new weights, or their coefficients, that give ``label`` this share."""


class Reseeded(NamedTuple):
    """New ``starts``, and the total ``excess`` surprise of the misfits that prompted them."""

    excess: float
    starts: list[Values]


def misfits(
    log_densities: Float[np.ndarray, " row"], *, always: bool = False
) -> tuple[Rows, Float[np.ndarray, " chosen"]]:
    """Return the rows that are fitted much worse than chance explains, and their excess surprise.

    The surprise of a row, minus its log density, has a roughly exponential tail, whose scale is
    read from the 90th and 99th percentiles. With ``always``, the worst rows are given regardless.
    """
    surprise = -log_densities
    counted = surprise[np.isfinite(surprise)]
    if not len(counted):
        return np.zeros(0, int), np.zeros(0)
    lower, upper = np.quantile(counted[:: 1 + len(counted) // 100_000], [0.9, 0.99])
    scale = max((upper - lower) / np.log(10), 1)
    level = upper + scale * np.log(max(0.01 * len(counted) / _BY_CHANCE, 1))
    rows = np.flatnonzero((surprise > level) & np.isfinite(surprise))
    if (surprise[rows] - level).sum() < _WORTH_A_LABEL * scale:
        level = np.sort(counted)[-min(_WORST, len(counted))] if always else np.inf
        rows = np.flatnonzero((surprise > level) & np.isfinite(surprise))
    rows = rows[np.argsort(-surprise[rows], kind="stable")[:_MOST_MISFITS]]
    return rows, surprise[rows] - level


def spare_labels(scores: Float[np.ndarray, "row label"], most_loss: float) -> list[int]:
    """Return up to two labels whose rows the others could take over at least cost.

    A label's margin is how much better than the next it fits its median row. Merging two normals of
    margin ``m`` costs ``log(1 + m / 2) / 2 - log(2)`` a row, and a label is spare only if that
    comes to less than ``most_loss`` per row of ``scores``.
    """
    owner, labels = scores.argmax(1), range(scores.shape[1])
    second, first = np.sort(np.maximum(scores, -1e100), 1)[:, -2:].T
    shares = np.bincount(owner, minlength=len(labels)) / len(owner)
    margins = np.array(
        [np.median((first - second)[owner == k]) if shares[k] else 0 for k in labels]
    )
    losses = shares * (np.log1p(margins / 2) / 2 - np.log(2))
    # A label without rows here may hold a rare group.
    by_row = np.argsort(np.where(shares > 0, margins, np.inf)).tolist()
    ranked = dict.fromkeys([by_row[0], int((shares * margins).argmin()), by_row[1]])
    return [label for label in ranked if losses[label] < most_loss][:2]


def reseeded(source: MisfitSource, values: Values, rng: np.random.Generator) -> Reseeded:
    """Starts in which a spare label has moved to a group of the misfits, or to all of them."""
    log_densities, scores = source.row_log_densities(values), source.label_scores(values)
    counts = np.bincount(scores.argmax(1), minlength=scores.shape[1])
    rows, excess = misfits(log_densities, always=int(counts.min()) < _RARE * len(scores))
    if not len(rows):
        return Reseeded(0.0, [])
    # At best, each misfit would be fitted as well as the median row.
    gain = (np.nanmedian(log_densities) - log_densities[rows]).sum()
    spare = spare_labels(scores, gain / len(log_densities))
    if not spare:
        return Reseeded(0.0, [])
    group = k_means(source.points_of(rows), min(_GROUPS, len(rows)), rng, 5)
    worst = [rows[group == i] for i in np.argsort(-np.bincount(group, excess))[:2]]
    moves = [(worst[0], label) for label in spare]
    moves += [(others, spare[0]) for others in (*worst[1:], rows) if worst[1:] and len(others)]

    def moved(chosen: Rows, label: int) -> Values:
        start = {name: np.array(value) for name, value in values.items()}
        for name, value in source.fitted_to(chosen, label).items():
            start[name][label] = value[label]
        # Were the label to stay common, it would take in the other labels' tails at once.
        start |= source.made_rare(values, label, len(chosen) / len(log_densities))
        return nearest(source.parameters, start)

    return Reseeded(float(excess.sum()), [moved(*move) for move in moves])
