"""A formula for each move: one design with the terms of all, and zeros for those a move lacks."""

from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from ppl_models.core.errors import DataError
from ppl_models.core.parameters import Choices, Parameter
from ppl_models.regression import syntax
from ppl_models.regression.formulas import Design
from ppl_models.regression.predictor import Predictor
from ppl_models.regression.terms import Formula, RandomTerms, parse

type MoveTexts = Mapping[tuple[Hashable, Hashable], str]


class MoveFormula(NamedTuple):
    """The move as the user named it, where it is among all the pairs of states, and its formula."""

    name: tuple[Hashable, Hashable]
    entries: Bool[np.ndarray, "state state"]
    formula: Formula


def read_moves(
    texts: MoveTexts, state: Callable[[Hashable], Bool[np.ndarray, " state"]]
) -> list[MoveFormula]:
    """Parse each move's formula. ``state(name)`` marks the states of a name, or refuses it."""
    moves, taken = [], np.zeros((), bool)
    for name, text in texts.items():
        if not (isinstance(name, tuple) and len(name) == 2):
            raise DataError(
                f"The keys of transition= are moves, such as ('well', 'ill'), and not {name!r}."
            )
        entries = np.outer(*map(state, name))
        if entries.diagonal().any():
            raise DataError(
                f"{name!r} is no move: staying is what is left. Give formulas to the moves out of "
                f"{name[0]!r}."
            )
        if (entries & taken).any():
            raise DataError(f"transition= names the move {name!r} twice.")
        moves.append(MoveFormula(name, entries, parse(text)))
        taken = taken | entries
    return moves


def joined(moves: list[MoveFormula]) -> Formula:
    """The formula with every move's terms, and an intercept for the moves that are not named."""
    formulas = [move.formula for move in moves]
    subjects = {formula.subject for formula in formulas} - {None}
    randoms = [formula.random for formula in formulas]
    intercept, correlated = any(r.intercept for r in randoms), any(r.correlated for r in randoms)
    if len(subjects) > 1:
        raise DataError("All random effects must be for the same column.")
    if {(each.intercept, each.correlated) for each in randoms if each.slopes} - {
        (intercept, correlated)
    }:
        raise DataError(
            "The moves' random slopes must be of one form: all correlated or none, and all beside "
            "a random intercept or none."
        )
    random = RandomTerms(
        any(each.smooths for each in randoms),
        intercept,
        tuple(dict.fromkeys(name for each in randoms for name in each.slopes)),
        correlated,
    )
    plain = " + ".join([*dict.fromkeys(f"({formula.plain})" for formula in formulas), "1"])
    lags = {name: lag for formula in formulas for name, lag in formula.lags.items()}
    return Formula(plain, next(iter(subjects), None), lags, random)


def _require_same_coding(move: MoveFormula, design: Design) -> None:
    """Refuse a move whose factors the joint design would code differently than its own."""
    # A factor loses a level when its term's margin is present, as another move may make it.
    terms = syntax.parse(move.formula.plain).terms
    own = set(map(syntax.source, terms))
    for term in terms:
        names = sorted(factor.expr for factor in term.factors)
        for factor in (name for name in names if name in {*design.levels, *design.coded_levels}):
            margin = ":".join(name for name in names if name != factor) or "1"
            if margin in design.sources and margin not in own:
                raise DataError(
                    f"The moves share one coding of {factor!r}, so the formula of {move.name!r} "
                    f"needs the term {margin!r} too. It then fits the same effects, as contrasts."
                )


def absent_terms(
    moves: list[MoveFormula], predictor: Predictor, design: Design, choices: Choices
) -> dict[str, np.ndarray]:
    """The fixed entries of the predictor's parameters, with zeros for the terms that moves lack."""
    n_states, sources = len(choices.layout.coords[predictor.dims[0]]), np.array(design.sources)
    is_slope = np.isin(sources, predictor.random.slopes)
    has_term = np.tile(sources == "1", (n_states, n_states, 1))
    has_intercept, has_slope = np.zeros((n_states, n_states), bool), np.zeros_like(has_term)
    for move in moves:
        _require_same_coding(move, design)
        own = list(map(syntax.source, syntax.parse(move.formula.plain).terms))
        has_term[move.entries] = np.isin(sources, own)
        has_intercept[move.entries] = move.formula.random.intercept
        has_slope[move.entries] = np.isin(sources, move.formula.random.slopes)
    # The diagonal is no move's, and is treated as under one formula.
    has_term[np.diag_indices(n_states)] = True
    present = {
        predictor.coef: has_term.swapaxes(1, 2),
        predictor.sd: has_intercept,
        predictor.slope_sd: has_slope[..., is_slope],
    }
    fixed = {}
    for name in present.keys() & predictor.parameter_dims().keys():
        given = choices.fixed_entries(name)
        fixed[name] = np.where(present[name] | ~np.isnan(given), given, 0)
    return fixed


def require_estimated(moves: list[MoveFormula], coefficients: Parameter) -> None:
    """Refuse a formula that would have no effect."""
    for move in moves:
        if not coefficients.varies.any(1)[move.entries].any():
            raise DataError(
                f"The move {move.name!r} has a formula, but nothing to estimate. It is ruled "
                "out, or the other moves out of its state are measured against it."
            )
