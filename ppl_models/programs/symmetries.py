"""Find which axes of a program's sites carry its labels, and check which exchanges are allowed.

Exchanging two labels moves the values of a hidden site and the entries of some continuous sites.
The search starts where every site treats all labels alike, gives one site after another random
values, and keeps the ways of moving it under which no factor changes. Whatever it finds, or is
given, is then checked against the density itself.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from ppl_models.core.errors import DataError, listed, require_known
from ppl_models.core.parameters import Values
from ppl_models.inference.target import Target
from ppl_models.programs import densities, staging
from ppl_models.programs.bound import BoundProgram
from ppl_models.programs.enumeration import factor_graph
from ppl_models.programs.factors import LogFactor, Meaning
from ppl_models.programs.sites import Role, SurveyedProgram

# How many ways of moving the sites so far are kept, the simplest first.
_MOST_CANDIDATES = 32
# If more hidden sites than this have one size, they are assumed to share their labels.
_MOST_SITES = 5


class Move(NamedTuple):
    """How labels act on one site: along its ``axes``, and for two labels by ``mirror - x`` too.

    The mirror is how the probability of one of two labels, or its logit, follows an exchange.
    """

    axes: tuple[int, ...] = ()
    mirror: float | None = None

    @property
    def n_parts(self) -> int:
        return len(self.axes) + (self.mirror is not None)

    def applied(self, value: np.ndarray, order: Int[np.ndarray, " label"]) -> np.ndarray:
        for axis in self.axes:
            value = np.take(value, order, axis)
        return value if self.mirror is None or order[0] == 0 else self.mirror - value


class Symmetry(NamedTuple):
    """One set of labels. Two can be exchanged if they have the same number in ``classes``.

    ``ordering`` names the sites by whose entries the labels are put in order.
    """

    moves: Mapping[str, Move]
    classes: Int[np.ndarray, " label"]
    ordering: tuple[str, ...]

    @property
    def permutes(self) -> bool:
        return len(set(self.classes)) < len(self.classes)

    def applied(self, values: Values, order: Int[np.ndarray, " label"]) -> Values:
        return _moved(values, self.moves, order)


def _moved(values: Values, moves: Mapping[str, Move], order: np.ndarray) -> Values:
    return {name: moves.get(name, Move()).applied(value, order) for name, value in values.items()}


def exchange(n_labels: int, i: int, j: int) -> Int[np.ndarray, " label"]:
    """The permutation that swaps labels ``i`` and ``j``."""
    order = np.arange(n_labels)
    order[[i, j]] = j, i
    return order


class _Checksums(NamedTuple):
    """Checksums of a density: one for each prior, each latent factor and each observed one."""

    priors: Float[Array, " site"]
    latent: Float[Array, " factor"]
    observed: Float[Array, " factor"]


def _checksums(program: SurveyedProgram, point: tuple[Values, Values]) -> _Checksums:
    """The checksums at ``point``: the continuous sites, and a weight for each hidden label.

    Permuting the weights along with the sites leaves the checksums unchanged if that is a symmetry.
    """
    values, weights = point
    factors = factor_graph(program, values, topics=True).factors if weights else []

    def weighted(factor: LogFactor) -> Array:
        # The arcsinh keeps an impossible entry from drowning the others.
        table = jnp.arcsinh(factor.table)
        for variable in factor.hidden:
            table = jnp.tensordot(weights[variable.site], table, 1)
        return table.ravel() @ (2 + jnp.cos(jnp.arange(table.size))) / max(table.size, 1)

    return _Checksums(
        jnp.array(list(densities.log_priors(program, values).values())),
        *(
            jnp.array([weighted(factor) for factor in factors if factor.meaning is meaning])
            for meaning in (Meaning.LATENT, Meaning.OBSERVED)
        ),
    )


def _label_sizes(bound: BoundProgram) -> dict[str, int]:
    """The number of labels of each hidden site, topics included."""
    sizes: dict[str, int] = {}

    def run() -> None:
        graph = factor_graph(bound.program, bound.program.stand_in(), topics=True)
        sizes.update({name: site.size for name, site in graph.sites.items()})

    if bound.structure.tractable:
        staging.shapes_of(run)
    return sizes


def _alike(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.isclose(a, b, rtol=1e-11, atol=1e-10, equal_nan=True).all(-1)


class SymmetrySearch:
    """Compares a program's densities at a random point and at rearrangements of it."""

    def __init__(self, bound: BoundProgram, target: Target) -> None:
        self._bound, self._target, self._sizes = bound, target, _label_sizes(bound)
        self._rng = np.random.default_rng(0)
        self._weights = {name: self._rng.uniform(1, 2, size) for name, size in self._sizes.items()}

    @cached_property
    def _points(self) -> tuple[Values, Values]:
        """The point whose coordinates are all zero, and a random one."""
        z = np.outer([0, 1], self._rng.uniform(-1, 1, self._bound.size))
        both = self._bound.latent(self._bound.constrain(z))
        return {n: v[0] for n, v in both.items()}, {n: v[1] for n, v in both.items()}

    def _checksums_at(self, points: Sequence[tuple[Values, Values]]) -> _Checksums:
        return self._bound.over(_checksums, jax.tree.map(lambda *parts: np.stack(parts), *points))

    def found(self) -> list[Symmetry]:
        """The labels of each hidden site, where some exchange keeps at least the likelihood."""
        symmetries, done = [], set[str]()
        for name, size in self._sizes.items():
            pairs = [(i, i + 1) for i in range(size - 1)] if size > 6 else None
            orders = [
                exchange(size, *pair) for pair in pairs or itertools.combinations(range(size), 2)
            ]
            attempts = (
                self._candidates(name, order, with_priors)
                for with_priors in (True, False)
                for order in reversed(orders if name not in done else [])
            )
            if candidates := next(filter(None, attempts), None):
                hidden, moves = candidates[0]
                done |= hidden
                symmetries += [self._checked(moves, size)] if moves else []
            elif len(peers := self._peers(name)) >= _MOST_SITES:
                done |= set(peers)
        return symmetries

    def _peers(self, name: str) -> list[str]:
        """The other hidden sites with as many values, which may share this one's labels."""
        sizes = self._sizes
        return [other for other in sizes if sizes[other] == sizes[name] and other != name]

    def _candidates(
        self, name: str, order: np.ndarray, with_priors: bool
    ) -> list[tuple[set[str], dict[str, Move]]]:
        """The hidden sites and the moves with which this exchange of ``name`` changes nothing."""
        peers = self._peers(name)
        counts = range(len(peers) + 1) if len(peers) < _MOST_SITES else [len(peers)]
        candidates: list[tuple[set[str], dict[str, Move]]] = [
            ({name, *some}, {}) for count in counts for some in itertools.combinations(peers, count)
        ]
        plain, random = self._points
        ways = {site: list(self._ways(site, len(order))) for site in plain}
        waiting = [site for site in plain if len(ways[site]) > 1]
        values = {site: (plain if site in waiting else random)[site] for site in plain}
        while waiting and candidates:
            # A site that has no effect yet would let every way of moving it pass.
            site = next(iter(self._with_effect(values, waiting, random, slice(1, 3))), waiting[0])
            waiting.remove(site)
            values[site] = random[site]
            candidates = [
                (hidden, moves | ({site: move} if move.n_parts else {}))
                for hidden, moves in candidates
                for move in ways[site]
            ]
            points = [
                (
                    _moved(values, moves, order),
                    self._weights | {other: self._weights[other][order] for other in hidden},
                )
                for hidden, moves in candidates
            ]
            parts = self._checksums_at([(values, self._weights), *points])
            numbers = np.hstack(parts if with_priors else parts[1:])
            candidates = list(itertools.compress(candidates, _alike(numbers[1:], numbers[0])))
            candidates.sort(key=lambda one: len(one[0]) + sum(m.n_parts for m in one[1].values()))
            del candidates[_MOST_CANDIDATES:]
        return candidates

    def _ways(self, name: str, n_labels: int) -> Iterator[Move]:
        """Every way in which ``n_labels`` labels could act on a site, not moving it included."""
        facts = self._bound.program.sites[name]
        axes = [axis for axis, size in enumerate(facts.value.shape) if size == n_labels]
        mirrors = [None, facts.mirror] if n_labels == 2 and facts.mirror is not None else [None]
        for mirror, count in itertools.product(mirrors, range(len(axes) + 1)):
            yield from (Move(some, mirror) for some in itertools.combinations(axes, count))

    def _with_effect(
        self, values: Values, names: list[str], others: Values, parts: slice
    ) -> list[str]:
        """The sites that change these checksums when they take their value in ``others``."""
        points = [values, *(values | {name: others[name]} for name in names)]
        numbers = np.hstack(
            list(self._checksums_at([(one, self._weights) for one in points]))[parts]
        )
        return list(itertools.compress(names, ~_alike(numbers[1:], numbers[0])))

    def given(self, labels: object) -> Symmetry:
        """The symmetry of a user's ``labels=``."""
        moves, n_labels = _read_labels(self._bound.program, labels)
        symmetry = self._checked(moves, n_labels)
        if (
            not symmetry.permutes
            and n_labels > 1
            and not any(
                self._keeps(moves, exchange(n_labels, *pair), with_priors=False)
                for pair in itertools.combinations(range(n_labels), 2)
            )
        ):
            raise DataError(
                f"Exchanging two labels along these axes of {listed(moves)} changes the "
                "likelihood, so they are no symmetry of the program. Name every axis that carries "
                "the label, such as both of a transition matrix, or leave labels= out."
            )
        return symmetry

    def _checked(self, moves: Mapping[str, Move], n_labels: int) -> Symmetry:
        """The `Symmetry` of these moves, with its labels in classes that can be exchanged.

        Only exchanges of two labels are checked, since they generate every permutation of a class.
        """
        classes = np.arange(n_labels)
        for i, j in itertools.combinations(range(n_labels), 2):
            if (classes[i], classes[j]) == (i, j) and self._keeps(moves, exchange(n_labels, i, j)):
                classes[j] = i
        plain, random = self._points
        single = [name for name in plain if name in moves and moves[name].n_parts == 1]
        emitting = self._with_effect(random, single, plain, slice(2, 3)) if single else []
        sites = self._bound.program.sites
        # Labels are in the order of a location in the observations' density, if there is one.
        ordering = sorted(single, key=lambda name: (name not in emitting, sites[name].mirror != 0))
        return Symmetry(moves, classes, tuple(ordering))

    def _keeps(
        self, moves: Mapping[str, Move], order: np.ndarray, with_priors: bool = True
    ) -> bool:
        """Whether a rearrangement is in the support, and leaves the density as it was."""
        values, target = self._points[1], self._target
        moved = _moved(values, moves, order)
        z = target.unconstrain(moved)
        back = target.constrain(z)
        if not all(np.allclose(back[name], moved[name]) for name in moved):
            return False
        before, after = (
            target.evaluate(x, jacobian=False) for x in (target.unconstrain(values), z)
        )
        numbers = np.array([[point.log_likelihood] for point in (before, after)])
        if with_priors:
            # The priors are compared apart, since a large likelihood would hide their difference.
            priors = self._checksums_at([(values, self._weights), (moved, self._weights)]).priors
            numbers = np.hstack([numbers, priors])
        return bool(np.isfinite(before.value) and _alike(*numbers))


def _read_labels(program: SurveyedProgram, labels: object) -> tuple[dict[str, Move], int]:
    form = "labels must map sites to the axes that carry the label, as in {'transition': (0, 1)}."
    if not isinstance(labels, Mapping):
        raise DataError(form)
    moves, sizes = {}, dict[str, int]()
    for name, given in labels.items():
        require_known("site in labels:", name, program.reported)
        axes, shape = np.atleast_1d(given), program.sites[name].value.shape
        if axes.dtype.kind not in "iu" or axes.ndim != 1:
            raise DataError(form)
        if not all(-len(shape) <= axis < len(shape) for axis in axes):
            raise DataError(f"labels names the axis {given} of {name!r}, whose shape is {shape}.")
        sizes |= {f"{name}[axis {axis}]": shape[axis] for axis in axes}
        # A deterministic site follows the others by itself.
        if program.sites[name].role is Role.CONTINUOUS:
            moves[name] = Move(tuple(sorted({int(axis) % len(shape) for axis in axes})))
    if len(set(sizes.values())) > 1:
        raise DataError(f"The axes in labels must all have one length, but they have {sizes}.")
    if not moves:
        raise DataError("labels must name a sample site. Deterministic sites follow by themselves.")
    return moves, next(iter(sizes.values()))
