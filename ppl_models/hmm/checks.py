"""The units that cross-validation leaves out, sequences or steps, and replicates of the data."""

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

import jax
import numpy as np
from jax import Array
from jaxtyping import Float

from ppl_models.core.arrays import random_key
from ppl_models.core.parameters import Values
from ppl_models.execution.mapping import chunks_over_draws, over_draws
from ppl_models.hmm import factors, queries, simulation
from ppl_models.hmm.data import Prepared
from ppl_models.hmm.kernel import states
from ppl_models.results.checks import Variable, row_labels

if TYPE_CHECKING:
    from ppl_models.hmm.bound import BoundHMM


def _evidence(values: Values, data: Prepared) -> Float[Array, "step lane"]:
    return states.evidence(factors.chain_of(values, data))


def _left_out(values: Values, data: Prepared) -> Float[Array, "step lane"]:
    """log p(this row | all other rows)."""
    chain = factors.chain_of(values, data)

    scores = jax.nn.logsumexp(states.given_other_rows(chain) + factors.log_emissions(chain), 1)
    return scores if data.weights is None else scores * data.weights


def _redrawn(draw: tuple[Values, Array], data: Prepared) -> Float[Array, "column step lane"]:
    """Each row drawn afresh given all the other rows."""
    values, (path_key, emission_key) = draw[0], jax.random.split(random_key(draw[1]))
    path = jax.random.categorical(
        path_key, states.given_other_rows(factors.chain_of(values, data)), axis=1
    )
    return simulation.emit(values, data, path, emission_key)


class _Checks:
    def __init__(self, bound: "BoundHMM") -> None:
        self.bound = bound

    def _sorted(self, cells: Float[np.ndarray, "draw step lane"]) -> Float[np.ndarray, "draw row"]:
        grid = self.bound.grid
        return cells[:, : grid.n_steps].swapaxes(1, 2).reshape(len(cells), -1)[:, : grid.n_rows]

    @cached_property
    def rows(self) -> dict[str, Variable]:
        bound = self.bound
        coords = {"row": row_labels(bound.training_data.index)}
        return {
            str(name): Variable(coords, self._as_reported(i, bound.sequences.unsort(y)))
            for i, (name, y) in enumerate(
                zip(bound.model.observed_columns, bound.rows.y, strict=True)
            )
        }

    def _as_reported(self, column: int, y: np.ndarray) -> np.ndarray:
        """Symbols appear as their codes, which ArviZ can plot; whole numbers where none is
        missing.
        """
        family = next(c.family for c in self.bound.channels if column < c.span.stop)
        complete = not np.isnan(self.bound.rows.y[column]).any()
        return y.astype(np.int32) if complete and family.is_discrete else y

    def _free_running(
        self, draws: Values, seeds: np.ndarray
    ) -> Float[np.ndarray, "row draw column"]:
        return np.where(
            np.isnan(self.bound.rows.y.T[:, None]),
            np.nan,
            queries.simulate(self.bound, draws, seeds)[1],
        )

    def replicate_rows(self, draws: Values, seeds: np.ndarray) -> Values:
        y = self.bound.sequences.unsort(self._free_running(draws, seeds))
        return {name: self._as_reported(i, y[..., i].T) for i, name in enumerate(self.rows)}


class SequenceChecks(_Checks):
    """Whole sequences, each described by the first channel's mean or its number of changes."""

    unit = "sequence"

    @cached_property
    def _kept(self) -> np.ndarray:
        return np.logical_or.reduceat(self.bound.observed, self.bound.sequences.starts)

    @property
    def _name(self) -> str:
        first = self.bound.channels[0]
        return f"{first.columns[0]}_{'changes' if first.family.is_symbolic else 'mean'}"

    def _describe(self, y: Float[np.ndarray, "*draw row"]) -> Float[np.ndarray, "*draw sequence"]:
        sequences = self.bound.sequences
        if self.bound.channels[0].family.is_symbolic:
            changed = (np.abs(np.diff(y, prepend=np.nan)) > 0) & sequences.continues
            return np.add.reduceat(changed, sequences.starts, -1, dtype=np.int32)[..., self._kept]
        totals, counts = (
            np.add.reduceat(part, sequences.starts, -1, dtype=float)
            for part in (np.nan_to_num(y), ~np.isnan(y))
        )
        return (totals / np.maximum(counts, 1))[..., self._kept]

    @cached_property
    def units(self) -> dict[str, Variable]:
        return {
            self._name: Variable(
                {"sequence": row_labels(self.bound.sequences.ids)[self._kept]},
                self._describe(self.bound.rows.y[0]),
            )
        }

    @property
    def scored(self) -> dict[str, Variable]:
        return self.units

    def totals(self, cells: np.ndarray) -> Float[np.ndarray, "draw sequence"]:
        return np.add.reduceat(self._sorted(cells), self.bound.sequences.starts, -1)

    def pointwise(self, draws: Values) -> Iterator[Values]:
        return chunks_over_draws(
            _evidence,
            draws,
            self.bound.prepared,
            then=lambda cells: {self._name: self.totals(cells)[:, self._kept]},
        )

    def replicate_units(self, draws: Values, seeds: np.ndarray) -> Values:
        return {self._name: self._describe(self._free_running(draws, seeds)[..., 0].T)}

    def without(self, units: np.ndarray) -> "BoundHMM":
        return self.bound.hiding(
            np.isin(self.bound.sequences.owner, np.flatnonzero(self._kept)[units])
        )


class StepChecks(_Checks):
    """Single observed rows, each scored and replicated given all the others."""

    unit = "step"

    @cached_property
    def _positions(self) -> np.ndarray:
        """The sorted position of each observed row, in the user's row order."""
        positions = self.bound.sequences.unsort(np.arange(len(self.bound.observed)))
        return positions[self.bound.observed[positions]]

    @cached_property
    def units(self) -> dict[str, Variable]:
        name, rows = next(iter(self.rows.items()))
        kept = self.bound.sequences.rows[self._positions]
        return {
            name: Variable(
                {"step": rows.coords["row"][kept]},
                self._as_reported(0, self.bound.rows.y[0, self._positions]),
            )
        }

    @property
    def scored(self) -> dict[str, Variable]:
        return self.units

    def pointwise(self, draws: Values) -> Iterator[Values]:
        (name,) = self.units
        return chunks_over_draws(
            _left_out,
            draws,
            self.bound.prepared,
            then=lambda cells: {name: self._sorted(cells)[:, self._positions]},
        )

    def replicate_units(self, draws: Values, seeds: np.ndarray) -> Values:
        (name,) = self.units
        y = over_draws(
            _redrawn,
            (draws, seeds),
            self.bound.prepared,
            then=lambda cells: self._sorted(cells[:, 0])[:, self._positions],
        )
        return {
            name: self._as_reported(
                0, np.where(np.isnan(self.bound.rows.y[0, self._positions]), np.nan, y)
            )
        }

    def without(self, units: np.ndarray) -> "BoundHMM":
        return self.bound.hiding(
            np.isin(np.arange(len(self.bound.observed)), self._positions[units])
        )


def sequence_log_likelihoods(
    bound: "BoundHMM", draws: Values
) -> Float[np.ndarray, "draw sequence"]:
    return over_draws(_evidence, draws, bound.prepared, then=SequenceChecks(bound).totals)
