"""A mixture of several members of one family under each label."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, cast

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from jax import Array
from jaxtyping import Float
from numpyro.distributions import constraints

from ppl_models.core.arrays import Numbers, Tree, safe_log
from ppl_models.core.kmeans import k_means
from ppl_models.core.outliers import drawn_in
from ppl_models.core.parameters import Parameter, Simplex, Values
from ppl_models.core.parameters.shared import pooled, unshared
from ppl_models.execution.parts import Parts
from ppl_models.observations.arguments import SIMPLEX, Profile
from ppl_models.observations.family import Bounds, Family, Observations

COMPONENT = "component"
MAX_COMPONENTS = 64
# The weights have one axis, but not the one of symbols or columns that `n_axes` counts.
WEIGHTS = SIMPLEX._replace(n_axes=0)


class ComponentMixture(dist.Distribution):
    """A mixture over the last batch axis of ``components``, whose range may depend on the row."""

    pytree_data_fields = ("weights", "components")
    arg_constraints: ClassVar = {"weights": constraints.simplex}

    def __init__(self, weights: Array, components: dist.Distribution) -> None:
        self.weights, self.components = weights, components
        shape = jnp.broadcast_shapes(weights.shape, components.batch_shape)
        super().__init__(shape[:-1], components.event_shape, validate_args=False)

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        return self.components.support

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        assert key is not None
        keys, shape = jax.random.split(key), sample_shape + self.batch_shape
        every = self.components.expand((*shape, self.weights.shape[-1])).sample(keys[0])
        chosen = jax.random.categorical(keys[1], safe_log(self.weights), shape=shape)
        return _at_component(jnp.asarray(every), chosen)

    def log_prob(self, value: Numbers, intermediates: object = None) -> Array:
        each = self.components.log_prob(jnp.expand_dims(value, -1 - self.event_dim))
        return jax.nn.logsumexp(safe_log(self.weights) + each, -1)


def _at_component(value: Array, chosen: Array) -> Array:
    """``value[cell, chosen[cell], ...]``, for cells on any number of axes."""
    index = chosen.reshape(chosen.shape + (1,) * (value.ndim - chosen.ndim))
    return jnp.take_along_axis(value, index, chosen.ndim).squeeze(chosen.ndim)


@dataclass(frozen=True, eq=False, kw_only=True)
class WithComponents(Family):
    """``size`` members of ``base``, with ``weights``. Arguments are ``[label, component]``."""

    base: Family
    size: int

    @classmethod
    def of(cls, base: Family, size: int) -> "WithComponents":
        return cls(
            ComponentMixture,
            {**base.arguments, "weights": WEIGHTS},
            possible=base.possible,
            requirement=base.requirement,
            is_discrete=base.is_discrete,
            given=base.given,
            base=base,
            size=size,
        )

    @property
    def has_closed_form(self) -> bool:
        return self.base.has_closed_form

    @property
    def is_vector(self) -> bool:
        return self.base.is_vector

    @property
    def is_circular(self) -> bool:
        return self.base.is_circular

    def _each(self, arguments: Values) -> Values:
        """The arguments of ``base``, all with an axis for the components."""
        given = {name: arguments[name][..., None] for name in self.given if name in arguments}
        return {name: arguments[name] for name in self.base.arguments} | given

    def as_labels(self, arguments: Values, axis: int = 0) -> Values:
        """The arguments of ``base``, with every component as a label of its own along ``axis``."""
        joined = {name: value for name, value in arguments.items() if name != "weights"}
        for name in self.base.arguments:
            shape = joined[name].shape
            joined[name] = joined[name].reshape(*shape[:axis], -1, *shape[axis + 2 :])
        return joined

    def _by_component(self, tree: Tree) -> Tree:
        """The inverse of `as_labels`, for arrays with labels first."""
        return jax.tree.map(lambda part: part.reshape(-1, self.size, *part.shape[1:]), tree)

    def distribution(self, arguments: Values) -> dist.Distribution:
        return ComponentMixture(arguments["weights"], self.base.distribution(self._each(arguments)))

    def axes(self, argument: str) -> tuple[str, ...]:
        return COMPONENT, *(() if argument == "weights" else self.base.axes(argument))

    def labels(self, axis: str, profile: Profile) -> tuple[Hashable, ...]:
        return tuple(range(self.size)) if axis == COMPONENT else self.base.labels(axis, profile)

    def read(
        self, named: list[pd.Series], given: Values, symbols: tuple[Hashable, ...]
    ) -> Observations:
        return self.base.read(named, given, symbols)

    def write(self, y: np.ndarray, profile: Profile) -> Any:
        return self.base.write(y, profile)

    def points(self, y: Observations, given: Values) -> Observations:
        return self.base.points(y, given)

    def profile(self, parts: Parts, symbols: tuple[Hashable, ...]) -> Profile:
        return self.base.profile(parts, symbols)

    def features(self, y: Observations, given: Values, profile: Profile) -> np.ndarray:
        return self.base.features(y, given, profile)

    def guess(
        self,
        y: Observations,
        weights: np.ndarray,
        given: Values,
        profile: Profile,
        rng: np.random.Generator | None,
    ) -> Values:
        """Each label's rows are clustered by place, or at times by their distance from its mean."""
        rng = rng or np.random.default_rng(0)
        points, is_seen = drawn_in(self.features(y, given, profile)), ~np.isnan(y).all(1)
        shares = rng.dirichlet(np.ones(self.size), weights.shape)
        for label, own in enumerate(weights.T):
            rows = np.flatnonzero((own > own.max() / 2) & is_seen)
            if len(rows) >= 2 * self.size:
                view = points[rows]
                if rng.random() < 0.25:
                    view = np.linalg.norm(view - view.mean(0), axis=1, keepdims=True)
                clusters = np.eye(self.size)[k_means(view, self.size, rng, 3)]
                shares[rows, label] = clusters + 0.002 * shares[rows, label]
        owned = weights[..., None] * shares
        each = self.base.guess(y, owned.reshape(len(y), -1), given, profile, rng)
        counts = owned.sum(0) + 1
        return self._by_component(each) | {"weights": counts / counts.sum(1, keepdims=True)}

    def sort_keys(self, packed: Values) -> list[np.ndarray]:
        """Keys that do not depend on the order of a label's components."""
        if self.is_circular:
            return self.base.sort_keys({"loc": packed["loc"].mean(1)})
        return super().sort_keys(
            {name: np.sort(value.reshape(len(value), -1)) for name, value in packed.items()}
        )

    def given_missing(self, arguments: Values, y: Array) -> tuple[dist.Distribution, Array]:
        components, value = self.base.given_missing(self._each(arguments), y[..., None, :])
        value = value[..., 0, :] if self.is_vector else value[..., 0]
        return ComponentMixture(arguments["weights"], components), value

    def _log_joint(
        self, arguments: Values, y: Array, partly_missing: bool
    ) -> Float[Array, "row label component"]:
        each = self.base.log_density(self.as_labels(arguments, 1), y, partly_missing=partly_missing)
        return safe_log(arguments["weights"]) + each.reshape(len(y), -1, self.size)

    def log_density(self, arguments: Values, y: Array, *, partly_missing: bool) -> Array:
        found = jax.nn.logsumexp(self._log_joint(arguments, y, partly_missing), -1)
        return jnp.where(jnp.isnan(y).all(1, keepdims=True), 0, found)

    def sample(self, arguments: Values, key: Array) -> Array:
        keys = jax.random.split(key)
        chosen = jax.random.categorical(keys[0], safe_log(arguments["weights"]))
        own = {name: _at_component(arguments[name], chosen) for name in self.base.arguments}
        return self.base.sample(own | {name: arguments[name] for name in self.given}, keys[1])

    def mean(self, arguments: Values) -> Array:
        return (arguments["weights"][..., None] * self.base.mean(self._each(arguments))).sum(-2)

    def probability_below(self, arguments: Values, y: Array) -> Array:
        return self.probability_bounds(arguments, y, -np.pi)[1]

    def probability_bounds(self, arguments: Values, y: Array, cut: Numbers) -> Bounds:
        lower, upper = self.base.probability_bounds(self._each(arguments), y[..., None, :], cut)
        weights = arguments["weights"][..., None]
        return (weights * lower).sum(-2), (weights * upper).sum(-2)

    def statistics(
        self, values: Values, y: Array, weights: Array, *, partly_missing: bool
    ) -> tuple[Tree, Float[Array, "label component"]]:
        """Those of ``base`` for each component, and the components' expected counts."""
        arguments = {name: value[None] for name, value in values.items()}
        owned = weights[..., None] * jax.nn.softmax(self._log_joint(arguments, y, partly_missing))
        owned = jnp.where(jnp.isnan(y).all(1)[:, None, None], 0, owned)
        each = self.base.statistics(
            self.as_labels(values), y, owned.reshape(len(y), -1), partly_missing=partly_missing
        )
        return self._by_component(each), owned.sum(0)

    def maximum(
        self,
        values: Values,
        statistics: tuple[Tree, Array],
        parameters: Mapping[str, Parameter],
        newton_steps: Array,
    ) -> Values:
        own, weights = (
            {name: parameters[name] for name in self.base.arguments},
            parameters["weights"],
        )
        best = cast(Simplex, unshared(weights)).mode(pooled(weights, statistics[1]))
        each = self.base.maximum(self._each(values), statistics[0], own, newton_steps)
        return each | {"weights": jnp.broadcast_to(best, weights.shape)}
