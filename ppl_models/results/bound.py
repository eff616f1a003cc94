"""A model bound to data: what a `Fit` needs of one, and the part that all families share."""

import hashlib
from abc import ABC
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Protocol, Self

import numpy as np
from jax import Array
from numpyro import handlers

from ppl_models.core.codec import arguments
from ppl_models.core.errors import DataError, listed, require_known
from ppl_models.core.parameters import Layout, Parameter, Values
from ppl_models.execution import stacks
from ppl_models.execution.checkpoints import signature
from ppl_models.execution.mapping import over_draws
from ppl_models.execution.parts import Parts
from ppl_models.execution.runtime import on_device
from ppl_models.inference.alignment import Permutations
from ppl_models.inference.protocol import Problem
from ppl_models.inference.step import Divided
from ppl_models.inference.target import Target, site_log_prob
from ppl_models.results.checks import Checks
from ppl_models.results.findings import Finding
from ppl_models.results.reach import n_unreached
from ppl_models.tables import containers

_MOST_SWAPS = 12


class Subject(Problem, Protocol):
    """A `Problem` that can also be reported on."""

    @property
    def layout(self) -> Layout: ...

    @property
    def title(self) -> str: ...

    @property
    def n_parameters(self) -> int: ...

    @property
    def n_observations(self) -> int: ...

    @property
    def fingerprint(self) -> str:
        """Equal for problems of the same observations, which on Dask are partitioned alike."""

    def log_likelihoods(self, draws: Values) -> np.ndarray: ...

    def log_priors(self, draws: Values) -> Values: ...

    def checks(self, unit: str | None = None) -> Checks: ...


def digest(*parts: Any) -> str:
    """Of some arrays of numbers, in which all NaNs are alike, and so are 0 and -0."""
    total = hashlib.sha256()
    for part in parts:
        numbers = np.add(part, 0.0, dtype=float).ravel()
        numbers[np.isnan(numbers)] = np.inf
        total.update(numbers.data)
    return total.hexdigest()


def _log_likelihood(values: Values, program: Callable[[Any], Any], data: Any) -> Array:
    sites = handlers.trace(handlers.substitute(program, values)).get_trace(data).values()
    return sum(
        site_log_prob(site).sum()
        for site in sites
        if site["type"] == "sample" and site["is_observed"]
    )  # type: ignore[return-value]


def _log_priors(values: Values, parameters: Mapping[str, Parameter]) -> Values:
    return {name: p.log_prior(values[name]) + 0.0 for name, p in parameters.items() if p.size}


