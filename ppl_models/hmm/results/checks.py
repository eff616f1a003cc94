"""The units that cross-validation leaves out, sequences or steps, and replicates of the data."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial

import jax
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from ppl_models.core.arrays import random_key
from ppl_models.core.names import distinct_names
from ppl_models.core.parameters import Values
from ppl_models.execution.mapping import chunks_over_draws, over_draws
from ppl_models.hmm import factors, simulation
from ppl_models.hmm.data.bound import BoundSequences
from ppl_models.hmm.data.prepared import PreparedSequences
from ppl_models.hmm.kernel import states
from ppl_models.hmm.results import endings
from ppl_models.results.channels import as_checked
from ppl_models.results.checks import STEP_AHEAD, Checks, Variable, row_labels


def _evidence(values: Values, data: PreparedSequences) -> Float[Array, "step lane"]:
    """log p(this row | earlier rows)."""
    return states.evidence(factors.chain_of(values, data))


def _left_out(values: Values, data: PreparedSequences) -> Float[Array, "step lane"]:
    """log p(this row | all other rows), for a model that is not `is_scored_ahead`."""
    chain = factors.chain_of(values, data)

    scores = jax.nn.logsumexp(states.given_other_rows(chain) + factors.log_emissions(chain), 1)
    return scores if data.weights is None else scores * data.weights


def _redrawn(
    draw: tuple[Values, Array], ahead: bool, data: PreparedSequences
) -> Float[Array, "column step lane"]:
    """Each row drawn afresh, given the earlier rows if ``ahead`` and otherwise all the others."""
    values, (path_key, emission_key) = draw[0], jax.random.split(random_key(draw[1]))
    beliefs = states.given_earlier_rows if ahead else states.given_other_rows
    path = jax.random.categorical(path_key, beliefs(factors.chain_of(values, data)), axis=1)
    return simulation.emit(values, data, path, emission_key) if data.channels else 1.0 * path[None]


class _RowReplicates(Checks[BoundSequences]):
    """What all units share. Sorted positions may include unobserved steps that are no row of the
    user's frame, so whatever is reported by row goes through ``sequences.unsort``.
    """

    def __init__(self, bound: BoundSequences) -> None:
        self.bound = bound

    def _sorted(self, cells: Float[np.ndarray, "draw step lane"]) -> Float[np.ndarray, "draw row"]:
        grid = self.bound.grid
        return cells[:, : grid.n_steps].swapaxes(1, 2).reshape(len(cells), -1)[:, : grid.n_rows]

    @cached_property
    def _informative(self) -> Bool[np.ndarray, " position"]:
        """The sorted positions that have an observation and some weight."""
        weights = self.bound.rows.weights
        return self.bound.observed if weights is None else self.bound.observed & (weights > 0)

    @cached_property
    def _columns(self) -> list[Float[np.ndarray, " row"]]:
        return [self.bound.sequences.unsort(y) for y in self.bound.responses]

    @cached_property
    def _names(self) -> list[str]:
        return list(distinct_names(self.bound.model.response_columns).values())

    @cached_property
    def rows(self) -> dict[str, Variable]:
        coords = {"row": row_labels(self.bound.training_data.index)}
        return {
            name: Variable(coords, self._as_reported(i, self._columns[i]))
            for i, name in enumerate(self._names)
        }

    def _as_reported(self, column: int, y: np.ndarray) -> np.ndarray:
        if not self.bound.channels:
            return y if np.isnan(self._columns[column]).any() else y.astype(np.int32)
        pairs = zip(self.bound.channels, self.bound.encoding.profiles, strict=True)
        family, profile = next((c.family, own) for c, own in pairs if column < c.span.stop)
        is_complete = not np.isnan(self._columns[column]).any()
        return as_checked(family, profile, y, is_complete=is_complete)

    def _free_running(
        self, draws: Values, seeds: np.ndarray
    ) -> Float[np.ndarray, "row draw column"]:
        return np.where(
            np.isnan(self.bound.responses.T[:, None]),
            np.nan,
            endings.replicate(self.bound, draws, seeds)[1],
        )

    def replicate_rows(self, draws: Values, seeds: np.ndarray) -> Values:
        y = self.bound.sequences.unsort(self._free_running(draws, seeds))
        return {name: self._as_reported(i, y[..., i].T) for i, name in enumerate(self._names)}


class SequenceChecks(_RowReplicates):
    """Whole sequences, each described by one number from the first channel.

    That is its mean, circular for angles. For symbols and observed states it counts the changes.
    """

    unit = "sequence"

    @cached_property
    def _kept(self) -> np.ndarray:
        return np.logical_or.reduceat(self._informative, self.bound.sequences.starts)

    @property
    def _is_symbolic(self) -> bool:
        return not self.bound.channels or self.bound.channels[0].family.is_symbolic

    @property
    def _name(self) -> str:
        return (
            f"{self.bound.model.response_columns[0]}_{'changes' if self._is_symbolic else 'mean'}"
        )

    def _describe(self, y: Float[np.ndarray, "*draw row"]) -> Float[np.ndarray, "*draw sequence"]:
        sequences = self.bound.sequences

        def total(part: np.ndarray) -> np.ndarray:
            return np.add.reduceat(np.nan_to_num(part), sequences.starts, -1, float)[
                ..., self._kept
            ]

        if self._is_symbolic:
            changed = (np.abs(np.diff(y, prepend=np.nan)) > 0) & sequences.continues
            return total(changed).astype(np.int32)
        if self.bound.channels[0].family.is_circular:
            return self._as_reported(0, np.arctan2(total(np.sin(y)), total(np.cos(y))))
        return total(y) / np.maximum(total(~np.isnan(y)), 1)

    @cached_property
    def units(self) -> dict[str, Variable]:
        return {
            self._name: Variable(
                {"sequence": row_labels(self.bound.sequences.ids)[self._kept]},
                self._describe(self.bound.responses[0]),
            )
        }

    def totals(self, cells: np.ndarray) -> Float[np.ndarray, "draw sequence"]:
        return np.add.reduceat(self._sorted(cells), self.bound.sequences.starts, -1)

    def pointwise(self, draws: Values) -> Iterator[Values]:
        return chunks_over_draws(
            _evidence,
            draws,
            self.bound.prepared_for(draws),
            then=lambda cells: {self._name: self.totals(cells)[:, self._kept]},
        )

    def replicate_units(self, draws: Values, seeds: np.ndarray) -> Values:
        return {self._name: self._describe(self._free_running(draws, seeds)[..., 0].T)}

    def without(self, units: np.ndarray) -> BoundSequences:
        return self.bound.hiding(
            np.isin(self.bound.sequences.owner, np.flatnonzero(self._kept)[units])
        )


class StepChecks(_RowReplicates):
    """Single observed rows, each scored and replicated given all the others.

    With ``ahead``, and always where the model `is_scored_ahead`, it is given the earlier rows
    instead, and the unit is called ``"step_ahead"``.
    """

    def __init__(self, bound: BoundSequences, *, ahead: bool = False) -> None:
        super().__init__(bound)
        self._ahead = ahead or bound.model.is_scored_ahead

    @property
    def unit(self) -> str:
        return STEP_AHEAD if self._ahead else "step"

    @cached_property
    def _positions(self) -> np.ndarray:
        """The sorted position of each unit, in the user's row order."""
        positions = self.bound.sequences.unsort(np.arange(len(self.bound.observed)))
        return positions[self._informative[positions]]

    @cached_property
    def units(self) -> dict[str, Variable]:
        name, kept = self._names[0], self.bound.sequences.rows[self._positions]
        coords, values = self.rows[name]
        return {name: Variable({self.unit: coords["row"][kept]}, values[kept])}

    def pointwise(self, draws: Values) -> Iterator[Values]:
        return chunks_over_draws(
            _evidence if self._ahead else _left_out,
            draws,
            self.bound.prepared_for(draws),
            then=lambda cells: {self._names[0]: self._sorted(cells)[:, self._positions]},
        )

    def replicate_units(self, draws: Values, seeds: np.ndarray) -> Values:
        y = over_draws(
            _redrawn,
            (draws, seeds),
            self.bound.prepared_for(draws),
            static=(self._ahead,),
            then=lambda cells: self._sorted(cells[:, 0])[:, self._positions],
        )
        missing = np.isnan(self.bound.responses[0, self._positions])
        return {self._names[0]: self._as_reported(0, np.where(missing, np.nan, y))}

    def without(self, units: np.ndarray) -> BoundSequences:
        """The rows' own emissions are dropped. Their values stay as the lags of later rows."""
        return self.bound.hiding(
            np.isin(np.arange(len(self.bound.observed)), self._positions[units])
        )

    def refit_log_weights(
        self, units: np.ndarray, held_out: BoundSequences, draws: Values
    ) -> Float[np.ndarray, " draw"]:
        """Return weights that restore what the held-out rows say about later states.

        The refit hides those rows, but the later terms p(row | earlier rows) condition on them.
        """
        if not self._ahead:
            return super().refit_log_weights(units, held_out, draws)
        chunks = self.pointwise(draws)
        dropped = np.concatenate([chunk[self._names[0]][:, units].sum(1) for chunk in chunks])
        return self.bound.log_likelihoods(draws) - dropped - held_out.log_likelihoods(draws)


UNITS: dict[str, Callable[[BoundSequences], Checks[BoundSequences]]] = {
    "sequence": SequenceChecks,
    "step": StepChecks,
    STEP_AHEAD: partial(StepChecks, ahead=True),
}


def sequence_log_likelihoods(
    bound: BoundSequences, draws: Values
) -> Float[np.ndarray, "draw sequence"]:
    """Return each sequence's log-likelihood, times its weight, under each draw."""
    return over_draws(
        _evidence, draws, bound.prepared_for(draws), then=SequenceChecks(bound).totals
    )
