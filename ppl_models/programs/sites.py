"""What the sites of a user's program are, and which programs are refused."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints
from numpyro.distributions.transforms import biject_to

from ppl_models.core.arrays import Tree
from ppl_models.core.errors import DataError
from ppl_models.core.parameters import Values
from ppl_models.core.parameters.angles import Wrapped
from ppl_models.inference.target import Site
from ppl_models.programs import runs, staging
from ppl_models.programs.runs import PlainRun

# NumPyro splits a site that has an ``obs_mask`` into two, with these endings.
OBSERVED, UNOBSERVED = "_observed", "_unobserved"


class Role(Enum):
    CONTINUOUS = auto()
    DISCRETE = auto()
    OBSERVED = auto()
    FACTOR = auto()
    DETERMINISTIC = auto()
    # The missing cells of an ``obs_mask``, where nothing depends on them. They integrate to 1.
    MISSING = auto()


@dataclass(frozen=True)
class SiteFacts:
    """One site. ``steps`` are the lengths of the scans around it, and ``value`` has them first.

    ``batch`` is the batch shape at one step. ``mirror`` is the ``c`` for which ``c - x`` maps the
    support onto itself. ``parents`` are the latent sites that its density, or value, is made from.
    """

    role: Role
    value: jax.ShapeDtypeStruct
    steps: tuple[int, ...]
    batch: tuple[int, ...] = ()
    coordinates: tuple[int, ...] = ()
    mirror: float | None = None
    is_angle: bool = False
    is_enumerable: bool = False
    parents: frozenset[str] = frozenset()


@dataclass(frozen=True)
class SurveyedProgram:
    """A program with its arguments, and its sites in the order in which it meets them."""

    call: Callable[[], object]
    sites: Mapping[str, SiteFacts]
    own_scans: bool
    observations: Values

    @classmethod
    def of(cls, call: Callable[[], object]) -> Self:
        """Run the program to learn its sites, and refuse one that is no density of them."""
        sites = _survey(call, own_scans=True)
        latent = [facts for facts in sites.values() if facts.role in _LATENT]
        own_scans = any(facts.steps or facts.role is Role.DISCRETE for facts in latent)
        if not own_scans and any(facts.steps for facts in sites.values()):
            # Only NumPyro's own scan lets a mask or a scale around it have an axis of steps.
            # It refuses some programs, such as one that is conditioned on a NumPy array.
            try:
                sites = _survey(call, own_scans=False)
            except TypeError:
                own_scans = True
        program = cls(call, sites, own_scans, {})
        if program.named(Role.DISCRETE) or any(name.endswith(UNOBSERVED) for name in sites):
            program = replace(program, sites=_with_parents(program))
        return program

    def named(self, *roles: Role) -> list[str]:
        """The names of the sites that have one of these roles."""
        return [name for name, facts in self.sites.items() if facts.role in roles]

    def shapes(self, *roles: Role) -> dict[str, jax.ShapeDtypeStruct]:
        return {name: self.sites[name].value for name in self.named(*roles)}

    def follows(self, name: str, *roles: Role) -> bool:
        """Whether a site depends directly on some site that has one of these roles."""
        return any(self.sites[parent].role in roles for parent in self.sites[name].parents)

    @property
    def reported(self) -> list[str]:
        """A fit's parameters: the continuous sites, and what is determined by them alone."""
        return [
            name
            for name, facts in self.sites.items()
            if facts.role is Role.CONTINUOUS
            or (
                facts.role is Role.DETERMINISTIC
                and not self.follows(name, Role.DISCRETE, Role.MISSING)
            )
        ]

    def read(self, names: list[str], read: Callable[[Site], Tree], **given: Any) -> Values:
        """``read(site)`` for some sites, in a `PlainRun` with the ``given`` options."""
        wanted = set(names)

        def some(site: Site) -> Tree:
            return read(site) if site["name"] in wanted else None

        run = PlainRun(self.observations, self.own_scans, some, **given)
        with run:
            self.call()
        return {name: run.kept[name] for name in names}

    def stand_in(self) -> Values:
        """Values of the continuous sites, for a trace whose result does not depend on them."""
        return self.read(self.named(Role.CONTINUOUS), lambda site: site["value"])


_LATENT = (Role.CONTINUOUS, Role.DISCRETE)


def _survey(call: Callable[[], object], own_scans: bool) -> dict[str, SiteFacts]:
    sites: dict[str, SiteFacts] = {}

    def note(site: Site) -> None:
        sites[site["name"]] = _facts(site)

    def run() -> None:
        with PlainRun({}, own_scans, note):
            call()

    staging.shapes_of(run)
    return sites


