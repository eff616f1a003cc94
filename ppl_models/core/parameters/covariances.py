"""Covariance matrices.

With too few rows to learn a scale from (see `multivariate_normal.pooled`), their weak prior is an
inverse Wishart worth ``count`` observations with a given scatter. The engines take its density over
the precision, so that the posterior mode is

    (prior scatter + scatter) / (prior count + count).

The mode over the covariance would divide by a further 2 (columns + 1), and shrink every estimate.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Bool, Float
from scipy.special import multigammaln

from ppl_models.core.arrays import Numbers, namespace, static
from ppl_models.core.errors import DataError
from ppl_models.core.parameters import priors
from ppl_models.core.parameters.base import Parameter

# Coordinates are measured from this share of the floor, so that a matrix on it has finite ones.
SLACK = 0.999


def whitener(matrices: Float[Numbers, "*batch n n"]) -> tuple[Numbers, Float[Numbers, "*batch"]]:
    """The inverse of each Cholesky factor, and each log determinant."""
    xp = namespace(matrices)
    root = xp.linalg.cholesky(matrices)
    log_determinant = 2 * xp.log(xp.diagonal(root, 0, -2, -1)).sum(-1)
    if xp is np:
        return np.linalg.inv(root), log_determinant
    identity = jnp.broadcast_to(jnp.eye(root.shape[-1], dtype=root.dtype), root.shape)
    return solve_triangular(root, identity, lower=True), log_determinant


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Covariances(Parameter):
    """Matrices ``floor + S U D U' S``, with ``S`` the columns' ``unit`` and ``U`` unit triangular.

    Coordinates are the entries of ``U`` and the logarithms of the diagonal ``D``. A conjugate prior
    is kept as ``count`` and ``scatter``; ``floor`` is a diagonal, or None if the prior needs none.
    """

    unit: Float[np.ndarray, " column"]
    floor: Float[np.ndarray, " column"] | None
    count: Float[np.ndarray, "*matrix"]
    scatter: Float[np.ndarray, "*matrix column column"]
    constant: Float[np.ndarray, "*matrix"]
    prior: dist.Distribution | None
    kind: str = static()

    @classmethod
    def build(
        cls,
        name: str,
        prior: priors.Prior,
        fixed: np.ndarray,
        *,
        unit: np.ndarray,
        typical: np.ndarray,
        count: float,
        floor: np.ndarray,
    ) -> "Covariances":
        """Build the parameter. The weak prior is worth ``count`` rows of ``typical`` variances."""
        size, varies = len(unit), np.isnan(fixed)
        free = varies.all((-2, -1))
        if (varies.any((-2, -1)) != free).any():
            raise DataError(
                f"fixed[{name!r}] must give each matrix whole, or leave it all NaN. For zero "
                "correlations use covariance='diagonal'."
            )
        kind = prior if isinstance(prior, str) else "custom"
        if not isinstance(prior, str):
            priors.require_shape(name, prior, fixed.shape)
            if size > 1 and prior.event_shape[-2:] != (size, size):
                raise DataError(
                    f"The prior of {name!r} must be over {size} x {size} matrices, as an "
                    "InverseWishart is. For priors on variances use covariance='diagonal'."
                )
        freedom, scatter = np.asarray(size + 1.0 + count), np.diag(count * typical)
        counts = np.asarray(count)
        if isinstance(prior, dist.InverseWishart):
            kind, freedom = "conjugate", np.asarray(prior.concentration, float)
            counts, scatter = freedom + size + 1, np.asarray(prior.scale_matrix, float)
        constant = freedom / 2 * np.linalg.slogdet(scatter / 2)[1] - multigammaln(freedom / 2, size)
        conjugate = kind in ("weak", "conjugate")
        movable = np.repeat(free.reshape(-1, 1), size * (size + 1) // 2, 1)
        parameter = cls(
            fixed,
            movable,
            np.flatnonzero(movable),
            unit,
            None if conjugate else floor,
            np.full(free.shape, counts * conjugate, float),
            np.full(fixed.shape, scatter * conjugate, float),
            np.full(free.shape, constant, float),
            prior if kind == "custom" else None,
            kind,
        )
        if flaw := parameter.flaw(fixed[~free]):
            raise DataError(f"fixed[{name!r}] {flaw}.")
        return parameter

    @property
    def _identity(self) -> np.ndarray:
        return np.eye(self.shape[-1])

    def _with_fixed(self, value: Numbers) -> Numbers:
        return namespace(value, self.fixed).where(self.varies, value, self.fixed)

    def _lowest(self) -> Numbers:
        return 0 if self.floor is None else SLACK * self.floor * self._identity

    def _root(self, value: Numbers) -> Numbers:
        """The Cholesky factor of ``value``, with each column measured in its ``unit``."""
        xp, scaled = namespace(value, self.fixed), value / (self.unit * self.unit[:, None])
        return xp.linalg.cholesky(xp.where(self.varies, scaled, self._identity))

    def _square(self, root: Numbers) -> Numbers:
        """The inverse of `_root`."""
        root = self.unit[:, None] * root
        return root @ root.mT

    def from_grid(self, grid: Numbers) -> Numbers:
        xp, lower = namespace(grid, self.fixed), np.tril_indices(self.shape[-1])
        position = np.zeros(self.shape[-2:], int)
        position[lower] = np.arange(len(lower[0]))
        triangle = grid[..., position] * np.tri(len(position), k=-1) + self._identity
        root = triangle * xp.exp(grid[..., None, position.diagonal()] / 2)
        return self._with_fixed(
            self._square(root.reshape(*grid.shape[:-2], *self.shape)) + self._lowest()
        )

    def to_grid(self, value: Numbers) -> Numbers:
        xp, root = namespace(value, self.fixed), self._root(value - self._lowest())
        diagonal = xp.diagonal(root, 0, -2, -1)[..., None, :]
        entries = xp.where(self._identity > 0, 2 * xp.log(diagonal), root / diagonal)
        i, j = np.tril_indices(self.shape[-1])
        lead = value.shape[: value.ndim - self.fixed.ndim]
        return entries[..., i, j].reshape(*lead, *self.movable.shape)

    def log_jacobian(self, grid: Numbers) -> Numbers:
        return self._log_jacobian(grid, of_precision=self.kind == "weak")

    def site_log_jacobian(self, grid: Numbers) -> Numbers:
        return self._log_jacobian(grid, of_precision=False)

    def _log_jacobian(self, grid: Numbers, *, of_precision: bool) -> Numbers:
        size, (i, j) = self.shape[-1], np.tril_indices(self.shape[-1])
        powers, units = size - j, (size + 1) * jnp.log(self.unit).sum()
        if of_precision:
            powers, units = powers - (size + 1), -units
        terms = (grid * powers * (i == j)).sum(-1) + units
        return jnp.where(self.movable[:, 0], terms, 0).sum(-1)

    def pack(self, value: Numbers) -> Numbers:
        return self._root(value)

    def unpack(self, packed: Numbers) -> Numbers:
        return self.nearest(self._square(packed))

    def nearest(self, value: Numbers) -> Numbers:
        """Raise any eigenvalues to the floor, which gives the most likely matrix above it."""
        if self.floor is None:
            return self._with_fixed(value)
        xp = namespace(value, self.fixed)
        scale = xp.sqrt(self.floor) * xp.sqrt(self.floor)[:, None]

        def raised(value: Numbers) -> Numbers:
            # The inverse's eigenvalues are accurate however far above the floor the others lie.
            shares, axes = xp.linalg.eigh(xp.linalg.inv(value / scale + self._identity))
            shortfall = 2 - 1 / xp.maximum(shares, 0.5)
            return value + (axes * shortfall[..., None, :]) @ axes.mT * scale

        if xp is np:
            return self._with_fixed(raised(value))
        above = jnp.isfinite(jnp.linalg.cholesky(value / scale - self._identity)).all()
        return self._with_fixed(lax.cond(above, lambda value: value, raised, value))

    @property
    def is_flat(self) -> bool:
        return self.kind == "flat"

    def log_prior(self, value: Numbers) -> Numbers:
        if self.is_flat:
            return 0.0
        if self.prior is not None:
            terms = self.prior.log_prob(value)
            if terms.size != self.count.size:
                return terms.sum()
        else:
            whiten, log_determinant = whitener(jnp.asarray(value))
            trace = ((whiten @ self.scatter) * whiten).sum((-2, -1))
            terms = self.constant - (self.count * log_determinant + trace) / 2
        return jnp.where(self.movable[:, 0], terms.ravel(), 0).sum()

    def prior_scatter(self, value: Numbers) -> Numbers:
        """What a conjugate prior adds to the scatter in an M-step from ``value``."""
        return self.scatter

    def _inverse_wishart(self) -> dict[str, Numbers]:
        size = self.shape[-1] + 1
        return {
            "concentration": self.count + (size if self.kind == "weak" else -size),
            "scale_matrix": self.scatter,
        }

    def _expanded_prior(self) -> dist.Distribution:
        prior = self.prior or dist.InverseWishart(**self._inverse_wishart(), validate_args=False)
        return prior.expand(self.shape[: len(self.shape) - prior.event_dim])

    def distribution(self) -> dist.Distribution:
        prior = self._expanded_prior()
        if self.size == self.movable.size or prior.event_dim > 2:
            return prior
        return prior.mask(self.movable[:, 0].reshape(prior.batch_shape))

    def sample(self, key: jax.Array) -> jax.Array:
        if self.is_flat:
            return self.constrain(jax.random.normal(key, (self.size,)))
        return self.nearest(self._expanded_prior().sample(key))

    def describe(self) -> str:
        if self.floor is not None:
            return priors.describe_distribution(self.prior or "flat")
        freedom, scatter = self._inverse_wishart().values()
        diagonal = scatter.reshape(-1, *self.shape[-2:])[0].diagonal()
        return priors.describe("InverseWishart", concentration=freedom, scale_diagonal=diagonal)

    def flaw(self, value: np.ndarray) -> str | None:
        return self.flaw_of(value)

    @staticmethod
    def flaw_of(value: np.ndarray) -> str | None:
        """Why ``value`` does not hold covariance matrices, or None."""
        diagonal = np.diagonal(value, 0, -2, -1)
        if (diagonal > 0).all():
            sds = np.sqrt(diagonal)
            scaled = value / (sds[..., None] * sds[..., None, :])
            if np.allclose(scaled, scaled.mT, 0, 1e-6) and (np.linalg.eigvalsh(scaled) > 0).all():
                return None
        return "must hold symmetric, positive definite matrices"

    def _near_floor(self, value: np.ndarray, floor: np.ndarray) -> Bool[np.ndarray, "*shape"]:
        """The free matrices within a tenth of the diagonal ``floor`` in some direction."""
        scaled = value / np.sqrt(floor[..., None] * floor[..., None, :]) + self._identity
        return self.varies & (np.linalg.eigvalsh(np.linalg.inv(scaled))[..., -1:, None] > 1 / 2.1)

    def at_boundary(self, value: np.ndarray) -> np.ndarray:
        return (
            np.zeros(self.shape, bool)
            if self.floor is None
            else self._near_floor(value, self.floor)
        )

    def collapsed(self, value: np.ndarray) -> bool:
        """Whether a matrix is all but singular, or on a floor far below the data's scale."""
        if self.floor is None:
            return False
        floor = np.minimum(self.floor, (self.unit / 100) ** 2)
        return bool(self._near_floor(value, floor + 1e-13 * np.diagonal(value, 0, -2, -1)).any())
