"""All that users ask of a fitted topic model, and the checks of whether to trust the answers."""

from functools import cached_property

import pandas as pd

from ppl_models.core.errors import (
    DataError,
    require_count,
)
from ppl_models.inference.engines import random_state
from ppl_models.results import diagnostics
from ppl_models.results.findings import Diagnosis, Finding
from ppl_models.topics.results import findings, stability
from ppl_models.topics.results.prevalence import PrevalenceQueries
from ppl_models.topics.results.words import WordQueries


class TopicQueries(WordQueries, PrevalenceQueries):
    """The methods of `TopicFit` other than its plots, which are built on them."""

    def stability(self, n_starts: int = stability.REFITS, *, seed: int | None = 0) -> pd.DataFrame:
        """How well each topic recurs in ``n_starts`` default fits by EM from other starts.

        Returns
        -------
        DataFrame
            A row per topic. ``distance`` is the largest Hellinger distance, from 0 to 1, to its
            match in a refit, and ``recurrence`` the share of refits in which that is under 0.2.
            ``coef_shift`` is the furthest that one of its coefficients moves, in posterior sds. A
            topic is ``stable`` if it always recurs and none moves by 2.
        """
        require_count("n_starts", n_starts)
        if self._run and not self.bound.has_rows:
            raise DataError("Refits need the training counts in memory. Fit a sample that fits.")
        seeds = random_state(seed).integers(2**20, 2**31, n_starts).tolist()
        return stability.compare_refits(self.bound, self.values, seeds, lambda: self.sampled)

    @cached_property
    def _run_findings(self) -> list[Finding]:
        if not self.report:
            return []
        found = list(diagnostics.of_run(self.problem, self.values, self.draws, self.report))
        if self.method == "nuts" and self.draws:
            found = [*findings.of_chains(self.bound, self.draws, self.report), *found]
            if {"r_hat", "ess"} & {finding.code for finding in found}:
                found += findings.of_other_parameters(self.draws)
        else:
            found += findings.of_coefficients(self.bound, self.values)
        return found

    def diagnose(self) -> Diagnosis:
        """What may be wrong with the fit, each finding in one sentence with a remedy."""
        notes = list[Finding]()
        if self.report:
            notes += findings.of_estimate(self.bound, self.problem, self.values, self.report)
            # Chains are compared with each other instead.
            if self.bound.has_rows and self.method != "nuts" and self.converged:
                notes += stability.findings(self.bound, self.stability())
        return Diagnosis(sorted([*self._run_findings, *notes], key=lambda f: not f.serious))
