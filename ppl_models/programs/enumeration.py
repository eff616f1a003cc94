"""Run a program with every value of each discrete site at once, to get its `FactorGraph`.

As under NumPyro's own enumeration, a discrete site's values lie along a new axis, left of all the
plates. Each site's log density is then a table over those axes, which is kept as a factor.
"""

import contextlib
import math
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array

from ppl_models.core.arrays import IMPOSSIBLE, Numbers
from ppl_models.core.errors import DataError
from ppl_models.core.parameters import Values
from ppl_models.inference.target import Site
from ppl_models.programs import hidden_states, runs
from ppl_models.programs.factors import (
    TIME,
    FactorGraph,
    Hidden,
    HiddenSite,
    Intractable,
    LogFactor,
    Meaning,
    Plate,
    plates_of,
)
from ppl_models.programs.scans import ParallelScanRun
from ppl_models.programs.sites import Role, SurveyedProgram

# With more discrete sites than this, their axes are reused as NumPyro's `markov` allows.
_MOST_AXES = 12


def factor_graph(program: SurveyedProgram, values: Values, *, topics: bool = False) -> FactorGraph:
    """The program's factors at these values of its continuous sites.

    With ``topics``, a `TopicMixture` has factors that show its labels, and are no density.
    """
    run = _Enumeration(program, values, topics)
    with run, contextlib.ExitStack() as inner:
        if run.reuses_axes:
            from numpyro.contrib.funsor import enum

            inner.enter_context(enum(first_available_dim=-n_batch_axes(program) - 1))
        program.call()
    factors = [factor for factor in run.factors if factor.meaning is not Meaning.PRESENT]
    present = [factor for factor in run.factors if factor.meaning is Meaning.PRESENT]
    return FactorGraph(factors, present, run.sites, run.scan_of, run.carried, run.inputs)


def n_batch_axes(program: SurveyedProgram) -> int:
    """The most batch axes that any site has. Enumerated axes lie to the left of them."""
    return max((len(facts.batch) for facts in program.sites.values()), default=0)


