"""The hidden Markov recursions, in pure JAX."""

from ppl_models.hmm.kernel.counts import entropy, expected_counts
from ppl_models.hmm.kernel.derivatives import log_likelihood
from ppl_models.hmm.kernel.lanes import Grid, Lanes, plan
from ppl_models.hmm.kernel.pattern import MovePattern
from ppl_models.hmm.kernel.recursions import ChainFactors
from ppl_models.hmm.kernel.stay_lengths import StayLengths
from ppl_models.hmm.kernel.terms import DenseTerm, DensityTerm, LookupTerm, SharedTerm, Term

__all__ = [
    "ChainFactors",
    "DenseTerm",
    "DensityTerm",
    "Grid",
    "Lanes",
    "LookupTerm",
    "MovePattern",
    "SharedTerm",
    "StayLengths",
    "Term",
    "entropy",
    "expected_counts",
    "log_likelihood",
    "plan",
]
