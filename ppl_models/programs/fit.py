"""The fit of a user's own program, with what the data says about its hidden sites."""

import os
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from ppl_models.core.codec import storable
from ppl_models.core.errors import DataError, listed, require_count, require_known, require_room
from ppl_models.core.limits import MAX_SIMULATED
from ppl_models.inference.engines import random_state
from ppl_models.programs import states
from ppl_models.programs.bound import BoundProgram
from ppl_models.programs.problem import ProgramProblem
from ppl_models.programs.saved import SavedProgram, needs_program
from ppl_models.programs.sites import UNOBSERVED
from ppl_models.results import storage
from ppl_models.results.fit import Fit

if TYPE_CHECKING:
    import xarray as xr


@storable("program_fit")
class ProgramFit(Fit[ProgramProblem | SavedProgram]):
    """What `ppl.infer` returns.

    A hidden site is a discrete site that was summed out, or an observed site whose distribution
    has states inside it: `HiddenMarkov`, `DeepMixture`, or one of NumPyro's mixtures. ``site`` may
    be left out if there is only one. Arrays are shaped as the site is, with time first under
    ``scan``, and for `HiddenMarkov` as its batch and then its steps.
    """

    @property
    def _program(self) -> ProgramProblem:
        if not isinstance(self.problem, ProgramProblem):
            needs_program()
        return self.problem

    @property
    def label_axes(self) -> list[dict[str, tuple[int, ...]]]:
        """For each set of labels that was aligned, the axes of each site that carry it."""
        return [
            {name: move.axes for name, move in symmetry.moves.items()}
            for symmetry in self._program.labels.symmetries
            if symmetry.permutes
        ]

    def _hidden(self, site: str | None) -> tuple[BoundProgram, str]:
        """The bound program, and its own name for the hidden site that a user asks for."""
        bound = self._program.bound
        bound.require_tractable()
        names = {name.removesuffix(UNOBSERVED): name for name in bound.structure.hidden}
        if not names:
            raise DataError("This program has no discrete site, and no distribution with states.")
        if site is None and len(names) > 1:
            raise DataError(f"This program has several hidden sites. Name one of {listed(names)}.")
        if site is not None and site in bound.structure.hidden:
            return bound, site
        require_known("hidden site", site or next(iter(names)), names)
        return bound, names[site or next(iter(names))]

    def decode(
        self, site: str | None = None, method: str | None = None, *, draws: int | None = None
    ) -> np.ndarray:
        """The likeliest values of a hidden site.

        ``"viterbi"`` gives its part of the likeliest values of all hidden sites together; on a
        posterior, those whose log-probability is highest on average. ``"posterior"`` gives each
        cell's likeliest value. That is the default where cells are independent, as in a mixture.

        Examples
        --------
        >>> import numpy as np, numpyro, numpyro.distributions as dist, ppl_models as ppl
        >>> def program(y):
        ...     loc = numpyro.sample("loc", dist.Normal(0, 10).expand([2]).to_event(1))
        ...     with numpyro.plate("row", len(y)):
        ...         z = numpyro.sample("z", dist.Bernoulli(0.5), infer={"enumerate": "parallel"})
        ...         numpyro.sample("y", dist.Normal(loc[z], 1), obs=y)
        >>> ppl.infer(program, np.array([5.2, 0.1, -0.3, 4.9]), method="map").decode("z").tolist()
        [1, 0, 0, 1]
        """
        bound, name = self._hidden(site)
        method = method or ("posterior" if bound.structure.hidden[name].is_alone else "viterbi")
        require_known("decoding method", method, ("viterbi", "posterior"))
        if method == "posterior":
            return bound.of_data(states.support, name)[
                self.probabilities(site, draws=draws).argmax(-1)
            ]
        tables = bound.mean(states.tables, bound.latent(self._sample(draws)))
        return np.array(bound.at(states.likeliest, tables, name))

    def probabilities(self, site: str | None = None, *, draws: int | None = None) -> np.ndarray:
        """The probability of each value of a hidden site, along a last axis, given all the data.

        On a posterior it is the mean over the draws, or over ``draws`` evenly spaced ones.
        """
        bound, name = self._hidden(site)
        return np.array(bound.mean(states.probabilities, bound.latent(self._sample(draws)), name))

    def sample_paths(
        self, site: str | None = None, n: int = 100, *, seed: int | None = 0
    ) -> np.ndarray:
        """``n`` draws of a hidden site, along a first axis, each under one parameter draw.

        With the same ``n`` and ``seed``, the draws of different sites belong together.
        """
        bound, name = self._hidden(site)
        require_count("n", n)
        size = int(n) * np.prod(bound.structure.hidden[name].cells, dtype=float)
        require_room("Paths x steps", size, MAX_SIMULATED, "Draw fewer paths at a time.")
        sample = bound.latent(self._sample(n))
        repeated = {key: value[np.arange(n) % len(value)] for key, value in sample.items()}
        seeds = random_state(seed).integers(2**31, size=n)
        return np.array(bound.over(states.drawn, (repeated, seeds), name))

    def plot_alignment(self, var_name: str | None = None, *, ax: Any = None) -> np.ndarray:
        """One site's trace for each label of the first set, as sampled and after alignment."""
        if not self.label_axes or not self._program.labels.axes:
            raise DataError("No site of this program has an axis of labels that was aligned.")
        return super().plot_alignment(var_name, ax=ax)

    @cached_property
    def log_likelihood(self) -> float:
        """The log-likelihood of the training data at `params`, discrete sites summed out."""
        if isinstance(self.problem, SavedProgram):
            return self.problem.log_density[0]
        return super().log_likelihood

    @cached_property
    def idata(self) -> "xr.DataTree":
        """The fit as an ArviZ DataTree. Without its program, it has only the draws."""
        import xarray as xr

        from ppl_models.results import groups

        if isinstance(self.problem, ProgramProblem) and self.problem.bound.structure.tractable:
            return super().idata
        stored = groups.stored_groups(self.problem, self.sampled, self._run.sample_stats)
        return xr.DataTree.from_dict(stored)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the draws, the diagnostics and the program's arguments to one file, without code.

        ``ppl.load(path, program=...)`` restores the rest.
        """
        problem: Any = self.problem
        if isinstance(problem, ProgramProblem):
            problem = SavedProgram.of(problem, self.values)
        storage.save(replace(self, problem=problem), path)
