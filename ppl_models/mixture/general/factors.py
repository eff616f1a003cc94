"""Parameter values as the factors that the kernel takes."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from ppl_models.core.arrays import IMPOSSIBLE, Numbers, safe_log
from ppl_models.core.parameters import Values
from ppl_models.mixture.general.kernel import LinearNormal, UnitFactors
from ppl_models.mixture.general.prepared import PreparedUnits
from ppl_models.mixture.general.reading import is_least_squares

# A row's weight scales its IMPOSSIBLE, which `or_impossible` detects down to this weight.
_LEAST_WEIGHT = 1e-3

type Table = Float[Array, "entry component"]


def ruled_out(known: Numbers, n_components: int) -> Float[Array, "unit component"]:
    """Zero for a unit's known component, or for all if it has none; and otherwise log 0."""
    known = known[:, None]
    return jnp.where((known == jnp.arange(n_components)) | (known == n_components), 0, IMPOSSIBLE)


def log_choices(values: Values, data: PreparedUnits) -> Float[Array, "choice component"]:
    """Return the components' log probabilities for each distinct kind of unit."""
    table = data.mixing.log_probabilities(values, data.parameters, data.membership)
    return table if data.known is None else table + ruled_out(data.known, table.shape[1])


def channel_table(position: int, values: Values, data: PreparedUnits) -> Table:
    """Return the log density of each distinct row, or of each symbol and a missing one."""
    channel, rows = data.channels[position], data.tables[position]
    if rows is not None:
        return jnp.maximum(channel.log_density(values, data.parameters, rows), IMPOSSIBLE)
    return jnp.pad(safe_log(channel.pick(values)["probs"]).T, ((0, 1), (0, 0)))


def channel_tables(values: Values, data: PreparedUnits) -> dict[int, Table]:
    """By position, the table of each channel that has one."""
    return {
        position: channel_table(position, values, data)
        for position, channel in enumerate(data.channels)
        if not is_least_squares(channel)
    }


def entries(tables: dict[int, Table], like: Table, data: PreparedUnits) -> Table:
    """The channels' tables end to end, a row of zeros, and the sums for the bundles' patterns."""
    single = jnp.concatenate([*tables.values(), jnp.zeros_like(like[:1])])
    if not len(data.patterns):
        return single
    return jnp.concatenate([single, single[data.patterns].sum(1)])


def normals(values: Values, data: PreparedUnits) -> tuple[LinearNormal, ...]:
    """Return the coefficients and scales of the channels that are normal regressions."""
    found = []
    for channel in filter(is_least_squares, data.channels):
        own = channel.pick(values)
        if channel.regressed:
            coefficients = channel.predictors["loc"].standardised(values, data.parameters)
        else:
            coefficients = own["loc"][:, None]
        found.append(LinearNormal(jnp.asarray(coefficients), jnp.asarray(own["scale"])))
    return tuple(found)


def factors_of(values: Values, data: PreparedUnits) -> UnitFactors:
    """Return all that the kernel needs of the parameters."""
    choices = log_choices(values, data)
    table = entries(channel_tables(values, data), choices, data)
    return UnitFactors(choices, table, normals(values, data))


def or_impossible(log_density: Array) -> Array:
    """Minus infinity in place of the large number that stands for it in the kernel."""
    return jnp.where(log_density < IMPOSSIBLE * _LEAST_WEIGHT, -jnp.inf, log_density)
