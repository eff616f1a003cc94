"""What an engine needs from a model bound to data, and what it gives back."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from ppl_models.core.codec import storable
from ppl_models.core.errors import DataError
from ppl_models.core.parameters import Parameter, Values
from ppl_models.inference.curvature import Gaussian
from ppl_models.inference.em.step import Divided, EMStep
from ppl_models.inference.target import ProgramData, Target


class Labels(Protocol):
    """The symmetries of a model: changes of its parameters that leave the posterior as it is."""

    def canonical(self, values: Values) -> Values:
        """The one arrangement of ``values`` that seeds and engines agree on."""

    def align(self, draws: Values, pivot: Values) -> tuple[Values, np.ndarray]:
        """``[draw, ...]`` values rearranged to resemble ``pivot``, and where each label was."""

    def distances(self, points: Sequence[Values], pivot: Values) -> np.ndarray:
        """Each point's largest scale-free difference from ``pivot``, in its closest arrangement."""


class Mode(NamedTuple):
    """Where one climb ended. The histories start before its first iteration."""

    values: Values
    objectives: np.ndarray
    log_likelihoods: np.ndarray
    converged: bool

    @property
    def objective(self) -> float:
        return float(self.objectives[-1])


class Coordinates(Protocol):
    """Other coordinates for a problem's vector, in which its posterior is easier to sample."""

    def applied_to(self, target: Target) -> Target:
        """The same density over these coordinates."""

    def positions(self, z: np.ndarray) -> np.ndarray:
        """The problem's own coordinates at each of some ``[draw, size]`` points."""


class GaussianMode(NamedTuple):
    """The Laplace approximation at one mode, and the log of the posterior mass that it implies.

    It is in the ``coordinates``, if there are any, which agree with the problem's at its centre.
    """

    gaussian: Gaussian
    log_mass: float
    coordinates: Coordinates | None = None

    def own(self, z: np.ndarray) -> np.ndarray:
        """``[draw, size]`` points in the problem's own coordinates."""
        return z if self.coordinates is None else self.coordinates.positions(z)


class Modes(NamedTuple):
    """Where a sampler starts: the distinct modes of comparable mass, heaviest first.

    ``pivot`` is the point to whose labels draws are aligned, and ``climbs`` holds the objective
    along every start of the search.
    """

    found: list[GaussianMode]
    pivot: Values
    climbs: list[np.ndarray]


@storable("report")
@dataclass(frozen=True, eq=False)
class Report:
    """How a fit was made, and what the engine noticed.

    ``mode_scores`` are the log masses of distinct modes (their objectives for a point engine),
    best first, and ``chain_modes`` says where each chain began. ``climbs`` holds the objective
    along every start. ``relabelled`` is the share of draws whose labels alignment changed, and
    ``orders[chain, draw]`` says where each of a draw's labels was before.
    For SVI, ``efficiency`` is the effective share of the guide's draws after importance weighting,
    and ``narrowness`` the smallest ratio of the guide's sds to those that the curvature implies.
    ``smooth_parameters`` is the effective number of parameters in any smooths.
    """

    method: str
    converged: bool
    n_iter: int
    history: np.ndarray
    options: dict[str, Any] = field(default_factory=dict)
    log_likelihoods: np.ndarray | None = None
    climbs: list[np.ndarray] = field(default_factory=list)
    mode_scores: tuple[float, ...] = ()
    chain_modes: tuple[int, ...] = ()
    sample_stats: dict[str, np.ndarray] = field(default_factory=dict)
    relabelled: float = 0.0
    pareto_k: float | None = None
    efficiency: float = 1.0
    narrowness: float = 1.0
    orders: np.ndarray | None = None
    smooth_parameters: float | None = None


class Outcome(NamedTuple):
    """A point estimate or posterior mean, any ``[chain, draw, ...]`` draws, and the report."""

    values: Values
    draws: Values | None
    report: Report


# (problem, rng, progress, **options) -> Outcome. Its keyword-only arguments are its options.
type Engine = Callable[..., Outcome]


class Problem:
    """What an engine is given. A subclass supplies `target`, `labels`, `parameters` and `starts`.

    The members that default to None are abilities, which a problem may lack. A subclass may
    supply any cached member as a property, a class attribute or a field, or assign to it.
    """

    @cached_property
    def target(self) -> Target:
        """The log posterior density over one unconstrained vector."""
        raise NotImplementedError

    @cached_property
    def labels(self) -> Labels:
        """The symmetries of that density."""
        raise NotImplementedError

    @cached_property
    def parameters(self) -> Mapping[str, Parameter]:
        """The parameters by name; none for a user's own program."""
        return {}

    @cached_property
    def em_step(self) -> EMStep | None:
        """One EM iteration."""
        return None

    @cached_property
    def em_data(self) -> ProgramData | Divided:
        """What `em_step` reads: the target's data, or the same rows `Divided`."""
        return self.target.data

    @cached_property
    def effect_positions(self) -> np.ndarray | None:
        """Where the vector has random effects ``[group, effect]``, to be integrated out."""
        return None

    @cached_property
    def engines(self) -> Mapping[str, Engine] | None:
        """Engines by name, to run in place of the shared ones."""
        return None

    @cached_property
    def modes(self) -> Modes | None:
        """Modes that are already known, so that a sampler need not search for them."""
        return None

    @property
    def identity(self) -> str:
        """A digest of the data and the priors, by which a checkpoint knows its fit."""
        raise NotImplementedError

    def starts(self, rng: np.random.Generator, count: int | None) -> Iterable[Values]:
        """Different starting values; as many as the model thinks wise when ``count`` is None."""
        raise NotImplementedError

    def read_values(self, given: object, rng: np.random.Generator) -> Values:
        """Turn a user's ``init=`` into complete starting values."""
        raise NotImplementedError

    def refuse_impossible(self, start: Values) -> None:
        """Raise a `DataError` that names a row which is impossible at ``start``, if one can."""

    def neighbours(self, values: Values, rng: np.random.Generator) -> list[Values]:
        """Starts that might escape from this mode to a better one."""
        return []

    def starts_with_effects(self, rng: np.random.Generator) -> list[Values]:
        """Starts whose random effects already explain how groups differ, as EM cannot move them."""
        return []

    def rescues(self, values: Values, rng: np.random.Generator) -> list[Values]:
        """Starts near this mode for rows that it fits badly, which `starts` may not have seen."""
        return []

    def group_log_likelihoods(self, draws: Values) -> np.ndarray:
        """With `effect_positions`: the log-likelihood of each group's rows, ``[draw, group]``."""
        raise NotImplementedError

    def batches(self, size: int, rng: np.random.Generator) -> Sequence[ProgramData]:
        """Minibatches of one shape, on which the program's mean log density is the full one."""
        raise DataError("batch_size needs one of the library's models, whose data can be divided.")

    def unplaced_em_data(self) -> ProgramData | Divided:
        """`em_data`, with small data left on the host, where it can be stacked with other data."""
        return self.em_data

    def side_by_side(self) -> tuple[EMStep, ProgramData] | None:
        """`em_step` and `unplaced_em_data` in forms that gain from `jax.vmap` over many problems.

        `em_step` itself can read that data too.
        """
        return None
