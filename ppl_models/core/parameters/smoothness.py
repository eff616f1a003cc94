"""The sds of penalised coefficients, and the prior that they give those coefficients."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Bool, Float, Int

from ppl_models.core.arrays import Numbers, namespace, static
from ppl_models.core.parameters import priors
from ppl_models.core.parameters.base import Parameter, SharedEntries
from ppl_models.core.parameters.elementwise import Elementwise
from ppl_models.core.parameters.sites import JointPrior


class PenalisedRegression(JointPrior):
    """A regression's own prior on its ordinary terms, and Normal(0, sd) on a smooth's basis."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, kw_only=True)
class Smoothness(Elementwise):
    """The prior sd of each smooth's basis coefficients, which are part of the parameter ``coef``.

    Attributes
    ----------
    entries, positions
        Where those coefficients are: in that parameter's value, and in its unconstrained vector.
    owners, widths
        A basis coordinate's prior sd is its width times the entry of the flattened sds that owns
        it.
    leaders
        For each entry of the flattened sds, the entry whose value it copies. That is itself, unless
        labels share the smooth.
    """

    coef: str = static()
    entries: Bool[np.ndarray, "*coef"]
    positions: Int[np.ndarray, " basis"]
    owners: Int[np.ndarray, " basis"]
    widths: Float[np.ndarray, " basis"]
    leaders: Int[np.ndarray, " entry"]

    @property
    def governs(self) -> str:
        return self.coef

    def _flat(self, value: Numbers) -> Numbers:
        return value.reshape(*value.shape[: value.ndim - self.fixed.ndim], self.fixed.size)

    def _tied(self, value: Numbers) -> Numbers:
        xp = namespace(value, self.leaders)
        return xp.take(self._flat(value), self.leaders, -1).reshape(value.shape)

    @property
    def sizes(self) -> Int[np.ndarray, "*shape"]:
        """How many coordinates each entry penalises."""
        counts = np.bincount(self.owners, minlength=self.fixed.size)
        return counts[self.leaders].reshape(self.shape)

    @property
    def shared_entries(self) -> SharedEntries:
        n_followers = np.bincount(self.leaders)[self.leaders] - 1
        return SharedEntries(n_followers.reshape(self.shape) > 0)

    def coordinate_sds(self, value: Numbers) -> Float[Numbers, "... basis"]:
        """The prior sd of each penalised coordinate."""
        return self.widths * namespace(value, self.owners).take(self._flat(value), self.owners, -1)

    def condition(self, value: Numbers, governed: Parameter) -> Parameter:
        sds = self.coordinate_sds(value)
        return Penalised(
            governed.fixed, governed.movable, governed.index, governed, self.positions, sds
        )

    def from_grid(self, grid: Numbers) -> Numbers:
        return self._tied(super().from_grid(grid))

    def log_priors(self, value: Numbers) -> Numbers:
        """The log prior density of each entry, and 0 for those that have no coordinate."""
        if self.prior is None:
            return jnp.zeros_like(value)
        free = self.movable.reshape(self.shape)
        inside = jnp.where(free, value, self.origin + self.unit / 2)
        return jnp.where(free, self.prior.log_prob(inside), 0)

    def log_prior(self, value: Numbers) -> Numbers:
        return self.log_priors(value).sum()

    def on_free_entries(self, prior: dist.Distribution) -> dist.Distribution:
        expanded, free = prior.expand(self.shape), self.movable.reshape(self.shape)
        return expanded if self.size == self.fixed.size else expanded.mask(free)

    def sample(self, key: jax.Array) -> jax.Array:
        return self._tied(super().sample(key))

    def pack(self, value: Numbers) -> Numbers:
        # Bounded and small, because an sd is poorly determined and says little about its label.
        return namespace(value, self.fixed).tanh(super().pack(value) / 8) / 4

    def unpack(self, packed: Numbers) -> Numbers:
        xp = namespace(packed, self.fixed)
        return super().unpack(8 * xp.arctanh(xp.clip(4 * packed, -1 + 1e-9, 1 - 1e-9)))

    def flaw(self, value: np.ndarray) -> str | None:
        if (self._flat(value)[self.owners] == 0).any():
            return "must be positive. For a straight line, write x in place of s(x)"
        return super().flaw(value)

    def at_boundary(self, value: np.ndarray) -> np.ndarray:
        """None is: an sd near zero means a straight line, which is a valid estimate."""
        return np.zeros(self.shape, bool)

    @classmethod
    def of(cls, sds: Elementwise, **structure: Numbers) -> "Smoothness":
        """Build the parameter from ``sds``. Entries that copy another get no coordinate."""
        leads = structure["leaders"] == np.arange(sds.fixed.size)
        movable = sds.movable & leads.reshape(sds.movable.shape)
        return cls(
            **vars(replace(sds, movable=movable, index=np.flatnonzero(movable))), **structure
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Penalised(Parameter):
    """``coefficients`` whose coordinates at ``positions`` are Normal(0, ``sds``) a priori."""

    coefficients: Parameter
    positions: Int[np.ndarray, " basis"]
    sds: Float[Numbers, " basis"]

    @property
    def is_flat(self) -> bool:
        return False

    def from_grid(self, grid: Numbers) -> Numbers:
        return self.coefficients.from_grid(grid)

    def to_grid(self, value: Numbers) -> Numbers:
        return self.coefficients.to_grid(value)

    def _with_basis(self, value: Numbers, coordinates: Numbers) -> Numbers:
        vector = jnp.asarray(self.unconstrain(value))
        return self.constrain(vector.at[self.positions].set(coordinates, unique_indices=True))

    def log_prior(self, value: Numbers) -> Numbers:
        """With the basis at zero, the coefficients' own prior adds only a constant for it."""
        basis = jnp.asarray(self.unconstrain(value))[self.positions]
        own = self.coefficients.log_prior(self._with_basis(value, 0.0))
        return own + priors.normal(0.0, self.sds).log_prob(basis).sum()

    def distribution(self) -> PenalisedRegression:
        return PenalisedRegression(self)

    def sample(self, key: jax.Array) -> jax.Array:
        own, noise = jax.random.split(key)
        basis = self.sds * jax.random.normal(noise, self.sds.shape)
        return self._with_basis(self.coefficients.sample(own), basis)


def unpenalised(parameter: Parameter) -> Parameter:
    """The coefficients themselves, whether or not they are `conditioned` on a `Smoothness`."""
    return parameter.coefficients if isinstance(parameter, Penalised) else parameter


def smoothnesses(parameters: Mapping[str, Parameter]) -> dict[str, Smoothness]:
    """The parameters that penalise some coefficients."""
    return {
        name: p for name, p in parameters.items() if isinstance(p, Smoothness) and len(p.positions)
    }
