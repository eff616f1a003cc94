"""Real numbers with a mean and a standard deviation per state."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from ppl_models.core.parameters import Elementwise, Parameter, Values, priors
from ppl_models.hmm.emissions.base import Emission, Profile
from ppl_models.hmm.kernel import Density


def location(name: str, prior: priors.Prior, fixed: np.ndarray, profile: Profile) -> Parameter:
    weak = priors.normal(np.asarray(profile.center), np.asarray(2.5 * profile.spread))
    return Elementwise.build(name, prior, fixed, weak, center=profile.center, spread=profile.spread)


def scale(name: str, prior: priors.Prior, fixed: np.ndarray, profile: Profile) -> Parameter:
    """The likelihood is unbounded as a scale shrinks onto tied values, so scales have a floor.

    Under the weak prior it is the sd of the data's rounding error, below which nothing is resolved.
    """
    floor = max(1e-6 * profile.spread, profile.resolution / math.sqrt(12) if prior == "weak" else 0)
    weak = priors.ShiftedGamma(np.asarray(floor), np.asarray(profile.spread / 2))
    return Elementwise.build(
        name, prior, fixed, weak, spread=profile.spread, domain=(0, np.inf), floor=floor
    )


def _quadratic(constant: Array, slope: Array, curvature: Array, origin: Array, y: Array) -> Array:
    offset = y - origin
    return constant + offset * (slope + offset * curvature)


class Normal(Emission):
    arguments = ("loc", "scale")
    weak_priors = (
        "Normal(mean, 2.5 sd) of the data",
        "a floor + Gamma(2), with mean the sd of the data",
    )

    def distribution(self, values: Values) -> dist.Distribution:
        return priors.normal(values["loc"], values["scale"])

    def parameter(
        self, argument: str, name: str, prior: priors.Prior, fixed: np.ndarray, profile: Profile
    ) -> Parameter:
        return (location if argument == "loc" else scale)(name, prior, fixed, profile)

    def term(self, values: Values, anchor: Values, y: Array) -> Density:
        # Expanding about each state's own mean keeps the sums of squares free of cancellation.
        shift, precision = values["loc"] - anchor["loc"], values["scale"] ** -2
        constant = -jnp.log(values["scale"]) - (math.log(2 * math.pi) + precision * shift**2) / 2
        return Density(
            (constant, precision * shift, -precision / 2), (anchor["loc"],), y, _quadratic
        )

    def maximum(
        self, values: Values, statistics: Any, parameters: dict[str, Parameter]
    ) -> tuple[Values, bool]:
        count, total, squares = statistics
        seen = count > 1e-200
        count = jnp.where(seen, count, 1)
        shift = jnp.where(parameters["loc"].varies, total / count, 0)
        deviation = jnp.sqrt(jnp.maximum(squares / count - shift**2, 0))
        best = {"loc": values["loc"] + shift, "scale": jnp.where(seen, deviation, values["scale"])}
        return best, all(p.is_flat or not p.size for p in parameters.values())

    def guess(self, y: np.ndarray, weights: np.ndarray, profile: Profile) -> Values:
        count = weights.sum(0) + 1e-9
        loc = profile.center + (y - profile.center) @ weights / count
        squares = ((y[:, None] - loc) ** 2 * weights).sum(0) + (profile.spread / len(loc)) ** 2
        return {"loc": loc, "scale": np.sqrt(squares / (count + 1))}

    def sort_keys(self, values: Values, profile: Profile) -> list[np.ndarray]:
        return [
            (values["loc"] - profile.center) / profile.spread,
            np.log(values["scale"] / profile.spread),
        ]
