"""Starts for a semi-Markov model, from the modes of the Markov model that it generalises."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ppl_models.core.parameters import Values, nearest
from ppl_models.hmm.data.bound import BoundSequences
from ppl_models.hmm.specification import MarkovSpecification
from ppl_models.inference.search import starts_from_sample
from ppl_models.observations.starts import completed

# The search begins with the Markov model's modes, and with at least this many of its starts.
_FRESH_STARTS = 6
# A Markov chain prefers short stays, so starts also try longer and more regular ones. Each pair is
# a factor on the mean and a concentration.
_STRETCHES = ((1.0, 1.0), (1.5, 4.0), (3.0, 10.0))


def starts_with_stays(
    bound: BoundSequences, rng: np.random.Generator, count: int | None
) -> list[Values]:
    """Return up to ``count`` starts from a search of the Markov model, which costs far less."""
    markov = replace(bound, model=as_markov(bound.model))
    markov.sequences = bound.sequences
    modes = starts_from_sample(markov, rng)
    modes += markov.starts(rng, max(count or 0, _FRESH_STARTS))
    each = [from_markov(bound, mode) for mode in modes]
    ranked = [*each[0], *(own[i % len(own)] for i, own in enumerate(each[1:], 1))]
    return ranked[:count]


def as_markov(model: MarkovSpecification) -> MarkovSpecification:
    """Return the model without ``dwell``. Of the chain's fixed values, only zeros are kept."""
    dwell = model.chain.dwell
    assert dwell is not None
    of_chain = (*dwell.names, "transition", "transition_coef", "transition_sd")

    def others(choices: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in choices.items() if name not in of_chain}

    is_zero = (np.asarray(model.all_fixed["transition"]) == 0) & ~np.eye(model.n_states, dtype=bool)
    return replace(
        model,
        dwell=None,
        transition=None,
        order_by=None,
        priors=model.priors if isinstance(model.priors, str) else others(model.priors),
        fixed=others(model.fixed) | {"transition": np.where(is_zero, 0, np.nan)},
    )


def from_markov(bound: BoundSequences, markov: Values) -> list[Values]:
    """Starts with the emissions and the moves of a mode of `as_markov`."""
    chain, longest = bound.model.chain, bound.rows.lengths.max()
    assert chain.dwell is not None
    matrix = markov["transition"] + 1e-3 / longest
    leaving = matrix * ~np.eye(len(matrix), dtype=bool)
    mean = np.minimum(matrix.diagonal() / leaving.sum(1), longest) + 0.1
    moves = chain.moves.start(matrix / matrix.sum(1, keepdims=True), bound.encoding.designs)
    return [
        completed(bound.parameters, markov | moves | chain.dwell.start(stretch * mean, shape))
        for stretch, shape in _STRETCHES
    ]


def restretched(bound: BoundSequences, values: Values) -> list[Values]:
    """Starts in which one state's stays are half or twice as long, which EM cannot step to."""
    dwell = bound.model.chain.dwell
    assert dwell is not None
    each = np.eye(bound.model.n_states)[bound.parameters[dwell.mean].varies]
    return [
        nearest(bound.parameters, values | {dwell.mean: (values[dwell.mean] + 0.1) * 2.0**power})
        for power in (*each, *-each)
    ]
