"""One EM iteration, on data that is whole or in parts."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from jax import Array

from ppl_models.core import newton
from ppl_models.core.parameters import Values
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
    """A hashable piece of an M-step that has no sufficient statistics, and so rereads the rows."""

    @property
    def names(self) -> tuple[str, ...]: ...

    def gain(self, changed: Values, values: Values, counts: Any, data: Any) -> Array:
        """The expected log-likelihood, were some of the E-step's ``values`` changed."""


def _joined(regression: Regression, data: Any) -> newton.Joined:
    return newton.Joined({name: data.parameters[name] for name in regression.names})


class EMStep(NamedTuple):
    """Compilations are kept by these functions' identity, so they are defined at module level.

    ``expect(values, data)`` gives statistics that add up over parts of the data, and counts by row
    for the ``regressions(data)``. ``maximise(values, statistics, data, newton_steps)`` does the
    rest of the M-step, and reads no rows. ``data.parameters`` must describe ``values``.
    """

    expect: Callable[[Values, Any], tuple[Any, Any]]
    maximise: Callable[[Values, Any, Any, Any], Update]
    regressions: Callable[[Any], Sequence[Regression]] | None = None

    def regress(
        self, values: Values, counts: Any, data: Any, newton_steps: Any
    ) -> list[tuple[Values, Array]]:
        """Each regression's new values, and for each of its blocks whether they are the best."""
        return [
            _joined(regression, data).improve(
                functools.partial(regression.gain, values=values, counts=counts, data=data),
                values,
                newton_steps,
            )
            for regression in (self.regressions(data) if self.regressions else ())
        ]

    def __call__(self, values: Values, data: Any, newton_steps: Any) -> Update:
        statistics, counts = self.expect(values, data)
        update = self.maximise(values, statistics, data, newton_steps)
        for changed, _ in self.regress(values, counts, data, newton_steps):
            update.values.update(changed)
        return update


class Divided(NamedTuple):
    """Data in ``size`` parts, some perhaps stacked. ``head`` is one in NumPy, for its priors."""

    head: Any
    parts: Parts
    size: int

    @property
    def parameters(self) -> Any:
        return self.head.parameters

    def expect(self, step: EMStep, values: Values, newton_steps: Any) -> tuple[Any, Values]:
        """All that reads the rows: the statistics, and the regressions' new values."""
        regressions = step.regressions(self.head) if step.regressions else ()
        if not regressions:
            return self.parts.total(_statistics, step, values), {}
        terms, counts = self.parts.step(_expected, step, values)
        changed: Values = {}
        for regression in regressions:
            joined = _joined(regression, self.head)

            def total(in_full: bool, grid: np.ndarray) -> Any:
                task = regression, in_full
                return self.parts.total(_measured, counts, task, values, grid, 1 / self.size)

            asks = functools.partial(total, False), functools.partial(total, True)
            with np.errstate(all="ignore"):
                top = newton.maximise(*asks, joined.grid(values), joined.free, newton_steps)
                changed |= joined.values(top.position)
        return added(terms), changed


@compiled
def _expect(step: EMStep, values: Values, data: Any) -> tuple[Any, Any]:
    return stacks.over(data, functools.partial(step.expect, values))


def _expected(part: Any, step: EMStep, values: Values) -> tuple[Any, Any]:
    check_stop()
    return _expect(step, values, part)


def _statistics(part: Any, step: EMStep, values: Values) -> Any:
    return _expected(part, step, values)[0]


@compiled
def _measure(
    task: tuple[Regression, bool], data: Any, counts: Any, values: Values, grid: Array, share: Array
) -> Any:
    regression, in_full = task

    def measure(data: Any, counts: Any) -> tuple[Any, None]:
        joined = _joined(regression, data)
        gain = functools.partial(regression.gain, values=values, counts=counts, data=data)
        objective = functools.partial(joined.objective, gain, share)
        return newton.derivatives(objective, joined.free, grid) if in_full else objective(
            grid
        ), None

    return stacks.over(data, measure, counts)[0]


def _measured(part: Any, counts: Any, task: tuple[Regression, bool], *point: Any) -> Any:
    check_stop()
    return _measure(task, part, counts, *point)
