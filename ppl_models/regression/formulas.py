"""Formulas: which are allowed, and the design matrices that they give on old and new data."""

import ast
import copy
import functools
import re
import warnings
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from ppl_models.core.codec import storable
from ppl_models.core.errors import DataError, listed
from ppl_models.execution.parts import Parts
from ppl_models.tables import columns, labels, statistics

INTERCEPT = "Intercept"
MAX_TERMS = 500

_MATHS = "log log1p log2 log10 exp sqrt abs sin cos tanh square minimum maximum clip floor where"
TRANSFORMS = frozenset(
    ["C", "I", "bs", "cr", "cc", "cs", "poly", "center", "scale", "standardize"]
    + ["log", "log2", "log10", "exp"]
    + [f"np.{name}" for name in _MATHS.split()]
    + [f"contr.{name}" for name in ("treatment", "sum", "helmert", "diff", "poly")]
    + ["Treatment", "Sum", "Helmert", "Diff", "Poly"]
)
_SYNTAX = (
    *(ast.Constant, ast.BinOp, ast.UnaryOp, ast.Compare, ast.List, ast.Tuple, ast.keyword),
    *(ast.operator, ast.unaryop, ast.cmpop, ast.expr_context),
)


@functools.lru_cache(maxsize=256)
def variables(formula: str) -> tuple[str, ...]:
    """The columns that a formula reads. It is parsed, never run, and refused unless it is safe.

    A formula is Python code, and saved fits hold formulas, so only column names, literals,
    operators and `TRANSFORMS` are allowed.
    """
    import formulaic

    try:
        parsed = formulaic.Formula(formula)
        if not isinstance(parsed, formulaic.SimpleFormula):
            raise DataError("give the right-hand side alone, such as 'age + group'")
        names: list[str] = []
        for factor in (factor for term in parsed for factor in term.factors):
            if factor.eval_method.value == "lookup":
                names.append(factor.expr)
            elif factor.eval_method.value == "python":
                names += _names_in_code(factor.expr)
    except (formulaic.errors.FormulaicError, SyntaxError, DataError) as error:
        raise DataError(f"Cannot use the formula {formula!r}: {error}") from None
    return tuple(dict.fromkeys(names))


def _names_in_code(code: str) -> list[str]:
    from formulaic.utils.code import sanitize_variable_names

    quoted: dict[str, str] = {}

    def visit(node: ast.AST) -> list[str]:
        if isinstance(node, ast.Name | ast.Attribute):
            name = ast.unparse(node)
            if name == "np.pi" or (name in TRANSFORMS and name.startswith("contr.")):
                return []
            if isinstance(node, ast.Name):
                return [quoted.get(name, name)]
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in TRANSFORMS:
            return [name for part in (*node.args, *node.keywords) for name in visit(part)]
        elif isinstance(node, _SYNTAX):
            return [name for part in ast.iter_child_nodes(node) for name in visit(part)]
        raise DataError(
            f"{ast.unparse(node)!r} is not allowed. Compute it as a column first, or use "
            f"{', '.join(sorted(TRANSFORMS))}."
        )

    return visit(ast.parse(sanitize_variable_names(code, {}, quoted), mode="eval").body)


@storable("design")
@dataclass(frozen=True, eq=False)
class Design:
    """What a formula learnt from the training rows, and so how it codes any others.

    ``levels`` belongs to columns that are factors, and ``coded_levels`` to expressions such as
    ``C(x)``. Matrices are standardised: ``(term - center) / scale``, with the intercept left at 1.
    """

    formula: str
    levels: dict[str, tuple[Hashable, ...]]
    coded_levels: dict[str, list[Any]]
    transform_state: dict[str, Any]
    terms: tuple[str, ...]
    center: Float[np.ndarray, " term"]
    scale: Float[np.ndarray, " term"]

    def __post_init__(self) -> None:
        # A design may come from a file, and formulaic evaluates its formula.
        variables(self.formula)

    @classmethod
    def learn(cls, formula: str, frame: pd.DataFrame) -> "Design":
        factors = [name for name in variables(formula) if _is_factor(frame[name], formula)]
        levels = {name: _levels(frame[name]) for name in factors}
        matrix, spec = _evaluate(formula, frame, levels, {}, {})
        terms = tuple(spec.column_names)
        if not terms:
            raise DataError(
                f"The formula {formula!r} has no terms. Use '1' for an intercept alone."
            )
        coded = {
            expression: list(state["categories"])
            for expression, (_, state) in spec.encoder_state.items()
            if "categories" in state
        }
        design = cls(formula, levels, coded, spec.transform_state, terms, *_unscaled(len(terms)))
        return design.scaled_to(Parts([(matrix.T, None)]))

    def raw_columns(self, frame: pd.DataFrame) -> statistics.Columns:
        """The terms before they are standardised."""
        center, scale = _unscaled(len(self.terms))
        return replace(self, center=center, scale=scale).matrix(frame).T, None

    def scaled_to(self, parts: Parts) -> "Design":
        """With the centres and scales of parts that are `raw_columns`."""
        count, mean, variance, low, high = statistics.moments(parts)
        center = np.where(low == high, low, mean) * (self.terms[0] == INTERCEPT)
        center[0] = 0
        scale = np.where(low == high, 1, np.sqrt(variance * count / np.maximum(count - 1, 1)))
        return replace(self, center=center, scale=scale)

    @classmethod
    def without_data(cls, formula: str) -> "Design":
        """The design of a formula in numeric columns that has nothing to learn."""
        stand_in = pd.DataFrame(
            dict.fromkeys(variables(formula), np.linspace(0.1, 0.9, 32)), range(32)
        )
        design = cls.learn(formula, stand_in)
        if design.transform_state or design.coded_levels:
            raise DataError(
                f"The formula {formula!r} learns from data. Pass that data first: "
                "with_params(data, ...)."
            )
        return cls(formula, {}, {}, {}, design.terms, *_unscaled(len(design.terms)))

    def matrix(self, frame: pd.DataFrame) -> Float[np.ndarray, "row term"]:
        """The standardised design matrix of ``frame``."""
        if len(frame) == 0:
            return np.zeros((0, len(self.terms)))
        matrix, _ = _evaluate(
            self.formula, frame, self.levels, self.coded_levels, self.transform_state
        )
        return (matrix - self.center) / self.scale


