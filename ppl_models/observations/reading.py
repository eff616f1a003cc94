"""Read a channel's observations from a frame, and say what its density needs to know of them."""

from collections.abc import Collection, Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from ppl_models.core.errors import DataError
from ppl_models.core.parameters import Values
from ppl_models.core.parameters.specification import prior_of
from ppl_models.execution.parts import Parts
from ppl_models.observations.arguments import Profile
from ppl_models.observations.channel import Channel
from ppl_models.observations.family import Observations
from ppl_models.observations.specification import ChannelSpecification
from ppl_models.regression.formulas import Design
from ppl_models.tables import columns, labels, suspects

_IF_LABELS = "If it holds labels, give it a 'categorical' emission."


def refuse_suspects(
    model: ChannelSpecification, frame: pd.DataFrame, keys: Collection[Hashable], *, training: bool
) -> None:
    """Check that measured columns and numeric covariates, other than ``keys``, are measurements."""
    measured = [name for c in model.channels if not c.family.is_symbolic for name in c.columns]
    covariates = [
        name
        for formula in model.formulas.values()
        for name in formula.columns
        if name not in keys and frame[name].dtype.kind in "iuf"
    ]
    for name in dict.fromkeys([*measured, *covariates]):
        suspects.measurements(frame[name], _IF_LABELS, training=training)


def assumed_without_data(
    model: ChannelSpecification, tables: Mapping[str, Any]
) -> tuple[tuple[Profile, ...], dict[str, Design]]:
    """The channels' profiles and the formulas' designs, for known parameters without any data."""
    if model.subject is not None:
        raise DataError(
            "Random intercepts belong to subjects. Pass their data first: with_params(data, ...)."
        )
    profiles = tuple(
        c.family.profile(
            Parts([(np.zeros((0, len(c.columns))), dict.fromkeys(c.family.given, np.zeros(0)))]),
            symbols_of(c, None, tables),
        )
        for c in model.channels
    )
    formulas = model.formulas.items()
    return profiles, {prefix: Design.without_data(formula.plain) for prefix, formula in formulas}


def symbols_of(
    channel: Channel, frame: pd.DataFrame | None, tables: Mapping[str, Any]
) -> tuple[Hashable, ...]:
    """The labels of a channel's symbols or columns, from the data or from known ``tables``."""
    table = tables.get(list(channel.names.values())[-1])
    return channel.family.symbols(
        channel.columns, None if frame is None else frame[channel.columns[0]], table
    )


def observations(
    model: ChannelSpecification,
    frame: pd.DataFrame,
    channel: Channel,
    symbols: tuple[Hashable, ...],
) -> tuple[np.ndarray, Values]:
    """A channel's values in the frame's own order, and the arguments that the data gives."""
    family, named, given = channel.family, [frame[name] for name in channel.columns], {}
    for name, source in model.given(channel).items():
        if isinstance(source, str):
            given[name] = counts = columns.numbers(frame[source])
            columns.refuse_rows(
                frame[source],
                ~((counts >= 0) & (counts % 1 == 0)),
                "must hold a count, but does not",
                "Correct it.",
            )
        else:
            given[name] = np.full(len(frame), float(source))
    y = family.read(named, given, symbols)
    if family.is_vector and family.given:
        totals = np.where(np.isnan(y[:, 0]), given.get("total_count", np.nan), y.sum(1))
        wrong = totals != given.get("total_count", totals)
        columns.refuse_rows(
            named[0],
            wrong & ~np.isnan(y[:, 0]),
            "and the channel's other columns do not sum to total_count",
            "Correct the row.",
        )
        given["total_count"] = totals
    return y, given


def partly_missing(y: Observations) -> np.ndarray | None:
    """The ``partial`` of `ChannelRows`: not None if some row has only some of its columns."""
    missing = np.isnan(y)
    return np.ones(()) if (missing.any(1) != missing.all(1)).any() else None


def least_sd(
    model: ChannelSpecification, channel: Channel, profile: Profile, known: Collection[str]
) -> np.ndarray | None:
    """The sd whose normal peak caps a rounded column's density, or None if nothing caps it.

    There is a cap only if all the channel's parameters are estimated under their weak priors.
    ``known`` names the parameters whose values were given.
    """
    rounding = profile.rounding
    if rounding is None or channel.family.is_vector or not rounding.least_sd[0]:
        return None
    names = channel.names.values()
    is_weak = all(prior_of(model.priors, name) == "weak" for name in names)
    is_free = {*model.fixed, *known}.isdisjoint(names)
    return np.asarray(rounding.least_sd[0]) if is_weak and is_free else None


def subjects_in(column: pd.Series) -> tuple[Hashable, ...]:
    """The subjects that have rows, in order. Their spellings have already been checked."""
    return tuple(sorted(map(labels.tidy, column.dropna().unique()), key=labels.sort_key))
