"""The observed sites of a user's program, as the units of cross-validation and replication."""

from collections.abc import Iterator

import jax
import numpy as np
import numpyro.distributions as dist
from jaxtyping import Bool
from numpyro.distributions import Distribution, constraints

from ppl_models.core.numpyro_internals import mask_of
from ppl_models.core.parameters import Values
from ppl_models.execution.mapping import chunks_over_draws, over_draws
from ppl_models.inference.protocol import Problem
from ppl_models.inference.target import Density, Site, site_log_prob
from ppl_models.results.checks import Checks, Variable
from ppl_models.workflow import sites


def numbered(name: str, values: np.ndarray) -> Variable:
    """An array whose axes are named after its site, and labelled by position."""
    coords = {f"{name}_dim_{axis}": np.arange(size) for axis, size in enumerate(values.shape)}
    return Variable(coords, values)


def _unmasked(family: Distribution) -> Bool[np.ndarray, "..."]:
    """Which cells of a value no mask removes, in a shape that broadcasts against the value."""
    match family:
        case dist.MaskedDistribution():
            mask = np.asarray(mask_of(family))
            return mask.reshape(mask.shape + (1,) * family.event_dim) & _unmasked(family.base_dist)
        case dist.ExpandedDistribution() | dist.Independent():
            return _unmasked(family.base_dist)
    return np.ones((), bool)


def _data(site: Site) -> np.ndarray:
    """A site's value, in the shape and the type of number that its replicates need."""
    family, value = site["fn"], np.asarray(site["value"])
    shape = np.broadcast_shapes(value.shape, family.batch_shape + (1,) * family.event_dim)
    support = family.support
    is_discrete = support and not constraints.is_dependent(support) and support.is_discrete
    is_whole = is_discrete and value.dtype.kind in "biu"
    return np.broadcast_to(value, shape).astype(np.int64 if is_whole else np.float64)


class ProgramChecks(Checks[Problem]):
    """Each batch element of an observed site or a factor is a unit.

    One that is masked, or holds nothing but NaN, keeps its place in the arrays and is no unit.
    ``program`` is held because the density refers to it weakly, and an ArviZ tree that computes
    its draws on demand may outlive its fit.
    """

    unit = "observation"

    def __init__(self, program: object, density: Density, trace: sites.Sites) -> None:
        self._program, self._density = program, density
        self._rows = {
            name: numbered(name, _data(site)) for name, site in sites.observed(trace).items()
        }
        self._scored: dict[str, Variable] = {}
        self.n_observations = 0
        for name, site in sites.scored(trace).items():
            counts = _unmasked(site["fn"])
            if name in self._rows:
                counts = counts & ~np.isnan(self._rows[name].values)
                self.n_observations += int(counts.sum())
            event_axes = tuple(range(-min(site["fn"].event_dim, counts.ndim), 0))
            shape = jax.eval_shape(lambda: site_log_prob(site)).shape
            self._scored[name] = numbered(name, np.broadcast_to(counts.any(event_axes), shape))

    @property
    def rows(self) -> dict[str, Variable]:
        return self._rows

    @property
    def units(self) -> dict[str, Variable]:
        return self._rows

    @property
    def scored(self) -> dict[str, Variable]:
        return self._scored

    @property
    def counted(self) -> Bool[np.ndarray, " unit"]:
        return np.concatenate([variable.values.ravel() for variable in self._scored.values()])

    def pointwise(self, draws: Values) -> Iterator[Values]:
        return chunks_over_draws(sites.pointwise, draws, static=(self._density,))

    def replicate_rows(self, draws: Values, seeds: np.ndarray) -> Values:
        return over_draws(sites.replicates, (draws, seeds), static=(self._density,))

    def replicate_units(self, draws: Values, seeds: np.ndarray) -> Values:
        return self.replicate_rows(draws, seeds)

    def without(self, units: np.ndarray) -> None:
        return None
