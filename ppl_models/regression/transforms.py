"""The value of a formula's code on some rows.

formulaic supplies the transforms, but they are called from here: its own evaluation keeps what was
learnt for only one of two equal calls, and starts on a result of any size.
"""

import ast
import functools
import itertools
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ppl_models.core.errors import DataError
from ppl_models.regression import splines
from ppl_models.regression.limits import require_few_terms
from ppl_models.regression.syntax import BASES, SMOOTH, STATEFUL
from ppl_models.tables import columns, labels

# A constant, a column, a matrix, a dict of columns or a contrast.
type Value = Any
# What each call of a stateful transform has learnt, by the text of the call.
type TransformState = dict[str, dict[str, object]]

_OPERATORS: dict[type[ast.AST], Callable[..., Value]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.MatMult: operator.matmul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
    ast.Invert: operator.invert,
    ast.Not: np.logical_not,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
# No float is as large as two to this power.
_MOST_BITS = 1024


@dataclass(frozen=True)
class Evaluator:
    """Evaluates trees from `syntax.parse` on ``frame``. If ``learning``, it fills in ``state``."""

    frame: pd.DataFrame
    state: TransformState
    learning: bool

    def value(self, node: ast.expr) -> Value:
        match node:
            case ast.Constant(value=constant):
                return constant
            case ast.Name(id=name):
                return self.frame[name.strip("`")]
            case ast.Attribute():
                return _look_up(node)
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return [self.value(item) for item in items]
            case ast.UnaryOp(op=op, operand=operand):
                return _OPERATORS[type(op)](self.value(operand))
            case ast.BinOp(left=left, right=right):
                return _arithmetic(node, self.value(left), self.value(right))
            case ast.Compare(left=left, ops=ops, comparators=others):
                operands = _same_rank(node, [self.value(each) for each in (left, *others)])
                pairs = zip(ops, itertools.pairwise(operands), strict=True)
                return functools.reduce(
                    operator.and_, (_OPERATORS[type(op)](*pair) for op, pair in pairs)
                )
        assert isinstance(node, ast.Call)
        return self._call(node)

    def _call(self, call: ast.Call) -> Value:
        name, function = ast.unparse(call.func), _look_up(call.func)
        args = [self.value(each) for each in call.args]
        options = {str(each.arg): self.value(each.value) for each in call.keywords}
        _same_rank(call, [*args, *options.values()])
        if name in BASES:
            _require_small_basis(call, args, options)
        if name == "C" and options.get("levels") is not None:
            require_levels(ast.unparse(call), args[0], options["levels"], self.frame.index)
        if name in STATEFUL:
            # formulaic's documented way to hand a stateful transform what it has learnt.
            return function(*args, **options, _state=self._state_of(call))
        return function(*args, **options)

    def _state_of(self, call: ast.Call) -> dict[str, object]:
        key = ast.unparse(call)
        if self.learning:
            return self.state.setdefault(key, {})
        return self.state[key if key in self.state else self._key_in_format_1(key)]

    def _key_in_format_1(self, key: str) -> str:
        """The key under which a file of format 1 holds the state of this call.

        Those files spell a backticked name with underscores for its other characters. Ten random
        letters follow where that spelling was taken, by a column or an earlier use.
        """

        def spelling(name: str) -> str:
            if name.isidentifier():
                return name
            plain = re.sub(r"^(?=\d)|\W", "_", name)
            return plain + "(_[a-z]{10})" + ("" if plain in self.frame else "?")

        pieces = key.split("`")
        pattern = "".join((spelling if i % 2 else re.escape)(p) for i, p in enumerate(pieces))
        return min((known for known in self.state if re.fullmatch(pattern, known)), key=len)


def _look_up(name: ast.expr) -> Value:
    """What a name that `syntax.parse` has allowed means. All but smooths are formulaic's."""
    from formulaic.transforms import TRANSFORMS

    head, *attributes = ast.unparse(name).split(".")
    return functools.reduce(getattr, attributes, {**TRANSFORMS, SMOOTH: splines.smooth}[head])


def width(value: Value) -> int:
    """How many columns a numeric value has."""
    if isinstance(value, dict):
        return sum(map(width, value.values()))
    return int(np.prod(np.shape(value)[1:]))


def require_levels(name: str, values: Value, levels: list[Any], index: pd.Index) -> None:
    """Refuse a value that is not among a factor's levels, which formulaic would code as zeros."""
    column = pd.Series(np.asarray(values), index, name=name)
    columns.refuse_rows(
        column,
        labels.codes_of(column, levels) < 0,
        "is missing",
        "Change the formula or the value.",
    )


def _same_rank(node: ast.expr, operands: list[Value]) -> list[Value]:
    """Refuse a matrix beside a column, which NumPy would pair as every row with every other."""
    if len({each.ndim for each in operands if isinstance(each, np.ndarray | pd.Series)} - {0}) > 1:
        raise DataError(
            f"{ast.unparse(node)} combines a basis with one column. Use ':' for their interaction."
        )
    return operands


def _arithmetic(node: ast.BinOp, left: Value, right: Value) -> Value:
    """Apply a binary operator, unless its result could be of any size."""
    operands = _same_rank(node, [left, right])
    if any(isinstance(each, str | bytes) for each in operands) or (
        any(isinstance(each, list) for each in operands)
        and any(isinstance(each, int | np.integer) for each in operands)
    ):
        raise DataError(f"{ast.unparse(node)} does arithmetic on text or a list. Use numbers.")
    if isinstance(left, int) and isinstance(right, int):
        # Python's whole numbers have no limit, so it would work at 9**9**9 for hours.
        bits = {ast.Pow: (abs(left).bit_length() - 1) * right, ast.LShift: right}
        if bits.get(type(node.op), 0) > _MOST_BITS:
            raise DataError(f"{ast.unparse(node)} is too large a number. Use a smaller one.")
    return _OPERATORS[type(node.op)](left, right)


def _require_small_basis(call: ast.Call, args: list[Value], options: dict[str, Value]) -> None:
    """Refuse a spline or a polynomial with too many columns, before it is computed."""
    names = {"poly": ["degree"], "bs": ["df", "knots", "degree"]}.get(
        ast.unparse(call.func), ["df"]
    )
    settings = dict(zip(names, args[1:], strict=False)) | options
    size = max(settings.get("df") or 1, settings.get("degree") or 1)
    require_few_terms(ast.unparse(call), size * width(args[0] if args else options["data"]))
