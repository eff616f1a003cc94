"""Undo label switching in a user's program, by the symmetries that were found in it."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Float, Int

from ppl_models.core.parameters import Values
from ppl_models.execution.mapping import count_draws, one_draw
from ppl_models.inference.alignment import Permutations
from ppl_models.inference.target import Target
from ppl_models.inference.turns import CircularSites
from ppl_models.programs.bound import BoundProgram
from ppl_models.programs.symmetries import Symmetry, SymmetrySearch, exchange

# The axes that carry one set of labels, by site; a list of those for several sets.
type LabelAxes = Mapping[str, int | tuple[int, ...]] | list[Mapping[str, int | tuple[int, ...]]]

_MOST_SWAPS = 12
# Log densities that are this close are equal, to the tolerance of a climb.
_SAME_DENSITY = 1e-4


@dataclass(frozen=True, eq=False)
class _KnownClasses(Permutations):
    """`Permutations` with given classes of exchangeable labels, for values already scaled."""

    checked: Int[np.ndarray, " label"] = field(default_factory=lambda: np.zeros(0, int))

    @functools.cached_property
    def classes(self) -> Int[np.ndarray, " label"]:
        return self.checked

    def _are_symmetries(self, orders: Int[np.ndarray, "order label"]) -> np.ndarray:
        return (self.checked[orders] == self.checked).all(1)

    def _pack(self, values: Values) -> Values:
        return {name: values[name] for name in self.axes}


class _LabelSet:
    """One `Symmetry`. A site that is mirrored gets a last axis, with its value for each label."""

    def __init__(self, symmetry: Symmetry, angles: Sequence[str]) -> None:
        self.symmetry, self._angles = symmetry, angles

    def _unfolded(self, draws: Values) -> Values:
        return {
            name: draws[name]
            if move.mirror is None
            else np.stack([draws[name], move.mirror - draws[name]], -1)
            for name, move in self.symmetry.moves.items()
        }

    def _folded(self, draws: Values) -> Values:
        moves = self.symmetry.moves
        return {n: x if moves[n].mirror is None else x[..., 0] for n, x in draws.items()}

    def permutations(self, draws: Values) -> Permutations:
        moves, classes = self.symmetry.moves, self.symmetry.classes
        axes = {
            name: move.axes + (draws[name].ndim - 1,) * (move.mirror is not None)
            for name, move in moves.items()
            if name in draws
        }

        def sort_keys(values: Values) -> Float[np.ndarray, "key label"]:
            keys = [
                np.moveaxis(values[name], axes[name][0], -1).reshape(-1, len(classes))
                / (np.ptp(values[name]) or 1)
                for name in self.symmetry.ordering
            ]
            return np.vstack([*keys, np.zeros(len(classes))])

        return _KnownClasses({}, axes, len(classes), sort_keys, checked=classes)

    def canonical(self, values: Values) -> Values:
        draws = one_draw(values)
        point = {name: value[0] for name, value in self._unfolded(draws).items()}
        ordered = self._folded(one_draw(self.permutations(draws).canonical(point)))
        return values | {name: value[0] for name, value in ordered.items()}

    def align(self, draws: Values, pivot: Values) -> tuple[Values, np.ndarray]:
        labels, unfolded = self.permutations(draws), self._unfolded(draws)
        scaled, target = {}, {}
        for name, center in self._unfolded(one_draw(pivot)).items():
            both = np.concatenate([center, unfolded[name]])
            if name in self._angles:
                both = np.stack([np.cos(both), np.sin(both)], -1)
            # How much a site's sorted entries vary is its noise, whatever order they are in.
            noise = np.sort(both.reshape(len(both), -1)).std(0).mean()
            both = both / (noise + 1e-3 * np.ptp(both) or 1)
            target[name], scaled[name] = both[0], both[1:]
        _, orders = labels.align(scaled, target)
        return draws | self._folded(labels.permute(unfolded, orders)), orders


class ProgramLabels(CircularSites):
    """The symmetries of a program: its sets of labels, and whole turns of its angles."""

    def __init__(self, bound: BoundProgram, target: Target, given: LabelAxes | None) -> None:
        super().__init__({n: f.value.shape for n, f in bound.program.sites.items() if f.is_angle})
        self._bound, self._target, self._given = bound, target, given

    @functools.cached_property
    def symmetries(self) -> list[Symmetry]:
        """The symmetries, found on first use so that the search overlaps with compilation."""
        search, given = SymmetrySearch(self._bound, self._target), self._given
        if given is None:
            return search.found()
        sets = given if isinstance(given, list) else [given]
        return [search.given(axes) for axes in sets if axes != {}]

    @functools.cached_property
    def _sets(self) -> list[_LabelSet]:
        return [_LabelSet(one, list(self.angles)) for one in self.symmetries if one.permutes]

    # `plot_alignment` reads the next four, which are of the first set of labels that is aligned.

    @property
    def n_labels(self) -> int:
        return len(self._sets[0].symmetry.classes)

    @property
    def names(self) -> tuple[int, ...]:
        return tuple(range(self.n_labels))

    @property
    def axes(self) -> dict[str, tuple[int, ...]]:
        moves = self._sets[0].symmetry.moves.items()
        return {n: move.axes for n, move in moves if move.mirror is None and len(move.axes) < 3}

    def permute(self, draws: Values, orders: Int[np.ndarray, "draw label"]) -> Values:
        return self._sets[0].permutations(draws).permute(draws, orders)

    def _completed(self, values: Values) -> Values:
        return {name: x[0] for name, x in self._bound.completed(one_draw(values)).items()}

    def canonical(self, values: Values) -> Values:
        for labels in self._sets:
            values = labels.canonical(values)
        return self._completed(values) if self._sets else values

    def align(self, draws: Values, pivot: Values) -> tuple[Values, np.ndarray]:
        """Align each set of labels in turn. Returns the draws, and each draw's permutation.

        The permutations of several sets are side by side, with each set numbered after the last.
        """
        orders = np.zeros((count_draws(draws), 0), int)
        for labels in self._sets:
            draws, own = labels.align(draws, pivot)
            orders = np.hstack([orders, own + orders.shape[1]])
        is_moved = (orders != np.arange(orders.shape[1])).any()
        return self._bound.completed(draws) if is_moved else draws, orders

    def distances(self, points: Sequence[Values], pivot: Values) -> np.ndarray:
        return np.array([self._distance(point, pivot) for point in points])

    def _distance(self, point: Values, pivot: Values) -> float:
        """The range of the log density over two aligned points and their midpoint.

        Points with equal densities that hold the same numbers differ by a symmetry that no axis
        shows, such as the exchange of two hidden chains. Their distance is 0, so they count as one
        mode.
        """
        aligned, _ = self.align(one_draw(self._bound.latent(point)), pivot)
        point = {name: value[0] for name, value in self._bound.latent(aligned).items()}
        point |= {name: each.near(point[name], pivot[name]) for name, each in self.angles.items()}
        a, b = self._target.unconstrain(point), self._target.unconstrain(pivot)
        ends = [self._target.evaluate(z, jacobian=True).value for z in (a, (a + b) / 2, b)]
        if not np.isfinite(ends).all():
            return np.inf
        x, y = (
            np.sort(np.concatenate([np.ravel(values[name]) for name in point]))
            for values in (point, pivot)
        )
        is_twin = abs(ends[0] - ends[2]) < _SAME_DENSITY and np.allclose(x, y, rtol=0.01, atol=0.01)
        return 0.0 if is_twin else float(np.ptp(ends))

    def swapped(self, values: Values, rng: np.random.Generator) -> list[Values]:
        """Starts in which two labels that the program tells apart have changed places."""
        starts = [
            symmetry.applied(self._bound.latent(values), exchange(len(symmetry.classes), i, j))
            for symmetry in self.symmetries
            for i, j in itertools.combinations(range(len(symmetry.classes)), 2)
            if symmetry.classes[i] != symmetry.classes[j]
        ]
        return [starts[i] for i in rng.permutation(len(starts))[:_MOST_SWAPS]]
