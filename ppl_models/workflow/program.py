"""A user's own NumPyro program, as a problem that the engines and `Fit` can take."""

import functools
import inspect
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, cast

import jax.numpy as jnp
import numpy as np
from numpyro import handlers
from numpyro.distributions.transforms import biject_to
from numpyro.infer import init_to_feasible

from ppl_models.core.errors import DataError, require_known
from ppl_models.core.parameters import Layout, Values
from ppl_models.execution.checkpoints import signature
from ppl_models.execution.constants import own_constants
from ppl_models.execution.mapping import one_draw, over_draws
from ppl_models.execution.runtime import TRACING, release, scope
from ppl_models.inference import engines, turns
from ppl_models.inference.target import Density, Target
from ppl_models.results.bound import digest
from ppl_models.results.fit import Fit
from ppl_models.results.known import starting_values
from ppl_models.results.protocol import Reportable
from ppl_models.workflow import sites
from ppl_models.workflow.observations import ProgramChecks, numbered


class _WeakProgram:
    """Runs a program without keeping it alive, because compiled code is cached under this key.

    That code holds the program's data, so it is released when the program is.
    """

    def __init__(self, program: Callable[[], object]) -> None:
        self._reference = weakref.ref(program)
        weakref.finalize(program, release, self).atexit = False

    def __call__(self, data: None) -> object:
        program = self._reference()
        assert program is not None, "A ProgramProblem or its checks hold the program."
        return program()


def _require_continuous(trace: sites.Sites) -> None:
    """Refuse a program that is not a density over continuous latent sites."""
    latent = sites.latent(trace)
    for name, site in trace.items():
        if site["type"] in ("param", "mutable") or (
            name in latent and site["fn"].support.is_discrete
        ):
            raise DataError(
                f"Site {name!r} is not a continuous random variable. Give it a prior, or sum "
                "it out with ppl_models.distributions."
            )
        if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
            raise DataError(
                f"Plate {name!r} subsamples, which ppl.infer does not. Remove subsample_size."
            )


def _layout(trace: sites.Sites) -> Layout:
    axes = {
        name: numbered(name, np.asarray(site["value"])).coords
        for name, site in sites.reported(trace).items()
    }
    return Layout(
        {name: tuple(coords) for name, coords in axes.items()},
        {dim: tuple(labels.tolist()) for coords in axes.values() for dim, labels in coords.items()},
    )


def _constrain(density: Density, z: np.ndarray) -> Values:
    values = over_draws(sites.constrain, z.reshape(-1, z.shape[-1]), static=(density,))
    return {name: value.reshape(z.shape[:-1] + value.shape[1:]) for name, value in values.items()}


def _unconstrain(density: Density, values: Values) -> np.ndarray:
    return over_draws(sites.unconstrain, one_draw(values), static=(density,))[0]


class _Unlabelled:
    """Nothing is known of a program's symmetries, so draws stay as they are.

    Two modes whose sites hold the same numbers in another order are taken for relabellings.
    """

    def canonical(self, values: Values) -> Values:
        return values

    def align(self, draws: Values, pivot: Values) -> tuple[Values, np.ndarray]:
        return draws, np.zeros((len(next(iter(draws.values()))), 0), int)

    def distances(self, points: Sequence[Values], pivot: Values) -> np.ndarray:
        return np.array([self._distance(point, pivot) for point in points])

    def _distance(self, a: Values, b: Values) -> float:
        pairs = (
            (np.sort(a[name], None).astype(float), np.sort(b[name], None).astype(float))
            for name in a
        )
        return max(
            float(np.abs(x - y).max(initial=0) / (np.ptp(y) or np.abs(y).max() or 1))
            for x, y in pairs
            if y.size
        )


