"""What the zeros among a chain's transitions mean for the way that its recursions run."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ppl_models.core.parameters import Parameter
from ppl_models.hmm.kernel import MovePattern
from ppl_models.hmm.kernel.arithmetic import smallest_scalable
from ppl_models.hmm.specification import MarkovSpecification
from ppl_models.regression.probabilities import ConstantProbabilities


class KindOfStep(NamedTuple):
    """The ``scalable`` and ``pattern`` of `ChainFactors`, which choose how a step is computed."""

    scalable: bool | None
    pattern: MovePattern | None

    @property
    def is_joined(self) -> bool:
        return bool(self.pattern and self.pattern.is_joined)


def _fixed_pattern(model: MarkovSpecification, parameters: dict[str, Parameter]) -> MovePattern:
    """The moves that the model allows at any values. A stay of several rows counts as one."""
    moves = model.chain.moves
    if isinstance(moves, ConstantProbabilities):
        allowed = parameters[moves.name].fixed != 0
    else:
        allowed = moves.possible(parameters)
    return MovePattern.of(allowed | np.eye(len(allowed), dtype=bool) if model.dwell else allowed)


def _is_plain(model: MarkovSpecification) -> bool:
    """Whether a row's state is all that the chain remembers, as a `MovePattern` needs."""
    return not model.dwell and model.n_histories == model.n_states


def may_cut(model: MarkovSpecification, parameters: dict[str, Parameter]) -> bool:
    """Whether a long sequence is quicker in many lanes than in one."""
    pattern = _fixed_pattern(model, parameters)
    return pattern.may_cut if _is_plain(model) else pattern.is_full


def steps_for(
    model: MarkovSpecification,
    parameters: dict[str, Parameter],
    span: float,
    transitions: Float[np.ndarray, "draw state state"] | None = None,
    *,
    is_unrolled: bool = False,
) -> KindOfStep:
    """Choose the kind of step for sequences that ``span`` up to this many lanes.

    It suits any values of the parameters, or only the ``transitions`` if those are given.
    """
    chain = model.chain
    if transitions is None:
        may_scale = chain.moves.possible(parameters).all() and not chain.has_exact
        scalable, pattern = None if may_scale else False, _fixed_pattern(model, parameters)
    else:
        scalable = bool(transitions.min() > np.exp(smallest_scalable(float)))
        pattern = MovePattern.of(transitions.any(0))
    if not _is_plain(model):
        return KindOfStep(scalable, None)
    return KindOfStep(scalable, pattern.on(span, is_unrolled=is_unrolled))
