"""Learn from the training data how to read data, and read any data that way into `UnitRows`."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from ppl_models.core.codec import storable
from ppl_models.core.errors import DataError, listed, plain
from ppl_models.execution.parts import Parts
from ppl_models.mixture.data import components_of, row_weights
from ppl_models.mixture.general.rows import UnitRows, first_rows
from ppl_models.mixture.general.specification import MEMBERSHIP, GeneralSpecification
from ppl_models.observations.arguments import Profile
from ppl_models.observations.channel import Channel, ChannelRows
from ppl_models.observations.family import Observed
from ppl_models.observations.normal import Normal
from ppl_models.observations.reading import (
    assumed_without_data,
    least_sd,
    observations,
    partly_missing,
    refuse_suspects,
    subjects_in,
    symbols_of,
)
from ppl_models.regression.formulas import Design
from ppl_models.regression.predictor import DesignRows
from ppl_models.tables import columns, containers, labels
from ppl_models.tables.keys import factorised, with_unified_keys

# Weak priors are scaled to no more repeats of weighted rows than this.
_MOST_REPEATS = 1_000_000


@storable("mixture_frame")
@dataclass(frozen=True, eq=False)
class MixtureFrame:
    """The columns that a model reads, in the user's row order. ``labels`` are known, or -1."""

    frame: pd.DataFrame
    weights: Float[np.ndarray, " row"] | None = None
    labels: Int[np.ndarray, " row"] | None = None

    def __len__(self) -> int:
        return len(self.frame)

    @property
    def index(self) -> pd.Index:
        return self.frame.index

    def take(self, rows: Int[np.ndarray, " taken"], *, weighted: bool = True) -> "MixtureFrame":
        return MixtureFrame(
            self.frame.iloc[rows],
            self.weights[rows] if weighted and self.weights is not None else None,
            None if self.labels is None else self.labels[rows],
        )


@storable("general_mixture_encoding")
@dataclass(frozen=True, eq=False)
class GeneralEncoding:
    """What the training data says about how to read data.

    ``designs`` are keyed like the model's formulas. ``container`` is what held the data, ``pinned``
    components occur among the known labels, and ``given`` names the parameters that were fixed or
    known. A fit on Dask does not keep its rows, so it stores ``n_unidentified``, and the columns'
    types in the empty frame ``no_rows``.
    """

    profiles: tuple[Profile, ...]
    designs: dict[str, Design]
    components: tuple[Hashable, ...]
    container: str = "frame"
    subjects: tuple[Hashable, ...] = ()
    pinned: tuple[int, ...] = ()
    given: tuple[str, ...] = ()
    n_unidentified: int = 0
    no_rows: pd.DataFrame | None = None


def is_least_squares(channel: Channel) -> bool:
    """Whether it is a normal whose residuals the kernel computes, with no table of its rows."""
    return (
        isinstance(channel.family, Normal) and channel.has_closed_form and not channel.with_effects
    )


def with_names(data: Any, names: Sequence[Hashable]) -> pd.DataFrame:
    """``data`` as a frame. Columns that have no names take these, by position."""
    data = containers.to_pandas(data)
    if isinstance(data, dict) and not any(map(np.ndim, data.values())):
        return pd.DataFrame([data])
    frame, container = containers.read(data)
    if container == "frame" or all(name in frame.columns for name in names):
        return frame
    return columns.select(columns.by_name_or_position(data, tuple(names)), names)


def read_frame(model: GeneralSpecification, data: Any, *, training: bool) -> pd.DataFrame:
    """The columns that the model reads, checked."""
    frame = with_names(data, model.columns)
    if model.observed_columns == ["y"] and not columns.has(frame, "y"):
        raise DataError(
            f"The data has no column 'y', only {listed(frame.columns)}. Map each observed column "
            "to its family, as in dict.fromkeys(columns, 'categorical')."
        )
    frame = columns.select(frame, model.columns)
    refuse_suspects(model, frame, model.key_columns, training=training)
    return with_unified_keys(frame, model.key_columns)


