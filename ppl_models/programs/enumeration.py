"""Run a program with every value of each discrete site at once, to get its `FactorGraph`.

As under NumPyro's own enumeration, a discrete site's values lie along a new axis, left of all the
plates. A ``scan`` is not run step by step. A step depends on only ``history`` earlier ones, so
each is run after those, and all are run together under ``vmap``. A factor that does not change
with time, such as a transition matrix, is then computed once.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from ppl_models.core.arrays import IMPOSSIBLE, Numbers, Tree
from ppl_models.core.errors import DataError
from ppl_models.core.numpyro_internals import ScanCall
from ppl_models.core.parameters import Values
from ppl_models.inference.target import Site
from ppl_models.programs import hidden_states, runs
from ppl_models.programs.factors import (
    TIME,
    FactorGraph,
    Hidden,
    HiddenSite,
    LogFactor,
    Meaning,
    Plate,
    plates_of,
)
from ppl_models.programs.sites import Role, SurveyedProgram

# With more discrete sites than this, their axes are reused as NumPyro's `markov` allows.
_MOST_AXES = 12


class Intractable(Exception):
    """The discrete sites cannot each have an axis, so only funsor can sum them out."""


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
    return max((len(facts.batch) for facts in program.sites.values()), default=0)


def _varies(table: Array) -> bool:
    """Whether an array differs along the axis of the ``vmap`` that is under way."""
    batched = []
    probe = custom_vmap(lambda x: x)

    @probe.def_vmap
    def _(_: int, is_batched: list[bool], x: Array) -> tuple[Array, bool]:
        batched.extend(is_batched)
        return x, is_batched[0]

    probe(table)
    return any(batched)


class _Enumeration(runs.Run):
    def __init__(self, program: SurveyedProgram, values: Values, topics: bool) -> None:
        super().__init__(program.observations, program.own_scans)
        self._program, self._values, self._topics = program, values, topics
        self._n_batch = n_batch_axes(program)
        self.reuses_axes = len(program.named(Role.DISCRETE)) > _MOST_AXES and not any(
            facts.steps for facts in program.sites.values()
        )
        self.factors: list[LogFactor] = []
        self.sites: dict[str, HiddenSite] = {}
        self.scan_of: dict[str, str] = {}
        self.carried: list[Array] = []
        self.inputs: list[Array] = []
        # The variable along each axis, counted from the right; None after its scan has ended.
        self._axes: dict[int, Hidden | None] = {}
        # What the present step is: see `_in_step`.
        self._time: Plate | None = None
        self._lag, self._enumerates, self._records = 0, True, True
        self._n_scans = 0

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
        """A masked site is uniform, where NumPyro would count each of its values once."""
        variable, (family, kept) = site["variable"], runs.unwrapped(site["fn"])
        table = hidden_states.categorical_table(family)
        if table is None:
            support = runs.support_of(family).reshape(-1, *[1] * len(family.batch_shape))
            table = jnp.moveaxis(family.log_prob(support), 0, -1)
        if site["scale"] is not None:
            table = table * jnp.asarray(site["scale"])[..., None]
        if kept is not True:
            table = jnp.where(jnp.asarray(kept)[..., None], table, -math.log(variable.size))
        self._add(site["name"], Meaning.LATENT, table, (variable,))

    def _add_inner_states(self, site: Site) -> bool:
        """Write out the states inside an observed site's distribution, if it has any."""
        is_plain = site["scale"] is None or (np.isscalar(site["scale"]) and site["scale"] == 1)
        if self.scans or not is_plain:
            return False
        name, value, (family, kept) = site["name"], site["value"], runs.unwrapped(site["fn"])
        batch = self._program.sites[name].batch
        if chain := hidden_states.chain_tables(family, value, kept):
            self._add_chain(name, batch, chain)
            return True
        mixture = hidden_states.mixture_tables(family, value, kept)
        if self._topics:
            mixture = mixture or hidden_states.topic_tables(family, value)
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

    @contextlib.contextmanager
    def _in_step(
        self, time: Plate | None, lag: int, enumerates: bool, records: bool
    ) -> Iterator[None]:
        """Set a step's variables, whether they take every value, and whether it counts."""
        before = self._time, self._lag, self._enumerates, self._records
        self._time, self._lag, self._enumerates, self._records = time, lag, enumerates, records
        try:
            yield
        finally:
            self._time, self._lag, self._enumerates, self._records = before

    def _step(self, call: ScanCall, carry: Tree, t: Numbers) -> tuple[Tree, Tree]:
        """Run the ``t``-th step that the scan takes."""
        place = call.length - 1 - t if call.reverse else t
        x = jax.tree.map(lambda rows: _row(rows, place), call.xs)
        with self.at_step(call, place):
            carry, y = call.body(carry, x)
        return runs.widened(carry), jax.tree.map(jnp.asarray, y)

    def scan(self, call: ScanCall) -> tuple[Tree, Tree]:
        if self.scans:
            raise Intractable
        self._n_scans += 1
        call = call._replace(init=runs.widened(call.init), xs=jax.tree.map(jnp.asarray, call.xs))
        n_head, outer_axes = min(max(call.history, 1), call.length), dict(self._axes)
        carry, ys = call.init, []
        for t in range(n_head):
            with self._in_step(None, n_head - t, enumerates=True, records=True):
                carry, y = self._step(call, carry, t)
            ys.append(jax.tree.map(lambda leaf: leaf[None], y))
        if call.length > n_head:
            self._axes = dict(outer_axes)
            carry, y = self._tail(call, n_head)
            ys.append(y)
        self._axes = {dim: outer_axes.get(dim) for dim in self._axes}
        self.inputs += jax.tree.leaves(call.xs)
        stacked = jax.tree.map(_joined, *ys)
        return carry, jax.tree.map(lambda rows: rows[::-1], stacked) if call.reverse else stacked

    def _carries(self, call: ScanCall, n_head: int) -> Tree:
        """The carry before each step, with every discrete site at its first value.

        This keeps what the states do not set, such as a counter. Most programs carry nothing of
        the kind, and the loop is then never compiled.
        """

        def advance(carry: Tree, t: Numbers) -> Tree:
            return self._step(call, carry, t)[0]

        def step(carry: Tree, t: Array) -> tuple[Tree, Tree]:
            return jax.tree.map(runs.shaped_like, advance(carry, t), like), carry

        with self._in_step(None, 0, enumerates=False, records=False):
            like = call.init
            for t in range(n_head):
                like = advance(like, t)
            init = jax.tree.map(runs.shaped_like, call.init, like)
            return lax.scan(step, init, jnp.arange(call.length - n_head))[1]

    def _tail(self, call: ScanCall, n_head: int) -> tuple[Tree, Tree]:
        """Record every step after the head. Returns the last carry, and the stacked outputs."""
        time, n_before = (
            Plate(TIME, call.length - n_head, f"scan {self._n_scans}"),
            len(self.factors),
        )

        def window(carry: Tree, first: Array) -> tuple[Tree, dict[int, Array]]:
            for t in range(n_head):
                with self._in_step(time, n_head - t, enumerates=True, records=False):
                    carry, _ = self._step(call, carry, first + t)
            with self._in_step(time, 0, enumerates=True, records=True):
                after, y = self._step(call, carry, first + n_head)
            _require_forgetful(carry, after, n_head)
            tables = {i: self.factors[i].table for i in range(n_before, len(self.factors))}
            varying = {i: table for i, table in tables.items() if _varies(table)}
            shared = {i: table for i, table in tables.items() if i not in varying}
            return (varying, after, y), shared

        (varying, carries, ys), shared = jax.vmap(window, out_axes=(0, None))(
            self._carries(call, n_head), jnp.arange(time.size)
        )
        for i, factor in enumerate(self.factors[n_before:], n_before):
            table = varying[i] if i in varying else shared[i][None]
            table = jnp.moveaxis(table, 0, len(factor.hidden))
            self.factors[i] = replace(factor, table=table, plates=(time, *factor.plates))
        self.carried += jax.tree.leaves(carries)
        return jax.tree.map(lambda rows: rows[-1], carries), ys


