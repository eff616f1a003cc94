"""The hidden Markov model's EM step.

The kernel's gradient holds the expected counts, and EM's objective is their product with the
kernel's factors as a function of the parameters. Where that has no closed-form maximum, Newton
steps climb it.
"""

import functools
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array

from ppl_models.core.newton import Joined
from ppl_models.core.parameters import Simplex, Values, log_prior
from ppl_models.execution.parts import added
from ppl_models.hmm import factors, kernel, logits
from ppl_models.hmm.data import Prepared
from ppl_models.inference.em.step import EMStep, Update

# The kernel's factors, in order; each channel's follows.
_MOVES, _STARTS, _CHANNELS = 0, 1, 2

type Counts = dict[int, Any]


class Factors(NamedTuple):
    """Some of the kernel's factors, and the parameters on which they depend."""

    names: tuple[str, ...]
    positions: tuple[int, ...]

    def gain(self, changed: Values, values: Values, counts: Counts, data: Prepared) -> Array:
        def factor(position: int) -> Any:
            if position < _CHANNELS:
                of_chain = factors.log_transition if position == _MOVES else factors.log_initial
                return of_chain(values | changed, data)
            i = position - _CHANNELS
            rows = data.tables[i], data.cells(i)
            return data.channels[i].term(values | changed, values, data.parameters, *rows).values

        products = jax.tree.map(
            lambda count, factor: jnp.where(count == 0, 0, count * factor).sum(),
            [counts[position] for position in self.positions],
            [factor(position) for position in self.positions],
        )
        return added(jax.tree.leaves(products))

    def kept(self, counts: Any) -> Any:
        """The kernel's counts, as `gain` reads them."""
        return counts


class LogitFactor(NamedTuple):
    """A factor of the chain that is a multinomial logit, whose derivatives have a closed form."""

    stem: str
    positions: tuple[int]

    @property
    def names(self) -> tuple[str]:
        return (f"{self.stem}_coef",)

    def gain(self, changed: Values, values: Values, counts: Counts, data: Prepared) -> Array:
        design = data.transition.table if self.stem == "transition" else data.initial_design  # type: ignore[union-attr]
        logit = factors.logit_of(self.stem, values | changed, data.parameters, data.allowed, design)
        return logits.expected_log_likelihood(*logit, counts[self.positions[0]])

    def kept(self, counts: Array) -> Array:
        # The last row of the initial table is for the cells that start no sequence.
        return logits.rows_last(counts if self.stem == "transition" else counts[:-1])


def _is_stationary(data: Prepared) -> bool:
    """A stationary start is a function of the transitions, and so joins their objective."""
    return not data.parameters.keys() & {"initial", "initial_coef"}


def _of_transitions(name: str, data: Prepared) -> Factors:
    return Factors((name,), (_MOVES, _STARTS) if _is_stationary(data) else (_MOVES,))


def _of_channel(i: int, data: Prepared) -> Factors:
    return Factors(tuple(data.channels[i].names.values()), (_CHANNELS + i,))


def regressions(data: Prepared) -> list[Factors | LogitFactor]:
    """The factors that have a table of distinct rows, those of the chain first."""
    found: list[Factors | LogitFactor] = []
    if "initial_coef" in data.parameters:
        found.append(LogitFactor("initial", (_STARTS,)))
    if "transition_coef" in data.parameters:
        joint = _of_transitions("transition_coef", data)
        found.append(joint if _is_stationary(data) else LogitFactor("transition", (_MOVES,)))
    return found + [_of_channel(i, data) for i, c in enumerate(data.channels) if not c.is_fused]


def expect(values: Values, data: Prepared) -> tuple[tuple[Array, Counts], Counts]:
    lanes, counts = kernel.expected_counts(factors.chain_of(values, data))
    by_row = {i: each.kept(counts[i]) for each in regressions(data) for i in each.positions}
    summed = {i: counts[i] for i in range(_CHANNELS + len(data.channels)) if i not in by_row}
    return (lanes.sum(), summed), by_row


def maximise(
    values: Values, statistics: tuple[Array, Counts], data: Prepared, newton_steps: Array
) -> Update:
    """Random intercepts and their sds stay as they are: the engines integrate them out later."""
    (log_likelihood, counts), updated, parameters = statistics, dict(values), data.parameters

    def improved(some: Factors, proposal: Values) -> Values:
        gain = functools.partial(some.gain, values=values, counts=counts, data=data)
        joined = Joined({name: parameters[name] for name in some.names})
        return joined.improve(gain, values, newton_steps, proposal)[0]

    if "initial" in values:
        updated["initial"] = cast(Simplex, parameters["initial"]).mode(counts[_STARTS][0])
    if "transition" in values:
        best = {"transition": cast(Simplex, parameters["transition"]).mode(counts[_MOVES])}
        updated |= (
            improved(_of_transitions("transition", data), best) if _is_stationary(data) else best
        )
    for i, channel in enumerate(data.channels):
        if channel.is_fused:
            own, exact = channel.family.maximum(
                channel.pick(values), counts[_CHANNELS + i], channel.pick(parameters)
            )
            best = channel.named(own)
            if exact:
                updated |= {name: parameters[name].nearest(value) for name, value in best.items()}
            else:
                updated |= improved(_of_channel(i, data), best)
    return Update(log_likelihood + log_prior(parameters, values), log_likelihood, updated)


em_step = EMStep(expect, maximise, regressions)
