"""The E-step of many small chains at once, each with its own parameters and in a lane of its own.

`jax.vmap` alone would put the chains on the first axis, where no step of a recursion vectorises.
"""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap
from jaxtyping import Float, Shaped

from ppl_models.core.arrays import Tree
from ppl_models.core.layouts import turned
from ppl_models.hmm.kernel import counts
from ppl_models.hmm.kernel.recursions import ChainFactors
from ppl_models.hmm.kernel.terms import DenseTerm, DensityTerm, LookupTerm, SharedTerm, Term, row

# Up to this many table rows, comparing against every code is faster than gathering.
_FEW_CODES = 8


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _LaneDensities(DensityTerm):
    """A `DensityTerm` whose values and constants are ``[state, lane]``."""

    def _evaluate(self, values: tuple[Array, ...], t: Array) -> Float[Array, "state lane"]:
        y = row(self.y, t)
        missing = jnp.isnan(y)
        found = self.log_density(*values, *self.constants, jnp.where(missing, 1, y))
        return jnp.where(missing, 0, found)

    def at(self, t: Array) -> Float[Array, "state lane"]:
        return self._evaluate(self.values, t)

    def tally(self, total: Any, t: Array, weight: Float[Array, "state lane"]) -> Any:
        (gradient,) = jax.vjp(lambda values: self._evaluate(values, t), self.values)[1](weight)
        return jax.tree.map(jnp.add, total, gradient)

    def finish(self, total: Any) -> Any:
        return total


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _LaneTables(LookupTerm):
    """A `LookupTerm` with a short table for each lane, ``[code, state, lane]``."""

    def at(self, t: Array) -> Float[Array, "state lane"]:
        codes, found = row(self.codes, t), self.values[-1]
        for code, values in enumerate(self.values[:-1]):
            found = jnp.where(codes == code, values, found)
        return found

    def empty(self, n_lanes: int) -> Array:
        return jnp.zeros_like(self.values)

    def tally(self, total: Array, t: Array, weight: Float[Array, "state lane"]) -> Array:
        every_code = jnp.arange(len(total), dtype=self.codes.dtype)[:, None, None]
        return total + jnp.where(row(self.codes, t) == every_code, weight, 0)

    def finish(self, total: Array) -> Array:
        return total


def _in_lanes(cells: Shaped[Array, "chain step 1"]) -> Shaped[Array, "step chain"]:
    return turned(cells[..., 0])


def _chains_last(tree: Tree) -> Tree:
    return jax.tree.map(lambda part: turned(part, (*range(1, part.ndim), 0)), tree)


def _joined(term: Term) -> Term:
    """One term with a lane for each chain, from a term whose arrays have the chains first."""
    if isinstance(term, SharedTerm):
        return DenseTerm(_chains_last(term.values)[None])
    if isinstance(term, DensityTerm):
        values, constants = _chains_last((term.values, term.constants))
        return _LaneDensities(values, constants, _in_lanes(term.y), term.log_density)
    assert isinstance(term, LookupTerm)
    n_chains, n_codes, *shape = term.values.shape
    codes = _in_lanes(jnp.nan_to_num(term.codes, nan=n_codes - 1).astype(jnp.int32))
    if n_codes <= _FEW_CODES and len(shape) == 1:
        return _LaneTables(_chains_last(term.values), codes)
    firsts = n_codes * jnp.arange(n_chains, dtype=jnp.int32)
    return LookupTerm(term.values.reshape(-1, *shape), codes + firsts)


def _by_chain(found: Tree, joined: Term, term: Term) -> Tree:
    """Reshape the counts of a `_joined` term like the values of the original ``term``."""
    if type(joined) is not LookupTerm:
        found = jax.tree.map(lambda part: jnp.moveaxis(part, -1, 0), found)
    return jax.tree.map(lambda part, like: part.reshape(like.shape), found, term.values)


@custom_vmap
def expected_counts(chain: ChainFactors) -> tuple[Float[Array, " 1"], tuple[Any, ...]]:
    """`counts.expected_counts`, for a chain that has one lane and no stays, under `jax.vmap`."""
    return counts.expected_counts(chain)


@expected_counts.def_vmap
def _side_by_side(n_chains: int, batched: list[Tree], chains: ChainFactors) -> tuple[Tree, Tree]:
    chains = jax.tree.map(
        lambda part, is_batched: part if is_batched else jax.lax.broadcast(part, (n_chains,)),
        chains,
        batched[0],
    )
    terms, lanes = (chains.transition, *chains.emissions), chains.lanes
    joined = list(map(_joined, terms))
    together = replace(
        chains,
        transition=joined[0],
        emissions=tuple(joined[1:]),
        # A shorter chain ends in padding.
        lanes=jax.tree.map(lambda part: part.max(0) if part.ndim < 3 else _in_lanes(part), lanes),
        weights=None if chains.weights is None else _in_lanes(chains.weights),
    )
    log_likelihoods, found = counts.expected_counts(together)
    result = log_likelihoods[:, None], tuple(map(_by_chain, found, joined, terms))
    return result, jax.tree.map(lambda _: True, result)
