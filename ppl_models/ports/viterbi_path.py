"""Viterbi's algorithm with its working shown, for teaching."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ppl_models.core.errors import DataError
from ppl_models.hmm.fit import HMMFit
from ppl_models.hmm.model import HMM
from ppl_models.hmm.results import queries
from ppl_models.tables.containers import to_pandas


@dataclass(frozen=True)
class ViterbiResult:
    """The best path, and the two tables from which it is read.

    Attributes
    ----------
    path, log_probability
        The most probable states, and the log of their joint probability with the symbols.
    trellis, prob_history
        Per step and state, the log-probability of the best path that ends there.
    state_history
        Per step and state, where that path was one step earlier; at the first step, the state
        itself.
    """

    path: pd.Series
    log_probability: float
    trellis: pd.DataFrame
    state_history: pd.DataFrame
    fit: HMMFit

    @property
    def prob_history(self) -> pd.DataFrame:
        return self.trellis

    def plot(self, steps: int = 20, *, ax: Any = None) -> Any:
        """The trellis of the first ``steps``, as `HMMFit.plot_trellis` draws it."""
        return self.fit.plot_trellis(steps=steps, ax=ax)


def viterbi(
    symbol_sequence: Any,
    transition_matrix: Any,
    emission_matrix: Any,
    initial_matrix: Any,
    states: Sequence[Hashable] | None = None,
    *,
    symbols: Sequence[Hashable] | None = None,
    base: float = math.e,
) -> ViterbiResult:
    """Decode one sequence of symbols under known probabilities.

    Parameters
    ----------
    symbol_sequence : list, array, Series or str
        A string is read a character at a time.
    transition_matrix : ``(from, to)``
    emission_matrix : ``(state, symbol)`` or ``(symbol, state)``
        Whichever axis sums to 1 holds the symbols.
    initial_matrix : ``(state,)`` or ``(state, 1)``
        All three hold probabilities, or their logarithms to base 2 or e.
    states, symbols : list, optional
        Names, where the matrices are not DataFrames. Unnamed symbols are the sequence's own,
        sorted, if it shows them all. Otherwise it must be clear from the sequence whether they are
        numbered from 0 or from 1.
    base : float
        Of the logarithms in the result; the textbook example uses 2.

    Examples
    --------
    >>> from ppl_models import ports
    >>> dice = [[1 / 6] * 6, [0.1] * 5 + [0.5]]
    >>> result = ports.viterbi(
    ...     [1, 2, 4, 3, 5, 6, 6, 6, 6, 6], [[0.95, 0.05], [0.1, 0.9]], dice, [0.5, 0.5], ["F", "L"]
    ... )
    >>> "".join(result.path)
    'LLLLLLLLLL'
    """
    transition = _probabilities("transition_matrix", transition_matrix, transposable=False)
    emission = _probabilities(
        "emission_matrix", emission_matrix, transposable=True, n_rows=len(transition)
    )
    initial = _probabilities("initial_matrix", initial_matrix, transposable=True, n_rows=1).iloc[0]
    if states is None:
        named = (
            axis
            for axis in (transition.index, emission.index, initial.index)
            if not isinstance(axis, pd.RangeIndex)
        )
        states = next(named, transition.index).tolist()
    sequence = pd.Series(
        list(symbol_sequence) if isinstance(symbol_sequence, str) else to_pandas(symbol_sequence)
    )
    if symbols is not None:
        emission = (
            emission.set_axis(list(symbols), axis=1)
            if isinstance(emission.columns, pd.RangeIndex)
            else emission
        )
    elif isinstance(emission.columns, pd.RangeIndex) and not isinstance(
        to_pandas(emission_matrix), pd.DataFrame
    ):
        emission = emission.set_axis(_implied_symbols(sequence, emission.shape[1]), axis=1)
    if isinstance(symbol_sequence, str):
        emission = emission.rename(columns=str)

    fit = HMM(states, {"symbol": "categorical"}).with_params(
        sequence, initial=initial, transition=transition, symbol_probs=emission
    )
    scores, origins = queries.trellis(fit.bound, fit.values)
    names = pd.Index(fit.model.state_labels, name="state")
    trellis = pd.DataFrame(scores / np.log(base), sequence.index, names)
    history = pd.DataFrame(names.to_numpy()[origins], sequence.index, names)
    return ViterbiResult(fit.decode(), float(trellis.iloc[-1].max()), trellis, history, fit)


def _probabilities(
    name: str, matrix: Any, *, transposable: bool, n_rows: int | None = None
) -> pd.DataFrame:
    """A user's matrix of probabilities or their logarithms, as rows that sum to 1."""
    table = pd.DataFrame(to_pandas(matrix), dtype=float)
    forms = [table] if (table > 0).any(axis=None) else [2**table, np.exp(table)]
    for form in [*forms, *(form.T for form in forms if transposable)]:
        if n_rows in (None, len(form)) and np.allclose(form.sum(axis=1), 1, atol=1e-5, rtol=0):
            return form
    raise DataError(
        f"{name} must hold probabilities, or their logarithms to base 2 or e, that sum to 1 for "
        "each state; rows of the transition matrix are the states moved from."
    )


def _implied_symbols(sequence: pd.Series, count: int) -> list[Hashable]:
    """Names for ``count`` unnamed symbols: the sequence's own, or numbers from 0 or from 1."""
    seen = sorted(sequence.dropna().unique().tolist())
    if len(seen) == count:
        return seen
    numbers = set(pd.to_numeric(pd.Series(seen), errors="coerce"))
    fitting = [
        options for options in (range(count), range(1, count + 1)) if numbers <= set(options)
    ]
    if len(fitting) != 1:
        raise DataError(
            f"The sequence shows {len(seen)} symbols and emission_matrix has {count}. Name them "
            "with symbols=."
        )
    return list(fitting[0])
