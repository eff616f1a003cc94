"""The design matrices that a formula gives on old and new data."""

import copy
import itertools
import math
import re
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from ppl_models.core.codec import storable
from ppl_models.core.errors import DataError
from ppl_models.execution.parts import Parts
from ppl_models.regression import syntax, transforms
from ppl_models.regression.limits import MAX_TERMS, require_few_terms
from ppl_models.regression.syntax import variables
from ppl_models.tables import columns, labels, statistics

if TYPE_CHECKING:
    from formulaic import ModelMatrix, ModelSpec, SimpleFormula

INTERCEPT = "Intercept"


@storable("design")
@dataclass(frozen=True, eq=False)
class Design:
    """What a formula learnt from the training rows, and so how it codes any others.

    ``levels`` belongs to columns that are factors, and ``coded_levels`` to expressions such as
    ``C(x)``. Matrices are standardised: ``(term - center) / scale``, with the intercept left at 1.
    ``sources`` says from which term of the formula each of the ``terms`` comes.
    """

    formula: str
    levels: dict[str, tuple[Hashable, ...]]
    coded_levels: dict[str, list[Any]]
    transform_state: transforms.TransformState
    terms: tuple[str, ...]
    center: Float[np.ndarray, " term"]
    scale: Float[np.ndarray, " term"]
    sources: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        # A design may come from a file, and its formula is code.
        variables(self.formula)

    @classmethod
    def learn(cls, formula: str, frame: pd.DataFrame) -> "Design":
        """Learn the levels, the transforms' state and the scales from the rows of ``frame``."""
        return cls.learn_and_evaluate(formula, frame)[0]

    @classmethod
    def learn_and_evaluate(
        cls, formula: str, frame: pd.DataFrame, counted: np.ndarray | slice = slice(None)
    ) -> tuple["Design", Float[np.ndarray, "row term"]]:
        """The design, and its `matrix` of the same rows. The ``counted`` ones set its scales."""
        factors = [name for name in variables(formula) if _is_factor(frame[name], formula)]
        levels = {name: _levels(frame[name]) for name in factors}
        state: transforms.TransformState = {}
        matrix, spec = _evaluate(formula, frame, levels, {}, state, learning=True)
        terms = tuple(spec.column_names)
        if not terms:
            raise DataError(
                f"The formula {formula!r} has no terms. Use '1' for an intercept alone."
            )
        coded = {
            expression: list(coding["categories"])
            for expression, (_, coding) in spec.encoder_state.items()
            if "categories" in coding
        }
        sources = tuple(
            syntax.source(term) for term, places in spec.term_indices.items() for _ in places
        )
        design = cls(formula, levels, coded, state, terms, *_unscaled(len(terms)), sources)
        design = design.scaled_to(Parts([(matrix[counted].T, None)]))
        return design, (matrix - design.center) / design.scale

    @property
    def smooths(self) -> tuple[str, ...]:
        """The `sources` that are penalised."""
        return tuple(name for name in syntax.parse(self.formula).smooths if name in self.sources)

    @property
    def is_basis(self) -> Bool[np.ndarray, " term"]:
        """Which terms are basis functions of a smooth."""
        return (
            np.isin(self.sources, self.smooths) if self.smooths else np.zeros(len(self.terms), bool)
        )

    def raw_columns(self, frame: pd.DataFrame) -> statistics.Columns:
        """The terms before they are standardised."""
        center, scale = _unscaled(len(self.terms))
        return replace(self, center=center, scale=scale).matrix(frame).T, None

    def scaled_to(self, parts: Parts) -> "Design":
        """This design, with the centres and scales of parts that are `raw_columns`."""
        count, mean, variance, low, high = statistics.moments(parts)
        center = np.where(low == high, low, mean) * (self.terms[0] == INTERCEPT)
        center[0] = center[self.is_basis] = 0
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
        center, scale = _unscaled(len(design.terms))
        return replace(design, center=center, scale=scale)

    def matrix(self, frame: pd.DataFrame) -> Float[np.ndarray, "row term"]:
        """The standardised design matrix of ``frame``."""
        if len(frame) == 0:
            return np.zeros((0, len(self.terms)))
        state = copy.deepcopy(self.transform_state)
        matrix, _ = _evaluate(
            self.formula, frame, self.levels, self.coded_levels, state, learning=False
        )
        return (matrix - self.center) / self.scale


def _unscaled(n_terms: int) -> tuple[np.ndarray, np.ndarray]:
    return np.zeros(n_terms), np.ones(n_terms)


