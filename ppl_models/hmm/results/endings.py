"""Simulate sequences that end as the data's do.

Some events end a sequence, as a death does. They show as a symbol that occurs only in last rows, or
as a state that does. A replicate has the rows of the data, and how long a sequence would have gone
on without its event is unknown. So each is drawn given how it ended: with the event in its last row
and not before, or without one. Under the true model the data is then one more such replicate.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from ppl_models.core.arrays import random_key, safe_log
from ppl_models.core.errors import listed
from ppl_models.core.parameters import Values
from ppl_models.core.parameters.base import Numbers
from ppl_models.execution.mapping import over_draws
from ppl_models.hmm import factors, simulation
from ppl_models.hmm.data.bound import BoundSequences
from ppl_models.hmm.data.prepared import PreparedSequences
from ppl_models.hmm.data.rows import from_here_on
from ppl_models.hmm.kernel import DenseTerm, states
from ppl_models.hmm.results import queries
from ppl_models.results.findings import Finding

type Simulated = tuple[Int[np.ndarray, "row draw"], Float[np.ndarray, "row draw column"]]

# Something ends sequences if chance would keep it to last rows less often than this.
_CHANCE = 1e-4
# A state is only inferred, so it may seem to hold this many other rows for each last row.
_STRAY = 0.05
# The log probability of ending otherwise than the data. It is finite, so that a path always exists.
_UNLIKE = -200.0
# Whether a row holds an event: either way, certainly not, or certainly.
_ANY, _GOES_ON, _ENDS = 0, 1, 2


class Endings(NamedTuple):
    """What ends sequences: by channel, some of its symbols; and some states."""

    symbols: dict[int, Bool[Numbers, " symbol"]]
    states: Bool[Numbers, "*draw state"]

    def __bool__(self) -> bool:
        return bool(self.symbols) or bool(self.states.any())


def _last_rows(bound: BoundSequences) -> tuple[np.ndarray, np.ndarray]:
    """Which sorted positions hold a sequence's last observation, and which come before that."""
    sequences, positions = bound.sequences, np.arange(len(bound.observed))
    last = np.maximum.reduceat(np.where(bound.observed, positions, -1), sequences.starts)
    return positions == last[sequences.owner], positions < last[sequences.owner]


def _kept_to_last(codes: np.ndarray, last: np.ndarray, size: int, stray: float = 0) -> np.ndarray:
    """Mark the codes that occur only in ``last`` rows, and too often for that to be chance."""
    at_end, before = (np.bincount(codes[rows], minlength=size) for rows in (last, ~last))
    share = last.mean() if len(last) else 1
    return (before <= stray * at_end) & (share**at_end < _CHANCE)


def _ending_symbols(bound: BoundSequences, last: np.ndarray) -> dict[int, np.ndarray]:
    found = {}
    for i, (channel, profile) in enumerate(
        zip(bound.channels, bound.encoding.profiles, strict=True)
    ):
        if channel.family.is_symbolic:
            y = bound.rows.y[channel.offset]
            seen = ~np.isnan(y)
            found[i] = _kept_to_last(y[seen].astype(int), last[seen], len(profile.symbols))
    return {i: symbols for i, symbols in found.items() if symbols.any()}


def _may_end_in_a_state(bound: BoundSequences, last: np.ndarray) -> bool:
    """Whether some state is absorbing, or some number is kept to last rows."""
    moves = bound.model.chain.moves.possible(bound.parameters)
    if len(moves) > 1 and (moves.diagonal() & (moves.sum(1) == 1)).any():
        return True
    for y in (y for c in bound.channels if not c.family.is_symbolic for y in bound.rows.y[c.span]):
        at_end, counts = np.unique(y[last & ~np.isnan(y)], return_counts=True)
        frequent = at_end[last.mean() ** counts < _CHANCE]
        if len(frequent) and not np.isin(frequent, y[~last]).all():
            return True
    return False


def findings(bound: BoundSequences) -> list[Finding]:
    """In continuous time, the known states that end sequences although the model leaves them."""
    rates, known, labels = bound.model.chain.rates, bound.rows.known, bound.model.state_labels
    if rates is None or known is None:
        return []
    is_seen = known < len(labels)
    is_last = ~np.append(
        from_here_on(is_seen | bound.observed, bound.rows.lengths)[1:]
        & bound.sequences.continues[1:],
        False,
    )
    at_end, before = (
        np.bincount(known[is_seen & rows], minlength=len(labels)) for rows in (is_last, ~is_last)
    )
    ending = (before == 0) & (is_last.mean() ** at_end < _CHANCE) & rates.allowed.any(1)
    if not ending.any():
        return []
    message = (
        f"Nothing follows {listed([labels[i] for i in np.flatnonzero(ending)])} in any sequence, "
        "so the data hardly bears on the rates out of it, which forecasts and stays depend on."
    )
    return [
        Finding(
            "never_left", True, message, "If it is final, fill its row of fixed['rate'] with zeros."
        )
    ]


def _posterior_path(draw: tuple[Values, Array], data: PreparedSequences) -> Int[Array, "step lane"]:
    # It must not share its random numbers with the replicate's.
    key = jax.random.fold_in(random_key(draw[1]), 2**20)
    return states.draw_path(queries.unweighted(draw[0], data), key).cells