def _unscaled(n_terms: int) -> tuple[np.ndarray, np.ndarray]:
    return np.zeros(n_terms), np.ones(n_terms)


def _is_factor(column: pd.Series, formula: str) -> bool:
    if isinstance(column.dtype, pd.CategoricalDtype):
        return True
    if columns.is_numeric(column):
        return False
    if re.search(rf"\bC\(\s*`?{re.escape(str(column.name))}`?\s*[,)]", formula):
        return True
    # Numbers read as text must not become one coefficient per value.
    distinct = pd.Series(column.dropna().unique())
    is_text = pd.api.types.infer_dtype(distinct) == "string"
    if (
        not is_text
        or distinct.str.fullmatch(r"\s*[-+]?[\d.,][\d.,\s]*([eE][-+]?\d+)?%?\s*").mean() >= 0.5
    ):
        try:
            columns.numbers(column)
        except DataError as error:
            raise DataError(f"{error} If it is a factor, write C({column.name}).") from None
    return True


def _levels(column: pd.Series) -> tuple[Hashable, ...]:
    """The values that occur; a categorical column's own order picks the baseline."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.cat.remove_unused_categories().cat.as_ordered()
    levels = labels.labels_of(column)
    if len(levels) > MAX_TERMS:
        raise DataError(
            f"Column {column.name!r} has {len(levels)} levels; the limit is {MAX_TERMS}. Merge "
            "some."
        )
    return levels


def _evaluate(
    formula: str,
    frame: pd.DataFrame,
    levels: dict[str, tuple[Hashable, ...]],
    coded_levels: dict[str, list[Any]],
    transform_state: dict[str, Any],
) -> tuple[Float[np.ndarray, "row term"], Any]:
    import formulaic
    from formulaic.parser.types import Factor

    clean: dict[str, Any] = {}
    for name in variables(formula):
        column = frame[name]
        remedy = "Covariates cannot be missing: fill it in."
        columns.refuse_rows(column, column.isna().to_numpy(), "is missing", remedy)
        if name in levels:
            codes = labels.codes_of(column, levels[name])
            clean[name] = pd.Categorical.from_codes(codes, list(levels[name]))
        else:
            clean[name] = columns.numbers(column)
            if f"C({name})" in coded_levels:
                labels.codes_of(column, coded_levels[f"C({name})"])
    spec = formulaic.ModelSpec(
        formula=formulaic.Formula(formula),
        output="numpy",
        na_action="ignore",
        transform_state=copy.deepcopy(transform_state),
        encoder_state={
            expression: (Factor.Kind.CATEGORICAL, {"categories": categories})
            for expression, categories in coded_levels.items()
        },
    )
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("error", formulaic.errors.DataMismatchWarning)
            result = spec.get_model_matrix(pd.DataFrame(clean, range(len(frame))), context={})
    except (formulaic.errors.FormulaicError, formulaic.errors.DataMismatchWarning) as error:
        raise DataError(f"Cannot evaluate the formula {formula!r} on this data: {error}") from None
    matrix, terms = np.asarray(result, np.float64), result.model_spec.column_names
    if len(terms) > MAX_TERMS:
        raise DataError(f"{formula!r} has the terms {listed(terms, 3)}; the limit is {MAX_TERMS}.")
    for term, values in zip(terms, matrix.T, strict=True):
        bad = ~np.isfinite(values)
        if bad.any():
            remedy = "Change the formula or the value."
            columns.refuse_rows(
                pd.Series(values, frame.index, name=term), bad, "is not finite", remedy
            )
    return matrix, result.model_spec
