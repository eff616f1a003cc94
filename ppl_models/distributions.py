"""The library's marginal likelihoods as NumPyro distributions, for use in your own programs."""

from ppl_models.hmm.distribution import HiddenMarkov
from ppl_models.mixture.distribution import DeepMixture
from ppl_models.topics.distribution import TopicMixture

__all__ = ["DeepMixture", "HiddenMarkov", "TopicMixture"]
