"""The E-step: how often each factor of a chain is expected to apply."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ppl_models.core.arrays import IMPOSSIBLE
from ppl_models.hmm.kernel import stay_lengths, stays
from ppl_models.hmm.kernel.arithmetic import Arithmetic
from ppl_models.hmm.kernel.lanes import sweep
from ppl_models.hmm.kernel.recursions import ChainFactors, LaneEnds, backward, forward, lane_ends
from ppl_models.hmm.kernel.terms import Term, row


def expected_counts(chain: ChainFactors) -> tuple[Float[Array, " lane"], tuple[Any, ...]]:
    """The log-likelihood of each lane, and the counts of each of ``chain.values``.

    A term's counts are the gradient of the log-likelihood. Those of stays are `StayCounts`.
    """
    return counts_and_ends(chain)[:2]


def counts_and_ends(
    chain: ChainFactors,
) -> tuple[Float[Array, " lane"], tuple[Any, ...], LaneEnds | None]:
    """`expected_counts`, and the `lane_ends` of a stretch."""

    def run(arithmetic: Arithmetic) -> tuple[Array, Array, Array, LaneEnds | None]:
        filtered = forward(chain, arithmetic)
        smoothed, moves = backward(chain, arithmetic, filtered)
        ends = lane_ends(chain, arithmetic, filtered, smoothed)
        return filtered.log_likelihood[0], smoothed, moves, ends

    if chain.stays is None:
        (log_likelihood, smoothed, moves, ends), of_stays = chain.exactly(run), list[Any]()
    else:
        filtered = stays.filter_stays(chain)
        smoothed, moves, *of_stays = stays.smooth_and_count(chain, filtered)
        log_likelihood, ends = filtered.evidence.sum(0), None

    def tally(term: Term) -> Any:
        def weight(t: Array) -> Array:
            return chain.counted(t, chain.memory.gathered(row(smoothed, t), len(term.at(t))))

        def step(t: Array, total: Any) -> Any:
            return term.tally(total, t, weight(t))

        if chain.lanes.unrolled:
            return term.total(jax.vmap(weight)(jnp.arange(len(smoothed))))
        tallies: Any = sweep(step, chain.lanes, term.empty(smoothed.shape[-1]))
        return term.finish(tallies)

    return log_likelihood, (moves, *map(tally, chain.emissions), *of_stays), ends


def gradient(chain: ChainFactors) -> tuple[Float[Array, " lane"], tuple[Any, ...]]:
    """The log-likelihood of each lane, and the gradient of their sum for ``chain.values``."""
    lanes, counts = expected_counts(chain)
    if chain.stays is None:
        return lanes, counts
    return lanes, (*counts[:-1], stay_lengths.gradient(chain.stays, counts[-1]))


def entropy(chain: ChainFactors) -> Array:
    """Return the entropy of the path given the data: log p(data) - E[log p(data, path)]."""
    (lanes, counts), n_terms = expected_counts(chain), 1 + len(chain.emissions)
    expected = jax.tree.map(
        lambda count, factor: jnp.where(factor < IMPOSSIBLE / 2, 0, count * factor).sum(),
        counts[:n_terms],
        chain.values[:n_terms],
    )
    total: Any = sum(jax.tree.leaves(expected))
    if chain.stays is not None:
        total += stay_lengths.expected_log_likelihood(chain.stays, counts[-1])
    return lanes.sum() - total
