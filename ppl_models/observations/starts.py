"""Starting values for channels, from a sample of the rows and a partition of them."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from ppl_models.core.kmeans import k_means
from ppl_models.core.outliers import bulk_of, drawn_in
from ppl_models.core.parameters import Values
from ppl_models.observations.arguments import Profile
from ppl_models.observations.channel import Channel, ChannelRows, Parameters
from ppl_models.observations.family import Observations
from ppl_models.regression.formulas import Design

# Outliers matter to a start once they multiply a column's sd by this.
_INFLATED = 1.5
# A column whose values are all within so many sds of its mean is not searched for outliers.
_NEAR = 3.0

# The label that each row is given.
type Owners = Int[np.ndarray, " row"]


class ChannelSample(NamedTuple):
    """Some rows of one channel. ``table`` is None if its density needs nothing but ``y``."""

    channel: Channel
    profile: Profile
    y: Observations
    table: ChannelRows | None

    @property
    def given(self) -> Values:
        return self.table.given if self.table else {}


def without_outliers(
    samples: Sequence[ChannelSample],
) -> tuple[tuple[Profile, ...], Bool[np.ndarray, " row"]]:
    """Profiles whose centre and spread no outlier has moved, and the rows that hold one."""
    profiles, outlying = [sample.profile for sample in samples], np.zeros(len(samples[0].y), bool)
    for i, sample in enumerate(samples):
        # Symbols and angles have no reach, and so no outliers either.
        if np.all(profiles[i].reach <= _NEAR * profiles[i].spread):
            continue
        bulk = bulk_of(sample.channel.family.points(sample.y, sample.given))
        inflated = (bulk.sd > 0) & (profiles[i].spread > _INFLATED * bulk.sd)
        profiles[i] = replace(
            profiles[i],
            center=np.where(inflated, bulk.center, profiles[i].center),
            spread=np.where(inflated, bulk.sd, profiles[i].spread),
        )
        outlying |= bulk.outlying
    return tuple(profiles), outlying


def features(samples: Sequence[ChannelSample]) -> Float[np.ndarray, "row feature"]:
    """Numbers of about unit scale on which to cluster the rows."""
    parts = []
    for sample in samples:
        own = drawn_in(sample.channel.family.features(sample.y, sample.given, sample.profile))
        # Labels that differ only in a slope stand apart in products with the covariates.
        designs = sample.table.designs.values() if sample.table else ()
        parts += [own, *(own[:, :1] * design[:, 1:5] for design in designs)]
    return np.hstack(parts)


def fitted_to_owners(
    samples: Sequence[ChannelSample],
    owned: Float[np.ndarray, "row label"],
    outlying: Bool[np.ndarray, " row"],
    parameters: Parameters,
    designs: Mapping[str, Design],
    rng: np.random.Generator,
) -> Values:
    """Rough values of the channels' parameters. ``owned`` is 1 at each row's label, and else 0."""
    # An outlier counts only for a label that mostly holds such rows.
    holds_outliers = (outlying - 0.5) @ owned > 0
    counts = ~outlying[:, None] | ((owned > 0) & holds_outliers)
    values: Values = {}
    for channel, profile, y, table in samples:
        # Blurring leaves every symbol possible under every label, so that EM can still move it.
        blur = rng.random(owned.shape) * (0.05 if channel.family.is_symbolic else 0.002)
        weights = (owned + blur / owned.shape[1]) * counts
        values |= channel.start(y, table, weights, profile, parameters, designs, rng)
    return values


def completed(parameters: Parameters, values: Values) -> Values:
    """A start with its fixed entries. What it lacks, such as random effects, is at its origin."""
    return {
        name: p.nearest(values[name]) if name in values else p.constrain(np.zeros(p.size))
        for name, p in parameters.items()
    }


def subject_levels(
    samples: Sequence[ChannelSample], n_subjects: int, parameters: Parameters
) -> Values:
    """Starts for the random intercepts and their sds, from each subject's overall level."""
    values = dict[str, np.ndarray]()
    for channel, profile, y, table in samples:
        if (
            table is None
            or not channel.with_effects
            or channel.family.is_circular
            or channel.family.is_symbolic
        ):
            continue
        members = table.subject[:, None] == np.arange(n_subjects)
        own = channel.family.guess(y, 1.0 * members, table.given, profile, None)
        for argument in channel.with_effects:
            predictor, link = (
                channel.predictors[argument],
                channel.family.arguments[argument].link,
            )
            if link is None or not predictor.random.intercept:
                continue
            offsets = link(own[argument])
            offsets = (offsets - offsets.mean(0))[:, None]
            sd, z = (parameters[name] for name in (predictor.sd, predictor.z))
            least = 0.01 * sd.constrain(np.zeros(sd.size))
            values[predictor.sd] = spread = sd.nearest(np.maximum(offsets.std(0), least))
            values[predictor.z] = z.nearest(offsets / np.where(spread > 0, spread, 1))
    return values


def agreeing(owner: Owners, known: Owners, n_labels: int) -> Owners:
    """Relabel ``owner`` to match the known labels best, and then put the known labels in.

    ``known`` is ``n_labels`` where the label is not known.
    """
    from scipy.optimize import linear_sum_assignment

    overlap = np.zeros((n_labels, n_labels + 1))
    np.add.at(overlap, (owner, known), 1)
    return np.where(known < n_labels, known, linear_sum_assignment(-overlap[:, :-1])[1][owner])


def rearranged_owners(
    samples: Sequence[ChannelSample],
    owner: Owners,
    n_labels: int,
    count: int,
    points: Callable[[], Float[np.ndarray, "row feature"]],
    rng: np.random.Generator,
) -> list[Owners]:
    """Partitions that differ from ``owner`` by one change that EM cannot make.

    Either whole symbols change label, or two labels merge and a third splits along ``points()``.
    """

    def merge_and_split(kept: int, spare: int, split: int) -> Owners:
        changed = np.where(owner == spare, kept, owner)
        rows = np.flatnonzero(changed == split)
        if len(rows) > 1:
            changed[rows[k_means(points()[rows], 2, rng, iterations=1) == 1]] = spare
        return changed

    symbolic = (sample.y[:, 0] for sample in samples if sample.channel.family.is_symbolic)
    moves = [(y, move) for y in symbolic for move in _symbol_moves(y, owner, n_labels)]
    owners = []
    for i in rng.permutation(len(moves))[: 3 * count]:
        y, move = moves[i]
        owners.append(np.select([y == symbol for symbol in move], list(move.values()), owner))
    pairs = rng.permutation(list(itertools.permutations(range(n_labels), 2)))
    for kept, spare in itertools.islice(itertools.cycle(pairs), count):
        owners.append(merge_and_split(kept, spare, (spare + rng.integers(1, n_labels)) % n_labels))
    return owners


def _symbol_moves(
    y: Float[np.ndarray, " row"], owner: Owners, n_labels: int
) -> list[dict[float, int]]:
    """New labels for the commonest symbols: one goes elsewhere, or two change places."""
    common = pd.Series(y).value_counts().index[:8]
    home = {symbol: int(np.bincount(owner[y == symbol]).argmax()) for symbol in common}
    singles = [
        {symbol: label} for symbol in common for label in range(n_labels) if label != home[symbol]
    ]
    return singles + [
        {a: home[b], b: home[a]} for a, b in itertools.combinations(common, 2) if home[a] != home[b]
    ]
