"""Covariances whose volumes, shapes or orientations are equal, as one parameter with its prior.

`spectra` has the algebra of the matrices, and `coordinates` their unconstrained form.

The weak prior is normal in the logarithms and uniform over rotations. The point engines maximise
the lighter term of the same matrices without a structure (see `pooled`), so that all structures
shrink alike and their BICs compare. A user's prior is likewise one for unconstrained matrices, and
is restricted to the structure.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jaxtyping import Float

from ppl_models.core.arrays import Numbers, static
from ppl_models.core.errors import DataError
from ppl_models.core.parameters import Elementwise
from ppl_models.core.parameters.base import SharedEntries
from ppl_models.core.parameters.covariances import Covariances
from ppl_models.core.parameters.sites import JointPrior
from ppl_models.core.slice_sampling import slice_sample
from ppl_models.observations.multivariate_normal import charts
from ppl_models.observations.multivariate_normal.coordinates import (
    StructuredCoordinates,
    cell_shapes,
)
from ppl_models.observations.multivariate_normal.structures import CovarianceCode
from ppl_models.observations.multivariate_normal.variances import WeakVariances

# The weak prior's sd of a log volume, and of a log variance about that.
_LOG_SD = 2.5


class LogNormalCovariances(JointPrior):
    """Normal log volumes and log shapes, with uniform orientations."""


class RestrictedPrior(JointPrior):
    """A prior for unconstrained covariances, given that they have a structure."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, kw_only=True)
