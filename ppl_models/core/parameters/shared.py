"""Parameters that all labels have in common."""

from collections.abc import Collection
from dataclasses import dataclass

import jax
import numpy as np
import numpyro.distributions as dist

from ppl_models.core.arrays import Numbers, namespace, static
from ppl_models.core.circular import Angles
from ppl_models.core.errors import DataError
from ppl_models.core.parameters.base import Parameter, SharedEntries
from ppl_models.core.parameters.sites import JointPrior
from ppl_models.core.parameters.specification import Choices, Layout

UNEQUAL = "must be the same under every label wherever it is shared"


class SharedPrior(JointPrior):
    """A prior in which the entries that the labels share count once."""


def differs_along(value: np.ndarray, axis: int) -> np.ndarray:
    """Which entries differ from the first along ``axis``. NaN equals NaN."""
    return ~np.isclose(value, value.take([0], axis), rtol=1e-9, atol=0, equal_nan=True)


def for_one_label(choices: Choices, names: Collection[str], label_dim: str) -> Choices:
    """What a user chose for these parameters, as if ``label_dim`` had a single label."""
    layout, fixed = choices.layout, {}
    for name in names:
        value, axis = choices.fixed_entries(name), layout.dims[name].index(label_dim)
        if differs_along(value, axis).any():
            raise DataError(f"fixed[{name!r}] {UNEQUAL}.")
        fixed[name] = value.take([0], axis)
    coords = {**layout.coords, label_dim: layout.coords[label_dim][:1]}
    return Choices(
        {name: choices.prior(name) for name in names}, fixed, Layout(layout.dims, coords)
    )


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Shared(Parameter):
    """The value of ``one``, a parameter for a single label, repeated for every label.

    The coordinates and the prior are those of ``one``. The labels run along ``axis`` of the value,
    and along ``packed_axis`` once it is packed. Both count from the end.
    """

    one: Parameter
    axis: int = static()
    packed_axis: int = static()

    @classmethod
    def of(cls, one: Parameter, axis: int, n_labels: int) -> "Shared":
        axis -= len(one.shape)
        fixed, packed_axis = one.fixed.repeat(n_labels, axis), axis - (one.angles is not None)
        return cls(fixed, one.movable, one.index, one, axis, packed_axis)

    def first(self, value: Numbers) -> Numbers:
        """The value of ``one``."""
        return value[(..., slice(1), *[slice(None)] * (-1 - self.axis))]

    def repeated(self, value: Numbers) -> Numbers:
        """The inverse of `first`."""
        return namespace(value).repeat(value, self.shape[self.axis], self.axis)

    def from_grid(self, grid: Numbers) -> Numbers:
        return self.repeated(self.one.from_grid(grid))

    def to_grid(self, value: Numbers) -> Numbers:
        return self.one.to_grid(self.first(value))

    def pack(self, value: Numbers) -> Numbers:
        labels_first = value[None].swapaxes(0, self.axis)
        return self.one.pack(labels_first).swapaxes(0, self.packed_axis)[0]

    def unpack(self, packed: Numbers) -> Numbers:
        """Labels that disagree, as those of a start do, are averaged."""
        return self.repeated(self.one.unpack(packed.mean(self.packed_axis, keepdims=True)))

    def log_prior(self, value: Numbers) -> Numbers:
        return self.one.log_prior(self.first(value))

    def full_log_prior(self, value: Numbers) -> Numbers:
        return self.one.full_log_prior(self.first(value))

    def log_jacobian(self, grid: Numbers) -> Numbers:
        return self.one.log_jacobian(grid)

    def site_log_jacobian(self, grid: Numbers) -> Numbers:
        return self.one.site_log_jacobian(grid)

    def sample(self, key: jax.Array) -> jax.Array:
        return self.repeated(self.one.sample(key))

    def distribution(self) -> dist.Distribution:
        prior = self.one.distribution()
        if prior is None or prior.event_dim >= -self.axis:
            return SharedPrior(self)
        batch_shape = self.shape[: len(self.shape) - prior.event_dim]
        is_first = np.indices(batch_shape)[self.axis + prior.event_dim] == 0
        return prior.expand(batch_shape).mask(is_first)

    def describe(self) -> str:
        return f"{self.one.describe()}, shared"

    @property
    def is_flat(self) -> bool:
        return self.one.is_flat

    @property
    def angles(self) -> Angles | None:
        angles = self.one.angles
        return angles and angles._replace(entries=self.repeated(angles.entries))

    @property
    def shared_entries(self) -> SharedEntries:
        return SharedEntries(np.ones(self.shape, bool), self.axis)

    def same(self, value: np.ndarray, other: np.ndarray, tolerance: float) -> np.ndarray:
        return self.one.same(value, other, tolerance)

    def flaw(self, value: np.ndarray) -> str | None:
        return (
            UNEQUAL if differs_along(value, self.axis).any() else self.one.flaw(self.first(value))
        )

    def at_boundary(self, value: np.ndarray) -> np.ndarray:
        return self.repeated(self.one.at_boundary(self.first(value)))

    def collapsed(self, value: np.ndarray) -> bool:
        return self.one.collapsed(self.first(value))

    def inward(self, value: np.ndarray) -> np.ndarray:
        return self.repeated(self.one.inward(self.first(value)))


def pooled(parameter: Parameter, sums: Numbers) -> Numbers:
    """Add up statistics ``[label, ...]`` over the labels, if they share ``parameter``."""
    return sums.sum(0, keepdims=True) if isinstance(parameter, Shared) else sums


def unshared(parameter: Parameter) -> Parameter:
    """The one-label parameter inside a `Shared` one. Any other is returned as it is."""
    return parameter.one if isinstance(parameter, Shared) else parameter
