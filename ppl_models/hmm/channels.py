"""An observed channel: its family, and its arguments in each state at each distinct row."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from ppl_models.core.parameters import Parameter, Values
from ppl_models.hmm.emissions import Family
from ppl_models.hmm.kernel import Lookup, Term


class Table(NamedTuple):
    """A channel's distinct rows, so that its density is computed once for each.

    ``feedback[argument][term]`` picks, from the recent observations, the lag that a term holds.
    ``partial`` is not None if some row has only some of its columns.
    """

    y: Float[Any, "distinct column"]
    given: dict[str, Float[Any, " distinct"]]
    designs: dict[str, Float[Any, "distinct term"]]
    subject: Int[Any, " distinct"]
    feedback: dict[str, Float[Any, "term lag column"]]
    partial: Any

    def take(self, codes: Any) -> "Table":
        y, given, designs, subject = jax.tree.map(lambda part: part[codes], self[:4])
        return self._replace(y=y, given=given, designs=designs, subject=subject)


class Channel(NamedTuple):
    """``regressed`` arguments have formulas, and ``pooled`` ones random intercepts too.

    ``offset`` is the position of its first column among all the observed columns. ``padding``
    follows its columns in its parameters' names, where these would otherwise be another channel's.
    """

    columns: tuple[Hashable, ...]
    offset: int
    family: Family
    regressed: tuple[str, ...] = ()
    pooled: tuple[str, ...] = ()
    padding: str = ""

    def name(self, suffix: str) -> str:
        return f"{'_'.join(map(str, self.columns))}{self.padding}_{suffix}"

    def apart_from(self, others: Iterable["Channel"]) -> "Channel":
        """This channel, with underscores added until it shares no name with the ``others``.

        Columns 1 and "1" would share names, and so would "a_b" and the pair ("a", "b").
        """
        taken, channel = {name for other in others for name in other._own_names}, self
        while taken & channel._own_names:
            channel = channel._replace(padding=f"{channel.padding}_")
        return channel

    @property
    def _own_names(self) -> set[str]:
        """The names of its arguments, and of the axis of its symbols or columns."""
        family = self.family
        axis = ["symbol"] if family.is_symbolic else ["column"] if family.is_vector else []
        return {self.name(suffix) for suffix in (*family.arguments, *family.given, *axis)}

    @property
    def names(self) -> dict[str, str]:
        """The parameter behind each argument."""
        return {
            argument: self.name(f"{argument}_coef" if argument in self.regressed else argument)
            for argument in self.family.arguments
        }

    @property
    def span(self) -> slice:
        return slice(self.offset, self.offset + len(self.columns))

    @property
    def is_fused(self) -> bool:
        """Whether the kernel evaluates the density itself, with no `Table`."""
        return self.family.is_fused and not self.regressed

    def pick(self, everything: Mapping[str, Any]) -> dict[str, Any]:
        """This channel's entries of a mapping keyed by parameter, keyed by argument instead."""
        return {argument: everything[name] for argument, name in self.names.items()}

    def named(self, values: Values) -> Values:
        """The inverse of `pick`."""
        return {self.names[argument]: value for argument, value in values.items()}

    def arguments(
        self, values: Values, parameters: Mapping[str, Parameter], rows: Table | None
    ) -> Values:
        """The distribution's arguments as ``[row or 1, state, ...]``."""
        arguments = {argument: value[None] for argument, value in self.pick(values).items()}
        if rows is None:
            return arguments
        for argument in self.regressed:
            coefficients = parameters[self.names[argument]].standardised(arguments[argument][0])  # type: ignore[attr-defined]
            predictor = jnp.einsum("rp,kp...->rk...", rows.designs[argument], coefficients)
            if argument in self.pooled:
                predictor += effects(values, self.name(argument), rows.subject)
            arguments[argument] = self.family.arguments[argument].inverse_link(predictor)  # type: ignore[misc]
        return arguments | {name: value[:, None] for name, value in rows.given.items()}

    def arguments_in(
        self,
        state: Int[Array, " row"],
        values: Values,
        parameters: Mapping[str, Parameter],
        rows: Table | None,
    ) -> Values:
        """The arguments of one given state per row."""
        return {
            name: value[jnp.arange(len(state)) % len(value), state % value.shape[1]]
            for name, value in self.arguments(values, parameters, rows).items()
        }

    def log_density(
        self,
        values: Values,
        parameters: Mapping[str, Parameter],
        rows: Table | None,
        y: Float[Array, "row column"],
    ) -> Float[Array, "row state"]:
        arguments = self.arguments(values, parameters, rows)
        if rows is not None and rows.partial is not None:
            arguments["partial"] = rows.partial
        return self.family.log_density(arguments, y[:, None])

    def term(
        self,
        values: Values,
        anchor: Values,
        parameters: Mapping[str, Parameter],
        table: Table | None,
        cells: Float[Array, "step lane"],
    ) -> Term:
        """``cells`` holds a fused channel's observations, or else each cell's row of the table."""
        if table is None:
            return self.family.term(self.pick(values), self.pick(anchor), cells)
        return Lookup(
            jnp.maximum(self.log_density(values, parameters, table, table.y), -1e30), cells
        )

    def fed_back(
        self,
        rows: Table,
        parameters: Mapping[str, Parameter],
        recent: Float[Array, "lag column row"],
    ) -> Table:
        """``rows`` with each lag of an observed column taken from ``recent`` instead of
        the data.
        """
        designs = dict(rows.designs)
        for argument, picks in rows.feedback.items():
            p: Any = parameters[self.names[argument]]
            lagged = (jnp.einsum("plc,lcr->rp", picks, recent) - p.center[:, 0]) / p.scale[:, 0]
            designs[argument] = jnp.where(picks.any((1, 2)), lagged, designs[argument])
        return rows._replace(designs=designs)


def effects(values: Values, stem: str, subject: Int[Array | np.ndarray, " row"]) -> Array:
    """Each row's random intercept; zero for the code after the last subject, a typical one."""
    intercepts = values[f"{stem}_sd"] * values[f"{stem}_z"]
    return jnp.concatenate([intercepts, jnp.zeros_like(intercepts[:1])])[subject]
