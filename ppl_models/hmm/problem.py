"""A hidden Markov model bound to data, as the problem that the engines and `Fit` are given."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from jaxtyping import Float

from ppl_models.core.codec import storable
from ppl_models.core.errors import DataError, require_known
from ppl_models.core.parameters import Values
from ppl_models.execution import hardware
from ppl_models.execution.mapping import one_draw
from ppl_models.execution.workers import in_parallel
from ppl_models.hmm import kernel
from ppl_models.hmm.continuous.rates import generator_of
from ppl_models.hmm.data.bound import BoundSequences
from ppl_models.hmm.data.prepared import PreparedSequences, lay_out
from ppl_models.hmm.fitting import one_lane, reach
from ppl_models.hmm.fitting.em import em_step, side_by_side_step
from ppl_models.hmm.fitting.labels import sort_keys, within_clusters
from ppl_models.hmm.fitting.sample import SAMPLE
from ppl_models.hmm.fitting.starters import starter_for
from ppl_models.hmm.fitting.stays import starts_with_stays
from ppl_models.hmm.fitting.stretches import InStretches
from ppl_models.hmm.results import endings, queries
from ppl_models.hmm.results.checks import UNITS, sequence_log_likelihoods
from ppl_models.hmm.transitions import STATE_DIMS
from ppl_models.inference.alignment import Permutations
from ppl_models.inference.em.step import Divided, EMStep
from ppl_models.inference.misfits import Reseeded
from ppl_models.inference.nested_labels import with_components
from ppl_models.inference.search import starts_from_sample
from ppl_models.inference.target import Target
from ppl_models.regression.probabilities import ConstantProbabilities
from ppl_models.results import known
from ppl_models.results.checks import Checks
from ppl_models.results.findings import Finding
from ppl_models.tables.labels import codes_of

# With fewer sequences than this, leaving one out changes the posterior too much for PSIS.
FEWEST_SEQUENCES = 10
# Where it saves more than a second compilation costs, the default search runs on this many rows.
SEARCH_ROWS = 30_000


@storable("bound_hmm")
@dataclass(eq=False)
class BoundHMM(BoundSequences):
    """Adds what the engines need to `BoundSequences`, whose `learn` reads the data."""

    em_step = em_step
    coverage = reach.coverage
    reached = reach.reached
    overlap = queries.overlap
    entropy = queries.entropy
    _start_never_forgets = False

    def _for_engines(self, data: PreparedSequences) -> PreparedSequences:
        """Compile only scaled arithmetic where a proper prior keeps the transitions off zero."""
        moves = self.model.chain.moves
        interior = (
            isinstance(moves, ConstantProbabilities) and not self.parameters[moves.name].is_flat
        )
        return replace(data, scalable=True) if interior and data.scalable is None else data

    def note_start(self, init: object) -> None:
        """Note any zeros among a given start's transitions, which EM keeps under a flat prior."""
        model, moves = self.model, self.model.chain.moves
        if model.dwell or model.n_histories > model.n_states:
            return
        if isinstance(moves, ConstantProbabilities) and self.parameters[moves.name].is_flat:
            # The engine says what is wrong with a start, and reads one that is given by key.
            with suppress(DataError):
                if (start := known.read_start(self, init).get(moves.name)) is not None:
                    self._start_never_forgets = not kernel.MovePattern.of(start != 0).forgets

    def engine_data(self) -> PreparedSequences:
        data, n_states = self._for_engines(self.prepared), self.model.n_states
        # The lanes' matrices cost about a sweep for each state, and guesses one for each lane.
        is_long = self.rows.lengths.max() > 2 * n_states * self.grid.n_steps
        if not (self._start_never_forgets and is_long and data.pattern is None):
            return data
        # Other points may use any move, so the matrices leave none out.
        any_move = kernel.MovePattern.of(np.ones((n_states, n_states), bool))
        return replace(data, pattern=replace(any_move, is_joined=True))

    def side_by_side(self) -> tuple[EMStep, PreparedSequences] | None:
        data = one_lane.laid_out(self.model, self.parameters, self.rows)
        return None if data is None else (side_by_side_step, self._for_engines(data))

    def parts(self) -> list[PreparedSequences]:
        return in_parallel(BoundHMM.engine_data, self.bound_parts)

    @property
    def _is_in_stretches(self) -> bool:
        """With fewer rows the search has many starts, which fill the cores by themselves."""
        return self._searches_a_subsample and not self.is_large and bool(self.stretches)

    def unplaced_em_data(self) -> PreparedSequences | Divided:
        return InStretches.of(self) if self._is_in_stretches else super().unplaced_em_data()

    @property
    def is_divided(self) -> bool:
        return self.is_large or self._is_in_stretches

    @cached_property
    def target(self) -> Target:
        whole = Target.of_parameters(self.program, self.engine_data(), self.parameters)
        divided = self.em_data if self.is_large else None
        return replace(whole, divided=divided) if isinstance(divided, Divided) else whole

    def group_log_likelihoods(self, draws: Values) -> Float[np.ndarray, "draw subject"]:
        subjects, column = self.encoding.subjects, self.training_data[self.model.subject]
        owner = self.sequences.sort(codes_of(column, subjects))[self.sequences.starts]
        by_sequence = sequence_log_likelihoods(self, draws)
        return np.array([np.bincount(owner, each, len(subjects)) for each in by_sequence])

    def batches(self, size: int, rng: np.random.Generator) -> list[PreparedSequences]:
        """Deal the sequences into minibatches of at most ``size``, so that none is cut."""
        lengths = self.rows.lengths
        count = -(-len(lengths) // size)
        # Dealing the sequences out by length makes batches of nearly equal size.
        batch = np.argsort(np.lexsort((rng.random(len(lengths)), lengths))) % count
        parts = [self.rows.take(batch == i) for i in range(count)]
        n_rows = max(part.n_rows for part in parts)
        plan = partial(kernel.plan, has_stays=bool(self.model.dwell), at_least=n_rows)
        batches = (
            lay_out(self.model, self.parameters, part, plan(part.lengths), parts) for part in parts
        )
        return [
            replace(self._for_engines(data), weight=np.asarray(1.0 * count)) for data in batches
        ]

    @cached_property
    def labels(self) -> Permutations:
        priors, keys = self.model.priors, partial(sort_keys, self)
        labels = Permutations.along(STATE_DIMS, self.layout, self.parameters, priors, keys)
        pinned = tuple(sorted({*self.encoding.pinned, *self.model.exact_states}))
        labels = replace(labels, pinned=pinned, sets=self.encoding.censored)
        labels = within_clusters(labels, self.model)
        return with_components(labels, self.model.component_dims, self.layout, priors)

    @property
    def _searches_a_subsample(self) -> bool:
        """Whether the search runs on a sample of the rows."""
        return self.rows.n_rows > 2 * SEARCH_ROWS and self.n_entries > 4 * hardware.CPU.part_entries

    def starts(self, rng: np.random.Generator, count: int | None) -> Iterable[Values]:
        if self.model.dwell and not self._searches_a_subsample:
            return starts_with_stays(self, rng, count)
        if count is None and self._searches_a_subsample:
            return starts_from_sample(self.sample(SEARCH_ROWS), rng)
        return starter_for(self, rng).starts(count)

    def neighbours(self, values: Values, rng: np.random.Generator) -> list[Values]:
        if self._searches_a_subsample or self.model.n_states == 1:
            return []
        return starter_for(self, rng).neighbours(values)

    def starts_with_effects(self, rng: np.random.Generator) -> list[Values]:
        return starter_for(self, rng).starts_with_effects()

    def rescues(self, values: Values, rng: np.random.Generator) -> list[Values]:
        is_sampled = self.rows.n_rows > SAMPLE and self.model.n_states > 1
        rates = self.model.chain.rates
        revived = rates.revived(values, self.parameters) if rates else []
        return revived + (self.reseeded(values, rng).starts if is_sampled else [])

    def reseeded(self, values: Values, rng: np.random.Generator) -> Reseeded:
        return starter_for(self, rng).reseeded(values)

    def findings(self) -> list[Finding]:
        is_timed = self.has_rows and self.model.time is not None
        return super().findings() + (endings.findings(self) if is_timed else [])

    def refuse_impossible(self, start: Values) -> None:
        queries.probabilities(self, one_draw(start), "filtered")

    def complete_known(self, given: Mapping[str, Any]) -> Values:
        fixed, rates = {**self.model.fixed, **self.parameterisation.implied}, self.model.chain.rates
        values = known.complete_known(self, given, fixed)
        if rates and not rates.predictor:
            values[rates.name] = generator_of(values[rates.name])
        return values

    def checks(self, unit: str | None = None) -> Checks[BoundSequences]:
        unit = unit or ("sequence" if len(self.rows.lengths) >= FEWEST_SEQUENCES else "step")
        require_known("unit", unit, UNITS)
        return UNITS[unit](self)
