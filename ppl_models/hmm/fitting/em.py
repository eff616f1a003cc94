"""The hidden Markov model's EM step.

The kernel's gradient holds the expected counts, and EM's objective is their product with the
kernel's factors as a function of the parameters. Where that has no closed-form maximum, Newton
steps climb it.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ppl_models.core.arrays import Tree
from ppl_models.core.newton import Joined
from ppl_models.core.parameters import Values, log_prior
from ppl_models.execution.parts import added
from ppl_models.hmm import factors, kernel
from ppl_models.hmm.continuous.rates import Rates
from ppl_models.hmm.continuous.spans import Spans
from ppl_models.hmm.data.prepared import PreparedSequences
from ppl_models.hmm.dwell import Dwell
from ppl_models.hmm.kernel import side_by_side
from ppl_models.hmm.kernel.stay_lengths import StayCounts, expected_log_likelihood
from ppl_models.inference.em.step import EMStep, Update
from ppl_models.regression.logit import rows_last
from ppl_models.regression.predictor import DesignRows
from ppl_models.regression.probabilities import ConstantProbabilities, Logit

# The positions of the kernel's factors. Each channel's follows, and any stays come last.
_MOVES, _STARTS, _CHANNELS, _STAYS = 0, 1, 2, -1

# By position, the expected counts of a factor: a tree of arrays in the form of its values.
type Counts = dict[int, Tree]


class Factors(NamedTuple):
    """Some of the kernel's factors, and the parameters on which they depend."""

    names: tuple[str, ...]
    positions: tuple[int, ...]

    def gain(
        self, changed: Values, values: Values, counts: Counts, data: PreparedSequences
    ) -> Array:
        """Return these factors' expected log-likelihood, with ``changed`` replacing ``values``."""

        def factor(position: int) -> Array | tuple[Array, ...]:
            if position >= _CHANNELS:
                return factors.emission_term(
                    position - _CHANNELS, values | changed, values, data
                ).values
            of_chain = factors.log_transition if position == _MOVES else factors.log_initial
            return of_chain(values | changed, data)

        products = jax.tree.map(
            lambda count, factor: jnp.where(count == 0, 0, count * factor).sum(),
            [counts[position] for position in self.positions],
            [factor(position) for position in self.positions],
        )
        return added(jax.tree.leaves(products))

    def arranged(self, counts: Array) -> Array:
        """The kernel's counts, as `gain` reads them."""
        return counts


class LogitFactor(NamedTuple):
    """A factor of the chain that is a multinomial logit, whose derivatives have a closed form."""

    logit: Logit
    positions: tuple[int]

    @property
    def names(self) -> tuple[str]:
        return (self.logit.predictor.coef,)

    def gain(
        self, changed: Values, values: Values, counts: Counts, data: PreparedSequences
    ) -> Array:
        (position,) = self.positions
        rows = data.moves.distinct if data.moves and position == _MOVES else data.initial_design
        assert isinstance(rows, DesignRows)
        return self.logit.expected_log_likelihood(
            values | changed, data.parameters, rows, counts[position]
        )

    def arranged(self, counts: Array) -> Array:
        # The last row of the initial table is for the cells that start no sequence.
        return rows_last(counts if self.positions == (_MOVES,) else counts[:-1])


class RateFactor(NamedTuple):
    """The moves in continuous time. ``positions`` include the start if it is stationary."""

    rates: Rates
    positions: tuple[int, ...]

    @property
    def names(self) -> tuple[str]:
        return (self.rates.estimated,)

    def gain(
        self, changed: Values, values: Values, counts: Counts, data: PreparedSequences
    ) -> Array:
        assert data.moves and isinstance(data.moves.distinct, Spans)
        gain = self.rates.expected_log_likelihood(
            values | changed, data.parameters, data.moves.distinct, rows_last(counts[_MOVES])
        )
        if _STARTS in self.positions:
            gain += Factors(self.names, (_STARTS,)).gain(changed, values, counts, data)
        return gain

    def arranged(self, counts: Array) -> Array:
        return counts


