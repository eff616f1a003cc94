"""A model bound to a Dask DataFrame. The rows stay on the workers, and sums over them come back."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from ppl_models.core.codec import arguments, storable
from ppl_models.core.errors import DataError
from ppl_models.core.parameters import Values
from ppl_models.execution import stacks
from ppl_models.execution.checkpoints import signature
from ppl_models.inference.search import piloted
from ppl_models.inference.step import Divided
from ppl_models.inference.target import Target
from ppl_models.results.bound import BoundModel
from ppl_models.tables import columns

if TYPE_CHECKING:
    from ppl_models.execution.cluster import Scattered
    from ppl_models.tables.partitions import Partitions


class Rows(NamedTuple):
    """Where the training data is. ``read`` binds the model to a frame of whole groups."""

    partitions: "Partitions"
    read: Callable[[pd.DataFrame], Any]


def held(partitions: "Partitions") -> tuple["Scattered", int]:
    """The frames of whole groups, kept on the workers while a model learns to read them."""
    frames = partitions.parts().kept()
    columns.require_rows(n_rows := frames.total(len))
    return frames, n_rows


def _prepare(frame: pd.DataFrame, read: Callable[[pd.DataFrame], Any]) -> tuple[Any, list[Any]]:
    """The rows' weight, digest and coverage, all of which add up; and their parts."""
    bound = read(frame)
    digest = np.frombuffer(bytes.fromhex(bound.fingerprint), np.uint64)
    return (bound.total_weight, digest, bound.coverage()), bound.worker_parts()


def _kept(frames: "Scattered", read: Callable[[pd.DataFrame], Any]) -> tuple[Any, "Scattered"]:
    (totals,), lists = frames.step(_prepare, read, last=True)
    return totals, lists.spread(list).kept()


def _ask(
    frame: pd.DataFrame, read: Callable[[pd.DataFrame], Any], name: str, values: Values
) -> Any:
    return getattr(read(frame), name)(values)


@BoundModel.register
@storable("partitioned")
@dataclass(frozen=True, eq=False)
class Partitioned:
    """``template`` has learnt how to read the data but holds none, and answers all that needs none.

    A fit that is saved or pickled keeps only these fields, and so no longer has its ``rows``.
    """

    template: Any
    n_observations: Any
    fingerprint: str
    counted_parameters: int | None = None

    rows = None
    sample = None

    @classmethod
    def of(cls, template: Any, rows: Rows, frames: "Scattered", sample: Any) -> "Partitioned":
        """``frames`` are `held`, and ``sample`` is the model bound to a few of their rows.

        A model whose starts need no rows gives its ``template`` again.
        """
        (weight, digest, coverage), prepared = _kept(frames, rows.read)
        problem = cls(
            template, template.counted(weight), signature(digest), template.n_determined(coverage)
        )
        return problem.knowing(rows=rows, sample=sample, prepared=prepared)

    knowing = BoundModel.knowing

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "template":
            raise AttributeError(name)
        return getattr(self.template, name)

    def __getstate__(self) -> dict[str, Any]:
        return arguments(self)

    @property
    def n_parameters(self) -> int:
        return (
            self.template.n_parameters
            if self.counted_parameters is None
            else self.counted_parameters
        )

    @property
    def has_rows(self) -> bool:
        return self.rows is not None

    @property
    def known_rows(self) -> Rows:
        if self.rows is None:
            raise DataError(
                "This fit was made on Dask, and its file does not hold the training data. Pass "
                "some data, or fit again with init= this fit."
            )
        return self.rows

    @cached_property
    def prepared(self) -> "Scattered":
        """The parts as the kernels read them, made once and kept by the workers."""
        partitions, read = self.known_rows
        return _kept(partitions.parts().kept(), read)[1]

    @cached_property
    def em_data(self) -> Divided:
        head = self.prepared.derive(stacks.first_of).first()
        return Divided(head, self.prepared, self.prepared.total(stacks.height_of))

    @cached_property
    def target(self) -> Target:
        return Target.of_parameters(self.template.program, self.em_data, self.parameters)

    @property
    def identity(self) -> str:
        return signature(self.title, dict(self.parameters), self.prepared.map(signature))

    def release(self) -> None:
        for name in ("prepared", "em_data", "target"):
            vars(self).pop(name, None)

    @property
    def labels(self) -> Any:
        return (self.sample or self.template).labels

    def starts(self, rng: np.random.Generator, count: int | None) -> Iterable[Values]:
        sample: Any = self.sample
        if sample is self.template:
            return sample.starts(rng, count)
        if count is None:
            return piloted(sample, rng)
        return [
            {name: p.inward(start[name]) for name, p in self.parameters.items()}
            for start in sample.starts(rng, count)
        ]

    def neighbours(self, values: Values, rng: np.random.Generator) -> list[Values]:
        return []

    def read_values(self, given: Any, rng: np.random.Generator) -> Values:
        return (self.sample or self.template).read_values(given, rng)

    def _total(self, name: str, values: Values) -> Any:
        partitions, read = self.known_rows
        return partitions.parts().total(_ask, read, name, values)

    def log_likelihoods(self, draws: Values) -> np.ndarray:
        return self._total("log_likelihoods", draws)

    def occupancy(self, values: Values) -> np.ndarray:
        return self._total("occupancy", values)

    def entropy(self, values: Values) -> float:
        return self._total("entropy", values)

    def checks(self, unit: str | None = None) -> Any:
        raise DataError(
            "Cross-validation and predictive checks need the data in memory. Use score() on "
            "held-out rows, or fit a sample of them with init= this fit."
        )
