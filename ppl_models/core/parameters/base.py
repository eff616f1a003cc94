"""What all parameters share: a prior, fixed entries, and scale-free coordinates."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int
from numpyro.distributions import Distribution

from ppl_models.core.arrays import Numbers, namespace
from ppl_models.core.circular import Angles

type Values = dict[str, Numbers]


class SharedEntries(NamedTuple):
    """The entries that are equal under every label, and the axis along which the labels run."""

    mask: Bool[np.ndarray, "*shape"]
    axis: int = 0


@dataclass(frozen=True, eq=False)
class Parameter:
    """An array in the data's own units, as a smooth image of scale-free coordinates.

    The coordinates form a grid with one block per state or component. Cells of the grid that are
    not ``movable`` stay zero; ``index`` lists the others, which make up the unconstrained vector.
    ``fixed`` is NaN wherever the value varies. Methods other than the prior's accept NumPy arrays
    as well as JAX's, and any leading axes.
    """

    fixed: Float[np.ndarray, "*shape"]
    movable: Bool[np.ndarray, "block coordinate"]
    index: Int[np.ndarray, " size"]

    def from_grid(self, grid: Numbers) -> Numbers:
        """The value at these coordinates."""
        raise NotImplementedError

    def to_grid(self, value: Numbers) -> Numbers:
        """The coordinates of this value."""
        raise NotImplementedError

    def log_prior(self, value: Numbers) -> Numbers:
        """The prior's term in the objective that the engines maximise."""
        raise NotImplementedError

    def full_log_prior(self, value: Numbers) -> Numbers:
        """The prior's log density: `log_prior`, unless the point engines give it less weight."""
        return self.log_prior(value)

    def sample(self, key: jax.Array) -> jax.Array:
        """One draw from the prior, inside the parameter's range."""
        raise NotImplementedError

    def distribution(self) -> Distribution | None:
        """A proper prior as a NumPyro distribution of the value's shape, if there is one for it."""
        return None

    @property
    def governs(self) -> str | None:
        """The name of another parameter whose prior depends on this one's value."""
        return None

    def condition(self, value: Numbers, governed: "Parameter") -> "Parameter":
        """The parameter that this one `governs`, with its prior given this ``value``."""
        raise NotImplementedError

    def describe(self) -> str:
        """The prior, in a few words."""
        raise NotImplementedError

    @property
    def is_flat(self) -> bool:
        """Whether the prior is improper and uniform."""
        raise NotImplementedError

    def log_jacobian(self, grid: Numbers) -> Numbers:
        """The log Jacobian from the coordinates to the space where `log_prior` is a density."""
        return 0.0

    def site_log_jacobian(self, grid: Numbers) -> Numbers:
        """The log Jacobian from the coordinates to the space of `distribution`."""
        return self.log_jacobian(grid)

    def on_free_entries(self, prior: Distribution) -> Distribution:
        """An entry-by-entry ``prior`` in the value's shape, with any fixed entries masked."""
        expanded = prior.expand(self.shape)
        return expanded if self.size == self.fixed.size else expanded.mask(self.varies)

    @property
    def angles(self) -> Angles | None:
        """The free entries that are directions, if there are any."""
        return None

    @property
    def shared_entries(self) -> SharedEntries | None:
        """The entries that all labels have in common, if there are any."""
        return None

    def without_copies(self, chosen: Bool[np.ndarray, "*shape"]) -> Bool[np.ndarray, "*shape"]:
        """The ``chosen`` entries, with a shared one under only the first label that has it."""
        if (shared := self.shared_entries) is None:
            return chosen
        return chosen & ~(shared.mask & (np.cumsum(chosen, shared.axis) > 1))

    def same(self, value: np.ndarray, other: np.ndarray, tolerance: float) -> np.ndarray:
        """Which entries are equal, to a relative ``tolerance``. NaN equals NaN."""
        return np.isclose(value, other, rtol=tolerance, atol=0, equal_nan=True)

    def flaw(self, value: np.ndarray) -> str | None:
        """Why a user's ``value`` is not a possible one, or None."""
        return None

    def at_boundary(self, value: np.ndarray) -> np.ndarray:
        """Which estimated entries lie on the edge of their range."""
        return np.zeros(self.shape, bool)

    def collapsed(self, value: np.ndarray) -> bool:
        """Whether the estimate is a spike of the likelihood rather than a fit."""
        return False

    def inward(self, value: np.ndarray) -> np.ndarray:
        """``value`` moved off the edge of its range, where gradients vanish."""
        return value

    def nearest(self, value: Numbers) -> Numbers:
        """``value`` with the fixed entries put back and the free ones inside their range."""
        return self.unpack(self.pack(value))

    def pack(self, value: Numbers) -> Numbers:
        """Scale-free numbers for averaging, extrapolating and matching labels.

        They have the value's own axes, and angles have one more after those.
        """
        return self._as_value(self.to_grid(value))

    def unpack(self, packed: Numbers) -> Numbers:
        """The inverse of `pack`."""
        return self.from_grid(self._as_grid(packed))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.fixed.shape

    @property
    def size(self) -> int:
        """The number of free coordinates."""
        return len(self.index)

    @property
    def varies(self) -> Numbers:
        """Which entries of the value are not fixed."""
        return namespace(self.fixed).isnan(self.fixed)

    def embed(self, vector: Numbers) -> Numbers:
        """Put the unconstrained vector into the movable cells of a grid of zeros."""
        lead = vector.shape[:-1]
        if self.size < self.movable.size:
            cells = np.zeros((*lead, self.movable.size), vector.dtype)
            if namespace(vector, self.index) is np:
                cells[..., self.index] = vector
                vector = cells
            else:
                vector = jnp.asarray(cells).at[..., self.index].set(vector, unique_indices=True)
        return vector.reshape(*lead, *self.movable.shape)

    def constrain(self, vector: Numbers) -> Numbers:
        """The value at an unconstrained vector."""
        return self.from_grid(self.embed(vector))

    def unconstrain(self, value: Numbers) -> Numbers:
        """The inverse of `constrain`."""
        grid = self.to_grid(value)
        return grid.reshape(*grid.shape[:-2], self.movable.size)[..., self.index]

    def _as_grid(self, value: Numbers) -> Numbers:
        return value.reshape(*value.shape[: value.ndim - self.fixed.ndim], *self.movable.shape)

    def _as_value(self, grid: Numbers) -> Numbers:
        return grid.reshape((*grid.shape[:-2], *self.shape))


