"""The parameters of a deep mixture: their axes, and their weak priors scaled to the data."""

from collections.abc import Hashable
from typing import Protocol, runtime_checkable

import numpy as np

from ppl_models.core.parameters import Choices, Layout, Parameter, Simplex
from ppl_models.mixture.data import MixtureEncoding
from ppl_models.mixture.deep.layers import layer_names
from ppl_models.mixture.deep.pooling import PooledLoadings
from ppl_models.mixture.parameters import (
    FLOOR,
    PRIOR_COUNT,
    choices_for,
    loc_width,
    normal_parameter,
    variance_floor,
)
from ppl_models.mixture.specification import MixtureSpecification
from ppl_models.observations.multivariate_normal.variances import variances

# Prior sds, in sds of the column; the factors of an inner layer have an sd of about 1.
INNER_LOC_SCALE, LOADING_SCALE = 1.0, 1.0
# The noise's prior is worth one observation, with this share of the local variance.
NOISE_SHARE, INNER_NOISE = 0.1, 0.2


@runtime_checkable
class DeepSpecification(MixtureSpecification, Protocol):
    """A `DeepGaussianMixture`."""

    @property
    def kinds_of_loadings(self) -> tuple[str, ...]:
        """Whether each layer's loadings are ``"free"``, ``"shared"`` or ``"pooled"``."""


def deep_layout(encoding: MixtureEncoding, model: DeepSpecification) -> Layout:
    """Return the axes of every layer's parameters, with their labels."""
    dims: dict[str, tuple[str, ...]] = {}
    coords: dict[str, tuple[Hashable, ...]] = {"column": encoding.columns}
    above = "column"
    layers = zip(model.sizes, model.factor_counts, model.kinds_of_loadings, strict=True)
    for number, (count, n_factors, kind) in enumerate(layers, 1):
        component, factor = f"component_{number}", f"factor_{number}"
        coords |= {component: tuple(range(count)), factor: tuple(range(n_factors))}
        loadings = (above, factor) if kind == "shared" else (component, above, factor)
        axes = ((component,), (component, above), loadings, (component, above))
        dims |= zip(layer_names(number), axes, strict=True)
        above = factor
    return Layout(dims, coords | {"component_1": encoding.components})


def deep_parameters(
    choices: Choices, encoding: MixtureEncoding, model: DeepSpecification
) -> dict[str, Parameter]:
    """Build every layer's parameters. Only the first layer's priors depend on the data."""
    parameters: dict[str, Parameter] = {}
    center, sd, loc_scale = encoding.center, encoding.sd, loc_width(encoding)
    typical, floor = (
        NOISE_SHARE * encoding.local**2,
        variance_floor(encoding, choices.prior("noise_1")),
    )
    local = encoding.local
    n_rows = 1.0 if encoding.rounding is None else float(encoding.rounding.n_values.max())
    for number, kind in enumerate(model.kinds_of_loadings, 1):
        weights, loc, loadings, noise = layer_names(number)
        slopes = normal_parameter(choices, loadings, 0, sd[:, None], LOADING_SCALE)
        if kind == "pooled" and choices.prior(loadings) == "weak":
            slopes = PooledLoadings.about(
                slopes, local, n_rows, is_deepest=number == len(model.sizes)
            )
        parameters |= {
            weights: Simplex.build(*choices_for(choices, weights)),
            loc: normal_parameter(choices, loc, center, sd, loc_scale),
            loadings: slopes,
            noise: variances(
                *choices_for(choices, noise),
                unit=sd**2,
                typical=typical,
                count=PRIOR_COUNT,
                floor=floor,
            ),
        }
        center, sd, local, loc_scale = np.zeros(1), np.ones(1), np.ones(1), INNER_LOC_SCALE
        is_weak = choices.prior(layer_names(number + 1)[-1]) == "weak"
        typical, floor = np.full(1, INNER_NOISE), np.full(1, 0 if is_weak else FLOOR)
    return parameters
