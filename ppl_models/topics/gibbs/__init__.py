"""The intervals of EM, MAP and SVI: a short run of a blocked Gibbs sampler from their estimate.

`transition` holds one compiled sweep, `variates` its special functions, and `run` the chains.
"""

from ppl_models.topics.gibbs.run import draws_about

__all__ = ["draws_about"]
