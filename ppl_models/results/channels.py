"""Label order, parameter counts and findings that HMMs and mixtures compute from their channels."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

from ppl_models.core.parameters import Layout, Values
from ppl_models.inference.ordering import (
    OrderBy,
    SortKeys,
    by_entries,
    by_mean_or_spread,
    parameter_of,
)
from ppl_models.observations.arguments import Profile
from ppl_models.observations.channel import Channel, ChannelRows
from ppl_models.observations.family import Family
from ppl_models.observations.ordering import mean_and_spread, typical_design
from ppl_models.regression.predictor import Predictor
from ppl_models.results.findings import Finding
from ppl_models.results.protocol import Reportable
from ppl_models.results.reach import gram, seen_together
from ppl_models.results.suitability import of_discrete_columns


def sort_keys(
    problem: Reportable,
    label_dims: Sequence[str],
    order_by: OrderBy,
    tables: Mapping[Channel, ChannelRows | None],
    predictors: Iterable[Predictor],
    values: Values,
) -> SortKeys:
    """Return the keys that order labels: what ``order_by`` names, then all arguments for ties."""
    parameters = problem.parameters
    packed = {name: p.pack(values[name]) for name, p in parameters.items()}
    ties = [key for c in tables for key in c.family.sort_keys(c.pick(packed))]
    for channel, table in tables.items():
        if order_by in channel.columns:
            column = channel.columns.index(order_by)
            mean, sd = mean_and_spread(channel, column, values, parameters, typical_design(table))
            return np.array([by_mean_or_spread(mean, sd), *ties])
        if order_by == next(iter(channel.names.values())):
            return np.array([*channel.family.sort_keys(channel.pick(packed)), *ties])
    value = values[parameter_of(order_by)]
    for predictor in predictors:
        if order_by == predictor.coef:
            # The intercept then stands for typical covariates, and not for zeros.
            value = predictor.standardised(values, parameters)
    return np.array([*by_entries(order_by, problem.layout, label_dims, value), *ties])


def coverage(
    channel: Channel,
    profile: Profile,
    y: Float[np.ndarray, "column row"],
    counts: Bool[np.ndarray, " row"],
    table: ChannelRows | None,
) -> Values:
    """Summarise which of a channel's parameters the rows bear on, in sums that add over parts.

    That is how often each symbol occurs, or each pair of columns is seen together; and by
    parameter prefix, the Gram matrix of the terms that predict it.
    """
    seen = ~np.isnan(y) & counts
    if channel.family.is_symbolic:
        shown = np.bincount(y[0, seen[0]].astype(int), minlength=len(profile.symbols))
    else:
        shown = seen_together(seen)
    designs = table.designs.items() if table else ()
    grams = {channel.name(argument): gram(design[seen.any(0)]) for argument, design in designs}
    return {channel.name(""): shown} | grams


def reached(
    layout: Layout,
    channels: Iterable[Channel],
    coverage: Values,
    along: Mapping[str, Bool[np.ndarray, " entry"]],
) -> Values:
    """Return for each parameter a mask with as many true entries as the data can determine.

    ``along`` marks the labels and the terms that the data reaches, by the name of their axis.
    """
    masks = {}
    for name, dims in layout.dims.items():
        masks[name] = np.ones(layout.shape(name), bool)
        for axis, dim in enumerate(dims):
            np.moveaxis(masks[name], axis, 0)[~along.get(dim, np.True_)] = False
    for channel in channels:
        shown = coverage[channel.name("")] > 0
        for argument, name in channel.names.items():
            n_axes = channel.family.arguments[argument].n_axes
            each = shown.diagonal() if shown.ndim == 2 else shown
            masks[name] &= (shown.any(), each, shown)[n_axes]
    return masks


def identifying(
    channels: Iterable[Channel], y: Sequence[Float[np.ndarray, " row"]]
) -> list[ArrayLike]:
    """Return the arrays from which to compute the fingerprint of the observed columns ``y``."""
    parts: list[ArrayLike] = []
    for channel in sorted(channels, key=lambda channel: channel.name("")):
        is_discrete = channel.family.is_discrete
        for column in y[channel.span]:
            # Counts and symbols have probabilities, whatever their codes; the rest have densities.
            parts += [is_discrete, pd.factorize(column)[0] if is_discrete else column]
    return parts


def as_checked(family: Family, profile: Profile, y: np.ndarray, *, is_complete: bool) -> np.ndarray:
    """A column's values as predictive checks show them.

    Symbols appear as their codes, which ArviZ can plot; whole numbers where none is missing.
    Angles are on the turn that the data uses.
    """
    if family.is_circular:
        return family.write(y, profile)
    return y.astype(np.int32) if family.is_discrete and is_complete else y


def findings(channels: Iterable[Channel], profiles: Iterable[Profile]) -> list[Finding]:
    """Notes on the plainly discrete columns that were given a continuous family."""
    suited = {
        column: family
        for channel, profile in zip(channels, profiles, strict=True)
        if profile.rounding
        for column, family in zip(channel.columns, profile.rounding.suited, strict=True)
    }
    return of_discrete_columns(suited)
