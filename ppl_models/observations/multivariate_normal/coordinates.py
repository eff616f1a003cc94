"""The unconstrained coordinates of structured covariances.

They are the log volumes, the log shapes and the orientations, each once for all labels or once for
each. Where shape and orientation go together, as in VEE and EVV, they are the entries of the
matrix's logarithm, which is smooth where eigenvalues meet. A volume is the least that its shape and
the floor allow, plus the exponential of its coordinate.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ppl_models.core.arrays import Numbers, namespace
from ppl_models.core.parameters.base import mirror_for, reflect
from ppl_models.core.parameters.covariances import SLACK
from ppl_models.observations.multivariate_normal import charts
from ppl_models.observations.multivariate_normal.spectra import Spectrum, StructuredMatrices
from ppl_models.observations.multivariate_normal.structures import CovarianceCode


class _Cells(NamedTuple):
    """The coordinates in three groups, each with one row, a row for each label, or no entries."""

    volume: Float[Numbers, "*batch #label 1"]
    shape: Float[Numbers, "*batch #label entry"]
    orientation: Float[Numbers, "*batch #label pair"]


def cell_shapes(structure: CovarianceCode, n_labels: int, n_columns: int) -> list[tuple[int, int]]:
    """The shape of each of the `_Cells`. Their entries are mclust's count of parameters."""
    widths = 1, n_columns - 1, n_columns * (n_columns - 1) // 2
    return [
        (n_labels if letter == "V" else 1, width * (letter != "I"))
        for letter, width in zip(structure, widths, strict=True)
    ]


@dataclass(frozen=True, eq=False, kw_only=True)
class StructuredCoordinates(StructuredMatrices):
    """The map between `StructuredCovariances` and its coordinates.

    ``rotation_unit`` is the unit of each rotation coordinate.
    """

    rotation_unit: Float[np.ndarray, " pair"]

    @property
    def _mirror(self) -> np.ndarray:
        return mirror_for(np.ones(self.shape[1], bool))[0]

    def _split(self, grid: Numbers) -> _Cells:
        parts, start = [], 0
        for rows, width in cell_shapes(self.structure, *self.shape[:2]):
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
