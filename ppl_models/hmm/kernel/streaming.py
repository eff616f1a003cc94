"""Carry a filter on from where earlier rows left it, one row at a time."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.nn import logsumexp
from jaxtyping import Bool, Float, Int

from ppl_models.core.arrays import IMPOSSIBLE
from ppl_models.hmm.kernel.arithmetic import Logarithmic
from ppl_models.hmm.kernel.lanes import CONTINUES
from ppl_models.hmm.kernel.recursions import ChainFactors
from ppl_models.hmm.kernel.stay_lengths import ByAge
from ppl_models.hmm.kernel.stays.past import NEGLIGIBLE

# A sequence's filtered log-probabilities: of each history, or of each state and age of its stay.
type Message = Float[Array, "history age"]


class Carried(NamedTuple):
    """``needs_older`` says that some stay outgrew the messages' axis of ages."""

    messages: Float[Array, "sequence history age"]
    probabilities: Float[Array, "step state"]
    evidence: Float[Array, " step"]
    needs_older: Bool[Array, ""]


def _one_row_older(
    message: Message, log_matrix: Array, by_age: ByAge
) -> tuple[Message, Bool[Array, ""]]:
    """A semi-Markov step, and whether the oldest stay, which it drops, still mattered."""
    ending, going_on = message + by_age.ends, message + by_age.goes_on
    entering = logsumexp(logsumexp(ending, 1)[:, None] + log_matrix, 0)
    shares = jax.nn.log_softmax(jnp.stack([ending, going_on]))[..., -1]
    matters = (shares > np.log(NEGLIGIBLE)) & (message[:, -1] > IMPOSSIBLE / 2)
    return jnp.hstack([entering[:, None], going_on[:, :-1]]), matters.any()


def carry_on(
    chain: ChainFactors,
    messages: Float[Array, "sequence history age"],
    owner: Int[Array, " step"],
    is_new: Bool[Array, " step"],
) -> Carried:
    """Filter the steps that are ``is_new`` in a chain of one lane, each in its ``owner``."""
    memory, moves, n_ages = chain.memory, chain.moves(Logarithmic), messages.shape[-1]
    by_age = None if chain.stays is None else chain.stays.by_age(n_ages)
    fresh = jnp.where(np.arange(n_ages) == 0, memory.log_start, IMPOSSIBLE)

    def step(t: Array, state: Carried) -> Carried:
        before, matrix, continues = (
            state.messages[owner[t]],
            moves.at(t),
            chain.role(t) == CONTINUES,
        )
        if by_age is None:
            predicted, is_cut = chain.predict(Logarithmic, before, matrix), jnp.asarray(False)
        else:
            predicted, is_cut = _one_row_older(before, matrix[..., 0], by_age)
        joint = jnp.where(continues, predicted, fresh) + chain.log_emission(t)
        evidence = logsumexp(joint)
        message = jnp.where(is_new[t], jnp.maximum(joint - evidence, IMPOSSIBLE), before)
        return Carried(
            state.messages.at[owner[t]].set(message),
            state.probabilities.at[t].set(jnp.exp(message).reshape(memory.n_states, -1).sum(1)),
            state.evidence.at[t].set(jnp.where(evidence < IMPOSSIBLE / 2, -jnp.inf, evidence)),
            state.needs_older | (is_cut & is_new[t] & continues[0]),
        )

    blank = jnp.zeros((len(owner), memory.n_states), messages.dtype)
    start = Carried(messages, blank, blank[:, 0], jnp.asarray(False))
    return lax.fori_loop(0, chain.lanes.n_steps, step, start)
