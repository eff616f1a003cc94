"""The scale of a regression, estimated so that a label with few rows cannot fit them exactly.

A label with no more rows than terms has no residuals, and the joint mode of its coefficients and
its scale is then a spike at zero. The posterior has none, because few values of the coefficients
fit so closely: integrating p of them out multiplies the likelihood by the scale to the power p.
The point engines include that factor, as restricted maximum likelihood does. A regression with
random effects goes without it, as its estimate is that of the effects' marginal likelihood.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ppl_models.core.arrays import Numbers
from ppl_models.core.parameters import Elementwise, Parameter, priors
from ppl_models.regression.formulas import Design


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, kw_only=True)
class ResidualScale(Elementwise):
    """The scale about a location with ``n_terms`` coefficients. Samplers see the plain prior."""

    n_terms: Float[np.ndarray, " label"]

    def _restriction(self, value: Numbers) -> Numbers:
        return jnp.where(self.varies, self.n_terms * jnp.log(value / self.unit), 0).sum(-1)

    def log_prior(self, value: Numbers) -> Numbers:
        return self.full_log_prior(value) + self._restriction(value)

    def full_log_prior(self, value: Numbers) -> Numbers:
        return Elementwise.log_prior(self, value)

    def site_log_jacobian(self, grid: Numbers) -> Numbers:
        return Elementwise.log_jacobian(self, grid)

    def log_jacobian(self, grid: Numbers) -> Numbers:
        return self.site_log_jacobian(grid) - self._restriction(self.from_grid(grid))


def restricted(scale: Parameter, coefficients: Parameter, design: Design) -> Parameter:
    """The ``scale`` as a `ResidualScale`, if each label has its own and its prior is weak."""
    is_weak = type(scale) is Elementwise and isinstance(scale.prior, priors.ShiftedGamma)
    if not is_weak or len(scale.shape) > 1 or len(design.terms) == 1:
        return scale
    # Terms that the labels share are free only in the first, and a smooth's have their own prior.
    is_free = coefficients.movable.reshape(len(scale.fixed), -1)
    is_own = is_free & is_free[-1] & ~design.is_basis
    return ResidualScale(**vars(scale), n_terms=is_own.sum(1, dtype=float))
