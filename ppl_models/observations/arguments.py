"""The kinds of argument that emission families have, each with its weak prior and its link."""

import functools
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Float
from scipy.special import logit

from ppl_models.core.arrays import Numbers, namespace
from ppl_models.core.codec import storable
from ppl_models.core.parameters import Elementwise, Parameter, Simplex, Values, priors
from ppl_models.core.parameters.angles import Angle
from ppl_models.observations.multivariate_normal.pooled import NormalPriors
from ppl_models.observations.multivariate_normal.structures import CovarianceCode
from ppl_models.observations.rounding import Rounding

# A shape is limited only by floating point. A dispersion runs off towards a simpler family, and
# stops where it is as good as infinite but its likelihood is still accurate.
_LARGEST_SHAPE, _LARGEST_DISPERSION = 1e11, 5e7


@storable("profile")
@dataclass(frozen=True, eq=False)
class Profile:
    """What the training data says about a channel.

    ``symbols`` label its arguments' last axes. ``center`` and ``spread`` describe its values, and
    ``typical`` holds the arguments of one state for all rows. ``reach`` is the furthest that a
    value lies from the center, and ``log_range`` the log of the center over the least positive one.
    ``correlation`` is that of a multivariate normal's columns.

    ``scale_floor`` is the floor that ``rounding`` sets for a scale. Files of format 1 have neither,
    and give the step between rounded values, ``resolution``, so that their priors stay as they
    were.

    Angles are written within half a turn of ``middle``, as the data's are. Their residuals are
    measured from ``cut``, the direction in which the data is sparsest, opposite ``center``.
    """

    symbols: tuple[Hashable, ...] = ()
    center: Numbers = 0.0
    spread: Numbers = 1.0
    resolution: float = 0.0
    typical: Values = field(default_factory=dict)
    middle: float = 0.0
    cut: float = -math.pi
    rounding: Rounding | None = None
    reach: Numbers = 0.0
    log_range: float = 0.0
    correlation: Float[np.ndarray, "column column"] | None = None
    scale_floor: Numbers = 0.0

    @property
    def log_sd(self) -> float:
        """The sd of a weak prior on a logarithm. It grows if the data spans many magnitudes."""
        return max(2.0, self.log_range / 4)

    def least_scale(self, prior: priors.Prior) -> Numbers:
        """The floor of a scale, which floating point sets, or under the weak prior rounding."""
        if self.rounding is None:
            step = self.resolution if prior == "weak" else 0
            return max(1e-6 * self.spread, step / math.sqrt(12))
        rounded = self.scale_floor if prior == "weak" else 0
        return np.maximum(np.maximum(1e-12 * self.spread, 1e-15 * abs(self.center)), rounded)


class Kind(NamedTuple):
    """A kind of argument, such as a location or a scale.

    Attributes
    ----------
    build
        ``build(name, prior, fixed, profile, typical value)`` makes the parameter.
    weak
        Its weak prior, in words.
    link, inverse_link
        A formula predicts ``link(value)``. An argument without a link takes no formula.
    n_axes
        How many axes it has after the label's.
    in_data_units
        Whether its predictor is on the data's scale.
    is_common
        Whether all labels have one value, so that it has no axis for them.
    """

    build: Callable[[str, priors.Prior, np.ndarray, Profile, Numbers], Parameter]
    weak: str
    link: Callable[[Numbers], Numbers] | None
    inverse_link: Callable[[Numbers], Numbers] | None
    n_axes: int = 0
    in_data_units: bool = False
    is_common: bool = False


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, kw_only=True)
class Capped(Elementwise):
    """Positive values with an upper limit of ``unit * exp(ceiling)``.

    Concentrations and degrees of freedom run off to infinity when a simpler family would do, and
    log-gamma functions lose their precision on the way.
    """

    ceiling: Float[np.ndarray, ""]

    def _linked(self, grid: Numbers) -> Numbers:
        capped = (
            namespace(grid, self.ceiling).minimum(grid, self.ceiling)
            if self.link == "exp"
            else grid
        )
        return super()._linked(capped)

    def log_jacobian(self, grid: Numbers) -> Numbers:
        beyond = jnp.maximum(grid - self.ceiling, 0).sum((-2, -1)) if self.link == "exp" else 0
        return super().log_jacobian(grid) - 2 * beyond

    @property
    def _largest(self) -> Numbers:
        return jnp.exp(self.ceiling)

    def at_boundary(self, value: np.ndarray) -> np.ndarray:
        return super().at_boundary(value) | self._at_ceiling(value)

    def _at_ceiling(self, value: np.ndarray) -> np.ndarray:
        return self.varies & (self.pack(value) > self.ceiling - 3)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, kw_only=True)
class Shape(Capped):
    """A concentration whose limit is a point mass, so that reaching the cap is a collapse."""

    def collapsed(self, value: np.ndarray) -> bool:
        return super().collapsed(value) or bool(self._at_ceiling(value).any())


def _location(
    name: str, prior: priors.Prior, fixed: np.ndarray, profile: Profile, _: object
) -> Parameter:
    width = priors.location_width(profile.spread, profile.reach)
    # A vector's columns share the widest, which keeps their correlations.
    width = float(np.max(width)) if profile.symbols else width
    weak = priors.normal(np.asarray(profile.center), np.asarray(width * profile.spread))
    plain = Elementwise.build(
        name, prior, fixed, weak, center=profile.center, spread=profile.spread
    )
    if profile.correlation is None or (fixed.ndim > 2 and not plain.varies.all()):
        return plain
    return _normal_priors(profile, math.prod(fixed.shape[:-1])).means(plain, prior, width)


