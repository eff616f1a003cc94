"""Covariances whose volumes, shapes or orientations are equal, as one parameter.

The matrices are measured in a frame in which those of all the rows have volume 1. Their coordinates
are the log volumes, the log shapes and the orientations, each once for all labels or once for each.
Where shape and orientation go together, as in VEE and EVV, they are the entries of the matrix's
logarithm, which is smooth where eigenvalues meet.

The weak prior is normal in the logarithms and uniform over rotations. The point engines maximise
the lighter term of the same matrices without a structure (see `pooled`), so that all structures
shrink alike and their BICs compare. A user's prior is likewise one for unconstrained matrices, and
is restricted to the structure.

No column's variance given the others falls below its floor. Raising a volume keeps the structure,
so a volume is the least that its shape allows plus the exponential of its coordinate.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jaxtyping import Float

from ppl_models.core.arrays import Numbers, namespace, static
from ppl_models.core.errors import DataError
from ppl_models.core.parameters import Elementwise, Parameter
from ppl_models.core.parameters.base import SharedEntries, mirror_for, reflect
from ppl_models.core.parameters.covariances import SLACK, Covariances
from ppl_models.core.parameters.sites import JointPrior
from ppl_models.core.slice_sampling import slice_sample
from ppl_models.observations.multivariate_normal import charts
from ppl_models.observations.multivariate_normal.structures import CovarianceCode
from ppl_models.observations.multivariate_normal.variances import WeakVariances

# The weak prior's sd of a log volume, and of a log variance about that.
_LOG_SD = 2.5


class LogNormalCovariances(JointPrior):
    """Normal log volumes and log shapes, with uniform orientations."""


class RestrictedPrior(JointPrior):
    """A prior for unconstrained covariances, given that they have a structure."""


class Spectrum(NamedTuple):
    """Matrices ``axes @ diag(variances) @ axes.T`` in the frame. Diagonal ones have no ``axes``."""

    axes: Float[Numbers, "*batch #label column column"] | None
    variances: Float[Numbers, "*batch #label column"]


class _Cells(NamedTuple):
    """The coordinates in three groups, each with one row, a row for each label, or no entries."""

    volume: Float[Numbers, "*batch #label 1"]
    shape: Float[Numbers, "*batch #label entry"]
    orientation: Float[Numbers, "*batch #label pair"]


def _sizes(structure: CovarianceCode, n_labels: int, n_columns: int) -> list[tuple[int, int]]:
    """The shape of each of the `_Cells`. Their entries are mclust's count of parameters."""
    widths = 1, n_columns - 1, n_columns * (n_columns - 1) // 2
    return [
        (n_labels if letter == "V" else 1, width * (letter != "I"))
        for letter, width in zip(structure, widths, strict=True)
    ]


