"""A user's own NumPyro program, as a problem that the engines and `Fit` can take."""

import functools
import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, Self, cast

import numpy as np

from ppl_models.core.errors import DataError, require_known
from ppl_models.core.parameters import Layout, Values
from ppl_models.execution.checkpoints import signature
from ppl_models.execution.runtime import on_device
from ppl_models.inference import turns
from ppl_models.inference.target import Program, Target
from ppl_models.programs import densities, starts, units
from ppl_models.programs.bound import BoundProgram
from ppl_models.programs.checks import ProgramChecks, chosen_unit, numbered
from ppl_models.programs.densities import StagedData, StagedDensity
from ppl_models.programs.labels import LabelAxes, ProgramLabels
from ppl_models.results.bound import digest
from ppl_models.results.known import starting_values
from ppl_models.results.protocol import Reportable


class ProgramProblem(Reportable):
    """A program with its arguments. It is traced here, to learn its sites and their shapes."""

    label_noun = "label"

    def __init__(
        self,
        program: Callable[..., object],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        label_axes: LabelAxes | None = None,
    ) -> None:
        if not callable(program):
            raise DataError(f"A program is a function with NumPyro sites, not {program!r:.80}.")
        self.program, self.args, self.kwargs, self.label_axes = program, args, kwargs, label_axes
        unrolled = cast(Callable[..., Any], turns.Unrolled(program))
        self.bound = BoundProgram.of(functools.partial(unrolled, *args, **kwargs))

    def __reduce__(self) -> Any:
        return type(self), (self.program, self.args, self.kwargs, self.label_axes)

    def observing(self, observations: Values) -> Self:
        """The same problem with other data at the observed sites."""
        other = object.__new__(type(self))
        other.program, other.args, other.kwargs = self.program, self.args, self.kwargs
        other.label_axes, other.bound = self.label_axes, self.bound.observing(observations)
        return other

    @property
    def title(self) -> str:
        return f"{getattr(self.program, '__name__', 'program')}()"

    @cached_property
    def layout(self) -> Layout:
        program = self.bound.program
        axes = {
            name: numbered(name, np.broadcast_to(0, program.sites[name].value.shape)).coords
            for name in program.reported
        }
        labels = {
            dim: tuple(own.tolist()) for coords in axes.values() for dim, own in coords.items()
        }
        return Layout({name: tuple(coords) for name, coords in axes.items()}, labels)

    @cached_property
    def target(self) -> Target:
        bound = self.bound
        hidden = bound.structure.hidden.items()
        tilts = {name: np.zeros((facts.size, *facts.cells)) for name, facts in hidden}
        computation, *data = bound.staged(densities.terms, (np.zeros(bound.size), tilts))
        sites = densities.layout_of_vector(bound.program).sites
        density = StagedDensity(cast(Program, computation), sites)
        staged = on_device(StagedData(tilts, *data))  # type: ignore[arg-type]
        return Target(density, staged, bound.constrain, bound.unconstrain, math.inf)

    @cached_property
    def labels(self) -> ProgramLabels:
        return ProgramLabels(self.bound, self.target, self.label_axes)

    @cached_property
    def n_parameters(self) -> int:
        return self.bound.size

    @cached_property
    def n_observations(self) -> int:
        """The rows or steps with data, as in the library's models; without states, the cells."""
        if self.bound.structure.hidden:
            present = self.bound.of_data(units.presence, units.STEP_AHEAD)
            counts = [own.sum() for name, own in present.items() if name in self.bound.observed]
        else:
            counts = [own.present.sum() for own in self.bound.observed.values()]
        return max(1, int(sum(counts)))

    def starts(self, rng: np.random.Generator, count: int | None) -> list[Values]:
        z = starts.starting_vectors(self.bound, self.target, rng, count or starts.N_STARTS)
        if count is None:
            starts.require_possible(self.bound, self.target, z)
        values = self.target.constrain(z)
        return [{name: value[i] for name, value in values.items()} for i in range(len(z))]

    def neighbours(self, values: Values, rng: np.random.Generator) -> list[Values]:
        return self.labels.swapped(values, rng)

    def read_values(self, given: object, rng: np.random.Generator) -> Values:
        given = starting_values(given)
        for name in given:
            require_known("site", name, self.layout.dims)
        return self.starts(rng, 1)[0] | {
            name: self.layout.array(name, given[name]) for name in given
        }

    @cached_property
    def fingerprint(self) -> str:
        return digest(*(own.values for own in self.bound.observed.values()))

    def has_data_of(self, other: Reportable) -> bool:
        """Whether both observe the same numbers, however they are laid out, padded or masked."""
        if isinstance(other, ProgramProblem):
            theirs = [own.values[own.present] for own in other.bound.observed.values()]
        elif other.has_rows:
            theirs = [own.values[~np.isnan(own.values)] for own in other.checks().rows.values()]
        else:
            return self.fingerprint == other.fingerprint
        ours = [own.values[own.present] for own in self.bound.observed.values()]
        a, b = (np.sort(np.concatenate([[], *parts])) for parts in (ours, theirs))
        # A program's data may have been rounded to float32.
        return a.shape == b.shape and np.allclose(a, b, rtol=1e-6, atol=0)

    @property
    def identity(self) -> str:
        """A digest of the data and of the density at one point, which stands for the code."""
        probe = np.random.default_rng(0).uniform(-1, 1, self.target.size)
        return signature(self.fingerprint, self.target.evaluate(probe, jacobian=True))

    def log_likelihoods(self, draws: Values) -> np.ndarray:
        return self.bound.over(densities.log_likelihood, self.bound.latent(draws))

    def log_priors(self, draws: Values) -> Values:
        return self.bound.over(densities.log_priors, self.bound.latent(draws))

    def checks(self, unit: str | None = None) -> ProgramChecks:
        return ProgramChecks(self.bound, chosen_unit(self.bound, unit))
