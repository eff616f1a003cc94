"""The numbers that a fit holds, and all that follows from them. `Fit` adds the reports."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ppl_models.core.errors import DataError, require_probability
from ppl_models.core.parameters import Values
from ppl_models.core.parameters.smoothness import smoothnesses
from ppl_models.execution.mapping import one_draw, pooled
from ppl_models.execution.parts import require_in_memory
from ppl_models.execution.runtime import scope
from ppl_models.inference import laplace
from ppl_models.inference.marginal import marginal_of
from ppl_models.inference.protocol import Report
from ppl_models.inference.reduction import effective_count
from ppl_models.inference.uncertainty import Uncertainty
from ppl_models.results import intervals, lazy
from ppl_models.results.bound import BoundModel
from ppl_models.results.partitioned import Partitioned, bound_of
from ppl_models.results.protocol import ModelProblem, Reportable

if TYPE_CHECKING:
    import xarray as xr

_DRAWS_FROM = {"em": "laplace", "map": "laplace", "svi": "variational", "nuts": "mcmc"}


@dataclass(frozen=True, eq=False, repr=False)
class FitQueries[Bound: Reportable]:
    """The fields of a `Fit`, and the queries that its summaries, plots and files read."""

    problem: Bound | Partitioned[Any]
    values: Values
    draws: Values | None = None
    report: Report | None = None

    @property
    def bound(self) -> Bound:
        """The model bound to its training data. After a fit on Dask it holds no rows."""
        return bound_of(self.problem)

    @property
    def model(self) -> Any:
        """The model that was fitted."""
        return self.bound.model  # type: ignore[attr-defined]

    @property
    def method(self) -> str | None:
        """The engine that made the fit, or None for known parameters."""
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
        """Whether the stopping rule was met; for NUTS, whether the chains passed every check."""
        return self.report is None or self.report.converged

    @property
    def n_iter(self) -> int:
        """The number of iterations that the engine took."""
        return self.report.n_iter if self.report else 0

    @property
    def history(self) -> np.ndarray:
        """By iteration: the log posterior (EM, MAP), the ELBO (SVI) or the mean ``lp`` (NUTS)."""
        return self.report.history.copy() if self.report else np.zeros(0)

    @cached_property
    def log_likelihood(self) -> float:
        """The log-likelihood of the training data at `params`, random effects integrated out."""
        if self.report and self.report.log_likelihoods is not None:
            return float(self.report.log_likelihoods[-1])
        if marginal := marginal_of(self.problem):
            return marginal.log_likelihood(marginal.unconstrain(self.values))
        return float(self.problem.log_likelihoods(one_draw(self.values))[0])

    @cached_property
    def n_parameters(self) -> float:
        """The number of free parameters that the data bears on.

        It is a whole number but for smooths, which count for their effective degrees of freedom.
        """
        problem, count = self.problem, self.report.smooth_parameters if self.report else None
        if not (smooths := smoothnesses(problem.parameters).values()):
            return problem.n_parameters
        if count is None and problem.has_rows and problem.engines is None:
            with scope():
                count = effective_count(problem, self.values)
        count = sum(len(p.positions) for p in smooths) if count is None else count
        return round(problem.n_parameters + count, 2)

    @property
    def n_observations(self) -> int:
        """The sample size that `bic` uses."""
        return self.problem.n_observations

    @property
    def aic(self) -> float:
        """Akaike's information criterion. Lower is better."""
        return 2 * self.n_parameters - 2 * self.log_likelihood

    @property
    def bic(self) -> float:
        """The Bayesian information criterion. Lower is better."""
        return self.n_parameters * float(np.log(self.n_observations)) - 2 * self.log_likelihood

    @cached_property
    def icl(self) -> float:
        """BIC plus twice the entropy of the discrete variables; NaN without a model's rows."""
        return (
            self.bic + 2 * self.problem.entropy(self.values)
            if isinstance(self.problem, ModelProblem) and self.problem.has_rows
            else np.nan
        )

    @property
    def _random_entries(self) -> Values:
        """Masks of the entries that summaries show only on request."""
        return self.bound.random_entries if isinstance(self.bound, BoundModel) else {}

    def _on(self, data: Any) -> Bound:
        """Return the model bound to ``data``, or to its training data if that is None."""
        if data is None:
            return self.bound
        if not isinstance(self.bound, BoundModel):
            raise DataError(
                "A fit of your own program cannot take new data. Use numpyro.infer.Predictive "
                "with fit.draws."
            )
        return self.bound.on(data)

    def _split_for_threads(self, data: Any) -> list[Any]:
        """``data`` in parts that can be answered one by one, where that is faster."""
        return [data]

    def _in_memory(self, data: Any) -> Any:
        """Return ``data``, and refuse it if it, or the training data it stands for, is on Dask."""
        require_in_memory(data)
        if data is None and isinstance(self.problem, Partitioned):
            raise DataError("This fit was made on Dask. Pass some rows that fit in memory.")
        return data

    def _portable(self, options: dict[str, Any]) -> Self:
        """Return the fit without its training data, to send to a worker with these ``options``."""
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
        """Whether there are draws, or training data whose curvature can give some."""
        return self.report is not None and (self.draws is not None or self.problem.has_rows)

    @cached_property
    def _approximation(self) -> laplace.Approximation:
        if self.draws is not None:
            return laplace.Approximation(self.draws)
        rng = np.random.default_rng(self._run.options["seed"] or 0)
        with scope():
            return self._uncertainty.approximation(rng)

    @cached_property
    def _uncertainty(self) -> Uncertainty:
        with scope():
            return Uncertainty.at(self.problem, self.values)

    def _with_interval(
        self, quantity: Callable[[Values], np.ndarray], prob: float, count: int | None
    ) -> dict[str, np.ndarray]:
        """A quantity's ``estimate``, and if it can have them its ``lower`` and ``upper`` limits.

        ``quantity`` maps ``[draw, ...]`` values to ``[draw, ...]``, for up to ``count`` draws.
        """
        require_probability("prob", prob)
        if not (sample := self._uncertain(count)):
            return {"estimate": quantity(one_draw(self.values))[0]}
        draws, probes = quantity(sample), self._approximation.probes
        estimate = draws.mean(0) if self.draws else quantity(one_draw(self.values))[0]
        lower, upper = self._limits(draws, prob, estimate)
        if probes:
            unknown = intervals.undetermined(quantity(probes), draws)
            lower, upper = np.where(unknown, np.nan, [lower, upper])
        return {"estimate": estimate, "lower": lower, "upper": upper}

    def _limits(self, draws: np.ndarray, prob: float, estimate: np.ndarray) -> np.ndarray:
        """A quantity's interval as ``[2, ...]``. That of a point fit contains its ``estimate``."""
        return intervals.limits(draws, prob, None if self.draws else estimate)

    @property
    def sampled(self) -> Values:
        """`draws`, or for a point fit its Laplace draws."""
        return self._approximation.draws

    @cached_property
    def idata(self) -> "xr.DataTree":
        """The fit as an ArviZ DataTree. A point fit gives Laplace draws: see ``attrs["draws"]``.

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
        """A DataTree of the observations and a replicate per draw, for ``az.plot_ppc_*``."""
        from ppl_models.results import groups

        problem = self.problem if data is None else self._on(data)
        return groups.predictive_tree(problem, self.sampled, "posterior", seed)

    def __reduce__(self) -> Any:
        return type(self), (self.problem, self.values, self.draws, self.report)