def read_source(
    model: GeneralSpecification,
    data: Any,
    components: tuple[Hashable, ...] | None,
    weights: Any = None,
    known: Any = None,
) -> tuple[MixtureFrame, tuple[Hashable, ...]]:
    """The data and the components' names, which are learnt from it unless they are given."""
    whole = with_names(data, model.columns)
    frame = read_frame(model, whole, training=components is None)
    if weights is not None:
        weights = row_weights(columns.per_row(whole, weights, "weights"))
    if known is not None:
        column = columns.per_row(whole, known, "labels")
        components = components or components_of(column, model.n_components)
        known = labels.codes_of(column, components)
    return MixtureFrame(frame, weights, known), components or tuple(range(model.n_components))


def without_data(model: GeneralSpecification, tables: Mapping[str, Any]) -> GeneralEncoding:
    """Return the encoding of a model whose parameters are given in ``tables``."""
    return GeneralEncoding(*assumed_without_data(model, tables), tuple(range(model.n_components)))


def pinned_in(source: MixtureFrame) -> tuple[int, ...]:
    """Return the components that occur among the known labels, and so cannot be permuted."""
    known = source.labels
    return () if known is None else tuple(np.unique(known[known >= 0]).tolist())


def groups_of(model: GeneralSpecification, frame: pd.DataFrame) -> tuple[np.ndarray, pd.Index]:
    """Each row's position among the sorted groups, and those groups."""
    return factorised(frame, model.group, "Every row needs a group: fill it in.")


def learn(
    model: GeneralSpecification, data: Any, tables: Mapping[str, Any], weights: Any, known: Any
) -> tuple[GeneralEncoding, MixtureFrame, UnitRows]:
    """Read training data. Fixed or known parameter values in ``tables`` may declare symbols."""
    container = containers.read(data)[1]
    if container in ("matrix", "vector"):
        weights, known = (x.array if isinstance(x, pd.Series) else x for x in (weights, known))
    source, components = read_source(model, data, None, weights, known)
    frame, profiles, observed = source.frame, [], []
    counted = typical_rows(source.weights)
    for channel in model.channels:
        symbols = symbols_of(channel, frame, tables)
        y, given = observations(model, frame, channel, symbols)
        observed.append((y, given))
        typical = y[counted], {name: value[counted] for name, value in given.items()}
        profiles.append(channel.family.profile(Parts([typical]), symbols))
    # Channels often have one formula in common.
    texts = dict.fromkeys(formula.plain for formula in model.formulas.values())
    learnt = {text: Design.learn_and_evaluate(text, frame, counted) for text in texts}
    designs = {prefix: learnt[formula.plain][0] for prefix, formula in model.formulas.items()}
    terms = {prefix: learnt[formula.plain][1] for prefix, formula in model.formulas.items()}
    encoding = GeneralEncoding(
        tuple(profiles),
        designs,
        components,
        container,
        () if model.subject is None else subjects_in(frame[model.subject]),
        pinned_in(source),
        tuple(tables),
    )
    return encoding, source, read_rows(model, encoding, source, observed, terms)


def typical_rows(weights: Float[np.ndarray, " row"] | None) -> Int[np.ndarray, " kept"] | slice:
    """The rows to which weak priors are scaled: each as many times as its weight, rounded up."""
    if weights is None or not weights.any():
        return slice(None)
    repeats = np.ceil(weights * min(1, _MOST_REPEATS / weights.sum()))
    return np.repeat(np.arange(len(weights)), repeats.astype(int))


def matrices(
    encoding: GeneralEncoding, prefixes: Iterable[str], frame: pd.DataFrame
) -> dict[str, Float[np.ndarray, "row term"]]:
    """The design matrix of each of these formulas. Those with one text are evaluated once."""
    texts = {prefix: encoding.designs[prefix].formula for prefix in prefixes}
    designs = {text: encoding.designs[prefix] for prefix, text in texts.items()}
    by_text = {text: design.matrix(frame) for text, design in designs.items()}
    return {prefix: by_text[text] for prefix, text in texts.items()}


