"""A hidden Markov model with its data: the frame, its sorted rows, and the kernel's arrays."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from ppl_models.core.arrays import bucket
from ppl_models.core.errors import require_room, warn
from ppl_models.core.parameters import Layout, Parameter, Values
from ppl_models.execution import hardware
from ppl_models.execution.mapping import count_draws, take_draws
from ppl_models.execution.workers import in_parallel
from ppl_models.hmm import kernel, programs
from ppl_models.hmm.continuous import entries
from ppl_models.hmm.data import gaps, zeros
from ppl_models.hmm.data.encoding import Reader, SequenceEncoding, without_data
from ppl_models.hmm.data.prepared import PreparedSequences, lay_out
from ppl_models.hmm.data.reading import read_frame, sequences_of, with_steps
from ppl_models.hmm.data.rows import SortedRows
from ppl_models.hmm.data.sequences import Sequences
from ppl_models.hmm.data.stretches import FEWEST_STEPS, SortedSequences, Stretch, StretchPass, cut
from ppl_models.hmm.parameterisation import Parameterisation
from ppl_models.hmm.specification import MarkovSpecification
from ppl_models.observations.channel import Channel
from ppl_models.observations.distinct import Room
from ppl_models.regression.probabilities import ConstantProbabilities
from ppl_models.results import channels, densities
from ppl_models.results.bound import digest
from ppl_models.results.findings import Finding
from ppl_models.results.subjects import WithSubjects

MAX_CELLS = 500_000_000
MAX_TRANSITION_CELLS = 100_000_000
_FEW_ROWS = 1024
_SMALLER = "Use fewer states, terms or rows."


@dataclass(eq=False)
class BoundSequences(WithSubjects):
    """The part of `BoundHMM` that the queries need: the model, its priors and its arrays.

    ``source`` holds the columns that the model reads, in the user's row order.
    """

    model: MarkovSpecification
    encoding: SequenceEncoding
    source: pd.DataFrame | None

    label_noun = "state"
    program = staticmethod(programs.program)

    @classmethod
    def learn(cls, model: MarkovSpecification, data: Any, known: Mapping[str, Any]) -> Self:
        """Bind to training data, or to None. ``known`` parameter values may declare symbols."""
        tables = {**model.fixed, **known}
        if data is None:
            return cls(model, without_data(model, tables), None)
        source = read_frame(model, data, training=True)
        sequences = sequences_of(model, source)
        clock = gaps.clock_of(sequences, model.gaps) if model.time is None else None
        sequences = with_steps(model, source, sequences, clock)
        bound = cls(model, Reader(model, source, sequences).learn(tables, clock), source)
        bound.sequences = sequences
        return bound

    def on(self, data: Any) -> Self:
        bound = self.on_partition(data)
        if self.model.gaps is None and self.model.time is None:
            found = gaps.findings(gaps.clock_of(bound.sequences, None), self.model.order)
            if found and found[0].serious:
                warn(str(found[0]))
        return bound

    def on_partition(self, frame: Any, **inputs: Any) -> Self:
        return self.on_rows(read_frame(self.model, frame, training=False))

    def on_rows(self, frame: pd.DataFrame, sequences: Sequences | None = None) -> Self:
        """`on`, for rows that have been checked already, and whose ``sequences`` may be known."""
        other = replace(self, source=frame)
        other.parameterisation = self.parameterisation
        if sequences is not None:
            other.sequences = sequences
        return other

    def on_steps(self, frame: pd.DataFrame) -> Self:
        """`on_rows`, for a frame that has each sequence's steps in order, whatever their times."""
        return self.on_rows(frame, Sequences.of(frame, self.model.sequence, None))

    def sample(self, size: int) -> Self:
        """The model bound to about ``size`` steps, in stretches spread evenly through the data."""
        return self.on_steps(self.reader.by_step(self.sequences.sample(size)))

    def hiding(self, hidden: Bool[np.ndarray, " position"]) -> Self:
        """The same model and data, with the observations at some sorted positions missing."""
        other = self.on_rows(self.training_data, self.sequences)
        other.rows = self.rows.hiding(hidden, self.model.n_states)
        if (rates := self.model.chain.rates) and rates.exact:
            other.rows = entries.with_watching(other.rows, rates)
        return other

    @property
    def channels(self) -> tuple[Channel, ...]:
        return self.model.channels

    @cached_property
    def parameterisation(self) -> Parameterisation:
        return Parameterisation(self.model, self.encoding)

    @cached_property
    def layout(self) -> Layout:
        return self.parameterisation.layout

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        return self.parameterisation.parameters

    @property
    def subject_column(self) -> pd.Series:
        return self.training_data[self.model.subject]

    @cached_property
    def sequences(self) -> Sequences:
        model, frame = self.model, self.training_data
        return with_steps(model, frame, sequences_of(model, frame), self.encoding.clock)

    @property
    def reader(self) -> Reader:
        return Reader(self.model, self.training_data, self.sequences)

    @cached_property
    def rows(self) -> SortedRows:
        n_states = self.model.n_states
        n_cells = self.sequences.n_steps * self.model.n_histories
        require_room("Steps x states", n_cells, MAX_CELLS, _SMALLER)
        rows = self.reader.read(self.encoding)
        size = rows.moves.n_distinct * n_states**2 if rows.moves else 0
        kinds = "gaps and covariate rows" if self.model.chain.rates else "covariate rows"
        require_room(f"Distinct {kinds} x states^2", size, MAX_TRANSITION_CELLS, _SMALLER)
        return rows

    @cached_property
    def observed(self) -> Bool[np.ndarray, " position"]:
        """Which sorted positions have a value in any channel or, without channels, a state."""
        if self.channels or self.rows.known is None:
            return ~np.isnan(self.rows.y).all(0)
        return self.rows.known != self.model.n_states

    @property
    def responses(self) -> Float[np.ndarray, "column position"]:
        """The model's ``response_columns``. A state is its position, and is missing if censored."""
        if self.channels or (known := self.rows.known) is None:
            return self.rows.y
        return np.where(known < self.model.n_states, known, np.nan)[None]

    @cached_property
    def _plan(self) -> tuple[kernel.Grid, kernel.Lanes]:
        may_cut = zeros.may_cut(self.model, self.parameters)
        return kernel.plan(self.rows.lengths, may_cut=may_cut, has_stays=bool(self.model.dwell))

    @property
    def grid(self) -> kernel.Grid:
        return self._plan[0]

    @cached_property
    def _table_room(self) -> Room:
        return int

    @cached_property
    def prepared(self) -> PreparedSequences:
        return lay_out(self.model, self.parameters, self.rows, self._plan, room=self._table_room)

    def _transitions(self, draws: Values) -> Float[np.ndarray, "draw state state"] | None:
        """The draws' transition matrices, if it is worth compiling for their zeros."""
        moves = self.model.chain.moves
        if not isinstance(moves, ConstantProbabilities) or self.model.dwell:
            return None
        # The zeros of an estimate from few rows may be mere chance, and differ from fit to fit.
        is_meant = self.rows.n_rows > _FEW_ROWS or moves.name in self.encoding.given
        return draws[moves.name] if is_meant or draws[moves.name].all() else None

    def prepared_for(self, draws: Values) -> PreparedSequences:
        """`prepared`, with the arithmetic and the steps that suit these draws."""
        data, transitions = self.prepared, self._transitions(draws)
        if transitions is None:
            return data
        span = self.rows.lengths.max() * self.grid.n_lanes / self.rows.n_rows
        is_unrolled = bool(data.lanes.unrolled)
        return data.taking(
            zeros.steps_for(self.model, self.parameters, span, transitions, is_unrolled=is_unrolled)
        )

    @cached_property
    def stretches(self) -> list[Stretch]:
        """The rows in stretches, if a sequence is too long for one part; and otherwise none."""
        model, sizes = self.model, hardware.sizes()
        if self.rows.lengths.max() <= FEWEST_STEPS * sizes.lanes or model.dwell or sizes.lane_steps:
            return []
        capacity = max(self._part_rows // sizes.lanes, FEWEST_STEPS)
        is_long = self.rows.lengths.max() > capacity * sizes.lanes
        if not (is_long and zeros.may_cut(model, self.parameters)):
            return []
        return cut(SortedSequences(model, self.parameters, self.rows), capacity)

    def stretches_at(self, draws: Values) -> StretchPass | None:
        """Return a pass over the `stretches` at one draw; None for several, or if none."""
        if count_draws(draws) > 1 or not (stretches := self.stretches):
            return None
        span = self.rows.lengths.max() / stretches[0].grid.n_steps
        steps = zeros.steps_for(self.model, self.parameters, span, self._transitions(draws))
        return StretchPass(stretches, steps, take_draws(draws, 0), lambda i: stretches[i].prepared)

    @cached_property
    def n_entries(self) -> int:
        """About how many numbers a pass stores: its messages, and more for each table's rows."""
        rows, n_states = self.rows, self.model.n_states
        distinct = rows.moves.n_distinct * n_states if rows.moves else 0
        # A matrix exponential keeps many matrices for its gradient.
        distinct *= 8 if self.model.chain.rates else 1
        distinct += sum(
            rows.n_rows
            for channel in self.channels
            if not channel.is_fused and (channel.regressed or not channel.family.is_discrete)
        )
        # A semi-Markov pass keeps several arrays for each message.
        width = self.model.n_histories * (4 if self.model.dwell else 1)
        return rows.n_rows * max(width, 4) + 2 * distinct * self.model.n_histories

    @property
    def _part_rows(self) -> int:
        share = hardware.sizes().part_entries / self.n_entries
        return max(2**14, hardware.power_below(share * self.rows.n_rows))

    @cached_property
    def is_large(self) -> bool:
        n_rows = self.rows.n_rows
        return n_rows > 2**15 and n_rows > self._part_rows and 2 * self.rows.lengths.max() <= n_rows

    @cached_property
    def bound_parts(self) -> list[Self]:
        """Whole sequences in order, few enough at a time that a pass stays in the cache."""
        most = self._part_rows - min(int(self.rows.lengths.max()), self._part_rows // 2)
        edges = np.append(0, np.cumsum(self.rows.lengths))
        count = -(-edges[-1] // most)
        wanted = np.linspace(0, edges[-1], count + 1 + count % 2 * (count > 1))
        return self.split(np.unique(edges.searchsorted(wanted)))

    def split(self, cuts: Iterable[int]) -> list[Self]:
        """The model bound to the sequences between successive ``cuts``, with their rows sorted."""
        parts = []
        for rows, chosen, span in self.rows.split(cuts):
            sequences = Sequences(None, rows.lengths, self.sequences.ids[chosen])
            part = self.on_rows(self.training_data.iloc[self.sequences.positions(span)], sequences)
            part.rows, part.is_large = rows, False
            # Coarser sizes let the parts share one compilation.
            part._table_room = functools.partial(bucket, smallest=4)
            parts.append(part)
        return parts

    @property
    def each_part(self) -> list[Self]:
        """The parts of large data, or else the whole."""
        return self.bound_parts if self.is_large else [self]

    def by_part[Answer](self, ask: Callable[[Self, int], Answer]) -> list[Answer]:
        """``ask(part, its number)`` on every core for large data, or else once of the whole."""
        parts = self.each_part
        return in_parallel(lambda number: ask(parts[number], number), range(len(parts)))

    def log_likelihoods(self, draws: Values) -> np.ndarray:
        def of(part: Self, _: int) -> np.ndarray:
            return densities.log_likelihoods(self.program, part.prepared_for(draws), draws)

        in_stretches = self.stretches_at(draws)
        if in_stretches and (total := in_stretches.log_likelihood()) is not None:
            return np.array([total])
        return np.sum(self.by_part(of), 0)

    @property
    def total_weight(self) -> float:
        weights = self.rows.weights
        observed = self.observed
        return float(np.count_nonzero(observed) if weights is None else weights[observed].sum())

    @staticmethod
    def as_count(total_weight: float) -> int:
        return int(np.ceil(total_weight - 1e-6))

    @cached_property
    def fingerprint(self) -> str:
        rows, with_rows = self.rows, self.sequences.with_rows
        parts = channels.identifying(self.channels, [with_rows(y) for y in rows.y])
        beside = (with_rows(part) for part in (rows.known, rows.weights) if part is not None)
        return digest(*parts, *beside)

    def findings(self) -> list[Finding]:
        holes = [] if self.model.gaps else gaps.findings(self.encoding.clock, self.model.order)
        return holes + channels.findings(self.channels, self.encoding.profiles)
