"""Sum the discrete variables out of some factors, or find their likeliest values, or draw them.

This is variable elimination. The cells of a plate are independent given the variables outside it,
so the innermost variables go first, and each plate is added up as soon as none is left in it.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ppl_models.core.arrays import IMPOSSIBLE
from ppl_models.core.errors import DataError, listed
from ppl_models.core.layouts import fold, once
from ppl_models.programs.chains import CarriedChain
from ppl_models.programs.factors import Assignment, Hidden, LogFactor, Plate, added, variables_of


class _Elimination(NamedTuple):
    """A variable or a chain, and the factors that held it when its turn came."""

    node: Hidden | CarriedChain
    factors: list[LogFactor]


@jax.custom_jvp
def _log_sum(table: Array) -> Array:
    """The log of the sum of ``exp(table)`` along the first axis."""
    return _log_sum_and_softmax(table)[0]


def _log_sum_and_softmax(table: Array) -> tuple[Array, Array]:
    """The log-sum-exp and the softmax along the first axis."""
    table = once(table)
    top = fold(jnp.maximum, table)
    weights = once(jnp.exp(table - top))
    total = fold(jnp.add, weights)
    return top + jnp.log(total), weights * (1 / total)


@_log_sum.defjvp
def _log_sum_derivative(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    value, shares = _log_sum_and_softmax(*primals)
    return value, (shares * tangents[0]).sum(0)


def _next(factors: list[LogFactor]) -> _Elimination:
    """Choose what to eliminate: the variable that leaves the smallest table, or else a chain."""
    chains = CarriedChain.all_in(factors)
    carried = {variable for chain in chains for variable in chain.variables}
    holding: dict[Hidden, list[LogFactor]] = {}
    for factor in factors:
        for variable in factor.hidden:
            holding.setdefault(variable, []).append(factor)
    ready = [
        _Elimination(variable, own)
        for variable, own in holding.items()
        if variable not in carried
        and all(set(other.cells) <= set(variable.cells) for other in variables_of(own))
    ]
    if ready:
        return min(ready, key=lambda one: math.prod(v.size for v in variables_of(one.factors)))
    for chain in chains:
        own = [factor for factor in factors if not chain.variables.isdisjoint(factor.hidden)]
        if chain.can_sum(own):
            return _Elimination(chain, own)
    sites = dict.fromkeys(variable.site for variable in holding)
    raise DataError(
        f"The discrete sites {listed(sites)} cannot be summed out, because the cells of a plate "
        "are not independent given the sites outside it. That happens when a site reads two "
        "plates that are not nested, or when a scan's states in a plate read another that changes "
        "outside it. Put the sites in the same plates, or write a short plate out as a loop."
    )


def _eliminate(
    factors: Sequence[LogFactor], kept: Sequence[Plate], best: bool
) -> tuple[LogFactor, list[_Elimination]]:
    """Sum every variable out, or with ``best`` maximise. Returns the result and the steps."""
    left, done = [factor.summed_to(kept) for factor in factors], []
    while variables_of(left):
        node, own = step = _next(left)
        if isinstance(node, CarriedChain):
            result = node.best(own) if best else node.total(own, kept)
        else:
            joint = added(own, [node])
            table = fold(jnp.maximum, joint.table) if best else _log_sum(joint.table)
            result = replace(joint, table=table, hidden=joint.hidden[1:])
        left = [*(factor for factor in left if factor not in own), result.summed_to(kept)]
        done.append(step)
    return added(left), done


def log_total(factors: Sequence[LogFactor], kept: Sequence[Plate] = ()) -> Array:
    """The log of the sum over all values of the variables, for each cell of the ``kept`` plates.

    Every variable must be in those plates. With a scan's time among them, each step has the total
    of the steps up to it.
    """
    result, _ = _eliminate(factors, kept, best=False)
    table = LogFactor(result.aligned((), kept), (), tuple(kept)).filled()
    return jnp.where(table < IMPOSSIBLE * 1e-10, -jnp.inf, table)


def assign(factors: Sequence[LogFactor], key: Array | None = None) -> Assignment:
    """The jointly likeliest values of all variables, or with a ``key`` a draw of them."""
    _, done = _eliminate(factors, (), best=key is None)
    assignment: Assignment = {}
    for i, (node, own) in enumerate(reversed(done)):
        given = [factor.given(assignment) for factor in own]
        own_key = None if key is None else jax.random.fold_in(key, i)
        if isinstance(node, CarriedChain):
            assignment |= node.path(given, own_key)
        else:
            table = added(given).filled()
            noise = 0 if own_key is None else jax.random.gumbel(own_key, table.shape)
            assignment[node] = lax.argmax(table + noise, 0, jnp.int64)
    return assignment