class ProgramProblem(Reportable):
    """A program with its arguments. It is run once here, to learn its sites and their shapes."""

    def __init__(
        self, program: Callable[..., object], args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> None:
        self._title = f"{getattr(program, '__name__', 'program')}()"
        self._program = functools.partial(
            cast(Callable[..., Any], turns.Unrolled(program)), *args, **kwargs
        )
        weak = _WeakProgram(self._program)
        with scope(), TRACING, own_constants():
            feasible = handlers.substitute(handlers.seed(weak, 0), substitute_fn=init_to_feasible)
            trace = handlers.trace(feasible).get_trace(None)
            _require_continuous(trace)
            shapes = (
                (name, tuple(biject_to(site["fn"].support).inverse_shape(jnp.shape(site["value"]))))
                for name, site in sites.latent(trace).items()
            )
            self._density = density = Density(weak, tuple(shapes))
            self.labels = turns.CircularSites.of(_Unlabelled(), sites.latent(trace))
            self._checks = ProgramChecks(self._program, density, trace)
        self._data = {name: variable.values for name, variable in self._checks.rows.items()}
        self.layout = _layout(trace)
        self.target = Target(
            density,
            None,
            functools.partial(_constrain, density),
            functools.partial(_unconstrain, density),
            math.inf,
        )
        self.n_observations = max(1, self._checks.n_observations)
        self.n_parameters = self.target.size

    @property
    def title(self) -> str:
        return self._title

    def starts(self, rng: np.random.Generator, count: int | None) -> list[Values]:
        seeds = rng.integers(2**31, size=count or 12)
        z = over_draws(sites.typical, seeds, static=(self._density,)).copy()
        # A vague prior's draws are far from any data, so every other start is near zero instead.
        z[1::2] = rng.uniform(-2, 2, z[1::2].shape)
        values = self.target.constrain(z)
        return [{name: value[i] for name, value in values.items()} for i in range(len(z))]

    def read_values(self, given: object, rng: np.random.Generator) -> Values:
        given = starting_values(given)
        for name in given:
            require_known("site", name, self.layout.dims)
        return self.starts(rng, 1)[0] | {
            name: self.layout.array(name, given[name]) for name in given
        }

    @cached_property
    def fingerprint(self) -> str:
        return digest(*self._data.values())

    @property
    def identity(self) -> str:
        """What the program computes can only be seen from its value somewhere."""
        probe = np.random.default_rng(0).uniform(-1, 1, self.target.size)
        return signature(self._data, self.target.evaluate(probe, jacobian=True))

    def log_likelihoods(self, draws: Values) -> np.ndarray:
        zeros = np.zeros(len(next(iter(draws.values()))))
        return sum(
            (
                part.reshape(len(zeros), -1).sum(1)
                for part in over_draws(sites.pointwise, draws, static=(self._density,)).values()
            ),
            zeros,
        )

    def log_priors(self, draws: Values) -> Values:
        return over_draws(sites.log_priors, draws, static=(self._density,))

    def checks(self, unit: str | None = None) -> ProgramChecks:
        require_known("unit", unit or self._checks.unit, [self._checks.unit])
        return self._checks


def infer(
    program: Callable[..., Any],
    *args: Any,
    method: str = "nuts",
    seed: int | None = 0,
    progress: bool | None = None,
    **kwargs: Any,
) -> Fit[Any]:
    """Fit your own NumPyro program by ``"map"``, ``"svi"`` or ``"nuts"``, in float64.

    Keywords that name an option of the engine go to it, and the others go with ``args`` to the
    program. The search for modes, the metric and the result are those of ``model.fit``. Labels are
    not aligned, since only you know the program's symmetries; all chains start in one arrangement.

    Examples
    --------
    >>> import numpy as np, numpyro, numpyro.distributions as dist, ppl_models as ppl
    >>> def program(y):
    ...     loc = numpyro.sample("loc", dist.Normal(0, 10))
    ...     numpyro.sample("y", dist.Normal(loc, 1), obs=y)
    >>> fit = ppl.infer(program, np.array([1.0, 2.0, 3.0]), method="map")
    >>> round(float(fit.params["loc"]), 2)
    1.99
    """
    options = {name: kwargs.pop(name) for name in engines.options_of(method) if name in kwargs}
    if "device" in options and "device" in inspect.signature(program).parameters:
        kwargs["device"] = options.pop("device")
    problem = ProgramProblem(program, args, kwargs)
    fit = Fit(problem, *engines.run(problem, method, seed, progress, **options))
    fit.announce()
    return fit
