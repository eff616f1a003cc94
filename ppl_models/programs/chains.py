"""The discrete sites that a scan carries, as one first-order chain for the hidden Markov kernel.

Several sites make one product state. A site that is read two steps later is in the state twice,
with its present value and its last one.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Shaped

from ppl_models.core.arrays import IMPOSSIBLE
from ppl_models.hmm import kernel
from ppl_models.hmm.kernel import ChainFactors, DenseTerm, Lanes, SharedTerm, states
from ppl_models.hmm.kernel.lanes import CONTINUES, STARTS
from ppl_models.programs.factors import (
    Assignment,
    Hidden,
    LogFactor,
    Plate,
    added,
    connected,
    sizes_of,
    variables_of,
)

# From this many sequences, each has a lane of its own. Fewer are joined, and cut into lanes.
_MANY_SEQUENCES = 24

_log_likelihood = jax.jit(kernel.log_likelihood, static_argnames="by_lane")


@dataclass(frozen=True)
class CarriedChain:
    """The sites that a scan carries from step to step, as one Markov chain.

    ``previous`` are the variables of earlier steps that a step of the scan's tail reads.
    """

    time: Plate
    previous: tuple[Hidden, ...]

    @classmethod
    def all_in(cls, factors: Sequence[LogFactor]) -> list[Self]:
        """The chains in some factors. Carried sites are in one chain if a factor joins them."""
        depths: dict[Hidden, int] = {}
        for variable in variables_of(factors):
            if variable.time and variable.lag:
                present = variable._replace(lag=0)
                depths[present] = max(depths.get(present, 0), variable.lag)
        # The first steps join sites too, which is why their names are compared.
        groups = connected({v.site for v in f.hidden if v.time or v.lag} for f in factors)
        chains = [[v for v in depths if v.site in group] for group in groups]
        return [
            cls(
                own[0].cells[0], tuple(v._replace(lag=i + 1) for v in own for i in range(depths[v]))
            )
            for own in chains
            if own
        ]

    @property
    def plates(self) -> tuple[Plate, ...]:
        return self.previous[0].plates

    @property
    def current(self) -> tuple[Hidden, ...]:
        """The state after a step."""
        return tuple(variable._replace(lag=variable.lag - 1) for variable in self.previous)

    @property
    def first(self) -> tuple[Hidden, ...]:
        """The state after the scan's head, from which its tail starts."""
        return tuple(variable._replace(time=None) for variable in self.previous)

    @property
    def variables(self) -> set[Hidden]:
        return {*self.previous, *self.current, *self.first}

    def others_in(self, factors: Sequence[LogFactor]) -> tuple[Hidden, ...]:
        """The variables of these factors that are not part of the chain."""
        own = self.variables
        return tuple(variable for variable in variables_of(factors) if variable not in own)

    def can_sum(self, factors: Sequence[LogFactor]) -> bool:
        """Whether, given the other variables of these factors, the sequences are independent."""
        return all(v.cells == (self.time, *self.plates) for v in self.previous) and all(
            set(other.cells) <= set(self.plates) for other in self.others_in(factors)
        )

    def total(self, factors: Sequence[LogFactor], kept: Sequence[Plate]) -> LogFactor:
        """The log of the sum over every path, with a derivative. Its plates include ``kept``."""
        others = self.others_in(factors)
        if not others and not kept:
            return LogFactor(_log_likelihood(self._laid_out(factors).chain, by_lane=False))
        if others and self.time not in kept:
            chain = self._laid_out(factors, dense=True).chain
            return self._by_sequence(_log_likelihood(chain, by_lane=True), others)
        laid = self._laid_out(factors)
        evidence = laid.rows(states.evidence(laid.chain))
        if self.time not in kept:
            return self._by_sequence(evidence.sum(0), others)
        table = jnp.cumsum(evidence, 0)[1:].reshape(-1, *sizes_of(others), *sizes_of(self.plates))
        return LogFactor(jnp.moveaxis(table, 0, len(others)), others, (self.time, *self.plates))

    def best(self, factors: Sequence[LogFactor]) -> LogFactor:
        """The log density of each sequence's likeliest path."""
        laid = self._laid_out(factors)
        evidence = laid.rows(states.best_path(laid.chain)[0].evidence)
        return self._by_sequence(evidence.sum(0), self.others_in(factors))

    def path(self, factors: Sequence[LogFactor], key: Array | None) -> Assignment:
        """The likeliest path, or with a ``key`` a draw. The factors have no other variables."""
        laid = self._laid_out(factors)
        found = (
            states.best_path(laid.chain)[0] if key is None else states.draw_path(laid.chain, key)
        )
        codes = laid.rows(found.cells).reshape(-1, *sizes_of(self.plates))
        assignment: Assignment = {}
        parts = jnp.unravel_index(codes, sizes_of(self.previous))
        for first, previous, current, part in zip(
            self.first, self.previous, self.current, parts, strict=True
        ):
            assignment |= {first: part[0], previous: part[:-1], current: part[1:]}
        return assignment

    def _by_sequence(
        self, totals: Float[Array, " sequence"], others: Sequence[Hidden]
    ) -> LogFactor:
        table = jnp.maximum(totals, IMPOSSIBLE).reshape(sizes_of([*others, *self.plates]))
        return LogFactor(table, tuple(others), self.plates)

    def _laid_out(self, factors: Sequence[LogFactor], dense: bool = False) -> "_LaidOut":
        """The factors as the kernel's arrays, with a sequence for each value of other variables."""
        others, n_states = self.others_in(factors), math.prod(sizes_of(self.previous))
        sequences, n_moves = sizes_of([*others, *self.plates]), self.time.size

        def stacked(
            some: list[LogFactor], own: tuple[Hidden, ...]
        ) -> Float[Array, "#step state #sequence"]:
            table = added(some).aligned((*own, *others), (self.time, *self.plates))
            table = jnp.moveaxis(table, len(own) + len(others), 0)
            is_shared = math.prod(table.shape[1 + len(own) :]) == 1
            rest = (1,) * len(sequences) if is_shared else sequences
            table = jnp.broadcast_to(table, (len(table), *sizes_of(own), *rest))
            return table.reshape(len(table), math.prod(sizes_of(own)), -1)

        oldest = set(self.previous) - set(self.current)
        in_tail = [factor for factor in factors if self.time in factor.plates]
        initial = stacked([factor for factor in factors if factor not in in_tail], self.first)
        emissions = stacked([f for f in in_tail if oldest.isdisjoint(f.hidden)], self.current)
        # A variable in both states has its axis in the earlier one, and a stand-in in the later.
        later = tuple(v._replace(lag=-v.lag) for v in self.current)
        moves = stacked([f for f in in_tail if oldest & set(f.hidden)], (*self.previous, *later))
        moves = moves.reshape(len(moves), n_states, n_states, -1)
        if len(oldest) < len(self.previous):
            moves = jnp.where(self._follows()[..., None], moves, IMPOSSIBLE)
        shape = n_states, math.prod(sequences)
        emissions = jnp.concatenate(
            [jnp.broadcast_to(initial, (1, *shape)), jnp.broadcast_to(emissions, (n_moves, *shape))]
        )
        if len(moves) > 1:
            moves = jnp.concatenate([jnp.zeros_like(moves[:1]), moves])
        return _LaidOut.of(moves, emissions, dense)

    def _follows(self) -> np.ndarray:
        """Whether each state agrees with each next one about the steps that both remember."""
        values = np.indices(sizes_of(self.previous)).reshape(len(self.previous), -1)
        agree = [
            values[self.previous.index(variable)][:, None] == later
            for variable, later in zip(self.current, values, strict=True)
            if variable.lag
        ]
        return np.all(agree, 0)