class _Enumeration(ParallelScanRun):
    """A run that enumerates each discrete site, and records each site's `LogFactor`."""

    def __init__(self, program: SurveyedProgram, values: Values, topics: bool) -> None:
        super().__init__(program.observations, program.own_scans)
        self._program, self._values, self._topics = program, values, topics
        self._n_batch = n_batch_axes(program)
        self.reuses_axes = len(program.named(Role.DISCRETE)) > _MOST_AXES and not any(
            facts.steps for facts in program.sites.values()
        )
        self.sites: dict[str, HiddenSite] = {}
        self.scan_of: dict[str, str] = {}

    def latent_value(self, site: Site) -> Array:
        name, facts = site["name"], self._program.sites[site["name"]]
        if facts.role is Role.CONTINUOUS:
            return self.now(self._values[name])
        shape = facts.value.shape[len(facts.steps) :]
        if facts.role is Role.MISSING:
            return jnp.zeros(shape, facts.value.dtype)
        support = runs.support_of(site["fn"])
        if not self._enumerates:
            return jnp.broadcast_to(support[0], shape)
        fresh = min(self._axes, default=-self._n_batch) - 1
        dim = -site["value"].ndim if self.reuses_axes else fresh
        if dim < -2 * _MOST_AXES - self._n_batch:
            raise Intractable
        variable = Hidden(name, len(support), plates_of(facts.batch), self._time, self._lag)
        self._axes[dim] = site["variable"] = variable
        if self._records:
            reverse = any(call.reverse for call in self.scans)
            known = self.sites.get(name) or HiddenSite(
                (), facts.value.shape, support, False, reverse
            )
            self.sites[name] = replace(known, variables=(*known.variables, variable))
        return support.reshape(-1, *[1] * (-dim - 1))

    def postprocess_message(self, msg: Site) -> None:
        if msg["type"] != "sample" or not self._records:
            return
        name, role = msg["name"], self._program.sites[msg["name"]].role
        if self.scans:
            self.scan_of[name] = f"scan {self._n_scans}"
        if role is Role.DISCRETE:
            self._add_discrete(msg)
        elif role is Role.CONTINUOUS and self._program.follows(name, Role.DISCRETE):
            self._add(name, Meaning.LATENT, runs.log_prob(msg))
        elif msg["is_observed"] and not self._add_inner_states(msg):
            self._add(name, Meaning.OBSERVED, runs.log_prob(msg))
            self._add(name, Meaning.PRESENT, _present(msg))

    def _add_discrete(self, site: Site) -> None:
        """Record a discrete site's prior. A masked cell is uniform, so that it sums to 1."""
        variable, (distribution, kept) = site["variable"], runs.unwrapped(site["fn"])
        table = hidden_states.categorical_table(distribution)
        if table is None:
            support = runs.support_of(distribution).reshape(
                -1, *[1] * len(distribution.batch_shape)
            )
            table = jnp.moveaxis(distribution.log_prob(support), 0, -1)
        if site["scale"] is not None:
            table = table * jnp.asarray(site["scale"])[..., None]
        if kept is not True:
            table = jnp.where(jnp.asarray(kept)[..., None], table, -math.log(variable.size))
        self._add(site["name"], Meaning.LATENT, table, (variable,))

    def _add_inner_states(self, site: Site) -> bool:
        """Record the states inside an observed site's distribution. Returns whether it has any."""
        is_plain = site["scale"] is None or (np.isscalar(site["scale"]) and site["scale"] == 1)
        if self.scans or not is_plain:
            return False
        name, value, (distribution, kept) = site["name"], site["value"], runs.unwrapped(site["fn"])
        batch = self._program.sites[name].batch
        if chain := hidden_states.chain_tables(distribution, value, kept):
            self._add_chain(name, batch, chain)
            return True
        mixture = hidden_states.mixture_tables(distribution, value, kept)
        if self._topics:
            mixture = mixture or hidden_states.topic_tables(distribution, value)
        if mixture is None:
            return False
        variable = Hidden(name, mixture.weights.shape[-1], plates_of(batch))
        self.sites[name] = HiddenSite((variable,), batch, jnp.arange(variable.size), inside=True)
        self._add(name, Meaning.LATENT, mixture.weights, (variable,))
        self._add(name, Meaning.OBSERVED, mixture.densities, (variable,))
        self._add(name, Meaning.PRESENT, _present(site))
        return True

    def _add_chain(
        self, name: str, batch: tuple[int, ...], chain: hidden_states.ChainTables
    ) -> None:
        """Record the states of a `HiddenMarkov` as those of a scan would be."""
        n_steps, n_states = chain.emissions.shape[-2:]
        time = Plate(TIME, n_steps - 1, name)
        first = Hidden(name, n_states, plates_of(batch), None, 1)
        current, previous = first._replace(time=time, lag=0), first._replace(time=time)
        variables = (first, current) if n_steps > 1 else (first,)
        self.sites[name] = HiddenSite(variables, (*batch, n_steps), jnp.arange(n_states), True)
        self.scan_of[name] = name
        self._add(name, Meaning.LATENT, chain.initial, (first,), -1)
        self._add(name, Meaning.OBSERVED, chain.emissions[..., 0, :], (first,), -1)
        self._add(name, Meaning.PRESENT, chain.present[..., 0], (), -1)
        if n_steps > 1:
            self._add(name, Meaning.LATENT, chain.moves, (time, previous, current), 0)
            self._add(name, Meaning.OBSERVED, chain.emissions[..., 1:, :], (time, current), 0)
            self._add(name, Meaning.PRESENT, chain.present[..., 1:], (time,), 0)

    def _add(
        self,
        name: str,
        meaning: Meaning,
        table: Numbers,
        last: tuple[Plate | Hidden, ...] = (),
        step: int | None = None,
    ) -> None:
        """Keep a site's table, whose axes are enumerated ones, its batch, and then ``last``."""
        table, batch = jnp.asarray(table, float), self._program.sites[name].batch
        table = jnp.where(table < IMPOSSIBLE, IMPOSSIBLE, table)
        n_first = table.ndim - len(last)
        plates = {plate.dim: plate for plate in plates_of(batch)}
        axes: list[Plate | Hidden] = []
        for dim, size in enumerate(table.shape[:n_first], -n_first):
            axis = plates.get(dim) or self._axes.get(dim)
            if size != 1 and (axis is None or axis.size != size):
                raise DataError(_unsafe(name))
            axes += [axis] if size != 1 and axis else []
        table = table.reshape(tuple(axis.size for axis in axes) + table.shape[n_first:])
        axes += last
        hidden = tuple(axis for axis in axes if isinstance(axis, Hidden))
        held = tuple(axis for axis in axes if isinstance(axis, Plate))
        ordered: list[Plate | Hidden] = [*hidden, *held]
        table = table.transpose([axes.index(axis) for axis in ordered])
        every = tuple(sorted({*held, *plates.values()}))
        table = LogFactor(table, hidden, held).aligned(hidden, every)
        if meaning is Meaning.PRESENT:
            # NumPyro spreads a mask over the enumerated axes too.
            table, hidden = table[(0,) * len(hidden)], ()
        else:
            self._require_independent(name, hidden, every)
        step = -self._lag if self.scans else step
        self.factors.append(LogFactor(table, hidden, every, name, meaning, step))

    def _require_independent(
        self, name: str, hidden: tuple[Hidden, ...], plates: tuple[Plate, ...]
    ) -> None:
        """Refuse a site that joins the cells of a discrete site's plate, as a sum over it does."""
        parents = self._program.sites[name].parents
        sizes = [site.size for parent, site in self.sites.items() if parent in parents]
        # In a scan's head, a parent may be the step before the first.
        is_lost = (
            not hidden and max(sizes, default=1) > 1 and not self._lag and name not in self.sites
        )
        if is_lost or any(set(variable.plates) - set(plates) for variable in hidden):
            raise DataError(_unsafe(name))


def _present(site: Site) -> Array:
    """Which batch elements of an observed site have some cell that is neither masked nor NaN."""
    cells = runs.unmasked(site["fn"])
    if not runs.is_factor(site):
        cells = cells & ~jnp.isnan(jnp.asarray(site["value"]))
    return cells.any(tuple(range(-min(site["fn"].event_dim, cells.ndim), 0)))


def _unsafe(name: str) -> str:
    """The message for a site that uses a discrete site other than cell by cell."""
    return (
        f"Site {name!r} cannot be enumerated. A discrete site takes all its values at once, along "
        "a new axis on the left, so use it only cell by cell and inside its own plates: index "
        "with it as in loc[z] or Vindex(table)[z, column], and count other axes from the right."
    )
