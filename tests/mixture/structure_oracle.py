"""mclust's covariance structures from their definition: plant them, and check them."""

import numpy as np
from scipy.stats import ortho_group


def planted(code, count, size, rng, spread=0.5):
    """Matrices ``volume * D A D'`` that share exactly what the code says."""

    def draws(letter, draw):
        return [draw() for _ in range(count)] if letter == "V" else [draw()] * count

    def shape():
        logs = rng.permutation(np.linspace(-1, 1, size)) + spread * rng.normal(size=size) / 2
        return np.exp(logs - logs.mean()) if code[1] != "I" else np.ones(size)

    def axes():
        return ortho_group.rvs(size, random_state=rng) if code[2] != "I" else np.eye(size)

    volumes = draws(code[0], lambda: np.exp(spread * rng.normal()))
    parts = zip(volumes, draws(code[1], shape), draws(code[2], axes), strict=True)
    return np.array([volume * (axes * shape) @ axes.T for volume, shape, axes in parts])


def rows(matrices, n_rows, rng, distance=7.0):
    """Rows of equally likely clusters with these covariances, and their labels."""
    count, size, _ = matrices.shape
    labels = rng.integers(count, size=n_rows)
    noise = np.linalg.cholesky(matrices)[labels] @ rng.normal(size=(n_rows, size, 1))
    return distance * labels[:, None] / size**0.5 + noise[..., 0], labels


def assert_has_structure(matrices, code, tolerance=1e-7):
    def assert_equal(values):
        np.testing.assert_allclose(values, 0 * values + values[0], tolerance, tolerance)

    size, eigenvalues = matrices.shape[-1], np.linalg.eigvalsh(matrices)
    assert (eigenvalues > 0).all()
    volumes = np.exp(np.log(eigenvalues).mean(1))
    unit = matrices / volumes[:, None, None]
    if code[0] == "E":
        assert_equal(np.log(volumes))
    if code[1] == "I":
        assert_equal(np.array([np.eye(size), *unit]))
    if code[1] == "E":
        assert_equal(np.linalg.eigvalsh(unit) if code[2] == "V" else unit)
    if code[2] == "I":
        assert not (matrices * (1 - np.eye(size))).any()
    if code[2] == "E":
        # Symmetric matrices have the same axes exactly if they commute.
        assert_equal(unit @ unit[0] - unit[0] @ unit)


def n_covariance_parameters(code, k, d):
    """What mclust counts, for k components and d columns."""
    whole = d * (d + 1) // 2
    return {
        "EII": 1,
        "VII": k,
        "EEI": d,
        "VEI": k + d - 1,
        "EVI": k * d - k + 1,
        "VVI": k * d,
        "EEE": whole,
        "VEE": whole + k - 1,
        "EVE": whole + (k - 1) * (d - 1),
        "VVE": whole + (k - 1) * d,
        "EEV": k * whole - (k - 1) * d,
        "VEV": k * whole - (k - 1) * (d - 1),
        "EVV": k * whole - (k - 1),
        "VVV": k * whole,
    }[code]
