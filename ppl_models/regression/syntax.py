"""Which formulas are allowed, and which columns they read. Nothing here evaluates one."""

import ast
import functools
from typing import TYPE_CHECKING, NamedTuple

from ppl_models.core.errors import DataError
from ppl_models.regression.quoting import Masked

if TYPE_CHECKING:
    from formulaic import SimpleFormula
    from formulaic.parser.types import Term

# NumPy's functions, by how many arguments they take.
_MATHS = {
    1: "log log1p log2 log10 exp sqrt abs sin cos tanh square floor",
    2: "minimum maximum",
    3: "clip where",
}
_ARITY = {f"np.{name}": count for count, names in _MATHS.items() for name in names.split()}
_ARITY |= dict.fromkeys(["I", "log", "log2", "log10", "exp"], 1)
BASES = frozenset(["bs", "cr", "cc", "cs", "poly"])
SMOOTH = "s"
STATEFUL = BASES | {SMOOTH, "center", "scale", "standardize"}
CONTRASTS = frozenset(
    [f"contr.{name}" for name in ("treatment", "sum", "helmert", "diff", "poly", "SAS")]
    + ["Treatment", "Sum", "Helmert", "Diff", "Poly"]
)
TRANSFORMS = STATEFUL | CONTRASTS | {"C", *_ARITY}

_SYNTAX = (
    *(ast.Constant, ast.BinOp, ast.UnaryOp, ast.Compare, ast.List, ast.Tuple, ast.keyword),
    *(ast.operator, ast.unaryop, ast.cmpop, ast.expr_context),
)


class Parsed(NamedTuple):
    """A formula's terms, the syntax tree of each factor that is code, and the columns read.

    In a tree, a `Name` is a column, in backticks if it was written so; only a called function's
    name is not. ``smooths`` has the `source` of each term that is penalised.
    """

    terms: "SimpleFormula"
    code: dict[str, ast.expr]
    columns: tuple[str, ...]
    smooths: tuple[str, ...]


@functools.lru_cache(maxsize=256)
def parse(formula: str) -> Parsed:
    """Parse a formula, and refuse it unless it is safe.

    A formula is Python code, and saved fits hold formulas, so only column names, literals,
    operators and `TRANSFORMS` are allowed.
    """
    from ppl_models.regression.expansion import expand

    code: dict[str, ast.expr] = {}
    names: list[str] = []
    try:
        terms, smooths = _with_lines(expand(formula))
        for factor in (factor for term in terms for factor in term.factors):
            if factor.eval_method.value == "lookup":
                names.append(factor.expr)
            elif factor.eval_method.value == "python":
                code[factor.expr] = _tree(factor.expr)
                names += columns_in(code[factor.expr])
    # Besides its own errors, formulaic lets out many of Python's for text that it cannot parse.
    except Exception as error:
        raise DataError(f"Cannot use the formula {formula!r}: {error}") from None
    return Parsed(terms, code, tuple(dict.fromkeys(names)), smooths)


def smoothed_columns(formula: str) -> set[str]:
    """The columns that a formula reads within ``s()``."""
    trees = filter(_is_smooth, parse(formula).code.values())
    return {name for tree in trees for name in columns_in(tree)}


def source(term: "Term") -> str:
    """A term's name, whatever the order of its factors."""
    return ":".join(sorted(factor.expr for factor in term.factors))


def _with_lines(terms: "SimpleFormula") -> tuple["SimpleFormula", tuple[str, ...]]:
    """The terms with each smooth's straight line, which is not penalised; and the smooths."""
    from formulaic import SimpleFormula
    from formulaic.parser.types import Term

    from ppl_models.regression.expansion import expand

    every: list[Term] = []
    smooths: list[str] = []
    for term in terms:
        code = {f: _tree(f.expr) for f in term.factors if f.eval_method.value == "python"}
        calls = [node for tree in code.values() for node in ast.walk(tree) if _is_smooth(node)]
        if calls:
            own = [factor for factor, tree in code.items() if tree is calls[0]]
            argument, is_cyclic = _smoothed(calls, bool(own))
            smooths.append(source(term))
            if not is_cyclic:
                (line,) = expand(f"0 + {argument}")[0].factors
                every.append(Term(line if f in own else f for f in term.factors))
        every.append(term)
    return SimpleFormula(dict.fromkeys(every)) if smooths else terms, tuple(smooths)


