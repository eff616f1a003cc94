"""Planted Gaussian and deep Gaussian mixtures."""

import numpy as np
import pandas as pd
from scipy.spatial.distance import pdist
from scipy.stats import ortho_group

import ppl_models as ppl
from tests.benchmarks.trust.factors import Planted, damaged
from tests.mixture.structure_oracle import planted


def centres(rng, count, size, distance):
    """Random points, the closest two ``distance`` apart."""
    points = max(rng.normal(size=(5, count, size)), key=lambda each: pdist(each).min())
    return points * distance / pdist(points).min()


def gaussians(rng, factors, count, size, structure):
    """Means and covariance matrices of this structure.

    Rotation stretches the axes by up to 50 and turns them, as far as the structure allows.
    """
    loc = centres(rng, count, size, factors.distance)
    if structure in ("full", "tied"):
        roots = rng.normal(size=(count if structure == "full" else 1, size, size + 2))
        matrices = 0.6 * roots @ roots.mT / (size + 2) + 0.4 * np.eye(size)
    else:
        variances = rng.uniform(0.5, 1.5, (count, size if structure == "diagonal" else 1, 1))
        matrices = variances * np.eye(size)
    linear = np.eye(size)
    if factors.rotation == "rotated":
        if structure != "spherical":
            linear = np.diag(rng.permutation(np.geomspace(1, 50, size)))
        if structure != "diagonal":
            linear = ortho_group.rvs(size, random_state=rng) @ linear
    matrices = np.broadcast_to(linear @ matrices @ linear.T, (count, size, size))
    return loc @ linear.T, matrices


def draw_gaussians(rng, factors, loc, matrices, labels):
    noise = rng.normal(size=(len(labels), loc.shape[1], 1))
    y = loc[labels] + (np.linalg.cholesky(matrices)[labels] @ noise)[..., 0]
    return damaged(y, rng, factors, np.sqrt(np.diagonal(matrices, 0, 1, 2).min(0)))


def _frame(y):
    return pd.DataFrame(y).add_prefix("x")


def gaussian_mixture(count, size, structure):
    def plant(rng, factors):
        weights = factors.shares(rng, count)
        loc, matrices = gaussians(rng, factors, count, size, structure)
        labels = rng.choice(count, factors.n_rows, p=weights)
        covariance = {
            "full": matrices,
            "tied": matrices[0],
            "diagonal": np.diagonal(matrices, 0, 1, 2),
            "spherical": matrices[:, 0, 0],
        }[structure]
        return Planted(
            ppl.GaussianMixture(count, structure),
            _frame(draw_gaussians(rng, factors, loc, matrices, labels)),
            {"weights": weights, "loc": loc, "covariance": covariance},
        )

    return plant


def structured_mixture(count, size, code):
    """One of mclust's codes. Rotation stretches and turns the axes as far as the code allows."""

    def plant(rng, factors):
        weights, matrices = factors.shares(rng, count), planted(code, count, size, rng, 0.3)
        linear = np.eye(size)
        if factors.rotation == "rotated":
            if code[2] == "E":
                linear = np.linalg.eigh(matrices[0])[1].T
            if code[1] != "I" and code[1:] != "EV":
                linear = rng.permutation(np.geomspace(1, 50, size))[:, None] * linear
            if code[2] != "I":
                linear = ortho_group.rvs(size, random_state=rng) @ linear
        loc = centres(rng, count, size, 1.3 * factors.distance) @ linear.T
        matrices = linear @ matrices @ linear.T
        labels = rng.choice(count, factors.n_rows, p=weights)
        covariance = np.diagonal(matrices, 0, 1, 2) if code[2] == "I" else matrices
        return Planted(
            ppl.GaussianMixture(count, code),
            _frame(draw_gaussians(rng, factors, loc, matrices, labels)),
            {"weights": weights, "loc": loc, "covariance": covariance},
        )

    return plant


def deep_mixture(counts, depths, size, own_share=1.0):
    """Loadings and inner layers are known only up to a change of factors, and are not scored.

    ``own_share`` of a loading's variance is its component's own. With none, the model shares them.
    """

    def plant(rng, factors):
        truth, widths = {}, (size, *depths)
        y = rng.normal(size=(factors.n_rows, depths[-1]))
        for layer in range(len(counts), 0, -1):
            count, above, below = counts[layer - 1], widths[layer - 1], widths[layer]
            weights = factors.shares(rng, count) if layer == 1 else rng.dirichlet([20] * count)
            loc = centres(rng, count, above, 1.5 * factors.distance if layer == 1 else 3.0)
            loadings = rng.normal(0, 0.7, (count, above, below))
            if own_share < 1:
                common = rng.normal(0, 0.7, (above, below))
                loadings = np.sqrt(1 - own_share) * common + np.sqrt(own_share) * loadings
            noise = rng.uniform(0.2, 0.5, (count, above)) / layer
            labels = rng.choice(count, len(y), p=weights)
            y = rng.normal(
                loc[labels] + (loadings[labels] @ y[..., None])[..., 0], np.sqrt(noise[labels])
            )
            loadings = loadings if own_share else loadings[0]
            values = {"weights": weights, "loc": loc, "loadings": loadings, "noise": noise}
            truth |= {f"{name}_{layer}": value for name, value in values.items()}
        return Planted(
            ppl.DeepGaussianMixture(counts, depths, loadings="pooled" if own_share else "shared"),
            _frame(damaged(y, rng, factors, np.sqrt(truth["noise_1"].min(0)))),
            truth,
            ("weights_1", "noise_1", *(["loc_1"] if len(counts) == 1 else [])),
        )

    return plant
