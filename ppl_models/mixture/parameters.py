"""The parameters of a Gaussian mixture: their axes, and their weak priors scaled to the data."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from ppl_models.core.parameters import Choices, Elementwise, Layout, Parameter, Simplex, Values
from ppl_models.core.parameters.base import Numbers
from ppl_models.core.parameters.covariances import Covariances
from ppl_models.core.parameters.priors import Prior, location_width, normal
from ppl_models.mixture.data import MixtureEncoding
from ppl_models.observations.multivariate_normal.pooled import (
    CorrelatedMeans,
    PooledCovariances,
    PooledVariances,
    TotalCovariance,
    can_learn_scale,
)
from ppl_models.observations.multivariate_normal.variances import WeakVariances, variances

COVARIANCE_AXES = {
    "full": ("component", "column", "other_column"),
    "tied": ("column", "other_column"),
    "diagonal": ("component", "column"),
    "spherical": ("component",),
}

# A prior whose scale is not learnt is worth one observation, with this share of the local variance.
COVARIANCE_SHARE = 0.5
PRIOR_COUNT = 1.0
# The least share of the local variance: without the weak prior, and where sums lose their digits.
FLOOR, _PRECISION = 1e-6, 1e-11


def plain_layout(encoding: MixtureEncoding, covariance: str) -> Layout:
    dims = {
        "weights": ("component",),
        "loc": ("component", "column"),
        "covariance": COVARIANCE_AXES[covariance],
    }
    columns = dict.fromkeys(("column", "other_column"), encoding.columns)
    return Layout(dims, {"component": encoding.components, **columns})


def chosen(choices: Choices, name: str) -> tuple[str, Prior, np.ndarray]:
    return name, choices.prior(name), choices.fixed_entries(name)


def normal_parameter(
    choices: Choices, name: str, center: Numbers, sd: Numbers, scale: float
) -> Elementwise:
    name, prior, fixed = chosen(choices, name)
    center, sd = (np.full(fixed.shape, part, float) for part in (center, sd))
    weak = normal(center, scale * sd)
    return Elementwise.build(name, prior, fixed, weak, center=center, spread=sd)


def loc_width(encoding: MixtureEncoding) -> float:
    return float(location_width(encoding.sd, encoding.reach).max())


def variance_floor(encoding: MixtureEncoding, prior: Prior) -> np.ndarray:
    """Each column's least variance."""
    if prior != "weak":
        return FLOOR * encoding.local**2 + 1e-14 * encoding.sd**2
    if encoding.rounding is None:
        return 0 * encoding.sd
    return np.maximum(encoding.rounding.least_variance, _PRECISION * encoding.local**2)


def _learns_scale(encoding: MixtureEncoding, n_columns: int) -> bool:
    """Whether there are rows enough, for covariances among ``n_columns`` at a time."""
    rounding, n_labels = encoding.rounding, len(encoding.components)
    return rounding is not None and can_learn_scale(rounding.n_values.max(), n_columns, n_labels)


def plain_parameters(
    choices: Choices, encoding: MixtureEncoding, covariance: str
) -> dict[str, Parameter]:
    loc = normal_parameter(choices, "loc", encoding.center, encoding.sd, loc_width(encoding))
    own: Parameter
    if covariance in ("full", "tied"):
        loc, own = _with_matrices(choices, encoding, loc)
    else:
        own = _variances(choices, encoding, covariance == "spherical")
    return {"weights": Simplex.build(*chosen(choices, "weights")), "loc": loc, "covariance": own}


def _with_matrices(
    choices: Choices, encoding: MixtureEncoding, loc: Elementwise
) -> tuple[Elementwise, Covariances]:
    """The means, whose weak prior follows the data's correlations, and the covariance matrices."""
    name, prior, fixed = chosen(choices, "covariance")
    sd, typical, floor = (
        encoding.sd,
        COVARIANCE_SHARE * encoding.local**2,
        variance_floor(encoding, prior),
    )
    own = Covariances.build(
        name, prior, fixed, unit=sd, typical=typical, count=PRIOR_COUNT, floor=floor
    )
    if encoding.correlation is None or not _learns_scale(encoding, len(sd)):
        return loc, own
    total = TotalCovariance.of(encoding.correlation, sd, encoding.local)
    if choices.prior("loc") == "weak":
        loc = CorrelatedMeans.about(loc, loc_width(encoding) ** 2 * total.matrix)
    return loc, PooledCovariances.about(own, total, floor) if prior == "weak" else own


def _variances(choices: Choices, encoding: MixtureEncoding, is_spherical: bool) -> Elementwise:
    name, prior, fixed = chosen(choices, "covariance")
    unit, typical = encoding.sd**2, COVARIANCE_SHARE * encoding.local**2
    floor = variance_floor(encoding, prior)
    ridge = typical * (encoding.rounding is not None and encoding.rounding.is_constant)
    if is_spherical:
        unit, typical, floor, ridge = unit.mean(), typical.mean(), floor.mean(), ridge.min()
    own = variances(name, prior, fixed, unit=unit, typical=typical, count=PRIOR_COUNT, floor=floor)
    if isinstance(own, WeakVariances) and _learns_scale(encoding, 1):
        return PooledVariances.about(own, ridge)
    return own


def covariance_matrices(values: Values, covariance: str) -> Float[Array, "component column column"]:
    """Return a plain mixture's ``covariance`` of any kind as one matrix for each component."""
    (count, size), given = values["loc"].shape, jnp.asarray(values["covariance"])
    if covariance in ("diagonal", "spherical"):
        return given.reshape(count, -1, 1) * np.eye(size)
    return jnp.broadcast_to(given, (count, size, size))


def best_weights(parameter: Parameter, counts: Array) -> Array:
    """Return the M-step's weights, given each component's expected count."""
    assert isinstance(parameter, Simplex)
    return parameter.mode(counts)


def elementwise(parameter: Parameter) -> Elementwise:
    """Narrow the type of a location, a loading or a variance."""
    assert isinstance(parameter, Elementwise)
    return parameter