def _is_smooth(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func) == SMOOTH


def _smoothed(calls: list[ast.AST], is_factor: bool) -> tuple[str, bool]:
    """The argument of a term's one smooth, as a factor, and whether the smooth is cyclic."""
    call = calls[0]
    assert isinstance(call, ast.Call)
    options = {each.arg: ast.unparse(each.value) for each in call.keywords}
    if len(calls) > 1 or not is_factor or len(call.args) != 1 or options.keys() - {"k", "period"}:
        raise DataError(
            "a smooth is s(x), s(x, k=40) or s(x, period=24), of one column, and a term can have "
            "only one. For a curve in each group, write group + s(x):group."
        )
    argument = ast.unparse(call.args[0])
    is_plain = isinstance(call.args[0], ast.Name | ast.Call)
    return argument if is_plain else f"I({argument})", options.get("period", "None") != "None"


def variables(formula: str) -> tuple[str, ...]:
    """The columns that a formula reads."""
    return parse(formula).columns


def _tree(code: str) -> ast.expr:
    masked = Masked.of(code, "{}")
    tree = ast.parse(masked.text, mode="eval").body
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and node.id in masked.names:
            node.id = f"`{masked.names[node.id]}`"
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "C":
            _call_contrasts(node)
    return tree


def _call_contrasts(factor: ast.Call) -> None:
    """Read ``C(g, Sum)`` as ``C(g, Sum())``. Anywhere else, ``Sum`` is a column."""

    def called(node: ast.expr) -> ast.expr:
        return ast.Call(node, [], []) if ast.unparse(node) in CONTRASTS else node

    factor.args[1:2] = map(called, factor.args[1:2])
    for keyword in factor.keywords:
        if keyword.arg == "contrasts":
            keyword.value = called(keyword.value)


def columns_in(node: ast.AST) -> list[str]:
    """The columns that some code reads, in order. Anything that is not allowed is refused."""
    if isinstance(node, ast.Name):
        return [node.id.strip("`")]
    if isinstance(node, ast.Attribute) and ast.unparse(node) == "np.pi":
        return []
    if isinstance(node, ast.Call) and ast.unparse(node.func) in TRANSFORMS:
        return [name for part in (*node.args, *node.keywords) for name in columns_in(part)]
    if isinstance(node, _SYNTAX):
        return [name for part in ast.iter_child_nodes(node) for name in columns_in(part)]
    raise DataError(
        f"{ast.unparse(node)!r} is not allowed. Compute it as a column first, or use "
        f"{', '.join(sorted(TRANSFORMS))}."
    )


def require_row_by_row(tree: ast.expr) -> None:
    """Refuse code whose value in one row could depend on the other rows."""
    for node in ast.walk(tree):
        if problem := _mixing_of_rows(node):
            raise DataError(f"in {ast.unparse(node)}, {problem}. Compute it as a column first.")


def _mixing_of_rows(node: ast.AST) -> str | None:
    """How one node of a syntax tree could mix rows, in words; None if it cannot."""
    match node:
        case ast.BinOp(op=ast.MatMult()):
            return "@ adds up over the rows"
        case ast.Compare(ops=ops) if any(
            isinstance(op, ast.In | ast.NotIn | ast.Is | ast.IsNot) for op in ops
        ):
            return "'in' and 'is' do not compare row by row"
        case ast.List() | ast.Tuple() if columns_in(node):
            return "a list cannot hold columns"
        case ast.Call(func=function, args=args, keywords=keywords):
            name = ast.unparse(function)
            if name not in _ARITY:
                settings = [*args[1:], *(each for each in keywords if each.arg != "data")]
                if any(map(columns_in, settings)):
                    return "only the first argument can be a column (text needs quotes)"
            elif name == "np.clip":
                bounds = {"a_min", "a_max", "min", "max"}
                if len(args) > 3 or {each.arg for each in keywords} - bounds:
                    return "np.clip takes a value and its bounds"
            elif keywords or len(args) != _ARITY[name]:
                return f"{name} takes {_ARITY[name]} unnamed argument(s)"
    return None
