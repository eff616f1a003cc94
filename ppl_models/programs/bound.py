"""A program with its data, and the functions of it that have been traced so far."""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Bool

from ppl_models.core.arrays import Tree
from ppl_models.core.errors import DataError
from ppl_models.core.parameters import Values
from ppl_models.programs import densities, staging, units
from ppl_models.programs.chains import CarriedChain
from ppl_models.programs.elimination import log_total
from ppl_models.programs.enumeration import factor_graph
from ppl_models.programs.factors import Intractable, Meaning, Plate, variables_of
from ppl_models.programs.sites import Role, SurveyedProgram
from ppl_models.programs.staging import Staged

# ``function(program, inputs, *settings)``, where only ``inputs`` holds arrays.
type ProgramFunction = Callable[..., Tree]

_ONLY_FUNSOR = (
    "Only funsor can sum out this program's discrete sites, and it gives nothing but their total. "
    "Write a long loop over discrete sites as a scan."
)


class HiddenFacts(NamedTuple):
    """A hidden site's number of values, its cells, and the observed sites that depend on it.

    It ``is_alone`` if, given the parameters, each cell is independent of all other hidden
    variables, its own other steps included.
    """

    size: int
    plates: tuple[Plate, ...]
    cells: tuple[int, ...]
    has_steps: bool
    readers: tuple[str, ...]
    is_alone: bool


class Structure(NamedTuple):
    """A program's hidden sites. Only funsor can sum those of one that is not ``tractable``.

    ``n_sequences`` is None unless there are states over time.
    """

    hidden: Mapping[str, HiddenFacts]
    n_sequences: int | None
    tractable: bool


def _structure(program: SurveyedProgram) -> Structure:
    """Find a program's hidden sites, and check that they can be summed out. Nothing is computed."""
    found = [Structure({}, None, False)]

    def run() -> None:
        graph = factor_graph(program, program.stand_in())
        log_total(graph.factors)
        hidden = {}
        for name, site in graph.sites.items():
            own = [f for f in graph.factors if any(v.site == name for v in f.hidden)]
            readers = dict.fromkeys(f.site for f in own if f.meaning is Meaning.OBSERVED)
            is_alone = {v.site for v in variables_of(own)} == {name} and not CarriedChain.all_in(
                own
            )
            hidden[name] = HiddenFacts(
                site.size, site.plates, site.cells, site.has_steps, tuple(readers), is_alone
            )
        found.append(Structure(hidden, units.n_sequences(graph), True))

    with contextlib.suppress(Intractable):
        staging.shapes_of(run)
    return found[-1]


class ObservedSite(NamedTuple):
    """An observed site's data, and which of its cells are neither masked nor NaN."""

    values: np.ndarray
    present: Bool[np.ndarray, "..."]


@dataclass(frozen=True, eq=False)
class BoundProgram:
    """Runs the functions of `densities`, `states` and `units`. Each is traced once."""

    program: SurveyedProgram
    structure: Structure
    _staged: dict[Hashable, Staged] = field(default_factory=dict)

    @classmethod
    def of(cls, call: Callable[[], object]) -> Self:
        program = SurveyedProgram.of(call)
        return cls(program, _structure(program))

    def observing(self, observations: Values) -> Self:
        """The program with other data at its observed sites. All such copies share their traces."""
        return replace(self, program=replace(self.program, observations=observations))

    def require_tractable(self) -> None:
        """Refuse a program whose discrete sites only funsor can sum out."""
        if not self.structure.tractable:
            raise DataError(_ONLY_FUNSOR)

    def staged(self, function: ProgramFunction, inputs: Tree, *settings: Hashable) -> Staged:
        """``function``, traced for ``inputs`` of these shapes."""
        program = self.program
        key = function, settings, tuple(program.observations)

        def traced(inputs: Tree, observations: Values) -> Tree:
            return function(replace(program, observations=observations), inputs, *settings)

        if key not in self._staged:
            try:
                self._staged[key] = staging.stage(traced, inputs, program.observations)
            except Intractable:
                raise DataError(_ONLY_FUNSOR) from None
        return self._staged[key]._replace(shared=program.observations)

    def over(self, function: ProgramFunction, draws: Tree, *settings: Hashable) -> Tree:
        """``function`` at each of some draws, stacked."""
        return self.staged(function, _first(draws), *settings).over(draws)

    def chunks(self, function: ProgramFunction, draws: Tree, *settings: Hashable) -> Iterator[Tree]:
        """`over`, a few draws at a time."""
        return self.staged(function, _first(draws), *settings).chunks(draws)

    def mean(self, function: ProgramFunction, draws: Tree, *settings: Hashable) -> Tree:
        """The mean of ``function`` over some draws."""
        return self.staged(function, _first(draws), *settings).mean(draws)

    def at(self, function: ProgramFunction, inputs: Tree, *settings: Hashable) -> Tree:
        """``function`` at one set of ``inputs``."""
        return self.staged(function, inputs, *settings).at(inputs)

    def of_data(self, function: ProgramFunction, *settings: Hashable) -> Tree:
        """``function``, for one that needs no parameter values."""
        return self.at(function, np.zeros(()), *settings)

    def latent(self, values: Values) -> Values:
        """The continuous sites among ``values``, which is what the functions take."""
        return {
            name: np.asarray(values[name], float) for name in self.program.named(Role.CONTINUOUS)
        }

    @property
    def size(self) -> int:
        """The length of the unconstrained vector."""
        sites = self.program.sites
        return sum(math.prod(sites[n].coordinates) for n in self.program.named(Role.CONTINUOUS))

    def constrain(self, z: np.ndarray) -> Values:
        """The reported sites at unconstrained vectors with any leading axes."""
        values = self.over(densities.constrain, z.reshape(-1, z.shape[-1]))
        lead = z.shape[:-1]
        return {n: values[n].reshape(lead + values[n].shape[1:]) for n in self.program.reported}

    def unconstrain(self, values: Values) -> np.ndarray:
        """The unconstrained vector of one value of each continuous site."""
        return self.at(densities.unconstrain, self.latent(values))

    def completed(self, draws: Values) -> Values:
        """Draws of the continuous sites, with the deterministic sites that follow from them."""
        latent = self.latent(draws)
        if len(latent) == len(self.program.reported):
            return latent
        return self.constrain(self.over(densities.unconstrain, latent)) | latent

    @functools.cached_property
    def observed(self) -> dict[str, ObservedSite]:
        found = self.of_data(densities.observations)
        pairs = {name: found[name] for name in self.program.named(Role.OBSERVED)}
        return {name: ObservedSite(y, kept & ~np.isnan(y)) for name, (y, kept) in pairs.items()}


def _first(draws: Tree) -> Tree:
    return jax.tree.map(lambda rows: np.asarray(rows[0]), draws)
