"""Pseudo-residuals: each observation's place in its predictive distribution, on a normal scale."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float
from scipy.special import ndtri

from ppl_models.core.errors import DataError, warn
from ppl_models.core.parameters import Values
from ppl_models.execution.mapping import mean_over_draws
from ppl_models.hmm.data.bound import BoundSequences
from ppl_models.hmm.data.prepared import PreparedSequences
from ppl_models.hmm.kernel import states
from ppl_models.hmm.results import queries


def _bounds(
    values: Values, ordinary: bool, data: PreparedSequences, cuts: Float[Array, " channel"]
) -> Float[Array, "step 2 column lane"]:
    """The predictive probability of less than each observation, and of no more than it.

    Angles are measured anticlockwise from their channel's cut.
    """
    chain = queries.unweighted(values, data)
    weights = jnp.exp((states.given_other_rows if ordinary else states.given_earlier_rows)(chain))
    # At a row that may be an exact entry, the states' weights sum to the chance of what it is.
    weights /= jnp.maximum(weights.sum(1, keepdims=True), jnp.finfo(weights.dtype).tiny)
    sides = []
    for channel, table, codes, cut in zip(
        data.channels, data.tables, data.codes, cuts, strict=True
    ):
        family = channel.family
        own = chain.memory.gathered(weights, data.n_states ** (1 + channel.variant.ar))
        own = own.swapaxes(1, 2).reshape(data.starts.size, -1, 1)
        arguments = channel.arguments_given_past(
            values, data.parameters, table and table.take(jnp.ravel(codes))
        )
        y = data.y[channel.span].reshape(len(channel.columns), -1).T[:, None]
        y = jnp.where(jnp.isnan(y), 1 if family.is_discrete else 0.5, y)
        lower, upper = family.probability_bounds(arguments, y, cut)
        sides.append(jnp.stack([(own * lower).sum(1), (own * upper).sum(1)], 1))
    return jnp.moveaxis(jnp.concatenate(sides, -1).reshape(*data.starts.shape, 2, -1), 1, -1)


def require_emissions(bound: BoundSequences) -> None:
    """Refuse a model that observes only its states."""
    if not bound.channels:
        raise DataError(
            "This model observes the states themselves, and has no emissions. See plot_states() "
            "and posterior_predictive()."
        )


def pseudo_residuals(
    bound: BoundSequences, draws: Values, rng: np.random.Generator, *, ordinary: bool
) -> Float[np.ndarray, "row column"]:
    """Return each observation's residual. A discrete value's is randomised within its mass."""
    require_emissions(bound)
    if ordinary and bound.model.is_scored_ahead:
        warn(
            "This model has stays, or its later rows read its observations, as lags do. So "
            "these residuals are given the earlier rows only. Ask for kind='forecast'."
        )
        ordinary = False
    seed = int(rng.integers(2**63))
    cuts = np.array([profile.cut for profile in bound.encoding.profiles])

    def of(part: BoundSequences, number: int) -> np.ndarray:
        cells = mean_over_draws(_bounds, draws, part.prepared_for(draws), cuts, static=(ordinary,))
        lower, upper = np.moveaxis(part.grid.to_rows(cells), 1, 0)
        uniform = np.random.default_rng([seed, number]).random(lower.shape)
        place = np.clip(lower + uniform * (upper - lower), 1e-16, 1 - 1e-16)
        return part.sequences.unsort(np.where(np.isnan(part.rows.y.T), np.nan, ndtri(place)))

    try:
        return queries.for_each_row(bound, of)
    except NotImplementedError:
        raise DataError(
            "Residuals need each emission's cdf method, and one of these has none."
        ) from None