class StayFactor(NamedTuple):
    """The lengths of a semi-Markov chain's stays."""

    dwell: Dwell
    positions: tuple[int] = (_STAYS,)

    @property
    def names(self) -> tuple[str, ...]:
        return self.dwell.names

    def gain(
        self, changed: Values, values: Values, counts: Counts, data: PreparedSequences
    ) -> Array:
        return expected_log_likelihood(self.dwell.lengths(values | changed), counts[_STAYS])

    def arranged(self, counts: StayCounts) -> StayCounts:
        return counts


type Factor = Factors | LogitFactor | RateFactor | StayFactor


def _with_stationary_start(name: str) -> Factors:
    """A stationary start is a function of the moves, and so joins their objective."""
    return Factors((name,), (_MOVES, _STARTS))


def _of_channel(i: int, data: PreparedSequences) -> Factors:
    return Factors(tuple(data.channels[i].names.values()), (_CHANNELS + i,))


def regressions(data: PreparedSequences) -> list[Factor]:
    """The factors whose M-step reads the rows again, those of the chain first."""
    initial, moves = data.transition.initial, data.transition.moves
    found: list[Factor] = []
    if isinstance(initial, Logit):
        found.append(LogitFactor(initial, (_STARTS,)))
    if isinstance(moves, Logit):
        alone = LogitFactor(moves, (_MOVES,))
        found.append(alone if initial else _with_stationary_start(moves.predictor.coef))
    if isinstance(moves, Rates) and moves.moves:
        found.append(RateFactor(moves, (_MOVES,) if initial else (_MOVES, _STARTS)))
    if data.transition.dwell:
        found.append(StayFactor(data.transition.dwell))
    return found + [
        _of_channel(i, data) for i, c in enumerate(data.channels) if not c.has_closed_form
    ]


def expect(
    values: Values, data: PreparedSequences, count: Callable[..., Any] = kernel.expected_counts
) -> tuple[tuple[Array, Counts], Counts]:
    """Return the log-likelihood with the sufficient statistics, and the regressions' counts."""
    lanes, counts = count(factors.chain_of(values, data))
    by_row = {i: each.arranged(counts[i]) for each in regressions(data) for i in each.positions}
    summed = {i: counts[i] for i in range(_CHANNELS + len(data.channels)) if i not in by_row}
    for i, (channel, table) in enumerate(zip(data.channels, data.tables, strict=True), _CHANNELS):
        if channel.has_closed_form and table is not None:
            summed[i] = channel.statistics(values, data.parameters, table, counts[i])
    return (lanes.sum(), summed), by_row


def maximise(
    values: Values, statistics: tuple[Array, Counts], data: PreparedSequences, newton_steps: Array
) -> Update:
    """Random intercepts and their sds stay as they are: the engines integrate them out later."""
    (log_likelihood, counts), updated, parameters = statistics, dict(values), data.parameters
    initial, moves = data.transition.initial, data.transition.moves

    def improved(some: Factors, proposal: Values) -> Values:
        gain = functools.partial(some.gain, values=values, counts=counts, data=data)
        joined = Joined({name: parameters[name] for name in some.names})
        return joined.improve(gain, values, newton_steps, proposal)[0]

    if isinstance(initial, ConstantProbabilities):
        updated |= initial.mode(parameters, counts[_STARTS][0])
    if isinstance(moves, ConstantProbabilities):
        best = moves.mode(parameters, counts[_MOVES])
        updated |= best if initial else improved(_with_stationary_start(moves.name), best)
    for i, channel in enumerate(data.channels):
        if channel.has_closed_form:
            updated |= channel.maximum(values, counts[_CHANNELS + i], parameters, newton_steps)
    return Update(log_likelihood + log_prior(parameters, values), log_likelihood, updated)


em_step = EMStep(expect, maximise, regressions)
side_by_side_step = em_step._replace(
    expect=functools.partial(expect, count=side_by_side.expected_counts)
)
