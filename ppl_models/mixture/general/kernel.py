"""The sum over each unit's components, a block of rows at a time, with its expected counts.

A row's log density under a component is a sum of entries that it looks up in one table, and of
normal densities of its residuals. The expected counts are the gradient of the log-likelihood, so
one pass serves EM and the samplers.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from ppl_models.core.arrays import Numbers
from ppl_models.core.layouts import fold, once, turned
from ppl_models.observations.normal import LeastSquares


class LinearNormal(NamedTuple):
    """Each component's normal regression on standardised terms."""

    coefficients: Float[Array, "component term"]
    scale: Float[Array, " component"]


class UnitFactors(NamedTuple):
    """``choices`` are log probabilities of a unit's component, and ``entries`` log densities."""

    choices: Float[Array, "choice component"]
    entries: Float[Array, "entry component"]
    normals: tuple[LinearNormal, ...]


class UnitBlocks(NamedTuple):
    """The data in blocks of equal width; inside a loop, one block.

    Attributes
    ----------
    weights
        How many times each unit counts; zero for padding.
    choice
        Each unit's row of ``choices``, unless there is only one.
    lookups
        The entries that each row adds up.
    regressions
        For each normal: the terms, the response, and 1 where that is observed. All are 0 elsewhere.
    group, repeats
        Each row's unit, and how many times it counts there. Without them each row is a unit.
    """

    weights: Float[Numbers, "*block unit"]
    choice: Int[Numbers, "*block unit"] | None
    lookups: tuple[Int[Numbers, "*block row"], ...]
    regressions: tuple[Float[Numbers, "*block term_and_2 row"], ...]
    group: Int[Numbers, "*block row"] | None = None
    repeats: Float[Numbers, "*block row"] | None = None


class UnitCounts(NamedTuple):
    """How often each choice is made and each entry used, and each normal's weighted sums."""

    log_likelihood: Float[Array, ""]
    choices: Float[Array, "choice component"]
    entries: Float[Array, "entry component"]
    normals: tuple[LeastSquares, ...]


type ByRow = Float[Array, "component row"]
type ByUnit = Float[Array, "component unit"]


def _looked_up(table: Float[Array, "component entry"], codes: Int[Array, " row"]) -> ByRow:
    return table.at[:, codes].get(mode="promise_in_bounds")


def _tallied(counts: Array, codes: Int[Array, " row"], by_row: Array) -> Array:
    return counts.at[codes].add(by_row, mode="promise_in_bounds")


def _components_first(factors: UnitFactors) -> UnitFactors:
    return UnitFactors(turned(factors.choices), turned(factors.entries), factors.normals)


def _row_densities(factors: UnitFactors, block: UnitBlocks) -> tuple[ByRow, list[ByRow]]:
    """Each row's log density and its residuals, from factors that have `_components_first`."""
    terms, residuals = [_looked_up(factors.entries, codes) for codes in block.lookups], []
    for (coefficients, scale), data in zip(factors.normals, block.regressions, strict=True):
        fitted = fold(jnp.add, coefficients[:, :, None] * data[:-2], 1)
        residuals.append(once(data[-2] - fitted))
        constant, precision = once((jnp.log(scale * math.sqrt(2 * math.pi)), scale**-2 / 2))
        terms.append(-constant[:, None] * data[-1] - precision[:, None] * residuals[-1] ** 2)
    return sum(terms[1:], terms[0]), residuals


def _log_joint(factors: UnitFactors, block: UnitBlocks, densities: ByRow) -> ByUnit:
    if block.group is not None:
        assert block.repeats is not None
        by_row = turned(densities * block.repeats)
        densities = turned(jax.ops.segment_sum(by_row, block.group, len(block.weights)))
    choices = factors.choices if block.choice is None else _looked_up(factors.choices, block.choice)
    return once(choices + densities)


def log_densities(factors: UnitFactors, blocks: UnitBlocks) -> Float[Array, "row component"]:
    """The log density of each row's observed cells under each component."""
    factors = _components_first(factors)
    each = lax.map(lambda block: _row_densities(factors, block)[0], blocks)
    return each.mT.reshape(-1, each.shape[1])


