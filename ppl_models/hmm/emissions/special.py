"""Families that need more than one entry: angles, and those over several columns."""

import math
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from ppl_models.core.parameters import Values
from ppl_models.core.parameters.covariances import whitener
from ppl_models.execution.parts import Parts
from ppl_models.hmm.emissions.arguments import Profile
from ppl_models.hmm.emissions.family import Family, Observed
from ppl_models.tables import columns


def _wrapped(angle: Any, center: Any = 0.0) -> Any:
    return (angle - center + np.pi) % (2 * np.pi) + center - np.pi


def _by_direction(part: Observed) -> np.ndarray:
    y = part[0]
    return np.histogram(_wrapped(y[~np.isnan(y)]), 72, (-np.pi, np.pi))[0]


class VonMises(Family):
    def profile(self, parts: Parts, symbols: tuple[Hashable, ...]) -> Profile:
        """``center`` is opposite the direction in which the data is sparsest."""
        directions = np.linspace(-np.pi, np.pi, 72, endpoint=False)
        counts = parts.total(_by_direction)
        density = np.exp(4 * np.cos(directions[:, None] - directions)) @ counts
        profile = Profile(
            center=float(_wrapped(directions[density.argmin()] + np.pi)) if counts.any() else 0.0
        )
        return replace(profile, typical={"loc": profile.center, "concentration": 2.0})

    def features(self, y: np.ndarray, given: Values, profile: Profile) -> np.ndarray:
        return np.nan_to_num(np.hstack([np.cos(y), np.sin(y)]))

    def guess(
        self, y: np.ndarray, weights: np.ndarray, given: Values, profile: Profile, rng: Any
    ) -> Values:
        cosine, sine = (
            weights.T @ self.features(y, given, profile) / (weights.sum(0)[:, None] + 1)
        ).T
        length = np.hypot(cosine, sine).clip(0.05, 0.99)
        return {
            "loc": _wrapped(np.arctan2(sine, cosine), profile.center),
            "concentration": length * (2 - length**2) / (1 - length**2),
        }

    def probability_below(self, arguments: Values, y: Array) -> Array:
        """From minus pi, by the distribution's Fourier series, or a normal where that is
        too long.
        """
        loc, concentration = arguments["loc"], arguments["concentration"]

        def from_mean(angle: Array) -> Array:
            def add(i: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
                order = 80.0 - i
                ratio = 1 / (2 * order / concentration + state[0])
                return ratio, ratio * (jnp.sin(order * angle) / order + state[1])

            series = jax.lax.fori_loop(
                0, 80, add, (jnp.zeros_like(concentration), jnp.zeros_like(angle * concentration))
            )[1]
            narrow = (
                jax.scipy.special.ndtr(2 * jnp.sqrt(concentration) * jnp.sin(_wrapped(angle) / 2))
                - 0.5
            )
            turns = jnp.round((angle - _wrapped(angle)) / (2 * np.pi))
            return jnp.where(concentration < 100, (angle / 2 + series) / np.pi, narrow + turns)

        return (from_mean(_wrapped(y[..., 0]) - loc) - from_mean(-np.pi - loc))[..., None]


class Multinomial(Family):
    """Counts over several columns. Each row's total is taken as given."""

    is_vector = True

    def read(
        self, named: list[pd.Series], given: Values, symbols: tuple[Hashable, ...]
    ) -> np.ndarray:
        y = super().read(named, {}, symbols)
        for column, missing in zip(named, np.isnan(y).T, strict=True):
            partly = missing & ~np.isnan(y).all(1)
            columns.refuse_rows(
                column,
                partly,
                "is missing beside other counts",
                "Fill it in, or mark the whole row missing.",
            )
        return y

    def log_density(self, arguments: Values, y: Array) -> Array:
        y, gammaln = jnp.nan_to_num(y), jax.scipy.special.gammaln
        impossible = (arguments["probs"] == 0) & (y > 0)
        terms = y * jnp.log(jnp.where(arguments["probs"] == 0, 1, arguments["probs"])) - gammaln(
            y + 1
        )
        return jnp.where(impossible.any(-1), -jnp.inf, gammaln(y.sum(-1) + 1) + terms.sum(-1))

    def sample(self, arguments: Values, key: Array) -> Array:
        return jax.random.multinomial(key, arguments["total_count"], arguments["probs"])


class MultivariateNormal(Family):
    """Missing cells are integrated out."""

    is_vector = True

    def log_density(self, arguments: Values, y: Array) -> Array:
        present, covariance = ~jnp.isnan(y), arguments["covariance_matrix"]
        if "partial" in arguments:
            both = present[..., :, None] & present[..., None, :]
            covariance = jnp.where(both, covariance, jnp.eye(y.shape[-1]))
        whiten, log_determinant = whitener(covariance)
        offset = jnp.where(present, jnp.nan_to_num(y) - arguments["loc"], 0)
        squares = (jnp.einsum("...ij,...j->...i", whiten, offset) ** 2).sum(-1)
        return jnp.where(
            present.any(-1),
            -(squares + log_determinant + present.sum(-1) * math.log(2 * math.pi)) / 2,
            0,
        )

    def distribution(self, arguments: Values) -> Any:
        return self.make(arguments["loc"], arguments["covariance_matrix"], validate_args=False)

    def rough(self, mean: np.ndarray, variance: np.ndarray, rng: Any) -> Values:
        return {"loc": mean, "covariance_matrix": variance[:, None] * np.eye(mean.shape[1])}

    def probability_below(self, arguments: Values, y: Array) -> Array:
        scale = jnp.sqrt(jnp.diagonal(arguments["covariance_matrix"], 0, -2, -1))
        return jax.scipy.special.ndtr((y - arguments["loc"]) / scale)
