"""The log density of a program's discrete sites, as a sum of tables with named axes."""

import functools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int, Shaped

# The `Plate.dim` of time, which sorts before every batch dimension.
TIME = -100


class Intractable(Exception):
    """The discrete sites cannot each have an axis, so only funsor can sum them out."""


class Plate(NamedTuple):
    """A batch dimension, counted from the right, or the steps of the scan that ``scan`` names."""

    dim: int
    size: int
    scan: str = ""


def plates_of(batch: tuple[int, ...]) -> tuple[Plate, ...]:
    """The plates of a batch shape: its axes whose length is not 1."""
    return tuple(Plate(dim, size) for dim, size in enumerate(batch, -len(batch)) if size != 1)


class Hidden(NamedTuple):
    """A discrete variable, with one copy for each cell of its ``plates``.

    The first steps of a scan, its head, are variables of their own. The other steps, its tail,
    share one that has a ``time``. ``lag`` counts steps back: from the present step in the tail,
    and from the tail's first step in the head.
    """

    site: str
    size: int
    plates: tuple[Plate, ...]
    time: Plate | None = None
    lag: int = 0

    @property
    def cells(self) -> tuple[Plate, ...]:
        return self.plates if self.time is None else (self.time, *self.plates)


# The value of each variable in each of its cells.
type Assignment = dict[Hidden, Int[Array, "*cell"]]


class Meaning(Enum):
    """What a factor is the log of."""

    # The probability of a latent site, given the discrete sites before it.
    LATENT = auto()
    OBSERVED = auto()
    # No part of the density: 1 where an observed site has data, and otherwise 0.
    PRESENT = auto()


@dataclass(frozen=True, eq=False)
class LogFactor:
    """``table`` has an axis for each of ``hidden``, and then one for each of the sorted ``plates``.

    The axis of a plate has length 1 if all its cells are alike. ``step`` is None outside a scan,
    0 in its tail, and minus the lag in its head.
    """

    table: Float[Array, "..."]
    hidden: tuple[Hidden, ...] = ()
    plates: tuple[Plate, ...] = ()
    site: str = ""
    meaning: Meaning = Meaning.LATENT
    step: int | None = None

    def aligned(self, hidden: Sequence[Hidden], plates: Sequence[Plate]) -> Array:
        """The table with these axes, which include its own. The others have length 1."""
        own: list[Hidden | Plate] = [*self.hidden, *self.plates]
        wanted: list[Hidden | Plate] = [*hidden, *plates]
        sizes = dict(zip(own, self.table.shape, strict=True))
        table = self.table.transpose([own.index(axis) for axis in wanted if axis in sizes])
        return table.reshape([sizes.get(axis, 1) for axis in wanted])

    def filled(self) -> Array:
        """The table with every cell written out."""
        return jnp.broadcast_to(self.table, sizes_of([*self.hidden, *self.plates]))

    def summed_to(self, kept: Collection[Plate]) -> "LogFactor":
        """The sum over every plate that is not ``kept``, and that no variable here is in."""
        needed = {*kept, *(plate for variable in self.hidden for plate in variable.cells)}
        axes = {i: p for i, p in enumerate(self.plates, len(self.hidden)) if p not in needed}
        if not axes:
            return self
        repeats = math.prod(p.size for i, p in axes.items() if self.table.shape[i] == 1)
        plates = tuple(plate for plate in self.plates if plate in needed)
        return replace(self, table=self.table.sum(tuple(axes)) * repeats, plates=plates)

    def given(self, assignment: Assignment) -> "LogFactor":
        """The factor of the other variables, at the values of those in ``assignment``."""
        table = self.table
        for axis, variable in enumerate(self.hidden):
            if variable in assignment:
                values = LogFactor(assignment[variable], (), variable.cells)
                table = jnp.take_along_axis(table, values.aligned(self.hidden, self.plates), axis)
        axes = tuple(i for i, variable in enumerate(self.hidden) if variable in assignment)
        hidden = tuple(variable for variable in self.hidden if variable not in assignment)
        return replace(self, table=table.squeeze(axes), hidden=hidden)


def sizes_of(axes: Iterable[Hidden | Plate]) -> tuple[int, ...]:
    return tuple(axis.size for axis in axes)


