"""Simulation-based calibration: is the truth uniformly placed among an engine's draws?"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from ppl_models.core.parameters import Layout, Values
from ppl_models.core.parameters.base import SharedEntries
from ppl_models.execution.mapping import count_draws, one_draw, pooled, take_draws
from ppl_models.execution.progress import progress_bar
from ppl_models.execution.workers import in_parallel
from ppl_models.inference import engines, turns
from ppl_models.inference.laplace import mean_of
from ppl_models.results import canvas
from ppl_models.results.display import table_html
from ppl_models.results.findings import as_html
from ppl_models.results.fit import Fit
from ppl_models.results.protocol import Reportable
from ppl_models.workflow.model import Model, prior_draws

if TYPE_CHECKING:
    import xarray as xr

LEVEL = 0.01
_KEPT_DRAWS = 199


@dataclass(frozen=True, repr=False)
class Calibration:
    """The result of `ppl.calibrate`.

    Attributes
    ----------
    pit : DataFrame
        The rank of the truth among the draws, from 0 to 1, with a row for each replicate and a
        column for each quantity. Every column is uniform if the engine is right.
    converged : array
        For each replicate, whether the engine claimed convergence.
    """

    pit: pd.DataFrame
    converged: np.ndarray

    def summary(self) -> pd.DataFrame:
        """Per quantity, the coverage of central 50% and 90% intervals, and a test of uniformity.

        The test is Kolmogorov-Smirnov's on the values, which sees bias, and on their distance from
        a half, which sees intervals of the wrong width. ``p_value`` is twice the smaller p.
        """
        from scipy.stats import kstest

        folded = 2 * (self.pit - 0.5).abs()
        p_values = np.minimum(
            *(kstest(values.to_numpy(), "uniform").pvalue for values in (self.pit, folded))
        )
        return pd.DataFrame(
            {
                "coverage_50": (folded < 0.5).mean(),
                "coverage_90": (folded < 0.9).mean(),
                "p_value": np.minimum(2 * p_values, 1),
            }
        )

    @property
    def failures(self) -> list[str]:
        """The quantities that are not uniform, at a 1% level over all of them together."""
        p_values = self.summary()["p_value"]
        return p_values.index[p_values < LEVEL / len(p_values)].tolist()

    @property
    def passed(self) -> bool:
        """Whether every quantity is consistent with a uniform distribution."""
        return not self.failures

    @property
    def idata(self) -> "xr.DataTree":
        """The values of ``pit`` as the group ``prior_sbc`` of a DataTree, for ArviZ."""
        import xarray as xr

        values = xr.DataArray(
            self.pit.to_numpy()[None],
            {
                "chain": [0],
                "draw": self.pit.index.to_numpy(),
                "quantity": self.pit.columns.to_numpy(str),
            },
        )
        return xr.DataTree.from_dict({"prior_sbc": values.to_dataset(name="pit")})

    def plot(self, **options: Any) -> Any:
        """ArviZ's ECDF plot, one panel per quantity; ``options`` go to ``az.plot_ecdf_pit``."""
        import arviz as az

        class AsTyped(az.labels.NoVarLabeller):
            def dim_coord_to_str(self, dim: Any, coord_val: Any, coord_idx: Any) -> str:
                return canvas.text(coord_val)

        return az.plot_ecdf_pit(self.idata, **({"labeller": AsTyped()} | options))

    def _verdict(self) -> str:
        failures = self.failures
        verdict = f"failed for {', '.join(failures)}" if failures else "passed"
        return (
            f"Calibration {verdict} ({len(self.pit)} replicates, {self.converged.sum()} converged)."
        )

    def __repr__(self) -> str:
        return f"{self._verdict()}\n{self.summary().round(3)}"

    def _repr_html_(self) -> str:
        return f"<p>{as_html(self._verdict())}</p>{table_html(self.summary().round(3))}"


class Study(NamedTuple):
    """Draws from a prior, the entries of them to rank, and ``replicate(truth, seed)``."""

    truths: Values
    varies: Mapping[str, np.ndarray]
    layout: Layout
    replicate: Callable[[Values, int], Reportable]
    fit_class: type[Fit[Any]]
    shared: Mapping[str, SharedEntries | None] = MappingProxyType({})


def study_of(
    model: Model[Any],
    data: Any,
    replicates: int,
    simulate: Callable[[Any, int], Any] | None,
    rng: np.random.Generator,
) -> Study:
    """The study of one of the library's models, with the arguments of `ppl.calibrate`."""
    bound = model.bind(data)
    truths = prior_draws(bound, replicates, rng, "Calibration")
    varies = {name: p.without_copies(p.varies) for name, p in bound.parameters.items()}
    shared = {name: p.shared_entries for name, p in bound.parameters.items()}

    def replicate(truth: Values, seed: int) -> Reportable:
        known = model.fit_class(bound, truth)
        return bound.on(simulate(known, seed) if simulate else known.simulate(seed=seed))

    return Study(truths, varies, bound.layout, replicate, model.fit_class, shared)


def rank_truths(
    study: Study,
    method: str,
    rng: np.random.Generator,
    progress: bool | None,
    options: Mapping[str, Any],
) -> Calibration:
    """Fit a replicate of the data for each truth, and rank the truth among the draws."""
    truths, varies = study.truths, study.varies
    replicates = count_draws(truths)
    seeds = rng.integers(2**31, size=(replicates, 3)).tolist()

    def replicate(i: int) -> tuple[np.ndarray, bool]:
        truth = take_draws(truths, i)
        problem = study.replicate(truth, seeds[i][0])
        fit = study.fit_class(problem, *engines.run(problem, method, seeds[i][1], False, **options))
        draws = fit.sampled
        # The truth is aligned as one more draw, so that alignment itself is under test.
        together = {
            name: np.concatenate([one_draw(truth[name]), value])
            for name, value in pooled(draws, _KEPT_DRAWS).items()
        }
        together, _ = problem.labels.align(together, mean_of(problem, draws))
        together = turns.centred(problem, together)
        quantities = np.column_stack(
            [
                *(together[name][:, mask] for name, mask in varies.items()),
                problem.log_likelihoods(together),
            ]
        )
        below, equal = (quantities[1:] < quantities[0]).sum(0), (quantities == quantities[0]).sum(0)
        bar.update()
        # Ties, the truth's with itself among them, are broken at random.
        ranks = below + equal * np.random.default_rng(seeds[i][2]).random(len(below))
        return ranks / len(quantities), fit.converged

    with progress_bar(progress, "Calibrating", replicates) as bar:
        pit, converged = zip(*in_parallel(replicate, range(replicates)), strict=True)
    names = [
        entry
        for name, mask in varies.items()
        for entry in study.layout.entries(name, mask, study.shared.get(name))
    ]
    return Calibration(pd.DataFrame(pit, columns=[*names, "log_likelihood"]), np.array(converged))
