"""Simulation-based calibration: is the truth uniformly placed among an engine's draws?"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ppl_models.core.errors import require_count
from ppl_models.execution.mapping import one_draw, pooled, take_draws
from ppl_models.execution.progress import progress_bar
from ppl_models.execution.workers import in_parallel
from ppl_models.inference import engines, turns
from ppl_models.inference.laplace import mean_of
from ppl_models.results import canvas
from ppl_models.results.display import table_html
from ppl_models.results.findings import as_html
from ppl_models.workflow.model import Model, prior_draws

if TYPE_CHECKING:
    import xarray as xr

LEVEL = 0.01
_KEPT_DRAWS = 199


@dataclass(frozen=True, repr=False)
class Calibration:
    """``pit`` has a row per replicate and a column per quantity, uniform if all is well.

    ``converged`` says, per replicate, whether the engine claimed convergence.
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
        return not self.failures

    @property
    def idata(self) -> "xr.DataTree":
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


def calibrate(
    model: Model[Any],
    data: Any,
    method: str = "nuts",
    *,
    replicates: int = 200,
    simulate: Callable[[Any, int], Any] | None = None,
    seed: int | None = 0,
    progress: bool | None = None,
    **options: Any,
) -> Calibration:
    """Draw parameters from the prior, simulate data, fit it, and rank the truth among the draws.

    Parameters
    ----------
    model, data
        ``data`` gives the shape and covariates of every replicate, and scales the weak priors once
        for all of them. The replicates therefore share one compilation.
    method, options
        As for ``model.fit``. Point engines are judged by their Laplace draws.
    simulate : callable, optional
        ``simulate(truth, seed)`` makes one data set from ``truth``, a fit with known parameters.
        The default is ``truth.simulate(seed=seed)``; pass another to test a misspecified model.

    Examples
    --------
    >>> import ppl_models as ppl
    >>> y = ppl.datasets.simulate_panel(n_subjects=1).data["rt"]
    >>> result = ppl.calibrate(ppl.HMM(1, "normal"), y, "em", replicates=20)
    >>> result.pit.columns.tolist()
    ['y_loc[0]', 'y_scale[0]', 'log_likelihood']
    """
    require_count("replicates", replicates, 2)
    template, rng = model.bind(data), engines.random_state(seed)
    truths = prior_draws(template, replicates, rng, "Calibration")
    seeds = rng.integers(2**31, size=(replicates, 3)).tolist()
    varies = {name: p.varies for name, p in template.parameters.items()}

    def replicate(i: int) -> tuple[np.ndarray, bool]:
        truth = take_draws(truths, i)
        known = model.fit_class(template, truth)
        problem = template.on(
            simulate(known, seeds[i][0]) if simulate else known.simulate(seed=seeds[i][0])
        )
        fit = model.fit_class(problem, *engines.run(problem, method, seeds[i][1], False, **options))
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
        return (below + equal * np.random.default_rng(seeds[i][2]).random(len(below))) / len(
            quantities
        ), fit.converged

    with progress_bar(progress, "Calibrating", replicates) as bar:
        pit, converged = zip(*in_parallel(replicate, range(replicates)), strict=True)
    names = [
        entry for name, mask in varies.items() for entry in template.layout.entries(name, mask)
    ]
    return Calibration(pd.DataFrame(pit, columns=[*names, "log_likelihood"]), np.array(converged))
