"""The kinds of argument that emission families have, each with its weak prior and its link."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy.special import logit

from ppl_models.core.arrays import namespace
from ppl_models.core.codec import storable
from ppl_models.core.parameters import Elementwise, Parameter, Simplex, priors
from ppl_models.core.parameters.angles import Angle
from ppl_models.core.parameters.base import Numbers
from ppl_models.core.parameters.covariances import Covariances

_CEILING = 16.0


@storable("profile")
@dataclass(frozen=True, eq=False)
class Profile:
    """What the training data says about a channel.

    ``symbols`` label its arguments' last axes. ``center``, ``spread`` and ``resolution`` describe
    its values and their rounding, and ``typical`` holds the arguments of one state for all rows.

    Angles are written within half a turn of ``middle``, as the data's are. Their residuals are
    measured from ``cut``, the direction in which the data is sparsest, opposite ``center``.
    """

    symbols: tuple[Hashable, ...] = ()
    center: Any = 0.0
    spread: Any = 1.0
    resolution: float = 0.0
    typical: dict[str, Any] = field(default_factory=dict)
    middle: float = 0.0
    cut: float = -math.pi


class Kind(NamedTuple):
    """``build(name, prior, fixed, profile, typical value)`` makes the parameter.

    A formula predicts ``link(value)``; without a link the argument takes none. ``n_axes`` counts
    its axes after the state's, and ``in_data_units`` says that the predictor is on the data's
    scale.
    """

    build: Callable[[str, priors.Prior, np.ndarray, Profile, Any], Parameter]
    weak: str
    link: Callable[[Any], Any] | None
    inverse_link: Callable[[Any], Any] | None
    n_axes: int = 0
    in_data_units: bool = False


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Capped(Elementwise):
    """Stops at about ten million times its unit, where log-gamma functions lose their precision.

    Concentrations and degrees of freedom run off to infinity when a simpler family would do.
    """

    def _linked(self, grid: Numbers) -> Numbers:
        capped = namespace(grid).minimum(grid, _CEILING) if self.link == "exp" else grid
        return super()._linked(capped)

    def log_jacobian(self, grid: Numbers) -> Numbers:
        beyond = jnp.maximum(grid - _CEILING, 0).sum((-2, -1)) if self.link == "exp" else 0
        return super().log_jacobian(grid) - 2 * beyond

    @property
    def _largest(self) -> float:
        return math.exp(_CEILING)

    def at_boundary(self, value: np.ndarray) -> np.ndarray:
        return self.varies & (np.abs(self.pack(value)) > _CEILING - 3)


def _location(
    name: str, prior: priors.Prior, fixed: np.ndarray, profile: Profile, _: Any
) -> Parameter:
    weak = priors.normal(np.asarray(profile.center), np.asarray(2.5 * profile.spread))
    return Elementwise.build(name, prior, fixed, weak, center=profile.center, spread=profile.spread)


def _scale(
    name: str, prior: priors.Prior, fixed: np.ndarray, profile: Profile, _: Any
) -> Parameter:
    """The likelihood is unbounded as a scale shrinks onto tied values, so scales have a floor.

    Under the weak prior it is the sd of the data's rounding error, below which nothing is resolved.
    """
    floor = max(1e-6 * profile.spread, profile.resolution / math.sqrt(12) if prior == "weak" else 0)
    weak = priors.ShiftedGamma(np.asarray(floor), np.asarray(profile.spread / 2))
    return Elementwise.build(
        name, prior, fixed, weak, spread=profile.spread, domain=(0, np.inf), floor=floor
    )


def _capped(
    name: str, prior: priors.Prior, fixed: np.ndarray, weak: Any, typical: float
) -> Parameter:
    plain = Elementwise.build(name, prior, fixed, weak, spread=typical, domain=(0, np.inf))
    return Capped(*(getattr(plain, part.name) for part in fields(plain)))


def _positive(
    name: str, prior: priors.Prior, fixed: np.ndarray, _: Profile, typical: Any
) -> Parameter:
    return _capped(
        name,
        prior,
        fixed,
        dist.LogNormal(np.log(np.float64(typical)), np.float64(2), validate_args=False),
        typical,
    )


def _freedom(name: str, prior: priors.Prior, fixed: np.ndarray, _: Profile, __: Any) -> Parameter:
    return _capped(name, prior, fixed, priors.ShiftedGamma(np.float64(0), np.float64(10)), 10)


def _probability(
    name: str, prior: priors.Prior, fixed: np.ndarray, _: Profile, __: Any
) -> Parameter:
    return Elementwise.build(
        name, prior, fixed, dist.Beta(1.5, 1.5, validate_args=False), domain=(0, 1)
    )


def _angle(
    name: str, prior: priors.Prior, fixed: np.ndarray, profile: Profile, _: Any
) -> Parameter:
    return Angle.on_circle(name, prior, fixed, profile.center, profile.middle)


def _real(name: str, prior: priors.Prior, fixed: np.ndarray, _: Profile, __: Any) -> Parameter:
    return Elementwise.build(name, prior, fixed, priors.normal(np.float64(0), np.float64(10)))


def _simplex(name: str, prior: priors.Prior, fixed: np.ndarray, _: Profile, __: Any) -> Parameter:
    return Simplex.build(name, prior, fixed)


def _covariance(
    name: str, prior: priors.Prior, fixed: np.ndarray, profile: Profile, _: Any
) -> Parameter:
    unit = np.broadcast_to(profile.spread, fixed.shape[-1:]) * 1.0
    return Covariances.build(
        name,
        prior,
        fixed,
        unit=unit,
        typical=(unit / len(fixed)) ** 2,
        count=0.1,
        floor=(1e-6 * unit) ** 2,
    )


def _same(value: Any) -> Any:
    return value


LOCATION = Kind(_location, "Normal(mean, 2.5 sd) of the data", _same, _same, in_data_units=True)
LOCATIONS = LOCATION._replace(n_axes=1)
SCALE = Kind(_scale, "a floor + Gamma(2), with mean the sd of the data", np.log, jnp.exp)
POSITIVE = Kind(_positive, "LogNormal with sd 2, about the value for all the data", np.log, jnp.exp)
FREEDOM = Kind(_freedom, "Gamma(2, 0.1)", np.log, jnp.exp)
PROBABILITY = Kind(_probability, "Beta(1.5, 1.5)", logit, jax.nn.sigmoid)
ANGLE = Kind(_angle, "uniform on the circle", _same, _same)
REAL = Kind(_real, "Normal(0, 10)", _same, _same)
SIMPLEX = Kind(_simplex, "Dirichlet, one imagined observation per row", np.log, jax.nn.softmax, 1)
COVARIANCE = Kind(_covariance, "InverseWishart, a tenth of an imagined row", None, None, 2)
