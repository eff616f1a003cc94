"""Coefficients of a linear predictor whose value is an angle."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from ppl_models.core.arrays import Numbers, namespace
from ppl_models.core.circular import Angles, whole_turns
from ppl_models.core.parameters import priors
from ppl_models.core.parameters.angles import Wrapped
from ppl_models.core.parameters.sites import CircularRegressionPrior
from ppl_models.regression.formulas import INTERCEPT, Design
from ppl_models.regression.slopes import Slopes


def _are_indicators(design: Design) -> Bool[np.ndarray, " term"]:
    """Which centred terms hold only zeros and ones.

    With k ones among n rows, the mean is k / n and the variance is mean (1 - mean) n / (n - 1).
    The moments of other columns do not give whole numbers for both n and k.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        n_rows = np.round(1 / (1 - design.center * (1 - design.center) / design.scale**2))
        share = np.round(design.center * n_rows) / n_rows
        variance = share * (1 - share) * n_rows / (n_rows - 1)
    return (
        (share > 0)
        & (share < 1)
        & np.isclose(share, design.center, 1e-10, 0)
        & np.isclose(variance, design.scale**2, 1e-10, 0)
    )


def _are_baselines(design: Design) -> Bool[np.ndarray, " term"]:
    """The intercept, or without one the levels of the first factor, which take its place."""
    if INTERCEPT in design.terms:
        return np.equal(design.terms, INTERCEPT)
    for factor in (*design.levels, *design.coded_levels):
        labels = design.levels.get(factor) or design.coded_levels[factor]
        levels = np.isin(design.terms, [f"{factor}[{label}]" for label in labels])
        if levels.any():
            return levels
    return np.zeros(len(design.terms), bool)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, kw_only=True)
class AngleSlopes(Slopes):
    """Coefficients ``[state, term]``, of which the intercept and those of indicators are angles.

    Adding a turn to one of these changes no row's direction. Their coordinates are in radians, and
    their weak prior is uniform. The other terms are ordinary `Slopes`.
    """

    is_baseline: Bool[np.ndarray, " term"]
    is_angle: Bool[np.ndarray, " term"]
    middle: Float[np.ndarray, " term"]
    wrapped: Wrapped

    @classmethod
    def on_circle(
        cls,
        name: str,
        prior: priors.Prior,
        fixed: np.ndarray,
        design: Design,
        center: float,
        middle: float,
    ) -> "AngleSlopes":
        """Build the parameter. ``center`` is a direction typical of the data.

        Baselines are reported within half a turn of ``middle``.
        """
        plain = Slopes.build(name, prior, fixed, design, 0.0, 1.0)
        is_baseline = _are_baselines(design)
        return cls(
            **vars(replace(plain, origin=center * is_baseline[:, None])),
            is_baseline=is_baseline,
            is_angle=is_baseline | _are_indicators(design),
            middle=middle * is_baseline,
            wrapped=Wrapped()
            if isinstance(prior, str)
            else Wrapped.of(priors.entry_by_entry(name, prior, fixed.shape)),
        )

    @property
    def angles(self) -> Angles:
        entries = self.varies & self.is_angle
        periodic = np.flatnonzero(entries.ravel()[self.index])
        return Angles(entries, periodic, self.middle, self._covariate_means)

    def same(self, value: np.ndarray, other: np.ndarray, tolerance: float) -> np.ndarray:
        turns = np.where(self.is_angle, np.nan_to_num(whole_turns(value, other)), 0)
        return super().same(value - turns, other, tolerance)

    @property
    def _covariate_means(self) -> Float[Numbers, " term"]:
        return self.center[:, 0] * ~self.is_angle

    @property
    def _per_unit(self) -> Float[Numbers, " term"]:
        return namespace(self.scale).where(self.is_angle, 1, self.scale[:, 0])

    def _intercept_shift(self, value: Numbers) -> Numbers:
        is_first = np.arange(self.shape[-1]) == 0
        return is_first * (value * self._covariate_means).sum(-1, keepdims=True)

    def from_grid(self, grid: Numbers) -> Numbers:
        xp = namespace(grid, self.fixed)
        value = xp.where(self.varies, self.origin[:, 0] + grid / self._per_unit, self.fixed)
        return xp.where(self.varies, value - self._intercept_shift(value), self.fixed)

    def to_grid(self, value: Numbers) -> Numbers:
        offsets = value + self._intercept_shift(value) - self.origin[:, 0]
        return offsets * self._per_unit * self.movable

    def pack(self, value: Numbers) -> Numbers:
        """Pairs on a last axis: an angle's unit vector, or 1 and an ordinary coordinate."""
        xp, grid = namespace(value, self.fixed), self.to_grid(value)
        pair = xp.where(self.is_angle, xp.cos(grid), 1), xp.where(self.is_angle, xp.sin(grid), grid)
        return xp.stack(pair, -1)

    def unpack(self, packed: Numbers) -> Numbers:
        xp, across, up = namespace(packed, self.fixed), packed[..., 0], packed[..., 1]
        return self.from_grid(xp.where(self.is_angle, xp.arctan2(up, across), up))

    def log_prior(self, value: Numbers) -> Numbers:
        if self.prior is None:
            return 0.0
        ordinary = self.to_grid(value) if self.weak else value
        ordinary = jnp.where(self.is_angle, self.prior.support.feasible_like(value), ordinary)
        terms = jnp.where(
            self.is_angle, self.wrapped.log_prob(value), self.prior.log_prob(ordinary)
        )
        return jnp.where(self.varies, terms, 0).sum()

    def distribution(self) -> CircularRegressionPrior:
        return CircularRegressionPrior(self)

    def sample(self, key: jax.Array) -> jax.Array:
        keys = jax.random.split(key)
        angles = priors.draw(self.wrapped, keys[0], self.shape)
        return jnp.where(self.varies & self.is_angle, angles, super().sample(keys[1]))

    def describe(self) -> str:
        slopes = super().describe()
        return f"{self.wrapped.describe()}; slopes {slopes}" if self.weak else slopes
