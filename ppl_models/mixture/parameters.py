"""The parameters of each kind of mixture: their axes, and their weak priors scaled to the data."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from ppl_models.core.parameters import Choices, Elementwise, Layout, Parameter, Simplex
from ppl_models.core.parameters.covariances import Covariances
from ppl_models.core.parameters.priors import normal
from ppl_models.mixture.blocks import layer_names
from ppl_models.mixture.data import Encoding
from ppl_models.observations.multivariate_normal.variances import variances

COVARIANCE_AXES = {
    "full": ("component", "column", "other_column"),
    "tied": ("column", "other_column"),
    "diagonal": ("component", "column"),
    "spherical": ("component",),
}

# Prior sds, in sds of the column; the factors of an inner layer have an sd of about 1.
LOC_SCALE, INNER_LOC_SCALE, LOADING_SCALE = 2.5, 1.0, 1.0
# Each variance has one imagined row, whose square is this share of the squared local spread.
COVARIANCE_SHARE, NOISE_SHARE, INNER_NOISE = 0.5, 0.1, 0.2
IMAGINED_ROWS = 1.0
# Without the weak prior, no variance falls below this share of the squared local spread.
FLOOR = 1e-6


def plain_layout(encoding: Encoding, covariance: str) -> Layout:
    dims = {
        "weights": ("component",),
        "loc": ("component", "column"),
        "covariance": COVARIANCE_AXES[covariance],
    }
    columns = dict.fromkeys(("column", "other_column"), encoding.columns)
    return Layout(dims, {"component": encoding.components, **columns})


def deep_layout(
    encoding: Encoding, n_components: tuple[int, ...], n_factors: tuple[int, ...]
) -> Layout:
    dims: dict[str, tuple[str, ...]] = {}
    coords: dict[str, tuple[Hashable, ...]] = {"column": encoding.columns}
    above = "column"
    for number, (count, depth) in enumerate(zip(n_components, n_factors, strict=True), 1):
        component, factor = f"component_{number}", f"factor_{number}"
        coords |= {component: tuple(range(count)), factor: tuple(range(depth))}
        axes = ((component,), (component, above), (component, above, factor), (component, above))
        dims |= zip(layer_names(number), axes, strict=True)
        above = factor
    return Layout(dims, coords | {"component_1": encoding.components})


def _given(choices: Choices, name: str) -> tuple[str, Any, np.ndarray]:
    return name, choices.prior(name), choices.held(name)


def _normal(choices: Choices, name: str, center: Any, spread: Any, scale: float) -> Elementwise:
    name, prior, fixed = _given(choices, name)
    center, spread = (np.full(fixed.shape, part, float) for part in (center, spread))
    weak = normal(center, scale * spread)
    return Elementwise.build(name, prior, fixed, weak, center=center, spread=spread)


def _floor(encoding: Encoding) -> np.ndarray:
    return FLOOR * encoding.local**2 + 1e-14 * encoding.spread**2


def plain_parameters(choices: Choices, encoding: Encoding, covariance: str) -> dict[str, Parameter]:
    scales = {
        "unit": encoding.spread**2,
        "typical": COVARIANCE_SHARE * encoding.local**2,
        "floor": _floor(encoding),
    }
    build: Any = variances
    if covariance == "spherical":
        scales = {name: value.mean() for name, value in scales.items()}
    elif covariance != "diagonal":
        build, scales["unit"] = Covariances.build, encoding.spread
    return {
        "weights": Simplex.build(*_given(choices, "weights")),
        "loc": _normal(choices, "loc", encoding.center, encoding.spread, LOC_SCALE),
        "covariance": build(*_given(choices, "covariance"), count=IMAGINED_ROWS, **scales),
    }


def deep_parameters(choices: Choices, encoding: Encoding, n_layers: int) -> dict[str, Parameter]:
    parameters: dict[str, Parameter] = {}
    center, spread, loc_scale = encoding.center, encoding.spread, LOC_SCALE
    typical, floor = NOISE_SHARE * encoding.local**2, _floor(encoding)
    for number in range(1, n_layers + 1):
        weights, loc, loadings, noise = layer_names(number)
        parameters |= {
            weights: Simplex.build(*_given(choices, weights)),
            loc: _normal(choices, loc, center, spread, loc_scale),
            loadings: _normal(choices, loadings, 0, spread[:, None], LOADING_SCALE),
            noise: variances(
                *_given(choices, noise),
                unit=spread**2,
                typical=typical,
                count=IMAGINED_ROWS,
                floor=floor,
            ),
        }
        center, spread, loc_scale = np.zeros(1), np.ones(1), INNER_LOC_SCALE
        typical, floor = np.full(1, INNER_NOISE), np.full(1, FLOOR)
    return parameters
