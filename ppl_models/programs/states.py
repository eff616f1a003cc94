"""What the data says about a program's hidden sites. Each function here can be traced."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from ppl_models.core.arrays import random_key
from ppl_models.core.parameters import Values
from ppl_models.programs.densities import observations
from ppl_models.programs.elimination import assign, log_total
from ppl_models.programs.enumeration import factor_graph
from ppl_models.programs.factors import Assignment, FactorGraph, HiddenSite, LogFactor, Meaning
from ppl_models.programs.sites import OBSERVED, UNOBSERVED, SurveyedProgram
from ppl_models.programs.units import SiteGroup, site_groups

# The weight of a transition's log-probability in the padding after a sequence.
_FADED = 1e-9


def _with_known(
    program: SurveyedProgram, name: str, site: HiddenSite, cells: Array, *, one_hot: bool
) -> Array:
    """``cells``, but with the observed values of a site that has an ``obs_mask``."""
    if not name.endswith(UNOBSERVED):
        return cells
    known, is_known = observations(program, None)[name.removesuffix(UNOBSERVED) + OBSERVED]
    if one_hot:
        return jnp.where(is_known[..., None], known[..., None] == site.support, cells)
    return jnp.where(is_known, known, cells).astype(cells.dtype)


def probabilities(program: SurveyedProgram, values: Values, name: str) -> Array:
    """The marginals of one site, which are the gradient of the log-likelihood in its tilt."""
    graph = factor_graph(program, values)
    site = graph.sites[name]
    gradient = jax.grad(lambda tilt: log_total(graph.tilted({name: tilt})))
    cells = jnp.moveaxis(gradient(jnp.zeros((site.size, *site.cells))), 0, -1)
    return _with_known(program, name, site, site.as_seen(cells), one_hot=True)


def support(program: SurveyedProgram, _: None, name: str) -> Array:
    """The values of one site, in the order of its `probabilities`."""
    return factor_graph(program, program.stand_in()).sites[name].support


def tables(program: SurveyedProgram, values: Values) -> list[Array]:
    """The tables of the factors, which `likeliest` takes."""
    return [factor.table for factor in factor_graph(program, values).factors]


def likeliest(program: SurveyedProgram, mean_tables: list[Array], name: str) -> Array:
    """One site's part of the likeliest values of all the hidden sites."""
    graph = factor_graph(program, program.stand_in())
    pairs = zip(graph.factors, mean_tables, strict=True)
    graph = replace(graph, factors=[replace(factor, table=table) for factor, table in pairs])
    faded = {
        factor: _faded(factor, group)
        for group in site_groups(graph).values()
        for factor in group.factors
    }
    return _values(program, graph, assign([faded.get(f, f) for f in graph.factors]), name)


def _faded(factor: LogFactor, group: SiteGroup) -> LogFactor:
    """Give a factor almost no weight in the steps after a sequence's last observation.

    The best way through that padding would otherwise sway the path before it.
    """
    if factor.step != 0 or factor.meaning is not Meaning.LATENT:
        return factor
    plates = (factor.plates[0], *group.plates)
    present = [own for own in group.present if plates[0] in own.plates]
    if not present or not all(set(plates) <= set(own.plates) for own in [factor, *present]):
        return factor
    goes_on = jax.lax.cumsum(log_total(present, plates), reverse=True) > 0
    weights = LogFactor(jnp.where(goes_on, 1, _FADED), (), plates)
    return replace(factor, table=factor.table * weights.aligned(factor.hidden, factor.plates))


def drawn(program: SurveyedProgram, draw: tuple[Values, Array], name: str) -> Array:
    """One site's part of a draw of all the hidden sites, from values and a seed."""
    graph = factor_graph(program, draw[0])
    return _values(program, graph, assign(graph.factors, random_key(draw[1])), name)


def _values(
    program: SurveyedProgram, graph: FactorGraph, assignment: Assignment, name: str
) -> Array:
    site = graph.sites[name]
    cells = site.as_seen(site.support[site.gathered(assignment)])
    return _with_known(program, name, site, cells, one_hot=False)
