"""Undo label switching: permute the labels that the priors and fixed entries treat alike."""

import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from jax import Array
from jaxtyping import Float, Int

from ppl_models.core.parameters import Layout, Parameter, Simplex, Values, log_prior, nearest
from ppl_models.core.parameters.priors import Prior
from ppl_models.execution.mapping import count_draws, over_draws
from ppl_models.inference.ordering import rounded
from ppl_models.inference.protocol import Outcome

# Up to this many labels every permutation is examined, which also finds cyclic symmetries.
_FEW = 6
_PASSES = 5
_MOST_SWAPS = 12


def _log_prior(values: Values, parameters: Mapping[str, Parameter]) -> Array:
    return log_prior(parameters, values) + 0.0


@dataclass(frozen=True, eq=False)
class Permutations:
    """One set of ``n_labels`` exchangeable labels, which runs along the given ``axes``.

    ``sort_keys`` gives ``[key, label]`` numbers by which to order the labels, the first key
    deciding. ``custom`` names the parameters whose priors may tell labels apart, and ``names``
    are the labels as users see them. The data itself names the ``pinned`` ones, and some
    ``sets``, within which labels must stay.
    """

    parameters: Mapping[str, Parameter]
    axes: Mapping[str, tuple[int, ...]]
    n_labels: int
    sort_keys: Callable[[Values], Float[np.ndarray, "key label"]]
    custom: tuple[str, ...] = ()
    names: tuple[Hashable, ...] = ()
    pinned: tuple[int, ...] = ()
    sets: tuple[tuple[int, ...], ...] = ()

    @classmethod
    def along(
        cls,
        dims: Sequence[str],
        layout: Layout,
        parameters: Mapping[str, Parameter],
        priors: str | Mapping[str, Prior],
        sort_keys: Callable[[Values], Float[np.ndarray, "key label"]],
    ) -> Self:
        """The symmetry of the labels that run along ``dims``, under a model's ``priors=``."""
        axes = {
            name: tuple(i for i, dim in enumerate(own) if dim in dims)
            for name, own in layout.dims.items()
        }
        given = {} if isinstance(priors, str) else priors
        custom = tuple(name for name, prior in given.items() if not isinstance(prior, str))
        names = tuple(layout.coords[dims[0]])
        labelled = {name: own for name, own in axes.items() if own}
        return cls(parameters, labelled, len(names), sort_keys, custom, names)

    def permute(self, draws: Values, orders: Int[np.ndarray, "draw label"]) -> Values:
        """Label ``j`` of each result is label ``orders[draw, j]`` of that draw."""
        permuted = dict(draws)
        for name in self.axes.keys() & draws.keys():
            for axis in self.axes[name]:
                shape = [
                    len(orders),
                    *(self.n_labels if i == axis else 1 for i in range(draws[name].ndim - 1)),
                ]
                permuted[name] = np.take_along_axis(permuted[name], orders.reshape(shape), axis + 1)
        return permuted

    def reorder(self, values: Values, order: Int[np.ndarray, " label"]) -> Values:
        permuted = self.permute({name: value[None] for name, value in values.items()}, order[None])
        return {name: value[0] for name, value in permuted.items()}

    def _are_symmetries(self, orders: Int[np.ndarray, "order label"]) -> np.ndarray:
        """Mark the orders that keep pinned labels, fixed entries and priors as they are."""

        def permuted(values: Values, orders: np.ndarray) -> Values:
            return self.permute({name: value[None] for name, value in values.items()}, orders)

        fixed = {
            name: self.parameters[name].fixed
            for name in self.axes
            if not self.parameters[name].varies.all()
        }
        kept = (orders[:, self.pinned] == self.pinned).all(1)
        for members in self.sets:
            kept &= np.isin(orders[:, members], members).all(1)
        for i in range(0, len(orders) if fixed else 0, 64):
            for name, moved in permuted(fixed, orders[i : i + 64]).items():
                same = self.parameters[name].same(moved, fixed[name], 1e-12)
                kept[i : i + 64] &= same.reshape(len(same), -1).all(1)
        custom = {
            name: self.parameters[name]
            for name in self.custom
            if name in self.axes and self.parameters[name].size
        }
        if custom and kept.sum() > 1:
            rng = np.random.default_rng(0)
            probe = {name: p.constrain(rng.standard_normal(p.size)) for name, p in custom.items()}
            scores = over_draws(_log_prior, permuted(probe, orders[kept]), custom)
            kept[kept] = np.isclose(scores, scores[0], rtol=1e-12, atol=1e-10)
        return kept

    @functools.cached_property
    def _allowed(self) -> Int[np.ndarray, "order label"]:
        """Every symmetry, the identity first; for few labels only."""
        orders = np.array(list(itertools.permutations(range(self.n_labels))))
        return orders[self._are_symmetries(orders)]

    def swaps(self) -> Int[np.ndarray, "pair label"]:
        """The identity, then every exchange of two labels."""
        pairs = [(0, 0), *itertools.combinations(range(self.n_labels), 2)]
        orders = np.tile(np.arange(self.n_labels), (len(pairs), 1))
        for order, (i, j) in zip(orders, pairs, strict=True):
            order[[i, j]] = j, i
        return orders

    @functools.cached_property
    def classes(self) -> Int[np.ndarray, " label"]:
        """For each label, the lowest one with which it can be exchanged."""
        if not (self.custom or self.pinned or self.sets) and all(
            self.parameters[name].varies.all() for name in self.axes
        ):
            return np.zeros(self.n_labels, int)
        orders = self.swaps()
        return orders[self._are_symmetries(orders)].min(0)

    def _match(self, cost: Float[np.ndarray, "draw place label"]) -> Int[np.ndarray, "draw place"]:
        """Return the allowed assignment of labels to places that has the least total cost."""
        if self.n_labels <= _FEW:
            totals = np.sum(
                [cost[:, place, labels] for place, labels in enumerate(self._allowed.T)], 0
            )
            return self._allowed[totals.argmin(1)]
        from scipy.optimize import linear_sum_assignment

        cost = np.where(self.classes[:, None] == self.classes, cost, np.inf)
        return np.array([linear_sum_assignment(matrix)[1] for matrix in cost])

    def _pack(self, values: Values) -> Values:
        return {
            name: self.parameters[name].pack(values[name])
            for name in self.axes
            if self.parameters[name].size
        }

    def features(self, draws: Values) -> Float[np.ndarray, "draw label feature"]:
        """Scale-free numbers that describe each label, whatever the order of the others."""
        parts = [np.zeros((count_draws(draws), self.n_labels, 1))]
        for name, packed in self._pack(draws).items():
            axes = self.axes[name]
            packed = np.moveaxis(packed, [axis + 1 for axis in axes], range(1, len(axes) + 1))
            views = (
                [packed]
                if len(axes) == 1
                else [np.einsum("dkk...->dk...", packed), packed.mean(1), packed.mean(2)]
            )
            parts += [view.reshape(len(view), self.n_labels, -1) for view in views]
        return np.concatenate(parts, -1)

    @staticmethod
    def _cost(
        features: np.ndarray, means: np.ndarray, precisions: np.ndarray
    ) -> Float[np.ndarray, "draw place label"]:
        """Return the squared distance of each label from each place's mean, up to a constant."""
        return (features**2 @ precisions.T - 2 * features @ (means * precisions).T).swapaxes(1, 2)

    def align(self, draws: Values, pivot: Values) -> tuple[Values, np.ndarray]:
        """Match to the pivot, then repeatedly to the mean and variance of the matched draws."""
        features = self.features(draws)
        means = self.features({name: value[None] for name, value in pivot.items()})[0]
        middle = means.mean(0)
        features, means = features - middle, means - middle
        has_spread, precisions = len(features) >= 20, np.ones_like(means)
        if has_spread:
            # Sorting shows how noisy each feature is, whatever the labels. Without that, one that
            # the data says little about would decide the first matching.
            precisions /= np.sort(features, 1).var(0).mean(0) + 1e-12
        orders = self._match(self._cost(features, means, precisions))
        for _ in range(_PASSES if has_spread else 0):
            matched = np.take_along_axis(features, orders[..., None], 1)
            variances = matched.var(0)
            # One label's feature that barely varies must not outweigh all the others.
            variances += 0.1 * variances.mean(0) + 1e-12
            before, orders = (
                orders,
                self._match(self._cost(features, matched.mean(0), 1 / variances)),
            )
            if (orders == before).all():
                break
        return self.permute(draws, orders), orders

    def canonical(self, values: Values) -> Values:
        return self.reorder(values, self.order(values))

    def order(self, values: Values) -> Int[np.ndarray, " label"]:
        """The symmetry that comes closest to sorting the labels by their `sort_keys`."""
        ranks = np.argsort(np.lexsort(rounded(self.sort_keys(values))[::-1]))
        # Each place outweighs all later ones where that decides which symmetry is taken.
        weights = (self.n_labels if self.n_labels <= _FEW else 1.05) ** -np.arange(
            self.n_labels, dtype=float
        )
        return self._match(np.outer(weights, ranks)[None])[0]

    def distances(self, points: Sequence[Values], pivot: Values) -> Float[np.ndarray, " point"]:
        every = {name: np.array([point[name] for point in (*points, pivot)]) for name in pivot}
        features = self.features(every)
        features -= features[-1].mean(0)
        orders = self._match(self._cost(features, features[-1], np.ones_like(features[-1])))
        orders[-1] = np.arange(self.n_labels)
        matched, gaps = self.permute(every, orders), np.zeros(len(points))
        for name, p in self.parameters.items():
            packed = p.pack(matched[name]).reshape(len(orders), -1)
            gap = np.abs(packed[:-1] - packed[-1]).max(1)
            if not isinstance(p, Simplex):
                # Estimates that are running off to infinity differ only in how far they have got.
                edge = np.broadcast_to(p.at_boundary(matched[name]), matched[name].shape)
                runaway = edge.reshape(len(orders), -1).any(1)
                gap[runaway[:-1] | runaway[-1]] = 0
            gaps = np.maximum(gaps, gap)
        return gaps


def in_order(labels: Permutations, outcome: Outcome) -> Outcome:
    """An engine's outcome, with its labels sorted by the estimate that it reports."""
    values, draws, report = outcome
    order = labels.order(values)
    if draws is not None:
        draws = dict(draws)
        for name in labels.axes.keys() & draws.keys():
            for axis in labels.axes[name]:
                draws[name] = np.take(draws[name], order, axis + 2)
    if report.orders is not None and report.orders.size:
        # The labels of any inner layers follow, and stay where they are.
        places = np.r_[order, len(order) : report.orders.shape[-1]]
        report = replace(report, orders=report.orders[..., places])
    return Outcome(labels.reorder(values, order), draws, report)


def swapped_starts(labels: Permutations, values: Values, rng: np.random.Generator) -> list[Values]:
    """Starts in which two labels that the priors tell apart have changed places."""
    if labels.n_labels > _MOST_SWAPS or labels.pinned:
        return []
    swaps = [s for s in labels.swaps()[1:] if (labels.classes[s] != labels.classes).any()]
    chosen = rng.permutation(len(swaps))[:_MOST_SWAPS]
    return [nearest(labels.parameters, labels.reorder(values, swaps[i])) for i in chosen]
