"""What every query of a fitted topic model builds on: its documents and its draws."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ppl_models.core.errors import (
    require_count,
)
from ppl_models.core.parameters import Values
from ppl_models.core.parameters.smoothness import smoothnesses
from ppl_models.execution.mapping import one_draw
from ppl_models.inference import laplace
from ppl_models.inference.engines import random_state
from ppl_models.inference.protocol import Report
from ppl_models.results.fit import Fit
from ppl_models.results.partitioned import Partitioned
from ppl_models.topics import gibbs
from ppl_models.topics.kernel import queries
from ppl_models.topics.problem import TopicProblem
from ppl_models.topics.smoothing import PrevalenceSmooths, slopes_at

DRAWS = 100
PARTS = ("mean", "lower", "upper")


class TopicFitBase(Fit[TopicProblem]):
    """A topic model's estimate, with the draws that stand for its uncertainty."""

    def __init__(
        self,
        problem: TopicProblem | Partitioned[TopicProblem],
        values: Values,
        draws: Values | None = None,
        report: Report | None = None,
    ) -> None:
        # Beta has no axes, and arithmetic would leave it a plain number.
        arrays = {name: np.asarray(value) for name, value in values.items()}
        super().__init__(problem, arrays, draws, report)

    @property
    def _topics(self) -> pd.Index:
        return pd.RangeIndex(self.model.n_topics, name="topic")

    @cached_property
    def n_parameters(self) -> float:
        """The number of free parameters. Smooths count for their effective degrees of freedom."""
        bound, values = self.bound, self.values
        if not (bound.has_rows and smoothnesses(bound.parameters)):
            return super().n_parameters
        counts = next(bound.ask(queries.rough_counts, one_draw(values)))
        _, information = slopes_at(values, bound.parameters, bound.terms, counts)
        smooths = PrevalenceSmooths(bound.parameters, jacobian=False)
        return self.problem.n_parameters + smooths.degrees_of_freedom(values, information)

    def _averaged(self, draws: int) -> Values:
        """Return the draws to average over: ``draws`` of NUTS's, or else the one estimate."""
        require_count("draws", draws)
        return self._sample(draws) if self.method == "nuts" else one_draw(self.values)

    def _documents(self, data: Any, covariates: Any) -> TopicProblem:
        """The model bound to ``data``, or by default to the training corpus."""
        if covariates is None:
            return self._on(data)
        return self.bound.on(self.bound.corpus if data is None else data, covariates)

    def _ranked(self, labels: pd.Index, top: np.ndarray) -> pd.DataFrame:
        """The ``labels`` at the positions ``top``, with a row per topic and a column per rank."""
        ranks = pd.RangeIndex(1, top.shape[1] + 1, name="rank")
        return pd.DataFrame(labels.to_numpy()[top], self._topics, ranks)

    @property
    def _has_uncertainty(self) -> bool:
        return self.report is not None and (self.draws is not None or self.bound.has_rows)

    @cached_property
    def _approximation(self) -> laplace.Approximation:
        """A point fit's draws come from a short run of a Gibbs sampler."""
        draws = self.draws or gibbs.draws_about(
            self.bound, self.values, random_state(self._run.options["seed"] or 0), False
        )
        # A file gives topics that were too large to draw back as one array repeated.
        repeated = "topics" in draws and self.bound.parameters["topics"].size
        if repeated and self.method == "svi" and not draws["topics"].strides[1]:
            draws = {name: value for name, value in draws.items() if name != "topics"}
        return laplace.Approximation(draws)
