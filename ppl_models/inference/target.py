"""A NumPyro program as a log density over one unconstrained vector."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float
from numpyro import handlers
from numpyro.distributions import Distribution
from numpyro.distributions.transforms import biject_to

from ppl_models.core.arrays import Numbers, ProgramData, Tree
from ppl_models.core.parameters import Parameter, Values
from ppl_models.core.parameters.sites import ScaleFree
from ppl_models.execution import stacks
from ppl_models.execution.runtime import compiled, on_device
from ppl_models.inference.em.step import Divided

# One entry of a NumPyro trace.
type Site = dict[str, Any]
type Program = Callable[[ProgramData], object]


class Density(NamedTuple):
    """``program(data)`` and the unconstrained shapes of its latent sites, in the vector's order."""

    program: Program
    sites: tuple[tuple[str, tuple[int, ...]], ...]

    def split(self, z: Numbers) -> Values:
        """Cut the vector into each site's coordinates."""
        ends = np.cumsum([0, *(math.prod(shape) for _, shape in self.sites)])
        return {
            name: z[..., start:end].reshape(z.shape[:-1] + shape)
            for (name, shape), start, end in zip(self.sites, ends, ends[1:], strict=False)
        }

    def trace(self, z: Float[Array, " size"], data: ProgramData) -> tuple[dict[str, Site], Array]:
        """The program's sites at ``z``, and the log Jacobian of constraining them."""
        parts, log_jacobians = self.split(z), []

        def constrain(site: Site) -> Array | None:
            if site["type"] != "sample" or site["name"] not in parts:
                return None
            value, log_jacobian = constrained(site["fn"], parts[site["name"]])
            log_jacobians.append(jnp.sum(log_jacobian))
            return value

        program = handlers.substitute(self.program, substitute_fn=constrain)
        return handlers.trace(program).get_trace(data), sum(log_jacobians, jnp.zeros(()))

    def terms(
        self, z: Float[Array, " size"], data: ProgramData, jacobian: Numbers
    ) -> tuple[Array, Array]:
        """The log density, with the Jacobian so weighted, and the log-likelihood in it."""
        sites, log_jacobian = self.trace(z, data)
        totals = {True: jnp.zeros(()), False: jnp.zeros(())}
        for site in sites.values():
            if site["type"] == "sample":
                totals[site["is_observed"]] += objective_term(site)
        return totals[True] + totals[False] + jacobian * log_jacobian, totals[True]

    def log_density(self, z: Float[Array, " size"], data: ProgramData) -> Array:
        """The log posterior density of ``z``, up to a constant."""
        return self.terms(z, data, 1)[0]


class WithChange(NamedTuple):
    """The data of a `Density` that wraps another: that one's ``data``, and what it changes."""

    data: ProgramData
    change: Tree


def in_place_of(data: ProgramData, batch: ProgramData) -> ProgramData:
    """Return ``batch``, wrapped in any `WithChange` that wraps ``data``."""
    return (
        data._replace(data=in_place_of(data.data, batch)) if isinstance(data, WithChange) else batch
    )


def constrained(prior: Distribution, x: Array) -> tuple[Array, Array]:
    """A latent site's value at the coordinates ``x``, and the log Jacobian of that map."""
    if isinstance(prior, ScaleFree):
        parameter = prior.parameter
        return parameter.constrain(x), parameter.log_jacobian(parameter.embed(x))
    transform = biject_to(prior.support)
    value = transform(x)
    return value, transform.log_abs_det_jacobian(x, value)


def objective_term(site: Site) -> Array:
    """Return a site's term of the objective, for which a `Parameter` has its `log_prior`."""
    if isinstance(site["fn"], ScaleFree):
        return jnp.sum(site["fn"].parameter.log_prior(site["value"]) * _scale(site))
    return site_log_prob(site).sum()


def _scale(site: Site) -> Numbers:
    return 1 if site["scale"] is None else site["scale"]


def site_log_prob(site: Site) -> Array:
    """The log density of a sample site's value, times any scale that a handler gave it."""
    return site["fn"].log_prob(site["value"]) * _scale(site)


