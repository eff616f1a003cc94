"""What users of latent classes report, as functions of draws of the parameters."""

import itertools
from collections.abc import Hashable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from jaxtyping import Float

from ppl_models.core.circular import wrap
from ppl_models.core.errors import DataError
from ppl_models.core.parameters import Parameter, Values
from ppl_models.execution.mapping import one_draw, over_draws
from ppl_models.mixture.general import queries
from ppl_models.mixture.general.arranged import ArrangedUnits
from ppl_models.mixture.general.queries import RowModel, padded_rows
from ppl_models.mixture.general.rows import UnitRows
from ppl_models.observations.channel import Channel, ChannelRows, Parameters
from ppl_models.regression.predictor import DesignRows
from ppl_models.regression.probabilities import LabelProbabilities

# A numeric column with more than _FEW_VALUES distinct values is cut at its quartiles.
_FEW_VALUES, _QUARTILES = 10, (0.25, 0.5, 0.75)
_MOST_SYMBOLS = 100
# Residuals are tallied for this many rows at a time.
_CHUNK_ROWS = 4096


def _memberships(
    values: Values,
    mixing: LabelProbabilities,
    parameters: Mapping[str, Parameter],
    rows: DesignRows | None,
) -> Float[Array, "#row component"]:
    return jnp.exp(mixing.log_probabilities(values, parameters, rows))


def memberships(
    bound: ArrangedUnits, rows: DesignRows | None, draws: Values
) -> Float[np.ndarray, "draw #row component"]:
    """The components' probabilities at each row of covariates, or once for all."""
    mixing = bound.model.mixing
    if rows is None:
        return draws[mixing.name][:, None]
    return over_draws(_memberships, draws, bound.parameters, rows, static=(mixing,))


def _shares(values: Values, model: RowModel, parameters: Parameters, rows: UnitRows) -> Array:
    return rows.weights @ _memberships(values, model.mixing, parameters, rows.membership)


def shares(bound: ArrangedUnits, draws: Values) -> Float[np.ndarray, "draw component"]:
    """The mean of `memberships` over the units."""
    weights = bound.rows.unit_weights
    units = UnitRows((), weights / weights.sum(), membership=bound.rows.membership)
    return over_draws(_shares, draws, bound.parameters, units, static=(RowModel.of(bound),))


def _means(
    values: Values, model: RowModel, parameters: Parameters, rows: UnitRows
) -> list[Float[Array, "component entry"]]:
    found = []
    for channel, table in zip(model.channels, rows.tables, strict=True):
        # With one trial, a count's mean is the share of the trials.
        table = table._replace(given=jax.tree.map(jnp.ones_like, table.given))
        means = channel.family.mean(channel.arguments(values, parameters, table))
        found.append(means[0] if len(means) == 1 else jnp.tensordot(rows.weights, means, 1))
    return found


def profiles(
    bound: ArrangedUnits, rows: UnitRows, estimate: Values, draws: Values
) -> Float[np.ndarray, "draw component entry"]:
    """Each component's mean of every column, or probability of every symbol, over weighted rows.

    A mean direction lies within half a turn of that of the ``estimate``.
    """
    rows = padded_rows(UnitRows(rows.tables, rows.weights / rows.weights.sum()))

    def means_at(draws: Values) -> list[np.ndarray]:
        return over_draws(_means, draws, bound.parameters, rows, static=(RowModel.of(bound),))

    means = means_at(draws)
    for i, channel in enumerate(bound.model.channels):
        if channel.family.is_circular:
            middle = wrap(
                _direction(means_at(one_draw(estimate))[i]), bound.encoding.profiles[i].middle
            )
            means[i] = wrap(_direction(means[i]), middle)
    return np.concatenate(means, -1)


def _direction(vectors: Float[np.ndarray, "*lead 2"]) -> Float[np.ndarray, "*lead 1"]:
    return np.arctan2(vectors[..., 1:], vectors[..., :1])


def profile_entries(bound: ArrangedUnits) -> list[tuple[Hashable, Hashable]]:
    """The column and the symbol, or else "mean" or "share", of each entry of `profiles`."""
    entries: list[tuple[Hashable, Hashable]] = []
    for channel, profile in zip(bound.model.channels, bound.encoding.profiles, strict=True):
        family = channel.family
        levels = profile.symbols if family.is_symbolic else ["share" if family.given else "mean"]
        entries += itertools.product(channel.columns, levels)
    return entries


