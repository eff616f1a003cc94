"""How the hidden state begins and moves."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from ppl_models.core.arrays import namespace, safe_log
from ppl_models.core.parameters import Parameter, Values
from ppl_models.core.parameters.base import Numbers
from ppl_models.hmm.continuous.rates import Rates
from ppl_models.hmm.continuous.spans import Spans
from ppl_models.hmm.dwell import Dwell
from ppl_models.observations.channel import Channel
from ppl_models.regression.predictor import DesignRows
from ppl_models.regression.probabilities import LabelProbabilities

INITIAL_DIMS, MOVE_DIMS = ("state",), ("from_state", "to_state")
STATE_DIMS = (*INITIAL_DIMS, *MOVE_DIMS)

# What a step's matrix depends on: covariates, or in continuous time a span.
type MoveRows = DesignRows | Spans


def stationary(
    transition: Float[Numbers, "... state state"], together: np.ndarray | float = 1.0
) -> Float[Numbers, "... state"]:
    """The distribution ``p`` that the matrix ``A`` leaves unchanged: ``p (I - A + 1) = 1``.

    ``together`` marks closed groups of states, which then each sum to 1.
    """
    xp, size = namespace(transition), transition.shape[-1]
    system = (np.eye(size) - transition + together).mT
    return xp.maximum(xp.linalg.solve(system, xp.ones_like(system[..., :1]))[..., 0], 0)


def uniformised(generator: Float[Numbers, "... state state"]) -> Float[Numbers, "... state state"]:
    """A transition matrix with the same stationary distributions as ``generator``."""
    xp, fastest = namespace(generator), -generator.min((-2, -1), keepdims=True)
    return np.eye(generator.shape[-1]) + generator / xp.where(fastest > 0, 2 * fastest, 1)


@dataclass(frozen=True)
class Transition:
    """The distribution of the first state, and of each state given the one before.

    Without ``initial``, the first state has the stationary distribution of the ``moves``, at the
    covariates of the first row. With ``dwell``, the chain moves only when a stay ends.
    """

    initial: LabelProbabilities | None
    moves: LabelProbabilities | Rates
    dwell: Dwell | None = None

    @property
    def rates(self) -> Rates | None:
        """The `moves`, if time is continuous."""
        return self.moves if isinstance(self.moves, Rates) else None

    @property
    def has_exact(self) -> bool:
        """Whether entries are seen exactly. A step's matrix then depends on what its row shows."""
        return bool(self.rates and self.rates.exact)

    def shows(self, channel: Channel, n_states: int) -> Bool[np.ndarray, " state"]:
        """The states in which a channel is observed: at an exact death, nothing is measured."""
        if self.rates is None or channel.family.is_symbolic:
            return np.ones(n_states, bool)
        return ~self.rates.is_final

    def scaled_to(self, typical_gap: float) -> "Transition":
        """Return a copy whose rates' weak priors and starts suit rows ``typical_gap`` apart."""
        rates = self.rates
        return replace(self, moves=replace(rates, typical_gap=typical_gap)) if rates else self

    @property
    def estimated(self) -> tuple[LabelProbabilities | Rates, ...]:
        """The first state's distribution, unless it is stationary, and the moves."""
        return (self.moves,) if self.initial is None else (self.initial, self.moves)

    def log_matrices(
        self, values: Values, parameters: Mapping[str, Parameter], rows: MoveRows | None
    ) -> Float[Array, "#row state state"]:
        """The log transition matrix at each of the ``rows``, or the one that serves all."""
        if isinstance(self.moves, Rates):
            assert isinstance(rows, Spans)
            return self.moves.log_probabilities(values, parameters, rows)
        assert not isinstance(rows, Spans)
        return self.moves.log_probabilities(values, parameters, rows)

    def log_initial(
        self, values: Values, parameters: Mapping[str, Parameter], rows: DesignRows | None
    ) -> Float[Array, "#row state"]:
        if self.initial is None and self.rates:
            generators = self.rates.generators(values, parameters, rows)
            return safe_log(stationary(uniformised(generators)))
        if self.initial is None:
            return safe_log(stationary(jnp.exp(self.log_matrices(values, parameters, rows))))
        return self.initial.log_probabilities(values, parameters, rows)

    def reachable(
        self, parameters: Mapping[str, Parameter], *, by_moving: bool
    ) -> Bool[np.ndarray, " state"]:
        """The states that no zeros rule out: at the start, or ``by_moving`` at any later step."""
        moves = self.moves.possible(parameters)
        if self.initial is None:
            return np.ones(len(moves), bool)
        reached = self.initial.possible(parameters)
        for _ in range(len(moves) * by_moving):
            reached = reached | moves[reached].any(0)
        return reached
