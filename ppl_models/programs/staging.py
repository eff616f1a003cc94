"""Trace a function of a user's program, and separate its computation from its data.

A program may take its data as arguments, from a closure or from globals, and may work on it in
NumPy. So each fit traces it afresh, with concrete data, and the arrays in the trace then become
arguments. Traces that compute the same thing are equal, and so share their compiled code.
"""

import hashlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core
from jax.extend.linear_util import WrappedFun
from jax.interpreters.partial_eval import dce_jaxpr
from jax.tree_util import PyTreeDef

from ppl_models.core.arrays import Numbers, Tree
from ppl_models.core.errors import DataError
from ppl_models.execution.constants import own_constants
from ppl_models.execution.mapping import chunks_over_draws, mean_over_draws, one_draw, over_draws
from ppl_models.execution.runtime import TRACING, scope

# These stay literals, which the compiler can simplify. Any other number may come from the data.
_PLAIN_NUMBERS = (0, 0.5, 1, 2, np.inf)


class Constants(NamedTuple):
    """The arrays that a trace held, and its float64 scalars in one vector."""

    arrays: list[Numbers]
    scalars: Numbers


@dataclass(frozen=True)
class Computation:
    """A traced function without its `Constants`. Two are equal if they compute the same."""

    digest: str
    outputs: PyTreeDef
    jaxpr: core.Jaxpr = field(compare=False)

    def __call__(self, inputs: Tree, shared: Tree, constants: Constants) -> Tree:
        given = *constants.arrays, *constants.scalars, *jax.tree.leaves((inputs, shared))
        return jax.tree.unflatten(self.outputs, jax.core.eval_jaxpr(self.jaxpr, (), *given))


def _apply(inputs: Tree, computation: Computation, shared: Tree, constants: Constants) -> Tree:
    return computation(inputs, shared, constants)


class Staged(NamedTuple):
    """``function(inputs, shared)``, ready to be compiled and run for one or many ``inputs``."""

    computation: Computation
    shared: Tree
    constants: Constants

    def at(self, inputs: Tree) -> Tree:
        return jax.tree.map(lambda rows: rows[0], self.over(one_draw(inputs)))

    def over(self, draws: Tree) -> Tree:
        return over_draws(_apply, draws, *self[1:], static=self[:1])

    def chunks(self, draws: Tree) -> Iterator[Tree]:
        return chunks_over_draws(_apply, draws, *self[1:], static=self[:1])

    def mean(self, draws: Tree) -> Tree:
        return mean_over_draws(_apply, draws, *self[1:], static=self[:1])


def _trace(function: Callable[..., Tree], *inputs: Tree) -> tuple[core.Jaxpr, list[Any], Tree]:
    """Trace ``function``. Returns the jaxpr, the arrays that it closed over, and its shapes.

    Those arrays become the jaxpr's first arguments. The shapes are those of the function's result.
    """
    with scope(), TRACING, own_constants():
        try:
            traced = jax.make_jaxpr(lambda *given: function(*given), return_shape=True)
            closed, shapes = traced(*inputs)
        except DataError as error:
            # JAX adds a note on its own frames, which would bury the remedy.
            raise DataError(*error.args) from None
    jaxpr = closed.jaxpr
    arguments = [*jaxpr.constvars, *jaxpr.invars]
    return jaxpr.replace(constvars=[], invars=arguments), list(closed.consts), shapes


def shapes_of(function: Callable[[], Tree]) -> Tree:
    """Run ``function`` without computing anything, and return the shapes of its results."""
    return _trace(function)[2]


def stage(function: Callable[[Tree, Tree], Tree], inputs: Tree, shared: Tree) -> Staged:
    """Trace ``function`` for arrays that are shaped like ``inputs``."""
    jaxpr, arrays, shapes = _trace(function, inputs, shared)
    always = [i >= len(arrays) for i in range(len(jaxpr.invars))]
    jaxpr, used = dce_jaxpr(jaxpr, True, always)
    arrays = list(itertools.compress(arrays, used))
    jaxpr, scalars = _with_scalars_as_arguments(jaxpr, len(arrays))
    digest = hashlib.sha256("\n".join(_spelled(jaxpr)).encode()).hexdigest()
    arrays = [np.asarray(array) if isinstance(array, np.ndarray) else array for array in arrays]
    constants = Constants(arrays, np.array(scalars, np.float64))
    return Staged(Computation(digest, jax.tree.structure(shapes), jaxpr), shared, constants)


def dependencies[Key](
    function: Callable[[dict[str, Any]], dict[Key, Any]], inputs: dict[str, Any]
) -> dict[Key, frozenset[str]]:
    """For each array that ``function`` returns, the names of the inputs that it is made from."""
    jaxpr, arrays, shapes = _trace(function, inputs)
    keys = sorted(shapes)

    def read_by(key: Key) -> frozenset[str]:
        _, used = dce_jaxpr(jaxpr, [other == key for other in keys])
        return frozenset(itertools.compress(sorted(inputs), used[len(arrays) :]))

    return {key: read_by(key) for key in keys}


def _with_scalars_as_arguments(jaxpr: core.Jaxpr, place: int) -> tuple[core.Jaxpr, list[float]]:
    """Turn float64 literals into arguments at position ``place``. Also returns their values."""
    variables, values = [], []

    def lifted(atom: core.Var | core.Literal) -> core.Var | core.Literal:
        is_scalar = isinstance(atom, core.Literal) and atom.aval.str_short() in _FLOATS
        if not is_scalar or abs(float(atom.val)) in _PLAIN_NUMBERS:  # type: ignore[union-attr]
            return atom
        variables.append(core.Var(atom.aval))
        values.append(float(atom.val))  # type: ignore[union-attr]
        return variables[-1]

    equations = [each.replace(invars=list(map(lifted, each.invars))) for each in jaxpr.eqns]
    results = list(map(lifted, jaxpr.outvars))
    arguments = [*jaxpr.invars[:place], *variables, *jaxpr.invars[place:]]
    return jaxpr.replace(invars=arguments, outvars=results, eqns=equations), values


_FLOATS = ("float64[]", "~float64[]")


def _spelled(part: object) -> Iterator[str]:
    """As lines of text, all that decides what a jaxpr, or one of its parameters, computes."""
    match part:
        case core.Jaxpr():
            numbers: dict[core.Var, int] = {}

            def name(atom: core.Var | core.Literal) -> str:
                if isinstance(atom, core.Literal):
                    return f"{atom.aval}={np.asarray(atom.val).tobytes().hex()}"
                return f"{atom.aval}#{numbers.setdefault(atom, len(numbers))}"

            yield from _spelled([np.asarray(array) for array in part.consts])
            yield " ".join(map(name, [*part.constvars, *part.invars]))
            for each in part.eqns:
                yield " ".join([each.primitive.name, *map(name, [*each.invars, *each.outvars])])
                yield from _spelled(sorted(each.params.items()))
            yield " ".join(map(name, part.outvars))
        case tuple() | list():
            yield f"({len(part)}"
            for item in part:
                yield from _spelled(item)
        case np.ndarray():
            yield f"{part.dtype}{part.shape}{hashlib.sha256(part.tobytes()).hexdigest()}"
        # A rule for a derivative is a new object in every trace, and is known by its place.
        case WrappedFun():
            yield part.debug_info.func_src_info
        case _:
            yield repr(part)
