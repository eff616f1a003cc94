"""The result of any engine on any model."""

import os
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd

from ppl_models.core.errors import require_count, warn
from ppl_models.core.parameters import Values
from ppl_models.execution.mapping import count_draws, pooled
from ppl_models.execution.runtime import scope
from ppl_models.inference import engines
from ppl_models.inference.convergence import mixing
from ppl_models.results import diagnostics, display, plots, storage
from ppl_models.results.findings import Diagnosis, Finding
from ppl_models.results.loo import cross_validate
from ppl_models.results.protocol import Reportable
from ppl_models.results.queries import FitQueries
from ppl_models.results.roughness import rough_intervals
from ppl_models.results.summary import tabulate

if TYPE_CHECKING:
    import xarray as xr


class Fit[Bound: Reportable](FitQueries[Bound]):
    """A point estimate or a posterior, with the data and the model that it came from.

    Attributes
    ----------
    problem
        What the engine ran on: `bound`, or for a fit on Dask a `Partitioned` that holds it.
    values, draws
        `params` and any aligned ``[chain, draw, ...]`` draws, as plain arrays.
    report
        The engine's record of the run; None when the parameters were given.
    """

    plot_climbs = plots.plot_climbs
    plot_engines = plots.plot_engines
    plot_alignment = plots.plot_alignment

    def announce(self) -> None:
        """Warn if the fit should not be trusted."""
        if serious := [str(finding) for finding in self._run_findings if finding.serious]:
            warn("This fit should not be trusted. " + " ".join(serious))

    @property
    def trustworthy(self) -> bool:
        """Whether `diagnose` has no serious finding."""
        return Diagnosis(self._run_findings).trustworthy

    def summary(
        self, var_names: str | Sequence[str] | None = None, *, effects: bool = False, **options: Any
    ) -> pd.DataFrame:
        """Tabulate the estimated entries with their intervals, as ``az.summary`` does.

        A point fit adds its ``estimate``, which its intervals contain. ``sd`` is then the standard
        error, and is NaN for an entry that the data and priors leave undetermined.

        Parameters
        ----------
        var_names : str or list, optional
            The parameters to show. A leading ``~`` leaves one out.
        effects : bool
            Also show the basis coefficients of smooths, and lastly each subject's standardised
            effects, which ``var_names`` can ask for too.
        **options
            Passed to ``az.summary``. By default nothing is rounded.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> fit = ppl.HMM(2, "normal").fit([0.1, -0.3, 0.2, 4.1, 3.8, 4.4, 0.0, 0.4])
        >>> fit.summary("y_loc")["estimate"].round().tolist()
        [0.0, 4.0]
        """
        return tabulate(
            self,
            self._approximation if self._has_uncertainty else None,
            var_names,
            effects,
            options,
        )

    def derive(self, function: Callable[["xr.Dataset"], Any], prob: float = 0.89) -> pd.DataFrame:
        """Any function of `params`, with its interval.

        Parameters
        ----------
        function : callable
            Takes one set of parameters, labelled as `params` is. It returns a number, an array, a
            DataArray, a Series, or a dict or Dataset of these. It is called once for each draw.
        prob : float
            The probability of the equal-tailed interval.

        Returns
        -------
        DataFrame
            A row for each entry of the result. ``estimate`` is the function at a point fit's
            estimate, or its posterior mean. Known parameters have no ``lower`` and ``upper``.

        Examples
        --------
        >>> import ppl_models as ppl
        >>> fit = ppl.HMM(2, "normal").fit([0.1, -0.3, 0.2, 4.1, 3.8, 4.4, 0.0, 0.4])
        >>> gap = fit.derive(lambda params: params["y_loc"][1] - params["y_loc"][0])
        >>> gap.columns.tolist(), round(gap["estimate"].item())
        (['estimate', 'lower', 'upper'], 4)
        """
        from ppl_models.results.derived import derive

        return derive(self, function, prob)

    @cached_property
    def _run_findings(self) -> list[Finding]:
        return (
            list(diagnostics.of_run(self.problem, self.values, self.draws, self.report))
            if self.report
            else []
        )

    def diagnose(self) -> Diagnosis:
        """Look for what may be wrong with the fit.

        Returns
        -------
        Diagnosis
            A tuple of findings, serious ones first, each with a ``code``, a ``message`` and a
            ``remedy``. It prints as one line for each.
        """
        with scope():
            notes = (
                diagnostics.of_estimate(self.problem, self.values, self.report)
                if self.report
                else ()
            )
            findings = [*self._run_findings, *notes, *rough_intervals(self)]
            return Diagnosis(sorted(findings, key=lambda finding: not finding.serious))

    def loo(self, *, unit: str | None = None, refit: bool = True, folds: int = 5) -> Any:
        """PSIS leave-one-out cross-validation, as an ArviZ result.

        Parameters
        ----------
        unit : str, optional
            What to leave out, where the family offers a choice.
        refit, folds
            Units whose Pareto k is too high are dealt into at most ``folds`` groups, and the model
            is fitted again without each group. Their ``pareto_k`` becomes 0, and the original stays
            in ``influence_pareto_k``.
        """
        require_count("folds", folds)
        report, checks = self._run, self.problem.checks(unit)
        draws = pooled(self.sampled)

        def draws_without(problem: Reportable) -> Values:
            options = {
                name: report.options[name]
                for name in ("chains", "draws", "guide")
                if name in report.options
            }
            outcome = engines.run(
                problem, report.method, report.options["seed"], None, init=self.values, **options
            )
            return pooled(Fit(problem, *outcome).sampled)

        ess = mixing(self.draws).mean_ess if self.method == "nuts" and self.draws else None
        r_eff = 1.0 if ess is None else ess / count_draws(draws)
        return cross_validate(checks, draws, r_eff, draws_without if refit else None, folds)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fit, its model and any training data in memory to one file for `ppl.load`."""
        storage.save(self, path)

    def _card(self) -> display.Card:
        problem, report = self.problem, self.report
        sections = {}
        if report:
            effort = (
                "{chains} chains of {draws} draws after {warmup} of warm-up".format(
                    **report.options
                )
                if report.method == "nuts"
                else f"{report.n_iter} iterations"
            )
            sections["Fit"] = {
                "engine": (
                    f"{report.method}, {effort}, "
                    f"{'converged' if report.converged else 'not converged'}"
                ),
                "size": f"{self.n_observations} observations, {self.n_parameters:.10g} parameters",
                "log-likelihood": (
                    f"{self.log_likelihood:.2f} (AIC {self.aic:.2f}, BIC {self.bic:.2f})"
                ),
            }
        fitted = "Estimates" if self.draws is None else "Posterior means"
        kind = fitted if report else "Known parameters"
        sections[kind] = display.estimates(self.values, problem.layout, self._random_entries)
        if report and problem.parameters:
            sections["Priors"] = {
                name: p.describe() if p.size else "fixed" for name, p in problem.parameters.items()
            }
        return display.Card(
            problem.title,
            [str(finding) for finding in self._run_findings if finding.serious],
            sections,
        )

    def __repr__(self) -> str:
        return self._card().text()

    def _repr_html_(self) -> str:
        return self._card().html()
