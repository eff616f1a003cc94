"""Parameters as NumPyro sample sites, each with the distribution that its prior is."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints
from numpyro.distributions.transforms import Transform, biject_to

from ppl_models.core.arrays import Numbers
from ppl_models.core.parameters.base import Parameter, Values, drawn_in_turn


def sample_sites(parameters: Mapping[str, Parameter]) -> Values:
    """Draw every parameter from its prior, as a NumPyro site of the same name and units.

    A parameter that is wholly fixed is a deterministic site.
    """

    def site(name: str, parameter: Parameter) -> Numbers:
        if parameter.size:
            return numpyro.sample(name, ScaleFree(parameter))
        return numpyro.deterministic(name, jnp.asarray(parameter.fixed))

    return drawn_in_turn(parameters, site)


def _draws(parameter: Parameter, key: Array | None, sample_shape: tuple[int, ...]) -> Array:
    assert key is not None
    keys = jax.random.split(key, math.prod(sample_shape))
    return jax.vmap(parameter.sample)(keys).reshape(sample_shape + parameter.shape)


class ScaleFree(dist.Independent):
    """``prior.to_event()`` for a parameter's prior, which is the ``base_dist``.

    The density is the prior's own. The support is the parameter's range, whose bijection is the
    parameter's scale-free coordinates, so NumPyro's samplers work whatever the data's units.
    Draws keep to that range and to the fixed entries.
    """

    pytree_data_fields = ("parameter",)

    def __init__(self, parameter: Parameter) -> None:
        self.parameter = parameter
        if parameter.is_flat:
            prior = dist.ImproperUniform(self.support, (), parameter.shape, validate_args=False)
        else:
            prior = parameter.distribution() or JointPrior(parameter)
        super().__init__(prior, len(prior.batch_shape), validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        return _Range(self.parameter)

    @property
    def has_rsample(self) -> bool:
        return False

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        return _draws(self.parameter, key, sample_shape)

    # `Independent` hands these to its base, which knows neither the range nor the fixed entries.
    sample_with_intermediates = dist.Distribution.sample_with_intermediates
    expand = dist.Distribution.expand


class JointPrior(dist.Distribution):
    """A prior that NumPyro lacks, with the parameter's own density. Its subclasses name it."""

    pytree_data_fields = ("parameter",)

    def __init__(self, parameter: Parameter) -> None:
        self.parameter = parameter
        super().__init__(event_shape=parameter.shape, validate_args=False)

    @constraints.dependent_property(is_discrete=False)
    def support(self) -> constraints.Constraint:
        return _Range(self.parameter)

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        return _draws(self.parameter, key, sample_shape)

    def log_prob(self, value: Numbers, intermediates: object = None) -> Array:
        lead = value.shape[: value.ndim - self.event_dim]
        each = jnp.reshape(value, (-1, *self.event_shape))
        return jax.vmap(self.parameter.full_log_prior)(each).reshape(lead)


class ConditionalDirichlet(JointPrior):
    """A Dirichlet on each row, given the row's fixed entries."""


class StandardisedNormal(JointPrior):
    """Independent normals on a regression's coefficients per sd of each centred covariate."""


class CircularRegressionPrior(JointPrior):
    """A wrapped prior on the coefficients that are angles, and an ordinary one on the others."""


class MatrixT(JointPrior):
    """Normal columns whose shared inverse-Wishart covariance is integrated out."""


class _Range(constraints.Constraint):
    """The values that a parameter can take."""

    def __init__(self, parameter: Parameter) -> None:
        self.parameter = parameter

    @property
    def event_dim(self) -> int:
        return len(self.parameter.shape)

    def __call__(self, value: Numbers) -> Array:
        return jnp.isfinite(self.parameter.unconstrain(value)).all(-1)

    def feasible_like(self, prototype: Numbers) -> Array:
        return jnp.broadcast_to(
            self.parameter.constrain(jnp.zeros(self.parameter.size)), prototype.shape
        )

    def tree_flatten(self) -> tuple[tuple[Parameter], object]:
        return (self.parameter,), (("parameter",), {})


@biject_to.register(_Range)
class _Coordinates(Transform):
    """The map from a parameter's unconstrained vector to its value."""

    domain = constraints.real_vector

    def __init__(self, codomain: _Range) -> None:
        self.parameter = codomain.parameter

    @property
    def codomain(self) -> constraints.Constraint:
        return _Range(self.parameter)

    def __call__(self, x: Numbers) -> Array:
        return self.parameter.constrain(jnp.asarray(x))

    def _inverse(self, y: Numbers) -> Array:
        return self.parameter.unconstrain(jnp.asarray(y))

    def log_abs_det_jacobian(self, x: Numbers, y: Numbers, intermediates: object = None) -> Array:
        grid = self.parameter.embed(x)
        return jnp.broadcast_to(self.parameter.site_log_jacobian(grid), x.shape[:-1])

    def forward_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape[:-1] + self.parameter.shape

    def inverse_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[: len(shape) - len(self.parameter.shape)], self.parameter.size)

    def tree_flatten(self) -> tuple[tuple[Parameter], object]:
        return (self.parameter,), (("parameter",), {})