def _cuts(channel: Channel, y: Float[np.ndarray, " row"], n_symbols: int) -> np.ndarray:
    """The upper ends of all but the last of a column's categories."""
    if channel.family.is_symbolic:
        if n_symbols > _MOST_SYMBOLS:
            raise DataError(
                f"Column {channel.columns[0]!r} has {n_symbols:,} symbols, and the limit for a "
                f"table of pairs is {_MOST_SYMBOLS}. Merge some."
            )
        return np.arange(n_symbols - 1.0)
    seen = y[~np.isnan(y)]
    values = np.unique(seen)
    if len(values) > _FEW_VALUES:
        cuts = np.unique(np.quantile(seen, _QUARTILES, method="inverted_cdf"))
        return cuts[cuts < values[-1]]
    return values[:-1] if channel.family.is_discrete else (values[:-1] + values[1:]) / 2


def _below(
    values: Values,
    model: RowModel,
    parameters: Parameters,
    tables: tuple[ChannelRows, ...],
    cuts: list[Float[Array, " cut"]],
) -> list[Float[Array, "cut #row component"]]:
    """For each observed column, the probability of a value up to each of its cuts."""
    found = []
    for channel, table in zip(model.channels, tables, strict=True):
        arguments, size = channel.arguments(values, parameters, table), len(channel.columns)
        for column in range(size):
            below = jax.vmap(
                lambda cut: channel.family.probability_below(arguments, jnp.full((1, 1, size), cut))
            )
            found.append(below(cuts[channel.offset + column])[..., column])
    return found


def bivariate_residuals(bound: ArrangedUnits, values: Values) -> pd.DataFrame:
    """Pearson's statistic for the two-way table of each pair of columns in different channels.

    The table has the rows that show both columns. Each is expected in a cell by its components'
    probabilities given its unit, under which the two columns are independent.
    """
    model, rows, y = bound.model, bound.rows, bound.rows.y
    owners = [i for i, channel in enumerate(model.channels) for _ in channel.columns]
    cuts = []
    for j, i in enumerate(owners):
        y[j] = wrap(y[j]) if model.channels[i].family.is_circular else y[j]
        n_symbols = len(bound.encoding.profiles[i].symbols)
        cuts.append(_cuts(model.channels[i], y[j, rows.weights > 0], n_symbols))
    edges = np.cumsum([0, *(len(own) + 1 for own in cuts)])
    posterior = queries.probabilities(bound, one_draw(values)) * rows.weights[:, None]

    observed, expected = np.zeros((2, edges[-1], edges[-1]))
    for start in range(0, rows.n_rows, _CHUNK_ROWS):
        chunk = np.arange(start, min(start + _CHUNK_ROWS, rows.n_rows))
        arguments = bound.parameters, padded_rows(rows.take(chunk)).tables, cuts
        below = over_draws(_below, one_draw(values), *arguments, static=(RowModel.of(bound),))
        cells, chances = [], []
        for column, own, (each,) in zip(y[:, chunk], cuts, below, strict=True):
            seen = ~np.isnan(column)
            cells.append(seen * (np.searchsorted(own, column) == np.arange(len(own) + 1)[:, None]))
            each = np.diff(each[:, : len(chunk)], axis=0, prepend=0, append=1)
            chances.append(np.where(seen[:, None], each, 0))
        indicators, chance = np.concatenate(cells), np.concatenate(chances).reshape(edges[-1], -1)
        observed += indicators * rows.weights[chunk] @ indicators.T
        expected += chance * posterior[chunk].ravel() @ chance.T

    names, found = model.observed_columns, []
    for a, b in itertools.combinations(range(len(names)), 2):
        if owners[a] != owners[b]:
            block = slice(*edges[a : a + 2]), slice(*edges[b : b + 2])
            found.append((names[a], names[b], *_pearson(observed[block], expected[block])))
    table = pd.DataFrame(found, columns=["first", "second", "chi_squared", "df"])
    table["residual"] = table["chi_squared"] / table["df"].where(table["df"] > 0)
    table = table.sort_values("residual", ascending=False, kind="stable")
    return table.set_index(["first", "second"])


def _pearson(observed: np.ndarray, expected: np.ndarray) -> tuple[float, int]:
    """The statistic and its nominal degrees of freedom, without the answers that nobody gave."""
    used = np.ix_(observed.any(1), observed.any(0))
    observed, expected = observed[used], expected[used]
    statistic = ((observed - expected) ** 2 / np.maximum(expected, 1e-300)).sum()
    return float(statistic), int(np.prod(np.maximum(np.array(observed.shape) - 1, 0)))
