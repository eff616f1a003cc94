"""Mixtures by brute force, with SciPy: one path and one row at a time."""

import itertools

import numpy as np
from scipy.special import logsumexp
from scipy.stats import multivariate_normal


def joint_gaussians(values):
    """Per path: its components, weight, and the mean and covariance of (row, factors, ...)."""
    if "loc" in values:
        count, size = values["loc"].shape
        covariance = np.asarray(values["covariance"])
        for k in range(count):
            own = covariance if covariance.shape == (size, size) != (count, size) else covariance[k]
            matrix = own if np.ndim(own) == 2 else np.eye(size) * own
            yield (k,), values["weights"][k], values["loc"][k], matrix
        return
    layers = range(1, len(values) // 4 + 1)
    for path in itertools.product(*(range(len(values[f"weights_{i}"])) for i in layers)):
        depth = values[f"loadings_{len(path)}"].shape[-1]
        weight, mean, covariance = 1.0, np.zeros(depth), np.eye(depth)
        for i, k in reversed(list(zip(layers, path, strict=True))):
            slopes = values[f"loadings_{i}"]
            slopes = slopes[k] if slopes.ndim == 3 else slopes
            slopes = np.pad(slopes, ((0, 0), (0, len(mean) - slopes.shape[1])))
            cross = slopes @ covariance
            own = cross @ slopes.T + np.diag(values[f"noise_{i}"][k])
            mean = np.concatenate([values[f"loc_{i}"][k] + slopes @ mean, mean])
            covariance = np.block([[own, cross], [cross.T, covariance]])
            weight *= values[f"weights_{i}"][k]
        yield path, weight, mean, covariance


def posterior(values, y):
    """Per row: the log density, each path's probability, and the mean of (row, factors, ...)."""
    paths, results = list(joint_gaussians(values)), []
    for row in np.asarray(y, float):
        seen, terms, means = np.flatnonzero(~np.isnan(row)), [], []
        for _, weight, mean, covariance in paths:
            own = covariance[np.ix_(seen, seen)]
            density = multivariate_normal.logpdf(row[seen], mean[seen], own) if len(seen) else 0
            terms.append(np.log(weight) + density if weight else -np.inf)
            means.append(mean + covariance[:, seen] @ np.linalg.solve(own, row[seen] - mean[seen]))
        shares = np.exp(terms - logsumexp(terms))
        results.append((logsumexp(terms), shares, shares @ means))
    return tuple(map(np.array, zip(*results, strict=True)))


def with_gaps(frame, share=0.15, seed=0):
    return frame.mask(np.random.default_rng(seed).random(frame.shape) < share)


def assert_fits(fit):
    """Finite values, weights that sum to 1, positive variances, an objective that never fell."""
    assert all(np.isfinite(value).all() for value in fit.values.values())
    np.testing.assert_allclose(fit.paths["weights"].sum("path"), 1)
    assert (np.linalg.eigvalsh(fit.paths["covariance"]) > 0).all()
    assert np.isfinite(fit.log_likelihood)
    if fit.draws is None:
        assert np.diff(fit.history).min(initial=0) >= -1e-10 * np.abs(fit.history).max()


def assert_same(a, b, tolerance=1e-6):
    for name, value in a.values.items():
        np.testing.assert_allclose(value, b.values[name], rtol=tolerance, atol=tolerance)
