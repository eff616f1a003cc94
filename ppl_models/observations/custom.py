"""A family of observations from any NumPyro distribution class."""

import functools
import inspect

import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints

from ppl_models.core.errors import DataError
from ppl_models.core.parameters import Values
from ppl_models.observations import arguments as kind
from ppl_models.observations.circular import Circular
from ppl_models.observations.family import Family
from ppl_models.observations.table import FAMILIES


class _Inspected(Family):
    """A user's distribution, with the kinds of its arguments read from their constraints."""

    def rough(
        self, mean: np.ndarray, variance: np.ndarray, rng: np.random.Generator | None
    ) -> Values:
        """Rough arguments. One whose meaning is unknown is a random power of the data's size."""
        mean, variance = mean[:, 0], variance[:, 0]
        size, values = np.sqrt(mean**2 + variance), {}
        for name, argument in self.arguments.items():
            power = np.log(size) * (0 if rng is None else rng.integers(-1, 2)) + (
                0 if rng is None else rng.normal(0, 0.3, len(size))
            )
            known = {
                kind.LOCATION: mean,
                kind.SCALE: np.sqrt(variance),
                kind.POSITIVE: np.exp(power),
                kind.DISPERSION: np.exp(power),
                kind.PROBABILITY: 1 / (1 + np.exp(power)),
            }
            values[name] = known.get(argument, power)
        return values


class _InspectedCircular(Circular, _Inspected):
    """A user's distribution of angles."""


@functools.cache
def family_of(cls: type[dist.Distribution]) -> Family:
    """The family of a NumPyro class. One that cannot be an emission is refused."""
    if cls is dist.VonMises:
        return FAMILIES["von_mises"]
    support, arguments, given = cls.support, {}, []
    usable = (
        isinstance(support, constraints.Constraint)
        and not constraints.is_dependent(support)
        and support.event_dim == 0
    )
    for name in inspect.signature(cls).parameters:
        constraint = cls.arg_constraints.get(name)
        if constraint in (constraints.nonnegative_integer, constraints.positive_integer):
            given.append(name)
        elif constraint is constraints.real:
            arguments[name] = (
                kind.LOCATION if name == "loc" and support is constraints.real else kind.REAL
            )
        elif constraint is constraints.positive:
            in_data_units = kind.POSITIVE if name in ("rate", "scale", "mean") else kind.DISPERSION
            is_scale = name == "scale" and support is constraints.real
            arguments[name] = kind.SCALE if is_scale else in_data_units
        elif constraint is constraints.unit_interval:
            arguments[name] = kind.PROBABILITY
        elif constraint is not None:
            usable = False
    if not (usable and arguments):
        raise DataError(
            f"Cannot use {cls.__name__} as an emission. Its values must be scalars in a range "
            "that its arguments do not change, and each argument real, positive, a probability or "
            "a count."
        )
    if support is constraints.circular and "loc" in arguments:
        return _InspectedCircular(
            cls,
            arguments | {"loc": kind.ANGLE},
            possible=FAMILIES["von_mises"].possible,
            requirement=FAMILIES["von_mises"].requirement,
        )
    return _Inspected(
        cls,
        arguments,
        possible=lambda y, **_: np.asarray(support(y)),
        requirement=f"values that {cls.__name__} allows",
        is_discrete=support.is_discrete,
        given=tuple(given),
    )