class BoundModel(ABC):
    """The base of each family's bound model, a storable dataclass with ``model`` and ``source``.

    ``source`` is the training data, or None for known parameters. A family supplies the members
    that are declared or left unimplemented here, and the rest of `Subject`.
    """

    model: Any
    source: Any
    program: ClassVar[Any]
    label_noun: ClassVar[str]

    @property
    def layout(self) -> Layout:
        raise NotImplementedError

    @property
    def parameters(self) -> Mapping[str, Parameter]:
        raise NotImplementedError

    @property
    def labels(self) -> Any:
        raise NotImplementedError

    @property
    def prepared(self) -> Any:
        """The program's argument."""
        raise NotImplementedError

    def on(self, data: Any) -> Self:
        """The same parameters and encoding, bound to other data."""
        raise NotImplementedError

    def starts(self, rng: np.random.Generator, count: int | None) -> Iterable[Values]:
        raise NotImplementedError

    def occupancy(self, values: Values) -> np.ndarray:
        """The expected number of observations that each label accounts for."""
        raise NotImplementedError

    def entropy(self, values: Values) -> float:
        """Of the discrete variables given the data, for ICL."""
        raise NotImplementedError

    def findings(self) -> list[Finding]:
        """What `Fit.diagnose` should say about the training data itself."""
        return []

    def coverage(self) -> Values:
        """What `reached` needs to know of the rows, in sums that add up over parts of them."""
        return {}

    def reached(self, coverage: Values) -> Values:
        """Masks of the entries that the data bears on, for parameters where that may not be all."""
        return {}

    def engine_data(self) -> Any:
        """`prepared`, or a form of it that is faster for the points that engines visit."""
        return self.prepared

    @property
    def is_large(self) -> bool:
        """Whether one pass over the rows is worth dividing among the cores."""
        return False

    def parts(self) -> list[Any]:
        """`engine_data` in pieces of bounded size, whose statistics add up to the whole's."""
        return [self.engine_data()]

    def worker_parts(self) -> list[Any]:
        """What a Dask worker keeps of the data."""
        return list(stacks.stacked(self.parts()))

    def unplaced_em_data(self) -> Any:
        """`em_data`, with small data left on the host, where it can be stacked with other data."""
        if not self.is_large:
            return self.engine_data()
        parts = self.parts()
        return Divided(parts[0], Parts(on_device(parts)), len(parts))

    @cached_property
    def em_data(self) -> Any:
        return self.unplaced_em_data() if self.is_large else self.target.data

    @property
    def identity(self) -> str:
        return signature(self.title, self.prepared)

    @property
    def has_rows(self) -> bool:
        return self.source is not None

    @property
    def total_weight(self) -> float:
        """How many times the observed rows count, together."""
        raise NotImplementedError

    @staticmethod
    def counted(total_weight: float) -> Any:
        """A `total_weight` as the number of observations."""
        return int(total_weight) if float(total_weight).is_integer() else float(total_weight)

    @cached_property
    def n_observations(self) -> int:
        return self.counted(self.total_weight)

    def from_partition(self, frame: Any) -> Any:
        """A part of a Dask DataFrame, as the data that `on` takes."""
        return frame

    def on_partition(self, frame: Any, **inputs: Any) -> Self:
        """`on`, for a part of the training data."""
        return self.on(frame)

    def without_data(self) -> Self:
        return replace(self, source=None)  # type: ignore[type-var]

    def release(self) -> None:
        """Let go of what only the engine's run needed."""
        vars(self).pop("em_data", None)

    @property
    def training_data(self) -> Any:
        if self.source is None:
            raise DataError(
                "This fit has no training data in memory: its parameters were given, or it was "
                "fitted on Dask. Pass some data."
            )
        return self.source

    @property
    def title(self) -> str:
        return self.model.title

    @cached_property
    def target(self) -> Target:
        return Target.of_parameters(self.program, self.engine_data(), self.parameters)

    @property
    def n_free(self) -> int:
        """The number of coordinates that an engine moves."""
        return sum(p.size for p in self.parameters.values())

    @cached_property
    def n_parameters(self) -> int:
        return self.n_determined(self.coverage() if self.has_rows else None)

    def n_determined(self, coverage: Values | None) -> int:
        """The free parameters, less random effects and those on which the data has no bearing."""
        reached = {} if coverage is None else self.reached(coverage)
        effects = {name: p.size for name, p in self.parameters.items() if name in self.effect_names}
        reached = {name: mask for name, mask in reached.items() if name not in effects}
        return self.n_free - sum(effects.values()) - n_unreached(self.parameters, reached)

    @property
    def effect_names(self) -> list[str]:
        """The parameters that are random effects, and are integrated out of the likelihood."""
        return []

    def log_likelihoods(self, draws: Values) -> np.ndarray:
        return over_draws(_log_likelihood, draws, self.prepared, static=(self.program,))

    def log_priors(self, draws: Values) -> Values:
        return over_draws(_log_priors, draws, dict(self.parameters))

    def nearest(self, values: Values) -> Values:
        return {name: p.nearest(values[name]) for name, p in self.parameters.items()}

    def read_known(self, given: Mapping[str, Any]) -> Values:
        """Users' values for some parameters, checked and in the parameters' own order of labels."""
        values = {}
        for name, value in given.items():
            require_known("parameter", name, self.parameters)
            values[name] = self.layout.array(name, value)
            flaw = (
                self.parameters[name].flaw(values[name])
                if np.isfinite(values[name]).all()
                else "must be finite"
            )
            if flaw:
                raise DataError(f"{name!r} {flaw}.")
        return values

    def complete_known(self, given: Mapping[str, Any]) -> Values:
        """Values for every parameter: given, or wholly fixed by the model."""
        values = self.read_known(given)
        missing = [name for name, p in self.parameters.items() if p.size and name not in values]
        if missing:
            raise DataError(f"with_params also needs {listed(missing)}.")
        for name in values.keys() & self.model.fixed.keys():
            held = self.layout.array(name, self.model.fixed[name])
            differs = np.abs(values[name] - held) > 1e-9 * (1 + np.abs(held))
            if (differs & ~self.parameters[name].same(values[name], held, 1e-9)).any():
                raise DataError(f"{name!r} disagrees with the entries that the model holds fixed.")
        return {name: values.get(name, p.fixed) for name, p in self.parameters.items()}

    def read_values(self, given: Any, rng: np.random.Generator) -> Values:
        given = getattr(given, "params", given)
        if not isinstance(given, Mapping):
            raise DataError("init must be a fit, or map parameter names to starting values.")
        values = self.read_known(containers.each_to_pandas(given))
        return self.nearest(
            values
            if len(values) == len(self.parameters)
            else next(iter(self.starts(rng, 1))) | values
        )

    def __getstate__(self) -> dict[str, Any]:
        # Cached members hold device arrays and closures, and are rebuilt on demand.
        return arguments(self)

    def knowing(self: Any, **members: Any) -> Any:
        """Take these cached members as already computed."""
        vars(self).update(members)
        return self

    def _sharing_parameters(self, other: Self) -> Self:
        return other.knowing(layout=self.layout, parameters=self.parameters)

    def _swapped(self, values: Values, rng: np.random.Generator) -> list[Values]:
        """Starts in which two labels that the priors tell apart have changed places."""
        labels = self.labels
        if labels.n_labels > _MOST_SWAPS or labels.pinned:
            return []
        swaps = [s for s in labels.swaps()[1:] if (labels.classes[s] != labels.classes).any()]
        chosen = rng.permutation(len(swaps))[:_MOST_SWAPS]
        return [self.nearest(labels.reorder(values, swaps[i])) for i in chosen]

    def _permutations(
        self, dims: Sequence[str], sort_keys: Callable[[Values], np.ndarray]
    ) -> Permutations:
        """The symmetry that permutes one set of labels, which runs along all of ``dims``."""
        axes = {
            name: tuple(i for i, dim in enumerate(own) if dim in dims)
            for name, own in self.layout.dims.items()
        }
        priors = self.model.priors
        custom = (
            ()
            if isinstance(priors, str)
            else tuple(name for name, prior in priors.items() if not isinstance(prior, str))
        )
        return Permutations(
            self.parameters,
            {name: own for name, own in axes.items() if own},
            len(self.layout.coords[dims[0]]),
            sort_keys,
            custom,
            tuple(self.layout.coords[dims[0]]),
        )

    def _choose_unit[Chosen](
        self, unit: str, kinds: Mapping[str, Callable[[Any], Chosen]]
    ) -> Chosen:
        require_known("unit", unit, kinds)
        return kinds[unit](self)
