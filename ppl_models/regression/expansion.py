"""formulaic's expansion of a formula into terms, stopped as soon as there are too many.

Importing this module imports formulaic, which is slow, so it is imported on first use.
"""

from collections.abc import Mapping, MutableMapping

import formulaic
from formulaic.parser import DefaultFormulaParser, DefaultOperatorResolver
from formulaic.parser.types import Operator, OrderedSet, Term, Token

from ppl_models.core.errors import DataError
from ppl_models.regression.limits import MAX_TERMS, require_few_terms
from ppl_models.regression.quoting import Masked

type Terms = OrderedSet[Term]

# Terms may be subtracted again later, so a part of a formula may have more than the whole.
_MOST_IN_A_PART = 2 * MAX_TERMS


def _bounded(terms: Terms) -> Terms:
    if len(terms) > _MOST_IN_A_PART:
        require_few_terms("it", len(terms))
    return terms


def _interaction(left: Terms, right: Terms) -> Terms:
    products: dict[Term, None] = {}
    for first in left:
        products |= dict.fromkeys(first * second for second in right)
        _bounded(products)
    return OrderedSet(products)


def _crossing(left: Terms, right: Terms) -> Terms:
    return _bounded(left | right | _interaction(left, right))


def _power(terms: Terms, exponent: Terms) -> Terms:
    text = "+".join(map(str, exponent))
    if not text.isdecimal() or not int(text):
        raise DataError("the right-hand side of ** must be a whole number of at least 1.")
    result = terms
    # An interaction cannot draw on more terms than there are.
    for _ in range(min(int(text) - 1, len(terms))):
        result = _interaction(result, terms)
    return result


_PRODUCTS = {":": _interaction, "*": _crossing, "**": _power, "^": _power}


def _with_limit(original: Operator) -> Operator:
    """An operator of formulaic's that refuses to make too many terms."""

    def to_terms(*operands: Terms, context: Mapping[str, object]) -> Terms:
        if original.symbol in _PRODUCTS:
            return _PRODUCTS[original.symbol](*operands)
        return _bounded(original.to_terms(*operands, context=context))

    return Operator(
        original.symbol,
        arity=original.arity,
        precedence=original.precedence,
        associativity=original.associativity,
        fixity=original.fixity,
        to_terms=to_terms,
    )


class _BoundedResolver(DefaultOperatorResolver):
    @property
    def operators(self) -> list[Operator]:
        return [each if each.structural else _with_limit(each) for each in super().operators]


class _Parser(DefaultFormulaParser):
    def get_tokens_from_formula(
        self, formula: str, *, context: MutableMapping[str, object]
    ) -> list[Token]:
        """Split a formula into tokens, with its backticked names masked meanwhile.

        Otherwise formulaic would put backticks round the t of ``center`` in ``center(`t`)`` too.
        """
        masked = Masked.of(formula, "`{}`")
        tokens = list(super().get_tokens_from_formula(masked.text, context=context))
        for token in tokens:
            token.token = masked.restore(token.token)
            # An error then quotes the token alone, and not its place in the masked text.
            token.source = None if masked.names else token.source
        return tokens


def expand(formula: str) -> formulaic.SimpleFormula:
    """The terms of a formula, in formulaic's order. Nothing is evaluated."""
    parsed = formulaic.Formula(formula, _parser=_Parser(_BoundedResolver()))
    if not isinstance(parsed, formulaic.SimpleFormula):
        raise DataError("give the right-hand side alone, such as 'age + group'")
    require_few_terms("it", len(parsed))
    return parsed
