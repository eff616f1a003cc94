"""A user's priors, fixed entries and known values, checked against the parameters' axes."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np
import numpyro.distributions as dist
import pandas as pd

from ppl_models.core.errors import DataError, listed, require_known
from ppl_models.core.names import texts
from ppl_models.core.parameters.base import SharedEntries
from ppl_models.core.parameters.priors import Prior


@runtime_checkable
class _HasDims(Protocol):
    """An xarray DataArray, recognised without importing xarray."""

    dims: tuple[Hashable, ...]
    indexes: Mapping[Hashable, pd.Index]

    def transpose(self, *dims: Hashable) -> Self: ...


@dataclass(frozen=True)
class Layout:
    """The named axes of every parameter, and the labels along each axis."""

    dims: Mapping[str, tuple[str, ...]]
    coords: Mapping[str, tuple[Hashable, ...]]

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(len(self.coords[dim]) for dim in self.dims[name])

    def written_labels(self, name: str) -> list[list[str]]:
        """The labels along a parameter's axes, written so that no two entries read alike."""
        axes = [self.coords[dim] for dim in self.dims[name]]
        written = [texts(labels) for labels in axes]
        # With commas in the labels of two axes, it would be unclear where one label ends.
        if len(axes) > 1 and sum(any(", " in text for text in axis) for axis in written) > 1:
            return [texts(labels, quoted=True) for labels in axes]
        return written

    def entries(
        self, name: str, chosen: np.ndarray, shared: SharedEntries | None = None
    ) -> list[str]:
        """Names such as ``transition[0, 1]`` for the ``chosen`` entries, as ArviZ writes them.

        A ``shared`` entry has that word in place of its label, as in ``y_scale[shared]``.
        """
        if not np.any(chosen):
            return []
        labels = self.written_labels(name)

        def written(cell: np.ndarray) -> str:
            parts = [axis[i] for axis, i in zip(labels, cell, strict=True)]
            if shared and shared.mask[*cell]:
                parts[shared.axis] = "shared"
            return f"{name}[{', '.join(parts)}]" if parts else name

        return [written(cell) for cell in np.argwhere(chosen)]

    def array(self, name: str, given: object) -> np.ndarray:
        """A user's value for a parameter. Labelled input is matched by label, never by position."""
        dims, shape = self.dims[name], self.shape(name)
        if isinstance(given, _HasDims) and set(given.dims) == set(dims):
            given = given.transpose(*dims)
        try:
            value = np.array(given, np.float64)
            value = np.full(shape, value) if value.ndim == 0 else value
        except (TypeError, ValueError):
            raise DataError(f"{name!r} must be an array of numbers of shape {shape}.") from None
        if value.shape != shape:
            axes = "; ".join(f"{dim}: {listed(self.coords[dim])}" for dim in dims)
            raise DataError(f"{name!r} has shape {value.shape}, but needs shape {shape} ({axes}).")
        for axis, found in enumerate(axis_labels(given)):
            wanted = self.coords[dims[axis]]
            if found is not None and set(found) == set(wanted):
                positions = {label: position for position, label in enumerate(found)}
                value = np.take(value, [positions[label] for label in wanted], axis)
            elif found is not None and not _by_position(found, wanted):
                raise DataError(
                    f"{name!r} is labelled {listed(found)} along {dims[axis]!r}, but needs "
                    f"{listed(wanted)}."
                )
        return value


def _by_position(found: tuple[Hashable, ...], wanted: tuple[Hashable, ...]) -> bool:
    """Whether to match by position, because one side has only pandas' default numbers."""
    positions = tuple(range(len(found)))
    names = all(isinstance(label, str) and not label.isdigit() for label in found)
    return found == positions or (wanted == positions and names)


def axis_labels(given: object) -> list[tuple[Hashable, ...] | None]:
    """The labels along each axis of a pandas or xarray object; nothing for plain arrays."""
    if isinstance(given, pd.DataFrame | pd.Series):
        return [tuple(axis) for axis in given.axes]
    if isinstance(given, _HasDims):
        return [tuple(given.indexes[dim]) if dim in given.indexes else None for dim in given.dims]
    return []


def prior_of(priors: str | Mapping[str, Prior], name: str) -> Prior:
    """One parameter's prior under a model's ``priors=``."""
    return priors if isinstance(priors, str) else priors.get(name, "weak")


@dataclass(frozen=True)
class Choices:
    """A model's ``priors=`` and ``fixed=``, read parameter by parameter."""

    priors: str | Mapping[str, Prior]
    fixed: Mapping[str, Any]
    layout: Layout

    def prior(self, name: str) -> Prior:
        return prior_of(self.priors, name)

    def fixed_entries(self, name: str) -> np.ndarray:
        """The parameter's fixed entries, with NaN for the free ones."""
        if name not in self.fixed:
            return np.full(self.layout.shape(name), np.nan)
        value = self.layout.array(name, self.fixed[name])
        if np.isinf(value).any():
            raise DataError(f"fixed[{name!r}] must be finite, with NaN for the free entries.")
        return value


def check_priors(priors: object, names: list[str]) -> None:
    """Refuse a ``priors=`` argument that names no parameter or holds no distribution."""
    if not isinstance(priors, Mapping):
        require_known(
            "priors", priors if isinstance(priors, str) else type(priors).__name__, ("weak", "flat")
        )
        return
    for name, prior in priors.items():
        require_known("parameter", name, names)
        if not isinstance(prior, dist.Distribution) and prior not in ("weak", "flat"):
            raise DataError(
                f"The prior of {name!r} must be a NumPyro distribution, 'weak' or 'flat'."
            )
