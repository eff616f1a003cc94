"""One EM iteration, on data that is whole or in parts."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from jax import Array

from ppl_models.core import newton
from ppl_models.core.arrays import Numbers, ProgramData, Tree
from ppl_models.core.parameters import Parameter, Values, conditioned
from ppl_models.execution import stacks
from ppl_models.execution.parts import Parts, added
from ppl_models.execution.runtime import compiled
from ppl_models.execution.workers import check_stop


class Update(NamedTuple):
    """One EM iteration: the scores of the values that went in, and the next values."""

    objective: Array
    log_likelihood: Array
    values: Values


class Regression(Protocol):
    """A part of an M-step that rereads the rows. It must be hashable, to be compiled."""

    @property
    def names(self) -> tuple[str, ...]: ...

    def gain(self, changed: Values, values: Values, counts: Tree, data: ProgramData) -> Array:
        """Return the expected log-likelihood with ``changed`` in place of those ``values``."""


def _joined(regression: Regression, data: ProgramData, values: Values) -> newton.Joined:
    parameters = conditioned(data.parameters, values)
    return newton.Joined({name: parameters[name] for name in regression.names})


class EMStep(NamedTuple):
    """A family's E-step and M-step. Define them at module level, so that they compile once.

    ``expect(values, data)`` gives statistics that add up over parts of the data, and counts by row
    for the ``regressions(data)``. ``maximise(values, statistics, data, newton_steps)`` does the
    rest of the M-step, and reads no rows. ``data.parameters`` must describe ``values``.
    """

    expect: Callable[[Values, ProgramData], tuple[Tree, Tree]]
    maximise: Callable[[Values, Tree, ProgramData, Numbers], Update]
    regressions: Callable[[ProgramData], Sequence[Regression]] | None = None

    def regress(
        self, values: Values, counts: Tree, data: ProgramData, newton_steps: Numbers
    ) -> list[tuple[Values, Array]]:
        """Return each regression's new values, and for each of its blocks whether it converged."""
        return [
            _joined(regression, data, values).improve(
                functools.partial(regression.gain, values=values, counts=counts, data=data),
                values,
                newton_steps,
            )
            for regression in (self.regressions(data) if self.regressions else ())
        ]

    def __call__(self, values: Values, data: ProgramData, newton_steps: Numbers) -> Update:
        statistics, counts = self.expect(values, data)
        update = self.maximise(values, statistics, data, newton_steps)
        for changed, _ in self.regress(values, counts, data, newton_steps):
            update.values.update(changed)
        return update


class Divided(NamedTuple):
    """Data in ``size`` parts, some of which may be stacked into one array.

    ``head`` is one part in NumPy, from which to read the priors.
    """

    head: ProgramData
    parts: Parts
    size: int

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        return self.head.parameters

    def expect(self, step: EMStep, values: Values, newton_steps: Numbers) -> tuple[Tree, Values]:
        """Make the passes over the rows. Returns the statistics and the regressions' new values."""
        if not (step.regressions and step.regressions(self.head)):
            return self.parts.total(_statistics, step, values), {}
        terms, counts = self.parts.step(expected, step, values)
        return added(terms), self.regress(step, values, counts, newton_steps)

    def regress(self, step: EMStep, values: Values, counts: Parts, newton_steps: Numbers) -> Values:
        """The regressions' new values, from each part's ``counts``."""
        changed: Values = {}
        for regression in step.regressions(self.head) if step.regressions else ():
            joined = _joined(regression, self.head, values)

            def total(with_derivatives: bool, grid: np.ndarray) -> Tree:
                task = regression, with_derivatives
                return self.parts.total(_measured, counts, task, values, grid, 1 / self.size)

            asks = functools.partial(total, False), functools.partial(total, True)
            with np.errstate(all="ignore"):
                best = newton.maximise(*asks, joined.grid(values), joined.free, newton_steps)
                changed |= joined.values(best.position)
        return changed


@compiled
def _expect(step: EMStep, values: Values, data: ProgramData) -> tuple[Tree, Tree]:
    return stacks.over(data, functools.partial(step.expect, values))


def expected(part: ProgramData, step: EMStep, values: Values) -> tuple[Tree, Tree]:
    """One part's statistics, and its counts by row."""
    check_stop()
    return _expect(step, values, part)


def _statistics(part: ProgramData, step: EMStep, values: Values) -> Tree:
    return expected(part, step, values)[0]


@compiled
def _measure(
    task: tuple[Regression, bool],
    data: ProgramData,
    counts: Tree,
    values: Values,
    grid: Array,
    share: Array,
) -> Tree:
    regression, with_derivatives = task

    def measure(data: ProgramData, counts: Tree) -> tuple[Tree, None]:
        joined = _joined(regression, data, values)
        gain = functools.partial(regression.gain, values=values, counts=counts, data=data)
        objective = functools.partial(joined.objective, gain, share)
        if with_derivatives:
            return newton.derivatives(objective, joined.free, grid), None
        return objective(grid), None

    return stacks.over(data, measure, counts)[0]


def _measured(part: ProgramData, counts: Tree, task: tuple[Regression, bool], *point: Tree) -> Tree:
    check_stop()
    return _measure(task, part, counts, *point)
