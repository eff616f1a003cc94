"""A hidden Markov model bound to data: its arrays, and what the engines ask of it."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ppl_models.core.arrays import bucket
from ppl_models.core.codec import storable
from ppl_models.core.errors import require_room, warn
from ppl_models.core.parameters import Layout, Parameter, Values
from ppl_models.execution import hardware
from ppl_models.execution.workers import in_parallel
from ppl_models.hmm import gaps, kernel, programs, queries, reach
from ppl_models.hmm.channels import Channel
from ppl_models.hmm.checks import UNITS
from ppl_models.hmm.data import Prepared, Rows, lay_out
from ppl_models.hmm.em import em_step
from ppl_models.hmm.encoding import Encoding, Reader, without_data
from ppl_models.hmm.labels import within_clusters
from ppl_models.hmm.parameterisation import (
    MAX_TRANSITION_CELLS,
    SMALLER,
    STATE_DIMS,
    Parameterisation,
)
from ppl_models.hmm.reading import read_frame, with_steps
from ppl_models.hmm.sequences import Sequences
from ppl_models.hmm.starts import Starter
from ppl_models.inference.alignment import Permutations
from ppl_models.inference.search import piloted
from ppl_models.inference.target import Target
from ppl_models.results.bound import BoundModel, digest
from ppl_models.results.findings import Finding

if TYPE_CHECKING:
    from ppl_models.hmm.model import MarkovModel

MAX_CELLS = 500_000_000
# With fewer sequences than this, leaving one out changes the posterior too much for PSIS.
_PANEL = 10
# Where it saves more than a second compilation costs, the default search runs on so many rows.
PILOT = 30_000


@storable("bound_hmm")
@dataclass(eq=False)
class BoundHMM(BoundModel):
    """``source`` holds the columns that the model reads, in the user's row order."""

    model: "MarkovModel"
    encoding: Encoding
    source: pd.DataFrame | None

    label_noun = "state"
    program = staticmethod(programs.program)
    em_step = em_step
    _table_room = int

    @classmethod
    def learn(cls, model: "MarkovModel", data: Any, known: Mapping[str, Any]) -> "BoundHMM":
        """``known`` parameter values may declare symbols. ``data`` may be None."""
        tables = {**model.fixed, **known}
        if data is None:
            return cls(model, without_data(model, tables), None)
        source = read_frame(model, data, training=True)
        sequences = Sequences.of(source, model.sequence, model.order)
        clock = gaps.clock_of(sequences, model.gaps)
        sequences = with_steps(model, source, sequences, clock)
        encoding = Reader(model, source, sequences).learn(tables, clock)
        return cls(model, encoding, source).knowing(sequences=sequences)

    def on(self, data: Any) -> "BoundHMM":
        bound = self.on_partition(data)
        if self.model.gaps is None:
            found = gaps.findings(gaps.clock_of(bound.sequences, None), self.model.order)
            if found and found[0].serious:
                warn(str(found[0]))
        return bound

    def on_partition(self, frame: Any, **inputs: Any) -> "BoundHMM":
        return self.on_rows(read_frame(self.model, frame, training=False))

    def on_rows(self, frame: pd.DataFrame) -> "BoundHMM":
        """`on`, for rows that have been read and checked already."""
        return replace(self, source=frame).knowing(parameterisation=self.parameterisation)

    def on_steps(self, frame: pd.DataFrame) -> "BoundHMM":
        """`on_rows`, for a frame that has each sequence's steps in order, whatever their times."""
        return self.on_rows(frame).knowing(sequences=Sequences.of(frame, self.model.sequence, None))

    @property
    def reader(self) -> Reader:
        return Reader(self.model, self.training_data, self.sequences)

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
    def effect_names(self) -> list[str]:
        return [f"{stem}_z" for stem, formula in self.model.formulas.items() if formula.subject]

    @cached_property
    def effect_positions(self) -> np.ndarray | None:
        """``[subject, effect]`` positions of the random intercepts in the unconstrained vector."""
        names = self.effect_names
        positions = self.target.density.split(np.arange(self.target.size)) if names else {}
        parts = [
            positions[name].reshape(len(self.encoding.subjects), -1)
            for name in names
            if name in positions
        ]
        return np.hstack(parts) if parts else None

    @cached_property
    def sequences(self) -> Sequences:
        model, frame = self.model, self.training_data
        sequences = Sequences.of(frame, model.sequence, model.order)
        return with_steps(model, frame, sequences, self.encoding.clock)

    @cached_property
    def rows(self) -> Rows:
        n_states = self.model.n_states
        require_room("Steps x states", len(self.sequences.rows) * n_states, MAX_CELLS, SMALLER)
        rows = self.reader.read(self.encoding)
        if rows.transition is not None:
            require_room(
                "Distinct covariate rows x states^2",
                len(rows.transition.table) * n_states**2,
                MAX_TRANSITION_CELLS,
                SMALLER,
            )
        return rows

    @cached_property
    def _has_zeros(self) -> bool:
        if "transition" in self.parameters:
            return bool((self.parameters["transition"].fixed < 1e-30).any())
        return not self.parameterisation.allowed["transition"].all()

    @cached_property
    def _plan(self) -> tuple[kernel.Grid, kernel.Lanes]:
        return kernel.plan(self.rows.lengths, forgets=not self._has_zeros)

    @property
    def grid(self) -> kernel.Grid:
        return self._plan[0]

    def _laid_out(
        self, rows: Rows, plan: tuple[kernel.Grid, kernel.Lanes], **room: Any
    ) -> Prepared:
        return Prepared(
            self.parameters,
            self.parameterisation.allowed,
            plan[1],
            **lay_out(rows, plan[0], self.model.n_states, **room),
            weight=np.ones(()),
            channels=self.channels,
            scalable=False if self._has_zeros else None,
        )

    @cached_property
    def prepared(self) -> Prepared:
        return self._laid_out(self.rows, self._plan, rounded=self._table_room)

    def _for_engines(self, data: Prepared) -> Prepared:
        # Under a proper prior the engines keep plain transitions off zero: one arithmetic will do.
        plain = self.parameters.get("transition")
        interior = plain is not None and not plain.is_flat and not self._has_zeros
        return replace(data, scalable=True) if interior else data

    def engine_data(self) -> Prepared:
        return self._for_engines(self.prepared)

    @cached_property
    def _entries(self) -> int:
        """About how many numbers a pass stores: its messages, and more for each table's rows."""
        rows, n_states = self.rows, self.model.n_states
        distinct = 0 if rows.transition is None else len(rows.transition.table) * n_states
        distinct += sum(
            rows.y.shape[1]
            for channel in self.channels
            if not channel.is_fused and (channel.regressed or not channel.family.is_discrete)
        )
        return rows.y.shape[1] * max(n_states, 4) + 2 * distinct * n_states

    @property
    def _part_rows(self) -> int:
        share = hardware.sizes().part_entries / self._entries
        return max(2**14, hardware.power_below(share * self.rows.y.shape[1]))

    @cached_property
    def is_large(self) -> bool:
        n_rows = self.rows.y.shape[1]
        return n_rows > max(self._part_rows, 2**15) and 2 * self.rows.lengths.max() <= n_rows

    @cached_property
    def pieces(self) -> list["BoundHMM"]:
        """Runs of whole sequences in order, few enough at a time that a pass stays in the cache."""
        most = self._part_rows - min(int(self.rows.lengths.max()), self._part_rows // 2)
        edges = np.append(0, np.cumsum(self.rows.lengths))
        count = -(-edges[-1] // most)
        wanted = np.linspace(0, edges[-1], count + 1 + count % 2 * (count > 1))
        return self.split(np.unique(edges.searchsorted(wanted)))

    def split(self, cuts: Iterable[int]) -> list["BoundHMM"]:
        """The model bound to each run of sequences between successive ``cuts``, rows sorted."""
        sequences = self.sequences
        return [
            replace(self, source=self.training_data.iloc[sequences.positions(span)]).knowing(
                parameterisation=self.parameterisation,
                sequences=Sequences(
                    np.arange(rows.y.shape[1]), rows.lengths, sequences.ids[chosen]
                ),
                rows=rows,
                is_large=False,
                _table_room=functools.partial(bucket, smallest=4),
            )
            for rows, chosen, span in self.rows.split(cuts)
        ]

    def parts(self) -> list[Prepared]:
        return in_parallel(BoundHMM.engine_data, self.pieces)

    @cached_property
    def target(self) -> Target:
        whole = Target.of_parameters(self.program, self.engine_data(), self.parameters)
        return replace(whole, divided=self.em_data) if self.is_large else whole

    def log_likelihoods(self, draws: Values) -> np.ndarray:
        pieces = self.pieces if self.is_large else [self]
        return np.sum(
            in_parallel(lambda piece: BoundModel.log_likelihoods(piece, draws), pieces), 0
        )

    def batches(self, size: int, rng: np.random.Generator) -> list[Prepared]:
        """``size`` counts sequences; a sequence is never cut."""
        lengths = self.rows.lengths
        count = -(-len(lengths) // size)
        # Dealing the sequences out by length makes batches of nearly equal size.
        batch = np.argsort(np.lexsort((rng.random(len(lengths)), lengths))) % count
        parts = [self.rows.take(batch == i) for i in range(count)]
        n_rows = max(part.y.shape[1] for part in parts)
        batches = (
            self._laid_out(part, kernel.plan(part.lengths, at_least=n_rows), like=parts)
            for part in parts
        )
        return [
            replace(self._for_engines(data), weight=np.asarray(1.0 * count)) for data in batches
        ]

    @cached_property
    def labels(self) -> Permutations:
        def sort_keys(values: Values) -> np.ndarray:
            packed = {name: p.pack(values[name]) for name, p in self.parameters.items()}
            return np.array(
                [key for c in self.channels for key in c.family.sort_keys(c.pick(packed))]
            )

        labels = replace(self._permutations(STATE_DIMS, sort_keys), pinned=self.encoding.pinned)
        return within_clusters(labels, self.model)

    @property
    def _has_pilot(self) -> bool:
        return self.rows.y.shape[1] > 2 * PILOT and self._entries > 4 * hardware.CPU.part_entries

    def sample(self, size: int) -> "BoundHMM":
        """The model bound to about ``size`` steps, in runs spread evenly through the data."""
        return self.on_steps(self.reader.by_step(self.sequences.sample(size)))

    def starts(self, rng: np.random.Generator, count: int | None) -> Iterable[Values]:
        if count is None and self._has_pilot:
            return piloted(self.sample(PILOT), rng)
        return map(
            Starter(self, rng).start, range(count or (1 if self.model.n_states == 1 else 24))
        )

    def neighbours(self, values: Values, rng: np.random.Generator) -> list[Values]:
        """Share the rows out differently; and, where the priors tell states apart, swap two."""
        if self._has_pilot:
            return []
        if self.model.n_clusters > 1:
            return Starter(self, rng).regrouped(values, 12)
        rearranged = Starter(self, rng).rearranged
        return self._swapped(values, rng) + (
            rearranged(values, 12) if self.model.n_states > 1 else []
        )

    @cached_property
    def observed(self) -> np.ndarray:
        """Which sorted rows have a value in any channel."""
        return ~np.isnan(self.rows.y).all(0)

    @property
    def total_weight(self) -> float:
        weights = self.rows.weights
        return float(self.observed.sum() if weights is None else weights[self.observed].sum())

    @staticmethod
    def counted(total_weight: float) -> int:
        return int(np.ceil(total_weight - 1e-6))

    @cached_property
    def fingerprint(self) -> str:
        rows, parts, with_rows = self.rows, [], self.sequences.with_rows
        for channel in sorted(self.channels, key=lambda channel: channel.name("")):
            for y in map(with_rows, rows.y[channel.span]):
                # Counts and symbols have probabilities, whatever their codes; the rest have
                # densities.
                parts += [
                    channel.family.is_discrete,
                    pd.factorize(y)[0] if channel.family.is_discrete else y,
                ]
        beside = (with_rows(part) for part in (rows.known, rows.weights) if part is not None)
        return digest(*parts, *beside)

    def checks(self, unit: str | None = None) -> Any:
        unit = unit or ("sequence" if len(self.rows.lengths) >= _PANEL else "step")
        return self._choose_unit(unit, UNITS)

    def hiding(self, sorted_rows: np.ndarray) -> "BoundHMM":
        """The same model and data, with the observations of some rows missing."""
        rows = self.rows.hiding(sorted_rows, self.model.n_states)
        return replace(self).knowing(
            parameterisation=self.parameterisation, sequences=self.sequences, rows=rows
        )

    def findings(self) -> list[Finding]:
        return [] if self.model.gaps else gaps.findings(self.encoding.clock, self.model.order)

    def coverage(self) -> Values:
        return reach.coverage(self.model, self.encoding, self.rows)

    def reached(self, coverage: Values) -> Values:
        return reach.reached(self.parameterisation, coverage)

    def occupancy(self, values: Values) -> np.ndarray:
        return queries.occupancy(self, values)

    def entropy(self, values: Values) -> float:
        return queries.entropy(self, values)