def _row(rows: Array, place: Numbers) -> Array:
    return lax.dynamic_index_in_dim(rows, place, keepdims=False, allow_negative_indices=False)


def _joined(*parts: Array) -> Array:
    """A scan's stacked outputs. Any that depend on a state mean nothing: no site reads them."""
    like = jax.ShapeDtypeStruct(parts[-1].shape[1:], parts[-1].dtype)
    return jnp.concatenate([jax.vmap(lambda row: runs.shaped_like(row, like))(p) for p in parts])


def _present(site: Site) -> Array:
    """Which batch elements of an observed site have some cell that is neither masked nor NaN."""
    cells = runs.unmasked(site["fn"])
    if not runs.is_factor(site):
        cells = cells & ~jnp.isnan(jnp.asarray(site["value"]))
    return cells.any(tuple(range(-min(site["fn"].event_dim, cells.ndim), 0)))


def _require_forgetful(before: Tree, after: Tree, history: int) -> None:
    pairs = zip(jax.tree.leaves(before), jax.tree.leaves(after), strict=True)
    if any(later.size > earlier.size for earlier, later in pairs):
        raise DataError(
            f"The carry of a scan depends on the discrete sites of more than the last {history} "
            f"step{'s' * (history > 1)}. If it holds one more, pass history={history + 1} to scan. "
            "For sequences that have ended, mask their sites and carry the new state, not "
            "jnp.where(mask, new, old)."
        )


def _unsafe(name: str) -> str:
    return (
        f"Site {name!r} cannot be enumerated. A discrete site takes all its values at once, along "
        "a new axis on the left, so use it only cell by cell and inside its own plates: index "
        "with it as in loc[z] or Vindex(table)[z, column], and count other axes from the right."
    )
