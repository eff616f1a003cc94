"""Structured covariances as axes and variances: projection onto the structure, and the floor.

The matrices are measured in a frame in which those of all the rows have volume 1. No column's
variance given the others falls below its floor, and raising a volume keeps the structure.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ppl_models.core.arrays import Numbers, namespace, static
from ppl_models.core.parameters import Parameter
from ppl_models.observations.multivariate_normal.structures import CovarianceCode


class Spectrum(NamedTuple):
    """Matrices ``axes @ diag(variances) @ axes.T`` in the frame. Diagonal ones have no ``axes``."""

    axes: Float[Numbers, "*batch #label column column"] | None
    variances: Float[Numbers, "*batch #label column"]


def along(axes: Numbers, matrices: Numbers) -> Numbers:
    """The variance of each matrix along each of the axes."""
    return (axes * (matrices @ axes)).sum(-2)


@dataclass(frozen=True, eq=False)
class StructuredMatrices(Parameter):
    """The algebra of `StructuredCovariances`.

    Attributes
    ----------
    unit, floor
        Each column's sd over all the rows, and the floor of its variance given the other columns.
    frame, inverse_frame
        The columns of ``frame`` are the frame's axes. A diagonal structure keeps only their
        lengths.
    """

    unit: Float[np.ndarray, " column"]
    floor: Float[np.ndarray, " column"]
    frame: Float[np.ndarray, "column ..."]
    inverse_frame: Float[np.ndarray, "column ..."]
    structure: CovarianceCode = static()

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
