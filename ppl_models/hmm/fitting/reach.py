"""Which of a hidden Markov model's parameters the data has any bearing on."""

import numpy as np
from jaxtyping import Float

from ppl_models.core.parameters import Values
from ppl_models.hmm.data.bound import BoundSequences
from ppl_models.hmm.data.rows import Covariates
from ppl_models.results.reach import independent_terms, seen_together


def _gram(design: Float[np.ndarray, "row term"]) -> Float[np.ndarray, "term term"]:
    return design.T @ design


def coverage(bound: BoundSequences) -> Values:
    """What the rows that count show, in sums that add up over parts of the data.

    By parameter stem, the Gram matrix of the terms that predict it. By channel, how often each
    symbol occurs, or each pair of columns is seen together.
    """
    model, encoding, rows = bound.model, bound.encoding, bound.rows
    counts = np.ones(rows.y.shape[1], bool) if rows.weights is None else rows.weights > 0
    seen = ~np.isnan(rows.y) & counts
    informs = seen.any(0) | (counts & (rows.known is not None and rows.known < model.n_states))
    # A step matters only if something is observed at it, or later in its sequence.
    ends, total = np.cumsum(rows.lengths), np.cumsum(informs)
    matters = np.repeat(total[ends - 1], rows.lengths) > total - informs
    firsts = rows.firsts

    def chain(covariates: Covariates | None, chosen: np.ndarray) -> np.ndarray:
        if covariates is None:
            return np.array([[float(chosen.any())]])
        used = np.unique(covariates.codes[chosen])
        return _gram(covariates.distinct.terms[used])

    found = {
        "initial": chain(rows.initial, matters[firsts]),
        "transition": chain(rows.moves, np.delete(matters, firsts)),
    }
    for channel, profile, table in zip(model.channels, encoding.profiles, rows.tables, strict=True):
        own = seen[channel.span]
        if channel.family.is_symbolic:
            codes = rows.y[channel.offset, own[0]].astype(int)
            found[channel.name("")] = np.bincount(codes, minlength=len(profile.symbols))
        else:
            found[channel.name("")] = seen_together(own)
        for argument, design in table.designs.items() if table else ():
            found[channel.name(argument)] = _gram(design[own.any(0)])
    return found


def reached(bound: BoundSequences, coverage: Values) -> Values:
    """For each parameter, a mask that has as many entries as the data can determine."""
    model, layout = bound.model, bound.layout
    moves = bool(coverage["transition"].any())
    visited = model.chain.reachable(bound.parameters, by_moving=moves)
    along = {"state": visited, "from_state": visited & moves}
    for predictor in model.predictors:
        along[predictor.term_dim] = independent_terms(coverage[predictor.stem])
    if model.chain.initial is None and not moves:
        # Only the stationary distribution is seen, which is worth one row of transitions.
        along["from_state"] = np.arange(model.n_states) == 0
        along["transition_term"] = independent_terms(coverage["initial"])

    masks = {}
    for name, dims in layout.dims.items():
        masks[name] = np.ones(layout.shape(name), bool)
        for axis, dim in enumerate(dims):
            np.moveaxis(masks[name], axis, 0)[~along.get(dim, np.True_)] = False
    for channel in model.channels:
        shown = coverage[channel.name("")] > 0
        for argument, name in channel.names.items():
            n_axes = channel.family.arguments[argument].n_axes
            each = shown.diagonal() if shown.ndim == 2 else shown
            masks[name] &= (shown.any(), each, shown)[n_axes]
    return masks