def variables_of(factors: Iterable[LogFactor]) -> tuple[Hidden, ...]:
    """The distinct variables of some factors, in the order in which they occur."""
    return tuple(dict.fromkeys(variable for factor in factors for variable in factor.hidden))


def connected(links: Iterable[set[str]]) -> list[set[str]]:
    """The groups of names that these links join, directly or through others."""
    groups: list[set[str]] = []
    for link in filter(None, links):
        joined = link.union(*(group for group in groups if group & link))
        groups = [*(group for group in groups if not group & link), joined]
    return groups


def added(factors: Sequence[LogFactor], first: Sequence[Hidden] = ()) -> LogFactor:
    """The sum of some factors, cell by cell. The axes of ``first`` come first."""
    hidden = tuple(dict.fromkeys([*first, *variables_of(factors)]))
    plates = tuple(sorted({plate for factor in factors for plate in factor.plates}))
    tables = [factor.aligned(hidden, plates) for factor in factors]
    # The small tables are added together before any is spread over a large one.
    table = functools.reduce(
        jnp.add, sorted(tables, key=np.size) or [jnp.zeros((1,) * len(hidden))]
    )
    return LogFactor(table, hidden, plates)


@dataclass(frozen=True, eq=False)
class HiddenSite:
    """A discrete site, or the states inside a distribution, as the variables that make it up.

    ``variables`` are in the order of time. Arrays of its ``cells`` are ``[step, *plate]``, without
    the first axis if it has no steps. ``shape`` is the shape that users see, whose axis of steps
    is the last for the states ``inside`` a distribution. ``support`` holds its values.
    """

    variables: tuple[Hidden, ...]
    shape: tuple[int, ...]
    support: Int[Array, " label"]
    inside: bool = False
    reverse: bool = False

    @property
    def size(self) -> int:
        return self.variables[0].size

    @property
    def plates(self) -> tuple[Plate, ...]:
        return self.variables[0].plates

    @property
    def has_steps(self) -> bool:
        return self.variables[0].lag > 0

    @property
    def cells(self) -> tuple[int, ...]:
        n_steps = sum(variable.time.size if variable.time else 1 for variable in self.variables)
        return (n_steps,) * self.has_steps + sizes_of(self.plates)

    def factors(self, table: Float[Array, "label *cell"]) -> list[LogFactor]:
        """``table`` as a factor for each variable."""
        if not self.has_steps:
            return [LogFactor(table, self.variables, self.plates)]
        table = table[:, ::-1] if self.reverse else table
        return [
            LogFactor(table[:, t:] if variable.time else table[:, t], (variable,), variable.cells)
            for t, variable in enumerate(self.variables)
        ]

    def gathered(self, assignment: Assignment) -> Int[Array, "*cell"]:
        """The site's cells, from the values of its variables."""
        if not self.has_steps:
            return assignment[self.variables[0]]
        parts = [assignment[one] if one.time else assignment[one][None] for one in self.variables]
        return jnp.concatenate(parts)[:: -1 if self.reverse else 1]

    def as_seen(self, cells: Shaped[Array, "*cell_and_rest"]) -> Shaped[Array, "*shape_and_rest"]:
        """An array over the site's ``cells``, in the ``shape`` that users see."""
        n_axes = len(self.cells)
        cells = jnp.moveaxis(cells, 0, n_axes - 1) if self.inside and self.has_steps else cells
        return cells.reshape(self.shape + cells.shape[n_axes:])


@dataclass(frozen=True, eq=False)
class FactorGraph:
    """The terms of the likelihood and of the discrete sites, at one value of the continuous ones.

    ``present`` says which cells of the observed factors have data. ``scans`` names the scan that
    each site is in. ``carried`` holds what the scans hand from step to step, and ``inputs`` what
    they read at each.
    """

    factors: list[LogFactor]
    present: list[LogFactor]
    sites: Mapping[str, HiddenSite]
    scans: Mapping[str, str]
    carried: list[Array]
    inputs: list[Array]

    def tilted(self, tilts: Mapping[str, Float[Array, "label *cell"]]) -> list[LogFactor]:
        """The factors, with a log weight added for each value in each cell of some sites."""
        extra = (self.sites[name].factors(table) for name, table in tilts.items())
        return [*self.factors, *(factor for own in extra for factor in own)]
