"""Prior distributions of the library's own, and checks and descriptions of any prior."""

import functools
from collections.abc import Callable
from typing import Any, Literal, cast

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints

from ppl_models.core.arrays import Numbers
from ppl_models.core.codec import arguments, storable
from ppl_models.core.errors import DataError
from ppl_models.core.numpyro_internals import pytree_fields

type Prior = Literal["weak", "flat"] | dist.Distribution

# The most draws from a prior that are made in search of one in the parameter's range.
_MOST_TRIES = 10_000


class ShiftedGamma(dist.Distribution):
    """``floor`` plus a Gamma of shape 2.

    Its density falls to zero at the floor, so a scale cannot collapse, yet is nearly flat beside
    any likelihood, so states far narrower than the data as a whole are not widened.
    """

    pytree_data_fields = ("floor", "scale")

    def __init__(self, floor: Numbers, scale: Numbers) -> None:
        self.floor, self.scale = floor, scale
        super().__init__(np.broadcast_shapes(np.shape(floor), np.shape(scale)), validate_args=False)

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:
        return constraints.greater_than(self.floor)

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        waits = jax.random.exponential(key, (2, *sample_shape, *self.batch_shape))
        return self.floor + self.scale * waits.sum(0)

    def log_prob(self, value: Numbers, intermediates: object = None) -> jax.Array:
        excess = (value - self.floor) / self.scale
        return jnp.log(excess / self.scale) - excess


@storable("ridge")
class Ridge(dist.Distribution):
    """Independent normals on standardised logit coefficients, measured from the last state's."""

    pytree_data_fields = ("scale",)
    support = constraints.real

    def __init__(self, scale: Numbers) -> None:
        self.scale = scale
        super().__init__(validate_args=False)

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        return (self.scale * jax.random.normal(key, sample_shape)).at[..., -1].set(0)

    def log_prob(self, value: Numbers, intermediates: object = None) -> jax.Array:
        return normal(0.0, self.scale).log_prob(value[..., :-1] - value[..., -1:])


@functools.cache
def _ordered(cls: type[dist.Distribution]) -> type[dist.Distribution]:
    """A subclass of the same name whose pytree fields come in a fixed order."""
    fields, auxiliary = pytree_fields(cls)
    members = {
        "gather_pytree_data_fields": staticmethod(lambda: fields),
        "gather_pytree_aux_fields": staticmethod(lambda: auxiliary),
        "__reduce__": lambda self: (_as_ordered, (cls, vars(self))),
    }
    return type(cls)(cls.__name__, (cls,), members)  # type: ignore[misc]


def _as_ordered(cls: type, attributes: dict[str, object]) -> dist.Distribution:
    prior = object.__new__(_ordered(cls))
    vars(prior).update(attributes)
    return prior


def in_order[Given: dist.Distribution | None](prior: Given) -> Given:
    """``prior`` with its arrays in a fixed order; None stays None.

    NumPyro's order varies between processes, and with it the key to the compile cache.
    """
    return prior if prior is None else cast(Given, _as_ordered(type(prior), vars(prior)))


def normal(loc: Numbers, scale: Numbers) -> dist.Normal:
    """A normal that is not validated, since validating on the host compiles small programs."""
    return dist.Normal(loc, scale, validate_args=False)


def location_width(sd: Numbers, reach: Numbers) -> Numbers:
    """The sd of a location's weak prior, in multiples of the data's ``sd``.

    It is 2.5, or more if the value furthest from the mean, ``reach`` away, would otherwise lie
    beyond three prior sds.
    """
    return np.maximum(2.5, reach / (3 * sd))


def bounds(prior: dist.Distribution | None) -> tuple[np.ndarray, np.ndarray]:
    """The lower and upper ends of a prior's support, infinite where it has none."""
    # NumPyro's constraints share no base class for "has a bound", only these attribute names.
    support = None if prior is None else prior.support
    return (
        np.asarray(getattr(support, "lower_bound", -np.inf), float),
        np.asarray(getattr(support, "upper_bound", np.inf), float),
    )


def require_shape(name: str, prior: Any, shape: tuple[int, ...]) -> None:
    """Refuse a prior that does not broadcast to the parameter."""
    given = prior.shape()
    if len(given) > len(shape) or any(
        a not in (1, b) for a, b in zip(given[::-1], shape[::-1], strict=False)
    ):
        raise DataError(
            f"The prior of {name!r} has shape {given}, but the parameter has shape {shape}."
        )


def entry_by_entry(
    name: str, prior: dist.Distribution, shape: tuple[int, ...]
) -> dist.Distribution:
    """``prior`` as independent continuous distributions, one per entry."""
    while isinstance(prior, dist.Independent):
        prior = prior.base_dist
    require_shape(name, prior, shape)
    if prior.event_shape or prior.is_discrete:
        raise DataError(
            f"The prior of {name!r} must be continuous and apply entry by entry, as a Normal or a "
            "Gamma does. No ordering is needed: labels are aligned after sampling."
        )
    return prior


def chosen(
    name: str, prior: Prior, weak: dist.Distribution | None, shape: tuple[int, ...]
) -> dist.Distribution | None:
    """The entry-by-entry distribution that ``prior`` stands for; None if it is flat."""
    if isinstance(prior, str):
        return in_order(weak if prior == "weak" else None)
    return in_order(entry_by_entry(name, prior, shape))


def draw(prior: dist.Distribution, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Independent draws in ``shape``, to which the prior broadcasts."""
    return prior.expand(shape).sample(key)


def draw_until(
    draw: Callable[[jax.Array], jax.Array],
    is_outside: Callable[[jax.Array], jax.Array],
    key: jax.Array,
    shape: tuple[int, ...],
    most_tries: int = _MOST_TRIES,
) -> jax.Array:
    """Rejection sampling: redraw the entries that are outside, up to ``most_tries`` times."""

    def redraw(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        tries, value = state
        fresh = draw(jax.random.fold_in(key, tries))
        return tries + 1, jnp.where((tries == 0) | is_outside(value), fresh, value)

    return jax.lax.while_loop(
        lambda state: (state[0] == 0) | (state[0] < most_tries) & is_outside(state[1]).any(),
        redraw,
        (jnp.asarray(0), jnp.zeros(shape)),
    )[1]


def describe(name: str, **values: object) -> str:
    """``Normal(loc=0, scale=2.5)``, with equal rows or entries shown once."""

    def show(value: object) -> str:
        if isinstance(value, dist.Distribution):
            return describe_distribution(value)
        array = np.asarray(value)
        if array.dtype.kind not in "fiu":
            return type(value).__name__
        while array.ndim and array.size and (array == array[0]).all():
            array = np.asarray(array[0])
        text = np.array2string(
            np.asarray(array, float),
            threshold=12,
            separator=", ",
            formatter={"all": "{:.4g}".format},
        )
        return " ".join(text.split())

    return f"{name}({', '.join(f'{key}={show(value)}' for key, value in values.items())})"


def describe_distribution(prior: str | dist.Distribution) -> str:
    """A prior as the call that makes it."""
    if isinstance(prior, str):
        return prior
    try:
        return describe(type(prior).__name__, **arguments(prior))
    except AttributeError:
        return type(prior).__name__