def along(axes: Numbers, matrices: Numbers) -> Numbers:
    """The variance of each matrix along each of the axes."""
    return (axes * (matrices @ axes)).sum(-2)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class StructuredCovariances(Parameter):
    """Matrices ``[label, column, column]`` with a structure, or the diagonals of diagonal ones.

    Attributes
    ----------
    unstructured
        The same parameter without the structure, for its prior. It has one label if all are tied,
        and holds variances if the structure is diagonal.
    unit, floor
        Each column's sd over all the rows, and the floor of its variance given the other columns.
    frame, inverse_frame
        The columns of ``frame`` are the frame's axes. A diagonal structure keeps only their
        lengths.
    rotation_unit, shape_sd
        The unit of each rotation coordinate, and the weak prior's sd of a shape coordinate.
    """

    unstructured: Covariances | Elementwise
    unit: Float[np.ndarray, " column"]
    floor: Float[np.ndarray, " column"]
    frame: Float[np.ndarray, "column ..."]
    inverse_frame: Float[np.ndarray, "column ..."]
    rotation_unit: Float[np.ndarray, " pair"]
    shape_sd: Float[np.ndarray, ""]
    structure: CovarianceCode = static()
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
        n_cells = sum(rows * width for rows, width in _sizes(structure, n_labels, size))
        movable = np.full((1, n_cells), is_free)
        parameter = cls(
            *(fixed, movable, np.flatnonzero(movable), unstructured, unit, np.full(size, floor)),
            *(frame, inverse, rotation_unit, np.asarray(shape_sd), structure, is_weak),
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

    def _diagonals(self, value: Numbers) -> Numbers:
        return value if self.fixed.ndim == 2 else namespace(value).diagonal(value, 0, -2, -1)

    def in_frame(self, value: Numbers) -> Numbers:
        """Covariances or scatters in the frame; only their diagonals, for a diagonal structure."""
        if self.structure.is_diagonal:
            return self._diagonals(value) * self.inverse_frame**2
        return self.inverse_frame @ value @ self.inverse_frame.T

    def _out_of_frame(self, framed: Numbers) -> Numbers:
        if self.structure.is_diagonal:
            value = self.from_variances(framed * self.frame**2)
        else:
            value = self.frame @ framed @ self.frame.T
            value = (value + value.mT) / 2
        return value * np.ones((len(self.fixed), *[1] * (self.fixed.ndim - 1)))

    def from_variances(self, variances: Numbers) -> Numbers:
        """Diagonal matrices, in the form of the value."""
        return variances if self.fixed.ndim == 2 else variances[..., None] * np.eye(self.shape[1])

    def decompose(self, value: Numbers) -> Spectrum:
        """The axes and variances of a value. The axes have the structure even if it has not."""
        xp, framed = namespace(value, self.fixed), self.in_frame(value)
        if self.structure.is_diagonal:
            return Spectrum(None, framed)
        source = framed
        if self.structure.orientation == "E":
            # Unequal weights keep two labels' differences from cancelling, which would hide axes.
            weights = np.sqrt(np.arange(len(self.fixed)) + 2) / xp.trace(framed, 0, -2, -1)
            source = (weights[..., None, None] * framed).sum(-3, keepdims=True)
        axes = xp.linalg.eigh(source)[1]
        return Spectrum(axes, xp.maximum(along(axes, framed), 1e-100))

    def compose(self, spectrum: Spectrum) -> Numbers:
        """The inverse of `decompose`."""
        axes, variances = spectrum
        return self._out_of_frame(
            variances if axes is None else (axes * variances[..., None, :]) @ axes.mT
        )

    def precisions(self, spectrum: Spectrum) -> Float[Numbers, "*batch #label column"]:
        """The reciprocal of each column's variance given the other columns."""
        axes, variances = spectrum
        if axes is None:
            return self.inverse_frame**2 / variances
        return ((self.inverse_frame.T @ axes) ** 2 / variances[..., None, :]).sum(-1)

    def _least_factor(self, precisions: Numbers) -> Float[Numbers, "*batch #label 1"]:
        """The least factor by which each volume could be multiplied and respect the floor."""
        factor = (self.floor * precisions).max(-1, keepdims=True)
        return factor.max(-2, keepdims=True) if self.structure.volume == "E" else factor

    def above_floor(self, spectrum: Spectrum, margin: float = 1.0) -> Spectrum:
        """Raise the volumes as far as ``margin`` times the floor requires."""
        factor = margin * self._least_factor(self.precisions(spectrum))
        return Spectrum(spectrum.axes, spectrum.variances * namespace(factor).maximum(factor, 1))

    def _logs(self, variances: Numbers) -> tuple[Numbers, Numbers]:
        """The log volumes and log shapes, averaged over the labels that share them."""
        logs = namespace(variances).log(variances)
        volume = logs.mean(-1, keepdims=True)
        shape = (logs - volume) * (self.structure.shape != "I")
        return (
            volume if self.structure.volume == "V" else volume.mean(-2, keepdims=True),
            shape if self.structure.shape == "V" else shape.mean(-2, keepdims=True),
        )

    def _projected(self, spectrum: Spectrum) -> Spectrum:
        """The spectrum with its volumes and shapes made equal where the structure says so."""
        volume, shape = self._logs(spectrum.variances)
        return Spectrum(spectrum.axes, namespace(volume).exp(volume + shape))

    def _with_fixed(self, value: Numbers) -> Numbers:
        return value if self.size else namespace(value, self.fixed).where(False, value, self.fixed)

    def nearest(self, value: Numbers) -> Numbers:
        axes, variances = self.decompose(value)
        # One thin axis is widened by itself first, so that the whole volume need not be.
        xp = namespace(variances, self.fixed)
        least = self.floor * self.inverse_frame**2 if axes is None else self._least_along(axes)
        spectrum = self._projected(Spectrum(axes, xp.maximum(variances, least)))
        return self._with_fixed(self.compose(self.above_floor(spectrum)))

    def _least_along(self, axes: Numbers) -> Float[Numbers, "*batch #label axis"]:
        """The variance along each axis below which that axis alone breaks a column's floor."""
        return (self.floor[:, None] * (self.inverse_frame.T @ axes) ** 2).max(-2)

    def pack(self, value: Numbers) -> Numbers:
        """Scale-free numbers. Unlike the coordinates, they are continuous and by label."""
        xp = namespace(value, self.fixed)
        if self.structure.is_diagonal:
            return self.from_variances(xp.log(self.in_frame(value)))
        return xp.linalg.cholesky(value / (self.unit * self.unit[:, None]))

    def unpack(self, packed: Numbers) -> Numbers:
        if self.structure.is_diagonal:
            variances = namespace(packed).exp(self._diagonals(packed))
            return self.nearest(self._out_of_frame(variances))
        root = self.unit[:, None] * packed
        return self.nearest(root @ root.mT)

    @property
    def _mirror(self) -> np.ndarray:
        return mirror_for(np.ones(self.shape[1], bool))[0]

    def _split(self, grid: Numbers) -> _Cells:
        parts, start = [], 0
        for rows, width in _sizes(self.structure, *self.shape[:2]):
            cells = grid[..., 0, start : start + rows * width]
            parts.append(cells.reshape(*grid.shape[:-2], rows, width))
            start += rows * width
        return _Cells(*parts)

    def _skew_triangle(self, coordinates: _Cells) -> Numbers:
        return charts.lower_triangle(coordinates.orientation * self.rotation_unit, self.shape[1])

    @property
    def _rotates(self) -> bool:
        return not (self.structure.is_diagonal or self.structure.is_affine)

    def _at(self, coordinates: _Cells) -> tuple[Numbers, Numbers]:
        """The matrices of volume 1 in the frame, and their volumes."""
        xp, size = namespace(*coordinates, self.fixed), self.shape[1]
        padding = xp.zeros((*coordinates.shape.shape[:-1], size - coordinates.shape.shape[-1]))
        logs = reflect(xp.concatenate([coordinates.shape, padding], -1), self._mirror)
        if self.structure.is_diagonal:
            framed = xp.exp(logs)
            precisions = self.precisions(Spectrum(None, framed))
        elif self.structure.is_affine:
            lower = charts.lower_triangle(coordinates.orientation, size) / np.sqrt(2)
            logarithm = lower + lower.mT + logs[..., None] * np.eye(size)
            root, inverse_root = charts.exponential(xp.stack([logarithm, -logarithm]) / 2)
            framed, precisions = root @ root, ((inverse_root @ self.inverse_frame) ** 2).sum(-2)
        else:
            axes, variances = charts.rotation(self._skew_triangle(coordinates)), xp.exp(logs)
            framed = (axes * variances[..., None, :]) @ axes.mT
            precisions = self.precisions(Spectrum(axes, variances))
        return framed, SLACK * self._least_factor(precisions) + xp.exp(coordinates.volume)

    def from_grid(self, grid: Numbers) -> Numbers:
        framed, volume = self._at(self._split(grid))
        volume = volume if self.structure.is_diagonal else volume[..., None]
        return self._with_fixed(self._out_of_frame(volume * framed))

    def _log_coordinates(self, spectrum: Spectrum) -> tuple[Numbers, Numbers]:
        """The volumes' coordinates, and the log shapes."""
        (volume, shape), xp = self._logs(spectrum.variances), namespace(spectrum.variances)
        taken = SLACK * self._least_factor(self.precisions(self._projected(spectrum)))
        return volume + xp.log(xp.maximum(1 - taken, 1e-14)), shape

    def to_grid(self, value: Numbers) -> Numbers:
        xp, spectrum = namespace(value, self.fixed), self.decompose(value)
        (volume, shape), axes = self._log_coordinates(spectrum), spectrum.axes
        if axes is None:
            orientation = volume[..., :0]
        elif self.structure.is_affine:
            logarithm = (axes * shape[..., None, :]) @ axes.mT
            shape = xp.diagonal(logarithm, 0, -2, -1)
            orientation = np.sqrt(2) * charts.below_diagonal(logarithm)
        else:
            orientation = charts.rotation_coordinates(axes) / self.rotation_unit
        shape = reflect(shape, self._mirror)[..., : 0 if self.structure.shape == "I" else -1]
        parts = (
            part.reshape(*part.shape[:-2], 1, part.shape[-2] * part.shape[-1])
            for part in (volume, shape, orientation)
        )
        return xp.concatenate(list(parts), -1)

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
        n_volumes, *others = map(np.prod, _sizes(self.structure, *self.shape[:2]))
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

    def _near_floor(self, value: np.ndarray, floor: np.ndarray) -> np.ndarray:
        """Which columns' variances given the others are within a tenth of this floor."""
        return (floor * self.precisions(self.decompose(value)) > 1 / 1.1) & bool(self.size)

    def at_boundary(self, value: np.ndarray) -> np.ndarray:
        reaches = self._near_floor(value, self.floor)
        if self.structure.is_diagonal:
            return self.from_variances(reaches) > 0
        return reaches.any(-1)[..., None, None] & self.varies

    def collapsed(self, value: np.ndarray) -> bool:
        floor = np.minimum(self.floor, (self.unit / 100) ** 2) + 1e-13 * self._diagonals(value)
        return bool(self._near_floor(value, floor).any())

    def inward(self, value: np.ndarray) -> np.ndarray:
        if not self.at_boundary(value).any():
            return value
        return self.compose(self.above_floor(self.decompose(value), 1.01))
