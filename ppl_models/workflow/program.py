"""A user's own NumPyro program, as a problem that the engines and `Fit` can take."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from types import CellType, FunctionType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import handlers
from numpyro.distributions.distribution import Unit
from numpyro.distributions.transforms import biject_to
from numpyro.infer import init_to_feasible, init_to_median

from ppl_models.core.arrays import random_key
from ppl_models.core.errors import DataError, require_known
from ppl_models.core.parameters import Layout, Parameter, Values
from ppl_models.execution.checkpoints import signature
from ppl_models.execution.mapping import chunks_over_draws, one_draw, over_draws
from ppl_models.execution.runtime import TRACING, scope
from ppl_models.inference import engines
from ppl_models.inference.target import Density, Target, site_log_prob
from ppl_models.results.bound import digest
from ppl_models.results.checks import Variable
from ppl_models.results.fit import Fit

type Sites = dict[str, dict[str, Any]]


def _own(value: Any) -> Any:
    return value.view() if isinstance(value, np.ndarray) else value


def _with_own_arrays(program: Callable[..., Any]) -> Callable[..., Any]:
    """``program``, reading its global and enclosed NumPy arrays through views.

    JAX remembers the precision in which it first met an array object. The caller's float32 work and
    the library's float64 would otherwise break each other, whichever came second.
    """
    if not isinstance(program, FunctionType):
        return program
    names = {name: _own(value) for name, value in program.__globals__.items()}
    cells = tuple(CellType(_own(cell.cell_contents)) for cell in program.__closure__ or ())
    copy = FunctionType(program.__code__, names, program.__name__, program.__defaults__, cells)
    copy.__kwdefaults__ = program.__kwdefaults__
    return copy


def _latent(sites: Sites) -> Sites:
    return {
        name: site
        for name, site in sites.items()
        if site["type"] == "sample" and not site["is_observed"]
    }


def _observed(sites: Sites) -> Sites:
    return {
        name: site
        for name, site in sites.items()
        if site["type"] == "sample" and site["is_observed"]
    }


def _trace(values: Values, density: Density) -> Sites:
    return handlers.trace(
        handlers.substitute(density.program, {name: values[name] for name, _ in density.sites})
    ).get_trace(None)


def _constrain(z: Array, density: Density) -> Values:
    sites = density.trace(z, None)[0]
    return {
        name: site["value"]
        for name, site in sites.items()
        if site["type"] == "deterministic" or name in _latent(sites)
    }


def _vector(sites: Sites) -> Array:
    return jnp.concatenate(
        [
            jnp.ravel(biject_to(site["fn"].support).inv(site["value"]))
            for site in _latent(sites).values()
        ]
    )


def _unconstrain(values: Values, density: Density) -> Array:
    return _vector(_trace(values, density))


def _typical(seed: Array, density: Density) -> Array:
    """The median of three prior draws: varied, yet rarely from a heavy tail."""
    seeded = handlers.seed(density.program, random_key(seed))
    return _vector(
        handlers.trace(
            handlers.substitute(seeded, substitute_fn=init_to_median(num_samples=3))
        ).get_trace(None)
    )


def _log_priors(values: Values, density: Density) -> Values:
    return {
        name: site_log_prob(site).sum() for name, site in _latent(_trace(values, density)).items()
    }


def _pointwise(values: Values, density: Density) -> Values:
    return {name: site_log_prob(site) for name, site in _observed(_trace(values, density)).items()}


def _replicate(draw: tuple[Values, Array], density: Density) -> Values:
    sites = {
        name: site
        for name, site in _observed(_trace(draw[0], density)).items()
        if not isinstance(site["fn"], Unit)
    }
    replicates = {}
    for (name, site), key in zip(
        sites.items(), jax.random.split(random_key(draw[1]), len(sites)), strict=True
    ):
        family, shape = site["fn"], jnp.shape(site["value"])
        family = family.like(site["value"]) if hasattr(family, "like") else family
        replicates[name] = family.expand(
            jnp.broadcast_shapes(family.batch_shape, shape[: len(shape) - family.event_dim])
        ).sample(key)
    return replicates


def _variable(name: str, values: np.ndarray) -> Variable:
    return Variable(
        {f"{name}_dim_{axis}": np.arange(size) for axis, size in enumerate(values.shape)}, values
    )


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


class ProgramProblem:
    """It is its own `Checks`, with each batch element of an observed site as a unit."""

    em_step = em_data = None
    parameters: Mapping[str, Parameter] = {}
    labels = _Unlabelled()
    unit = "observation"

    def __init__(
        self, program: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> None:
        self.title = f"{getattr(program, '__name__', 'program')}()"

        program, (args, kwargs) = (
            _with_own_arrays(program),
            jax.tree.map(_own, (args, dict(kwargs))),
        )

        def closed(_: None) -> Any:
            return program(*args, **kwargs)

        sites = handlers.trace(
            handlers.substitute(handlers.seed(closed, 0), substitute_fn=init_to_feasible)
        ).get_trace(None)
        for name, site in sites.items():
            if site["type"] in ("param", "mutable") or (
                name in _latent(sites) and site["fn"].support.is_discrete
            ):
                raise DataError(
                    f"Site {name!r} is not a continuous random variable. Give it a prior, or sum "
                    "it out with ppl_models.distributions."
                )
            if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
                raise DataError(
                    f"Plate {name!r} subsamples, which ppl.infer does not. Remove subsample_size."
                )
        shapes = (
            (name, tuple(biject_to(site["fn"].support).inverse_shape(jnp.shape(site["value"]))))
            for name, site in _latent(sites).items()
        )
        self._density = density = Density(closed, tuple(shapes))
        self._data = {
            name: np.asarray(site["value"])
            for name, site in _observed(sites).items()
            if not isinstance(site["fn"], Unit)
        }
        reported = {
            name: _variable(name, np.asarray(site["value"]))
            for name, site in sites.items()
            if site["type"] == "deterministic" or name in _latent(sites)
        }
        self.layout = Layout(
            {name: tuple(v.coords) for name, v in reported.items()},
            {
                dim: tuple(labels.tolist())
                for v in reported.values()
                for dim, labels in v.coords.items()
            },
        )
        self.scored = {
            name: _variable(name, np.zeros(jax.eval_shape(lambda: site_log_prob(site)).shape))
            for name, site in _observed(sites).items()
        }
        self.rows = self.units = {
            name: _variable(name, values) for name, values in self._data.items()
        }

        def constrain(z: np.ndarray) -> Values:
            values = over_draws(_constrain, z.reshape(-1, z.shape[-1]), static=(density,))
            return {
                name: value.reshape(z.shape[:-1] + value.shape[1:])
                for name, value in values.items()
            }

        self.target = Target(
            density,
            None,
            constrain,
            lambda values: over_draws(_unconstrain, one_draw(values), static=(density,))[0],
            math.inf,
        )
        self.n_parameters = self.target.size

    def starts(self, rng: np.random.Generator, count: int | None) -> list[Values]:
        z = over_draws(_typical, rng.integers(2**31, size=count or 12), static=(self._density,))
        z = z.copy()
        # A vague prior's draws are far from any data, so every other start is near zero instead.
        z[1::2] = rng.uniform(-2, 2, z[1::2].shape)
        values = self.target.constrain(z)
        return [{name: value[i] for name, value in values.items()} for i in range(len(z))]

    def neighbours(self, values: Values, rng: np.random.Generator) -> list[Values]:
        return []

    def read_values(self, given: Any, rng: np.random.Generator) -> Values:
        given = getattr(given, "params", given)
        for name in given:
            require_known("site", name, self.layout.dims)
        return self.starts(rng, 1)[0] | {
            name: self.layout.array(name, given[name]) for name in given
        }

    def batches(self, size: int, rng: np.random.Generator) -> list[Any]:
        raise DataError("batch_size needs one of the library's models, whose data can be divided.")

    @cached_property
    def n_observations(self) -> int:
        return max(1, sum(int((~np.isnan(values)).sum()) for values in self._data.values()))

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
                for part in over_draws(_pointwise, draws, static=(self._density,)).values()
            ),
            zeros,
        )

    def log_priors(self, draws: Values) -> Values:
        return over_draws(_log_priors, draws, static=(self._density,))

    def checks(self, unit: str | None = None) -> "ProgramProblem":
        require_known("unit", unit or self.unit, [self.unit])
        return self

    def pointwise(self, draws: Values) -> Iterator[Values]:
        return chunks_over_draws(_pointwise, draws, static=(self._density,))

    def replicate_rows(self, draws: Values, seeds: np.ndarray) -> Values:
        return over_draws(_replicate, (draws, seeds), static=(self._density,))

    replicate_units = replicate_rows

    def without(self, units: np.ndarray) -> None:
        return None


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
    with scope(), TRACING:
        problem = ProgramProblem(program, args, kwargs)
    fit = Fit(problem, *engines.run(problem, method, seed, progress, **options))
    fit.announce()
    return fit
