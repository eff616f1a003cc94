"""The base of each family's bound model: a model together with its data."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import jax
import numpy as np
import pandas as pd
from jax import Array
from numpy.typing import ArrayLike

from ppl_models.core.arrays import random_key
from ppl_models.core.codec import arguments
from ppl_models.core.errors import DataError
from ppl_models.core.parameters import Parameter, Values, drawn_in_turn, nearest
from ppl_models.execution.checkpoints import signature
from ppl_models.inference.misfits import Reseeded
from ppl_models.inference.target import Program, Target
from ppl_models.results import densities, known
from ppl_models.results.counting import Countable
from ppl_models.results.division import Divisible


def digest(*arrays: ArrayLike) -> str:
    """A hash of some arrays of numbers, in which all NaNs are alike, and so are 0 and -0."""
    total = hashlib.sha256()
    for array in arrays:
        numbers = np.add(array, 0.0, dtype=float).ravel()
        numbers[np.isnan(numbers)] = np.inf
        total.update(numbers.data)
    return total.hexdigest()


class BoundModel(Divisible, Countable):
    """The base of each family's bound model, a storable dataclass with ``model`` and ``source``.

    ``source`` is the training data in the family's own form, or None for known parameters.

    A family supplies ``program``, ``em_step``, ``label_noun``, `layout`, `parameters`, `labels`,
    `prepared`, `on`, `starts`, `total_weight`, `fingerprint`, `checks`, `overlap` and `entropy`.
    Everything else has a default.
    """

    model: Any
    source: Any
    program: Program

    @property
    def title(self) -> str:
        return self.model.title

    @property
    def identity(self) -> str:
        return signature(self.title, self.prepared)

    @cached_property
    def target(self) -> Target:
        return Target.of_parameters(self.program, self.engine_data(), self.parameters)

    @property
    def has_rows(self) -> bool:
        return self.source is not None

    @property
    def training_data(self) -> Any:
        """`source`, or an error that says why there is none."""
        if self.source is None:
            raise DataError(
                "This fit has no training data in memory: its parameters were given, or it was "
                "fitted on Dask. Pass some data."
            )
        return self.source

    def on(self, data: Any) -> Self:
        """The same parameters and encoding, bound to other data."""
        raise NotImplementedError

    def from_partition(self, frame: pd.DataFrame) -> Any:
        """Turn a partition of a Dask DataFrame into the data that `on` takes."""
        return frame

    def on_partition(self, frame: pd.DataFrame, **inputs: Any) -> Self:
        """`on`, for a partition of the training data."""
        return self.on(frame)

    def without_data(self) -> Self:
        return replace(self, source=None)  # type: ignore[type-var]

    def log_likelihoods(self, draws: Values) -> np.ndarray:
        return densities.log_likelihoods(self.program, self.prepared, draws)

    def log_priors(self, draws: Values) -> Values:
        return densities.log_priors(self.parameters, draws)

    @staticmethod
    def draw_prior(seed: Array, parameters: Mapping[str, Parameter]) -> Values:
        """Draw every parameter from its prior. A family whose priors are dependent overrides it."""
        keys = jax.random.split(random_key(seed), len(parameters))
        key_of = dict(zip(parameters, keys, strict=True))
        return drawn_in_turn(
            parameters, lambda name, p: p.sample(key_of[name]) if p.size else p.fixed
        )

    def complete_known(self, given: Mapping[str, Any]) -> Values:
        """Turn the arguments of ``with_params`` into a value for every parameter."""
        return known.complete_known(self, given, self.model.fixed)

    def read_values(self, given: object, rng: np.random.Generator) -> Values:
        values = known.read_start(self, given)
        if len(values) < len(self.parameters):
            values = next(iter(self.starts(rng, 1))) | values
        return nearest(self.parameters, values)

    def reseeded(self, values: Values, rng: np.random.Generator) -> Reseeded:
        """Return starts that give a label to the worst-fitted rows. By default there are none."""
        return Reseeded(0.0, [])

    def __getstate__(self) -> dict[str, Any]:
        # Cached members hold device arrays and closures, and are rebuilt on demand.
        return arguments(self)
