"""A program's densities, and its maps to and from one unconstrained vector. All can be traced."""

from collections.abc import Mapping
from typing import NamedTuple, cast

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float
from numpyro.distributions.transforms import biject_to

from ppl_models.core.arrays import Numbers, Tree, random_key
from ppl_models.core.parameters import Values
from ppl_models.inference.target import Density, Program, Site, objective_term, site_log_prob
from ppl_models.programs import runs
from ppl_models.programs.elimination import log_total
from ppl_models.programs.enumeration import factor_graph, n_batch_axes
from ppl_models.programs.factors import Intractable
from ppl_models.programs.sites import UNOBSERVED, Role, SurveyedProgram
from ppl_models.programs.staging import Computation, Constants, shapes_of

# A log weight for each value in each cell of some hidden sites, to steer a climb. Otherwise zeros.
type Tilts = Mapping[str, Float[Numbers, "label *cell"]]


class StagedData(NamedTuple):
    """What a `StagedDensity` reads."""

    tilts: Tilts
    observations: Values
    constants: Constants


class StagedDensity(Density):
    """A density whose ``program`` is the `Computation` of `terms`."""

    def terms(self, z: Array, data: StagedData, jacobian: Numbers) -> tuple[Array, Array]:
        log_prior, log_likelihood, log_jacobian = cast(Computation, self.program)(
            (z, data.tilts), data.observations, data.constants
        )
        return log_prior + log_likelihood + jacobian * log_jacobian, log_likelihood

    def log_density(self, z: Array, data: StagedData) -> Array:
        """The samplers' density. Its tilts are constant zeros, which the compiler drops."""
        zeros = {name: jnp.zeros(tilt.shape) for name, tilt in data.tilts.items()}
        return self.terms(z, data._replace(tilts=zeros), 1)[0]


def layout_of_vector(program: SurveyedProgram) -> Density:
    """A density that knows the sites' places in the vector, and computes nothing."""
    sites = tuple((name, program.sites[name].coordinates) for name in _continuous(program))
    return Density(cast(Program, None), sites)


def _continuous(program: SurveyedProgram) -> list[str]:
    return program.named(Role.CONTINUOUS)


def _value(site: Site) -> Array:
    return jnp.asarray(site["value"])


def _coordinates(site: Site) -> Array:
    return biject_to(site["fn"].support).inv(site["value"])


def _vector(parts: Values) -> Float[Array, " size"]:
    return jnp.concatenate([jnp.ravel(part) for part in parts.values()])


def constrain(program: SurveyedProgram, z: Float[Array, " size"]) -> Values:
    """The reported sites' values at an unconstrained vector."""
    return program.read(program.reported, _value, coordinates=layout_of_vector(program).split(z))


def unconstrain(program: SurveyedProgram, values: Values) -> Float[Array, " size"]:
    """The unconstrained vector of the continuous sites' values."""
    return _vector(program.read(_continuous(program), _coordinates, values=values))


def prior_vector(program: SurveyedProgram, seed: Array) -> Float[Array, " size"]:
    """The unconstrained vector of a draw from the prior."""
    return _vector(program.read(_continuous(program), _coordinates, key=random_key(seed)))


def _free_of_states(program: SurveyedProgram) -> list[str]:
    """The continuous sites whose prior depends on no discrete site."""
    return [name for name in _continuous(program) if not program.follows(name, Role.DISCRETE)]


def log_priors(program: SurveyedProgram, values: Values) -> Values:
    """The log density of each continuous site that does not depend on a discrete one."""
    cells = program.read(_free_of_states(program), site_log_prob, values=values)
    return {name: own.sum() for name, own in cells.items()}


def log_likelihood(program: SurveyedProgram, values: Values, tilts: Tilts | None = None) -> Array:
    """The log density of everything else, with the discrete sites summed out."""
    try:
        return log_total(factor_graph(program, values).tilted(tilts or {}))
    except Intractable:
        return _by_funsor(program, values) - sum(log_priors(program, values).values())


def _by_funsor(program: SurveyedProgram, values: Values) -> Array:
    """The log joint density, with the discrete sites summed out by NumPyro's own enumeration."""
    from numpyro import handlers
    from numpyro.contrib import funsor

    given = handlers.condition(program.call, program.observations)
    enumerated = funsor.enum(funsor.config_enumerate(given), -n_batch_axes(program) - 1)
    return funsor.log_density(enumerated, (), {}, values)[0]


def terms(
    program: SurveyedProgram, point: tuple[Float[Array, " size"], Tilts]
) -> tuple[Array, Array, Array]:
    """The log prior, the log-likelihood and the log Jacobian at an unconstrained vector."""
    z, tilts = point
    free = _free_of_states(program)

    def read(site: Site) -> tuple[Array, Array, Array]:
        log_prior = objective_term(site) if site["name"] in free else jnp.zeros(())
        return _value(site), log_prior + _padding(site), jnp.sum(site["log_jacobian"])

    parts = program.read(_continuous(program), read, coordinates=layout_of_vector(program).split(z))
    values = {name: part[0] for name, part in parts.items()}
    log_prior, log_jacobian = (
        sum((part[i].sum() for part in parts.values()), jnp.zeros(())) for i in (1, 2)
    )
    return log_prior, log_likelihood(program, values, tilts), log_jacobian


def _padding(site: Site) -> Numbers:
    """A standard normal on the coordinates of the cells that an ``obs_mask`` observes.

    NumPyro gives those cells a latent value too, which nothing reads and which has no prior.
    """
    if not site["name"].endswith(UNOBSERVED):
        return 0.0
    x, kept = site["coordinates"], jnp.asarray(runs.unwrapped(site["fn"])[1])
    kept = kept.reshape(kept.shape + (1,) * (x.ndim - len(site["fn"].batch_shape)))
    return -jnp.where(kept, 0, x**2).sum() / 2


def observations(program: SurveyedProgram, _: Tree) -> dict[str, tuple[Array, Array]]:
    """Each observed site's data, in the shape of its replicates, and which cells are unmasked."""

    def read(site: Site) -> tuple[Array, Array]:
        distribution, value = site["fn"], _value(site)
        shape = jnp.broadcast_shapes(
            value.shape, distribution.batch_shape + (1,) * distribution.event_dim
        )
        is_whole = runs.is_discrete(distribution) and value.dtype.kind in "biu"
        value = jnp.broadcast_to(value, shape).astype(int if is_whole else float)
        return value, jnp.broadcast_to(runs.unmasked(distribution), shape)

    return program.read(program.named(Role.OBSERVED), read)


def replicates(program: SurveyedProgram, draw: tuple[Values, Array], onward: bool) -> Values:
    """A replicate of each observed site, from the continuous sites' values and a seed.

    With ``onward``, a site that reads an earlier observation reads its replicate.
    """
    values, seed = draw
    observed = program.named(Role.OBSERVED)
    return program.read(
        observed, _value, values=values, key=random_key(seed), replicate=True, onward=onward
    )


def improper_sites(program: SurveyedProgram) -> list[str]:
    """The sites whose prior cannot be drawn from."""
    found = []

    def read(site: Site) -> None:
        if site.get("is_improper"):
            found.append(site["name"])

    shapes_of(lambda: program.read(_continuous(program), read, key=random_key(0)))
    return list(dict.fromkeys(found))
