"""The observed sites of a user's program, as the units of cross-validation and replication."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from jaxtyping import Bool

from ppl_models.core.errors import require_known
from ppl_models.core.parameters import Values
from ppl_models.hmm.problem import FEWEST_SEQUENCES
from ppl_models.inference.protocol import Problem
from ppl_models.programs import densities, units
from ppl_models.programs.bound import BoundProgram
from ppl_models.programs.units import ROW, SEQUENCE, STEP
from ppl_models.results.checks import STEP_AHEAD, Checks, Variable


def numbered(name: str, values: np.ndarray) -> Variable:
    """An array whose axes are named after its site, and labelled by position."""
    coords = {f"{name}_dim_{axis}": np.arange(size) for axis, size in enumerate(values.shape)}
    return Variable(coords, values)


def chosen_unit(bound: BoundProgram, unit: str | None) -> str:
    """The unit that ``loo(unit=)`` means. The default is that of the library's own models."""
    # An observation is a batch element of an observed site, which for a chain is a sequence.
    require_known("unit", unit or ROW, (ROW, SEQUENCE, STEP, STEP_AHEAD, "observation"))
    n_sequences = bound.structure.n_sequences
    if n_sequences is None:
        return unit or ROW
    if unit in (SEQUENCE, "observation") or (unit is None and n_sequences >= FEWEST_SEQUENCES):
        return SEQUENCE
    return STEP_AHEAD if unit == STEP_AHEAD or bound.of_data(units.feeds_forward) else STEP


class ProgramChecks(Checks[Problem]):
    """A program's `Checks`. A unit that is masked, or all NaN, keeps its place in the arrays."""

    def __init__(self, bound: BoundProgram, unit: str) -> None:
        self._bound, self._unit = bound, unit

    @property
    def unit(self) -> str:
        return self._unit

    @cached_property
    def rows(self) -> dict[str, Variable]:
        return {name: numbered(name, own.values) for name, own in self._bound.observed.items()}

    @property
    def units(self) -> dict[str, Variable]:
        return self.rows

    @cached_property
    def scored(self) -> dict[str, Variable]:
        present = self._bound.of_data(units.presence, self.unit)
        names = (name for name in self._bound.program.sites if name in present)
        return {name: numbered(name, present[name]) for name in names}

    @property
    def counted(self) -> Bool[np.ndarray, " unit"]:
        return np.concatenate([variable.values.ravel() for variable in self.scored.values()])

    def pointwise(self, draws: Values) -> Iterator[Values]:
        return self._bound.chunks(units.log_likelihoods, self._bound.latent(draws), self.unit)

    def replicate_rows(self, draws: Values, seeds: np.ndarray) -> Values:
        # In a regression, an observed site that another reads is a covariate, and stays as it is.
        onward = self._bound.program.own_scans
        return self._bound.over(densities.replicates, (self._bound.latent(draws), seeds), onward)

    def replicate_units(self, draws: Values, seeds: np.ndarray) -> Values:
        return self.replicate_rows(draws, seeds)

    def without(self, units: np.ndarray) -> None:
        return None
