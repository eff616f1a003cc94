"""The mixture as two NumPyro programs with one density.

    component[unit]  ~ Categorical(weights), or Categorical(softmax(x[unit] @ membership_coef))
    y[row, channel]  ~ family[channel](arguments(x[row])[component[unit of the row]])

A unit is a row, or with ``group=`` the rows of one group.
"""

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from jaxtyping import Float
from numpyro import handlers

from ppl_models.core.arrays import IMPOSSIBLE
from ppl_models.core.names import unused
from ppl_models.core.parameters import Values, sample_sites
from ppl_models.mixture.general import factors, kernel
from ppl_models.mixture.general.prepared import PreparedUnits
from ppl_models.mixture.general.rows import UnitRows

_ENUMERATED = {"enumerate": "parallel"}


def program(data: PreparedUnits) -> None:
    """The model with its components summed out by the kernel."""
    values = sample_sites(data.parameters)
    with handlers.scale(scale=data.weight):
        numpyro.factor("observations", _log_likelihood(values, data))


def enumerated_program(data: PreparedUnits) -> None:
    """The model as a textbook writes it. NumPyro sums the components out by enumeration."""
    rows, parameters = data.plain, data.parameters
    assert rows is not None
    values = sample_sites(parameters)
    logits = data.mixing.log_probabilities(values, parameters, rows.membership)
    if rows.group is not None:
        return _in_groups(logits, values, data, rows)

    with numpyro.plate("row", rows.n_rows):
        component = numpyro.sample("component", dist.Categorical(logits=logits), infer=_ENUMERATED)
        for channel, table in zip(data.channels, rows.tables, strict=True):
            channel.observe(component, values, parameters, table)
        _observe_known(component, logits.shape[1], rows)

    if data.is_weighted:
        # Scaling an enumerated site would temper each component's term, and not repeat their sum.
        joint = logits + _log_densities(values, data, rows)
        if rows.known is not None:
            joint += factors.ruled_out(rows.known, logits.shape[1])
        repeats = jax.nn.logsumexp(joint, 1) @ (rows.weights - 1)
        numpyro.factor(unused("repeats", [c.name("")[:-1] for c in data.channels]), repeats)
    return None


def _in_groups(logits: Array, values: Values, data: PreparedUnits, rows: UnitRows) -> None:
    """Groups differ in size, so each one's rows enter as one factor and not in a plate."""
    by_row = _log_densities(values, data, rows) * rows.weights[:, None]
    by_group = jax.ops.segment_sum(by_row, rows.unit, data.n_groups)
    with numpyro.plate("group", data.n_groups) as group:
        component = numpyro.sample("component", dist.Categorical(logits=logits), infer=_ENUMERATED)
        numpyro.factor("observations", by_group[group, component])
        _observe_known(component, logits.shape[1], rows)


def _observe_known(component: Array, n_components: int, rows: UnitRows) -> None:
    if rows.known is not None:
        agrees = (rows.known == component) | (rows.known == n_components)
        numpyro.factor("known", jnp.where(agrees, 0.0, IMPOSSIBLE))


def _log_densities(
    values: Values, data: PreparedUnits, rows: UnitRows
) -> Float[Array, "row component"]:
    pairs = zip(data.channels, rows.tables, strict=True)
    first, *others = (c.log_density(values, data.parameters, table) for c, table in pairs)
    return jnp.maximum(sum(others, first), IMPOSSIBLE)


@jax.jit
def _log_likelihood(values: Values, data: PreparedUnits) -> Array:
    return factors.or_impossible(
        kernel.log_likelihood(factors.factors_of(values, data), data.blocks)
    )
