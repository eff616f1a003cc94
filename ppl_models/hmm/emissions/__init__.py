"""Emission families: what a state says about one column."""

from ppl_models.hmm.emissions.base import Emission, Profile
from ppl_models.hmm.emissions.categorical import Categorical
from ppl_models.hmm.emissions.normal import Normal

EMISSIONS: dict[str, Emission] = {"categorical": Categorical(), "normal": Normal()}

__all__ = ["EMISSIONS", "Emission", "Profile"]
