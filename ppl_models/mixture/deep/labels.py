"""The changes of a mixture's parameters that leave its likelihood as it is, and how to undo them.

Any layer's components may be permuted. The deepest factors may be rotated, separately in each
component with loadings of its own. Other factors must keep the next layer's noise diagonal, so they
may only be permuted, negated, scaled and shifted, in all components alike.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import numpyro.distributions as dist
from jaxtyping import Float

from ppl_models.core.parameters import Choices, Parameter, Values
from ppl_models.execution.mapping import one_draw
from ppl_models.mixture.deep.layers import (
    Layer,
    for_each_component,
    layer_names,
    layers_of,
    paths_of,
)
from ppl_models.mixture.deep.pooling import PooledLoadings
from ppl_models.mixture.labels import Components


def _matrices(loadings: np.ndarray) -> Float[np.ndarray, "draw matrix column factor"]:
    """Draws of a layer's loadings, with one matrix if its components share them."""
    return loadings.reshape(len(loadings), -1, *loadings.shape[-2:])


def _layer_draws(draws: Values, number: int) -> Layer:
    weights, loc, loadings, noise = (draws[name] for name in layer_names(number))
    return for_each_component(weights, loc, _matrices(loadings), noise)


def factor_moments(draws: Values, number: int) -> tuple[np.ndarray, np.ndarray]:
    """The mean ``[draw, factor]`` and covariance of layer ``number``'s factors over all paths."""
    if f"loc_{number + 1}" not in draws:
        n_draws, *_, n_factors = draws[f"loadings_{number}"].shape
        return np.zeros((n_draws, n_factors)), np.tile(np.eye(n_factors), (n_draws, 1, 1))
    weights, loc, loadings, noise = _layer_draws(draws, number + 1)
    mean, covariance = factor_moments(draws, number + 1)
    centres = loc + (loadings @ mean[:, None, :, None])[..., 0]
    mean = np.einsum("dk,dkf->df", weights, centres)
    offsets = (centres - mean[:, None])[..., None]
    each = loadings @ covariance[:, None] @ loadings.mT + offsets * offsets.mT
    return mean, np.einsum("dk,dkfg->dfg", weights, each + noise[..., None] * np.eye(len(mean.T)))


def _probes(size: int) -> Float[np.ndarray, "column 2"]:
    """Return two fixed random directions, along which to compare covariance matrices."""
    return np.random.default_rng(0).standard_normal((size, 2)) / np.sqrt(size)


def describe_layer(
    draws: Values, number: int, center: np.ndarray, sd: np.ndarray
) -> Float[np.ndarray, "draw label feature"]:
    """Return features of each component that do not depend on how the factors are oriented.

    They are its mean and sds, standardised by ``center`` and ``sd``; its covariances along the
    `_probes`; and the root of its weight.
    """
    weights, loc, loadings, noise = _layer_draws(draws, number)
    mean, covariance = factor_moments(draws, number)
    loadings = loadings / sd[:, None]
    centres = (loc - center) / sd + (loadings @ mean[:, None, :, None])[..., 0]
    with_factors = loadings @ covariance[:, None]
    sds = np.sqrt((with_factors * loadings).sum(-1) + noise / sd**2)
    covariances = (with_factors @ (loadings.mT @ _probes(len(sd)))).reshape(*weights.shape, -1)
    return np.concatenate([centres, sds, covariances, np.sqrt(weights)[..., None]], -1)


def is_rotatable(
    number: int, n_layers: int, parameters: Mapping[str, Parameter], choices: Choices
) -> bool:
    """Whether no prior or fixed entry favours one direction of a layer's factors."""

    def is_isotropic(name: str) -> bool:
        prior = choices.prior(name)
        if not parameters[name].varies.all():
            return False
        if isinstance(prior, str):
            return True
        if prior.batch_shape:
            return False
        return name.startswith("noise") or (
            isinstance(prior, dist.Normal) and float(prior.loc) == 0
        )

    if number == n_layers:
        return is_isotropic(f"loadings_{number}")
    affected = [f"loadings_{number}", *layer_names(number + 1)[1:]]
    return bool(parameters[f"loc_{number}"].varies.all()) and all(map(is_isotropic, affected))


def _change_factors(
    draws: Values, number: int, order: np.ndarray, scale: np.ndarray, shift: np.ndarray
) -> Values:
    """Replace inner factors ``z`` by ``scale * z[order] + shift``; each is ``[draw, factor]``."""
    _, loc, loadings, _ = layer_names(number)
    _, inner_loc, inner_loadings, inner_noise = layer_names(number + 1)
    order, scale, shift = order[:, None], scale[:, None], shift[:, None]
    slopes = np.take_along_axis(_matrices(draws[loadings]), order[:, None], -1) / scale[:, None]
    rows = np.take_along_axis(_matrices(draws[inner_loadings]), order[..., None], 2)
    return draws | {
        loadings: slopes.reshape(draws[loadings].shape),
        loc: draws[loc] - (slopes * shift[:, None]).sum(-1),
        inner_loc: scale * np.take_along_axis(draws[inner_loc], order, 2) + shift,
        inner_loadings: (scale[..., None] * rows).reshape(draws[inner_loadings].shape),
        inner_noise: scale**2 * np.take_along_axis(draws[inner_noise], order, 2),
    }


