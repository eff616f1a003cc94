"""Which of a hidden Markov model's parameters the data has any bearing on."""

from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Bool, Float

from ppl_models.core.parameters import Values
from ppl_models.hmm.data import Covariates, Rows
from ppl_models.hmm.encoding import Encoding
from ppl_models.hmm.parameterisation import Parameterisation
from ppl_models.results.reach import independent_terms, seen_together

if TYPE_CHECKING:
    from ppl_models.hmm.model import MarkovModel


def _gram(design: Float[np.ndarray, "row term"]) -> Float[np.ndarray, "term term"]:
    return design.T @ design


def coverage(model: "MarkovModel", encoding: Encoding, rows: Rows) -> Values:
    """What the rows that count show, in sums that add up over parts of the data.

    By parameter stem, the Gram matrix of the terms that predict it. By channel, how often each
    symbol occurs, or each pair of columns is seen together.
    """
    counts = np.ones(rows.y.shape[1], bool) if rows.weights is None else rows.weights > 0
    seen = ~np.isnan(rows.y) & counts
    informs = seen.any(0) | (counts & (rows.known is not None and rows.known < model.n_states))
    # A step matters only if something is observed at it, or later in its sequence.
    ends, total = np.cumsum(rows.lengths), np.cumsum(informs)
    matters = np.repeat(total[ends - 1], rows.lengths) > total - informs
    firsts = ends - rows.lengths

    def chain(stem: str, covariates: Covariates | None, chosen: np.ndarray) -> np.ndarray:
        if covariates is None:
            return np.array([[float(chosen.any())]])
        used = np.unique(covariates.codes[chosen])
        return _gram(covariates.table[used, : len(encoding.designs[stem].terms)])

    found = {
        "initial": chain(model.chain_stems[0], rows.initial, matters[firsts]),
        "transition": chain("transition", rows.transition, np.delete(matters, firsts)),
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


def _possible(parameterisation: Parameterisation, stem: str) -> np.ndarray:
    if stem in parameterisation.allowed:
        return parameterisation.allowed[stem]
    return parameterisation.parameters[stem].fixed != 0


def _visited(parameterisation: Parameterisation, *, moves: bool) -> Bool[np.ndarray, " state"]:
    """The states that the zeros among the chain's probabilities leave open."""
    model = parameterisation.model
    if model.is_stationary:
        return np.ones(model.n_states, bool)
    visited = _possible(parameterisation, "initial")
    for _ in range(model.n_states * moves):
        visited = visited | _possible(parameterisation, "transition")[visited].any(0)
    return visited


def reached(parameterisation: Parameterisation, coverage: Values) -> Values:
    """For each parameter, a mask that has as many entries as the data can determine."""
    model, layout = parameterisation.model, parameterisation.layout
    moves = bool(coverage["transition"].any())
    visited = _visited(parameterisation, moves=moves)
    along = {"state": visited, "from_state": visited & moves}
    for stem in model.formulas:
        along[f"{stem}_term"] = independent_terms(coverage[stem])
    if model.is_stationary and not moves:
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
