"""Which of a hidden Markov model's parameters the data has any bearing on."""

import numpy as np

from ppl_models.core.parameters import Values
from ppl_models.hmm.continuous.spans import Spans
from ppl_models.hmm.data.bound import BoundSequences
from ppl_models.hmm.data.rows import Covariates, from_here_on
from ppl_models.results import channels
from ppl_models.results.reach import gram, independent_terms


def coverage(bound: BoundSequences) -> Values:
    """What the rows that count show, in sums that add up over parts of the data.

    By parameter prefix, the Gram matrix of the terms that predict it; and each channel's own.
    """
    model, encoding, rows = bound.model, bound.encoding, bound.rows
    counts = np.ones(rows.y.shape[1], bool) if rows.weights is None else rows.weights > 0
    seen = ~np.isnan(rows.y) & counts
    informs = seen.any(0) | (counts & (rows.known is not None and rows.known != model.n_states))
    # A step matters only if something is observed at it, or later in its sequence.
    matters, firsts = from_here_on(informs, rows.lengths), rows.firsts

    def chain(covariates: Covariates | None, chosen: np.ndarray) -> np.ndarray:
        design = covariates and covariates.distinct
        design = design.covariates if isinstance(design, Spans) else design
        if covariates is None or design is None:
            return np.array([[float(chosen.any())]])
        return gram(design.terms[np.unique(covariates.codes[chosen])])

    found = {
        "initial": chain(rows.initial, matters[firsts]),
        model.chain.moves.name: chain(rows.moves, np.delete(matters, firsts)),
    }
    for channel, profile, table in zip(model.channels, encoding.profiles, rows.tables, strict=True):
        found |= channels.coverage(channel, profile, rows.y[channel.span], counts, table)
    return found


def reached(bound: BoundSequences, coverage: Values) -> Values:
    """For each parameter, a mask that has as many entries as the data can determine."""
    model, layout = bound.model, bound.layout
    moves = bool(coverage[model.chain.moves.name].any())
    visited = model.chain.reachable(bound.parameters, by_moving=moves)
    along = {"state": visited, "from_state": visited & moves}
    for predictor in model.predictors:
        along[predictor.term_dim] = independent_terms(coverage[predictor.prefix])
    if model.chain.initial is None and not moves:
        # Only the stationary distribution is seen, which is worth one row of transitions.
        along["from_state"] = np.arange(model.n_states) == 0
        along[f"{model.chain.moves.name}_term"] = independent_terms(coverage["initial"])

    masks = channels.reached(layout, model.channels, coverage, along)
    for channel in model.channels if model.chain.has_exact else ():
        for name, dims in channel.parameter_dims().items():
            if "state" in dims:
                by_state = np.moveaxis(masks[name], dims.index("state"), 0)
                by_state[~model.chain.shows(channel, model.n_states)] = False
    return masks
