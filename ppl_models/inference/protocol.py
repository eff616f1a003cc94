"""What an engine needs from a model bound to data, and what it gives back."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from ppl_models.core.codec import storable
from ppl_models.core.parameters import Parameter, Values
from ppl_models.inference.step import EMStep
from ppl_models.inference.target import Target


class Labels(Protocol):
    """The symmetries of a model: changes of its parameters that leave the posterior as it is."""

    def canonical(self, values: Values) -> Values:
        """The one arrangement of ``values`` that seeds and engines agree on."""

    def align(self, draws: Values, pivot: Values) -> tuple[Values, np.ndarray]:
        """``[draw, ...]`` values rearranged to resemble ``pivot``, and where each label was."""

    def distances(self, points: Sequence[Values], pivot: Values) -> np.ndarray:
        """Each point's largest scale-free difference from ``pivot``, in its closest arrangement."""


class Problem(Protocol):
    """A model bound to data.

    It may also have ``local``, the ``[group, effect]`` positions of standard normal random effects
    that point engines integrate out; ``engines`` of its own; and ``peaks`` that it has found
    itself.
    """

    @property
    def target(self) -> Target: ...

    @property
    def labels(self) -> Labels: ...

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        """Empty for a user's own program."""

    @property
    def em_step(self) -> EMStep | None: ...

    @property
    def em_data(self) -> Any:
        """What `em_step` reads: the target's data, or the same rows `Divided`."""

    @property
    def identity(self) -> str:
        """A digest of the data and the priors, by which a checkpoint knows its fit."""

    def starts(self, rng: np.random.Generator, count: int | None) -> Iterable[Values]:
        """Different starting values; as many as the model thinks wise when ``count`` is None."""

    def neighbours(self, values: Values, rng: np.random.Generator) -> list[Values]:
        """Starts that might escape from this mode to a better one."""

    def read_values(self, given: Any, rng: np.random.Generator) -> Values:
        """A user's ``init=`` as complete starting values."""

    def batches(self, size: int, rng: np.random.Generator) -> Sequence[Any]:
        """Minibatches of one shape, on which the program's mean log density is the full one."""


class Mode(NamedTuple):
    """Where one climb ended. The histories start before its first iteration."""

    values: Values
    objectives: np.ndarray
    log_likelihoods: np.ndarray
    converged: bool

    @property
    def objective(self) -> float:
        return float(self.objectives[-1])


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


class Outcome(NamedTuple):
    """A point estimate or posterior mean, any ``[chain, draw, ...]`` draws, and the report."""

    values: Values
    draws: Values | None
    report: Report
