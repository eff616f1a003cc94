"""Semi-Markov stays: their parameters, and what they ask of the moves between states."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jaxtyping import Bool, Complex, Float
from scipy import special

from ppl_models.core.arrays import IMPOSSIBLE
from ppl_models.core.errors import DataError
from ppl_models.core.parameters import Choices, Elementwise, Parameter, Values
from ppl_models.core.parameters.priors import Prior
from ppl_models.hmm.kernel.stay_lengths import StayLengths
from ppl_models.observations.arguments import DISPERSION, Profile
from ppl_models.regression.predictor import Dims

# By family: the mean number of rows in a stay after its first, and then any other parameter.
DWELL_PARAMETERS = {
    "poisson": ("dwell_rate",),
    "negative_binomial": ("dwell_mean", "dwell_concentration"),
}

# The weak priors are log-normal, with these medians and sd 2.
_TYPICAL_MEAN, _TYPICAL_CONCENTRATION = 10.0, 4.0


def without_staying(transition: Float[np.ndarray, "state state"]) -> np.ndarray:
    """Fixed entries of a transition matrix, with a zero diagonal except for absorbing states."""
    staying = transition.diagonal()
    if not np.all(np.isnan(staying) | (staying == 0) | (staying == 1)):
        raise DataError(
            "With dwell=, 'transition' says where the chain goes when a stay ends. Its diagonal "
            "is 0, or 1 for a state that is never left."
        )
    leaves = (transition != 0) & ~np.eye(len(staying), dtype=bool)
    is_absorbing = (staying == 1) | ~leaves.any(1)
    return np.where(np.eye(len(staying), dtype=bool), is_absorbing, transition)


@dataclass(frozen=True)
class Dwell:
    """A stay lasts 1 row plus a count from the ``family``.

    A state that is ``absorbing`` follows itself for ever, in stays of one row.
    """

    family: str
    absorbing: tuple[bool, ...]

    @property
    def names(self) -> tuple[str, ...]:
        return DWELL_PARAMETERS[self.family]

    @property
    def mean(self) -> str:
        return self.names[0]

    def parameter_dims(self) -> Dims:
        return dict.fromkeys(self.names, ("state",))

    def weak_priors(self) -> dict[str, str]:
        medians = _TYPICAL_MEAN, _TYPICAL_CONCENTRATION
        return {
            name: f"LogNormal with sd 2, about {median:g}"
            for name, median in zip(self.names, medians, strict=False)
        }

    def parameters(self, choices: Choices) -> dict[str, Parameter]:
        def chosen(name: str, if_absorbing: float) -> tuple[str, Prior, np.ndarray]:
            fixed = np.where(self.absorbing, if_absorbing, choices.fixed_entries(name))
            return name, choices.prior(name), fixed

        weak = dist.LogNormal(np.log(_TYPICAL_MEAN), np.float64(2), validate_args=False)
        built: dict[str, Parameter] = {
            self.mean: Elementwise.build(
                *chosen(self.mean, 0), weak, spread=_TYPICAL_MEAN, domain=(-1e-300, np.inf), floor=0
            )
        }
        for name in self.names[1:]:
            built[name] = DISPERSION.build(*chosen(name, 1), Profile(), _TYPICAL_CONCENTRATION)
        return built

    def start(self, mean: Float[np.ndarray, " state"], concentration: float = 1.0) -> Values:
        """Return starting values. A concentration of 1 gives a Markov chain's geometric stays."""
        return dict(zip(self.names, (mean, np.full(len(mean), concentration)), strict=False))

    def lengths(self, values: Values) -> StayLengths:
        mean, *concentration = (values[name] for name in self.names)
        return StayLengths(mean, 1 / concentration[0] if concentration else jnp.zeros_like(mean))

    def generating_function(
        self, values: Values, z: Complex[np.ndarray, " point"]
    ) -> Complex[np.ndarray, "point state"]:
        """The mean of ``z ** length`` over the stays in each state, for ``abs(z) < 1``."""
        mean, *concentration = (np.asarray(values[name]) for name in self.names)
        exponent = np.outer(1 - z, mean)
        if concentration:
            exponent = concentration[0] * special.log1p(exponent / concentration[0])
        return z[:, None] * np.exp(-exponent)

    def with_ages(
        self, values: Values, log_moves: Float[Array, "row state state"], n_ages: int
    ) -> Float[Array, "row state*age state*age"]:
        """The same process as a Markov chain, whose state includes how long the stay has lasted."""
        ends, goes_on = self.lengths(values).by_age(n_ages)
        is_new: Bool[np.ndarray, " age"] = np.arange(n_ages) == 0
        leaving = jnp.where(
            is_new, ends[:, :, None, None] + log_moves[:, :, None, :, None], IMPOSSIBLE
        )
        is_older = np.einsum("jk,ab->jakb", np.eye(len(ends)), np.eye(n_ages, k=1)) > 0
        size = len(ends) * n_ages
        return jnp.where(is_older, goes_on[:, :, None, None], leaving).reshape(-1, size, size)
