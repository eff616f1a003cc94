"""The library's marginal likelihoods as NumPyro distributions, for use in your own programs."""

from ppl_models.hmm.distribution import HiddenMarkov

__all__ = ["HiddenMarkov"]
