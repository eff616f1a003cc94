"""Find the rows that show an exact state, and the spans during which one would have been seen."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from ppl_models.core.errors import DataError, listed, plain
from ppl_models.core.parameters import Layout
from ppl_models.hmm.continuous.rates import Rates
from ppl_models.hmm.continuous.spans import Spans
from ppl_models.hmm.data.known import KnownStates
from ppl_models.hmm.data.rows import Covariates, SortedRows, from_here_on
from ppl_models.hmm.data.sequences import Sequences
from ppl_models.hmm.specification import MarkovSpecification
from ppl_models.observations.arguments import Profile
from ppl_models.tables import labels

# A channel, one of its symbols and an exact state that the symbol stands for, each by position.
type Marker = tuple[int, int, int]


def markers_of(
    model: MarkovSpecification, profiles: Sequence[Profile], tables: Mapping[str, Any]
) -> tuple[Marker, ...]:
    """The symbols that stand for exact states, by their probabilities in ``tables`` or by name."""
    if not model.exact_states:
        return ()
    is_exact, found = np.isin(np.arange(model.n_states), model.exact_states), list[Marker]()
    for i, (channel, profile) in enumerate(zip(model.channels, profiles, strict=True)):
        if not channel.family.is_symbolic:
            continue
        name, coords = (
            channel.name("probs"),
            {"state": model.state_labels, "symbol": profile.symbols},
        )
        probs = Layout({name: ("state", "symbol")}, coords).array(name, tables.get(name, np.nan))
        others = probs[~is_exact]
        is_own = (probs == 1) | _namesakes(model, profile.symbols)
        marks = (others == 0).all(0) | (is_own & ~(others > 0).any(0))
        # A row that its fixed entries fill leaves nothing for the free ones.
        can_emit = (probs > 0) | (np.isnan(probs) & (np.nansum(probs, 1, keepdims=True) < 1))
        pairs = np.argwhere(marks & can_emit & is_exact[:, None]).tolist()
        found += [(i, symbol, state) for state, symbol in pairs]
    if model.known is None and (unseen := set(model.exact_states) - {state for *_, state in found}):
        raise DataError(
            f"Nothing shows when {listed([model.state_labels[i] for i in sorted(unseen)])} is "
            "entered. Name it in a known= column, or give it a categorical symbol of its own: one "
            "with its name, or one that fixed= lets no other state emit."
        )
    return tuple(found)


def _namesakes(
    model: MarkovSpecification, symbols: Sequence[Hashable]
) -> Bool[np.ndarray, "state symbol"]:
    """Which symbols have a state's name. Equal numbers count only if every symbol is a state."""
    own = model.own_state_labels
    states = labels.positions_in(own, symbols)
    is_meant = (states >= 0).all() | np.array([isinstance(symbol, str) for symbol in symbols])
    return (np.arange(model.n_states)[:, None] % len(own) == states) & is_meant


def kept_to_markers(
    probs: Float[np.ndarray, "state symbol"], markers: Sequence[tuple[int, int]]
) -> Float[np.ndarray, "state symbol"]:
    """Fixed probabilities in which these ``(symbol, state)`` pairs go only with each other."""
    marks = np.zeros(probs.shape, bool)
    for symbol, state in markers:
        marks[state, symbol] = True
    is_ruled_out = ~marks & (marks.any(0) | marks.any(1, keepdims=True))
    return np.where(is_ruled_out & np.isnan(probs), 0, probs)


def with_markers(
    known: KnownStates,
    model: MarkovSpecification,
    markers: Sequence[Marker],
    y: Float[np.ndarray, "column row"],
    rates: Rates,
) -> KnownStates:
    """Add to the ``known`` states what the observations show.

    A marker symbol shows its exact state, and any other observation rules out the final states.
    """
    possible, is_marked = known.table[known.codes], np.zeros(y.shape[1], bool)
    for channel, symbol in {marker[:2] for marker in markers}:
        rows = y[model.channels[channel].offset] == symbol
        states = [marker[2] for marker in markers if marker[:2] == (channel, symbol)]
        possible[rows] &= np.isin(np.arange(model.n_states), states)
        is_marked |= rows
    is_alive = ~np.isnan(y).all(0) & ~is_marked & (known.codes == model.n_states)
    possible[is_alive] &= ~rates.is_final
    return KnownStates.of(possible)


def distinct_spans(spans: Spans, *, by_watching: bool) -> Covariates[Spans]:
    """The distinct ones of these ``spans``, grouped by generator, and which applies where."""
    distinct, codes = Covariates.of(spans._replace(generator=None))
    return Covariates(distinct.grouped(by_watching=by_watching), codes)


def with_watching(rows: SortedRows, rates: Rates) -> SortedRows:
    """``rows``, whose spans say whether they are watched, and whether they end in an exact state.

    A sequence is watched up to its last row that says whether it is in an exact state. After that,
    as in a forecast or at a state censored as "ill or dead", an entry may pass unseen.
    """
    known, moves, is_observed = rows.known_states, rows.moves, ~np.isnan(rows.y).all(0)
    assert known and moves and isinstance(moves.distinct, Spans)
    table = known.table
    some, every = (table & rates.is_exact).any(1), ~(table & ~rates.is_exact).any(1)
    is_blank = (known.codes == rates.n_states) & ~is_observed
    is_vague = (known.codes > rates.n_states) & (some & ~every)[known.codes] & ~is_observed
    is_vague |= (table & rates.is_final).any(1)[known.codes] & ~every[known.codes]
    decides = ~is_blank & ~is_vague
    spans = moves.distinct.take(moves.codes)._replace(
        is_watched=np.delete(from_here_on(decides, rows.lengths), rows.firsts),
        ends_in_exact=np.delete(every[known.codes] & decides, rows.firsts),
    )
    distinct, codes = distinct_spans(spans, by_watching=rates.leaves_exact)
    return rows._replace(moves=Covariates(distinct, codes))


def refuse_rows_after_death(
    known: KnownStates,
    is_observed: Bool[np.ndarray, " row"],
    rates: Rates,
    sequences: Sequences,
    index: pd.Index,
    states: Sequence[Hashable],
) -> None:
    """Refuse any information after a row in an exact state that is never left."""
    table = known.table
    is_last = (table.any(1) & ~(table & ~rates.is_final).any(1))[known.codes]
    informs = is_observed | (known.codes != rates.n_states)
    goes_on = is_last[:-1] & (from_here_on(informs, sequences.lengths) & sequences.continues)[1:]
    if goes_on.any():
        last = int(goes_on.argmax())
        entered, after = index[sequences.rows[[last, last + 1 + informs[last + 1 :].argmax()]]]
        raise DataError(
            f"Row {plain(after)!r} of sequence {plain(sequences.ids[sequences.owner[last]])!r} "
            f"comes after its exact entry into {states[table[known.codes[last]].argmax()]!r} at "
            f"row {plain(entered)!r}, and that state is never left. Remove the row, or correct its "
            "time."
        )
