"""What all parameters share, and how one becomes a NumPyro sample site."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jaxtyping import Bool, Float, Int
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.transforms import Transform, biject_to

from ppl_models.core.arrays import namespace
from ppl_models.core.circular import Angles

# NumPy on the host, JAX inside compiled code.
type Numbers = Any
type Values = dict[str, Numbers]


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
        raise NotImplementedError

    def to_grid(self, value: Numbers) -> Numbers:
        raise NotImplementedError

    def log_prior(self, value: Numbers) -> Numbers:
        raise NotImplementedError

    def sample(self, key: jax.Array) -> jax.Array:
        raise NotImplementedError

    def describe(self) -> str:
        """The prior, in a few words."""
        raise NotImplementedError

    @property
    def is_flat(self) -> bool:
        raise NotImplementedError

    def log_jacobian(self, grid: Numbers) -> Numbers:
        """Of the map from the movable cells to the space on which `log_prior` is a density."""
        return 0.0

    @property
    def angles(self) -> Angles | None:
        """The free entries that are directions, if there are any."""
        return None

    def same(self, value: np.ndarray, other: np.ndarray, tolerance: float) -> np.ndarray:
        """Which entries mean the same, to a relative ``tolerance``. NaN equals NaN."""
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
        return namespace(self.fixed).isnan(self.fixed)

    def spread(self, vector: Numbers) -> Numbers:
        """The unconstrained vector as a grid."""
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
        return self.from_grid(self.spread(vector))

    def unconstrain(self, value: Numbers) -> Numbers:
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
    """The reflection that turns rows which are zero at their last member into rows that sum to
    zero.

    Being orthogonal, it treats all members alike, which a reference category does not. Returns its
    vector, for `reflect`, and the members that remain free to move.
    """
    last = members & (np.cumsum(members[..., ::-1], -1)[..., ::-1] == 1)
    normal = last - members / np.sqrt(np.maximum(members.sum(-1, keepdims=True), 1))
    length = np.linalg.norm(normal, axis=-1, keepdims=True)
    return np.sqrt(2) * normal / np.where(length > 0, length, 1), members & ~last


def reflect(rows: Numbers, mirror: Numbers) -> Numbers:
    return rows - mirror * (rows * mirror).sum(-1, keepdims=True)


def sample_sites(parameters: Mapping[str, Parameter]) -> Values:
    """Draw every parameter from its prior, as a NumPyro site of the same name and units."""
    return {
        name: numpyro.sample(name, _Prior(parameter))
        if parameter.size
        else numpyro.deterministic(name, jnp.asarray(parameter.fixed))
        for name, parameter in parameters.items()
    }


def log_prior(parameters: Mapping[str, Parameter], values: Values) -> Numbers:
    return sum(p.log_prior(values[name]) for name, p in parameters.items() if p.size)


def nearest(parameters: Mapping[str, Parameter], values: Values) -> Values:
    """``values`` with the fixed entries put back and the free ones inside their ranges."""
    return {name: p.nearest(values[name]) for name, p in parameters.items()}


def n_free(parameters: Mapping[str, Parameter]) -> int:
    """The number of coordinates that an engine moves."""
    return sum(p.size for p in parameters.values())


class _Prior(Distribution):
    pytree_data_fields = ("parameter",)

    def __init__(self, parameter: Parameter) -> None:
        self.parameter = parameter
        super().__init__(event_shape=parameter.shape, validate_args=False)

    @constraints.dependent_property(is_discrete=False)
    def support(self) -> constraints.Constraint:
        return _Range(self.parameter)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        keys = jax.random.split(key, int(np.prod(sample_shape)))
        return jax.vmap(self.parameter.sample)(keys).reshape(sample_shape + self.event_shape)

    def log_prob(self, value: Any, intermediates: Any = None) -> jax.Array:
        lead = value.shape[: value.ndim - self.event_dim]
        if not lead:
            return jnp.asarray(self.parameter.log_prior(jnp.asarray(value)))
        return jax.vmap(self.parameter.log_prior)(value.reshape(-1, *self.event_shape)).reshape(
            lead
        )


class _Range(constraints.Constraint):
    def __init__(self, parameter: Parameter) -> None:
        self.parameter = parameter

    @property
    def event_dim(self) -> int:
        return len(self.parameter.shape)

    def __call__(self, value: Any) -> jax.Array:
        return jnp.isfinite(self.parameter.unconstrain(value)).all(-1)

    def feasible_like(self, prototype: Any) -> jax.Array:
        return jnp.broadcast_to(
            self.parameter.constrain(jnp.zeros(self.parameter.size)), prototype.shape
        )

    def tree_flatten(self) -> Any:
        return (self.parameter,), (("parameter",), {})


@biject_to.register(_Range)
class _Coordinates(Transform):
    domain = constraints.real_vector

    def __init__(self, codomain: _Range) -> None:
        self.parameter = codomain.parameter

    @property
    def codomain(self) -> constraints.Constraint:
        return _Range(self.parameter)

    def __call__(self, x: Any) -> Any:
        return self.parameter.constrain(jnp.asarray(x))

    def _inverse(self, y: Any) -> Any:
        return self.parameter.unconstrain(jnp.asarray(y))

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Any:
        return jnp.broadcast_to(self.parameter.log_jacobian(self.parameter.spread(x)), x.shape[:-1])

    def forward_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[:-1] + self.parameter.shape

    def inverse_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[: len(shape) - len(self.parameter.shape)], self.parameter.size)

    def tree_flatten(self) -> Any:
        return (self.parameter,), (("parameter",), {})
