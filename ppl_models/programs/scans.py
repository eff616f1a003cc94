"""Run all the steps of a ``scan`` at once, while its discrete sites are enumerated.

A step depends on only ``history`` earlier ones. So each step is run after those, as one window, and
all windows are run together under ``vmap``. A factor that does not change with time, such as a
transition matrix, is then computed once.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from ppl_models.core.arrays import Numbers, Tree
from ppl_models.core.errors import DataError
from ppl_models.core.numpyro_internals import ScanCall
from ppl_models.core.parameters import Values
from ppl_models.programs import runs
from ppl_models.programs.factors import TIME, Hidden, Intractable, LogFactor, Plate


class ParallelScanRun(runs.Run):
    """A run that gives an axis of time to the ``factors`` that a subclass records in a ``scan``.

    ``carried`` collects the scans' carries at every step, and ``inputs`` their inputs.
    """

    def __init__(self, observations: Values, own_scans: bool) -> None:
        super().__init__(observations, own_scans)
        self.factors: list[LogFactor] = []
        self.carried: list[Array] = []
        self.inputs: list[Array] = []
        # The variable along each axis, counted from the right; None after its scan has ended.
        self._axes: dict[int, Hidden | None] = {}
        # What the present step is: see `_in_step`.
        self._time: Plate | None = None
        self._lag, self._enumerates, self._records = 0, True, True
        self._n_scans = 0

    @contextlib.contextmanager
    def _in_step(
        self, time: Plate | None, lag: int, enumerates: bool, records: bool
    ) -> Iterator[None]:
        """Set the ``time`` and ``lag`` of the variables that a step makes.

        If it ``enumerates``, they take all their values, and otherwise only the first. Its factors
        are kept only if it ``records``.
        """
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
        """Run the first ``history`` steps, the head, one by one, and then the tail at once."""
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


def _require_forgetful(before: Tree, after: Tree, history: int) -> None:
    """Refuse a carry that grows, as one does that depends on more than ``history`` steps."""
    pairs = zip(jax.tree.leaves(before), jax.tree.leaves(after), strict=True)
    if any(later.size > earlier.size for earlier, later in pairs):
        raise DataError(
            f"The carry of a scan depends on the discrete sites of more than the last {history} "
            f"step{'s' * (history > 1)}. If it holds one more, pass history={history + 1} to scan. "
            "For sequences that have ended, mask their sites and carry the new state, not "
            "jnp.where(mask, new, old)."
        )
