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
from ppl_models.programs.factors import Assignment, FactorGraph, HiddenSite
from ppl_models.programs.sites import OBSERVED, UNOBSERVED, Role, SurveyedProgram


def stand_in(program: SurveyedProgram) -> Values:
    """Values of the continuous sites, for a trace whose result does not depend on them."""
    return program.read(program.named(Role.CONTINUOUS), lambda site: site["value"])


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
    return factor_graph(program, stand_in(program)).sites[name].support


def tables(program: SurveyedProgram, values: Values) -> list[Array]:
    """The tables of the factors, which `likeliest` takes."""
    return [factor.table for factor in factor_graph(program, values, "decoding").factors]


def likeliest(program: SurveyedProgram, mean_tables: list[Array], name: str) -> Array:
    """One site's part of the likeliest values of all the hidden sites."""
    graph = factor_graph(program, stand_in(program), "decoding")
    pairs = zip(graph.factors, mean_tables, strict=True)
    return _values(program, graph, assign([replace(f, table=table) for f, table in pairs]), name)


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
