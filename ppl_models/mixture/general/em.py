"""The EM step of a mixture of any emissions."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ppl_models.core.arrays import Tree
from ppl_models.core.parameters import Values, log_prior
from ppl_models.inference.em.step import EMStep, Update
from ppl_models.mixture.general import factors, kernel
from ppl_models.mixture.general.prepared import PreparedUnits
from ppl_models.mixture.general.reading import is_least_squares
from ppl_models.regression.logit import rows_last
from ppl_models.regression.probabilities import ConstantProbabilities, Logit

# What the E-step finds is keyed by the position of its channel, or by this for the membership.
_MEMBERSHIP = -1

type Found = dict[int, Tree]


class ChannelRegression(NamedTuple):
    """The M-step of a channel that has no sufficient statistics."""

    names: tuple[str, ...]
    position: int

    def gain(self, changed: Values, values: Values, counts: Found, data: PreparedUnits) -> Array:
        own = counts[self.position]
        table = factors.channel_table(self.position, values | changed, data)
        return jnp.where(own == 0, 0, own * table).sum()


class MembershipRegression(NamedTuple):
    """The M-step of the multinomial logit."""

    logit: Logit

    @property
    def names(self) -> tuple[str]:
        return (self.logit.predictor.coef,)

    def gain(self, changed: Values, values: Values, counts: Found, data: PreparedUnits) -> Array:
        assert data.membership is not None
        return self.logit.expected_log_likelihood(
            values | changed, data.parameters, data.membership, counts[_MEMBERSHIP]
        )


def regressions(data: PreparedUnits) -> list[ChannelRegression | MembershipRegression]:
    """Return the parts of the M-step that reread the rows, as they have no closed form."""
    own = [MembershipRegression(data.mixing)] if isinstance(data.mixing, Logit) else []
    return [
        *own,
        *(
            ChannelRegression(tuple(channel.names.values()), position)
            for position, channel in enumerate(data.channels)
            if not channel.has_closed_form
        ),
    ]


def expect(values: Values, data: PreparedUnits) -> tuple[tuple[Array, Found], Found]:
    """Return the log-likelihood with the sufficient statistics, and the regressions' counts."""
    choices = factors.log_choices(values, data)
    entries, by_channel = jax.vjp(
        lambda tables: factors.entries(tables, choices, data), factors.channel_tables(values, data)
    )
    counts = kernel.expected_counts(
        kernel.UnitFactors(choices, entries, factors.normals(values, data)), data.blocks
    )
    (tallies,), sums = by_channel(counts.entries), iter(counts.normals)
    summed, by_row = dict[int, Tree](), dict[int, Tree]()
    if isinstance(data.mixing, Logit):
        by_row[_MEMBERSHIP] = rows_last(counts.choices)
    else:
        summed[_MEMBERSHIP] = counts.choices.sum(0)
    for i, (channel, table) in enumerate(zip(data.channels, data.tables, strict=True)):
        if is_least_squares(channel):
            own = next(sums)
            summed[i] = own if channel.regressed else (own.weight, own.cross[:, 0], own.squares)
        elif table is None:
            summed[i] = tallies[i]
        elif channel.has_closed_form:
            summed[i] = channel.statistics(values, data.parameters, table, tallies[i])
        else:
            by_row[i] = tallies[i]
    return (counts.log_likelihood, summed), by_row


def maximise(
    values: Values, statistics: tuple[Array, Found], data: PreparedUnits, newton_steps: Array
) -> Update:
    """Random effects and their sds stay as they are: the engines integrate them out later."""
    (log_likelihood, summed), updated, parameters = statistics, dict(values), data.parameters
    if isinstance(data.mixing, ConstantProbabilities):
        updated |= data.mixing.mode(parameters, summed[_MEMBERSHIP])
    for i, channel in enumerate(data.channels):
        if channel.has_closed_form:
            updated |= channel.maximum(values, summed[i], parameters, newton_steps)
    log_likelihood = factors.or_impossible(log_likelihood)
    return Update(log_likelihood + log_prior(parameters, values), log_likelihood, updated)


em_step = EMStep(expect, maximise, regressions)
