"""Emission families: what a state says about one or more columns."""

from ppl_models.hmm.emissions.arguments import Profile
from ppl_models.hmm.emissions.family import Family
from ppl_models.hmm.emissions.specification import Emission

__all__ = ["Emission", "Family", "Profile"]