def _normal_priors(profile: Profile, n_labels: int) -> NormalPriors:
    sd = np.broadcast_to(profile.spread, len(profile.symbols) or 1) * 1.0
    local = sd / n_labels
    return NormalPriors(n_labels, sd, local, profile.correlation, profile.rounding, local**2, 0.1)


def _scale(
    name: str, prior: priors.Prior, fixed: np.ndarray, profile: Profile, _: object
) -> Parameter:
    """Build a scale. It has a floor, since the likelihood is unbounded on tied values.

    A rare label may be far wider than the data as a whole, so the weak prior widens with the data's
    reach.
    """
    floor, mean = profile.least_scale(prior), np.maximum(profile.spread, profile.reach / 4)
    weak = priors.ShiftedGamma(np.asarray(floor), np.asarray(mean / 2))
    return Elementwise.build(
        name, prior, fixed, weak, spread=profile.spread, domain=(0, np.inf), floor=floor
    )


def _capped(plain: Elementwise, largest: float) -> Capped:
    return Capped(**vars(plain), ceiling=np.log(largest / np.abs(plain.unit).max()))


def _positive(
    name: str, prior: priors.Prior, fixed: np.ndarray, profile: Profile, typical: Numbers
) -> Elementwise:
    weak = dist.LogNormal(np.log(typical), np.float64(profile.log_sd), validate_args=False)
    return Elementwise.build(name, prior, fixed, weak, spread=typical, domain=(0, np.inf))


def _shape(
    name: str, prior: priors.Prior, fixed: np.ndarray, profile: Profile, typical: Numbers
) -> Capped:
    plain = _positive(name, prior, fixed, replace(profile, log_range=0.0), typical)
    return Shape(**vars(_capped(plain, max(_LARGEST_SHAPE, 1e3 * typical))))


def _dispersion(
    name: str, prior: priors.Prior, fixed: np.ndarray, profile: Profile, typical: Numbers
) -> Capped:
    plain = _positive(name, prior, fixed, replace(profile, log_range=0.0), typical)
    return _capped(plain, _LARGEST_DISPERSION)


def _freedom(name: str, prior: priors.Prior, fixed: np.ndarray, _: Profile, __: object) -> Capped:
    weak = priors.ShiftedGamma(np.float64(0), np.float64(10))
    plain = Elementwise.build(name, prior, fixed, weak, spread=10, domain=(0, np.inf))
    return _capped(plain, _LARGEST_DISPERSION)


def _probability(
    name: str, prior: priors.Prior, fixed: np.ndarray, _: Profile, __: object
) -> Parameter:
    return Elementwise.build(
        name, prior, fixed, dist.Beta(1.5, 1.5, validate_args=False), domain=(0, 1)
    )


def _angle(
    name: str, prior: priors.Prior, fixed: np.ndarray, profile: Profile, _: object
) -> Parameter:
    return Angle.on_circle(name, prior, fixed, profile.center, profile.middle)


def _real(name: str, prior: priors.Prior, fixed: np.ndarray, _: Profile, __: object) -> Parameter:
    return Elementwise.build(name, prior, fixed, priors.normal(np.float64(0), np.float64(10)))


def _simplex(
    name: str, prior: priors.Prior, fixed: np.ndarray, _: Profile, __: object
) -> Parameter:
    return Simplex.build(name, prior, fixed)


def _covariance(
    name: str,
    prior: priors.Prior,
    fixed: np.ndarray,
    profile: Profile,
    _: object,
    structure: CovarianceCode | None = None,
) -> Parameter:
    normals = _normal_priors(profile, math.prod(fixed.shape[:-2]))
    floor = (1e-6 * normals.sd) ** 2
    if prior == "weak" and profile.rounding is not None:
        floor = np.maximum(profile.rounding.least_variance, (1e-10 * normals.sd) ** 2)
    if structure is None:
        return normals.matrices(name, prior, fixed, floor)
    return normals.structured(name, prior, fixed, floor, structure)


def structured_covariance(structure: CovarianceCode) -> Kind:
    """The kind of covariance matrices that have one of mclust's structures."""
    weak = f"log-normal volumes and shapes about the data's, given {structure.code}"
    return COVARIANCE._replace(build=functools.partial(_covariance, structure=structure), weak=weak)


def _identity(value: Numbers) -> Numbers:
    return value


LOCATION = Kind(
    _location, "Normal(mean, 2.5 sd) of the data", _identity, _identity, in_data_units=True
)
LOCATIONS = LOCATION._replace(
    weak="MultivariateNormal(mean, 2.5^2 covariance) of the data", n_axes=1
)
SCALE = Kind(_scale, "a floor + Gamma(2), with mean the sd of the data", np.log, jnp.exp)
POSITIVE = Kind(_positive, "LogNormal with sd 2, about the value for all the data", np.log, jnp.exp)
SHAPE, DISPERSION = POSITIVE._replace(build=_shape), POSITIVE._replace(build=_dispersion)
FREEDOM = Kind(_freedom, "Gamma(2, 0.1)", np.log, jnp.exp)
PROBABILITY = Kind(_probability, "Beta(1.5, 1.5)", logit, jax.nn.sigmoid)
ANGLE = Kind(_angle, "uniform on the circle", _identity, _identity)
REAL = Kind(_real, "Normal(0, 10)", _identity, _identity)
SIMPLEX = Kind(_simplex, "Dirichlet, worth one observation per row", np.log, jax.nn.softmax, 1)
COVARIANCE = Kind(_covariance, "InverseWishart, with a scale learnt from the states", None, None, 2)
