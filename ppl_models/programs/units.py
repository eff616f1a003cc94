"""The log-likelihood of each unit that cross-validation leaves out, with the states summed out.

The units are those of the library's own models. Each function here can be traced.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from ppl_models.core.errors import DataError
from ppl_models.core.parameters import Values
from ppl_models.programs.chains import CarriedChain
from ppl_models.programs.densities import observations
from ppl_models.programs.elimination import log_total
from ppl_models.programs.enumeration import factor_graph
from ppl_models.programs.factors import (
    TIME,
    FactorGraph,
    LogFactor,
    Meaning,
    Plate,
    added,
    connected,
    sizes_of,
    variables_of,
)
from ppl_models.programs.sites import SurveyedProgram
from ppl_models.results.checks import STEP_AHEAD

ROW, SEQUENCE, STEP = "row", "sequence", "step"
# The floor of a state's log density, relative to the best state's. It keeps the state's posterior
# probability from underflowing, so that the observation can be divided out of it.
_FLOOR = -300.0
_MOST_LAGS = 4


class Scores(NamedTuple):
    """The log-likelihood of each unit, and whether it has any data."""

    log_likelihood: Float[Array, "*unit"]
    present: Bool[Array, "*unit"]


@dataclass(frozen=True)
class SiteGroup:
    """Sites that hidden variables join together. The cells of ``plates`` are independent."""

    factors: list[LogFactor]
    present: list[LogFactor]
    plates: tuple[Plate, ...]

    @property
    def observed(self) -> list[LogFactor]:
        return [factor for factor in self.factors if factor.meaning is Meaning.OBSERVED]

    @property
    def has_steps(self) -> bool:
        return any(factor.step is not None for factor in self.observed)


def site_groups(graph: FactorGraph) -> dict[str, SiteGroup]:
    """Each group that has data, named after an observed site: the first in a scan, if any.

    A site that reads no state is part of the same rows as a discrete site whose plates it is in.
    """
    links = [{f.site, *(variable.site for variable in f.hidden)} for f in graph.factors]
    for name, site in graph.sites.items():
        if not site.inside:
            links += [
                {name, factor.site}
                for factor in graph.factors
                if (site.plates and set(site.plates) <= set(factor.plates) and not factor.hidden)
                or graph.scans.get(factor.site, "") == graph.scans.get(name)
            ]
    linked, found = connected(links), {}
    for site_name in sorted((f.site for f in graph.present), key=lambda n: n not in graph.scans):
        if names := next((names for names in linked if site_name in names), None):
            linked.remove(names)
            factors = [factor for factor in graph.factors if factor.site in names]
            shared = set.intersection(*(set(factor.plates) for factor in _spanning(factors)))
            plates = tuple(sorted(plate for plate in shared if plate.dim != TIME))
            present = [factor for factor in graph.present if factor.site in names]
            found[site_name] = SiteGroup(factors, present, plates)
    return found


def _spanning(factors: list[LogFactor]) -> list[LogFactor]:
    """Factors whose common plates are those of the group: one for each variable, if any."""
    return [LogFactor(jnp.zeros(()), (), v.plates) for v in variables_of(factors)] or factors


def _scores(program: SurveyedProgram, values: Values, unit: str) -> dict[str, Scores]:
    """The log-likelihood of each group's units, given the other units.

    For `STEP_AHEAD` it is given only the earlier steps.
    """
    scores = {}
    for name, group in site_groups(factor_graph(program, values)).items():
        if not variables_of(group.factors):
            scores[name] = _of_lone_site(program, name, group)
        elif group.has_steps and unit != SEQUENCE:
            scores[name] = _of_steps(group, ahead=unit == STEP_AHEAD)
        elif group.plates or group.has_steps:
            log_likelihood = log_total(group.factors, group.plates)
            scores[name] = Scores(log_likelihood, log_total(group.present, group.plates) > 0)
        else:
            scores |= _of_rows_with_one_state(group)
    return scores


def log_likelihoods(program: SurveyedProgram, values: Values, unit: str) -> Values:
    """The log-likelihood of each unit, by observed site."""
    return {name: own.log_likelihood for name, own in _scores(program, values, unit).items()}


def presence(program: SurveyedProgram, _: None, unit: str) -> dict[str, Bool[Array, "*unit"]]:
    """Which units have data, by observed site."""
    scores = _scores(program, program.stand_in(), unit)
    return {name: own.present for name, own in scores.items()}


def _in_time(parts: Sequence[Array], plates: Sequence[Sequence[Plate]]) -> Float[Array, "step ..."]:
    """Arrays of single steps and of whole tails, end to end."""
    pairs = zip(parts, plates, strict=True)
    return jnp.concatenate([x if own and own[0].dim == TIME else x[None] for x, own in pairs])


def _of_lone_site(program: SurveyedProgram, name: str, group: SiteGroup) -> Scores:
    """The scores of a site that depends on no hidden variable: those of its own cells."""
    facts = program.sites[name]

    def cells(factors: list[LogFactor]) -> Array:
        whole = _in_time([f.filled() for f in factors], [f.plates for f in factors])
        return whole.reshape(facts.steps + facts.batch)

    return Scores(cells(group.factors), cells(group.present) > 0)


def _by_step(factors: Sequence[LogFactor]) -> list[list[LogFactor]]:
    """The factors of each step of a head, of each tail, and of each stretch outside a scan."""
    return [list(own) for _, own in itertools.groupby(factors, lambda factor: factor.step)]


def _of_steps(group: SiteGroup, ahead: bool) -> Scores:
    """The scores of single steps, as ``[*sequence, step]``, the order of an HMM's rows."""
    pieces, present = _by_step(group.observed), _by_step(group.present)
    ahead = ahead and bool(CarriedChain.all_in(group.factors))
    inner = {plate for v in variables_of(group.observed) for plate in v.plates}
    shared = group.plates if ahead else tuple(sorted({*group.plates, *inner}))
    plates = [(*(p for p in piece[0].plates if p.dim == TIME), *shared) for piece in pieces]
    if any(
        set(own) - set(f.plates) for piece, own in zip(pieces, plates, strict=True) for f in piece
    ):
        raise DataError(
            "This program's steps cannot be left out one by one, since its observed sites are in "
            "different plates. Use loo(unit='sequence')."
        )
    if ahead:
        totals = _in_time(_running_totals(group, pieces, plates), plates)
        log_likelihood = jnp.diff(totals, axis=0, prepend=0)
    else:
        log_likelihood = _in_time(_given_the_rest(group, pieces, plates), plates)
    counts = _in_time([log_total(*pair) for pair in zip(present, plates, strict=True)], plates)
    return Scores(jnp.moveaxis(log_likelihood, 0, -1), jnp.moveaxis(counts, 0, -1) > 0)


