"""Learn from the training data how to read data, and read any data that way into `SortedRows`."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
import pandas as pd

from ppl_models.core.codec import storable
from ppl_models.core.errors import DataError, plain
from ppl_models.execution.parts import Parts
from ppl_models.hmm.continuous import entries
from ppl_models.hmm.continuous.rates import Rates
from ppl_models.hmm.continuous.spans import Spans
from ppl_models.hmm.continuous.timescale import Timescale
from ppl_models.hmm.data.known import KnownStates
from ppl_models.hmm.data.rows import Covariates, SortedRows
from ppl_models.hmm.data.sequences import Sequences
from ppl_models.hmm.specification import MarkovSpecification
from ppl_models.observations.arguments import Profile
from ppl_models.observations.autoregressive import PAST, has_whole_past, past_of
from ppl_models.observations.channel import Channel, ChannelRows
from ppl_models.observations.reading import (
    assumed_without_data,
    least_sd,
    observations,
    partly_missing,
    subjects_in,
    symbols_of,
)
from ppl_models.regression.formulas import Design
from ppl_models.regression.predictor import DesignRows
from ppl_models.regression.terms import Formula
from ppl_models.tables import columns, labels
from ppl_models.tables.times import Clock, Intervals


@storable("hmm_encoding")
@dataclass(frozen=True, eq=False)
class SequenceEncoding:
    """What the training data says about how to read data.

    ``designs`` are keyed like the model's formulas. ``pinned`` states occur among the known ones,
    and ``censored`` are the sets of states that do. ``clock`` is the usual step of the ``order``
    column, and ``given`` names the parameters that were fixed or known. ``timescale`` and
    ``markers`` are for continuous time.
    """

    profiles: tuple[Profile, ...]
    designs: dict[str, Design]
    subjects: tuple[Hashable, ...] = ()
    pinned: tuple[int, ...] = ()
    clock: Clock | None = None
    given: tuple[str, ...] = ()
    censored: tuple[tuple[int, ...], ...] = ()
    timescale: Timescale | None = None
    markers: tuple[entries.Marker, ...] = ()


def without_data(model: MarkovSpecification, tables: Mapping[str, Any]) -> SequenceEncoding:
    """Return the encoding of a model whose parameters are given in ``tables``."""
    profiles, designs = assumed_without_data(model, tables)
    return SequenceEncoding(
        profiles,
        designs,
        given=tuple(tables),
        timescale=None if model.time is None else Timescale(model.time_unit),
        markers=entries.markers_of(model, profiles, tables),
    )


def no_rows_with_lags(formula: Formula, longest: int) -> DataError:
    """Return the error for a formula whose lags no row has."""
    name, (source, steps) = max(formula.lags.items(), key=lambda lag: lag[1][1])
    cause = (
        f"the longest sequence has {longest:,} rows"
        if longest <= steps
        else f"{source!r} is missing wherever it is needed"
    )
    return DataError(f"No row has a value for {name}: {cause}. Use a shorter lag, or more data.")


class Reader:
    """One frame, in the user's row order, and the views of it that formulas and channels need."""

    def __init__(
        self, model: MarkovSpecification, frame: pd.DataFrame, sequences: Sequences
    ) -> None:
        self.model, self.frame, self.sequences = model, frame, sequences

    def learn(self, tables: Mapping[str, Any], clock: Clock | None) -> SequenceEncoding:
        """Learn the encoding. Fixed or known parameter values in ``tables`` may declare symbols."""
        model, frame, profiles = self.model, self.frame, []
        for channel in model.channels:
            symbols = symbols_of(channel, frame, tables)
            # In sorted order, so that the order of the user's rows changes no last digit.
            y, given = observations(model, frame, channel, symbols)
            observed = self.sequences.sort_observed(y), jax.tree.map(self.sequences.sort, given)
            profiles.append(channel.family.profile(Parts([observed]), symbols))
            order = channel.variant.ar
            if order and not has_whole_past(observed[0], self.sequences.steps, order):
                raise DataError(
                    f"ar={order} needs {order + 1} successive values of {channel.columns[0]!r}"
                    ", and no sequence has them. Use a lower order, or more data."
                )
        designs = {}
        for prefix, formula in model.formulas.items():
            rows = self.rows_for(prefix, formula)
            if formula.lags and not len(rows):
                raise no_rows_with_lags(formula, int(self.sequences.lengths.max()))
            designs[prefix] = Design.learn(formula.plain, rows if len(rows) else self.with_lags)
        subjects = () if model.subject is None else subjects_in(frame[model.subject])
        timescale = None
        if model.time is not None:
            timescale = Timescale.learn(Parts([self.sequences.intervals()]), model.time_unit)
        return SequenceEncoding(
            tuple(profiles),
            designs,
            subjects,
            self.known.pinned if self.known else (),
            clock,
            tuple(tables),
            self.known.sets if self.known else (),
            timescale,
            entries.markers_of(model, profiles, tables),
        )

    def by_step(self, positions: np.ndarray | slice = slice(None)) -> pd.DataFrame:
        """A row for each of these sorted positions; one inside a hole has nothing observed."""
        sequences, model = self.sequences, self.model
        frame = self.frame.iloc[sequences.rows[positions]]
        if sequences.has_row is not None:
            for name in {*model.observed_columns, model.known}.intersection(frame.columns):
                frame[name] = frame[name].where(sequences.has_row[positions]).array
        return frame

    def read(self, encoding: SequenceEncoding) -> SortedRows:
        model, sequences, designs = self.model, self.sequences, encoding.designs
        subject = None
        if model.subject is not None:
            self._constant(model.subject, "A sequence belongs to one subject.")
            subject = labels.codes_of(self.frame[model.subject], encoding.subjects)
        observed = [
            self._channel(c, profile, encoding, subject)
            for c, profile in zip(model.channels, encoding.profiles, strict=True)
        ]

        def covariates(prefix: str, rows: np.ndarray) -> Covariates:
            terms = designs[prefix].matrix(self.frame.iloc[rows])
            if subject is None or model.formulas[prefix].subject is None:
                return Covariates.of(DesignRows(terms))
            return Covariates.of(DesignRows(terms, subject[rows]))

        initial = moves = None
        if (name := model.chain.moves.name) in designs:
            moves = covariates(name, sequences.leaving)
        # A stationary start is that of the first row's transitions.
        if (prefix := "initial" if model.chain.initial else name) in designs:
            self._check_initial()
            initial = covariates(prefix, sequences.rows[sequences.starts])
        known = self.known and self.known._replace(
            codes=sequences.sort_observed(self.known.codes, model.n_states)
        )
        parts = [sequences.sort_observed(y).T for y, _ in observed]
        parts = parts or [np.zeros((0, len(sequences.rows)))]
        y = parts[0] if len(parts) == 1 else np.concatenate(parts)
        if rates := model.chain.rates:
            moves = self._spans(encoding, moves)
            known = self._with_entries(known, encoding, y, rates) if rates.exact else known
        rows = SortedRows(
            sequences.lengths,
            y,
            tuple(table for _, table in observed),
            initial,
            moves,
            known and known.codes,
            self._weights(),
            known and known.censored,
        )
        return entries.with_watching(rows, rates) if rates and rates.exact else rows

    def _spans(
        self, encoding: SequenceEncoding, covariates: Covariates[DesignRows] | None
    ) -> Covariates[Spans]:
        """From each row to the next of its sequence, with the ``covariates`` of the first."""
        sequences, column, timescale = (
            self.sequences,
            self.frame[self.model.time],
            encoding.timescale,
        )
        assert timescale is not None
        after = sequences.rows[sequences.continues]
        lengths = timescale.gaps(Intervals(timescale.read(column), sequences.leaving, after))
        goes_back = np.zeros(len(column), bool)
        goes_back[after] = lengths < 0
        columns.refuse_rows(column, goes_back, "goes back in time", "Correct it.")
        rows, never = covariates and covariates.distinct.take(covariates.codes), lengths < 0
        return entries.distinct_spans(Spans(lengths, rows, never, never), by_watching=False)

    def _with_entries(
        self, known: KnownStates | None, encoding: SequenceEncoding, y: np.ndarray, rates: Rates
    ) -> KnownStates:
        """The known states, with what the observations show of the exact ones."""
        model, index = self.model, self.frame.index
        known = known or KnownStates.nothing(y.shape[1], model.n_states)
        known = entries.with_markers(known, model, encoding.markers, y, rates) if len(y) else known
        entries.refuse_rows_after_death(
            known, ~np.isnan(y).all(0), rates, self.sequences, index, model.state_labels
        )
        return known

    def _check_initial(self) -> None:
        formula = self.model.formulas.get("initial")
        for name in formula.columns if formula else ():
            remedy = "An initial covariate needs the same value in every row of a sequence."
            self._constant(name, remedy)

    def _constant(self, name: Hashable, remedy: str) -> None:
        """Refuse a column that varies within a sequence. A covariate may lack its last row."""
        sequences, column = self.sequences, self.frame[name]
        own_first = sequences.unsort(sequences.rows[sequences.starts][sequences.owner])
        codes = pd.factorize(column)[0]
        columns.refuse_rows(
            column, (codes < 0) & (codes[own_first] < 0), "is missing", "Fill it in."
        )
        differs = codes != codes[own_first]
        if name not in (self.model.subject, self.model.weights):
            lasts = sequences.rows[sequences.starts + sequences.lengths - 1]
            differs[lasts] &= codes[lasts] >= 0
        if differs.any():
            sequence = plain(sequences.ids[sequences.unsort(sequences.owner)[differs.argmax()]])
            columns.refuse_rows(column, differs, f"changes within sequence {sequence!r}", remedy)

    @cached_property
    def with_lags(self) -> pd.DataFrame:
        sequences, lagged = self.sequences, {}
        for formula in self.model.formulas.values():
            for name, (source, steps) in formula.lags.items():
                is_observed = source in self.model.observed_columns
                sort = sequences.sort_observed if is_observed else sequences.sort
                values = np.roll(sort(columns.numbers(self.frame[source])), steps)
                lagged[name] = sequences.unsort(np.where(sequences.steps < steps, np.nan, values))
        return self.frame.assign(**lagged)

    def _has_lags(self, channel: Channel) -> np.ndarray:
        """The rows for which every lag in the channel's formulas exists."""
        names = [
            name
            for argument in channel.regressed
            for name in self.model.formulas[channel.name(argument)].lags
        ]
        return self.with_lags[names].notna().all(axis=1).to_numpy()

    def rows_for(self, prefix: str, formula: Formula) -> pd.DataFrame:
        """The rows on which a formula is evaluated."""
        sequences = self.sequences
        if prefix == self.model.chain.moves.name:
            return self.frame.iloc[sequences.leaving]
        if prefix == "initial":
            self._check_initial()
            return self.frame.iloc[sequences.rows[sequences.starts]]
        return self.with_lags.iloc[sequences.rows].dropna(subset=list(formula.lags))

    def _channel(
        self,
        channel: Channel,
        profile: Profile,
        encoding: SequenceEncoding,
        subject: np.ndarray | None,
    ) -> tuple[np.ndarray, ChannelRows | None]:
        """The observations in the user's order, and a table with one row per sorted row."""
        y, given = observations(self.model, self.frame, channel, profile.symbols)
        if channel.is_fused:
            return y, None
        designs, feedback, sort = {}, {}, self.sequences.sort
        for argument in channel.regressed:
            formula = self.model.formulas[channel.name(argument)]
            design = encoding.designs[channel.name(argument)]
            # A row that lacks a lag is conditioned on, so any value that the design accepts will
            # do.
            means = {
                name: design.center[design.terms.index(name)]
                if name in design.terms
                else self.with_lags[name].mean()
                for name in formula.lags
            }
            designs[argument] = sort(design.matrix(self.with_lags.fillna(means)))
            if (picks := self._feedback(formula, design)).any():
                feedback[argument] = picks
        y = np.where(self._has_lags(channel)[:, None], y, np.nan) if channel.regressed else y
        given = {name: sort(value) for name, value in given.items()}
        if order := channel.variant.ar:
            sequences = self.sequences
            given |= past_of(sequences.sort_observed(y), designs.get("loc"), sequences.steps, order)
            y = np.where(sequences.unsort(np.isnan(given[PAST]).any(1))[:, None], np.nan, y)
        subjects = sort(
            subject if subject is not None and channel.with_effects else np.zeros(len(y), np.int32)
        )
        return y, ChannelRows(
            self.sequences.sort_observed(y),
            given,
            designs,
            subjects,
            feedback,
            partly_missing(y),
            least_sd(self.model, channel, profile, encoding.given),
        )

    def _feedback(self, formula: Formula, design: Design) -> np.ndarray:
        """Mark ``[term, lag, column]`` where a term is the lag of an observed column."""
        observed = self.model.observed_columns
        picks = np.zeros((len(design.terms), self.model.longest_lag, len(observed)))
        for name, (source, steps) in formula.lags.items():
            if source in observed:
                if [term for term in design.terms if name in term] != [name]:
                    raise DataError(
                        f"In {design.formula!r}, the lag of an observed column must be a term by "
                        "itself."
                    )
                picks[design.terms.index(name), steps - 1, observed.index(source)] = 1
        return picks

    @cached_property
    def known(self) -> KnownStates | None:
        """The known states, in the frame's own order; None if it has no such column."""
        model = self.model
        if not columns.has(self.frame, model.known):
            return None
        # In a mixture, a bare number could as well be a cluster's.
        n_clusters = model.n_clusters if isinstance(model.states, tuple) else 1
        return KnownStates.read(self.frame[model.known], model.state_labels, n_clusters)

    def _weights(self) -> np.ndarray | None:
        name = self.model.weights
        if not columns.has(self.frame, name):
            return None
        self._constant(name, "A weight belongs to a whole sequence.")
        weights = columns.numbers(self.frame[name])
        columns.refuse_rows(
            self.frame[name], weights < 0, "is negative", "Weights must be zero or more."
        )
        return self.sequences.sort(weights)
