"""How a bound model counts its observations and its parameters, for AIC and BIC."""

from functools import cached_property

import numpy as np

from ppl_models.core.parameters import Values, n_free
from ppl_models.core.parameters.smoothness import smoothnesses
from ppl_models.results.protocol import ModelProblem
from ppl_models.results.reach import n_unreached


class Countable(ModelProblem):
    """The counts of a bound model. They are made of sums, so that parts of the data can add up."""

    @property
    def total_weight(self) -> float:
        """The sum of the observed rows' weights."""
        raise NotImplementedError

    @staticmethod
    def as_count(total_weight: float) -> int:
        """A `total_weight` as the number of observations. Fractional weights give a fraction."""
        return int(total_weight) if float(total_weight).is_integer() else float(total_weight)  # type: ignore[return-value]

    @cached_property
    def n_observations(self) -> int:
        return self.as_count(self.total_weight)

    @property
    def effect_names(self) -> list[str]:
        """The parameters that are random effects, and are integrated out of the likelihood."""
        return []

    @property
    def random_entries(self) -> Values:
        """Masks of subjects' effects and of smooths' basis coefficients, by parameter."""
        effects = {name: np.ones(self.layout.shape(name), bool) for name in self.effect_names}
        return effects | {p.coef: p.entries for p in smoothnesses(self.parameters).values()}

    def coverage(self) -> Values:
        """What `reached` needs to know of the rows, in sums that add up over parts of them."""
        return {}

    def reached(self, coverage: Values) -> Values:
        """Masks of the entries that the data bears on, for parameters where that may not be all."""
        return {}

    def n_determined(self, coverage: Values | None) -> int:
        """Count the free parameters that the data reaches, less random effects and smooths."""
        reached = {} if coverage is None else self.reached(coverage)
        left_out = self.random_entries | dict.fromkeys(smoothnesses(self.parameters), np.True_)
        whole = {name: self.parameters[name] for name, mask in left_out.items() if mask.all()}
        reached |= {name: reached.get(name, True) & ~mask for name, mask in left_out.items()}
        reached = {name: mask for name, mask in reached.items() if name not in whole}
        return n_free(self.parameters) - n_free(whole) - n_unreached(self.parameters, reached)

    @cached_property
    def n_parameters(self) -> int:
        return self.n_determined(self.coverage() if self.has_rows else None)