def _facts(site: Site) -> SiteFacts:
    steps, value = tuple(call.length for call in site["scans"]), jnp.asarray(site["value"])
    whole = jax.ShapeDtypeStruct(steps + value.shape, value.dtype)
    if site["type"] == "deterministic":
        return SiteFacts(Role.DETERMINISTIC, whole, steps)
    distribution, batch = site["fn"], runs.batch_shape(site)
    if site["is_observed"]:
        return SiteFacts(
            Role.FACTOR if runs.is_factor(site) else Role.OBSERVED, whole, steps, batch
        )
    if runs.is_discrete(distribution):
        # Whether the missing cells of an ``obs_mask`` need enumerating is known only later.
        flaw = _flaw_of_discrete(site)
        if flaw and not site["name"].endswith(UNOBSERVED):
            raise DataError(flaw)
        return SiteFacts(Role.DISCRETE, whole, steps, batch, is_enumerable=not flaw)
    coordinates = steps + runs.coordinate_shape(distribution)
    is_angle = isinstance(distribution, Wrapped)
    mirror = None if is_angle else _mirror(distribution.support)
    return SiteFacts(Role.CONTINUOUS, whole, steps, batch, coordinates, mirror, is_angle)


def _mirror(support: constraints.Constraint) -> float | None:
    """The ``c`` for which ``c - x`` maps the support onto itself, or None if there is none."""
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    if isinstance(support, constraints.interval):
        bounds = support.lower_bound, support.upper_bound
        is_known = all(isinstance(bound, int | float | np.number) for bound in bounds)
        return float(sum(bounds)) if is_known else None
    return 0.0 if isinstance(support, type(constraints.real)) else None


def _how_to_mark(name: str) -> str:
    return (
        f"Site {name!r} is discrete, and is not marked for enumeration. To sum it out, write "
        f'numpyro.sample("{name}", ..., infer={{"enumerate": "parallel"}}), or decorate the '
        "program with numpyro.contrib.funsor.config_enumerate."
    )


def _flaw_of_discrete(site: Site) -> str | None:
    """Why a discrete site cannot be enumerated, or None."""
    name, distribution = site["name"], site["fn"]
    if distribution.event_shape or not distribution.has_enumerate_support:
        return (
            f"Site {name!r} is discrete, and its values cannot be listed in order to sum it out. "
            "Give it a Categorical, Bernoulli, Binomial or DiscreteUniform distribution, in a "
            "plate and without to_event."
        )
    if site["infer"].get("enumerate") != "parallel":
        return _how_to_mark(name)
    declared = {frame.dim for frame in site["cond_indep_stack"]}
    for dim, size in enumerate(distribution.batch_shape, -len(distribution.batch_shape)):
        if size > 1 and dim not in declared:
            return (
                f"The discrete site {name!r} has an axis of length {size} that no plate declares. "
                f'Put it, and the sites that use it, under numpyro.plate("row", {size}, dim={dim}).'
            )
    return None


def _with_parents(program: SurveyedProgram) -> dict[str, SiteFacts]:
    """The sites with their parents, and with any that nothing needs as `Role.MISSING`."""

    def parts(site: Site) -> dict[str, Any]:
        if site["type"] == "deterministic":
            return {"density": site["value"]}
        if program.sites[site["name"]].role is not Role.CONTINUOUS:
            return {"density": runs.log_prob(site)}
        transform = biject_to(site["fn"].support)
        return {"density": runs.log_prob(site), "support": transform.inv(site["value"])}

    def run(values: Values) -> dict[tuple[str, str], Any]:
        kept = program.read(list(program.sites), parts, values=values)
        return {(name, kind): part for name, own in kept.items() for kind, part in own.items()}

    found = staging.dependencies(run, program.shapes(*_LATENT))
    sites = {
        name: replace(facts, parents=found[name, "density"] - {name})
        for name, facts in program.sites.items()
    }
    needed = {
        parent
        for facts in sites.values()
        if facts.role is not Role.DETERMINISTIC
        for parent in facts.parents
    }
    for name, facts in sites.items():
        if facts.role in _LATENT and name.endswith(UNOBSERVED) and name not in needed:
            sites[name] = replace(facts, role=Role.MISSING)
        elif facts.role is Role.DISCRETE and not facts.is_enumerable:
            raise DataError(_how_to_mark(name.removesuffix(UNOBSERVED)))
    for name in sites:
        _require_summable(name, sites, found.get((name, "support"), frozenset()))
    return sites


def _require_summable(name: str, sites: Mapping[str, SiteFacts], bounds: frozenset[str]) -> None:
    """Refuse a site that depends on a discrete one through its support, or from outside a scan.

    ``bounds`` are the sites on which its support depends.
    """
    facts = sites[name]
    for parent in sorted(facts.parents):
        if sites[parent].role is not Role.DISCRETE or facts.role is Role.DETERMINISTIC:
            continue
        if parent in bounds and facts.role is Role.CONTINUOUS:
            raise DataError(
                f"The support of {name!r} depends on the discrete site {parent!r}. Give it one "
                "support for all values of that site."
            )
        if sites[parent].steps and not facts.steps:
            raise DataError(
                f"Site {name!r} depends on the discrete site {parent!r}, from outside its scan. "
                "Move it into the scan."
            )