class Point(NamedTuple):
    """The log density at one position, the log-likelihood in it, and its gradient."""

    value: float
    log_likelihood: float
    gradient: Float[np.ndarray, " size"]


@compiled
def _evaluate(
    density: Density, z: Array, data: ProgramData, jacobian: Array
) -> tuple[tuple[Array, Array], Array]:
    return jax.value_and_grad(density.terms, has_aux=True)(z, data, jacobian)


@compiled
def _shares(density: Density, z: Array, data: ProgramData, jacobian: Array, size: Array) -> Tree:
    """Some parts' terms of the density: each one's likelihood, and an equal share of the prior."""

    def share(part: ProgramData) -> tuple[Tree, None]:
        terms = jax.value_and_grad(density.terms, has_aux=True)(
            z, replace(part, weight=size), jacobian
        )
        return jax.tree.map(lambda term: term / size, terms), None

    return stacks.over(data, share)[0]


def _share(
    part: ProgramData, density: Density, z: np.ndarray, jacobian: Numbers, size: int
) -> Tree:
    return _shares(density, z, part, jacobian, np.float64(size))


class Objective(Protocol):
    """What a climb needs of a `Target`, or of one whose random effects are integrated out."""

    @property
    def is_serial(self) -> bool:
        """Whether evaluations must not overlap."""

    @property
    def widest(self) -> float: ...

    @property
    def scales(self) -> Callable[[np.ndarray], np.ndarray] | None: ...

    @property
    def constrain(self) -> Callable[[np.ndarray], Values]: ...

    @property
    def unconstrain(self) -> Callable[[Values], np.ndarray]: ...

    def evaluate(self, z: np.ndarray, /, *, jacobian: float) -> Point: ...


@dataclass(frozen=True, eq=False)
class Target:
    """A density with its data, and the maps between the vector and the parameters' values.

    ``widest`` is the largest posterior sd of a coordinate that can still be called an estimate.
    ``scales`` gives the coordinates' approximate sds near a point, in place of a measured
    curvature. ``divided`` is the same data in parts, where `evaluate` is faster so.
    """

    density: Density
    data: ProgramData
    constrain: Callable[[Float[np.ndarray, "*draw size"]], Values]
    unconstrain: Callable[[Values], Float[np.ndarray, " size"]]
    widest: float
    scales: Callable[[Float[np.ndarray, " size"]], Float[np.ndarray, " size"]] | None = None
    divided: Divided | None = None
    is_serial: ClassVar[bool] = False

    @classmethod
    def of_parameters(
        cls, program: Program, data: ProgramData, parameters: Mapping[str, Parameter]
    ) -> "Target":
        """For a program whose latent sites come from `sample_sites`; its maps compile nothing."""
        density = Density(
            program, tuple((name, (p.size,)) for name, p in parameters.items() if p.size)
        )

        def constrain(z: np.ndarray) -> Values:
            parts = density.split(z)
            return {
                name: p.constrain(parts.get(name, z[..., :0])) for name, p in parameters.items()
            }

        def unconstrain(values: Values) -> np.ndarray:
            return np.concatenate(
                [p.unconstrain(values[name]) for name, p in parameters.items()], -1
            )

        data = data if isinstance(data, Divided) else on_device(data)
        return cls(density, data, constrain, unconstrain, widest=30.0)

    @property
    def size(self) -> int:
        return sum(math.prod(shape) for _, shape in self.density.sites)

    def evaluate(
        self, z: Float[np.ndarray, " size"], *, jacobian: float, data: ProgramData = None
    ) -> Point:
        """The log density and its gradient; minus infinity wherever either is not finite."""
        data = (self.divided or self.data) if data is None else data
        (value, log_likelihood), gradient = (
            data.parts.total(_share, self.density, z, np.float64(jacobian), data.size)
            if isinstance(data, Divided)
            else _evaluate(self.density, z, data, np.float64(jacobian))
        )
        if np.isfinite(value) and np.isfinite(gradient).all():
            return Point(float(value), float(log_likelihood), gradient)
        return Point(-np.inf, -np.inf, np.zeros_like(z))
