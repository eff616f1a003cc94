"""The hidden Markov recursions, in pure JAX."""

from ppl_models.hmm.kernel.derivatives import log_likelihood
from ppl_models.hmm.kernel.lanes import Grid, Lanes, plan
from ppl_models.hmm.kernel.recursions import Chain, expected_counts
from ppl_models.hmm.kernel.terms import Dense, Density, Lookup, Shared, Term

__all__ = [
    "Chain",
    "Dense",
    "Density",
    "Grid",
    "Lanes",
    "Lookup",
    "Shared",
    "Term",
    "expected_counts",
    "log_likelihood",
    "plan",
]