def _find(bound: BoundSequences, draws: Values, seeds: np.ndarray) -> tuple[Endings, np.ndarray]:
    """The endings under each draw, and which sorted positions are in an ending state under it."""
    last, seen, n_states = _last_rows(bound)[0], bound.observed, bound.model.n_states
    symbols = _ending_symbols(bound, last)
    if not _may_end_in_a_state(bound, last):
        none = np.zeros((len(seeds), n_states), bool)
        return Endings(symbols, none), np.zeros((len(seeds), 1), bool)
    cells = over_draws(_posterior_path, (draws, seeds), bound.prepared_for(draws))
    paths = bound.grid.to_rows(cells.swapaxes(0, 1)).T
    ending = np.array([_kept_to_last(path[seen], last[seen], n_states, _STRAY) for path in paths])
    return Endings(symbols, ending), np.take_along_axis(ending, paths, 1)


def _allowed(ending: Bool[Array, " choice"], event: Int[Array, " cell"]) -> Array:
    """``[cell, choice]``: whether each choice agrees with what is known of the cell's event."""
    return (event[:, None] == _ANY) | (ending == (event[:, None] == _ENDS))


def _simulate_given(
    draw: tuple[Values, Array, Array, Array],
    data: PreparedSequences,
    symbols: dict[int, tuple[Array, Array]],
) -> tuple[Array, Array]:
    """A path and its observations, given each cell's event of states and of each channel."""
    values, seed, ending_states, state_events = draw
    path_key, emission_key, symbol_key = jax.random.split(random_key(seed), 3)
    evidence, chances = jnp.where(_allowed(ending_states, state_events.ravel()), 0, _UNLIKE), {}
    for i, (ending, events) in symbols.items():
        table = data.tables[i]
        rows = table and table.take(data.codes[i].ravel())
        channel = data.channels[i]
        probs = channel.family.mean(channel.arguments(values, data.parameters, rows))
        allowed = _allowed(ending, events.ravel())
        chances[i] = probs, allowed
        evidence += jnp.maximum(safe_log((probs * allowed[:, None]).sum(-1)), _UNLIKE)
    chain = factors.chain_of(values, data, observed=False)
    term = DenseTerm(evidence.reshape(*state_events.shape, -1).swapaxes(1, 2))
    chain = replace(chain, emissions=(*chain.emissions, term), weights=None)
    path = states.draw_path(chain, path_key).cells
    y = simulation.along(path, values, data, emission_key)
    for i, (probs, allowed) in chances.items():
        own = probs[jnp.arange(len(probs)), path.ravel()]
        logits = jnp.where(allowed, jnp.maximum(safe_log(own), _UNLIKE), -jnp.inf)
        drawn = jax.random.categorical(jax.random.fold_in(symbol_key, i), logits)
        y = y.at[data.channels[i].offset].set(drawn.reshape(path.shape))
    return path, y


def ending_alike(bound: BoundSequences, draws: Values, seeds: np.ndarray) -> Simulated | None:
    """Paths and observations in sorted order that end as the data does, if anything ends it.

    Rows that follow an event, as padding does, are missing.
    """
    if bound.model.chain.has_exact:
        # The spans themselves say how each sequence ends.
        return queries.simulate(bound, draws, seeds) if bound.observed.any() else None
    endings, in_ending_state = _find(bound, draws, seeds)
    if not endings:
        return None
    (last, before), grid, owner = _last_rows(bound), bound.grid, bound.sequences.owner

    def events(ends: np.ndarray, known: np.ndarray) -> np.ndarray:
        by_row = np.where(last & known, np.where(ends, _ENDS, _GOES_ON), _GOES_ON * before)
        return grid.to_cells(by_row.astype(np.int8), _ANY)

    symbols, ended = {}, in_ending_state & last
    for i, ending in endings.symbols.items():
        y = bound.rows.y[bound.channels[i].offset]
        ends = np.isin(y, np.flatnonzero(ending))
        symbols[i], ended = (ending, events(ends, ~np.isnan(y))), ended | ends
    given = draws, seeds, endings.states, events(in_ending_state, last)
    paths, cells = over_draws(_simulate_given, given, bound.prepared_for(draws), symbols)
    paths = grid.to_rows(paths.swapaxes(0, 1))
    y = queries.as_responses(paths, grid.to_rows(np.moveaxis(cells, 2, 0)))
    has_ended = np.logical_or.reduceat(ended, bound.sequences.starts, 1)[:, owner]
    is_after = (has_ended & ~(last | before)).T
    return paths, np.where(is_after[..., None], np.nan, y)


def replicate(bound: BoundSequences, draws: Values, seeds: np.ndarray) -> Simulated:
    """Paths and observations like the data's, in sorted order."""
    return ending_alike(bound, draws, seeds) or queries.simulate(bound, draws, seeds)


def endings_in(bound: BoundSequences, draw: Values) -> Endings:
    """What ends the sequences of ``bound``'s data, under one draw."""
    if not bound.has_rows:
        return Endings({}, np.zeros(bound.model.n_states, bool))
    symbols, ending_states = _find(bound, draw, np.zeros(1, int))[0]
    return Endings(symbols, ending_states[0])


def after_the_end(
    endings: Endings,
    bound: BoundSequences,
    path: Int[np.ndarray, " row"],
    y: Float[np.ndarray, "row column"],
) -> Bool[np.ndarray, " row"]:
    """Which sorted rows of a free simulation follow the event that ends their sequence."""
    ends = np.asarray(endings.states)[path]
    for i, ending in endings.symbols.items():
        ends |= np.asarray(ending)[y[:, bound.channels[i].offset].astype(int)]
    earlier = np.cumsum(ends) - ends
    return earlier > earlier[bound.sequences.starts][bound.sequences.owner]