@dataclass(frozen=True)
class _LaidOut:
    """Sequences of one length, as the kernel takes them. Without a ``grid`` each has its lane."""

    chain: ChainFactors
    grid: kernel.Grid | None
    n_sequences: int

    @classmethod
    def of(
        cls,
        moves: Float[Array, "#step state state #sequence"],
        emissions: Float[Array, "step state sequence"],
        dense: bool,
    ) -> Self:
        """With ``dense`` each sequence has a lane, and a gradient, of its own."""
        n_steps, _, n_sequences = emissions.shape
        grid = None
        if dense or n_sequences >= _MANY_SEQUENCES:
            role = np.full((n_steps, n_sequences), CONTINUES, np.int32)
            role[0] = STARTS
            lanes = Lanes(role, np.asarray(n_steps), np.asarray(0))
        else:
            grid, lanes = kernel.plan(np.full(n_sequences, n_steps))
            lanes = lanes._replace(role=lanes.role[: grid.n_steps])

        def cells(array: Array) -> Array:
            if grid is None:
                return jnp.broadcast_to(array, (*array.shape[:-1], n_sequences))
            inner = array.shape[1:-1]
            rows = jnp.moveaxis(jnp.broadcast_to(array, (n_steps, *inner, n_sequences)), -1, 0)
            padding = [(0, grid.n_steps * grid.n_lanes - grid.n_rows), *[(0, 0)] * len(inner)]
            rows = jnp.pad(rows.reshape(-1, *inner), padding)
            return jnp.moveaxis(rows.reshape(grid.n_lanes, grid.n_steps, *inner), 0, -1)

        is_shared = not dense and len(moves) == moves.shape[-1] == 1
        transition = SharedTerm(moves[0, ..., 0]) if is_shared else DenseTerm(cells(moves))
        return cls(
            ChainFactors(transition, (DenseTerm(cells(emissions)),), lanes), grid, n_sequences
        )

    def rows(self, cells: Shaped[Array, "step lane"]) -> Shaped[Array, "step sequence"]:
        if self.grid is None:
            return cells
        return cells.T.ravel()[: self.grid.n_rows].reshape(self.n_sequences, -1).T
