"""Regression coefficients: standardised inside, reported per unit of the user's columns."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Bool, Float

from ppl_models.core.arrays import Numbers, namespace, static
from ppl_models.core.parameters import priors
from ppl_models.core.parameters.base import Parameter, centre, mirror_for, reflect
from ppl_models.core.parameters.sites import StandardisedNormal
from ppl_models.regression.formulas import Design

WEAK_SCALE = 2.5


def intercept_shift(
    center: Float[Numbers, "term 1"], value: Float[Numbers, "... term outcome"]
) -> Numbers:
    """What centring the covariates adds to the intercept."""
    return (np.arange(len(center))[:, None] == 0) * (center * value).sum(-2, keepdims=True)


@dataclass(frozen=True, eq=False)
class RegressionCoefficients(Parameter):
    """Coefficients per unit of the user's terms, for a design that is standardised.

    The design matrix is ``(term - center) / scale``. The ``weak`` prior is normal on the
    coordinates. A user's applies to the reported values.
    """

    center: Float[np.ndarray, "term 1"]
    scale: Float[np.ndarray, "term 1"]
    prior: dist.Distribution | None
    _: KW_ONLY
    weak: bool = static()

    @staticmethod
    def _common_fields(
        name: str, prior: priors.Prior, fixed: np.ndarray, movable: np.ndarray, design: Design
    ) -> dict[str, Any]:
        return {
            "fixed": fixed,
            "movable": movable,
            "index": np.flatnonzero(movable),
            "center": design.center[:, None],
            "scale": design.scale[:, None],
            "prior": priors.chosen(name, prior, priors.normal(0.0, WEAK_SCALE), fixed.shape),
            "weak": prior == "weak",
        }

    @property
    def is_flat(self) -> bool:
        return self.prior is None

    def distribution(self) -> dist.Distribution | None:
        if self.weak:
            return StandardisedNormal(self)
        return None if self.prior is None else self.on_free_entries(self.prior)

    def log_prior(self, value: Numbers) -> Numbers:
        if self.prior is None:
            return 0.0
        if not self.weak:
            return self._given_log_prior(self.prior, value)
        terms = self.prior.log_prob(self._as_value(self.to_grid(value)))
        return jnp.where(self._as_value(self.movable), terms, 0).sum()

    def _given_log_prior(self, prior: dist.Distribution, value: Numbers) -> Numbers:
        return jnp.where(self.varies, prior.log_prob(value), 0).sum()

    def sample(self, key: jax.Array) -> jax.Array:
        if self.prior is None or self.weak:
            return self.constrain(WEAK_SCALE * jax.random.normal(key, (self.size,)))
        return self._given_sample(self.prior, key)

    def _given_sample(self, prior: dist.Distribution, key: jax.Array) -> jax.Array:
        return jnp.where(self.varies, priors.draw(prior, key, self.shape), self.fixed)

    def describe(self) -> str:
        if self.weak:
            return f"{self._weak_normal()} per sd of each covariate"
        return priors.describe_distribution(self.prior or "flat")

    def _weak_normal(self) -> str:
        return priors.describe("Normal", loc=0, scale=WEAK_SCALE)

    def standardised(self, value: Numbers) -> Numbers:
        """The coefficients ``[..., term, outcome]`` of the standardised design matrix."""
        return value * self.scale + intercept_shift(self.center, value)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Coefficients(RegressionCoefficients):
    """Multinomial-logit coefficients ``[..., term, outcome]``.

    Adding a constant to a term's coefficients changes no probability, so each term either is zero
    at the ``reference`` outcome or sums to zero over its ``balanced`` outcomes.
    """

    allowed: Bool[np.ndarray, "*row outcome"]
    reference: Bool[np.ndarray, "*row term outcome"]
    balanced: Bool[np.ndarray, "*row term outcome"]
    mirror: Float[np.ndarray, "*row term outcome"]

    @classmethod
    def build(
        cls,
        name: str,
        prior: priors.Prior,
        fixed: np.ndarray,
        design: Design,
        *,
        allowed: Bool[np.ndarray, "*row outcome"],
        reference: Bool[np.ndarray, "*row outcome"] | None = None,
    ) -> "Coefficients":
        """Build the parameter. Coefficients of outcomes that are not ``allowed`` are zero."""
        open_to = np.broadcast_to(allowed[..., None, :], fixed.shape)
        if reference is None:
            pinned = np.zeros(fixed.shape, bool)
            balanced = open_to & (np.isnan(fixed) | ~open_to).all(-1, keepdims=True)
        else:
            pinned = reference[..., None, :] & (np.isnan(fixed) | (fixed == 0))
            balanced = np.zeros(fixed.shape, bool)
        alone = balanced & (balanced.sum(-1, keepdims=True) == 1)
        fixed = np.where(pinned | ~open_to | alone, 0, fixed)
        mirror, moving = mirror_for(balanced)
        movable = np.where(balanced, moving, np.isnan(fixed)).reshape(
            -1, fixed.shape[-2] * fixed.shape[-1]
        )
        common = cls._common_fields(name, prior, fixed, movable, design)
        return cls(**common, allowed=allowed, reference=pinned, balanced=balanced, mirror=mirror)

    def reported(self, standardised: Numbers) -> Numbers:
        """The inverse of `standardised`."""
        value = standardised / self.scale
        return value - intercept_shift(self.center, value)

    def identified(self, value: Numbers) -> Numbers:
        """Coefficients with any reference outcome, re-expressed with this parameter's."""
        return centre(value - (value * self.reference).sum(-1, keepdims=True), self.balanced)

    def from_grid(self, grid: Numbers) -> Numbers:
        xp = namespace(grid, self.fixed)
        value = xp.where(
            self.varies, reflect(self._as_value(grid), self.mirror) / self.scale, self.fixed
        )
        return xp.where(self.varies, value - intercept_shift(self.center, value), self.fixed)

    def to_grid(self, value: Numbers) -> Numbers:
        return (
            self._as_grid(reflect(self.identified(self.standardised(value)), self.mirror))
            * self.movable
        )

    def pack(self, value: Numbers) -> Numbers:
        # A quarter of a logit is about a change in probability, like other packed values.
        return self.standardised(value) / 4

    def unpack(self, packed: Numbers) -> Numbers:
        return self.from_grid(self.to_grid(self.reported(4 * packed)))

    def _given_log_prior(self, prior: dist.Distribution, value: Numbers) -> Numbers:
        if isinstance(prior, priors.Ridge):
            return prior.log_prob(self.standardised(value)).sum()
        return super()._given_log_prior(prior, value)

    def distribution(self) -> dist.Distribution | None:
        return None if isinstance(self.prior, priors.Ridge) else super().distribution()

    def _given_sample(self, prior: dist.Distribution, key: jax.Array) -> jax.Array:
        if isinstance(prior, priors.Ridge):
            return self.unpack(prior.sample(key, self.shape) / 4)
        return centre(super()._given_sample(prior, key), self.balanced)

    def at_boundary(self, value: np.ndarray) -> np.ndarray:
        return self.varies & (np.abs(self.standardised(value)) > 15) & (not self.weak)