def _running_totals(
    group: SiteGroup, pieces: list[list[LogFactor]], plates: list[tuple[Plate, ...]]
) -> list[Array]:
    """The log-likelihood up to each piece. The factors are in the order of the program's run."""
    totals = []
    for piece, own in zip(pieces, plates, strict=True):
        end = group.factors.index(piece[-1]) + 1
        # A step may draw a state after its last observation, and the chain needs it.
        rest = itertools.takewhile(lambda f: f.step == piece[0].step, group.factors[end:])
        totals.append(log_total([*group.factors[:end], *rest], own))
    return totals


def _given_the_rest(
    group: SiteGroup, pieces: list[list[LogFactor]], plates: list[tuple[Plate, ...]]
) -> list[Array]:
    """log p(cell | all others), which is -log E[1 / p(cell | states)] under the posterior."""
    merged = [
        added([factor.summed_to(own) for factor in piece])
        for piece, own in zip(pieces, plates, strict=True)
    ]
    others = [f for f in group.factors if not any(f in piece for piece in pieces)]
    axes = [tuple(range(len(factor.hidden))) for factor in merged]
    tops = [factor.filled().max(own) for factor, own in zip(merged, axes, strict=True)]
    relative = [jnp.maximum(f.filled() - top, _FLOOR) for f, top in zip(merged, tops, strict=True)]

    def total(tables: list[Array]) -> Array:
        pairs = zip(merged, tables, strict=True)
        return log_total([*others, *(replace(factor, table=table) for factor, table in pairs)])

    return [
        top - jnp.log((posterior * jnp.exp(-table)).sum(own))
        for top, posterior, table, own in zip(
            tops, jax.grad(total)(relative), relative, axes, strict=True
        )
    ]


def _of_rows_with_one_state(group: SiteGroup) -> dict[str, Scores]:
    """Where all rows share a variable, such as a change point, each site's cells are the units."""
    observed = group.observed
    scores = _given_the_rest(group, [[f] for f in observed], [f.plates for f in observed])
    return {
        factor.site: Scores(score, present.filled() > 0)
        for factor, score, present in zip(observed, scores, group.present, strict=True)
    }


def n_sequences(graph: FactorGraph) -> int | None:
    """The fewest independent sequences in any group with states over time; None without one."""
    counts = [
        math.prod(sizes_of(group.plates))
        for group in site_groups(graph).values()
        if group.has_steps and variables_of(group.factors)
    ]
    return min(counts, default=None)


def feeds_forward(program: SurveyedProgram, _: None) -> Bool[Array, ""]:
    """Whether a later step seems to read an observation, so that it cannot be left out alone.

    It does if a scan carries real numbers or the observation, or takes its lags as an input.
    """
    graph = factor_graph(program, program.stand_in())
    found = jnp.asarray(any(leaf.dtype.kind == "f" for leaf in graph.carried))
    for name, (y, is_seen) in observations(program, None).items():
        if not program.sites[name].steps or len(y) <= _MOST_LAGS:
            continue
        y, is_seen = (part.reshape(len(y), -1)[:, :1] for part in (y, is_seen & ~jnp.isnan(y)))
        copies = [(x, slice(-len(x), None)) for x in graph.carried if len(x) < len(y)]
        copies += [
            (x[lag:], slice(-lag))
            for x in graph.inputs
            for lag in range(1, _MOST_LAGS + 1)
            if len(x) == len(y)
        ]
        for x, steps in copies:
            # The cell after a sequence's last is padding, and need not hold the lag.
            counts = is_seen[steps] & is_seen[-len(x) :]
            found |= ((x.reshape(len(x), -1) == y[steps]) | ~counts).all(0).any()
    return found