class StructuredCovariances(StructuredCoordinates):
    """Matrices ``[label, column, column]`` with a structure, or the diagonals of diagonal ones.

    Attributes
    ----------
    unstructured
        The same parameter without the structure, for its prior. It has one label if all are tied,
        and holds variances if the structure is diagonal.
    shape_sd
        The weak prior's sd of a shape coordinate.
    """

    unstructured: Covariances | Elementwise
    shape_sd: Float[np.ndarray, ""]
    is_weak: bool = static()

    @classmethod
    def build(
        cls,
        name: str,
        structure: CovarianceCode,
        fixed: np.ndarray,
        unstructured: Covariances | Elementwise,
        *,
        total: Float[np.ndarray, "column ..."],
        floor: np.ndarray,
        is_weak: bool,
    ) -> "StructuredCovariances":
        """Build the parameter. ``total`` is the covariance of all the rows, or its diagonal."""
        n_labels, size = fixed.shape[:2]
        rotation_unit, shape_sd = np.zeros(0), _LOG_SD
        unit = np.sqrt(total if total.ndim == 1 else total.diagonal())
        if structure.is_diagonal:
            frame = np.full(size, np.sqrt(np.mean(unit**2))) if structure.shape == "I" else unit
            inverse = 1 / frame
        elif structure.is_affine:
            frame, shape_sd = np.linalg.cholesky(total), _LOG_SD * np.sqrt(2 / (size + 1))
            inverse = np.linalg.inv(frame)
        else:
            axes, sds, _ = (part[..., ::-1] for part in np.linalg.svd(np.linalg.cholesky(total)))
            scale = np.exp(np.log(sds).mean())
            frame, inverse = scale * axes, axes.T / scale
            rotation_unit = charts.below_diagonal(np.outer(sds, sds) / np.add.outer(sds**2, sds**2))
            shape_sd = np.hypot(_LOG_SD, 2 * np.log(sds).std())
        is_free = np.isnan(fixed).all()
        n_cells = sum(rows * width for rows, width in cell_shapes(structure, n_labels, size))
        movable = np.full((1, n_cells), is_free)
        parameter = cls(
            fixed=fixed,
            movable=movable,
            index=np.flatnonzero(movable),
            unit=unit,
            floor=np.full(size, floor),
            frame=frame,
            inverse_frame=inverse,
            structure=structure,
            rotation_unit=rotation_unit,
            unstructured=unstructured,
            shape_sd=np.asarray(shape_sd),
            is_weak=is_weak,
        )
        if not is_free:
            parameter._require_fixable(name)
        return parameter

    def _require_fixable(self, name: str) -> None:
        code = self.structure.code
        if self.varies.any():
            raise DataError(
                f"The labels share parts of their covariances under {code!r}, so fixed[{name!r}] "
                "must give all of them or none. To fix some, use 'VVV' or 'VVI'."
            )
        if flaw := self.flaw(self.fixed):
            raise DataError(f"fixed[{name!r}] {flaw}.")
        nearest = self.compose(self._projected(self.decompose(self.fixed)))
        sizes = np.abs(self.fixed) if self.fixed.ndim == 2 else self._sd_products(self.fixed)
        if (np.abs(nearest - self.fixed) > 0.01 * sizes).any():
            raise DataError(f"fixed[{name!r}] does not have the structure {code!r}.")

    @staticmethod
    def _sd_products(matrices: np.ndarray) -> np.ndarray:
        sds = np.sqrt(np.diagonal(matrices, 0, -2, -1))
        return sds[..., None] * sds[..., None, :]

    def as_unstructured(self, value: Numbers) -> Numbers:
        """The value as `unstructured` would hold it."""
        own = value[: len(self.unstructured.fixed)]
        return self._diagonals(own) if self.unstructured.fixed.ndim == 2 else own

    @property
    def is_flat(self) -> bool:
        return self.unstructured.is_flat

    @property
    def shared_entries(self) -> SharedEntries | None:
        return SharedEntries(np.ones(self.shape, bool)) if self.structure.is_tied else None

    def log_prior(self, value: Numbers) -> Numbers:
        return self.unstructured.log_prior(self.as_unstructured(value))

    def prior_rows(self, value: Array) -> tuple[Numbers, Numbers]:
        """What a conjugate prior adds to each label's count and scatter in an M-step."""
        unstructured, share = self.unstructured, len(self.unstructured.fixed) / len(self.fixed)
        if isinstance(unstructured, Covariances):
            return share * unstructured.count, share * unstructured.prior_scatter(
                self.as_unstructured(value)
            )
        if isinstance(unstructured, WeakVariances):
            scatter = self.from_variances(unstructured.prior_scatter(self.as_unstructured(value)))
            return share * unstructured.count, share * scatter
        return 0.0, 0.0

    def _log_normal(self, volume: Array, shape_squares: Array) -> Array:
        """The weak prior of the volumes' coordinates and of shapes with this sum of squares."""
        n_volumes, *others = map(np.prod, cell_shapes(self.structure, *self.shape[:2]))
        n_shapes = sum(others) if self.structure.is_affine else others[0]
        squares = (volume**2).sum((-2, -1)) / _LOG_SD**2 + shape_squares / self.shape_sd**2
        constant = n_volumes * np.log(_LOG_SD) + n_shapes * jnp.log(self.shape_sd)
        return -(squares + (n_volumes + n_shapes) * np.log(2 * np.pi)) / 2 - constant

    def full_log_prior(self, value: Numbers) -> Numbers:
        if not self.is_weak:
            return self.log_prior(value)
        volume, shape = self._log_coordinates(self.decompose(jnp.asarray(value)))
        return self._log_normal(volume, (shape**2).sum())

    def _log_density(self, grid: Numbers) -> Array:
        """The log prior density of the coordinates, which the samplers explore."""
        coordinates = self._split(jnp.asarray(grid))
        volume, shape, orientation = coordinates
        total = (
            charts.log_uniform_rotation(self._skew_triangle(coordinates)).sum()
            if self._rotates
            else 0
        )
        if self.is_weak:
            squares = (shape**2).sum() + (0 if self._rotates else (orientation**2).sum())
            return total + self._log_normal(volume, squares)
        # A density over entries becomes one over logarithms by a power of each determinant.
        size, log_volume = self.shape[1], jnp.log(self._at(coordinates)[1])
        power = size if self.structure.is_diagonal else size * (size + 1) / 2
        total += (
            power * len(self.unstructured.fixed) * log_volume.mean() + (volume - log_volume).sum()
        )
        return total + self.log_prior(self.from_grid(grid))

    def log_jacobian(self, grid: Numbers) -> Numbers:
        return self._log_density(grid) - self.log_prior(self.from_grid(grid))

    def site_log_jacobian(self, grid: Numbers) -> Numbers:
        def of_one(grid: Array) -> Array:
            return self._log_density(grid) - self.full_log_prior(self.from_grid(grid))

        return jnp.vectorize(of_one, signature="(block,cell)->()")(grid)

    def distribution(self) -> dist.Distribution:
        return LogNormalCovariances(self) if self.is_weak else RestrictedPrior(self)

    def sample(self, key: Array) -> Array:
        keys = jax.random.split(key, 3)
        volume, shape, orientation = self._split(jax.random.normal(keys[0], self.movable.shape))
        if self._rotates:
            square = jax.random.normal(keys[1], (len(orientation), *self.shape[1:]))
            # The axes of a Wishart matrix are uniform.
            axes = jnp.linalg.eigh(square @ square.mT)[1]
            orientation = charts.rotation_coordinates(axes) / self.rotation_unit
        else:
            orientation *= self.shape_sd
        parts = _LOG_SD * volume, self.shape_sd * shape, orientation
        grid = jnp.concatenate([part.ravel() for part in parts])[None]
        if not (self.is_weak or self.is_flat):
            # A restricted density has no direct sampler, so a Markov chain draws from it.
            grid = slice_sample(self._log_density, jnp.zeros_like(grid), keys[2])
        return self.from_grid(grid)

    def describe(self) -> str:
        if self.is_weak:
            turns = ", with uniform orientations" * self._rotates
            return f"log-normal volumes and shapes about the data's (sd {_LOG_SD:g}){turns}"
        return self.unstructured.describe() + f", given {self.structure.code}" * (not self.is_flat)

    def flaw(self, value: np.ndarray) -> str | None:
        """Why ``value`` is no covariance, or None. Like a mean, it may lack the structure."""
        if self.fixed.ndim == 2:
            return self.unstructured.flaw(value)
        return Covariances.flaw_of(value)
