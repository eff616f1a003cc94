"""The M-step of a channel whose E-step gives sufficient statistics."""

from collections.abc import Callable

from jax import Array

from ppl_models.core.arrays import Tree
from ppl_models.core.newton import Joined
from ppl_models.core.parameters import Values
from ppl_models.observations.channel import Channel, Parameters


def from_statistics(
    channel: Channel,
    values: Values,
    statistics: Tree,
    gain: Callable[[Values], Array],
    parameters: Parameters,
    newton_steps: Array,
) -> Values:
    """The channel's new values: its family's closed form, and Newton steps where that is inexact.

    ``gain`` is the expected log-likelihood, as a function of the values that change.
    """
    own, exact = channel.family.maximum(
        channel.pick(values), statistics, channel.pick(parameters), newton_steps
    )
    best = channel.named(own)
    if exact:
        return {name: parameters[name].nearest(value) for name, value in best.items()}
    joined = Joined({name: parameters[name] for name in channel.names.values()})
    return joined.improve(gain, values, newton_steps, best)[0]
