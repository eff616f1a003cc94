"""Long sequences cut into stretches, which the cores work on side by side.

The stream of rows is one long grid of lanes. A stretch is a run of those lanes, of which the first
and the last belong to its neighbours: they are run-ups, and count for nothing. So two neighbours
both compute the messages at the *seam* between their own lanes. If those agree at every seam then
all are exact, and otherwise the caller works on the whole.

A chain that never forgets has no use for a run-up. A first pass finds every lane's matrix, and
these give each stretch the messages at its cuts.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import Float

from ppl_models.core.arrays import IMPOSSIBLE, bucket
from ppl_models.core.parameters import Parameter, Values
from ppl_models.execution import hardware
from ppl_models.execution.runtime import compiled
from ppl_models.execution.workers import in_parallel
from ppl_models.hmm import factors
from ppl_models.hmm.data.prepared import PreparedSequences, lay_out
from ppl_models.hmm.data.rows import SortedRows
from ppl_models.hmm.data.zeros import KindOfStep
from ppl_models.hmm.kernel import Grid, lanes, states
from ppl_models.hmm.kernel.arithmetic import Logarithmic, tolerance
from ppl_models.hmm.kernel.joins import Joins, LaneMatrices, LogArithmetic, join
from ppl_models.hmm.specification import MarkovSpecification

# A stretch's run-up is one lane, and must be long enough for most chains to forget in.
FEWEST_STEPS = 512
# Each side of a seam has been checked against its own run-up to the kernel's tolerance.
_SLACK = 4

type Ends = Float[np.ndarray, "value lane"]


class SortedSequences(NamedTuple):
    """All that is needed to lay rows out."""

    model: MarkovSpecification
    parameters: dict[str, Parameter]
    rows: SortedRows


@dataclass(frozen=True, eq=False)
class Stretch:
    """The ``grid.n_rows`` rows of the ``whole`` from ``first_row`` on.

    ``own`` selects the lanes that count, which are all but the run-ups.
    """

    whole: SortedSequences
    first_row: int
    grid: Grid
    own: slice

    @property
    def own_rows(self) -> slice:
        """The positions in the whole of the rows of the ``own`` lanes."""
        n_rows, n_steps = self.grid.n_rows, self.grid.n_steps
        start, stop = self.own.start * n_steps, min(self.own.stop * n_steps, n_rows)
        return slice(self.first_row + start, self.first_row + stop)

    @functools.cached_property
    def prepared(self) -> PreparedSequences:
        whole = self.whole
        rows = whole.rows.between(self.first_row, self.first_row + self.grid.n_rows)
        plan = lanes.stretch(self.grid, rows.lengths, self.own, is_cut=rows.is_cut)
        # Coarser sizes let the stretches share one compilation.
        room = functools.partial(bucket, smallest=4)
        return lay_out(whole.model, whole.parameters, rows, plan, room=room)


def cut(whole: SortedSequences, capacity: int) -> list[Stretch]:
    """An even number of stretches of one shape, whose lanes have up to ``capacity`` steps."""
    n_rows, n_lanes = whole.rows.n_rows, hardware.sizes().lanes
    count = -(-n_rows // ((n_lanes - 2) * capacity))
    n_steps = -(-n_rows // ((n_lanes - 2) * (count + count % 2) + 2))
    stretches = []
    for first in range(0, n_rows - 2 * n_steps, (n_lanes - 2) * n_steps):
        size = min(n_lanes * n_steps, n_rows - first)
        own = slice(int(first > 0), n_lanes - (first + size < n_rows))
        stretches.append(Stretch(whole, first, Grid(size, n_steps, n_lanes, capacity), own))
    return stretches


@compiled
def _matrices(arithmetic: LogArithmetic, values: Values, data: PreparedSequences) -> LaneMatrices:
    return factors.chain_of(values, data).lane_matrices(arithmetic)


_join = compiled(join)


@compiled
def _log_likelihood(_: None, values: Values, data: PreparedSequences) -> tuple[Array, Array | None]:
    beliefs = states.log_likelihoods(factors.chain_of(values, data), by_row=False)
    return beliefs.evidence.sum(), beliefs.ends


class StretchPass(NamedTuple):
    """Work on all the ``stretches`` at one point. ``prepared`` has each one's data by number."""

    stretches: list[Stretch]
    steps: KindOfStep
    values: Values
    prepared: Callable[[int], PreparedSequences]

    def joins(self, arithmetic: LogArithmetic) -> Joins | None:
        """Return the messages at the cuts of all the lanes; None unless the chain is joined."""

        def of(number: int) -> LaneMatrices:
            found = _matrices(arithmetic, self.values, self.data(number, None))
            return jax.tree.map(lambda part: part[..., self.stretches[number].own], found)

        if not self.steps.is_joined:
            return None
        each = in_parallel(of, range(len(self.stretches)))
        # Lanes that change nothing make the number up to one of a few sizes.
        n_lanes, n_states = sum(len(part.shift) for part in each), len(each[0].forwards)
        spare = 2 ** (n_lanes - 1).bit_length() - n_lanes
        unchanged = np.where(np.eye(n_states), 0, IMPOSSIBLE)[..., None].repeat(spare, -1)
        padding: tuple[Any, ...] = unchanged, unchanged, np.zeros(spare)
        each.append(LaneMatrices(*padding))
        return _join(arithmetic, jax.tree.map(lambda *parts: np.concatenate(parts, -1), *each))

    def data(self, number: int, joins: Joins | None) -> PreparedSequences:
        """A stretch's data, with its share of any `joins`."""
        stretch = self.stretches[number]
        first = stretch.first_row // stretch.grid.n_steps
        own = jax.tree.map(lambda part: part[..., first : first + stretch.grid.n_lanes], joins)
        return replace(self.prepared(number).taking(self.steps), known_joins=own)

    def agree(self, ends: Sequence[Ends]) -> bool:
        """Whether each stretch's `lane_ends` agree with the next one's, at the seam between."""
        within = _SLACK * tolerance(float, is_joined=self.steps.is_joined)
        return all((np.abs(a[:, -2] - b[:, 0]) <= within).all() for a, b in pairwise(ends))

    def run(
        self, job: Callable[[Stretch, PreparedSequences], tuple[float, Ends]], joins: Joins | None
    ) -> float | None:
        """The sum of the log-likelihoods that ``job`` finds; None unless the seams `agree`."""
        numbers = range(len(self.stretches))
        found = in_parallel(lambda i: job(self.stretches[i], self.data(i, joins)), numbers)
        totals, ends = zip(*found, strict=True)
        return float(sum(totals)) if self.agree(ends) else None

    def log_likelihood(self) -> float | None:
        """Return the total, or None if the seams disagree."""
        joins, rows = self.joins(Logarithmic), self.stretches[0].whole.rows
        if joins and len(rows.lengths) == 1 and rows.weights is None:
            total = float(joins.evidence.sum())
            return total if total > IMPOSSIBLE / 2 else -np.inf
        return self.run(lambda _, data: _log_likelihood(None, self.values, data), joins)
