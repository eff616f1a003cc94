"""A model bound to a Dask DataFrame. The rows stay on the workers, and sums over them come back."""

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from operator import methodcaller
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Self

import numpy as np
import pandas as pd

from ppl_models.core.codec import arguments, storable
from ppl_models.core.errors import DataError
from ppl_models.core.parameters import Layout, Parameter, Values
from ppl_models.execution import stacks
from ppl_models.execution.checkpoints import signature
from ppl_models.inference.alignment import Permutations
from ppl_models.inference.em.step import Divided, EMStep
from ppl_models.inference.misfits import Reseeded
from ppl_models.inference.protocol import Engine
from ppl_models.inference.search import starts_from_sample
from ppl_models.inference.target import Target
from ppl_models.results.bound import BoundModel
from ppl_models.results.findings import Finding
from ppl_models.results.protocol import ModelProblem
from ppl_models.tables import columns

if TYPE_CHECKING:
    from ppl_models.execution.cluster import Scattered
    from ppl_models.tables.partitions import Partitions

# Binds the model to one partition of its training data.
type Reader = Callable[[pd.DataFrame], BoundModel]


class Rows(NamedTuple):
    """Where the training data is. ``read`` binds the model to a frame of whole groups."""

    partitions: "Partitions"
    read: Reader


def kept_frames(partitions: "Partitions") -> tuple["Scattered", int]:
    """Store the partitions' frames on the workers. Returns them and their number of rows."""
    frames = partitions.parts().kept()
    columns.require_rows(n_rows := frames.total(len))
    return frames, n_rows


def _prepare(frame: pd.DataFrame, read: Reader) -> tuple[Any, list[Any]]:
    """Return a partition's weight, digest and coverage, which add up, and its laid-out parts."""
    bound = read(frame)
    digest = np.frombuffer(bytes.fromhex(bound.fingerprint), np.uint64)
    return (bound.total_weight, digest, bound.coverage()), bound.worker_parts()


def _kept(frames: "Scattered", read: Reader) -> tuple[Any, "Scattered"]:
    """Lay out every frame on its worker. Returns the sums of `_prepare`, and the stored parts."""
    (totals,), lists = frames.step(_prepare, read, last=True)
    return totals, lists.flat_map(list).kept()


def _ask[Answer](
    frame: pd.DataFrame, read: Reader, query: Callable[[BoundModel], Answer]
) -> Answer:
    return query(read(frame))


def _reseeded(bound: BoundModel, values: Values, seed: int) -> Reseeded:
    return bound.reseeded(values, np.random.default_rng(seed))


@storable("partitioned")
@dataclass(eq=False)
class Partitioned[Bound: BoundModel](ModelProblem):
    """The problem of a fit on Dask.

    Attributes
    ----------
    template
        The family's bound model, which has learnt how to read the data but holds none of it.
    rows
        Where the training data is. A fit that is saved or pickled no longer has it.
    sample
        The model bound to a few of the rows, from which starts are made.
    """

    template: Bound
    n_observations: int
    fingerprint: str
    counted_parameters: int | None = None
    rows: Rows | None = field(default=None, init=False)
    sample: Bound | None = field(default=None, init=False)

    @classmethod
    def of(cls, template: Bound, rows: Rows, frames: "Scattered", sample: Bound) -> Self:
        """Lay out the `kept_frames` on the workers, and count what they hold.

        A model whose starts need no rows gives its ``template`` again as the ``sample``.
        """
        (weight, digest, coverage), prepared = _kept(frames, rows.read)
        problem = cls(
            template, template.as_count(weight), signature(digest), template.n_determined(coverage)
        )
        problem.rows, problem.sample, problem.prepared = rows, sample, prepared
        return problem

    def __getstate__(self) -> dict[str, Any]:
        return arguments(self)

    @property
    def title(self) -> str:
        return self.template.title

    @property
    def label_noun(self) -> str:
        return self.template.label_noun

    @property
    def layout(self) -> Layout:
        return self.template.layout

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        return self.template.parameters

    @property
    def em_step(self) -> EMStep | None:
        return self.template.em_step

    @property
    def engines(self) -> Mapping[str, Engine] | None:
        return self.template.engines

    @property
    def effect_positions(self) -> np.ndarray | None:
        return self.template.effect_positions

    def findings(self) -> list[Finding]:
        return self.template.findings()

    def log_priors(self, draws: Values) -> Values:
        return self.template.log_priors(draws)

    @property
    def n_parameters(self) -> int:
        counted = self.counted_parameters
        return self.template.n_parameters if counted is None else counted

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
    def labels(self) -> Permutations:
        return (self.sample or self.template).labels

    def starts(self, rng: np.random.Generator, count: int | None) -> Iterable[Values]:
        sample = self.sample or self.template
        if sample is self.template:
            return sample.starts(rng, count)
        if count is None:
            return starts_from_sample(sample, rng, self.prepared)
        return [
            {name: p.inward(start[name]) for name, p in self.parameters.items()}
            for start in sample.starts(rng, count)
        ]

    def rescues(self, values: Values, rng: np.random.Generator) -> list[Values]:
        """Return the rescuing starts of the partition whose rows are fitted worst."""
        if self.labels.n_labels == 1:
            return []
        partitions, read = self.known_rows
        ask = functools.partial(_reseeded, values=values, seed=int(rng.integers(2**31)))
        return max(partitions.parts().map(_ask, read, ask), key=lambda found: found.excess).starts

    def read_values(self, given: object, rng: np.random.Generator) -> Values:
        return (self.sample or self.template).read_values(given, rng)

    def _total(self, method: str, values: Values) -> Any:
        """The sum over the partitions of what a method of the bound model returns."""
        partitions, read = self.known_rows
        return partitions.parts().total(_ask, read, methodcaller(method, values))

    def log_likelihoods(self, draws: Values) -> np.ndarray:
        return self._total("log_likelihoods", draws)

    def occupancy(self, values: Values) -> np.ndarray:
        return self._total("occupancy", values)

    def overlap(self, values: Values) -> np.ndarray:
        return self._total("overlap", values)

    def entropy(self, values: Values) -> float:
        return self._total("entropy", values)

    def checks(self, unit: str | None = None) -> NoReturn:
        raise DataError(
            "Cross-validation and predictive checks need the data in memory. Use score() on "
            "held-out rows, or fit a sample of them with init= this fit."
        )


def bound_of[Bound](problem: Bound | Partitioned[Any]) -> Bound:
    """The family's own bound model, which for a problem on Dask holds no rows."""
    return problem.template if isinstance(problem, Partitioned) else problem
