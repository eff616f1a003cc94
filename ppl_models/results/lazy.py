"""Decorators that let a fit's methods answer part by part: lazily, for a Dask DataFrame."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import pandas as pd

from ppl_models.execution.parts import added, is_dask, without_rows
from ppl_models.execution.workers import in_parallel
from ppl_models.results.partitioned import Partitioned, Reader

if TYPE_CHECKING:
    from ppl_models.tables.partitions import Partitions

# (fit, the data's columns without rows or None, the call's other arguments) -> an empty result
type Empty = Callable[[Any, pd.DataFrame | None, dict[str, Any]], pd.DataFrame | pd.Series]

# For each `per_row` method, the function that gives its result without rows.
EMPTY_RESULTS: dict[Callable[..., object], Empty] = {}


@dataclass(frozen=True)
class _Call:
    """A call of the fit's method ``name``, to be made on one partition.

    ``read`` is given for training data, so that its weights, labels and responses are used.
    """

    fit: Any
    name: str
    options: dict[str, Any]
    read: Reader | None

    def __call__(self, frame: pd.DataFrame) -> Any:
        fit = self.fit
        if self.read is None:
            return getattr(fit, self.name)(fit.bound.from_partition(frame), **self.options)
        bound = type(fit)(self.read(frame), fit.values, fit.draws, fit.report)
        return getattr(bound, self.name)(**self.options)


def options_of(method: Callable[..., Any], /, *args: Any, **options: Any) -> dict[str, Any]:
    """A call's arguments after the fit and the data, with the defaults filled in."""
    given = inspect.signature(method).bind(*args, **options)
    given.apply_defaults()
    return dict(list(given.arguments.items())[2:])


def _by_partition[Method: Callable[..., Any]](
    finish: Callable[..., Any],
    join: Callable[..., Any] | None = None,
    *,
    every_column: bool = False,
) -> Callable[[Method], Method]:
    """Make a decorator that runs a method on each partition of a Dask DataFrame.

    ``finish`` turns the partitions and the call into the result. With ``join``, large data in
    memory is also split among the cores, and ``join`` combines their answers. With
    ``every_column`` the method also sees the columns that the model does not read.
    """

    def decorate(method: Any) -> Any:
        @functools.wraps(method)
        def call(fit: Any, data: Any = None, *args: Any, **options: Any) -> Any:
            if not (isinstance(fit.problem, Partitioned) if data is None else is_dask(data)):
                parts = [data] if data is None or join is None else fit._split_for_threads(data)
                answers = in_parallel(lambda part: method(fit, part, *args, **options), parts)
                return join(answers) if join and len(answers) > 1 else answers[0]
            options, read = options_of(method, fit, data, *args, **options), None
            if data is None:
                partitions, read = fit.problem.known_rows
            else:
                partitions = fit.model.partitions(data, fit.bound)
                partitions = replace(partitions, names=None) if every_column else partitions
            columns = None if data is None else without_rows(partitions.frame)
            return finish(
                partitions, _Call(fit._portable(options), method.__name__, options, read), columns
            )

        return call

    return decorate


def per_row[Method: Callable[..., Any]](
    empty: Empty, *, every_column: bool = False
) -> Callable[[Method], Method]:
    """Decorate a method whose result has the data's own rows."""

    def finish(partitions: "Partitions", call: _Call, columns: pd.DataFrame | None) -> Any:
        return partitions.per_row(call, empty(call.fit, columns, call.options))

    def decorate(method: Any) -> Any:
        join = None if every_column else pd.concat
        call = _by_partition(finish, join, every_column=every_column)(method)
        EMPTY_RESULTS[call] = empty
        return call

    return decorate


def per_group[Method: Callable[..., Any]](empty: Empty) -> Callable[[Method], Method]:
    """Decorate a method whose result has a row for each sequence or document."""

    def finish(partitions: "Partitions", call: _Call, columns: pd.DataFrame | None) -> Any:
        return partitions.per_group(call, empty(call.fit, columns, call.options))

    return _by_partition(finish)


def summed[Method: Callable[..., Any]](method: Method) -> Method:
    """Decorate a method whose result adds up over the data. On Dask it is computed at once."""
    decorate: Any = _by_partition(lambda partitions, call, _: partitions.parts().total(call), added)
    return decorate(method)
