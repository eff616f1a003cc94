"""What a `Fit` needs of a problem, beyond what an engine needs."""

from functools import cached_property
from typing import Any

import numpy as np

from ppl_models.core.parameters import Layout, Values
from ppl_models.inference.alignment import Permutations
from ppl_models.inference.protocol import Problem
from ppl_models.results.checks import Checks
from ppl_models.results.findings import Finding


class Reportable(Problem):
    """A problem that a `Fit` can describe: one of the library's models, or a user's program."""

    @cached_property
    def layout(self) -> Layout:
        """The named axes of the parameters."""
        raise NotImplementedError

    @cached_property
    def n_parameters(self) -> int:
        """The number of parameters that AIC and BIC pay for."""
        raise NotImplementedError

    @cached_property
    def n_observations(self) -> int:
        """The sample size that BIC uses."""
        raise NotImplementedError

    @cached_property
    def fingerprint(self) -> str:
        """A digest that is equal for problems of the same observations, partitioned alike."""
        raise NotImplementedError

    def has_data_of(self, other: "Reportable") -> bool:
        """Whether ``other`` is known to describe the same observations."""
        return self.fingerprint == other.fingerprint

    @property
    def title(self) -> str:
        """The call that makes the model."""
        raise NotImplementedError

    @property
    def has_rows(self) -> bool:
        """Whether the training data can still be read."""
        return True

    def log_likelihoods(self, draws: Values) -> np.ndarray:
        """The log-likelihood of all the data at each draw."""
        raise NotImplementedError

    def log_priors(self, draws: Values) -> Values:
        """Each parameter's log prior density at each draw."""
        raise NotImplementedError

    def checks(self, unit: str | None = None) -> Checks[Any]:
        """The data as cross-validation by ``unit`` and predictive checks read it."""
        raise NotImplementedError

    def findings(self) -> list[Finding]:
        """What `Fit.diagnose` should say about the training data itself."""
        return []


class ModelProblem(Reportable):
    """A model of the library with its data: a `BoundModel` in memory, or `Partitioned` on Dask."""

    @cached_property
    def labels(self) -> Permutations:
        """The permutations of the labels that leave the posterior as it is."""
        raise NotImplementedError

    @cached_property
    def label_noun(self) -> str:
        """What the family calls a label: "state", "component" or "topic"."""
        raise NotImplementedError

    def occupancy(self, values: Values) -> np.ndarray:
        """The expected number of observations that each label accounts for."""
        return self.overlap(values).sum(1)

    def overlap(self, values: Values) -> np.ndarray:
        """The sums over the observations of the products of two labels' probabilities."""
        raise NotImplementedError

    def entropy(self, values: Values) -> float:
        """The entropy of the labels given the data, which ICL adds to BIC."""
        raise NotImplementedError

    def release(self) -> None:
        """Free the arrays that only the engine's run needed."""
        raise NotImplementedError
