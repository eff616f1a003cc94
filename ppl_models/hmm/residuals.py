"""Pseudo-residuals: each observation's place in its predictive distribution, on a normal scale."""

from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float
from scipy.special import ndtri

from ppl_models.core.errors import DataError, warn
from ppl_models.core.parameters import Values
from ppl_models.execution.mapping import mean_over_draws
from ppl_models.hmm import queries
from ppl_models.hmm.checks import feeds_forward
from ppl_models.hmm.data import Prepared
from ppl_models.hmm.emissions.circular import Circular
from ppl_models.hmm.kernel import states

if TYPE_CHECKING:
    from ppl_models.hmm.bound import BoundHMM


def _bounds(
    values: Values, ordinary: bool, data: Prepared, cuts: Float[Array, " channel"]
) -> Float[Array, "step 2 column lane"]:
    """The predictive probability of less than each observation, and of no more than it.

    Angles are measured anticlockwise from their channel's cut.
    """
    chain = queries.unweighted(values, data)
    weights = jnp.exp((states.given_other_rows if ordinary else states.given_earlier_rows)(chain))
    weights = weights.swapaxes(1, 2).reshape(data.starts.size, -1, 1)
    parts = []
    for channel, table, codes, cut in zip(
        data.channels, data.tables, data.codes, cuts, strict=True
    ):
        family = channel.family
        arguments = channel.arguments(
            values, data.parameters, table and table.take(jnp.ravel(codes))
        )
        y = data.y[channel.span].reshape(len(channel.columns), -1).T[:, None]
        y = jnp.where(jnp.isnan(y), 1 if family.is_discrete else 0.5, y)
        if isinstance(family, Circular):
            upper = lower = family.probability_from(cut, arguments, y)
        else:
            upper = lower = family.probability_below(arguments, y)
        if family.is_discrete:
            lower = jnp.where(y > 0, family.probability_below(arguments, jnp.maximum(y - 1, 0)), 0)
        parts.append(jnp.stack([(weights * lower).sum(1), (weights * upper).sum(1)], 1))
    return jnp.moveaxis(jnp.concatenate(parts, -1).reshape(*data.starts.shape, 2, -1), 1, -1)


def pseudo_residuals(
    bound: "BoundHMM", draws: Values, rng: np.random.Generator, *, ordinary: bool
) -> Float[np.ndarray, "row column"]:
    """A discrete observation gets a random place within its own probability."""
    if ordinary and feeds_forward(bound.model):
        warn(
            "Later rows read this model's observations, as lags or in the transition formula, so "
            "these residuals are given the earlier rows only. Ask for kind='forecast'."
        )
        ordinary = False
    seed = int(rng.integers(2**63))
    cuts = np.array([profile.cut for profile in bound.encoding.profiles])

    def of(piece: "BoundHMM", number: int) -> np.ndarray:
        cells = mean_over_draws(_bounds, draws, piece.prepared, cuts, static=(ordinary,))
        lower, upper = np.moveaxis(piece.grid.collect(cells), 1, 0)
        luck = np.random.default_rng([seed, number]).random(lower.shape)
        place = np.clip(lower + luck * (upper - lower), 1e-16, 1 - 1e-16)
        return piece.sequences.unsort(np.where(np.isnan(piece.rows.y.T), np.nan, ndtri(place)))

    try:
        return queries.in_pieces(bound, of)
    except NotImplementedError:
        raise DataError(
            "Residuals need each emission's cdf method, and one of these has none."
        ) from None