def _is_factor(column: pd.Series, formula: str) -> bool:
    """Whether a column holds labels. Text that looks like numbers is refused."""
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
    state: transforms.TransformState,
    *,
    learning: bool,
) -> tuple[Float[np.ndarray, "row term"], "ModelSpec"]:
    """The raw design matrix, and formulaic's record of it. Learning fills in ``state``."""
    clean: dict[str, Any] = {}
    for name in variables(formula):
        column = frame[name]
        remedy = "Covariates cannot be missing: fill it in."
        columns.refuse_rows(column, column.isna().to_numpy(), "is missing", remedy)
        if name in levels:
            clean[name] = labels.declared_as(column, levels[name]).as_unordered()
        else:
            clean[name] = columns.numbers(column)
            if f"C({name})" in coded_levels:
                labels.codes_of(column, coded_levels[f"C({name})"])
    evaluator = transforms.Evaluator(pd.DataFrame(clean, range(len(frame))), state, learning)
    try:
        with np.errstate(all="ignore"):
            result = _model_matrix(syntax.parse(formula), evaluator, coded_levels, frame.index)
        terms = result.model_spec.column_names
        if np.iscomplexobj(result):
            raise DataError("it gives complex numbers. Change the formula.")
        # All that follows works on a term at a time, so each is contiguous.
        matrix = np.asfortranarray(result, np.float64).reshape(len(frame), len(terms))
    except MemoryError:
        raise
    # The user's code may give any transform any arguments, so there is no list of its errors.
    except Exception as error:
        reason = error if isinstance(error, DataError) else f"{type(error).__name__}: {error}"
        raise DataError(f"Cannot evaluate the formula {formula!r} on this data: {reason}") from None
    for term, values in zip(terms, matrix.T, strict=True):
        bad = ~np.isfinite(values)
        if bad.any():
            remedy = "Change the formula or the value."
            columns.refuse_rows(
                pd.Series(values, frame.index, name=term), bad, "is not finite", remedy
            )
    return matrix, result.model_spec


def _model_matrix(
    parsed: syntax.Parsed,
    evaluator: transforms.Evaluator,
    coded_levels: dict[str, list[Any]],
    index: pd.Index,
) -> "ModelMatrix":
    """Evaluate the factors that are code, and have formulaic look them up, code and cross them."""
    import formulaic
    from formulaic.parser.types import Factor, Term

    # Files of format 1 may have backticks round more of an expression's names.
    spellings = {expression.replace("`", ""): expression for expression in parsed.code}
    respelt = {spellings.get(key.replace("`", ""), key): v for key, v in coded_levels.items()}
    coded_levels = respelt | coded_levels
    values, sizes = {}, {}
    for expression, tree in parsed.code.items():
        if evaluator.learning:
            syntax.require_row_by_row(tree)
        values[expression] = value = evaluator.value(tree)
        if evaluator.learning:
            sizes[expression] = _size(value)
            require_few_terms(expression, sizes[expression][0])
            require_few_terms("it", sum(sizes[name][0] - 1 for name in values))
        elif expression in coded_levels:
            transforms.require_levels(expression, value, coded_levels[expression], index)
    if evaluator.learning:
        sizes |= {name: _size(column) for name, column in evaluator.frame.items()}
        _require_few_columns(parsed.terms, sizes)
    terms = [
        Term(Factor(f.expr, eval_method="lookup") if f.expr in values else f for f in term.factors)
        for term in parsed.terms
    ]
    spec = formulaic.ModelSpec(
        formula=formulaic.SimpleFormula(terms),
        output="numpy",
        na_action="ignore",
        encoder_state={
            expression: (Factor.Kind.CATEGORICAL, {"categories": categories})
            for expression, categories in coded_levels.items()
        },
    )
    return spec.get_model_matrix(evaluator.frame, context=values)


def _size(value: transforms.Value) -> tuple[int, bool]:
    """How many columns a factor gives in full, and whether they span the intercept."""
    from formulaic import FactorValues

    marks = value.__formulaic_metadata__ if isinstance(value, FactorValues) else None
    if (marks and marks.kind.value == "categorical") or (
        isinstance(value, pd.Series) and value.dtype.kind == "O"
    ):
        return pd.Series(value.__wrapped__ if marks else value).nunique(), True
    return transforms.width(value), bool(marks and marks.spans_intercept)


def _require_few_columns(terms: "SimpleFormula", sizes: dict[str, tuple[int, bool]]) -> None:
    """Count the columns of the design matrix without making them, and refuse too many.

    A factor that spans the intercept is the intercept plus one column fewer. A term spans every
    product of such pieces, and the matrix has each product once.
    """
    products: dict[frozenset[str], int] = {}
    for term in terms:
        own = {factor.expr: sizes[factor.expr] for factor in term.factors if factor.expr in sizes}
        require_few_terms(str(term), math.prod(max(n, 1 + spans) for n, spans in own.values()))
        pieces = ([name, None] if spans else [name] for name, (_, spans) in own.items())
        for chosen in itertools.product(*pieces):
            names = frozenset(name for name in chosen if name is not None)
            products[names] = math.prod(own[name][0] - own[name][1] for name in names)
        require_few_terms("it", sum(products.values()))
