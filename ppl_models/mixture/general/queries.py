"""What a mixture says about each row and unit, averaged over draws and in the user's order."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from jaxtyping import Float, Int
from scipy.special import logsumexp

from ppl_models.core.arrays import IMPOSSIBLE, padded, random_key
from ppl_models.core.errors import DataError, plain
from ppl_models.core.parameters import Values
from ppl_models.execution.mapping import chunks_over_draws, mean_over_draws, one_draw, over_draws
from ppl_models.mixture.general import factors, kernel
from ppl_models.mixture.general.arranged import ArrangedUnits
from ppl_models.mixture.general.prepared import PreparedUnits
from ppl_models.mixture.general.rows import UnitRows
from ppl_models.observations.channel import Channel, ChannelRows, Parameters
from ppl_models.regression.probabilities import LabelProbabilities


def _log_joint(values: Values, data: PreparedUnits) -> Float[Array, "unit component"]:
    return kernel.log_joint(factors.factors_of(values, data), data.blocks)


def _log_evidence(values: Values, data: PreparedUnits) -> Float[Array, " unit"]:
    return factors.or_impossible(jax.nn.logsumexp(_log_joint(values, data), 1))


def _posterior(values: Values, data: PreparedUnits) -> Float[Array, "unit component"]:
    """NaN for a unit that no component can give."""
    joint = _log_joint(values, data)
    return jnp.where(joint.max(1, keepdims=True) > IMPOSSIBLE / 2, jax.nn.softmax(joint), jnp.nan)


def _row_terms(values: Values, data: PreparedUnits) -> tuple[Array, Array]:
    """Each row's log densities, and each unit's log probabilities before any is seen."""
    own, blocks = factors.factors_of(values, data), data.blocks
    choice = jnp.zeros(blocks.weights.size, int) if blocks.choice is None else blocks.choice.ravel()
    return kernel.log_densities(own, blocks), own.choices[choice]


def log_joint(bound: ArrangedUnits, values: Values) -> Float[np.ndarray, "unit component"]:
    """Return log p(component, the unit's rows) at one set of parameters."""
    return over_draws(_log_joint, one_draw(values), bound.prepared)[0][bound.places.units]


def unit_probabilities(bound: ArrangedUnits, draws: Values) -> Float[np.ndarray, "unit component"]:
    """Each unit's components given its rows. An impossible unit that counts is refused."""
    found = mean_over_draws(_posterior, draws, bound.prepared)[bound.places.units]
    impossible = np.isnan(found[:, 0])
    if (refused := impossible & (bound.rows.unit_weights > 0)).any():
        name = plain(bound.unit_index[refused.argmax()])
        raise DataError(
            f"{'Row' if bound.model.group is None else 'Group'} {name!r} is impossible under "
            "every component. Correct it, or fit with the weak priors, which rule nothing out."
        )
    found[impossible] = 1 / found.shape[1]
    return found


def probabilities(bound: ArrangedUnits, draws: Values) -> Float[np.ndarray, "row component"]:
    """Return `unit_probabilities` for each row."""
    return unit_probabilities(bound, draws)[bound.rows.unit]


def unit_log_densities(
    bound: ArrangedUnits, draws: Values
) -> Iterator[Float[np.ndarray, "draw unit"]]:
    """The units' log densities, with any known labels, by chunks of draws."""
    places = bound.places.units
    return chunks_over_draws(_log_evidence, draws, bound.prepared, then=lambda own: own[:, places])


def log_densities(bound: ArrangedUnits, draws: Values) -> Iterator[Float[np.ndarray, "draw row"]]:
    """Each row's log density given the earlier rows of its group, by chunks of draws."""
    group, weights = bound.rows.group, bound.rows.weights[:, None]
    if group is None:
        return unit_log_densities(bound, draws)

    def in_turn(densities: np.ndarray, choices: np.ndarray) -> np.ndarray:
        densities = densities[: len(group)]
        earlier = pd.DataFrame(densities * weights).groupby(group).cumsum().groupby(group).shift()
        before = choices[group] + earlier.fillna(0).to_numpy()
        # A known label is scored with its group's first row.
        given = np.where(earlier[0].isna(), 0, logsumexp(before, 1))
        after = logsumexp(before + densities, 1)
        return np.where(after < IMPOSSIBLE / 2, -np.inf, after - given)

    return chunks_over_draws(
        _row_terms, draws, bound.prepared, then=lambda own: np.array(list(map(in_turn, *own)))
    )


class RowModel(NamedTuple):
    """What a compiled function needs of the model in order to work on `UnitRows`."""

    mixing: LabelProbabilities
    channels: tuple[Channel, ...]

    @classmethod
    def of(cls, bound: ArrangedUnits) -> "RowModel":
        return cls(bound.model.mixing, bound.model.channels)


def padded_rows(rows: UnitRows) -> UnitRows:
    """Pad the rows, with zero weight, to one of a few sizes so that few shapes compile."""

    def pad(part: np.ndarray) -> np.ndarray:
        return padded(part, rows.n_rows)

    tables = tuple(
        table.take(pad(np.arange(rows.n_rows)))._replace(partial=np.ones(()))
        for table in rows.tables
    )
    return UnitRows(tables, *jax.tree.map(pad, rows[1:]))


def _draw(
    draw: tuple[Values, Array], model: RowModel, parameters: Parameters, rows: UnitRows
) -> tuple[Int[Array, " row"], Float[Array, "row column"]]:
    (values, seed), size = draw, len(rows.weights)
    first, *keys = jax.random.split(random_key(seed), 1 + len(model.channels))
    logits = model.mixing.log_probabilities(values, parameters, rows.membership)
    component = jax.random.categorical(first, logits, shape=(size,))
    component = component if rows.group is None else component[rows.group]
    drawn = []
    for channel, table, key in zip(model.channels, rows.tables, keys, strict=True):
        table = table._replace(given=jax.tree.map(jnp.nan_to_num, table.given))
        arguments = channel.arguments_under(component, values, parameters, table)
        drawn.append(channel.family.sample(arguments, key))
    return component, jnp.concatenate(drawn, 1)


def simulate(
    bound: ArrangedUnits, draws: Values, seeds: np.ndarray
) -> tuple[Int[np.ndarray, "draw row"], Float[np.ndarray, "draw row column"]]:
    """For each draw, new components and observations at the data's covariates and groups."""
    arguments, size = (bound.parameters, padded_rows(bound.rows)), bound.rows.n_rows
    components, y = over_draws(_draw, (draws, seeds), *arguments, static=(RowModel.of(bound),))
    return components[:, :size], y[:, :size]


def _component_means(
    values: Values, channel: Channel, parameters: Parameters, table: ChannelRows
) -> Float[Array, "#row component entry"]:
    return channel.family.mean(channel.arguments(values, parameters, table))


def component_means(
    bound: ArrangedUnits, channel: Channel, table: ChannelRows, draws: Values
) -> Float[np.ndarray, "draw #row component entry"]:
    """Each component's mean of a channel, at each row's covariates."""
    return over_draws(_component_means, draws, bound.parameters, table, static=(channel,))


def _given_other_cells(
    channel: Channel, values: Values, parameters: Parameters, table: ChannelRows
) -> Float[Array, "#row component entry"]:
    """Each component's mean of a channel, given what a row shows of its other columns."""
    family, arguments = channel.family, channel.arguments(values, parameters, table)
    matrices = [name for name, kind in family.arguments.items() if kind.n_axes == 2]
    if not matrices or arguments["loc"].ndim != 3:
        return family.mean(arguments)
    # Normal and Student-t columns have linear regressions on each other.
    loc, matrix, seen = arguments["loc"], arguments[matrices[0]], ~jnp.isnan(table.y)[:, None]
    observed = jnp.where(seen[..., None] & seen[..., None, :], matrix, jnp.eye(loc.shape[-1]))
    residuals = jnp.where(seen, table.y[:, None] - loc, 0)
    return loc + (matrix @ jnp.linalg.solve(observed, residuals[..., None]))[..., 0]


def _expected_cells(
    values: Values,
    positions: tuple[int, ...],
    data: PreparedUnits,
    tables: list[ChannelRows],
    places: Int[Array, " row"],
) -> list[Float[Array, "row entry"]]:
    posterior = _posterior(values, data)[places][..., None]
    means = (
        _given_other_cells(data.channels[i], values, data.parameters, table)
        for i, table in zip(positions, tables, strict=True)
    )
    return [jnp.where(posterior == 0, 0, posterior * mean).sum(1) for mean in means]


def imputed(bound: ArrangedUnits, draws: Values) -> list[Float[np.ndarray, "row column"]]:
    """By channel, the observations with each missing cell at its mean or its likeliest symbol."""
    rows, channels = bound.rows, bound.model.channels
    filled = [table.y.copy() for table in rows.tables]
    positions = tuple(i for i, y in enumerate(filled) if np.isnan(y).any())
    if not positions:
        return filled
    incomplete = np.flatnonzero(np.isnan(rows.y).any(0))
    chosen = padded(incomplete, 0)
    tables = [rows.tables[i].take(chosen) for i in positions]
    places = bound.places.units[rows.unit[chosen]]
    means = mean_over_draws(
        _expected_cells, draws, bound.prepared, tables, places, static=(positions,)
    )
    for i, mean in zip(positions, means, strict=True):
        family, mean, y = channels[i].family, mean[: len(incomplete)], filled[i][incomplete]
        if family.is_symbolic:
            mean = mean.argmax(1, keepdims=True)
        elif family.is_circular:
            mean = np.arctan2(mean[:, 1:], mean[:, :1])
        filled[i][incomplete] = np.where(np.isnan(y), mean, y)
    return filled