def log_joint(factors: UnitFactors, blocks: UnitBlocks) -> Float[Array, "unit component"]:
    """log p(component, the unit's rows)."""
    factors = _components_first(factors)

    def of(block: UnitBlocks) -> ByUnit:
        return _log_joint(factors, block, _row_densities(factors, block)[0])

    each = lax.map(of, blocks)
    return each.mT.reshape(-1, each.shape[1])


def _least_squares(data: Array, residuals: ByRow, weights: ByRow) -> LeastSquares:
    # XLA multiplies matrices faster than it sums rows. A gradient does not use the Gram matrices.
    terms, by_row = data[:-2], turned(data)
    gram = once((weights[:, None] * terms).reshape(-1, terms.shape[1])) @ by_row
    powers = once(jnp.concatenate([weights, weights * residuals, weights * residuals**2]))
    count, cross, squares = jnp.split(powers @ by_row, 3)
    gram = gram[:, :-2].reshape(len(weights), len(terms), -1)
    return LeastSquares(count[:, -1], gram, cross[:, :-2], squares[:, -1])


def expected_counts(factors: UnitFactors, blocks: UnitBlocks) -> UnitCounts:
    """The E-step: return the log-likelihood and the expected counts, in one pass."""
    turned_factors = _components_first(factors)

    def add(total: UnitCounts, block: UnitBlocks) -> tuple[UnitCounts, None]:
        densities, residuals = _row_densities(turned_factors, block)
        joint = _log_joint(turned_factors, block, densities)
        top = once(fold(jnp.maximum, lax.stop_gradient(joint)))
        odds = once(jnp.exp(joint - top))
        evidence = once(fold(jnp.add, odds))
        share = once(block.weights / evidence)
        weights = once(odds * share)

        by_row = turned(weights)
        if block.choice is None:
            choices = total.choices + odds @ share
        else:
            choices = _tallied(total.choices, block.choice, by_row)
        if block.group is not None:
            assert block.repeats is not None
            by_row = by_row[block.group] * block.repeats[:, None]
            weights = turned(by_row)
        entries = total.entries
        for codes in block.lookups:
            entries = _tallied(entries, codes, by_row)
        normals = tuple(
            _least_squares(*pair, weights)
            for pair in zip(block.regressions, residuals, strict=True)
        )
        return UnitCounts(
            total.log_likelihood + block.weights @ (top + jnp.log(evidence)),
            choices,
            entries,
            jax.tree.map(jnp.add, total.normals, normals),
        ), None

    def no_sums(normal: LinearNormal) -> LeastSquares:
        one, each = jnp.zeros_like(normal.scale), jnp.zeros_like(normal.coefficients)
        return LeastSquares(one, each[:, None] * each[..., None], each, one)

    zero = UnitCounts(
        jnp.zeros((), factors.choices.dtype),
        jnp.zeros_like(factors.choices),
        jnp.zeros_like(factors.entries),
        tuple(map(no_sums, factors.normals)),
    )
    return lax.scan(add, zero, blocks)[0]


@jax.custom_jvp
def log_likelihood(factors: UnitFactors, blocks: UnitBlocks) -> Float[Array, ""]:
    """Return the total, which can be differentiated in the ``factors`` to any order."""
    return expected_counts(factors, blocks).log_likelihood


@log_likelihood.defjvp
def _by_expected_counts(
    primals: tuple[UnitFactors, UnitBlocks], tangents: tuple[UnitFactors, object]
) -> tuple[Array, Array]:
    counts, change = expected_counts(*primals), tangents[0]
    slope = (counts.choices * change.choices).sum() + (counts.entries * change.entries).sum()
    for (_, scale), sums, moved in zip(
        primals[0].normals, counts.normals, change.normals, strict=True
    ):
        slope += (sums.cross / scale[:, None] ** 2 * moved.coefficients).sum()
        slope += ((sums.squares / scale**2 - sums.weight) / scale * moved.scale).sum()
    return counts.log_likelihood, slope
