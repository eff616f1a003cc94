"""What a user means by a channel's mean and its spread, by which labels are put in order."""

from typing import NamedTuple

import numpy as np
import numpyro.distributions as dist
from jaxtyping import Float

from ppl_models.core.parameters import Values
from ppl_models.observations.channel import Channel, ChannelRows, Parameters
from ppl_models.observations.components import WithComponents
from ppl_models.observations.family import Family
from ppl_models.observations.zero_inflated import ZeroInflated, without_gate

# Any number of trials orders the labels alike.
_TRIALS = 10
# These families' ``loc`` and ``scale`` serve as they are, also where their moments are infinite.
_SYMMETRIC = (dist.Normal, dist.StudentT)


class MeanAndSpread(NamedTuple):
    """Each label's mean, and its sd unless that only follows from the mean."""

    mean: Float[np.ndarray, " label"]
    sd: Float[np.ndarray, " label"] | None = None


def typical_design(rows: ChannelRows | None) -> dict[str, Float[np.ndarray, " term"]]:
    """By argument, the mean row of its design matrix."""
    designs = rows.designs if rows else {}
    return {argument: np.nanmean(design, 0) for argument, design in designs.items()}


def _typical_arguments(
    channel: Channel, values: Values, parameters: Parameters, design: Values
) -> Values:
    """The family's arguments ``[label, ...]`` for a typical subject at a typical row."""
    arguments = channel.pick(values)
    for argument, predictor in channel.predictors.items():
        coefficients = predictor.standardised(values, parameters)
        inverse_link = channel.family.arguments[argument].inverse_link
        assert inverse_link is not None
        predicted = np.tensordot(design[argument], coefficients, (0, predictor.term_axis))
        arguments[argument] = np.asarray(inverse_link(predicted))
    return arguments


def _moment(member: dist.Distribution, name: str) -> np.ndarray | None:
    """The ``"mean"`` or the ``"variance"``, if NumPyro knows it and it is finite."""
    try:
        moment = np.asarray(member.mean if name == "mean" else member.variance)
    except NotImplementedError:
        return None
    return moment if np.isfinite(moment).all() else None


def mean_and_spread(
    channel: Channel, column: int, values: Values, parameters: Parameters, design: Values
) -> MeanAndSpread:
    """Each label's mean and sd in the channel's ``column``-th column, at the `typical_design`.

    A symbol counts as its position. An angle is measured anticlockwise from the direction in which
    the data is sparsest. A family without moments is judged by ``loc`` and ``scale``, or failing
    those by its first argument.
    """
    family, arguments = channel.family, _typical_arguments(channel, values, parameters, design)
    if family.is_circular:
        packed = {name: parameters[name].pack(values[name]) for name in channel.names.values()}
        length = np.linalg.norm(family.mean(arguments), axis=-1).clip(1e-9, 1 - 1e-12)
        return MeanAndSpread(
            family.sort_keys(channel.pick(packed))[0], np.sqrt(-2 * np.log(length))
        )
    return _of_family(family, arguments, column)


def _of_family(family: Family, arguments: Values, column: int) -> MeanAndSpread:
    if family.is_symbolic:
        probs = np.asarray(family.mean(arguments))
        return MeanAndSpread(probs @ np.arange(probs.shape[1]))
    if isinstance(family, ZeroInflated):
        if_open, sd = _of_family(family.base, without_gate(arguments), column)
        gate = arguments["gate"]
        spread = None if sd is None else np.sqrt((1 - gate) * (sd**2 + gate * if_open**2))
        return MeanAndSpread((1 - gate) * if_open, spread)
    if isinstance(family, WithComponents):
        means, sds = _of_family(family.base, family.as_labels(arguments), column)
        weights = arguments["weights"]
        means = means.reshape(weights.shape)
        overall = (weights * means).sum(1)
        if sds is None:
            return MeanAndSpread(overall)
        squares = sds.reshape(weights.shape) ** 2 + (means - overall[:, None]) ** 2
        return MeanAndSpread(overall, np.sqrt((weights * squares).sum(1)))
    if family.make is dist.MultivariateStudentT:
        scale = np.sqrt(arguments["scale_matrix"][:, column, column])
        return MeanAndSpread(arguments["loc"][:, column], scale)
    if family.make in _SYMMETRIC:
        return MeanAndSpread(arguments["loc"], arguments["scale"])
    member = family.distribution(arguments | dict.fromkeys(family.given, np.asarray(_TRIALS)))
    mean, variance = _moment(member, "mean"), _moment(member, "variance")
    if mean is None:
        return MeanAndSpread(
            arguments.get("loc", next(iter(arguments.values()))), arguments.get("scale")
        )
    if family.is_vector:
        mean, variance = mean[:, column], None if variance is None else variance[:, column]
    if len(arguments) == 1:
        return MeanAndSpread(mean)
    return MeanAndSpread(mean, arguments.get("scale") if variance is None else np.sqrt(variance))
