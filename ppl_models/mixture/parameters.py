"""The parameters of a Gaussian mixture: their axes, and their weak priors scaled to the data."""

import numpy as np
from jax import Array
from jaxtyping import Float

from ppl_models.core.arrays import namespace
from ppl_models.core.parameters import Choices, Elementwise, Layout, Parameter, Simplex, Values
from ppl_models.core.parameters.base import Numbers
from ppl_models.core.parameters.priors import Prior, location_width, normal
from ppl_models.mixture.data import MixtureEncoding
from ppl_models.observations.multivariate_normal.pooled import NormalPriors
from ppl_models.observations.multivariate_normal.structures import NAMES, CovarianceCode

COVARIANCE_AXES = {
    "full": ("component", "column", "other_column"),
    "tied": ("column", "other_column"),
    "diagonal": ("component", "column"),
    "spherical": ("component",),
}

# A prior whose scale is not learnt is worth one observation, with this share of the local variance.
COVARIANCE_SHARE = 0.5
PRIOR_COUNT = 1.0
# The least variance, as a share of the local one. FLOOR applies without the weak prior. With that
# prior, _PRECISION only guards against rounding error in the sums of squares.
FLOOR, _PRECISION = 1e-6, 1e-11


def plain_layout(encoding: MixtureEncoding, covariance: str) -> Layout:
    """Return the axes of ``weights``, ``loc`` and ``covariance``, with their labels."""
    dims = {
        "weights": ("component",),
        "loc": ("component", "column"),
        "covariance": COVARIANCE_AXES[covariance],
    }
    columns = dict.fromkeys(("column", "other_column"), encoding.columns)
    return Layout(dims, {"component": encoding.components, **columns})


def choices_for(choices: Choices, name: str) -> tuple[str, Prior, np.ndarray]:
    """Return a parameter's name, prior and fixed entries, as its constructor takes them."""
    return name, choices.prior(name), choices.fixed_entries(name)


def normal_parameter(
    choices: Choices, name: str, center: Numbers, sd: Numbers, scale: float
) -> Elementwise:
    """Build a parameter whose weak prior is ``Normal(center, scale * sd)``."""
    name, prior, fixed = choices_for(choices, name)
    center, sd = (np.full(fixed.shape, part, float) for part in (center, sd))
    weak = normal(center, scale * sd)
    return Elementwise.build(name, prior, fixed, weak, center=center, spread=sd)


def loc_width(encoding: MixtureEncoding) -> float:
    """Return the sd of the locations' weak prior, in sds of the columns."""
    return float(location_width(encoding.sd, encoding.reach).max())


def variance_floor(encoding: MixtureEncoding, prior: Prior) -> np.ndarray:
    """Each column's least variance."""
    if prior != "weak":
        return FLOOR * encoding.local**2 + 1e-14 * encoding.sd**2
    if encoding.rounding is None:
        return 0 * encoding.sd
    return np.maximum(encoding.rounding.least_variance, _PRECISION * encoding.local**2)


def form_of(structure: CovarianceCode) -> str:
    """The key in `COVARIANCE_AXES` of the form in which a mixture holds these covariances."""
    named = {NAMES[form]: form for form in COVARIANCE_AXES}
    return named.get(structure.code, "diagonal" if structure.is_diagonal else "full")


def plain_parameters(
    choices: Choices, encoding: MixtureEncoding, structure: CovarianceCode
) -> dict[str, Parameter]:
    """Build the weights, locations and covariances, with weak priors scaled to the data."""
    normals = NormalPriors(
        len(encoding.components),
        encoding.sd,
        encoding.local,
        encoding.correlation,
        encoding.rounding,
        COVARIANCE_SHARE * encoding.local**2,
        PRIOR_COUNT,
    )
    width = loc_width(encoding)
    loc = normal_parameter(choices, "loc", encoding.center, encoding.sd, width)
    if not structure.is_diagonal:
        loc = normals.means(loc, choices.prior("loc"), width)
    given = (
        *choices_for(choices, "covariance"),
        variance_floor(encoding, choices.prior("covariance")),
    )
    own: Parameter
    if structure.code not in NAMES.values():
        own = normals.structured(*given, structure)
    else:
        own = normals.variances(*given) if structure.is_diagonal else normals.matrices(*given)
    return {
        "weights": Simplex.build(*choices_for(choices, "weights")),
        "loc": loc,
        "covariance": own,
    }


def covariance_matrices(
    values: Values, covariance: str
) -> Float[Numbers, "component column column"]:
    """Return a plain mixture's ``covariance`` of any kind as one matrix for each component."""
    (count, size), given = values["loc"].shape, values["covariance"]
    if covariance in ("diagonal", "spherical"):
        return given.reshape(count, -1, 1) * np.eye(size)
    return namespace(given).broadcast_to(given, (count, size, size))


def best_weights(parameter: Parameter, counts: Array) -> Array:
    """Return the M-step's weights, given each component's expected count."""
    assert isinstance(parameter, Simplex)
    return parameter.mode(counts)


def elementwise(parameter: Parameter) -> Elementwise:
    """Narrow the type of a location, a loading or a variance."""
    assert isinstance(parameter, Elementwise)
    return parameter
