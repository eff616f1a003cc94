"""The result of any engine on any model."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from ppl_models.core.errors import DataError, require_count, warn
from ppl_models.core.parameters import Values
from ppl_models.execution.mapping import one_draw, pooled
from ppl_models.execution.parts import require_in_memory
from ppl_models.execution.runtime import scope
from ppl_models.inference import engines, laplace
from ppl_models.inference.convergence import mixing
from ppl_models.inference.marginal import marginal_of
from ppl_models.inference.protocol import Report
from ppl_models.results import diagnostics, display, lazy, plots
from ppl_models.results.bound import BoundModel
from ppl_models.results.findings import Diagnosis, Finding
from ppl_models.results.loo import cross_validate
from ppl_models.results.partitioned import Partitioned
from ppl_models.results.protocol import ModelProblem, Reportable
from ppl_models.results.summary import tabulate

if TYPE_CHECKING:
    import xarray as xr

_DRAWS_FROM = {"em": "laplace", "map": "laplace", "svi": "variational", "nuts": "mcmc"}


@dataclass(frozen=True, eq=False, repr=False)
class Fit[Bound: Reportable]:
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

    problem: Bound | Partitioned[Any]
    values: Values
    draws: Values | None = None
    report: Report | None = None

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

    @property
    def bound(self) -> Bound:
        """The model bound to its training data. After a fit on Dask it holds no rows."""
        return self.problem.template if isinstance(self.problem, Partitioned) else self.problem

    @property
    def model(self) -> Any:
        """The model that was fitted."""
        return self.bound.model  # type: ignore[attr-defined]

    @property
    def method(self) -> str | None:
        return self.report.method if self.report else None

    @property
    def params(self) -> "xr.Dataset":
        """The point estimate or the aligned posterior mean, labelled, in the data's own units."""
        from ppl_models.results import groups

        return groups.dataset(self.values, self.problem.layout).copy(deep=True)

    @property
    def _run(self) -> Report:
        if self.report is None:
            raise DataError(
                "These parameters were given, not fitted, so there is no run or uncertainty to "
                "report."
            )
        return self.report

    @property
    def converged(self) -> bool:
        """Whether the stopping rule was met; for NUTS, whether R-hat, ESS and divergences
        are fine.
        """
        return self.report is None or self.report.converged

    @property
    def n_iter(self) -> int:
        return self.report.n_iter if self.report else 0

    @property
    def history(self) -> np.ndarray:
        """Per iteration: log-likelihood plus log prior (EM, MAP), the ELBO (SVI), or mean ``lp``
        (NUTS).
        """
        return self.report.history.copy() if self.report else np.zeros(0)

    @cached_property
    def log_likelihood(self) -> float:
        """Of the training data at `params`, without the prior; random effects are
        integrated out.
        """
        if self.report and self.report.log_likelihoods is not None:
            return float(self.report.log_likelihoods[-1])
        if marginal := marginal_of(self.problem):
            return marginal.log_likelihood(marginal.unconstrain(self.values))
        return float(self.problem.log_likelihoods(one_draw(self.values))[0])

    @property
    def n_parameters(self) -> int:
        return self.problem.n_parameters

    @property
    def n_observations(self) -> int:
        return self.problem.n_observations

    @property
    def aic(self) -> float:
        return 2 * self.n_parameters - 2 * self.log_likelihood

    @property
    def bic(self) -> float:
        return self.n_parameters * float(np.log(self.n_observations)) - 2 * self.log_likelihood

    @cached_property
    def icl(self) -> float:
        """BIC plus twice the entropy of the discrete variables; NaN without a model's rows."""
        return (
            self.bic + 2 * self.problem.entropy(self.values)
            if isinstance(self.problem, ModelProblem) and self.problem.has_rows
            else np.nan
        )

    def _on(self, data: Any) -> Bound:
        if data is None:
            return self.bound
        if not isinstance(self.bound, BoundModel):
            raise DataError(
                "A fit of your own program cannot take new data. Use numpyro.infer.Predictive "
                "with fit.draws."
            )
        return self.bound.on(data)

    def _runs(self, data: Any) -> list[Any]:
        """``data`` in runs that can be answered one by one, where that is faster."""
        return [data]

    def _in_memory(self, data: Any) -> Any:
        """``data``, for a call that would otherwise get a lazy result that it cannot use."""
        require_in_memory(data)
        if data is None and isinstance(self.problem, Partitioned):
            raise DataError("This fit was made on Dask. Pass some rows that fit in memory.")
        return data

    def _portable(self, options: dict[str, Any]) -> Self:
        """The fit without its training data, to answer a call with these options elsewhere."""
        return type(self)(self.bound.without_data(), self.values, self.draws, self.report)  # type: ignore[attr-defined]

    @lazy.summed
    def score(self, data: Any = None) -> float:
        """The total log-likelihood of ``data`` at `params`."""
        return float(self._on(data).log_likelihoods(one_draw(self.values))[0])

    def _sample(self, count: int | None) -> Values:
        """What predictions average over: evenly spaced posterior draws, or the one estimate."""
        return one_draw(self.values) if self.draws is None else pooled(self.draws, count)

    def _uncertain(self, count: int | None) -> Values | None:
        """What intervals come from: evenly spaced draws, Laplace's for a point fit, or None."""
        return pooled(self.sampled, count) if self._has_uncertainty else None

    @property
    def _has_uncertainty(self) -> bool:
        """A point fit's comes from the curvature of its training data."""
        return self.report is not None and (self.draws is not None or self.problem.has_rows)

    @cached_property
    def _approximation(self) -> laplace.Approximation:
        if self.draws is not None:
            return laplace.Approximation(self.draws, {})
        with scope():
            return laplace.approximate(
                self.problem, self.values, np.random.default_rng(self._run.options["seed"] or 0)
            )

    @property
    def sampled(self) -> Values:
        """`draws`, or for a point fit its Laplace draws."""
        return self._approximation.draws

    @cached_property
    def idata(self) -> "xr.DataTree":
        """The fit as an ArviZ DataTree. A point fit gives Laplace draws, as ``attrs["draws"]``
        says.

        The observed, predictive and log-likelihood groups hold one number per unit of `loo`, and
        their draws are computed when they are first read. For every row see `posterior_predictive`.
        """
        from ppl_models.results import groups

        attrs = {
            "inference_library": "ppl_models",
            "method": self._run.method,
            "draws": _DRAWS_FROM[self._run.method],
        }
        checks = None if isinstance(self.problem, Partitioned) else self.problem.checks()
        return groups.posterior_tree(
            self.problem, checks, self.sampled, self._run.sample_stats, attrs
        )

    def posterior_predictive(self, data: Any = None, *, seed: int = 0) -> "xr.DataTree":
        """A DataTree with the observations and a replicate of them per draw, for
        ``az.plot_ppc_*``.
        """
        from ppl_models.results import groups

        problem = self.problem if data is None else self._on(data)
        return groups.predictive_tree(problem, self.sampled, "posterior", seed)

    def summary(self, var_names: str | Sequence[str] | None = None, **options: Any) -> pd.DataFrame:
        """ArviZ's summary of the estimated entries, unrounded; ``options`` go to ``az.summary``.

        A point fit adds its ``estimate``; ``sd`` is then the Laplace standard error, and is NaN for
        an entry that the data and priors leave undetermined.
        """
        return tabulate(
            self, self._approximation if self._has_uncertainty else None, var_names, options
        )

    @cached_property
    def _run_findings(self) -> list[Finding]:
        return (
            list(diagnostics.of_run(self.problem, self.values, self.draws, self.report))
            if self.report
            else []
        )

    def diagnose(self) -> Diagnosis:
        """What may be wrong with the fit, each finding in one sentence with a remedy."""
        with scope():
            notes = (
                diagnostics.of_estimate(self.problem, self.values, self.report)
                if self.report
                else ()
            )
            return Diagnosis(
                sorted([*self._run_findings, *notes], key=lambda finding: not finding.serious)
            )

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
        r_eff = 1.0 if ess is None else ess / len(next(iter(draws.values())))
        return cross_validate(checks, draws, r_eff, draws_without if refit else None, folds)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the fit, its model and any training data in memory to one file for `ppl.load`."""
        from ppl_models.results.storage import save

        save(self, path)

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
                "size": f"{self.n_observations} observations, {self.n_parameters} parameters",
                "log-likelihood": (
                    f"{self.log_likelihood:.2f} (AIC {self.aic:.2f}, BIC {self.bic:.2f})"
                ),
            }
        kind = (
            "Known parameters"
            if not report
            else "Estimates"
            if self.draws is None
            else "Posterior means"
        )
        sections[kind] = display.estimates(self.values, problem.layout)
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

    def __reduce__(self) -> Any:
        return type(self), (self.problem, self.values, self.draws, self.report)
