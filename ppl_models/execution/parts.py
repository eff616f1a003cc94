"""Data in parts. A job runs where each part is, and only what it returns travels."""

import functools
import operator
import sys
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
import pandas as pd

from ppl_models.core.arrays import Tree
from ppl_models.core.errors import DataError
from ppl_models.execution.workers import in_parallel

type Job = Callable[..., Any]


def is_dask(data: object) -> bool:
    return "dask" in sys.modules and sys.modules["dask"].is_dask_collection(data)


def require_in_memory(data: object) -> None:
    """Refuse a Dask collection."""
    if is_dask(data):
        raise DataError(
            "This call does not work partition by partition. Pass rows that fit in memory, such "
            "as data.get_partition(0).compute()."
        )


def without_rows(data: object) -> pd.DataFrame:
    """A pandas frame with a Dask DataFrame's columns and types, and no rows."""
    from dask.dataframe.utils import make_meta

    return make_meta(data)


def added(terms: Iterable[Tree]) -> Tree:
    """The sum of some trees of arrays, in order."""
    return jax.tree.map(lambda *leaves: functools.reduce(operator.add, leaves), *terms)


def concatenated(trees: Iterable[Tree]) -> Tree:
    """Some trees of arrays as one, joined along the first axis."""
    first, *others = trees
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), first, *others) if others else first


class Parts:
    """Parts in this process, shared among its cores. `cluster.Scattered` holds them on Dask.

    Each method calls ``job(part, *args)``. An argument that is itself `Parts` gives its own part.
    """

    def __init__(self, items: Iterable[Any]) -> None:
        self._items = list(items)

    def map(self, job: Job, *args: Any) -> list[Any]:
        """Every result, in order."""

        def run(i: int) -> Any:
            return job(*(arg._items[i] if isinstance(arg, Parts) else arg for arg in (self, *args)))

        return in_parallel(run, range(len(self._items)))

    def total(self, job: Job, *args: Any) -> Any:
        """The sum of the results."""
        return added(self.map(job, *args))

    def derive(self, job: Job, *args: Any) -> "Parts":
        """The results as parts, which need not be stored."""
        return Parts(self.map(job, *args))

    def step(self, job: Job, *args: Any) -> tuple[list[Any], "Parts"]:
        """Run a job that returns a term of a sum and a new part. Returns the terms and the parts.

        Some of the terms may already have been added together.
        """
        terms, kept = zip(*self.map(job, *args), strict=True)
        return list(terms), Parts(kept)

    def share(self, value: Any) -> Any:
        """A large argument, in the form in which it reaches every part most cheaply."""
        return value

    def share_out(self, job: Job, items: Iterable[Any], common: Any, *args: Any) -> list[Any]:
        """``job(item, common, *args)`` for items that are not parts, on the same workers.

        ``common`` is a large argument, which reaches each worker once.
        """
        return in_parallel(lambda item: job(item, common, *args), items)

    def retrying[Out](self, run: Callable[[], Out]) -> Out:
        """``run()``, again from its beginning if parts that it made are lost."""
        return run()

    def collect(self) -> list[Any]:
        """The parts themselves, in nested lists that `like` accepts."""
        return self._items

    def like(self, collected: list[Any]) -> "Parts":
        """The inverse of `collect`, with each part placed where the matching one of these is."""
        return Parts(collected)