def _signs(loadings: Float[np.ndarray, "... column factor"]) -> Float[np.ndarray, "... factor"]:
    """Return the signs that make each factor's large loadings mostly positive."""
    return np.where((loadings**3).sum(-2) < 0, -1.0, 1.0)


@dataclass(frozen=True, eq=False, kw_only=True)
class DeepLabels(Components):
    """All layers' symmetries. As `Permutations` it is the first layer's, which are the clusters.

    ``rotatable`` says for each layer whether its priors and fixed entries leave the factors free.
    ``column_sd`` makes the first layer's loadings scale-free.
    """

    layers: tuple[Components, ...]
    rotatable: tuple[bool, ...]
    column_sd: Float[np.ndarray, " column"]

    def _loadings(self, draws: Values, number: int) -> np.ndarray:
        return _matrices(draws[f"loadings_{number}"]) / (
            self.column_sd[:, None] if number == 1 else 1
        )

    def _rotated(self, draws: Values, rotation: np.ndarray) -> Values:
        name = f"loadings_{len(self.layers)}"
        return draws | {name: (_matrices(draws[name]) @ rotation).reshape(draws[name].shape)}

    def canonical(self, values: Values) -> Values:
        """Order the components and orient the factors, keeping the scale that the prior chose."""
        for number, components in enumerate(self.layers, 1):
            draws = one_draw(components.canonical(values))
            loadings = self._loadings(draws, number)
            if self.rotatable[number - 1] and number == len(self.layers):
                if isinstance(self.parameters[f"loadings_{number}"], PooledLoadings):
                    # Their prior changes unless they all turn together.
                    loadings = loadings.reshape(1, 1, -1, loadings.shape[-1])
                axes = np.linalg.eigh(loadings.mT @ loadings)[1][..., ::-1]
                draws = self._rotated(draws, axes * _signs(loadings @ axes)[..., None, :])
            elif self.rotatable[number - 1]:
                stacked = loadings.reshape(-1, loadings.shape[-1])
                order = np.argsort(-(stacked**2).sum(0), kind="stable")[None]
                draws = _change_factors(draws, number, order, _signs(stacked)[order], 0.0 * order)
            values = {name: value[0] for name, value in draws.items()}
        return values

    def align(self, draws: Values, pivot: Values) -> tuple[Values, np.ndarray]:
        """Match each layer to the pivot's. Inner factors also get the pivot's means and sds."""
        n_draws = len(draws["loc_1"])
        orders, targets = np.zeros((n_draws, 0), int), one_draw(pivot)
        for number, components in enumerate(self.layers, 1):
            draws, own = components.align(draws, pivot)
            orders = np.hstack([orders, orders.shape[1] + own])
            if not self.rotatable[number - 1]:
                continue
            match = self._rotate if number == len(self.layers) else self._match_factors
            draws = match(draws, targets, self._loadings(targets, number), number)
            for _ in range(2 if n_draws >= 20 else 0):
                draws = match(draws, targets, self._loadings(draws, number).mean(0), number)
        return draws, orders

    def _rotate(self, draws: Values, pivot: Values, target: np.ndarray, number: int) -> Values:
        left, _, right = np.linalg.svd(self._loadings(draws, number).mT @ target)
        return self._rotated(draws, left @ right)

    def _match_factors(
        self, draws: Values, pivot: Values, target: np.ndarray, number: int
    ) -> Values:
        from scipy.optimize import linear_sum_assignment

        (mean, covariance), (goal, goal_covariance) = (
            factor_moments(values, number) for values in (draws, pivot)
        )
        sd, goal_sd = (np.sqrt(np.diagonal(c, 0, 1, 2)) for c in (covariance, goal_covariance))
        agreement = (target.mT @ self._loadings(draws, number)).sum(1)
        agreement *= goal_sd[..., None] * sd[:, None]
        order = np.array([linear_sum_assignment(-np.abs(matrix))[1] for matrix in agreement])
        flipped = np.take_along_axis(agreement, order[..., None], 2)[..., 0] < 0
        scale = np.where(flipped, -goal_sd, goal_sd) / np.take_along_axis(sd, order, 1)
        shift = goal - scale * np.take_along_axis(mean, order, 1)
        return _change_factors(draws, number, order, scale, shift)

    def distances(self, points: Sequence[Values], pivot: Values) -> Float[np.ndarray, " point"]:
        """Compare the paths' Gaussians, since different parameters can give the same ones."""
        wanted = self._describe_paths(pivot)

        def distance(point: Values) -> float:
            gaps = np.array([np.abs(wanted - path).max(1) for path in self._describe_paths(point)])
            return float(max(gaps.min(0).max(), gaps.min(1).max()))

        return np.array([distance(point) for point in points])

    def _describe_paths(self, values: Values) -> Float[np.ndarray, "path feature"]:
        paths = paths_of(layers_of(values, "deep"))
        loadings, probes = paths.loadings / self.column_sd[:, None], _probes(len(self.column_sd))
        sds = np.sqrt((loadings**2).sum(-1) + paths.noise / self.column_sd**2)
        covariances = (loadings @ (loadings.mT @ probes)).reshape(len(sds), -1)
        return np.column_stack(
            [np.exp(paths.log_weight / 2), paths.mean / self.column_sd, sds, covariances]
        )
