"""How a bound model hands its data to the engines: whole, or in parts for threads and workers."""

from functools import cached_property
from typing import Any

from ppl_models.execution import stacks
from ppl_models.execution.parts import Parts
from ppl_models.execution.runtime import on_device
from ppl_models.inference.em.step import Divided
from ppl_models.inference.target import ProgramData
from ppl_models.results.protocol import ModelProblem


class Divisible(ModelProblem):
    """The data of a bound model. By default it stays whole; a family overrides what it divides."""

    @property
    def prepared(self) -> ProgramData:
        """The program's argument."""
        raise NotImplementedError

    def engine_data(self) -> ProgramData:
        """`prepared`, or a form of it that is faster for the points that engines visit."""
        return self.prepared

    @property
    def is_large(self) -> bool:
        """Whether one pass over the rows is worth dividing among the cores."""
        return False

    def parts(self) -> list[ProgramData]:
        """`engine_data` in parts of bounded size, whose statistics add up to the whole's."""
        return [self.engine_data()]

    def worker_parts(self) -> list[Any]:
        """What a Dask worker keeps of the data."""
        return list(stacks.stacked(self.parts()))

    def unplaced_em_data(self) -> ProgramData | Divided:
        """Return `em_data`, but with small data still in NumPy and not on the device."""
        if not self.is_large:
            return self.engine_data()
        parts = self.parts()
        return Divided(parts[0], Parts(on_device(parts)), len(parts))

    @property
    def is_divided(self) -> bool:
        """Whether `em_data` is in parts."""
        return self.is_large

    @cached_property
    def em_data(self) -> ProgramData | Divided:
        return self.unplaced_em_data() if self.is_divided else self.target.data

    def release(self) -> None:
        vars(self).pop("em_data", None)
