"""What a file keeps of a user's program: its arguments and its sizes, and none of its code."""

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np

from ppl_models.core import codec
from ppl_models.core.errors import DataError
from ppl_models.core.parameters import Layout, Values
from ppl_models.execution.mapping import one_draw
from ppl_models.execution.runtime import scope
from ppl_models.inference.turns import CircularSites
from ppl_models.programs.labels import LabelAxes
from ppl_models.programs.problem import ProgramProblem
from ppl_models.results.protocol import Reportable

type Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def needs_program() -> NoReturn:
    """Refuse a query that a loaded fit can answer only with its program."""
    raise DataError(
        "A file holds no code, so this fit has only its draws and diagnostics. Load it with "
        "ppl.load(path, program=your_program)."
    )


class _SavedLabels(CircularSites):
    """Saved draws are aligned already, so only their angles are read."""

    def canonical(self, values: Values) -> NoReturn:
        needs_program()

    def align(self, draws: Values, pivot: Values) -> NoReturn:
        needs_program()

    def distances(self, points: Sequence[Values], pivot: Values) -> NoReturn:
        needs_program()


@codec.storable("program")
@dataclass(frozen=True, eq=False)
class SavedProgram(Reportable):
    """The problem of a fit from `infer`, as a file holds it.

    ``arguments`` is None if a file cannot hold them, and ``in_jax`` marks their JAX arrays.
    ``log_density`` is the log-likelihood and the log prior at the fit's values, against which a
    program is checked on loading.
    """

    name: str
    dims: Mapping[str, tuple[str, ...]]
    coords: Mapping[str, tuple[Hashable, ...]]
    angles: tuple[str, ...]
    sizes: tuple[int, int]
    digest: str
    log_density: tuple[float, float]
    label_axes: LabelAxes | None
    arguments: Arguments | None
    in_jax: tuple[bool, ...]

    @classmethod
    def of(cls, problem: ProgramProblem, values: Values) -> Self:
        arguments: Arguments = problem.args, dict(problem.kwargs)
        return cls(
            problem.title,
            problem.layout.dims,
            problem.layout.coords,
            tuple(problem.labels.angles),
            (problem.n_parameters, problem.n_observations),
            problem.fingerprint,
            _log_density(problem, values),
            problem.label_axes,
            arguments if _is_storable(arguments) else None,
            tuple(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(arguments)),
        )

    def restored(
        self, program: Callable[..., object], given: Arguments, values: Values
    ) -> ProgramProblem:
        """The problem that was saved, if ``program`` and its arguments are those that made it."""
        args, kwargs = given if any(given) else self._stored_for(program)
        problem = ProgramProblem(program, args, kwargs, self.label_axes)
        if problem.layout != self.layout or not np.allclose(
            _log_density(problem, values), self.log_density, rtol=1e-5, equal_nan=True
        ):
            raise DataError(
                f"This is not the program, or not the data, with which {self.name} was fitted: its "
                "sites or its density differ. Load the file without program= to read the draws."
            )
        return problem

    def _stored_for(self, program: Callable[..., object]) -> Arguments:
        """The stored arguments, or none for a program that already has its data."""
        if self.arguments is not None and _takes(program, self.arguments):
            leaves, structure = jax.tree.flatten(self.arguments)
            with scope():
                pairs = zip(leaves, self.in_jax, strict=True)
                leaves = [jnp.asarray(leaf) if in_jax else leaf for leaf, in_jax in pairs]
            return jax.tree.unflatten(structure, leaves)
        if not _takes(program, ((), {})):
            raise DataError(
                "The file does not hold arguments for this program. Pass them as to ppl.infer: "
                "ppl.load(path, data, program=your_program)."
            )
        return (), {}

    @property
    def title(self) -> str:
        return self.name

    @property
    def has_rows(self) -> bool:
        return False

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.dims, self.coords)

    @cached_property
    def labels(self) -> CircularSites:
        shapes = {name: self.layout.shape(name) for name in self.angles}
        return _SavedLabels(shapes)

    @cached_property
    def n_parameters(self) -> int:
        return self.sizes[0]

    @cached_property
    def n_observations(self) -> int:
        return self.sizes[1]

    @cached_property
    def fingerprint(self) -> str:
        return self.digest

    @cached_property
    def target(self) -> NoReturn:
        needs_program()

    def log_likelihoods(self, draws: Values) -> NoReturn:
        needs_program()

    def log_priors(self, draws: Values) -> NoReturn:
        needs_program()

    def checks(self, unit: str | None = None) -> NoReturn:
        needs_program()


def _log_density(problem: ProgramProblem, values: Values) -> tuple[float, float]:
    draw = one_draw(values)
    log_prior = sum(own[0] for own in problem.log_priors(draw).values())
    return float(problem.log_likelihoods(draw)[0]), float(log_prior)


def _takes(program: Callable[..., object], arguments: Arguments) -> bool:
    try:
        inspect.signature(program).bind(*arguments[0], **arguments[1])
    except TypeError:
        return False
    return True


def _is_storable(arguments: Arguments) -> bool:
    """Whether the arguments survive saving and loading. A named tuple, for one, does not."""
    arrays: list[np.ndarray] = []
    try:
        back = codec.decode(codec.encode(arguments, arrays), arrays)
    except (TypeError, ValueError, LookupError, AttributeError):
        return False
    return len({jax.tree.structure(back), jax.tree.structure(arguments)}) == 1