def centre(rows: Numbers, members: Numbers) -> Numbers:
    """Subtract from each row's ``members`` their mean."""
    xp = namespace(rows, members)
    count = xp.maximum(members.sum(-1, keepdims=True), 1)
    return rows - members * xp.where(members, rows, 0).sum(-1, keepdims=True) / count


def mirror_for(members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The Householder reflection that maps rows that end in zero to rows that sum to zero.

    Only each row's ``members`` take part. Being orthogonal, it treats them all alike, which a
    reference category does not. Returns its vector, for `reflect`, and the members but the last.
    """
    last = members & (np.cumsum(members[..., ::-1], -1)[..., ::-1] == 1)
    normal = last - members / np.sqrt(np.maximum(members.sum(-1, keepdims=True), 1))
    length = np.linalg.norm(normal, axis=-1, keepdims=True)
    return np.sqrt(2) * normal / np.where(length > 0, length, 1), members & ~last


def reflect(rows: Numbers, mirror: Numbers) -> Numbers:
    """Apply the Householder reflection with the vector ``mirror``. It is its own inverse."""
    return rows - mirror * (rows * mirror).sum(-1, keepdims=True)


def conditioned(parameters: Mapping[str, Parameter], values: Values) -> dict[str, Parameter]:
    """The parameters, with each prior given the ``values`` of those on which it depends."""
    return dict(parameters) | {
        p.governs: p.condition(values[name], parameters[p.governs])
        for name, p in parameters.items()
        if p.governs and p.governs in parameters
    }


def drawn_in_turn(
    parameters: Mapping[str, Parameter], draw: Callable[[str, Parameter], Numbers]
) -> Values:
    """Return ``draw(name, parameter)`` for each parameter, given those that govern its prior."""
    first = {name: draw(name, p) for name, p in parameters.items() if p.governs}
    rest = conditioned(parameters, first).items()
    return {name: first[name] if name in first else draw(name, p) for name, p in rest}


def log_prior(parameters: Mapping[str, Parameter], values: Values) -> Numbers:
    """The sum of the parameters' log priors."""
    each = conditioned(parameters, values).items()
    return sum(p.log_prior(values[name]) for name, p in each if p.size)


def nearest(parameters: Mapping[str, Parameter], values: Values) -> Values:
    """``values`` with the fixed entries put back and the free ones inside their ranges."""
    return {name: p.nearest(values[name]) for name, p in parameters.items()}


def collapsed(parameters: Mapping[str, Parameter], values: Values) -> list[str]:
    """The names of the parameters whose estimates are spikes of the likelihood."""
    return [name for name, p in parameters.items() if p.collapsed(values[name])]


def n_free(parameters: Mapping[str, Parameter]) -> int:
    """The number of coordinates that an engine moves."""
    return sum(p.size for p in parameters.values())