def tables_of(
    model: GeneralSpecification,
    encoding: GeneralEncoding,
    observed: Sequence[Observed],
    terms: Mapping[str, Float[np.ndarray, "row term"]],
    subject: Int[np.ndarray, " row"],
) -> tuple[ChannelRows, ...]:
    """Gather each channel's observations, design matrices and subjects."""
    tables, nobody = [], np.zeros_like(subject)
    for channel, profile, (y, given) in zip(
        model.channels, encoding.profiles, observed, strict=True
    ):
        # The floor of a normal's scale already limits its density.
        is_limited = not is_least_squares(channel)
        tables.append(
            ChannelRows(
                y,
                given,
                {argument: terms[channel.name(argument)] for argument in channel.regressed},
                subject if channel.with_effects else nobody,
                {},
                partly_missing(y) if channel.family.is_vector else None,
                least_sd(model, channel, profile, encoding.given) if is_limited else None,
            )
        )
    return tuple(tables)


def read_rows(
    model: GeneralSpecification,
    encoding: GeneralEncoding,
    source: MixtureFrame,
    observed: Sequence[Observed] | None = None,
    terms: Mapping[str, Float[np.ndarray, "row term"]] | None = None,
) -> UnitRows:
    """Read the rows as arrays.

    ``observed`` and ``terms`` are the observations and design matrices, if they are already read.
    """
    frame, pairs = source.frame, zip(model.channels, encoding.profiles, strict=True)
    observed = observed or [observations(model, frame, c, own.symbols) for c, own in pairs]
    subject = np.zeros(len(frame), np.int32)
    if model.subject is not None:
        column = frame[model.subject]
        columns.refuse_rows(column, column.isna().to_numpy(), "is missing", "Fill it in.")
        subject = labels.codes_of(column, encoding.subjects)
    terms = terms or matrices(encoding, model.formulas, frame)
    tables = tables_of(model, encoding, observed, terms, subject)

    is_empty = np.all([np.isnan(column) for table in tables for column in table.y.T], 0)
    if source.labels is not None:
        is_empty &= source.labels < 0
    weights = ~is_empty * (1.0 if source.weights is None else source.weights)

    membership = None
    if model.membership is not None:
        has_effects = model.formulas[MEMBERSHIP].subject is not None
        membership = DesignRows(terms[MEMBERSHIP], subject if has_effects else None)
    known = source.labels
    if known is not None:
        known = np.where(known < 0, model.n_components, known).astype(np.int32)
    rows = UnitRows(tables, weights, None, known, membership)
    return rows if model.group is None else _grouped(model, encoding, frame, rows)


def _grouped(
    model: GeneralSpecification, encoding: GeneralEncoding, frame: pd.DataFrame, rows: UnitRows
) -> UnitRows:
    """The same rows, with one known label and one row of membership covariates for each group."""
    group, names = groups_of(model, frame)
    firsts = first_rows(group)

    def refuse(column: pd.Series, differs: Bool[np.ndarray, " row"], remedy: str) -> None:
        name = plain(names[group[differs.argmax()]])
        columns.refuse_rows(column, differs, f"changes within group {name!r}", remedy)

    remedies = dict.fromkeys({model.subject} - {None}, "A group belongs to one subject.")
    for name in model.formulas[MEMBERSHIP].columns if model.membership else ():
        remedies.setdefault(name, "A covariate of membership needs one value for a whole group.")
    for column, remedy in remedies.items():
        codes = pd.factorize(frame[column])[0]
        refuse(frame[column], codes != codes[firsts][group], remedy)

    known, unknown = None, model.n_components
    if rows.known is not None:
        own, known = np.where(rows.weights > 0, rows.known, unknown), np.full(len(names), unknown)
        np.minimum.at(known, group, own)
        shown = pd.Series([*encoding.components, None], dtype=object, name="labels").iloc[own]
        remedy = "The rows of a group have one component, so give them one label."
        refuse(shown.set_axis(frame.index), (own < unknown) & (own != known[group]), remedy)
    membership = rows.membership and rows.membership.take(firsts)
    return rows._replace(group=group, known=known, membership=membership)
