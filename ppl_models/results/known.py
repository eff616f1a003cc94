"""Read and check the parameter values that users give, to ``with_params`` or as ``init=``."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np

from ppl_models.core.errors import DataError, listed, require_known
from ppl_models.core.parameters import Values
from ppl_models.results.protocol import Reportable
from ppl_models.tables import containers

if TYPE_CHECKING:
    import xarray as xr


@runtime_checkable
class _HasParams(Protocol):
    @property
    def params(self) -> "xr.Dataset": ...


def starting_values(init: object) -> Mapping[Any, Any]:
    """The values by name in a user's ``init=``, which is a fit or a mapping."""
    given = init.params if isinstance(init, _HasParams) else init
    if not isinstance(given, Mapping):
        raise DataError("init must be a fit, or map parameter names to starting values.")
    return given


def read_known(problem: Reportable, given: Mapping[str, Any]) -> Values:
    """Check a user's values for some parameters, and return them in the problem's label order."""
    values = {}
    for name, value in given.items():
        require_known("parameter", name, problem.parameters)
        values[name] = problem.layout.array(name, value)
        if not np.isfinite(values[name]).all():
            raise DataError(f"{name!r} must be finite.")
        if flaw := problem.parameters[name].flaw(values[name]):
            raise DataError(f"{name!r} {flaw}.")
    return values


def read_start(problem: Reportable, init: object) -> Values:
    """Check a user's ``init=``, which need not have a value for every parameter."""
    return read_known(problem, containers.each_to_pandas(starting_values(init)))


def complete_known(
    problem: Reportable, given: Mapping[str, Any], fixed: Mapping[str, Any]
) -> Values:
    """Return a value for every parameter: one that is ``given``, or wholly ``fixed``."""
    parameters, values = problem.parameters, read_known(problem, given)
    if missing := [name for name, p in parameters.items() if p.size and name not in values]:
        raise DataError(f"with_params also needs {listed(missing)}.")
    for name in values.keys() & fixed.keys():
        wanted = problem.layout.array(name, fixed[name])
        differs = np.abs(values[name] - wanted) > 1e-9 * (1 + np.abs(wanted))
        if (differs & ~parameters[name].same(values[name], wanted, 1e-9)).any():
            raise DataError(f"{name!r} disagrees with the entries that the model holds fixed.")
    return {name: values.get(name, p.fixed) for name, p in parameters.items()}
